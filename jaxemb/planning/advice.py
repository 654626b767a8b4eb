"""What to change in a run that does not fit, the change that costs least first."""

import math
from typing import Any

from jaxemb.contracts import Hardware, Job
from jaxemb.planning.step import Cost
from jaxemb.training.config import DescentConfig

_LARGE_SHARE = 0.2  # Of the memory. A part that takes less is not worth attacking.


def remedies(config: Any, job: Job, cost: Cost, hardware: Hardware) -> list[str]:
    is_dense, found = isinstance(config, DescentConfig), []
    large_state = cost.state > _LARGE_SHARE * hardware.memory
    if (
        is_dense
        and large_state
        and hardware.devices > 1
        and job.learner.pieces == 1
        and not config.split_state
    ):
        found.append(
            "split_state = true gives each chip only a piece of the weights and their state"
        )
    if cost.state < hardware.memory:
        rows = math.ceil(config.batch_size / hardware.devices)
        if is_dense and (parts := config.accumulate or 1) < rows:
            # As if all the rest grew with the batch. Some does not, hence the factor of 2.
            excess = ((cost.memory or 0) - cost.state) / (hardware.memory - cost.state)
            more = min(rows, parts * 2 ** math.ceil(math.log2(max(2, excess))))
            found.append(f"accumulate = {more} works through the same batch in smaller parts")
        if not getattr(config, "remat", True):
            found.append("remat = true recomputes each block, for about a third more arithmetic")
        if is_dense and config.compute_type == "float32":
            found.append('dtype = "bfloat16" halves most of what a step keeps')
        if not is_dense:
            found.append(f"batch_size = {max(1, config.batch_size // 2)} halves a step's rows")
        if is_dense and getattr(config, "context", 0) > 128 and parts >= rows:
            found.append("a shorter context shrinks what each sequence keeps")
    if is_dense and large_state and config.split_state is not False:
        found.append("a topology with more chips leaves each a smaller piece of the state")
    found.append("a smaller dim or max_vocab shrinks the model, and a v5p's chips are the largest")
    return found
