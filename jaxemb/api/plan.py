"""Compiles a config file's training step for TPUs or cards, and says what it would take."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxemb.api.finetune import read_source
from jaxemb.api.train import Request
from jaxemb.api.warm_start import inherit
from jaxemb.cluster.experiment import Experiment, read_experiment
from jaxemb.cluster.planning import targets
from jaxemb.cluster.planning.cost import compiled_cost, estimated_cost, remedies
from jaxemb.cluster.preflight import NO_VOCABULARY
from jaxemb.config import TrainConfig, is_tokenizer_file
from jaxemb.data import tfds
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.distributed.topologies import Cards, Topology, accelerators_named
from jaxemb.errors import JaxembError
from jaxemb.finetuning.files.reading import read_task
from jaxemb.finetuning.model import Prepared, TaskModel
from jaxemb.finetuning.tuning import Lesson, set_up
from jaxemb.io import buckets
from jaxemb.io.paths import Name, local_path
from jaxemb.io.reading import PathLike
from jaxemb.runs.directory import Run
from jaxemb.trained import count_parameters
from jaxemb.training.dispatch import with_steps_per_call
from jaxemb.training.learner import Job

_MANY_STEPS = 1_000_000
_MOST_SHAPES = 2  # Fine-tuning gives long examples steps of their own.
_MOST_MADE_UP_WORDS = 10_000_000
_WORDS_FOR_SUBWORDS, _TOKENS_FOR_SUBWORDS = 1000, 500_000
_SHOWN = ("batch_size", "accumulate", "dtype", "remat", "local_steps")

log = logging.getLogger(__name__)


def plan(
    config: PathLike,
    *,
    topology: str | None = None,
    corpus: PathLike | Sequence[PathLike] | None = None,
    estimate: bool = False,
    stand_in: bool = False,
) -> dict[str, Any]:
    """Whether a run fits some TPUs or NVIDIA cards, by compiling its step. None is needed.

    Args:
        config: A TOML file of settings, with model and corpus, or one for fine-tuning.
        topology: Such as "v5e-8" or "h100-8", in place of the file's.
        corpus: In place of the file's.
        estimate: Whether to do without the accelerator's compiler. Memory is then rough.
        stand_in: Whether to leave the corpus unread, and plan for a large one with max_vocab
            words. One on a bucket or in TFDS is never read.
    """
    chosen = {"topology": topology, "corpus": corpus, "out": os.devnull}  # Nothing is written.
    experiment = read_experiment(local_path(config), chosen)
    chips = accelerators_named(experiment.options.topology)
    if (count := experiment.config.devices or chips.chips) > chips.chips:
        raise JaxembError(f"{config} asks for {count} devices, and {chips.name} has {chips.chips}.")
    hardware = hardware_of(chips, count)
    names = experiment.inputs.get("corpus", [])
    if stand_in and experiment.is_finetuning:
        raise JaxembError("--stand-in is for train. Fine-tuning's steps depend on its examples.")
    stand_in = stand_in or any(buckets.is_remote(name) or tfds.is_name(name) for name in names)

    with contextlib.ExitStack() as held:
        if estimate:
            devices = targets.cpu_devices(count)
        else:
            devices = held.enter_context(targets.absent_devices(chips))[:count]
        held.enter_context(parallel.compiling_for(parallel.Target(chips.platform, True)))
        if experiment.is_finetuning:
            resolved, job = planned_tuning(experiment, hardware)
        else:
            given, read = frozenset(experiment.settings), None if stand_in else names
            resolved, job = held.enter_context(
                planned_job(experiment.model, experiment.config, read, hardware, given)
            )
        if not estimate:
            log.info("Compiling for %s, which takes minutes for a large model.", chips.name)
        costs = [(estimated_cost if estimate else compiled_cost)(j, devices) for j in _shapes(job)]
    cost = max(costs, key=lambda cost: (not cost.was_accepted, cost.memory or 0))
    fits = cost.was_accepted and (cost.memory or 0) <= hardware.memory
    tables = job.learner.shapes().params
    if rows := job.learner.rows:
        tables = jax.eval_shape(lambda tables: [t[:rows] for t in tables.values()], tables)
    settings = {name: getattr(resolved, name) for name in _SHOWN if hasattr(resolved, name)}
    return {
        "fits": fits,
        "bytes_per_device": cost.memory,
        "bytes_available": chips.memory,
        "state_bytes_per_device": cost.state,
        "flops_per_step": cost.flops * count,
        "bytes_sent_per_device": cost.bytes_sent,
        "topology": chips.name,
        "devices": count,
        "estimated": estimate,
        "compiler": "estimate" if estimate else chips.platform,
        "corpus": "stand-in" if stand_in else "read",
        "parameters": count_parameters(tables),
        "steps": experiment.config.steps if stand_in else job.steps,
        "settings": settings | {"state_pieces": job.learner.shards},
        "advice": [] if fits else remedies(resolved, job, cost, hardware, chips.memory),
    }


def hardware_of(chips: Topology | Cards, devices: int) -> Hardware:
    return Hardware(chips.platform, devices, parallel.usable_memory(chips), has_bfloat16=True)


def _shapes(job: Job) -> list[Job]:
    """The job once for each shape that its batches have, with a batch of that shape first."""
    found: dict[Any, Job] = {}
    batches, step = job.batches, 0
    while batches.steps_alike and step < batches.steps_per_epoch and len(found) < _MOST_SHAPES:
        read = functools.partial(lambda first, _: batches.read(range(first, first + 1)), step)
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(batches(step)))
        found[shapes] = job._replace(batches=dataclasses.replace(batches, read=read))
        step += batches.steps_alike(step)
    return list(found.values()) or [job]


def planned_tuning(experiment: Experiment, hardware: Hardware) -> tuple[Any, Job]:
    """The settings and the job that `finetune` would come to. A frozen model is run here."""
    config: Any = dataclasses.replace(experiment.config, devices=None)
    [train], [dev] = experiment.inputs["train"], experiment.inputs["dev"]
    task, training, held_out = read_task(config, train, dev)
    encoding = experiment.settings.get("source_encoding", "utf-8")
    source = read_source(experiment.model, encoding, config)
    lesson = Lesson(task, training, held_out, source.trained, source.backbone)

    def freeze(model: TaskModel, prepared: Prepared) -> Prepared:
        with parallel.compiling_for(parallel.Target.of(model.devices[0])):
            return model.freeze(prepared)

    tuning = set_up(lesson, config, hardware, parallel.devices_for_answers(), freeze)
    return tuning.config, tuning.job


@contextlib.contextmanager
def planned_job(
    model: str,
    config: Any,
    names: Sequence[str] | None,
    hardware: Hardware,
    given: frozenset[str] = frozenset(),
) -> Iterator[tuple[Any, Job]]:
    """The settings and the job that `train` would come to on this corpus, or else on a stand-in.

    `given` are the settings that the user named, even as the default.
    """
    stand_in, config = names is None, dataclasses.replace(config, devices=None)
    config, text = _made_up(config) if stand_in else (config, [*map(Name, names or ())])
    with tempfile.TemporaryDirectory(prefix="jaxemb-") as folder:
        request = Request(model, config, dict.fromkeys(given), Run(Path(folder)), not stand_in)
        source = request.open(text)
        request.given = dict.fromkeys(given | _changed(config))
        corpus = request.read(source, request.run.tokens)
        if request.parent:
            request.config = inherit(request.config, request.parent, given)
        corpus = request.derive(corpus)
        config = request.spec.resolve(request.config, corpus, hardware)
        job = with_steps_per_call(request.spec.job(config, corpus, hardware), hardware)
        # The end of the made-up text's short epochs would cut each call short.
        endless = dataclasses.replace(job.batches, steps_per_epoch=job.steps)
        yield config, job._replace(batches=endless) if stand_in else job


def _changed(config: TrainConfig) -> frozenset[str]:
    fields = dataclasses.fields(config)
    return frozenset(field.name for field in fields if getattr(config, field.name) != field.default)


def _made_up(config: TrainConfig) -> tuple[TrainConfig, Any]:
    """The settings under which made-up text gives the shapes of a large corpus, and that text."""
    changes: dict[str, Any] = {"epochs": None, "steps": config.steps or _MANY_STEPS, "min_count": 1}
    is_new = not (is_tokenizer_file(config.tokenizer) or config.warm_start)
    if (is_new or not config.running_text) and not config.max_vocab:
        raise JaxembError(f"{NO_VOCABULARY} Set max_vocab, or give --corpus files on this machine.")
    if not config.running_text:
        if (words := config.max_vocab or 0) > _MOST_MADE_UP_WORDS:
            raise JaxembError(
                f"A stand-in has at most {_MOST_MADE_UP_WORDS:,} words. Lower max_vocab."
            )
        lines = made_up_lines(words)
        return dataclasses.replace(config, tokenizer="whitespace", **changes), lines
    changes |= {"rows": vars(config)["rows"] or config.max_vocab} if is_new else {}
    lines = made_up_lines(_WORDS_FOR_SUBWORDS, _TOKENS_FOR_SUBWORDS)
    return dataclasses.replace(config, **changes), lines


_TOKENS = 2_000_000
_LINE, _DOCUMENT = 25, 2500


def made_up_lines(words: int, tokens: int = _TOKENS) -> Iterator[str]:
    """Each of so many words once, among `tokens` with Zipf's frequencies. Rare words are longer."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, words + 1)
    ranks = np.append(rng.choice(words, tokens, p=shares / shares.sum()), np.arange(words))
    spellings = np.array([_spell(rank) for rank in range(words)], object)
    text = spellings[rng.permutation(ranks)]
    for start in range(0, len(text), _LINE):
        yield " ".join(text[start : start + _LINE])
        if (start + _LINE) % _DOCUMENT == 0:
            yield ""


def _spell(rank: int) -> str:
    """In base 26, padded to about the length that an English word of that rank has."""
    digits = np.base_repr(rank, 26).lower()
    return digits.ljust(len(digits) + rank % (1 + 2 * len(digits)), "z")
