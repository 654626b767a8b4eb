"""Progress and notices on stderr: a bar on a terminal or in a notebook, or else plain lines."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import ClassVar, ParamSpec, TypeVar

from tqdm import tqdm

from jaxemb.distributed import hosts
from jaxemb.terminal import harmless

_SECONDS_BETWEEN_LINES = 10
_NOTEBOOK_COLUMNS = 100

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Meter:
    """Shows work done out of `total`, or just counts it where the total is unknown.

    There is one bar at a time. A meter inside another reports at the end of the outer one's line.
    """

    _drawn: ClassVar["Meter | None"] = None

    def __init__(
        self, label: str, *, total: int | None = None, done: int = 0, visible: bool = True
    ) -> None:
        self._label, self._total, self._first, self._detail = label, total, done, ""
        self._start = self._last_line = time.monotonic()
        in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        can_draw = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._visible = visible and hosts.is_first()
        self._plain = self._visible and not can_draw
        self._outer = Meter._drawn if self._visible else None
        layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            bar_format=layout if total else "{desc}{postfix}",
            disable=not (self._visible and can_draw) or self._outer is not None,
            ncols=_NOTEBOOK_COLUMNS if in_notebook else None,
            dynamic_ncols=not in_notebook,
            leave=False,
            miniters=0,  # The detail can change while the count does not.
            smoothing=0.05,
        )

    def update(self, done: int, detail: str) -> None:
        if outer := self._outer:
            part = f"{self._label} {done / self._total:.0%}" if self._total else detail
            outer._draw(outer._bar.n, ", ".join(filter(None, [outer._detail, part])))
            return
        self._detail = detail
        self._draw(done, detail)
        now = time.monotonic()
        if not self._plain or now - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        self._last_line = now
        if self._total:
            left = tqdm.format_interval(
                (now - self._start) * (self._total - done) / (done - self._first)
            )
            detail = f"{done / self._total:.0%}, {left} left, {detail}"
        self.say(f"{self._label}: {detail}")

    def _draw(self, done: int, detail: str) -> None:
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(done - self._bar.n)

    def say(self, line: str) -> None:
        """Writes a line that stays, above the bar."""
        if self._visible:
            _write(line)

    def __enter__(self) -> "Meter":
        if not self._bar.disable:
            Meter._drawn = self
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if Meter._drawn is self:
            Meter._drawn = None
        if self._outer:
            self._outer._draw(self._outer._bar.n, self._outer._detail)
        self._bar.close()


class LineHandler(logging.Handler):
    """Writes each message on a line of its own, above any bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "jaxemb: warning: " if record.levelno >= logging.WARNING else ""
        _write(prefix + harmless(record.getMessage()))


class _Notices(LineHandler):
    """Warnings still go to the program's own handlers, if it has any, and then only to those."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING and {*logging.root.handlers} - {logging.lastResort}:
            with tqdm.external_write_mode(file=sys.stderr):
                logging.root.handle(record)
        else:
            super().emit(record)


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Sends jaxemb's notices and warnings to `handler`, and not on to the root logger.

    A handler there would repeat each line.
    """
    logger = logging.getLogger("jaxemb")
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
        if logger.level == logging.INFO:  # Or else it was silenced meanwhile, as on a later host.
            logger.setLevel(level)


def with_notices(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Shows what is logged at INFO along with a function's progress, as its command does.

    It leaves alone a program that has chosen a level of logging, or given jaxemb a handler.
    """

    @functools.wraps(function)
    def noticed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        logger = logging.getLogger("jaxemb")
        is_set_up = logger.handlers or logger.level or logging.root.level != logging.WARNING
        if is_set_up or not kwargs.get("progress", True):
            return function(*args, **kwargs)
        with logging_to(_Notices()):
            return function(*args, **kwargs)

    return noticed


def abbreviate(number: float) -> str:
    """17.0M for 16,969,171."""
    return tqdm.format_sizeof(number)


def _write(line: str) -> None:
    with contextlib.suppress(OSError):  # The work matters more than news of it.
        if sys.stderr is not None:
            tqdm.write(line, file=sys.stderr)
