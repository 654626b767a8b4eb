"""Continues prompts greedily, by sampling or by beam search, in one compiled loop."""

import functools
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from jaxemb.batching import map_ahead, power_of_two
from jaxemb.distributed.parallel import Spread, full_precision
from jaxemb.errors import JaxembError, check_string, excerpt, plural
from jaxemb.inference.options import GenerationOptions
from jaxemb.tokenizers.vocabulary import LINE_END_WORD, UNKNOWN_WORD, Vocabulary
from jaxemb.trained import Params

NO_TOKEN = -1

_BEAMS_AT_ONCE = 32
_NARROWEST_PROMPT, _LEAST_ROOM = 16, 128
_KEPT_SHARE = 0.75  # Of a full window, when it slides.
_TINY = 1e-30

log = logging.getLogger(__name__)


class Decoder(Protocol):
    """A language model that takes one token at a time. Equal ones share compiled code.

    Its cache is any tree of arrays with a row for each text.
    """

    @property
    def window(self) -> int:
        """The most tokens that it can hold."""

    def prefill(self, params: Params, tokens: Any, lengths: Any, room: int) -> Any:
        """The cache of `tokens` [B, T], padded past `lengths`, with `room` for so many."""

    def step(self, params: Params, cache: Any, tokens: Any, position_ids: Any) -> tuple[Array, Any]:
        """The logits [B, V] after one more token in each row, and the cache with it."""


class Constraints(NamedTuple):
    end: Int[ArrayLike, ""]  # NO_TOKEN if the model has none.
    allowed: Bool[ArrayLike, " V"]
    min_tokens: Int[ArrayLike, ""] = 0


class Codec(NamedTuple):
    """How a model's tokens stand for text."""

    encode: Callable[[str], list[int]]  # At least one token.
    decode: Callable[[list[int], list[int]], str]  # A continuation, given its prompt.
    constraints: Constraints


class Sampling(NamedTuple):
    temperature: Float[ArrayLike, ""]
    top_k: Int[ArrayLike, ""]
    top_p: Float[ArrayLike, ""]

    @classmethod
    def of(cls, options: GenerationOptions) -> "Sampling":
        temperature, top_p = (max(x or 1.0, _TINY) for x in (options.temperature, options.top_p))
        top_k = options.top_k or np.iinfo(np.int32).max
        return cls(np.float32(temperature), np.int32(top_k), np.float32(2 if top_p == 1 else top_p))


class _Beams(NamedTuple):
    """One prompt's search. Sampling and the greedy choice are searches with one beam."""

    tokens: Int[Array, "K N"]  # NO_TOKEN past the step.
    scores: Float[Array, " K"]  # Sums of log-probabilities.
    finished: Float[Array, " K"]  # The best means so far of those that have ended,
    best: Int[Array, " N"]  # and the tokens of the first of them.
    done: Bool[Array, ""]


class _Candidates(NamedTuple):
    """The best first."""

    parents: Int[Array, " C"]
    tokens: Int[Array, " C"]
    scores: Float[Array, " C"]


class _Request(NamedTuple):
    """What stays the same through a search. None of it needs a compilation of its own."""

    constraints: Constraints
    max_tokens: int
    sampling: Sampling | None
    keys: Key[Array, " B"]


class _State(NamedTuple):
    """The last three have a row for each beam of each prompt."""

    step: Int[ArrayLike, ""]
    beams: _Beams
    cache: Any  # Of the tokens before `last`.
    last: Int[ArrayLike, " R"]
    position_ids: Int[ArrayLike, " R"]


def generate(
    decoder: Decoder,
    params: Spread,
    codec: Codec,
    prompts: Sequence[str],
    options: GenerationOptions,
    stream: Callable[[str], object] | None = None,
) -> list[str]:
    """Each prompt's continuation. `stream` gets each new piece of text as it is made."""
    for prompt in prompts:
        check_string(prompt, "A prompt")
    ids = list(map(codec.encode, prompts))
    if too_long := sum(len(prompt) > decoder.window for prompt in ids):
        log.warning(
            "Of %s, only the last %d tokens are read.", plural(too_long, "prompt"), decoder.window
        )
    seeds, placed = _seeds(ids, options.seed or 0), params.apart(len(ids))
    stepwise, texts = bool(stream) and options.beams == 1, [""] * len(ids)
    precision = jax.config.values["jax_default_matmul_precision"]  # Each thread has its own.

    def work_on(share: tuple[range, tuple[Any, Params]]) -> None:
        """Each device takes its own prompts, and stops as soon as they have ended."""
        (batch, (device, copy)), shown = share, 0
        some, keys = [ids[n] for n in batch], np.stack([seeds[n] for n in batch])
        found = _search(decoder, copy, some, keys, codec.constraints, options, stepwise, device)
        with jax.default_device(device), jax.default_matmul_precision(precision):
            for made in found:
                so_far = list(map(codec.decode, some, made))
                if stream and len(so_far[0]) > shown:
                    stream(so_far[0][shown:])
                    shown = len(so_far[0])
        texts[batch.start : batch.stop : batch.step] = so_far

    # A batch on each device at a time, so that Ctrl-C or an error waits for no more than that.
    size = max(1, _BEAMS_AT_ONCE // options.beams * len(placed), len(placed))
    for first in range(0, len(ids), size):
        wave = range(len(ids))[first : first + size]
        shares = [(wave[n :: len(placed)], own) for n, own in enumerate(placed[: len(wave)])]
        list(map_ahead(work_on, shares, len(shares)) if shares[1:] else map(work_on, shares))
    return texts


def word_codec(vocabulary: Vocabulary, rows: int) -> Codec:
    """Continues the prompt's last line to its end, with at least one word and never `<unk>`."""
    unknown, end = vocabulary.ids[UNKNOWN_WORD], vocabulary.ids[LINE_END_WORD]

    def encode(prompt: str) -> list[int]:
        words = vocabulary.tokenizer_of_text(prompt.rstrip().rpartition("\n")[2])
        if strangers := [word for word in words if word not in vocabulary.ids]:
            listed = ", ".join(map(excerpt, strangers[:5]))
            log.warning("The model does not know %s, and reads <unk> instead.", listed)
        return [end, *(vocabulary.ids.get(word, unknown) for word in words)]

    def decode(prompt: list[int], tokens: list[int]) -> str:
        return vocabulary.tokenizer.join([vocabulary.words[token] for token in tokens])

    return Codec(encode, decode, Constraints(end, np.arange(rows) != unknown, min_tokens=1))


def subword_codec(vocabulary: Vocabulary, rows: int) -> Codec:
    """Continues to the end of text. An empty prompt starts a document."""
    subwords = vocabulary.subwords
    end, unknown = subwords.id("eos_token"), subwords.unknown_id

    def encode(prompt: str) -> list[int]:
        [ids] = subwords.ids([prompt])
        subwords.warn_if_much_is_unknown(sum(id_ == unknown for id_ in ids), len(ids), "the prompt")
        if ids or end is not None:
            return ids or [end or 0]
        raise JaxembError("The prompt is empty, and this model has no token to start from.")

    def decode(prompt: list[int], tokens: list[int]) -> str:
        """Bytes wait until their character is whole, and are dropped if it never is."""
        whole = subwords.decode(prompt + tokens)
        return whole[len(subwords.decode(prompt)) :].replace("\ufffd", "")

    allowed = subwords.spellable(rows) & (np.arange(rows) != unknown)
    return Codec(encode, decode, Constraints(NO_TOKEN if end is None else end, allowed))


def _seeds(prompts: list[list[int]], seed: int) -> list[np.ndarray]:
    """A prompt's samples do not depend on the others. Only a repeated prompt gets new ones."""
    seeds, seen = [], Counter[int]()
    for prompt in prompts:
        seen[digest := zlib.crc32(np.array(prompt, "<i4").data)] += 1
        seeds.append(np.random.SeedSequence([seed, digest, seen[digest]]).generate_state(2))
    return seeds


def _search(
    decoder: Decoder,
    params: Params,
    prompts: list[list[int]],
    seeds: np.ndarray,
    constraints: Constraints,
    options: GenerationOptions,
    stepwise: bool,
    device: Any,
) -> Iterator[list[list[int]]]:
    """Yields the continuations when they are done, and if `stepwise` after each token before."""
    count, most, window = len(prompts), options.max_tokens, decoder.window
    prompts = prompts + [prompts[0][-1:]] * (power_of_two(count) - count)
    rows = np.arange(len(prompts))
    keys = jax.random.wrap_key_data(jax.device_put(seeds[rows % count]), impl="threefry2x32")
    request = _Request(constraints, most, Sampling.of(options) if options.samples else None, keys)
    beams = _first_beams(rows >= count, options.beams, power_of_two(most, _LEAST_ROOM))
    room = min(window, power_of_two(max(map(len, prompts)) + most, _LEAST_ROOM))
    starts, step = np.array([max(0, len(prompt) - window) for prompt in prompts]), 0

    def listed(tokens: np.ndarray) -> list[list[int]]:
        return [row[row != NO_TOKEN].tolist() for row in tokens[:count]]

    # Each round decodes until a row fills the window, which then slides and is prefilled again.
    while not (done := np.asarray(beams.done)).all():
        lengths = np.array([len(prompt) + step for prompt in prompts])
        kept = max(1, int(_KEPT_SHARE * window))
        starts = np.where(lengths - starts > window, lengths - kept, starts)
        state = _prefill(decoder, params, prompts, beams, step, starts, room)
        state = jax.device_put(state, device)  # As a later one is, so that both share a program.
        full = min(most, step + window + 1 - int((lengths - starts)[~done].max()))
        for until in range(step + 1, full + 1) if stepwise else [full]:
            state = _decode(decoder, params, request, state, until)
            if np.asarray(state.beams.done).all():
                break
            if stepwise:
                yield listed(np.asarray(state.beams.tokens)[:, 0])
        beams, step = state.beams, full
    yield listed(np.asarray(beams.best))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _first_beams(is_padding: Bool[Array, " B"], width: int, length: int) -> _Beams:
    tokens = jnp.full((width, length), NO_TOKEN, jnp.int32)
    none = jnp.full(width, -jnp.inf, jnp.float32)
    first = functools.partial(_Beams, tokens, none.at[0].set(0), none, tokens[0])
    return jax.vmap(first)(is_padding)


def _prefill(
    decoder: Decoder,
    params: Params,
    prompts: list[list[int]],
    beams: _Beams,
    step: int,
    starts: Int[np.ndarray, " B"],
    room: int,
) -> _State:
    """Fills the decoder's cache with each beam's text from its start on."""
    made = np.maximum(np.asarray(beams.tokens)[..., :step], 0)
    distinct = made if step else made[:, :1]  # At first, all of a prompt's beams are the same.
    texts = [
        np.concatenate([prompt, beam])[start:]
        for prompt, start, own in zip(prompts, starts, distinct, strict=True)
        for beam in own
    ]
    lengths = np.array([len(text) - 1 for text in texts], np.int32)
    width = min(room, power_of_two(int(lengths.max()), _NARROWEST_PROMPT))
    tokens = np.array([np.pad(text[:-1], (0, width + 1 - len(text))) for text in texts], np.int32)
    copies = made.shape[1] // distinct.shape[1]
    cache = _first_cache(decoder, room, copies, params, tokens, lengths)
    last = np.array([text[-1] for text in texts], np.int32)
    return _State(np.int32(step), beams, cache, last.repeat(copies), lengths.repeat(copies))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@full_precision()
def _first_cache(
    decoder: Decoder, room: int, copies: int, params: Params, tokens: Array, lengths: Array
) -> Any:
    cache = decoder.prefill(params, tokens, lengths, room)
    return jax.tree.map(lambda rows: jnp.repeat(rows, copies, axis=0), cache)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
@full_precision()
def _decode(
    decoder: Decoder, params: Params, request: _Request, state: _State, until: Array
) -> _State:
    (count, width), (end, allowed, min_tokens) = state.beams.scores.shape, request.constraints

    def one_token(state: _State) -> _State:
        step = jnp.asarray(state.step)
        logits, cache = decoder.step(params, state.cache, state.last, state.position_ids)
        too_soon = (jnp.arange(logits.shape[1]) == end) & (step < min_tokens)
        log_probs = jnp.where((allowed & ~too_soon)[None], jax.nn.log_softmax(logits), -jnp.inf)
        log_probs = log_probs.reshape(count, width, -1)
        if request.sampling is None:
            found = jax.vmap(_likeliest)(state.beams.scores, log_probs)
        else:
            keys = jax.vmap(jax.random.fold_in, (0, None))(request.keys, step)
            found = jax.vmap(_sampled, (0, 0, None))(keys, log_probs, request.sampling)
        extend = functools.partial(_extend, step=step, end=end, most=request.max_tokens)
        beams, parents = jax.vmap(extend)(state.beams, found)
        if width > 1:
            rows = (parents + width * jnp.arange(count)[:, None]).ravel()
            cache = jax.tree.map(lambda array: array[rows], cache)
        last = jnp.maximum(beams.tokens[..., step], 0).ravel()
        return _State(step + 1, beams, cache, last, state.position_ids + 1)

    return jax.lax.while_loop(lambda s: (s.step < until) & ~s.beams.done.all(), one_token, state)


def _likeliest(scores: Float[Array, " K"], log_probs: Float[Array, "K V"]) -> _Candidates:
    """Twice as many as there are beams, so that enough are left when those that end are gone."""
    beams, tokens = log_probs.shape
    if beams == 1:  # Adding the score first could round two tokens to a tie.
        totals, best = jax.lax.top_k(log_probs[0], 1)
    else:
        totals, best = jax.lax.top_k((scores[:, None] + log_probs).ravel(), 2 * beams)
    return _Candidates(best // tokens, best % tokens, totals)


def _sampled(key: Key[Array, ""], logits: Float[Array, "1 V"], sampling: Sampling) -> _Candidates:
    token = jax.random.categorical(key, jnp.log(sampling_probs(logits[0], sampling)))
    return _Candidates(jnp.zeros(1, "int32"), token[None].astype("int32"), jnp.zeros(1, "float32"))


def sampling_probs(logits: Float[Array, " V"], sampling: Sampling) -> Float[Array, " V"]:
    """Applies the temperature, then top-k, then top-p, in the order that transformers does."""
    relative = logits - logits.max()
    weights = jnp.exp(relative / sampling.temperature)
    weights *= _fewest_reaching(relative, jnp.ones_like(weights), sampling.top_k)
    weights *= _fewest_reaching(relative, weights, sampling.top_p * weights.sum())
    return weights / weights.sum()


def _fewest_reaching(
    relative: Float[Array, " V"], weights: Float[Array, " V"], needed: ArrayLike
) -> Bool[Array, " V"]:
    """The likeliest tokens whose weights add up to `needed`, or all if they never do.

    Positive floats order as their bits do, so the cut is found a bit at a time, with no sort.
    """
    ranks = jax.lax.bitcast_convert_type(jnp.exp(relative), jnp.int32)

    def refine(bit: Array, cut: Array) -> Array:
        trial = cut | jnp.int32(1 << 30) >> bit.astype(jnp.int32)
        return jnp.where(jnp.sum(weights, where=ranks >= trial) >= needed, trial, cut)

    return ranks >= jax.lax.fori_loop(0, 31, refine, jnp.int32(0))


def _extend(
    beams: _Beams, found: _Candidates, *, step: Array, end: ArrayLike, most: ArrayLike
) -> tuple[_Beams, Int[Array, " K"]]:
    """The beams after `step`, and the beam that each grew from.

    As in transformers, a continuation is judged by its mean log-probability, its end included, and
    the search stops once no beam is ahead of the K best that have ended.
    """
    width, ends, is_last = len(beams.scores), found.tokens == end, step + 1 == most
    grown = beams.tokens[found.parents].at[:, step].set(jnp.where(ends, NO_TOKEN, found.tokens))
    means = jnp.where((ends | is_last) & ~beams.done, found.scores / (step + 1), -jnp.inf)[:width]
    best = jnp.where(means.max() > beams.finished[0], grown[means.argmax()], beams.best)
    finished = jax.lax.top_k(jnp.concatenate([beams.finished, means]), width)[0]
    scores, kept = jax.lax.top_k(jnp.where(ends | is_last, -jnp.inf, found.scores), width)
    done = beams.done | (scores[0] / (step + 1) <= finished[-1])
    return _Beams(grown[kept], scores, finished, best, done), found.parents[kept]
