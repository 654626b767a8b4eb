"""What every model must do. A new folder under jaxemb/models is tested without being named."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

import jaxemb
from jaxemb import models
from jaxemb.config import Resolved
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from jaxemb.vectors.options import FORMATS
from tests.helpers import effective_params, read_metrics, topic_lines

LINES = topic_lines(600, words_per_topic=25)
SMALL = {"context": 12, "layers": 1, "dim": 16, "dropout": 0.1}


def train(name, out, **settings):
    """Three short epochs. A setting that the model does not have is left out."""
    has = {field.name for field in dataclasses.fields(models.config_type(name))}
    wanted = (
        {"epochs": 3, "batch_size": 96, "devices": 1, "negative": 20}
        | (SMALL if "context" in has else {})
        | settings
    )
    settings = {key: value for key, value in wanted.items() if key in has}
    return jaxemb.train(name, iter(LINES), out=out, preset="tiny", **settings)


def epoch_losses(run):
    return [record["loss"] for record in read_metrics(run, "epoch")]


@pytest.fixture(scope="module", params=models.names())
def name(request):
    return request.param


@pytest.fixture(scope="module")
def run(name, made_once):
    return made_once(f"family-{name}", lambda out: train(name, out))


@pytest.fixture
def float64():
    """As in a program that has turned it on for its own work."""
    with jax.enable_x64():
        yield


def test_the_loss_falls(run):
    first, second, third = epoch_losses(run)
    assert first > second > third


@pytest.mark.slow
def test_a_resumed_run_has_the_float32_bytes_of_an_unbroken_one(
    name, tmp_path, stop_after, float64
):
    settings = {"devices": 4, "local_steps": 7}
    whole = train(name, tmp_path / "whole", **settings)
    epoch = whole.summary["steps"] // 3
    for stop in (epoch, epoch + epoch // 2):  # At an epoch's end, then in the middle of one.
        stop_after(stop)
        with pytest.raises(KeyboardInterrupt):
            train(name, tmp_path / "broken", checkpoint_every=stop, **settings)
        assert stop <= Run(tmp_path / "broken").saved_steps()[0] < stop + 7
    resumed = train(name, tmp_path / "broken", **settings)

    assert resumed.vectors.tobytes() == whole.vectors.tobytes()
    runs = (tmp_path / "whole", tmp_path / "broken")
    params = [restore_params(Run(run)) for run in runs]
    chex.assert_trees_all_equal(*params)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    np.testing.assert_allclose(*map(epoch_losses, runs), rtol=1e-5)


@pytest.mark.slow
def test_four_devices_agree_with_one_and_compile_once(name, run, tmp_path, monkeypatch):
    compile_step = parallel.data_parallel
    monkeypatch.setattr(
        parallel,
        "data_parallel",
        lambda advance, *rest: compile_step(chex.assert_max_traces(advance, n=1), *rest),
    )
    four = train(name, tmp_path, devices=4, local_steps=1, checkpoint_every=47, split_state=True)
    assert four.summary["devices"] == 4
    assert np.abs(four.vectors).max() > 0.1
    chex.assert_trees_all_close(*map(effective_params, (run, tmp_path)), atol=2e-4)
    np.testing.assert_allclose(epoch_losses(tmp_path), epoch_losses(run), rtol=1e-4)


def test_exports_reload(name, run, tmp_path):
    model = jaxemb.load(run)
    assert model.info()["model"] == name
    as_it_is = {"tokens": True} if models.config_type(name).contextual else {}
    for format in set(FORMATS) - {"projector"}:
        reloaded = jaxemb.load(model.export(tmp_path / format, format, **as_it_is))
        assert reloaded.words == model.words
        np.testing.assert_array_equal(reloaded.vectors, model.vectors)
        assert reloaded.neighbors(model.words[9]) == model.neighbors(model.words[9])


@pytest.mark.parametrize(
    ("fast", "asked", "used"),
    [(True, None, "bfloat16"), (False, None, "float32"), (True, "float32", "float32")],
)
@pytest.mark.parametrize("model", ["word2vec", "nnlm", "elmo", "gpt"])
def test_mixed_precision_is_chosen_where_it_is_faster(model, fast, asked, used):
    corpus = jaxemb.data.prepare(iter(LINES))
    spec = models.spec_of(model)
    resolved = spec.resolve(spec.config(dtype=asked), corpus, Hardware("gpu", 1, 1e10, fast))
    assert isinstance(resolved, Resolved) and resolved.dtype == used
