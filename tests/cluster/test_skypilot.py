import contextlib
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import jaxemb
from jaxemb.cli.main import parse_args
from jaxemb.cluster import hooks, preflight, skypilot
from jaxemb.cluster.launch import ScheduledJob
from jaxemb.cluster.upload import WHEEL
from tests.cluster.world import HOSTILE, write_config
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a host has GNU's date")

PYTHON, HERE = sys.executable, Path(__file__).parent
SKYPILOT = Path(sys.prefix, "skypilot", "bin", "python")
CHECK = preflight.check
TOKEN = "hf_MadeUpForThisTest"


@pytest.fixture(autouse=True)
def _sky(world, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(world.folder / "cache"))
    monkeypatch.setattr(skypilot, "SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("jaxemb.cluster.upload.build_wheel", lambda: b"wheel")
    monkeypatch.setattr(preflight, "check", lambda *_: None)
    write_config(out="gs://bucket/run")
    (world.folder / "sky.json").write_text(json.dumps({"jobs": [], "controller": "", "hosts": 1}))
    world.program("sky", f'exec "{PYTHON}" -IS "{HERE}/stand_ins/sky.py" "$@"')
    world.program(
        "python",
        f"""case "$2 $3" in
        *.hooks\\ crashed) PYTHONPATH="{ROOT}" exec "{PYTHON}" "$@" ;;
        *jax.devices*) [ ! -e "$WORLD/no-card" ] ;;
        *) exec "$WORLD/bin/trainer" "$@" ;;
        esac""",
    )
    world.program("uv", 'echo "$@" >>uv-calls; mkdir -p venv/bin; cp "$WORLD/bin/python" venv/bin')


def launch(**options):
    return jaxemb.launch("c.toml", on="skypilot", **options)


def work():
    subprocess.run(["sky", "work"], check=True)


@contextlib.contextmanager
def sky(world):
    yield (state := json.loads((world.folder / "sky.json").read_text()))
    (world.folder / "sky.json").write_text(json.dumps(state))


def test_a_slice_from_submission_to_its_result(world):
    world.will(["finish", "finish"])
    with sky(world) as state:
        state["hosts"] = 2
    planned = launch(topology="v4-16", dry_run=True)
    assert not world.calls() and not (world.folder / "cache").exists()
    report = launch(topology="v4-16")
    assert (report["state"], report["started"], report["job"]) == ("queued", True, "1")
    assert world.calls() == planned["commands"]
    assert planned["files"] == {report["script"]: Path(report["script"]).read_text()}
    assert launch(action="status")["state"] == "queued"

    Path("corpus.txt").unlink()  # The job has its own copy.
    work()
    for start in world.await_starts(2):
        assert start["environment"]["JAXEMB_COORDINATOR"] == "auto"
        assert start["environment"]["JAX_PLATFORMS"] == "tpu,cpu"
        assert Path(start["cwd"], start["arguments"][-1]).read_text() == "some words\n"
        ours = Path(start["cwd"], "jaxemb-launch")
        assert (ours / "upload" / WHEEL).read_bytes() == b"wheel"
        assert f"jax[tpu]=={importlib.metadata.version('jax')}" in (ours / "uv-calls").read_text()
    with sky(world) as state:
        state["controller"] = "STOPPED"
    report = launch(action="status")
    assert (report["state"], report["result"]) == ("finished", {"steps": 7, "loss": 1.5})
    assert "(worker1, rank=1, pid=7) progress of 1" in report["logs"]["job 1"]


def test_nodes_find_each_other_and_one_refusal_ends_the_job(world):
    world.will(["hang", "refuse"])
    launch(topology="h100-16")
    work()
    for rank, start in enumerate(world.await_starts(2)):
        names = ("JAXEMB_COORDINATOR", "JAXEMB_PROCESSES", "JAXEMB_PROCESS", "JAX_PLATFORMS")
        told = [start["environment"][name] for name in names]
        assert told == ["127.0.0.1:29400", "2", str(rank), "cuda,cpu"]
        assert "jax[cuda]==" in Path(start["cwd"], "jaxemb-launch/uv-calls").read_text()
    report = launch(action="status")
    assert (report["state"], report["error"]) == ("refused", "The corpus is empty.")


@pytest.mark.parametrize("fault", ["no-card", "no-packages"])
def test_a_machine_that_is_not_fit_trains_nothing(world, fault):
    (world.folder / fault).touch()
    if fault == "no-packages":
        world.program("uv", "exit 2")  # Its status, and no refusal of ours.
    launch(topology="h100-1")
    work()
    report = launch(action="status")
    assert (report["state"], report["job_state"]) == ("crashed", "FAILED_SETUP")
    assert report["notes"] and not world.starts()


def test_crashes_are_counted_across_machines_and_a_preemption_is_not(world, bucket):
    world.will(["train"], ["crash"], ["abort"], ["finish"])
    launch(out=bucket, restarts=1)
    with subprocess.Popen(["sky", "work"]):
        group = os.getpgid(world.await_starts(1)[0]["pid"])
        for number in (signal.SIGTERM, signal.SIGHUP):  # As systemd sends them.
            os.killpg(group, number)
    assert len(world.starts()) == 3 and world.saved() == 1
    assert launch(out=bucket, action="status")["state"] == "crashed"


def test_nothing_is_submitted_that_is_known_to_fail(world, bucket, monkeypatch):
    monkeypatch.setattr(preflight, "check", CHECK)
    with pytest.raises(jaxemb.JaxembError, match="No such file"):
        launch(out=bucket, corpus=f"{bucket}/missing.txt")
    assert launch(out=bucket, topology="L4:4")["job"] == "1"


def test_one_job_at_a_time(world):
    write_config(out="gs://bucket/run", name="s")
    assert launch(action="status")["state"] == "absent"
    script = Path(launch()["script"])
    for status, state in (("RECOVERING", "queued"), ("RUNNING", "running")):
        with sky(world) as now:
            now["jobs"][0]["status"] = status
        again = launch()
        assert (again["state"], again["started"]) == (state, False)
    with pytest.raises(jaxemb.JaxembError, match="busy with another command"):
        launch(topology="h100-8")
    with pytest.raises(jaxemb.JaxembError, match="busy with another run"):
        launch(out="gs://bucket/other", action="delete")
    with sky(world) as now:
        now["jobs"][0]["status"] = "CANCELLING"
    with pytest.raises(jaxemb.JaxembError, match="still ending"):
        launch()
    assert launch()["job"] == "2"
    stopped = launch(action="stop")
    assert (stopped["state"], stopped["job"]) == ("stopped", "2") and not script.parent.exists()
    assert launch(action="delete")["state"] == "absent"


@pytest.mark.parametrize("script", ["echo 'The server is away.' >&2; exit 1", "echo A table"])
def test_a_queue_that_cannot_be_read_is_not_taken_for_empty(world, script):
    world.program("sky", script)
    with pytest.raises(jaxemb.JaxembError, match="sky jobs queue"):
        launch()


def test_values_stay_text_and_only_the_run_that_was_found_is_overwritten(world, monkeypatch):
    monkeypatch.setattr(hooks, "mark_of", lambda out: "old-finished")
    out, other = f"gs://bucket/{HOSTILE}", "gs://bucket/a\nrun: x\x85\t$HOME"
    Path(HOSTILE).write_text("more words\n")
    launch(out=out, corpus=[HOSTILE, other], overwrite=True)
    work()
    [start] = world.starts()
    assert start["arguments"][1:5] == [hooks.__name__, "overwrite", out, "old-finished"]
    parsed = parse_args(start["arguments"][5:])
    assert parsed.out == out and parsed.corpus[1] == other and not parsed.overwrite
    assert Path(start["cwd"], parsed.corpus[0]).read_text() == "more words\n"
    assert "JAXEMB_COORDINATOR" not in start["environment"]
    assert not list(Path().rglob("hacked"))


def test_the_token_reaches_the_run_and_nothing_else(world, cli, monkeypatch):
    words = ["launch", "c.toml", "--on=skypilot", "--send-hf-token", "--json"]
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert "found no token" in cli(*words)[2]
    monkeypatch.setattr("huggingface_hub.get_token", lambda: TOKEN)
    shown = [cli(*words, "--dry-run"), cli(*words)]
    work()
    with sky(world) as state:
        state["broken"] = True
    shown.append(cli(*words))
    assert [status for status, *_ in shown] == [0, 0, 2]
    assert world.starts()[0]["environment"]["HF_TOKEN"] == TOKEN
    written = [file.read_bytes() for file in world.folder.glob("cache/jaxemb/skypilot/*/*")]
    assert written and TOKEN not in repr([shown, world.calls(), written])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out=run"], "machines go away"),
        (["--out=gs://bucket/"], "gs://BUCKET/PATH"),
        (["--topology=b200-8"], "2xB200:8"),
        (["--topology=2xtpu-v6e-slice:4"], "Unknown --topology"),
        (["--topology=h100-12"], "whole hosts"),
        (["--infra=gcp/r/a", "--zone=b"], "two zones"),
    ],
)
def test_a_mistake_is_refused_before_sky_is_asked(world, cli, words, message):
    status, _, err = cli("launch", "c.toml", "--on=skypilot", *words)
    assert status == 2 and message in err and not world.calls()


@pytest.mark.skipif(not SKYPILOT.exists(), reason="`make skypilot` installs SkyPilot's parser")
@pytest.mark.slow
def test_skypilot_itself_reads_what_we_mean(world):
    def tpu(name, image, **more):
        arguments = {"runtime_version": image} | more
        return {"cloud": "GCP", "accelerators": {name: 1}, "accelerator_args": arguments}

    cases = [
        ({}, tpu("tpu-v5litepod-8", "v2-alpha-tpuv5-lite") | {"use_spot": False}),
        (
            {"topology": "v6e-32", "spot": True, "queued": True, "zone": "us-east5-b"},
            tpu("tpu-v6e-32", "v2-alpha-tpuv6e", gcp_queued_resource=True)
            | {"num_nodes": 1, "use_spot": True, "zone": "us-east5-b"},
        ),
        ({"topology": "tpu-v3-8", "runtime_version": HOSTILE}, tpu("tpu-v3-8", HOSTILE)),
        (
            {"topology": "v5p-8", "infra": "k8s/mine", "zone": "z"},
            {"cloud": "Kubernetes", "region": "mine", "accelerators": {"tpu-v5p-4": 1}},
        ),
        ({"topology": "tpu-v6e-slice:16"}, {"accelerators": {"tpu-v6e-slice": 16}}),
        (
            {"topology": "a100-40gb-4", "send_hf_token": True, "out": f"gs://b/{HOSTILE}"},
            {"cloud": None, "accelerators": {"A100": 4}, "secrets": {"HF_TOKEN": TOKEN}},
        ),
        (
            {"topology": "a100-1", "disk_gb": 900},
            {"accelerators": {"A100-80GB": 1}, "disk_size": 900},
        ),
        (
            {"topology": "h100-16", "infra": "aws/us-east-1", "zone": "us-east-1a"},
            {"cloud": "AWS", "zone": "us-east-1a", "accelerators": {"H100": 8}, "num_nodes": 2},
        ),
        ({"topology": "3xB200:8"}, {"accelerators": {"B200": 8}, "num_nodes": 3, "secrets": {}}),
    ]
    commands = []
    for number, (options, wanted) in enumerate(cases):
        planned = launch(dry_run=True, name=f"job{number}", **options)
        [(name, text)] = planned["files"].items()
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
        commands.append(planned["commands"][-1])
        ours = yaml.safe_load(text)
        wanted |= {"name": f"job{number}", "run": ours["run"], "metadata": ours["_metadata"]}
    commands += [
        [word.replace("JOB", "7") for word in words]
        for action in ("logs", "stop")
        for words in launch(dry_run=True, action=action)["commands"]
    ]
    environment = {"HOME": str(world.folder), "PATH": os.defpath, "HF_TOKEN": TOKEN}
    environment |= {
        f"SKYPILOT_DISABLE_{what}": "1" for what in ("USAGE_COLLECTION", "LOCAL_API_SERVER")
    }
    words, asked = [SKYPILOT, "-I", HERE / "sky_parser.py"], json.dumps(commands)
    output = subprocess.check_output(words, input=asked, env=environment, text=True)
    answer = json.loads(output.splitlines()[-1])

    *tasks, queue, logs, _, cancel = answer["commands"]
    for task, (_, wanted) in zip(tasks, cases, strict=True):
        assert {key: task[key] for key in wanted} == wanted
        assert task["job_recovery"]["recover_on_exit_codes"] == [75, 143]
        assert not task["job_recovery"].get("max_restarts_on_errors")
    assert queue["all"] and queue["verbose"] and queue["output_format"] == "json"
    assert (logs["job_id"], logs["follow"]) == (7, False)
    assert (cancel["job_ids"], cancel["yes"]) == ([7], True)
    assert {"job_id", "job_name", "status", "metadata", "failure_reason"} <= {*answer["fields"]}
    for status, has_ended in answer["statuses"].items():
        assert ScheduledJob("7", status, skypilot._state(status, "")).is_alive != has_ended
