"""GloVe's counts, which a run has or makes anew, and the batches of them."""

import dataclasses
import hashlib
import logging
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.data.batches import NOTHING, Batches, Shuffle
from jaxemb.data.corpus import Corpus
from jaxemb.distributed.parallel import AXIS, Hardware
from jaxemb.errors import JaxembError
from jaxemb.io.writing import PARTIAL_SUFFIX, reporting_write_errors
from jaxemb.models.glove import formats
from jaxemb.models.glove.config import GloVeConfig, ResolvedGloVe
from jaxemb.models.glove.cooccurrence import count_rows
from jaxemb.models.glove.counts import LENGTH, SPAN, Counts, DamagedCounts, write_counts
from jaxemb.models.spec import Workplace
from jaxemb.nn.dropout import permuted
from jaxemb.progress import Meter, abbreviate
from jaxemb.training.rules import gather
from jaxemb.training.streams import side_by_side

_CHUNK = 1 << 16  # Segments that are shuffled together.

log = logging.getLogger(__name__)


def counts_of(corpus: Corpus) -> Counts:
    assert corpus.counts, "The corpus has been prepared."
    return Counts.open(corpus.counts)


class Segments(NamedTuple):
    """As the file of counts has them: a row of X, and some of its entries."""

    rows: Int[Array, "*B"]
    partners: Int[Array, "*B S"]
    counts: Float[Array, "*B S"]


def prepare(config: GloVeConfig, corpus: Corpus, place: Workplace) -> Corpus:
    if corpus.counts:  # Another process has counted.
        return corpus
    ready_made = formats.find(place.source) if place.source and not corpus.summary.ids else None
    # The words are the corpus's commonest, so their number says which they are.
    key = (corpus.summary.digest, len(corpus.vocabulary), None if ready_made else config.window)
    path = place.run.counts(hashlib.sha256(repr(key).encode()).hexdigest())
    if not _reuse(path):
        _count(path, config, corpus, ready_made, place.show_progress)
    return dataclasses.replace(corpus, counts=path)


def _reuse(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        Counts.open(path).verify()
    except DamagedCounts as error:
        log.warning("%s These counts are not used.", error)
        return False
    log.info("Reusing the counts in %s.", path)
    return True


def _count(
    path: Path,
    config: GloVeConfig,
    corpus: Corpus,
    ready_made: formats.StanfordFiles | None,
    show_progress: bool,
) -> None:
    if not ready_made and not corpus.has_two_words_on_a_line():
        raise JaxembError(
            "There are no co-occurrences: no line of the corpus has two known words. Put a "
            "sentence or a paragraph on each line, and check --min-count and --tokenizer."
        )
    size, memory = len(corpus.vocabulary), round(config.memory * 1e9)
    total = None if ready_made else int(corpus.vocabulary.new_counts.sum())
    with (
        reporting_write_errors(path),
        tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f".{path.name}", path.parent) as scratch,
        Meter("counting", total=total, visible=show_progress) as meter,
    ):
        if ready_made:
            rows, symmetric = formats.import_rows(
                ready_made, size, memory=memory, scratch=Path(scratch)
            )
        else:
            symmetric = True
            rows = count_rows(
                corpus,
                window=config.window,
                memory=memory,
                scratch=Path(scratch),
                report=lambda tokens: meter.update(tokens, f"{abbreviate(tokens)} tokens"),
            )
        write_counts(path, rows, vocab_size=size, symmetric=symmetric)
        meter.say(f"{Counts.open(path).pairs:,} pairs of words occur together")


def segment_batches(
    config: ResolvedGloVe, corpus: Corpus, hardware: Hardware
) -> tuple[Batches, Callable[[Array, Array], Segments]]:
    """The batches as a host reads them, and a function by which a device draws its own."""
    counts, streams = counts_of(corpus), config.streams
    width = config.batch_size // LENGTH // streams
    # The streams take the file's spans in turn, and all visit theirs in one order.
    span = SPAN if counts.segments > streams * _CHUNK // 4 else 1
    each = counts.segments if streams == 1 else span * math.ceil(counts.segments / span / streams)
    shuffle = Shuffle(each, batch_size=width, seed=config.seed, span=SPAN, chunk=_CHUNK)

    def read(steps: range) -> Segments:
        visited = shuffle.indices(steps)

        def of_stream(stream: int) -> Int[np.ndarray, "steps width"]:
            found = (visited // span * streams + stream) * span + visited % span
            return np.where((visited == NOTHING) | (found >= counts.segments), NOTHING, found)

        indices = side_by_side(of_stream, hardware, streams=streams, width=width, blank=NOTHING)
        found = counts.take(np.maximum(indices, 0))
        found["counts"][indices == NOTHING] = 0
        return Segments._make(found[name] for name in ("row", "partners", "counts"))

    def draw(stored: Int[Array, "N W"], step: Array) -> Segments:
        """An accelerator shuffles the whole of the counts for itself."""
        epoch, turn = jnp.divmod(step, shuffle.steps_per_epoch)
        columns, each = streams * width, math.ceil(streams * width / hardware.devices)
        own = jax.lax.axis_index(AXIS) * each + jnp.arange(each)
        key = jax.random.fold_in(jax.random.key(np.uint32(config.seed)), epoch)
        chosen = permuted(key, turn * columns + own, shuffle.steps_per_epoch * columns)
        is_real = (own < columns) & (chosen < counts.segments)
        rows, partners, bits = jnp.split(
            gather(stored, chosen % counts.segments), [1, 1 + LENGTH], 1
        )
        values = jax.lax.bitcast_convert_type(bits, jnp.float32)
        return Segments(rows[:, 0], partners, jnp.where(is_real[:, None], values, 0))

    epoch = shuffle.steps_per_epoch
    return Batches(read, epoch, corpus.summary.tokens / epoch), draw
