"""Sampling and beam search over token ids."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxemb.generation.options import GenerationOptions

# The log-probability of each next token, after each of some equally long continuations.
Next = Callable[[Int[np.ndarray, "B T"]], Float[np.ndarray, "B V"]]


def sampling_shares(
    log_probabilities: Float[np.ndarray, " V"], options: GenerationOptions
) -> Float[np.ndarray, " V"]:
    """Applies the temperature, then top-k, then top-p, in the order that transformers does."""
    order = np.argsort(-log_probabilities, kind="stable")[: options.top_k]
    ranked = log_probabilities[order].astype(np.float64)
    with np.errstate(over="ignore"):
        weights = np.exp((ranked - ranked[0]) / (options.temperature or 1))
    if options.top_p:
        weights[weights.cumsum() - weights >= options.top_p * weights.sum()] = 0
    shares = np.zeros(len(log_probabilities))
    shares[order] = weights / weights.sum()
    return shares


def sample(next_: Next, end: int, options: GenerationOptions) -> list[int]:
    rng = np.random.default_rng(options.seed or 0)
    tokens: list[int] = []
    while len(tokens) < options.max_tokens:
        shares = sampling_shares(next_(np.array([tokens], np.int32))[0], options)
        if (token := int(rng.choice(len(shares), p=shares))) == end:
            break
        tokens.append(token)
    return tokens


def beam_search(next_: Next, end: int, options: GenerationOptions) -> list[int]:
    """The continuation with the best mean log-probability, its end included. One beam is greedy.

    A beam that ends gives up its place, so the search narrows until every beam has ended.
    """
    beams, scores = np.zeros((1, 0), np.int32), np.zeros(1)
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, options.max_tokens + 1):
        totals = scores[:, None] + next_(beams)
        room = min(options.beams - len(finished), int(np.isfinite(totals).sum()))
        best = np.argpartition(-totals, room - 1, axis=None)[:room]
        parents, tokens = np.unravel_index(best, totals.shape)
        scores, ended = totals[parents, tokens], tokens == end
        finished += zip(scores[ended] / length, beams[parents[ended]].tolist(), strict=True)
        beams = np.column_stack([beams[parents], tokens]).astype(np.int32)[~ended]
        scores = scores[~ended]
        if not len(beams):
            break
    return max([*finished, *zip(scores / options.max_tokens, beams.tolist(), strict=True)])[1]
