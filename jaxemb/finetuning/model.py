"""Runs a network over any number of sequences, on every device, in one shape or a few."""

import dataclasses
import functools
import logging
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxemb.batching import batches_by_size, one_behind
from jaxemb.data.batches import NOTHING
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning import model, probe
from jaxemb.finetuning.backbone import Backbone, Network
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.finetuning.sequences import Inputs, Instance, Layout, Rows, lay_out
from jaxemb.finetuning.tasks.answers import ANSWERS
from jaxemb.finetuning.tasks.interface import Kind, Record
from jaxemb.finetuning.tasks.tags import TAGS
from jaxemb.finetuning.tasks.texts import CHOICE, LABEL_SETS, LABELS, SCORES
from jaxemb.inference.packing import fill_rows, widths_from
from jaxemb.io.writing import check_room, reporting_write_errors
from jaxemb.progress import Meter
from jaxemb.task import Task
from jaxemb.trained import Params

_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16_384  # For a device at once.
_NARROWEST = 64
_TOKENS_FOR_A_SEQUENCE = 8  # A batch has seats for sequences of this mean length.
_BATCHES_FOR_A_SHAPE = 50  # Fewer do not repay compiling a narrower one.
_BYTES_IN_MEMORY = 1 << 28


def scratch(shape: tuple[int, ...], folder: Path | None) -> np.ndarray:
    """An array of float32. A large one is a nameless file, which goes when the array does."""
    if (size := 4 * math.prod(shape)) <= _BYTES_IN_MEMORY:
        return np.zeros(shape, np.float32)
    folder = folder or Path(tempfile.gettempdir())
    with reporting_write_errors(folder), tempfile.TemporaryFile(dir=folder) as file:
        check_room(folder, size)
        return np.memmap(file, np.float32, "w+", shape=shape)


def run(
    network: Network,
    method: str,
    params: Params,
    inputs: Inputs,
    devices: Sequence[Any],
    *,
    folder: Path | None = None,
    show_progress: bool = False,
) -> np.ndarray:
    """A row of the network's `method` for each token, or else for each sequence."""
    compiled, params = _compiled(network, method, (*devices,)), parallel.replicate(params, devices)
    size = len(inputs.tokens) if network.per_token else inputs.lengths.size
    results: Any = None
    own = functools.partial(Hardware.of(devices).own, axis=0)
    running = (
        (compiled(params, jax.tree.map(own, layout.rows)), sequences, layout)
        for sequences, layout in _batches(inputs, devices)
    )
    with Meter("reading", total=len(inputs.tokens), visible=show_progress) as meter:
        done = 0
        for found, sequences, layout in one_behind(running):
            found = np.asarray(found)  # JAX would compile an index for each batch.
            results = scratch((size, found.shape[-1]), folder) if results is None else results
            if network.per_token:
                results[layout.sources] = found.reshape(-1, found.shape[-1])[layout.seats]
            else:
                results[sequences[sequences != NOTHING]] = found[sequences != NOTHING]
            meter.update(done := done + len(layout.seats), f"{done:,} tokens")
    return results


@functools.lru_cache(maxsize=16)
def _compiled(network: Network, method: str, devices: tuple[Any, ...]) -> Any:
    @parallel.full_precision()
    def on_one(params: Params, rows: Rows) -> Any:
        return jax.lax.all_gather(getattr(network, method)(params, rows), parallel.AXIS)

    return parallel.on_each(on_one, devices, in_axes=(None, 0), out_axes=None)


def _batches(inputs: Inputs, devices: Sequence[Any]) -> Iterator[tuple[np.ndarray, Layout]]:
    """The longest first, and shorter ones in the room that they leave."""
    tokens = _CPU_TOKENS if devices[0].platform == "cpu" else _ACCELERATOR_TOKENS
    waiting = sorted((size, n) for n, size in enumerate(inputs.lengths.ravel().tolist()) if size)
    left, width = len(inputs.tokens), 0
    few = left <= tokens * len(devices) / 2
    while waiting:
        needed = widths_from(max(waiting[-1][0], _NARROWEST))[0]
        if not width or (2 * needed <= width and left > _BATCHES_FOR_A_SHAPE * tokens):
            width = needed
        rows = 1 if few else max(1, tokens // width)
        sequences = np.full((len(devices), rows * width // _TOKENS_FOR_A_SEQUENCE), NOTHING)
        starts = np.zeros_like(sequences)
        for device in range(len(devices)):
            for n, seat in enumerate(fill_rows(waiting, rows, width, most=sequences.shape[1])):
                sequences[device, n] = seat.sequence
                starts[device, n] = seat.row * width + seat.columns.start
        yield sequences, (layout := lay_out(inputs, sequences, starts, (rows, width)))
        left -= len(layout.seats)


KINDS = {
    "classify": LABELS,
    "multilabel": LABEL_SETS,
    "entail": LABELS,
    "similarity": SCORES,
    "choice": CHOICE,
    "tag": TAGS,
    "qa": ANSWERS,
}
_CHARACTERS_AT_ONCE = 1 << 18

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    examples: Examples
    instances: list[Instance]
    inputs: Inputs
    cut: int
    tokens: int


@dataclasses.dataclass(frozen=True)
class TaskModel:
    task: Task
    backbone: Backbone
    devices: Sequence[Any]
    show_progress: bool = False

    @property
    def kind(self) -> Kind:
        return KINDS[self.task.name]

    def network(self, dropout: float = 0.0) -> Network:
        outputs, backbone = self.kind.outputs(self.task), self.backbone
        return Network(backbone.encoder, outputs, self.task.per_token, dropout)

    def encode(self, examples: Examples, *, training: bool = False) -> Prepared:
        """A few examples at a time, since a text's spans take many times the room of its ids."""
        instances: list[Instance] = []
        kind, parts, cut, done = self.kind, [Inputs.of([])], 0, 0
        limit = sys.maxsize if kind.keeps_sequences else _CHARACTERS_AT_ONCE
        for items in batches_by_size(examples.items, Example.size, limit):
            found = kind.encode(self.task, self.backbone, examples._replace(items=items), training)
            parts.append(Inputs.of(found.instances))
            instances += (
                Instance(done + number, sequences if kind.keeps_sequences else (), target, words)
                for number, sequences, target, words in found.instances
            )
            cut, done = cut + found.cut, done + len(items)
        if training and not instances:
            raise JaxembError(f"No example in {examples.name} is left to train on.")
        if cut:
            share = f"{cut:,} of the {len(examples.items):,}"
            why = f"to fit a --max-length of {self.task.max_length} tokens"
            why = "in their questions" if self.task.name == "qa" else why
            log.warning("%s examples in %s are cut short, %s.", share, examples.name, why)
        inputs = Inputs.joined(parts)
        self.backbone.warn(inputs.tokens, examples.name)
        return Prepared(examples, instances, inputs, cut, len(inputs.tokens))

    def freeze(self, prepared: Prepared, folder: Path | None = None) -> Prepared:
        """Runs the pre-trained model once, so that no epoch has to."""
        inputs = prepared.inputs
        if self.backbone.vectors:
            return prepared._replace(inputs=self.backbone.vectors(inputs, folder))
        vectors = self._run("frozen", self.backbone.trained.params, inputs, folder)
        if not self.task.per_token:  # Each sequence has become its one state.
            lengths = np.minimum(inputs.lengths, 1)
            inputs = inputs._replace(lengths=lengths, offsets=np.arange(len(vectors)))
        rows = np.arange(len(vectors))
        inputs = inputs._replace(
            tokens=rows, segments=np.zeros(len(rows), np.int8), vectors=vectors
        )
        return prepared._replace(inputs=inputs)

    def linear_probe(self, training: Prepared, dev: Prepared, seed: int) -> Params:
        """The parameters with which the network is the best linear model on the frozen vectors."""
        rng, encoder = np.random.default_rng(seed), self.backbone.encoder
        targets = np.array([instance.target for instance in training.instances])
        own, held_out = probe.sample(targets, rng), probe.sample(np.zeros(len(dev.instances)), rng)
        examples = dev.examples._replace(items=[dev.examples.items[n] for n in held_out])

        def features(inputs: Inputs) -> np.ndarray:
            params = self.backbone.trained.params if inputs.vectors is None else {}
            return np.asarray(self._run("features", params, inputs))

        def judge(logits: np.ndarray) -> float:
            each = zip(examples.items, dev.instances, logits[:, None], strict=False)
            records = [self.kind.decode(self.task, one, [(at, row)]) for one, at, row in each]
            scores = {row["metric"]: row["score"] for row in self.score(examples, records, 0)}
            return scores[self.kind.goal(self.task)] or 0

        sides = features(training.inputs.only(own)), features(dev.inputs.only(held_out))
        return encoder.with_probe(
            probe.best(self.task, *sides, targets[own], encoder.squash, judge)
        )

    def predict(self, params: Params, prepared: Prepared) -> list[Record]:
        inputs, items = prepared.inputs, prepared.examples.items
        outputs: list[list[Any]] = [[] for _ in items]
        if prepared.instances:
            logits = np.asarray(self._run("logits", params, inputs))
            if not np.isfinite(logits).all():
                raise JaxembError(
                    "The model's outputs are not finite. Fine-tune it with a lower --learning-rate."
                )
            if self.task.per_token:
                parts: Any = np.split(logits, inputs.offsets[1:])
            else:
                parts = logits.reshape(*inputs.lengths.shape, -1)
            for instance, part in zip(prepared.instances, parts, strict=True):
                outputs[instance.example].append((instance, part))
        return [self.kind.decode(self.task, *pair) for pair in zip(items, outputs, strict=True)]

    def score(self, examples: Examples, records: list[Record], cut: int) -> list[Score]:
        rows = self.kind.score(self.task, examples, records)
        for row in rows:
            row["cut"] = cut
        return rows

    def _run(
        self, method: str, params: Params, inputs: Inputs, folder: Path | None = None
    ) -> np.ndarray:
        options: Any = {"folder": folder, "show_progress": self.show_progress}
        return model.run(self.network(), method, params, inputs, self.devices, **options)
