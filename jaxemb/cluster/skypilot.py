"""Submits, asks after and cancels a managed job of SkyPilot's, and writes its task file."""

import json
import logging
import os
import re
import shlex
import shutil
import signal
import tarfile
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.cluster import hooks, preflight
from jaxemb.cluster.config import LaunchOptions
from jaxemb.cluster.launch import (
    DRY_RUN_JOB,
    HOW_TO_GET_TOOLS,
    LINES_SHOWN,
    REFUSED,
    Launch,
    Report,
    ScheduledJob,
    ToolError,
    last_error,
)
from jaxemb.cluster.upload import FOLDER, HOME, PYTHON, WHEEL, installing
from jaxemb.distributed import hosts, topologies
from jaxemb.errors import TRANSIENT, USER_ERROR, JaxembError, plural
from jaxemb.io.paths import cache
from jaxemb.io.writing import atomic_file

SECONDS_BETWEEN_LOOKS = 10.0

_SECONDS_TO_LEAVE, _SECONDS_FOR_LOGS = 600, 120
_LABEL, _RESULT, _TOKEN = "jaxemb", "jaxemb-result=", "HF_TOKEN"
_COST = (
    "SkyPilot removes the job's machines when it ends. Its controller, a small machine of its own, "
    "stops after ten idle minutes, and that one's disk costs money until `sky down`."
)

# In SkyPilot's other states, a job waits for machines.
_STATES = {"RUNNING": "running", "WINDING_DOWN": "running", "CANCELLING": "stopping"}
_STATES |= {"CANCELLED": "stopped", "SUCCEEDED": "finished"}
_LOGS_STATUSES = range(100, 104)  # `sky jobs logs` exits with how the job has fared.
_NO_CONTROLLER = re.compile(r"No in-progress managed jobs|sky-jobs-controller\S* does not exist")
_LIST = re.compile(r"\[\]\s*\Z|\[\n  \{")  # Its server's messages may come first.
_EXIT_CODES = re.compile(r"exited with exit codes? \[?([-0-9, ]+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HOST = re.compile(r"^\([^()]*pid=[^()]*\) ")

_PREEMPTED = 128 + signal.SIGTERM  # The run has saved, and its machine is going: no crash.
_CARDS = {"a100": "A100-80GB", "a100-40gb": "A100"}  # The rest are ours in capitals.
_THEIR_TPU = re.compile(r"tpu-[a-z0-9-]+(:[0-9]+)?")
_THEIR_CARDS = re.compile(r"(?:([1-9][0-9]{0,3})x)?((?!tpu)[A-Za-z][\w.-]*:[1-9][0-9]*)")

# SkyPilot counts a slice's hosts as nodes, and lists their addresses a line each.
_TOGETHER = {
    "tpu": f"{hosts.COORDINATOR}={hosts.DETECT}",
    "cuda": f'{hosts.COORDINATOR}="$(echo "$SKYPILOT_NODE_IPS" | head -n 1):29400" '
    f"{hosts.PROCESSES}=$SKYPILOT_NUM_NODES {hosts.PROCESS}=$SKYPILOT_NODE_RANK",
}

log = logging.getLogger(__name__)


class Machines(NamedTuple):
    """`platform` is JAX's name, and that of its extra. A whole slice is one of the `nodes`."""

    platform: str
    nodes: int
    resources: dict[str, Any]


def run(launch: Launch) -> Report:
    if not re.match("gs://[^/]+/+[^/]", launch.out):
        raise JaxembError(
            f"SkyPilot's machines go away, so the run cannot be kept in {launch.out}. "
            "Give --out gs://BUCKET/PATH."
        )
    if (action := launch.options.action) != "start":
        return _look(launch) if action in LINES_SHOWN else _stop(launch)
    machines = _machines(launch.options)
    if (job := _find(launch)) and job.is_alive:
        launch.check_job(job, machines)
        return job.report()
    return preflight.check(launch) or _submit(launch, machines)


def _find(launch: Launch, *, wake: bool = False) -> ScheduledJob | None:
    """The latest of that name. A controller that has stopped has only jobs that have ended."""
    try:
        flags = ["--all", "--verbose", "--output=json", *["--refresh"] * wake]
        answer = launch.call("sky", "jobs", "queue", *flags)
    except ToolError as error:
        if _NO_CONTROLLER.search(str(error)):
            return None
        raise
    if launch.dry_run:
        return None if launch.options.action == "start" else DRY_RUN_JOB
    if not (found := _LIST.search(answer)):
        raise ToolError(f"`sky jobs queue` gave no list of jobs. {HOW_TO_GET_TOOLS['skypilot']}")
    rows, _ = json.JSONDecoder().raw_decode(answer, found.start())
    if not (ours := [row for row in rows if row["job_name"] == launch.name]):
        return None
    row = max(ours, key=lambda row: row["job_id"])
    status, reason = row["status"], row["failure_reason"] or ""
    label = (row["metadata"] or {}).get(_LABEL, "")
    return ScheduledJob(str(row["job_id"]), status, _state(status, reason), label, reason)


def _state(status: str, reason: str) -> str:
    if not status.startswith("FAILED"):
        return _STATES.get(status, "queued")
    codes = _EXIT_CODES.search(reason) if status == "FAILED" else None
    is_mistake = codes and str(USER_ERROR) in codes[1].replace(",", " ").split()
    return "refused" if is_mistake or status == "FAILED_PRECHECKS" else "crashed"


def _submit(launch: Launch, machines: Machines) -> Report:
    path, archive = _folder(launch) / "task.yaml", _folder(launch) / f"{FOLDER}.tar"
    upload, text = launch.upload, _task_file(launch, machines, archive)
    inputs = plural(len(upload.files), "input file")
    # Given only a secret's name, sky takes its value from the environment.
    flags = ["--yes", "--output=id", *[f"--secret={_TOKEN}"] * launch.options.send_hf_token]
    words = ["sky", "jobs", "launch", *flags, str(path)]
    if launch.dry_run:
        launch.call(*words)
        held = f"{archive} holds {WHEEL} and {inputs}."
        return {"files": {str(path): text}, "notes": [held, _COST]}
    log.info("Submitting jaxemb and %s to SkyPilot.", inputs)
    # From a folder, SkyPilot would send links as links, and leave out what .gitignore names.
    with (
        upload.laid_out(with_token=False) as links,  # It would stay in SkyPilot's bucket.
        atomic_file(archive, overwrite=True, raw=True) as file,
        tarfile.open(fileobj=file, mode="w", dereference=True) as tar,
    ):
        tar.add(links / FOLDER, FOLDER)
    path.write_text(text, "utf-8")
    secrets = {_TOKEN: upload.hf_token} if upload.hf_token else {}
    try:
        number = launch.call(*words, environment=secrets).strip()
    except ToolError as error:
        raise ToolError(str(error).replace(upload.hf_token or _TOKEN, _TOKEN)) from None
    report = {"state": "queued", "started": True, "job": number, "script": str(path)}
    return report | {"notes": [_COST]}


def _folder(launch: Launch) -> Path:
    """It outlasts the launch, since a controller on this machine reads it at every recovery."""
    return cache() / "skypilot" / launch.name


def _look(launch: Launch) -> Report:
    if not (job := _find(launch, wake=True)):
        return {"state": "absent"}
    if launch.has_other_out(job.label):
        log.warning("What follows is of another run, which was launched under this name.")
    # Even with --no-follow, sky would wait for a job that has no machines.
    lines = [] if job.state == "queued" else _log_lines(launch, job)
    report, said = job.report(), [_HOST.sub("", line) for line in lines]
    if job.state == "finished":
        results = (line.removeprefix(_RESULT) for line in said if line.startswith(_RESULT))
        report["result"] = json.loads(next(results, "null"))
    elif job.state == "refused":
        report["error"] = last_error(said) or (REFUSED if job.status == "FAILED" else job.reason)
    elif job.state == "crashed" and job.reason:
        report["notes"] = [job.reason]
    return report | {"logs": launch.last_lines(f"job {job.number}", lines)}


def _log_lines(launch: Launch, job: ScheduledJob) -> list[str]:
    """More than are shown, since other hosts' last words may follow the result or the error."""
    words = ["sky", "jobs", "logs", "--no-follow", "--tail=2000", job.number]
    try:
        answer = launch.call(*words, timeout=_SECONDS_FOR_LOGS, allowed=_LOGS_STATUSES)
    except ToolError as error:  # The state is still worth having.
        log.warning("%s", error)
        return []
    return [line for line in _COLOUR.sub("", answer).split("\n") if line]


def _stop(launch: Launch) -> Report:
    """SkyPilot takes the machines away, and does not wait for the run to save."""
    is_delete = launch.options.action == "delete"
    if (job := _find(launch, wake=not is_delete)) and job.is_alive:
        launch.check_out(job.label)
        launch.call("sky", "jobs", "cancel", "--yes", job.number)
        if launch.dry_run:
            return {}
        job = launch.await_end(lambda: _find(launch), _SECONDS_TO_LEAVE, SECONDS_BETWEEN_LOOKS)
        if job and job.is_alive:
            return job.report() | {"state": "stopping"}
    shutil.rmtree(_folder(launch), ignore_errors=True)
    return job.report() if job and not is_delete else {"state": "absent"}


def _machines(options: LaunchOptions) -> Machines:
    on_kubernetes = (options.infra or "").partition("/")[0].lower() in ("k8s", "kubernetes")
    name, nodes, image = _accelerators(options.topology, on_kubernetes)
    is_tpu = name.startswith("tpu-")
    on_tpu_vm = {
        "runtime_version": options.runtime_version or image,
        "gcp_queued_resource": options.queued,
    }
    resources = {
        "infra": options.infra if on_kubernetes else _with_zone(options.infra, options.zone),
        "accelerators": name,
        "accelerator_args": is_tpu and not on_kubernetes and _given(on_tpu_vm),
        "use_spot": options.spot,
        "disk_size": options.disk_gb,
    }
    return Machines("tpu" if is_tpu else "cuda", nodes, _given(resources))


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def _accelerators(topology: str, on_kubernetes: bool) -> tuple[str, int, str | None]:
    """SkyPilot's name for what a node has, the number of nodes, and a TPU's image."""
    if _THEIR_TPU.fullmatch(topology):
        return topology, 1, None
    if cards := _THEIR_CARDS.fullmatch(topology):
        return cards[2], int(cards[1] or 1), None
    try:
        ours = topologies.accelerators_named(topology)
    except JaxembError as error:
        raise JaxembError(
            f"{error} SkyPilot's own names serve too, such as tpu-v3-8, L4:4 or, for two nodes, "
            "2xB200:8."
        ) from None
    if isinstance(ours, topologies.Cards):
        card = _CARDS.get(ours.card.name, ours.card.name.upper())
        return f"{card}:{ours.chips // ours.hosts}", ours.hosts, None
    if on_kubernetes:  # There SkyPilot takes the number for chips, even where Google counts cores.
        return f"tpu-{ours.generation.cloud_name}-{ours.chips}", 1, None
    return f"tpu-{ours.accelerator_type}", 1, ours.generation.runtime


def _with_zone(infra: str | None, zone: str | None) -> str | None:
    if not zone:
        return infra
    cloud, region, named, *_ = [*(infra or "*").strip("/").split("/"), "*", "*"]
    if named not in ("*", zone):
        raise JaxembError(f"--infra {infra} and --zone {zone} name two zones. Give one.")
    return f"{cloud}/{region}/{zone}"


def _task_file(launch: Launch, machines: Machines, archive: Path) -> str:
    platform = machines.platform
    recovery = {"max_restarts_on_errors": 0, "recover_on_exit_codes": [TRANSIENT, _PREEMPTED]}
    values = {
        "name": launch.name,
        "num_nodes": machines.nodes,
        "resources": machines.resources | {"job_recovery": recovery},
        "file_mounts": {f"~/{HOME}/{FOLDER}.tar": os.fspath(archive)},
        "envs": {"JAX_PLATFORMS": f"{platform},cpu"},
        "_metadata": {_LABEL: launch.label(machines)},  # All that `sky jobs queue` gives back.
    }
    setup = [f"set -e; cd ~/{HOME}", f"rm -rf {FOLDER}; tar -xf {FOLDER}.tar"]
    setup += installing(platform)
    if platform == "cuda":  # JAX passes over it in JAX_PLATFORMS where it sees no card.
        setup.append("venv/bin/python -c 'import jax; jax.devices(\"cuda\")'")
    crashed = [PYTHON, "-m", hooks.__name__, "crashed", launch.out, str(launch.options.restarts)]
    training = [
        "cd; trap : TERM HUP; began=$(date +%s.%N)",  # It outlasts a shutdown's signals.
        f'[ "$SKYPILOT_NUM_NODES" = 1 ] || export {_TOGETHER[platform]}',
        f"result=$({_on_one_line(launch.command(PYTHON))}); status=$?",
        f'[ -z "$result" ] || printf \'{_RESULT}%s\\n\' "$result"',
        f"case $status in 0 | {USER_ERROR} | {_PREEMPTED}) exit $status ;; esac",
        'echo "jaxemb: warning: The run crashed, with status $status." >&2',
        f'{_on_one_line(crashed)} "$SKYPILOT_TASK_ID" "$began"',
    ]
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    for key, script in (("setup", setup), ("run", training)):
        lines += [f"{key}: |", textwrap.indent("\n".join(script), "  ")]
    return "\n".join([*lines, ""])


def _on_one_line(words: Iterable[str]) -> str:
    """Quoted for bash. YAML would refuse a control character, and change a line end."""

    def escaped(word: str) -> str:
        return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"

    return " ".join(shlex.quote(word) if word.isprintable() else escaped(word) for word in words)
