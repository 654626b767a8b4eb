"""Turns any SOURCE into a Model."""

import logging
import os
from typing import TYPE_CHECKING, Any

from jaxemb import models
from jaxemb.errors import JaxembError
from jaxemb.files.reading import Decoding, PathLike
from jaxemb.files.writing import local_path
from jaxemb.storage.run import Run, RunRecord
from jaxemb.vectors.formats import read_vectors
from jaxemb.vectors.table import VectorTable
from jaxemb.verbs.model import Model
from jaxemb.verbs.weights import StoredWeights

if TYPE_CHECKING:
    from jaxemb.contracts import Trained

_SOURCES = "This version loads jaxemb runs and vector files."

log = logging.getLogger(__name__)


def load(source: PathLike, *, encoding: str = "utf-8", lenient: bool = False) -> Model:
    """Opens a run directory or a vector file, recognised by content.

    `encoding` is that of a vector file's words. With `lenient`, invalid bytes in them are kept as
    escapes instead of being an error.
    """
    if os.fspath(source).startswith("hf:"):
        raise JaxembError(f"{source} names a Hugging Face model. {_SOURCES}")
    path = local_path(source)
    if not path.is_dir():
        table, format = read_vectors(path, Decoding(encoding, lenient))
        return Model(table, {"model": "vectors", "format": format})
    run = Run(path)
    if not (record := run.record()):
        raise JaxembError(
            f"{path} is a folder but not a run: it has no jaxemb run.json. {_SOURCES}"
        )
    return load_run(run, record)


def load_run(run: Run, record: RunRecord) -> Model:
    result = run.result()
    weights = StoredWeights(run, record)
    table, parameters = _from_vector_file(run, result) or word_table(record.model, weights.read())
    if not result:
        log.warning("%s has not finished training. These are its vectors so far.", run.path)
    about = {"model": record.model, "parameters": parameters, "finished": bool(result)}
    return Model(table, about | {"config": record.config}, result and result["summary"], weights)


def _from_vector_file(run: Run, result: dict[str, Any] | None) -> tuple[VectorTable, int] | None:
    """The quick way, which needs no JAX."""
    if not result:
        return None
    try:
        return read_vectors(run.vectors, Decoding())[0], result["parameters"]
    except JaxembError as error:
        log.warning("%s The checkpoint is read instead.", error)
        return None


def word_table(model: str, trained: "Trained[Any]") -> tuple[VectorTable, int]:
    """A model's word vectors, and the number of its parameters."""
    import jax

    config, params, vocabulary, _ = trained
    vectors = models.family(model).word_vectors(config, params)
    table = VectorTable(vocabulary.words, vectors, vocabulary.tokenizer, vocabulary.counts)
    return table, sum(leaf.size for leaf in jax.tree.leaves(params))
