"""BERT in transformers' terms."""

from collections.abc import Iterator
from typing import Any

from jaxemb.huggingface.heads import CLASSES
from jaxemb.huggingface.settings import ACTIVATIONS, Stored, their_activation
from jaxemb.huggingface.tensors import Tensor, Translation
from jaxemb.models.bert.config import BERTConfig
from jaxemb.task import Task
from jaxemb.trained import Trained

# Their name, our name, and their default.
_NUMBERS = (
    ("vocab_size", "rows", 30_522),
    ("hidden_size", "dim", 768),
    ("num_hidden_layers", "layers", 12),
    ("num_attention_heads", "heads", 12),
    ("intermediate_size", "hidden", 3072),
    ("max_position_embeddings", "positions", 512),
    ("type_vocab_size", "segments", 2),
    ("layer_norm_eps", "norm_epsilon", 1e-12),
    ("attention_probs_dropout_prob", "attention_dropout", 0.1),
)
_ONLY = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_TABLES = {"positions": "position_embeddings", "segments": "token_type_embeddings"}
_LINEAR = {"merge": "attention.output.dense", "up": "intermediate.dense", "down": "output.dense"}
_NORMS = {"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"}
_ARCHITECTURES = {
    (True, True): "BertForPreTraining",
    (True, False): "BertForMaskedLM",
    (False, True): "BertForNextSentencePrediction",
    (False, False): "BertModel",
}


def read_config(stored: Stored) -> BERTConfig:
    stored.require(_ONLY)
    numbers: dict[str, Any] = {ours: stored.get(theirs, usual) for theirs, ours, usual in _NUMBERS}
    return BERTConfig(
        **numbers,
        dropout=stored.get("hidden_dropout_prob", 0.1),
        activation=stored.choice("hidden_act", "gelu", ACTIVATIONS),
    )


def write_config(trained: Trained[BERTConfig]) -> dict[str, Any]:
    config, params = trained.config, trained.params
    pairs = config.next_sentence and "next_sentence" in params
    return {
        "model_type": "bert",
        "architectures": [_ARCHITECTURES["masked_head" in params, pairs]],
        **{theirs: getattr(config, ours) for theirs, ours, _ in _NUMBERS},
        "hidden_act": their_activation(config.activation),
        "hidden_dropout_prob": config.dropout or 0.0,
        "pad_token_id": trained.vocabulary.subwords.id("pad_token"),
    }


def tensors(config: BERTConfig) -> Iterator[Tensor]:
    head = "cls.predictions"
    yield Tensor("tokens", ["bert.embeddings.word_embeddings.weight"], f"{head}.decoder.weight")
    for ours, theirs in _TABLES.items():
        yield Tensor(ours, [f"bert.embeddings.{theirs}.weight"])
    yield from Tensor.norm("input_norm", "bert.embeddings.LayerNorm")
    for index in range(config.shape().layers):
        block, layer = f"block_{index}", f"bert.encoder.layer.{index}"
        parts = (f"{layer}.attention.self.{part}" for part in ("query", "key", "value"))
        yield from Tensor.linear(f"{block}/qkv", *parts)
        for ours, theirs in _LINEAR.items():
            yield from Tensor.linear(f"{block}/{ours}", f"{layer}.{theirs}")
        for ours, theirs in _NORMS.items():
            yield from Tensor.norm(f"{block}/{ours}", f"{layer}.{theirs}")
    yield from Tensor.linear("pooler", "bert.pooler.dense")
    if config.next_sentence:  # Or else the head is untrained.
        yield from Tensor.linear("next_sentence", "cls.seq_relationship")
    yield from Tensor.linear("masked_head/hidden", f"{head}.transform.dense")
    yield from Tensor.norm("masked_head/norm", f"{head}.transform.LayerNorm")
    yield Tensor("masked_head/bias", [f"{head}.bias"], alias=f"{head}.decoder.bias")


def head(task: Task) -> Iterator[Tensor]:
    return Tensor.linear("head", "qa_outputs" if task.name == "qa" else "classifier")


TRANSLATION = Translation(
    *(read_config, write_config, tensors),
    prefix="bert.",
    optional=("pooler", "next_sentence", "masked_head"),
    head=head,
    head_class=lambda config, task: "Bert" + CLASSES[task.name],
)
