"""Puts any model in a folder from which `load` gives the same model."""

import dataclasses
from pathlib import Path

from jaxemb.api.export import export_model
from jaxemb.api.weights import Weights
from jaxemb.errors import JaxembError
from jaxemb.huggingface.settings import CONFIG, MODULES
from jaxemb.inference.words import Lexicon
from jaxemb.io.writing import atomic_folder
from jaxemb.runs.directory import Run, RunRecord
from jaxemb.runs.resume import library_versions
from jaxemb.trained import count_parameters
from jaxemb.vectors.formats import write_vectors
from jaxemb.vectors.options import HF, SENTENCES

Stored = tuple[Run, RunRecord]  # A model's run, and what that was when the model was read.

_RECORD = "run.json"


def save_model(
    lexicon: Lexicon,
    weights: Weights | None,
    stored: Stored | None,
    path: Path,
    *,
    is_published: bool,
    overwrite: bool,
) -> None:
    """A run is copied whole. Any other model is written in the format that holds all of it."""
    if stored and stored[0].path.resolve() == path.resolve() and stored[0].record() == stored[1]:
        return
    if stored:
        _check_replaceable(path, _RECORD, overwrite)
        _copy_run(*stored, path)
    elif weights and weights.spec.translation:
        _export(lexicon, weights, path, HF, CONFIG, overwrite)
    elif weights and is_published and (own := weights.trained.config.own_format):
        _export(lexicon, weights, path, own.name, own.mark, overwrite)
    elif weights:
        _check_replaceable(path, _RECORD, overwrite)
        _write_run(weights, path)
    elif lexicon.static or lexicon.has_subwords:
        _export(lexicon, None, path, SENTENCES, MODULES, overwrite)
    else:
        _check_replaceable(path, (file := Run(path).vectors).name, overwrite)
        write_vectors(lexicon.table, file, "safetensors", overwrite=overwrite)


def _check_replaceable(path: Path, mark: str, overwrite: bool) -> None:
    """The files of two kinds of model would mix, and a folder of other files may be anything."""
    if path.exists() and not path.is_dir():
        raise JaxembError(f"{path} is a file. Give the name of a folder.")
    if not any(path.glob("*")):
        return
    if not any(path.glob(mark)) or (mark != _RECORD and Run(path).exists()):
        raise JaxembError(f"{path} holds other files. Save to a new or empty folder.")
    if not overwrite:
        raise JaxembError(f"{path} holds a model. Pass overwrite=True to replace it.")


def _export(
    lexicon: Lexicon, weights: Weights | None, path: Path, format: str, mark: str, overwrite: bool
) -> None:
    _check_replaceable(path, mark, overwrite)
    export_model(lexicon, weights, path, format, None, lenient=False, overwrite=overwrite)


def _copy_run(run: Run, record: RunRecord, path: Path) -> None:
    if run.record() != record:
        raise JaxembError(f"{run} has moved or been trained anew since this model was read.")
    if run.would_replace(path):
        raise JaxembError(f"{path} is part of the run {run}. Save to another folder.")
    with (target := Run(path)).claim(), atomic_folder(path, _RECORD, overwrite=True) as staged:
        run.download(staged)
        target.clear()


def _write_run(weights: Weights, path: Path) -> None:
    """A finished run of one step, for weights that were trained elsewhere."""
    import jax

    from jaxemb.runs import checkpoints

    trained = weights.trained
    config = dataclasses.asdict(trained.config)
    corpus = {"name": "its own script", "tokens": 0, "digest": "", "stamp": None}
    record = RunRecord(
        weights.model, jax.default_backend(), {}, config, config, corpus, library_versions()
    )
    with (target := Run(path)).claim(), atomic_folder(path, _RECORD, overwrite=True) as staged:
        (run := Run(staged)).start(record)
        trained.vocabulary.save(run.tokenizer)
        with checkpoints.Writer(run) as writer:
            writer.save(1, {"params": jax.device_put(trained.params)}, {})
        write_vectors(weights.spec.word_table(trained), run.vectors, "safetensors")
        run.finish({"parameters": count_parameters(trained.params), "summary": {}})
        target.clear()
