"""Runs one command. Results go to stdout, and everything else to stderr.

`program` treats the process as its own: it starts it again, and cuts its end short. A library
must not, so that is done here alone.
"""

import argparse
import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from jaxemb import models
from jaxemb.cli import arguments, display
from jaxemb.cli.commands import BY_JOB, COMMANDS, train_for
from jaxemb.distributed import hosts
from jaxemb.errors import (
    TRANSIENT,
    USER_ERROR,
    JaxembError,
    TransientError,
    check_choice,
    is_out_of_memory,
)
from jaxemb.io.paths import cache
from jaxemb.terminal import harmless
from jaxemb.version import __version__

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def program() -> NoReturn:
    if sys.argv[1:2] in (["train"], ["finetune"]) and not {"-h", "--help"} & {*sys.argv}:
        _restart_with_huge_pages()
    statuses: list[int] = []
    atexit.register(_skip_teardown, statuses)  # The first to be registered is the last to run.
    gc.set_threshold(200_000, 20, 100)  # Importing and tracing make many objects, and few cycles.
    _use_compilation_cache()
    statuses.append(main())
    sys.exit(*statuses)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get(hosts.COORDINATOR) and sys.stdout is sys.__stdout__:
        _keep_stdout_for_results()
    try:
        _run(**vars(parse_args(sys.argv[1:] if argv is None else argv)))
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


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    name, *words = argv or ["--help"]
    if name.startswith("-"):
        _overview().parse_args([name, *words])  # It answers --help and --version, or refuses.
    check_choice("command", name, COMMANDS)
    parsed = _parse_train(words) if name == "train" else arguments.parse(COMMANDS[name], words)
    return argparse.Namespace(command=name, **parsed)


def _overview() -> argparse.ArgumentParser:
    lines = ["Train, fine-tune, evaluate and export word and text embeddings."]
    for job, commands in BY_JOB.items():
        lines += ["", f"{job}:", *(f"    {one.name:<13}{one.summary}" for one in commands)]
    parser = arguments.Parser(
        prog="jaxemb",
        usage="jaxemb COMMAND [arguments] [options]",
        description="\n".join(lines),
        epilog="Start with `jaxemb demo`. `jaxemb COMMAND --help` has options and examples.",
    )
    parser.add_argument("--version", action="version", version=f"jaxemb {__version__}")
    parser.add_argument("command", metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def _parse_train(words: list[str]) -> dict[str, Any]:
    """The model decides which flags there are, so it is picked out before they can be parsed."""
    # Scanning the installed packages takes a while, and no other command needs it.
    known = list(models.BUILT_IN) if {*words[:1]} & {*models.BUILT_IN} else models.names()
    if words and not words[0].startswith("-"):
        check_choice("model", words[0], known)
    model = next((word for word in words if word in known), None)
    parsed = arguments.parse(train_for(model, known), words)
    if model and parsed["model"] != model:
        raise JaxembError("Put the model's name first, as in `jaxemb train MODEL CORPUS`.")
    return parsed


def _run(command: str, json: bool, **options: Any) -> None:
    from jaxemb.progress import LineHandler, logging_to  # --help need not wait for tqdm.

    if COMMANDS[command].streams:
        options["stream"] = None if json else display.stream
    with logging_to(LineHandler()):
        data, lines = COMMANDS[command].run(**options)
    if hosts.is_first():
        display.show(data if json else None, lines)


def _keep_stdout_for_results() -> None:
    """Gloo, which joins CPUs, announces each connection on descriptor 1."""
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _fail(message: str, status: int = USER_ERROR) -> int:
    return _leave(status, f"jaxemb: error: {harmless(message)}")


def _leave(status: int, message: str = "") -> int:
    """Processes that fail together say so once. One that fails alone must not wait for the rest."""
    if message and (is_first := hosts.is_first()):
        print(message, file=sys.stderr, flush=True)
    if not hosts.all_have_failed():
        if message and not is_first:
            print(f"Process {hosts.index()}: {message}", file=sys.stderr, flush=True)
        os._exit(status)  # At an ordinary exit, JAX waits for the other processes.
    return status


def _restart_with_huge_pages() -> None:
    """Training reads rows from all over its tables, and small pages make each costly to find.

    glibc asks for huge ones only if it is told to before the program starts.
    """
    with contextlib.suppress(OSError):
        if "GLIBC_TUNABLES" not in os.environ and "[madvise]" in _HUGE_PAGES.read_text():
            environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _skip_teardown(statuses: list[int]) -> None:
    """Freeing JAX's modules object by object takes up to a second, and only `_exit` skips it."""
    for status in statuses:  # There is none if `main` raised.
        with contextlib.suppress(OSError, ValueError):  # Python's own exit then reports it.
            sys.stdout.flush()
            with contextlib.suppress(OSError):
                sys.stderr.flush()
            os._exit(status)


def _use_compilation_cache() -> None:
    """Has JAX reuse what earlier commands compiled, unless the user has a cache of their own."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache() / "compiled")
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(1 << 29))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    # A cache that is damaged or cannot be written costs time and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
