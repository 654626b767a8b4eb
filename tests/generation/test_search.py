import itertools

import numpy as np
import pytest

from jaxemb.generation.options import GenerationOptions
from jaxemb.generation.search import beam_search, sample, sampling_shares
from jaxemb.generation.text import continue_text
from jaxemb.text.tokenizers import get_tokenizer
from jaxemb.text.vocabulary import Vocabulary

END = 0
SHARES = np.array([0.1, 0.5, 0.25, 0.15])


def bigrams(seed):
    table = np.log(np.random.default_rng(seed).dirichlet(np.ones(4), 4))
    return lambda lines: table[lines[:, -1] if lines.size else [END] * len(lines)], table


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 2, 1, 0]),
        ({"top_k": 99, "top_p": 1}, SHARES),
        ({"top_p": 0.8}, [0, 0.5, 0.25, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 2, 1, 0]),  # Of the three, the first two hold 0.83.
    ],
)
def test_the_filters_leave_the_right_shares(options, weights):
    shares = sampling_shares(np.log(SHARES), GenerationOptions(**options))
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)))


def test_sampling_follows_the_model_and_the_seed():
    def draw(seed):
        return sample(lambda lines: np.log(SHARES)[None], END, GenerationOptions(seed=seed))

    drawn = [token for seed in range(400) for token in [*draw(seed), END]]
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), SHARES, atol=0.03)
    assert draw(1) == draw(1) != draw(2)


@pytest.mark.parametrize("seed", range(8))
def test_one_beam_is_greedy_and_enough_beams_are_exhaustive(seed):
    next_, table = bigrams(seed)
    greedy = [END]
    while len(greedy) <= 4 and (token := table[greedy[-1]].argmax()) != END:
        greedy.append(token)
    assert beam_search(next_, END, GenerationOptions(max_tokens=4)) == greedy[1:]

    def mean_score(tokens):
        line = [END, *tokens, END][:5]
        return np.mean([table[pair] for pair in itertools.pairwise(line)])

    every = [list(t) for n in range(5) for t in itertools.product([1, 2, 3], repeat=n)]
    found = beam_search(next_, END, GenerationOptions(max_tokens=4, beams=256))
    assert mean_score(found) == pytest.approx(max(map(mean_score, every)))


@pytest.mark.parametrize(
    ("options", "samples"),
    [({}, False), ({"seed": 0}, True), ({"top_k": 3, "temperature": 0}, False)],
)
def test_sampling_is_asked_for_by_any_of_its_options(options, samples):
    assert GenerationOptions(**options).samples == samples


@pytest.mark.parametrize("options", [{}, {"beams": 9}, {"top_k": 1}])
def test_a_continuation_has_a_word_and_no_marker(options, caplog):
    vocabulary = Vocabulary(get_tokenizer("words"), ["<unk>", "</s>", "cat"], np.ones(3))
    seen = []

    def predict(lines):
        seen.append(lines[0].tolist())
        return np.log(np.tile([0.6, 0.3, 0.1], (len(lines), 1)))

    assert continue_text(predict, vocabulary, "cat\nCat dog", GenerationOptions(**options)) == "cat"
    assert seen[0] == [2, 0] and "'dog'" in caplog.text


def test_chinese_is_joined_without_spaces():
    words = ["我们", "用", "gpu", "训练", "，", "it", "works"]
    assert get_tokenizer("words").join(words) == "我们用gpu训练，it works"
