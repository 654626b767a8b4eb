import json
import os
import signal
from pathlib import Path

import pytest

import jaxemb
from tests.launching.world import HOSTILE, wait_until, write_config


def launch(**options):
    return jaxemb.launch("c.toml", on="slurm", processes=2, **options)


def final_status(world):
    status = world.folder / "status"
    wait_until(lambda: status.exists() and status.read_text())
    return int(status.read_text())


def requeued(world):
    return ["scontrol", "requeue", "42"] in world.calls()


@pytest.mark.parametrize("folder", [HOSTILE, "100%j"])
def test_what_a_dry_run_shows_is_submitted_and_values_stay_text(world, monkeypatch, folder):
    Path(folder).mkdir()
    monkeypatch.chdir(folder)
    write_config(corpus="two\nlines", out=HOSTILE, account=HOSTILE, gpus=4, time="8:00")
    world.will(["finish", "finish"])
    planned = launch(dry_run=True)
    assert not world.calls() and not list(Path().glob("*.sbatch"))
    report = launch()
    assert final_status(world) == 0 and report["job"] == "42"
    assert world.calls()[:2] == planned["commands"]
    assert planned["files"] == {report["script"]: Path(report["script"]).read_text()}

    asked = json.loads((world.folder / "job.json").read_text())
    assert (asked["--account"], asked["--gpus-per-node"]) == (HOSTILE, "4")
    assert asked["--signal"] == "B:USR1@120" and "--exclusive" not in asked
    for number, start in enumerate(world.await_starts(2)):
        assert start["arguments"][-3:] == [f"--out={HOSTILE}", "--", "two\nlines"]
        names = ("JAXEMB_COORDINATOR", "JAXEMB_PROCESSES", "JAXEMB_PROCESS")
        assert [start["environment"][name] for name in names] == ["node0:20042", "2", str(number)]
    assert not list(Path("..").rglob("hacked"))
    assert '{"steps": 7, "loss": 1.5}' in "".join(launch(action="logs")["logs"][report["log"]])


def test_near_the_time_limit_it_saves_and_requeues(world):
    world.will(["train", "train"])
    launch()
    world.await_starts(2)
    assert launch()["state"] == "already running"
    os.kill(int((world.folder / "pid").read_text()), signal.SIGUSR1)
    final_status(world)
    assert world.saved() == len(world.starts()) == 2 and requeued(world)


def test_stop_saves_and_does_not_requeue(world):
    world.will(["train", "train"])
    launch()
    world.await_starts(2)
    launch(action="stop")
    final_status(world)
    assert world.saved() == len(world.starts()) == 2 and not requeued(world)
    assert launch(action="status")["state"] == "not running"


@pytest.mark.parametrize(
    ("script", "status", "starts"),
    [
        ([["hang", "crash"], ["finish", "finish"]], 0, 4),
        ([["hang", "crash"]], 137, 4),
        ([["refuse", "hang"]], 2, 2),
    ],
)
def test_a_crash_is_retried_and_a_users_error_is_not(world, script, status, starts):
    world.will(*script)
    launch(restarts=1)
    assert (final_status(world), len(world.starts())) == (status, starts)
    assert not requeued(world)


def test_a_refused_job_says_why_and_an_edited_script_is_kept(world):
    (world.folder / "full").touch()
    with pytest.raises(jaxemb.JaxembError, match="QOS policy"):
        launch()
    [script] = Path().glob("*.sbatch")
    script.write_text("mine")
    with pytest.raises(jaxemb.JaxembError, match="has been edited"):
        launch()
    assert script.read_text() == "mine"
