import functools

import pytest

import jaxemb
from tests.helpers import topic_lines
from tests.tasks import made_up

_TRANSFORMER = {"dim": 32, "layers": 1, "context": 24}
_SHAPES = {
    "gpt": _TRANSFORMER,
    "bert": _TRANSFORMER,
    "elmo": {"word_length": 8, "filters": "4:32", "highways": 0, "layers": 1},
}


@pytest.fixture(scope="session")
def source(finished_run, tmp_path_factory):
    """A run of each family. All but word2vec's have had one step, so a task must teach them."""

    @functools.cache
    def source(model):
        if model == "word2vec":
            return finished_run
        out, settings = tmp_path_factory.mktemp(model), {"steps": 1, "devices": 1}
        jaxemb.train(model, topic_lines(300), out=out, preset="tiny", **settings, **_SHAPES[model])
        return out

    return source


@pytest.fixture(scope="session")
def taught(source, tmp_path_factory):
    """A family's run on a made-up task, which tests may read but not change."""

    @functools.cache
    def taught(model, task):
        out = tmp_path_factory.mktemp(f"{model}-{task}")
        jaxemb.finetune(source(model), out=out, **made_up.lesson(task))
        return out

    return taught
