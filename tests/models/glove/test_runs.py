import math
import shutil

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.models.glove import data
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from tests import oracles
from tests.helpers import read_metrics, snapshot, topic_lines, topic_purity

# Lines of mixed topics give the pairs across topics small counts, which GloVe needs to see.
LINES = topic_lines() + [
    " ".join(line.split()[0] for line in topic_lines(12, seed=s)) for s in range(150)
]


def train(out, corpus=LINES, **settings):
    return jaxemb.train("glove", corpus, out=out, **{"preset": "tiny", "devices": 1} | settings)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    train(out := tmp_path_factory.mktemp("glove") / "run", epochs=100)
    return out


@pytest.fixture
def run(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "run")


@pytest.fixture
def countings(monkeypatch):
    calls, count = [], data.count_rows
    monkeypatch.setattr(data, "count_rows", lambda *a, **k: calls.append(k) or count(*a, **k))
    return calls


def test_learns_the_topics_and_outputs_the_sum_or_the_word_vectors(fitted, tmp_path):
    model, rows = jaxemb.load(fitted), restore_params(Run(fitted))["rows"]
    assert topic_purity(model) > 0.95
    np.testing.assert_array_equal(model.vectors, rows[:, :32] + rows[:, 33:65])
    alone = train(tmp_path, steps=5, output="word")
    np.testing.assert_array_equal(alone.vectors, restore_params(Run(tmp_path))["rows"][:, :32])


def test_learns_topics_that_never_meet():
    """Within a topic the biases alone can fit these counts."""
    assert topic_purity(train(None, topic_lines())) > 0.95


def test_the_ratio_table_shows_the_counts_and_the_fit(fitted):
    model, probes = jaxemb.load(fitted), ["cat1", "car1", "tea0"]
    counts, rows = oracles.cooccurrences(LINES, model.words, 5), restore_params(Run(fitted))["rows"]

    def shares(word, probe):
        i, k = model.words.index(word), model.words.index(probe)
        total = sum(x for (row, _), x in counts.items() if row == i)
        fit = math.exp(oracles.dot(rows[i, :32], rows[k, 33:65]) + rows[i, 32] + rows[k, 65])
        return {"counts": float(counts[i, k] / total), "model": fit / total}

    table = model.ratios("cat0", "car0", probes)
    for row, probe in zip(table, probes, strict=True):
        for side in ("counts", "model"):
            a, b = shares("cat0", probe)[side], shares("car0", probe)[side]
            assert row[side] == pytest.approx({"given_a": a, "given_b": b, "ratio": a / b}, 1e-4)
    cat, car, tea = (row["model"]["ratio"] for row in table)
    assert cat > 10 and car < 0.1 and 0.5 < tea < 2


def test_counts_are_reused_until_what_was_counted_changes(run, countings):
    [before] = run.glob("counts-*")
    train(run, steps=5, dim=4, x_max=5, seed=1, memory=0.1, overwrite=True)
    assert not countings
    train(run.with_name("beside"), steps=5)  # A neighbour's are not taken.
    for change in ({"window": 2}, {"min_count": 300}, {"corpus": LINES[1:]}):
        train(run, steps=5, overwrite=True, **change)
        [after] = run.glob("counts-*")
        assert after != before
    assert len(countings) == 4


def test_cut_off_counts_spare_the_vectors_and_are_counted_again(run, countings, caplog):
    [counts] = run.glob("counts-*")
    whole = counts.read_bytes()
    counts.write_bytes(whole[:1000])
    with pytest.raises(JaxembError, match=r"cut off.*vectors are unharmed"):
        jaxemb.load(run).ratios("cat0", "car0", ["cat1"])
    train(run, steps=5, overwrite=True)
    assert counts.read_bytes() == whole and len(countings) == 1 and "cut off" in caplog.text


def test_what_a_kill_during_counting_leaves_is_used_or_cleared(run, countings):
    [counts] = run.glob("counts-*")
    (killed := run.with_name("killed")).mkdir()
    counts.rename(killed / counts.name)
    (killed / f".{counts.name}abc.partial").mkdir()
    train(killed, steps=5)
    assert not countings and not list(killed.glob("*.partial"))


@pytest.mark.parametrize(
    ("corpus", "message"), [(["a", "b", "a"], "no co-occurrences"), (["a a a"], "at least two")]
)
def test_nothing_to_learn_is_refused_and_loses_nothing(run, corpus, message):
    before = snapshot(run)
    for out in (run, run.with_name("new")):
        with pytest.raises(JaxembError, match=message):
            train(out, corpus, overwrite=True)
    assert snapshot(run.parent) == before


@pytest.mark.parametrize(
    "settings", [{"batch_size": 2**13, "epochs": 200}, {"learning_rate": 1e6, "epochs": 50}]
)
def test_a_huge_batch_or_rate_never_yields_broken_vectors(tmp_path, settings):
    model = train(tmp_path, **settings)
    losses = [record["loss"] for record in read_metrics(tmp_path, "epoch")]
    assert losses[-1] < 0.1 * losses[0] and np.abs(model.vectors).max() < 20
