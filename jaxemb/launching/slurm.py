"""Submits a run to Slurm, and finds it again by its name."""

import collections
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.files.writing import atomic_file
from jaxemb.launching.batch_script import batch_script, log_name
from jaxemb.launching.job import Job, digest
from jaxemb.launching.tools import Tools

_LOG_LINES = {"status": 5, "logs": 100}


def launch(job: Job, *, dry_run: bool) -> dict[str, Any]:
    if (action := job.options.action) == "delete":
        raise JaxembError("--action delete is for a TPU slice. Use --action stop on Slurm.")
    tools = Tools("Run this on one of the cluster's login nodes.", dry_run=dry_run)
    listed = tools.run("squeue", "--me", f"--name={job.name}", "--noheader", "--format=%i %T")
    number, state, *_ = listed.split() or (None, "not running")
    report: dict[str, Any] = {"name": job.name, "state": state.lower(), "job": number}
    if action == "start":
        report |= {"state": f"already {state.lower()}"} if number else _submit(job, tools)
        report["log"] = log_name(job)
    elif action == "stop" and (number or dry_run):
        # A plain scancel would not wait for the save. A job that is not running has nothing to.
        gently = ["--batch", "--signal=USR2"] * (state == "RUNNING" or dry_run)
        tools.run("scancel", *gently, number or "JOB")
        report["state"] = "stopping"
    elif action in _LOG_LINES and (log := Path(log_name(job))).exists():
        with log.open(errors="backslashreplace") as file:
            lines = collections.deque(file, _LOG_LINES[action])
        report["logs"] = {log.name: [line.rstrip("\n") for line in lines]}
    if dry_run:
        return {"name": job.name, "commands": tools.listed, "files": report.get("files", {})}
    return report


def _submit(job: Job, tools: Tools) -> dict[str, Any]:
    text = batch_script(job)
    path = Path(f"{job.name}.{digest(text)}.sbatch")  # So no other script is ever replaced.
    if not tools.dry_run:
        _write(path, text.encode(errors="surrogateescape"))
    number = tools.run("sbatch", "--parsable", path.name).strip().partition(";")[0]
    if tools.dry_run:
        return {"files": {path.name: text}}
    return {"state": "submitted", "job": number, "script": path.name}


def _write(path: Path, content: bytes) -> None:
    if not path.exists():
        with atomic_file(path) as file:
            file.write(content)
    elif path.read_bytes() != content:
        raise JaxembError(f"{path} has been edited. Submit it with sbatch, or remove it.")
