"""Submits, asks after and stops a Slurm job.

Slurm forgets within minutes how a job ended, so the batch script notes each state in the log.
"""

import collections
import contextlib
import functools
import json
import logging
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from jaxemb.cluster.hooks import LOG_LINES
from jaxemb.cluster.launch import (
    DRY_RUN_JOB,
    REFUSED,
    SECONDS_TO_SAVE,
    Launch,
    Report,
    ScheduledJob,
    digest,
    last_error,
)
from jaxemb.distributed import hosts
from jaxemb.errors import USER_ERROR, JaxembError
from jaxemb.io.writing import atomic_file

SECONDS_BETWEEN_LOOKS = 5.0

_SECONDS_TO_LEAVE = 60
_NOTE = "jaxemb: job {} is {}"
_NOTED = re.compile(_NOTE.format(r"(\d+)", r"(\w+)"))
# In Slurm's other states, a job waits.
_STATES = dict.fromkeys(("RUNNING", "RESIZING", "SIGNALING"), "running")
_STATES |= dict.fromkeys(("COMPLETING", "STAGE_OUT"), "stopping")
# A job that has left the queue without a last word was cancelled, or else killed.
_ONCE_GONE = {"queued": "stopped", "stopping": "stopped", "running": "crashed"}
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

_SCRIPT = """\
#!/bin/bash
{directives}

cd {folder} || exit
{together}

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

log = logging.getLogger(__name__)


class _Log(NamedTuple):
    """The latest job's `number` and last noted `state`, and the log's last `lines`."""

    number: str | None
    state: str
    lines: list[str]


def run(launch: Launch) -> Report:
    if (action := launch.options.action) == "delete":
        raise JaxembError("--action delete is for a TPU slice. Use --action stop on Slurm.")
    job, file = _find(launch), Path(f"{launch.name}.log")
    if action == "start" and not job:
        return _submit(launch, file) | {"log": file.name}
    if action == "stop" and (job or launch.dry_run):
        job = _stop(launch, job or DRY_RUN_JOB)
    noted = _read_log(file)
    is_ending = noted.state not in ("queued", "running")
    if job and (job.number, job.state) == (noted.number, "running") and is_ending:
        job = job._replace(state="stopping")  # Slurm calls a job that is saving RUNNING.
    if job and action == "start":
        launch.check_job(job, _resources(launch))
    report = job.report() if job else _ending(noted)
    return report | {"log": file.name, "logs": launch.last_lines(file.name, noted.lines)}


def _find(launch: Launch) -> ScheduledJob | None:
    flags = ["--me", f"--name={launch.name}", "--noheader", "--format=%i %T %k"]
    answer = launch.call("squeue", *flags)
    # A cluster may put a comment of its own in place of our label.
    if not (found := re.match(r"\s*(\S+) (\S+) ?([0-9a-f]{8}-[0-9a-f]{8})?", answer)):
        return None
    number, status, label = found.groups("")
    return ScheduledJob(number, status, _STATES.get(status, "queued"), label)


def _submit(launch: Launch, log_file: Path) -> Report:
    content = (text := _batch_script(launch, log_file)).encode(errors="surrogateescape")
    path = Path(f"{launch.name}.{digest(text)}.sbatch")  # So no other script is ever replaced.
    if launch.dry_run:
        launch.call("sbatch", "--parsable", path.name)
        return {"files": {path.name: text}}
    if not path.exists():
        with atomic_file(path) as file:
            file.write(content)
    elif path.read_bytes() != content:
        raise JaxembError(f"{path} has been edited. Submit it with sbatch, or remove it.")
    number = launch.call("sbatch", "--parsable", path.name).strip().partition(";")[0]
    with log_file.open("a") as notes:
        print(_NOTE.format(number, "queued"), file=notes)
    return {"state": "queued", "started": True, "job": number, "script": path.name}


def _stop(launch: Launch, job: ScheduledJob) -> ScheduledJob | None:
    """What is left in the queue. A plain scancel would not wait for the save."""
    find = functools.partial(_find, launch)
    launch.check_out(job.label)
    if job.status == "RUNNING":
        launch.call("scancel", "--batch", "--signal=USR2", job.number)
        if launch.dry_run or not launch.await_end(find, SECONDS_TO_SAVE, SECONDS_BETWEEN_LOOKS):
            return None
        log.warning("Job %s has not ended in time, so it is cancelled.", job.number)
    launch.call("scancel", job.number)
    return launch.await_end(find, _SECONDS_TO_LEAVE, SECONDS_BETWEEN_LOOKS)


def _read_log(path: Path) -> _Log:
    number, state, lines = None, "absent", collections.deque[str](maxlen=LOG_LINES)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for raw in file:
            lines.append(line := raw.decode(errors="backslashreplace").rstrip("\n"))
            # A job may begin before it is noted as queued.
            if (noted := _NOTED.search(line)) and noted.groups() != (number, "queued"):
                number, state = noted.groups()
    return _Log(number, state, list(lines))


def _ending(noted: _Log) -> Report:
    """The report on a job that has left the queue."""
    report: Report = {"state": _ONCE_GONE.get(noted.state, noted.state), "job": noted.number}
    began = _NOTE.format(noted.number, "running")
    latest = "\n".join(noted.lines).rpartition(began)[2].split("\n")
    if noted.state == "refused":
        report["error"] = last_error(latest) or REFUSED
    if noted.state == "finished":
        for line in (line for line in latest if line.startswith(("{", "["))):
            with contextlib.suppress(ValueError):  # Other programs write here too.
                report["result"] = json.loads(line)
    return report


def _batch_script(launch: Launch, log_file: Path) -> str:
    options = launch.options
    # Since Slurm 22.05, srun does not take this over from sbatch.
    cpus = [f"--cpus-per-task={options.cpus}"] if options.cpus else []
    srun = ["srun", "--kill-on-bad-exit=1", *cpus, "sh", "-c", _TASK, "sh", *launch.command()]
    return _SCRIPT.format(
        directives="\n".join(f"#SBATCH {one}" for one in _directives(launch, log_file)),
        folder=shlex.quote(str(Path.cwd())),
        together=_TOGETHER if options.processes > 1 else f"unset {hosts.COORDINATOR}",
        note=_NOTE.format("$SLURM_JOB_ID", "$1"),
        srun=shlex.join(srun),
        restarts=options.restarts,
        requeues=_MOST_REQUEUES,
        refused=_REFUSED,
        user_error=USER_ERROR,
    )


def _resources(launch: Launch) -> dict[str, str | int | None]:
    options = launch.options
    return {
        "partition": options.partition,
        "account": options.account,
        "time": options.time,
        "nodes": options.processes,
        "gpus-per-node": options.gpus,
        "cpus-per-task": options.cpus,
    }


def _directives(launch: Launch, log_file: Path) -> list[str]:
    options = launch.options
    limit = _seconds(options.time) if options.time else 0
    values = {
        "job-name": launch.name,
        "comment": launch.label(_resources(launch)),
        **_resources(launch),
        "ntasks-per-node": 1,
        "output": _as_pattern(Path.cwd() / log_file),
        "open-mode": "append",
        "signal": f"B:USR1@{min(limit // 4, SECONDS_TO_SAVE) or SECONDS_TO_SAVE}",
        "dependency": "singleton",  # Two jobs of one name never run at once.
    }
    named = [f"--{key}={_quoted_for_sbatch(str(value))}" for key, value in values.items() if value]
    # On a shared node, what is not asked for comes to one CPU, or no GPU.
    whole_nodes = [] if options.gpus is not None and options.cpus else ["--exclusive", "--mem=0"]
    return [*named, *whole_nodes, "--requeue"]


def _as_pattern(path: Path) -> str:
    """Slurm expands % in the folder's name too, unless there is a backslash, which it drops."""
    if not (name := str(path)).isprintable():
        raise JaxembError(f"Slurm cannot write to {name!r}. Launch from another folder.")
    return name.replace("\\", "\\\\") if "\\" in name else name.replace("%", "%%")


def _quoted_for_sbatch(value: str) -> str:
    """sbatch splits these lines itself. It expands nothing, and knows quotes and backslashes."""
    if re.fullmatch(r"[\w.,:@/-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _seconds(time: str) -> int:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, clock = time.rpartition("-")
    numbers = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(numbers, units, strict=False))
