"""One step of a search, as pure functions: the candidates for the next token, and what is kept."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

NO_TOKEN = -1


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
