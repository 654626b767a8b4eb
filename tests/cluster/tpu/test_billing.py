"""No slice bills for nothing, and none takes the only copy of a run with it."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxemb import JaxembError
from jaxemb.cluster import preflight
from jaxemb.cluster.tpu import launcher, slices
from tests.cluster.slices import ACTIVE, WAITING, changes, launch, lose
from tests.cluster.world import wait_until, write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="a worker has flock and setsid"),
    pytest.mark.usefixtures("quick"),
]

READY = {"s": "READY"}


def is_free(lock):
    return not subprocess.run(["flock", "-n", lock, "true"]).returncode


def reaches(state):
    wait_until(lambda: launch(action="status")["state"] == state)


@pytest.mark.parametrize(("deed", "queued"), [("finish", False), ("refuse", True)])
def test_an_ended_run_deletes_its_slice_unwatched_and_can_still_be_asked(pod, deed, queued):
    (pod.folder / "writes-endings").touch()
    pod.will([deed, deed])
    launch(queued=queued)
    wait_until(lambda: not launch(action="status")["state"].endswith("ing"))
    wait_until(lambda: all(map(is_free, pod.folder.rglob("lock"))))
    before = launch(action="logs")
    assert pod.minutes_pass(2) == READY and not pod.minutes_pass(3)
    after = launch(action="logs")
    assert after == before | {"slice_state": "ABSENT", "notes": []}
    assert after["error" if queued else "result"]


def test_a_slice_stays_while_it_trains_and_goes_once_it_is_abandoned(pod):
    pod.will(["train", "train"])
    launch()
    pod.await_starts(2)
    assert pod.minutes_pass(20) == READY
    pod.kill()
    reaches("crashed")
    assert pod.minutes_pass(14) == READY and not pod.minutes_pass(15)


def test_a_slice_that_leaves_the_queue_with_nobody_waiting_goes(pod, monkeypatch):
    monkeypatch.setattr(slices, "time", SimpleNamespace(sleep=sys.exit))
    monkeypatch.setattr(launcher._Launcher, "give_up", lambda _: None)  # Power is cut.
    with pytest.raises(SystemExit):
        launch(queued=True)
    assert launch(action="status")["slice_state"] == "READY"
    assert not pod.minutes_pass(15)


def test_keep_leaves_a_new_slice_and_one_that_is_running(pod):
    assert "costs money" in launch(watch=True, keep=True)["notes"][0]
    assert not (pod.folder / "startup").exists() and changes(pod) == ["tpu-vm create"]
    launch(action="delete")
    pod.will(["train", "train"])
    launch()
    launch(keep=True)
    assert "costs money" in launch(action="stop")["notes"][0]
    assert pod.minutes_pass(16) == READY


def test_a_slice_that_the_user_made_is_neither_deleted_nor_replaced(pod):
    for worker in "01":
        (pod.folder / "homes" / worker).mkdir(parents=True)
    with pod.cloud() as cloud:
        cloud["tpu-vm"]["s"] = {"state": "READY", "acceleratorType": "v4-16"}
    assert launch(watch=True)["state"] == "finished"
    lose(pod, 2, node="PREEMPTED")
    with pytest.raises(JaxembError, match="launch did not create it"):
        launch()
    assert not changes(pod)


def test_a_run_on_the_slices_disk_is_fetched_before_that_goes(world, monkeypatch):
    write_config(name="s", out="runs/a")
    launch()
    reaches("finished")
    assert world.minutes_pass(3) == {"s": "STOPPED"}
    with world.cloud() as cloud:
        cloud["fail"] = [["scp s:", 1]]
    with pytest.raises(JaxembError, match="may have the only copy"):
        launch(action="delete")
    with pytest.raises(JaxembError, match="only copy of another run"):
        launch(action="delete", out="runs/b")
    assert world.minutes_pass(3) == {"s": "STOPPED"}
    with pytest.raises(JaxembError, match="only copy of another run"):
        launch(action="delete", out="gs://bucket/run", topology="v5e-4")
    assert changes(world) == ["tpu-vm create"]
    copy = slices.Slice.copy_from_worker

    def slowly(*given):
        assert world.minutes_pass(4) == READY
        copy(*given)

    monkeypatch.setattr(slices.Slice, "copy_from_worker", slowly)
    assert "fetched" in launch(action="delete")["notes"][0]
    assert "runs/a-2" in launch(watch=True)["notes"][0]
    assert [file.read_text() for file in Path("runs").glob("*/*")] == ["the only copy"] * 2
    assert changes(world) == ["tpu-vm create", "tpu-vm delete"] * 2


def test_ctrl_c_spares_a_run_that_another_launch_has_started(pod, monkeypatch):
    def interrupt(_):
        monkeypatch.setattr(slices, "time", SimpleNamespace(sleep=lambda _: None))
        launch(queued=True)
        raise KeyboardInterrupt

    pod.will(["train", "train"])
    monkeypatch.setattr(slices, "time", SimpleNamespace(sleep=interrupt))
    with pytest.raises(KeyboardInterrupt):
        launch(queued=True)
    assert changes(pod) == ["queued-resources create"]


@pytest.mark.parametrize("state", [None, "PREEMPTED"])
def test_a_slice_that_another_launch_makes_during_the_checks_is_joined(pod, monkeypatch, state):
    def launch_another(_):
        monkeypatch.setattr(preflight, "check", lambda _: None)
        launch()

    pod.will(["train", "train"])
    if state:
        launch()
        lose(pod, 2, node=state)
    monkeypatch.setattr(preflight, "check", launch_another)
    report = launch()
    assert (report["state"], report["started"]) == ("running", False)
    assert changes(pod).count("tpu-vm delete") == bool(state)


@pytest.mark.parametrize(("answer", "remedy"), [("403", "roles/tpu.admin"), ("000", "reach tpu")])
def test_a_slice_that_could_not_delete_itself_is_refused(pod, answer, remedy):
    pod.program("curl", f"echo {answer}")
    with pytest.raises(JaxembError, match=remedy):
        launch()
    assert changes(pod) == ["tpu-vm create", "tpu-vm delete"] and not pod.starts()


def test_a_failed_look_in_the_queue_is_repeated(pod, monkeypatch):
    def fail_once(_):
        monkeypatch.setattr(slices, "time", SimpleNamespace(sleep=lambda _: None))
        with pod.cloud() as cloud:
            cloud["fail"] = [["queued-resources list", 1]]

    monkeypatch.setattr(slices, "time", SimpleNamespace(sleep=fail_once))
    assert launch(queued=True)["started"]


def test_ctrl_c_in_the_queue_withdraws_the_request(pod, monkeypatch):
    def interrupt(_):
        monkeypatch.setattr(slices, "time", SimpleNamespace(sleep=lambda _: None))
        raise KeyboardInterrupt

    with pod.cloud() as cloud:
        cloud["phases"] = [WAITING, {"state": "PROVISIONING"}, ACTIVE]
    monkeypatch.setattr(slices, "time", SimpleNamespace(sleep=interrupt))
    with pytest.raises(KeyboardInterrupt):
        launch(queued=True)
    assert launch(action="status")["slice_state"] == "ABSENT"


@pytest.mark.parametrize("state", ["UNKNOWN", "REPAIRING"])
def test_a_slice_that_does_not_come_back_is_replaced(pod, meanwhile, monkeypatch, state):
    monkeypatch.setattr(slices, "_LOOKS_UNTIL_STUCK", 2)
    pod.will(["train", "train"], ["finish", "finish"])
    meanwhile(lambda: lose(pod, 2, node=state))
    assert launch(watch=True)["state"] == "finished"
    assert changes(pod) == ["tpu-vm create", "tpu-vm delete"] * 2


def test_a_fault_that_may_pass_is_retried_with_nobody_watching(world):
    world.program("sleep", "")
    world.will(["be cut off"], ["finish"])
    launch()
    reaches("finished")


def test_a_shutdowns_two_signals_leave_time_to_save(world):
    world.will(["train"])
    launch()
    [start] = world.await_starts(1)
    for number in (signal.SIGTERM, signal.SIGHUP):
        os.killpg(os.getpgid(start["pid"]), number)
    status = Path(start["cwd"], "jaxemb-launch/status")
    wait_until(lambda: launch(action="status")["state"] != "running")
    assert world.saved() and status.read_text() == "143\n"


def test_networks_accounts_and_a_token_reach_the_slice(pod, cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_secret")
    flags = ["--network=n", "--subnetwork=s", "--service-account=a", "--reservation=r"]
    more = ["--internal-ips", "--tunnel-through-iap", "--send-hf-token"]
    said = [cli("launch", "c.toml", "--on=tpu", *flags, *more, *x) for x in ([], ["--dry-run"])]
    assert said[0][0] == 0 and secret not in f"{said} {pod.calls()}"
    assert any({*flags, "--internal-ips"} <= {*call} for call in pod.calls())
    for start in pod.await_starts(2):
        file = Path(start["cwd"], start["environment"]["HF_TOKEN_PATH"])
        assert (file.read_text(), file.stat().st_mode & 0o077) == (secret, 0)
