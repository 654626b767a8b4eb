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

    on: str | None = setting(
        None,
        "where to run: this machine, a Cloud TPU slice, a Slurm cluster, or a cloud through "
        "SkyPilot; options for the other places are ignored",
        choices=("local", "tpu", "slurm", "skypilot"),
    )
    action: str = setting(
        "start",
        "what to do with a remote run; stop waits up to five minutes for a checkpoint, and "
        "delete is not for Slurm",
        choices=_ACTIONS,
    )
    processes: int = setting(
        1, "number of local processes, or of Slurm nodes", minimum=1, maximum=4096
    )
    restarts: int = setting(3, "maximum number of restarts after a crash", minimum=0)
    name: str | None = setting(
        None,
        "name of the TPU slice or the job (default: derived from --out, so later commands need "
        "the same --out)",
    )

    topology: str = setting(
        topologies.DEFAULT, "the type of TPU slice, or for SkyPilot also GPUs such as h100-8"
    )
    zone: str | None = setting(
        None, "Google Cloud zone, for SkyPilot too (default: gcloud's compute/zone)"
    )
    project: str | None = setting(None, "Google Cloud project (default: gcloud's current project)")
    runtime_version: str | None = setting(
        None, "TPU software version (default: Google's image for the topology)"
    )
    spot: bool = setting(False, "use spot capacity, which is cheaper and may be preempted")
    queued: bool = setting(
        False, "request a queued resource, and wait until Google has a slice free"
    )
    reserved: bool = setting(False, "create the slice from your reservation in the zone")
    reservation: str | None = setting(
        None, "create the slice from this named reservation; needs gcloud's alpha component"
    )
    network: str | None = setting(
        None, "VPC network of the slice (default: the project's default network)"
    )
    subnetwork: str | None = setting(None, "VPC subnetwork of the slice")
    service_account: str | None = setting(
        None, "service account of the TPU workers (default: Compute Engine's)"
    )
    internal_ips: bool = setting(False, "give the TPU workers no public IP addresses")
    tunnel_through_iap: bool = setting(
        False, "connect to the workers through Identity-Aware Proxy; needs gcloud's alpha component"
    )
    keep: bool = setting(
        False, "keep the slice after the run ends; you pay for it until --action delete"
    )
    plan: bool = setting(
        True, "check that a training step fits in memory before creating any machine"
    )
    watch: bool = setting(
        False, "wait until the run ends, replace a preempted slice, and restart after a crash"
    )

    send_hf_token: bool = setting(
        False,
        "give the workers your Hugging Face token, as a private file or a SkyPilot secret; it "
        "appears in no command or log",
    )
    infra: str | None = setting(
        None, "where SkyPilot runs the job, such as gcp, aws/us-east-1 or k8s (default: anywhere)"
    )
    disk_gb: int | None = setting(
        None, "disk size of each SkyPilot machine, in gigabytes (default: 256)", minimum=1
    )

    partition: str | None = setting(
        None, "Slurm partition; sbatch takes further options from its SBATCH_* variables"
    )
    account: str | None = setting(None, "Slurm account to charge")
    time: str | None = setting(
        None, "Slurm time limit, such as 12:00:00, at which the job is requeued and resumes"
    )
    gpus: int | None = setting(
        None, "number of GPUs on each Slurm node, or 0 for none (default: all)", minimum=0
    )
    cpus: int | None = setting(
        None,
        "number of CPUs on each Slurm node; give --gpus too to share nodes (default: all)",
        minimum=1,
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
