"""Runs several processes on this machine, and starts them all again when one dies."""

import contextlib
import importlib.metadata
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from jaxemb.cluster.launch import LINES_OF_A_CRASH, Launch, Report, last_error
from jaxemb.distributed import hosts
from jaxemb.errors import TRANSIENT, USER_ERROR, JaxembError, plural

VISIBLE = "CUDA_VISIBLE_DEVICES"

_SECONDS_BETWEEN_LOOKS = 0.05
# Its input ends when the launcher does, even by SIGKILL, which no handler would see.
_GUARD = ["/bin/sh", "-c", 'while read -r pid; do all="$all -$pid"; done; kill -s KILL -- $all']

Environment = dict[str, str]

log = logging.getLogger(__name__)


class _Child(subprocess.Popen[bytes]):
    """It has a session of its own, or Ctrl-C would reach it twice, and the second does not save."""

    def __init__(self, command: list[str], env: Environment, stem: Path) -> None:
        self.out, self._err, self._read = stem.with_suffix(".out"), stem.with_suffix(".err"), 0
        with self.out.open("wb") as out, self._err.open("wb") as err:
            super().__init__(
                command, env=env, stdin=DEVNULL, stdout=out, stderr=err, start_new_session=True
            )

    def new_lines(self) -> list[str]:
        """The whole lines of stderr since the last call."""
        with self._err.open("rb") as file:
            file.seek(self._read)
            whole, end, _ = file.read().rpartition(b"\n")
        self._read += len(whole + end)
        return whole.decode(errors="backslashreplace").splitlines()


class _Death(NamedTuple):
    process: int
    status: int

    def __str__(self) -> str:
        how = f"signal {-self.status}" if self.status < 0 else f"status {self.status}"
        return f"Process {self.process} ended with {how}"


def run(launch: Launch) -> Report:
    options = launch.options
    if options.action != "start":
        raise JaxembError(
            f"--action {options.action} is for a TPU or Slurm. A local run stays in the "
            "foreground, and Ctrl-C saves and stops it."
        )
    shares, command = card_shares(options.processes), launch.command()
    if launch.dry_run:
        settings = ([f"{k}={v}" for k, v in own.items()] for own in _environments(shares))
        launch.commands += [["env"] * bool(words) + words + command for words in settings]
        note = "These run side by side, and each start takes a port that is free then."
        return {"notes": [note] * (options.processes > 1)}
    with _noting_signals() as signals:
        for restarts in range(options.restarts + 1):
            outcome = _attempt(command, _environments(shares), signals)
            if not isinstance(outcome, _Death):
                report = {"state": "finished", "started": True, "restarts": restarts}
                return report | {"result": json.loads(outcome)}
            if signals:
                break
            if restarts < options.restarts:
                log.warning("%s. All start again from the last checkpoint.", outcome)
    if signals:
        signal.raise_signal(signals[0])
        raise KeyboardInterrupt  # The program's own handler returned, but the work is unfinished.
    raise JaxembError(
        f"{outcome}, after {plural(options.restarts, 'restart')}. Mend the cause or raise "
        "--restarts. The same command resumes from the last checkpoint."
    )


def card_shares(processes: int) -> list[Environment]:
    """For each process, the environment that leaves it its own cards."""
    if processes == 1 or not (cards := _cards()):
        return [{}] * processes
    each, spare = divmod(len(cards), processes)
    if not each:
        raise JaxembError(
            f"--processes is {processes}, with only {plural(len(cards), 'GPU')} to share. "
            "Lower it, or set JAX_PLATFORMS=cpu. One process can drive all the GPUs."
        )
    if spare:
        log.warning("%d GPU(s) stay idle, since each process must have equally many.", spare)
    return [{VISIBLE: ",".join(cards[i * each : (i + 1) * each])} for i in range(processes)]


def _cards() -> list[str]:
    """Those that JAX would use."""
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not any("cuda" in name for name in plugins):
        return []
    if (chosen := os.environ.get(VISIBLE)) is not None:
        return [] if chosen.startswith("-") else chosen.replace(",", " ").split()
    try:
        # CUDA and nvidia-smi number the cards differently.
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


def _environments(shares: list[Environment]) -> list[Environment]:
    if len(shares) == 1:
        return shares
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = {hosts.COORDINATOR: address, hosts.PROCESSES: str(len(shares))}
    return [common | {hosts.PROCESS: str(number)} | own for number, own in enumerate(shares)]


def _attempt(
    command: list[str], environments: list[Environment], signals: list[int]
) -> str | _Death:
    """The first process's output, or who died first. A user's error is raised as our own."""
    with _running(command, environments) as children:
        held, death = _follow(children, signals)
        if not death:
            return children[0].out.read_text(errors="backslashreplace")
        # The others would wait for the dead one for ever. If it left on a signal, all have saved.
        statuses = _end(children)
        unread = [child.new_lines() for child in children]
    if not signals and TRANSIENT in statuses:
        log.warning("%s", last_error(held + unread[statuses.index(TRANSIENT)]))
        return _Death(statuses.index(TRANSIENT), TRANSIENT)
    if USER_ERROR in statuses:
        own = unread[statuses.index(USER_ERROR)]
        raise JaxembError(last_error(held + own) or f"The run was refused: {' '.join(own[-3:])}")
    if not signals:
        for line in unread[death.process][-LINES_OF_A_CRASH:]:
            log.info("process %d: %s", death.process, line)
    return death


def _follow(children: list[_Child], signals: list[int]) -> tuple[list[str], _Death | None]:
    """Shows the first one's stderr until all succeed or one fails. Errors' lines are held back."""
    held: list[str] = []
    forwarded = False
    while True:
        statuses = [child.poll() for child in children]
        for line in children[0].new_lines():
            if held or last_error([line]):
                held.append(line)
            else:
                with contextlib.suppress(OSError):  # The terminal has gone, and SIGHUP follows.
                    print(line, file=sys.stderr, flush=True)
        deaths = [_Death(number, status) for number, status in enumerate(statuses) if status]
        if deaths or None not in statuses:
            # The others abort as a consequence.
            return held, min(deaths, key=lambda d: d.status == -signal.SIGABRT, default=None)
        if len(signals) > 1:
            _end(children)
        elif signals and not forwarded:
            log.info("Saving and stopping. A second signal stops at once.")
            for child in children:
                child.terminate()
            forwarded = True
        time.sleep(_SECONDS_BETWEEN_LOOKS)


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    # Only the main thread may handle signals, and one that was being ignored stays so.
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if on_main_thread and signal.getsignal(number) not in (None, signal.SIG_IGN)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _running(command: list[str], environments: list[Environment]) -> Iterator[list[_Child]]:
    """A child for each addition to our environment. Those that still run on leaving are killed."""
    ours = (hosts.COORDINATOR, hosts.PROCESSES, hosts.PROCESS)
    inherited = {name: value for name, value in os.environ.items() if name not in ours}
    children: list[_Child] = []
    guard = subprocess.Popen(
        _GUARD, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, text=True, start_new_session=True
    )
    with guard, tempfile.TemporaryDirectory(prefix="jaxemb-") as folder:
        try:
            for number, own in enumerate(environments):
                children.append(_Child(command, inherited | own, Path(folder, str(number))))
                print(children[-1].pid, file=guard.stdin, flush=True)
            yield children
        finally:
            _end(children)
            guard.kill()


def _end(children: list[_Child]) -> list[int]:
    """Their statuses. One that was already leaving keeps its own."""
    for child in children:
        if child.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS's, for a zombie.
                os.killpg(child.pid, signal.SIGKILL)
    return [child.wait() for child in children]
