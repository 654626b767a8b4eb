"""A published model's JSON files. Importing this needs no JAX."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from jaxemb.errors import JaxembError, excerpt
from jaxemb.io.reading import read_json_object

CONFIG, MODULES = "config.json", "modules.json"

Value = TypeVar("Value")


def is_published(folder: Path) -> bool:
    return (folder / CONFIG).exists() or (folder / MODULES).exists()


class ConfigFile:
    """Another library's JSON settings, read so that none is silently misunderstood."""

    def __init__(self, path: Path, *, optional: bool = False) -> None:
        self.path = path
        self.values = {} if optional and not path.exists() else read_json_object(path)

    def get(self, key: str, default: Value) -> Value:
        """A value of the default's type. The default stands for one that is absent or null."""
        if (value := self.values.get(key)) is None:
            return default
        if type(value) is not type(default) and (type(default), type(value)) != (float, int):
            raise JaxembError(
                f"{self.path}: {key} is {excerpt(str(value))}, and should be like {default!r}."
            )
        return value

    def inner(self, key: str) -> Self:
        """The settings under one key."""
        made = copy.copy(self)
        made.values = dict(self.get(key, {}))
        return made

    def choice(self, key: str, default: str, meanings: Mapping[str, Value]) -> Value:
        if (name := self.get(key, default)) not in meanings:
            raise self.unsupported(key, name, ", ".join(meanings))
        return meanings[name]

    def require(self, only: Mapping[str, Any]) -> None:
        """Refuses any but the given value of each key."""
        for key, supported in only.items():
            if (value := self.values.get(key)) not in (None, supported):
                raise self.unsupported(key, value, supported)

    def unsupported(self, key: str, value: Any, supported: Any) -> JaxembError:
        return JaxembError(
            f"{self.path} sets {key} to {excerpt(str(value))}. jaxemb supports only {supported}."
        )
