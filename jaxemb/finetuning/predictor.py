"""A model that has a head, answering for new examples. JAX is imported only once it does."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jaxemb.batching import batches_by_size
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning.config import ColumnOptions, FinetuneConfig
from jaxemb.finetuning.files.examples import Example, Examples, Wanted
from jaxemb.finetuning.files.labels import check_labels
from jaxemb.finetuning.files.reading import ExamplesLike, read_examples
from jaxemb.io.reading import Decoding
from jaxemb.trained import Params, Trained

if TYPE_CHECKING:
    from jaxemb.finetuning.backbone import MakeBackbone
    from jaxemb.finetuning.model import TaskModel

_CHARACTERS_AT_ONCE = 1 << 22


class Predictor:
    """Without `make_backbone`, the model is a table."""

    def __init__(
        self, make_backbone: "MakeBackbone | None", trained: Trained[Any], config: FinetuneConfig
    ) -> None:
        assert trained.head
        self._make_backbone, self._trained, self._config = make_backbone, trained, config
        self._task, self._head = trained.head
        self.body: Callable[[], Params] = lambda: trained.params  # They may be quantised.

    def about(self) -> dict[str, Any]:
        """The task and its labels, and ELMo's learnt mix."""
        about: dict[str, Any] = {"task": self._task.name, "max_length": self._task.max_length}
        about |= {"labels": list(self._task.labels)} if self._task.labels else {}
        if mix := self._head.get("reader", {}).get("mix"):
            from jaxemb.finetuning.tasks.spec import softmax

            weights = softmax(mix["weights"]).tolist()
            about["mix"] = {"weights": weights, "gamma": float(mix["gamma"])}
        return about

    def predict(
        self, given: ExamplesLike, decoding: Decoding, columns: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        examples, model = self._read(given, decoding, columns, labelled=False), self._task_model()
        blank = model.spec.blank_record
        is_asked = [blank is None or any(map(str.strip, one.texts)) for one in examples.items]
        asked = examples._replace(items=list(itertools.compress(examples.items, is_asked)))
        records = iter(self._predict(model, asked)[0])
        return [next(records) if one else copy.deepcopy(blank or {}) for one in is_asked]

    def score(
        self, given: ExamplesLike, decoding: Decoding, columns: Mapping[str, Any]
    ) -> list[Score]:
        check_labels(self._task, examples := self._read(given, decoding, columns, labelled=True))
        model = self._task_model()
        return model.score(examples, *self._predict(model, examples))

    def _read(
        self, given: ExamplesLike, decoding: Decoding, columns: Mapping[str, Any], labelled: bool
    ) -> Examples:
        flags = ColumnOptions.from_options(columns)
        wanted = Wanted.by(self._task.name, flags, labelled=labelled, lenient=decoding.lenient)
        return read_examples(given, wanted.as_learnt(self._task), decoding.encoding)

    def _predict(self, model: "TaskModel", examples: Examples) -> tuple[list[dict[str, Any]], int]:
        """Also how many were truncated."""
        records: list[dict[str, Any]] = []
        truncated = 0
        for items in batches_by_size(examples.items, Example.size, _CHARACTERS_AT_ONCE):
            name = examples.name
            if len(items) < len(examples.items):
                name = f"{name} from example {len(records) + 1:,} on"
            encoded = model.encode(examples._replace(name=name, items=items))
            if model.backbone.vectors and encoded.instances:
                encoded = model.freeze(encoded)
            records += model.predict(self._params, encoded)
            truncated += encoded.truncated
        return records, truncated

    def _task_model(self) -> "TaskModel":
        """A new one each time, since a backbone remembers the words that it has met."""
        from jaxemb.finetuning.model import TaskModel
        from jaxemb.finetuning.words import table_backbone

        backbone = (self._make_backbone or table_backbone)(self._trained, self._task, self._config)
        return TaskModel(self._task, backbone, self._devices, show_progress=True)

    @functools.cached_property
    def _devices(self) -> list[Any]:
        from jaxemb.distributed.parallel import devices_for_answers

        return devices_for_answers()

    @functools.cached_property
    def _params(self) -> Params:
        """On the devices. A model of words has given its vectors before they are used."""
        from jaxemb.distributed.parallel import replicate

        head = self._head
        return replicate(head if "reader" in head else self.body() | head, self._devices)
