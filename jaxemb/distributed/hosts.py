"""The processes that train one run together, on jax.distributed. The first has the run's files.

Each function here must be called by all of them, in the same order. In a lone process they do the
obvious thing, and import no JAX.
"""

import collections
import contextlib
import functools
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from jaxemb.errors import JaxembError, TransientError
from jaxemb.root_logger import root_logger_spared

COORDINATOR, PROCESSES, PROCESS = "JAXEMB_COORDINATOR", "JAXEMB_PROCESSES", "JAXEMB_PROCESS"
DETECT = "auto"
_MEMORY = "jaxemb/memory/{}/"

_MILLISECONDS_IN_A_WAIT = 1000  # Python handles signals only between two.
_MILLISECONDS_TO_FAIL_TOGETHER = 10_000

Result = TypeVar("Result")

_rounds: collections.Counter[str] = collections.Counter()  # It lasts as JAX's connection does.


def connect(cpu_devices: int | None) -> None:
    """Joins the processes that the environment names. On CPUs they have so many devices in all."""
    if (address := os.environ.get(COORDINATOR)) and not _client():
        _initialize(address, cpu_devices)
    if count() == 1:  # The others wait for this one's devices, which asking makes.
        return
    stats = sys.modules["jax"].local_devices()[0].memory_stats() or {}
    least = min(gather(stats.get("bytes_limit", 0)))
    _client().key_value_set(_MEMORY.format(index()) + "least", str(least), allow_overwrite=True)
    if not is_first():
        logging.getLogger("jaxemb").setLevel(logging.ERROR)


def least_memory() -> int:
    """The bytes of the smallest accelerator of several hosts, or 0. All must plan for the same."""
    found = _client().key_value_dir_get(_MEMORY.format(index())) if count() > 1 else []
    return int(found[0][1]) if found else 0


def _initialize(address: str, cpu_devices: int | None) -> None:
    options = {} if address == DETECT else _named_processes(address)
    import jax

    each = (cpu_devices or 0) // options.get("num_processes", 1)
    # It would swallow SIGTERM, which the training loop handles itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options)
        if each and jax.config.values["jax_num_cpu_devices"] < 0:
            jax.config.update("jax_num_cpu_devices", each)
    except ValueError as error:  # A fault of the network is no mistake, and is worth a restart.
        raise JaxembError(
            f"Cannot join the other processes at {COORDINATOR}={address}: {error}"
        ) from None


def _named_processes(address: str) -> dict[str, Any]:
    total, own = (os.environ.get(name, "") for name in (PROCESSES, PROCESS))
    if not re.fullmatch(r".+:\d+", address):
        raise JaxembError(f"{COORDINATOR} is {address!r}. Give HOST:PORT, or {DETECT} on a TPU.")
    if not (total.isdecimal() and own.isdecimal() and int(own) < int(total)):
        raise JaxembError(
            f"With {COORDINATOR}, set {PROCESSES} to the number of processes and {PROCESS} to this "
            f"one's, counted from 0. They are {total!r} and {own!r}."
        )
    on_this_machine = address.startswith(("127.", "localhost:"))
    return {
        "coordinator_address": address,
        "num_processes": int(total),
        "process_id": int(own),
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": address if on_this_machine else None,
    }


def _client() -> Any:
    """JAX's store of keys, once connected. A collective would time out on a long wait."""
    if not ((jax := sys.modules.get("jax")) and jax.distributed.is_initialized()):
        return None
    return _multihost().get_jax_distributed_client()


@functools.cache
def _multihost() -> Any:
    with root_logger_spared():
        import orbax.checkpoint as ocp

    return ocp.multihost


def count() -> int:
    return sys.modules["jax"].process_count() if _client() else 1


def index() -> int:
    return sys.modules["jax"].process_index() if _client() else 0


def is_first() -> bool:
    return index() == 0


def gather(value: Any, topic: str = "main") -> list[Any]:
    """Every process's JSON `value`, in order, however long they take. A thread needs a `topic`."""
    if count() == 1:
        return [value]
    client, number = _client(), _rounds[topic]
    _rounds[topic] += 1
    folder = f"jaxemb/{topic}/{number}"
    if not is_first():
        client.key_value_set(f"{folder}/{index()}", json.dumps(value))
        return _wait_for(f"{folder}/all")
    values = [value, *(_wait_for(f"{folder}/{other}") for other in range(1, count()))]
    client.key_value_delete(f"jaxemb/{topic}/{number - 1}/")
    client.key_value_set(f"{folder}/all", json.dumps(values))
    return values


def _wait_for(key: str) -> Any:
    while True:
        try:
            return json.loads(_client().blocking_key_value_get(key, _MILLISECONDS_IN_A_WAIT))
        except RuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise


def together(work: Callable[[], Result]) -> Result:
    """Each does `work` and waits for the rest. One's error is raised in all."""
    try:
        result = work()
    except Exception as error:
        message = ("" if is_first() else f"Process {index()}: ") + (str(error) or repr(error))
        kind = int(isinstance(error, JaxembError | OSError)) + isinstance(error, TransientError)
        gather({"message": message, "kind": kind})
        raise
    if failure := next(filter(None, gather(None)), None):
        raise (RuntimeError, JaxembError, TransientError)[failure["kind"]](failure["message"])
    return result


def on_first(work: Callable[[], Result]) -> Result | None:
    """Once all have come this far, the first does `work` while the rest wait, and get None."""
    gather(None)
    return together(work if is_first() else lambda: None)


def first_then_all(work: Callable[[], Result]) -> Result:
    """The rest do `work` once the first has, which may have made what they need."""
    done = on_first(lambda: [work()])
    return together(lambda: done[0] if done else work())


def all_have_failed() -> bool:
    """For a process that has failed: whether the others did too, and so can leave in order."""
    with contextlib.suppress(RuntimeError):
        if count() > 1:
            _client().wait_at_barrier("jaxemb/failed", _MILLISECONDS_TO_FAIL_TOGETHER)
        return True
    return False


def disconnect() -> None:
    """Before a signal ends this process. The others would take a sudden end for a crash."""
    if _client():
        sys.modules["jax"].distributed.shutdown()
