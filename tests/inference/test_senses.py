from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxemb
from jaxemb.inference.alignment import Use
from jaxemb.inference.embedding import Embedded, embed_uses
from jaxemb.inference.senses import cluster, find_use, group_uses, silhouette
from jaxemb.vectors.table import unit


@pytest.mark.parametrize(
    ("word", "text", "start"),
    [
        ("bank", "Bankers at the BANK's door, by a bank", 15),
        ("bank", "an embankment", None),
        ("new york", "in New York.", 3),
        ("c++", "I like C++", 7),
        ("bank", "这家bank很大", 2),
        ("苹果", "他在苹果公司工作", 2),
        ("和服", "产品和服务", None),
        ("会", "这个机会", None),
    ],
)
def test_a_word_is_found_where_it_stands_by_itself(word, text, start):
    assert find_use(word, text) == (start and Use(text, start, start + len(word)))


@pytest.mark.parametrize("word", ["café", "cafe\u0301"])
@pytest.mark.parametrize("written", ["Café", "Cafe\u0301"])
def test_a_word_is_found_however_its_accent_is_encoded(word, written):
    text = f"no cafe but a {written}."
    assert find_use(word, text) == Use(text, 14, len(text) - 1)
    assert find_use("cafe", f"a {written}") is None


def test_a_uses_vector_is_the_mean_of_its_own_tokens_in_the_whole_text(peers, bert_folder):
    theirs, tokenizer = peers.load(bert_folder)
    uses = [Use("the river, the bank", 15, 19), Use("是苹果是", 2, 4), Use("a cat", 2, 5)]
    found = embed_uses(jaxemb.load(bert_folder)._embedder(), uses, "all")
    for use, tokens, (vector, _) in zip(uses, ([5], [3, 4], [2, 3, 4]), found, strict=True):
        states = peers.states(theirs, tokenizer(use.text).input_ids)
        np.testing.assert_allclose(vector, states[tokens].mean(axis=0), atol=1e-4)


def test_gpt_reads_a_first_word_as_it_would_any_other(peers, gpt_folder):
    theirs, tokenizer = peers.load(gpt_folder)
    [(vector, _)] = embed_uses(jaxemb.load(gpt_folder)._embedder(), [Use("the bank", 0, 3)], "all")
    states = peers.states(theirs, tokenizer("\n the").input_ids)
    np.testing.assert_allclose(vector, states[1:].mean(axis=0), atol=1e-4)


def test_the_silhouette_is_rousseeuws():
    points = np.random.default_rng(0).normal(size=(8, 2))
    labels = np.array([0, 1, 0, 0, 2, 1, 1, 0])
    distances, widths = cdist(points, points), []
    for i in (0, 1, 2, 3, 5, 6, 7):
        a = np.mean([distances[i, j] for j in range(8) if j != i and labels[j] == labels[i]])
        b = min(distances[i, labels == other].mean() for other in {0, 1, 2} - {labels[i]})
        widths.append((b - a) / max(a, b))
    assert silhouette(distances, labels) == pytest.approx(sum(widths) / 8)


@pytest.mark.parametrize("sizes", [[1], [30], [12, 5], [20, 9, 4], [1500, 900]])
def test_the_groups_and_their_number_are_found(sizes):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    vectors = rng.normal(size=(len(sizes), 64))[labels] + 0.6 * rng.normal(size=(len(labels), 64))
    assert cluster(unit(vectors), None).tolist() == labels.tolist()


def test_vectors_that_differ_only_by_rounding_are_never_parted():
    vectors = unit(1 + 1e-6 * np.random.default_rng(0).normal(size=(9, 16)))
    assert not cluster(vectors, None).any() and not cluster(vectors, 3).any()


@pytest.mark.parametrize(("layers", "usual"), [(2, 2), (4, 3)])
def test_a_deep_model_is_read_below_its_last_layer(layers, usual):
    class Numbered:
        """A word's vector in layer n is the nth axis."""

        split, warn = staticmethod(str.split), staticmethod(lambda known, cut: None)

        def __call__(self, texts, pool, layer):
            count, axes = len(texts), np.eye(layers + 1)
            vectors = np.tile(axes, (count, 1, 1))[:, slice(None) if layer == "all" else layer]
            return Embedded(vectors, ["a"] * count, np.ones(count, int), np.ones(count, bool))

    _, [vector] = group_uses(Numbered(), {0: Use("a", 0, 1)}, groups=None, layer=None)
    assert vector.argmax() == usual


def test_a_static_model_has_one_group_and_says_why(finished_run, cli, tmp_path):
    (tmp_path / "a.txt").write_text("cat0 car1\nsky1\n\ntea1 Cat0\n")
    status, out, err = cli("senses", finished_run, "cat0", "a.txt")
    assert (status, out) == (0, "Group 0: 2 of 2\n 1.0000  cat0 car1\n 1.0000  tea1 Cat0\n")
    assert "one vector whatever it means" in err and "'cat0' is in 2 of 4 texts" in err


def test_the_picture_has_a_dot_for_each_sentence_and_keeps_text_as_text(bert_folder, ask, tmp_path):
    lines = ["the river bank", "no", "<script>&bank</script>\x1b", "bank a", "the river bank"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    found = ask("senses", bert_folder, "bank", "a.txt", "--groups", 3, "--plot", "a.svg")
    assert [(s["sentence"], s["group"]) for s in found] == [
        (lines[n], g) for n, g in ((0, 0), (2, 1), (3, 2), (4, 0))
    ]
    dots = (svg := ElementTree.parse("a.svg").getroot()).findall("{*}circle")
    assert svg.get("font-family") == "sans-serif"
    assert [dot[0].text for dot in dots] == [s["sentence"].replace("\x1b", " ") for s in found]
    assert dots[0].attrib == dots[3].attrib and len({dot.get("cx") for dot in dots}) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["river"], "No sentence of a.txt holds 'river'"),
        ([" "], "empty"),
        (["bank", "--groups", 3], "from 1 to the 2 sentences"),
        (["bank", "--layer", 9], "no --layer 9"),
        (["bank", "--plot", "a.png"], "ends in .svg"),
        (["bank", "--plot", "old.svg"], "--overwrite"),
    ],
)
def test_mistakes_are_named(bert_folder, cli, tmp_path, words, message):
    (tmp_path / "a.txt").write_text("a bank\nthe bank\n")
    (tmp_path / "old.svg").write_text("mine")
    status, _, err = cli("senses", bert_folder, words[0], "a.txt", *words[1:])
    assert status == 2 and message in err and (tmp_path / "old.svg").read_text() == "mine"
