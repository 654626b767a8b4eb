"""How rare labels count, and what predicted tags keep to."""

import itertools
import re

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.labels import class_weights, task_of
from jaxemb.finetuning.files.reading import read_examples
from jaxemb.finetuning.tasks.tags import likeliest_valid
from jaxemb.finetuning.tasks.texts import CLASSIFY
from jaxemb.task import Task, scheme_of

SCHEMES = {
    "IOB2": ("O B-a I-a B-b I-b", r"(O |B-a (I-a )*|B-b (I-b )*)*"),
    "IOB1": ("O I-a B-a I-b", r"(O |I-a (.-a )*|I-b )*"),
    "BIOES": ("O B-a M-a E-a S-a S-b", r"(O |B-a (M-a )*E-a |S-. )*"),
}


def test_a_rare_class_counts_by_macro_f1_and_may_be_weighed():
    rows = [("a", "common")] * 19 + [("b", "rare")]
    uneven, even = (read_examples(some, Wanted("classify")) for some in (rows, rows[-2:]))
    task = task_of("classify", uneven)
    assert (CLASSIFY.goal(task), CLASSIFY.goal(task_of("classify", even))) == ("f1", "accuracy")
    weights = class_weights(task, uneven)
    peer = compute_class_weight("balanced", classes=np.array(task.labels), y=[y for _, y in rows])
    assert weights == pytest.approx(peer)
    weighed = Task("classify", labels=task.labels, class_weights=weights)
    total, _ = CLASSIFY.loss(weighed, jnp.zeros((2, 1, 2)), jnp.ones((2, 1), int), jnp.arange(2))
    assert total == pytest.approx(sum(peer) * np.log(2))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tags_are_the_best_sequence_that_the_training_files_scheme_allows(scheme):
    tags, pattern = SCHEMES[scheme][0].split(), SCHEMES[scheme][1]
    every = itertools.product(range(len(tags)), repeat=4)
    valid = [path for path in every if re.fullmatch(pattern, "".join(f"{tags[n]} " for n in path))]
    assert scheme_of([tags[n] for n in path] for path in valid) == scheme
    task = Task("tag", labels=tags, scheme=scheme)
    for logits in np.random.default_rng(0).normal(size=(20, 4, len(tags))):
        best = max(valid, key=lambda path: logits[range(4), path].sum())
        assert likeliest_valid(task, logits) == list(best)
