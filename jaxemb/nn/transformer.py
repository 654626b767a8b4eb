"""The transformer's block, and the stack of them that GPT and BERT share."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxemb.distributed import parallel
from jaxemb.nn.attention import join_heads, split_heads
from jaxemb.nn.building import module_from
from jaxemb.nn.dropout import DropoutKeys, drop_each, fork
from jaxemb.nn.linear import Linear, linear_in, project
from jaxemb.nn.quantised import OUTPUT
from jaxemb.nn.self_attention import AttentionFn, SelfAttention, heads_at, take_tokens

States = Float[Array, "B T D"]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu-tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def layer_norm(epsilon: float, name: str | None = None) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon, dtype=jnp.float32, use_fast_variance=False, name=name)


class Block(nn.Module, kw_only=True):
    """Self-attention and then an MLP, each with a residual connection (Vaswani et al. 2017, 3.1).

    `attention_fn(queries, keys, values)` knows of any mask, packing or cache. The block does not.
    """

    dim: int
    heads: int
    hidden: int
    activation: str
    pre_norm: bool
    norm_epsilon: float
    dropout: float
    linear: Callable[[int, float], Linear]
    init_scale: float
    residual_init_scale: float  # Of the weights that write to the residual stream.

    def setup(self) -> None:
        self.attention_norm = layer_norm(self.norm_epsilon)
        self.qkv = self.linear(3 * self.dim, self.init_scale)
        self.merge = self.linear(self.dim, self.residual_init_scale)
        self.mlp_norm = layer_norm(self.norm_epsilon)
        self.up = self.linear(self.hidden, self.init_scale)
        self.down = self.linear(self.dim, self.residual_init_scale)

    def __call__(self, x: States, attention_fn: AttentionFn, keys: DropoutKeys = None) -> States:
        def attention(x: States) -> States:
            heads = attention_fn(*split_heads(self.qkv(x), self.heads))
            return drop_each(fork(keys, 1), self.merge(join_heads(heads)), self.dropout)

        def mlp(x: States) -> States:
            hidden = ACTIVATIONS[self.activation](self.up(x))
            return drop_each(fork(keys, 2), self.down(hidden), self.dropout)

        if self.pre_norm:  # GPT-2
            x = x + attention(self.attention_norm(x))
            return x + mlp(self.mlp_norm(x))
        x = self.attention_norm(x + attention(x))  # The first GPT, and BERT
        return self.mlp_norm(x + mlp(x))


class Transformer(nn.Module, kw_only=True):
    """Tables of tokens and positions, the blocks, and an output that is tied to the tokens.

    Products are taken in `dtype`. Weights, norms, softmaxes and the residual stream are float32.
    Dropout needs `deterministic=False` and the RNG "dropout". Or give `keys`, one for each row,
    and the result is the same however a batch is split.
    """

    causal: ClassVar[bool]

    vocab_size: int
    dim: int = 768
    layers: int = 12
    heads: int = 12
    hidden: int | None = None  # 4 x dim.
    positions: int = 512
    activation: str = "gelu"
    pre_norm: bool = False
    norm_epsilon: float = 1e-12
    dropout: float = 0.0
    attention_dropout: float = 0.0
    fused_attention: bool = False
    remat: bool = False
    dtype: Any = jnp.float32
    longest_sum: int | None = None  # As for a Linear.

    @classmethod
    def from_config(cls, config: Any, vocab_size: int = 0) -> Self:
        """Makes the module that `train` would make.

        Args:
            config: A `GPTConfig` or a `BERTConfig`.
            vocab_size: The number of tokens.

        Returns:
            The module.

        Example:
            >>> jaxemb.GPT.from_config(jaxemb.GPTConfig(dim=32, layers=1, heads=2), 1000).dim
            32
        """
        shape = config.shape(vocab_size)
        return module_from(cls, config, **shape._asdict(), vocab_size=shape.rows)

    @property
    def init_scale(self) -> float:
        """The papers' 0.02 at their width, and at any other what keeps a layer's gain the same.

        :meta private:
        """
        return 0.02 * (768 / self.dim) ** 0.5

    def setup(self) -> None:
        self.token_table = self.table("tokens", self.vocab_size)
        self.position_table = self.param("positions", self.sinusoids)
        settings = {
            "hidden": self.hidden or 4 * self.dim,
            "linear": linear_in(self.dtype, self.longest_sum),
            "init_scale": self.init_scale,
            "residual_init_scale": self.init_scale / (2 * self.layers) ** 0.5,
        }
        for name in ("dim", "heads", "activation", "pre_norm", "norm_epsilon", "dropout"):
            settings[name] = getattr(self, name)
        self.block = [Block(**settings) for _ in range(self.layers)]

    @nn.nowrap
    def embed(self, tokens: Int[ArrayLike, "B T"], position_ids: Any = None) -> States:
        """:meta private:"""
        rows = self.position_rows(tokens, position_ids)
        positions = jnp.take(self.position_table, rows, axis=0, mode="clip")
        return jnp.take(self.token_table, tokens, axis=0) + positions

    @nn.nowrap
    def position_rows(self, tokens: Int[ArrayLike, "B T"], position_ids: Any) -> Any:
        """:meta private:"""
        length = jnp.shape(tokens)[1]
        if position_ids is None and length > self.positions:
            raise ValueError(f"{length} tokens do not fit {self.positions} positions.")
        return jnp.arange(length)[None] if position_ids is None else position_ids

    @nn.nowrap
    def through_blocks(
        self, x: States, attention_mask: Any, keys: DropoutKeys, only: Any = None
    ) -> list[Array]:
        """The input and each block's output. The last is one row of just the tokens at `only`.

        :meta private:
        """
        attention = SelfAttention(self.causal, self.attention_dropout, self.fused_attention)
        states = [drop_each(fork(keys, self.layers), x, self.dropout)]
        for index in range(self.layers):
            own = fork(keys, index)
            inputs = (states[-1], attention.given(attention_mask, own), own)
            if only is not None and index == self.layers - 1:
                states.append(self.in_block(index, _for_some_tokens, *inputs, only))
            else:
                states.append(self.in_block(index, Block.__call__, *inputs))
        return states

    @nn.nowrap
    def token_logits(self, states: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
        """:meta private:"""
        if self.has_variable("params", OUTPUT):
            return self.get_variable("params", OUTPUT).logits(states)
        return project(states, self.token_table, self.dtype, jnp.float32)

    @nn.nowrap
    def in_block(self, index: int, function: Callable[..., Any], *inputs: Any) -> Any:
        """`function(block, *inputs)`, which is traced once for all the blocks.

        :meta private:
        """
        block = self.block[index]
        if self.is_initializing() or self.is_mutable_collection("intermediates"):
            return function(block, *inputs)
        params: Any = self.get_variable("params", f"block_{index}")
        static = (block.clone(name=None), function, self.remat, parallel.target())
        return _traced_once(static, params, *inputs)

    @nn.nowrap
    def initial_params(self, key: PRNGKeyArray) -> dict[str, Any]:
        """Draws untrained parameters. It can be the `init` of `jaxemb.training.dense`.

        Args:
            key: A random key.

        Returns:
            The dict that `apply` takes as "params".

        Example:
            >>> import jax
            >>> module = jaxemb.GPT(vocab_size=1000, dim=32, layers=1, heads=2)
            >>> jax.eval_shape(module.initial_params, jax.random.key(0))["tokens"].shape
            (1000, 32)
        """
        return dict(self.init(key, jnp.zeros((1, 1), jnp.int32))["params"])

    @nn.nowrap
    def param_shapes(self) -> dict[str, Any]:
        """:meta private:"""
        shapes = jax.eval_shape(self.clone(layers=1).initial_params, jax.random.key(0))
        return shapes | {f"block_{index}": shapes["block_0"] for index in range(self.layers)}

    @nn.nowrap
    def table(self, name: str, rows: int) -> Float[Array, "rows D"]:
        """:meta private:"""
        first = nn.initializers.normal(self.init_scale)
        return self.param(name, first, (rows, self.dim), jnp.float32)

    @nn.nowrap
    def sinusoids(self, key: PRNGKeyArray) -> Float[Array, "positions D"]:
        """Positions start as these, so that attention can find a neighbour from the first.

        :meta private:
        """
        columns = jnp.arange(self.dim, dtype=jnp.float32)[None, :]
        rates = float(4 * self.positions) ** -((columns - columns % 2) / self.dim)
        angles = jnp.arange(self.positions, dtype=jnp.float32)[:, None] * rates
        return self.init_scale * 2**0.5 * jnp.sin(angles + columns % 2 * jnp.pi / 2)


@functools.partial(jax.jit, static_argnums=0)
def _traced_once(static: Any, params: Any, *inputs: Any) -> Any:
    """The target is among what is `static`, since it decides which kernels a block takes."""
    block, function, remat, _ = static
    apply = functools.partial(block.apply, method=function)
    return (jax.checkpoint(apply) if remat else apply)({"params": params}, *inputs)


def _for_some_tokens(
    block: Block, x: States, attention_fn: AttentionFn, keys: DropoutKeys, only: Int[Any, " S"]
) -> Float[Array, "1 S D"]:
    """Attention reads every token, and the rest of the block only these."""
    qkv = block.qkv(block.attention_norm(x) if block.pre_norm else x)
    heads = heads_at(attention_fn(*split_heads(qkv, block.heads)), only[None])
    return block(take_tokens(x, only)[None], lambda *_: heads, None if keys is None else keys[:1])


def gathers_itself(name: str) -> bool:
    """Whether the matrices of this part of the parameters may be given as Shards."""
    return name.startswith("block_")
