"""The config file of `launch` and `plan`: a whole train or finetune command, and where it runs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb import models
from jaxemb.cluster.options import LaunchOptions
from jaxemb.config import RunConfig, flag, read_settings, read_toml
from jaxemb.errors import JaxembError, suggest
from jaxemb.finetuning.config import FinetuneConfig


class Experiment(NamedTuple):
    """`model` is a model's name, or for fine-tuning a SOURCE.

    `inputs` has `corpus` and any `valid`, or else `train` and `dev`. `settings` are the file's
    others, and `config` is what they come to with the preset and the defaults.
    """

    model: str
    inputs: dict[str, list[str]]
    out: str
    preset: str | None
    settings: dict[str, Any]
    config: RunConfig
    options: LaunchOptions

    @property
    def is_finetuning(self) -> bool:
        return isinstance(self.config, FinetuneConfig)

    def arguments(self) -> list[str]:
        """The words after `jaxemb`. No value can be taken for a flag."""
        named = [(name, value) for name, values in self.inputs.items() for value in values]
        named += [("out", self.out), *([("preset", self.preset)] if self.preset else [])]
        flags = [_flag(*pair) for pair in (*named, *self.settings.items()) if pair[0] != "corpus"]
        if self.is_finetuning:
            return ["finetune", *flags, "--", self.model]
        return ["train", self.model, *flags, "--", *self.inputs["corpus"]]


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={value}"


def _as_in_toml(value: Any) -> Any:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_as_in_toml, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_experiment(path: Path, overrides: Mapping[str, Any]) -> Experiment:
    """`overrides` are options of `launch`, or the file's keys. Those that are None are left out."""
    LaunchOptions.check_names({k: v for k, v in overrides.items() if k not in ("corpus", "out")})
    table = read_toml(path) | {k: _as_in_toml(v) for k, v in overrides.items() if v is not None}

    def texts(key: str, *, several: bool = False) -> list[str]:
        if key not in table:
            raise JaxembError(
                f"{path} has no `{key}`. It needs model, corpus and out, or for fine-tuning model, "
                "task, train, dev and out."
            )
        values = value if isinstance(value := table.pop(key), list) and several else [value]
        if not values or not all(
            isinstance(one, str) and one and "\0" not in one for one in values
        ):
            wanted = "text, or a list of texts" if several else "text"
            raise JaxembError(f"{path}: `{key}` must be {wanted}, not {value!r}.")
        return values

    [model], [out] = texts("model"), texts("out")
    kind: type[RunConfig]
    of_source = {}  # A flag of finetune, which is no setting of its run.
    if table.keys() & {"task", "train", "dev"}:
        kind, inputs = FinetuneConfig, {"train": texts("train"), "dev": texts("dev")}
        of_source = {key: texts(key)[0] for key in table.keys() & {"source_encoding"}}
    else:
        kind, names = models.config_type(model), ["corpus", *(table.keys() & {"valid"})]
        inputs = {name: texts(name, several=True) for name in names}
    if any("-" in values for values in inputs.values()):
        raise JaxembError(f"{path}: a run that may start again cannot read standard input.")

    of_launch, of_run = (
        [field.name for field in dataclasses.fields(k)] for k in (LaunchOptions, kind)
    )
    for key in table.keys() - {*of_launch, *of_run, "preset"}:
        raise JaxembError(f"Unknown setting {key!r} in {path}. {suggest(key, of_run + of_launch)}")
    options = LaunchOptions(**{key: table.pop(key) for key in of_launch if key in table})
    preset = table.pop("preset", None)
    config = read_settings(kind, table, preset=preset)[0]
    return Experiment(model, inputs, out, preset, table | of_source, config, options)
