"""The peer's side of --task embed: the model and losses of sentence-transformers, in a bare loop.

It takes a model, two files, a run.json for the recipe and a folder, in which it saves the model
that scores best on the dev file. No text comes twice in a batch of pairs, as that library advises.
"""

import copy
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses

from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.finetuning.files.examples import Example
from jaxemb.finetuning.files.reading import read_task


def _batches(examples: list[Example], size: int) -> Iterator[list[Example]]:
    waiting = random.sample(examples, len(examples))
    while waiting:
        batch, later, seen = list[Example](), list[Example](), set[str]()
        for one in waiting:
            fits = len(batch) < size and (one.target is not None or seen.isdisjoint(one.texts))
            (batch if fits else later).append(one)
            seen.update(one.texts if fits else ())
        yield batch
        waiting = later


def _evaluator(examples: list[Example]) -> Any:
    firsts, seconds = map(list, zip(*(one.texts for one in examples), strict=True))
    if examples[0].target is not None:
        ratings = [one.target for one in examples]
        return evaluation.EmbeddingSimilarityEvaluator(firsts, seconds, ratings, batch_size=32)
    relevant = {
        query: {b for a, b, *_ in (x.texts for x in examples) if a == query} for query in firsts
    }
    queries, documents = ({text: text for text in side} for side in (firsts, seconds))
    return evaluation.InformationRetrievalEvaluator(queries, documents, relevant)


def finetune(name: str, train: str, dev: str, recipe: Path, out: str) -> None:
    config = json.loads(recipe.read_text())["config"]
    transformers.set_seed(config["seed"])
    dropouts = {
        "hidden_dropout_prob": config["dropout"],
        "attention_probs_dropout_prob": config["attention_dropout"],
    }
    model = SentenceTransformer(name, device="cpu", config_kwargs=dropouts)
    model.max_seq_length = config["max_length"]
    task, training, held_out, _ = read_task(FinetuneConfig(task="embed"), train, dev)
    is_rated, evaluator = task.training_kind == "ratings", _evaluator(held_out.items)
    kind = losses.CoSENTLoss if is_rated else losses.MultipleNegativesRankingLoss
    loss = kind(model, scale=config["scale"])

    epochs = [[*_batches(training.items, config["batch_size"])] for _ in range(config["epochs"])]
    steps, best = sum(map(len, epochs)), (-1.0, dict[str, Any]())
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, config["weight_decay"]), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, config["learning_rate"], fused=True)
    rates = transformers.get_linear_schedule_with_warmup(optimizer, config["warmup"] * steps, steps)
    for batches in epochs:
        model.train()
        for batch in batches:
            columns = zip(*(one.texts for one in batch), strict=True)
            ratings = torch.tensor([one.target or 0.0 for one in batch])
            loss([model.preprocess(list(texts)) for texts in columns], ratings).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), config["clip_norm"])
            optimizer.step()
            rates.step()
            optimizer.zero_grad()
        if (score := evaluator(model)[evaluator.primary_metric]) > best[0]:
            best = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    model.save(out, create_model_card=False)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    name, train, dev, recipe, out = sys.argv[1:]
    finetune(name, train, dev, Path(recipe), out)
