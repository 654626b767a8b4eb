"""How many of a large server's cores a run takes."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import jaxemb
from jaxemb.models.word2vec import defaults
from jaxemb.tokenizers.vocabulary import Vocabulary
from tests.helpers import environment


@pytest.mark.parametrize(
    ("words", "tokens", "gigabytes", "cores"),
    [
        (10_000, 10**9, 1000, 500),  # Each has two million tokens.
        (1_000_000, 10**9, 1000, 20),  # A hundred merges take twice as long as its steps.
        (1_000_000, 10**9, 32, 10),  # Two copies of both tables each, in half of the memory.
    ],
)
def test_word2vec_takes_as_many_as_pay(words, tokens, gigabytes, cores, monkeypatch):
    monkeypatch.setattr(defaults, "host_memory", lambda: gigabytes * 10**9)
    small = jaxemb.data.prepare(["a b"] * 5)
    listed, counts = list(map(str, range(words))), np.full(words, tokens // words)
    vocabulary = Vocabulary(small.vocabulary.tokenizer, listed, counts)
    corpus = dataclasses.replace(small, vocabulary=vocabulary)
    assert defaults.useful_cores(jaxemb.Word2VecConfig(epochs=1, sample=0), corpus) == cores


@pytest.mark.slow
def test_every_core_becomes_a_device():
    program = (
        "from jaxemb.distributed import parallel; parallel.usable_cores = lambda: 64;"
        "print(len(parallel.choose_devices(None, useful_cores=48, before=None)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env=environment()) == b"48\n"
