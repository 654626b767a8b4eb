import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxemb
from jaxemb.cli import arguments
from jaxemb.cluster import overwriting
from jaxemb.runs.directory import Run, RunRecord
from tests.helpers import environment

PYTHON = sys.executable


def begin():
    (run := Run(Path("run"))).path.mkdir(exist_ok=True)
    run.start(RunRecord("word2vec", "cpu", {}, {}, {}, {}, {}))
    return run


@pytest.fixture
def launched(world, cli, monkeypatch):
    """Launches with --overwrite. Gives whether a start of that command would overwrite now."""

    def launch():
        assert cli("launch", "c.toml", "--on=local", "--overwrite")[0] == 0
        [start] = world.starts()

        def overwrites():
            became = []
            monkeypatch.setattr(os, "execv", lambda _, words: became.extend(words))
            overwriting.main(*start["arguments"][2:])
            return arguments.parse(became[3:]).overwrite

        return overwrites

    return launch


def test_a_finished_run_is_overwritten_until_it_has_been_replaced(launched):
    begin().finish({})
    overwrites = launched()
    assert overwrites()
    Path("run/result.json").unlink()  # A kill in the midst of replacing it.
    assert overwrites()
    run = begin()
    assert not overwrites()
    run.finish({})
    assert not overwrites()


def test_a_stopped_run_that_is_carried_to_its_end_is_not_trained_again(launched):
    run = begin()
    overwrites = launched()
    assert overwrites()
    run.finish({})
    assert not overwrites()


def test_with_no_run_there_is_nothing_to_overwrite(world):
    plain = jaxemb.launch("c.toml", on="slurm", dry_run=True)
    assert jaxemb.launch("c.toml", on="slurm", dry_run=True, overwrite=True) == plain
    run = begin()
    [script] = jaxemb.launch("c.toml", on="slurm", dry_run=True, overwrite=True)["files"].values()
    assert run.record().id in script


def test_a_worker_tells_which_run_it_sees(world):
    run = begin()
    words = [PYTHON, "-m", overwriting.__name__, "run"]
    told = subprocess.check_output(words, env=environment(), text=True)
    assert told == f"jaxemb-mark={run.record().id}\n"
