"""A collection on disk: its documents' ids, and their texts cut into passages."""

import array
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxemb.batching import batches_by_size
from jaxemb.data.documents import Document
from jaxemb.errors import JaxembError, excerpt
from jaxemb.progress import Meter
from jaxemb.retrieval.columns import Columns

PASSAGE_BYTES = 3000  # Of UTF-8: about 450 English words, or 1,000 Chinese characters.

_BATCH_CHARACTERS, _OF_A_DOCUMENT, _PASSAGES_AT_ONCE = 1 << 21, 100, 1024
# The best first: a blank line, the end of a sentence, and any gap between words.
_CUTS = [re.compile(cut) for cut in (r"\n\s*\n", r"[.!?]\s|[。！？]", r"[\s，；、]")]


def split_text(text: str, length: Callable[[str], int], limit: int) -> list[str]:
    """Parts of about equal length and at most `limit`, which joined are the text again."""
    if len(text) < 2 or (parts := math.ceil(length(text) / limit)) < 2:
        return [text]
    middle, reach = max(1, len(text) * (parts // 2) // parts), len(text) // (5 * parts)
    near = (cut.finditer(text, middle - reach, middle + reach) for cut in _CUTS)
    ends = next(filter(None, ([match.end() for match in found] for found in near)), [middle])
    cut = min(ends, key=lambda end: abs(end - middle))
    return split_text(text[:cut], length, limit) + split_text(text[cut:], length, limit)


class Collection:
    """A blank document has an id but no passage, and so is never found."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._ids, self._id_bounds = columns.read("ids", "u1"), columns.read("id_bounds", "<i8")
        self._texts, self._bounds = columns.read("texts", "u1"), columns.read("text_bounds", "<i8")
        self.owners = columns.read("owners", "<i8")  # Each passage's document, in rising order.

    @classmethod
    def write(
        cls, columns: Columns, documents: Iterable[Document], name: str, *, progress: bool = True
    ) -> "Collection":
        hashes, ends = array.array("q"), {"id": 0, "text": 0}

        def append(kind: str, strings: Iterable[str]) -> None:
            encoded = list(map(str.encode, strings))
            bounds = np.cumsum([ends[kind], *map(len, encoded)])
            columns.append(f"{kind}s", np.frombuffer(b"".join(encoded), "u1"), "u1")
            columns.append(f"{kind}_bounds", bounds[1:], "<i8")
            ends[kind] = int(bounds[-1])

        def size(document: Document) -> int:
            return _OF_A_DOCUMENT + len(document.text)

        for kind in ends:
            columns.append(f"{kind}_bounds", [0], "<i8")
        with Meter("reading", visible=progress) as meter:
            for batch in batches_by_size(documents, size, _BATCH_CHARACTERS):
                split = [_passages_of(document.text) for document in batch]
                owners = len(hashes) + np.arange(len(batch)).repeat(list(map(len, split)))
                columns.append("owners", owners, "<i8")
                append("text", itertools.chain.from_iterable(split))
                append("id", (document.id for document in batch))
                hashes.extend(hash(document.id) for document in batch)
                meter.update(len(hashes), f"{len(hashes):,} documents")
        if not ends["text"]:
            raise JaxembError(f"Found no text in {name}. Give it a document on each line or row.")
        (collection := cls(columns))._check_distinct(np.array(hashes), name)
        return collection

    def __len__(self) -> int:
        return len(self._id_bounds) - 1

    @property
    def mean_bytes(self) -> float:
        """Those of a passage."""
        return len(self._texts) / len(self.owners)

    def id(self, document: int) -> str:
        return _decoded(self._ids[self._id_bounds[document] : self._id_bounds[document + 1]])

    def text(self, document: int) -> str:
        start, stop = self._bounds[self.owners.searchsorted([document, document + 1])]
        return _decoded(self._texts[start:stop])

    def passage(self, number: int) -> str:
        return _decoded(self._texts[self._bounds[number] : self._bounds[number + 1]]).strip()

    def passages(self, label: str, *, progress: bool = True) -> Iterator[str]:
        with Meter(label, total=(total := len(self.owners)), visible=progress) as meter:
            for first in range(0, total, _PASSAGES_AT_ONCE):
                bounds = self._bounds[first : first + _PASSAGES_AT_ONCE + 1]
                data = self.columns.read("texts", "u1", int(bounds[0]), int(bounds[-1])).tobytes()
                spans = itertools.pairwise((bounds - bounds[0]).tolist())
                yield from (data[start:stop].decode() for start, stop in spans)
                meter.update(done := first + len(bounds) - 1, f"{done:,} passages")

    def _check_distinct(self, hashes: np.ndarray, name: str) -> None:
        """Only ids whose hashes meet are compared, since a set of all would take much memory."""
        ordered, firsts = np.sort(hashes), dict[str, int]()
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        for document in map(int, np.flatnonzero(np.isin(hashes, repeated))):
            if (first := firsts.setdefault(id_ := self.id(document), document)) != document:
                raise JaxembError(
                    f"The id {excerpt(id_)} is repeated in {name}: its documents {first + 1:,} and "
                    f"{document + 1:,} both have it. Give each its own, or choose another field "
                    "with --id-field."
                )


def _passages_of(text: str) -> list[str]:
    return split_text(text, lambda part: len(part.encode()), PASSAGE_BYTES) if text.strip() else []


def _decoded(data: np.ndarray) -> str:
    return data.tobytes().decode()
