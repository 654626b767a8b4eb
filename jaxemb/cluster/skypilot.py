"""SkyPilot's task file: the machines, and the scripts that each of their hosts runs."""

import json
import logging
import os
import re
import shlex
import shutil
import signal
import tarfile
import tempfile
import textwrap
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.cluster import crashes, overwriting, skypilot
from jaxemb.cluster.job import REFUSED, Check, Job, ToolError, Tools, last_error
from jaxemb.cluster.options import LaunchOptions
from jaxemb.cluster.upload import FOLDER, HOME, PYTHON, WHEEL, Upload, build_wheel, installing
from jaxemb.distributed import hosts, topologies
from jaxemb.errors import USER_ERROR, JaxembError
from jaxemb.io.paths import cache
from jaxemb.io.writing import atomic_file

RESULT = "jaxemb-result="
LABEL = "jaxemb"

_WARNED = 128 + signal.SIGTERM  # The run has saved, and its machine is going. That is no crash.
_CARDS = {"a100": "A100-80GB", "a100-40gb": "A100"}  # The rest are ours in capitals.
_THEIR_TPU = re.compile(r"tpu-[a-z0-9-]+(:[0-9]+)?")
_THEIR_CARDS = re.compile(r"(?:([1-9][0-9]{0,3})x)?((?!tpu)[A-Za-z][\w.-]*:[1-9][0-9]*)")

# SkyPilot counts a slice's hosts as nodes, and lists their addresses a line each.
_TOGETHER = {
    "tpu": f"{hosts.COORDINATOR}={hosts.DETECT}",
    "cuda": f'{hosts.COORDINATOR}="$(echo "$SKYPILOT_NODE_IPS" | head -n 1):29400" '
    f"{hosts.PROCESSES}=$SKYPILOT_NUM_NODES {hosts.PROCESS}=$SKYPILOT_NODE_RANK",
}


class Machines(NamedTuple):
    """`platform` is JAX's name, and that of its extra. A whole slice is one of the `nodes`."""

    platform: str
    nodes: int
    resources: dict[str, Any]


def machines(options: LaunchOptions) -> Machines:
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


def task_file(job: Job, where: Machines, archive: Path) -> str:
    recovery = {"max_restarts_on_errors": 0, "recover_on_exit_codes": [crashes.AGAIN, _WARNED]}
    values = {
        "name": job.name,
        "num_nodes": where.nodes,
        "resources": where.resources | {"job_recovery": recovery},
        "file_mounts": {f"~/{HOME}/{FOLDER}.tar": os.fspath(archive)},
        "envs": {"JAX_PLATFORMS": f"{where.platform},cpu"},
        "_metadata": {LABEL: job.label(where)},  # All of a task that `sky jobs queue` gives back.
    }
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    for key, script in (("setup", _setup(where.platform)), ("run", _run(job, where.platform))):
        lines += [f"{key}: |", textwrap.indent("\n".join(script), "  ")]
    return "\n".join([*lines, ""])


def _setup(platform: str) -> list[str]:
    # JAX passes over cuda in JAX_PLATFORMS where it sees no card.
    check = [f"venv/bin/python -c 'import jax; jax.devices(\"{platform}\")'"] * (platform == "cuda")
    return [
        f"set -e; cd ~/{HOME}",
        f"rm -rf {FOLDER}; tar -xf {FOLDER}.tar",
        *installing(f"{FOLDER}/{WHEEL}", platform),
        *check,
    ]


def _run(job: Job, platform: str) -> list[str]:
    decide = _join([PYTHON, "-m", crashes.__name__, job.out, str(job.options.restarts)])
    return [
        "cd; trap : TERM; began=$(date +%s.%N)",
        f'[ "$SKYPILOT_NUM_NODES" = 1 ] || export {_TOGETHER[platform]}',
        f"result=$({_join(job.command(PYTHON))}); status=$?",
        f'[ -z "$result" ] || printf \'{RESULT}%s\\n\' "$result"',
        f"case $status in 0 | {USER_ERROR} | {_WARNED}) exit $status ;; esac",
        'echo "jaxemb: warning: The run crashed, with status $status." >&2',
        f'{decide} "$SKYPILOT_TASK_ID" "$began"',
    ]


def _join(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """For bash, on one line. YAML would refuse a control character, and change a line end."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


SECONDS_BETWEEN_LOOKS = 10.0

_SECONDS_TO_LEAVE, _SECONDS_FOR_LOGS = 600, 120
_LOG_LINES = {"status": 5, "logs": 100}
_TOKEN = "HF_TOKEN"
_REMEDY = "Install SkyPilot 0.14.3 or later, and run `sky check`."
_COST = (
    "SkyPilot removes the job's machines when it ends. Its controller, a small machine of its own, "
    "stops after ten idle minutes, and that one's disk costs money until `sky down`."
)

# In SkyPilot's other states, a job waits for machines.
_STATES = {"RUNNING": "running", "WINDING_DOWN": "running", "CANCELLING": "stopping"}
_STATES |= {"CANCELLED": "stopped", "SUCCEEDED": "finished"}
_ENDED = ("stopped", "finished", "crashed", "refused")
_LOGS_STATUSES = range(100, 104)  # `sky jobs logs` exits with how the job has fared.
_NO_CONTROLLER = re.compile(r"No in-progress managed jobs|sky-jobs-controller\S* does not exist")
_LIST = re.compile(r"\[\]\s*\Z|\[\n  \{")  # Its server's messages may come first.
_EXIT_CODES = re.compile(r"exited with exit codes? \[?([-0-9, ]+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HOST = re.compile(r"^\([^()]*pid=[^()]*\) ")

log = logging.getLogger(__name__)


class _Listed(NamedTuple):
    """A managed job. `status` is SkyPilot's word, and `reason` says why it failed."""

    number: str
    status: str
    label: str = ""
    reason: str = ""

    @property
    def state(self) -> str:
        if not self.status.startswith("FAILED"):
            return _STATES.get(self.status, "queued")
        codes = _EXIT_CODES.search(self.reason) if self.status == "FAILED" else None
        is_mistake = codes and str(USER_ERROR) in codes[1].replace(",", " ").split()
        return "refused" if is_mistake or self.status == "FAILED_PRECHECKS" else "crashed"

    def report(self) -> dict[str, Any]:
        return {"state": self.state, "job": self.number, "job_state": self.status}


def launch(
    job: Job, upload: Upload, *, dry_run: bool, overwrite: bool, before_paying: Check
) -> dict[str, Any]:
    if not re.match("gs://[^/]+/+[^/]", job.out):
        raise JaxembError(
            f"SkyPilot's machines go away, so the run cannot be kept in {job.out}. "
            "Give --out gs://BUCKET/PATH."
        )
    tools = Tools(_REMEDY, dry_run=dry_run)
    if (action := job.options.action) == "start":
        report = _start(job, upload, tools, before_paying, overwrite=overwrite)
    else:
        report = (_look if action in _LOG_LINES else _stop)(job, tools)
    if dry_run:
        planned = {key: report[key] for key in ("files", "notes") if key in report}
        return {"name": job.name, "commands": tools.listed} | planned
    return {"name": job.name} | report


def _find(job: Job, tools: Tools, *, wake: bool = False) -> _Listed | None:
    """The latest of that name. A controller that has stopped has only jobs that have ended."""
    try:
        flags = ["--all", "--verbose", "--output=json", *["--refresh"] * wake]
        answer = tools.run("sky", "jobs", "queue", *flags)
    except ToolError as error:
        if _NO_CONTROLLER.search(str(error)):
            return None
        raise
    if tools.dry_run:
        return None if job.options.action == "start" else _Listed("JOB", "RUNNING")
    if not (found := _LIST.search(answer)):
        raise ToolError(f"`sky jobs queue` gave no list of jobs. {_REMEDY}")
    rows, _ = json.JSONDecoder().raw_decode(answer, found.start())
    if not (ours := [row for row in rows if row["job_name"] == job.name]):
        return None
    row = max(ours, key=lambda row: row["job_id"])
    label = (row["metadata"] or {}).get(skypilot.LABEL, "")
    return _Listed(str(row["job_id"]), row["status"], label, row["failure_reason"] or "")


def _start(
    job: Job, upload: Upload, tools: Tools, before_paying: Check, *, overwrite: bool
) -> dict[str, Any]:
    where = skypilot.machines(job.options)
    if (listed := _find(job, tools)) and listed.state not in _ENDED:
        if listed.state == "stopping":
            raise JaxembError(f"Job {listed.number}, {job.name}, is ending. Launch again soon.")
        job.check_command(listed.label, where)
        return listed.report()
    if not tools.dry_run and (finished := before_paying()):
        return finished
    secrets = {_TOKEN: upload.hf_token} if upload.hf_token else {}
    upload.hf_token = None  # As a file, it would stay in SkyPilot's bucket.
    if overwrite:
        mark = overwriting.UNREAD if tools.dry_run else overwriting.mark_of(job.out)
        job = job._replace(replaces=mark)
    path, archive = _folder(job) / "task.yaml", _folder(job) / f"{FOLDER}.tar"
    text = skypilot.task_file(job, where, archive)
    if not tools.dry_run:
        log.info("Submitting jaxemb and %s input file(s) to SkyPilot.", f"{len(upload.files):,}")
        _pack(upload, archive)
        path.write_text(text, "utf-8")
    # Given only a secret's name, sky takes its value from the environment.
    flags = ["--yes", "--output=id", *[f"--secret={_TOKEN}"] * job.options.send_hf_token]
    try:
        number = tools.run("sky", "jobs", "launch", *flags, str(path), environment=secrets).strip()
    except ToolError as error:
        raise ToolError(str(error).replace(secrets.get(_TOKEN, _TOKEN), _TOKEN)) from None
    if tools.dry_run:
        held = f"{archive} holds {WHEEL} and {len(upload.files):,} input file(s)."
        return {"files": {str(path): text}, "notes": [held, _COST]}
    report = {"state": "queued", "started": True, "job": number, "script": str(path)}
    return report | {"notes": [_COST]}


def _folder(job: Job) -> Path:
    """It outlasts the launch, since a controller on this machine reads it at every recovery."""
    return cache() / "skypilot" / job.name


def _pack(upload: Upload, archive: Path) -> None:
    """From a folder, SkyPilot would send links as links, and leave out what .gitignore names."""
    with tempfile.TemporaryDirectory(prefix="jaxemb-") as links:
        upload.lay_out(Path(links), build_wheel())
        with (
            atomic_file(archive, overwrite=True, raw=True) as file,
            tarfile.open(fileobj=file, mode="w", dereference=True) as tar,
        ):
            tar.add(Path(links, FOLDER), FOLDER)


def _look(job: Job, tools: Tools) -> dict[str, Any]:
    if not (listed := _find(job, tools, wake=True)):
        return {"state": "absent"}
    if listed.label and not listed.label.startswith(job.label().partition("-")[0]):
        log.warning("What follows is of another run, which was launched under this name.")
    # Even with --no-follow, sky would wait for a job that has no machines.
    lines = [] if listed.state == "queued" else _log_lines(listed, tools)
    report, said = listed.report(), [_HOST.sub("", line) for line in lines]
    if listed.state == "finished":
        results = (line.partition("=")[2] for line in said if line.startswith(skypilot.RESULT))
        report["result"] = json.loads(next(results, "null"))
    elif listed.state == "refused":
        report["error"] = last_error(said) or (
            REFUSED if listed.status == "FAILED" else listed.reason
        )
    elif listed.state == "crashed" and listed.reason:
        report["notes"] = [listed.reason]
    if lines:
        report["logs"] = {f"job {listed.number}": lines[-_LOG_LINES[job.options.action] :]}
    return report


def _log_lines(listed: _Listed, tools: Tools) -> list[str]:
    """More than are shown, since other hosts' last words may follow the result or the error."""
    words = ["sky", "jobs", "logs", "--no-follow", "--tail=2000", listed.number]
    try:
        answer = tools.run(*words, timeout=_SECONDS_FOR_LOGS, allowed=_LOGS_STATUSES)
    except ToolError as error:  # The state is still worth having.
        log.warning("%s", error)
        return []
    return [line for line in _COLOUR.sub("", answer).split("\n") if line]


def _stop(job: Job, tools: Tools) -> dict[str, Any]:
    """SkyPilot takes the machines away, and does not wait for the run to save."""
    is_delete = job.options.action == "delete"
    if (listed := _find(job, tools, wake=not is_delete)) and listed.state not in _ENDED:
        job.check_out(listed.label)
        tools.run("sky", "jobs", "cancel", "--yes", listed.number)
        if tools.dry_run:
            return {}
        log.info("Waiting for %s to end.", job.name)
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while (listed := _find(job, tools)) and listed.state not in _ENDED:
            if time.monotonic() > deadline:
                return listed.report() | {"state": "stopping"}
            time.sleep(SECONDS_BETWEEN_LOOKS)
    shutil.rmtree(_folder(job), ignore_errors=True)
    return listed.report() if listed and not is_delete else {"state": "absent"}
