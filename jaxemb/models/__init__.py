"""Finds a model by its name: a folder here, or an entry point of another package.

A folder's `spec.py` defines SPEC, as an entry point does. Its `config.py` defines CONFIG too, so
that its flags are known without importing JAX.
"""

import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from jaxemb.config import TrainConfig
from jaxemb.errors import JaxembError, check_choice, gist
from jaxemb.vectors.options import FORMATS, HF, MODEL2VEC, SENTENCES

if TYPE_CHECKING:
    from jaxemb.models.spec import ModelSpec


ENTRY_POINTS = "jaxemb.models"
BUILT_IN = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_installed()]))


def config_type(name: str) -> type[TrainConfig]:
    if name in BUILT_IN:
        return importlib.import_module(f"{__name__}.{name}.config").CONFIG
    return spec_of(name).config


def spec_of(name: str) -> "ModelSpec":
    if name in BUILT_IN:
        return importlib.import_module(f"{__name__}.{name}.spec").SPEC
    check_choice("model", name, names())
    from jaxemb.models.spec import ModelSpec

    entry = _installed()[name]
    try:
        spec = entry.load()
    except (ImportError, AttributeError) as error:
        raise JaxembError(
            f"The model {name} cannot be loaded from {entry.value}: {gist(error)}."
        ) from error
    if not isinstance(spec, ModelSpec):
        raise JaxembError(f"The entry point {name} names {entry.value}, which is no ModelSpec.")
    return spec


def own_formats() -> dict[str, str]:
    """By the name of each format that one model has to itself, the name of that model."""
    return {own.name: name for name in BUILT_IN if (own := config_type(name).own_format)}


def export_formats() -> list[str]:
    return [*FORMATS, HF, *own_formats(), SENTENCES, MODEL2VEC]


def _installed() -> dict[str, Any]:
    from importlib.metadata import entry_points  # It is slow to import.

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}
