import gzip
import json

import numpy as np
import pytest

import jaxemb
from jaxemb.evaluation import wic
from jaxemb.evaluation.wic import Pair, read_wic
from jaxemb.inference.alignment import Use
from jaxemb.inference.embedding import Embedded
from jaxemb.io.reading import Decoding

ROWS = 'bank\tN\t1-2\tThe banks rose .\t" A bank "\nrun\tV\t0-1\tRun !\tI ran\n'
PAIRS = [
    Pair(Use("The banks rose .", 4, 9), Use('" A bank "', 4, 8), True),
    Pair(Use("Run !", 0, 3), Use("I ran", 2, 5), False),
]


def records(kind=int, **more):
    return [
        {
            f"{name}{n}": value
            for n, use in enumerate(pair[:2], 1)
            for name, value in zip(
                ("sentence", "start", "end"),
                (use.text, kind(use.start), kind(use.stop)),
                strict=True,
            )
        }
        | {name: values[index] for name, values in more.items()}
        for index, pair in enumerate(PAIRS)
    ]


def read(folder, files):
    for name, text in files.items():
        data = text.encode() if isinstance(text, str) else json.dumps(text, indent=1).encode()
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return read_wic(folder / next(iter(files)), Decoding())


@pytest.mark.parametrize(
    "files",
    [
        {"dev.data.txt.gz": ROWS, "dev.gold.txt": "T\r\nF\r\n\r\n"},
        {"own.tsv": "word\tpos\n\n" + ROWS.replace('"\n', '"\ttrue\n').replace("ran", "ran\t0")},
        {"a.data": ROWS.replace('" A bank "', '""" A bank """'), "a.gold": "T\nF"},
        {"val.jsonl": "\n".join(map(json.dumps, records(label=[True, False])))},
        {
            "zh.data": records(str, id="ab"),
            "zh.gold": [{"id": "b", "tag": "F"}, {"id": "a", "tag": "T"}],
        },
    ],
)
def test_every_layout_gives_the_same_pairs(tmp_path, files):
    assert read(tmp_path, files) == PAIRS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.data": ROWS}, "a.gold is not beside it"),
        ({"a.tsv": ROWS}, "has no labels"),
        ({"a.gold": "T\nF\n"}, "Give the data file"),
        ({"a.data": ROWS, "a.gold": "T\n"}, "1 labels for 2 pairs"),
        ({"a.data": ROWS, "a.gold": "T\nyes\n"}, "a.gold, line 2: the label is 'yes'"),
        ({"a.data": ROWS.replace("0-1", "0-2")}, "line 2: 'I ran' has no token 2"),
        ({"a.data": ROWS + "cut\tV\n"}, "line 3: expected"),
        ({"a.data": ROWS.replace("ran", "ran\tF")}, "line 1: the label is missing"),
        ({"a.json": records(end2=[8, 6])}, "record 2: characters '2 to 6'"),
        ({"a.json": records(start1=[-1, 0])}, "record 1: characters"),
        ({"a.json": records(sentence1=[3, ""])}, "sentence1 must be a string"),
        ({"a.json": [{"sentence1": "x"}]}, "has no start1"),
        ({"a.json": '[{"id": 1'}, "not valid JSON"),
        ({"a.data": records(id="ab"), "a.gold": [{"id": "a", "tag": "T"}]}, "record 2: .* its id"),
    ],
)
def test_a_bad_file_is_refused_at_its_place(tmp_path, files, message):
    with pytest.raises(jaxemb.JaxembError, match=message):
        read(tmp_path, files)


class Angles:
    """A text is a word and, for each layer, the angle of that word's vector."""

    split = staticmethod(str.split)

    def __call__(self, texts, pool, layer):
        angles = np.array([text.words[1:] for text in texts for _ in text.words], float)
        words = [word for text in texts for word in text.words]
        lengths = np.array([len(text.words) for text in texts], int)
        vectors = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        return Embedded(vectors, words, lengths, np.array([word != "?" for word in words]))

    def warn(self, known, cut):
        pass


def pairs_at(angles, same, word="w"):
    first = Use(word + " 0" * len(angles[0]), 0, 1)
    return [
        Pair(first, Use(f"{word} {' '.join(map(str, row))}", 0, 1), bool(label))
        for row, label in zip(angles, same, strict=True)
    ]


def test_the_threshold_is_the_best_that_a_full_search_finds():
    rng = np.random.default_rng(0)
    cosines = rng.uniform(-1, 1, (60, 4)).round(1)
    same = rng.random(60) < 0.5 + 0.4 * cosines[:, 2]
    classifier = wic.fit(features := wic.Features(cosines, same, np.arange(len(same))))
    best = [max(((c > t) == same).sum() for t in np.arange(-1.05, 1.1, 0.1)) for c in cosines.T]
    assert classifier.right(features).sum(axis=0).tolist() == best and classifier.layer == 2


def test_the_training_pairs_choose_both_the_threshold_and_the_layer():
    training = pairs_at([[0.1, 1], [0.2, 1], [1.1, 1], [1.2, 1]], [1, 1, 0, 0])
    scored = pairs_at([[0.3, 0], [0.8, 0], [0.9, 2], [1, 2]], [1, 1, 0, 0])
    dev = wic.Split("dev", scored + pairs_at([[0, 0]], [1], word="?"))
    row, right = wic.score_wic(Angles(), dev, wic.Split("train", training))
    assert (row["score"], row["layer"], row["covered"], row["total"]) == (0.75, 0, 4, 5)
    assert row["threshold"] == pytest.approx((np.cos(0.2) + np.cos(1.1)) / 2)
    assert [section["score"] for section in row["sections"]] == [0.75, 0.5]
    np.testing.assert_array_equal(right, [1, 0, 1, 1, np.nan])


def test_a_scored_pair_is_left_out_of_training_in_either_order(tmp_path):
    (dev := tmp_path / "dev.tsv").write_text("a\tN\t0-0\ta b\ta c\tT\n")
    (train := tmp_path / "train.tsv").write_text("a\tN\t0-0\ta c\ta b\tT\na\tN\t0-0\ta\ta d\tF\n")
    _, training = wic.read_splits(str(dev), train, Decoding())
    assert training.pairs == [Pair(Use("a", 0, 1), Use("a d", 0, 1), False)]
    with pytest.raises(jaxemb.JaxembError, match="cannot choose the threshold"):
        wic.read_splits(str(dev), dev, Decoding())


def test_cross_validation_finds_a_signal_and_does_not_fit_noise():
    rng, same = np.random.default_rng(0), np.arange(40) % 2
    noise = [wic.Split("dev", pairs_at(rng.uniform(0, 3, (40, 12)), same)) for _ in range(25)]
    assert np.mean([wic.score_wic(Angles(), split, split)[0]["score"] for split in noise]) > 0.6
    assert np.mean([wic.score_wic(Angles(), split)[0]["score"] for split in noise]) < 0.55
    angles = rng.uniform(0, 1, (40, 3)) + np.outer(1 - same, [0, 2, 0])
    row, _ = wic.score_wic(Angles(), wic.Split("dev", pairs_at(angles, same)))
    assert (row["score"], row["layer"], row["chosen_on"]) == (1, 1, "cross-validation")


def test_a_static_model_is_at_chance_where_the_form_is_the_same(finished_run, ask, tmp_path):
    lines = [f"x\tN\t0-1\tcat{n % 7} car1\tsky1 cat{n % 7}\t{'TF'[n % 2]}\n" for n in range(40)]
    (tmp_path / "pairs.tsv").write_text("".join(lines) + "x\tN\t0-0\tunheard\tcat0\tT\n")
    [row] = ask("evaluate", finished_run, "--wic", "pairs.tsv")
    assert (row["metric"], row["score"], row["covered"], row["total"]) == ("accuracy", 0.5, 40, 41)


def test_the_published_sets_are_read_whole(data, finished_run, ask):
    chinese = read_wic(data / "eval/mcl-wic/dev.zh-zh.data.gz", Decoding())
    assert {text[start:stop] for text, start, stop in chinese[0][:2]} == {"程序"}
    rows = ask("evaluate", finished_run, *(f"--wic={data}/eval/{n}" for n in ("wic", "mcl-wic")))
    assert [(row["score"], row["total"]) for row in rows] == [(None, 638), (None, 1000)]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_small_bert_beats_chance_on_the_real_pairs(data, peers):
    [row] = jaxemb.load(f"hf:{peers.MINILM}").evaluate(wic=data / "eval/wic/dev.data.txt")
    assert row["score"] > 0.55 and len(row["sections"]) == 7
