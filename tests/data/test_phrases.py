import numpy as np
import pytest
from gensim.models.phrases import Phrases

import jaxemb
from jaxemb import JaxembError
from jaxemb.config import PhraseSearch
from jaxemb.data import phrases
from jaxemb.data.phrases import join_words
from tests.helpers import make_corpus, stored_lines

NAMES = ["new york", "new york times", "los angeles", "ha ha ha ha ha", "北京 大学", "new", ", ,"]


def lines(count=400):
    rng, choices = np.random.default_rng(0), [*NAMES, *(f"w{n}" for n in range(40))]
    return [" ".join(rng.choice(choices, rng.integers(1, 9))) for _ in range(count)]


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("threshold", [0.15, 0.6])
def test_each_pass_joins_what_gensim_joins(tmp_path, monkeypatch, threshold, block):
    monkeypatch.setattr(phrases, "_IDS_AT_ONCE", block)
    text = [line.replace(", ,", "comma") for line in lines()]
    search = PhraseSearch(2, threshold, 3)
    corpus = make_corpus(tmp_path, text, tokenizer="whitespace", search=search)
    expected = [line.split() for line in text]
    for _ in range(2):
        expected = [*Phrases(expected, min_count=3, threshold=threshold, scoring="npmi")[expected]]
    assert stored_lines(corpus) == list(map(" ".join, expected))
    vocabulary, tokens = corpus.vocabulary, [word for line in expected for word in line]
    assert vocabulary.counts.tolist() == list(map(tokens.count, vocabulary.words))
    assert corpus.summary.tokens == len(tokens) and "new_york_times" in tokens
    passes = vocabulary.tokenizer.phrases
    assert [join_words(line.split(), passes, vocabulary.ids) for line in text] == expected


def test_a_phrase_without_a_vector_stays_as_its_parts():
    passes = (frozenset({("a", "b")}), frozenset({("a_b", "c")}))
    assert join_words([*"abcab"], passes, {"a_b_c"}) == ["a_b_c", "a", "b"]
    assert join_words([*"abc"], passes, {"a_b"}) == ["a_b", "c"]


def test_they_are_kept_with_the_run_and_its_exports_and_its_heirs(tmp_path):
    settings = {"preset": "tiny", "epochs": 1, "devices": 1, "phrases": True}
    model = jaxemb.train("word2vec", lines(), out=tmp_path / "run", **settings)
    assert {"new_york", "北京_大学", "New York"} <= {
        *filter(model.__contains__, ["New York", *model])
    }
    assert ",_," not in model
    for again in (jaxemb.load(tmp_path / "run"), jaxemb.load(model.export(tmp_path / "a.npz"))):
        [words] = again.embed(["w1 Los Angeles"], pool="word")
        np.testing.assert_array_equal(words, model[["w1", "los_angeles"]])
    same = jaxemb.train("word2vec", lines(), out=tmp_path / "run", **settings)
    assert same.summary == model.summary
    heir = jaxemb.train("glove", ["los angeles w1 los angeles"], init=tmp_path / "run", epochs=1)
    assert heir.summary["init"]["old_words_seen"] == 2 and "los" not in heir


def test_their_settings_need_the_flag():
    with pytest.raises(JaxembError, match="need --phrases"):
        jaxemb.train("glove", lines(), phrase_threshold=0.3)
