"""The corruption that BERT learns to undo, and its two losses."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Key, PRNGKeyArray

from jaxemb.models.bert.config import BERTConfig
from jaxemb.models.bert.data import Pairs
from jaxemb.models.bert.model import BERT
from jaxemb.nn.attention import Lengths, segment_ids_of
from jaxemb.nn.dropout import row_keys
from jaxemb.nn.losses import cross_entropy, summed
from jaxemb.tokenizers.subwords import Subwords
from jaxemb.trained import Params
from jaxemb.training.learner import Sums


def mask_tokens(
    key: PRNGKeyArray,
    tokens: Int[ArrayLike, " T"],
    eligible: Bool[ArrayLike, " T"] | Int[ArrayLike, " T"],
    *,
    mask_id: Int[ArrayLike, ""],
    word_ids: Int[ArrayLike, " V"],
    rate: float = 0.15,
    word_starts: Bool[ArrayLike, " T"] | None = None,
) -> tuple[Int[Array, " T"], Bool[Array, " T"]]:
    """Masks one sequence (Devlin et al. 2019, section 3.1). `jax.vmap` gives a batch.

    A picked token becomes `mask_id` (80%), becomes one of `word_ids` (10%), or stays.

    Args:
        key: A random key.
        tokens: Ids [T].
        eligible: Which of them may be picked [T].
        mask_id: The id of the mask token.
        word_ids: The ids from which a random replacement is drawn.
        rate: The share of the eligible tokens to pick. At least one is, if any is eligible.
        word_starts: Where each word starts [T], for whole-word masking.

    Returns:
        The corrupted tokens [T], and which were picked [T].

    Example:
        >>> import jax, jax.numpy as jnp
        >>> tokens, words = jnp.arange(100, 120), jnp.arange(5, 1000)
        >>> inputs, picked = jax.jit(jaxemb.mask_tokens)(
        ...     jax.random.key(0), tokens, tokens >= 5, mask_id=4, word_ids=words
        ... )
        >>> inputs.shape, int(picked.sum())
        ((20,), 3)
    """
    tokens, eligible = jnp.asarray(tokens), jnp.asarray(eligible, bool)
    order_key, fate_key, stranger_key = jax.random.split(key, 3)
    starts = jnp.ones_like(eligible) if word_starts is None else jnp.asarray(word_starts, bool)
    words = starts.at[0].set(True).cumsum() - 1
    sizes = jnp.zeros_like(words).at[words].add(eligible.astype(words.dtype))
    order = jax.random.permutation(order_key, len(tokens))
    quota = jnp.maximum(1, jnp.round(rate * eligible.sum())).astype(sizes.dtype)
    # Each run ends at a shorter word than the last did, and n such words need n^2 / 2 tokens.
    runs = 1 if word_starts is None else math.isqrt(2 * len(tokens)) + 1
    taken = _fill(sizes[order], quota, runs)
    picked = eligible & jnp.zeros_like(taken).at[order].set(taken)[words]

    fate = jax.random.uniform(fate_key, tokens.shape, jnp.float32)
    strangers = jax.random.choice(stranger_key, jnp.asarray(word_ids), tokens.shape)
    corrupted = jnp.where(fate < 0.8, mask_id, jnp.where(fate < 0.9, strangers, tokens))
    return jnp.where(picked, corrupted, tokens).astype(tokens.dtype), picked


def _fill(sizes: Int[Array, " W"], room: Int[Array, ""], runs: int) -> Bool[Array, " W"]:
    """Takes words in order, passing over each that would overshoot. If all would, the first."""

    def take_a_run(_: Array, taken: Array) -> Array:
        left = room - jnp.sum(sizes, where=taken)
        fits = ~taken & (sizes > 0) & (sizes <= left)
        return taken | (fits & (jnp.where(fits, sizes, 0).cumsum() <= left))

    nothing = jnp.zeros(len(sizes), bool)
    taken = jax.lax.fori_loop(0, runs, take_a_run, nothing)
    return jnp.where(taken.any(), taken, nothing.at[jnp.argmax(sizes > 0)].set(True))


class BERTBatch(NamedTuple):
    """What `bert_loss` takes. Each row has M slots for the tokens that are to be predicted.

    Attributes:
        inputs: The corrupted ids [B, T].
        positions: Where each slot's token is [B, M].
        targets: The original ids there [B, M].
        loss_mask: Which slots are in use [B, M].
        attention_mask: As for a call of `BERT`.
        segments: The token type ids [B, T].
        is_random: Whether each second sentence is a random one [B]. Without it, there is no
            next-sentence loss.

    Example:
        >>> import numpy as np
        >>> batch = jaxemb.BERTBatch(
        ...     inputs=np.array([[2, 8, 4, 3]]),
        ...     positions=np.array([[2]]),
        ...     targets=np.array([[15]]),
        ...     loss_mask=np.array([[True]]),
        ... )
    """

    inputs: Int[Any, "B T"]
    positions: Int[Any, "B M"]
    targets: Int[Any, "B M"]
    loss_mask: Bool[Any, "B M"]
    attention_mask: Any = None
    segments: Int[Any, "B T"] | None = None
    is_random: Bool[Any, " B"] | None = None


def bert_loss(module: BERT, params: Params, batch: BERTBatch, key: Any = None) -> Sums:
    """Sums the losses of masked-token and next-sentence prediction.

    Args:
        module: A `BERT`.
        params: Its parameters.
        batch: A `BERTBatch`.
        key: A random key, or one for each row, which turns dropout on.

    Returns:
        A dict of totals and counts, as `jaxemb.training.dense` takes it. It has `masked_loss` and
        `masked_accuracy`, and for a batch of pairs `next_sentence_loss`, `next_sentence_accuracy`
        and `random_pairs`. Training lowers the sum of the two mean losses.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.BERT(vocab_size=1000, dim=32, layers=1, heads=2)
        >>> inputs, positions = jnp.array([[4, 4, 4, 4]]), jnp.array([[0, 1, 2, 3]])
        >>> batch = jaxemb.BERTBatch(inputs, positions, jnp.array([[8, 15, 16, 23]]), inputs == 4)
        >>> params = module.init(jax.random.key(0), inputs)["params"]
        >>> total, count = jaxemb.bert_loss(module, params, batch)["masked_loss"]
        >>> int(count), round(float(total / count))  # About log 1000.
        (4, 7)
    """
    outputs: Any = module.apply(
        {"params": params},
        batch.inputs,
        batch.attention_mask,
        segments=batch.segments,
        masked=batch.positions,
        pairs=batch.is_random is not None,
        keys=row_keys(key, len(batch.inputs)),
    )
    sums = _loss_and_accuracy("masked", outputs[0], batch.targets, batch.loss_mask)
    if batch.is_random is None:
        return sums
    labels, is_text = (
        jnp.asarray(batch.is_random, jnp.int32),
        segment_ids_of(batch.attention_mask, 1),
    )
    real = jnp.ones(len(labels), bool) if is_text is None else is_text.any(axis=1)
    sums |= _loss_and_accuracy("next_sentence", outputs[1], labels, real)
    return sums | {"random_pairs": summed(labels, real)}


def _loss_and_accuracy(name: str, logits: Array, targets: Array, counted: Any) -> Sums:
    right = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0] >= logits.max(axis=-1)
    return {
        f"{name}_loss": summed(cross_entropy(logits, targets), counted),
        f"{name}_accuracy": summed(right, counted),
    }


class Alphabet(NamedTuple):
    """What masking needs to know of a tokenizer."""

    mask_id: Int[Array | np.ndarray, ""]
    is_ordinary: Bool[Array | np.ndarray, " rows"]
    ordinary_ids: Int[Array | np.ndarray, " ordinary"]

    @classmethod
    def of(cls, subwords: Subwords, rows: int) -> "Alphabet":
        ordinary = subwords.ordinary(rows)
        ids = np.flatnonzero(ordinary).astype(np.int32)
        return cls(np.array(subwords.id("mask_token"), np.int32), ordinary, ids)


def mask_batch(
    config: BERTConfig, alphabet: Alphabet, pairs: Pairs, keys: Key[Array, " B"]
) -> BERTBatch:
    tokens, attention_mask = jnp.asarray(pairs.tokens), Lengths(pairs.lengths)
    is_text = jnp.arange(tokens.shape[1])[None, :] < pairs.lengths[:, None]
    eligible = jnp.asarray(alphabet.is_ordinary)[tokens] & is_text
    corrupt = functools.partial(
        mask_tokens, mask_id=alphabet.mask_id, word_ids=alphabet.ordinary_ids, rate=config.mask_rate
    )
    starts = pairs.word_starts if config.whole_words else None
    inputs, picked = jax.vmap(corrupt)(keys, tokens, eligible, word_starts=starts)

    slots = math.ceil(config.mask_rate * tokens.shape[1])
    positions = jax.vmap(lambda row: jnp.flatnonzero(row, size=slots))(picked)
    return BERTBatch(
        inputs,
        positions,
        jnp.take_along_axis(tokens, positions, axis=1),
        jnp.arange(slots)[None, :] < picked.sum(axis=1, keepdims=True),
        attention_mask,
        jnp.asarray(pairs.segments, jnp.int32),
        pairs.is_random if config.next_sentence else None,
    )
