"""A whole model, read only when needed, since queries on a run's vectors need no JAX."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxemb import models
from jaxemb.errors import JaxembError, UnableError, check_choice
from jaxemb.inference.embedding import Embedder
from jaxemb.inference.options import ANSWER_DTYPES
from jaxemb.inference.static import FolderEmbedder
from jaxemb.inference.words import Lexicon
from jaxemb.trained import Prompts, Trained
from jaxemb.vectors.table import VectorTable

if TYPE_CHECKING:
    from jaxemb.distributed.parallel import Spread
    from jaxemb.models.spec import ModelSpec

log = logging.getLogger(__name__)


class Weights:
    def __init__(
        self, model: str, read: Callable[[], Trained[Any]], dtype: str = "float32"
    ) -> None:
        self.model, self._read, usual = model, read, models.config_type(model)()
        self.are_contextual, self.read_subwords = usual.contextual, bool(usual.running_text)
        self._embedders: dict[str | None, Embedder] = {}
        self.dtype = dtype  # That of the weights that answer.

    @property
    def spec(self) -> "ModelSpec":
        return models.spec_of(self.model)

    @functools.cached_property
    def trained(self) -> Trained[Any]:
        return self._read()

    @functools.cached_property
    def on_device(self) -> Trained[Any]:
        import jax

        self.trained = self.trained._replace(params=jax.device_put(self.trained.params))
        return self.trained

    @property
    def unquantised(self) -> "Weights":
        return self if self.dtype == "float32" else Weights(self.model, lambda: self.trained)

    @functools.cached_property
    def for_encoding(self) -> Trained[Any]:
        """For whole texts."""
        from jaxemb.nn.quantised import quantise_blocks

        trained = self.on_device
        if not self.takes_int8(many_rows=True):
            return trained
        return trained._replace(params=quantise_blocks(trained.params, many_rows=True))

    @functools.cached_property
    def for_decoding(self) -> Trained[Any]:
        """For a token at a time."""
        from jaxemb.nn.quantised import quantise_decoder

        trained = self.on_device
        if not self.takes_int8(many_rows=False):
            return trained
        return trained._replace(params=quantise_decoder(trained.params))

    @property
    def for_scoring(self) -> Trained[Any]:
        """Those that would answer, so that a score shows what quantising costs."""
        if self.dtype == "float32":
            return self.trained
        return self.for_decoding if self.spec.decoder else self.for_encoding

    @functools.cached_property
    def decoder_params(self) -> "Spread":
        from jaxemb.distributed.parallel import Spread

        return Spread(self.for_decoding.params)

    def takes_int8(self, *, many_rows: bool) -> bool:
        from jaxemb.nn import quantised

        if self.dtype != "int8":
            return False
        if not (is_faster := quantised.is_faster(many_rows=many_rows)):
            log.warning("For this work, int8 is no faster here than float32, so that is used.")
        return is_faster

    @property
    def module(self) -> Any:
        make, _ = ability(self, "module", "flax()")
        return make(self.trained.config, len(self.trained.vocabulary))

    def lexicon(self) -> Lexicon:
        """A table that takes running the model on every word is worked out only when asked for."""
        if not self.trained.config.reads_spellings:
            return Lexicon(self.spec.word_table(self.trained))
        own = self.trained.vocabulary
        counts = own.counts if own.counts.any() else None
        listed = VectorTable(own.words, np.zeros((len(own), 0)), own.tokenizer, counts)
        return Lexicon(listed, self.char_embedder)

    def embedder(self, tokenizer: str | None = None, prompt: str | None = None) -> Embedder:
        if tokenizer not in self._embedders:  # Each keeps its copies on the devices.
            make, _ = ability(self, "embedder", "embed")
            self._embedders[tokenizer] = make(self.module, self.for_encoding, tokenizer)
        embedder: Any = self._embedders[tokenizer]
        if prompt is not None and self.trained.pooling:
            return embedder.prompted(prompt)
        Prompts().text(prompt)  # It has none, so this only checks the name.
        return embedder

    def char_embedder(self) -> Embedder | None:
        """What gives a vector to any word, by its spelling."""
        # Asked in this order, so that no checkpoint is read to learn that a table cannot.
        may = self.are_contextual and not self.read_subwords
        return self.embedder() if may and self.trained.config.reads_spellings else None


def ability(
    weights: Weights | None, name: str, asked: str, among: Sequence[str] | None = None
) -> tuple[Any, Weights]:
    """A function that only some model specs have, with the weights to call it on."""
    is_eligible = weights and (among is None or weights.model in among)
    if weights and is_eligible and (function := getattr(weights.spec, name)):
        return function, weights
    *others, last = (one for one in among or models.BUILT_IN if getattr(models.spec_of(one), name))
    able = f"{', '.join(others)} or {last}" if others else last
    this = weights.model if weights else "a table of word vectors"
    raise UnableError(f"{asked} needs {able}, and this is {this}.")


def check_dtype(weights: Weights | None, dtype: str) -> None:
    check_choice("dtype", dtype, ANSWER_DTYPES)
    if dtype != "float32":
        ability(weights, "translation", f"--dtype {dtype}")


def table_embedder(
    lexicon: Lexicon, tokenizer: str | None, prompt: str | None, *, counts_unknown: bool
) -> Embedder:
    """The mean of words, unless the table is from a static folder, which says how to embed."""
    plain = lexicon.embedder(tokenizer)
    if lexicon.static and tokenizer:
        raise JaxembError("This model reads text by its own tokenizer. Leave out --tokenizer.")
    if lexicon.static:
        return FolderEmbedder(
            lexicon.static, plain, prompt, None if counts_unknown else lexicon.engine
        )
    Prompts().text(prompt)  # It has none, so this only checks the name.
    return plain
