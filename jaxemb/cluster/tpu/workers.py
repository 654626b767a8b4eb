"""The shell scripts on a slice's workers, which install, start, stop, look at and fetch the run.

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

from jaxemb.cluster import hooks
from jaxemb.cluster.launch import SECONDS_TO_SAVE, UNREAD, Launch, ToolError, digest, last_error
from jaxemb.cluster.tpu.slices import SECONDS_FOR_AN_ANSWER, Slice
from jaxemb.cluster.upload import FOLDER, HOME, PYTHON, TOKEN, installing
from jaxemb.distributed import hosts
from jaxemb.errors import TRANSIENT, USER_ERROR, JaxembError, plural
from jaxemb.io.paths import local_path
from jaxemb.io.writing import reporting_write_errors

MINUTES_AFTER_THE_END, MINUTES_IDLE = 3, 15

_KEEP, _FETCHING = "keep", "fetching"  # Marks that spare the slice. The second lasts six hours.
_ONLY_COPIES = "only-copies"  # A folder of links to runs.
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
for held in {_KEEP} {_ONLY_COPIES}/*/run.json; do
  [ ! -e "$held" ] || echo "$held"
done | tell holds
tail -n {hooks.LOG_LINES} log | tell log"""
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
[ -z "$bucket" ] || {PYTHON} -m {hooks.__name__} ended "$bucket" {HOME} "$(hostname)\""""

# Not every image is known to have gcloud. The token goes by a pipe, so that `ps` cannot show it.
_API = r"""ask() {
  curl -fsS -m 30 -H 'Metadata-Flavor: Google' "http://metadata.google.internal/computeMetadata/v1/$1"
}
api() {
  zone=$(ask instance/zone) && project=$(ask project/project-id) &&
  ask instance/service-accounts/default/token |
  sed 's/.*"access_token" *: *"\([^"]*\)".*/Authorization: Bearer \1/' |
  curl -sS -m 60 --retry 2 -o /dev/null -w '%{http_code}\n' -H @- -H 'Content-Length: 0' -X "$1" \
    "https://tpu.googleapis.com/v2/projects/$project/locations/${zone##*/}/$2"
}"""


class Worker(NamedTuple):
    """`status` is "running", the exit status, or empty if the run never began or was killed."""

    host: str
    run: str
    status: str
    asked_to_stop: bool
    replaces: str
    result: str
    log: list[str]
    only_copies: Sequence[str] = ()  # The run.json of each run that is nowhere else.

    @property
    def error(self) -> str | None:
        """That of the latest start."""
        latest = itertools.takewhile(lambda line: not line.startswith(_STARTED), self.log[::-1])
        return last_error(list(latest)[::-1])


def startup_script(launch: Launch) -> str:
    """By this an idle slice deletes itself, or stops if it has the only copy of a run.

    It runs on every worker from the moment that it boots, with no help from this machine. So it
    also ends a slice that came out of the queue when nobody was waiting.
    """
    name = launch.name
    resource = f"queuedResources/{name}?force=true" if launch.options.queued else f"nodes/{name}"
    return f"""#!/bin/sh
{_API}
idle=0; mark=$(mktemp)
while sleep 60; do
  idle=$((idle + 1)); limit={MINUTES_IDLE}; has_only_copy=false
  for ours in /home/*/{HOME} /root/{HOME}; do
    [ -e "$ours/lock" ] || continue
    copying=$(find "$ours/{FOLDER}" -newer "$mark" | head -n 1; find "$ours/{_FETCHING}" -mmin -360)
    if [ -e "$ours/{_KEEP}" ] || [ -n "$copying" ] || ! flock -sn "$ours/lock" true; then idle=0; fi
    case $(cat "$ours/status") in 0|{USER_ERROR}) limit={MINUTES_AFTER_THE_END};; esac
    if ls "$ours"/{_ONLY_COPIES}/*/run.json; then has_only_copy=true; fi
  done
  touch "$mark"
  [ $idle -ge $limit ] || continue
  if $has_only_copy; then api POST nodes/{name}:stop; else api DELETE '{resource}'; fi
done </dev/null >/dev/null 2>&1 &
"""


class Workers:
    def __init__(self, launch: Launch, slice_: Slice) -> None:
        self._launch, self._slice = launch, slice_
        self.is_kept = launch.options.keep  # A worker may also say that another launch had it.
        self.replaces = None if launch.overwrite else ""  # None until a worker has looked at `out`.
        self.fetched_to: Path | None = None
        self._has_checked_out = False
        self._link = f"{_ONLY_COPIES}/{digest(launch.out)}"

    def look(self) -> list[Worker]:
        answer = self._slice.on_workers(_LOOK, SECONDS_FOR_AN_ANSWER)
        if self._launch.dry_run:
            answer = "jaxemb-state new ,,no,"
        told = collections.defaultdict(list)
        for subject, host, text in _TOLD.findall(answer):
            told[subject, host].append(text)
        workers = []
        for host in sorted(host for subject, host in told if subject == "state"):
            run, status, asked, mark = told["state", host][-1].split(",", 3)
            result = told["result", host][-1] if told["result", host] else ""
            self.is_kept |= _KEEP in told["holds", host]
            lines, runs = told["log", host], [one for one in told["holds", host] if one != _KEEP]
            workers.append(Worker(host, run, status, asked == "yes", mark, result, lines, runs))
        if not workers:
            raise ToolError(f"No worker of {self._slice.name} answered.")
        return workers

    def install(self) -> None:
        launch, files = self._launch, len(self._launch.upload.files)
        launch.announce(f"Copying jaxemb and {plural(files, 'input file')} to the workers.")
        self._slice.on_workers(f"{_ENTER}\n{_LOCK}\nrm -rf {FOLDER} run pid status stopped")
        with launch.upload.laid_out(with_token=True) as folder:
            self._slice.copy_to_workers(folder, FOLDER, f"{HOME}/")
        launch.announce("Installing.")
        self._slice.on_workers("\n".join([_ENTER, _LOCK, *installing("tpu")]))

    def start(self) -> None:
        launch, options = self._launch, self._launch.options
        bucket = launch.out if launch.is_on_bucket else ""
        if self.replaces is None or (bucket and not self._has_checked_out):
            mark, self._has_checked_out = self._mark_of_out(), True
            self.replaces = mark if self.replaces is None else self.replaces
        if bucket and not launch.dry_run:
            hooks.clear_notes(bucket)
        # Named outright, a TPU that cannot start is an error, and not weeks on the CPU.
        command = [str(options.restarts), bucket, "env", "JAX_PLATFORMS=tpu,cpu"]
        command += [f"{hosts.COORDINATOR}={hosts.DETECT}"] * (self._slice.topology.hosts > 1)
        command += [f"HF_TOKEN_PATH={HOME}/{FOLDER}/{TOKEN}"] * options.send_hf_token
        command += launch.command(PYTHON, self.replaces)
        lines = [
            "exec 9>lock; flock -w 10 9 || exit 0",
            *[self._linking()] * (not bucket),
            f"rm -f status stopped result; echo {launch.label()} >run",
            f"echo {shlex.quote(self.replaces)} >replaces",
            f'echo "{_STARTED} $(date)" >>log',
            f"setsid sh -c {shlex.quote(_KEEPER)} sh {shlex.join(command)} </dev/null >>log 2>&1 &",
            "echo $! >pid",
        ]
        self._slice.on_workers("\n".join([_ENTER, *lines]))

    def stop(self) -> None:
        """Lets the run save first."""
        self._slice.on_workers(_STOP)

    def kill(self) -> None:
        """For those that a crash has left waiting."""
        self._slice.on_workers(f"{_ENTER}\n{_KILL}\nflock -sw 60 lock true")

    def keep(self) -> None:
        self._briefly(f"touch {_KEEP}")

    def check_can_delete(self) -> None:
        """Deleting a slice that does not exist gives 404 if the account may, and otherwise 403."""
        script = f"{_API}\napi DELETE nodes/jaxemb-absent-{digest(self._slice.name)} || true"
        answers = self._slice.on_workers(script, timeout=SECONDS_FOR_AN_ANSWER).split()
        if "404" in answers or self._launch.dry_run:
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

    def fetch(self) -> None:
        """Brings any run on the slice's disk to `out` here, or beside what is there."""
        self._briefly(f"touch {_FETCHING}; {self._linking()}")
        try:
            self.fetched_to = self._fetch()
        finally:
            with contextlib.suppress(ToolError):
                self._briefly(f"rm -f {_FETCHING}")

    def _fetch(self) -> Path | None:
        dry_run, wanted = self._launch.dry_run, local_path(self._launch.out).absolute()
        if not dry_run and f"{self._link}/run.json" not in self.look()[0].only_copies:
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

    def _linking(self) -> str:
        """Marks `out` as a run that is nowhere else. The link's name is safe for scp."""
        home, path = ("", out) if (out := self._launch.out).startswith("/") else ("~/", out)
        target = home + shlex.quote(path.removeprefix("~/"))
        return f"mkdir -p {_ONLY_COPIES}; ln -sfn {target} {self._link}"

    def _mark_of_out(self) -> str:
        """A worker can see its own disk and the bucket, and its account may lack access to that."""
        script = shlex.join([PYTHON, "-m", hooks.__name__, "mark", self._launch.out])
        answer = self._slice.on_workers(f"cd; {script}", SECONDS_FOR_AN_ANSWER)
        if self._launch.dry_run:
            return UNREAD
        if not (told := re.search(rf"{hooks.MARK}(\S*)", answer)):
            raise ToolError(f"No worker of {self._slice.name} answered.")
        return told[1]

    def _briefly(self, script: str) -> None:
        self._slice.on_workers(f"{_ENTER}; {script}", SECONDS_FOR_AN_ANSWER)
