"""Texts' vectors as model2vec or a StaticEmbedding of sentence-transformers makes them."""

import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from jaxemb.errors import JaxembError, check_string
from jaxemb.inference.alignment import Segmented, Text, given_words
from jaxemb.inference.embedding import Embedded, Embedder, Layer, layer_index
from jaxemb.trained import StaticModel
from jaxemb.vectors.table import unit

log = logging.getLogger(__name__)


class FolderEmbedder:
    """The model's own mean, over its tokens. Any other pooling is left to the `plain` table."""

    def __init__(self, model: StaticModel, plain: Embedder, prompt: str | None) -> None:
        self._model, self._plain = model, plain
        self._prompt, self._is_asked = model.prompts.text(prompt), prompt is not None

    def split(self, text: str) -> list[str]:
        return self._plain.split(text)

    def __call__(self, texts: Sequence[Text], pool: str | None, layer: Layer) -> Embedded:
        if pool not in (None, "mean"):
            if self._is_asked and self._prompt:
                raise JaxembError("--prompt needs the model's own pooling. Leave out --pool.")
            return self._plain(texts, pool, layer)
        model, unknown = self._model, self._model.subwords.unknown_id
        whole = [self._prompt + _raw(text) for text in texts]
        found = model.subwords.ids([text[: model.max_characters] for text in whole])
        limit, is_right = model.max_tokens, model.truncation_side == "right"
        kept = slice(-limit, None) if limit and not is_right else slice(limit)
        means, cut = np.zeros((len(texts), model.vectors.shape[1])), 0
        known = [np.zeros(0, bool)]
        for mean, text, all_ids in zip(means, whole, found, strict=True):
            ids = np.array(all_ids[kept], np.int64)
            cut += len(ids) < len(all_ids) or len(text) > (model.max_characters or len(text))
            known.append(ids != unknown)
            # By distinct rows, so that a long text takes no more memory than the table.
            rows, counts = np.unique_counts(ids[known[-1]] if model.skips_unknown else ids)
            mean += counts @ model.vectors[rows] / max(1, counts.sum())
        vectors = (unit(means) if model.normalizes else means.astype(np.float32))[:, : model.dim]
        vectors = vectors[:, None] if layer_index(layer, 1) is None else vectors
        lengths = np.array(list(map(len, known[1:])), np.int64)
        return Embedded(np.ascontiguousarray(vectors), [], lengths, np.concatenate(known), cut)

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        self._model.subwords.warn_if_much_is_unknown(int((~known).sum()), len(known))
        if cut:
            limit = self._model.max_tokens
            log.warning(f"{cut:,} texts were cut to the model's limit of about {limit} tokens.")


def _raw(text: Text) -> str:
    if isinstance(text, Segmented):
        return text.text
    check_string(raw := text if isinstance(text, str) else " ".join(given_words(text)), "A text")
    return raw
