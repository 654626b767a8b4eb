"""BERT and its relatives in transformers' terms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxemb.huggingface.settings import ConfigFile
from jaxemb.huggingface.tensors import ACTIVATIONS, Tensor, Translation, layer, their_activation
from jaxemb.models.bert.config import BERTConfig
from jaxemb.nn.attention import BIAS_BUCKETS
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Trained


class _Names(NamedTuple):
    """What one architecture calls things."""

    stem: str  # Of its classes.
    prefix: str
    numbers: Mapping[str, tuple[str, Any]]  # For each of our settings, their name and default.
    block: Mapping[str, Sequence[str]]
    masked_head: tuple[str, str, str, str]  # The hidden layer, the norm, the decoder, the bias.
    classifier: tuple[str, str]  # The pooler and the head, in the class for sequences.
    pooler: str  # In the other classes.
    blocks: str = "encoder.layer"
    activation: str = "hidden_act"


_NUMBERS = {
    "rows": ("vocab_size", 30_522),
    "dim": ("hidden_size", 768),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "hidden": ("intermediate_size", 3072),
    "positions": ("max_position_embeddings", 512),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
    "dropout": ("hidden_dropout_prob", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", 0.1),
}
_BERT = _Names(
    stem="Bert",
    prefix="bert",
    numbers=_NUMBERS | {"segments": ("type_vocab_size", 2)},
    block={
        "qkv": [f"attention.self.{name}" for name in ("query", "key", "value")],
        "merge": ["attention.output.dense"],
        "up": ["intermediate.dense"],
        "down": ["output.dense"],
        "attention_norm": ["attention.output.LayerNorm"],
        "mlp_norm": ["output.LayerNorm"],
    },
    masked_head=(
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions.decoder",
        "cls.predictions.bias",
    ),
    classifier=("bert.pooler.dense", "classifier"),
    pooler="bert.pooler.dense",
)
_ROBERTA = _BERT._replace(
    stem="Roberta",
    prefix="roberta",
    numbers={**_BERT.numbers, "rows": ("vocab_size", 50_265)},
    masked_head=("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"),
    classifier=("classifier.dense", "classifier.out_proj"),
    pooler="roberta.pooler.dense",
)
_MPNET = _ROBERTA._replace(
    stem="MPNet",
    prefix="mpnet",
    numbers=_NUMBERS | {"rows": ("vocab_size", 30_527)},
    block={
        **_BERT.block,
        "qkv": [f"attention.attn.{name}" for name in "qkv"],
        "merge": ["attention.attn.o"],
        "attention_norm": ["attention.LayerNorm"],
    },
    pooler="mpnet.pooler.dense",
)
_DISTILBERT = _Names(
    stem="DistilBert",
    prefix="distilbert",
    numbers={
        **{name: _NUMBERS[name] for name in ("rows", "positions")},
        **{"dim": ("dim", 768), "layers": ("n_layers", 6), "heads": ("n_heads", 12)},
        **{"hidden": ("hidden_dim", 3072), "dropout": ("dropout", 0.1)},
        "attention_dropout": ("attention_dropout", 0.1),
    },
    block={
        "qkv": [f"attention.{name}_lin" for name in "qkv"],
        "merge": ["attention.out_lin"],
        "up": ["ffn.lin1"],
        "down": ["ffn.lin2"],
        "attention_norm": ["sa_layer_norm"],
        "mlp_norm": ["output_layer_norm"],
    },
    masked_head=("vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"),
    classifier=("pre_classifier", "classifier"),
    pooler="",  # Only its classifiers have one.
    blocks="transformer.layer",
    activation="activation",
)
_NAMES = {"bert": _BERT, "distilbert": _DISTILBERT, "mpnet": _MPNET, "roberta": _ROBERTA}
_NAMES["xlm-roberta"] = _ROBERTA._replace(stem="XLMRoberta", numbers=_BERT.numbers)

_ONLY = {"position_embedding_type": "absolute", "is_decoder": False}
_ONLY |= {"add_cross_attention": False, "tie_word_embeddings": True}
_ONLY |= {"relative_attention_num_buckets": BIAS_BUCKETS}
_MPNET_PADDING = 1  # Whatever its config says.
# By whether it has the head for masked tokens, and that for the next sentence.
_CLASSES = {
    (True, True): "ForPreTraining",
    (True, False): "ForMaskedLM",
    (False, True): "ForNextSentencePrediction",
    (False, False): "Model",
}


def read_config(stored: ConfigFile) -> BERTConfig:
    stored.require(_ONLY)
    names = _NAMES[architecture := stored.values["model_type"]]
    found: dict[str, Any] = {"segments": 0, "architecture": architecture}
    found |= {ours: stored.get(*theirs) for ours, theirs in names.numbers.items()}
    for ours in ("dim", "layers", "heads"):  # DistilBERT takes BERT's names for these too.
        found[ours] = stored.get(_NUMBERS[ours][0], found[ours])
    if names.prefix in ("mpnet", "roberta"):
        padding = _MPNET_PADDING if names is _MPNET else stored.get("pad_token_id", 1)
        found |= {"position_offset": padding + 1, "positions": found["positions"] - padding - 1}
    activation = stored.choice(names.activation, "gelu", ACTIVATIONS)
    return BERTConfig(**found, activation=activation, next_sentence=names is _BERT)


def write_config(trained: Trained[BERTConfig]) -> dict[str, Any]:
    config, params = trained.config, trained.params
    names, offset = _NAMES[config.architecture], config.position_offset
    pairs = config.next_sentence and "next_sentence" in params
    ours = vars(config) | {"positions": config.shape().positions + offset}
    ours["dropout"] = config.dropout or 0.0
    return {
        "model_type": config.architecture,
        "architectures": [names.stem + _CLASSES["masked_head" in params, pairs]],
        **{theirs: ours[name] for name, (theirs, _) in names.numbers.items()},
        names.activation: their_activation(config.activation),
        "pad_token_id": offset - 1 if offset else trained.vocabulary.subwords.id("pad_token"),
    }


def tensors(config: BERTConfig, task: Task | None) -> Iterator[Tensor]:
    names = _NAMES[config.architecture]
    tables, (hidden, norm, decoder, bias) = f"{names.prefix}.embeddings", names.masked_head
    yield Tensor("tokens", [f"{tables}.word_embeddings.weight"], f"{decoder}.weight")
    yield Tensor("positions", [f"{tables}.position_embeddings.weight"])
    if config.segments:
        yield Tensor("segments", [f"{tables}.token_type_embeddings.weight"])
    if config.variant.relative_bias:
        yield Tensor("relative_bias", [f"{names.prefix}.encoder.relative_attention_bias.weight"])
    yield from layer("input_norm", f"{tables}.LayerNorm")
    for n in range(config.shape().layers):
        for ours, theirs in names.block.items():
            whole = (f"{names.prefix}.{names.blocks}.{n}.{name}" for name in theirs)
            yield from layer(f"block_{n}/{ours}", *whole)
    pooler, head = names.pooler, "qa_outputs" if task and task.name == "qa" else "classifier"
    if task and not task.per_token and not (task.name == "choice" and pooler):
        pooler, head = names.classifier
    if pooler:
        yield from layer("pooler", pooler)
    if config.next_sentence:  # Or else the head is untrained.
        yield from layer("next_sentence", "cls.seq_relationship")
    yield from layer("masked_head/hidden", hidden)
    yield from layer("masked_head/norm", norm)
    yield Tensor("masked_head/bias", [bias], alias=f"{decoder}.bias")
    if task:
        yield from layer("head", head)


def _with_its_frame(trained: Trained[BERTConfig]) -> Trained[BERTConfig]:
    """Further pre-training has left the tokenizer with BERT's frame for a pair."""
    subwords = trained.vocabulary.subwords
    if not trained.config.variant.doubles_separator:
        return trained
    return trained._replace(vocabulary=Vocabulary.of_subwords(subwords.with_roberta_frame()))


TRANSLATION = Translation(
    *(read_config, write_config, tensors),
    head_class=lambda config, task, ending: _NAMES[config.architecture].stem + ending,
    prefix=tuple(f"{names.prefix}." for names in _NAMES.values()),
    optional=("pooler", "next_sentence", "masked_head"),
    for_export=_with_its_frame,
    takes_segments=lambda config: config.architecture == "bert",
    tokenizer_class=lambda config: f"{_NAMES[config.architecture].stem}Tokenizer",
)
