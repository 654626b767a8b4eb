"""A model that has a head, answering for new examples."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxemb.batching import batches_by_size
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning.config import ColumnOptions, FinetuneConfig
from jaxemb.finetuning.files.examples import Example, Examples, Wanted
from jaxemb.finetuning.files.reading import ExamplesLike, read_examples
from jaxemb.finetuning.files.summary import check_labels, wanted_for
from jaxemb.io.reading import Decoding
from jaxemb.task import Task
from jaxemb.trained import Trained

if TYPE_CHECKING:
    from jaxemb.finetuning.backbone import Backbone, MakeBackbone
    from jaxemb.finetuning.model import TaskModel
    from jaxemb.trained import Params, Trained


_CHARACTERS_AT_ONCE = 1 << 22
_NO_LABEL: dict[str, Any] = {"label": None, "score": None, "probabilities": {}}
# The record of an empty line.
_NO_ANSWER: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("classify", "entail"), _NO_LABEL),
    "multilabel": {"labels": [], "probabilities": {}},
    "similarity": {"score": None},
    "choice": _NO_LABEL | {"index": None, "choice": None},
    "qa": dict.fromkeys(("answer", "start", "end", "score")),
}


def backbone_of(
    own: "MakeBackbone | None", trained: Trained[Any], task: Task, config: FinetuneConfig
) -> "Backbone":
    """The model's `own`, or else that of a table."""
    from jaxemb.finetuning.backbones import words

    return (own or words.backbone)(trained, task, config)


def for_answers(config: FinetuneConfig) -> FinetuneConfig:
    """Without what only training needs. Dev scores use it too, so that `evaluate` agrees."""
    return dataclasses.replace(config, dtype="float32", dropout=0, lm_weight=0, remat=False)


class Predictor:
    def __init__(
        self, backbone: "MakeBackbone | None", trained: "Trained[Any]", config: FinetuneConfig
    ) -> None:
        assert trained.head
        self._backbone, self._trained, self._head = backbone, trained, trained.head
        self._config = for_answers(config)

    def about(self) -> dict[str, Any]:
        """The task and its labels, and ELMo's learnt mix."""
        task = self._head.task
        about: dict[str, Any] = {"task": task.name, "max_length": task.max_length}
        about |= {"labels": list(task.labels)} if task.labels else {}
        if mix := self._head.params.get("reader", {}).get("mix"):
            from jaxemb.finetuning.tasks.interface import softmax

            about["mix"] = {
                "weights": softmax(mix["weights"]).tolist(),
                "gamma": float(mix["gamma"]),
            }
        return about

    def predict(
        self, given: ExamplesLike, decoding: Decoding, columns: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        examples = self._read(given, decoding, columns, labelled=False)
        if (task := self._head.task.name) == "tag":  # No words have no tags.
            return self._predict(self._task_model(), examples)[0]
        has_text = [any(map(str.strip, one.texts)) for one in examples.items]
        filled = examples._replace(items=list(itertools.compress(examples.items, has_text)))
        records = iter(self._predict(self._task_model(), filled)[0])
        return [next(records) if one else copy.deepcopy(_NO_ANSWER[task]) for one in has_text]

    def score(
        self, given: ExamplesLike, decoding: Decoding, columns: Mapping[str, Any]
    ) -> list[Score]:
        check_labels(self._head.task, examples := self._read(given, decoding, columns))
        model = self._task_model()
        return model.score(examples, *self._predict(model, examples))

    def _read(
        self,
        given: ExamplesLike,
        decoding: Decoding,
        columns: Mapping[str, Any],
        *,
        labelled: bool = True,
    ) -> Examples:
        ColumnOptions.check_names(columns)
        task, flags = self._head.task, ColumnOptions(**columns)
        wanted = Wanted.by(task.name, flags, labelled=labelled, lenient=decoding.lenient)
        return read_examples(given, wanted_for(task, wanted), decoding.encoding)

    def _predict(self, model: "TaskModel", examples: Examples) -> tuple[list[dict[str, Any]], int]:
        records: list[dict[str, Any]] = []
        cut = 0
        for items in batches_by_size(examples.items, Example.size, _CHARACTERS_AT_ONCE):
            name = examples.name
            if len(items) < len(examples.items):
                name = f"{name} from example {len(records) + 1:,} on"
            prepared = model.encode(examples._replace(name=name, items=items))
            if model.backbone.vectors and prepared.instances:
                prepared = model.freeze(prepared)
            records += model.predict(self._params, prepared)
            cut += prepared.cut
        return records, cut

    def _task_model(self) -> "TaskModel":
        """A new one each time, since a backbone remembers the words that it has met."""
        from jaxemb.finetuning.model import TaskModel

        backbone = backbone_of(self._backbone, self._trained, self._head.task, self._config)
        return TaskModel(self._head.task, backbone, self._devices, show_progress=True)

    @functools.cached_property
    def _devices(self) -> list[Any]:
        from jaxemb.distributed.parallel import devices_for_answers

        return devices_for_answers()

    @functools.cached_property
    def _params(self) -> "Params":
        """On the devices. A model of words has given its vectors before they are used."""
        from jaxemb.distributed.parallel import replicate

        own = self._head.params
        return replicate(own if "reader" in own else self._trained.params | own, self._devices)
