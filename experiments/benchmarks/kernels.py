"""Each kernel's share of this machine's peak, which shows the room that is left.

    python -m experiments.benchmarks.kernels

The peaks are those of NumPy's BLAS on all cores: a product of large matrices for arithmetic, and
one with a vector for reading memory. A kernel is set against whichever bounds it.
"""

import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.processes import cores
from jaxemb.nn.linear import matmul, project
from jaxemb.nn.quantised import Quantised
from jaxemb.training.rules import gather

_WEIGHTS = 100_000_000  # Of all the layers together, as GPT-2's, so that no cache holds them.
_WORDS, _DIM, _STEPS = 70_000, 100, 2000

# A name, the seconds, the operations and the bytes read.
Timed = tuple[str, float, float, float]


def _seconds(work: Callable[[], Any]) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(work()), number=1, repeat=8))


def _ones(*shape: int) -> jax.Array:
    return jnp.ones(shape, jnp.float32)


def _linear(rows: int, int8: bool) -> Timed:
    many = rows > 8
    dim, layers = (384, 18) if many else (768, _WEIGHTS // (4 * 768**2))
    matrices: list[Any] = [_ones(4 * dim, dim) for _ in range(layers)]
    matrices = [Quantised.of(one, many_rows=many) for one in matrices] if int8 else matrices

    @jax.jit
    def through(matrices: list[Any], x: jax.Array) -> jax.Array:
        for one in matrices:
            wide = one.project(x) if int8 else project(x, one, x.dtype, x.dtype)
            x = jnp.tanh(wide.reshape(rows, 4, dim).sum(axis=1))
        return x

    size, x = layers * 4 * dim**2, _ones(rows, dim)
    name = (
        f"{'MiniLM' if many else 'GPT-2'}'s MLP, batch of {rows}, {'int8' if int8 else 'float32'}"
    )
    return name, _seconds(lambda: through(matrices, x)), 2 * rows * size, size * (1 if int8 else 4)


def _word2vec() -> Iterator[Timed]:
    """A step runs on one core, so its work is counted once for each."""
    shares = 1 / np.arange(50, _WORDS + 50)
    ids = jnp.asarray(
        np.random.default_rng(0).choice(_WORDS, (_STEPS, 384), p=shares / sum(shares))
    )

    @jax.jit
    def move(table: jax.Array, ids: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda t, own: (t.at[own].add(-gather(t, own)), None), table, ids)[0]

    @jax.jit
    def score(inputs: jax.Array, outputs: jax.Array) -> jax.Array:
        def step(_: Any, x: jax.Array) -> jax.Array:
            return matmul(matmul(x, outputs.mT), outputs) / (32 * _DIM)

        return jax.lax.fori_loop(0, _STEPS, step, inputs)

    table, blocks = _ones(_WORDS, _DIM), (_ones(8, 16, _DIM), _ones(8, 32, _DIM))
    moved, products = cores() * ids.size * _DIM * 8, cores() * _STEPS * 4 * 8 * 16 * 32 * _DIM
    yield "word2vec's gather and scatter", _seconds(lambda: move(table, ids)), 0, moved
    yield "word2vec's products of blocks", _seconds(lambda: score(*blocks)), products, 0


def main() -> None:
    square, tall = np.ones((3072, 3072), np.float32), np.ones((_WEIGHTS // 768, 768), np.float32)
    flops = 2 * len(square) ** 3 / _seconds(lambda: square @ square)
    bandwidth = tall.nbytes / _seconds(lambda: tall @ tall[0])
    print(f"Peaks: {flops / 1e9:.0f} GFLOP/s in float32, {bandwidth / 1e9:.0f} GB/s\n")
    linear = (_linear(rows, int8) for rows in (1024, 16, 8, 1) for int8 in (False, True))
    for name, seconds, operations, read in (*linear, *_word2vec()):
        share, bound = max((operations / flops, "arithmetic"), (read / bandwidth, "memory"))
        print(f"| {name} | {bound} | {share / seconds:.0%} |")


if __name__ == "__main__":
    main()
