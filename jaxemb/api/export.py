"""Writes a model for another tool: whole, or as a table, which is distilled if need be."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb import models
from jaxemb.api.weights import Weights, ability
from jaxemb.data.sources import CorpusLike
from jaxemb.errors import JaxembError, check_choice
from jaxemb.inference.distillation import distil
from jaxemb.inference.words import Lexicon
from jaxemb.io.paths import PathLike, local_path
from jaxemb.io.writing import check_free
from jaxemb.vectors.formats import write_vectors
from jaxemb.vectors.options import HF, MODEL2VEC, SENTENCES, DistilOptions, format_for
from jaxemb.vectors.table import VectorTable

_STATIC = (SENTENCES, MODEL2VEC)
_FOLDERS = ("projector", *_STATIC)
_HOLD_NGRAMS = ("npz", "safetensors")

log = logging.getLogger(__name__)


class Written(NamedTuple):
    path: Path
    table: VectorTable | None = None  # Unless it was the whole model.


def export_model(
    lexicon: Lexicon,
    weights: Weights | None,
    out: PathLike,
    format: str | None,
    corpus: CorpusLike | None,
    *,
    lenient: bool,
    overwrite: bool,
    **options: Any,
) -> Written:
    chosen = DistilOptions.from_options(options)
    path, distils = local_path(out), corpus is not None or chosen != DistilOptions()
    known = models.export_formats()
    check_choice("format", format := format or format_for(path, known), known)
    contextual = weights if weights and weights.are_contextual else None
    is_transformer = contextual and contextual.spec.translation
    whole = [HF, *models.own_formats(), *([SENTENCES] if is_transformer and not distils else [])]
    if format in whole:
        if distils:
            raise JaxembError(f"--format {format} writes the whole model, and distils nothing.")
        _write_whole(weights, path, format, overwrite)
        return Written(path)
    if distils and not contextual:
        raise JaxembError("--corpus and its options are for ELMo, GPT and BERT. This is a table.")
    if format not in _FOLDERS:
        check_free(path, overwrite=overwrite)  # Distilling may take long.
    if contextual:
        embedder, of_words = contextual.embedder, not contextual.read_subwords
        table = distil(lexicon, embedder, corpus, chosen, reads_words=of_words, lenient=lenient)
    else:
        table = lexicon.table
    if table.ngrams and format not in _HOLD_NGRAMS:
        log.warning("%s has the listed words alone. npz and safetensors keep the n-grams.", path)
    if not contextual and table.tokenizer and table.tokenizer.subwords and format not in _STATIC:
        log.warning("%s has the pieces, but not their tokenizer. Embed texts with the run.", path)
    if format in _STATIC:
        from jaxemb.huggingface.static import write_static

        source = lexicon.static or table
        write_static(source, path, for_model2vec=format == MODEL2VEC, overwrite=overwrite)
    else:
        write_vectors(table, path, format, overwrite=overwrite)
    return Written(path, table)


def _write_whole(weights: Weights | None, path: Path, format: str, overwrite: bool) -> None:
    if owner := models.own_formats().get(format):
        own, weights = ability(weights, "folder_format", f"--format {format}", among=[owner])
        own.write(weights.trained, path, overwrite)
        return
    translation, weights = ability(weights, "translation", "--format hf")
    from jaxemb.huggingface.folders import write_model
    from jaxemb.huggingface.sentences import mean_pooling

    trained = weights.trained
    if format == SENTENCES:
        usual = mean_pooling(dim=trained.config.dim, positions=trained.config.positions)
        trained = trained._replace(pooling=trained.pooling or usual, head=None)
    write_model(trained, translation, path, overwrite=overwrite)
