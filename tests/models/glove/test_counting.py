import tracemalloc

import numpy as np
import pytest

from jaxemb import JaxembError
from jaxemb.models.glove import cooccurrence
from jaxemb.models.glove.config import GloVeConfig
from jaxemb.models.glove.counts import LENGTH, Counts
from jaxemb.models.glove.data import prepare
from jaxemb.models.spec import Workplace
from jaxemb.runs.directory import Run
from tests import oracles
from tests.helpers import make_corpus, stored_counts


def zipf_lines(lines, longest, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, longest, lines)
    return [" ".join(f"w{rank}" for rank in rng.zipf(1.3, length)) for length in lengths]


def count(folder, corpus, **settings):
    (run := folder / "run").mkdir(parents=True)
    return Counts.open(
        prepare(GloVeConfig(**settings), corpus, Workplace(None, Run(run), False)).counts
    )


def test_a_count_worked_by_hand(tmp_path):
    """A rare word leaves no gap, and a corpus's own <unk> is a word like any other."""
    corpus = make_corpus(tmp_path, ["<unk> b rare <unk>", "b"], min_count=2)
    assert stored_counts(count(tmp_path, corpus, window=2)) == {(0, 0): 1, (0, 1): 2, (1, 0): 2}


@pytest.mark.parametrize("memory", [1.0, 1e-9], ids=["in memory", "spilt"])
@pytest.mark.parametrize(
    ("window", "lines", "longest"), [(1, 400, 8), (5, 200, 30), (15, 40, 100), (22, 1, 3000)]
)
def test_equals_a_plain_loop_exactly(tmp_path, window, lines, longest, memory):
    text = zipf_lines(lines, longest)
    corpus = make_corpus(tmp_path, text, min_count=2)
    expected = oracles.cooccurrences(text, corpus.vocabulary.words, window)
    counts = count(tmp_path, corpus, window=window, memory=memory)
    assert stored_counts(counts) == {pair: np.float32(x) for pair, x in expected.items()}
    assert counts.pairs == len(expected) > 10 * LENGTH


def test_a_window_wider_than_a_piece_of_the_corpus(tmp_path):
    text = zipf_lines(3, 500)
    corpus = make_corpus(tmp_path, text, min_count=2)
    expected = oracles.cooccurrences(text, corpus.vocabulary.words, 100)
    actual = stored_counts(count(tmp_path, corpus, window=100, memory=1e-9))
    assert actual == pytest.approx({pair: float(x) for pair, x in expected.items()}, rel=1e-6)


def test_segments_are_read_by_their_place_in_the_file(tmp_path, monkeypatch):
    counts = count(tmp_path, make_corpus(tmp_path, zipf_lines(100, 100)))
    every = np.concatenate(list(counts.blocks()))
    wanted = np.array([[len(every) - 1, 0, 700], [127, 128, 0]])
    assert counts.take(wanted).tobytes() == every[wanted].tobytes()
    monkeypatch.setattr("jaxemb.models.glove.counts._SPANS_AT_ONCE", 2)
    wanted = np.random.default_rng(0).integers(len(every), size=(9, 50))
    assert counts.take(wanted).tobytes() == every[wanted].tobytes()


def test_the_limit_bounds_memory_and_changes_no_byte(tmp_path, monkeypatch):
    corpus = make_corpus(tmp_path, zipf_lines(3000, 400), min_count=3)
    monkeypatch.setattr("jaxemb.models.glove.counts._BLOCK", 512)
    spills, spill = [], cooccurrence.sum_on_disk
    monkeypatch.setattr(
        cooccurrence, "sum_on_disk", lambda *a, **k: spills.append(k) or spill(*a, **k)
    )
    files, peaks = [], []
    for memory in (1.0, 0.008):
        tracemalloc.start()
        files.append(count(tmp_path / str(memory), corpus, memory=memory).path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 8e6 < peaks[0] / 3 and len(spills) == 1
    assert files[0].read_bytes() == files[1].read_bytes()
    assert list(files[1].parent.iterdir()) == [files[1]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-260], "cut off: it has"),
        (lambda data: data[:20], "cut off within its header"),
        (lambda data: data[:-1] + b"\x55", "checksum"),
        (lambda data: data[:17] + b"\x55" + data[18:], "checksum"),
        (lambda data: b"x" * len(data), "not a file of counts"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    path = count(tmp_path, make_corpus(tmp_path, zipf_lines(20, 20))).path
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(JaxembError, match=message):
        Counts.open(path).verify()
