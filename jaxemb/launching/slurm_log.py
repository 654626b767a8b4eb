"""A Slurm job's log, which also tells how the job ended. Slurm forgets that within minutes."""

import collections
import contextlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.launching.job import REFUSED, Job, last_error

NOTE = "jaxemb: job {} is {}"

_NOTED = re.compile(NOTE.format(r"(\d+)", r"(\w+)"))
_LINES = 100
# A job that has left the queue without a last word was cancelled, or else killed.
_ONCE_GONE = {"queued": "stopped", "stopping": "stopped", "running": "crashed"}


class Log(NamedTuple):
    """The latest job's `number` and last noted `state`, and the log's last `lines`."""

    number: str | None
    state: str
    lines: list[str]

    def ending(self) -> dict[str, Any]:
        """The report on a job that has left the queue."""
        state = _ONCE_GONE.get(self.state, self.state)
        report: dict[str, Any] = {"state": state, "job": self.number}
        began = NOTE.format(self.number, "running")
        latest = "\n".join(self.lines).rpartition(began)[2].split("\n")
        if state == "refused":
            report["error"] = last_error(latest) or REFUSED
        if state == "finished":
            for line in (line for line in latest if line.startswith(("{", "["))):
                with contextlib.suppress(ValueError):  # Other programs write here too.
                    report["result"] = json.loads(line)
        return report


def log_path(job: Job) -> Path:
    return Path(f"{job.name}.log")


def note_queued(job: Job, number: str) -> None:
    with log_path(job).open("a") as file:
        print(NOTE.format(number, "queued"), file=file)


def read_log(job: Job) -> Log:
    number, state, lines = None, "absent", collections.deque[str](maxlen=_LINES)
    with contextlib.suppress(FileNotFoundError), log_path(job).open("rb") as file:
        for raw in file:
            lines.append(line := raw.decode(errors="backslashreplace").rstrip("\n"))
            # A job may begin before it is noted as queued.
            if (noted := _NOTED.search(line)) and noted.groups() != (number, "queued"):
                number, state = noted.groups()
    return Log(number, state, list(lines))
