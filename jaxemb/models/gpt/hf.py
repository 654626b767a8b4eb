"""GPT in transformers' terms: `gpt2`, and `openai-gpt` for the post-norm form."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.errors import JaxembError
from jaxemb.huggingface.settings import ConfigFile
from jaxemb.huggingface.tensors import ACTIVATIONS, Tensor, Translation, layer, their_activation
from jaxemb.models.gpt.config import GPTConfig
from jaxemb.models.gpt.finetuning import TASK_TOKENS
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Trained

# Our name, their name, an alias that wins over it, and the defaults of GPT-1 and GPT-2.
_SIZES = (
    ("dim", "n_embd", "hidden_size", 768, 768),
    ("layers", "n_layer", "num_hidden_layers", 12, 12),
    ("heads", "n_head", "num_attention_heads", 12, 12),
    ("positions", "n_positions", "max_position_embeddings", 512, 1024),
    ("rows", "vocab_size", "vocab_size", 40_478, 50_257),
)
_GPT1_ACTIVATIONS = {"gelu": "gelu-tanh", "relu": "relu", "silu": "silu", "swish": "silu"}
_ONLY = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_ONLY |= {"add_cross_attention": False, "tie_word_embeddings": True}
_BLOCK = {"qkv": "attn.c_attn", "merge": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
_BLOCK |= {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_LEAST_SUM = 0.02


def read_config(stored: ConfigFile) -> GPTConfig:
    stored.require(_ONLY)
    is_gpt2 = stored.get("model_type", "") == "gpt2"
    sizes: dict[str, Any] = {
        ours: stored.get(alias, stored.get(theirs, gpt2 if is_gpt2 else gpt1))
        for ours, theirs, alias, gpt1, gpt2 in _SIZES
    }
    if is_gpt2:
        activation = stored.choice("activation_function", "gelu_new", ACTIVATIONS)
    else:
        activation = stored.choice("afn", "gelu", _GPT1_ACTIVATIONS)
    return GPTConfig(
        **sizes,
        hidden=stored.get("n_inner", 4 * sizes["dim"]),
        activation=activation,
        norm_epsilon=stored.get("layer_norm_epsilon", 1e-5),
        pre_norm=is_gpt2,
        dropout=stored.get("resid_pdrop", 0.1),
        attention_dropout=stored.get("attn_pdrop", 0.1),
        documents=stored.get("jaxemb_documents", "files"),  # Others saw blank lines as text.
    )


def write_config(trained: Trained[GPTConfig]) -> dict[str, Any]:
    config, end = trained.config, trained.vocabulary.subwords.id("eos_token")
    dropout = config.dropout or 0.0
    return _architecture(config) | {
        **{theirs: getattr(config, ours) for ours, theirs, *_ in _SIZES},
        "layer_norm_epsilon": config.norm_epsilon,
        **{"embd_pdrop": dropout, "resid_pdrop": dropout, "attn_pdrop": config.attention_dropout},
        **{"bos_token_id": end, "eos_token_id": end},
        **({"pad_token_id": end} if trained.head else {}),  # The head reads the last other token.
        "jaxemb_documents": config.documents,
    }


def _architecture(config: GPTConfig) -> dict[str, Any]:
    if config.pre_norm:
        own = {"activation_function": their_activation(config.activation), "n_inner": config.hidden}
        return {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], **own}
    if config.hidden != 4 * config.shape().dim or config.activation == "gelu":
        raise JaxembError(
            "transformers' post-norm GPT has a --hidden of 4 x --dim and no exact gelu, so this "
            "model has no form there."
        )
    afn = their_activation(config.activation, _GPT1_ACTIVATIONS)
    return {"model_type": "openai-gpt", "architectures": ["OpenAIGPTLMHeadModel"], "afn": afn}


def tensors(config: GPTConfig, task: Task | None) -> Iterator[Tensor]:
    tables = ("wte", "wpe") if config.pre_norm else ("tokens_embed", "positions_embed")
    yield Tensor("tokens", [f"transformer.{tables[0]}.weight"], alias="lm_head.weight")
    yield Tensor("positions", [f"transformer.{tables[1]}.weight"])
    for n in range(config.shape().layers):
        for ours, theirs in _BLOCK.items():
            yield from layer(f"block_{n}/{ours}", f"transformer.h.{n}.{theirs}", transposed=True)
    if config.pre_norm:
        yield from layer("final_norm", "transformer.ln_f")
    if task and task.per_token:
        yield from layer("head", "qa_outputs" if task.name == "qa" else "classifier")
    elif task:
        yield Tensor("head/weights", ["score.weight"])


def head_class(config: GPTConfig, task: Task, ending: str) -> str:
    if task.per_token and not config.pre_norm:
        raise JaxembError(f"transformers' post-norm GPT has no head for --task {task.name}.")
    ending = "ForSequenceClassification" if task.name == "choice" else ending
    return ("GPT2" if config.pre_norm else "OpenAIGPT") + ending


def for_head_class(trained: Trained[GPTConfig]) -> Trained[GPTConfig]:
    """Its tokenizer adds the marks of fine-tuning, and a head for whole texts has no bias."""
    assert trained.head
    if not (task := trained.head.task).linear_probe:
        subwords = trained.vocabulary.subwords.with_frame(*TASK_TOKENS)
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
    read_config, write_config, tensors, head_class, "transformer.", for_head_class=for_head_class
)
