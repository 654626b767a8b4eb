"""The peer's side: the same network, dropout, sampled softmax, clipping and AdamW on PyTorch."""

import collections
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from experiments.benchmarks import duel
from experiments.benchmarks.duel import Outcome
from experiments.benchmarks.nnlm import tasks
from experiments.benchmarks.sampled import sampled_loss
from jaxemb.models.nnlm.config import NNLMConfig
from jaxemb.tokenizers.words import get_tokenizer


class Network(nn.Module):
    def __init__(self, config: NNLMConfig) -> None:
        super().__init__()
        self.words = nn.Parameter(0.1 * torch.randn(tasks.VOCABULARY, config.dim))
        self.layer = nn.Linear(config.window * config.dim, config.hidden)
        self.bias = nn.Parameter(torch.zeros(tasks.VOCABULARY))
        self.drop, self.negative = nn.Dropout(config.dropout), config.negative

    def forward(self, contexts: Any, targets: Any) -> Any:
        joined = self.words.index_select(0, contexts.flatten()).view(len(contexts), -1)
        features = self.drop(self.layer(self.drop(joined)).tanh())
        return sampled_loss(self.words, self.bias, features, targets, self.negative)


def _batches(corpus: Path, window: int) -> Any:
    words = get_tokenizer("words")(corpus.read_text("utf-8"))
    common = collections.Counter(words).most_common(tasks.VOCABULARY - 1)
    rows = {word: n for n, (word, _) in enumerate(common, 1)}
    grams = torch.tensor([rows.get(word, 0) for word in words]).unfold(0, window + 1, 1)
    return grams[torch.randint(len(grams), (tasks.STEPS, tasks.BATCH))]


def train(model: str, corpus: Path) -> Outcome:
    """The batches are made beforehand, so that the peer spends nothing on its input."""
    config = NNLMConfig()
    network = duel.compiled_if_asked(Network(config))
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    for step, grams in enumerate(_batches(corpus, config.window)):
        if step == tasks.WARM_UP:
            start = time.perf_counter()
        network(grams[:, :-1], grams[:, -1]).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return Outcome(time.perf_counter() - start)


if __name__ == "__main__":
    duel.serve({"train": train})
