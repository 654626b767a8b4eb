"""Two real processes on loopback."""

import contextlib
import json
import signal
import subprocess
import sys
import time

import chex
import pytest

import jaxemb
from jaxemb import JaxembError, models
from jaxemb.distributed import hosts
from jaxemb.io import gcs
from jaxemb.runs.bucket import LEASE, BucketRun
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from jaxemb.training.interrupts import deferred_interrupts
from tests.distributed import trainer
from tests.helpers import command, effective_params, environment, free_port, read_metrics

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def two(words, own=lambda process: {}, **options):
    """They compile as the tests' own process does, so that results can be compared exactly."""
    shared = {hosts.COORDINATOR: f"127.0.0.1:{free_port()}", hosts.PROCESSES: "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(
            words,
            env=environment(**shared, **own(n), **{hosts.PROCESS: str(n)}),
            **pipes | {name: values[n] for name, values in options.items()},
        )
        for n in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def ends(processes):
    outputs = [process.communicate(timeout=400) for process in processes]
    return [(p.returncode, *output) for p, output in zip(processes, outputs, strict=True)]


def wait_until(condition, processes):
    while not condition():
        assert all(process.poll() is None for process in processes), ends(processes)
        time.sleep(0.02)


def test_every_model_and_fine_tuning_equal_one_process_with_as_many_devices(tmp_path):
    several, one = tmp_path / "several", tmp_path / "one"
    jaxemb.prepare([*trainer.LINES, "seldom seen"], out=tmp_path / "prepared")
    with two([sys.executable, "-m", "tests.distributed.trainer", several]) as processes:
        alone = {
            name: trainer.counting_reads(lambda name=name: trainer.train(name, one))
            for name in models.names()
        }
        tuned = trainer.finetune(one)
        (status, _, log), (other_status, _, other_log) = ends(processes)
    assert (status, other_status) == (0, 0), log + other_log
    assert log.count("words kept") == 7 and "epoch" in log and not other_log
    first, second = (json.loads((several / f"report{n}.json").read_text()) for n in range(2))

    for name, (model, read) in alone.items():
        runs = (several / name, one / name)
        chex.assert_trees_all_close(*map(effective_params, runs), atol=2e-5)
        losses = [[line["loss"] for line in read_metrics(run, "step")] for run in runs]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)
        assert first[name]["summary"]["devices"] == 4
        assert first[name]["summary"] == second[name]["summary"]
        assert second[name]["sum"] == pytest.approx(model.vectors.sum(), abs=1e-3)
        sampled = 32 * 4 * 13 * (name == "elmo")  # Windows by which every host sizes its batches.
        if name != "retriever":  # Each host lays out the whole step's sparse matrix.
            assert 0 < second[name]["read"] - sampled < 0.7 * (read - sampled), name
    for name in ("gpt", "elmo"):  # ELMo's held-out text has words that only the first has read.
        expected = alone[name][0].summary["valid_loss"]
        assert first[name]["summary"]["valid_loss"] == pytest.approx(expected)
    expected = alone["glove"][0].summary["valid_mrr"]
    assert second["glove"]["summary"]["valid_mrr"] == pytest.approx(expected, abs=0.02)
    written = (several / "gpt/checkpoints/12/opt_state").glob("ocdbt.process_*")
    assert len(list(written)) == 2

    chex.assert_trees_all_close(
        *map(effective_params, (several / "tuned", one / "tuned")), atol=1e-4
    )
    assert second["tuned"]["summary"]["dev"] == tuned.summary["dev"]
    assert second["predicted"][0]["label"] == tuned.predict(["cat1 cat2"])[0]["label"]


@pytest.mark.thorough
def test_a_run_on_a_bucket_survives_a_warning_and_a_kill_and_resumes_anywhere(
    corpus_file, bucket, tmp_path
):
    settings = {"steps": 300, "batch_size": 32, "dim": 16, "hidden": 16, "min_count": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    words = command("train", "nnlm", corpus_file, f"--out={bucket}", *flags)
    words += ["--split-state", "--json"]
    run = BucketRun(bucket)

    def new_machines(attempt):
        gcs.delete(f"{bucket}/{LEASE}")  # Or they would wait a minute for it to expire.
        return lambda process: {"XDG_CACHE_HOME": str(tmp_path / f"{attempt}-{process}")}

    def has_logged():
        return any(log.stat().st_size for log in tmp_path.glob("0-0/**/metrics.jsonl"))

    with two(words, new_machines(0)) as processes:
        wait_until(has_logged, processes)
        processes[1].send_signal(signal.SIGTERM)
        (status, _, log), (other_status, _, other_log) = ends(processes)
    assert (status, other_status) == (-signal.SIGTERM,) * 2, log + other_log
    [warned] = run.saved_steps()
    assert warned < 300 and f"Stopped and saved at step {warned:,}" in log

    with two([*words, "--checkpoint-every=20"], new_machines(1)) as processes:
        wait_until(lambda: run.saved_steps()[0] > warned, processes)
        processes[1].kill()
    killed = run.saved_steps()[0]
    assert killed < 300

    with two(words, new_machines(2)) as processes:
        unbroken = jaxemb.train(
            "nnlm", corpus_file, out=tmp_path / "one", devices=2, split_state=True, **settings
        )
        (status, out, log), (other_status, other_out, other_log) = ends(processes)
    assert (status, other_status, other_out) == (0, 0, ""), log + other_log
    assert f"Resuming from step {killed:,}" in log and "words kept" not in log
    assert json.loads(out)["loss"] == pytest.approx(unbroken.summary["loss"], rel=1e-5)
    chex.assert_trees_all_equal(*map(restore_params, (run, Run(tmp_path / "one"))))
    run.fetch()
    steps = [line["step"] for line in read_metrics(run.path, "step")]
    assert steps == sorted({*steps}) and steps[0] <= warned and steps[-1] == 300


def test_processes_that_share_no_folder_all_stop_with_one_message(corpus_file, tmp_path):
    for folder in (folders := [tmp_path / "a", tmp_path / "b"]):
        folder.mkdir()
    with two(command("train", "word2vec", corpus_file, "--out=run"), cwd=folders) as processes:
        (status, out, log), other = ends(processes)
    assert (status, out, other) == (2, "", (2, "", ""))
    assert "do not see the same run. Give --out a folder that all the hosts share" in log


@pytest.mark.parametrize(
    ("address", "total", "own", "message"),
    [
        ("localhost", "2", "0", "Give HOST:PORT"),
        ("127.0.0.1:1", "", "0", "set JAXEMB_PROCESSES"),
        ("127.0.0.1:1", "2", "2", "counted from 0"),
    ],
)
def test_mistaken_variables_are_named(address, total, own, message, monkeypatch):
    for name, value in {
        hosts.COORDINATOR: address,
        hosts.PROCESSES: total,
        hosts.PROCESS: own,
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(JaxembError, match=message):
        jaxemb.train("word2vec", ["a b"])


def test_a_signal_during_the_processes_agreement_waits_for_the_next(monkeypatch):
    def gather_and_be_warned(value):
        monkeypatch.setattr(hosts, "gather", lambda value: [value])
        signal.raise_signal(signal.SIGTERM)
        return [value]

    monkeypatch.setattr(hosts, "gather", gather_and_be_warned)
    usual = signal.signal(signal.SIGTERM, lambda *arguments: None)
    try:
        with pytest.raises(KeyboardInterrupt), deferred_interrupts() as asked:
            answers = [asked(), asked()]
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert answers == [False, True]


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (OSError("full"), JaxembError),
        (ValueError(), RuntimeError),
        (jaxemb.TransientError("full"), jaxemb.TransientError),
    ],
)
def test_any_error_of_one_process_reaches_the_others(monkeypatch, error, told):
    def fail():
        raise error

    monkeypatch.setattr(hosts, "gather", (sent := []).append)
    with pytest.raises(type(error)):
        hosts.together(fail)
    monkeypatch.setattr(hosts, "gather", lambda value: [*sent, value])
    with pytest.raises(told, match=r"full|ValueError"):
        hosts.together(lambda: None)


KIT = """
import logging, sys, jax.numpy as jnp, numpy as np, optax, jaxemb
learner = jaxemb.training.dense(
    lambda key: {"mean": jnp.zeros(())},
    lambda params, batch, key: (jnp.sum((params["mean"] - batch) ** 2), len(batch)),
    optax.sgd(0.25),
)
for steps in (1, 2):
    state = jaxemb.training.fit(learner, lambda step: np.arange(4.0), steps=steps, out=sys.argv[1])
print(state.params["mean"], state.summary["devices"], logging.root.handlers)
"""


def test_a_script_of_the_kit_shares_its_batches_and_resumes(tmp_path):
    with two([sys.executable, "-c", KIT, tmp_path]) as processes:
        for status, out, err in ends(processes):
            assert (status, out.splitlines()[-1:]) == (0, ["1.125 2 []"]), err
