import numpy as np
import pytest
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score

import jaxemb
from jaxemb.finetuning.calibration import expected_calibration_error, fit_temperature, reliability
from tests.finetuning import made_up


@pytest.mark.parametrize("temperature", [0.05, 1, 4])
def test_the_temperature_of_sampled_labels_is_found(temperature):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 6))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    found = fit_temperature(logits[:, None] * temperature, labels[:, None])
    assert found == pytest.approx(temperature, rel=0.05)
    scores = softmax(logits * temperature / found, axis=1).max(axis=1)
    assert scores.mean() == pytest.approx(accuracy_score(labels, logits.argmax(axis=1)), abs=1e-3)


@pytest.mark.parametrize(("decisions", "truth", "score"), [(1, 0, 0.9), (3, 0, 0.9), (1, 1, 0.5)])
def test_a_few_answers_give_no_certainty_and_wrong_ones_chance(decisions, truth, score):
    logits = np.tile([1.0, 0.0], (8, decisions, 1))
    found = fit_temperature(logits, np.full((8, decisions), truth))
    assert softmax(logits[0, 0] / found)[0] ** decisions == pytest.approx(score, abs=0.01)


def test_the_calibration_error_is_that_of_scikit_learns_curve():
    rng = np.random.default_rng(0)
    scores = np.append(rng.uniform(0.2, 1, 500), [1.0, 1.0])
    are_right = rng.random(502) < scores**2
    accuracy, confidence = calibration_curve(are_right, scores, n_bins=15)
    sizes = np.histogram(scores, 15, (0, 1))[0]
    expected = np.average(abs(accuracy - confidence), weights=sizes[sizes > 0])
    assert expected_calibration_error(reliability(scores, are_right)) == pytest.approx(expected)


def test_a_run_from_one_noisy_file_is_calibrated_and_knows_that_file(
    finished_run, tmp_path, caplog
):
    def noisy(count, seed):
        others = made_up.examples("classify", count, seed + 1)
        rows = enumerate(made_up.examples("classify", count, seed))
        return [(text, others[n][1] if n % 3 == 0 else label) for n, (text, label) in rows]

    rows, settings = noisy(2000, 0), made_up.STILL | {"task": "classify", "out": tmp_path}
    with caplog.at_level("INFO", "jaxemb"):
        tuned = jaxemb.finetune(finished_run, train=rows, **settings)
    assert "held out for validation" in caplog.text and "head starts afresh" in caplog.text
    assert tuned.summary["before"]["accuracy"] <= tuned.summary["after"]["accuracy"]
    found = (model := jaxemb.load(tmp_path)).errors(test := noisy(1000, 2))
    assert 0.7 < found["accuracy"] < 0.85 and found["ece"] < 0.06
    assert model.predict(test[:5]) == tuned.predict(test[:5])
    assert not any(text in (tmp_path / "run.json").read_text() for text, _ in rows)

    held_out, dev = model.errors(rows), tuned.summary["dev"][0]
    assert (held_out["examples"], held_out["accuracy"]) == (
        dev["total"],
        pytest.approx(dev["score"]),
    )
    added = [(f"cat2 {n}", "CAT") for n in range(50)]
    assert model.errors(rows + added)["examples"] == dev["total"] + 50
    assert model.errors(rows, all_rows=True)["examples"] == 2000 and "too high" in caplog.text
