"""A prepared corpus gives each model what its own reading of the text would."""

import json
import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError, models
from jaxemb.api.train import Request
from jaxemb.config import read_settings
from jaxemb.data import prepared, preparing
from jaxemb.data.corpus import LINE_END, LocalIds
from jaxemb.io import gcs
from jaxemb.runs.directory import Run
from tests.bucket_server import Handler
from tests.helpers import topic_lines

QUICK = {"preset": "tiny", "steps": 4, "devices": 1, "tensorboard": False, "progress": False}
AGAIN = "tokenised again"


@pytest.fixture(scope="module")
def text(made_once):
    """Files with and without a last line end, and records, of which one is empty."""

    def write(folder):
        folder.mkdir()
        lines = topic_lines(120)
        (folder / "a.txt").write_text("\n".join(lines[:50]) + "\n\nNew York is Rare.\n" * 9)
        (folder / "b.txt").write_text("\n".join(lines[50:100]) + " 我们在北京学习")
        texts = [*lines[100:], "", "two\n\nparts\n", "unique " + "x" * 1001]
        (folder / "c.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))

    return made_once("to-prepare", write)


@pytest.fixture(scope="module")
def words(text, made_once):
    def make(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(preparing, "SHARD_CHARACTERS", 300)
            jaxemb.prepare(text, out=folder, workers=2)
        assert len(list((folder / "text").iterdir())) > 3

    return made_once("prepared", make)


@pytest.fixture
def read(tmp_path):
    def read(model, corpus, **given):
        """The vocabulary, and the corpus as words. Rare ones are spelt out."""
        config = read_settings(models.config_type(model), given)[0]
        request = Request(model, config, given, Run(tmp_path / "run"))
        found = request.read(request.open(corpus), tmp_path / "ids")
        ids, rare = np.concatenate([*found.blocks()]).tolist(), found.vocabulary.rare
        if model in ("word2vec", "glove"):  # Blank lines mean nothing to these.
            ids = [b for a, b in zip([LINE_END, *ids], ids, strict=False) if not a == b == LINE_END]
        spelt = [rare[-3 - one] if one < -2 else one for one in ids]
        summary = found.summary.tokens, found.summary.unknown
        return found.vocabulary.words, found.vocabulary.counts.tolist(), spelt, summary

    return read


@pytest.mark.parametrize(
    ("model", "given", "is_cut_again"),
    [
        ("word2vec", {}, False),
        ("word2vec", {"min_count": 1, "max_vocab": 20}, False),
        ("word2vec", {"phrases": True}, False),
        ("word2vec", {"tokenizer": "chars"}, True),
        ("glove", {}, False),
        ("nnlm", {}, False),
        ("elmo", {}, False),
        ("gpt", {"max_vocab": 300, "documents": "files"}, True),
        ("bert", {"max_vocab": 300}, True),
    ],
)
def test_any_model_reads_what_it_would_from_the_text(
    text, words, read, caplog, model, given, is_cut_again
):
    assert read(model, words, **given) == read(model, text, **given)
    assert (AGAIN in caplog.text) == is_cut_again


@pytest.mark.parametrize("model", ["gpt", "bert"])
def test_subwords_are_used_unless_the_user_wants_others(text, words, read, tmp_path, caplog, model):
    jaxemb.prepare(words, out=(folder := tmp_path / "ready"), model=model, max_vocab=300)
    assert read(model, folder) == read(model, text, max_vocab=300)
    assert read(model, folder, tokenizer=str(folder / "tokenizer")) == read(model, folder)
    assert len(jaxemb.train(model, folder, **QUICK)) == len(read(model, folder)[0])
    assert AGAIN not in caplog.text
    assert read(model, folder, tokenizer="chars") == read(model, text, tokenizer="chars")
    assert AGAIN in caplog.text


def test_baskets_keep_their_separator(tmp_path, cli):
    Path("baskets.csv").write_text("whole milk,tea\ntea,jam\n")
    assert cli("prepare", "baskets.csv", "--token-separator=,", "--out=ready")[0] == 0
    model = jaxemb.train("word2vec", "ready", min_count=1, **QUICK)
    assert (model.embed(["whole milk,jam"], pool="word")[0] == model[["whole milk", "jam"]]).all()


def test_a_run_on_a_bucket_reads_by_ranges_and_resumes(text, words, bucket, tmp_path, stop_after):
    ready, out = f"{bucket}/ready", tmp_path / "run"
    assert jaxemb.prepare(text, out=ready, workers=1)["tokens"] > 1000
    assert gcs.read(f"{ready}/tokens.bin") == (words / "tokens.bin").read_bytes()
    Handler.requests.clear()
    stop_after(2)
    with pytest.raises(KeyboardInterrupt):
        jaxemb.train("nnlm", ready, out=out, checkpoint_every=2, **QUICK)
    assert not (out / "tokens.bin").exists()
    found = jaxemb.train("nnlm", ready, out=out, **QUICK).vectors
    assert not [path for _, path, _ in Handler.requests if "/text/" in path]
    assert (found == jaxemb.train("nnlm", text, **QUICK).vectors).all()


@pytest.mark.parametrize("free", [0, 10**12])
def test_ranges_give_the_ids_of_the_file(bucket, tmp_path, monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(free))
    monkeypatch.setattr(prepared, "_KEPT_BLOCK", 4096)
    (ids := np.arange(100_001, dtype="<i4")).tofile(tmp_path / "ids")
    gcs.upload(tmp_path / "ids", f"{bucket}/ids")
    remote = prepared.RemoteIds(gcs.find(f"{bucket}/ids"))
    Handler.requests.clear()
    positions = np.array([[-1, 5, 1023, 1024], [70_000, 100_000, 200_000, 5]])
    assert (remote.take(positions) == positions.clip(0, 100_000)).all()
    asked = [[*map(int, wanted[6:].split("-"))] for *_, wanted in Handler.requests]
    assert len(asked) == 3 and sum(last - first for first, last in asked) < ids.nbytes / 5
    for file in (remote, LocalIds(tmp_path / "ids")):
        assert (file.read(4000, 96_001) == ids[4000:]).all()
        assert file.spans(np.array([100_000, 9]), 2).tolist() == [[100_000, LINE_END], [9, 10]]
    Handler.requests.clear()
    remote.take(positions)
    assert bool(Handler.requests) == (not free)
    gcs.write(f"{bucket}/ids", ids[::-1].tobytes())
    if not free:
        with pytest.raises(JaxembError, match="does not exist"):
            remote.take(positions)


def test_nothing_is_replaced_unasked_and_damage_is_named(text, words, tmp_path):
    folder = shutil.copytree(words, tmp_path / "ready")
    with pytest.raises(JaxembError, match="Pass --overwrite"):
        jaxemb.prepare(["a b"], out=folder)
    with pytest.raises(JaxembError, match="not a prepared corpus"):
        jaxemb.prepare(["a b"], out=text, overwrite=True)
    with pytest.raises(JaxembError, match="no words"):
        jaxemb.prepare([" "], out=folder, overwrite=True)
    assert (folder / "tokens.bin").read_bytes() == (words / "tokens.bin").read_bytes()
    assert jaxemb.prepare(["a b"], out=folder, overwrite=True)["vocab_size"] == 2
    assert len(list((folder / "text").iterdir())) == 1
    (folder / "tokens.bin").write_bytes(b"")
    with pytest.raises(JaxembError, match="missing or cut off"):
        jaxemb.train("word2vec", folder, min_count=1)
