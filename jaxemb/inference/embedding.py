"""Texts through any model's embedder, in batches of bounded size, and the embedder of a table."""

import collections
import functools
import itertools
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.batching import batches_by_size
from jaxemb.data.passages import Layout, between_tokens, given_texts
from jaxemb.data.phrases import join_words
from jaxemb.errors import JaxembError, check_choice
from jaxemb.inference.alignment import Segmented, Text, Use, given_words
from jaxemb.io.reading import Decoding
from jaxemb.io.writing import atomic_file
from jaxemb.progress import Meter
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors.table import VectorTable, unit

# GPT's first state is unlike all others, and a word with no space before it is another token.
CONTEXT_PREFIX = "\n "

_BATCH_CHARACTERS = 1 << 18
_CHARACTERS_IN_A_WORD, _CHARACTERS_OF_A_BLANK = 6, 4
_WORDS_AT_ONCE = 1 << 15
_SIF_SMOOTHING = 1e-3
_LONGEST_STORED_WORD = 100
_OTHER_FORMATS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx", ".npy", ".safetensors")

Layer = int | Literal["all"]

log = logging.getLogger(__name__)


class Embedded(NamedTuple):
    """A vector for each word or for each text: [D], or [L, D] for all layers."""

    vectors: Float[np.ndarray, "..."]
    words: list[str]  # Of all the texts, end to end. A table leaves them out of its means.
    lengths: Int[np.ndarray, " texts"]
    known: Bool[np.ndarray, " words"]
    cut: int = 0  # The texts whose ends were left out.


class Embedder(Protocol):
    def split(self, text: str) -> list[str]:
        """The words that it makes of raw text."""

    def __call__(self, texts: Sequence[Text], pool: str | None, layer: Layer) -> Embedded:
        """Without `pool`, a text has its model's usual vector."""

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        """Says, once for all batches, what the vectors leave out."""


def embed_batches(
    embedder: Embedder, texts: Iterable[Text], pool: str | None, layer: Layer
) -> Iterator[Embedded]:
    """The first batch is empty. It checks the options at once, and gives no texts a shape."""
    limit = _BATCH_CHARACTERS // (16 if (pool, layer) == ("word", "all") else 1)
    known, cut = [np.zeros(0, bool)], 0
    yield embedder([], pool, layer)
    for batch in batches_by_size(texts, _characters, limit):
        yield (found := embedder(batch, pool, layer))
        known.append(found.known)
        cut += found.cut
    embedder.warn(np.concatenate(known), cut)


def embed_texts(embedder: Embedder, texts: Iterable[Text], pool: str | None, layer: Layer) -> Any:
    """One array, or for the pool "word" a list with an array for each text."""
    given = (text for _, text in given_texts(texts, "The texts", Layout(Decoding())))
    batches = embed_batches(embedder, given, pool, layer)
    if pool != "word":
        return np.concatenate([found.vectors for found in batches])
    return [text for f in batches for text in np.split(f.vectors, f.lengths.cumsum())[:-1]]


def embed_uses(
    embedder: Embedder, uses: Sequence[Use], layer: Layer, label: str = "embedding"
) -> Iterator[tuple[Float[np.ndarray, "..."], bool]]:
    """Each one's mean over the words that the embedder makes of it, and whether it knows them."""
    pending: collections.deque[slice] = collections.deque()

    def segmented(use: Use) -> Segmented:
        # Cut in three, or the embedder's own words might run across the edges of this one.
        text, start, stop = use
        before, inside, after = map(embedder.split, (text[:start], text[start:stop], text[stop:]))
        pending.append(slice(len(before), len(before) + len(inside)))
        return Segmented(CONTEXT_PREFIX + text, before + inside + after)

    with Meter(label, total=len(uses)) as meter:
        done = 0
        for found in embed_batches(embedder, map(segmented, uses), "word", layer):
            for first in found.lengths.cumsum() - found.lengths:
                own = pending.popleft()
                vectors, known = found.vectors[first:][own], found.known[first:][own]
                yield vectors.sum(axis=0) / max(1, len(vectors)), bool(known.size and known.all())
                meter.update(done := done + 1, f"{done:,} words")


def write_embeddings(
    batches: Iterable[Embedded], name: str, out: Path, *, by_word: bool, overwrite: bool
) -> dict[str, Any]:
    """Writes those of the file `name` as npz, and returns what was counted."""
    if out.suffix.lower() in _OTHER_FORMATS:
        raise JaxembError(f"Embeddings are written as npz, so name {out} {out.stem}.npz.")
    words, lengths, known, texts, cut = list[str](), [], [], 0, 0
    # The rows wait on disk, since an array's length is written before its values.
    with (
        atomic_file(out, overwrite=overwrite) as file,
        tempfile.TemporaryFile(dir=out.parent) as spool,
        Meter("embedding") as meter,
    ):
        for found in batches:
            spool.write(found.vectors.tobytes())
            words += found.words if by_word else []
            lengths.append(found.lengths)
            known.append(found.known)
            texts, cut = texts + len(found.lengths), cut + found.cut
            meter.update(texts, f"{texts:,} texts")
        if not len(is_known := np.concatenate(known)):
            raise JaxembError(f"Found no words in {name}. Give it a text on each line.")
        spool.flush()
        shape = (len(words) if by_word else texts, *found.vectors.shape[1:])
        vectors = np.memmap(spool, np.float32, "r", shape=shape)
        of_words: Any = {"words": _word_array(words), "known": is_known} if by_word else {}
        np.savez(file, embeddings=vectors, lengths=np.concatenate(lengths), **of_words)
    counts = {"texts": texts, "words": len(is_known), "unknown": int((~is_known).sum()), "cut": cut}
    return {"out": str(out), "shape": list(shape)} | counts


class StaticEmbedder:
    """A word that not even its n-grams know is a zero vector, and means leave it out."""

    def __init__(self, table: VectorTable, tokenizer_name: str | None = None) -> None:
        """Cuts raw text with the named tokenizer, or else as the table does."""
        self._table, self._named = table, tokenizer_name and get_tokenizer(tokenizer_name)

    def split(self, text: str) -> list[str]:
        table, tokenizer = self._table, self._named or self._table.text_tokenizer
        tokens, rows = tokenizer.split(text) if self._named else table.split(text), table.rows
        if table.spells_with_case:
            return tokens
        # A file of vectors may be cased, so a word as written comes before its normal form.
        words = [token if token in rows else tokenizer.normalize(token) for token in tokens]
        return join_words(words, tokenizer.phrases, rows) if tokenizer.phrases else words

    def __call__(self, texts: Sequence[Text], pool: str | None, layer: Layer) -> Embedded:
        check_pool(pool, has_cls=False, is_table=True)
        all_layers = layer_index(layer, 1) is None
        found = self._of_words(texts) if pool == "word" else self._of_texts(texts, pool == "sif")
        return found._replace(vectors=found.vectors[:, None]) if all_layers else found

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        if (unknown := int((~known).sum())) > len(known) / 4:
            fault = "have no vector: they are zeros, and means leave them out"
            advice = "Check that the text's language and --tokenizer suit the model."
            log.warning("%d of %d words %s. %s", unknown, len(known), fault, advice)

    def _of_words(self, texts: Sequence[Text]) -> Embedded:
        split = [list(itertools.chain.from_iterable(self._chunks(text))) for text in texts]
        vectors, known = self._table.look_up(words := [word for text in split for word in text])
        return Embedded(vectors, words, np.array(list(map(len, split)), np.int64), known)

    def _of_texts(self, texts: Sequence[Text], sif: bool) -> Embedded:
        """Only a few words' vectors are held at once, however long a text is."""
        sums, known = np.zeros((len(texts), self._table.dim)), [np.zeros(0, bool)]
        lengths, counts = np.zeros((2, len(texts)), np.int64)
        chunks = ((n, words) for n, text in enumerate(texts) for words in self._chunks(text))
        for batch in batches_by_size(chunks, lambda chunk: len(chunk[1]), _WORDS_AT_ONCE):
            vectors, has = self._table.look_up(every := [w for _, words in batch for w in words])
            if sif:  # A word that only its n-grams know is rare.
                rows = [-1 if (row := self._table.find(word)) is None else row for word in every]
                vectors *= self._sif[0][rows, None]
            known.append(has)
            stop = 0
            for n, words in batch:
                own = slice(stop, stop := stop + len(words))
                sums[n] += vectors[own].sum(axis=0, dtype=np.float64)
                lengths[n] += len(words)
                counts[n] += np.count_nonzero(has[own])
        means = sums / np.maximum(counts, 1)[:, None]
        means -= np.outer(means @ self._sif[1], self._sif[1]) if sif else 0
        return Embedded(means.astype(np.float32), [], lengths, np.concatenate(known))

    @functools.cached_property
    def _sif(self) -> tuple[Float[np.ndarray, " V1"], Float[np.ndarray, " D"]]:
        """The weights a / (a + p) of Arora, Liang and Ma (2017), and the direction to remove.

        They fit that on the texts. Here it is the mean text's, so that no text affects another.
        """
        weights = _SIF_SMOOTHING / (_SIF_SMOOTHING + (shares := self._table.frequencies))
        common = unit((shares * weights).astype(np.float32) @ self._table.vectors)
        return np.append(weights, 1).astype(np.float32), common

    def _chunks(self, text: Text) -> Iterable[list[str]]:
        blocks = (
            map(self.split, between_tokens(text)) if isinstance(text, str) else [given_words(text)]
        )
        for words in blocks:
            yield from (words[n : n + _WORDS_AT_ONCE] for n in range(0, len(words), _WORDS_AT_ONCE))


def check_pool(pool: str | None, *, has_cls: bool, is_table: bool = False) -> None:
    check_choice("pooling", pool or "mean", ("word", "mean", "cls", "sif"))
    if pool == "sif" and not is_table:
        raise JaxembError("--pool sif is for a table of vectors, which `jaxemb export` can distil.")
    if pool == "cls" and not has_cls:
        raise JaxembError("--pool cls needs a BERT model, which has that token. Use mean or word.")


def layer_index(layer: Layer, layers: int) -> int | None:
    """The layer's number from 0, or None for all."""
    if layer == "all":
        return None
    if not isinstance(layer, int | np.integer) or not -layers <= layer < layers:
        raise JaxembError(
            f"There is no --layer {layer}: the model has {layers}, numbered from 0. "
            "Give one of those, -1 for the last, or all."
        )
    return int(layer) % layers


def _characters(text: Text) -> int:
    raw = text.text if isinstance(text, Segmented) else text
    length = len(raw) if isinstance(raw, Sized) else 0
    return _CHARACTERS_OF_A_BLANK + length * (1 if isinstance(raw, str) else _CHARACTERS_IN_A_WORD)


def _word_array(words: list[str]) -> np.ndarray:
    """NumPy pads every string to the longest, so one long one would swell them all."""
    most = _LONGEST_STORED_WORD
    if long := sum(len(word) > most for word in words):
        log.warning("%d words are stored by their first %d characters.", long, most)
    return np.array(words, f"U{most}" if long else str)
