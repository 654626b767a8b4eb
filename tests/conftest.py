"""Tests run on four CPU devices, with shapes in signatures checked."""

import gc
import importlib
import json
import os
import shutil
import uuid
from pathlib import Path

# TFDS and libtpu probe cloud addresses unless told not to. Child processes inherit these.
os.environ.update(JAX_PLATFORMS="cpu", NO_GCE_CHECK="true", TPU_SKIP_MDS_QUERY="1")
# A test that names a bucket without the emulator meets a closed port on loopback.
os.environ.update(STORAGE_EMULATOR_HOST="http://127.0.0.1:1", FSSPEC_GCS='{"token": "anon"}')
# Noting the source of each operation takes a tenth of the time to trace and compile.
os.environ.update(JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0", FLAX_PROFILE="0")

import chex
import filelock
import jax
import pytest

from tests import shapes

chex.set_n_cpu_devices(4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# These tests spend longer compiling than running. The demo, and a few others, still optimise.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it does not know.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + (
        " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
shapes.install()

import jaxemb  # noqa: E402
from jaxemb.cli.main import main  # noqa: E402
from jaxemb.runs import checkpoints  # noqa: E402
from tests import helpers  # noqa: E402

# Tracing makes many short-lived objects, and a full collection visits all of PyTorch's too.
gc.set_threshold(100_000, 20, 100)

DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_sessionfinish():
    gc.freeze()  # pytest's last collections would take seconds.


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("jaxemb.io.gcs.SECONDS_OF_PATIENCE", 0)


@pytest.fixture(autouse=True)
def _fresh_trace_counter():
    chex.clear_trace_counter()


@pytest.fixture(scope="module", autouse=True)
def _bounded_memory():
    """JAX keeps what it has traced and compiled, which would come to 4 GB in each worker."""
    if len(jax.devices()[0].client.live_executables()) > 250:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimised():
    """For a test that would otherwise run for longer than it compiles."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def emulating(monkeypatch):
    """The CPU's devices take an accelerator's defaults, loops and kernels."""
    monkeypatch.setenv("JAXEMB_EMULATE", "h100-1")


@pytest.fixture(params=["cpu", "gpu"])
def either_form(request):
    """Runs a test in a CPU's form and in an accelerator's."""
    if request.param == "gpu":
        request.getfixturevalue("emulating")
    return request.param


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """A folder that `make(folder)` fills for the first worker to ask, and the others then share."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def made_once(name, make):
        with filelock.FileLock(root / f"{name}.lock"):
            if not (done := root / f"{name}.done").exists():
                make(root / name)
                done.touch()
        return root / name

    return made_once


def pytest_configure(config):
    """Workers, their child processes and later runs share one compilation cache."""
    usual = config.rootpath / ".pytest_cache" / "compiled"
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(usual))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def ask(cli):
    """The verb's JSON, which must be strict and all that is on stdout."""

    def ask(verb, *words):
        status, out, err = cli(verb, "--json", *words)
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return ask


@pytest.fixture(scope="session")
def peers():
    """transformers on PyTorch, and small random models saved by it."""
    pytest.importorskip("transformers", reason="the peers extra is not installed")
    return importlib.import_module("tests.peers")


@pytest.fixture(scope="session")
def gpt_folder(peers, tmp_path_factory):
    return peers.save_gpt(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def bert_folder(peers, tmp_path_factory):
    return peers.save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def data():
    """Public corpora, benchmarks and vector files, which may not be copied into the project."""
    if not DATA.is_dir():
        if os.environ.get("JAXEMB_REQUIRE_DATA"):
            pytest.fail(f"JAXEMB_REQUIRE_DATA is set, and {DATA} is missing")
        pytest.skip("the reference data is not beside the checkout, in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def corpus_file(made_once):
    def write(folder):
        folder.mkdir()
        (folder / "topics.txt").write_text("\n".join(helpers.topic_lines()) + "\n")

    return made_once("corpus", write) / "topics.txt"


@pytest.fixture(scope="session")
def finished_run(corpus_file, made_once):
    """A run that tests may read but not change."""
    settings = {"preset": "tiny", "devices": 1}
    return made_once(
        "topics", lambda out: jaxemb.train("word2vec", corpus_file, out=out, **settings)
    )


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def bucket_server():
    from tests.bucket_server import serving

    with serving() as variables:
        yield variables


@pytest.fixture
def bucket(bucket_server, monkeypatch, tmp_path):
    """An empty folder on it, for this process and its children."""
    for name, value in (bucket_server | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    importlib.import_module("fsspec.config").conf.setdefault("gcs", {})["token"] = "anon"
    monkeypatch.setattr("jaxemb.io.gcs.SECONDS_OF_PATIENCE", 30)
    return f"gs://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def stop_after(monkeypatch):
    """Makes the next run die just after its first checkpoint at or past a step."""

    def arrange(step):
        save = checkpoints.Writer.save

        def save_and_die(writer, reached, *rest):
            save(writer, reached, *rest)
            if reached >= step:
                writer.wait()
                monkeypatch.setattr(checkpoints.Writer, "save", save)
                raise KeyboardInterrupt

        monkeypatch.setattr(checkpoints.Writer, "save", save_and_die)

    return arrange
