import importlib.metadata
import shutil
import zipfile
from pathlib import Path

import pytest

from jaxemb.cluster.config import read_experiment
from jaxemb.cluster.upload import HOME, WHEEL, Upload, build_wheel
from jaxemb.data.sources import open_source
from jaxemb.io.paths import Name
from jaxemb.io.reading import Decoding
from jaxemb.version import __version__
from tests.cluster.world import write_config
from tests.helpers import ROOT


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """Makes the files, and goes to a worker's home. Gives the experiment there, and what came."""

    def ship(files, **keys):
        (here := tmp_path / "here [1]").mkdir()
        monkeypatch.chdir(here)
        for name in files:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(name)
        monkeypatch.setattr("jaxemb.cluster.upload.build_wheel", lambda: b"")
        upload = Upload(is_sent=True)
        experiment = upload.gather(read_experiment(Path(write_config(**keys)), {}))
        with upload.laid_out(with_token=False) as folder:
            shutil.copytree(folder, tmp_path / "home" / HOME)
        monkeypatch.chdir(tmp_path / "home")
        return experiment, {file.read_text() for file in Path().rglob("*") if file.is_file()} - {""}

    return ship


def test_a_worker_reads_the_same_files_in_the_same_order(shipped):
    wanted = ["a/2.txt", "a/deep/1.txt", "../b/1.txt"]
    files = [*wanted, "a/valid.txt", "a/.secret", "../b/notes.md"]
    keys = {"corpus": ["a", "../b/*.txt", "gs://bucket/x"], "valid": "a/v*.txt"}
    experiment, came = shipped(files, model="nnlm", **keys)
    *corpus, url = experiment.inputs["corpus"]
    valid = open_source(map(Name, experiment.inputs["valid"]), Decoding())
    found = open_source(map(Name, corpus), Decoding(), held_out=valid.files).files
    assert [file.read_text() for file in found] == wanted
    assert came == {*wanted, "a/valid.txt"} and url == "gs://bucket/x"


def test_a_tokenizer_a_parent_and_the_named_data_set_go_too(shipped, monkeypatch):
    monkeypatch.setattr("jaxemb.data.tfds.find", lambda *_: None)
    wanted = {"t/vocab.json", "t/merges.txt", "parent/checkpoints/1/a", "sets/wiki/en/1.0.0/a"}
    keys = {"tokenizer": "t/vocab.json", "init": "parent", "data_dir": "sets"}
    files = [*wanted, "t/weights.bin", "sets/imagenet/a"]
    experiment, came = shipped(files, model="gpt", corpus="tfds:wiki/en:train", **keys)
    assert came == wanted
    assert all(Path(experiment.settings[name]).exists() for name in keys)


def test_fine_tuning_takes_its_source_and_its_examples(shipped):
    keys = {"model": "m.vec", "train": "train.tsv", "dev": "dev.tsv"}
    experiment, _ = shipped(keys.values(), task="classify", corpus=None, **keys)
    names = [experiment.model, *experiment.inputs["train"], *experiment.inputs["dev"]]
    assert [Path(name).read_text() for name in names] == list(keys.values())


def unpacked(folder):
    (file := folder / WHEEL).write_bytes(build_wheel())
    zipfile.ZipFile(file).extractall(folder / "site")
    return importlib.metadata.Distribution.at(folder / "site" / f"jaxemb-{__version__}.dist-info")


def test_the_wheel_has_the_checkouts_files_and_requirements(tmp_path):
    found = unpacked(tmp_path)
    files = {str(file): file.read_binary() for file in found.files if file.parts[0] == "jaxemb"}
    sources = (file for file in (ROOT / "jaxemb").rglob("*.*") if file.suffix != ".pyc")
    assert files == {str(file.relative_to(ROOT)): file.read_bytes() for file in sources}
    listed = (ROOT / "requirements.txt").read_text().splitlines()
    assert found.requires == [line.partition("#")[0].strip() for line in listed]


def test_an_installed_copy_makes_a_wheel_too(tmp_path, monkeypatch):
    (package := tmp_path / "installed" / "jaxemb").mkdir(parents=True)
    (package / "edited.py").write_text("x = 1")
    package.with_name("pyproject.toml").write_text('project.name = "a stray file"')
    monkeypatch.setattr("jaxemb.cluster.upload._PACKAGE", package)
    monkeypatch.setattr(importlib.metadata, "requires", lambda _: ["a>=1", 'b; extra == "dev"'])
    found = unpacked(tmp_path)
    assert found.requires == ["a>=1"]
    assert found.locate_file("jaxemb/edited.py").read_text() == "x = 1"
