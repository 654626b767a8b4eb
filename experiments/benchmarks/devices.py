"""What each device sends and does in a step of word2vec and GloVe, by the number of devices.

    python -m experiments.benchmarks.devices

The step is compiled for CPU devices with a TPU's batch and rounds, and is never run. Its
sizes are those of the Wikipedia benchmarks, on made-up text.
"""

from pathlib import Path

from jaxemb import models
from jaxemb.api.plan import planned_job
from jaxemb.cluster.planning.cost import compiled_cost
from jaxemb.cluster.planning.targets import cpu_devices
from jaxemb.config import read_settings
from jaxemb.distributed import parallel
from jaxemb.distributed.parallel import Hardware

COUNTS = (1, 8, 64)
WORDS = 70_572


def main() -> None:
    devices = cpu_devices(max(COUNTS))
    print("| Model | Devices | Steps in a round | MB sent | Values scattered | MFLOP |")
    print("|---|---|---|---|---|---|")
    for model in ("word2vec", "glove"):
        file = Path(__file__).parents[1] / f"{model}-wikipedia.toml"
        kind = models.config_type(model)
        for count, local_steps in (*((count, None) for count in COUNTS), (COUNTS[-1], 1)):
            settings = {"max_vocab": WORDS, "local_steps": local_steps}
            asked = read_settings(kind, settings, file=file)[0]
            with (
                parallel.compiling_for(parallel.Target("tpu", has_bfloat16=True)),
                planned_job(model, asked, None, Hardware("tpu", count)) as (_, job),
            ):
                cost = compiled_cost(job, devices[:count])
            sent, scattered = (cost.bytes_sent or 0) / 1e6, cost.values_scattered
            print(
                f"| {model} | {count} | {job.learner.steps_per_round} | {sent:,.1f} "
                f"| {scattered:,.0f} | {cost.flops / 1e6:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
