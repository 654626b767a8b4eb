"""Where and how a run is launched. These are flags of `launch`, and keys of its config file."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxemb.config import Settings, flag, setting
from jaxemb.distributed import topologies
from jaxemb.errors import JaxembError, excerpt

_TIME = re.compile(r"([0-9]{1,4}-)?[0-9]{1,6}(:[0-9]{1,2}){0,2}")


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Settings):
    """Those of another place are ignored, so that one file can serve for all."""

    on: str | None = setting(None, "where to run", choices=("local", "tpu", "slurm", "skypilot"))
    action: str = setting(
        "start",
        "what to do, anywhere but locally",
        choices=("start", "status", "logs", "stop", "delete"),
    )
    processes: int = setting(1, "local processes, or Slurm's nodes", minimum=1, maximum=4096)
    restarts: int = setting(3, "how often to start again after a crash", minimum=0)
    name: str | None = setting(None, "of the slice or the job (default: made from out)")

    topology: str = setting(
        topologies.DEFAULT, "the TPU slice, or for plan and SkyPilot also cards"
    )
    zone: str | None = setting(None, "the slice's zone (default: gcloud's compute/zone)")
    project: str | None = setting(None, "the slice's project (default: gcloud's)")
    runtime_version: str | None = setting(None, "the slice's image (default: the topology's)")
    spot: bool = setting(False, "create a cheaper slice, which may be preempted")
    queued: bool = setting(False, "wait in Google's queue until there is a slice")
    reserved: bool = setting(False, "create the slice from the zone's reservation")
    reservation: str | None = setting(None, "or from this one, by gcloud's alpha component")
    network: str | None = setting(None, "the slice's VPC network (default: the project's)")
    subnetwork: str | None = setting(None, "the slice's subnetwork")
    service_account: str | None = setting(None, "the workers' (default: Compute Engine's)")
    internal_ips: bool = setting(False, "give the workers no public addresses")
    tunnel_through_iap: bool = setting(False, "reach them by IAP, with gcloud's alpha component")
    keep: bool = setting(False, "leave the slice when the run ends; it bills until --action delete")
    plan: bool = setting(True, "check that the step fits before paying for chips (default: on)")
    watch: bool = setting(False, "stay until the TPU's run ends; resume after preemption or crash")

    send_hf_token: bool = setting(False, "give the workers this machine's Hugging Face token")
    infra: str | None = setting(None, "SkyPilot's CLOUD[/REGION[/ZONE]] or k8s (default: any)")
    disk_gb: int | None = setting(None, "each SkyPilot machine's disk (default: 256)", minimum=1)

    partition: str | None = setting(None, "Slurm's partition")
    account: str | None = setting(None, "Slurm's account")
    time: str | None = setting(None, "Slurm's time limit, such as 12:00:00; the job then requeues")
    gpus: int | None = setting(None, "GPUs on each Slurm node, or 0 (default: all)", minimum=0)
    cpus: int | None = setting(
        None, "CPUs on each Slurm node (default: all); give --gpus too to share nodes", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in vars(self).items():
            # A line end would end an #SBATCH line, whatever the quotes.
            if isinstance(value, str) and not (value and value.isprintable()):
                raise JaxembError(f"{flag(name)} must be one line of text, not {excerpt(value)}.")
        if self.name and not re.fullmatch(r"[a-z]([a-z0-9-]{0,58}[a-z0-9])?", self.name):
            raise JaxembError(
                f"--name is {excerpt(self.name)}. Use up to 60 lower-case letters, digits and "
                "hyphens, with a letter first and no hyphen last."
            )
        if self.spot and (self.reserved or self.reservation):
            raise JaxembError("Give --spot or a reservation, not both.")
        if self.time and not _TIME.fullmatch(self.time):
            raise JaxembError(
                f"--time is {excerpt(self.time)}. Give minutes, HOURS:MM:SS or DAYS-HOURS."
            )


_FACTS = ("state", "name", "slice_state", "job", "job_state", "script", "log", "out")
_FACTS_OF_AN_END = ("restarts", "preemptions", "error")


def complete(report: Mapping[str, Any]) -> dict[str, Any]:
    """With every key, whatever the place and the action, so that a script need not test for one."""
    empty = {"started": False, "logs": {}, "notes": [], "commands": [], "files": {}}
    return {**dict.fromkeys((*_FACTS, *_FACTS_OF_AN_END, "result")), **empty, **report}


def describe(report: Mapping[str, Any]) -> list[str]:
    if report["dry_run"]:
        return _as_shell(report)
    result = report["result"] or {}
    facts = {name: report[name] for name in (*_FACTS, *_FACTS_OF_AN_END)}
    # Fine-tuning gives rows of scores.
    facts |= result if isinstance(result, dict) else {row["metric"]: row["score"] for row in result}
    shown = {k: v for k, v in facts.items() if isinstance(v, str | int | float)}
    width = max(map(len, shown))
    lines = [f"{name:<{width}}  {_value(value)}" for name, value in shown.items()]
    for name, log in report["logs"].items():
        lines += ["", f"{name}:", *(f"  {line}" for line in log)]
    return [*lines, "", *report["notes"]] if report["notes"] else lines


def _value(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.4g}" if abs(value) < 1000 else f"{round(value):,}"


def _as_shell(report: Mapping[str, Any]) -> list[str]:
    lines = [f"# {line}" for note in report["notes"] for line in note.split("\n")]
    for name, text in report["files"].items():
        lines += [f"# ---- {name}", *text.rstrip("\n").split("\n"), f"# ---- end of {name}"]
    return lines + [line for words in report["commands"] for line in shlex.join(words).split("\n")]
