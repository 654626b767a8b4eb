"""What can be known of a run before any machine is paid for."""

import functools
import itertools
import json
import logging
import re
import subprocess
import sys
from typing import Any, cast

from jaxemb.cluster.config import Experiment
from jaxemb.cluster.launch import Launch, Report, last_error
from jaxemb.config import LEARNT_TOKENIZERS, TrainConfig
from jaxemb.data.prepared import SHARD_CHARACTERS, PreparedCorpus
from jaxemb.data.reading import Reader
from jaxemb.data.sources import open_source
from jaxemb.data.tfds import HELD_OUT
from jaxemb.distributed.topologies import accelerators_named, has_compiler
from jaxemb.errors import USER_ERROR, JaxembError
from jaxemb.io import buckets, gcs, hub
from jaxemb.io.paths import Name
from jaxemb.io.reading import Decoding
from jaxemb.progress import abbreviate
from jaxemb.runs.bucket import BucketRun
from jaxemb.runs.directory import RunRecord
from jaxemb.runs.resume import Attempt

# Of a boot disk's 100 GiB. Token ids take about as much as their text.
_BYTES_OF_DISK, _BYTES_WORTH_PREPARING = 70e9, 1e9
_ERROR_OF_AN_ESTIMATE = 1.25
NO_VOCABULARY = "The size of the vocabulary is unknown without reading the corpus."

log = logging.getLogger(__name__)


def check(launch: Launch) -> Report | None:
    """Raises if the run cannot succeed, and gives a report if it has finished already."""
    if launch.dry_run:
        return None
    if launch.is_on_bucket and (report := _check_out(launch)):
        return report
    _check_inputs(launch.here)
    if launch.options.plan:
        _check_fits(launch.here)
    return None


def _check_out(launch: Launch) -> Report | None:
    (run := BucketRun(launch.out)).check_usable()
    run.fetch_record()
    there, config = launch.there, launch.there.config
    given = {name: vars(config)[name] for name in there.settings if name in vars(config)}
    model = "fine-tuning" if there.is_finetuning else there.model
    attempt = Attempt(run, overwrite=launch.overwrite)
    attempt.compare_settings(model, config, given | {"preset": there.preset})
    if not ((record := attempt.record) and (result := run.result())):
        gcs.check_writable(launch.out)
        return None
    if there.is_finetuning:
        is_same = all([record.corpus[key]["name"]] == names for key, names in there.inputs.items())
    else:
        is_same = _has_same_files(launch.here, record)
    if not is_same:
        attempt.differs("has finished training on other files, or they have changed")
    summary = result["summary"]
    return {"state": "finished", "result": summary["dev"] if there.is_finetuning else summary}


def _has_same_files(experiment: Experiment, record: RunRecord) -> bool:
    """Of a file that was copied to a worker, only the size is left to compare."""

    def lasting(stamp: list[Any] | None) -> list[Any]:
        return [one[1] if str(one[0]).startswith("/") else one for one in stamp or ()]

    config: Any = experiment.config
    valid = experiment.inputs.get("valid", [])
    opened = functools.partial(open_source, text_field=config.text_field, data_dir=config.data_dir)
    held_out = opened(map(Name, valid), Decoding(), split=HELD_OUT).files if valid else ()
    source = opened(map(Name, experiment.inputs["corpus"]), Decoding(), held_out=held_out)
    is_same = lasting(source.stamp) == lasting(record.corpus["stamp"])
    return is_same and bool(valid) == bool(record.corpus["valid"])


def _check_inputs(experiment: Experiment) -> None:
    """Those on this machine, and TFDS's, were found when they were gathered for the workers."""
    settings, sends_token = experiment.settings, experiment.options.send_hf_token
    size = 0  # Of the text that a worker has to tokenise.
    for name in filter(buckets.is_remote, itertools.chain(*experiment.inputs.values())):
        if prepared := PreparedCorpus.at(name):
            prepared.ids()
            size += 0 if _suits(prepared, experiment) else prepared.shards * SHARD_CHARACTERS
        else:
            size += sum(file.size for file in buckets.matches(name))
        if not (buckets.is_url(name) or sends_token):
            hub.check_public(name)
    for name in (experiment.model, settings.get("init", ""), settings.get("tokenizer", "")):
        if buckets.is_url(name):
            if not (gcs.find(name := gcs.checked(name)) or any(gcs.listing(f"{name}/"))):
                raise JaxembError(f"No such file or folder: {name}.")
        elif name.startswith(hub.PREFIX):
            hub.fetch(name, ["*config.json"], with_token=sends_token)
    if size >= _BYTES_WORTH_PREPARING and not experiment.is_finetuning:
        _check_room(experiment, size)


def _check_room(experiment: Experiment, size: int) -> None:
    advice = (
        f"The corpus has {abbreviate(size)}B. Run `jaxemb prepare CORPUS --out gs://BUCKET/PATH "
        f"--model {experiment.model}` on a cheap machine, and give that folder as the corpus"
    )
    # To learn a tokenizer, a copy of the text is kept as well.
    copies = 1 + (cast(TrainConfig, experiment.config).tokenizer in LEARNT_TOKENIZERS)
    disk_gb = experiment.options.on == "skypilot" and experiment.options.disk_gb
    if copies * size > _BYTES_OF_DISK * (disk_gb or 100) / 100:
        raise JaxembError(f"{advice}: a worker's disk has no room to tokenise it.")
    log.warning("%s, or the chips stand idle while one host tokenises it.", advice)


def _suits(prepared: PreparedCorpus, experiment: Experiment) -> bool:
    model = Reader(cast(TrainConfig, experiment.config), experiment.model).prepared_for
    settings = prepared.settings.items()
    return prepared.model == model and all(experiment.settings.get(k, v) == v for k, v in settings)


def _check_fits(experiment: Experiment) -> None:
    """In a process of its own, since planning decides which devices JAX has."""
    try:
        chips = accelerators_named(experiment.options.topology)
    except JaxembError:
        log.warning("The step is not planned for %s.", experiment.options.topology)  # SkyPilot's.
        return
    command = [sys.executable, "-m", "jaxemb", "plan", "--json", f"--topology={chips.name}"]
    command += ["--estimate"] * (not has_compiler(chips.platform))
    corpus = [re.sub("^-", "./-", name) for name in experiment.inputs.get("corpus", ())]
    command += [str(experiment.file.absolute()), *["--corpus"] * bool(corpus), *corpus]
    log.info("Checking that the step fits a %s. --no-plan skips this.", chips.name)
    done = subprocess.run(command, capture_output=True, errors="backslashreplace")
    if done.returncode:
        error = last_error(done.stderr.splitlines()) or f"It ended with status {done.returncode}."
        if done.returncode == USER_ERROR and not error.startswith(NO_VOCABULARY):
            raise JaxembError(error)
        log.warning("The step could not be planned. %s", error)
        return
    plan = json.loads(done.stdout)
    if plan["fits"]:
        return
    needed, has = plan["bytes_per_device"] or 0, plan["bytes_available"]
    sizes = f": it needs {abbreviate(needed)}B on a chip that has {abbreviate(has)}B" * bool(needed)
    said = f"fit a {chips.name}{sizes}. {' '.join(plan['advice'])}"
    is_near = needed < _ERROR_OF_AN_ESTIMATE * has and plan["state_bytes_per_device"] < has
    if not (plan["estimated"] and is_near):
        raise JaxembError(f"The step does not {said} To try all the same, pass --no-plan.")
    log.warning("By a rough estimate, the step may not %s", said)
