"""The training kit, as a script outside the package uses it."""

import collections
import functools
import gc
import shutil
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxemb
from jaxemb import JaxembError, data, training
from tests.helpers import (
    environment,
    manual_blocks,
    read_metrics,
    snapshot,
    topic_lines,
    topic_purity,
)
from tests.stored.make import HERE

SLOPES = np.array([2.0, -1.0, 0.5], np.float32)


def batches(step, size=8):
    inputs = np.random.default_rng(step).normal(size=(size, 3)).astype(np.float32)
    return {"inputs": inputs, "targets": inputs @ SLOPES}


def init(key):
    return {"slopes": jnp.zeros(3)}


def squares(params, batch, key):
    errors = batch["inputs"] @ params["slopes"] - batch["targets"]
    return jnp.sum(errors**2), len(errors)


def fit(steps=20, loss=squares, init=init, batches=batches, optimizer=None, **options):
    learner = training.dense(init, loss, optimizer or optax.sgd(0.1))
    return training.fit(learner, batches, steps=steps, **options)


def by_hand(steps, size=8):
    slopes = np.zeros(3)
    for step in range(steps):
        inputs, targets = batches(step, size).values()
        slopes -= 0.1 * 2 * (inputs @ slopes - targets) @ inputs / size
    return slopes


@pytest.mark.parametrize("devices", [1, 4, None])
def test_it_takes_the_steps_of_a_plain_loop(devices):
    state = fit(5, devices=devices)
    np.testing.assert_allclose(state.params["slopes"], by_hand(5), rtol=1e-5)
    assert (state.step, state.summary["devices"]) == (5, devices or 4)


def test_a_later_call_resumes_to_the_bytes_of_an_unbroken_run(tmp_path, caplog):
    def noisy(params, batch, key):
        return squares({"slopes": params["slopes"] + jax.random.normal(key, (3,))}, batch, key)

    run = functools.partial(fit, loss=noisy, optimizer=optax.adam(0.1), seed=3)
    whole = run(60)
    assert run(17, out=tmp_path).step == 17
    for _ in range(2):
        assert "has finished" not in caplog.text
        chex.assert_trees_all_equal(run(60, out=tmp_path).params, whole.params)
    assert "has finished" in caplog.text
    assert run(60, seed=4).params["slopes"][0] != whole.params["slopes"][0]
    logged = [line["step"] for line in read_metrics(tmp_path, "step")]
    assert logged == sorted({*logged}) and logged[-1] == 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, " seed was 0 and is now 1. Choose another out, or pass overwrite=True"),
        ({"batches": lambda step: batches(step + 1)}, "other batches"),
        ({"optimizer": optax.adam(0.1)}, "other shapes"),
        ({"initial_params": {"slopes": SLOPES}}, "other initial_params"),
        ({"steps": 3}, "reached step 4, beyond steps=3"),
    ],
)
def test_another_run_is_refused_and_replaces_the_first_only_if_asked(tmp_path, change, message):
    fit(4, out=tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(JaxembError, match=message):
        fit(**{"steps": 9} | change, out=tmp_path)
    assert snapshot(tmp_path) == before
    again = fit(**{"steps": 9} | change, out=tmp_path, overwrite=True)
    chex.assert_trees_all_equal(again.params, fit(**{"steps": 9} | change).params)


def test_overwriting_starts_again_though_only_the_learning_rate_differs(tmp_path):
    fit(4, out=tmp_path, optimizer=optax.sgd(0.001))
    state = fit(4, out=tmp_path, overwrite=True)
    np.testing.assert_allclose(state.params["slopes"], by_hand(4), rtol=1e-5)


def test_a_models_run_and_a_folder_of_files_are_left_alone(run_copy, tmp_path):
    with pytest.raises(JaxembError, match="is a run of word2vec"):
        fit(out=run_copy)
    with pytest.raises(JaxembError, match="not a run"):
        fit(out=tmp_path, overwrite=True)
    fit(2, out=tmp_path / "own")
    with pytest.raises(JaxembError, match="only its script knows"):
        jaxemb.load(tmp_path / "own")


def test_a_batch_that_does_not_divide_takes_fewer_devices_unless_they_were_asked_for(caplog):
    six = functools.partial(batches, size=6)
    state = fit(3, batches=six)
    np.testing.assert_allclose(state.params["slopes"], by_hand(3, 6), rtol=1e-5)
    assert state.summary["devices"] == 3 and "only 3 are used" in caplog.text
    with pytest.raises(JaxembError, match="6 examples does not divide over 4"):
        fit(batches=six, devices=4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"loss": lambda *given: squares(*given)[0]}, "a total and a count"),
        ({"loss": lambda params, batch, key: (batch["targets"], 8)}, "a total and a count"),
        ({"loss": lambda *given: (squares(*given)[0], {"size": 1})}, "a total and a count"),
        ({"validation": training.Validation(lambda params: 1.0, 2)}, "dict of means"),
        ({"validation": training.Validation(lambda params: {"loss": (1, 2)}, 2)}, "dict of means"),
        ({"init": lambda key: jnp.zeros(3)}, "dict of arrays"),
        ({"optimizer": optax.sgd}, "one of optax's"),
        ({"batches": [batches(0)]}, "function of the step"),
        ({"batches": lambda step: batches(step, 8 + 4 * (step == 3))}, "that of step 3"),
        ({"batches": lambda step: batches(step) | {"more": np.ones(4)}}, "equal length"),
        ({"steps": 0}, "at least 1"),
        ({"steps": None}, "steps"),
        ({"optimizer": optax.sgd(1e30)}, "diverged"),
        ({"initial_params": {"slope": np.ones(3)}}, "no such parameter"),
        ({"initial_params": {"slopes": np.ones(2)}}, r"\(2,\)"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(JaxembError, match=message):
        fit(**mistake)


def test_batches_that_could_not_be_resumed_are_refused(tmp_path):
    rng = np.random.default_rng(0)
    with pytest.raises(JaxembError, match="two different batches"):
        fit(batches=lambda step: batches(rng.integers(1000)), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_validation_keeps_the_best_step_and_further_measures_are_logged(tmp_path):
    def loss(params, batch, key):
        return {"loss": squares(params, batch, key), "size_loss": (params["slopes"][0], 1)}

    def measure(params):
        return {"loss": jnp.abs(params["slopes"] - by_hand(4)).sum()}

    validation = training.Validation(measure, every=2, patience=2)
    state = fit(loss=loss, validation=validation, out=tmp_path, devices=1)
    assert (state.step, state.summary["best_step"]) == (8, 4)
    np.testing.assert_allclose(state.params["slopes"], by_hand(4), rtol=1e-5)
    assert read_metrics(tmp_path, "step")[1]["size_loss"] == pytest.approx(by_hand(1)[0], 1e-5)
    further = fit(loss=loss, out=tmp_path, devices=1)
    np.testing.assert_allclose(further.params["slopes"], by_hand(20), rtol=1e-5)


def test_it_starts_from_given_parameters():
    state = fit(3, initial_params={"slopes": SLOPES})
    np.testing.assert_allclose(state.params["slopes"], SLOPES, atol=1e-6)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_sparse_learner_moves_each_row_by_its_own_examples(devices):
    def problem(batch, key):
        ids, targets = batch
        return training.RowProblem(
            {"table": ids}, lambda rows: (rows["table"][:, 0] - targets) ** 2
        )

    ids, targets = np.array([0, 2, 2, 5]), np.array([1, 2, 3, 4], np.float32)
    learner = training.sparse(lambda key: {"table": jnp.zeros((6, 1))}, problem, training.sgd(0.1))
    state = training.fit(learner, lambda step: (ids, targets), steps=1, devices=devices)
    np.testing.assert_allclose(state.params["table"][:, 0], [0.2, 0, 1.0, 0, 0, 0.8], rtol=1e-6)
    assert state.summary["loss"] == pytest.approx(7.5)


def test_a_sparse_loss_that_zeros_would_break_trains_on_an_accelerator_and_a_mean_is_refused(
    emulating,
):
    def fit(reduce):
        def problem(counts, key):
            def losses(rows):
                return reduce((rows["table"][:, 0] - jnp.log(counts)) ** 2)

            return training.RowProblem({"table": jnp.arange(2)}, losses)

        learner = training.sparse(
            lambda key: {"table": jnp.zeros((2, 1))}, problem, training.sgd(0.2)
        )
        return training.fit(learner, lambda step: np.array([2.0, 3.0]), steps=101)

    np.testing.assert_allclose(np.exp(fit(lambda each: each).params["table"][:, 0]), [2, 3], 1e-5)
    with pytest.raises(JaxembError, match="not a sum or a mean"):
        fit(jnp.mean)


@pytest.mark.parametrize("name", ["gpt", "nnlm", "word2vec"])
def test_a_given_vocabulary_keeps_its_ids(name):
    model = jaxemb.load(HERE / "format-1" / name)
    corpus = data.prepare(["mat the 猫 dog\n"], vocabulary=model.vocabulary)
    words = np.array(corpus.vocabulary.words)[corpus.as_tokens(np.concatenate([*corpus.blocks()]))]
    assert corpus.vocabulary.words[: len(model)] == model.words
    if name == "gpt":
        assert words[-1] == "<|endoftext|>"
        assert (
            model.vocabulary.subwords.decode(next(corpus.blocks())[:-1].tolist())
            == "mat the 猫 dog\n"
        )
    else:
        assert words.tolist() == ["mat", "the", "猫", "dog", "</s>"]
    with pytest.raises(JaxembError, match="leave out min_count"):
        data.prepare(["a\n"], vocabulary=model.vocabulary, min_count=1)


@pytest.mark.parametrize(("length", "stride"), [(3, 1), (5, 4)])
def test_an_epoch_of_windows_has_every_token_as_a_target(length, stride):
    lines = [*topic_lines(20), "once"]
    corpus = data.prepare(iter(lines), min_count=2)
    seen = collections.Counter(" ".join(lines).split())
    stream = [w if seen[w] != 1 else "<unk>" for line in lines for w in [*line.split(), "</s>"]]
    found = data.windows(corpus, length=length, stride=stride, batch_size=7, seed=1)

    def epoch(number):
        steps = range(number * found.steps_per_epoch, (number + 1) * found.steps_per_epoch)
        return np.array(corpus.vocabulary.words)[np.concatenate([*map(found, steps)])]

    assert found(0).shape == (7, length) and (epoch(0) != epoch(1)).mean() > 0.5
    assert all(" ".join(row) in " ".join(stream * 2) for row in epoch(1))
    assert collections.Counter(epoch(1)[:, -stride:].ravel()) >= collections.Counter(stream)


def test_the_ids_last_as_long_as_their_batches_and_no_longer(corpus_file):
    corpus = data.prepare(corpus_file)
    path, found = corpus.path, data.windows(corpus, length=2, batch_size=4)
    del corpus
    gc.collect()
    assert found(0).min() >= 0
    del found
    gc.collect()
    assert not path.parent.exists()


@pytest.mark.parametrize("mistake", [{"length": 0}, {"batch_size": 2.5}, {"length": 10**6}])
def test_bad_windows_are_refused(corpus_file, mistake):
    with pytest.raises(JaxembError, match=next(iter(mistake))):
        data.windows(data.prepare(corpus_file), **{"length": 2, "batch_size": 4} | mistake)


@pytest.mark.slow
@pytest.mark.parametrize(("numbers", "most"), [([0, 1], 2.6), ([2], 3.0), ([3], 5.0)])
def test_the_manuals_scripts_learn(numbers, most, corpus_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("corpus.txt", "valid.txt"):
        (tmp_path / name).symlink_to(corpus_file)
    shutil.copytree(HERE / "format-1/gpt", "runs/gpt")
    script = "".join(manual_blocks("adding-a-model.md", "python")[number] for number in numbers)
    with jax.numpy_rank_promotion("allow"):
        exec(script.replace("2000", "200"), names := {"__name__": "script"})
    assert names["state"].loss < most
    if "valid" in names:
        assert names["state"].summary["valid_loss"] < most
        assert topic_purity(jaxemb.load("vectors.txt")) > 0.9
    if "tuned" in names:
        before, after = (
            names[n].evaluate(perplexity="valid.txt")[0]["score"] for n in ("model", "tuned")
        )
        assert after < before / 2


@pytest.mark.parametrize(("stride", "batch_size"), [(1, 7), (2, 256)])
def test_a_scorer_counts_each_window_once(stride, batch_size):
    def last_ids(params, windows, key):
        return jnp.sum(params["scale"] * windows[:, -1]), len(windows)

    corpus = data.prepare(topic_lines(9), min_count=1)
    ids = corpus.as_tokens(np.concatenate([*corpus.blocks()]))
    scorer = training.Scorer.of(last_ids, length=3, stride=stride, batch_size=batch_size)
    found = training.Validation.of(scorer, corpus, every=1).measure({"scale": 2.0})
    assert found["loss"] == pytest.approx(2 * ids[stride - 1 :: stride].mean())


@pytest.mark.slow
@pytest.mark.thorough
def test_the_first_script_gives_the_same_on_one_device_and_four_in_a_process(corpus_file, tmp_path):
    script = manual_blocks("adding-a-model.md", "python")[0].replace("2000", "100")
    script += "jnp.save('vectors', model.vectors); print(state.summary['devices'])"
    for devices in "14":
        (folder := tmp_path / devices).mkdir()
        (folder / "corpus.txt").symlink_to(corpus_file)
        env = environment(**{"JAX_NUM_CPU_DEVICES": "4"} if devices == "4" else {})
        said = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=env)
        assert said.split() == [devices.encode()]
    np.testing.assert_allclose(*(np.load(tmp_path / n / "vectors.npy") for n in "14"), atol=1e-3)
