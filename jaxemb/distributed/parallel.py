"""Devices, and the library's only call to `jax.pmap`."""

import contextlib
import contextvars
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from jaxemb.distributed import hosts
from jaxemb.distributed.topologies import Cards, Topology, accelerators_named
from jaxemb.errors import JaxembError

AXIS = "data"
EMULATE, MEMORY_SHARE = "JAXEMB_EMULATE", "XLA_PYTHON_CLIENT_MEM_FRACTION"

_MAX_REQUESTED_CPU_DEVICES = 256


class Target(NamedTuple):
    """The kind of device whose defaults and kernels a program takes.

    `device` runs the program, and is None if it is only compiled. Under emulation it is a CPU's.
    """

    platform: str
    has_bfloat16: bool
    device: Any = None

    @classmethod
    def of(cls, device: Any) -> "Target":
        if device.platform == "cpu" and (chips := emulated()):
            return cls(chips.platform, True, device)
        return cls(device.platform, _has_bfloat16(device), device)


_target: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)


class Hardware(NamedTuple):
    """The `devices` of all the `hosts`, as the one numbered `host` sees them."""

    platform: str
    devices: int
    memory: float = math.inf  # A device's bytes.
    has_bfloat16: bool = False
    hosts: int = 1
    host: int = 0

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Hardware":
        first, *_ = own = local(devices)
        platform, has_bfloat16, _ = Target.of(first)
        about = (platform, len(devices), device_memory(first), has_bfloat16)
        if len(own) == len(devices):
            return cls(*about)
        return cls(*about, hosts.count(), hosts.index())

    @property
    def compute_type(self) -> str:
        return "bfloat16" if self.has_bfloat16 else "float32"

    def share(self, examples: int) -> slice:
        """This host's among so many, which divide evenly over the devices."""
        each = examples // self.hosts
        return slice(self.host * each, (self.host + 1) * each)

    def own(self, array: np.ndarray, axis: int = 1) -> np.ndarray:
        """This host's share of the examples along an axis."""
        return array[(slice(None),) * axis + (self.share(array.shape[axis]),)]


def emulated() -> Topology | Cards | None:
    """The accelerators that the CPU's devices are to behave as."""
    try:
        return accelerators_named(name) if (name := os.environ.get(EMULATE)) else None
    except JaxembError as error:
        raise JaxembError(str(error).replace("--topology", EMULATE)) from None


def choose_devices(requested: int | None, *, useful_cores: int, before: int | None) -> list[Any]:
    """This process's devices to work on: `requested` of them, or else all.

    XLA keeps few cores busy on the small steps of a static model, so a CPU is split into a device
    for each core, and at most `useful_cores` of those are used. A run that is resumed gets as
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
    return devices[: before or (None if _cpus_are_given() else min(useful_cores, usable_cores()))]


def devices_for_answers() -> list[Any]:
    """Those that embed, predict and score: all of this process's, or its CPU as one."""
    return choose_devices(None, useful_cores=1, before=None)


def training_devices(requested: int | None, *, useful_cores: int, before: int | None) -> list[Any]:
    """Like `choose_devices`, but equally many from each process, the first process's first."""
    if (count := hosts.count()) == 1:
        requested = requested or (chips.chips if (chips := emulated()) else None)
        devices = choose_devices(requested, useful_cores=useful_cores, before=before)
        if jax.process_count() > 1:
            raise JaxembError(
                f"This TPU has {jax.process_count()} hosts. Use `jaxemb launch`, or run the "
                f"command on each with {hosts.COORDINATOR}={hosts.DETECT}."
            )
        return devices
    owned = [jax.local_devices(process) for process in range(count)]
    fewest = min(map(len, owned))
    if requested and (requested % count or requested > fewest * count):
        raise JaxembError(
            f"--devices is {requested}, and counts those of all {count} processes. Give a multiple "
            f"of {count} up to {fewest * count}, or leave it out."
        )
    each = requested // count if requested else fewest
    return [device for own in owned for device in own[:each]]


def local(devices: Sequence[Any]) -> list[Any]:
    """Those of them that this process drives."""
    return [device for device in devices if device.process_index == hosts.index()]


def target() -> Target:
    return _target.get() or Target.of(jax.local_devices()[0])


def for_cpu() -> bool:
    """Whether what is being traced is to take the form that suits a CPU."""
    return target().platform == "cpu"


@contextlib.contextmanager
def compiling_for(chosen: Target) -> Iterator[None]:
    """Has models choose their kernels for another device than this process's first."""
    token = _target.set(chosen)
    try:
        yield
    finally:
        _target.reset(token)


def _has_bfloat16(device: Any) -> bool:
    """Whether it multiplies bfloat16 faster than float32. NVIDIA's do from the A100 on."""
    if "NVIDIA" in device.device_kind:
        return float(device.compute_capability) >= 8
    return device.platform == "tpu"


@functools.cache
def _cpus_are_given() -> bool:
    """Whether the user had chosen the number of CPU devices, when this was first asked."""
    by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return by_flag or jax.config.values["jax_num_cpu_devices"] >= 0


def split_cpu(requested: int | None) -> None:
    """Makes a device of each core. It has an effect only before JAX first computes."""
    if not _cpus_are_given() and jax.config.values["jax_num_cpu_devices"] < 0:
        count = max(usable_cores(), requested or 1)
        with contextlib.suppress(RuntimeError):  # Raised if the user's program has started JAX.
            jax.config.update("jax_num_cpu_devices", min(count, _MAX_REQUESTED_CPU_DEVICES))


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
    """The machine's bytes, within its container's limit and this process's own."""
    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError, ValueError):  # No cgroup, or a limit of "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def check_memory(what: str, shapes: Any) -> None:
    """Raises if arrays of these shapes cannot all be read into this machine."""
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    if needed > (has := host_memory()):
        raise JaxembError(
            f"{what} needs {needed / 1e9:,.1f} GB, and this machine has {has / 1e9:,.1f}."
        )


def usable_memory(chips: Topology | Cards) -> int:
    """The bytes that JAX would take on each. Of a card's, that is by default three quarters."""
    share = float(os.environ.get(MEMORY_SHARE) or 0.75) if chips.platform == "gpu" else 1
    return int(share * chips.memory)


def device_memory(device: Any) -> int:
    """The bytes that a device has. A CPU's devices all share the same ones."""
    if device.platform == "cpu" and (chips := emulated()):
        return usable_memory(chips)
    own = (device.memory_stats() or {}).get("bytes_limit")
    return hosts.least_memory() or own or host_memory()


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


def local_sharding(devices: Sequence[Any], *axes: str) -> jax.sharding.NamedSharding:
    mesh = jax.sharding.Mesh(np.array(local(devices)), (AXIS,))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))


def replicate(tree: Any, devices: Sequence[Any]) -> Any:
    """Puts a whole copy of each array on every one of the devices that this process drives."""
    return jax.device_put(tree, local_sharding(devices))


def one_for_each(tree: Any, devices: Sequence[Any]) -> Any:
    """Copies that the devices may change apart, along a new first axis."""
    copies = jax.tree.map(lambda array: np.repeat(np.asarray(array)[None], len(devices), 0), tree)
    return jax.device_put(copies, local_sharding(devices, AXIS))


class Spread:
    """Parameters for answering. They are copied to all the devices once there is work for all."""

    def __init__(self, params: Any) -> None:
        self._params, self._devices = params, tuple(devices_for_answers())
        self._copies: dict[Any, Any] = {}

    def over(self, loads: float) -> tuple[tuple[Any, ...], Any]:
        """The devices for work that would keep so many busy, and the parameters on them."""
        devices = self._devices if loads > 1 else self._devices[:1]
        if devices not in self._copies:
            self._copies[devices] = replicate(self._params, devices)
        return devices, self._copies[devices]

    def apart(self, loads: int) -> list[tuple[Any, Any]]:
        """Likewise, but each device with a copy for programs of its own."""
        for device in (devices := self._devices[:loads]):
            if device not in self._copies:
                self._copies[device] = jax.device_put(self._params, device)
        return [(device, self._copies[device]) for device in devices]


def deal(batches: Any, devices: int) -> Any:
    """Shares out the examples: [step, example, ...] becomes [device, step, example, ...]."""
    return jax.tree.map(lambda array: np.stack(np.split(array, devices, axis=1)), batches)


def on_each(function: Callable[..., Any], devices: Sequence[Any], **axes: Any) -> Any:
    """`jax.pmap`. A mapped axis has an entry for each of the devices that this process drives."""
    return jax.pmap(function, AXIS, devices=devices, **axes)


def data_parallel(
    advance: Callable[..., Any], devices: Sequence[Any], state_axes: Any = None
) -> Callable[..., Any]:
    """Compiles `advance(state, constants, batches, steps)` for batches that `deal` shared out.

    The state's memory is reused. It has no device axis, going in or coming out, but for the arrays
    to which `state_axes` gives one.
    """
    if state_axes is None:
        return on_each(
            advance, devices, in_axes=(None, None, 0, None), out_axes=None, donate_argnums=0
        )

    structure, leaves = _flattening(state_axes)

    def flat(state: tuple[Any, ...], *rest: Any) -> tuple[Any, Any]:
        state, sums = advance(structure.unflatten(state), *rest)
        return leaves(state), sums

    def nested(state: Any, *rest: Any) -> tuple[Any, Any]:
        state, sums = mapped(leaves(state), *rest)
        return structure.unflatten(state), sums

    axes = leaves(state_axes)
    mapped = on_each(
        flat, devices, in_axes=(axes, None, 0, None), out_axes=(axes, None), donate_argnums=0
    )
    return nested


def scoring(measure: Callable[..., Any], devices: Sequence[Any], axes: Any) -> Callable[..., Any]:
    """Compiles `measure(params, batch)`. `axes` are to `params` as `data_parallel`'s to a state."""
    structure, leaves = _flattening(axes)

    def flat(params: tuple[Any, ...], batch: Any) -> Any:
        return measure(structure.unflatten(params), batch)

    mapped = on_each(flat, devices, in_axes=(leaves(axes), 0), out_axes=None)
    return lambda params, batch: mapped(leaves(params), batch)


def _flattening(axes: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Across processes, pmap takes only axes that it can hash, so a tree goes in as a tuple."""
    structure: Any = jax.tree.structure(axes, is_leaf=lambda axis: axis is None)
    return structure, lambda tree: tuple(structure.flatten_up_to(tree))
