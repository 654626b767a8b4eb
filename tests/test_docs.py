import math
import re

import pytest

import jaxemb
from tests.helpers import ROOT


def test_the_example_of_the_parts_runs():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/word2vec.md").read_text(), re.S)
    exec(example, names := {})
    assert names["loss"] == pytest.approx(6 * 3 * math.log(2))  # Six pairs of three coin tosses.


@pytest.mark.parametrize("name", jaxemb.__all__)
def test_every_public_name_loads_and_is_documented(name):
    assert getattr(jaxemb, name).__doc__
