"""The arguments that verbs share, and the flags that a class of settings stands for."""

import argparse
import dataclasses
from typing import Any

from jaxemb.config import Settings, field_type, flag

_METAVARS = {int: "N", float: "X", str: "NAME"}


def new_verb(
    verbs: Any, name: str, summary: str, *, writes: bool = False
) -> argparse.ArgumentParser:
    verb = verbs.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    verb.add_argument("--json", action="store_true", help="print the result as JSON")
    if writes:
        verb.add_argument("--overwrite", action="store_true", help="replace an existing output")
    return verb


def verb_on_source(
    verbs: Any, name: str, summary: str, *, writes: bool = False
) -> argparse.ArgumentParser:
    verb = new_verb(verbs, name, summary, writes=writes)
    add_source(verb, nargs="+" if name == "compare" else None)
    also = ", and skip and count a task's bad rows" * (name in ("predict", "evaluate", "compare"))
    verb.add_argument("--lenient", action="store_true", help=f"keep invalid bytes as escapes{also}")
    return verb


def add_source(verb: argparse.ArgumentParser, nargs: Any = None) -> None:
    verb.add_argument(
        "source",
        nargs=nargs,
        metavar="SOURCE",
        help="a run, a vector file, an ELMo or Hugging Face folder, or hf:NAME",
    )
    verb.add_argument(
        "--source-encoding", default="utf-8", metavar="NAME", help="that of SOURCE's words"
    )


def add_settings(verb: argparse.ArgumentParser, kind: type[Settings]) -> None:
    settings = verb.add_argument_group("settings")
    for field in dataclasses.fields(kind):
        settings.add_argument(flag(field.name), **_flag_options(field))


def _flag_options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Flags default to None, so that only those given override the preset and the file."""
    kind, help, choices = field_type(field), field.metadata["help"], field.metadata["choices"]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction, "help": help}
    help += "" if field.default is None else f" (default: {field.default})"
    if field.name == "valid":  # Or a glob's later files would become training text.
        return {"nargs": "+", "action": "extend", "metavar": "CORPUS", "help": help}
    return {
        "type": kind,
        "metavar": "|".join(choices) if choices else _METAVARS[kind],
        "help": help,
    }
