"""A model that has a head, answering for new examples. JAX is imported only once it does."""

import contextlib
import copy
import functools
import itertools
import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxemb.batching import batches_by_size
from jaxemb.evaluation.report.mistakes import ErrorAnalysis
from jaxemb.evaluation.scores import Score
from jaxemb.finetuning.config import ColumnOptions, FinetuneConfig
from jaxemb.finetuning.error_analysis import analyse, check_analysable
from jaxemb.finetuning.files.examples import Example, Examples, Wanted
from jaxemb.finetuning.files.labels import check_labels
from jaxemb.finetuning.files.reading import ExamplesLike, read_examples
from jaxemb.finetuning.files.splitting import unseen_part
from jaxemb.finetuning.files.unlabelled import Batch, read_batches
from jaxemb.finetuning.predictions import Record, check_ranked, with_top, write_predictions
from jaxemb.io.reading import Decoding
from jaxemb.io.table_writer import check_table_path
from jaxemb.progress import Meter
from jaxemb.trained import Params, Trained

if TYPE_CHECKING:
    from jaxemb.finetuning.backbone import MakeBackbone
    from jaxemb.finetuning.model import TaskModel

_CHARACTERS_AT_ONCE = 1 << 22
_SEEN = "The model was trained on most of %s, so these scores are too high. %s"

log = logging.getLogger(__name__)


class Predictor:
    """Without `make_backbone`, the model is a table."""

    def __init__(
        self, make_backbone: "MakeBackbone | None", trained: Trained[Any], config: FinetuneConfig
    ) -> None:
        assert trained.head
        self._make_backbone, self._trained, self._config = make_backbone, trained, config
        self._task, self._head, self._trained_on = trained.head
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
        self,
        given: ExamplesLike,
        decoding: Decoding,
        columns: Mapping[str, Any],
        top: int | None,
        out: Path | None,
        overwrite: bool,
    ) -> Any:
        """The records, or with `out` what was written there."""
        check_ranked(self._task, top)
        if out:
            check_table_path(out, overwrite=overwrite)
        batches = read_batches(
            given, self._wanted(decoding, columns, labelled=False), decoding.encoding
        )
        with contextlib.closing(self._answered(batches, top)) as answered:
            if out:
                return write_predictions(out, self._task, answered, top, overwrite=overwrite)
            return [record for _, records in answered for record in records]

    def score(
        self, given: ExamplesLike, decoding: Decoding, columns: Mapping[str, Any]
    ) -> list[Score]:
        examples = self._labelled(given, decoding, columns)
        if self._held_out(examples):
            log.warning(_SEEN, examples.name, "`errors` takes only its held-out examples.")
        model = self._task_model()
        return model.score(examples, *self._records(model, examples))

    def errors(
        self, given: ExamplesLike, decoding: Decoding, columns: Mapping[str, Any], all_rows: bool
    ) -> ErrorAnalysis:
        check_analysable(self._task)
        examples = self._labelled(given, decoding, columns)
        if (held_out := self._held_out(examples)) and all_rows:
            log.warning(_SEEN, examples.name, "Its confident mistakes are still worth a look.")
        elif held_out:
            log.info(
                "The model was trained on %s, so only the %s examples that it has not seen are "
                "analysed. --all-rows takes the rest too.",
                *(examples.name, f"{len(held_out.items):,}"),
            )
            examples = held_out
        return analyse(self._task, examples, self._records(self._task_model(), examples)[0])

    def _wanted(self, decoding: Decoding, columns: Mapping[str, Any], *, labelled: bool) -> Wanted:
        flags, lenient = ColumnOptions.from_options(columns), decoding.lenient
        wanted = Wanted.by(self._task.name, flags, labelled=labelled, lenient=lenient, located=True)
        return wanted.as_learnt(self._task)

    def _labelled(
        self, given: ExamplesLike, decoding: Decoding, columns: Mapping[str, Any]
    ) -> Examples:
        wanted = self._wanted(decoding, columns, labelled=True)
        check_labels(self._task, examples := read_examples(given, wanted, decoding.encoding))
        return examples

    def _held_out(self, examples: Examples) -> Examples | None:
        return None if self._trained_on is None else unseen_part(examples, self._trained_on)

    def _answered(
        self, batches: Iterator[Batch], top: int | None
    ) -> Generator[tuple[Batch, list[Record]]]:
        """A record for every row. That of an empty one has no answer."""
        name, truncated, done = "", 0, 0
        with Meter("predicting") as meter:
            for batch in batches:
                name, items = batch.examples.name, batch.examples.items
                blank = (model := self._task_model()).spec.blank_record
                is_asked = [blank is None or any(map(str.strip, one.texts)) for one in items]
                asked = Examples(name, list(itertools.compress(items, is_asked)))
                found, cut = self._of_batch(model, asked, is_first=not done)
                answers, truncated = iter(found), truncated + cut
                records = (next(answers) if one else copy.deepcopy(blank or {}) for one in is_asked)
                ids = ({} if one.id is None else {"id": one.id} for one in items)
                yield batch, [id_ | with_top(x, top) for id_, x in zip(ids, records, strict=True)]
                meter.update(done := done + len(items), f"{done:,} rows")
        if truncated:
            model.warn_of_truncated(name, truncated, done)

    def _records(self, model: "TaskModel", examples: Examples) -> tuple[list[Record], int]:
        """Also how many were truncated."""
        records, truncated = list[Record](), 0
        for items in batches_by_size(examples.items, Example.size, _CHARACTERS_AT_ONCE):
            found, cut = self._of_batch(model, examples._replace(items=items), is_first=not records)
            records, truncated = records + found, truncated + cut
        model.warn_of_truncated(examples.name, truncated, len(records))
        return records, truncated

    def _of_batch(
        self, model: "TaskModel", examples: Examples, *, is_first: bool
    ) -> tuple[list[Record], int]:
        encoded = model.encode(examples, warns=False)
        if is_first:
            model.backbone.warn_of_unknown(encoded.inputs.tokens, examples.name)
        if model.backbone.vectors and encoded.instances:
            encoded = model.freeze(encoded)
        return model.predict(self._params, encoded), encoded.truncated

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
