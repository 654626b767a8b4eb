"""The program that `pmap` would compile, from shapes alone, for devices that need not exist."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxemb.cluster.planning.programs import peak_bytes, product_flops, work_per_step
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import MEMORY_SHARE, Hardware
from jaxemb.training.config import DescentConfig
from jaxemb.training.dispatch import dispatch_length
from jaxemb.training.learner import Job, Steps
from jaxemb.training.sharding import WHOLE, held, shard_axis, state_bytes

_USED = re.compile(r"Used ([\d.]+)([BKMGT])\w* of [\d.]+\w+ hbm")
_TOO_LARGE = re.compile(r"size=(\d+)\)? would exceed memory")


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


def compiled_cost(job: Job, devices: Sequence[Any]) -> Cost:
    """For an accelerator's program, as are the rest here: its loops have fixed lengths."""
    traced = trace_step(job, devices)
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Cost(bytes_asked_for(str(error)), state_bytes(job.learner), step_flops(job, traced))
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


def step_flops(job: Job, traced: Any) -> int:
    return product_flops(traced.jaxpr) // dispatch_length(job)


def _cost(job: Job, traced: Any, program: str, memory: int, devices: Sequence[Any]) -> Cost:
    state = state_bytes(job.learner)
    if job.learner.shards > 1:  # Saving a checkpoint copies the shards, between two steps.
        memory = max(memory, 2 * state + held(job.learner.constants, 1))
    work = work_per_step(program, devices=len(devices), steps=dispatch_length(job))
    return Cost(memory, state, step_flops(job, traced), *work)


def bytes_asked_for(refusal: str) -> int | None:
    """From the TPU compiler's message, whose units are powers of 1,024."""
    if used := _USED.search(refusal):
        return round(float(used[1]) * 1024 ** "BKMGT".index(used[2]))
    one_array = _TOO_LARGE.search(refusal)
    return int(one_array[1]) if one_array else None


_MOST_OF_A_CARD = 0.95
_LARGE_SHARE = 0.2  # Of the memory. A part that takes less is not worth attacking.


def remedies(config: Any, job: Job, cost: Cost, hardware: Hardware, installed: int) -> list[str]:
    """`installed` are a device's bytes, of which JAX may not take all."""
    is_dense, found = isinstance(config, DescentConfig), []
    if hardware.memory < (cost.memory or 0) <= _MOST_OF_A_CARD * installed:
        found.append(
            f"{MEMORY_SHARE}={_MOST_OF_A_CARD} in the environment lets JAX take more than "
            f"{hardware.memory / installed:.0%} of a card's memory"
        )
    large_state = cost.state > _LARGE_SHARE * hardware.memory
    may_shard = is_dense or not getattr(config, "subwords", False)
    if may_shard and large_state and hardware.devices > 1 and job.learner.shards == 1:
        found.append("split_state = true gives each chip only a shard of the weights (FSDP)")
    if cost.state < hardware.memory:
        rows = math.ceil(config.batch_size / hardware.devices)
        if is_dense and (parts := config.accumulate or 1) < rows:
            # As if all the rest grew with the batch. Some does not, hence the factor of 2.
            excess = ((cost.memory or 0) - cost.state) / (hardware.memory - cost.state)
            more = min(rows, parts * 2 ** math.ceil(math.log2(max(2, excess))))
            found.append(f"accumulate = {more} splits the same batch into smaller micro-batches")
        if not getattr(config, "remat", True):
            found.append("remat = true recomputes each block, for about a third more arithmetic")
        if is_dense and config.dtype == "float32":
            found.append('dtype = "bfloat16" halves most of what a step keeps')
        if not is_dense:
            found.append(f"batch_size = {max(1, config.batch_size // 2)} halves a step's rows")
        if is_dense and getattr(config, "context", 0) > 128 and parts >= rows:
            found.append("a shorter context shrinks what each sequence keeps")
    if may_shard and large_state:
        found.append("a topology with more chips leaves each a smaller shard of the state")
    found.append("a smaller dim or max_vocab shrinks the model")
    return found
