"""Runs one verb. Results go to stdout, and everything else to stderr."""

import atexit
import contextlib
import gc
import io
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from jaxemb.cli import arguments, display
from jaxemb.cli.commands import COMMANDS
from jaxemb.distributed import hosts
from jaxemb.errors import TRANSIENT, USER_ERROR, JaxembError, TransientError, is_out_of_memory
from jaxemb.io.paths import cache


def program() -> NoReturn:
    run_alone(main)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get(hosts.COORDINATOR) and sys.stdout is sys.__stdout__:
        _keep_stdout_for_results()
    try:
        args = arguments.parse(sys.argv[1:] if argv is None else argv)
        with _logging_to_stderr():
            data, lines = COMMANDS[args.verb](args)
        if hosts.is_first():
            _print(data if args.json else None, lines)
    except display.ReaderLeft:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TransientError, ConnectionError) as error:
        return _fail(str(error), TRANSIENT)
    except (JaxembError, OSError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _leave(128 + signal.SIGINT)
    except Exception as error:
        if is_out_of_memory(error):
            return _fail("Out of memory. Try a smaller model, batch, vocabulary or input.")
        if hosts.count() == 1:
            raise
        return _leave(1, traceback.format_exc())
    return 0


def _keep_stdout_for_results() -> None:
    """Gloo, which joins CPUs, announces each connection on descriptor 1."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _print(data: object, lines: list[str]) -> None:
    if data is None:
        display.write("\n".join(map(display.harmless, lines)) + "\n")
    else:
        utf8 = (sys.stdout.encoding or "").lower().replace("-", "") == "utf8"
        display.write(json.dumps(data, ensure_ascii=not utf8, allow_nan=False) + "\n")


def _fail(message: str, status: int = USER_ERROR) -> int:
    return _leave(status, f"jaxemb: error: {display.harmless(message)}")


def _leave(status: int, message: str = "") -> int:
    """Processes that fail together say so once. One that fails alone must not wait for the rest."""
    if message and (is_first := hosts.is_first()):
        print(message, file=sys.stderr, flush=True)
    if not hosts.all_have_failed():
        if message and not is_first:
            print(f"Process {hosts.index()}: {message}", file=sys.stderr, flush=True)
        os._exit(status)
    return status


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "jaxemb: warning: " if record.levelno >= logging.WARNING else ""
        return prefix + display.harmless(record.getMessage())


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("jaxemb"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Orbax gives the root logger a handler, which would repeat each line.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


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
