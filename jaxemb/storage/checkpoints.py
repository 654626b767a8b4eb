"""Orbax checkpoints: checkpoints/<step>/ holds `params`, `opt_state` and `progress`."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxemb.contracts import Params, State
from jaxemb.errors import JaxembError
from jaxemb.files.writing import check_room
from jaxemb.storage.run import Run

_KEEP = 2

log = logging.getLogger(__name__)
Restored = TypeVar("Restored")


def save(run: Run, step: int, state: State, progress: dict[str, Any], best: int | None) -> None:
    """Writes a checkpoint under a temporary name and renames it, then drops old ones but `best`."""
    items = {name: ocp.args.StandardSave(tree) for name, tree in _items(jax.device_get(state))}
    folder = _folder(run, step)
    _remove_unfinished(run)
    try:
        run.checkpoints.mkdir(exist_ok=True)
        # A write that fails inside TensorStore makes its threads print tracebacks.
        check_room(run.checkpoints, sum(leaf.nbytes for leaf in jax.tree.leaves(state)))
        with _checkpointer() as checkpointer:
            arguments = ocp.args.Composite(**items, progress=ocp.args.JsonSave(progress))
            checkpointer.save(folder, arguments, force=True)  # A damaged one may be in the way.
    except (OSError, ValueError) as error:
        _remove_unfinished(run)
        raise JaxembError(
            f"Cannot write the checkpoint {folder}: {_cause(error)}. Earlier checkpoints are "
            "intact. Mend that, and the same command carries on."
        ) from None
    for old in [saved for saved in run.saved_steps() if saved <= step][_KEEP:]:
        if old != best:
            shutil.rmtree(_folder(run, old), ignore_errors=True)


def restore(run: Run, shapes: State) -> tuple[State, dict[str, Any]] | None:
    """The newest state that can be read, as NumPy arrays, with its progress."""

    def read(folder: Path) -> tuple[State, dict[str, Any]]:
        items = {name: _as_numpy(tree) for name, tree in _items(shapes)}
        with _checkpointer() as checkpointer:
            arguments = ocp.args.Composite(**items, progress=ocp.args.JsonRestore())
            restored = checkpointer.restore(folder, arguments)
        return shapes._replace(**{name: restored[name] for name in items}), restored["progress"]

    return _newest(run, read)


def restore_params(run: Run, step: int | None = None) -> Params | None:
    """The parameters alone, as NumPy arrays. `step` defaults to the best, or else the newest."""

    def read(folder: Path) -> Params:
        with _checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            return checkpointer.restore(folder / "params")

    def best_step(folder: Path) -> int:
        with _checkpointer(ocp.JsonCheckpointHandler()) as checkpointer:
            return checkpointer.restore(folder / "progress").get("best_step") or int(folder.name)

    return _newest(run, read, first=step or _newest(run, best_step))


def _newest(
    run: Run, read: Callable[[Path], Restored], first: int | None = None
) -> Restored | None:
    steps = run.saved_steps()
    if steps and first:
        steps = [first, *(step for step in steps if step != first)]
    for step in steps:
        try:
            restored = read(_folder(run, step))
        except Exception as error:  # Orbax reports damage with several types, Exception included.
            log.warning("The checkpoint %s is damaged (%s).", _folder(run, step), _cause(error))
            continue
        if step != steps[0]:
            log.warning("The checkpoint of step %s is used instead.", f"{step:,}")
        return restored
    if steps:
        raise JaxembError(f"No checkpoint in {run.path} can be read. Delete them to train again.")
    return None


def _items(state: State) -> list[tuple[str, Any]]:
    # Orbax refuses an empty tree, which is what plain SGD has for a state.
    return [(name, tree) for name, tree in state._asdict().items() if jax.tree.leaves(tree)]


def _as_numpy(shapes: Any) -> Any:
    blanks = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    return ocp.args.StandardRestore(blanks)


@contextlib.contextmanager
def _checkpointer(handler: Any = None) -> Iterator[Any]:
    """Orbax logs each failure with a traceback before raising it. Our own message is enough."""
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with ocp.Checkpointer(handler or ocp.CompositeCheckpointHandler()) as checkpointer:
            yield checkpointer
    finally:
        logger.disabled = was_disabled


def _folder(run: Run, step: int) -> Path:
    return run.checkpoints.absolute() / str(step)  # Orbax takes absolute paths only.


def _remove_unfinished(run: Run) -> None:
    for folder in run.checkpoints.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(folder, ignore_errors=True)


def _cause(error: BaseException) -> str:
    """A few words in place of TensorStore's page of detail."""
    if code := re.search(r"os_error_code='?(\d+)", str(error)):
        return os.strerror(int(code[1]))
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:120]
