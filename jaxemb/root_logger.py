"""Keeps the root logger for the user's program to set up."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def root_logger_spared() -> Iterator[None]:
    """Stops Orbax and TFDS from giving a bare root logger a handler, by lending it the fallback.

    A handler that stayed would make the program's own `logging.basicConfig` do nothing.
    """
    if lent := not logging.root.handlers and logging.lastResort:
        logging.root.addHandler(lent)
    try:
        yield
    finally:
        if lent:
            logging.root.removeHandler(lent)
