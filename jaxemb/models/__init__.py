"""One folder for each model, found by its name.

A folder's `config.py` defines CONFIG without importing JAX, and its `family.py` defines FAMILY.
A model that takes files other than text in place of a corpus reads them in `formats.py`.
"""

import importlib
import importlib.util
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxemb.config import TrainConfig
from jaxemb.errors import check_choice
from jaxemb.vectors.names import FORMATS, HF, SENTENCES

if TYPE_CHECKING:
    from jaxemb.contracts import Family
    from jaxemb.text.corpus import Corpus


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


def config_type(name: str) -> type[TrainConfig]:
    return _module(name, "config").CONFIG


def own_formats() -> dict[str, str]:
    """By the name of each format that one model has to itself, the name of that model."""
    return {own.name: name for name in names() if (own := config_type(name).own_format)}


def export_formats() -> list[str]:
    return [*FORMATS, HF, *own_formats(), SENTENCES]


def family(name: str) -> "Family[Any]":
    return _module(name, "family").FAMILY


def read_ready_corpus(
    name: str, config: TrainConfig, files: Sequence[Path], ids: Path
) -> "Corpus | None":
    """The corpus that `files` stand for, or None if they are to be read as text."""
    if not importlib.util.find_spec(f"{__name__}.{name}.formats"):
        return None
    return _module(name, "formats").read_corpus(config, files, ids)


def _module(name: str, part: str) -> Any:
    check_choice("model", name, names())
    return importlib.import_module(f"{__name__}.{name}.{part}")
