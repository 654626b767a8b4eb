"""The peer's side. It too reads each distinct word once, and sorts words and texts by length."""

import collections
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments.benchmarks import duel
from experiments.benchmarks.duel import Outcome
from experiments.benchmarks.elmo import tasks
from experiments.benchmarks.elmo.network import Network
from experiments.benchmarks.sampled import sampled_loss
from jaxemb.batching import batches_by_size
from jaxemb.tokenizers.words import get_tokenizer

_DEVICE = "cuda" if tasks.ON_GPU else "cpu"
_TOKENS_AT_ONCE, _WORDS_AT_ONCE = (32_768, 4096) if tasks.ON_GPU else (4096, 256)


def _distinct(network: Network, rows: list[list[str]]) -> tuple[Any, Any]:
    """The spellings of the distinct words, and each word's place among them, as [T, B]."""
    places: dict[str, int] = {}
    slots = np.zeros((max(map(len, rows)), len(rows)), np.int64)
    for column, row in zip(slots.T, rows, strict=True):
        column[: len(row)] = [places.setdefault(word, len(places)) for word in row]
    return network.spell(list(places)), torch.from_numpy(slots).to(_DEVICE)


def _batches(network: Network, corpus: Path, count: int) -> list[tuple[Any, Any, Any]]:
    words = get_tokenizer("words")(corpus.read_text("utf-8"))
    common = collections.Counter(words).most_common(tasks.VOCABULARY - 1)
    ids, width = {word: n for n, (word, _) in enumerate(common, 1)}, network.config.context + 1
    batches = []
    for starts in np.random.default_rng(0).integers(len(words) - width, size=(count, tasks.BATCH)):
        rows = [words[start : start + width] for start in starts]
        targets = torch.tensor([[ids.get(word, 0) for word in row] for row in rows], device=_DEVICE)
        batches.append((*_distinct(network, rows), targets.T))
    return batches


def train(preset: str, corpus: Path, steps: int) -> Outcome:
    """The batches are made beforehand, so that the peer spends nothing on its input."""
    torch.set_float32_matmul_precision("high" if tasks.ON_GPU else "highest")  # As JAX trains.
    config = tasks.config_of(preset)
    network = Network(config).to(_DEVICE)
    softmax = torch.nn.Linear(config.dim // 2, tasks.VOCABULARY, device=_DEVICE)
    weights = [*network.parameters(), *softmax.parameters()]
    optimizer = torch.optim.AdamW(weights, fused=True)
    # The compiler leaves nn.LSTM as it is, so it is given the parts before and after.
    encode = duel.compiled_if_asked(network.encode, dynamic=True)
    loss = duel.compiled_if_asked(sampled_loss)
    for step, (spellings, slots, ids) in enumerate(_batches(network, corpus, steps)):
        if step == tasks.warm_up(steps):
            start = _now()
        inputs = torch.nn.functional.embedding(slots, encode(spellings))
        both = [network.read(0, inputs[:-1]), network.read(1, inputs[1:].flip(0))]
        targets = torch.cat([ids[1:], ids[:-1].flip(0)]).flatten()
        loss(
            softmax.weight, softmax.bias, torch.cat(both).flatten(0, 1), targets, config.negative
        ).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return Outcome(_now() - start)


def _now() -> float:
    if tasks.ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def embed(preset: str, corpus: Path, texts: int) -> Outcome:
    config, chosen = tasks.config_of(preset), tasks.word_lists(corpus, texts)
    network = Network(config)
    network.load_allennlp(tasks.random_weights(config))
    network.to(_DEVICE).eval()

    @torch.inference_mode()
    def work() -> Any:
        tokens, places = _encoded(network, {word for text in chosen for word in text})
        order = sorted(range(len(chosen)), key=lambda n: len(chosen[n]))
        rows = (list(map(places.__getitem__, chosen[n])) for n in order)
        batches = batches_by_size(rows, len, _TOKENS_AT_ONCE)
        means = torch.cat([_means(network, tokens, batch) for batch in batches]).cpu()
        return means[np.argsort(order), :: config.dim // 8].tolist()

    return duel.second_run(work)


def _encoded(network: Network, distinct: set[str]) -> tuple[Any, dict[str, int]]:
    """The vectors of a sentence's two ends and then of the words, and each word's row."""
    words = ["<S>", "</S>", *sorted(distinct, key=len)]
    blocks = (words[n : n + _WORDS_AT_ONCE] for n in range(0, len(words), _WORDS_AT_ONCE))
    vectors = torch.cat([network.encode(network.spell(block)) for block in blocks])
    return vectors, {word: row for row, word in enumerate(words)}


def _means(network: Network, tokens: Any, texts: list[list[int]]) -> Any:
    slots = np.zeros((2, len(texts), 1 + max(map(len, texts))), np.int64)
    slots[1, :, 0] = 1
    for ahead, back, text in zip(*slots[:, :, 1:], texts, strict=True):
        ahead[: len(text)] = text
        back[: len(text)] = ahead[: len(text)][::-1]
    lengths = torch.tensor(list(map(len, texts)), device=_DEVICE)
    shares = (torch.arange(slots.shape[2] - 1, device=_DEVICE)[:, None] < lengths) / lengths
    inputs = tokens[torch.from_numpy(slots.transpose(0, 2, 1).copy()).to(_DEVICE)]
    states = torch.cat([network.read(way, inputs[way])[1:] for way in range(2)], dim=2)
    return torch.einsum("tb,tbd->bd", shares, states)


if __name__ == "__main__":
    duel.serve({"train": train, "embed": embed})
