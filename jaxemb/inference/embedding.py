"""Texts through any model's embedder, in batches of bounded size."""

import collections
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.batching import batches_by_size, ranges_by_size
from jaxemb.data.passages import Layout, given_texts
from jaxemb.errors import JaxembError, check_choice, plural
from jaxemb.inference.alignment import Segmented, Text, Use
from jaxemb.io.reading import Decoding
from jaxemb.io.writing import atomic_file
from jaxemb.progress import Meter

# GPT's first state is unlike all others, and a word with no space before it is another token.
CONTEXT_PREFIX = "\n "

_BATCH_CHARACTERS = 1 << 18
_CHARACTERS_IN_A_WORD, _CHARACTERS_OF_A_BLANK = 6, 4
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
    for batch in _batches(texts, limit):
        yield (found := embedder(batch, pool, layer))
        known.append(found.known)
        cut += found.cut
    embedder.warn(np.concatenate(known), cut)


def embed_texts(embedder: Embedder, texts: Iterable[Text], pool: str | None, layer: Layer) -> Any:
    """One array, or for the pool "word" a list with an array for each text."""
    given = (text for _, text in given_texts(texts, "The texts", Layout(Decoding())))
    batches = embed_batches(embedder, texts if _are_strings(texts) else given, pool, layer)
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


def _are_strings(texts: Iterable[Text]) -> bool:
    """Such a list needs no step for each text, which would cost a table as much as embedding."""
    return isinstance(texts, list) and {*map(type, texts)} == {str}


def _batches(texts: Any, limit: int) -> Iterator[list[Text]]:
    if not _are_strings(texts):
        return batches_by_size(texts, _characters, limit)
    sizes = _CHARACTERS_OF_A_BLANK + np.fromiter(map(len, texts), int)
    return (texts[own.start : own.stop] for own in ranges_by_size(sizes, limit))


def _characters(text: Text) -> int:
    raw = text.text if isinstance(text, Segmented) else text
    length = len(raw) if isinstance(raw, Sized) else 0
    return _CHARACTERS_OF_A_BLANK + length * (1 if isinstance(raw, str) else _CHARACTERS_IN_A_WORD)


def _word_array(words: list[str]) -> np.ndarray:
    """NumPy pads every string to the longest, so one long one would swell them all."""
    most = _LONGEST_STORED_WORD
    if long := sum(len(word) > most for word in words):
        log.warning("Stored only the first %d characters of %s.", most, plural(long, "word"))
    return np.array(words, f"U{most}" if long else str)
