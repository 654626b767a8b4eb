"""The config file of `launch` and `plan`: a whole train or finetune command, and where it runs."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb import models
from jaxemb.config import RunConfig, Settings, flag, read_settings, read_toml, setting
from jaxemb.distributed import topologies
from jaxemb.errors import JaxembError, excerpt, suggest
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.io.fields import as_one

_ACTIONS = ("start", "status", "logs", "stop", "delete")
_TIME = re.compile(r"([0-9]{1,4}-)?[0-9]{1,6}(:[0-9]{1,2}){0,2}")


@dataclass(frozen=True, kw_only=True)
class LaunchOptions(Settings):
    """Flags, and keys of the file. Those of another place are ignored, so one file serves all."""

    on: str | None = setting(None, "where to run", choices=("local", "tpu", "slurm", "skypilot"))
    action: str = setting("start", "what to do, anywhere but locally", choices=_ACTIONS)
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


class Experiment(NamedTuple):
    """`model` is a model's name, or for fine-tuning a SOURCE.

    `inputs` has `corpus` and any `valid`, or else `train` and any `dev`. `settings` are the file's
    others, and `config` is what they come to with the preset and the defaults.
    """

    file: Path
    model: str
    inputs: dict[str, list[str]]
    out: str
    preset: str | None
    settings: dict[str, Any]
    config: RunConfig
    options: LaunchOptions

    @property
    def is_finetuning(self) -> bool:
        return isinstance(self.config, FinetuneConfig)

    def arguments(self) -> list[str]:
        """The words after `jaxemb`. No value can be taken for a flag."""
        named = [(name, value) for name, values in self.inputs.items() for value in values]
        named += [("out", self.out), *([("preset", self.preset)] if self.preset else [])]
        flags = [_flag(*pair) for pair in (*named, *self.settings.items()) if pair[0] != "corpus"]
        if self.is_finetuning:
            return ["finetune", *flags, "--", self.model]
        return ["train", self.model, *flags, "--", *self.inputs["corpus"]]


def read_experiment(path: Path, overrides: Mapping[str, Any]) -> Experiment:
    """`overrides` are options of `launch`, or the file's keys. Those that are None are left out."""
    LaunchOptions.check_names({k: v for k, v in overrides.items() if k not in ("corpus", "out")})
    table = read_toml(path) | {k: _as_in_toml(v) for k, v in overrides.items() if v is not None}

    def texts(key: str, *, several: bool = False) -> list[str]:
        if key not in table:
            raise JaxembError(
                f"{path} has no `{key}`. It needs model, corpus and out, or for fine-tuning model, "
                "task, train and out."
            )
        values = value if isinstance(value := table.pop(key), list) and several else [value]
        if not (values and all(isinstance(x, str) and x and "\0" not in x for x in values)):
            wanted = "text, or a list of texts" if several else "text"
            raise JaxembError(f"{path}: `{key}` must be {wanted}, not {value!r}.")
        return values

    [model], [out] = texts("model"), texts("out")
    config_type: type[RunConfig]
    of_source = {}  # A flag of finetune, which is no setting of its run.
    if table.keys() & {"task", "train", "dev"}:
        config_type, inputs = FinetuneConfig, {"train": texts("train")}
        inputs |= {"dev": texts("dev")} if "dev" in table else {}
        of_source = {key: texts(key)[0] for key in table.keys() & {"source_encoding"}}
    else:
        config_type, names = models.config_type(model), ["corpus", *(table.keys() & {"valid"})]
        inputs = {name: texts(name, several=True) for name in names}
    if any("-" in values for values in inputs.values()):
        raise JaxembError(f"{path}: a run that may start again cannot read standard input.")

    of_launch = [field.name for field in dataclasses.fields(LaunchOptions)]
    of_run = [field.name for field in dataclasses.fields(config_type)]
    for key in table.keys() - {*of_launch, *of_run, "preset"}:
        raise JaxembError(f"Unknown setting {key!r} in {path}. {suggest(key, of_run + of_launch)}")
    options = LaunchOptions(**{key: table.pop(key) for key in of_launch if key in table})
    preset = table.pop("preset", None)
    config = read_settings(config_type, table, preset=preset)[0]
    return Experiment(path, model, inputs, out, preset, table | of_source, config, options)


def _as_in_toml(value: Any) -> Any:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_as_in_toml, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={as_one(value) if name == 'text_field' else value}"
