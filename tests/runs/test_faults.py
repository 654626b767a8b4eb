"""Commands that cross each other, and outputs that are cut short."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxemb
from jaxemb.io.writing import atomic_file
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from jaxemb.training import loop
from tests.helpers import edit_json, environment, snapshot
from tests.stored import make

STORED = make.HERE / "format-1"


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


def test_a_reader_follows_a_trainer_that_drops_the_checkpoint_under_it(
    copy_of, monkeypatch, caplog
):
    run, listed = Run(copy_of("stopped-nnlm")), Run.saved_steps

    def list_and_move_on(self):
        monkeypatch.setattr(Run, "saved_steps", listed)
        shutil.copytree(STORED / "nnlm/checkpoints/20", run.checkpoints / "20")
        run.remove_checkpoint("10")
        return [10]

    monkeypatch.setattr(Run, "saved_steps", list_and_move_on)
    assert (restore_params(run)["words"] == restore_params(Run(STORED / "nnlm"))["words"]).all()
    assert "damaged" not in caplog.text


@pytest.mark.slow
def test_a_model_notices_that_its_run_was_trained_anew(tmp_path):
    make.train("nnlm", tmp_path)
    model = jaxemb.load(tmp_path)
    make.train("nnlm", tmp_path, overwrite=True)
    with pytest.raises(jaxemb.JaxembError, match="Load it again"):
        model.generate("the")


def test_overwrite_leaves_nothing_of_the_old_run(copy_of):
    make.train("nnlm", run := copy_of("gpt"), overwrite=True)
    assert [file.name for file in (run / "tokenizer").iterdir()] == ["vocabulary.json"]


def test_overwrite_never_removes_its_own_source(copy_of):
    before, inside = snapshot(run := copy_of("glove")), run / "vectors.safetensors"
    lesson = {"task": "classify", "train": make.LABELLED, "dev": make.LABELLED}
    with pytest.raises(jaxemb.JaxembError, match="would be lost"):
        jaxemb.finetune(inside, out=run, overwrite=True, **lesson)
    with pytest.raises(jaxemb.JaxembError, match="would be lost"):
        make.train("nnlm", run, init=inside, overwrite=True)
    assert before.items() <= snapshot(run).items()


def test_a_read_only_run_can_be_read_and_not_trained(copy_of, monkeypatch):
    """Permissions do not hold for root, so the system's refusal is played."""

    def read_only(path, flags, *rest, plain=os.open, **options):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return plain(path, flags, *rest, **options)

    before = snapshot(run := copy_of("stopped-nnlm"))
    monkeypatch.setattr(os, "open", read_only)
    assert "cat" in jaxemb.load(run)
    with pytest.raises(jaxemb.JaxembError, match=r"Cannot write .*Read-only file system"):
        make.train("nnlm", run)
    assert snapshot(run) == before


def test_of_two_writers_the_slower_does_not_replace_the_quicker(tmp_path):
    with pytest.raises(jaxemb.JaxembError, match="exists"), atomic_file(tmp_path / "out"):
        (tmp_path / "out").write_text("first")
    assert snapshot(tmp_path) == {tmp_path / "out": b"first"}


@pytest.mark.parametrize("writing", ["atomic_file(out)", "atomic_folder(out, 'mark')"])
def test_sigterm_during_an_export_leaves_nothing(writing, tmp_path):
    program = (
        "import pathlib, signal; from jaxemb.io.writing import *; out = pathlib.Path('out')\n"
        f"with {writing}: signal.raise_signal(signal.SIGTERM)"
    )
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment())
    assert ended.returncode == -signal.SIGTERM and not list(tmp_path.iterdir())


def test_an_export_over_another_model_never_loads_as_a_mixture(tmp_path, monkeypatch):
    folder, replace = jaxemb.load(STORED / "bert").export(tmp_path / "model", "hf"), Path.replace

    def move_and_stop(file, target):
        replace(file, target)
        if target.parent == folder:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", move_and_stop)
    with pytest.raises(KeyboardInterrupt):
        jaxemb.load(STORED / "tuned-bert").export(folder, "hf", overwrite=True)
    with pytest.raises(jaxemb.JaxembError, match=r"no config\.json"):
        jaxemb.load(folder)


def test_a_checkpoint_cannot_name_an_array_outside_its_run(copy_of, tmp_path):
    plain = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
    plain.save(tmp_path / "outside", {"rows": np.ones(3)})
    params, name = copy_of("glove") / "checkpoints/20/params", str(tmp_path / "outside/rows")
    [entry] = json.loads((params / "_METADATA").read_text())["tree_metadata"].values()
    entry["key_metadata"][0]["key"] = name
    edit_json(params / "_METADATA", use_ocdbt=False, tree_metadata={repr((name,)): entry})
    (params / "manifest.ocdbt").unlink()
    with pytest.raises(jaxemb.JaxembError, match="not an OCDBT store"):
        restore_params(Run(tmp_path / "glove"))


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("run.json", {"tuning": {"task": 1, "model": None}}),
        ("run.json", {"corpus": {}}),
        ("tokenizer/vocabulary.json", {"words": None}),
    ],
)
def test_a_damaged_record_is_named(copy_of, file, changes):
    edit_json((run := copy_of("tuned-word2vec")) / file, **changes)
    with pytest.raises(jaxemb.JaxembError, match=f"{file} is .*damaged"):
        jaxemb.load(run)


def flip_a_bit(folder):
    largest = max(
        filter(Path.is_file, [folder, *folder.rglob("*")]), key=lambda f: f.stat().st_size
    )
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 4
    largest.write_bytes(data)


@pytest.mark.parametrize("part", ["params", "opt_state", "progress"])
def test_a_flipped_bit_sends_a_run_back_a_checkpoint(tmp_path, stop_after, caplog, part):
    whole = make.train("glove", None, checkpoint_every=5)
    stop_after(10)
    with pytest.raises(KeyboardInterrupt):
        make.train("glove", tmp_path, checkpoint_every=5)
    flip_a_bit(tmp_path / "checkpoints/10" / part)
    assert make.train("glove", tmp_path).vectors.tobytes() == whole.vectors.tobytes()
    assert "fails its checksum" in caplog.text and "step 5 is used" in caplog.text


@pytest.mark.slow
def test_damaged_final_weights_are_never_used(tmp_path):
    vectors = make.train("glove", tmp_path, checkpoint_every=5).vectors
    flip_a_bit(tmp_path / "vectors.safetensors")
    assert np.array_equal(jaxemb.load(tmp_path).vectors, vectors)
    flip_a_bit(tmp_path / "checkpoints/20/params")
    with pytest.raises(jaxemb.JaxembError, match=r"final weights .* are damaged"):
        jaxemb.load(tmp_path)
    make.tune(STORED / "word2vec", tmp_path / "tuned")
    flip_a_bit(tmp_path / "tuned/frozen.safetensors")
    with pytest.raises(jaxemb.JaxembError, match="fails its checksum"):
        jaxemb.load(tmp_path / "tuned")


def files_of(run):
    return {path: data for path, data in snapshot(run).items() if path.name != ".lock"}


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_overwrite_that_fails_leaves_the_old_run(copy_of, monkeypatch, is_killed):
    before = files_of(run := copy_of("glove"))
    with monkeypatch.context() as broken:
        broken.setattr(loop, "_restore_or_start", mock.Mock(side_effect=MemoryError))
        if is_killed:
            broken.setattr(Run, "settle", lambda run: None)
        with pytest.raises(MemoryError):
            make.train("glove", run, dim=6, overwrite=True)
    assert (files_of(run) == before) != is_killed
    assert np.array_equal(jaxemb.load(run).vectors, jaxemb.load(STORED / "glove").vectors)
    assert make.train("glove", run).summary["steps"] == 20 and files_of(run) == before
    assert make.train("glove", run, dim=6, overwrite=True).dim == 6
    assert not (run / ".replaced").exists()
