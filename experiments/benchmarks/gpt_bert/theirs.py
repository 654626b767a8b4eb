"""The peer's side: transformers on PyTorch, with sentence-transformers to sort and batch."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers

from experiments.benchmarks import duel
from experiments.benchmarks.duel import Outcome
from experiments.benchmarks.gpt_bert import tasks


def _untrained(model: str) -> Any:
    shape = {
        "vocab_size": tasks.VOCABULARY,
        "max_position_embeddings": tasks.CONTEXT,
        "num_hidden_layers": tasks.LAYERS,
        "num_attention_heads": tasks.HEADS,
        "hidden_size": tasks.DIM,
    }
    if model == "gpt":
        plain = {"embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        fast = {"activation_function": "gelu_pytorch_tanh"}  # The same GELU, in one kernel.
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **plain | ends | fast))
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**shape, **plain, intermediate_size=4 * tasks.DIM)
    return transformers.BertForPreTraining(config)


def train(model: str, corpus: Path) -> Outcome:
    """On one batch of random tokens, so that the peer spends nothing on its input."""
    network = duel.compiled_if_asked(_untrained(model).train())
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    tokens = torch.randint(tasks.VOCABULARY, (tasks.BATCH, tasks.CONTEXT))
    batch = {"input_ids": tokens, "labels": tokens}
    if model == "bert":
        batch["labels"] = tokens.where(torch.rand(tokens.shape) < 0.15, -100)
        batch["next_sentence_label"] = torch.randint(2, (tasks.BATCH,))
    for step in range(tasks.STEPS):
        if step == tasks.WARM_UP:
            start = time.perf_counter()
        network(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return Outcome(time.perf_counter() - start)


def embed(name: str, corpus: Path, texts: int) -> Outcome:
    from sentence_transformers import SentenceTransformer

    model, chosen = SentenceTransformer(name, device="cpu"), duel.mixed_texts(corpus, texts)
    return duel.second_run(lambda: model.encode(chosen)[:, :8].tolist())


def generate(name: str, corpus: Path, prompts: int, beams: int) -> Outcome:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, chosen = tokenizer.eos_token, tasks.prompts(corpus, prompts)

    @torch.inference_mode()
    def work() -> Any:
        batch = tokenizer(chosen, return_tensors="pt", padding=True)
        made = model.generate(**batch, max_new_tokens=tasks.NEW_TOKENS, num_beams=beams)
        return tokenizer.batch_decode(made[:, batch.input_ids.shape[1] :], skip_special_tokens=True)

    return duel.second_run(work)


if __name__ == "__main__":
    duel.serve(tasks.TASKS, {"train": train, "embed": embed, "generate": generate})
