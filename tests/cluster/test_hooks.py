import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import jaxemb
from jaxemb.cli.main import parse_args
from jaxemb.cluster import hooks
from jaxemb.errors import TRANSIENT
from jaxemb.runs.bucket import BucketRun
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
            hooks.main(*start["arguments"][2:])
            return parse_args(became[3:]).overwrite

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


def test_a_worker_tells_which_run_it_sees_and_is_quick_to_start(world):
    run = begin()
    words = [PYTHON, "-X", "importtime", "-m", hooks.__name__, "mark", "run"]
    done = subprocess.run(words, env=environment(), capture_output=True, text=True, check=True)
    assert done.stdout == f"jaxemb-mark={run.record().id}\n"
    assert {"jaxemb", "jax", "scipy"} & {*done.stderr.split()} == {"jaxemb"}


def test_a_crash_counts_once_for_all_hosts_and_only_for_its_job(bucket):
    def starts_again(job, began):
        return hooks.main("crashed", bucket, "1", job, str(began)) == TRANSIENT

    began = time.time()
    assert starts_again("a", began) and starts_again("a", began)
    assert not starts_again("a", time.time())
    assert starts_again("b", time.time())
    BucketRun(bucket).check_usable()


def test_a_fault_after_the_run_does_not_pass_for_the_runs_own(capsys):
    assert hooks.main("crashed", "gs://", "1", "job", "0") == 1
    assert capsys.readouterr().err.startswith("jaxemb: warning: ")
