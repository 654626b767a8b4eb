"""Writes a model for another tool: whole, or as a table, which is distilled if need be."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb import models
from jaxemb.api.weights import Weights, ability
from jaxemb.data.sources import CorpusLike, open_source
from jaxemb.errors import JaxembError, check_choice
from jaxemb.inference.lexicon import Lexicon
from jaxemb.io.paths import local_path
from jaxemb.io.reading import Decoding, PathLike
from jaxemb.io.writing import check_free
from jaxemb.vectors.formats import write_vectors
from jaxemb.vectors.options import HF, SENTENCES, DistilOptions, format_for
from jaxemb.vectors.table import VectorTable

_USUAL_LAYER = 1  # Higher ones tell more of the sentence, and less of the word.
_USUAL_WORDS = 50_000
_FOLDERS = ("projector", SENTENCES)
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
    has_hf_form = contextual and contextual.spec.translation
    if format in (HF, *models.own_formats()) or (
        format == SENTENCES and has_hf_form and not distils
    ):
        if distils:
            raise JaxembError(f"--format {format} writes the whole model, and distils nothing.")
        _write_whole(weights, path, format, overwrite)
        return Written(path)
    if distils and not contextual:
        raise JaxembError("--corpus and its options are for ELMo, GPT and BERT. This is a table.")
    if format not in _FOLDERS:
        check_free(path, overwrite=overwrite)  # Distilling may take long.
    table = _distil(lexicon, contextual, corpus, chosen, lenient) if contextual else lexicon.table
    if table.ngrams and format not in _HOLD_NGRAMS:
        log.warning("%s has the listed words alone. npz and safetensors keep the n-grams.", path)
    if not contextual and table.tokenizer and table.tokenizer.subwords and format != SENTENCES:
        log.warning("%s has the pieces, but not their tokenizer. Embed texts with the run.", path)
    if format == SENTENCES:
        from jaxemb.huggingface.sentences import write_static

        write_static(table, path, overwrite=overwrite)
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


def _distil(
    lexicon: Lexicon,
    weights: Weights,
    corpus: CorpusLike | None,
    chosen: DistilOptions,
    lenient: bool,
) -> VectorTable:
    from jaxemb.inference import distillation

    if chosen.tokens and (corpus is not None or chosen != DistilOptions(tokens=True)):
        raise JaxembError("--tokens writes the table as it is, and takes no other option.")
    without_corpus = DistilOptions(
        layer=chosen.layer, max_vocab=chosen.max_vocab, tokens=chosen.tokens
    )
    if corpus is None and chosen != without_corpus:
        raise JaxembError("Without --corpus, only --layer and --max-vocab have an effect.")
    reads_words = not weights.read_subwords
    if chosen.tokens or (reads_words and corpus is None and chosen.layer is None):
        table, kept = lexicon.to_search(), slice(chosen.max_vocab)
        counts = None if table.counts is None else table.counts[kept]
        return VectorTable(table.words[kept], table.vectors[kept], table.tokenizer, counts)
    layer = _USUAL_LAYER if chosen.layer is None else chosen.layer
    embedder = weights.embedder(None)
    if corpus is None:
        words = lexicon.to_search().words if reads_words else lexicon.whole_words()
        return distillation.alone(embedder, words[: chosen.max_vocab], layer)
    decoding = Decoding(chosen.encoding, lenient)
    source = open_source(corpus, decoding, text_field=chosen.text_field, data_dir=chosen.data_dir)
    limits = {"contexts": chosen.contexts, "min_count": chosen.min_count}
    most = chosen.max_vocab or _USUAL_WORDS
    return distillation.in_contexts(embedder, source, layer, max_vocab=most, **limits)
