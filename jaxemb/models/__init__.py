"""One folder for each model, found by its name.

A folder's `config.py` defines CONFIG without importing JAX, and its `family.py` defines FAMILY.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from jaxemb.config import TrainConfig
from jaxemb.errors import check_choice

if TYPE_CHECKING:
    from jaxemb.contracts import Family


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


def config_type(name: str) -> type[TrainConfig]:
    return _module(name, "config").CONFIG


def family(name: str) -> "Family[Any]":
    return _module(name, "family").FAMILY


def _module(name: str, part: str) -> Any:
    check_choice("model", name, names())
    return importlib.import_module(f"{__name__}.{name}.{part}")
