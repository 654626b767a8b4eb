import math
import re

import pytest

import jaxemb
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("page", "untrained_loss"),
    [
        ("word2vec", pytest.approx(6 * 3 * math.log(2))),  # Six pairs of three coin tosses.
        ("glove", pytest.approx(math.log(250) ** 2, rel=0.02)),
        ("nnlm", pytest.approx(math.log(1000), rel=0.05)),
        ("elmo", pytest.approx(math.log(5))),
        ("gpt", pytest.approx(math.log(1000), rel=0.15)),
        ("bert", pytest.approx(math.log(1000), rel=0.15)),
    ],
)
def test_the_example_of_the_parts_runs(page, untrained_loss):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    exec(example, names := {})
    assert names["loss"] == untrained_loss


@pytest.mark.parametrize("name", jaxemb.__all__)
def test_every_public_name_loads_and_is_documented(name):
    assert getattr(jaxemb, name).__doc__
