"""Child processes that end together, and never outlive the launcher."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

# Its input ends when the launcher does, even by SIGKILL, which no handler would see.
_GUARD = 'while read -r pid; do all="$all -$pid"; done; kill -s KILL -- $all'


class Child:
    """It has a session of its own, or Ctrl-C would reach it twice, and the second does not save."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], stem: Path) -> None:
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        self._read = 0
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def output(self) -> str:
        return self._out.read_text(errors="backslashreplace")

    def new_lines(self) -> list[str]:
        """The whole lines of stderr since the last call."""
        with self._err.open("rb") as file:
            file.seek(self._read)
            whole, end, _ = file.read().rpartition(b"\n")
        self._read += len(whole + end)
        return whole.decode(errors="backslashreplace").splitlines()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS's, for a zombie.
            os.killpg(self.process.pid, signal.SIGKILL)


@contextlib.contextmanager
def running(
    command: Sequence[str], environments: Sequence[Mapping[str, str]]
) -> Iterator[list[Child]]:
    """A child for each environment. Those that still run on leaving are killed."""
    children: list[Child] = []
    with (
        tempfile.TemporaryDirectory(prefix="jaxemb-") as folder,
        subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        ) as guard,
    ):
        try:
            for number, environment in enumerate(environments):
                children.append(Child(command, environment, Path(folder, str(number))))
                print(children[-1].process.pid, file=guard.stdin, flush=True)
            yield children
        finally:
            end(children)
            guard.kill()


def end(children: Sequence[Child]) -> list[int]:
    """Their statuses. One that was already leaving keeps its own."""
    for child in children:
        if child.process.returncode is None:
            child.kill()
    return [child.process.wait() for child in children]
