"""Each model's compiled step by itself, on made-up text: whether it is right, and how fast."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from experiments.accelerator.findings import Finding, Setting
from experiments.benchmarks.processes import seconds_for
from jaxemb import models
from jaxemb.api.plan import planned_job
from jaxemb.cluster.planning.cost import step_flops, trace_step
from jaxemb.config import read_settings
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.nn import fused_attention
from jaxemb.training.dispatch import dispatch_length
from jaxemb.training.learner import Job, Steps, loss_terms
from jaxemb.training.sharding import Placement

CHECKED_STEPS = 8
# Relative differences from the CPU: of the loss, and of the change in the weights.
LIMITS = {"float32": (1e-3, 0.02), "bfloat16": (0.02, 0.5)}
SLOWEST_HOT_STEP = 10  # As a multiple of the step on a large vocabulary.
HOT_WORDS = 20
QUEUED = 8  # The dispatches that are timed together.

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
    "retriever": {"dim": 64, "max_vocab": 2000, "batch_size": 64},
}
LARGE: dict[str, dict[str, Any]] = {
    "word2vec": {"dim": 100, "max_vocab": 70_000},
    "glove": {"dim": 50, "max_vocab": 70_000},
    "nnlm": {"max_vocab": 70_000},
    "elmo": {"preset": "paper", "max_vocab": 200_000},
    "gpt": {"preset": "small", "dropout": 0.0},
    "bert": {"preset": "base", "dropout": 0.0},
    "retriever": {"max_vocab": 200_000, "batch_size": 8192},
}
UNITS = {"glove": "pairs", "retriever": "passages"}  # What a batch counts, if not tokens.
# The makers' figures for dense bfloat16, in TFLOP/s. The first name that fits counts.
PEAKS = {"H100 PCIe": 756, "H100 80GB": 989, "H200": 989, "A100": 312}
PEAKS |= {"v5 lite": 197, "v6 lite": 918, "TPU v5": 459, "TPU v4": 275}


class Stepper:
    """A job's state on some devices, and one dispatch's batches, taken again and again."""

    def __init__(self, job: Job, devices: Sequence[Any], steps: int) -> None:
        self._placement = placement = Placement(job.learner, devices)
        self._advance = parallel.data_parallel(job.learner.advance, devices, placement.device_axes)
        self._state = placement.as_local(placement.first_state(0, {}))
        turns = np.arange(steps) % 2
        dealt = parallel.deal(
            jax.tree.map(lambda a: a[turns], job.batches.read(range(2))), len(devices)
        )
        self._inputs = (
            parallel.replicate(jax.tree.map(np.asarray, job.learner.constants), devices),
            jax.device_put(dealt, parallel.local_sharding(devices, parallel.AXIS)),
            Steps(np.int32(0), np.int32(steps)),
        )

    def __call__(self, dispatches: int = 1) -> float:
        """The last one's loss."""
        for _ in range(dispatches):
            self._state, sums = self._advance(self._state, *self._inputs)
        return sum(float(sums[name][0]) / float(sums[name][1]) for name in loss_terms(sums))

    def weights(self) -> np.ndarray:
        return np.asarray(
            ravel_pytree(jax.device_get(self._placement.whole_params(self._state)))[0]
        )


def job_for(model: str, settings: dict[str, Any], hardware: Hardware) -> Any:
    """A setting that the model lacks is left out."""
    kind = models.config_type(model)
    own = {f.name: settings[f.name] for f in dataclasses.fields(kind) if f.name in settings}
    config = read_settings(kind, own, preset=settings.get("preset"))[0]
    return planned_job(model, config, None, hardware)


def trained(
    model: str, devices: Sequence[Any], like: Hardware, **settings: Any
) -> tuple[float, np.ndarray]:
    """The loss of a few steps and the change that they make, with the platform's own draws."""
    settings = SMALL[model] | {"steps": CHECKED_STEPS} | settings
    with (
        parallel.compiling_for(parallel.Target(like.platform, like.has_bfloat16, devices[0])),
        jax.default_matmul_precision("highest" if settings["dtype"] == "float32" else None),
        job_for(model, settings, like._replace(devices=len(devices))) as (_, job),
    ):
        stepper = Stepper(job, devices, CHECKED_STEPS)
        before = stepper.weights()
        return stepper(), stepper.weights() - before


def against_the_cpu(model: str, devices: Sequence[Any]) -> Iterator[Finding]:
    hardware, cpu = Hardware.of(devices), jax.devices("cpu")[:1]
    loss, change = trained(model, cpu, hardware, dtype="float32", fused_attention=False)
    for dtype in list(LIMITS)[: 1 + hasattr(models.config_type(model), "dtype")]:
        own_loss, own_change = trained(model, devices, hardware, dtype=dtype)
        gaps = (
            abs(own_loss / loss - 1),
            float(np.linalg.norm(own_change - change) / np.linalg.norm(change)),
        )
        agrees = all(gap <= limit for gap, limit in zip(gaps, LIMITS[dtype], strict=True))
        found = f"loss off by {gaps[0]:.1e}, change by {gaps[1]:.1e}"
        yield Finding(f"{model}, {dtype}", found, agrees)


def _devices() -> list[Any]:
    logging.getLogger("jaxemb").setLevel(logging.ERROR)  # Its warnings are of the made-up text.
    return parallel.training_devices(None, useful_cores=1, before=None)


def agreement(setting: Setting) -> Iterator[Finding]:
    devices = _devices()
    for model in setting.models:
        yield from against_the_cpu(model, devices)
    # Training would fall back to the plain form, and the checks above would still pass.
    target = parallel.Target.of(devices[0])
    on_tpu = target.platform == "tpu"
    kernel = fused_attention.attend_on_tpu if on_tpu else fused_attention.attend_on_gpu
    for name, causal in (("causal", True), ("padded", False)) if target.has_bfloat16 else ():
        gap = fused_attention.gap_from_plain(kernel, target, 64, jnp.bfloat16, causal, not causal)
        yield Finding(f"attention, {name}", f"off by {gap:.1e}", gap <= fused_attention.TOLERANCE)


def time_step(
    model: str, settings: dict[str, Any], devices: Sequence[Any]
) -> tuple[Any, float, int]:
    """The settings, and a step's seconds and FLOPs, without the host's work on its batches."""
    with job_for(model, settings, Hardware.of(devices)) as (config, job):
        stepper = Stepper(job, devices, steps := dispatch_length(job))
        seconds = seconds_for(lambda: stepper(QUEUED), 3) / QUEUED / steps
        return config, seconds, step_flops(job, trace_step(job, devices))


def peak_of(device: Any) -> tuple[float, str]:
    if named := [peak for name, peak in PEAKS.items() if name in device.device_kind]:
        return named[0] * 1e12, "the maker's figure"
    size = 1024 if device.platform == "cpu" else 8192
    dtype = jnp.bfloat16 if parallel.Target.of(device).has_bfloat16 else jnp.float32
    matrix = jax.device_put(jax.random.normal(jax.random.key(0), (size, size), dtype), device)
    seconds = seconds_for(lambda: (matrix @ matrix).block_until_ready())
    return 2 * size**3 / seconds, "a large product"


def speeds(setting: Setting) -> Iterator[Finding]:
    devices = _devices()
    peak, origin = peak_of(devices[0])
    yield Finding("peak", f"{peak / 1e12:.3g} TFLOP/s, by {origin}")
    for model in setting.models:
        sizes = SMALL[model] | {"steps": 25} if setting.is_rehearsal else LARGE[model]
        config, seconds, flops = time_step(model, sizes, devices)
        rate = config.batch_size * getattr(config, "context", 1) / seconds
        found = f"{rate:,.0f} {UNITS.get(model, 'tokens')}/s"
        share = f"{flops / seconds / peak:.1%} of peak"
        yield Finding(model, f"{found}, batch {config.batch_size:,}, {share}")
        if hasattr(config, "local_steps"):
            # Some releases of XLA have been hundreds of times slower at adding to a few rows.
            alike = {"batch_size": config.batch_size, "local_steps": config.local_steps}
            hot = sizes | alike | {"max_vocab": HOT_WORDS}
            slower = time_step(model, hot, devices)[1] / seconds
            found = f"{slower:.1f} times as long on {HOT_WORDS} words"
            yield Finding(f"{model}, hot rows", found, slower < SLOWEST_HOT_STEP)
