"""Devices to compile for: a TPU slice as libtpu describes it, or so many of the CPU's."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import jax

from jaxemb import parallel
from jaxemb.errors import JaxembError
from jaxemb.topologies import Topology

# libtpu then asks no cloud server, writes no log, and can be loaded by several processes.
_WITHOUT_A_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def has_tpu_compiler() -> bool:
    return bool(importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH"))


@contextlib.contextmanager
def tpu_devices(topology: Topology) -> Iterator[list[Any]]:
    """JAX's platforms are left alone. It chooses once, so training afterwards would lose a GPU."""
    if not has_tpu_compiler():
        raise JaxembError(
            "The TPU's compiler, libtpu, is not installed. It comes with jaxemb's `tpu` extra, for "
            "Linux on x86-64. Without it, --estimate gives a rough guide."
        )
    has_tpu = "tpu" in (jax.config.values["jax_platforms"] or "")  # JAX sets it on a TPU's host.
    added = set() if has_tpu else _WITHOUT_A_TPU.keys() - os.environ.keys()
    os.environ.update({name: _WITHOUT_A_TPU[name] for name in added})
    try:
        yield _described(topology)
    finally:
        for name in added:
            os.environ.pop(name, None)


def _described(topology: Topology) -> list[Any]:
    from jax.experimental import topologies

    # A chip of two cores is one device when it runs.
    options = {"chip_config_name": "megacore"} if topology.generation.cores == 2 else {}
    name = f"{topology.generation.name}:{topology.shape}"
    try:
        return list(topologies.get_topology_desc(name, "tpu", **options).devices)
    except (RuntimeError, ValueError) as error:
        raise JaxembError(f"libtpu cannot describe {topology.name}: {error}") from None


def cpu_devices(count: int) -> list[Any]:
    parallel.split_cpu(count)
    if len(devices := jax.devices("cpu")) < count:
        raise JaxembError(
            f"An estimate takes {count} CPU devices, and JAX has {len(devices)}. Run it in a new "
            f"process with JAX_NUM_CPU_DEVICES={count}."
        )
    return devices[:count]
