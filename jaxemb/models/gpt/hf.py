"""GPT in transformers' terms: `gpt2`, and `openai-gpt` for the post-norm form."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.errors import JaxembError
from jaxemb.huggingface.heads import CLASSES
from jaxemb.huggingface.settings import ACTIVATIONS, Stored, their_activation
from jaxemb.huggingface.tensors import Tensor, Translation
from jaxemb.models.gpt.config import GPTConfig
from jaxemb.models.gpt.finetuning import MARKS
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Trained

_SIZES = {"n_embd": "dim", "n_layer": "layers", "n_head": "heads", "n_positions": "positions"}
# transformers reads these too, and they win.
_ALIASES = {"n_embd": "hidden_size", "n_layer": "num_hidden_layers"}
_ALIASES |= {"n_head": "num_attention_heads", "n_positions": "max_position_embeddings"}
_GPT2_DEFAULTS = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024}
_GPT2_DEFAULTS |= {"vocab_size": 50_257}
_GPT1_DEFAULTS = _GPT2_DEFAULTS | {"n_positions": 512, "vocab_size": 40_478}
_GPT1_ACTIVATIONS = {"gelu": "gelu-tanh", "relu": "relu", "silu": "silu", "swish": "silu"}
_ONLY = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_LINEAR = {"qkv": "attn.c_attn", "merge": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_OUR_KEY = "jaxemb_documents"
_LEAST_SUM = 0.02


def read_config(stored: Stored) -> GPTConfig:
    stored.require(_ONLY)
    second = stored.get("model_type", "") == "gpt2"
    usual = _GPT2_DEFAULTS if second else _GPT1_DEFAULTS
    sizes: dict[str, Any] = {
        ours: stored.get(_ALIASES[theirs], stored.get(theirs, usual[theirs]))
        for theirs, ours in _SIZES.items()
    }
    return GPTConfig(
        **sizes,
        rows=stored.get("vocab_size", usual["vocab_size"]),
        hidden=stored.get("n_inner", 4 * sizes["dim"]),
        activation=(
            stored.choice("activation_function", "gelu_new", ACTIVATIONS)
            if second
            else stored.choice("afn", "gelu", _GPT1_ACTIVATIONS)
        ),
        norm_epsilon=stored.get("layer_norm_epsilon", 1e-5),
        pre_norm=second,
        dropout=stored.get("resid_pdrop", 0.1),
        attention_dropout=stored.get("attn_pdrop", 0.1),
        documents=stored.get(_OUR_KEY, "files"),  # Published models saw blank lines as text.
    )


def write_config(trained: Trained[GPTConfig]) -> dict[str, Any]:
    config, end = trained.config, trained.vocabulary.subwords.id("eos_token")
    dropout = config.dropout or 0.0
    return _architecture(config) | {
        **{theirs: getattr(config, ours) for theirs, ours in _SIZES.items()},
        "vocab_size": config.rows,
        "layer_norm_epsilon": config.norm_epsilon,
        **{"embd_pdrop": dropout, "resid_pdrop": dropout, "attn_pdrop": config.attention_dropout},
        **{"bos_token_id": end, "eos_token_id": end},
        **({"pad_token_id": end} if trained.head else {}),  # The head reads the last other token.
        _OUR_KEY: config.documents,
    }


def _architecture(config: GPTConfig) -> dict[str, Any]:
    if config.pre_norm:
        return {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "activation_function": their_activation(config.activation),
            "n_inner": config.hidden,
        }
    if config.hidden != 4 * config.shape().dim or config.activation == "gelu":
        raise JaxembError(
            "transformers' post-norm GPT has a --hidden of 4 x --dim and no exact gelu, so this "
            "model has no form there."
        )
    activation = their_activation(config.activation, _GPT1_ACTIVATIONS)
    return {
        "model_type": "openai-gpt",
        "architectures": ["OpenAIGPTLMHeadModel"],
        "afn": activation,
    }


def tensors(config: GPTConfig) -> Iterator[Tensor]:
    tables = ("wte", "wpe") if config.pre_norm else ("tokens_embed", "positions_embed")
    yield Tensor("tokens", [f"transformer.{tables[0]}.weight"], alias="lm_head.weight")
    yield Tensor("positions", [f"transformer.{tables[1]}.weight"])
    for index in range(config.shape().layers):
        for ours, theirs in _LINEAR.items():
            yield from Tensor.linear(
                f"block_{index}/{ours}", f"transformer.h.{index}.{theirs}", transposed=True
            )
        for ours, theirs in _NORMS.items():
            yield from Tensor.norm(f"block_{index}/{ours}", f"transformer.h.{index}.{theirs}")
    if config.pre_norm:
        yield from Tensor.norm("final_norm", "transformer.ln_f")


def head(task: Task) -> Iterable[Tensor]:
    if task.per_token:
        return Tensor.linear("head", "qa_outputs" if task.name == "qa" else "classifier")
    return [Tensor("head/weights", ["score.weight"])]


def head_class(config: GPTConfig, task: Task) -> str:
    if task.per_token and not config.pre_norm:
        raise JaxembError(f"transformers' post-norm GPT has no head for --task {task.name}.")
    ending = CLASSES["classify" if task.name == "choice" else task.name]
    return ("GPT2" if config.pre_norm else "OpenAIGPT") + ending


def for_head_class(trained: Trained[GPTConfig]) -> Trained[GPTConfig]:
    """Its tokenizer adds the marks of fine-tuning, and a head for whole texts has no bias."""
    assert trained.head
    if not (task := trained.head.task).linear_probe:
        subwords = trained.vocabulary.subwords.with_frame(*MARKS)
        trained = trained._replace(vocabulary=Vocabulary.of_subwords(subwords))
    if task.per_token:
        return trained
    params, config = flatten_dict(trained.params, sep="/"), trained.config
    norm = "final_norm" if config.pre_norm else f"block_{config.shape().layers - 1}/mlp_norm"
    scale, shift = (np.asarray(params[f"{norm}/{name}"], float) for name in ("scale", "bias"))
    # A layer norm's outputs, each over its scale, always have one sum, which can carry the bias.
    least, total = len(scale) if task.linear_probe else _LEAST_SUM, np.sum(shift / scale)
    nudge = (np.copysign(least, total) - total) * scale / len(scale) * (abs(total) < least)
    bias, shift = params.pop("head/bias") - params["head/weights"] @ nudge, shift + nudge
    carried = np.outer(bias, 1 / scale) / np.sum(shift / scale)
    params["head/weights"] = (params["head/weights"] + carried).astype(np.float32)
    params[f"{norm}/bias"] = shift.astype(np.float32)
    return trained._replace(params=unflatten_dict(params, sep="/"))


TRANSLATION = Translation(
    *(read_config, write_config, tensors),
    prefix="transformer.",
    head=head,
    head_class=head_class,
    for_head_class=for_head_class,
)
