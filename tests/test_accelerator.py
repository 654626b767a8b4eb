"""The check that users run on an accelerator, here with CPU devices in its place."""

import jax
import pytest

from experiments.accelerator import steps
from jaxemb import models
from jaxemb.training import sparse_learner

pytestmark = pytest.mark.slow


def test_it_has_sizes_for_every_model():
    assert steps.SMALL.keys() == steps.LARGE.keys() == {*models.names()}


@pytest.mark.thorough
def test_it_passes_devices_that_agree_and_fails_those_that_lose_updates(monkeypatch, emulating):
    monkeypatch.setitem(steps.SMALL, "word2vec", steps.SMALL["word2vec"] | {"dim": 4})
    assert [one.passed for one in steps.against_the_cpu("word2vec", jax.devices()[:2])] == [
        True
    ] * 2
    monkeypatch.setattr(sparse_learner.jax.lax, "all_gather", lambda rows, *_, **__: rows)
    assert not next(steps.against_the_cpu("word2vec", jax.devices()[:2])).passed
