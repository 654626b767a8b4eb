import collections
import tracemalloc

import numpy as np
import pytest

from jaxemb import JaxembError
from jaxemb.data import corpus as corpus_module
from jaxemb.data import counting
from jaxemb.data.corpus import LINE_END
from jaxemb.tokenizers.vocabulary import Vocabulary
from tests.helpers import make_corpus, stored_lines, topic_lines


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(counting, "_BATCH_CHARACTERS", 20_000)
    monkeypatch.setattr(counting, "_MAX_PIECES", 10)
    monkeypatch.setattr(corpus_module, "_IDS_AT_ONCE", 1000)


def test_ids_and_counts_equal_a_plain_count(tmp_path, small_batches):
    lines = topic_lines()
    counts = collections.Counter(" ".join(lines).split())
    corpus = make_corpus(tmp_path, lines, min_count=200)
    ranked = sorted((-count, word) for word, count in counts.items() if count >= 200)
    assert list(zip(-corpus.vocabulary.counts, corpus.vocabulary.words, strict=True)) == ranked
    assert 0 < len(ranked) < len(counts)
    masked = [" ".join(w if counts[w] >= 200 else "?" for w in line.split()) for line in lines]
    assert stored_lines(corpus) == masked
    assert (corpus.summary.tokens, corpus.summary.lines) == (counts.total(), len(lines))


def test_memory_does_not_follow_the_corpus(tmp_path, small_batches):
    make_corpus(tmp_path, ["warm up"])
    tracemalloc.start()
    corpus = make_corpus(tmp_path, ("one two three four " * 50 for _ in range(10_000)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < corpus.path.stat().st_size / 10


def test_too_many_distinct_words_costs_only_rare_ones(tmp_path, small_batches, monkeypatch, caplog):
    monkeypatch.setattr(counting, "MAX_TYPES", 500)
    corpus = make_corpus(tmp_path, (f"the rare{n} end" for n in range(5000)), min_count=2)
    assert corpus.vocabulary.counts.tolist() == [5000, 5000]
    assert set(stored_lines(corpus)) == {"the ? end"}
    assert "forgotten" in caplog.text


def test_spans_are_filled_with_line_ends_past_the_end(tmp_path):
    spans = make_corpus(tmp_path, ["a a b c"], max_vocab=2).ids.spans(np.array([3, 0]), 3)
    assert spans.tolist() == [[corpus_module.UNKNOWN, LINE_END, LINE_END], [0, 0, 1]]


def test_no_word_above_the_minimum_gives_the_counts_and_the_option(tmp_path):
    with pytest.raises(JaxembError, match=r"--min-count 5: of 6 tokens read.* count of 3\."):
        make_corpus(tmp_path, ["a a a b c d"], min_count=5)


@pytest.mark.parametrize("tokenizer", ["words", "whitespace"])
def test_markers_already_in_the_corpus_get_one_row_each(tmp_path, tokenizer):
    lines = ["a <unk> a </s>", "<unk> rare </s>"]
    corpus = make_corpus(tmp_path, lines, tokenizer=tokenizer, min_count=2)
    assert corpus.vocabulary.words == ["</s>", "<unk>", "a"]


def test_unsegmented_text_draws_a_warning_unless_it_is_segmented(tmp_path, caplog):
    lines = ["我喜欢吃西瓜。", "他喜欢吃苹果， 也喜欢吃西瓜。"]
    assert "西瓜" in make_corpus(tmp_path, lines).vocabulary.words
    assert not caplog.text
    make_corpus(tmp_path, lines, tokenizer="whitespace")
    assert "unsegmented" in caplog.text


def test_the_digest_follows_the_tokens_alone(tmp_path):
    texts = (["a b c"], ["A  b c\r\n"], ["a c b"], ["a b", "c"], ["a b d"])
    digests = [make_corpus(tmp_path, text).summary.digest for text in texts]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4


def test_the_vocabulary_keeps_any_word(tmp_path):
    vocabulary = make_corpus(tmp_path, [["\u2028", "a\nb", " ", "北京"]]).vocabulary
    vocabulary.save(tmp_path)
    loaded = Vocabulary.load(tmp_path)
    assert (loaded.words, loaded.tokenizer) == (vocabulary.words, vocabulary.tokenizer)
