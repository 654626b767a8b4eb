import numpy as np
import pytest

from jaxemb import JaxembError, models
from jaxemb.cluster.config import read_experiment
from jaxemb.config import read_settings, read_toml
from jaxemb.models.word2vec.config import Word2VecConfig
from tests.helpers import ROOT


def build(folder, toml="", preset=None, **overrides):
    (path := folder / "settings.toml").write_text(toml)
    return read_settings(Word2VecConfig, overrides, preset=preset, file=path)[0]


def test_later_layers_win(tmp_path):
    config = build(
        tmp_path, "\ufeffdim = 7\r\nbatch-size = 64\nsample = 0", "tiny", dim=np.int64(9)
    )
    assert (config.window, config.min_count, config.batch_size, config.dim) == (5, 1, 64, 9)
    assert (type(config.dim), type(config.sample)) == (int, float)


def test_steps_replace_the_epochs_of_an_earlier_layer(tmp_path):
    config = build(tmp_path, 'preset = "tiny"', steps=10)
    assert (config.dim, config.epochs, config.steps) == (32, None, 10)


@pytest.mark.parametrize(
    ("toml", "overrides", "message"),
    [
        ("windw = 3", {}, r"'windw' in .*settings\.toml\. Did you mean window\?"),
        ("", {"min_cuont": 3}, "Did you mean min_count"),
        ("", {"preset": "tinny"}, "Did you mean tiny"),
        ("dim = ", {}, "not valid TOML.*line 1|not valid TOML.*end of document"),
        ("[train]\ndim = 3", {}, "flat"),
        ('dim = "3"', {}, "--dim must be a whole number"),
        ("dim = true", {}, "--dim must be a whole number"),
        ("", {"dim": 0}, "--dim must be at least 1"),
        ("", {"dim": 10**9}, "--dim must be at most"),
        ("", {"learning_rate": float("nan")}, "finite"),
        ("", {"learning_rate": 0}, "--learning-rate must be above 0"),
        ("", {"sample": 5}, "--sample must be a frequency"),
        ("", {"mode": "cbo"}, "Did you mean cbow"),
        ("", {"epochs": 1, "steps": 1}, "not both"),
        ("", {"negative": 0}, "nothing to learn.*--hierarchical-softmax"),
    ],
)
def test_mistakes_are_named(tmp_path, toml, overrides, message):
    with pytest.raises(JaxembError, match=message):
        build(tmp_path, toml, **overrides)


def test_no_negatives_are_needed_under_hierarchical_softmax(tmp_path):
    assert build(tmp_path, negative=0, hierarchical_softmax=True).negative == 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*.toml")), ids=lambda p: p.name)
def test_the_experiments_are_valid(path):
    kind = models.config_type(path.name.partition("-")[0])
    if "out" in read_toml(path):
        assert read_experiment(path, {}).config != kind()
    else:
        assert read_settings(kind, {}, file=path)[0] != kind()
