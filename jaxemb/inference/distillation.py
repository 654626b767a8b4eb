"""One vector for each word from a contextual model (Bommasani, Davis and Cardie 2020)."""

import itertools
import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxemb.data.passages import DOCUMENT_END, chunks, spooled
from jaxemb.data.sources import Source
from jaxemb.errors import JaxembError
from jaxemb.inference.embedding import Embedder, Segmented, embed_batches
from jaxemb.inference.uses import OPENING, Use, embed_uses
from jaxemb.progress import Meter
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors.table import VectorTable

_WORDS = get_tokenizer("words")
_CONTEXT_WORDS = 48

log = logging.getLogger(__name__)


def alone(embedder: Embedder, words: list[str], layer: int) -> VectorTable:
    """Each word as a text by itself. Those that the model does not know are left out."""
    found = []
    with Meter("embedding", total=len(words)) as meter:
        for one in embed_uses(embedder, (Use(word, 0, len(word)) for word in words), layer):
            found.append(one)
            meter.update(len(found), f"{len(found):,} words")
    return _table(words, [one.vector for one in found], [one.known for one in found])


def in_contexts(
    embedder: Embedder, source: Source, layer: int, *, contexts: int, min_count: int, max_vocab: int
) -> VectorTable:
    """The mean of each word's vectors in a corpus, read until it has had so many `contexts`."""
    with spooled(source.passages, Path(tempfile.gettempdir())) as spool:
        uses = (word for piece in _pieces(embedder, spool.passages()) for word in piece.words)
        counted = Counter(map(_WORDS.normalize, uses)).most_common(max_vocab)
        if not (counts := {word: count for word, count in counted if count >= min_count}):
            raise JaxembError(f"No word in {source.name} reaches --min-count {min_count}.")
        words, totals = list(counts), np.array(list(counts.values()))
        if not contexts:
            return alone(embedder, words, layer)
        rows, wanted = dict(zip(words, itertools.count())), np.minimum(totals, contexts)

        def rows_of(found: list[str]) -> np.ndarray:
            """Any other word gets a spare row."""
            return np.array([rows.get(_WORDS.normalize(word), len(words)) for word in found], int)

        def useful(pieces: Iterable[Segmented]) -> Iterator[Segmented]:
            missing = np.append(wanted, 0)
            for piece in pieces:
                if missing[present := rows_of(piece.words)].max() > 0:
                    np.subtract.at(missing, present, 1)
                    yield piece

        sums = np.zeros((len(words) + 1, embedder([], "word", layer).vectors.shape[1]))
        seen, chosen = np.zeros(len(sums), int), useful(_pieces(embedder, spool.passages()))
        with Meter("embedding", total=int(wanted.sum())) as meter:
            for batch in embed_batches(embedder, chosen, "word", layer):
                present = rows_of(batch.words)[batch.known]
                np.add.at(sums, present, batch.vectors[batch.known])
                np.add.at(seen, present, 1)
                if done := int(np.minimum(seen[:-1], wanted).sum()):
                    meter.update(done, f"{seen.sum():,} words in context")
    return _table(words, sums[:-1] / np.maximum(seen[:-1, None], 1), seen[:-1] > 0, totals)


def _pieces(embedder: Embedder, passages: Iterable[str]) -> Iterator[Segmented]:
    """Lines in short pieces, so that a rare word does not cost a whole paragraph."""
    for chunk in chunks(passages, blank_lines_end=False):
        for line in chunk.replace(DOCUMENT_END, "").split("\n"):
            words, stop = embedder.split(line), 0
            for some in np.array_split(np.array(words, object), 1 + len(words) // _CONTEXT_WORDS):
                start = stop
                for word in some:
                    stop = max(stop, line.find(word, stop) + len(word))
                if len(some):
                    yield Segmented(OPENING + line[start:stop].strip(), some.tolist())


def _table(
    words: list[str],
    vectors: Iterable[np.ndarray],
    known: Iterable[bool],
    counts: np.ndarray | None = None,
) -> VectorTable:
    if not (kept := np.array([*known], bool)).any():
        raise JaxembError("The model knows none of the words. Check that it suits their language.")
    if not kept.all():
        log.warning("%s words that the model cannot spell are left out.", f"{(~kept).sum():,}")
    rows, counts = np.array([*vectors], np.float32)[kept], None if counts is None else counts[kept]
    return VectorTable(list(itertools.compress(words, kept)), rows, _WORDS, counts)
