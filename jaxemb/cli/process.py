"""Settings for the whole process, which the command may choose and a library may not."""

import atexit
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn

from jaxemb.files.paths import cache

_CACHE_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_CACHE_LIMITS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(1 << 29),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
}


def run_alone(main: Callable[[], int]) -> NoReturn:
    """Runs `main` as all that this process does."""
    statuses: list[int] = []
    atexit.register(_skip_teardown, statuses)  # The first to be registered is the last to run.
    gc.set_threshold(200_000, 20, 100)  # Importing and tracing make many objects, and few cycles.
    _keep_compiled_programs()
    statuses.append(main())
    sys.exit(*statuses)


def _skip_teardown(statuses: list[int]) -> None:
    """Freeing JAX's modules object by object takes up to a second."""
    for status in statuses:
        with contextlib.suppress(OSError, ValueError):  # Python's own exit then reports it.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)


def _keep_compiled_programs() -> None:
    """Has JAX reuse what earlier commands compiled, unless the user has a cache of their own."""
    if _CACHE_FOLDER in os.environ:
        return
    os.environ[_CACHE_FOLDER] = str(cache() / "compiled")
    for name, value in _CACHE_LIMITS.items():
        os.environ.setdefault(name, value)
    # A cache that is damaged or cannot be written costs time and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
