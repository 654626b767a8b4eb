import numpy as np
import pytest
from sklearn.metrics import label_ranking_average_precision_score
from sklearn.metrics.pairwise import cosine_similarity

import jaxemb
from jaxemb import JaxembError
from jaxemb.data.sources import open_source
from jaxemb.evaluation import halves
from jaxemb.evaluation.halves import Halves, reciprocal_ranks
from jaxemb.io.reading import Decoding


def read(corpus):
    return Halves.read(open_source(corpus, Decoding(), as_documents=True))


def numbered_lines(lines, words):
    return [" ".join(f"w{line}x{n}" for n in range(words)) for line in range(lines)]


def test_the_score_is_scikit_learns_with_ties_and_a_zero_vector_scores_nothing():
    rng = np.random.default_rng(0)
    firsts = rng.normal(size=(60, 5))
    seconds = firsts + rng.normal(size=(60, 5))
    seconds[:4] = seconds[0]
    cosines = cosine_similarity(firsts, seconds).round(12)
    expected = label_ranking_average_precision_score(np.eye(60), cosines)
    assert reciprocal_ranks(np.vstack([firsts, seconds])).mean() == pytest.approx(expected)
    firsts[5] = seconds[6] = 0
    assert reciprocal_ranks(np.vstack([firsts, seconds]))[5:7].tolist() == [0, 0]
    assert reciprocal_ranks(np.ones((120, 5))).tolist() == [1 / 60] * 60


@pytest.mark.parametrize(
    ("lines", "words", "texts", "words_in_a_half"),
    [
        (12, 60, 12, 30),
        (1, 4000, 10, 200),
        (40, 4, 20, 4),
        (2000, 10, 500, 20),
        (2100, 50, 2000, 25),
    ],
)
def test_documents_long_lines_and_sentences_are_halved(lines, words, texts, words_in_a_half):
    found = read(numbered_lines(lines, words))
    each = [half.split() for half in (*found.firsts, *found.seconds)]
    assert [*map(len, each)] == [words_in_a_half] * 2 * texts
    assert len({word for half in each for word in half}) == 2 * texts * words_in_a_half


def test_a_line_is_halved_between_words_in_any_script_and_tokens_stay_whole():
    others = numbered_lines(9, 8)
    chinese = read(["今天天气很好，我们一起去公园散步吧。", *others])
    assert (chinese.firsts[0], chinese.seconds[0]) == ("今天天气很好，我们", "一起去公园散步吧。")
    terms = read(["IL-6 binds to NF-κB (in mice) and C++", *others])
    assert (terms.firsts[0], terms.seconds[0]) == ("IL-6 binds to NF-κB", "(in mice) and C++")
    tokens = read([[f"item {line} {n}" for n in range(8)] for line in range(10)])
    assert tokens.seconds[3] == [f"item 3 {n}" for n in range(4, 8)]


def test_a_source_without_end_is_sampled_and_too_few_distinct_texts_are_refused(monkeypatch):
    monkeypatch.setattr(halves, "_MOST_CHARACTERS", 2000)
    endless = (f"line {n:04} has just so many words in all" for n in range(10**12))
    assert len(read(endless).firsts) == 2000 // 40
    with pytest.raises(JaxembError, match=r"too short .* gives 3 distinct texts"):
        read(numbered_lines(3, 8) * 10)


def test_no_model_gains_by_lacking_words(tmp_path, ask):
    lines = numbered_lines(40, 8)
    (tmp_path / "held-out.txt").write_text("\n".join(lines))
    words, vectors = " ".join(lines).split(), np.eye(40).repeat(8, axis=0)
    jaxemb.Model.from_vectors(words, vectors).export("all.npz")
    jaxemb.Model.from_vectors(words[:80], vectors[:80]).export("few.npz")
    found = ask("compare", "all.npz", "few.npz", "--valid=held-out.txt", "--report=page.html")
    [whole], [part] = found.values()
    assert (whole["score"], part["score"], part["covered"]) == (1, 0.25, 40)
    assert part["standing"] == "behind" and part["interval"][0] < 0.25 < part["interval"][1]
    assert "matching halves, mrr" in (tmp_path / "page.html").read_text("utf-8")
    assert ask("evaluate", "few.npz", "--valid=held-out.txt")[0]["score"] == 0.25
