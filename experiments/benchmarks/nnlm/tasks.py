"""The work that both sides do: the default network, with Penn Treebank's number of words."""

from experiments.benchmarks.duel import Task

STEPS, WARM_UP = 600, 100
VOCABULARY, BATCH = 10_000, 1024

TASKS = {"NNLM training": Task("train", "nnlm")}
