"""Continues a batch of token sequences in one compiled loop, for any model that has a decoder."""

import functools
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Key

from jaxemb.batching import power_of_two
from jaxemb.contracts import Decoder, Params
from jaxemb.generation.choosing import NO_TOKEN, Beams, Filters, extend, likeliest, sampled
from jaxemb.generation.options import GenerationOptions
from jaxemb.parallel import full_precision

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
    memory: Any  # Of the tokens before `last`.
    last: Int[ArrayLike, " R"]
    places: Int[ArrayLike, " R"]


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
) -> Int[np.ndarray, "B 2"]:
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
    """Fills the decoder's memory with each beam's text from its start on."""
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
    memory = _start(decoder, room, copies, params, tokens, lengths)
    last = np.array([text[-1] for text in texts], np.int32)
    return _State(np.int32(step), beams, memory, last.repeat(copies), lengths.repeat(copies))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@full_precision()
def _start(
    decoder: Decoder, room: int, copies: int, params: Params, tokens: Array, lengths: Array
) -> Any:
    memory = decoder.start(params, tokens, lengths, room)
    return jax.tree.map(lambda rows: jnp.repeat(rows, copies, axis=0), memory)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
@full_precision()
def _advance(decoder: Decoder, params: Params, task: _Task, state: _State, until: Array) -> _State:
    (count, width), rules = state.beams.scores.shape, task.rules

    def one_token(state: _State) -> _State:
        step = jnp.asarray(state.step)
        logits, memory = decoder.step(params, state.memory, state.last, state.places)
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
            memory = jax.tree.map(lambda array: array[rows], memory)
        last = jnp.maximum(beams.tokens[..., step], 0).ravel()
        return _State(step + 1, beams, memory, last, state.places + 1)

    return jax.lax.while_loop(lambda s: (s.step < until) & ~s.beams.done.all(), one_token, state)
