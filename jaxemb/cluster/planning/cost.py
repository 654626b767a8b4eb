"""Compiles a step from shapes alone, for devices that need not exist, and says whether it fits."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxemb.cluster.planning.programs import peak_bytes, product_flops, work_per_step
from jaxemb.cluster.planning.targets import hardware_of
from jaxemb.config import RunConfig
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import MEMORY_SHARE, Hardware
from jaxemb.distributed.topologies import Cards, Topology
from jaxemb.errors import JaxembError
from jaxemb.trained import count_parameters
from jaxemb.training.dispatch import dispatch_length
from jaxemb.training.learner import Job, Steps
from jaxemb.training.sharding import WHOLE, held, shard_axis, state_bytes

_SHOWN = ("batch_size", "accumulate", "dtype", "remat", "local_steps")
_MOST_SHAPES = 2  # Fine-tuning gives long examples steps of their own.
_MOST_OF_A_CARD = 0.95
_LARGE_SHARE = 0.2  # Of the memory. A state that takes less is not worth sharding.
_USED = re.compile(r"Used ([\d.]+)([BKMGT])\w* of [\d.]+\w+ hbm")
_TOO_LARGE = re.compile(r"size=(\d+)\)? would exceed memory")

log = logging.getLogger(__name__)


class Cost(NamedTuple):
    """For one device. Where the compiler refused, `bytes_sent` is unknown, and `memory` may be."""

    memory: int | None
    state: int
    flops: int
    bytes_sent: int | None = None
    values_scattered: int | None = None

    @property
    def was_accepted(self) -> bool:
        return self.bytes_sent is not None


def assess(
    config: RunConfig, job: Job, chips: Topology | Cards, devices: Sequence[Any], *, estimate: bool
) -> dict[str, Any]:
    """What `plan` reports of the job's largest step. `devices` stand for so many of the `chips`."""
    if not estimate:
        log.info("Compiling for %s, which takes minutes for a large model.", chips.name)
    costs = [(estimated_cost if estimate else compiled_cost)(one, devices) for one in _shapes(job)]
    cost = max(costs, key=lambda cost: (not cost.was_accepted, cost.memory or 0))
    hardware = hardware_of(chips, len(devices))
    fits = cost.was_accepted and (cost.memory or 0) <= hardware.memory
    params = job.learner.shapes().params
    if rows := job.learner.rows:  # Without those that were added for equal shards.
        params = jax.eval_shape(lambda tables: [t[:rows] for t in tables.values()], params)
    settings = {name: vars(config)[name] for name in _SHOWN if name in vars(config)}
    return {
        "fits": fits,
        "bytes_per_device": cost.memory,
        "bytes_available": chips.memory,
        "state_bytes_per_device": cost.state,
        "flops_per_step": cost.flops * len(devices),
        "bytes_sent_per_device": cost.bytes_sent,
        "topology": chips.name,
        "devices": len(devices),
        "estimated": estimate,
        "compiler": "estimate" if estimate else chips.platform,
        "parameters": count_parameters(params),
        "settings": settings | {"state_pieces": job.learner.shards},
        "advice": [] if fits else remedies(config, job, cost, hardware, chips.memory),
    }


def compiled_cost(job: Job, devices: Sequence[Any]) -> Cost:
    """For an accelerator's program, as are the rest here: its loops have fixed lengths."""
    traced = trace_step(job, devices)
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Cost(_bytes_asked_for(str(error)), state_bytes(job.learner), step_flops(job, traced))
    used = compiled.memory_analysis()
    results = used.output_size_in_bytes - used.alias_size_in_bytes  # The state is in both.
    working = results + used.temp_size_in_bytes + used.generated_code_size_in_bytes
    return _cost(job, traced, compiled.as_text(), used.argument_size_in_bytes + working, devices)


def estimated_cost(job: Job, devices: Sequence[Any]) -> Cost:
    """From the program that a TPU's compiler would be given. Any `devices` will do."""
    with parallel.compiling_for(parallel.Target("tpu", has_bfloat16=True)):
        traced = trace_step(job, devices)
        program = traced.lower(lowering_platforms=("tpu",)).compiler_ir("hlo").as_hlo_module()
        return _cost(job, traced, program.to_string(), peak_bytes(traced.jaxpr), devices)


def trace_step(job: Job, devices: Sequence[Any]) -> Any:
    """`jit(shard_map(...))`, which is all that `pmap` is."""
    mesh, learner = Mesh(np.array(devices), (parallel.AXIS,)), job.learner
    everywhere, each = PartitionSpec(), PartitionSpec(parallel.AXIS)

    def placed(shape: Sequence[int], dtype: Any, spec: PartitionSpec) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def of_state(leaf: Any) -> Any:
        if (axis := shard_axis(leaf.shape, learner.shards)) == WHOLE:
            return placed(leaf.shape, leaf.dtype, everywhere)
        shape = list(leaf.shape)
        shape[axis] //= learner.shards
        return placed((len(devices) * shape[0], *shape[1:]), leaf.dtype, each)

    def of_batch(leaf: np.ndarray) -> Any:
        shape = (dispatch_length(job), *leaf.shape[1:])
        return placed(shape, leaf.dtype, PartitionSpec(None, parallel.AXIS))

    def whole(leaf: Any) -> Any:
        return placed(leaf.shape, leaf.dtype, everywhere)

    arguments = (
        jax.tree.map(of_state, learner.shapes()),
        jax.tree.map(whole, learner.constants),
        jax.tree.map(of_batch, job.batches.read(range(1))),
        jax.tree.map(whole, Steps(np.int32(0), np.int32(1))),
    )
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, arguments)
    step = jax.shard_map(
        learner.advance,
        mesh=mesh,
        in_specs=specs,
        out_specs=(specs[0], everywhere),
        check_vma=False,
    )
    return jax.jit(step, donate_argnums=0).trace(*arguments)


def step_flops(job: Job, traced: Any) -> int:
    return product_flops(traced.jaxpr) // dispatch_length(job)


def remedies(config: RunConfig, job: Job, cost: Cost, hardware: Hardware, total: int) -> list[str]:
    """`total` are a device's bytes, of which JAX may not take all."""
    settings, is_sparse, found = vars(config), job.learner.is_sparse, []
    if hardware.memory < (cost.memory or 0) <= _MOST_OF_A_CARD * total:
        found.append(
            f"{MEMORY_SHARE}={_MOST_OF_A_CARD} in the environment lets JAX take more than "
            f"{hardware.memory / total:.0%} of a card's memory"
        )
    sharding_helps = cost.state > _LARGE_SHARE * hardware.memory and _can_shard(config)
    if sharding_helps and hardware.devices > 1 and job.learner.shards == 1:
        state = "tables" if is_sparse else "weights (FSDP)"
        found.append(f"split_state = true gives each chip only a shard of the {state}")
    if cost.state < hardware.memory:
        rows = math.ceil(settings["batch_size"] / hardware.devices)
        micro_batches = settings.get("accumulate") or 1  # Fine-tuning leaves it to each step.
        if "accumulate" not in settings:
            found.append(f"batch_size = {max(1, settings['batch_size'] // 2)} halves a step's rows")
        elif micro_batches < rows:
            # As if all the rest grew with the batch. Some does not, hence the factor of 2.
            excess = ((cost.memory or 0) - cost.state) / (hardware.memory - cost.state)
            more = min(rows, micro_batches * 2 ** math.ceil(math.log2(max(2, excess))))
            found.append(f"accumulate = {more} splits the same batch into smaller micro-batches")
        if settings.get("remat") is False:
            found.append(
                "remat = true turns on gradient checkpointing, for about a third more arithmetic"
            )
        if not is_sparse and settings.get("dtype") == "float32":
            found.append('dtype = "bfloat16" halves most of what a step keeps')
        if not is_sparse and settings.get("context", 0) > 128 and micro_batches >= rows:
            found.append("a shorter context shrinks what each sequence keeps")
    if sharding_helps:
        found.append("a topology with more chips leaves each a smaller shard of the state")
    return [*found, "a smaller dim or max_vocab shrinks the model"]


def _can_shard(config: Any) -> bool:
    """Whether the config has the setting, and takes it beside its others."""
    if "split_state" not in vars(config):
        return False
    no_rounds = {"local_steps": 1} if "local_steps" in vars(config) else {}
    try:
        dataclasses.replace(config, split_state=True, **no_rounds)
    except JaxembError:
        return False
    return True


def _shapes(job: Job) -> list[Job]:
    """The job once for each shape that its batches have, with a batch of that shape first."""
    found: dict[Any, Job] = {}
    batches, step = job.batches, 0
    while batches.steps_alike and step < batches.steps_per_epoch and len(found) < _MOST_SHAPES:
        read = functools.partial(lambda first, _: batches.read(range(first, first + 1)), step)
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(batches(step)))
        found[shapes] = job._replace(batches=dataclasses.replace(batches, read=read))
        step += batches.steps_alike(step)
    return list(found.values()) or [job]


def _cost(job: Job, traced: Any, program: str, memory: int, devices: Sequence[Any]) -> Cost:
    state = state_bytes(job.learner)
    if job.learner.shards > 1:  # Saving a checkpoint copies the shards, between two steps.
        memory = max(memory, 2 * state + held(job.learner.constants, 1))
    work = work_per_step(program, devices=len(devices), steps=dispatch_length(job))
    return Cost(memory, state, step_flops(job, traced), *work)


def _bytes_asked_for(refusal: str) -> int | None:
    """From the TPU compiler's message, whose units are powers of 1,024."""
    if used := _USED.search(refusal):
        return round(float(used[1]) * 1024 ** "BKMGT".index(used[2]))
    one_array = _TOO_LARGE.search(refusal)
    return int(one_array[1]) if one_array else None
