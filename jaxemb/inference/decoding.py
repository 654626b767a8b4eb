"""One step of a search, as pure functions: the candidates for the next token, and what is kept."""

import functools
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, UInt32

from jaxemb.batching import power_of_two
from jaxemb.distributed.parallel import full_precision
from jaxemb.inference.options import GenerationOptions
from jaxemb.trained import Params

if TYPE_CHECKING:
    pass


NO_TOKEN = -1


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


class Filters(NamedTuple):
    temperature: Float[ArrayLike, ""]
    top_k: Int[ArrayLike, ""]
    top_p: Float[ArrayLike, ""]


class Beams(NamedTuple):
    """One prompt's search. Sampling and the greedy choice are searches with one beam."""

    tokens: Int[Array, "K N"]  # NO_TOKEN past the step.
    scores: Float[Array, " K"]  # Sums of log-probabilities.
    finished: Float[Array, " K"]  # The best means so far of those that have ended,
    best: Int[Array, " N"]  # and the tokens of the first of them.
    done: Bool[Array, ""]

    @classmethod
    def at_start(cls, beams: int, length: int) -> "Beams":
        tokens, none = jnp.full((beams, length), NO_TOKEN, jnp.int32), jnp.full(beams, -jnp.inf)
        none = none.astype(jnp.float32)
        return cls(tokens, none.at[0].set(0), none, tokens[0], jnp.array(False))


class Candidates(NamedTuple):
    """The best first."""

    parents: Int[Array, " C"]
    tokens: Int[Array, " C"]
    scores: Float[Array, " C"]


def sampling_shares(logits: Float[Array, " V"], filters: Filters) -> Float[Array, " V"]:
    """Applies the temperature, then top-k, then top-p, in the order that transformers does."""
    relative = logits - logits.max()
    weights = jnp.exp(relative / filters.temperature)
    weights *= _fewest_reaching(relative, jnp.ones_like(weights), filters.top_k)
    weights *= _fewest_reaching(relative, weights, filters.top_p * weights.sum())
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


def sampled(key: Key[Array, ""], logits: Float[Array, "1 V"], filters: Filters) -> Candidates:
    token = jax.random.categorical(key, jnp.log(sampling_shares(logits[0], filters)))
    return Candidates(
        jnp.zeros(1, jnp.int32), token[None].astype(jnp.int32), jnp.zeros(1, "float32")
    )


def likeliest(scores: Float[Array, " K"], log_shares: Float[Array, "K V"]) -> Candidates:
    """Twice as many as there are beams, so that enough are left when those that end are gone."""
    beams, tokens = log_shares.shape
    if beams == 1:  # Adding the score first could round two tokens to a tie.
        totals, best = jax.lax.top_k(log_shares[0], 1)
    else:
        totals, best = jax.lax.top_k((scores[:, None] + log_shares).ravel(), 2 * beams)
    return Candidates(best // tokens, best % tokens, totals)


def extend(
    beams: Beams, found: Candidates, *, step: Array, end: ArrayLike, most: ArrayLike
) -> tuple[Beams, Int[Array, " K"]]:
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
    return Beams(grown[kept], scores, finished, best, done), found.parents[kept]


_NARROWEST_PROMPT, _LEAST_ROOM = 16, 128
_KEPT_SHARE = 0.75  # Of a full window, when it slides.
_TINY = 1e-30


class Rules(NamedTuple):
    end: Int[ArrayLike, ""]  # NO_TOKEN if the model has none.
    allowed: Bool[ArrayLike, " V"]
    min_tokens: Int[ArrayLike, ""] = 0


class _Task(NamedTuple):
    """What stays the same through a search. None of it needs a compilation of its own."""

    rules: Rules
    max_tokens: int
    filters: Filters | None
    keys: Key[Array, " B"]


class _State(NamedTuple):
    """The last three have a row for each beam of each prompt."""

    step: Int[ArrayLike, ""]
    beams: Beams
    cache: Any  # Of the tokens before `last`.
    last: Int[ArrayLike, " R"]
    position_ids: Int[ArrayLike, " R"]


def search(
    decoder: Decoder,
    params: Params,
    prompts: Sequence[Sequence[int]],
    rules: Rules,
    options: GenerationOptions,
    *,
    occurrences: Counter[int] | None = None,
    stepwise: bool = False,
) -> Iterator[list[list[int]]]:
    """Yields the continuations when they are done, and if `stepwise` after each token before that.

    A prompt's result does not depend on the others. Only a repeated prompt gets other samples,
    for which `occurrences` counts those that came before.
    """
    count, width, most = len(prompts), options.beams, options.max_tokens
    prompts = [*prompts, *[prompts[0][-1:]] * (power_of_two(count) - count)]
    seeds = _seeds(
        prompts[:count], options.seed or 0, Counter() if occurrences is None else occurrences
    )
    padded = jax.device_put(seeds[np.arange(len(prompts)) % count])
    keys = jax.random.wrap_key_data(padded, impl="threefry2x32")
    task = _Task(rules, most, filters_of(options), keys)
    beams = _first_beams(np.arange(len(prompts)) >= count, width, power_of_two(most, _LEAST_ROOM))
    window = decoder.window
    room = min(window, power_of_two(max(map(len, prompts)) + most, _LEAST_ROOM))
    starts, step = np.array([max(0, len(prompt) - window) for prompt in prompts]), 0

    while not (done := np.asarray(beams.done)).all():
        lengths = np.array([len(prompt) + step for prompt in prompts])
        kept = max(1, int(_KEPT_SHARE * window))
        starts = np.where(lengths - starts > window, lengths - kept, starts)
        state = _read(decoder, params, prompts, beams, step, starts, room)
        full = min(most, step + window + 1 - int((lengths - starts)[~done].max()))
        for until in range(step + 1, full + 1) if stepwise and width == 1 else [full]:
            state = _advance(decoder, params, task, state, until)
            if np.asarray(state.beams.done).all():
                break
            if stepwise and width == 1:
                yield _listed(np.asarray(state.beams.tokens)[:count, 0])
        beams, step = state.beams, full
    yield _listed(beams.best)[:count]


def filters_of(options: GenerationOptions) -> Filters | None:
    if not options.samples:
        return None
    temperature, top_p = (
        max(value or 1.0, _TINY) for value in (options.temperature, options.top_p)
    )
    top_k = options.top_k or np.iinfo(np.int32).max
    return Filters(np.float32(temperature), np.int32(top_k), np.float32(2 if top_p == 1 else top_p))


def _seeds(
    prompts: Sequence[Sequence[int]], seed: int, seen: Counter[int]
) -> UInt32[np.ndarray, "B 2"]:
    words = []
    for prompt in prompts:
        seen[digest := zlib.crc32(np.array(prompt, "<i4").data)] += 1
        words.append(np.random.SeedSequence([seed, digest, seen[digest]]).generate_state(2))
    return np.stack(words)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _first_beams(is_padding: Bool[Array, " B"], width: int, length: int) -> Beams:
    return jax.vmap(lambda done: Beams.at_start(width, length)._replace(done=done))(is_padding)


def _listed(rows: ArrayLike) -> list[list[int]]:
    return [row[row != NO_TOKEN].tolist() for row in np.asarray(rows)]


def _read(
    decoder: Decoder,
    params: Params,
    prompts: Sequence[Sequence[int]],
    beams: Beams,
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
    cache = _start(decoder, room, copies, params, tokens, lengths)
    last = np.array([text[-1] for text in texts], np.int32)
    return _State(np.int32(step), beams, cache, last.repeat(copies), lengths.repeat(copies))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@full_precision()
def _start(
    decoder: Decoder, room: int, copies: int, params: Params, tokens: Array, lengths: Array
) -> Any:
    cache = decoder.prefill(params, tokens, lengths, room)
    return jax.tree.map(lambda rows: jnp.repeat(rows, copies, axis=0), cache)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
@full_precision()
def _advance(decoder: Decoder, params: Params, task: _Task, state: _State, until: Array) -> _State:
    (count, width), rules = state.beams.scores.shape, task.rules

    def one_token(state: _State) -> _State:
        step = jnp.asarray(state.step)
        logits, cache = decoder.step(params, state.cache, state.last, state.position_ids)
        too_soon = (jnp.arange(logits.shape[1]) == rules.end) & (step < rules.min_tokens)
        log_shares = jnp.where(
            (rules.allowed & ~too_soon)[None], jax.nn.log_softmax(logits), -jnp.inf
        )
        log_shares = log_shares.reshape(count, width, -1)
        if task.filters is None:
            found = jax.vmap(likeliest)(state.beams.scores, log_shares)
        else:
            keys = jax.vmap(jax.random.fold_in, (0, None))(task.keys, step)
            found = jax.vmap(sampled, (0, 0, None))(keys, log_shares, task.filters)
        grow = functools.partial(extend, step=step, end=rules.end, most=task.max_tokens)
        beams, parents = jax.vmap(grow)(state.beams, found)
        if width > 1:
            rows = (parents + width * jnp.arange(count)[:, None]).ravel()
            cache = jax.tree.map(lambda array: array[rows], cache)
        last = jnp.maximum(beams.tokens[..., step], 0).ravel()
        return _State(step + 1, beams, cache, last, state.position_ids + 1)

    return jax.lax.while_loop(lambda s: (s.step < until) & ~s.beams.done.all(), one_token, state)
