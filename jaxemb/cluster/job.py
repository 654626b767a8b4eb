"""The command that is launched, and what is the same wherever it runs."""

import hashlib
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.cluster.options import LaunchOptions
from jaxemb.errors import JaxembError
from jaxemb.io.buckets import is_url
from jaxemb.io.paths import local_path

SECONDS_TO_SAVE = 300
REFUSED = "The run was refused. See --action logs."
OVERWRITING = "jaxemb.cluster.overwriting"

# It raises if a run cannot succeed, and gives a report if the run has finished already.
Check = Callable[[], dict[str, Any] | None]

_ERROR_LINE = re.compile(r"(?:Process \d+: )?jaxemb: error: (.*)")


class Job(NamedTuple):
    """`arguments` are the words after `jaxemb`. `replaces` is the mark of a run to overwrite.

    An `out` on a slice's own disk is told from another project's by the `project`'s folder.
    """

    arguments: list[str]
    out: str
    options: LaunchOptions
    replaces: str = ""
    project: Path = Path()

    def command(self, python: str | None = None) -> list[str]:
        verb, *rest = self.arguments
        module = [OVERWRITING, self.out, self.replaces] if self.replaces else ["jaxemb"]
        return [python or sys.executable, "-m", *module, verb, "--json", *rest]

    @property
    def name(self) -> str:
        """The same for the same `out`, so that a later command finds the slice or the job."""
        words = re.findall("[a-z0-9]+", self._place[-1].rpartition("/")[2].lower()[:24])
        return self.options.name or "-".join(["jaxemb", *words, digest(*self._place)])

    @property
    def _place(self) -> list[str]:
        """`out`, however it is spelt. A folder is one user's, and a bucket is the same for all."""
        if is_url(self.out):
            return [re.sub("/+", "/", self.out).rstrip("/")]
        return [os.fspath(local_path("~")), os.path.realpath(self.project / local_path(self.out))]

    def label(self, *more: object) -> str:
        """Kept with what is launched, to tell its `out` and its command from others."""
        return f"{digest(*self._place)}-{digest(*self.arguments, *map(str, more))}"

    def check_out(self, label: str) -> None:
        """That what runs under `label` is ours to end. Two runs may be given one --name."""
        if label and not label.startswith(digest(*self._place)):
            raise JaxembError(
                f"{self.name} is busy with another run than {self.out}, so it is left alone. "
                "Give that run's --out to end it, or choose another --name."
            )

    def check_command(self, label: str, *more: object) -> None:
        self.check_out(label)
        if label not in ("", self.label(*more)):
            raise JaxembError(
                f"{self.name} is busy with another command. End that with --action stop, "
                "or choose another --out."
            )


def digest(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]


def last_error(lines: Iterable[str]) -> str | None:
    """The message with which the command refused to run, from what it wrote to stderr."""
    messages = [match[1] for line in lines if (match := _ERROR_LINE.match(line))]
    return messages[-1] if messages else None


_LINES_OF_COMPLAINT = 8


class ToolError(JaxembError):
    """A command failed, and may not the next time."""


class Tools:
    """`remedy` is for a user who does not have them."""

    def __init__(self, remedy: str, *, dry_run: bool) -> None:
        self.dry_run, self._remedy = dry_run, remedy
        self.listed: list[list[str]] = []

    def run(
        self,
        *words: str,
        folder: Path | None = None,
        timeout: float | None = None,
        environment: Mapping[str, str] | None = None,
        allowed: Container[int] = (),
    ) -> str:
        """Its stdout. `environment` is added to ours, and `allowed` statuses are no failure."""
        if self.dry_run:
            self.listed.append(list(words))
            return ""
        if not (program := shutil.which(words[0])):
            raise JaxembError(
                f"{words[0]} is not on PATH. {self._remedy} --dry-run works without it."
            )
        title = " ".join(itertools.takewhile(lambda word: not word.startswith("-"), words))
        try:
            done = subprocess.run(
                [Path(program).absolute(), *words[1:]],
                cwd=folder,
                env={**os.environ, **(environment or {})},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="backslashreplace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise ToolError(f"`{title}` gave no answer in {timeout} seconds.") from None
        if done.returncode and done.returncode not in allowed:
            lines = [*filter(None, map(str.strip, (done.stderr or done.stdout).splitlines()))]
            complaint = " ".join(lines[-_LINES_OF_COMPLAINT:])
            raise ToolError(f"`{title}` failed with status {done.returncode}: {complaint}")
        return done.stdout
