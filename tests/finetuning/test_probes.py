"""The linear model from which a classifier starts."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

import jaxemb
from jaxemb.finetuning import probes
from jaxemb.task import Task
from tests.finetuning import made_up
from tests.helpers import read_metrics


@pytest.mark.parametrize("several", [False, True])
def test_the_probe_is_scikit_learns_logistic_regression(several):
    rng, weights = np.random.default_rng(0), (1.0, 3.0, 0.5)
    inputs = rng.normal(0, probes.SPREAD, (90, 16)).astype(np.float32)
    noisy = inputs[:, :3] + rng.normal(0, 0.2, (90, 3))
    targets = noisy > 0 if several else noisy.argmax(axis=1)
    task = Task("classify", labels=(*"abc",), class_weights=weights)
    _, (matrix, bias), *_ = probes.logistic_regressions(task, inputs, targets)

    def peer(truth, emphasis):
        model = LogisticRegression(C=3, class_weight=dict(enumerate(emphasis)), tol=1e-8)
        return model.fit(inputs, truth).predict_proba(inputs)

    if several:
        expected = np.transpose([peer(targets[:, n], (1, weights[n]))[:, 1] for n in range(3)])
        found = expit(inputs @ matrix.T + bias)
    else:
        expected, found = peer(targets, weights), softmax(inputs @ matrix.T + bias, axis=1)
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("model", ["word2vec", "elmo", "gpt", "bert"])
@pytest.mark.slow
@pytest.mark.thorough
def test_a_classifier_starts_as_good_as_a_linear_model_on_its_vectors(source, model, tmp_path):
    arguments, frozen = (
        made_up.arguments("classify", epochs=None) | made_up.STILL,
        jaxemb.load(source(model)),
    )
    (texts, labels), (dev, truth) = (
        zip(*arguments[side], strict=True) for side in ("train", "dev")
    )
    peer = LogisticRegression().fit(frozen.embed(texts), labels).score(frozen.embed(dev), truth)
    jaxemb.finetune(frozen, out=tmp_path, **arguments | {"steps": 3})
    first = read_metrics(tmp_path, "valid")[0]
    assert first["step"] == 0 and first["accuracy"] >= max(peer, 0.9)
