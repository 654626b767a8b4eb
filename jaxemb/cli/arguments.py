"""Parses the command line, and words its mistakes."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxemb import models
from jaxemb.cli import source_verbs, training_verbs
from jaxemb.errors import JaxembError, check_choice, suggest
from jaxemb.version import __version__

_LITERAL = "\0"  # No real argument can hold it.


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a like flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise JaxembError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="jaxemb", description="Train, fine-tune, evaluate and export word embeddings."
    )
    parser.add_argument("--version", action="version", version=f"jaxemb {__version__}")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    known = models.names() if argv and argv[0] == "train" else models.BUILT_IN
    model = next((word for word in argv if word in known), None)
    training_verbs.add_all(verbs, model, known)
    source_verbs.add_all(verbs)

    if not argv or argv[0].startswith("-"):
        return parser.parse_args(argv or ["--help"])
    check_choice("command", argv[0], verbs.choices)
    verb = verbs.choices[argv[0]]
    if argv[0] == "train" and argv[1:] and not argv[1].startswith("-"):
        check_choice("model", argv[1], known)
    end = argv.index("--") if "--" in argv else len(argv)
    _check_flags(verb, argv[1:end])
    # argparse mishandles `--` in ways that vary with Python, so the words after it go in disguise.
    words = [*argv[1:end], *(_LITERAL + word for word in argv[end + 1 :])]
    parsed = vars(verb.parse_intermixed_args(words))
    if model and _plain(parsed.get("model", model)) != model:
        raise JaxembError("Put the model's name first, as in `jaxemb train MODEL CORPUS`.")
    return argparse.Namespace(
        verb=argv[0], **{name: _plain(value) for name, value in parsed.items()}
    )


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.removeprefix(_LITERAL) if isinstance(value, str) else value


def _check_flags(verb: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """A mistyped flag comes first, or argparse would report only that the real one is missing."""
    known = [name for name in verb._option_string_actions if name.startswith("--")]
    for word in argv:
        name = word.partition("=")[0]
        if re.fullmatch(r"--[\w-]+", name) and name not in known:
            raise JaxembError(f"Unknown option {name} for `{verb.prog}`. {suggest(name, known)}")
