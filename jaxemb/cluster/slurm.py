"""A Slurm job's log, which also tells how the job ended. Slurm forgets that within minutes."""

import collections
import contextlib
import json
import logging
import re
import shlex
import time
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.cluster.job import REFUSED, SECONDS_TO_SAVE, Job, Tools, digest, last_error
from jaxemb.distributed import hosts
from jaxemb.errors import USER_ERROR, JaxembError
from jaxemb.io.writing import atomic_file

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


_MOST_REQUEUES = 100  # Or a run that never reaches a checkpoint in time would go round for ever.
_REFUSED = 250  # srun gives its tasks' highest status, and the others' aborts would hide a 2.

_TASK = (
    f'trap : TERM; {hosts.PROCESS}=$SLURM_PROCID "$@"; status=$?; '
    f"exit $((status == {USER_ERROR} ? {_REFUSED} : status))"
)

_TOGETHER = f"""\
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export {hosts.COORDINATOR}=$first:$((20000 + SLURM_JOB_ID % 10000))
export {hosts.PROCESSES}=$SLURM_JOB_NUM_NODES"""

_BODY = """\
note() {{ echo "{note}"; }}
# One SIGTERM to the tasks makes them save and leave. USR1 tells of the time limit.
save() {{ [ -n "$ending" ] || scancel --signal=TERM "$SLURM_JOB_ID"; ending=$1; }}
ending=
trap 'save requeue' USR1
trap 'note stopping; save stop' USR2
trap 'note stopping; ending=stop' TERM

for ((attempt = 0; attempt <= {restarts}; attempt++)); do
  [ -n "$ending" ] && break
  note running
  {srun} &
  # A signal cuts a wait short.
  while kill -0 $! 2>/dev/null; do wait $!; done
  wait $!; status=$?
  ((status == 0)) && note finished && exit 0
  ((status == {refused})) && note refused && exit {user_error}
  [ -n "$ending" ] && break
  echo "jaxemb: warning: The run crashed, with status $status." >&2
done
if [ -n "$ending" ]; then note stopped; else note crashed; fi
if [ "$ending" = requeue ] && ((${{SLURM_RESTART_COUNT:-0}} < {requeues})); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "${{status:-1}}"
"""


def resources(job: Job) -> dict[str, str | int | None]:
    options = job.options
    return {
        "partition": options.partition,
        "account": options.account,
        "time": options.time,
        "nodes": options.processes,
        "gpus-per-node": options.gpus,
        "cpus-per-task": options.cpus,
    }


def batch_script(job: Job) -> str:
    options = job.options
    # Since Slurm 22.05, srun does not take this over from sbatch.
    cpus = [f"--cpus-per-task={options.cpus}"] if options.cpus else []
    srun = ["srun", "--kill-on-bad-exit=1", *cpus, "sh", "-c", _TASK, "sh", *job.command()]
    body = _BODY.format(
        note=NOTE.format("$SLURM_JOB_ID", "$1"),
        srun=shlex.join(srun),
        restarts=options.restarts,
        requeues=_MOST_REQUEUES,
        refused=_REFUSED,
        user_error=USER_ERROR,
    )
    return "\n".join(
        [
            "#!/bin/bash",
            *(f"#SBATCH {directive}" for directive in _directives(job)),
            "",
            f"cd {shlex.quote(str(Path.cwd()))} || exit",
            _TOGETHER if options.processes > 1 else f"unset {hosts.COORDINATOR}",
            "",
            body,
        ]
    )


def _directives(job: Job) -> list[str]:
    options = job.options
    limit = _seconds(options.time) if options.time else 0
    values = {
        "job-name": job.name,
        "comment": job.label(resources(job)),
        **resources(job),
        "ntasks-per-node": 1,
        "output": _as_pattern(Path.cwd() / log_path(job)),
        "open-mode": "append",
        "signal": f"B:USR1@{min(limit // 4, SECONDS_TO_SAVE) or SECONDS_TO_SAVE}",
        "dependency": "singleton",  # Two jobs of one name never run at once.
    }
    named = [f"--{key}={_quoted(str(value))}" for key, value in values.items() if value]
    # On a shared node, what is not asked for comes to one CPU, or no GPU.
    whole_nodes = [] if options.gpus is not None and options.cpus else ["--exclusive", "--mem=0"]
    return [*named, *whole_nodes, "--requeue"]


def _as_pattern(path: Path) -> str:
    """Slurm expands % in the folder's name too, unless there is a backslash, which it drops."""
    if not (name := str(path)).isprintable():
        raise JaxembError(f"Slurm cannot write to {name!r}. Launch from another folder.")
    return name.replace("\\", "\\\\") if "\\" in name else name.replace("%", "%%")


def _quoted(value: str) -> str:
    """sbatch splits these lines itself. It expands nothing, and knows quotes and backslashes."""
    if re.fullmatch(r"[\w.,:@/-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _seconds(time: str) -> int:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))


SECONDS_BETWEEN_LOOKS = 5.0

_SECONDS_TO_LEAVE = 60
_LOG_LINES = {"status": 5, "logs": 100}
# In Slurm's other states, a job waits.
_STATES = dict.fromkeys(("RUNNING", "RESIZING", "SIGNALING"), "running")
_STATES |= dict.fromkeys(("COMPLETING", "STAGE_OUT"), "stopping")

log = logging.getLogger(__name__)


class _Listed(NamedTuple):
    """A job in the queue. `state` is Slurm's word."""

    number: str
    state: str
    label: str


def launch(job: Job, *, dry_run: bool) -> dict[str, Any]:
    if (action := job.options.action) == "delete":
        raise JaxembError("--action delete is for a TPU slice. Use --action stop on Slurm.")
    tools = Tools("Run this on one of the cluster's login nodes.", dry_run=dry_run)
    listed = _find(job, tools)
    if action == "stop" and (listed or dry_run):
        listed = _stop(job, listed or _Listed("JOB", "RUNNING", ""), tools)
    report = _start(job, listed, tools) if action == "start" else _report(job, listed)
    if dry_run:
        return {"name": job.name, "commands": tools.listed, "files": report.get("files", {})}
    if action in _LOG_LINES and (lines := read_log(job).lines):
        report["logs"] = {log_path(job).name: lines[-_LOG_LINES[action] :]}
    return {"name": job.name, "log": log_path(job).name} | report


def _find(job: Job, tools: Tools) -> _Listed | None:
    answer = tools.run("squeue", "--me", f"--name={job.name}", "--noheader", "--format=%i %T %k")
    # A cluster may put a comment of its own in place of our label.
    found = re.match(r"\s*(\S+) (\S+) ?([0-9a-f]{8}-[0-9a-f]{8})?", answer)
    return _Listed(*found.groups("")) if found else None


def _report(job: Job, listed: _Listed | None) -> dict[str, Any]:
    noted = read_log(job)
    if not listed:
        return noted.ending()
    state = _STATES.get(listed.state, "queued")
    # Slurm calls a job that is saving RUNNING.
    is_ending = noted.number == listed.number and noted.state not in ("queued", "running")
    state = "stopping" if state == "running" and is_ending else state
    return {"state": state, "job": listed.number, "job_state": listed.state}


def _start(job: Job, listed: _Listed | None, tools: Tools) -> dict[str, Any]:
    if not listed:
        return _submit(job, tools)
    if (report := _report(job, listed))["state"] == "stopping":
        raise JaxembError(f"Job {listed.number}, {job.name}, is still ending. Launch again soon.")
    job.check_command(listed.label, resources(job))
    return report


def _stop(job: Job, listed: _Listed, tools: Tools) -> _Listed | None:
    """What is left in the queue. A plain scancel would not wait for the save."""
    job.check_out(listed.label)
    if listed.state == "RUNNING":
        tools.run("scancel", "--batch", "--signal=USR2", listed.number)
        if tools.dry_run or not _await_end(job, tools, SECONDS_TO_SAVE):
            return None
        log.warning("Job %s has not ended in time, so it is cancelled.", listed.number)
    tools.run("scancel", listed.number)
    return _await_end(job, tools, _SECONDS_TO_LEAVE)


def _await_end(job: Job, tools: Tools, seconds: float) -> _Listed | None:
    log.info("Waiting for %s to end.", job.name)
    deadline = time.monotonic() + seconds
    while (listed := _find(job, tools)) and time.monotonic() < deadline:
        time.sleep(SECONDS_BETWEEN_LOOKS)
    return listed


def _submit(job: Job, tools: Tools) -> dict[str, Any]:
    text = batch_script(job)
    path = Path(f"{job.name}.{digest(text)}.sbatch")  # So no other script is ever replaced.
    if not tools.dry_run:
        _write(path, text.encode(errors="surrogateescape"))
    number = tools.run("sbatch", "--parsable", path.name).strip().partition(";")[0]
    if tools.dry_run:
        return {"files": {path.name: text}}
    note_queued(job, number)
    return {"state": "queued", "started": True, "job": number, "script": path.name}


def _write(path: Path, content: bytes) -> None:
    if not path.exists():
        with atomic_file(path) as file:
            file.write(content)
    elif path.read_bytes() != content:
        raise JaxembError(f"{path} has been edited. Submit it with sbatch, or remove it.")
