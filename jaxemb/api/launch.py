"""Runs a config file's command on this machine's processes, a TPU slice, Slurm or SkyPilot."""

from collections.abc import Sequence
from typing import Any

from jaxemb.cluster import local, skypilot, slurm
from jaxemb.cluster.config import read_experiment
from jaxemb.cluster.launch import Launch
from jaxemb.cluster.tpu import launcher
from jaxemb.errors import JaxembError
from jaxemb.io.paths import PathLike, local_path

_LAUNCHERS = {"local": local.run, "tpu": launcher.run, "slurm": slurm.run, "skypilot": skypilot.run}


def launch(
    config: PathLike,
    *,
    dry_run: bool = False,
    corpus: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Starts or resumes the run that `config` describes, or asks after it.

    Args:
        config: A TOML file with `model`, `corpus` and `out`, and any settings and options.
        dry_run: Whether to run nothing, and return the `commands` that would run.
        corpus: In place of the file's.
        out: In place of the file's.
        overwrite: As for `train`, but only of the run that is in `out` now. A restart resumes.
        **options: The command's flags, such as `on="tpu"` or `action="status"`.

    Returns:
        The run's `state`: "absent", "queued", "running", "stopping", "stopped", "finished",
        "crashed" or "refused". `started` is whether this call started it, and `result` is
        training's summary once it has finished.
    """
    experiment = read_experiment(local_path(config), options | {"corpus": corpus, "out": out})
    if not (place := experiment.options.on):
        raise JaxembError("Say where to run: --on local, --on tpu, --on slurm or --on skypilot.")
    asked = Launch(experiment, dry_run=dry_run, overwrite=overwrite)
    return asked.completed(_LAUNCHERS[place](asked))
