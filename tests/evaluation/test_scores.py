import numpy as np
from scipy import stats

from jaxemb.evaluation.scores import Measure, judge


def test_intervals_are_scipys_and_differences_are_paired():
    rng = np.random.default_rng(0)
    ratings = rng.integers(10, size=300).astype(float)
    cosines = ratings + rng.normal(0, 4, 300)
    row = judge(Measure("similarity", "", 300, ratings), {"a": cosines})["a"]
    rho = lambda a, b: stats.spearmanr(a, b).statistic  # noqa: E731
    options = {"paired": True, "method": "percentile", "n_resamples": 1000, "rng": rng}
    expected = stats.bootstrap((cosines, ratings), rho, **options).confidence_interval
    np.testing.assert_allclose(row["interval"], expected, atol=0.015)

    right = np.arange(1000) < 500
    outcomes = {
        "best": right,
        "worse": right & (np.arange(1000) >= 15),
        "other": np.roll(right, 490),
    }
    rows = judge(Measure("analogy", "", 1000), {k: v.astype(float) for k, v in outcomes.items()})
    np.testing.assert_allclose(rows["best"]["interval"], [0.469, 0.531], atol=0.005)
    assert rows["worse"]["interval"][1] > rows["best"]["score"]  # Yet it is never the better.
    assert [row["standing"] for row in rows.values()] == ["best", "behind", "tied"]
