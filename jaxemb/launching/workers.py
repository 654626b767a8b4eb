"""The run on a slice's workers: the shell scripts that install, start, stop and look at it.

The run holds a lock for as long as it lives. Unlike a process's number, that cannot go stale.
"""

import collections
import itertools
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from jaxemb import hosts
from jaxemb.launching import overwriting, wheel
from jaxemb.launching.job import OVERWRITING, SECONDS_TO_SAVE, USER_ERROR, Job, last_error
from jaxemb.launching.slices import SECONDS_FOR_AN_ANSWER, Slice
from jaxemb.launching.tools import ToolError
from jaxemb.launching.upload import FOLDER, HOME, Upload

_LOG_LINES = 100
_PYTHON = f"{HOME}/venv/bin/python"
_STARTED = "Started on"

_ENTER = f"set -e; mkdir -p ~/{HOME}; cd ~/{HOME}"
_ALIVE = "! flock -sn lock true"
_LOCK = "exec 9>lock; flock -w 10 9 || { echo 'Another launch is at work here.' >&2; exit 1; }"
_KILL = f'if {_ALIVE}; then kill -s KILL -- "-$(cat pid)" || true; fi'

# Workers' lines arrive mixed, so each names its host. gcloud 528's --output-directory is broken.
_LOOK = f"""{_ENTER}
tell() {{ while IFS= read -r line; do printf 'jaxemb-%s %s %s\\n' $1 "$host" "$line"; done; }}
host=$(hostname); touch run replaces status result log
if {_ALIVE}; then status=running; else status=$(cat status); fi
if [ -e stopped ] && [ "$status" != 0 ]; then asked=yes; else asked=no; fi
echo "$(cat run),$status,$asked,$(cat replaces)" | tell state
tell result <result
tail -n {_LOG_LINES} log | tell log"""
_TOLD = re.compile(r"^jaxemb-(state|result|log) (\S+) (.*)", re.MULTILINE)

# The mark keeps a watcher from starting it again, and a second SIGTERM from spoiling the save.
_STOP = f"""{_ENTER}
if [ ! -e stopped ]; then
  touch stopped
  if {_ALIVE}; then kill -s TERM -- "-$(cat pid)" || true; fi
fi
flock -sw {SECONDS_TO_SAVE} lock true || {_KILL}"""

# It outlasts a SIGTERM to its group, to write down how the run ended.
_KEEPER = f'trap : TERM; cd; "$@" >{HOME}/result; echo $? >{HOME}/status'


class Worker(NamedTuple):
    """`status` is "running", the exit status, or empty if the run never began or was killed."""

    host: str
    run: str
    status: str
    asked_to_stop: bool
    replaces: str
    result: str
    log: list[str]

    @property
    def error(self) -> str | None:
        """That of the latest start."""
        latest = itertools.takewhile(lambda line: not line.startswith(_STARTED), self.log[::-1])
        return last_error(list(latest)[::-1])


def state_of(workers: list[Worker]) -> str:
    statuses = {worker.status for worker in workers}
    if any(worker.asked_to_stop for worker in workers):
        return "stopping" if "running" in statuses else "stopped"
    if statuses <= {"running", "0"}:
        return "running" if "running" in statuses else "finished"
    if str(USER_ERROR) in statuses:
        return "refused"
    return "crashed" if any(worker.run for worker in workers) else "absent"


class Workers:
    def __init__(self, slice_: Slice, job: Job, *, overwrite: bool) -> None:
        self._slice, self._job = slice_, job
        self.replaces = None if overwrite else ""  # None until a worker has looked at `out`.

    def look(self) -> list[Worker]:
        answer = self._slice.on_workers(_LOOK, timeout=SECONDS_FOR_AN_ANSWER)
        if self._slice.tools.dry_run:
            answer = "jaxemb-state new ,,no,"
        told = collections.defaultdict(list)
        for kind, host, text in _TOLD.findall(answer):
            told[kind, host].append(text)
        workers = []
        for host in sorted(host for kind, host in told if kind == "state"):
            run, status, asked, mark = told["state", host][-1].split(",", 3)
            result = told["result", host][-1] if told["result", host] else ""
            log = told["log", host]
            workers.append(Worker(host, run, status, asked == "yes", mark, result, log))
        if not workers:
            raise ToolError(f"No worker of {self._slice.name} answered.")
        return workers

    def install(self, upload: Upload, package: bytes) -> None:
        """uv fetches this machine's version of Python, since the images have only 3.10."""
        self._slice.say(f"Copying jaxemb and {len(upload.files):,} input file(s) to the workers.")
        self._slice.on_workers(f"{_ENTER}\n{_LOCK}\nrm -rf {FOLDER} run pid status stopped")
        with tempfile.TemporaryDirectory(prefix="jaxemb-") as name:
            if not self._slice.tools.dry_run:
                upload.lay_out(Path(name), package)
            self._slice.copy_to_workers(Path(name), FOLDER, f"{HOME}/")
        self._slice.say("Installing.")
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        packages = shlex.join([f"{FOLDER}/{wheel.NAME}", *wheel.pins()])
        lines = [
            "[ -x tools/bin/uv ] || python3 -m pip install --quiet --upgrade --target tools uv",
            f"tools/bin/uv venv --quiet --clear --python {python} venv",
            f"tools/bin/uv pip install --quiet --python venv --refresh-package jaxemb {packages}",
        ]
        self._slice.on_workers("\n".join([_ENTER, _LOCK, *lines]))

    def start(self) -> None:
        if self.replaces is None:
            self.replaces = self._mark_of_out()
        together = [f"{hosts.COORDINATOR}={hosts.DETECT}"] * (self._slice.topology.hosts > 1)
        # Named outright, a TPU that cannot start is an error, and not weeks on the CPU.
        command = ["env", "JAX_PLATFORMS=tpu,cpu", *together]
        command += self._job._replace(replaces=self.replaces).command(_PYTHON)
        lines = [
            "exec 9>lock; flock -w 10 9 || exit 0",
            f"rm -f status stopped result; echo {self._job.label()} >run",
            f"echo {shlex.quote(self.replaces)} >replaces",
            f'echo "{_STARTED} $(date)" >>log',
            f"setsid sh -c {shlex.quote(_KEEPER)} sh {shlex.join(command)} </dev/null >>log 2>&1 &",
            "echo $! >pid",
        ]
        self._slice.on_workers("\n".join([_ENTER, *lines]))

    def _mark_of_out(self) -> str:
        """A worker can see its own disk and the bucket, and this machine may see neither."""
        script = shlex.join([_PYTHON, "-m", OVERWRITING, self._job.out])
        answer = self._slice.on_workers(f"cd; {script}", timeout=SECONDS_FOR_AN_ANSWER)
        if self._slice.tools.dry_run:
            return overwriting.UNREAD
        if not (told := re.search(rf"{overwriting.TOLD}(\S*)", answer)):
            raise ToolError(f"No worker of {self._slice.name} answered.")
        return told[1]

    def stop(self) -> None:
        """Lets the run save first."""
        self._slice.on_workers(_STOP)

    def kill(self) -> None:
        """For those that a crash has left waiting."""
        self._slice.on_workers(f"{_ENTER}\n{_KILL}\nflock -sw 60 lock true")
