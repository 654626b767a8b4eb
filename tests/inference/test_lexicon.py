"""What a model tells of its words: tokens, counts, phrases, and those that it lacks."""

import collections
import json

import numpy as np
import pytest

import jaxemb
from tests.helpers import ROOT

STORED = ROOT / "tests/stored/format-1"


def test_counts_and_phrases_are_those_of_the_text(ask, tmp_path):
    lines = [f"w{n} IL-6 receptor w{n + 1} w{n % 3} y{n}\n" for n in range(40)]
    options = {"phrases": True, "min_count": 5, "steps": 1, "dim": 4, "sample": 0}
    model = jaxemb.train("word2vec", lines, out=tmp_path / "run", **options)
    tokens = collections.Counter(token for line in lines for token in model.tokenize(line))
    assert model.phrases == ["il-6_receptor"]
    assert model.counts == {word: count for word, count in tokens.items() if count >= 5}
    assert ask("vocab", "run", "--phrases") == [{"word": "il-6_receptor", "count": 40}]
    assert [(x["word"], x["count"]) for x in ask("vocab", "run", "--top", 2)] == tokens.most_common(
        2
    )
    assert ask("tokenize", "run", "An IL-6 receptor.") == ["an", "il-6_receptor", "."]


def test_a_vector_file_has_no_counts(cli, tmp_path):
    words = ["New_York", "_", "the", "__init__"]
    (model := jaxemb.Model.from_vectors(words, np.eye(4))).export(tmp_path / "v.txt")
    assert (model.counts, model.phrases) == (None, ["New_York"])
    assert cli("vocab", "v.txt")[1].split() == words
    assert cli("tokenize", "v.txt", "The end")[1] == "the\nend  (out of vocabulary)\n"


@pytest.mark.parametrize("name", ["glove", "nnlm", "elmo", "gpt", "bert", "tuned-bert"])
def test_every_model_gives_its_own_tokens_and_counts(name):
    model, text = jaxemb.load(STORED / name), "Cat0 tea1,  sky2x"
    vocabulary = model.vocabulary
    assert list(model.counts.values()) == vocabulary.counts.tolist() and model.phrases == []
    if vocabulary.tokenizer.subwords:
        ids = vocabulary.subwords.backend.encode(text, add_special_tokens=False).ids
        assert model.tokenize(text) == [model.words[id_] for id_ in ids]
    else:
        assert model.tokenize(text) == ["cat0", "tea1", ",", "sky2x"]


def test_an_unknown_word_does_not_end_a_batch(cli, tmp_path, caplog):
    vectors = np.random.default_rng(0).normal(size=(5, 3))
    model = jaxemb.Model.from_vectors(["il-6", "il7", "scikit-learn", "cat", "dog"], vectors)
    found = model.neighbors(["IL6", "cat", vectors[0], "scikit"])
    assert found[::3] == [[], []] and found[2][0].word == "il-6"
    assert [near.word for near in found[1]] == [near.word for near in model.neighbors("cat")]
    assert "spellings: 'il-6'" in caplog.text and "spellings: 'scikit-learn'" in caplog.text
    assert list(map(len, model.analogy(["cat", "cat"], ["dgo", "dog"], ["il7", "il7"]))) == [0, 2]
    with pytest.raises(jaxemb.UnknownWordError, match="'dgo'"):
        model.neighbors(["cat", "il7"], plus="dgo")

    model.export(tmp_path / "v.txt")
    status, out, err = cli("neighbors", "v.txt", "dgo", "cat", "--json")
    assert status == 0 and "Near spellings: 'dog'" in err
    assert {word: len(near) for word, near in json.loads(out).items()} == {"dgo": 0, "cat": 4}
    assert cli("neighbors", "v.txt", "dgo")[0] == cli("neighbors", "v.txt", "dgo", "kat")[0] == 2
