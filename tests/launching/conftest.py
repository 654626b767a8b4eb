import os
import sys

import pytest

from tests.launching.world import World, write_config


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
