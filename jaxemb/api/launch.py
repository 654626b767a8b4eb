"""Runs a config file's command on this machine's processes, a TPU slice, Slurm or SkyPilot."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from jaxemb import models
from jaxemb.cluster import local, overwriting, preflight, skypilot, slurm
from jaxemb.cluster.experiment import Experiment, read_experiment
from jaxemb.cluster.job import Job
from jaxemb.cluster.options import complete
from jaxemb.cluster.tpu import launcher
from jaxemb.cluster.upload import Upload
from jaxemb.config import is_tokenizer_file
from jaxemb.data import tfds
from jaxemb.errors import JaxembError
from jaxemb.io.buckets import is_url
from jaxemb.io.gcs import checked
from jaxemb.io.paths import local_path
from jaxemb.io.reading import PathLike


def launch(
    config: PathLike,
    *,
    dry_run: bool = False,
    corpus: PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Starts or carries on the run that `config` describes, or asks after it.

    Args:
        config: A TOML file with `model`, `corpus` and `out`, and any settings and options.
        dry_run: Whether to run nothing, and return the `commands` that would run.
        corpus: In place of the file's.
        out: In place of the file's.
        overwrite: As for `train`, but only of the run that is in `out` now. A restart carries on.
        **options: The command's flags, such as `on="tpu"` or `action="status"`.

    Returns:
        The run's `state`: "absent", "queued", "running", "stopping", "stopped", "finished",
        "crashed" or "refused". `started` is whether this call started it, and `result` is
        training's summary once it has finished.
    """
    experiment = read_experiment(local_path(config), options | {"corpus": corpus, "out": out})
    chosen, place = experiment.options, experiment.out
    if not chosen.on:
        raise JaxembError("Say where to run: --on local, --on tpu, --on slurm or --on skypilot.")
    # A malformed name is better refused now than after a wait in a queue.
    path = checked(place) if is_url(place) else local_path(place).absolute()
    is_start = chosen.action == "start"
    if chosen.on in ("tpu", "skypilot"):
        if is_start and not experiment.is_finetuning and experiment.model not in models.BUILT_IN:
            raise JaxembError(
                f"The workers get jaxemb alone, and {experiment.model} is another package's model. "
                "Install both on the machines, and run `jaxemb train` there."
            )
        upload = Upload(strict=(is_real := is_start and not dry_run))
        there = os.fspath(path) if is_url(place) else os.path.normpath(place)
        upload.hf_token = _hf_token() if chosen.send_hf_token and is_real else None
        moved = _as_on_workers(experiment._replace(out=there), upload)
        job = Job(moved.arguments(), there, chosen, project=local_path(config).parent)
        check = functools.partial(preflight.check, local_path(config), experiment, moved, overwrite)
        remote = launcher if chosen.on == "tpu" else skypilot
        report = remote.launch(
            job, upload, dry_run=dry_run, overwrite=overwrite, before_paying=check
        )
    else:
        job = Job(experiment.arguments(), os.fspath(path), chosen)
        if overwrite and is_start:
            mark = overwriting.UNREAD if dry_run and is_url(place) else overwriting.mark_of(job.out)
            job = job._replace(replaces=mark)
        report = (local if chosen.on == "local" else slurm).launch(job, dry_run=dry_run)
    if is_start and not (dry_run or report.get("started")):
        note = "This command was launched before, so nothing new was started."
        report["notes"] = [note, *report.get("notes", ())]
    return complete({"on": chosen.on, "out": place, "dry_run": dry_run} | report)


def _hf_token() -> str:
    import huggingface_hub

    if not (token := huggingface_hub.get_token()):
        raise JaxembError("--send-hf-token found no token. Set HF_TOKEN, or run `hf auth login`.")
    return token


def _as_on_workers(experiment: Experiment, upload: Upload) -> Experiment:
    """Adds this machine's inputs to `upload`, and names them as a worker will find them."""
    tuning, settings = experiment.is_finetuning, dict(experiment.settings)
    move = upload.whole if tuning else upload.corpus
    inputs = {key: list(map(move, names)) for key, names in experiment.inputs.items()}
    if settings.get("init"):
        settings["init"] = upload.whole(settings["init"])
    if is_tokenizer_file(settings.get("tokenizer", "words")):
        settings["tokenizer"] = upload.tokenizer(settings["tokenizer"])
    splits = {key: tfds.TRAINING if key in ("corpus", "train") else tfds.HELD_OUT for key in inputs}
    sets = [(name, splits[key]) for key in inputs for name in inputs[key] if tfds.is_name(name)]
    if sets:
        folder = (
            settings.get("data_dir") or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
        )
        settings["data_dir"] = upload.data_dir(folder, sets)
    model = upload.whole(experiment.model) if tuning else experiment.model
    return experiment._replace(model=model, inputs=inputs, settings=settings)
