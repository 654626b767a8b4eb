"""Files and settings that claim too much, or that point outside their folder."""

import json
import os
import shutil
import struct

import h5py
import pytest

import jaxemb
from tests.helpers import edit_json, run_process, snapshot
from tests.stored import make

STORED = make.HERE / "format-1"
CAPPED = (
    "resource.setrlimit(resource.RLIMIT_AS, (6 << 30,) * 2); "
    "resource.setrlimit(resource.RLIMIT_CPU, (60, 60))"
)


def refusal_under_a_cap(*words):
    result = run_process(*words, setup=CAPPED)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1000000000000 2\ncat 0.5 1.5\n", "promises 1,000,000,000,000 rows"),
        (b"1000000000000 2\ncat " + struct.pack("<2f", 1, 2), "promises 1,000,000,000,000 rows"),
        (b"1 999999999\ncat 0.5 1.5\n", "the limit is 65,536"),
        (b"1 999999999\ncat " + struct.pack("<2f", 1, 2), "the limit is 65,536"),
        (struct.pack("<Q", 2**32 - 1) + b"{", "damaged safetensors"),
    ],
)
def test_a_header_is_not_taken_at_its_word(content, message, tmp_path):
    (tmp_path / "vectors").write_bytes(content)
    assert message in refusal_under_a_cap("info", tmp_path / "vectors")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("gpt --dim 65536 --layers 1000", "The model needs"),
        ("gpt --preset tiny --context 65536 --batch-size 1 --steps 1", "memory"),
    ],
)
def test_a_model_or_a_step_beyond_memory_is_refused(flags, message, corpus_file, tmp_path):
    model, *rest = flags.split()
    assert message in refusal_under_a_cap("train", model, corpus_file, "--out", tmp_path, *rest)


@pytest.fixture
def exported(tmp_path):
    def export(name, format):
        return jaxemb.load(STORED / name).export(tmp_path / name, format)

    return export


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id2label": None, "num_labels": 10**12}, "num_labels"),
        ({"num_hidden_layers": 10**12}, "at most 1,024"),
        ({"hidden_size": 65_536, "num_hidden_layers": 1024}, "has shape"),
        ({"jaxemb_longest_answer": 0}, "jaxemb_longest_answer"),
        ({"jaxemb_overlap": -1}, "jaxemb_overlap"),
    ],
)
def test_a_config_that_claims_too_much(changes, message, exported):
    edit_json((folder := exported("tuned-bert", "hf")) / "config.json", **changes)
    with pytest.raises(jaxemb.JaxembError, match=message):
        jaxemb.load(folder)


def test_a_token_with_a_huge_id(exported):
    file = exported("bert", "hf") / "tokenizer.json"
    model = json.loads(file.read_text())["model"]
    edit_json(file, model=model | {"vocab": model["vocab"] | {"far": 4 * 10**9}})
    with pytest.raises(jaxemb.JaxembError, match="the id 4,000,000,000"):
        jaxemb.load(file.parent)


def test_elmos_tensors_must_be_there_and_fit_in_memory(exported):
    with h5py.File((folder := exported("elmo", "elmo")) / "weights.hdf5", "r+") as file:
        file.create_dataset("char_embed", file.pop("char_embed").shape, "f4")
    with pytest.raises(jaxemb.JaxembError, match="char_embed was never written"):
        jaxemb.load(folder)
    lstm = json.loads((folder / "options.json").read_text())["lstm"]
    edit_json(
        folder / "options.json",
        lstm=lstm | {"dim": 65_536, "projection_dim": 32_768, "n_layers": 64},
    )
    with pytest.raises(jaxemb.JaxembError, match=r"needs [\d,.]+ GB"):
        jaxemb.load(folder)


def test_deep_nesting_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("[" * 10**6)
    with pytest.raises(jaxemb.JaxembError, match="not valid JSON"):
        jaxemb.load(tmp_path)


def moved_outside(entry, tmp_path):
    entry.symlink_to(outside := shutil.move(entry, tmp_path / "outside"))
    return outside


@pytest.mark.parametrize(
    ("name", "format", "entry"),
    [
        ("gpt", "hf", "model.safetensors"),
        ("gpt", "hf", "tokenizer.json"),
        ("bert", "sentence-transformers", "1_Pooling"),
        ("bert", "sentence-transformers", "1_Pooling/config.json"),
        ("elmo", "elmo", "vocab.txt"),
    ],
)
def test_a_link_out_of_a_models_folder_is_not_followed(name, format, entry, exported, tmp_path):
    moved_outside((folder := exported(name, format)) / entry, tmp_path)
    with pytest.raises(jaxemb.JaxembError, match="outside its folder"):
        jaxemb.load(folder)


def test_links_as_in_the_hubs_cache_are_followed_and_a_pipe_is_not_waited_for(exported, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for file in list((folder := exported("gpt", "hf")).iterdir()):
        file.symlink_to(shutil.move(file, blobs))
    assert jaxemb.load(folder).words == jaxemb.load(STORED / "gpt").words
    os.mkfifo(folder / "added_tokens.json")
    with pytest.raises(jaxemb.JaxembError, match="a pipe"):
        jaxemb.load(folder)


@pytest.mark.parametrize("entry", ["metrics.jsonl", "tokenizer", "checkpoints/10", "run.json"])
def test_a_run_is_neither_read_nor_written_through_a_link(entry, tmp_path):
    run = shutil.copytree(STORED / "stopped-nnlm", tmp_path / "run")
    moved_outside(run / entry, tmp_path)
    before = snapshot(tmp_path)
    for use in (jaxemb.load, lambda out: make.train("nnlm", out, overwrite=True)):
        with pytest.raises(jaxemb.JaxembError, match="outside its folder"):
            use(run)
    assert snapshot(tmp_path) == before


def test_a_runs_record_cannot_name_another_file(tmp_path):
    file = shutil.copytree(STORED / "glove", tmp_path / "run") / "run.json"
    edit_json(file, corpus=json.loads(file.read_text())["corpus"] | {"counts": "../secret"})
    with pytest.raises(jaxemb.JaxembError, match="damaged"):
        jaxemb.load(file.parent)
