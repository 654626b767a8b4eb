"""Submits a run to Slurm, and finds it again by its name."""

import logging
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError
from jaxemb.files.writing import atomic_file
from jaxemb.launching.batch_script import batch_script, resources
from jaxemb.launching.job import SECONDS_TO_SAVE, Job, digest
from jaxemb.launching.slurm_log import log_path, note_queued, read_log
from jaxemb.launching.tools import Tools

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
