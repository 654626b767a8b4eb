"""The loop, driven by a toy learner, since it must know nothing of any model."""

import os
import signal
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxemb import JaxembError, training
from jaxemb.data.batches import Batches
from jaxemb.distributed.parallel import AXIS, Hardware
from jaxemb.runs import checkpoints
from jaxemb.runs.directory import Run
from jaxemb.training.dispatch import dispatch_length, plan_calls
from jaxemb.training.learner import Job, Learner, State
from jaxemb.training.sharding import Placement, check_fits
from jaxemb.training.validation import Validation
from tests.helpers import read_metrics


@pytest.fixture(autouse=True)
def _calls_as_long_as_the_job_asks(monkeypatch):
    monkeypatch.setattr("jaxemb.training.dispatch._MIN_CALLS", 1)


def init(key):
    return State({"total": jnp.zeros(())}, {"steps": jnp.zeros((), jnp.int32)})


def advance(state, constants, batches, steps):
    """Adds up its examples, and reports them as the loss."""
    real = jnp.arange(len(batches)) < steps.number
    total, count = jax.lax.psum((batches.sum(axis=1) @ real, real.sum() * batches.shape[1]), AXIS)
    counted = {"steps": state.opt_state["steps"] + steps.number}
    return State({"total": state.params["total"] + total}, counted), {"loss": (total, count)}


def toy_job(value_at=float, *, advance=advance, **changes):
    def batches(steps):
        return np.array([[value_at(step)] * 4 for step in steps], np.float32)

    sizes = {
        "steps": 25,
        "steps_per_epoch": 10,
        "tokens_per_step": 4,
        "steps_per_call": 4,
    } | changes
    learner = Learner(init, advance, steps_per_round=sizes.pop("steps_per_round", 1))
    epoch = sizes.pop("steps_per_epoch"), sizes.pop("tokens_per_step")
    return Job(learner, Batches(batches, *epoch), **sizes)


def run_job(job, folder, devices=4, **options):
    """The last checkpoint's state, and the summary."""
    run, devices = Run(folder), jax.devices()[:devices]
    options |= {"steps": job.steps, "steps_per_call": job.steps_per_call, "devices": devices}
    params, *_, summary = training.fit(job.learner, job.batches, out=run, **options)
    saved = State(**checkpoints.restore(run, Placement(job.learner, devices).shapes._asdict())[0])
    assert params == checkpoints.restore_params(run)
    return saved, summary


@pytest.mark.parametrize("devices", [1, 4])
def test_takes_every_step_once_and_compiles_once(tmp_path, devices):
    job = toy_job(advance=chex.assert_max_traces(advance, n=1))
    state, summary = run_job(job, tmp_path, devices, checkpoint_every=7)
    assert (state.params["total"], state.opt_state["steps"]) == (4 * sum(range(25)), 25)
    assert summary["steps"] == 25
    assert Run(tmp_path).saved_steps() == [25, 21]


def test_an_accelerators_call_is_several_dispatches_of_one_length(tmp_path, emulating):
    sizes = {"steps": 250, "steps_per_epoch": 110, "steps_per_call": 100}
    job = toy_job(advance=chex.assert_max_traces(advance, n=1), **sizes)
    state, _ = run_job(job, tmp_path, checkpoint_every=107)
    assert dispatch_length(job) == 3
    assert (state.params["total"], state.opt_state["steps"]) == (4 * sum(range(250)), 250)
    assert [line["step"] for line in read_metrics(tmp_path, "step")] == [
        100,
        107,
        110,
        210,
        214,
        220,
        250,
    ]
    assert [line["loss"] for line in read_metrics(tmp_path, "epoch")] == [54.5, 164.5, 234.5]


def test_training_goes_on_while_a_checkpoint_of_its_earlier_state_is_written(tmp_path, monkeypatch):
    went_on, write = threading.Event(), checkpoints.ocp.JsonCheckpointHandler._save_fn

    async def slow_write(*arguments):
        assert went_on.wait(30)
        await write(*arguments)

    def value_at(step):
        if step == 24:  # Its batch is made once step 22 is done.
            assert Run(tmp_path).saved_steps() == []
            went_on.set()
        return step

    monkeypatch.setattr(checkpoints.ocp.JsonCheckpointHandler, "_save_fn", slow_write)
    run_job(toy_job(value_at, steps_per_call=1), tmp_path, checkpoint_every=15)
    assert checkpoints.restore_params(Run(tmp_path), 15)["total"] == 4 * sum(range(15))


def test_a_write_that_fails_in_the_background_ends_the_run_and_drops_nothing(tmp_path, monkeypatch):
    write = checkpoints.ocp.JsonCheckpointHandler._save_fn

    async def fill_the_disk(handler, progress, *rest):
        if progress["step"] == 15:
            raise OSError(28, "No space left on device")
        await write(handler, progress, *rest)

    monkeypatch.setattr(checkpoints.ocp.JsonCheckpointHandler, "_save_fn", fill_the_disk)
    with pytest.raises(JaxembError, match=r"checkpoints/15: No space left"):
        run_job(toy_job(), tmp_path, checkpoint_every=5)
    assert sorted(entry.name for entry in (tmp_path / "checkpoints").iterdir()) == ["10", "5"]


def test_an_old_checkpoint_that_cannot_be_deleted_is_set_aside_whole(tmp_path, monkeypatch):
    def busy(*arguments, **options):
        raise OSError(16, "Device or resource busy")

    with monkeypatch.context() as patch:
        patch.setattr("shutil.rmtree", busy)
        run_job(toy_job(steps=20), tmp_path, checkpoint_every=5)
    assert Run(tmp_path).saved_steps() == [20, 15]
    run_job(toy_job(), tmp_path)
    assert sorted(entry.name for entry in (tmp_path / "checkpoints").iterdir()) == ["20", "25"]
    assert (tmp_path / "checkpoints/25/checksums.json").exists()


def test_logs_the_true_mean_of_each_epoch(tmp_path):
    _, summary = run_job(toy_job(), tmp_path)
    epochs = [(r["epoch"], r["step"], r["loss"]) for r in read_metrics(tmp_path, "epoch")]
    assert epochs == [(1, 10, 4.5), (2, 20, 14.5), (3, 25, 22)]
    assert summary["loss"] == 22


def test_totals_survive_float32_and_int32(tmp_path):
    sizes = {"steps": 64, "steps_per_epoch": 64, "steps_per_call": 1, "tokens_per_step": 2**30}
    _, summary = run_job(toy_job(lambda step: 1 if step else 2**27, **sizes), tmp_path)
    assert summary["loss"] == (2**27 + 63) / 64  # In float32, adding 1 to 2^27 changes nothing.
    rate = read_metrics(tmp_path, "epoch")[0]["tokens_per_second"]
    assert rate * summary["seconds"] == pytest.approx(2**36, rel=1e-3)


@pytest.mark.parametrize("crash_at", [12, 15], ids=["at an epoch's end", "within an epoch"])
def test_resumes_with_state_and_log_intact(tmp_path, crash_at):
    def crash(step):
        if step == crash_at + 3:
            raise RuntimeError("the plug was pulled")
        return step

    with pytest.raises(RuntimeError, match="plug"):
        run_job(
            toy_job(crash, steps_per_call=1),
            tmp_path,
            checkpoint_every=10 if crash_at == 12 else 13,
        )
    assert Run(tmp_path).saved_steps()[0] == (10 if crash_at == 12 else 13)
    state, _ = run_job(toy_job(steps_per_call=1), tmp_path, devices=2)
    assert (state.params["total"], state.opt_state["steps"]) == (4 * sum(range(25)), 25)
    assert [r["step"] for r in read_metrics(tmp_path, "step")] == list(range(1, 26))
    assert [r["loss"] for r in read_metrics(tmp_path, "epoch")] == [4.5, 14.5, 22]


def test_ctrl_c_saves_before_it_stops(tmp_path):
    def press(step):
        if step == 10:
            os.kill(os.getpid(), signal.SIGINT)
        return step

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_job(toy_job(press), tmp_path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert 8 <= Run(tmp_path).saved_steps()[0] < 25


def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_the_last_checkpoint(tmp_path):
    job = toy_job(lambda step: np.nan if step == 17 else 1)
    with pytest.raises(JaxembError, match=r"loss stopped being finite.*step 15 is kept"):
        run_job(job, tmp_path, checkpoint_every=5)
    assert Run(tmp_path).saved_steps() == [15, 10]
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_weights_that_overflow_are_never_saved(tmp_path):
    job = toy_job(lambda step: 1e37, steps_per_call=1)  # Each loss is finite, but not their sum.
    with pytest.raises(JaxembError, match="weights stopped being finite"):
        run_job(job, tmp_path, checkpoint_every=5)
    assert Run(tmp_path).saved_steps() == [5]


@pytest.mark.parametrize("emptied", ["*", "manifest.ocdbt", "d/*"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tmp_path, caplog, emptied):
    (run := tmp_path / "unavailable").mkdir()  # Its name must not be taken for the cause.
    run_job(toy_job(), run, checkpoint_every=10)
    for file in (run / "checkpoints/25/params").rglob(emptied):
        if file.is_file():
            file.write_bytes(b"")
    state, _ = run_job(toy_job(), run)
    assert "spec" not in caplog.text
    assert "checkpoints/25 is damaged" in caplog.text and "step 20 is used" in caplog.text
    assert state.params["total"] == 4 * sum(range(25))


@pytest.mark.parametrize("junk", [b"", b"{", b"[]"])
def test_a_damaged_older_checkpoint_is_no_obstacle(tmp_path, stop_after, junk):
    stop_after(20)
    with pytest.raises(KeyboardInterrupt):
        run_job(toy_job(), tmp_path, checkpoint_every=10)
    (tmp_path / "checkpoints/10/_CHECKPOINT_METADATA").write_bytes(junk)
    run_job(toy_job(), tmp_path, checkpoint_every=10)
    assert Run(tmp_path).saved_steps() == [25, 20]


def nearness_to(step, *, every=3, patience):
    """A held-out loss that is lowest at `step`, for a job whose examples are all 1."""
    return Validation(
        lambda params: {"loss": abs(float(params["total"]) / 4 - step)}, every, patience
    )


@pytest.mark.parametrize(("patience", "last"), [(0, 25), (2, 12), (7, 25)])
def test_keeps_the_best_checkpoint_and_stops_when_patience_runs_out(tmp_path, patience, last):
    job, validation = toy_job(lambda step: 1), nearness_to(7, patience=patience)
    for _ in range(2):  # A run that was killed just as it stopped takes no further step.
        _, summary = run_job(job, tmp_path, validation=validation, checkpoint_every=1)
        assert (summary["steps"], summary["best_step"], summary["valid_loss"]) == (last, 6, 1)
        assert Run(tmp_path).saved_steps() == [last, last - 1, 6]
        scored = [record["step"] for record in read_metrics(tmp_path, "valid")]
        assert scored == sorted({*range(3, last + 1, 3), last})


def test_patience_is_remembered_across_a_stop(tmp_path, stop_after):
    options = {"validation": nearness_to(7, patience=3), "checkpoint_every": 13}
    stop_after(13)
    with pytest.raises(KeyboardInterrupt):
        run_job(toy_job(lambda step: 1), tmp_path, **options)
    _, summary = run_job(toy_job(lambda step: 1), tmp_path, **options)
    assert (summary["steps"], summary["best_step"]) == (15, 6)


@pytest.mark.parametrize(("peak", "best", "kept"), [(-1, 0, {0, 5, 6}), (4, 3, {3, 8, 9})])
def test_the_start_is_scored_and_is_kept_while_it_is_the_best(
    tmp_path, stop_after, caplog, peak, best, kept
):
    validation = nearness_to(peak, patience=2)._replace(from_the_start=True)
    job, options = toy_job(lambda step: 1), {"validation": validation, "checkpoint_every": 1}
    stop_after(4)
    with pytest.raises(KeyboardInterrupt):
        run_job(job, tmp_path, **options)
    assert checkpoints.restore_params(Run(tmp_path))["total"] == 4 * best
    _, summary = run_job(job, tmp_path, **options)
    assert (summary["before"], summary["after"]) == ({"loss": abs(peak)}, {"loss": 1})
    assert (summary["best_step"], summary["steps"]) == (best, best + 6)
    assert [line["step"] for line in read_metrics(tmp_path, "valid")] == [*range(0, best + 7, 3)]
    assert {*map(int, filter(str.isdecimal, Run(tmp_path).checkpoint_names()))} == kept
    assert ("weights that it started with" in caplog.text) == (best == 0)
    Run(tmp_path).finish({"summary": summary})
    assert checkpoints.restore_params(Run(tmp_path))["total"] == 4 * best


def test_a_run_that_fails_in_its_first_step_leaves_the_one_that_it_was_to_replace(tmp_path):
    def train(value, **options):
        job = toy_job(lambda step: value)
        return training.fit(job.learner, job.batches, steps=4, out=tmp_path, **options)

    train(1)
    Run(tmp_path).finish({"summary": {}})
    validation = nearness_to(0, patience=0)._replace(from_the_start=True)
    with pytest.raises(JaxembError, match="Nothing was saved"):
        train(np.nan, validation=validation, overwrite=True)
    assert checkpoints.restore_params(Run(tmp_path))["total"] == 16


def test_checkpoints_never_move_a_merge():
    job = toy_job(steps=50, steps_per_epoch=20, steps_per_call=9, steps_per_round=3)
    for every in (None, 1, 4, 7):
        calls = list(plan_calls(job, 0, every))
        assert [step for call in calls for step in call] == list(range(50))
        assert all(call.start % 20 % 3 == 0 and len(call) <= 9 for call in calls)


def test_tensorboard_shows_the_log_without_the_steps_that_a_stop_undid(tmp_path):
    def crash(step):
        if step == 18:
            raise RuntimeError("the plug was pulled")
        return step + 1000 * (step >= 10)

    with pytest.raises(RuntimeError, match="plug"):
        run_job(toy_job(crash, steps_per_call=1), tmp_path, checkpoint_every=10)
    assert max(record["loss"] for record in read_metrics(tmp_path, "step")) > 1000
    run_job(toy_job(steps_per_call=1), tmp_path, validation=nearness_to(7, every=20, patience=0))

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for section, kind in {"train": "step", "epoch": "epoch", "valid": "valid"}.items():
        drawn = [(event.step, event.value) for event in board.Scalars(f"{section}/loss")]
        assert drawn == [(line["step"], line["loss"]) for line in read_metrics(tmp_path, kind)]
    assert len(board.Scalars("train/tokens_per_second")) == 25


def test_a_trace_is_of_the_steps_asked_for_and_changes_no_result(tmp_path):
    state, _ = run_job(toy_job(), tmp_path, profile=3, tensorboard=False)
    assert state.params["total"] == 4 * sum(range(25))
    assert [record["step"] for record in read_metrics(tmp_path, "step")][:3] == [4, 7, 10]
    assert not list(tmp_path.glob("tensorboard/events.*"))
    [trace] = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    assert any(
        "psum" in e.name or "all-reduce" in e.name
        for p in planes
        for row in p.lines
        for e in row.events
    )


def test_running_out_of_memory_names_the_remedy(tmp_path):
    def greedy(state, constants, batches, steps):
        hoard = jnp.sort(jnp.arange(2.0**20)[:, None] + jnp.full((1, 2**26), batches[0, 0]), axis=0)
        return advance(state, constants, batches + hoard[steps.first, steps.number], steps)

    with pytest.raises(JaxembError, match=r"out of memory.*--batch-size"):
        run_job(toy_job(advance=greedy), tmp_path, devices=1)


def test_a_model_larger_than_memory_is_refused_before_it_is_made():
    huge = Learner(lambda key: State({"table": jnp.zeros((2**30, 2**16))}), advance)
    with pytest.raises(JaxembError, match=r"needs 281TB.*--dim"):
        check_fits(huge, Hardware.of(jax.devices()))
