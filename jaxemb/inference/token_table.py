"""Distils a transformer into a table of its tokens, whose mean is a good vector for a text.

As in model2vec, each token goes through the model alone, PCA narrows the result, and common tokens
are scaled down. Here PCA weighs a token by its part in a text's vector, and half whitens.
"""

import re
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Float

from jaxemb.config import flag
from jaxemb.data.counting import no_words
from jaxemb.data.passages import DOCUMENT_END, chunk_batches
from jaxemb.data.sources import CorpusLike, open_source
from jaxemb.errors import JaxembError
from jaxemb.inference.distillation import USUAL_LAYER
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.subwords import Subwords
from jaxemb.trained import StaticModel, Trained
from jaxemb.vectors.compression import check_narrower, principal_axes
from jaxemb.vectors.options import DistilOptions

SMOOTHING = 7e-4  # A token of frequency p has the weight a / (a + p).
WHITENING = 0.25  # Each axis is divided by its variance to this power.

_USUAL_DIM = 256
_PRIOR_TOKENS = 100_000  # Zipf's law counts as much as a corpus of so many.
_RANK_OF_THE_UNRANKED = 1 / 8  # As a share of the vocabulary.
_LEAST_VARIANCE = 1e-4  # As a share of the most. Below it is only rounding, which must not grow.
_SPARE = re.compile(r"\[unused\d+\]")


def distil_tokens(
    embedder: Any,
    trained: Trained[Any],
    corpus: CorpusLike | None,
    options: DistilOptions,
    *,
    dim: int | None,
    lenient: bool,
) -> StaticModel:
    """`corpus` tells how common each token is."""
    for name in ("contexts", "min_count", "max_vocab", "tokens"):
        if getattr(options, name) != getattr(DistilOptions, name):
            raise JaxembError(
                f"--format model2vec keeps all of this model's tokens. Leave out {flag(name)}."
            )
    check_narrower(dim := dim or min(_USUAL_DIM, trained.config.dim), trained.config.dim)
    subwords, counts = trained.vocabulary.subwords, trained.vocabulary.counts
    if corpus is not None:
        decoding, field = Decoding(options.encoding, lenient), options.text_field
        source = open_source(corpus, decoding, text_field=field, data_dir=options.data_dir)
        counts = np.zeros(len(subwords), np.int64)
        for texts in chunk_batches(source.passages, blank_lines_end=False):
            ids = [
                id_ for own in subwords.ids([t for t in texts if t != DOCUMENT_END]) for id_ in own
            ]
            counts += np.bincount(np.array(ids, int), minlength=len(counts))
        if not counts.any():
            raise no_words(source.name)
    shares = (counts + _PRIOR_TOKENS * zipf_shares(subwords)) / (counts.sum() + _PRIOR_TOKENS)
    usual = -1 if trained.pooling else USUAL_LAYER
    vectors = embedder.token_vectors(usual if options.layer is None else options.layer)
    table = weighted_table(vectors, shares, dim)
    return StaticModel(subwords, table, normalizes=True, skips_unknown=True)


def weighted_table(
    vectors: Float[np.ndarray, "V D"], shares: Float[np.ndarray, " V"], dim: int
) -> Float[np.ndarray, "V dim"]:
    weights = SMOOTHING / (SMOOTHING + shares)
    centred = vectors - np.average(vectors, axis=0, weights=shares * weights).astype(np.float32)
    axes, variances = principal_axes(centred, shares * weights**2, dim)
    scales = np.maximum(variances / variances[0], _LEAST_VARIANCE) ** -WHITENING
    return (centred @ axes * scales * weights[:, None]).astype(np.float32)


def zipf_shares(subwords: Subwords) -> Float[np.ndarray, " V"]:
    """A tokenizer lists its tokens by frequency, but for spare ones and its alphabet.

    Were BERT's 2,000 such tokens ranked, `the` would seem rarer than every Chinese character.
    """
    is_unigram = isinstance(subwords.backend.model, tokenizers.models.Unigram)
    plain = [(token or "").removeprefix("##") for token in subwords.tokens]
    are_used = np.array([bool(token) and not _SPARE.fullmatch(token) for token in plain])
    are_ranked = are_used & [is_unigram or token.isascii() or len(token) > 1 for token in plain]
    ranks = np.where(are_ranked, are_ranked.cumsum(), _RANK_OF_THE_UNRANKED * len(plain))
    return (uses := are_used / (1 + ranks)) / uses.sum()
