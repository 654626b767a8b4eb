"""What all launchers share: the command, its name and label, calls of their tools, the report."""

import functools
import hashlib
import itertools
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.cluster import hooks
from jaxemb.cluster.config import Experiment
from jaxemb.cluster.upload import Upload
from jaxemb.errors import JaxembError
from jaxemb.io import gcs
from jaxemb.io.buckets import is_url
from jaxemb.io.paths import local_path

SECONDS_TO_SAVE = 300
LINES_SHOWN = {"status": 5, "logs": hooks.LOG_LINES}  # Of a log, by action.
LINES_OF_A_CRASH = 30
REFUSED = "The run was refused. See --action logs."
UNREAD = "RUN-ID"  # The mark of `out` in a dry run, which asks no bucket and no worker.
HOW_TO_GET_TOOLS = {
    "tpu": "Install the Google Cloud CLI, and run `gcloud init`.",
    "slurm": "Run this on one of the cluster's login nodes.",
    "skypilot": "Install SkyPilot 0.14.3 or later, and run `sky check`.",
}

_LINES_OF_COMPLAINT = 8
_ERROR_LINE = re.compile(r"(?:Process \d+: )?jaxemb: error: (.*)")
_NOTHING_NEW = "This command was launched before, so nothing new was started."
_NULL_KEYS = "state name slice_state job job_state script log restarts preemptions error result"

Report = dict[str, Any]

log = logging.getLogger(__name__)


class ToolError(JaxembError):
    """A call of gcloud, Slurm or sky failed, and may not the next time."""


class ScheduledJob(NamedTuple):
    """One of Slurm's or SkyPilot's. `status` is their word for its `state`."""

    number: str
    status: str
    state: str
    label: str = ""
    reason: str = ""  # Why it failed.

    @property
    def is_alive(self) -> bool:
        return self.state in ("queued", "running", "stopping")

    def report(self) -> Report:
        return {"state": self.state, "job": self.number, "job_state": self.status}


DRY_RUN_JOB = ScheduledJob("JOB", "RUNNING", "running")


class Launch:
    """One call of `launch`. `here` names its inputs as this machine does, `there` as a worker."""

    def __init__(self, experiment: Experiment, *, dry_run: bool, overwrite: bool) -> None:
        self.options, self.dry_run, self.overwrite = experiment.options, dry_run, overwrite
        self.here = self.there = experiment
        self.commands: list[list[str]] = []  # Those that a dry run has left out.
        self.is_on_bucket = is_url(out := experiment.out)
        # A malformed name is better refused now than after a wait in a queue.
        self.out = gcs.checked(out) if self.is_on_bucket else str(local_path(out).absolute())
        self.upload = Upload(is_sent=self.options.action == "start" and not dry_run)
        if self.options.on in ("tpu", "skypilot"):  # These share no disk with this machine.
            self.out = self.out if self.is_on_bucket else os.path.normpath(out)
            self.there = self.upload.gather(experiment)._replace(out=self.out)

    def command(self, python: str | None = None, replaces: str | None = None) -> list[str]:
        """`replaces` is the mark of the run to overwrite, if this machine cannot tell."""
        replaces = self._mark_to_replace if replaces is None else replaces
        module = [hooks.__name__, "overwrite", self.out, replaces] if replaces else ["jaxemb"]
        command, *rest = self.there.arguments()
        return [python or sys.executable, "-m", *module, command, "--json", *rest]

    @functools.cached_property
    def _mark_to_replace(self) -> str:
        if not self.overwrite:
            return ""
        return UNREAD if self.dry_run and self.is_on_bucket else hooks.mark_of(self.out)

    @property
    def name(self) -> str:
        """The same for the same `out`, so that a later command finds the slice or the job."""
        words = re.findall("[a-z0-9]+", self._place[-1].rpartition("/")[2].lower()[:24])
        return self.options.name or "-".join(["jaxemb", *words, digest(*self._place)])

    @property
    def _place(self) -> list[str]:
        """`out`, however it is spelt. A bucket is the same for all, and a folder is one user's.

        One on a slice's own disk is told from another project's by the config file's folder.
        """
        if self.is_on_bucket:
            return [re.sub("/+", "/", self.out).rstrip("/")]
        folder = self.here.file.parent / local_path(self.out)
        return [os.fspath(local_path("~")), os.path.realpath(folder)]

    def label(self, *resources: object) -> str:
        """Kept with what is launched, to tell its `out` and its command from others."""
        return f"{digest(*self._place)}-{digest(*self.there.arguments(), *map(str, resources))}"

    def has_other_out(self, label: str) -> bool:
        """Two runs may be given one --name."""
        return bool(label) and not label.startswith(digest(*self._place))

    def check_out(self, label: str) -> None:
        """That what runs under `label` is ours to end."""
        if self.has_other_out(label):
            raise JaxembError(
                f"{self.name} is busy with another run than {self.out}, so it is left alone. "
                "Give that run's --out to end it, or choose another --name."
            )

    def check_command(self, label: str, *resources: object) -> None:
        self.check_out(label)
        if label not in ("", self.label(*resources)):
            raise JaxembError(
                f"{self.name} is busy with another command. End that with --action stop, "
                "or choose another --out."
            )

    def check_job(self, job: ScheduledJob, resources: object) -> None:
        """That a job which is in the queue already does what this launch would."""
        if job.state == "stopping":
            raise JaxembError(f"Job {job.number}, {self.name}, is still ending. Launch again soon.")
        self.check_command(job.label, resources)

    def await_end(
        self, find: Callable[[], ScheduledJob | None], seconds: float, pause: float
    ) -> ScheduledJob | None:
        """The job as it is once it has ended, or else after so many `seconds`."""
        log.info("Waiting for %s to end.", self.name)
        deadline = time.monotonic() + seconds
        while (job := find()) and job.is_alive and time.monotonic() < deadline:
            time.sleep(pause)
        return job

    def call(
        self,
        *words: str,
        folder: Path | None = None,
        timeout: float | None = None,
        environment: Mapping[str, str] | None = None,
        allowed: Container[int] = (),
    ) -> str:
        """A tool's stdout. `environment` is added to ours; `allowed` statuses are no failure."""
        if self.dry_run:
            self.commands.append(list(words))
            return ""
        if not (program := shutil.which(words[0])):
            remedy = HOW_TO_GET_TOOLS[str(self.options.on)]
            raise JaxembError(f"{words[0]} is not on PATH. {remedy} --dry-run works without it.")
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

    def announce(self, step: str) -> None:
        if not self.dry_run:
            log.info("%s", step)

    def last_lines(self, name: str, lines: list[str]) -> dict[str, list[str]]:
        """A report's `logs`: as much of this one as the action shows."""
        count = LINES_SHOWN.get(self.options.action)
        return {name: lines[-count:]} if count and lines else {}

    def completed(self, found: Report) -> Report:
        """With every key, whatever the place and the action, so a script need not test for one."""
        report: Report = dict.fromkeys(_NULL_KEYS.split())
        report |= {"started": False, "logs": {}, "notes": [], "files": {}, "on": self.options.on}
        report |= {"out": self.here.out, "dry_run": self.dry_run, "commands": self.commands}
        report["name"] = None if self.options.on == "local" else self.name
        if self.dry_run:  # The rest is made up.
            return report | {key: found[key] for key in found.keys() & {"files", "notes"}}
        report |= found
        if self.options.action == "start" and not report["started"]:
            report["notes"] = [_NOTHING_NEW, *report["notes"]]
        return report


def digest(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:8]


def last_error(lines: Iterable[str]) -> str | None:
    """The message with which the command refused to run, from what it wrote to stderr."""
    messages = [match[1] for line in lines if (match := _ERROR_LINE.match(line))]
    return messages[-1] if messages else None
