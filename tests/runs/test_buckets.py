"""Runs and inputs on gs://, against an emulator."""

import gzip
import os
import shutil
from http import HTTPStatus
from unittest import mock

import numpy as np
import pytest
import tensorstore

import jaxemb
from jaxemb import JaxembError
from jaxemb.data.sources import open_source
from jaxemb.io import buckets, gcs
from jaxemb.io.reading import Decoding
from jaxemb.runs.bucket import BucketRun
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from jaxemb.training import loop
from tests.api.test_validations import paired
from tests.bucket_server import Handler
from tests.helpers import topic_lines


def put(url, data):
    gcs.write(url, data)


def names_in(url):
    return {file.url.removeprefix(f"{url}/") for file in gcs.objects_at(url)}


@pytest.mark.parametrize(
    ("name", "words"),
    [("", "a b c d"), ("/x/", "b c d"), ("/*.txt", "a"), ("/*/b*", "b"), ("/**/*.txt", "a b d")],
)
def test_a_corpus_is_a_file_a_folder_or_a_glob(bucket, name, words):
    files = {"a.txt": b"a", "x/b.txt": b"b", "x/c.gz": gzip.compress(b"c"), "x/y/d.txt": b"d"}
    others = ("x/.hidden.txt", "x/Thumbs.db", "run/run.json", "run/tokenizer/vocab.json")
    for file, data in (files | dict.fromkeys(others, b"{}")).items():
        put(f"{bucket}/{file}", data)
    assert "".join(open_source(bucket + name, Decoding()).passages).split() == words.split()


def test_a_run_is_whole_on_the_bucket_and_is_replaced_only_when_asked(bucket, tmp_path, caplog):
    put(corpus := f"{bucket}/corpus.txt", "\n".join(topic_lines(200)).encode())

    def train(**changes):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # As on another machine.
        settings = {"preset": "tiny", "steps": 5, "devices": 1, "tensorboard": False} | changes
        return jaxemb.train("glove", corpus, out=f"{bucket}/run", **settings)

    first = train()
    put(f"{bucket}/run/notes.txt", b"mine")
    assert (train().vectors == first.vectors).all()
    with pytest.raises(JaxembError, match=f"{bucket}/run has other settings: --window was 5"):
        train(window=2)
    second = train(window=2, steps=3, overwrite=True)

    kept = {name.partition("/")[0].partition("-")[0] for name in names_in(f"{bucket}/run")}
    expected = "run.json result.json metrics.jsonl vectors.safetensors notes.txt"
    assert kept == {*expected.split(), "tokenizer", "checkpoints", "counts"}
    assert BucketRun(f"{bucket}/run").saved_steps() == [3]
    shutil.rmtree(tmp_path / "cache")
    loaded = jaxemb.load(f"{bucket}/run")
    assert (loaded.vectors == second.vectors).all() and (loaded.vectors != first.vectors).any()
    assert not list(tmp_path.rglob("counts-*"))  # Only `ratios` needs them.
    assert loaded.ratios("cat0", "car0", ["cat1"])

    gcs.delete(f"{bucket}/run/checkpoints/3/commit_success.txt")
    assert BucketRun(f"{bucket}/run").saved_steps() == []


@pytest.mark.parametrize("file", ["notes.txt", "run.json"])
def test_a_folder_that_is_no_run_is_left_alone(bucket, file):
    put(f"{bucket}/{file}", b"{}")
    with pytest.raises(JaxembError, match="holds files and is not a run"):
        jaxemb.train("word2vec", topic_lines(50), out=bucket, overwrite=True)
    assert names_in(bucket) == {file}


def test_a_vector_file_loads_and_a_changed_one_is_fetched_again(bucket):
    for word in ("old", "new"):
        put(f"{bucket}/v.txt", f"{word} 1 2\nother 3 4\n".encode())
        assert jaxemb.load(f"{bucket}/v.txt").words == [word, "other"]


@pytest.mark.parametrize(
    ("name", "message"), [("/none.txt", "No such file"), ("/../x", "not of the form gs://")]
)
def test_a_bad_name_is_refused(bucket, name, message):
    with pytest.raises(JaxembError, match=message):
        jaxemb.train("word2vec", bucket + name)


def test_a_name_that_would_be_taken_for_a_pattern_is_refused(bucket, corpus_file):
    with pytest.raises(JaxembError, match=r"cannot have \*, \? or \["):
        jaxemb.train("word2vec", corpus_file, out=f"{bucket}/run[1]")


def test_the_emulator_keeps_generations_as_tensorstore_needs(bucket):
    """Without them, a checkpoint fails only now and then, when its manifest is written twice."""
    store = tensorstore.KvStore.open(f"{bucket}/").result()
    store.write("manifest", b"first").result()
    seen = store.read("manifest").result().stamp.generation
    for value in (b"second", b"too late"):
        store.write("manifest", value, if_equal=seen).result()
    assert store["manifest"] == b"second"


def test_a_checkpoint_that_the_bucket_refuses_is_reported_with_the_reason(bucket, monkeypatch):
    def refusal(request):
        return HTTPStatus.BAD_REQUEST if "manifest.ocdbt" in request.path else None

    monkeypatch.setattr(Handler, "refusal", refusal)
    with pytest.raises(
        JaxembError, match=r"Cannot write the checkpoint .*: Bad Request\. "
    ) as said:
        jaxemb.train("word2vec", topic_lines(50), out=f"{bucket}/{'long' * 30}", steps=1, devices=1)
    assert str(said.value).count(bucket) == 1 and "spec" not in str(said.value)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "error",
    [ValueError("UNAVAILABLE: All attempts failed"), MemoryError(), OSError(24, os.strerror(24))],
)
def test_a_checkpoint_that_is_out_of_reach_is_not_taken_for_damaged(
    finished_run, monkeypatch, error, is_wrapped
):
    def refuse(*arguments, **options):
        if is_wrapped:  # As Orbax does when a part of an array cannot be read.
            raise Exception("Encountered error while reading array index: ()") from error
        raise error

    monkeypatch.setattr("orbax.checkpoint.Checkpointer.restore", refuse)
    with pytest.raises(JaxembError, match="just now"):
        restore_params(Run(finished_run))


def test_a_benchmark_is_read_from_a_bucket(bucket, finished_run):
    put(f"{bucket}/pairs.tsv", b"cat0\tcat1\t9\ncat0\tsky0\t1\n")
    [row] = jaxemb.load(finished_run).evaluate(similarity=f"{bucket}/pairs.tsv")
    assert (row["score"], row["covered"]) == (pytest.approx(1), 2)


def test_an_overwrite_that_fails_leaves_the_old_run(bucket, tmp_path, monkeypatch):
    settings = {"out": f"{bucket}/run", "preset": "tiny", "steps": 2, "tensorboard": False}
    old = jaxemb.train("word2vec", topic_lines(50), devices=1, **settings).vectors
    before = names_in(bucket)
    monkeypatch.setattr(loop, "_restore_or_start", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        jaxemb.train("word2vec", topic_lines(50), devices=1, dim=5, overwrite=True, **settings)
    shutil.rmtree(tmp_path / "cache")
    assert names_in(bucket) == before and (jaxemb.load(f"{bucket}/run").vectors == old).all()


def test_a_start_that_stays_the_best_comes_back_from_a_bucket(bucket, tmp_path):
    vectors = np.tile(np.eye(12), (3, 1)) / 10
    start = jaxemb.Model.from_vectors([f"{x}{n}" for x in "abc" for n in range(12)], vectors)
    settings = {"valid": paired(0), "steps": 100, "devices": 1, "init_rate": 1}
    jaxemb.train("word2vec", paired(1) * 50, init=start, out=bucket, **settings)
    saved = jaxemb.load(jaxemb.load(bucket).save(tmp_path / "saved"))
    assert saved.summary["best_step"] == 0
    np.testing.assert_allclose(saved.flax()[1]["params"]["inputs"], vectors, atol=1e-6)


def test_the_copies_used_longest_ago_make_room(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "_SMALL", 10)
    monkeypatch.setattr(buckets, "_MOST_BYTES", 250)
    copies = {}
    for name in "abac":
        monkeypatch.setattr(buckets, "_in_use", set())  # As in a new process.
        if name not in copies:
            put(f"{bucket}/{name}", b"x" * 100)
        copies[name] = buckets.readable_path(f"{bucket}/{name}")
    assert [name for name in copies if copies[name].exists()] == ["a", "c"]
