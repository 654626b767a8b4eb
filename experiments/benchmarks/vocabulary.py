"""How word2vec's step slows as its tables outgrow the caches."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.processes import seconds_for
from jaxemb.api.plan import planned_job
from jaxemb.cluster.planning.stand_in import made_up_lines
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.training.dispatch import dispatch_length
from jaxemb.training.learner import Job, Steps
from jaxemb.training.sharding import Placement

_EPOCHS = 40  # As much training as five epochs of a corpus eight times as large.


def nanoseconds_for_a_token(words: int, tokens: int, scratch: Path) -> tuple[float, float, float]:
    """Of the step on one device, of moving its rows alone, and of whole rounds on every core."""
    with (corpus := scratch / "made-up.txt").open("w") as file:
        file.writelines(f"{line}\n" for line in made_up_lines(words, tokens))
    cores = parallel.choose_devices(None, useful_cores=parallel.usable_cores(), before=None)
    config, found = Word2VecConfig(min_count=1, epochs=_EPOCHS), []
    for devices in (cores[:1], cores):
        with planned_job("word2vec", config, [str(corpus)], Hardware.of(devices)) as (_, job):
            blocks = job.batches.read(range(dispatch_length(job)))
        found.append(_training(job, blocks, devices) / blocks.tokens.size)
        if len(found) == 1:
            found.append(_moving_rows(blocks, (words, config.dim)) / blocks.tokens.size)
    return found[0] * 1e9, found[1] * 1e9, found[2] * 1e9


def _training(job: Job, blocks: Any, devices: list[Any]) -> float:
    placement, advance = Placement(job.learner, devices), job.learner.advance
    step, state = parallel.data_parallel(advance, devices), placement.first_state(0, {})
    steps = Steps(np.int32(0), np.int32(len(blocks.tokens)))
    given = (parallel.deal(blocks, len(devices)), steps)

    def call() -> None:
        nonlocal state
        state = jax.block_until_ready(step(state, job.learner.constants, *given)[0])

    state = placement.as_local(state)
    return seconds_for(call)


def _moving_rows(blocks: Any, shape: tuple[int, int]) -> float:
    def move(table: jax.Array, ids: jax.Array) -> jax.Array:
        rows = table.at[ids].get(mode="promise_in_bounds")
        return table.at[ids].add(rows * 0.5, mode="promise_in_bounds")

    @functools.partial(jax.jit, donate_argnums=0)
    def move_all(tables: Any, ids: Any) -> Any:
        return jax.lax.scan(lambda both, step: (jax.tree.map(move, both, step), None), tables, ids)[
            0
        ]

    ids = [blocks.tokens, np.concatenate([blocks.tokens, blocks.noise], axis=-1)]
    tables = [jnp.zeros(shape), jnp.zeros(shape)]

    def call() -> None:
        tables[:] = jax.block_until_ready(move_all(tables, ids))

    return seconds_for(call)
