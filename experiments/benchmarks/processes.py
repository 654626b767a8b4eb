"""Measures whole processes, as a user waits for them, and calls within this one."""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Command(NamedTuple):
    words: Sequence[object]
    stdin: Path | None = None
    stdout: Path | None = None


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def flags(options: dict[str, Any]) -> list[object]:
    """As the C tools take them, with one dash."""
    return [word for name, value in options.items() for word in (f"-{name}", value)]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def seconds_for(work: Callable[[], Any], calls: int = 5) -> float:
    """The median of some calls in this process, after one that may compile."""
    work()
    return statistics.median(timeit.repeat(work, number=1, repeat=calls))


def measure(commands: Sequence[Command], compiled: Path | None = None) -> Cost:
    """Runs the commands in turn. Their times add up, and the peak is the largest resident size.

    JAX starts with nothing compiled, unless the folder `compiled` has something.
    """
    with tempfile.TemporaryDirectory() as empty:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": str(compiled or empty),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        }
        return _run(commands, os.environ | cache)


def _run(commands: Sequence[Command], environment: dict[str, str]) -> Cost:
    start, cpu_seconds, peak = time.perf_counter(), 0.0, 0
    for command in commands:
        words = list(map(str, command.words))
        null = Path(os.devnull)
        with (
            (command.stdin or null).open("rb") as stdin,
            (command.stdout or null).open("wb") as out,
        ):
            process = subprocess.Popen(words, stdin=stdin, stdout=out, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"Failed with status {process.returncode}: {shlex.join(words)}")
        cpu_seconds += usage.ru_utime + usage.ru_stime
        peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    return Cost(time.perf_counter() - start, cpu_seconds, peak)
