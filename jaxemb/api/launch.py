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
    """Starts or resumes a run on this machine, a TPU slice, Slurm or SkyPilot, or asks after it.

    Args:
        config: A TOML file with `model`, `corpus` and `out`, and any settings and options.
        dry_run: Whether to run nothing, and return the commands that would run.
        corpus: In place of the file's.
        out: In place of the file's.
        overwrite: As for `train`, but only of the run that is in `out` now. A restart resumes.
        **options: The command's flags, such as `on="tpu"` or `action="status"`.

    Returns:
        A dict with the same keys for every launcher and action. One that does not apply is None,
        False or empty.

        - `state` is "absent", "queued", "running", "stopping", "stopped", "finished", "crashed" or
          "refused", which means a user's error. Launching a stopped or crashed run again resumes
          it. A dry run has no state.
        - `on`, `out` and `dry_run` are as given, and `started` is whether this call started or
          submitted the run.
        - `result` is the `--json` of `train` or `finetune` once the run has finished, and `error`
          is the message once it was refused.
        - `name` is that of the slice or job. `slice_state` and `job_state` are Google's, Slurm's or
          SkyPilot's own words, such as "PREEMPTED" or "PENDING".
        - `job` is the job's number as text, `script` is the script that was just submitted, and
          `log` is the log's file.
        - `restarts` and `preemptions` count those of a local or watched run.
        - `logs` has the last lines by worker or file, for the actions "status" and "logs".
        - `commands` has a dry run's commands as lists of words, and `files` its script by name.
        - `notes` has sentences for a person, such as when a slice will be deleted.

    Example:
        >>> found = jaxemb.launch("run.toml", on="local", processes=2, dry_run=True)
        >>> found["started"], len(found["commands"])
        (False, 2)
    """
    experiment = read_experiment(local_path(config), options | {"corpus": corpus, "out": out})
    if not (place := experiment.options.on):
        raise JaxembError("Say where to run: --on local, --on tpu, --on slurm or --on skypilot.")
    asked = Launch(experiment, dry_run=dry_run, overwrite=overwrite)
    return asked.completed(_LAUNCHERS[place](asked))
