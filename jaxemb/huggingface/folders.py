"""A whole model from a folder, and into one."""

import dataclasses
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb.errors import JaxembError, excerpt
from jaxemb.huggingface import heads, sentences, tensors
from jaxemb.huggingface.settings import MARKS, Stored, is_published
from jaxemb.huggingface.tensors import Translation
from jaxemb.io import hub
from jaxemb.io.paths import check_inside
from jaxemb.io.writing import atomic_folder, write_json
from jaxemb.task import Task
from jaxemb.tokenizers.files import FILES, OLDER_SETTINGS, read_subwords, write_subwords
from jaxemb.tokenizers.subwords import Subwords
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Head, Params, Trained

CONFIG = "config.json"
_LEFTOVERS = {sentences.MODULES, "generation_config.json", *OLDER_SETTINGS}


def find_model(source: str | Path, model_types: Collection[str]) -> tuple[Path, Stored]:
    """The folder, or that of `hf:NAME`, and its config, if it has one of these `model_types`."""
    folder = source if isinstance(source, Path) else hub.fetch(source, MARKS)
    if not is_published(folder):
        raise JaxembError(f"{source} has no config.json, so it is not a model of transformers.")
    patterns = [*MARKS, *FILES, *sentences.PATTERNS]
    if isinstance(source, str):
        if (folder / CONFIG).exists():  # A refusal should not wait for the weights.
            _with_type(Stored(folder / CONFIG), source, model_types)
        folder = hub.fetch(source, [*patterns, *tensors.PATTERNS])
    else:
        _check_links(folder, [*patterns, "*.safetensors*"])
    modules = sentences.modules(folder)
    stored = Stored((modules[0][1] if modules else folder) / CONFIG)
    return folder, _with_type(stored, source, model_types)


def _check_links(folder: Path, patterns: list[str]) -> None:

    def check(inner: Path) -> None:
        check_inside(folder, [inner, *(file for name in patterns for file in inner.glob(name))])

    check(folder)
    for _, inner in sentences.modules(folder):
        check(inner)


def _with_type(stored: Stored, source: str | Path, known: Collection[str]) -> Stored:
    architectures: list[Any] = stored.get("architectures", [])
    # Folders from before 2020 name only their architecture.
    by_class = [kind for kind in known for a in architectures if str(a).lower().startswith(kind)]
    if (model_type := stored.get("model_type", "".join(by_class[:1]))) not in known:
        what = f"is a model of type {excerpt(model_type)}" if model_type else "names no model_type"
        what += f" ({excerpt(str(architectures[0]))})" if architectures else ""
        raise JaxembError(f"{source} {what}. jaxemb loads the types {', '.join(known)}.")
    stored.values["model_type"] = model_type
    return stored


def read_model(
    folder: Path, stored: Stored, translation: Translation, module: Callable[[Any, int], Any]
) -> Trained[Any]:
    inner = stored.path.parent
    try:
        config = translation.read_config(stored)
    except JaxembError as error:  # Some are worded for our flags, and do not name the file.
        named = str(stored.path) in str(error)
        raise JaxembError(str(error) if named else f"{stored.path} is unusable: {error}") from None
    config = dataclasses.replace(config, context=config.positions)
    subwords = _subwords(inner, stored, causal=config.causal)
    if len(subwords) > config.rows:
        raise JaxembError(
            f"{folder}: the tokenizer has {len(subwords):,} tokens, and the model only "
            f"{config.rows:,} rows. In transformers, resize_token_embeddings() adds the rest."
        )
    shapes = module(config, config.rows).param_shapes()
    task = None
    if translation.head:
        task = heads.read_task(stored, config.positions, subwords.tokens)
    shapes |= heads.head_shapes(task, config.dim) if task else {}
    params = tensors.read_params(inner, _with_head(translation, task), config, shapes)
    if task and task.linear_probe and config.layers > 1:
        config, params = heads.removed(config, params)
    head = _head(task, params, causal=config.causal) if task else None
    if head and config.causal and "jaxemb_task" not in stored.values:
        head = None  # Others mark no start or end of a text, as `finetune` does.
    subwords = subwords.for_training(causal=True) if head and config.causal else subwords
    pooling = None
    if sentences.modules(folder):
        pooling = sentences.read_pooling(folder, dim=config.dim, positions=config.positions)
    return Trained(config, params, Vocabulary.of_subwords(subwords), pooling=pooling, head=head)


def _with_head(translation: Translation, task: Task | None) -> Translation:
    if not (task and (head := translation.head)):
        return translation
    return translation._replace(
        tensors=lambda config: [*translation.tensors(config), *head(task)],
        optional=(*translation.optional, "head"),
    )


def _head(task: Task, params: Params, *, causal: bool) -> Head | None:
    """Takes it out of `params`. A config may name a class whose head was never saved."""
    linear = params.pop("head", None)
    if not linear or not (task.per_token or causal or "pooler" in params):
        return None
    linear.setdefault("bias", np.zeros(len(linear["weights"]), np.float32))
    return Head(task, {"head": linear})


def _subwords(folder: Path, stored: Stored, *, causal: bool) -> Subwords:
    subwords = read_subwords(folder, with_model=True)
    end = stored.values.get("eos_token_id")
    if causal and isinstance(end, int) and 0 <= end < len(subwords) and subwords.tokens[end]:
        specials = {"eos_token": subwords.tokens[end] or ""} | dict(subwords.specials)
        subwords = Subwords(subwords.backend, specials)
    return subwords.lower_cased() if sentences.wants_lower_case(folder) else subwords


def write_model(
    trained: Trained[Any], translation: Translation, path: Path, *, overwrite: bool
) -> None:
    if trained.head and trained.head.task.linear_probe:
        longer, params = heads.added(trained.config, trained.params)
        trained = trained._replace(config=longer, params=params)
    config, pooling = trained.config, trained.pooling
    settings = translation.write_config(trained)
    inputs = ["input_ids", *([] if config.causal else ["token_type_ids"]), "attention_mask"]
    longest, head = pooling.max_tokens if pooling else config.positions, trained.head
    if head and translation.head:
        settings |= heads.head_settings(head.task, translation.head_class(config, head.task))
        linear = heads.in_users_units(head, readings=1 + config.causal)
        trained = translation.for_head_class(trained._replace(params=trained.params | linear))
        longest = head.task.max_length
    for name in sorted(_LEFTOVERS - (pooling.files.keys() if pooling else set())):
        if (path / name).exists():
            raise JaxembError(
                f"{path} holds another model's {name}, which would change this one. "
                "Remove it, or choose another folder."
            )
    with atomic_folder(path, CONFIG, overwrite=overwrite) as folder:
        write_json(folder / CONFIG, settings)
        tensors.write_params(trained, _with_head(translation, head.task if head else None), folder)
        shutil.copymode(folder / CONFIG, folder / tensors.WEIGHTS)  # It is made owner-only.
        subwords = trained.vocabulary.subwords
        about: dict[str, Any] = {"model_max_length": longest, "model_input_names": inputs}
        about |= sentences.tokenizer_settings(pooling) if pooling else {}
        if (pooling or head) and "pad_token" not in subwords.specials:  # Texts go in batches.
            about["pad_token"] = subwords.specials.get("eos_token")
        write_subwords(subwords, folder, **about)
        if pooling:
            sentences.write_pooling(pooling, folder)
