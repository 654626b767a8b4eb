"""The check that users run on an accelerator, here with CPU devices in its place."""

import jax

from experiments import accelerator
from jaxemb import models
from jaxemb.training import sparse


def test_it_has_sizes_for_every_model():
    assert accelerator.SMALL.keys() == accelerator.LARGE.keys() == {*models.names()}


def test_it_passes_devices_that_agree_and_fails_those_that_lose_updates(monkeypatch, capsys):
    monkeypatch.setitem(accelerator.SMALL, "word2vec", accelerator.SMALL["word2vec"] | {"dim": 4})
    assert accelerator.check("word2vec", jax.devices()[:2])
    monkeypatch.setattr(sparse.jax.lax, "all_gather", lambda rows, *_, **__: rows)
    assert not accelerator.check("word2vec", jax.devices()[:2])
    assert capsys.readouterr().out.count("FAILED") == 1
