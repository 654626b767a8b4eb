import gzip
import random
import shutil
import struct

import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.io import gcs
from jaxemb.models.glove.counts import Counts
from tests import oracles
from tests.helpers import make_corpus, snapshot, stored_counts, topic_lines

LINES = topic_lines(200)


def train(corpus, out, **settings):
    return jaxemb.train("glove", corpus, out=out, dim=8, steps=20, devices=1, **settings)


def records(counts):
    return [struct.pack("<iid", i + 1, j + 1, x) for (i, j), x in sorted(counts.items())]


@pytest.fixture
def files(tmp_path):
    """What vocab_count and cooccur write for LINES."""
    vocabulary = make_corpus(tmp_path, LINES, min_count=5).vocabulary
    pairs = zip(vocabulary.words, vocabulary.counts, strict=True)
    (tmp_path / "vocab.txt").write_text("".join(f"{word} {count}\n" for word, count in pairs))
    counts = oracles.cooccurrences(LINES, vocabulary.words, 15)
    (tmp_path / "pairs.bin").write_bytes(b"".join(records(counts)))
    return tmp_path / "pairs.bin", tmp_path / "vocab.txt", counts


@pytest.mark.parametrize("form", ["as written", "shuffled, compressed and from Windows"])
def test_the_files_train_just_as_their_text_does(files, tmp_path, form):
    pairs, vocabulary, counts = files
    given = [pairs, vocabulary]
    if form != "as written":
        halves = records({pair: x / 2 for pair, x in counts.items()}) * 2 + records({(0, 1): 0})
        random.Random(0).shuffle(halves)
        pairs.write_bytes(gzip.compress(b"".join(halves)))
        vocabulary.write_text(vocabulary.read_text() + "\n", "utf-16", newline="\r\n")
        given.reverse()
    ready_made, from_text = train(given, tmp_path / "a", memory=1e-9), train(LINES, tmp_path / "b")
    assert ready_made.words == from_text.words
    np.testing.assert_array_equal(ready_made.vectors, from_text.vectors)


def test_one_sided_counts_are_kept_as_they_are(files, tmp_path, caplog):
    pairs, vocabulary, counts = files
    counts = {(i, j): np.float32(x * (1 + (i < j))) for (i, j), x in counts.items()}
    pairs.write_bytes(b"".join(records(counts)))
    size = len(train([pairs, vocabulary], tmp_path / "run", window=3))
    stored = Counts.open(*(tmp_path / "run").glob("counts-*"))
    assert stored_counts(stored) == counts | {(size + j, i): x for (i, j), x in counts.items()}
    assert (stored.symmetric, stored.pairs) == (False, len(counts))
    assert "no effect: --window" in caplog.text


def test_a_vocabulary_of_other_text_draws_a_warning(files, caplog):
    files[1].write_text("".join(f"word{rank} 5\n" for rank in range(400)))
    train(files[:2], None)
    assert "90% of the words" in caplog.text


def test_a_stopped_run_resumes(files, tmp_path, stop_after):
    stop_after(10)
    with pytest.raises(KeyboardInterrupt):
        train(files[:2], tmp_path / "run", checkpoint_every=10)
    resumed = train(files[:2], tmp_path / "run")
    np.testing.assert_array_equal(resumed.vectors, train(files[:2], None).vectors)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (0, lambda data: data[:-5], "cut off: .* followed by 11 bytes"),
        (0, lambda data: data[:7], "cut off: 0 records"),
        (0, lambda data: data[:2048], "cut off: its counts are symmetric"),
        (0, lambda data: data[:64], "cut off: its counts are symmetric"),
        (0, lambda data: b"", "no co-occurrences"),
        (0, lambda data: bytes(64), "record 1 pairs the words 0 and 0"),
        (0, lambda data: data + struct.pack("<iid", 1, 1, float("nan")), "has the count nan"),
        (0, lambda data: data + struct.pack("<iid", 1, 1, -2), "has the count -2"),
        (1, lambda data: b"".join(data.splitlines(True)[:9]), "has words 1 to 9"),
        (1, lambda data: data + b"cat0 5\n", "repeats the word 'cat0'"),
        (1, lambda data: b"some text\n" + data, "line 1: expected a word and its count"),
        (1, lambda data: b"", "holds no words"),
    ],
)
def test_a_bad_file_is_named_and_costs_a_run_nothing(files, run_copy, file, damage, message):
    files[file].write_bytes(damage(files[file].read_bytes()))
    before = snapshot(run_copy)
    with pytest.raises(JaxembError, match=message):
        train(files[:2], run_copy, overwrite=True)
    assert snapshot(run_copy) == before


def test_the_records_alone_ask_for_their_vocabulary(files):
    with pytest.raises(JaxembError, match=r"pairs\.bin holds .*vocab\.txt"):
        train(files[0], None)


@pytest.mark.slow
def test_a_run_on_files_in_a_bucket_resumes_on_a_new_machine(files, bucket, tmp_path, stop_after):
    given = [f"{bucket}/{file.name}" for file in files[:2]]
    for file, url in zip(files, given, strict=False):
        gcs.write(url, file.read_bytes())
    stop_after(10)
    with pytest.raises(KeyboardInterrupt):
        train(given, f"{bucket}/run", checkpoint_every=10)
    shutil.rmtree(tmp_path / "cache")
    resumed = train(given, f"{bucket}/run")
    assert resumed.vectors.tobytes() == train(list(files[:2]), None).vectors.tobytes()
