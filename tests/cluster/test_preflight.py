"""What is refused, or answered, before any machine is paid for."""

import json
import sys
from pathlib import Path

import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.cluster import preflight
from jaxemb.cluster.config import read_experiment
from jaxemb.io import gcs
from tests.cluster.slices import changes, launch
from tests.cluster.world import write_config
from tests.helpers import ROOT, topic_lines

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="a worker has flock and setsid"),
    pytest.mark.usefixtures("quick"),
]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"out": "run", "spot": True}, "loses its disk"),
        ({"out": "run", "queued": True}, "cannot be stopped"),
        ({"out": "gs://no-such-bucket/run"}, "does not exist"),
        ({"out": "{}/mine"}, "is not a run"),
        ({"corpus": "{}/*.parquet"}, "No such file"),
        ({"init": "{}/parent"}, "No such file"),
        ({"corpus": "{}/mine"}, "no room to tokenise"),
        ({"corpus": "tfds:wikipedia/20230601.en", "data_dir": "sets"}, "needs apache-beam"),
        ({"dim": 9999}, "does not fit a v5e-8.* Lower it"),
        ({"name": "locked"}, "ssh-add"),
    ],
)
def test_what_can_be_known_is_refused_before_a_slice_is_made(
    world, bucket, monkeypatch, keys, message
):
    gcs.write(f"{bucket}/mine/notes.txt", b"mine")
    monkeypatch.setattr(preflight, "_BYTES_WORTH_PREPARING", 1)
    monkeypatch.setattr(preflight, "_BYTES_OF_DISK", 1)
    if "dim" in keys:
        sizes = {"bytes_per_device": 30, "bytes_available": 16, "state_bytes_per_device": 1}
        plan = {"fits": False, "estimated": True, "advice": ["Lower it."]}
        (world.folder / "plan").write_text(json.dumps(plan | sizes))
    if "name" in keys:
        monkeypatch.setenv("HOME", str(world.folder))
        (world.folder / ".ssh/google_compute_engine").mkdir(parents=True)
        for tool in ("ssh-keygen", "ssh-add"):
            world.program(tool, "exit 1")
    keys = {key: x.format(bucket) if isinstance(x, str) else x for key, x in keys.items()}
    write_config(**{"out": f"{bucket}/run"} | keys)
    with pytest.raises(JaxembError, match=message):
        launch()
    assert not changes(world)


def test_a_finished_run_needs_no_slice(world, bucket):
    gcs.write(corpus := f"{bucket}/a.txt", "\n".join(topic_lines(50)).encode())
    settings = {"out": f"{bucket}/run", "preset": "tiny", "steps": 2, "devices": 1}
    model = jaxemb.train("word2vec", corpus, tensorboard=False, **settings)
    write_config(corpus=corpus, **settings)
    assert launch()["result"] == model.summary
    with pytest.raises(JaxembError, match="has finished training on"):
        launch(corpus="corpus.txt")
    gcs.write(corpus, b"other text")
    with pytest.raises(JaxembError, match="they have changed"):
        launch()
    write_config(corpus=corpus, window=2, **settings)
    with pytest.raises(JaxembError, match="--window was"):
        launch()
    assert not changes(world)
    assert launch(overwrite=True)["started"]


@pytest.mark.slow
def test_the_real_plan_refuses_a_table_that_is_too_large(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"dim": 65_536, "max_vocab": 100_000, "topology": "v5e-1"}
    file = Path(write_config(corpus="gs://bucket/unread", out=None, **sizes))
    with pytest.raises(JaxembError, match="does not fit a v5e-1"):
        preflight._check_fits(read_experiment(file, {"out": "run"}))


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("experiments/*-paper.toml")), ids=lambda file: file.stem
)
def test_a_shipped_config_needs_nothing_but_a_bucket(file):
    [corpus] = read_experiment(file, {}).inputs["corpus"]
    assert corpus.startswith("hf://datasets/")
    assert jaxemb.launch(file, on="tpu", dry_run=True)["commands"]
