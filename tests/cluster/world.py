"""Stand-ins on PATH for gcloud, Slurm, a worker's installers and the training command."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil

HOSTILE = "-a b'c\"d $(touch hacked) `touch hacked`;%j\\ {x} #é"

_STAND_INS = Path(__file__).with_name("stand_ins")
_SLURM = ("sbatch", "srun", "scancel", "squeue", "scontrol")
_PYTHON = [sys.executable, "-IS"]


class World:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.bin.mkdir(parents=True)
        self.trainer = self._stand_in("trainer", "trainer.py")
        self._stand_in("gcloud", "gcloud.py")
        self._stand_in("curl", "curl.py")
        for tool in ("ssh", "scp", "ssh-keygen", "ssh-add"):
            self.program(tool, "")
        for tool in _SLURM:
            self._stand_in(tool, "slurm.py", tool)
        self.program("hostname", 'echo "host-$WORKER"')
        self.program("python3", 'mkdir -p tools/bin; cp "$WORLD/bin/uv" tools/bin')
        self.program(
            "uv",
            'echo "$@" >>uv-calls; mkdir -p venv/bin; cp "$WORLD/bin/trainer" venv/bin/python\n'
            '[ ! -e "$WORLD/offline-$WORKER" ] || { echo "error: Failed to fetch" >&2; exit 2; }',
        )
        self.will(["finish"])
        cloud = {"tpu-vm": {}, "queued-resources": {}, "hosts": 1, "fail": [], "phases": []}
        (folder / "cloud.json").write_text(json.dumps(cloud))
        (folder / "calls").touch()

    def program(self, name, script):
        (path := self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    def _stand_in(self, name, file, *words):
        command = shlex.join([*_PYTHON, str(_STAND_INS / file), *words])
        return self.program(name, f'exec {command} "$@"')

    def will(self, *starts):
        """What each process does, at each start."""
        (self.folder / "script.json").write_text(json.dumps(starts))

    def minutes_pass(self, count):
        """For the slice's start-up script, which begins afresh."""
        (clock := self.folder / "clock").mkdir(exist_ok=True)
        (clock / "left").write_text(str(count))
        ticking = (
            f'sleep() {{ read -r n <{clock}/left; echo $((n - 1)) >{clock}/left; [ "$n" -gt 0 ]; }}'
        )
        script = (self.folder / "startup").read_text().replace(" /root/", f" {clock}/")
        script = script.replace("/home/*", f"{self.folder}/homes/0")
        subprocess.run(["sh", "-c", f"{ticking}\n{script}\nwait"], check=True)
        with self.cloud() as cloud:
            return {name: node["state"] for name, node in cloud["tpu-vm"].items()}

    def starts(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.glob("start-*"))]

    def await_starts(self, count):
        wait_until(lambda: len(self.starts()) == count)
        return self.starts()

    def calls(self):
        return list(map(json.loads, (self.folder / "calls").read_text().splitlines()))

    def saved(self):
        return len(list(self.folder.glob("saved-*")))

    def alive(self):
        found = []
        for start in self.starts():
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(start["pid"])
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self):
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("WORLD") == os.fspath(self.folder):
                    process.kill()

    @contextlib.contextmanager
    def cloud(self):
        yield (cloud := json.loads((self.folder / "cloud.json").read_text()))
        (self.folder / "cloud.json").write_text(json.dumps(cloud))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)


def write_config(**keys):
    table = {"model": "word2vec", "corpus": "corpus.txt", "out": "run"} | keys
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in table.items() if value is not None)
    Path("c.toml").write_text("".join(lines))
    return "c.toml"
