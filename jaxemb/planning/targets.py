"""Devices to compile for: a TPU slice as libtpu describes it, or so many of the CPU's."""

import importlib.util
import os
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


def tpu_devices(topology: Topology) -> list[Any]:
    if not has_tpu_compiler():
        raise JaxembError(
            "The TPU's compiler, libtpu, is not installed. It comes with jaxemb's `tpu` extra, for "
            "Linux on x86-64. Without it, --estimate gives a rough guide."
        )
    from jax.experimental import topologies

    if jax.config.values["jax_platforms"] is None:  # On a TPU's host, JAX has set it.
        jax.config.update("jax_platforms", "cpu")
    if "tpu" not in jax.config.values["jax_platforms"]:
        for name, value in _WITHOUT_A_TPU.items():
            os.environ.setdefault(name, value)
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
