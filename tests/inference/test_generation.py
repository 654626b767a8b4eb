import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxemb
from jaxemb.distributed.parallel import Spread
from jaxemb.inference import generation
from jaxemb.inference.generation import (
    Codec,
    Constraints,
    Sampling,
    generate,
    sampling_probs,
    subword_codec,
    word_codec,
)
from jaxemb.inference.options import GenerationOptions
from jaxemb.tokenizers.subwords import train_subwords
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import get_tokenizer

END = 0
PROBS = np.array([0.1, 0.5, 0.25, 0.15], np.float32)


@dataclass(frozen=True)
class Bigrams:
    """A decoder whose parameters are the logits after each token."""

    window: int = 1000

    def prefill(self, params, tokens, lengths, room):
        return ()

    def step(self, params, cache, tokens, position_ids):
        return params[tokens], ()


def continuations(table, count=1, **options):
    """As lists of tokens."""
    codec = Codec(lambda _: [END], lambda _, tokens: tokens, Constraints(END, np.ones(4, bool)))
    return generate(
        Bigrams(), Spread(np.float32(table)), codec, [""] * count, GenerationOptions(**options)
    )


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBS),
        ({"temperature": 0.5}, PROBS**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 2, 1, 0]),
        ({"top_k": 99, "top_p": 1}, PROBS),
        ({"top_p": 0.8}, [0, 0.5, 0.25, 0.15]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 2, 1, 0]),  # Of the three, the first two hold 0.83.
    ],
)
def test_temperature_top_k_and_top_p_leave_the_right_probabilities(options, weights):
    probs = sampling_probs(jnp.log(PROBS), Sampling.of(GenerationOptions(**options)))
    np.testing.assert_allclose(probs, np.divide(weights, sum(weights)), rtol=1e-5)


def test_sampling_follows_the_model_and_the_seed():
    def draw(seed):
        return continuations(np.log([PROBS] * 4), 400, seed=seed)

    drawn = [token for tokens in draw(0) for token in [*tokens, END]]
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), PROBS, atol=0.03)
    assert draw(1) == draw(1) != draw(2)


@pytest.mark.parametrize("seed", range(8))
def test_one_beam_is_greedy_and_enough_beams_are_exhaustive(seed):
    table = np.log(np.random.default_rng(seed).dirichlet(np.ones(4), 4))
    greedy = [END]
    while len(greedy) <= 4 and (token := table[greedy[-1]].argmax()) != END:
        greedy.append(token)
    assert continuations(table, max_tokens=4) == [greedy[1:]]

    def mean_score(tokens):
        line = [END, *tokens, END][:5]
        return np.mean([table[pair] for pair in itertools.pairwise(line)])

    every = [list(t) for n in range(5) for t in itertools.product([1, 2, 3], repeat=n)]
    [found] = continuations(table, max_tokens=4, beams=256)
    assert mean_score(found) == pytest.approx(max(map(mean_score, every)))


@pytest.mark.parametrize(
    ("options", "samples"),
    [({}, False), ({"seed": 0}, True), ({"top_k": 3, "temperature": 0}, False)],
)
def test_sampling_is_asked_for_by_any_of_its_options(options, samples):
    assert GenerationOptions(**options).samples == samples


@pytest.mark.parametrize("options", [{}, {"beams": 9}, {"top_k": 1}])
def test_a_continuation_has_a_word_and_no_marker(options, caplog):
    vocabulary = Vocabulary(get_tokenizer("words"), ["<unk>", "</s>", "cat"], np.ones(3))
    table, codec = np.log(np.float32([[0.6, 0.3, 0.1]] * 3)), word_codec(vocabulary, 3)
    options = GenerationOptions(**options)
    assert generate(Bigrams(), Spread(table), codec, ["cat\nCat dog"], options) == ["cat"]
    assert "'dog'" in caplog.text and codec.encode("cat\nCat dog") == [1, 2, 0]


@pytest.mark.parametrize(("max_tokens", "pieces"), [(6, ["地", "地"]), (5, ["地"]), (2, [])])
def test_a_character_is_streamed_only_when_its_bytes_are_all_there(max_tokens, pieces):
    settings = {"text_bytes": 1, "size": 257, "min_count": 1, "lowercase": None, "causal": True}
    subwords = train_subwords("bpe", ["a"], **settings)
    [[start, *three]] = subwords.ids(["a地"])
    table = np.zeros((257, 257), np.float32)
    table[[start, *three], [*three, three[0]]] = 9
    codec, streamed = subword_codec(Vocabulary.of_subwords(subwords), 257), []
    options = GenerationOptions(max_tokens=max_tokens)
    whole = generate(Bigrams(), Spread(table), codec, ["a"], options, streamed.append)
    assert streamed == pieces and whole == ["".join(pieces)]


def test_chinese_is_joined_without_spaces():
    words = ["我们", "用", "gpu", "训练", "，", "it", "works"]
    assert get_tokenizer("words").join(words) == "我们用gpu训练，it works"


@pytest.mark.slow
def test_a_batch_is_spread_over_the_devices_and_gives_the_texts_of_one(gpt_folder, monkeypatch):
    used, search = set(), generation._search

    def watched(decoder, params, *rest):
        used.update(params["tokens"].devices())
        return search(decoder, params, *rest)

    monkeypatch.setattr(generation, "_search", watched)
    model, prompts = jaxemb.load(gpt_folder), ["the river", "hello", "bank", "a", "was"]
    options = {"max_tokens": 5, "temperature": 1.5, "seed": 3}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    assert len(used) == 1 and len({*alone}) > 1
    assert model.generate(prompts, **options) == alone and used == {*jax.devices()}
    assert model.generate([], **options) == []


def test_many_prompts_go_in_waves_that_keep_their_order_and_stop_at_an_error(monkeypatch):
    monkeypatch.setattr(generation, "_BEAMS_AT_ONCE", 2)
    codec = Codec(lambda text: [int(text)], lambda _, tokens: tokens[0], None)
    seen = []

    def echo(decoder, params, prompts, *rest):
        seen.extend(prompts)
        yield [[100 // own[0] and own[0]] for own in prompts]

    def run(numbers):
        return generate(Bigrams(), Spread(0), codec, [*map(str, numbers)], GenerationOptions())

    monkeypatch.setattr(generation, "_search", echo)
    assert run(range(1, 20)) == [*range(1, 20)]
    seen.clear()
    with pytest.raises(ZeroDivisionError):
        run(range(100))
    assert len(seen) == 2 * jax.device_count()
