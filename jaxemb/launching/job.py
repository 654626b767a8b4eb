"""The command that is launched, and what is the same wherever it runs."""

import hashlib
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from jaxemb.launching.options import LaunchOptions

USER_ERROR = 2

_ERROR_LINE = re.compile(r"(?:Process \d+: )?jaxemb: error: (.*)")


class Job(NamedTuple):
    """`arguments` are the words after `jaxemb`."""

    arguments: list[str]
    out: str
    options: LaunchOptions

    def command(self, python: str | None = None) -> list[str]:
        verb, *rest = self.arguments
        return [python or sys.executable, "-m", "jaxemb", verb, "--json", *rest]

    @property
    def name(self) -> str:
        """The same for the same `out`, so that a later command finds the slice or the job."""
        last = self.out.rstrip("/").rpartition("/")[2].lower()
        words = re.findall("[a-z0-9]+", last[:24])
        return self.options.name or "-".join(["jaxemb", *words, digest(self.out.rstrip("/"))])


def digest(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]


def last_error(lines: Iterable[str]) -> str | None:
    """The message with which the command refused to run, from what it wrote to stderr."""
    messages = [match[1] for line in lines if (match := _ERROR_LINE.match(line))]
    return messages[-1] if messages else None
