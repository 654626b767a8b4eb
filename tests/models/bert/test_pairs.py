import re
from itertools import pairwise

import numpy as np
import pytest

from jaxemb import JaxembError
from jaxemb.data.corpus import ID_MASK
from jaxemb.models.bert.data import DRAWS, Cells, Documents, Edge, check_pairs, edges_of
from tests.helpers import subword_corpus

# Each word names its document, its sentence and its place. Forty documents of twelve sentences.
DOCUMENTS = [
    [" ".join(f"D{d}s{s}w{w}" for w in range(2 + (d + s) % 5)) + "." for s in range(12)]
    for d in range(40)
]
WORDS = [word for document in DOCUMENTS for sentence in document for word in sentence.split()]
NEXT = dict(pairwise(WORDS))
LAYOUTS = {
    "a sentence a line": ([line for d in DOCUMENTS for line in (*d, "")], ""),
    "paragraphs": ([t for d in DOCUMENTS for t in (" ".join(d[:5]), " ".join(d[5:]), "")], ""),
    "no blank lines": ([" ".join(d) for d in DOCUMENTS], "each line counts as a document"),
    "one stream": ([line for d in DOCUMENTS for line in d], "far away"),
    "all blank lines": ([t for d in DOCUMENTS for s in d for t in (s, "")], "between two words"),
}


def passages(tmp_path, lines, **settings):
    config, corpus = subword_corpus(
        tmp_path, "bert", lines, tokenizer="whitespace", context=32, **settings
    )
    cells = Cells(
        corpus,
        documents := Documents.of(corpus),
        length=config.context,
        paired=config.next_sentence,
    )
    check_pairs(cells, documents)
    indices = np.arange(4000) % len(cells)
    batch = cells.pairs(indices, np.random.default_rng(0).random((4000, DRAWS)))
    for tokens, segments, _, length, is_random, _ in zip(*batch, strict=True):
        text = corpus.vocabulary.subwords.decode(tokens[:length].tolist())
        *parts, rest = (part.split() for part in text.removeprefix("[CLS]").split("[SEP]"))
        assert text.startswith("[CLS]") and all(parts) and not rest
        assert segments[:length].sum() == sum(len(part) + 1 for part in parts[1:])
        yield *parts, is_random


@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_of_the_pairs_are_true_and_the_labels_are_right(tmp_path, layout, caplog):
    lines, fallback = LAYOUTS[layout]
    pairs = list(passages(tmp_path, lines))
    assert np.mean([is_random for *_, is_random in pairs]) == pytest.approx(0.5, abs=0.03)
    for a, b, is_random in pairs:
        assert (NEXT.get(a[-1]) != b[0]) == is_random
        assert all(NEXT[word] == after for p in (a, b) for word, after in pairwise(p))
        if layout != "all blank lines":
            assert a[-1].endswith(".") and b[0].endswith("w0")
        if layout not in ("all blank lines", "one stream"):
            assert len({re.match(r"D\d+", word)[0] for word in a + b}) == 1 + is_random
    assert fallback in caplog.text and bool(fallback) == bool(caplog.text)
    assert len({word for a, b, _ in pairs for word in a + b}) > 0.95 * len(WORDS)


def test_a_pairs_length_does_not_give_its_label_away(tmp_path):
    pairs = list(passages(tmp_path, LAYOUTS["paragraphs"][0]))
    full = np.array([len(a + b) == 29 for a, b, _ in pairs])
    assert abs(np.corrcoef(full, [is_random for *_, is_random in pairs])[0, 1]) < 0.1


def test_without_pairs_each_token_comes_once_an_epoch(tmp_path):
    found = list(passages(tmp_path, LAYOUTS["paragraphs"][0], next_sentence=False))
    assert [word for a, _ in found for word in a][: len(WORDS)] == WORDS


def test_a_corpus_too_short_for_pairs_is_refused(tmp_path):
    with pytest.raises(JaxembError, match="--no-next-sentence"):
        list(passages(tmp_path, ["One line. No more."]))


def units(tmp_path, text, edge, **settings):
    _, corpus = subword_corpus(tmp_path, "bert", [text], **settings)
    stored = np.fromfile(corpus.path, "<i4")
    parts = np.split(stored & ID_MASK, np.flatnonzero(edges_of(stored) >= edge))[1:]
    return ["".join(corpus.vocabulary.subwords.decode(p.tolist()).split()) for p in parts]


@pytest.mark.parametrize("tokenizer", ["wordpiece", "chars", "bpe"])
@pytest.mark.parametrize("text", ["使用语言模型playing well", "使用 语言 模型 playing well"])
def test_words_are_found_in_chinese_too(tmp_path, tokenizer, text):
    found = units(tmp_path, text, Edge.WORD, tokenizer=tokenizer)
    assert list(filter(None, found)) == ["使用", "语言", "模型", "playing", "well"]


def test_sentences_are_found_within_a_line(tmp_path):
    sentences = [
        'Dr. J. Li paid 3.5 e.g. "Now!"',
        "Why?",
        "他说：“好。”",
        "走吧！",
        "it is .",
        "so",
    ]
    found = units(tmp_path, " ".join(sentences), Edge.SENTENCE, tokenizer="chars")
    assert found == [sentence.replace(" ", "") for sentence in sentences]
