"""A table's text vectors, against the mean of what it gives for each word."""

import numpy as np
import pytest

import jaxemb
from jaxemb.tokenizers import cached
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import get_tokenizer
from tests.helpers import topic_lines

TEXTS = [
    "The  King's\tc++, new york",
    "",
    " ",
    "北京大学 is\nbig",
    "king\x1fthe [PAD] [pad]",
    "? " * 3000,
]


@pytest.fixture(params=["roomy", "tight"])
def room(request, monkeypatch):
    if request.param == "tight":
        monkeypatch.setattr(cached, "_MOST_BYTES", 500)
        monkeypatch.setattr(cached, "_BLOCK", 7)


def check_means(model, texts):
    words = [own[own.any(axis=1)] for own in model.embed(texts, pool="word")]
    expected = [own.sum(axis=0, dtype=float) / max(1, len(own)) for own in words]
    for _ in range(2):  # The second time, the words are known.
        np.testing.assert_allclose(model.embed(texts), expected, atol=1e-6)


@pytest.mark.parametrize("more", [[], ["new york"]])
def test_a_text_is_the_mean_of_its_known_words(room, more):
    words = ["the", "King", "king", "'s", "c++", "c", "new", "北京", "大学", "?", *more]
    vectors = np.random.default_rng(0).normal(size=(len(words), 4))
    check_means(model := jaxemb.Model.from_vectors(words, vectors), TEXTS)
    check_means(model, [["new york", "zebra", "King"], "the"])


def test_words_that_only_their_n_grams_know_count_too(room):
    settings = {"preset": "tiny", "steps": 30, "devices": 1, "subwords": True}
    model = jaxemb.train("word2vec", topic_lines(100), **settings)
    check_means(model, ["cat1 cat77 ☃", "sky1", "☃", "tea99 Tea1 tea99"])


@pytest.mark.parametrize("tokenizer", ["words", "whitespace"])
def test_a_runs_own_words_are_found_in_bulk(room, tokenizer):
    words = [*dict.fromkeys(get_tokenizer(tokenizer)(" ".join(TEXTS)))][::2]
    vocabulary = Vocabulary(get_tokenizer(tokenizer), words, np.ones(len(words), int))
    model = jaxemb.Model.from_vectors(
        vocabulary, np.random.default_rng(0).normal(size=(len(words), 4))
    )
    check_means(model, TEXTS * 9)
    check_means(model, ["the\0king is"])
