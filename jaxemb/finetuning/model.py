"""A backbone under a task's head, which runs over any number of examples on every device."""

import functools
import logging
import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxemb.batching import batches_by_size, one_behind
from jaxemb.data.batches import NOTHING
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning.backbone import BAG, HEAD, Backbone, Encoder, ProbedEncoder, RowKeys
from jaxemb.finetuning.calibration import fit_temperature
from jaxemb.finetuning.config import ForwardOptions
from jaxemb.finetuning.files.examples import Example, Examples
from jaxemb.finetuning.packing import prediction_batches
from jaxemb.finetuning.probes import fit_probe, subsample
from jaxemb.finetuning.sequences import Inputs, Instance, PackedRows
from jaxemb.finetuning.tasks import answers, tags, texts, vectors
from jaxemb.finetuning.tasks.spec import MASKED, Outputs, Record, TaskSpec
from jaxemb.io.writing import check_room, reporting_write_errors
from jaxemb.nn.dropout import dropout
from jaxemb.nn.linear import Linear
from jaxemb.progress import Meter
from jaxemb.task import Task
from jaxemb.trained import Params

TASK_SPECS = {
    "classify": texts.CLASSIFY,
    "multilabel": texts.MULTILABEL,
    "entail": texts.CLASSIFY,
    "similarity": texts.SIMILARITY,
    "choice": texts.CHOICE,
    "tag": tags.TAG,
    "qa": answers.QA,
    "embed": vectors.EMBED,
}

_FOR_PREDICTION = ForwardOptions()
_CHARACTERS_AT_ONCE = 1 << 18
_BYTES_IN_MEMORY = 1 << 28

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Network:
    """An encoder under a linear head, unless it has no `outputs`."""

    encoder: Encoder
    outputs: int
    per_token: bool
    dropout: float = 0.0

    @property
    def _head(self) -> Linear:
        return Linear(self.outputs, 0.02 * (768 / self.encoder.width) ** 0.5)

    def init(self, key: PRNGKeyArray) -> Params:
        """The parameters that a task adds."""
        if not self.outputs:
            return {}
        first, second = jax.random.split(key)
        head = self._head.init(second, jnp.zeros((1, self.encoder.width)))["params"]
        return self.encoder.init(first) | {HEAD: head}

    def states(
        self, params: Params, rows: PackedRows, key: PRNGKeyArray | None = None
    ) -> Float[Array, "R W D"]:
        keys = None if key is None else jax.random.split(key, len(rows.segment_ids))
        return self.encoder.states(params, self._read(params, rows, keys), rows, keys)

    def _read(self, params: Params, rows: PackedRows, keys: RowKeys = None) -> Array:
        return rows.inputs if rows.are_vectors else self.encoder.read(params, rows, keys)

    def features(self, params: Params, rows: PackedRows) -> Float[Array, "S F"]:
        return cast(ProbedEncoder, self.encoder).features(self._read(params, rows), rows)

    def head(
        self, params: Params, states: Array, rows: PackedRows, key: PRNGKeyArray | None = None
    ) -> Any:
        """[R, W, outputs] if they are for each token, or else [S, outputs]."""
        states = states if self.per_token else self.encoder.pooled(params, states, rows)
        if not self.outputs:
            return states
        if key is not None and self.dropout:
            states = dropout(key, states, self.dropout)
        logits: Any = self._head.apply({"params": params[HEAD]}, states)
        if bag := params.get(BAG):
            centre, scale = jax.lax.stop_gradient((bag["centre"][None], bag["scale"][None]))
            standardised = (self.features(params, rows) - centre) * scale
            logits += standardised @ bag["weights"].T + bag["bias"][None]
        return logits

    def logits(self, params: Params, rows: PackedRows) -> Array:
        return self.head(params, self.states(params, rows), rows)

    def frozen(self, params: Params, rows: PackedRows) -> Array:
        """All that the head will need of a transformer, in the shape of `logits`."""
        states = self.states(params, rows)
        return states if self.per_token else states[0]


class Encoded(NamedTuple):
    examples: Examples
    instances: list[Instance]
    inputs: Inputs
    truncated: int  # The examples that lost tokens.
    tokens: int


@dataclass(frozen=True)
class TaskModel:
    task: Task
    backbone: Backbone
    devices: Sequence[Any]
    show_progress: bool = False

    @property
    def spec(self) -> TaskSpec:
        return TASK_SPECS[self.task.name]

    def network(self, options: ForwardOptions = _FOR_PREDICTION) -> Network:
        encoder, outputs = self.backbone.encoder(options), self.spec.outputs(self.task)
        return Network(encoder, outputs, self.task.per_token, options.dropout)

    def encode(self, examples: Examples, *, training: bool = False, warns: bool = True) -> Encoded:
        """A few examples at a time, since a text's spans take many times the room of its ids."""
        instances: list[Instance] = []
        spec, parts, truncated, done = self.spec, [Inputs.of([])], 0, 0
        limit = sys.maxsize if spec.keeps_sequences else _CHARACTERS_AT_ONCE
        for items in batches_by_size(examples.items, Example.size, limit):
            some = examples._replace(items=items)
            found, shortened = spec.encode(self.task, self.backbone, some, training)
            parts.append(Inputs.of(found))
            instances += (
                Instance(done + number, sequences if spec.keeps_sequences else (), target, words)
                for number, sequences, target, words in found
            )
            truncated, done = truncated + shortened, done + len(items)
        if training and not instances:
            raise JaxembError(f"No example in {examples.name} is left to train on.")
        inputs = Inputs.joined(parts)
        if warns:
            self.warn_of_truncated(examples.name, truncated, len(examples.items))
            self.backbone.warn_of_unknown(inputs.tokens, examples.name)
        return Encoded(examples, instances, inputs, truncated, len(inputs.tokens))

    def warn_of_truncated(self, name: str, truncated: int, total: int) -> None:
        if truncated:
            why = f"to fit a --max-length of {self.task.max_length} tokens"
            why = "in their questions" if self.task.name == "qa" else why
            share = f"{truncated:,} of the {total:,}"
            log.warning("%s examples in %s are truncated %s.", share, name, why)

    def freeze(self, encoded: Encoded, folder: Path | None = None) -> Encoded:
        """Runs the pre-trained model once, so that no epoch has to."""
        inputs = encoded.inputs
        if self.backbone.vectors:
            return encoded._replace(inputs=self.backbone.vectors(inputs, folder))
        states = self._run(Network.frozen, self.backbone.trained.params, inputs, folder)
        rows, token_types = np.arange(len(states)), np.zeros(len(states), np.int8)
        inputs = inputs._replace(tokens=rows, token_types=token_types, vectors=states)
        if not self.task.per_token:  # Each sequence has become its one state.
            inputs = inputs._replace(lengths=np.minimum(inputs.lengths, 1), offsets=rows)
        return encoded._replace(inputs=inputs)

    def linear_probe(self, training: Encoded, dev: Encoded, seed: int) -> Params:
        """The parameters with which the network is the best linear model on the frozen vectors."""
        task, rng = self.task, np.random.default_rng(seed)
        encoder = cast(ProbedEncoder, self.network().encoder)
        targets = np.array([instance.target for instance in training.instances])
        fitted, held_out = subsample(targets, rng), subsample(np.zeros(len(dev.instances)), rng)
        examples = dev.examples._replace(items=[dev.examples.items[n] for n in held_out])

        def features(inputs: Inputs) -> np.ndarray:
            params = self.backbone.trained.params if inputs.vectors is None else {}
            return np.asarray(self._run(Network.features, params, inputs))

        def score(logits: np.ndarray) -> float:
            each = zip(examples.items, dev.instances, logits[:, None], strict=False)
            records = [self.spec.decode(task, one, [(at, row)]) for one, at, row in each]
            scores = {row["metric"]: row["score"] for row in self.score(examples, records, 0)}
            return scores[self.spec.goal(task)] or 0

        sides = features(training.inputs.only(fitted)), features(dev.inputs.only(held_out))
        probe = fit_probe(
            task, *sides, targets[fitted], encoder.activation, score, self.show_progress
        )
        return encoder.with_probe(probe)

    def predict(self, params: Params, encoded: Encoded) -> list[Record]:
        return self.decode(encoded.examples, self.outputs(params, encoded))

    def outputs(self, params: Params, encoded: Encoded) -> Sequence[Outputs]:
        inputs = encoded.inputs
        outputs: list[list[Any]] = [[] for _ in encoded.examples.items]
        if encoded.instances:
            logits = np.asarray(self._run(Network.logits, params, inputs))
            if not np.isfinite(logits).all():
                raise JaxembError(
                    "The model's outputs are not finite. Fine-tune it with a lower --learning-rate."
                )
            if self.task.per_token:
                parts: Any = np.split(logits, inputs.offsets[1:])
            else:
                parts = logits.reshape(*inputs.lengths.shape, -1)
            for instance, part in zip(encoded.instances, parts, strict=True):
                outputs[instance.example].append((instance, part))
        return outputs

    def decode(self, examples: Examples, outputs: Sequence[Outputs]) -> list[Record]:
        each = zip(examples.items, outputs, strict=True)
        return [self.spec.decode(self.task, *pair) for pair in each]

    def temperature(self, examples: Examples, outputs: Sequence[Outputs]) -> float | None:
        """That which calibrates the scores of these validation examples, if the task has any."""
        if not (decisions := self.spec.decisions):
            return None
        found = [decisions(self.task, *pair) for pair in zip(examples.items, outputs, strict=True)]
        width = max(own.shape[-1] for own, _ in found)  # Choices differ in their number of options.
        answers = [answer for own, _ in found for answer in own]
        logits = np.full((len(answers), len(answers[0]), width), MASKED)
        for row, answer in zip(logits, answers, strict=True):
            row[:, : answer.shape[-1]] = answer
        return fit_temperature(logits, np.array([one for _, own in found for one in own], int))

    def score(self, examples: Examples, records: list[Record], truncated: int) -> list[Score]:
        rows = self.spec.score(self.task, examples, records)
        for row in rows:
            row["cut"] = truncated
        return rows

    def _run(
        self, method: Any, params: Params, inputs: Inputs, folder: Path | None = None
    ) -> np.ndarray:
        """A row of the network's `method` for each token, or else for each sequence."""
        compiled = _compiled(self.network(), method, (*self.devices,))
        params, hardware = parallel.replicate(params, self.devices), Hardware.of(self.devices)
        own = functools.partial(hardware.own, axis=0)
        running = (
            (compiled(params, jax.tree.map(own, packed.rows)), packed)
            for packed in prediction_batches(inputs, hardware)
        )
        size, done = len(inputs.tokens) if self.task.per_token else inputs.lengths.size, 0
        results: Any = None
        with Meter("encoding", total=len(inputs.tokens), visible=self.show_progress) as meter:
            for found, (_, sequences, in_rows, in_inputs) in one_behind(running):
                found = np.asarray(found)  # JAX would compile an index for each batch.
                results = scratch((size, found.shape[-1]), folder) if results is None else results
                if self.task.per_token:
                    results[in_inputs] = found.reshape(-1, found.shape[-1])[in_rows]
                else:
                    results[sequences[sequences != NOTHING]] = found[sequences != NOTHING]
                meter.update(done := done + len(in_rows), f"{done:,} tokens")
        return results


def scratch(shape: tuple[int, ...], folder: Path | None) -> np.ndarray:
    """An array of float32. A large one is a nameless file, which goes when the array does."""
    if (size := 4 * math.prod(shape)) <= _BYTES_IN_MEMORY:
        return np.zeros(shape, np.float32)
    folder = folder or Path(tempfile.gettempdir())
    with reporting_write_errors(folder), tempfile.TemporaryFile(dir=folder) as file:
        check_room(folder, size)
        return np.memmap(file, np.float32, "w+", shape=shape)


@functools.lru_cache(maxsize=16)
def _compiled(network: Network, method: Any, devices: tuple[Any, ...]) -> Any:
    @parallel.full_precision()
    def on_one(params: Params, rows: PackedRows) -> Any:
        return jax.lax.all_gather(method(network, params, rows), parallel.AXIS)

    return parallel.on_each(on_one, devices, in_axes=(None, 0), out_axes=None)
