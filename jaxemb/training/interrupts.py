"""Holds back Ctrl-C and SIGTERM until the loop has saved its work."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Yields a test for whether a stop was asked for, and delivers the signal on leaving.

    A second signal is not held back.
    """
    received: list[int] = []
    # Only the main thread may handle signals, and one that was being ignored stays so.
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if on_main_thread and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, note)
    try:
        yield lambda: bool(received)
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # The program's own handler returned, but the work is unfinished.
