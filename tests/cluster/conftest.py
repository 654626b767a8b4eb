import os
import sys
from types import SimpleNamespace

import pytest

from jaxemb.cluster.tpu import launcher, slices
from tests.cluster.slices import ACTIVE, WAITING
from tests.cluster.world import World, write_config


@pytest.fixture
def world(tmp_path, monkeypatch):
    """In a folder that has c.toml and its corpus."""
    made = World(tmp_path / "world")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORLD", str(made.folder))
    monkeypatch.setenv("PATH", f"{made.bin}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "executable", str(made.trainer))
    (tmp_path / "corpus.txt").write_text("some words\n")
    write_config()
    yield made
    made.will(["refuse"] * 2)  # Whatever would start it again then gives up.
    made.kill()


@pytest.fixture
def quick(monkeypatch, meanwhile):
    monkeypatch.setattr(slices, "SECONDS_BETWEEN_LOOKS", 0)
    meanwhile()
    monkeypatch.setattr("jaxemb.cluster.upload.build_wheel", lambda: b"wheel")


@pytest.fixture
def pod(world, bucket):
    """A slice of two workers, named s."""
    write_config(out=bucket, topology="v4-16", name="s")
    world.will(["finish", "finish"])
    with world.cloud() as cloud:
        cloud |= {"hosts": 2, "phases": [WAITING, ACTIVE]}
    return world


@pytest.fixture
def meanwhile(monkeypatch):
    """Has something happen before each of the watcher's looks."""

    def arrange(*events):
        waiting = [*events, *[lambda: None] * 100, lambda: pytest.fail("It watches for ever.")]
        clock = SimpleNamespace(sleep=lambda _: waiting.pop(0)())
        monkeypatch.setattr(launcher, "time", clock)

    return arrange
