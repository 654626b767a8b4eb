"""Generation and perplexity, against transformers."""

import math

import jax
import numpy as np
import pytest

import jaxemb
from jaxemb import JaxembError
from jaxemb.terminal import harmless
from jaxemb.tokenizers.subwords import Subwords

PROMPTS = ["The river bank was  muddy, wasn't it?", "hello the", "是", "a<|endoftext|>the"]


@pytest.fixture(scope="module")
def ours(gpt_folder):
    return jaxemb.load(gpt_folder)


@pytest.fixture(scope="module")
def theirs(peers, gpt_folder):
    return peers.load(gpt_folder, "AutoModelForCausalLM")


@pytest.mark.parametrize("beams", [1, 3])
def test_uneven_prompts_get_what_each_gets_alone_without_a_cache(peers, ours, theirs, beams):
    options = {"max_new_tokens": 20, "num_beams": beams, "use_cache": False}
    expected = [peers.generate(*theirs, prompt, **options) for prompt in PROMPTS]
    assert ours.generate(PROMPTS, max_tokens=20, beams=beams) == expected
    assert len(set(expected)) > 2


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(ours):
    a, b, c, again = ours.generate([*PROMPTS[:3], PROMPTS[0]], seed=5, max_tokens=90)
    assert [a, b, c] == [ours.generate(prompt, seed=5, max_tokens=90) for prompt in PROMPTS[:3]]
    assert again != a != ours.generate(PROMPTS[0], seed=6, max_tokens=90)


def test_a_full_window_slides_to_its_last_three_quarters(peers, ours, theirs, caplog):
    model, tokenizer = theirs
    ids = tokenizer(prompt := PROMPTS[0] * 6).input_ids
    first, start = len(ids), len(ids) - 48
    for _ in range(30):
        start = len(ids) - 36 if len(ids) - start > 48 else start
        ids.append(int(peers.run(model, [ids[start:]]).logits[0, -1].argmax()))
    assert 0 not in ids[first:]
    assert ours.generate(prompt, max_tokens=30) == tokenizer.decode(ids[first:]).replace(
        "\ufffd", ""
    )
    assert "only the last 48 tokens" in caplog.text


def test_spare_rows_are_never_sampled(peers, tmp_path, monkeypatch):
    padded = jaxemb.load(peers.save_gpt(tmp_path, spare_rows=30_000))
    spelt = []
    monkeypatch.setattr(Subwords, "decode", lambda self, ids: spelt.extend(ids) or "")
    padded.generate(["the"] * 8, max_tokens=9, temperature=100)
    assert len(set(spelt)) > 20 and max(spelt) < len(padded)


def test_other_lengths_and_options_compile_nothing_new(ours, caplog):
    ours.generate("the", max_tokens=5, top_k=3)
    with jax.log_compiles():
        ours.generate("the river bank", max_tokens=9, top_p=0.5, temperature=2, stream=len)
    assert "Compiling" not in caplog.text


def test_the_command_streams_the_text_that_json_gives(cli, ask, gpt_folder):
    command = ("generate", gpt_folder, "hello the", "--max-tokens", 9)
    text = ask(*command)["text"]
    assert cli(*command)[1] == "\n".join(map(harmless, text.split("\n"))) + "\n"
    assert ask(*command, "hello the") == [{"text": text}] * 2


@pytest.mark.parametrize(("stride", "ending"), [(None, ""), (7, "\n"), (48, " \n")])
def test_perplexity_scores_each_token_once(peers, ours, theirs, tmp_path, stride, ending):
    (tmp_path / "text").write_text(text := "\n \n".join(PROMPTS * 4) + ending)
    model, tokenizer = theirs
    ids, step, losses = tokenizer(text).input_ids, stride or 24, []
    for target in range(1, len(ids)):
        start = next(s for s in range(0, len(ids), step) if target < s + max(48, step + 1))
        logits = peers.run(model, [ids[start:target]]).logits[0, -1]
        losses.append(-float(logits.log_softmax(-1)[ids[target]]))
    [row] = ours.evaluate(perplexity=tmp_path / "text", stride=stride)
    assert row["score"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert (row["total"], row["stride"], row["context"]) == (len(ids) - 1, step, 48)


@pytest.mark.parametrize(("stride", "message"), [(49, "more than the context"), (0, "at least 1")])
def test_a_bad_stride_is_refused(ours, stride, message):
    with pytest.raises(JaxembError, match=message):
        ours.evaluate(perplexity=[["a", "b"]], stride=stride)
