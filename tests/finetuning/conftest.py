import pytest

import jaxemb
from tests.finetuning import made_up
from tests.helpers import topic_lines

_TRANSFORMER = {"dim": 32, "layers": 1, "context": 24}
_SHAPES = {
    "gpt": _TRANSFORMER,
    "bert": _TRANSFORMER,
    "elmo": {"word_length": 8, "filters": "4:32", "highways": 0, "layers": 1},
}


@pytest.fixture(scope="session")
def source(finished_run, made_once):
    """A run of each model. All but word2vec's have had one step, so a task must teach them."""

    def source(model):
        if model == "word2vec":
            return finished_run
        settings = {"preset": "tiny", "steps": 1, "devices": 1} | _SHAPES[model]
        return made_once(
            f"untrained-{model}",
            lambda out: jaxemb.train(model, topic_lines(300), out=out, **settings),
        )

    return source


@pytest.fixture(scope="session")
def tuned_run(source, made_once):
    """A model's run on a made-up task, which tests may read but not change."""

    def tuned_run(model, task):
        arguments = made_up.arguments(task)
        return made_once(
            f"{model}-{task}", lambda out: jaxemb.finetune(source(model), out=out, **arguments)
        )

    return tuned_run
