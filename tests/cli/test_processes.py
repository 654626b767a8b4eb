"""What only a real process shows: imports, pipes, signals and full disks."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
import time

import pytest

import jaxemb
from jaxemb.runs.directory import Run
from tests.helpers import command, environment, read_metrics, run_process, snapshot

LONG_RUN = ("--preset", "tiny", "--epochs", "40", "--devices", "2", "--batch-size", "64")


def imported_by(*words):
    result = run_process(*words, env=environment(PYTHONPROFILEIMPORTTIME="1"))
    return result.returncode, {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("words", "status"),
    [("--help", 0), ("train word2vec --help", 0), ("train word2vec a --otu b", 2)],
)
def test_help_and_mistakes_load_neither_jax_nor_numpy(words, status):
    actual, modules = imported_by(*words.split())
    assert actual == status and "argparse" in modules
    assert not modules & {"jax", "numpy"}


@pytest.mark.parametrize(
    ("mode", "word", "starts"),
    [
        ("always [madvise] never", "no-model", 2),
        ("always [madvise] never", "--help", 1),
        ("[always] madvise never", "no-model", 1),
    ],
)
def test_training_starts_again_just_once_to_have_huge_pages(mode, word, starts, tmp_path):
    (tmp_path / "mode").write_text(mode)
    program = (
        "import os, pathlib; from jaxemb.cli import main\n"
        "print('tunables:', os.environ.get('GLIBC_TUNABLES'), flush=True)\n"
        "main._HUGE_PAGES = pathlib.Path('mode'); main.program()"
    )
    env = {name: value for name, value in environment().items() if name != "GLIBC_TUNABLES"}
    words = [sys.executable, "-c", program, "train", word]
    done = subprocess.run(words, cwd=tmp_path, env=env, text=True, capture_output=True)
    out = done.stdout + done.stderr
    assert re.findall("tunables: (.*)", out) == ["None", "glibc.malloc.hugetlb=1"][:starts]
    assert out.count("usage:" if word == "--help" else "Unknown model") == 1


def test_queries_load_neither_jax_nor_scipy(finished_run, corpus_file, tmp_path):
    vectors, pairs = tmp_path / "v.txt", tmp_path / "pairs"
    pairs.write_text("cat0 cat1 9\ncat0 sky0 1\n")
    for words in [
        ("export", finished_run, vectors),
        ("index", finished_run, corpus_file, "--out", tmp_path / "index"),
        ("search", tmp_path / "index", "cat0"),
        ("neighbors", vectors, "cat0"),
        ("evaluate", vectors, "--similarity", pairs),
        ("embed", vectors, corpus_file, "--out", tmp_path / "e.npz"),
    ]:
        status, modules = imported_by(*words)
        assert status == 0 and "numpy" in modules
        assert "jax" not in modules
        assert "scipy" not in modules or corpus_file in words  # Many texts are a sparse product.


@pytest.fixture(scope="module")
def unbroken(corpus_file, tmp_path_factory):
    """The long run's vectors, with its text on standard input and a hash seed of its own."""
    out = tmp_path_factory.mktemp("unbroken")
    options = {"input": corpus_file.read_text(), "env": environment(PYTHONHASHSEED="1")}
    result = run_process("train", "word2vec", "-", "--out", out, *LONG_RUN, "--json", **options)
    assert json.loads(result.stdout)["devices"] == 2
    assert "\r" not in result.stderr and "epoch 40/40: loss" in result.stderr
    return (out / "vectors.safetensors").read_bytes()


@pytest.mark.slow
def test_ctrl_c_sigterm_and_kill_9_change_no_byte(corpus_file, tmp_path, unbroken):
    words = ["train", "word2vec", str(corpus_file), "--out", str(tmp_path), *LONG_RUN]
    env = environment(PYTHONHASHSEED="2")
    heed_ctrl_c = "signal.signal(signal.SIGINT, signal.SIG_DFL)"  # A background job ignores it.
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGTERM, -15)]:
        before = Run(tmp_path).saved_steps()
        saving = command(*words, "--checkpoint-every", 1, setup=heed_ctrl_c)  # Most of the time.
        with subprocess.Popen(saving, env=env, stderr=subprocess.PIPE, text=True) as process:
            while Run(tmp_path).saved_steps()[:1] == before[:1] and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(number)
            if number == signal.SIGTERM:  # As systemd does at a shutdown.
                process.send_signal(signal.SIGHUP)
            messages = process.communicate()[1]
        assert process.returncode == status and "Traceback" not in messages
        assert ("same command resumes" in messages) == (number != signal.SIGKILL)

    assert "Resuming from step" in run_process(*words, env=env).stderr
    assert (tmp_path / "vectors.safetensors").read_bytes() == unbroken
    assert [record["epoch"] for record in read_metrics(tmp_path, "epoch")] == list(range(1, 41))


def with_room_for(size):
    """A limit on each file's size, which fails a write as a full disk does."""
    return {"setup": f"resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"}


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing(corpus_file, tmp_path):
    run = tmp_path / "run"
    words = ("train", "word2vec", corpus_file, "--out", run, "--dim", 2000, "--steps", 20)
    for size, place in [(10_000, "tokens"), (200_000, "checkpoint")]:
        result = run_process(*words, **with_room_for(size))
        assert result.returncode == 2 and "Traceback" not in result.stderr
        assert place in result.stderr and "File too large" in result.stderr
    assert run_process(*words).returncode == 0

    (export := tmp_path / "v.txt").write_text("old")
    before = snapshot(tmp_path)
    result = run_process("export", run, export, "--overwrite", **with_room_for(10_000))
    assert result.returncode == 2 and f"Cannot write {export}" in result.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_the_demo_learns_and_draws_a_bar_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    env = environment(JAX_DISABLE_MOST_OPTIMIZATIONS="0", XLA_FLAGS="")
    options = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("demo"), stderr=terminal, **options) as process:
        os.close(terminal)
        drawn = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(screen, 4096):
                drawn += chunk
        printed = process.communicate()[0]
    os.close(screen)
    assert process.returncode == 0
    assert re.search(
        r"\rtraining +\d+%\|.*\| [\d:]+ left, loss [\d.]+, \S+ tokens/s", drawn.decode()
    )
    assert re.search(r"rows -> .*columns", printed) and re.search(r"largest -> .*smallest", printed)
    assert "jaxemb train word2vec" in printed
    assert "eigenvalues" in printed.partition("--top 3")[2].lower()
    assert "matrix" in jaxemb.load(tmp_path / "jaxemb-demo/vectors.txt")
    report = (tmp_path / "jaxemb-demo/report.html").read_text("utf-8")
    assert '"name":"GloVe"' in report and '"kind":"probe"' in report


@pytest.mark.slow
@pytest.mark.thorough
def test_compiled_programs_are_kept_and_a_bad_cache_changes_nothing(gpt_folder, tmp_path):
    def generate(cache):
        env = environment(XDG_CACHE_HOME=str(cache), JAX_LOG_COMPILES="1")
        del env["JAX_COMPILATION_CACHE_DIR"]
        env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # However fast the machine is.
        result = run_process("generate", gpt_folder, "the cat", "--max-tokens", 3, env=env)
        assert result.returncode == 0 and "Error" not in result.stderr, result.stderr
        return result.stdout, "cache hit for 'jit__decode'" in result.stderr

    text, was_kept = generate(tmp_path)
    assert not was_kept and generate(tmp_path) == (text, True)
    for entry in (tmp_path / "jaxemb" / "compiled").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert generate(tmp_path) == (text, False)
    assert generate(entry) == (text, False)  # No folder can be made inside a file.


@pytest.mark.slow
def test_training_outlasts_the_reader_of_its_messages(corpus_file, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    words = command("train", "word2vec", corpus_file, "--preset", "tiny", "--out", tmp_path)
    status = subprocess.call(words, stdout=writer, stderr=writer, env=environment())
    os.close(writer)
    assert status == 0 and Run(tmp_path).result()
