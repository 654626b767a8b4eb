"""GloVe as a Flax module."""

from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxemb.models.glove.objective import glove_loss
from jaxemb.nn.building import module_from


class Parts(NamedTuple):
    """w, b, w~ and b~. They share a row, so that one read from memory fetches all four."""

    word: Any
    word_bias: Any
    context: Any
    context_bias: Any

    @classmethod
    def of(cls, rows: Any) -> "Parts":
        dim = rows.shape[-1] // 2 - 1
        return cls(rows[..., :dim], rows[..., dim], rows[..., dim + 1 : -1], rows[..., -1])

    def loss(self, other: "Parts", count: Array, *, x_max: float, alpha: float) -> Array:
        """`glove_loss` with these as the words and `other` as their contexts."""
        pair = (self.word, other.context, self.word_bias, other.context_bias)
        return glove_loss(*pair, count, x_max=x_max, alpha=alpha)


class GloVe(nn.Module, kw_only=True):
    """GloVe's vectors and biases (Pennington et al. 2014), in one table `rows` [V, 2 (D + 1)].

    A word's row has its vector and bias as a word, and then those as a context.

    Attributes:
        vocab_size: The number of words V.
        dim: The length D of a vector.
        x_max: The count from which a pair has its full weight in the loss.
        alpha: The exponent of the weight below that count.
        output: "sum" for a word's two vectors added up, or "word" for the first alone.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> module = jaxemb.GloVe(vocab_size=1000, dim=32)
        >>> module.init(jax.random.key(0), jnp.array([4, 8]))["params"]["rows"].shape
        (1000, 66)
    """

    vocab_size: int
    dim: int = 100
    x_max: float = 100.0
    alpha: float = 0.75
    output: str = "sum"

    @classmethod
    def from_config(cls, config: Any, vocab_size: int) -> Self:
        """Makes the module that `train` would make.

        Args:
            config: A `GloVeConfig`.
            vocab_size: The number of words.

        Returns:
            The module.

        Example:
            >>> jaxemb.GloVe.from_config(jaxemb.GloVeConfig(dim=32), vocab_size=1000).dim
            32
        """
        return module_from(cls, config, vocab_size=vocab_size)

    def setup(self) -> None:
        def uniform(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
            return (jax.random.uniform(key, shape, jnp.float32) - 0.5) / self.dim

        self.rows = self.param("rows", uniform, (self.vocab_size, 2 * (self.dim + 1)))

    def __call__(self, ids: Int[ArrayLike, "*B"]) -> Float[Array, "*B D"]:
        """Looks up the vectors of words, as `output` has them.

        Args:
            ids: The words' ids, in any shape.

        Returns:
            Their vectors [..., D].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module, ids = jaxemb.GloVe(vocab_size=1000, dim=32), jnp.array([4, 8])
            >>> module.apply(module.init(jax.random.key(0), ids), ids).shape
            (2, 32)
        """
        parts = self.parts(ids)
        return parts.word + parts.context if self.output == "sum" else parts.word

    def parts(self, ids: Int[ArrayLike, "*B"]) -> Parts:
        """Looks up the four parts of words' rows.

        Args:
            ids: The words' ids, in any shape.

        Returns:
            A `Parts` tuple of `word` [..., D], `word_bias` [...], `context` [..., D] and
            `context_bias` [...].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module, ids = jaxemb.GloVe(vocab_size=1000, dim=32), jnp.array([4, 8])
            >>> parts = module.apply(module.init(jax.random.key(0), ids), ids, method="parts")
            >>> parts.context.shape, parts.context_bias.shape
            ((2, 32), (2,))
        """
        return Parts.of(jnp.take(self.rows, ids, axis=0))

    def loss(
        self, words: Int[Array, "*B"], contexts: Int[Array, "*B"], counts: Float[Array, "*B"]
    ) -> Float[Array, "*B"]:
        """Gives each pair's `glove_loss`. Its gradient is as large as the table.

        Args:
            words: The words' ids [B].
            contexts: Their contexts' ids [B].
            counts: How often each pair co-occurs [B].

        Returns:
            The losses [B].

        Example:
            >>> import jax, jax.numpy as jnp
            >>> module = jaxemb.GloVe(vocab_size=1000, dim=32)
            >>> words, contexts = jnp.array([4, 8]), jnp.array([15, 16])
            >>> variables, counts = module.init(jax.random.key(0), words), jnp.array([250.0, 3.0])
            >>> module.apply(variables, words, contexts, counts, method="loss").shape
            (2,)
        """
        others = self.parts(contexts)
        return self.parts(words).loss(others, counts, x_max=self.x_max, alpha=self.alpha)
