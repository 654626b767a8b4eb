"""Holds back Ctrl-C, SIGTERM and SIGHUP until the loop has saved its work."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jaxemb.distributed import hosts

_ANSWER = "Stopping once this step is done and saved. Ctrl-C again stops at once."


@contextlib.contextmanager
def deferred_interrupts(
    say: Callable[[str], None] = lambda line: None,
) -> Iterator[Callable[[], bool]]:
    """Yields a test for whether any process was asked to stop, and delivers that on leaving.

    The same signal is not held back again, but SIGHUP always is: systemd sends it straight after
    SIGTERM. Every process makes each test.
    """
    received: list[int] = []
    # Only the main thread may handle signals, and one that was being ignored stays so.
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous: dict[int, Any] = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if on_main_thread and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if number != signal.SIGHUP:
            signal.signal(number, previous[number])
        if number == signal.SIGINT:  # In a thread, since this may have interrupted a write.
            threading.Thread(target=say, args=[_ANSWER], daemon=True).start()

    def asked() -> bool:
        # A signal that comes meanwhile is for the next test, or this process would stop alone.
        agreed = [*filter(None, hosts.gather(received[0] if received else None))]
        received.extend(agreed)
        return bool(agreed)

    for number in previous:
        signal.signal(number, note)
    try:
        yield asked
    finally:
        restore()
    if asked():
        number = min(received, key=signal.SIGHUP.__eq__)  # Python hears a pending SIGHUP first.
        if signal.getsignal(number) == signal.SIG_DFL:
            hosts.disconnect()
        signal.raise_signal(number)
        raise KeyboardInterrupt  # The program's own handler returned, but the work is unfinished.
