import importlib.metadata
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import jaxemb
from jaxemb.cluster.tpu import slices
from jaxemb.cluster.tpu.slices import Found, Phase
from jaxemb.cluster.upload import WHEEL
from tests.cluster.slices import ACTIVE, changes, launch, lose
from tests.cluster.world import HOSTILE, wait_until, write_config

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="a worker has flock and setsid"),
    pytest.mark.usefixtures("quick"),
]


def test_a_slice_from_creation_to_deletion(pod, cli, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", "has other keys")
    pod.will(["train", "train"], ["finish", "finish"])
    planned = launch(dry_run=True, zone="z", spot=True)["commands"]
    assert not pod.calls()
    report = launch(zone="z", spot=True)
    assert pod.calls() == planned
    assert all("--zone=z" in call for call in planned) and "--spot" in planned[2]
    assert [call[4] for call in planned[:3]] == ["list", "list", "create"]  # Slices, and the queue.
    assert (report["state"], report["started"]) == ("running", True)
    assert "deletes itself" in report["notes"][0]
    for start in pod.await_starts(2):
        assert start["environment"]["JAXEMB_COORDINATOR"] == "auto"
        assert Path(start["cwd"], start["arguments"][-1]).read_text() == "some words\n"
        ours = Path(start["cwd"], "jaxemb-launch")
        assert (ours / "upload" / WHEEL).read_bytes() == b"wheel"
        assert f"jax[tpu]=={importlib.metadata.version('jax')}" in (ours / "uv-calls").read_text()

    again = launch()
    assert (again["state"], again["started"]) == ("running", False)
    with pytest.raises(jaxemb.JaxembError, match="busy with another command"):
        launch(corpus="gs://bucket/other.txt")
    for action in ("start", "stop", "delete"):
        with pytest.raises(jaxemb.JaxembError, match="busy with another run"):
            launch(out="gs://bucket/other", action=action)
    _, out, _ = cli("launch", "c.toml", "--on=tpu", "--action=logs")
    assert out.split()[:2] == ["state", "running"]
    assert out.index("progress of 0") < out.index("host-1:") < out.index("progress of 1")

    assert launch(action="stop")["state"] == "stopped"
    assert pod.saved() == len(pod.starts()) == 2 and not pod.alive()
    report = launch(watch=True)
    assert (report["result"], report["notes"]) == ({"steps": 7, "loss": 1.5}, [])
    assert changes(pod) == ["tpu-vm create", "tpu-vm delete"]
    assert launch(action="status")["slice_state"] == "ABSENT"


def test_a_users_values_stay_text(world):
    Path(HOSTILE).write_text("mine")
    write_config(corpus=HOSTILE, out=HOSTILE, text_field="two\nlines  ", project=HOSTILE)
    report = launch()
    [start] = world.await_starts(1)
    assert start["arguments"][-4:-1] == [f"--out={HOSTILE}", "--text-field=two\nlines  ", "--"]
    assert Path(start["cwd"], start["arguments"][-1]).read_text() == "mine"
    assert "JAXEMB_COORDINATOR" not in start["environment"]
    assert all(f"--project={HOSTILE}" in call for call in world.calls())
    assert not list(Path().rglob("hacked"))
    assert "on the slice's disk" in report["notes"][1]


def test_a_watcher_outlasts_preemption_and_a_lack_of_capacity(pod, meanwhile):
    def preempt():
        lose(pod, 2, node="PREEMPTED")
        with pod.cloud() as cloud:
            cloud["fail"] = [["tpu-vm create", 1]]

    pod.will(["train", "train"], ["finish", "finish"])
    meanwhile(preempt)
    report = launch(spot=True, watch=True, restarts=0)
    assert (report["state"], report["preemptions"]) == ("finished", 1)
    assert changes(pod) == [
        f"tpu-vm {deed}" for deed in ("create", "delete", "create", "create", "delete")
    ]


def test_every_restart_overwrites_only_what_the_launch_found(world, meanwhile, bucket):
    def preempt():
        lose(world, 1, node="PREEMPTED")
        assert launch(action="status")["state"] == "crashed"

    write_config(out=bucket, name="s")
    world.will(["train"], ["finish"])
    (mark := world.folder / "mark").write_text("old-finished")
    launch(overwrite=True)
    mark.write_text("new")
    meanwhile(preempt)
    assert launch(overwrite=True, watch=True)["state"] == "finished"
    marks = [start["arguments"][3:5] for start in world.starts()]
    assert marks == [[bucket, "old-finished"]] * 2


def test_a_preempted_request_joins_the_queue_again(pod, meanwhile):
    pod.will(["train", "train"], ["finish", "finish"])
    suspended = {"state": "SUSPENDED", "stateInitiator": "SERVICE"}
    meanwhile(lambda: lose(pod, 2, node=None, request=suspended))
    assert launch(queued=True, spot=True, watch=True, keep=True)["state"] == "finished"
    assert launch(action="delete")["state"] == "absent"  # It need not be told of the queue.
    assert changes(pod) == ["queued-resources create", "queued-resources delete"] * 2


def test_a_watcher_does_not_bring_back_what_was_deleted(pod, meanwhile):
    pod.will(["train", "train"])
    meanwhile(lambda: lose(pod, 2, node=None))
    assert launch(watch=True)["state"] == "absent"
    assert changes(pod) == ["tpu-vm create"]


def test_nor_a_request_that_was_deleted_while_it_waited(pod, meanwhile, monkeypatch):
    def preempt():
        lose(pod, 2, node=None, request={"state": "SUSPENDED"})
        clock = SimpleNamespace(sleep=lambda _: lose(pod, 2, node=None))
        monkeypatch.setattr(slices, "time", clock)

    pod.will(["train", "train"])
    meanwhile(preempt)
    with pytest.raises(jaxemb.JaxembError, match="deleted meanwhile"):
        launch(queued=True, watch=True)
    assert changes(pod).count("queued-resources create") == 2


def test_a_watcher_does_not_start_what_was_stopped(world, meanwhile):
    world.will(["train"])
    meanwhile(lambda: world.await_starts(1) and launch(action="stop"))
    assert launch(watch=True)["state"] == "stopped"
    assert len(world.starts()) == 1


def test_a_crash_starts_all_again_but_only_so_often(pod, cli):
    pod.will(["hang", "crash"])
    status, _, err = cli("launch", "c.toml", "--on=tpu", "--watch", "--restarts=1")
    assert status == 2 and "after 1 restart" in err
    assert len(pod.starts()) == 4 and not pod.alive()
    assert changes(pod) == ["tpu-vm create", "tpu-vm delete"]


def test_launching_again_clears_away_a_crash_and_a_refusal_is_final(pod):
    pod.will(["hang", "crash"], ["abort", "refuse"])
    launch()
    wait_until(lambda: launch(action="status")["state"] == "crashed")
    with pytest.raises(jaxemb.JaxembError, match=r"^The corpus is empty\.$"):
        launch(watch=True)
    assert not pod.alive() and changes(pod)[-1] == "tpu-vm delete"


def test_nothing_starts_if_one_worker_cannot_install(pod):
    (pod.folder / "offline-1").touch()
    with pytest.raises(jaxemb.JaxembError, match=r"ssh s` failed .* Failed to fetch"):
        launch()
    assert changes(pod) == ["tpu-vm create", "tpu-vm delete"] and not pod.starts()


def test_a_failed_look_is_not_taken_for_no_slice(pod):
    with pod.cloud() as cloud:
        cloud["fail"] = [["tpu-vm list", 1]]
    with pytest.raises(jaxemb.JaxembError, match="give --zone and --project"):
        launch()
    assert not changes(pod)


def test_a_failed_request_says_why(pod):
    with pod.cloud() as cloud:
        cloud["phases"] = [{"state": "FAILED", "failedData": {"error": {"message": "No quota."}}}]
    with pytest.raises(jaxemb.JaxembError, match="No quota"):
        launch(queued=True)
    assert changes(pod) == ["queued-resources create", "queued-resources delete"]


def test_a_stopped_slice_is_started_and_one_of_another_kind_is_refused(pod):
    with pod.cloud() as cloud:
        cloud["tpu-vm"]["s"] = {"state": "STOPPED", "acceleratorType": "v6e-8"}
    with pytest.raises(jaxemb.JaxembError, match="is a v6e-8"):
        launch()
    assert not changes(pod)


@pytest.mark.parametrize(
    ("node", "request_", "phase"),
    [
        ("REPAIRING", None, Phase.CHANGING),
        ("UNKNOWN", None, Phase.BROKEN),
        ("HIDDEN", ACTIVE, Phase.BROKEN),
        ("SOMETHING_NEW", None, Phase.CHANGING),
        ("READY", {"state": "SUSPENDING"}, Phase.CHANGING),
        ("READY", {"state": "SUSPENDED"}, Phase.READY),
        ("PREEMPTED", ACTIVE, Phase.PREEMPTED),
        (None, {"state": "SUSPENDED", "stateInitiator": "USER"}, Phase.RELEASED),
    ],
)
def test_only_a_dead_slice_counts_as_preempted(node, request_, phase):
    found = Found({"state": node} if node else {}, {"state": request_} if request_ else {})
    assert found.phase is phase
