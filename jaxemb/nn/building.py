"""From a model's settings to its Flax module."""

import dataclasses
from typing import Any, TypeVar

import jax.numpy as jnp

Module = TypeVar("Module")


def module_from(kind: type[Module], config: Any, **derived: Any) -> Module:
    """The module takes the settings that have its fields' names."""
    usual = {"dropout": config.dropout or 0.0, "dtype": jnp.dtype(config.compute_type)}
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    settings = dataclasses.asdict(config) | usual | derived
    return kind(**{name: value for name, value in settings.items() if name in names})
