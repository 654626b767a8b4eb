import importlib.metadata
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import jaxemb
from jaxemb.cluster import local
from tests.cluster.world import HOSTILE, wait_until, write_config
from tests.helpers import command, environment

PYTHON = sys.executable
TWO = ("c.toml", "--on", "local", "--processes", 2)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_killed_process_changes_nothing_in_what_is_learnt(corpus_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"preset": "tiny", "steps": 300, "checkpoint_every": 20, "devices": 2}
    write_config(corpus=str(corpus_file), **settings)
    shared = environment(
        JAX_COMPILATION_CACHE_DIR=str(tmp_path / "compiled"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    words = command("launch", *TWO, "--json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=shared, **pipes) as launcher:
        wait_until(lambda: launcher.poll() is not None or Path("run/run.json").exists())
        children = psutil.Process(launcher.pid).children()
        second = next(one for one in children if one.environ().get("JAXEMB_PROCESS") == "1")
        wait_until(lambda: launcher.poll() is not None or any(Path().glob("run/checkpoints/*0")))
        second.kill()
        out, err = launcher.communicate()
    assert launcher.returncode == 0 and "Resuming from step" in err, err
    report = json.loads(out)
    assert (report["restarts"], report["result"]["steps"]) == (1, 300)

    unbroken = jaxemb.train("word2vec", corpus_file, out="unbroken", **settings)
    resumed = jaxemb.load("run")
    for word in unbroken:
        np.testing.assert_allclose(resumed[word], unbroken[word], atol=1e-4)


def test_all_start_again_when_one_dies(world, cli):
    world.will(["hang", "crash"], ["finish", "finish"])
    status, out, err = cli("launch", *TWO, "--json")
    assert status == 0
    assert (json.loads(out)["restarts"], json.loads(out)["result"]["loss"]) == (1, 1.5)
    assert "out of luck" in err and "Process 1 ended with signal 9" in err
    assert err.count("progress of 0") == 2
    first, second = (start["environment"] for start in world.starts()[2:])
    assert first["JAXEMB_COORDINATOR"] == second["JAXEMB_COORDINATOR"]
    assert first["JAXEMB_COORDINATOR"].startswith("127.0.0.1:")
    assert (second["JAXEMB_PROCESS"], second["JAXEMB_PROCESSES"]) == ("1", "2")
    assert not world.alive()


def test_restarts_are_bounded(world, cli):
    world.will(["crash", "hang"])
    status, _, err = cli("launch", *TWO, "--restarts", 1)
    assert status == 2 and "after 1 restart" in err
    assert len(world.starts()) == 4 and not world.alive()


@pytest.mark.parametrize("deeds", [["refuse", "refuse"], ["refuse", "hang"], ["hang", "refuse"]])
def test_a_users_error_is_told_once_and_not_retried(world, cli, deeds):
    world.will(deeds)
    status, out, err = cli("launch", *TWO)
    assert (status, out) == (2, "")
    assert err.endswith("jaxemb: error: The corpus is empty.\n") and err.count("error") == 1
    assert len(world.starts()) == 2 and not world.alive()


def start_launcher(world):
    code = (
        "import signal, sys; from jaxemb.cli.main import main; sys.executable = sys.argv[1];"
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(main(sys.argv[2:]))"
    )
    words = [PYTHON, "-c", code, world.trainer, "launch", *map(str, TWO)]
    launcher = subprocess.Popen(words, env=environment(), start_new_session=True)
    world.await_starts(2)
    return launcher


def test_ctrl_c_reaches_each_once_so_that_all_save(world):
    world.will(["train", "train"])
    launcher = start_launcher(world)
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait() == 130
    assert world.saved() == len(world.starts()) == 2 and not world.alive()


def test_a_second_signal_does_not_wait(world):
    world.will(["hang", "hang"])
    launcher = start_launcher(world)
    launcher.terminate()
    wait_until((world.folder / "asked-1").exists)
    launcher.terminate()
    assert launcher.wait(60) == -signal.SIGTERM
    assert not world.alive()


def test_a_killed_launcher_leaves_no_orphans(world):
    world.will(["hang", "hang"])
    launcher = start_launcher(world)
    launcher.kill()
    launcher.wait()
    wait_until(lambda: not world.alive())


def test_a_dry_run_prints_what_then_runs(world, cli, monkeypatch):
    monkeypatch.setenv("JAXEMB_COORDINATOR", "")
    write_config(corpus=[HOSTILE, "two\nlines"], out=HOSTILE, on="local")
    _, printed, _ = cli("launch", "c.toml", "--dry-run")
    assert not world.starts()
    _, summary, _ = cli("launch", "c.toml")
    assert summary.split()[-4:] == ["steps", "7", "loss", "1.5"]
    subprocess.run(["sh", "-c", printed], check=True)
    launched, pasted = world.starts()
    assert launched["arguments"] == pasted["arguments"]
    assert launched["arguments"][-4:] == [f"--out={HOSTILE}", "--", HOSTILE, "two\nlines"]
    assert "JAXEMB_COORDINATOR" not in launched["environment"]


def test_processes_get_cards_of_their_own(world, monkeypatch):
    plugins = SimpleNamespace(names={"xla_cuda13"})
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: plugins)
    world.program("nvidia-smi", "printf 'GPU-%s\\n' a b c d e")
    assert local.card_shares(2) == [{}, {}]  # The tests keep JAX to the CPU.
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv(local.VISIBLE, raising=False)
    world.will(["finish", "finish"])
    jaxemb.launch("c.toml", on="local", processes=2)
    seen = [start["environment"][local.VISIBLE] for start in world.starts()]
    assert seen == ["GPU-a,GPU-b", "GPU-c,GPU-d"]
    monkeypatch.setenv(local.VISIBLE, "3,1")
    assert [share[local.VISIBLE] for share in local.card_shares(2)] == ["3", "1"]
    with pytest.raises(jaxemb.JaxembError, match="2 GPU"):
        local.card_shares(3)
