"""Settings for the whole process, which the command may choose and a library may not."""

import atexit
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from jaxemb.files.paths import cache

_TUNABLES, _HUGE_PAGES = "GLIBC_TUNABLES", Path("/sys/kernel/mm/transparent_hugepage/enabled")
_CACHE_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_CACHE_LIMITS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(1 << 29),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
}


def run_alone(main: Callable[[], int]) -> NoReturn:
    """Runs `main` as all that this process does."""
    if sys.argv[1:2] in (["train"], ["finetune"]):
        _start_again_with_huge_pages()
    statuses: list[int] = []
    atexit.register(_skip_teardown, statuses)  # The first to be registered is the last to run.
    gc.set_threshold(200_000, 20, 100)  # Importing and tracing make many objects, and few cycles.
    _keep_compiled_programs()
    statuses.append(main())
    sys.exit(*statuses)


def _start_again_with_huge_pages() -> None:
    """glibc asks for them only if it is told to before the program starts.

    Training reads rows from all over its tables, and small pages make each costly to find.
    """
    with contextlib.suppress(OSError):
        if _TUNABLES not in os.environ and "[madvise]" in _HUGE_PAGES.read_text():
            environment = os.environ | {_TUNABLES: "glibc.malloc.hugetlb=1"}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _skip_teardown(statuses: list[int]) -> None:
    """Freeing JAX's modules object by object takes up to a second."""
    for status in statuses:
        with contextlib.suppress(OSError, ValueError):  # Python's own exit then reports it.
            sys.stdout.flush()
            with contextlib.suppress(OSError):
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
