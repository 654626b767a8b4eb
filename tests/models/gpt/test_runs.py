import json
import math
import shutil

import chex
import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.data.batches import padded_windows
from jaxemb.distributed.parallel import Hardware
from tests.helpers import edit_json, snapshot, subword_corpus

RHYMES = ["one two three four five", "", "red green 蓝色", ""] * 60
SMALL = {"preset": "tiny", "devices": 1, "layers": 1, "dim": 32, "context": 16, "steps": 150}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    jaxemb.train(
        "gpt", RHYMES, out=(out := tmp_path_factory.mktemp("gpt")), valid=RHYMES[:8], **SMALL
    )
    return out


def stored_text(corpus):
    ids = np.fromfile(corpus.path, "<i4").tolist()
    text = corpus.vocabulary.subwords.decode(ids)
    assert ids.count(0) == text.count("<|endoftext|>")
    return text.replace("<|endoftext|>", "|")


@pytest.mark.parametrize(
    ("documents", "expected"),
    [("blank-lines", "one|two\n  b| c|d|e|f|"), ("files", "one|two\n  b\n \n\n c\n|d\n\ne|f|")],
)
def test_the_real_end_of_text_stands_once_between_documents(tmp_path, documents, expected):
    (folder := tmp_path / "text").mkdir()
    (folder / "a.txt").write_bytes(b"one<|endoftext|>two\r\n  b\n \n\n c\n")
    records = ({"text": text} for text in ("d\n\ne<|endoftext|>", "", ["f"]))
    (folder / "b.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert stored_text(subword_corpus(tmp_path, "gpt", folder, documents=documents)[1]) == expected


def test_an_epoch_has_every_token_as_a_target_the_ends_included(tmp_path):
    config, corpus = subword_corpus(
        tmp_path, "gpt", ["abcde", "", "fghijklmn"], tokenizer="chars", context=8
    )
    sizes = {"length": config.context + 1, "stride": config.context, "batch_size": 4}
    tokens, scored = padded_windows(corpus, Hardware("cpu", 1), seed=0, **sizes)(0)
    targets = tokens[scored, 1:].ravel()
    assert set(targets) == set(np.fromfile(corpus.path, "<i4")) and not scored[-1].any()


def test_it_learns_its_text_and_when_to_stop(run):
    model = jaxemb.load(run)
    assert model.generate(["one two", "red"]) == [" three four five", " green 蓝色"]
    assert model.generate("", max_tokens=20) in RHYMES[:3:2]
    [row] = model.evaluate(perplexity=RHYMES[:8], stride=16)
    assert row["score"] == pytest.approx(math.exp(model.summary["valid_loss"]), rel=1e-4)


def test_its_export_does_the_same_in_transformers_and_here(peers, run, tmp_path):
    model = jaxemb.load(run)
    theirs = peers.load(model.export(tmp_path, "hf"), "AutoModelForCausalLM")
    assert peers.generate(*theirs, "red", max_new_tokens=12) == " green 蓝色"
    assert jaxemb.load(tmp_path).evaluate(perplexity=RHYMES) == model.evaluate(perplexity=RHYMES)


@pytest.mark.slow
def test_init_starts_from_the_weights_and_resumes_without_them(gpt_folder, tmp_path, stop_after):
    parent = shutil.copytree(gpt_folder, tmp_path / "parent")
    (text := tmp_path / "text").write_text("\n".join(RHYMES))
    settings = {"init": parent, "preset": "tiny", "steps": 4, "devices": 1}
    at_first = _perplexity(parent, text)
    whole = jaxemb.train("gpt", text, **settings)
    before, after = (model.flax()[1] for model in (jaxemb.load(parent), whole))
    chex.assert_trees_all_close(before, after, atol=0.01)
    assert whole.evaluate(perplexity=text)[0]["score"] < 0.99 * at_first

    stop_after(2)
    with pytest.raises(KeyboardInterrupt):
        jaxemb.train("gpt", text, out=tmp_path / "run", checkpoint_every=2, **settings)
    shutil.rmtree(parent)
    text.touch()  # So that it is read again.
    resumed = jaxemb.train("gpt", text, out=tmp_path / "run", **settings)
    chex.assert_trees_all_equal(resumed.flax()[1], after)


def _perplexity(folder, text):
    edit_json(folder / "config.json", jaxemb_documents="blank-lines")
    return jaxemb.load(folder).evaluate(perplexity=text)[0]["score"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init": "GPT", "dim": 8}, "--dim cannot be chosen"),
        ({"init": "GPT", "context": 49}, "48 positions"),
        ({"init": "BERT"}, "is bert, and gpt can start only from gpt"),
        ({"init": "OUT"}, "same run"),
        ({"dim": 10, "heads": 3}, "does not divide"),
        ({"tokenizer": "bep"}, "Did you mean bpe"),
        ({"max_vocab": 100}, "at least 257"),
        ({"rows": 9}, "only 9 rows"),
        ({"valid": ["a", ""]}, "too short"),
        ({"tokenizer": "BERT", "lowercase": False}, "leave out --no-lowercase"),
        ({"window": 8}, "Did you mean context"),
    ],
)
def test_a_refusal_names_its_cause_and_loses_nothing(
    run, gpt_folder, bert_folder, tmp_path, settings, message
):
    before = snapshot(out := shutil.copytree(run, tmp_path / "run"))
    folders = {"GPT": gpt_folder, "BERT": bert_folder, "OUT": out}
    settings = {name: folders.get(str(value), value) for name, value in settings.items()}
    with pytest.raises(JaxembError, match=message):
        jaxemb.train("gpt", RHYMES, out=out, overwrite=True, **settings)
    assert snapshot(out) == before
