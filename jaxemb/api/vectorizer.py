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
    """Gives a vector for each text, in a Pipeline. It learns nothing from the texts.

    `source` is a Model, or whatever `load` takes. The rest is as in `Model.embed`. A pipeline that
    is saved, or sent to other processes, holds only the name, so give one for that.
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
        self.__dict__.pop("_loaded", None)  # Its files may have changed.
        self._embed([])
        return self

    def transform(self, X: Iterable[Text]) -> Float[np.ndarray, "N D"]:
        """`X` has raw texts or lists of words, or is a table whose one column has them."""
        if getattr(X, "ndim", 1) == 2:
            shape = np.asarray(X).shape
            if shape[1] != 1:
                raise JaxembError(f"A Vectorizer takes one column of texts, not {shape[1]}.")
            X = np.asarray(X)[:, 0].tolist()
        return self._embed(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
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
