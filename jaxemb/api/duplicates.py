"""Finds the near-duplicates in a collection, or in an index of one."""

import os
from typing import Any

from jaxemb.api.index import Index, collection_name
from jaxemb.api.load import load
from jaxemb.api.model import Model
from jaxemb.data.documents import read_documents
from jaxemb.data.sources import CorpusLike
from jaxemb.errors import JaxembError
from jaxemb.io.fields import Fields
from jaxemb.io.paths import INDEX, PathLike
from jaxemb.io.reading import Decoding
from jaxemb.retrieval.collection import Collection
from jaxemb.retrieval.columns import Columns
from jaxemb.retrieval.duplicates import Group, check_threshold, find_duplicates
from jaxemb.retrieval.word_sets import Reader


def duplicates(
    source: PathLike | Model | Index,
    corpus: CorpusLike | None = None,
    *,
    threshold: float | None = None,
    text_field: Fields | None = None,
    id_field: str | None = None,
    encoding: str = "utf-8",
    source_encoding: str = "utf-8",
    data_dir: str | None = None,
    lenient: bool = False,
    progress: bool = True,
) -> list[Group]:
    """Groups the documents that are the same, or nearly so.

    A document's score is its cosine similarity to the first of its group, lowered by the share of
    their words that are out of vocabulary and not in both. Equal texts score 1.

    Args:
        source: A model or anything that `load` opens. Or an index, whose own documents and
            vectors are then used.
        corpus: The documents, as `index` reads them: files, or a list or a pandas column of texts.
            A document without an id has its position from 0.
        threshold: The lowest score of a duplicate. By default it is 0.9, and unless a sentence
            model reads both texts whole, they must also share 80% of their words.
        text_field: The field of a record that holds its text.
        id_field: The field that holds its id, if that is neither `_id` nor `id`.
        encoding: That of the corpus.
        source_encoding: That of the words in a vector file.
        data_dir: Where to find a corpus "tfds:NAME[:SPLIT]".
        lenient: Whether to keep invalid bytes as escapes, and skip bad records.
        progress: Whether to show progress on stderr.

    Returns:
        The groups, highest score first. Each has two or more `ids` in the collection's order,
        their `texts`, and the lowest `score` among them. No document is in two groups.

    Example:
        >>> model = jaxemb.Model.from_vectors(["ice", "melts"], [[1, 0], [0, 1]])
        >>> [group.ids for group in jaxemb.duplicates(model, ["ice melts", "ice", "Ice melts!"])]
        [['0', '2']]
    """
    check_threshold(threshold)
    if isinstance(source, str | os.PathLike) and _is_index(source):
        source = Index(source)
    if isinstance(source, Index):
        if corpus is not None or text_field or id_field:
            raise JaxembError(
                "An index holds its own documents. Leave out CORPUS and its fields, or give a "
                "model as SOURCE."
            )
        return source.duplicates(threshold=threshold, progress=progress)
    if corpus is None:
        raise JaxembError("Give a model and then a CORPUS, or a folder that `jaxemb index` wrote.")
    fields: Any = {"text_field": text_field, "id_field": id_field, "data_dir": data_dir}
    documents = read_documents(corpus, Decoding(encoding, lenient), **fields)
    if not isinstance(source, Model):
        source = load(source, source_encoding=source_encoding, lenient=lenient)
    stored = Collection.write(Columns(), documents, collection_name(corpus), progress=progress)
    reader = Reader.of(source._lexicon)
    return find_duplicates(stored, source._encoder(), reader, threshold, progress=progress)


def _is_index(name: PathLike) -> bool:
    """Unlike `local_path`, this takes a model's `hf:` or `gs://` name too."""
    return os.path.isfile(os.path.expanduser(f"{os.fspath(name)}/{INDEX}"))  # noqa: PTH111, PTH113
