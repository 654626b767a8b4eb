"""Builds an index of a collection, opens one, and searches it.

An index is a folder with the file INDEX, which names the subfolder that holds the rest. A new
index gets a new subfolder, so that no file of the one that it replaces can mix with its own.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from jaxemb import models, terminal
from jaxemb.api.load import load
from jaxemb.api.model import Model
from jaxemb.api.weights import Weights, check_dtype
from jaxemb.data.documents import read_documents
from jaxemb.data.sources import CorpusLike
from jaxemb.errors import JaxembError, check_choice, check_string, check_top, excerpt, plural
from jaxemb.inference.words import Lexicon
from jaxemb.io.fields import Fields
from jaxemb.io.paths import INDEX, PathLike, check_inside, is_clutter, local_path
from jaxemb.io.reading import Decoding, read_json_object
from jaxemb.io.writing import atomic_folder, write_json
from jaxemb.results import Described, Listing
from jaxemb.retrieval.bm25 import BM25, write_bm25
from jaxemb.retrieval.collection import Collection
from jaxemb.retrieval.columns import Columns
from jaxemb.retrieval.dense import Dense, Encoder, write_dense
from jaxemb.retrieval.duplicates import Group, check_threshold, find_duplicates
from jaxemb.retrieval.options import MODES
from jaxemb.retrieval.ranking import rank
from jaxemb.retrieval.word_sets import Reader
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.vectors.formats import read_vectors, write_vectors
from jaxemb.vectors.options import HF, MODEL2VEC, SENTENCES

FORMAT = 1

_DATA = re.compile(r"data-[0-9a-f]{8}")
_TABLE, _TOKENIZER, _MODEL = "table.safetensors", "tokenizer", "model"
_SIZES = ("documents", "passages", "dim")

log = logging.getLogger(__name__)


class Hit(NamedTuple):
    """`passage` is the part of `text` that matched best, which in a short document is all."""

    id: str
    score: float
    text: str
    passage: str


class Hits(Listing[Hit]):
    _columns: ClassVar = {"score": ">", "id": "<", "passage": "<"}

    def _cells(self, item: Hit) -> tuple[str, ...]:
        return f"{item.score:.3f}", item.id, terminal.shortened(item.passage, indent=20)


class Index(Described):
    """A searchable collection, which `index` and `load_index` return. `len` counts its documents.

    Args:
        path: A folder that `index` wrote.

    Example:
        >>> index = jaxemb.index(model, ["the king", "the river bank"], out="two-texts")
        >>> len(index)
        2
    """

    def __init__(self, path: PathLike) -> None:
        self._path = local_path(path).absolute()
        self._about = _read_about(self._path)
        columns = Columns(self._path / self._about["data"])
        self._collection = Collection(columns)
        self._bm25 = BM25(columns, len(self._collection.owners))
        self._dense = Dense(columns, self.dim, self._about["weight"])

    def __len__(self) -> int:
        return len(self._collection)

    def __repr__(self) -> str:
        return f"<jaxemb.Index: {plural(len(self), 'document')} x {self.dim}>"

    @property
    def dim(self) -> int:
        """The length of each passage's vector.

        Example:
            >>> index.dim
        """
        return self._about["dim"]

    def info(self) -> dict[str, Any]:
        """Describes the index.

        Returns:
            A dict with the numbers of `documents` and `passages`, `dim`, and the kind of `model`.

        Example:
            >>> list(index.info())
            ['documents', 'passages', 'dim', 'model']
        """
        return {name: self._about.get(name) for name in (*_SIZES, "model")}

    def search(self, query: str, top: int = 10, *, mode: str = "hybrid") -> list[Hit]:
        """Finds the documents that best match a query.

        Args:
            query: Raw text.
            top: The most documents to give.
            mode: "dense" for vectors, "bm25" for keywords, or "hybrid" for both.

        Returns:
            A list of `Hit` tuples, the best first, which prints as a table. Each has the document's
            `id`, its `score`, its `text`, and the `passage` of it that matched best. The list is
            empty if no word of the query is known.

        Example:
            >>> for hit in index.search("river bank", top=3):
            ...     print(hit.id, hit.score, hit.passage)
        """
        check_string(query, "The query")
        check_top(top)
        check_choice("mode", mode, MODES)
        if not query.strip():
            raise JaxembError("The query is empty. Give some words to search for.")
        keywords = None if mode == "dense" else (self._bm25, query)
        meaning = None if mode == "bm25" else (self._dense, self._encoder.queries([query])[0])
        stored = self._collection
        try:
            hits = [
                Hit(stored.id(document), score, stored.text(document), stored.passage(passage))
                for document, passage, score in rank(stored, top, keywords, meaning)
            ]
        except (IndexError, ValueError) as error:
            raise _damaged(self._path, str(error)) from None
        if not hits:
            known = {"dense": "known to the model", "bm25": "in the documents"}
            where = known.get(mode) or " or ".join(known.values())
            log.warning("Nothing was found: no word of %s is %s.", excerpt(query), where)
        return Hits(hits)

    def duplicates(self, *, threshold: float | None = None, progress: bool = True) -> list[Group]:
        """Groups its documents that are the same, or nearly so, and embeds none again.

        Args:
            threshold: The lowest score of a duplicate, as for `jaxemb.duplicates`.
            progress: Whether to show progress on stderr.

        Returns:
            A list of `Group` tuples, highest score first, each with its `ids`, `score` and `texts`.

        Example:
            >>> model = jaxemb.Model.from_vectors(["ice", "melts"], [[1, 0], [0, 1]])
            >>> index = jaxemb.index(model, ["ice melts", "ice", "Ice melts!"], out="ice-index")
            >>> [group.ids for group in index.duplicates()]
            [['0', '2']]
        """
        check_threshold(threshold)
        self._folder()
        how = self._encoder, Reader.of(self._model._lexicon), threshold
        try:
            return find_duplicates(self._collection, *how, dim=self.dim, progress=progress)
        except JaxembError:
            raise
        except (IndexError, ValueError) as error:
            raise _damaged(self._path, str(error)) from None

    def _facts(self) -> dict[str, str]:
        sizes = {name: f"{self._about[name]:,}" for name in _SIZES}
        return {"folder": str(self._path), "model": str(self._about.get("model"))} | sizes

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return self._model._encoder()

    @functools.cached_property
    def _model(self) -> Model:
        return _read_model(self._folder())

    def _folder(self) -> Path:
        if not (folder := self._path / self._about["data"]).exists():
            raise JaxembError(f"{self._path} has moved or been built anew. Open it again.")
        return folder


def index(
    source: PathLike | Model,
    corpus: CorpusLike,
    *,
    out: PathLike,
    text_field: Fields | None = None,
    id_field: str | None = None,
    encoding: str = "utf-8",
    source_encoding: str = "utf-8",
    data_dir: str | None = None,
    dtype: str | None = None,
    lenient: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Index:
    """Builds a search index of a collection. Its folder holds the documents and the model too.

    Args:
        source: A `Model`, or whatever `load` takes.
        corpus: Files, or a list or a pandas column of texts. Each record, row or line is a
            document. Its id is its `_id` or `id`, or else its position from 0.
        out: The folder to write.
        text_field: The field or fields of a record that hold its text.
        id_field: The field that holds its id, if that is neither `_id` nor `id`.
        encoding: That of the corpus.
        source_encoding: That of the words in a vector file.
        data_dir: Where to find a corpus "tfds:NAME[:SPLIT]".
        dtype: As for `load`, but for the documents alone. By default it is the model's.
        lenient: Whether to keep invalid bytes as escapes, and skip bad records.
        overwrite: Whether to replace an index in `out`.
        progress: Whether to show progress on stderr.

    Returns:
        The `Index`.

    Example:
        >>> index = jaxemb.index(model, ["the king", "the river bank"], out="two-texts")
        >>> [(hit.id, hit.text) for hit in index.search("river", mode="bm25")]
        [('1', 'the river bank')]
    """
    replaced = _replaced_data(path := local_path(out), overwrite=overwrite)
    fields: Any = {"text_field": text_field, "id_field": id_field, "data_dir": data_dir}
    documents = read_documents(corpus, Decoding(encoding, lenient), **fields)
    name = collection_name(corpus)
    if not isinstance(source, Model):
        source = load(source, source_encoding=source_encoding, lenient=lenient)
    dtype = dtype or (source._weights.dtype if source._weights else "float32")
    check_dtype(source._weights, dtype)
    with atomic_folder(path, INDEX, overwrite=overwrite) as folder:
        (data := folder / f"data-{uuid.uuid4().hex[:8]}").mkdir()
        _write_model(source, data)
        stored = Collection.write(columns := Columns(data), documents, name, progress=progress)
        write_bm25(columns, stored.passages("keywords", progress=progress))
        # By the copy, which is what will embed the queries.
        encoder = _read_model(data, dtype)._encoder()
        dim = write_dense(columns, stored.passages("embedding", progress=progress), encoder)
        _sync(data)
        about = {"format": FORMAT, "model": source.info()["model"], "dim": dim}
        about["weight"] = encoder.weight(stored)
        about |= {"documents": len(stored), "passages": len(stored.owners)}
        write_json(folder / INDEX, about | {"data": data.name, "bytes": _file_sizes(data)})
    for old in replaced:
        shutil.rmtree(old, ignore_errors=True)
    return Index(path)


def load_index(path: PathLike) -> Index:
    """Opens an index. Its arrays are memory-mapped.

    Args:
        path: A folder that `index` wrote.

    Returns:
        The `Index`.

    Example:
        >>> hits = jaxemb.load_index("my-index").search("river bank")
    """
    return Index(path)


def collection_name(corpus: CorpusLike) -> str:
    return os.fspath(corpus) if isinstance(corpus, str | os.PathLike) else "the collection"


def _replaced_data(path: Path, *, overwrite: bool) -> list[Path]:
    """Refuses at once what could not be written in the end."""
    found = [one for one in path.iterdir() if not is_clutter(one.name)] if path.is_dir() else []
    data = [one for one in found if _DATA.fullmatch(one.name) and (one / "owners.bin").exists()]
    if found != data and not (path / INDEX).exists():
        raise JaxembError(f"{path} holds other files, and is no index. Give --out a new folder.")
    if found and not overwrite:
        raise JaxembError(f"{path} holds an index. Pass --overwrite to replace it.")
    return data


def _write_model(model: Model, folder: Path) -> None:
    if (weights := model._weights) and weights.are_contextual:
        own, trained = models.config_type(weights.model).own_format, weights.trained
        headless = Weights(weights.model, lambda: trained._replace(head=None))
        whole = Model(model._lexicon, model._about, weights=headless)
        try:
            with _without_warnings():
                whole.export(folder / _MODEL, own.name if own else HF)
        except JaxembError as error:
            advice = "A table from `jaxemb export` can be indexed in its place."
            raise JaxembError(f"An index holds its model's export. {error} {advice}") from None
        return
    if static := model._lexicon.static:
        with _without_warnings():
            model.export(folder / _MODEL, MODEL2VEC if static.skips_unknown else SENTENCES)
        return
    write_vectors(table := model._lexicon.table, folder / _TABLE, "safetensors")
    if table.tokenizer and table.tokenizer.subwords:  # A vector file holds only a built-in one.
        (folder / _TOKENIZER).mkdir()
        table.vocabulary().save(folder / _TOKENIZER)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Those of an export concern other tools, which will never read this one."""
    logger = logging.getLogger("jaxemb")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _read_model(folder: Path, dtype: str = "float32") -> Model:
    if (folder / _MODEL).exists():
        return load(folder / _MODEL, dtype=dtype)
    table = read_vectors(folder / _TABLE, Decoding())[0]
    if Vocabulary.is_in(folder / _TOKENIZER):
        table = dataclasses.replace(table, tokenizer=Vocabulary.load(folder / _TOKENIZER).tokenizer)
    return Model(Lexicon(table), {"model": "vectors"})


def _read_about(path: Path) -> dict[str, Any]:
    if not (path / INDEX).is_file():
        fault = f"is not an index: it has no {INDEX}" if path.exists() else "does not exist"
        raise JaxembError(
            f"{path} {fault}. Make one with `jaxemb index SOURCE CORPUS --out INDEX`."
        )
    about = read_json_object(path / INDEX)
    if about.get("format") != FORMAT:
        raise JaxembError(f"{path} has another format than {FORMAT}. Upgrade jaxemb to open it.")
    has_sizes = all(isinstance(about.get(name), int) and about[name] > 0 for name in _SIZES)
    has_weight = isinstance(about.get("weight"), float) and 0 <= about["weight"] < math.inf
    if not (has_sizes and has_weight and _DATA.fullmatch(str(about.get("data")))):
        raise _damaged(path, f"{INDEX} has been changed")
    data = path / about["data"]
    check_inside(path, [data, *data.rglob("*")])
    found, written = _file_sizes(data), about.get("bytes")
    for name, size in (written if written and isinstance(written, dict) else {INDEX: 0}).items():
        if found.get(name) != size:
            raise _damaged(path, f"{name} is missing or has another length")
    if found.get("vectors.bin", 1) % (4 * about["dim"]):
        raise _damaged(path, f"{INDEX} has been changed")
    return about


def _sync(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _file_sizes(folder: Path) -> dict[str, int]:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def _damaged(path: Path, how: str) -> JaxembError:
    return JaxembError(f"{path} is damaged ({how}). Copy it again, or build it with --overwrite.")
