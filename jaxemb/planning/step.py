"""A job's call as `pmap` would compile it, from shapes alone, for devices that need not exist."""

import math
import re
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxemb import parallel
from jaxemb.contracts import Job, Steps
from jaxemb.planning.compiled import Work, work_per_step
from jaxemb.planning.traced import peak_bytes, product_flops
from jaxemb.training.loop import longest_call, state_bytes
from jaxemb.training.splitting import WHOLE, split_axis

_USED = re.compile(r"Used ([\d.]+)([BKMGT])\w* of [\d.]+\w+ hbm")
_TOO_LARGE = re.compile(r"size=(\d+)\)? would exceed memory")
A_TPU = types.SimpleNamespace(platform="tpu", device_kind="TPU")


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


def trace_step(job: Job, devices: Sequence[Any], target: Any = None) -> Any:
    """`jit(shard_map(...))`, which is all that `pmap` is. Kernels are chosen for `target`."""
    mesh, learner = Mesh(np.array(devices), (parallel.AXIS,)), job.learner
    everywhere, each = PartitionSpec(), PartitionSpec(parallel.AXIS)

    def placed(shape: Sequence[int], dtype: Any, spec: PartitionSpec) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def of_state(leaf: Any) -> Any:
        if (axis := split_axis(leaf.shape, learner.pieces)) == WHOLE:
            return placed(leaf.shape, leaf.dtype, everywhere)
        shape = list(leaf.shape)
        shape[axis] //= learner.pieces
        return placed((len(devices) * shape[0], *shape[1:]), leaf.dtype, each)

    def of_batch(leaf: np.ndarray) -> Any:
        shape = (longest_call(job), *leaf.shape[1:])
        return placed(shape, leaf.dtype, PartitionSpec(None, parallel.AXIS))

    def whole(leaf: Any) -> Any:
        return placed(np.shape(leaf), np.result_type(leaf), everywhere)

    with parallel.compiling_for(target or devices[0]):
        arguments = (
            jax.tree.map(of_state, jax.eval_shape(learner.init, jax.random.key(0))),
            jax.tree.map(whole, learner.constants),
            jax.tree.map(of_batch, job.batches(range(1))),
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
    traced = trace_step(job, devices)
    known = (state_bytes(job), product_flops(traced.jaxpr))
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return Cost(bytes_asked_for(str(error)), *known)
    work = _work(job, compiled.as_text(), len(devices))
    return Cost(_memory(compiled.memory_analysis()), *known, *work)


def estimated_cost(job: Job, devices: Sequence[Any]) -> Cost:
    """From the program that a TPU's compiler would be given. Any `devices` will do."""
    traced = trace_step(job, devices, A_TPU)
    lowered = traced.lower(lowering_platforms=("tpu",)).compiler_ir("hlo")
    work = _work(job, lowered.as_hlo_module().to_string(), len(devices))
    return Cost(peak_bytes(traced.jaxpr), state_bytes(job), product_flops(traced.jaxpr), *work)


def _work(job: Job, program: str, devices: int) -> Work:
    steps, per_round = longest_call(job), job.steps_per_round
    lengths = [math.ceil(steps / per_round), min(per_round, steps)] if per_round > 1 else [steps]
    return work_per_step(program, devices=devices, lengths=lengths)


def _memory(used: Any) -> int:
    """The state's memory is both an argument and a result."""
    results = used.output_size_in_bytes - used.alias_size_in_bytes
    program = used.temp_size_in_bytes + used.generated_code_size_in_bytes
    return used.argument_size_in_bytes + results + program


def bytes_asked_for(refusal: str) -> int | None:
    """From the TPU compiler's message, whose units are powers of 1,024."""
    if used := _USED.search(refusal):
        return round(float(used[1]) * 1024 ** "BKMGT".index(used[2]))
    one_array = _TOO_LARGE.search(refusal)
    return int(one_array[1]) if one_array else None
