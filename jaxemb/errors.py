"""The errors that a user can mend. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class JaxembError(ValueError):
    """A mistaken setting or a bad file. The message names the cause and the remedy."""


class UnknownWordError(JaxembError, KeyError):
    """A word that has no vector."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the whole message in quotes.


def suggest(mistake: str, valid: Iterable[str]) -> str:
    """A sentence that gives the valid name nearest to `mistake`, or all if none is near."""
    names = list(valid)
    nearest = difflib.get_close_matches(mistake, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def check_choice(what: str, value: object, valid: Iterable[str]) -> None:
    """Raises unless `value` is among the `valid` names for `what`."""
    names = list(valid)
    if value not in names:
        raise JaxembError(f"Unknown {what} {value!r}. {suggest(str(value), names)}")


def excerpt(text: str, limit: int = 60) -> str:
    """A user's text, quoted and cut short, so that it is safe to put in a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
