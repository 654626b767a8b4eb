"""A backbone put to a task: it encodes examples, predicts and is scored."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxemb.contracts import Params
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score
from jaxemb.labelled.examples import Examples
from jaxemb.task import Task
from jaxemb.tasks import inference
from jaxemb.tasks.answers import ANSWERS
from jaxemb.tasks.backbone import Backbone
from jaxemb.tasks.kind import Kind, Record
from jaxemb.tasks.network import Network
from jaxemb.tasks.sequences import Inputs, Instance
from jaxemb.tasks.tags import TAGS
from jaxemb.tasks.texts import CHOICE, LABELS, SCORES

KINDS = {
    "classify": LABELS,
    "entail": LABELS,
    "similarity": SCORES,
    "choice": CHOICE,
    "tag": TAGS,
    "qa": ANSWERS,
}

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
        instances, cut = self.kind.encode(self.task, self.backbone, examples, training)
        if training and not instances:
            raise JaxembError(f"No example in {examples.name} is left to train on.")
        if cut:
            share = f"{cut:,} of the {len(examples.items):,}"
            why = f"to fit a --max-length of {self.task.max_length} tokens"
            why = "in their questions" if self.task.name == "qa" else why
            log.warning("%s examples in %s are cut short, %s.", share, examples.name, why)
        inputs = Inputs.of(instances)
        self.backbone.warn(inputs.tokens, examples.name)
        return Prepared(examples, instances, inputs, cut, len(inputs.tokens))

    def freeze(self, prepared: Prepared, folder: Path | None = None) -> Prepared:
        """Runs the pre-trained model once, so that no epoch has to."""
        inputs = prepared.inputs
        if self.backbone.vectors:
            return prepared._replace(
                inputs=self.backbone.vectors(prepared.instances, inputs, folder)
            )
        vectors = self._run("frozen", self.backbone.trained.params, inputs, folder)
        if not self.task.per_token:  # Each sequence has become its one state.
            lengths = np.minimum(inputs.lengths, 1)
            inputs = inputs._replace(lengths=lengths, offsets=np.arange(len(vectors)))
        rows = np.arange(len(vectors))
        inputs = inputs._replace(
            tokens=rows, segments=np.zeros(len(rows), np.int8), vectors=vectors
        )
        return prepared._replace(inputs=inputs)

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
        return inference.run(self.network(), method, params, inputs, self.devices, **options)
