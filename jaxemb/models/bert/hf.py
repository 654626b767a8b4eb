"""BERT in transformers' terms."""

from collections.abc import Iterator
from typing import Any

from jaxemb.huggingface.settings import ConfigFile
from jaxemb.huggingface.tensors import ACTIVATIONS, Tensor, Translation, layer, their_activation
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
_ONLY = {"position_embedding_type": "absolute", "is_decoder": False}
_ONLY |= {"add_cross_attention": False, "tie_word_embeddings": True}
_BLOCK = {
    "qkv": [f"attention.self.{name}" for name in ("query", "key", "value")],
    "merge": ["attention.output.dense"],
    "up": ["intermediate.dense"],
    "down": ["output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "mlp_norm": ["output.LayerNorm"],
}
# By whether it has the head for masked tokens, and that for the next sentence.
_ARCHITECTURES = {
    (True, True): "BertForPreTraining",
    (True, False): "BertForMaskedLM",
    (False, True): "BertForNextSentencePrediction",
    (False, False): "BertModel",
}


def read_config(stored: ConfigFile) -> BERTConfig:
    stored.require(_ONLY)
    numbers: dict[str, Any] = {ours: stored.get(theirs, usual) for theirs, ours, usual in _NUMBERS}
    dropout = stored.get("hidden_dropout_prob", 0.1)
    activation = stored.choice("hidden_act", "gelu", ACTIVATIONS)
    return BERTConfig(**numbers, dropout=dropout, activation=activation)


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


def tensors(config: BERTConfig, task: Task | None) -> Iterator[Tensor]:
    tables, masked = "bert.embeddings", "cls.predictions"
    yield Tensor("tokens", [f"{tables}.word_embeddings.weight"], f"{masked}.decoder.weight")
    yield Tensor("positions", [f"{tables}.position_embeddings.weight"])
    yield Tensor("segments", [f"{tables}.token_type_embeddings.weight"])
    yield from layer("input_norm", f"{tables}.LayerNorm")
    for n in range(config.shape().layers):
        for ours, theirs in _BLOCK.items():
            yield from layer(f"block_{n}/{ours}", *(f"bert.encoder.layer.{n}.{t}" for t in theirs))
    yield from layer("pooler", "bert.pooler.dense")
    if config.next_sentence:  # Or else the head is untrained.
        yield from layer("next_sentence", "cls.seq_relationship")
    yield from layer("masked_head/hidden", f"{masked}.transform.dense")
    yield from layer("masked_head/norm", f"{masked}.transform.LayerNorm")
    yield Tensor("masked_head/bias", [f"{masked}.bias"], alias=f"{masked}.decoder.bias")
    if task:
        yield from layer("head", "qa_outputs" if task.name == "qa" else "classifier")


TRANSLATION = Translation(
    *(read_config, write_config, tensors),
    head_class=lambda config, task, ending: f"Bert{ending}",
    prefix="bert.",
    optional=("pooler", "next_sentence", "masked_head"),
)
