"""The directives that write the reference, from `--help` and from the docstrings."""

import argparse
import importlib
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from sphinx.util.docutils import SphinxDirective

from jaxemb import models
from jaxemb.cli.arguments import Command, add_arguments
from jaxemb.cli.commands import COMMANDS, train_for
from jaxemb.config import Settings

_PARTS = {
    "Training and using models": ("jaxemb.api", "jaxemb.errors"),
    "Flax modules, losses and configs": ("",),
}
_FIRST = ("train", "finetune", "load", "Model")


class CommandLine(SphinxDirective):
    def run(self) -> list[Any]:
        lines: list[str] = []
        for name, command in COMMANDS.items():
            if name != "train":
                lines += _command(name, command)
            for model in models.BUILT_IN if name == "train" else ():
                lines += _command(f"train {model}", train_for(model, models.names()))
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


class PublicNames(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[Any]:
        package = importlib.import_module(self.arguments[0])
        lines = _heading(package.__name__, "-")
        things = {name: getattr(package, name) for name in package.__all__}

        def place(name: str) -> tuple[int, int, bool, str]:
            home = getattr(things[name], "__module__", "")
            part = next(n for n, homes in enumerate(_PARTS.values()) if home.startswith(homes))
            return part, (*_FIRST, name).index(name), name[0].isupper(), name

        parts = itertools.groupby(sorted(things, key=place), lambda name: place(name)[0])
        for part, names in parts:
            lines += _heading([*_PARTS][part], "~") if package.__name__ == "jaxemb" else []
            for name in names:
                lines += _public_name(f"{package.__name__}.{name}", things[name])
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


def _command(name: str, command: Command) -> Iterator[str]:
    add_arguments(parser := argparse.ArgumentParser(f"jaxemb {name}", add_help=False), command)
    formatter = parser._get_formatter()
    yield from _heading(name, "-")
    yield from (_text(f"{command.summary[0].upper()}{command.summary[1:]}."), "")
    yield from (f"``{command.usage}``", "", ".. code-block:: sh", "")
    yield from (*(f"   {example}" for example in command.examples), "")
    for group in parser._action_groups:
        if group._group_actions:
            yield from (f".. rubric:: {group.title}", "")
        for action in group._group_actions:
            help = formatter._expand_help(action) if action.help else "\\ "
            yield from (
                f"``{formatter._format_action_invocation(action)}``",
                f"   {_text(help)}",
                "",
            )


def _public_name(name: str, thing: Any) -> Iterator[str]:
    if inspect.isfunction(inspect.unwrap(thing)):
        yield from (f".. autofunction:: {name}", "")
    elif inspect.isclass(thing):
        # A config's fields are the flags of its command, and would make a signature of a page.
        is_config = issubclass(thing, Settings)
        yield from (f".. autoclass:: {name}{'(**settings)' * is_config}", "")
        for member in () if is_config else _documented_members(thing):
            is_method = callable(getattr(thing, member))
            yield from (f"   .. auto{'method' if is_method else 'property'}:: {member}", "")


def _documented_members(kind: type) -> list[str]:
    """Those with an example, which tests/test_docstrings.py demands of every public one."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("jaxemb.")]
    names = dict.fromkeys(name for base in ours for name in vars(base))
    public = (name for name in names if name == "__call__" or not name.startswith("_"))
    return [name for name in public if "Example:" in (getattr(kind, name, None).__doc__ or "")]


def _heading(title: str, line: str) -> list[str]:
    return [title, line * len(title), ""]


def _text(help: str) -> str:
    return re.sub(r"([*|_])", r"\\\1", help)


def setup(app: Any) -> None:
    app.add_directive("command-line", CommandLine)
    app.add_directive("public-names", PublicNames)
