"""Writes a model for another tool: whole, or as a table, which is distilled if need be."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb import models
from jaxemb.api.weights import Weights, ability
from jaxemb.data.sources import CorpusLike
from jaxemb.errors import JaxembError, check_choice
from jaxemb.huggingface.settings import MODULES
from jaxemb.inference.distillation import distil
from jaxemb.inference.words import Lexicon
from jaxemb.io.paths import PathLike, local_path
from jaxemb.io.writing import check_free
from jaxemb.vectors.compression import check_narrower, mapped, narrowing
from jaxemb.vectors.formats import write_vectors
from jaxemb.vectors.options import HF, MODEL2VEC, SENTENCES, DistilOptions, SizeOptions, format_for

_STATIC = (SENTENCES, MODEL2VEC)
_HOLD_NGRAMS = ("npz", "safetensors")
_HOLD = {"float16": (*_HOLD_NGRAMS, *_STATIC), "int8": (*_HOLD_NGRAMS, MODEL2VEC)}

log = logging.getLogger(__name__)


class Written(NamedTuple):
    path: Path
    dim: int | None
    words: int | None = None  # Unless it was the whole model.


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
    size = SizeOptions.from_options({name: options.pop(name, None) for name in ("dim", "dtype")})
    chosen = DistilOptions.from_options(options)
    path, distils = local_path(out), corpus is not None or chosen != DistilOptions()
    known = models.export_formats()
    check_choice("format", format := format or format_for(path, known), known)
    contextual = weights if weights and weights.are_contextual else None
    is_transformer = contextual and contextual.spec.translation
    whole = [HF, *models.own_formats(), *([SENTENCES] if is_transformer and not distils else [])]
    able = [
        name
        for name in _HOLD.get(size.dtype, known)
        if size.dtype == "float32" or name not in whole
    ]
    if format not in able:
        raise JaxembError(f"--dtype {size.dtype} is for tables in the formats {', '.join(able)}.")
    if format in whole:
        if distils:
            raise JaxembError(f"--format {format} writes the whole model, and distils nothing.")
        _write_whole(weights, path, format, size.dim, lexicon.matryoshka_dims, overwrite)
        return Written(path, size.dim)
    if distils and not contextual:
        raise JaxembError("--corpus and its options are for ELMo, GPT and BERT. This is a table.")
    if format != "projector":  # Distilling may take long.
        check_free(path / MODULES if format in _STATIC else path, overwrite=overwrite)

    static, contextual = lexicon.static, contextual and contextual.unquantised
    if contextual and is_transformer and format == MODEL2VEC:
        from jaxemb.huggingface.static import table_of
        from jaxemb.inference.token_table import distil_tokens

        teacher = contextual.embedder(), contextual.trained
        table = table_of(
            static := distil_tokens(*teacher, corpus, chosen, dim=size.dim, lenient=lenient)
        )
    elif contextual:
        embedder, of_words = contextual.embedder, not contextual.read_subwords
        table = distil(lexicon, embedder, corpus, chosen, reads_words=of_words, lenient=lenient)
    else:
        table = lexicon.table
    if size.dim and size.dim != table.dim:
        is_nested = bool(lexicon.matryoshka_dims and not contextual) or bool(static and static.dim)
        table = mapped(table, narrow := narrowing(table, size.dim, is_nested=is_nested))
        static = static and static._replace(vectors=narrow(static.vectors), dim=None)

    if table.ngrams and format not in _HOLD_NGRAMS:
        log.warning("%s has the listed words alone. npz and safetensors keep the n-grams.", path)
    if not contextual and table.tokenizer and table.tokenizer.subwords and format not in _STATIC:
        log.warning("%s has the pieces, but not their tokenizer. Embed texts with the run.", path)
    how: Any = {"dtype": size.dtype, "overwrite": overwrite}
    if format in _STATIC:
        from jaxemb.huggingface.static import write_static

        write_static(static or table, path, for_model2vec=format == MODEL2VEC, **how)
    else:
        write_vectors(table, path, format, **how)
    return Written(path, table.dim, len(table.words))


def _write_whole(
    weights: Weights | None,
    path: Path,
    format: str,
    dim: int | None,
    trained_dims: Sequence[int],
    overwrite: bool,
) -> None:
    if dim and format != SENTENCES:
        raise JaxembError(f"--dim is for tables and --format {SENTENCES}, and not for {format}.")
    if owner := models.own_formats().get(format):
        own, weights = ability(weights, "folder_format", f"--format {format}", among=[owner])
        own.write(weights.trained, path, overwrite)
        return
    translation, weights = ability(weights, "translation", "--format hf")
    from jaxemb.huggingface.folders import write_model
    from jaxemb.huggingface.sentences import mean_pooling, truncated

    trained = weights.trained
    if format == SENTENCES:
        usual = mean_pooling(dim=trained.config.dim, positions=trained.config.positions)
        pooling = trained.pooling or usual
        if dim and dim != pooling.dim:
            check_narrower(dim, pooling.dim)
            if not trained_dims:
                log.warning(
                    "The vectors keep their first %d values, which suits a model that was trained "
                    "for it, as by `finetune --task embed --matryoshka-dims %d`.",
                    *(dim, dim),
                )
            pooling = truncated(pooling, dim)
        trained = trained._replace(pooling=pooling, head=None)
    write_model(trained, translation, path, overwrite=overwrite)
