"""Runs that earlier versions stored must open whole, and give the answers that they gave."""

import json
import shutil

import chex
import numpy as np
import pytest
from scipy.spatial.distance import cosine

import jaxemb
from jaxemb import models
from jaxemb.runs.directory import FORMAT
from tests.helpers import effective_params, snapshot
from tests.stored import make

EXPECTED = {
    f"{file.parent.name}/{name}": answers
    for file in make.HERE.glob("format-*/expected.json")
    for name, answers in json.loads(file.read_text("utf-8")).items()
}


def test_every_format_and_every_first_model_has_a_run():
    for format in range(1, FORMAT + 1):
        assert {f"format-{format}/{model}" for model in make.SETTINGS} <= EXPECTED.keys()
    assert make.SETTINGS.keys() <= {*models.names()}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_gives_its_answers_and_is_left_as_it_was(name):
    before, expected = snapshot(make.HERE / name), EXPECTED[name]
    found = make.answers(model := jaxemb.load(make.HERE / name))
    assert found["words"] == expected["words"]
    np.testing.assert_allclose(found["embedded"], expected["embedded"], atol=1e-5)
    for record, was in zip(found.get("predicted", ()), expected.get("predicted", ()), strict=True):
        assert (record["label"], record["score"]) == (
            was["label"],
            pytest.approx(was["score"], 1e-4),
        )
    if "predicted" not in expected:  # A table's answers come from its quick file.
        stored = model._weights.spec.word_table(model._weights.trained)
        np.testing.assert_allclose(stored.vectors, model.vectors, atol=1e-5)
    assert snapshot(make.HERE / name) == before


@pytest.mark.parametrize("name", make.STOPPED)
@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_stored_run_that_was_stopped_resumes(format, name, tmp_path, caplog):
    folder = make.HERE / f"format-{format}"
    run = shutil.copytree(folder / f"stopped-{name}", tmp_path / "run")
    stopped = effective_params(run) if name == "word2vec" else None
    with caplog.at_level("INFO", "jaxemb"):
        make.start_or_carry_on(name, folder, run)
    assert "Resuming from step" in caplog.text
    found, expected = map(effective_params, (run, folder / name))
    if not stopped:
        chex.assert_trees_all_close(found, expected, atol=1e-4)
        return
    # Its learning rates are now bounded otherwise, so it goes on the same way but not as far.
    for table, start in stopped.items():
        assert 1 - cosine(*((end[table] - start).ravel() for end in (found, expected))) > 0.9
