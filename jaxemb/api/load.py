"""Turns any SOURCE into a Model."""

import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import Any

from jaxemb import models
from jaxemb.api.model import Model
from jaxemb.api.weights import Weights, check_dtype
from jaxemb.config import inherited_fields, stored_settings
from jaxemb.errors import JaxembError
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.predictor import Predictor
from jaxemb.huggingface.settings import CONFIG, MODULES, is_published
from jaxemb.inference.words import Lexicon
from jaxemb.io import buckets, hub
from jaxemb.io.paths import PathLike, local_path, visible_files
from jaxemb.io.reading import Decoding
from jaxemb.runs.bucket import BucketRun
from jaxemb.runs.directory import CUSTOM, Run, RunRecord
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Prompts, SentencePooling, Trained, count_parameters
from jaxemb.vectors.formats import read_vectors
from jaxemb.vectors.table import VectorTable

log = logging.getLogger(__name__)


def load(
    source: PathLike,
    *,
    source_encoding: str = "utf-8",
    lenient: bool = False,
    dtype: str = "float32",
) -> Model:
    """Opens a model, whose format is recognised by its content.

    Args:
        source: A run directory, a vector file, or a Hugging Face or ELMo folder, here or on gs://.
            "hf:NAME" is a model on the Hugging Face Hub.
        source_encoding: That of the words in a vector file or in ELMo's vocab.txt.
        lenient: Whether to keep invalid bytes in those words as escapes.
        dtype: "float32" or "int8". With the second, GPT and BERT embed, generate, predict and are
            evaluated with quantised weights, where that is faster.

    Returns:
        A `Model`.

    Example:
        >>> model = jaxemb.load("runs/w2v")
        >>> jaxemb.load("hf:google-bert/bert-base-uncased").info()["model"]
        'bert'
    """
    if (name := os.fspath(source)).startswith(hub.PREFIX) and not buckets.is_remote(name):
        model = _load_published(name)
    else:
        model = _load_stored(source, Decoding(source_encoding, lenient, flag="--source-encoding"))
        model._home = name if buckets.is_remote(source) else str(local_path(source).absolute())
    check_dtype(weights := model._weights, dtype)
    if weights and dtype != "float32":
        weights.dtype = dtype
        if model._predictor:
            model._predictor.body = lambda: weights.for_encoding.params
    return model


def load_run(run: Run, record: RunRecord) -> Model:
    if record.model == CUSTOM:
        raise JaxembError(
            f"{run} was made by jaxemb.training.fit, so only its script knows the model. Run that "
            "again to get the parameters, and give their table to jaxemb.Model.from_vectors."
        )
    if not (result := run.result()):
        what = "fine-tuning" if record.tuning else "training"
        so_far = "These are its vectors so far"
        if record.tuning:
            so_far = "This is its best so far, and its scores are not calibrated yet"
        log.warning("%s has not finished %s. %s.", run, what, so_far)
    if record.tuning:
        from jaxemb.finetuning.tuning import read_tuned

        shape = record.tuning["model"]
        config = shape and stored_settings(models.config_type(record.model), shape)
        return tuned_model(run, record, read_tuned(run, record, config), result)

    about = {"model": record.model, "parameters": 0, "finished": bool(result)}
    about["config"] = config = dict(record.config)
    found, weights = _from_vector_file(run, result), None
    # The vectors of another package's model open without that package.
    if not found or record.model in models.BUILT_IN or record.model in models.names():
        weights = Weights(record.model, functools.partial(_read_trained, run.absolute(), record))
        if not found:
            trained = weights.trained
            found = weights.spec.word_table(trained), count_parameters(trained.params)
    table, about["parameters"] = found
    if table.tokenizer and not table.tokenizer.subwords:  # Lists of tokens and --init set it too.
        config["tokenizer"] = table.tokenizer.name
    lexicon = Lexicon(table, weights.char_embedder) if weights else Lexicon(table)
    summary = result and result["summary"]
    model = Model(lexicon, about, summary, weights, metrics=run.absolute().metrics)
    model._stored = run.absolute(), record
    return model


def tuned_model(
    run: Run, record: RunRecord, trained: Trained[Any], result: dict[str, Any] | None
) -> Model:
    from jaxemb.finetuning.words import as_table

    weights = Weights(record.model, lambda: trained) if trained.config else None
    config = stored_settings(FinetuneConfig, record.config)
    backbone = weights.spec.backbone if weights else None
    predictor = Predictor(backbone, trained, config) if trained.head else None
    parameters = count_parameters([trained.params, trained.head and trained.head.params])
    about: dict[str, Any] = {
        "model": record.model,
        "parameters": parameters,
        "finished": bool(result),
    }
    about |= {"source": record.corpus["source"]["name"], "config": record.config}
    about |= {"dim": trained.config.dim} if trained.config else {}
    about |= {} if predictor else {"task": config.task}
    about |= {"matryoshka_dims": list(config.widths)} if config.widths and not predictor else {}
    about |= _about_pooling(trained.pooling)
    lexicon = weights.lexicon() if weights else Lexicon(as_table(trained))
    lexicon.matryoshka_dims = about.get("matryoshka_dims", ())
    model = Model(lexicon, about, result and result["summary"], weights, predictor)
    model._stored = run.absolute(), record
    return model


def _load_stored(source: PathLike, decoding: Decoding) -> Model:
    if buckets.is_url(source) and (remote := BucketRun(source)).exists():
        remote.fetch()
        if record := (run := remote.in_force()).record():
            return load_run(run, record)
    if not (path := buckets.readable_path(source)).is_dir():
        _check_not_part_of_a_model(path)
        table, format = read_vectors(path, decoding)
        size = table.vectors.size + (table.ngrams.vectors.size if table.ngrams else 0)
        return Model(Lexicon(table), {"model": "vectors", "parameters": size, "format": format})
    if record := (run := Run(path).in_force()).record():
        return load_run(run, record)
    if own := _own_format_of(path):
        model, format, marks = own
        folder_format = models.spec_of(model).folder_format
        assert folder_format, "A model that has a format of its own can read it."
        return _pretrained(model, folder_format.read(marks, decoding), format)
    if is_published(path):
        return _load_published(path)
    if (file := Run(path).vectors).is_file():  # As `Model.save` leaves a table.
        return _load_stored(file, decoding)
    raise JaxembError(
        f"{path} is a folder but not a run, nor a Hugging Face or ELMo model: it has no jaxemb "
        "run.json, no config.json and no options.json."
    )


def _own_format_of(folder: Path) -> tuple[str, str, list[Path]] | None:
    """The model in whose own format a folder is, that format, and the files that show it."""
    for model in models.BUILT_IN:
        own = models.config_type(model).own_format
        if not own or (is_published(folder) and not visible_files(folder, own.weights)):
            continue
        if marks := visible_files(folder, own.mark):
            return model, own.name, marks
    return None


def _check_not_part_of_a_model(path: Path) -> None:
    published = path.name in ("config.json", "model.safetensors") and is_published(path.parent)
    if published or (path.suffix in (".json", ".hdf5", ".h5") and _own_format_of(path.parent)):
        raise JaxembError(f"{path} is part of a model. Give its folder, {path.parent}.")
    if len(path.parts) <= 2 and not path.suffix and not os.path.lexists(path.parts[0]):
        raise JaxembError(
            f"Cannot read {path}: No such file or directory. "
            f"If it is a model on Hugging Face, write {hub.PREFIX}{path}."
        )


def _load_published(source: str | Path) -> Model:
    from jaxemb.huggingface import static

    folder = source if isinstance(source, Path) else hub.fetch(source, (CONFIG, MODULES))
    if static.is_static(folder):
        table, own, format = static.read_static(source)
        about = {"model": "vectors", "parameters": table.vectors.size, "format": format}
        lexicon = Lexicon(table)
        lexicon.static = own
        return Model(lexicon, about | (_about_prompts(own.prompts) if own else {}))

    from jaxemb.huggingface.folders import find_model, read_model
    from jaxemb.huggingface.prompts import with_known_prompts

    types = {one: name for name in models.BUILT_IN for one in models.config_type(name).hf_types}
    folder, stored = find_model(source, folder, types)
    spec = models.spec_of(model := types[stored.values["model_type"]])
    assert spec.translation and spec.module
    trained = read_model(folder, stored, spec.translation, spec.module)
    return _pretrained(model, with_known_prompts(trained, source, folder, stored), "hf")


def _about_prompts(prompts: Prompts) -> dict[str, Any]:
    texts = {name: text for name, text in prompts.texts.items() if text}
    return {"prompts": texts} if texts else {}


def _about_pooling(pooling: SentencePooling | None) -> dict[str, Any]:
    if not pooling:
        return {}
    about = {name: getattr(pooling, name) for name in ("name", "dim", "max_tokens")}
    return {"pooling": about} | _about_prompts(pooling.prompts)


def _pretrained(model: str, trained: Trained[Any], format: str) -> Model:
    """One that another tool has saved."""
    config, weights = trained.config, Weights(model, lambda: trained)
    about = {"model": model, "dim": config.dim, "parameters": count_parameters(trained.params)}
    shape = [field.name for field in inherited_fields(config) if field.name != "tokenizer"]
    about |= {"format": format, "config": {name: getattr(config, name) for name in shape}}
    about |= _about_pooling(trained.pooling)
    predictor = trained.head and Predictor(weights.spec.backbone, trained, FinetuneConfig())
    return Model(weights.lexicon(), about, None, weights, predictor)


def _from_vector_file(run: Run, result: dict[str, Any] | None) -> tuple[VectorTable, int] | None:
    """The quick way, which needs no JAX."""
    if not result or "parameters" not in result:
        return None
    try:
        run.check_intact(run.vectors)
        table = read_vectors(run.vectors, Decoding())[0]
    except JaxembError as error:
        log.warning("%s The checkpoint is read instead.", error)
        return None
    # A vector file names a built-in tokenizer, and holds no other.
    tokenizer = table.tokenizer or Vocabulary.load(run.tokenizer).tokenizer
    return dataclasses.replace(table, tokenizer=tokenizer), result["parameters"]


def _read_trained(run: Run, record: RunRecord) -> Trained[Any]:
    """The best checkpoint of a run that has held-out text, or else the newest."""
    from jaxemb.huggingface.sentences import stored_pooling
    from jaxemb.runs.checkpoints import trained_params

    if run.record() != record:
        raise JaxembError(f"{run} has moved or been trained anew. Load it again.")
    spec, params = models.spec_of(record.model), trained_params(run, "train")
    # Whatever it was trained in, so that its answers and its export's are the same.
    config: Any = stored_settings(spec.config, record.config | {"dtype": "float32"})
    vocabulary = Vocabulary.load(run.tokenizer)
    spare = len(spec.table(params)) - len(vocabulary)
    may_have_spare = spec.word_vectors or (config.running_text and vocabulary.tokenizer.subwords)
    if spare < 0 or (spare and not may_have_spare):
        raise JaxembError(f"{run} is damaged: its vocabulary does not fit its weights.")
    counts, pooling = record.corpus.get("counts"), stored_pooling(run.pooling, config)
    return Trained(config, params, vocabulary, counts and run.fetched(counts), pooling)
