"""Made-up corpora, and ways to run the command line."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxemb import models
from jaxemb.data.corpus import LINE_END, UNKNOWN
from jaxemb.data.reading import Reader, build_corpus
from jaxemb.data.sources import open_source
from jaxemb.distributed.parallel import AXIS
from jaxemb.io.reading import Decoding
from jaxemb.runs.checkpoints import restore_params
from jaxemb.runs.directory import Run
from jaxemb.tokenizers.words import get_tokenizer

ROOT = Path(__file__).parents[1]
TOPICS = ("cat", "car", "tea", "sky")


def topic_lines(lines=1500, words_per_topic=10, seed=0):
    """Each line keeps to one topic's words (cat0, cat1, ...), drawn with Zipf's frequencies."""
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(1, words_per_topic + 1)
    ranks = rng.choice(words_per_topic, (lines, 12), p=shares / shares.sum())
    topics = rng.choice(TOPICS, lines)
    return [" ".join(f"{topic}{r}" for r in row) for topic, row in zip(topics, ranks, strict=True)]


def topic_purity(model):
    """The share of words' three nearest neighbours that are of their own topic. Chance is 1/4."""
    return np.mean([n.word[:3] == word[:3] for word in model for n in model.neighbors(word, 3)])


def make_corpus(folder, corpus, *, tokenizer="words", min_count=1, decoding=None, **options):
    source = open_source(corpus, decoding or Decoding(), text_field=options.pop("field", "text"))
    path = folder / ".ids"
    return build_corpus(source, path, get_tokenizer(tokenizer), min_count=min_count, **options)


def subword_corpus(folder, model, corpus, **settings):
    """A transformer's config, and its corpus as training reads it."""
    config = models.config_type(model)(**settings)
    reader = Reader(config, model, models.spec_of(model).encode)
    return config, reader.read(reader.open(corpus), folder / ".ids")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stored_lines(corpus):
    """The stored ids as lines of text again. A blank one ends a document, and ? is unknown."""
    names = dict(enumerate(corpus.vocabulary.words)) | {UNKNOWN: "?", LINE_END: "\n"}
    text = " ".join(names[id_] for id_ in np.fromfile(corpus.path, "<i4").tolist())
    return [line.strip() for line in text.split("\n")[:-1]]


def stored_counts(counts):
    """GloVe's file of counts as {(row, column): count}. No pair may be stored twice."""
    found = [
        ((int(segment["row"]), int(partner)), count)
        for block in counts.blocks()
        for segment in block
        for partner, count in zip(segment["partners"], segment["counts"], strict=True)
        if count
    ]
    assert len(dict(found)) == len(found)
    return dict(found)


def read_metrics(run, kind):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] == kind]


def effective_params(run):
    """The bias of attention's keys cancels in the softmax, so Adam moves it by rounding alone."""
    params = restore_params(Run(run))
    if "block_0" in params:
        params["block_0"]["qkv"]["bias"] = np.split(params["block_0"]["qkv"]["bias"], 3)[::2]
    return params


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def under_shard_map(learner, devices):
    """The same step without pmap, which is the way out should JAX drop it."""
    mesh = Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    specs = (P(), P(), P(None, AXIS), P())
    step = jax.shard_map(learner.advance, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    return jax.jit(step, donate_argnums=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**changes):
    """That of a user's shell, without the tests' four devices, but compiling as quickly."""
    flags = (flag for flag in os.environ.get("XLA_FLAGS", "").split() if "device_count" not in flag)
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": " ".join(flags)}
    return os.environ | quick | {"PYTHONPATH": str(ROOT)} | changes


def command(*words, setup=None):
    """The command line. `setup` is Python that runs first, to set a limit or a signal."""
    launcher = f"import os, resource, signal, sys; {setup}; os.execv(sys.argv[1], sys.argv[1:])"
    prefix = [sys.executable, "-c", launcher] if setup else []
    return [*prefix, sys.executable, "-m", "jaxemb", *map(str, words)]


def run_process(*words, env=None, setup=None, **options):
    options |= {"capture_output": True, "text": True, "env": env or environment()}
    return subprocess.run(command(*words, setup=setup), **options)


def saved_table(path, words, vectors):
    np.savez(path, words=np.array(words), vectors=np.asarray(vectors, np.float32))
    return path


def manual_blocks(page, language):
    """The code of a page of the manual."""
    [path] = (*ROOT.glob(page), *ROOT.glob(f"docs/{page}"))
    return re.findall(rf"```{language}\n(.*?)```", path.read_text("utf-8"), re.S)


def install_model(site, name, target):
    """What pip would write for a package with that entry point."""
    (folder := site / f"{name}-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[jaxemb.models]\n{name} = {target}\n")
    return folder


@contextlib.contextmanager
def browser_page():
    """A page in Chromium, and a list that gains its requests, messages, errors and dialogs."""
    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    # Without these, Chromium calls home.
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync"]
    with sync_playwright() as browsers:
        page, events = browsers.chromium.launch(executable_path=chromium, args=quiet).new_page(), []
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, lambda found: events.append(found))
        yield page, events
