"""The cells of experiments/tpu.ipynb, with stand-ins for what Colab and Kaggle provide."""

import json
import re
import sys
import types
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import jaxemb
from jaxemb.cluster import upload
from tests.helpers import ROOT

NOTEBOOK = json.loads((ROOT / "experiments/tpu.ipynb").read_text("utf-8"))
CODE = {cell["id"]: cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"}
WHEEL = "jaxemb-99-py3-none-any.whl"


pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs cells in one kernel, with the services' folders moved under `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_DRY_RUN", "1")
    names = {}

    def run(*cells, **settings):
        for cell in cells:
            source = "".join(CODE[cell]["source"])
            source = re.sub('"/(kaggle|content)/', rf'"{tmp_path}/\1/', source)
            exec(compile(source, cell, "exec"), names)
            names.update(settings)
        return names

    return run


@pytest.fixture
def old_libtpu(tmp_path, monkeypatch):
    """Kaggle's seems installed, and pip can find a stub of the one that this JAX pins."""
    [pin] = [line for line in metadata.requires("jax") if line.startswith("libtpu")]
    pinned = re.search(r"\d[\d.]*\d", pin)[0]
    about = "Metadata-Version: 2.1\nName: libtpu\nVersion: {}\n".format
    (old := tmp_path / "site/libtpu-0.0.17.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text(about("0.0.17"))
    with zipfile.ZipFile(tmp_path / f"libtpu-{pinned}-py3-none-any.whl", "w") as stub:
        stub.writestr(f"libtpu-{pinned}.dist-info/METADATA", about(pinned))
        stub.writestr(f"libtpu-{pinned}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    monkeypatch.syspath_prepend(old.parent)
    monkeypatch.setenv("PYTHONPATH", str(old.parent), prepend=":")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    return pinned


@pytest.mark.thorough
def test_it_installs_trains_on_every_device_and_exports(run, old_libtpu, monkeypatch, capsys):
    monkeypatch.setattr(upload, "__version__", "99")  # pip passes over the version that it has.
    Path(WHEEL).write_bytes(upload.build_wheel())
    monkeypatch.setenv("PIP_REPORT", "report.json")
    names = run(*CODE, INSTALL_FROM=WHEEL, OPTIONS="--dim 8 --steps 8", ALLOW_CPU=True)

    chosen = [one["metadata"] for one in json.loads(Path("report.json").read_text())["install"]]
    assert {one["name"]: one["version"] for one in chosen} == {"jaxemb": "99", "libtpu": old_libtpu}
    assert "No TPU or GPU was found" in capsys.readouterr().out
    trained, exported = jaxemb.load(names["out"]), jaxemb.load(names["export"])
    assert trained.summary["devices"] == 4
    assert exported.words == trained.words
    assert exported["rows"] == pytest.approx(trained["rows"], abs=1e-5)

    written = names["corpus"].stat().st_mtime_ns
    run("train", "export")
    assert "already finished" in capsys.readouterr().out
    assert names["corpus"].stat().st_mtime_ns == written

    with pytest.raises(RuntimeError, match="status 2"):
        run("settings", "train", CORPUS="mine.txt", OPTIONS="--dim 8 --steps 8")
    assert "mine.txt" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="No TPU or GPU was found"):
        run("devices")


@pytest.mark.parametrize("place", ["", "jaxemb", "absent.whl"])
def test_it_asks_where_to_install_from(run, place):
    with pytest.raises(ValueError, match="In the first cell, set it"):
        run(*CODE, INSTALL_FROM=place)


@pytest.mark.parametrize(
    ("service", "place"),
    [("kaggle", "kaggle/working"), ("colab", "content/drive/MyDrive"), ("no drive", "")],
)
def test_the_run_goes_where_it_lasts(run, service, place, tmp_path, monkeypatch, capsys):
    def mount(folder):
        if service == "no drive":
            raise ValueError("mount failed")
        Path(folder, "MyDrive").mkdir(parents=True)

    colab = types.SimpleNamespace(drive=types.SimpleNamespace(mount=mount))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    if service == "kaggle":
        Path(place).mkdir(parents=True)
    assert run("settings", "folder")["out"] == tmp_path / place / "jaxemb-runs/first/run"
    assert Path(place).is_dir()
    assert ("LOST" in capsys.readouterr().out) == (service == "no drive")


def test_no_output_is_stored():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in CODE.values())
