from experiments.benchmarks import duel
from experiments.benchmarks.gpt_bert.tasks import TASKS

if __name__ == "__main__":
    duel.main(__package__, TASKS, lines=3000)
