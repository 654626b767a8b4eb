import csv
import gzip

import numpy as np
import pytest
from gensim.models import KeyedVectors

import jaxemb
from jaxemb import JaxembError
from jaxemb.inference.words import Lexicon
from jaxemb.vectors.table import VectorTable
from tests import oracles


def model_of(vectors):
    table = VectorTable(list(vectors), np.array(list(vectors.values()), np.float32))
    return jaxemb.Model(Lexicon(table), {"model": "vectors"})


@pytest.fixture
def royals():
    return model_of(
        {
            "man": [1, 0, 0.1],
            "woman": [1, 1, 0],
            "king": [1, 0, 2],
            "queen": [1, 0.8, 1.5],
            "King": [0.45, 0.7, 0.8],  # The nearest to woman - man + king, but it is a given word.
            "apple": [-1, 0.3, 0],
        }
    )


def evaluate(model, folder, kind, text, **options):
    (path := folder / "benchmark").write_text(text, newline="")
    return model.evaluate(**{kind: path}, **options)[0]


PAIRS = [("man", "woman", 8.5), ("KING", "queen", 8.5), ("man", "apple", 1), ("king", "man", 6)]


@pytest.mark.parametrize(
    ("top", "layout"),
    [
        ("", "{}\t{}\t{}\n"),
        ("# A comment\n# Word 1\tWord 2\tHuman (mean)\n", "{}\t{}\t{}\r\n"),
        ("\ufeffMy own word pairs\n\nA;B;C\n", '"{}";"{}";"{}";\n;;\n'),
        ("", " {}  {} {} \n"),
        ("word1,word2,POS,SimLex999,SD\n", "{}, {},N,{},0.5\n"),
        (",SCORE,Word_1,Word_2\n", "7,{2},{0},{1}\n"),
    ],
)
def test_similarity_agrees_with_ranks_by_hand_in_any_layout(royals, tmp_path, top, layout):
    rows = "".join(layout.format(*pair) for pair in [*PAIRS, ("man", "unicorn", 2)])
    text = top + (rows.replace(".", ",") if ";" in layout else rows)
    cosines = [oracles.cosine(royals[a.lower()], royals[b]) for a, b, _ in PAIRS]
    row = evaluate(royals, tmp_path, "similarity", text)
    assert row["score"] == pytest.approx(oracles.spearman(cosines, [pair[2] for pair in PAIRS]))
    assert (row["metric"], row["covered"], row["total"]) == ("spearman", 4, 5)


SPELLINGS = ["café", "cafe\u0301", "ＣＡＦÉ"]


@pytest.mark.parametrize("stored", SPELLINGS)
@pytest.mark.parametrize("asked", SPELLINGS)
def test_a_word_is_covered_however_its_letters_are_encoded(royals, tmp_path, stored, asked):
    vectors = {word: royals[word] for word in ("man", "woman", "king")}
    model = model_of({**vectors, stored: royals["queen"], "cafe": royals["apple"]})
    for kind, text in [
        ("similarity", "man woman 8\nking {} 9\nman king 2\n"),
        ("analogy", "man woman king {}\n"),
    ]:
        expected = evaluate(royals, tmp_path, kind, text.format("queen"))
        assert evaluate(model, tmp_path, kind, text.format(asked)) == expected
        assert expected["covered"] == expected["total"]


QUESTIONS = ": royal\nman woman KING queen\nman woman king apple\n: other\nman woman king ufo\n"


def test_analogies_are_scored_by_section_with_coverage(royals, tmp_path):
    row = evaluate(royals, tmp_path, "analogy", QUESTIONS)
    assert (row["metric"], row["score"], row["covered"], row["total"]) == ("accuracy", 0.5, 2, 3)
    assert row["sections"] == [
        {"section": "royal", "score": 0.5, "covered": 2, "total": 2},
        {"section": "other", "score": None, "covered": 0, "total": 1},
    ]
    restricted = evaluate(royals, tmp_path, "analogy", QUESTIONS, restrict=4)
    assert (restricted["score"], restricted["covered"]) == (1, 1)


@pytest.mark.parametrize(("kind", "text"), [("similarity", "x y 1\nx z 2"), ("analogy", "w x y z")])
def test_a_score_over_nothing_is_undefined_and_not_zero(royals, tmp_path, kind, text):
    row = evaluate(royals, tmp_path, kind, text)
    assert (row["score"], row["covered"]) == (None, 0)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("similarity", "a b 1\na b high\n", "line 2: expected two words and a rating"),
        ("similarity", "a b 1\na b nan\n", "line 2"),
        ("similarity", "word1 word2 score\na b n/a\na b 1\n", "line 2"),
        ("similarity", QUESTIONS, "not a similarity file"),
        ("similarity", "", "not a similarity file"),
        ("analogy", ": s\na b c d\na b c\n", "line 3: expected four words"),
        ("analogy", "a b 1\n", "not an analogy file"),
    ],
)
def test_a_bad_line_is_never_skipped(royals, tmp_path, kind, text, message):
    with pytest.raises(JaxembError, match=message):
        evaluate(royals, tmp_path, kind, text)


def test_a_first_line_that_may_be_a_damaged_pair_is_reported(royals, tmp_path, caplog):
    assert evaluate(royals, tmp_path, "similarity", "man king n/a\nman woman 1\n")["total"] == 1
    assert "line 1 looks like a title, and is skipped: 'man king n/a'" in caplog.text


def plain_lines(path):
    content = path.read_bytes()
    return (gzip.decompress(content) if path.suffix == ".gz" else content).decode().splitlines()


def both_models(groups):
    """Random vectors for most of the words, nudged so that some analogies hold."""
    rng = np.random.default_rng(0)
    words = list(dict.fromkeys(word for group in groups for word in group))
    vectors = {word: rng.normal(size=16) for word in rng.permutation(words)}
    for a, b, c, d in (group for group in groups[::7] if len(group) == 4):
        target = vectors[b] - vectors[a] + vectors[c] + 0.3 * rng.normal(size=16)
        vectors[d] = 4 * target / np.linalg.norm(target)
    model = model_of({str(word): vectors[word] for word in list(vectors)[: len(words) * 9 // 10]})
    peer = KeyedVectors(16)
    peer.add_vectors(model.words, model.vectors)
    return model, peer


@pytest.mark.parametrize(
    ("name", "total"),
    [
        ("en/wordsim353.tsv", 353),
        ("en/simlex999.txt", 999),
        ("en/EN-MEN-TR-3k.txt", 3000),
        ("en/EN-RW-STANFORD.txt", 2034),
        ("zh/wordsim-240.txt", 240),
        ("zh/wordsim-297.txt", 297),
    ],
)
def test_real_similarity_files_score_as_in_gensim(data, tmp_path, name, total):
    path = data / "eval" / name
    # wordsim-297 has stray spaces around 15 pairs, which gensim would count as unknown words.
    lines = [line.replace(" ", "") for line in plain_lines(path)]
    (tmp_path / "plain.txt").write_text("\n".join(lines))
    model, peer = both_models([line.split("\t")[:2] for line in lines])
    _, spearman, percent_unknown = peer.evaluate_word_pairs(str(tmp_path / "plain.txt"))
    [row] = model.evaluate(similarity=path)
    # wordsim-297 pairs three words with themselves, and gensim ranks those by rounding error.
    assert row["score"] == pytest.approx(spearman.statistic, abs=1e-3 if total == 297 else 1e-5)
    assert (row["total"], row["covered"]) == (total, round(total * (1 - percent_unknown / 100)))


@pytest.mark.parametrize(
    ("name", "total", "sections"),
    [
        ("en/questions-words.txt.gz", 19_544, 14),
        ("en/msr.csv.gz", 8000, 16),
        ("zh/ca8-morphological.txt.gz", 10_177, 4),
        ("zh/ca8-semantic.txt", 7636, 4),
    ],
)
def test_real_analogy_files_score_as_in_gensim(data, tmp_path, name, total, sections):
    lines = plain_lines(data / "eval" / name)
    if "csv" in name:  # gensim reads only Google's layout.
        lines = [": all"] + [" ".join(row[2:]) for row in csv.reader(lines[1:])]
    (tmp_path / "plain.txt").write_text("\n".join(lines))
    model, peer = both_models([line.split() for line in lines if not line.startswith(":")])
    restrict = len(model) - 20
    accuracy, parts = peer.evaluate_word_analogies(str(tmp_path / "plain.txt"), restrict)
    [row] = model.evaluate(analogy=data / "eval" / name, restrict=restrict)
    assert accuracy > 0.01
    assert row["score"] == pytest.approx(accuracy, abs=1e-9)
    assert row["covered"] == len(parts[-1]["correct"]) + len(parts[-1]["incorrect"])
    assert (row["total"], len(row["sections"])) == (total, sections)


@pytest.mark.parametrize(
    "text",
    [
        "man woman 8.5\nword1 word2 score\nking queen 9\nman apple 1\n",
        "man\twoman\tN\t8.5\tANTONYMS\nking\tqueen\tN\t9\tNONE\nman\tapple\tN\t1\tNONE\n",
        "0,man,woman,8.5\n1,king,queen,9\n2,man,apple,1\n",
    ],
)
def test_every_pair_counts_wherever_its_rating_stands(royals, tmp_path, text):
    clean = evaluate(royals, tmp_path, "similarity", "man woman 8.5\nking queen 9\nman apple 1\n")
    assert evaluate(royals, tmp_path, "similarity", text) == clean


def test_two_columns_of_numbers_need_a_header(royals, tmp_path):
    with pytest.raises(JaxembError, match="need a header"):
        evaluate(royals, tmp_path, "similarity", "man woman 8.5 0.3\nking queen 9 0.1\n")


@pytest.mark.parametrize("below", [": royal", "word1 word2 word3 target"])
def test_a_question_above_the_first_heading_counts(royals, tmp_path, below):
    text = f"man woman king queen\n{below}\nman woman king apple\n"
    assert evaluate(royals, tmp_path, "analogy", text)["covered"] == 2
