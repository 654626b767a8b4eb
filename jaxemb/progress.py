"""Progress on stderr: a bar on a terminal, and an occasional plain line anywhere else."""

import contextlib
import sys
import time
from types import TracebackType

from tqdm import tqdm

from jaxemb.distributed import hosts

_SECONDS_BETWEEN_LINES = 10


class Meter:
    """Shows work done out of `total`, or just counts it where the total is unknown."""

    def __init__(
        self, label: str, *, total: int | None = None, done: int = 0, visible: bool = True
    ) -> None:
        self._label, self._total, self._first = label, total, done
        self._start = self._last_line = time.monotonic()
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        visible = visible and hosts.is_first()
        self._plain = visible and not on_terminal
        layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
        self._bar = tqdm(
            desc=label,
            total=total,
            initial=done,
            bar_format=layout if total else "{desc}{postfix}",
            disable=not (visible and on_terminal),
            dynamic_ncols=True,
            leave=False,
            smoothing=0.05,
        )

    def update(self, done: int, detail: str) -> None:
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(done - self._bar.n)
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

    def say(self, line: str) -> None:
        """Writes a line that stays, above the bar."""
        if self._plain or not self._bar.disable:
            with contextlib.suppress(OSError):  # The work matters more than news of it.
                tqdm.write(line, file=sys.stderr)

    def __enter__(self) -> "Meter":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._bar.close()


def abbreviate(number: float) -> str:
    """17.0M for 16,969,171."""
    return tqdm.format_sizeof(number)
