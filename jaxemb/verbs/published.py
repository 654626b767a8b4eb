"""Opens a Hugging Face folder, or `hf:NAME`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxemb import models
from jaxemb.errors import JaxembError, excerpt
from jaxemb.files.paths import check_inside
from jaxemb.hub import download
from jaxemb.hub.settings import Stored
from jaxemb.pretraining.config import TransformerConfig

if TYPE_CHECKING:
    from jaxemb.contracts import Trained

_MARKS = ("config.json", "modules.json")


def is_published(folder: Path) -> bool:
    return any((folder / name).exists() for name in _MARKS)


def read_published(source: str | Path) -> "tuple[str, Trained[Any]]":
    """The name of the model's family, and its weights."""
    from jaxemb.hub import folders, sentences, tensors
    from jaxemb.text.subword_files import FILES

    folder = source if isinstance(source, Path) else download.fetch(source, _MARKS)
    if not is_published(folder):
        raise JaxembError(f"{source} has no config.json, so it is not a model of transformers.")
    if isinstance(source, str):
        if (folder / folders.CONFIG).exists():  # A refusal should not wait for the weights.
            _family_name(Stored(folder / folders.CONFIG), source)
        folder = download.fetch(source, [*_MARKS, *FILES, *tensors.PATTERNS, *sentences.PATTERNS])
    else:
        _check_links(folder, [*_MARKS, *FILES, *sentences.PATTERNS, "*.safetensors*"])
    name = _family_name(stored := folders.read_config(folder), source)
    return name, folders.read_model(folder, stored, models.family(name))


def _check_links(folder: Path, patterns: list[str]) -> None:
    from jaxemb.hub import sentences

    def check(inner: Path) -> None:
        check_inside(folder, [inner, *(file for name in patterns for file in inner.glob(name))])

    check(folder)
    for _, inner in sentences.modules(folder):
        check(inner)


def _family_name(stored: Stored, source: str | Path) -> str:
    """It also fills in a `model_type` that is missing."""
    kinds = {name: models.config_type(name) for name in models.names()}
    known = {
        model_type: name
        for name, kind in kinds.items()
        if issubclass(kind, TransformerConfig)
        for model_type in kind.hf_types
    }
    architectures: list[Any] = stored.get("architectures", [])
    # Folders from before 2020 name only their architecture.
    by_class = [kind for kind in known for a in architectures if str(a).lower().startswith(kind)]
    if (model_type := stored.get("model_type", "".join(by_class[:1]))) not in known:
        what = f"is a model of type {excerpt(model_type)}" if model_type else "names no model_type"
        what += f" ({excerpt(str(architectures[0]))})" if architectures else ""
        raise JaxembError(f"{source} {what}. jaxemb loads the types {', '.join(known)}.")
    stored.values["model_type"] = model_type
    return known[model_type]
