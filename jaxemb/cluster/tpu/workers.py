"""The run on a slice's workers: the shell scripts that install, start, stop and look at it.

The run holds a lock for as long as it lives. Unlike a process's number, that cannot go stale.
"""

import collections
import contextlib
import itertools
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxemb.cluster import endings, overwriting
from jaxemb.cluster.job import OVERWRITING, SECONDS_TO_SAVE, Job, ToolError, digest, last_error
from jaxemb.cluster.tpu import reaper
from jaxemb.cluster.tpu.slices import SECONDS_FOR_AN_ANSWER, Slice
from jaxemb.cluster.upload import FOLDER, HOME, PYTHON, TOKEN, WHEEL, Upload, installing
from jaxemb.distributed import hosts
from jaxemb.errors import TRANSIENT, USER_ERROR, JaxembError
from jaxemb.io.buckets import is_url
from jaxemb.io.paths import local_path
from jaxemb.io.writing import reporting_write_errors

_STARTED = "Started on"

_ENTER = f"set -e; mkdir -p -m 700 ~/{HOME}; cd ~/{HOME}"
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
for held in {reaper.KEEP} {reaper.ONLY_COPIES}/*/run.json; do
  [ ! -e "$held" ] || echo "$held"
done | tell holds
tail -n {endings.LOG_LINES} log | tell log"""
_TOLD = re.compile(r"^jaxemb-(state|result|log|holds) (\S+) (.*)", re.MULTILINE)

# The mark keeps a watcher from starting it again, and a second SIGTERM from spoiling the save.
_STOP = f"""{_ENTER}
if [ ! -e stopped ]; then
  touch stopped
  if {_ALIVE}; then kill -s TERM -- "-$(cat pid)" || true; fi
fi
flock -sw {SECONDS_TO_SAVE} lock true || {_KILL}"""

# It outlasts a shutdown's signals to its group, to write down how the run ended.
_KEEPER = f"""trap : TERM HUP; cd; tries=$1 bucket=$2; shift 2
while "$@" >{HOME}/result; status=$?; [ $status = {TRANSIENT} ] && [ $((tries -= 1)) -ge 0 ]; do
  sleep 30 || break
done
echo $status >{HOME}/status
[ -z "$bucket" ] || {PYTHON} -m {endings.__name__} "$bucket" {HOME} "$(hostname)\""""


class Worker(NamedTuple):
    """`status` is "running", the exit status, or empty if the run never began or was killed."""

    host: str
    run: str
    status: str
    asked_to_stop: bool
    replaces: str
    result: str
    log: list[str]
    holds: Sequence[str] = ()  # Files that mean that the slice is not to be deleted.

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
        self._has_checked_out = False
        self._link = f"{reaper.ONLY_COPIES}/{digest(job.out)}"

    def _linking(self) -> str:
        """Marks `out` as a run that is nowhere else. The link's name is safe for scp."""
        home, path = ("", out) if (out := self._job.out).startswith("/") else ("~/", out)
        target = home + shlex.quote(path.removeprefix("~/"))
        return f"mkdir -p {reaper.ONLY_COPIES}; ln -sfn {target} {self._link}"

    def keep(self) -> None:
        self._briefly(f"touch {reaper.KEEP}")

    def check_can_delete(self) -> None:
        """Deleting a slice that does not exist gives 404 if the account may, and otherwise 403."""
        script = f"{reaper.API}\napi DELETE nodes/jaxemb-absent-{digest(self._slice.name)} || true"
        answers = self._slice.on_workers(script, timeout=SECONDS_FOR_AN_ANSWER).split()
        if "404" in answers or self._slice.tools.dry_run:
            return
        remedy = "Let them reach tpu.googleapis.com"
        if "403" in answers:
            remedy = (
                "Grant their service account roles/tpu.admin, or give another --service-account"
            )
        raise JaxembError(
            "The workers cannot delete their slice, which would then bill until you did. "
            f"{remedy}, or pass --keep and delete the slice yourself."
        )

    def fetch(self) -> Path | None:
        """Brings any run on the slice's disk to `out` here, or beside what is there."""
        self._briefly(f"touch {reaper.FETCHING}; {self._linking()}")
        try:
            return self._fetch()
        finally:
            with contextlib.suppress(ToolError):
                self._briefly(f"rm -f {reaper.FETCHING}")

    def _briefly(self, script: str) -> None:
        self._slice.on_workers(f"{_ENTER}; {script}", timeout=SECONDS_FOR_AN_ANSWER)

    def _fetch(self) -> Path | None:
        dry_run, wanted = self._slice.tools.dry_run, local_path(self._job.out).absolute()
        if not dry_run and f"{self._link}/run.json" not in self.look()[0].holds:
            return None
        others = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
        place = next(one for one in itertools.chain([wanted], others) if not os.path.lexists(one))
        if dry_run:
            self._slice.copy_from_worker(f"{HOME}/{self._link}", place.parent, "run")
            return place
        with reporting_write_errors(place):
            place.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".jaxemb-", dir=place.parent) as folder:
                self._slice.copy_from_worker(f"{HOME}/{self._link}", Path(folder), "run")
                Path(folder, "run").rename(place)
        self._briefly(f"rm -f {self._link}")
        return place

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
            lines = told["log", host], told["holds", host]
            workers.append(Worker(host, run, status, asked == "yes", mark, result, *lines))
        if not workers:
            raise ToolError(f"No worker of {self._slice.name} answered.")
        return workers

    def install(self, upload: Upload, package: bytes) -> None:
        self._slice.say(f"Copying jaxemb and {len(upload.files):,} input file(s) to the workers.")
        self._slice.on_workers(f"{_ENTER}\n{_LOCK}\nrm -rf {FOLDER} run pid status stopped")
        with tempfile.TemporaryDirectory(prefix="jaxemb-") as name:
            if not self._slice.tools.dry_run:
                upload.lay_out(Path(name), package)
            self._slice.copy_to_workers(Path(name), FOLDER, f"{HOME}/")
        self._slice.say("Installing.")
        lines = installing(f"{FOLDER}/{WHEEL}", "tpu")
        self._slice.on_workers("\n".join([_ENTER, _LOCK, *lines]))

    def start(self) -> None:
        out, options = self._job.out, self._job.options
        if self.replaces is None or (is_url(out) and not self._has_checked_out):
            mark, self._has_checked_out = self._mark_of_out(), True
            self.replaces = mark if self.replaces is None else self.replaces
        if is_url(out) and not self._slice.tools.dry_run:
            endings.clear(out)
        together = [f"{hosts.COORDINATOR}={hosts.DETECT}"] * (self._slice.topology.hosts > 1)
        # Named outright, a TPU that cannot start is an error, and not weeks on the CPU.
        command = ["env", "JAX_PLATFORMS=tpu,cpu", *together]
        command += [f"HF_TOKEN_PATH={HOME}/{FOLDER}/{TOKEN}"] * options.send_hf_token
        command += self._job._replace(replaces=self.replaces).command(PYTHON)
        command = [str(options.restarts), out if is_url(out) else "", *command]
        lines = [
            "exec 9>lock; flock -w 10 9 || exit 0",
            *[self._linking()] * (not is_url(out)),
            f"rm -f status stopped result; echo {self._job.label()} >run",
            f"echo {shlex.quote(self.replaces)} >replaces",
            f'echo "{_STARTED} $(date)" >>log',
            f"setsid sh -c {shlex.quote(_KEEPER)} sh {shlex.join(command)} </dev/null >>log 2>&1 &",
            "echo $! >pid",
        ]
        self._slice.on_workers("\n".join([_ENTER, *lines]))

    def _mark_of_out(self) -> str:
        """A worker can see its own disk and the bucket, and its account may lack access to that."""
        script = shlex.join([PYTHON, "-m", OVERWRITING, self._job.out])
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
