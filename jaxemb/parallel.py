"""Devices, and the library's only call to `jax.pmap`."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from jaxemb.errors import JaxembError

AXIS = "data"
MAX_CPU_DEVICES = 8

_MAX_REQUESTED_CPU_DEVICES = 256


def choose_devices(requested: int | None, *, useful_cores: int, before: int | None) -> list[Any]:
    """The devices to train on: `requested` of them, or else all.

    XLA keeps few cores busy on the small steps of a static model, so a CPU is split into a device
    for each core, and at most `useful_cores` of those are used. A run that is carried on gets as
    many of them as it had `before`, if it can, so that it ends as an unbroken run would.
    """
    split_cpu(requested or before)
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        raise JaxembError(f"JAX found no usable device: {error}") from None
    on_cpu = devices[0].platform == "cpu"
    if requested and requested > len(devices):
        remedy = (
            f"set JAX_NUM_CPU_DEVICES={requested} before JAX starts" if on_cpu else "leave it out"
        )
        raise JaxembError(
            f"--devices is {requested}, but JAX has only {len(devices)}. Lower it, or {remedy}."
        )
    if requested or not on_cpu:
        return devices[:requested]
    return devices[: before or (min(useful_cores, usable_cores()) if _CpuSplit.ours else None)]


class _CpuSplit:
    """Whether the CPU's devices are our doing. A user's own choice is taken as it stands."""

    ours = False


def split_cpu(requested: int | None) -> None:
    """Makes a device of each core. It has an effect only before JAX first computes."""
    chosen_by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if chosen_by_flag or jax.config.values["jax_num_cpu_devices"] >= 0:
        return
    count = max(min(usable_cores(), MAX_CPU_DEVICES), requested or 1)
    with contextlib.suppress(RuntimeError):  # Raised if the user's program has started JAX.
        jax.config.update("jax_num_cpu_devices", min(count, _MAX_REQUESTED_CPU_DEVICES))
        _CpuSplit.ours = True


@functools.cache
def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # No cgroup, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    return min(limits)


def host_memory() -> int:
    return psutil.virtual_memory().total


def device_memory(device: Any) -> int:
    """The bytes that a device has. A CPU's devices all share the same ones."""
    return (device.memory_stats() or {}).get("bytes_limit") or host_memory()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Left to itself, an accelerator rounds float32 factors to 10 bits or fewer.

    Training can afford that, but a model's answers should not depend on the machine. A precision
    that the user has given JAX stands.
    """
    chosen = jax.config.values["jax_default_matmul_precision"]
    on_cpu = jax.default_backend() == "cpu"
    with jax.default_matmul_precision(chosen or (None if on_cpu else "highest")):
        yield


def replicate(tree: Any, devices: Sequence[Any]) -> Any:
    """Puts a whole copy of each array on every device."""
    mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
    return jax.device_put(tree, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))


def deal(batches: Any, devices: int) -> Any:
    """Shares out the examples: [step, example, ...] becomes [device, step, example, ...]."""
    return jax.tree.map(lambda array: np.stack(np.split(array, devices, axis=1)), batches)


def data_parallel(advance: Callable[..., Any], devices: Sequence[Any]) -> Callable[..., Any]:
    """Compiles `advance(state, constants, batches, steps)` for batches that `deal` shared out.

    The state has no device axis, going in or coming out, and its memory is reused.
    """
    return jax.pmap(
        advance,
        AXIS,
        in_axes=(None, None, 0, None),
        out_axes=None,
        donate_argnums=0,
        devices=devices,
    )
