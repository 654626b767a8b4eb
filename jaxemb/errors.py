"""The errors that a user can mend. The command line prints them without a traceback."""

import difflib
import re
from collections.abc import Iterable, Mapping

USER_ERROR, TRANSIENT = 2, 75  # Exit statuses. The second is EX_TEMPFAIL.

# What gensim, transformers and the C tools call our settings.
_OTHER_NAMES = {
    "alpha": "learning_rate",
    "lr": "learning_rate",
    "hs": "hierarchical_softmax",
    "size": "dim",
    "vector_size": "dim",
    "iter": "epochs",
    "sg": "mode",
    "cbow": "mode",
    "workers": "devices",
    "threads": "devices",
    "topn": "top",
    "output": "out",
    "vocab_size": "max_vocab",
    "window": "context",
    "block_size": "context",
    "seq_len": "context",
    "max_length": "context",
    "width": "dim",
    "n_embd": "dim",
    "hidden_size": "dim",
    "max_new_tokens": "max_tokens",
    "num_beams": "beams",
}


class JaxembError(ValueError):
    """A mistaken setting or a bad file. The message names the cause and the remedy.

    It is a `ValueError`. The command line prints its message and exits with status 2.

    Example:
        >>> model.embed("one text")
        Traceback (most recent call last):
        jaxemb.errors.JaxembError: embed takes a list of texts. For one text, pass [text].
    """


class TransientError(JaxembError):
    """A fault that may pass, such as a lost connection. The same command is worth another try.

    It is a `JaxembError`. The command line exits with status 75, which the launchers retry.

    Example:
        >>> try:
        ...     model = jaxemb.load("hf:google-bert/bert-base-uncased")
        ... except jaxemb.TransientError as error:
        ...     print("Try again later:", error)
    """


class UnableError(JaxembError):
    """What was asked is beyond this model, though another may be able to do it."""


class UnknownWordError(JaxembError, KeyError):
    """A word that is out of vocabulary. The message offers near spellings.

    It is both a `JaxembError` and a `KeyError`.

    Example:
        >>> try:
        ...     vector = model["kingg"]
        ... except jaxemb.UnknownWordError as error:
        ...     print(error)
    """

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the whole message in quotes.


def suggest(mistake: str, valid: Iterable[str]) -> str:
    """A sentence that gives the valid name nearest to `mistake`, or all if none is near."""
    names = list(valid)
    by_stem = {_stem(name): name for name in names}
    stem = _stem(mistake)
    stem = _OTHER_NAMES[stem] if _OTHER_NAMES.get(stem) in by_stem else stem
    nearest = [by_stem[near] for near in difflib.get_close_matches(stem, by_stem, n=1)]
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def _stem(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


def check_choice(what: str, value: object, valid: Iterable[str]) -> None:
    """Raises unless `value` is among the `valid` names for `what`."""
    names = list(valid)
    if value not in names:
        raise JaxembError(f"Unknown {what} {value!r}. {suggest(str(value), names)}")


def check_top(top: int) -> None:
    if top < 1:
        raise JaxembError(f"--top must be at least 1, not {top}.")


def is_out_of_memory(error: Exception) -> bool:
    """XLA has one type of error for everything."""
    said = re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))
    return isinstance(error, MemoryError) or bool(said and isinstance(error, RuntimeError))


def check_string(text: object, place: str) -> None:
    if not isinstance(text, str):
        raise JaxembError(f"{place} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxembError(
            f"{place} holds half of a surrogate pair, {text[error.start]!r}, which is not text."
        ) from None


def check_not_table(texts: object, place: str) -> None:
    """Going through a data frame or a dict would give the names of its columns."""
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise JaxembError(
            f"{place} cannot be a {type(texts).__name__}. Pass one column, such as data['text']."
        )


def gist(message: object, limit: int = 300) -> str:
    """The first line of a library's error. A long one loses its middle: the cause is at the end."""
    line = str(message).strip().partition("\n")[0]
    return line if len(line) <= limit else f"{line[: limit // 2]}...{line[-limit // 2 :]}"


def plural(count: int, noun: str) -> str:
    """Such as "1 row" or "2,000 rows", for a noun that takes an s."""
    return f"{count:,} {noun}{'s' * (int(count) != 1)}"


def excerpt(text: str, limit: int = 60) -> str:
    """A user's text, quoted and cut short, so that it is safe to put in a message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
