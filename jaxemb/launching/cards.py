"""Shares this machine's NVIDIA cards among processes. Each would fill every card that it sees."""

import importlib.metadata
import logging
import os
import subprocess

from jaxemb.errors import JaxembError

VISIBLE = "CUDA_VISIBLE_DEVICES"

log = logging.getLogger(__name__)


def shares(processes: int) -> list[dict[str, str]]:
    """For each process, the environment that leaves it its own cards."""
    if processes == 1 or not (cards := _cards()):
        return [{}] * processes
    each, spare = divmod(len(cards), processes)
    if not each:
        raise JaxembError(
            f"--processes is {processes}, and there are {len(cards)} GPU(s) to share. Lower it, "
            "or set JAX_PLATFORMS=cpu. One process can drive all the GPUs."
        )
    if spare:
        log.warning("%d GPU(s) stay idle, since each process must have equally many.", spare)
    return [{VISIBLE: ",".join(cards[i * each : (i + 1) * each])} for i in range(processes)]


def _cards() -> list[str]:
    """Those that JAX would use."""
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not any("cuda" in name for name in plugins):
        return []
    if (chosen := os.environ.get(VISIBLE)) is not None:
        return [] if chosen.startswith("-") else chosen.replace(",", " ").split()
    try:
        # CUDA and nvidia-smi number the cards differently.
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []
