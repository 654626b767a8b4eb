"""A bucket that is out of reach, that refuses, or that another run is using."""

import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.io import buckets, gcs
from jaxemb.runs.bucket import LEASE, BucketRun, Lease
from tests.bucket_server import HUNG_UP, Handler
from tests.helpers import run_process, topic_lines

QUICK = {"preset": "tiny", "steps": 4, "devices": 1, "tensorboard": False, "progress": False}


@pytest.fixture
def refusing(monkeypatch):
    """Has the server answer a request with the status that a function gives, if it gives one."""
    usual = Handler.refusal
    monkeypatch.setattr(gcs, "LONGEST_PAUSE", 0.001)
    return lambda fault: monkeypatch.setattr(Handler, "refusal", lambda r: fault(r) or usual(r))


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr("jaxemb.runs.bucket.SECONDS_TO_RENEW", 0.05)
    monkeypatch.setattr("jaxemb.runs.bucket.SECONDS_TO_EXPIRE", 1.0)


def elsewhere(url, name):
    """The run as another machine has it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", f"{os.environ['XDG_CACHE_HOME']}-{name}")
        (claim := (run := BucketRun(url, "runs")).claim()).__enter__()
    return run, claim


def test_a_run_outlasts_outages_with_the_same_bytes(bucket, refusing, tmp_path):
    """Each is of more failures than gcsfs alone would take, and some fall within Orbax's work."""
    faults = itertools.cycle([None] * 23 + [HUNG_UP, HTTPStatus.SERVICE_UNAVAILABLE] * 7)
    refusing(lambda request: "gcsfs" in request.headers["User-Agent"] and next(faults))
    jaxemb.train("word2vec", topic_lines(50), out=f"{bucket}/run", checkpoint_every=2, **QUICK)
    jaxemb.train("word2vec", topic_lines(50), out=tmp_path / "run", **QUICK)
    found = gcs.read(f"{bucket}/run/vectors.safetensors")
    assert found == (tmp_path / "run/vectors.safetensors").read_bytes()


@pytest.mark.slow
def test_a_command_outlasts_outages_within_a_checkpoint(bucket, refusing, corpus_file):
    """Every client is cut off twice, for a second or for JAXEMB_OUTAGE_SECONDS."""
    seconds, began = float(os.environ.get("JAXEMB_OUTAGE_SECONDS", "1")), {}

    def outage(request):
        for first in ("manifest.ocdbt", "commit_success.txt"):
            if request.command == "POST" and first in request.path:
                began.setdefault(first, time.monotonic())
        return any(time.monotonic() < start + seconds for start in began.values()) and HUNG_UP

    refusing(outage)
    words = ["train", "word2vec", corpus_file, "--preset=tiny", "--steps=4", "--devices=1"]
    ended = run_process(*words, "--no-tensorboard", f"--out={bucket}/cut", "--checkpoint-every=2")
    assert ended.returncode == 0, ended.stderr
    jaxemb.train("word2vec", corpus_file, out=f"{bucket}/whole", preset="tiny", steps=4, devices=1)
    cut, whole = (gcs.read(f"{bucket}/{run}/vectors.safetensors") for run in ("cut", "whole"))
    assert len(began) == 2 and cut and cut == whole


def test_an_outage_that_does_not_end_has_a_status_of_its_own(bucket, refusing, cli, monkeypatch):
    monkeypatch.setattr(gcs, "SECONDS_OF_PATIENCE", 0.1)
    refusing(lambda request: HTTPStatus.TOO_MANY_REQUESTS)
    status, _, err = cli("train", "word2vec", "corpus.txt", "--out", bucket)
    assert status == 75 and "unavailable (status 429)" in err


def test_a_refusal_is_not_taken_for_an_empty_folder(bucket, refusing, cli):
    jaxemb.train("word2vec", topic_lines(50), out=bucket, **QUICK)
    copy = BucketRun(bucket, "runs")
    before = set(copy.path.rglob("*"))
    refusing(lambda request: "prefix" in request.query and HTTPStatus.FORBIDDEN)
    for attempt in (copy.fetch, copy.saved_steps, lambda: buckets.matches(f"{bucket}/*")):
        with pytest.raises(JaxembError, match="Forbidden") as raised:
            attempt()
        assert not isinstance(raised.value, jaxemb.TransientError)
    assert copy.vectors in before == set(copy.path.rglob("*"))


def test_a_glob_lists_only_where_it_can_match(bucket):
    for name in ("part-1/a.txt", "part-1/deep/b.txt", "part-2/a.txt", "images/a.txt"):
        gcs.write(f"{bucket}/{name}", b"a")
    Handler.requests.clear()
    assert len(buckets.matches(f"{bucket}/part-*/*.txt")) == 2
    folder = bucket.rpartition("/")[2]
    listed = [path.partition(f"prefix={folder}/")[2] for _, path, _ in Handler.requests]
    assert listed == [f"{prefix}&delimiter=/" for prefix in ("part-", "part-1/", "part-2/")]


def test_orbax_gets_the_tested_client_even_beside_tensorflow(bucket, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was used')")
    code = f"""from jaxemb.io import gcs
gcs.as_path("{bucket}/a").write_text("a")
import fsspec
print(type(fsspec.filesystem("gcs")).__name__)"""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("EPATH", "GCSFS"))}
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=inherited)
    assert said.split() == [b"GCSFileSystem"] and gcs.read(f"{bucket}/a") == b"a"


def test_a_second_machine_is_kept_out_until_the_first_has_left(bucket, short_leases):
    _, claim = elsewhere(bucket, "first")
    with pytest.raises(JaxembError, match="Another process is training"):
        jaxemb.train("word2vec", topic_lines(50), out=bucket, **QUICK)
    claim.__exit__(None, None, None)
    assert not gcs.objects_at(bucket)


def test_one_of_many_gets_the_lease(bucket, short_leases, tmp_path):
    def take(number):
        try:
            (held := Lease(bucket, tmp_path / str(number)).held()).__enter__()
        except JaxembError:
            return None
        return held

    with ThreadPoolExecutor(6) as pool:
        [winner] = filter(None, list(pool.map(take, range(6))))
    winner.__exit__(None, None, None)


def test_a_holder_that_was_cut_off_is_replaced_and_writes_no_more(
    bucket, short_leases, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Lease, "_keep", lambda *_: None)
        first, claim = elsewhere(bucket, "first")
    _, second = elsewhere(bucket, "second")
    first.metrics.write_text("stale")
    with pytest.raises(JaxembError, match="has taken over"):
        first.share(first.metrics)
    claim.__exit__(None, None, None)
    assert [file.name for file in gcs.objects_at(bucket)] == [LEASE]
    second.__exit__(None, None, None)


def test_a_restart_on_the_same_machine_does_not_wait(bucket, tmp_path):
    Lease(bucket, tmp_path / "note")._take()  # And then it is killed.
    start = time.monotonic()
    with Lease(bucket, tmp_path / "note").held():
        assert time.monotonic() - start < 1.0


def test_a_lease_whose_answer_was_lost_is_still_ours(bucket, tmp_path, monkeypatch):
    write = gcs.write
    monkeypatch.setattr(gcs, "write", lambda *given: write(*given) and write(*given))
    with Lease(bucket, tmp_path / "note").held():
        assert gcs.objects_at(bucket)
    assert not gcs.objects_at(bucket)
