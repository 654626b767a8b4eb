"""Running means, metrics.jsonl, and the same for TensorBoard."""

import contextlib
import importlib.util
import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from jaxemb.io.writing import reporting_write_errors
from jaxemb.progress import Meter, abbreviate
from jaxemb.training.learner import Job, Sums, loss_terms

_LOG_LINES = 200

# Each measure's [total, count] in float64. In float32 a total stops growing near 2^24 additions.
Totals = dict[str, list[float]]
Means = dict[str, Any]  # Floats, or None.


_SECTIONS = {"step": "train", "epoch": "epoch", "valid": "valid"}


_NOT_DRAWN = ("kind", "step", "epoch", "seconds")


log = logging.getLogger(__name__)


def add_sums(totals: Totals, sums: Sums) -> None:
    for name, (total, count) in sums.items():
        before = totals.get(name, [0.0, 0.0])
        totals[name] = [before[0] + float(total), before[1] + float(count)]


def means_of(totals: Totals) -> Means:
    """The loss comes first. It is None if there was nothing to learn from."""
    means = {name: total / count if count else None for name, (total, count) in totals.items()}
    terms = [mean for name in loss_terms(totals) if (mean := means[name]) is not None]
    return {"loss": sum(terms) if terms else None} | means


@dataclass
class Progress:
    """How far a run has come. It is saved with each checkpoint, so that logs resume exactly too."""

    step: int = 0
    seconds: float = 0.0
    loss: float | None = None  # The mean over the latest epoch that had anything to learn from.
    recent_loss: float | None = None  # That of the log's last line.
    epoch_totals: Totals = field(default_factory=dict)
    recent_totals: Totals = field(default_factory=dict)
    log_bytes: int = 0
    best_step: int | None = None  # Where the held-out result was best, if there is one.
    best_loss: float | None = None
    best_means: Means = field(default_factory=dict)  # Any other measures at that step.
    scorings_since_best: int = 0
    before: Means | None = None  # The held-out result at step 0, if that was measured.

    def consider(self, step: int, means: Means, goal: str | None) -> bool:
        """Whether a step's held-out result is the best so far, which it then remembers."""
        if self.best_step is None:
            is_best = improved = True
        elif goal:  # A task's score may stand still while the model learns, so the later one wins.
            now, before = _or_lowest(means[goal]), _or_lowest(self.best_means[goal])
            is_best, improved = now >= before, now > before
        else:
            is_best = improved = means["loss"] < self.best_loss
        self.scorings_since_best = 0 if improved else self.scorings_since_best + 1
        if is_best:
            self.best_step, self.best_loss = step, means.get("loss")
            self.best_means = {name: mean for name, mean in means.items() if name != "loss"}
        return is_best


def crosses(steps: range, interval: int) -> bool:
    """Whether taking `steps` reaches a new multiple of `interval`."""
    return steps.stop // interval > steps.start // interval


class Recorder:
    """Folds each call's sums into the progress, the meter, and the log if it has a `path`."""

    def __init__(
        self,
        job: Job,
        path: Path | None,
        progress: Progress,
        meter: Meter,
        tensorboard: Path | None,
    ) -> None:
        self._job, self._path, self._progress, self._meter = job, path, progress, meter
        self._origin = time.monotonic() - progress.seconds
        self._writer = None
        if tensorboard and importlib.util.find_spec("tensorboard"):
            self._writer = TensorBoardWriter(tensorboard, progress.step + 1)
        elif tensorboard:
            log.warning("Nothing is written for TensorBoard, which is not installed.")
        if path:
            with reporting_write_errors(path):  # Drop what was logged after the checkpoint.
                path.touch()
                progress.log_bytes = min(progress.log_bytes, path.stat().st_size)
                os.truncate(path, progress.log_bytes)

    def record(self, steps: range, sums: Sums) -> None:
        job, progress = self._job, self._progress
        progress.step, progress.seconds = steps.stop, time.monotonic() - self._origin
        add_sums(progress.recent_totals, sums)
        add_sums(progress.epoch_totals, sums)
        epoch = steps.start // job.batches.steps_per_epoch + 1
        rate = job.batches.tokens_per_step * progress.step / progress.seconds
        place = {"step": progress.step, "epoch": epoch}
        speed = {"seconds": round(progress.seconds, 3), "tokens_per_second": round(rate)}
        recent, whole = means_of(progress.recent_totals), means_of(progress.epoch_totals)
        progress.loss = progress.loss if whole["loss"] is None else whole["loss"]
        self._meter.update(progress.step, _describe(recent["loss"], rate))

        last = steps.stop == job.steps
        if last or crosses(steps, math.ceil(job.steps / _LOG_LINES)):
            self._write({"kind": "step"} | place, recent, speed)
            progress.recent_loss, progress.recent_totals = recent["loss"], {}
        if last or crosses(steps, job.batches.steps_per_epoch):
            self._write({"kind": "epoch"} | place, whole, speed)
            progress.epoch_totals = {}
            epochs = math.ceil(job.steps / job.batches.steps_per_epoch)
            if last or epoch % math.ceil(epochs / 10) == 0:
                said = _describe(whole["loss"], rate) + _others(whole)
                self._meter.say(f"epoch {epoch}/{epochs}: {said}")

    def record_held_out(
        self, means: Means, *, goal: str | None, has_perplexity: bool, prefers_last: bool
    ) -> None:
        progress, loss, is_best = self._progress, means.get("loss"), False
        if not progress.step:
            progress.before = means
        if not prefers_last:
            is_best = progress.consider(progress.step, means, goal)
        elif progress.step == self._job.steps:
            if progress.before:
                progress.consider(0, progress.before, goal)
            progress.consider(progress.step, means, goal)
        progress.seconds = time.monotonic() - self._origin
        epoch = math.ceil(progress.step / self._job.batches.steps_per_epoch)
        place = {"kind": "valid", "step": progress.step, "epoch": epoch}
        self._write(place, means, {"seconds": round(progress.seconds, 3)})
        result = ""
        if loss is not None:
            result = f"loss {loss:.4f}"
            result += f", perplexity {perplexity(loss):.1f}" * has_perplexity
        note = " (best)" * is_best if progress.step else " (before training)"
        result = (result + _others(means)).removeprefix(", ")
        self._meter.say(f"step {progress.step:,}: validation {result}{note}")

    def _write(self, place: dict[str, Any], means: dict[str, Any], speed: dict[str, Any]) -> None:
        if not self._path or means.get("loss", 0) is None:  # Such steps were all padding.
            return
        line = (json.dumps(place | means | speed) + "\n").encode()
        with reporting_write_errors(self._path), self._path.open("ab") as file:
            file.write(line)
        self._progress.log_bytes += len(line)
        if self._writer:
            self._writer.add(place | means | speed)


def perplexity(loss: float) -> float:
    """exp(loss), held below the largest float so that it is always a JSON number."""
    return math.exp(min(loss, 700))


def _or_lowest(score: float | None) -> float:
    return -math.inf if score is None else score


def _others(means: Means) -> str:
    shown = {name: mean for name, mean in means.items() if name != "loss" and mean is not None}
    return "".join(f", {name.replace('_', ' ')} {mean:.3f}" for name, mean in shown.items())


def _describe(loss: float | None, rate: float) -> str:
    return f"loss {'-' if loss is None else f'{loss:.4f}'}, {abbreviate(rate)} tokens/s"


class TensorBoardWriter:
    """A new file in `folder`. TensorBoard drops what earlier ones have from `first_step` on.

    tensorboardX and TensorBoard's own writer import PyTorch or TensorFlow, which takes seconds.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.jaxemb"
        self._append(file_version="brain.Event:2")
        self._append(step=first_step, session_log={"status": "START"})

    def add(self, record: Mapping[str, Any]) -> None:
        """A line of metrics.jsonl."""
        values = [
            {"tag": f"{_SECTIONS[record['kind']]}/{name}", "simple_value": value}
            for name, value in record.items()
            if name not in _NOT_DRAWN and value is not None
        ]
        self._append(step=record["step"], summary={"value": values})

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with reporting_write_errors(self._path):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


@contextlib.contextmanager
def tracing(folder: Path) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python's calls would swamp the devices' work.
    with jax.profiler.trace(folder, profiler_options=options):
        yield
