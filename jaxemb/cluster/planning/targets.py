"""Devices to compile for: TPUs or cards as their compilers describe them, or the CPU's."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import topologies

from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware
from jaxemb.distributed.topologies import Card, Cards, Topology, has_compiler
from jaxemb.errors import JaxembError, gist

_NO_COMPILER = {
    "tpu": "The TPU's compiler, libtpu, is not installed. It comes with jaxemb's `tpu` extra, for "
    "Linux on x86-64.",
    "gpu": "XLA's GPU compiler is not installed. It comes with jaxemb's `cuda` extra, for Linux, "
    "and needs no card.",
}
# libtpu then asks no cloud server, writes no log, and can be loaded by several processes.
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# JAX would otherwise drop the CUDA plugin, and its compiler with it, on finding no driver.
_WITHOUT_A_CARD = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
# By compute capability: a core's floating-point units and KiB of shared memory, and the MiB of L2.
_CORES = {8: (64, 164, 40), 9: (128, 228, 50)}


def hardware_of(chips: Topology | Cards, devices: int) -> Hardware:
    return Hardware(chips.platform, devices, parallel.usable_memory(chips), has_bfloat16=True)


@contextlib.contextmanager
def absent_devices(chips: Topology | Cards) -> Iterator[list[Any]]:
    """JAX's platforms are left alone. It chooses once, so training afterwards would lose a GPU."""
    if not has_compiler(chips.platform):
        raise JaxembError(
            f"{_NO_COMPILER[chips.platform]} Without it, --estimate gives a rough guide."
        )
    has_tpu = "tpu" in (jax.config.values["jax_platforms"] or "")  # JAX sets it on a TPU's host.
    defaults = _WITHOUT_A_CARD if isinstance(chips, Cards) else {} if has_tpu else _WITHOUT_A_TPU
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield list(_cards(chips) if isinstance(chips, Cards) else _tpus(chips))
    finally:
        for name in added:
            os.environ.pop(name, None)


def cpu_devices(count: int) -> list[Any]:
    parallel.split_cpu(count)
    if len(devices := jax.devices("cpu")) < count:
        raise JaxembError(
            f"An estimate takes {count} CPU devices, and JAX has {len(devices)}. Run it in a new "
            f"process with JAX_NUM_CPU_DEVICES={count}."
        )
    return devices[:count]


def _tpus(topology: Topology) -> Any:
    # A chip of two cores is one device when it runs.
    options = {"chip_config_name": "megacore"} if topology.generation.cores == 2 else {}
    name = f"{topology.generation.name}:{topology.shape}"
    try:
        return topologies.get_topology_desc(name, "tpu", **options).devices
    except (RuntimeError, ValueError) as error:
        raise JaxembError(f"libtpu cannot describe {topology.name}: {error}") from None


def _cards(cards: Cards) -> Any:
    layout, card = f"1x{cards.hosts}x{cards.chips // cards.hosts}", _target_config(cards.card)
    try:
        return topologies.get_topology_desc("", "cuda", target_config=card, topology=layout).devices
    except NotImplementedError:
        raise JaxembError(
            "JAX has already started in this process, and left out its GPU compiler. Call plan "
            "first, or start Python with JAX_PLATFORMS=cpu."
        ) from None
    except (RuntimeError, ValueError) as error:
        raise JaxembError(f"XLA cannot describe {cards.name}: {gist(error)}") from None


def _target_config(card: Card) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    units, shared_kib, cache_mib = _CORES[card.capability]
    extension = "ACCELERATED_FEATURES" if card.capability >= 9 else "NONE"
    facts = {
        "cuda_compute_capability": f"{{major: {card.capability} feature_extension: {extension}}}",
        "core_count": card.cores,
        "fpus_per_core": units,
        "clock_rate_ghz": card.gigahertz,
        "device_memory_size": card.memory,
        "memory_bandwidth": card.bytes_a_second,
        "l2_cache_size": cache_mib << 20,
        "shared_memory_per_core": shared_kib << 10,
        "shared_memory_per_block_optin": shared_kib - 1 << 10,
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
    }
    facts |= dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1)
    facts |= dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16)
    listed = " ".join(f"{name}: {value}" for name, value in facts.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.model}" '
        f"dnn_version_info {{major: 9 minor: 10}} gpu_device_info {{{listed}}}"
    )
