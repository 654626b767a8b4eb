"""A new run keeps a domain's terms whole, and whatever was stored cuts text as it did."""

import collections
import random

import numpy as np
import pytest
import tokenizers

import jaxemb
from jaxemb.data import compounds, passages, preparing
from jaxemb.models.retriever.model import features_of
from jaxemb.tokenizers import words
from tests.helpers import ROOT, stored_lines

TERMS = (
    *("IL-6", "NF-κB", "COVID-19", "p53", "5-HT2A", "CD4+", "TNF-α", "SARS-CoV-2", "H1N1", "Ca2+"),
    *("α-synuclein", "IL-1β", "HLA-B27", "VEGF-A", "node.js", "C++", "C#", ".NET", "ASP.NET"),
    *("GPT-4", "GPT-3.5", "U.S.", "e.g.", "3.5", "e-mail", "AT&T"),
)
OLD = words.get_tokenizer("words")
STORED = ROOT / "tests/stored/format-1"


def read(lines, **options):
    return jaxemb.data.prepare([f"{x}\n" for x in lines], min_count=1, progress=False, **options)


def table(corpus):
    vectors = np.random.default_rng(0).normal(size=(len(corpus.vocabulary), 4))
    return jaxemb.Model.from_vectors(corpus.vocabulary, vectors)


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        ("We saw {}, too", "we saw {} , too"),
        ('({}) "{}"; {}?', '( {} ) " {} " ; {} ?'),
        ("{}'s role", "{} 's role"),
        ("“{}’s” {}/{}", "“ {} 's ” {} / {}"),
        ("我们用{}研究。", "我们 用 {} 研究 。"),
    ],
)
def test_a_term_is_whole_in_training_and_in_queries(frame, expected):
    lines = [frame.replace("{}", term) for term in TERMS]
    wanted = [expected.replace("{}", term.lower()) for term in TERMS]
    model = table(corpus := read(lines))
    assert stored_lines(corpus) == wanted
    assert [" ".join(model.tokenize(line)) for line in lines] == wanted
    means = [model[line.split()].mean(axis=0) for line in wanted]
    np.testing.assert_allclose(model.embed(lines), means, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("We use C++. And node.js. And IL-6.", "we use c++ . and node.js . and il-6 ."),
        ("In 1990-1995, pp. 3-7", "in 1990 - 1995 , pp . 3 - 7"),
        ("It ended.Then cells.IL-6 rose", "it ended . then cells . il-6 rose"),
        ("In the U.S.The end", "in the u.s. the end"),
        ("anti-IL-6 COVID-19-related", "anti - il-6 covid-19 - related"),
        ("U.S.-based C++-like", "u.s. - based c++ - like"),
        ("p53-dependent mid-1990s", "p53 - dependent mid - 1990s"),
        ("CD4+CD25+ a+b 65+ #1 wait...no", "cd4+ cd25+ a + b 65 + # 1 wait . . . no"),
        ("IL\u20116 ＣＯＶＩＤ－１９ Ｃ＋＋", "il-6 covid-19 c++"),
    ],
)
def test_what_only_looks_like_a_term_is_cut_however_often_it_occurs(text, expected):
    corpus = read([text] * 6)
    assert stored_lines(corpus) == [expected] * 6
    assert table(corpus).tokenize(text) == expected.split()


def test_the_corpus_tells_terms_from_hyphenated_prose():
    lines = ["Wi-Fi and scikit-learn are well-known", "learn it well", "it is known"] * 5
    corpus = read([*lines, "well known to learn", "a Wi-Fi-free one-off"])
    found = stored_lines(corpus)
    assert found[0] == "wi-fi and scikit-learn are well - known"
    assert found[-1] == "a wi-fi - free one - off"


def test_ids_and_counts_agree_in_any_blocks_and_once_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr(compounds, "_IDS_AT_ONCE", 7)
    monkeypatch.setattr(preparing, "SHARD_CHARACTERS", 300)
    rng, items = random.Random(0), ["a", "ab", "cd", "ab-cd", "anti-IL-6", "1-2-3", "C++", "wi-fi"]
    lines = [" ".join(rng.choices(items, [1, 5, 5, 1, 1, 1, 1, 1], k=9)) for _ in range(40)]
    cut = {"ab-cd": "ab - cd", "anti-IL-6": "anti - il-6", "1-2-3": "1 - 2 - 3", "C++": "c++"}
    wanted = [" ".join(cut.get(item, item) for item in line.split()) for line in lines]
    counts = collections.Counter(" ".join(wanted).split())
    corpus = read(lines)
    assert stored_lines(corpus) == wanted
    assert table(corpus).counts == counts + collections.Counter({"</s>": len(lines)})
    assert corpus.summary.tokens == counts.total()

    jaxemb.prepare([f"{x}\n" for x in lines], out=tmp_path / "p", workers=2, progress=False)
    prepared = jaxemb.data.prepare(tmp_path / "p", min_count=1, progress=False)
    assert prepared.prepared and prepared.vocabulary.words == corpus.vocabulary.words
    np.testing.assert_array_equal(*(np.concatenate([*x.blocks()]) for x in (prepared, corpus)))


def test_ready_tokens_are_never_cut():
    corpus = jaxemb.data.prepare([["one-off", "a"], "a two-way\n"], min_count=1, progress=False)
    assert stored_lines(corpus) == ["one-off a", "a two - way"]


def test_an_unknown_term_is_read_by_the_words_in_it():
    model = table(corpus := read(["il - 6 19 c tnf-α"]))
    text, expected = "IL-6 COVID-19 C++ TNF-α-like", "il - 6 covid-19 c + + tnf-α - like"
    assert model.tokenize(text) == expected.split()
    np.testing.assert_allclose(model.embed(["IL-6"])[0], model[["il", "-", "6"]].mean(0), 1e-6)
    held_out = jaxemb.data.prepare([text + "\n"], vocabulary=corpus.vocabulary, progress=False)
    assert stored_lines(held_out) == ["il - 6 ? c ? ? tnf-α - ?"]


def test_a_file_without_a_tokenizer_finds_terms_and_parts():
    model = jaxemb.Model.from_vectors(["il", "6", "c++"], np.eye(3))
    assert model.tokenize("IL-6, C++") == ["il", "-", "6", ",", "c++"]


def test_exports_keep_the_terms(tmp_path):
    model, text = table(read(["IL-6 or C++ , il well - known"])), "IL-6, C++ or well-known"
    for name, format in ("v.npz", None), ("v.txt", None), ("static", "model2vec"):
        assert jaxemb.load(model.export(tmp_path / name, format)).tokenize(text) == model.tokenize(
            text
        )
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "static/tokenizer.json"))
    assert [model.words[n] for n in theirs.encode(text).ids] == model.tokenize(text)


def test_stored_runs_and_those_that_start_from_them_cut_as_before():
    text = "IL-6 and node.js in the U.S."
    assert jaxemb.load(STORED / "word2vec").tokenize(text) == OLD(text)
    grown = jaxemb.train("word2vec", [text + "\n"] * 20, init=STORED / "word2vec", steps=1)
    assert grown.tokenize(text) == OLD(text) and "il" in grown


def test_a_corpus_that_was_prepared_before_keeps_its_tokens(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "tokenizer_to_train", words.get_tokenizer)
        jaxemb.prepare(["IL-6 rose\n"], out=tmp_path / "p", progress=False)
    corpus = jaxemb.data.prepare(tmp_path / "p", min_count=1, progress=False)
    assert corpus.prepared and not caplog.text
    assert table(corpus).tokenize("IL-6 COVID-19") == OLD("IL-6 COVID-19")


def test_the_ascii_shortcuts_agree_with_the_full_pattern_and_lose_nothing():
    parts = [*map(chr, range(1, 128)), *[*"'s.-+#&1A ", "ab", "CD4", "<unk>", "u.s", "NET"] * 20]
    rng, tokenizer = random.Random(0), words.WITH_TERMS.compounds
    for text in ("".join(rng.choices(parts, k=8)) for _ in range(10_000)):
        assert words._ascii_compounds(text) == words._COMPOUND.findall(text), text
        assert tokenizer.each(text.split(" ")) == [
            token for piece in text.split(" ") for token in (*tokenizer(piece), words.PIECE_END)
        ], text
        assert tokenizer(text) == [x for piece in text.split(" ") for x in tokenizer(piece)], text
        assert "".join(tokenizer(text)) == "".join(OLD(text)), text


def test_a_long_line_of_chinese_is_not_cut_inside_a_term(monkeypatch):
    monkeypatch.setattr(passages, "BLOCK_SIZE", 16)
    blocks = list(passages.between_tokens("研究IL-6和C#的作用，" * 9))
    assert len(blocks) > 3 and sum(block.count("IL-6和C#") for block in blocks) == 9


def test_a_retrievers_term_shares_rows_with_its_other_spellings():
    vocabulary = read(["IL-6 IL6 il 7"]).vocabulary
    features = features_of(vocabulary).toarray()
    overlap = dict(zip(vocabulary.words, features @ features[vocabulary.ids["il-6"]], strict=True))
    assert [word for word, shared in overlap.items() if shared] == ["il", "il-6", "il6"]
