"""Orbax checkpoints: checkpoints/<step>/ holds `params`, `opt_state` and `progress`."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxemb.distributed import hosts
from jaxemb.errors import JaxembError, TransientError, gist
from jaxemb.io.gcs import SECONDS_OF_PATIENCE
from jaxemb.io.reading import read_json_object
from jaxemb.io.writing import PARTIAL_SUFFIX, check_room, write_json
from jaxemb.root_logger import root_logger_spared
from jaxemb.runs.directory import START, Run, checksums_of, first_damaged
from jaxemb.trained import Params

with root_logger_spared():
    import orbax.checkpoint as ocp

_KEEP = 2
# On a disk, Orbax moves an old checkpoint here whole, so neither a kill nor a reader can harm it.
_DROPPED = f".dropped{PARTIAL_SUFFIX}"
_ITEMS = ("params", "opt_state")
_ROWS, _CHECKSUMS = "table_rows", "checksums.json"

# After these, an older checkpoint would be the wrong one to take.
_MAY_PASS = re.compile("(?i)unavailable|deadline_exceeded|attempts failed|timed? ?out")
_NO_DAMAGE = re.compile(
    f"{_MAY_PASS.pattern}|resource_exhausted|unauthenticated|permission.denied|forbidden"
    "|memoryerror|allocate|too many open files|stale file handle"
)
# TensorStore ends a message with [name='value'] or [name[1]='value'], many times over.
_DETAILS = re.compile(r" \[[\w \[\]]+='")

log = logging.getLogger(__name__)
Restored = TypeVar("Restored")
Items = dict[str, Any]  # A tree of arrays for each of _ITEMS.


class _Dropped(Exception):
    """The run's trainer may have removed a checkpoint since it was listed."""


class Writer:
    """Writes a run's checkpoints in the background, one at a time. Every process has one.

    A checkpoint appears whole or not at all. Then the old ones are dropped, but for the best.
    `rows` is the number in each table, if its shards have further ones as padding.
    """

    def __init__(self, run: Run, rows: int | None = None) -> None:
        self.run, self._rows = run, rows
        self._writing: Future[None] | None = None
        self._step, self._best = START, None
        self._held = contextlib.ExitStack()

    def __enter__(self) -> "Writer":
        self._held.enter_context(_quietly())
        self._background = ThreadPoolExecutor(1)
        self._held.callback(self._background.shutdown, wait=False)
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        with self._held:
            if not failure:
                self.wait()
            elif hosts.count() == 1:  # Other processes may be gone, and would be waited for.
                with contextlib.suppress(JaxembError):
                    self.wait()

    def save(self, step: int, state: Items, progress: dict[str, Any]) -> None:
        """Returns once the host has a copy of its part of the global arrays."""
        self.wait()
        is_first = step != START and self._step == START
        self._step, self._best = step, progress.get("best_step")
        hosts.on_first(lambda: self._make_room(state))
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in _items(state)}
        about = progress | ({_ROWS: self._rows} if self._rows else {})
        with _reporting_failure(self.run, step):
            manager = self._open(items)
            arguments = ocp.args.Composite(**items, progress=ocp.args.JsonSave(about))
            manager.save(step, args=arguments, force=True)
        self._writing = self._background.submit(
            self._seal, manager, _folder(self.run, step), is_first
        )

    def _seal(self, manager: Any, folder: Any, is_first: bool) -> None:
        manager.close()
        if isinstance(folder, Path) and hosts.is_first():  # Cloud Storage keeps its own checksums.
            write_json(folder / _CHECKSUMS, checksums_of(folder, sorted(folder.rglob("*"))))
            self.run.remove_checkpoint(_DROPPED)
        if is_first and hosts.is_first():
            self.run.settle()

    def wait(self) -> None:
        """Until any checkpoint that is under way is whole."""
        writing, self._writing = self._writing, None
        if not writing:
            return
        with _reporting_failure(self.run, self._step):
            writing.result()

    def _open(self, names: Iterable[str]) -> Any:
        # Sharing out a replicated array among its devices would compile a slice for each.
        arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        handlers = {
            name: ocp.PyTreeCheckpointHandler(type_handler_registry=types) for name in names
        }
        policies = ocp.checkpoint_managers
        best = policies.CustomSteps([self._best or START])
        kept = policies.AnyPreservationPolicy([policies.LatestN(_KEEP), best])
        patient = ocp.AsyncOptions(timeout_secs=round(2 * SECONDS_OF_PATIENCE))
        return ocp.CheckpointManager(
            _folder(self.run, 0).parent,
            options=ocp.CheckpointManagerOptions(
                create=False,
                lightweight_initialize=True,
                async_options=patient,
                preservation_policy=kept,
                todelete_subdir=_DROPPED,
            ),
            item_handlers=handlers | {"progress": ocp.JsonCheckpointHandler()},
        )

    def _make_room(self, state: Items) -> None:
        run = self.run
        with _reporting_failure(run, self._step):
            _remove_unfinished(run)
            for damaged in (saved for saved in (*run.saved_steps(), START) if saved >= self._step):
                run.remove_checkpoint(str(damaged))
            # The checkpoint vouches for the log up to here.
            run.share(run.metrics, run.tensorboard)
            if isinstance(run.checkpoints, Path):
                run.checkpoints.mkdir(exist_ok=True)
                # A write that fails inside TensorStore makes its threads print tracebacks.
                check_room(run.checkpoints, sum(leaf.nbytes for leaf in jax.tree.leaves(state)))


@contextlib.contextmanager
def _reporting_failure(run: Run, step: int) -> Iterator[None]:
    try:
        yield
    except JaxembError:
        raise
    except (OSError, ValueError) as error:
        if hosts.count() == 1 and isinstance(run.checkpoints, Path):  # To free the disk.
            with contextlib.suppress(JaxembError):
                _remove_unfinished(run)
        cause = _cause(error, folder := _folder(run, step))
        raise _kind(cause)(
            f"Cannot write the checkpoint {folder}: {cause}. Earlier "
            "checkpoints are intact. Mend that, and the same command resumes."
        ) from None


def _kind(cause: str) -> type[JaxembError]:
    return TransientError if _MAY_PASS.search(cause) else JaxembError


def restore(
    run: Run, shapes: Items, rows: int | None = None
) -> tuple[Items, dict[str, Any]] | None:
    """The newest state that every process can read, placed as `shapes` say, with its progress.

    `rows` is as for a Writer. The padding that is stored need not be the padding that is wanted.
    """

    def read(folder: Path) -> tuple[Items, dict[str, Any]]:
        progress = _read_progress(folder)
        _verify(folder, *_ITEMS)
        strict = not (progress.pop(_ROWS, None) or rows)
        items = {
            name: ocp.args.StandardRestore(tree, strict=strict) for name, tree in _items(shapes)
        }
        with _checkpointer() as checkpointer:
            restored = checkpointer.restore(folder, ocp.args.Composite(**items))
        return shapes | {name: restored[name] for name in items}, progress

    steps = hosts.gather(hosts.on_first(run.saved_steps))[0]
    return _newest(run, steps, read, agree=hosts.gather)


def restore_params(run: Run, step: int | None = None) -> Params | None:
    """The parameters alone, as NumPy arrays. `step` defaults to the best, or else the newest."""

    def read(folder: Path) -> Params:
        _verify(folder, "params")
        with _checkpointer(ocp.PyTreeCheckpointHandler) as checkpointer:
            stored = checkpointer.metadata(folder / "params").item_metadata.tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored)
            params = checkpointer.restore(folder / "params", restore_args=as_numpy)
        rows = _read_progress(folder).get(_ROWS)
        return jax.tree.map(lambda table: table[:rows], params) if rows else params

    def best_of(about: dict[str, Any], newest: int) -> int:
        return newest if about.get("best_step") is None else about["best_step"]

    def best_step(folder: Path) -> int:
        return best_of(_read_progress(folder), int(folder.name))

    while True:
        with contextlib.suppress(_Dropped):
            steps = listed = run.saved_steps()
            if not steps:
                return None
            if result := step is None and run.result():  # No other has the final weights.
                return _newest(run, [best_of(result["summary"], steps[0])], read, listed=listed)
            first = _newest(run, steps, best_step, listed=listed) if step is None else step
            assert first is not None
            steps = [first, *(other for other in steps if other != first)]
            return _newest(run, steps, read, listed=listed)


def trained_params(run: Run, command: str) -> Params:
    """Like `restore_params`, for a run that must have them. `command` is the one that made it."""
    if (params := restore_params(run)) is None:
        remedy = "with --overwrite" if run.result() else "to resume"
        raise JaxembError(f"{run} has no checkpoint. Run its {command} command {remedy}.")
    return params


def _verify(folder: Any, *items: str) -> None:
    if isinstance(folder, Path) and (folder / _CHECKSUMS).exists():
        stored = read_json_object(folder / _CHECKSUMS)
        files = (file for item in items for file in (folder / item).rglob("*"))
        if name := first_damaged(folder, stored, files):
            raise ValueError(f"{name} fails its checksum")


def _read_progress(folder: Any) -> dict[str, Any]:
    _verify(folder, "progress")
    with _checkpointer(ocp.JsonCheckpointHandler) as checkpointer:
        return checkpointer.restore(folder / "progress")


def _newest(
    run: Run,
    steps: list[int],
    read: Callable[[Path], Restored],
    agree: Callable[[str | None], list[str | None]] = lambda fault: [fault],
    listed: list[int] | None = None,
) -> Restored | None:
    """`listed` has the steps that a reader saw, while the run may still be training."""
    for step in steps:
        try:
            _check_self_contained(_folder(run, step))
            restored, fault = read(_folder(run, step)), None
        except Exception as error:  # Orbax reports damage with several types, Exception included.
            restored, fault = None, _cause(error, _folder(run, step))
        if fault := next(filter(None, agree(fault)), None):
            if _NO_DAMAGE.search(fault):
                raise _kind(fault)(f"Cannot read {_folder(run, step)} just now: {fault}.")
            if listed and run.saved_steps() != listed:
                raise _Dropped
            log.warning("The checkpoint %s is damaged (%s).", _folder(run, step), fault)
            continue
        if step != steps[0]:
            log.warning("The checkpoint of step %s is used instead.", f"{step:,}")
        return restored
    if steps and run.result():
        raise JaxembError(
            f"The final weights of {run} are damaged ({fault}). Restore {_folder(run, steps[0])} "
            "from a copy, or train again with --overwrite."
        )
    if steps:
        raise JaxembError(
            f"No checkpoint in {run} can be read ({fault}). To train from the start, delete "
            f"{run.checkpoints}."
        )
    return None


def _check_self_contained(folder: Any) -> None:
    """Ours are OCDBT stores. In Orbax's other layout, an array's name is a path to anywhere."""
    for item in (folder / name for name in _ITEMS):
        if item.exists() and not (
            (item / "manifest.ocdbt").exists()
            and json.loads((item / "_METADATA").read_text())["use_ocdbt"] is True
        ):
            raise ValueError(f"{item.name} is not an OCDBT store")


def _items(state: Items) -> list[tuple[str, Any]]:
    # Orbax refuses an empty tree, which is what plain SGD has for a state.
    return [(name, tree) for name, tree in state.items() if jax.tree.leaves(tree)]


@contextlib.contextmanager
def _checkpointer(handler: Any = None) -> Iterator[Any]:
    """One to read with, which waits for no other process."""
    options = ocp.options.MultiprocessingOptions()
    if hosts.count() > 1:
        options = ocp.options.MultiprocessingOptions(hosts.index(), {hosts.index()})
    make = handler or ocp.CompositeCheckpointHandler
    with _quietly(), ocp.Checkpointer(make(), multiprocessing_options=options) as checkpointer:
        yield checkpointer


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Orbax logs each failure with a traceback before raising it. Our own message is enough."""
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with root_logger_spared():
            yield
    finally:
        logger.disabled = was_disabled


def _folder(run: Run, step: int) -> Any:
    folder = run.checkpoints / str(step)
    return folder.absolute() if isinstance(folder, Path) else folder  # As Orbax demands.


def _remove_unfinished(run: Run) -> None:
    whole = {*map(str, (START, *run.saved_steps()))}
    for name in {*run.checkpoint_names()} - whole:
        if name.isdecimal() or ".orbax-checkpoint-tmp" in name or name.endswith(PARTIAL_SUFFIX):
            run.remove_checkpoint(name)


def _cause(error: BaseException, folder: Any) -> str:
    """A few words in place of TensorStore's page of detail."""
    while error.__cause__:  # Orbax gives every failure to read an array the same words.
        error = error.__cause__
    if code := re.search(r"os_error_code='?(\d+)", str(error)):
        return os.strerror(int(code[1]))
    # Without the folder, so that a word in the run's name cannot pass for a cause.
    said = _DETAILS.split(str(error).replace(str(folder), folder.name))[0]
    return getattr(error, "strerror", None) or gist(said).rstrip(".") or type(error).__name__
