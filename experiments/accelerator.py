"""Checks every model on this machine's accelerator against its CPU, and times its step.

    python -m experiments.accelerator

It needs no network and no data. Without an accelerator, it checks several CPU devices against one,
and times small models. The exit status is 1 if a check fails.
"""

import argparse
import dataclasses
import functools
import logging
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxemb import models, parallel
from jaxemb.config import build_config
from jaxemb.contracts import Hardware, Job, Steps, loss_terms
from jaxemb.planning.step import trace_step
from jaxemb.planning.traced import product_flops
from jaxemb.training.loop import longest_call
from jaxemb.training.placement import Placement
from jaxemb.verbs.plan import planned_job

CHECKED_STEPS = 8
# Relative differences from the CPU: of the loss, and of the change in the weights.
LIMITS = {"float32": (1e-3, 0.02), "bfloat16": (0.02, 0.5)}
SLOWEST_HOT_STEP = 10  # As a multiple of the step on a large vocabulary.
HOT_WORDS = 20

# A head of 64 values and 512 tokens suit both platforms' attention kernels.
_TRANSFORMER: dict[str, Any] = {
    "layers": 2,
    "dim": 128,
    "context": 512,
    "max_vocab": 512,
    "batch_size": 4,
}
_TRANSFORMER |= {"dropout": 0.1, "learning_rate": 1e-3}
_TABLES = {"dim": 64, "max_vocab": 2000, "batch_size": 4096, "local_steps": 1}
SMALL: dict[str, dict[str, Any]] = {
    "word2vec": _TABLES,
    "glove": _TABLES | {"window": 2},
    "nnlm": {"dim": 64, "hidden": 64, "max_vocab": 2000, "batch_size": 512},
    "elmo": {"preset": "tiny", "max_vocab": 2000, "dropout": 0.1},
    "gpt": _TRANSFORMER,
    "bert": _TRANSFORMER,
}
LARGE: dict[str, dict[str, Any]] = {
    "word2vec": {"dim": 100, "max_vocab": 70_000},
    "glove": {"dim": 100, "max_vocab": 70_000},
    "nnlm": {"max_vocab": 70_000},
    "elmo": {"preset": "paper", "max_vocab": 200_000},
    "gpt": {"preset": "small", "dropout": 0.0},
    "bert": {"preset": "base", "dropout": 0.0},
}
# The makers' figures for dense bfloat16, in TFLOP/s. The first name that fits counts.
PEAKS = {"H100 PCIe": 756, "H100 80GB": 989, "H200": 989, "A100": 312}
PEAKS |= {"v5 lite": 197, "v6 lite": 918, "TPU v5": 459, "TPU v4": 275}


class Stepper:
    """A job's state on some devices, and one call's batches, which are taken again and again."""

    def __init__(self, job: Job, devices: Sequence[Any], steps: int) -> None:
        self._placement = placement = Placement(job.learner, devices)
        self._advance = parallel.data_parallel(job.learner.advance, devices, placement.device_axes)
        self._state = placement.as_local(placement.first_state(0, {}))
        turns = np.arange(steps) % 2
        dealt = parallel.deal(jax.tree.map(lambda a: a[turns], job.batches(range(2))), len(devices))
        self._inputs = (
            parallel.replicate(job.learner.constants, devices),
            jax.device_put(dealt, parallel.local_sharding(devices, parallel.AXIS)),
        )

    def __call__(self, steps: int) -> float:
        """The loss of so many."""
        counters = Steps(np.int32(0), np.int32(steps))
        self._state, sums = self._advance(self._state, *self._inputs, counters)
        return sum(float(sums[name][0]) / float(sums[name][1]) for name in loss_terms(sums))

    def weights(self) -> np.ndarray:
        return np.asarray(
            ravel_pytree(jax.device_get(self._placement.whole_params(self._state)))[0]
        )


def job_for(model: str, settings: dict[str, Any], devices: Sequence[Any]) -> Any:
    settings = dict(settings)
    preset, kind = settings.pop("preset", None), models.config_type(model)
    config = build_config(kind, preset=preset, file=None, overrides=settings)
    return planned_job(model, config, None, Hardware.of(devices))


def trained(model: str, devices: Sequence[Any], dtype: str) -> tuple[float, np.ndarray]:
    """The loss of a few steps, and the change that they make."""
    settings = (
        SMALL[model] | {"steps": CHECKED_STEPS} | ({"dtype": dtype} if is_dense(model) else {})
    )
    precision = "highest" if dtype == "float32" else None
    with (
        job_for(model, settings, devices) as (_, job),
        parallel.compiling_for(devices[0]),
        jax.default_matmul_precision(precision),
    ):
        stepper = Stepper(job, devices, CHECKED_STEPS)
        before = stepper.weights()
        return stepper(CHECKED_STEPS), stepper.weights() - before


def is_dense(model: str) -> bool:
    return any(field.name == "dtype" for field in dataclasses.fields(models.config_type(model)))


def check(model: str, devices: Sequence[Any]) -> bool:
    loss, change = trained(model, jax.devices("cpu")[:1], "float32")
    passed = True
    for dtype in list(LIMITS)[: 1 + is_dense(model)]:
        own_loss, own_change = trained(model, devices, dtype)
        gaps = (
            abs(own_loss / loss - 1),
            float(np.linalg.norm(own_change - change) / np.linalg.norm(change)),
        )
        agrees = all(gap <= limit for gap, limit in zip(gaps, LIMITS[dtype], strict=True))
        show(model, dtype, f"loss off by {gaps[0]:.1e}, change by {gaps[1]:.1e}", verdict(agrees))
        passed &= agrees
    return passed


def seconds_for(work: Callable[[], Any], calls: int = 5) -> float:
    """The median of some calls, after one that may compile."""
    work()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def time_step(
    model: str, settings: dict[str, Any], devices: Sequence[Any]
) -> tuple[Any, float, int]:
    """The settings, and a step's seconds and FLOPs, without making its batches."""
    with job_for(model, settings, devices) as (config, job):
        # Plain attention is counted, since a fused kernel hides its products.
        flops = product_flops(trace_step(job, devices, jax.devices("cpu")[0]).jaxpr)
        stepper = Stepper(job, devices, most := longest_call(job))
        steps = min(job.steps_per_round, most)
        while 4 * steps <= most and seconds_for(functools.partial(stepper, steps), 1) < 0.1:
            steps *= 4
        return config, seconds_for(functools.partial(stepper, steps)) / steps, flops


def peak_of(device: Any) -> tuple[float, str]:
    if named := [peak for name, peak in PEAKS.items() if name in device.device_kind]:
        return named[0] * 1e12, "the maker's figure"
    size = 1024 if device.platform == "cpu" else 8192
    dtype = jnp.bfloat16 if parallel.has_bfloat16(device) else jnp.float32
    matrix = jax.device_put(jax.random.normal(jax.random.key(0), (size, size), dtype), device)
    return 2 * size**3 / seconds_for(
        lambda: (matrix @ matrix).block_until_ready()
    ), "a large product"


def measure(model: str, settings: dict[str, Any], devices: Sequence[Any], peak: float) -> bool:
    config, seconds, flops = time_step(model, settings, devices)
    rate = config.batch_size * getattr(config, "context", 1) / seconds
    unit = "pairs" if model == "glove" else "tokens"
    share = f"{flops / seconds / peak:.1%} of peak"
    show(model, "speed", f"{rate:,.0f} {unit}/s, batch {config.batch_size:,}", share)
    if is_dense(model):
        return True
    # Some releases of XLA have been hundreds of times slower at adding to a few rows on a GPU.
    hot = settings | {
        "max_vocab": HOT_WORDS,
        "batch_size": config.batch_size,
        "local_steps": config.local_steps,
    }
    slower = time_step(model, hot, devices)[1] / seconds
    passed = slower < SLOWEST_HOT_STEP
    show(model, "hot rows", f"{slower:.1f} times as long on {HOT_WORDS} words", verdict(passed))
    return passed


def verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def show(model: str, what: str, found: str, result: str) -> None:
    print(f"{model:<9} {what:<9} {found:<45} {result}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=list(SMALL), default=list(SMALL))
    chosen = parser.parse_args(argv).models
    parallel.split_cpu(2)
    devices = jax.local_devices()
    peak, origin = peak_of(devices[0])
    peak /= len(devices) if devices[0].platform == "cpu" else 1  # They share its cores.
    kind = f"{len(devices)} x {devices[0].device_kind}"
    print(f"{kind}, jax {jax.__version__}. Peak: {peak / 1e12:.3g} TFLOP/s each, by {origin}.")
    sizes = SMALL if devices[0].platform == "cpu" else LARGE
    passed = [check(model, devices) for model in chosen]
    passed += [measure(model, sizes[model], devices, peak) for model in chosen]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # They are about the made-up text.
    sys.exit(main())
