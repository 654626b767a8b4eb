from experiments.benchmarks import duel
from experiments.benchmarks.elmo.tasks import TASKS

if __name__ == "__main__":
    duel.main(__package__, TASKS, lines=30_000)
