"""From a model's settings to its Flax module."""

import dataclasses
from typing import Any, TypeVar

import jax.numpy as jnp

Module = TypeVar("Module")


def module_from(module: type[Module], config: Any, **derived: Any) -> Module:
    """It takes the settings that have its fields' names, and its own default for any left open."""
    settings = vars(config) | derived
    names = (field.name for field in dataclasses.fields(module))  # type: ignore[arg-type]
    chosen = {name: settings[name] for name in names if settings.get(name) is not None}
    return module(**chosen | ({"dtype": jnp.dtype(chosen["dtype"])} if "dtype" in chosen else {}))
