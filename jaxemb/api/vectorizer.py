"""Any SOURCE as a transformer of scikit-learn."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemb.api.load import load
from jaxemb.api.model import Model
from jaxemb.errors import JaxembError
from jaxemb.inference.alignment import Text
from jaxemb.io.paths import PathLike

try:
    from sklearn.base import BaseEstimator, TransformerMixin
except ImportError:  # The name can still be imported, and `transform` still works.
    BaseEstimator = type("BaseEstimator", (), {})
    TransformerMixin = type("TransformerMixin", (), {})


class Vectorizer(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that gives a vector for each text. It learns nothing from them.

    Args:
        source: A `Model`, or whatever `load` takes. Give a name if the pipeline will be saved or
            sent to other processes, since it then holds only that.
        normalize: Whether to scale each vector to length 1.
        pool: As for `Model.embed`, except that "word" is not allowed.
        layer: The one layer to read.
        tokenizer: As for `Model.embed`.

    Example:
        >>> from sklearn.linear_model import LogisticRegression
        >>> from sklearn.pipeline import make_pipeline
        >>> vectorizer = jaxemb.Vectorizer("runs/w2v", normalize=True)
        >>> pipeline = make_pipeline(vectorizer, LogisticRegression())
        >>> pipeline.fit(["the king", "the river"], ["person", "place"]).predict(["a queen"])
    """

    def __init__(
        self,
        source: PathLike | Model,
        *,
        normalize: bool = False,
        pool: str | None = None,
        layer: int = -1,
        tokenizer: str | None = None,
    ) -> None:
        self.source, self.pool, self.layer, self.tokenizer = source, pool, layer, tokenizer
        self.normalize = normalize

    def fit(self, X: Iterable[Text], y: Any = None) -> "Vectorizer":
        """Loads the model and checks the options.

        Args:
            X: Texts, which are ignored.
            y: Labels, which are ignored.

        Returns:
            The vectorizer itself.

        Example:
            >>> vectorizer = jaxemb.Vectorizer("runs/w2v").fit(["the king"])
        """
        self.__dict__.pop("_loaded", None)  # Its files may have changed.
        self._embed([])
        return self

    def transform(self, X: Iterable[Text]) -> Float[np.ndarray, "N D"]:
        """Turns texts into vectors.

        Args:
            X: N raw texts or lists of words, or a table whose one column has them.

        Returns:
            A float32 array [N, D].

        Example:
            >>> jaxemb.Vectorizer(model).transform(["the king", "a river"]).shape == (2, model.dim)
            True
        """
        if getattr(X, "ndim", 1) == 2:
            shape = np.asarray(X).shape
            if shape[1] != 1:
                raise JaxembError(f"A Vectorizer takes one column of texts, not {shape[1]}.")
            X = np.asarray(X)[:, 0].tolist()
        return self._embed(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Names the columns that `transform` gives.

        Args:
            input_features: It is ignored.

        Returns:
            An array of D names.

        Example:
            >>> jaxemb.Vectorizer(model).get_feature_names_out()[:2].tolist()
            ['vector0', 'vector1']
        """
        return np.array([f"vector{n}" for n in range(self._embed([]).shape[1])], object)

    def _embed(self, texts: Iterable[Text]) -> Float[np.ndarray, "N D"]:
        if self.pool == "word" or not isinstance(self.layer, int | np.integer):
            raise JaxembError("A Vectorizer gives one vector a text: mean or cls, of one layer.")
        options: Any = {"pool": self.pool, "layer": self.layer, "tokenizer": self.tokenizer}
        return self._model().embed(texts, normalize=self.normalize, **options)

    def _model(self) -> Model:
        if isinstance(self.source, Model):
            return self.source
        if getattr(self, "_loaded", (None,))[0] != self.source:
            self._loaded: tuple[Any, Model] = (self.source, load(self.source))
        return self._loaded[1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded"}

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.string, tags.input_tags.two_d_array = False, True, False
        return tags
