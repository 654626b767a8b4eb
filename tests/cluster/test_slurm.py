import json
import os
import signal
from pathlib import Path

import pytest

import jaxemb
from jaxemb.cluster import slurm
from tests.cluster.world import HOSTILE, wait_until, write_config


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(slurm, "SECONDS_BETWEEN_LOOKS", 0.02)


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
    write_config(corpus="two\nlines", out=HOSTILE, account=HOSTILE, gpus=4, cpus=2, time="8:00")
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
    ended = launch(action="status")
    assert (ended["state"], ended["result"]) == ("finished", {"steps": 7, "loss": 1.5})


@pytest.mark.parametrize(
    ("gpus", "cpus", "whole"), [(None, None, True), (2, None, True), (None, 8, True), (0, 8, False)]
)
def test_nodes_are_shared_only_if_both_gpus_and_cpus_are_given(world, gpus, cpus, whole):
    [script] = launch(dry_run=True, gpus=gpus, cpus=cpus)["files"].values()
    assert ("--exclusive" in script) == ("--mem=0" in script) == whole
    assert ("--gpus-per-node" in script) == bool(gpus)


def test_near_the_time_limit_it_saves_and_requeues(world):
    world.will(["train", "train"])
    launch()
    world.await_starts(2)
    again = launch()
    assert (again["state"], again["started"]) == ("running", False)
    os.kill(int((world.folder / "pid").read_text()), signal.SIGUSR1)
    final_status(world)
    assert world.saved() == len(world.starts()) == 2 and requeued(world)


def test_stop_saves_and_does_not_requeue(world):
    world.will(["train", "train"])
    launch()
    world.await_starts(2)
    assert launch(action="stop")["state"] == "stopped"
    assert world.saved() == len(world.starts()) == 2 and not requeued(world)
    assert launch(action="status")["state"] == "stopped"
    world.will(["finish", "finish"])
    assert launch()["started"] and final_status(world) == 0


def test_a_job_that_is_saving_is_not_taken_for_running_and_is_cancelled_in_the_end(
    world, monkeypatch
):
    world.will(["hang", "hang"])
    launch()
    world.await_starts(2)
    os.kill(int((world.folder / "pid").read_text()), signal.SIGUSR2)
    wait_until((world.folder / "asked-1").exists)
    assert launch(action="status")["state"] == "stopping"
    with pytest.raises(jaxemb.JaxembError, match="still ending"):
        launch()
    monkeypatch.setattr(slurm, "SECONDS_TO_SAVE", 0)
    assert launch(action="stop")["state"] == "stopped"
    assert ["scancel", "42"] in world.calls()


def test_a_job_in_the_queue_is_not_taken_for_another(world):
    write_config(name="s")
    assert launch(action="status")["state"] == "absent"
    (held := world.folder / "held").write_text("PENDING")
    first, second = launch(), launch()
    assert (first["state"], first["started"]) == ("queued", True)
    assert (second["state"], second["job_state"], second["started"]) == ("queued", "PENDING", False)
    for edit in ({"corpus": "other.txt"}, {"time": "10"}):
        with pytest.raises(jaxemb.JaxembError, match="busy with another command"):
            launch(**edit)
    with pytest.raises(jaxemb.JaxembError, match="busy with another run"):
        launch(action="stop", out="other")
    held.write_text("COMPLETING")
    with pytest.raises(jaxemb.JaxembError, match="still ending"):
        launch()
    assert launch(action="stop", corpus="other.txt")["state"] == "stopped"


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
    ended = launch(action="status")
    assert ended["state"] == {0: "finished", 2: "refused", 137: "crashed"}[status]
    assert ended["error"] == ("The corpus is empty." if status == 2 else None)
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
