"""Makes word2vec's blocks on an accelerator, from a corpus that stays there.

An epoch deals short spans of the corpus at random to its steps. A step subsamples its spans, closes
the gaps, and cuts what is left into blocks. It has the shape that `BlockFeed` gives it, which
leaves a little more room than a step keeps on average.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxemb.data.corpus import LINE_END, Corpus
from jaxemb.distributed.parallel import Hardware
from jaxemb.models.word2vec.config import ResolvedWord2Vec
from jaxemb.models.word2vec.data import BLANK, PADDING, BlockFeed, Blocks, Noise
from jaxemb.nn.dropout import permuted
from jaxemb.training.learner import Job
from jaxemb.training.rules import gather
from jaxemb.training.streams import OnDisk, fed_on_device, side_by_side_on_device

# Once it is subsampled. About 4% of pairs cross a span's edge and are lost. In a longer span, a
# passage's own words would come often enough in one step to have their rate bounded.
_BLOCKS_IN_A_SPAN = 4
_FEWEST_SPANS = 16  # In a stream's step. Fewer would often keep much more than there is room for.
_SPANS = range(32, 2048)  # Their lengths.


class Text(NamedTuple):
    """The corpus as a row for each span, but for the last, which may be short."""

    spans: Any
    last_span: Any
    keep: Float[Any, " ids"]
    noise: Noise


def drawn_on_device(
    job: Job, feed: BlockFeed, corpus: Corpus, config: ResolvedWord2Vec, hardware: Hardware
) -> Job:
    """A step that is too small for this is also one for which the host is fast enough."""
    streams, each = config.streams, feed.blocks_per_step // _BLOCKS_IN_A_SPAN
    slots, ids = feed.steps_per_epoch * streams * each, corpus.summary.ids
    if each < _FEWEST_SPANS or (span := math.ceil(ids / slots)) not in _SPANS:
        return job
    whole = (ids - 1) // span
    text = Text(
        OnDisk(corpus.ids, (whole, span)),
        OnDisk(corpus.ids, (ids - whole * span,), whole * span),
        feed.keep,
        feed.noise,
    )

    def draw(text: Text, step: Array) -> Blocks:
        order_key, step_key = jax.random.split(jax.random.key(np.uint32(config.seed)))
        epoch, turn = jnp.divmod(step, feed.steps_per_epoch)

        def of_stream(stream: Array) -> Blocks:
            indices = (turn * streams + stream) * each + jnp.arange(each)
            chosen = permuted(jax.random.fold_in(order_key, epoch), indices, slots)
            key = jax.random.fold_in(jax.random.fold_in(step_key, step), stream)
            return _blocks(key, text, _read(text, chosen), feed.shapes, config.window)

        return side_by_side_on_device(of_stream, streams=streams, blank=BLANK)

    return fed_on_device(job, hardware, text, draw)


def _read(text: Text, chosen: Int[Array, " S"]) -> Int[Array, "S span"]:
    """Past the corpus's end, ids are LINE_END."""
    whole, span = text.spans.shape
    last = jnp.pad(text.last_span, (0, span - len(text.last_span)), constant_values=LINE_END)
    beyond = jnp.where(chosen[:, None] == whole, last[None], LINE_END)
    found = gather(text.spans, jnp.minimum(chosen, whole - 1))
    return jnp.where(chosen[:, None] < whole, found, beyond)


def _blocks(
    key: PRNGKeyArray, text: Text, ids: Int[Array, "S span"], shapes: Any, window: int
) -> Blocks:
    keep_key, noise_key, radius_key = jax.random.split(key, 3)
    starts_line = (ids == LINE_END).at[:, 0].set(True)
    kept = jax.random.uniform(keep_key, ids.shape) < text.keep[ids]
    room = math.prod(shapes.tokens)
    indices = jnp.where(kept.ravel(), kept.cumsum() - 1, room + jnp.arange(ids.size))

    def closed_up(values: Array, filler: int) -> Array:
        blank = jnp.full(room, filler, jnp.int32)
        found = blank.at[indices].set(values.ravel(), mode="drop", unique_indices=True)
        return found.reshape(shapes.tokens)

    return Blocks(
        closed_up(ids, 0),
        closed_up(starts_line.cumsum(), PADDING),
        text.noise.draw_on_device(noise_key, shapes.noise),
        jax.random.randint(radius_key, shapes.radii, 1, window + 1),
    )
