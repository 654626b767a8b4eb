"""Damages a sample for each parser of our own. It must read the result or refuse it, and quickly.

JAXEMB_FUZZ_CASES=50000 runs it for longer than CI does.
"""

import contextlib
import faulthandler
import io
import json
import os
import random
import shutil
import signal
import struct
import sys

import numpy as np
import pytest
from tensorboard.summary.writer.record_writer import RecordWriter

import jaxemb
from jaxemb import models
from jaxemb.config import read_settings
from jaxemb.data.sources import Source, open_source
from jaxemb.data.tfds import read_records
from jaxemb.evaluation.analogy import read_questions
from jaxemb.evaluation.similarity import read_pairs
from jaxemb.evaluation.wic import read_wic
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.labels import task_of
from jaxemb.finetuning.files.reading import read_examples
from jaxemb.io.reading import Decoding
from jaxemb.models.elmo.allennlp import read_options, written_options
from jaxemb.tokenizers.files import read_subwords
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.vectors.array_formats import write_npz, write_safetensors
from jaxemb.vectors.table import Ngrams, VectorTable
from tests.data.test_formats import LABELLED
from tests.stored.make import HERE

CASES = int(os.environ.get("JAXEMB_FUZZ_CASES", 150))
INSERTS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"',;:|#-.0[]{}<>\\\xff"),
    *(b"null", b"true", b"[]", b"{}", b'""', b"-1", b"1e999", b"nan", b"9" * 13, b"9" * 5000),
    *(b"\\ud800", b"\\u0000", "\ufeff".encode(), "苹²".encode(), b"\xff\xff\xff\x7f", b"[" * 2000),
]
VALUES = [None, True, 0, -1, 2.5, 10**12, "", "a", "\ud800", [], [None], [[]], ["a", 1]]
VALUES += [{}, {"a": 1}]


def written(write, dtype):
    grams = Ngrams(2, 3, np.ones((2, 2), np.float32), np.array([3, 9], np.uint32), np.arange(2))
    table = VectorTable(
        ["a", "b"], np.eye(2, dtype=np.float32), get_tokenizer("words"), None, grams
    )
    write(table, file := io.BytesIO(), dtype)
    return file.getvalue()


def fasttext():
    head = struct.pack("<2i12id", 793712314, 12, 2, 5, 5, 1, 5, 1, 2, 2, 3, 2, 3, 100, 1e-4)
    words = b"".join(word + b"\0" + struct.pack("<qb", 5, 0) for word in (b"cat", b"dog"))
    matrices = (struct.pack("<?2q", False, n, 2) + np.ones(2 * n, "<f4").tobytes() for n in (5, 2))
    return head + struct.pack("<3i2q", 2, 2, 0, 10, -1) + words + b"".join(matrices)


def vectors(path):
    model = jaxemb.load(path)
    model.neighbors(model.words[0]), model.embed(["unseen"])


def in_run(name):
    """Reads the file as part of a stored run."""

    def read(path):
        if not (run := path.with_name("run")).exists():
            shutil.copytree(HERE / "format-1" / name, run)
        shutil.copy(path, run)
        jaxemb.load(run).info()

    return read


def tfrecords(*records):
    writer = RecordWriter(file := io.BytesIO())
    for record in records:
        writer.write(record)
    return file.getvalue()


def stanford(path):
    (words := path.with_name("vocab.txt")).write_text("a 3\nb 2\n")
    spec, source = models.spec_of("glove"), Source("counts", iter(()), files=[path, words])
    spec.read_corpus(spec.config(), source, path.with_name("ids"))


def stored(name):
    return json.loads((HERE / "format-1" / name).read_text("utf-8"))


def task(name):
    return lambda path: task_of(name, read_examples(path, Wanted(name)))


def with_decoding(read):
    return lambda path: read(path, Decoding())


ANSWER = {"id": "1", "question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}]}
USES = {"sentence1": "a bank", "start1": 2, "end1": 6, "sentence2": "bank", "start2": 0, "end2": 4}
COPA = (
    '<item id="1" asks-for="cause" most-plausible-alternative="{}">'
    "<p>a</p><a1>b</a1><a2>c</a2></item>"
)
SAMPLES = {
    **{name: (task("classify"), data) for name, data in LABELLED.items() if name != "a.json"},
    "text.vec": (vectors, "2 3\ncat 0.5 1 -2e-3\nnew york 1 2 3\n"),
    "vectors.csv": (vectors, 'Title\n"a,b";0,5;1\nc;2;3\n'),
    "vectors.bin": (vectors, b"2 2\ncat \0\0\x80?\0\0\0@\ndog \0\0\0@\0\0\x80?\n"),
    "vectors.npz": (vectors, written(write_npz, "float32")),
    "vectors.safetensors": (vectors, written(write_safetensors, "int8")),
    "fasttext.bin": (vectors, fasttext()),
    "pairs.csv": (with_decoding(read_pairs), "# c\nWord 1,Word 2,Score\ncat,dog,7.5\na,b,1\n"),
    "questions.txt": (with_decoding(read_questions), ": one\na b c d\n: two\ne f g h\n"),
    "wic.tsv": (with_decoding(read_wic), "bank\tN\t1-0\ta bank\tbank on\tT\n" * 2),
    "wic.json": (with_decoding(read_wic), [USES | {"label": True}]),
    "corpus.jsonl": (
        lambda path: list(open_source(path, Decoding()).passages),
        {"text": ["a", "b"]},
    ),
    "corpus.csv": (
        lambda path: list(open_source(path, Decoding()).passages),
        'Title\nid;Text\n1;"a; ""b""\nc"\n2;d\n',
    ),
    "counted.tsv": (vectors, 'id\tword\tcount\tx\ty\n1\t"a,b"\t9\t0,5\t1\n2\tc\t8\t2\t3\n'),
    "classes.csv": (task("classify"), 'id,text,label\n1,"a, ""b""",yes\n2,c d,no\n'),
    "scores.tsv": (task("similarity"), "a b\tc d\t1.5\ne f\tg h\t4\n"),
    "choices.json": (
        task("choice"),
        [{"context": "a", "choices": ["b", "c"], "label": n} for n in (0, 1)],
    ),
    "copa.xml": (task("choice"), f"<copa-corpus>{COPA.format(1)}{COPA.format(2)}</copa-corpus>"),
    "tags.conll": (task("tag"), "-DOCSTART- O\n\nAda B-PER\nleft O\n\nBob B-PER\n"),
    "tags.conllu": (
        task("tag"),
        "# a\n1\tAda\t_\tPROPN" + "\t_" * 6 + "\n2\tran\t_\tVERB" + "\t_" * 6,
    ),
    "tags.json": (task("tag"), [{"tokens": ["Ada", "left"], "tags": ["B-PER", "O"]}]),
    "squad.json": (
        task("qa"),
        {"data": [{"paragraphs": [{"context": "Ada left", "qas": [ANSWER]}]}]},
    ),
    "run.toml": (
        lambda path: read_settings(models.config_type("elmo"), {}, file=path)[0],
        'preset = "tiny"\ndim = 8\nfilters = "1:4,2:4"\nlearning-rate = 0.5\nskip = true\n',
    ),
    "options.json": (
        read_options,
        written_options(models.config_type("elmo")(), get_tokenizer("words")),
    ),
    "vocab.txt": (lambda path: read_subwords(path).labels, "[UNK]\n[CLS]\n[SEP]\nthe\n##s\n"),
    "run.json": (in_run("glove"), stored("glove/run.json")),
    "result.json": (in_run("glove"), stored("glove/result.json")),
    "cooccurrence.bin": (stanford, struct.pack("<iidiid", 1, 2, 5.0, 2, 1, 5.0)),
    "records": (lambda path: list(read_records(path)), tfrecords(b"one", b"two")),
}


# The seeds that once found a fault, beyond those that always run.
FOUND = {"run.toml": [8174], "run.json": [203]}


def with_other_value(rng, value):
    if not isinstance(value, list | dict) or not value or rng.random() < 0.15:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = with_other_value(rng, value[key])
    if rng.random() < 0.1:
        del changed[key]
    return changed


def as_bytes(sample):
    if isinstance(sample, list | dict):
        return json.dumps(sample).encode()
    return sample.encode() if isinstance(sample, str) else sample


def damaged(rng, sample):
    if isinstance(sample, list | dict) and rng.random() < 0.7:
        return json.dumps(with_other_value(rng, sample)).encode()
    data = bytearray(as_bytes(sample))
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        new = rng.choice(
            [b"", rng.choice(INSERTS), rng.randbytes(1), data[rng.randint(0, start) : start]]
        )
        data[start : start + rng.choice([0, 1, len(new), len(new), 8, len(data)])] = new
    return bytes(data)


class Hang(BaseException):
    """No parser's `except Exception` can take it for damage."""


@contextlib.contextmanager
def time_limit(seconds):
    def interrupt(number, frame):
        raise Hang

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    # Compiled code that loops never lets the handler run, so that ends the process.
    faulthandler.dump_traceback_later(seconds + 60, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGALRM, before)


def faults(read, sample, path, seeds, seconds=60):
    """Each way in which `read` failed, with the first seed and file to cause it."""
    found = {}
    for seed in seeds:
        path.write_bytes(data := damaged(random.Random(seed), sample))
        try:
            with time_limit(seconds), contextlib.suppress(jaxemb.JaxembError):
                read(path)
        except Hang:
            return found | {"It hangs": (seed, data[:300])}
        except Exception as error:
            found.setdefault(repr(error)[:60], (seed, data[:300]))
    return found


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    (read, sample), path = SAMPLES[name], tmp_path / name
    path.write_bytes(as_bytes(sample))
    read(path)
    assert not faults(read, sample, path, [*range(CASES), *FOUND.get(name, ())])


def test_a_parser_that_loops_is_caught(tmp_path):
    def read_to_the_end_mark(path):
        with path.open("rb") as file, contextlib.suppress(Exception):
            while file.read(1) != b";":  # At the end of a file that is cut off, this goes on.
                pass

    found = faults(read_to_the_end_mark, "a b c;", tmp_path / "file", range(50), seconds=0.2)
    assert b";" not in found["It hangs"][1]
