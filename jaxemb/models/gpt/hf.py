"""GPT in transformers' terms: `gpt2`, and `openai-gpt` for the post-norm form."""

from collections.abc import Iterator
from typing import Any

from jaxemb.contracts import Trained
from jaxemb.errors import JaxembError
from jaxemb.hub.settings import ACTIVATIONS, Stored, dropout_keys, their_activation
from jaxemb.models.gpt.config import GPTConfig
from jaxemb.translation import Tensor, Translation

_SIZES = {"n_embd": "dim", "n_layer": "layers", "n_head": "heads", "n_positions": "positions"}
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


def read_config(stored: Stored) -> GPTConfig:
    stored.require(_ONLY)
    second = stored.get("model_type", "") == "gpt2"
    usual = _GPT2_DEFAULTS if second else _GPT1_DEFAULTS
    sizes: dict[str, Any] = {
        ours: stored.get(theirs, usual[theirs]) for theirs, ours in _SIZES.items()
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
        documents=stored.get(_OUR_KEY, "files"),  # Published models saw blank lines as text.
    )


def write_config(trained: Trained[GPTConfig]) -> dict[str, Any]:
    config, end = trained.config, trained.vocabulary.subwords.id("eos_token")
    dropout = config.dropout
    return _architecture(config) | {
        **{theirs: getattr(config, ours) for theirs, ours in _SIZES.items()},
        "vocab_size": config.rows,
        "layer_norm_epsilon": config.norm_epsilon,
        **dropout_keys(
            embd_pdrop=dropout, resid_pdrop=dropout, attn_pdrop=config.attention_dropout
        ),
        **{"bos_token_id": end, "eos_token_id": end},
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
    if config.hidden != 4 * (config.dim or 0) or config.activation == "gelu":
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
    for index in range(config.layers or 0):
        for ours, theirs in _LINEAR.items():
            yield from Tensor.linear(
                f"block_{index}/{ours}", f"transformer.h.{index}.{theirs}", transposed=True
            )
        for ours, theirs in _NORMS.items():
            yield from Tensor.norm(f"block_{index}/{ours}", f"transformer.h.{index}.{theirs}")
    if config.pre_norm:
        yield from Tensor.norm("final_norm", "transformer.ln_f")


TRANSLATION = Translation(read_config, write_config, tensors, prefix="transformer.")
