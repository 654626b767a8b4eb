"""One vector for each word from a contextual model (Bommasani, Davis and Cardie 2020)."""

import itertools
import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from jaxemb.data.passages import DOCUMENT_END, chunks, spooled
from jaxemb.data.sources import CorpusLike, Source, open_source
from jaxemb.errors import JaxembError, plural
from jaxemb.inference.alignment import Segmented, Use
from jaxemb.inference.embedding import CONTEXT_PREFIX, Embedder, embed_batches, embed_uses
from jaxemb.inference.words import Lexicon
from jaxemb.io.reading import Decoding
from jaxemb.progress import Meter
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors.options import DistilOptions
from jaxemb.vectors.table import VectorTable

_WORDS = get_tokenizer("words")
USUAL_LAYER = 1  # Higher ones tell more of the sentence, and less of the word.
_USUAL_VOCAB = 50_000
_CONTEXT_WORDS = 48

log = logging.getLogger(__name__)


def distil(
    lexicon: Lexicon,
    embedder: Callable[[], Embedder],
    corpus: CorpusLike | None,
    options: DistilOptions,
    *,
    reads_words: bool,
    lenient: bool,
) -> VectorTable:
    """Each word's mean over `corpus`, or else its vector as a text by itself."""
    most, layer = options.max_vocab, USUAL_LAYER if options.layer is None else options.layer
    if options.tokens and (corpus is not None or options != DistilOptions(tokens=True)):
        raise JaxembError("--tokens writes the table as it is, and takes no other option.")
    if corpus is not None:
        decoding, field = Decoding(options.encoding, lenient), options.text_field
        source = open_source(corpus, decoding, text_field=field, data_dir=options.data_dir)
        return _in_contexts(embedder(), source, layer, options)
    if options != DistilOptions(layer=options.layer, max_vocab=most, tokens=options.tokens):
        raise JaxembError("Without --corpus, only --layer and --max-vocab have an effect.")
    if options.tokens or (reads_words and options.layer is None):
        table = lexicon.to_search()
        counts = None if table.counts is None else table.counts[:most]
        return VectorTable(table.words[:most], table.vectors[:most], table.tokenizer, counts)
    words = lexicon.to_search().words if reads_words else lexicon.whole_words()
    return _alone(embedder(), words[:most], layer)


def _alone(embedder: Embedder, words: list[str], layer: int) -> VectorTable:
    found = list(embed_uses(embedder, [Use(word, 0, len(word)) for word in words], layer))
    return _of_known(words, [vector for vector, _ in found], [known for _, known in found])


def _in_contexts(
    embedder: Embedder, source: Source, layer: int, options: DistilOptions
) -> VectorTable:
    """The corpus is read until each word has had so many contexts."""
    with spooled(source.passages, Path(tempfile.gettempdir())) as spool:
        uses = (word for text in _contexts(embedder, spool.passages()) for word in text.words)
        most = options.max_vocab or _USUAL_VOCAB
        counted = Counter(map(_WORDS.normalize, uses)).most_common(most)
        if not (counts := {word: count for word, count in counted if count >= options.min_count}):
            raise JaxembError(f"No word in {source.name} reaches --min-count {options.min_count}.")
        words, totals = list(counts), np.array(list(counts.values()))
        if not options.contexts:
            return _alone(embedder, words, layer)
        rows, wanted = dict(zip(words, itertools.count())), np.minimum(totals, options.contexts)

        def rows_of(found: list[str]) -> np.ndarray:
            """Any other word gets a spare row."""
            return np.array([rows.get(_WORDS.normalize(word), len(words)) for word in found], int)

        def useful_contexts() -> Iterator[Segmented]:
            missing = np.append(wanted, 0)
            for text in _contexts(embedder, spool.passages()):
                if missing[present := rows_of(text.words)].max() > 0:
                    np.subtract.at(missing, present, 1)
                    yield text

        sums = np.zeros((len(words) + 1, embedder([], "word", layer).vectors.shape[1]))
        seen = np.zeros(len(sums), int)
        with Meter("embedding", total=int(wanted.sum())) as meter:
            for batch in embed_batches(embedder, useful_contexts(), "word", layer):
                present = rows_of(batch.words)[batch.known]
                np.add.at(sums, present, batch.vectors[batch.known])
                np.add.at(seen, present, 1)
                if done := int(np.minimum(seen[:-1], wanted).sum()):
                    meter.update(done, f"{seen.sum():,} words in context")
    return _of_known(words, sums[:-1] / np.maximum(seen[:-1, None], 1), seen[:-1] > 0, totals)


def _contexts(embedder: Embedder, passages: Iterable[str]) -> Iterator[Segmented]:
    """Lines cut short, so that a rare word does not cost a whole paragraph."""
    for chunk in chunks(passages, blank_lines_end=False):
        for line in chunk.replace(DOCUMENT_END, "").split("\n"):
            words, stop = embedder.split(line), 0
            for some in np.array_split(np.array(words, object), 1 + len(words) // _CONTEXT_WORDS):
                start = stop
                for word in some:
                    stop = max(stop, line.find(word, stop) + len(word))
                if len(some):
                    yield Segmented(CONTEXT_PREFIX + line[start:stop].strip(), some.tolist())


def _of_known(
    words: list[str], vectors: ArrayLike, known: ArrayLike, counts: np.ndarray | None = None
) -> VectorTable:
    if not (kept := np.array(known, bool)).any():
        raise JaxembError("The model knows none of the words. Check that it suits their language.")
    if not kept.all():
        log.warning("Left out %s that the model cannot spell.", plural((~kept).sum(), "word"))
    rows, counts = np.array(vectors, np.float32)[kept], None if counts is None else counts[kept]
    return VectorTable(list(itertools.compress(words, kept)), rows, _WORDS, counts)
