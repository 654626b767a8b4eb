"""Learners, and the loop that fits them. With `jaxemb.data`, this is the training kit.

`dense` makes a learner of any loss and optax optimiser, and `sparse` makes one for embedding
tables. `fit` runs either, with several devices, checkpoints and logs.

Example:
    >>> import jax.numpy as jnp, optax
    >>> def loss(params, batch, key):
    ...     return ((batch - params["mean"]) ** 2).sum(), len(batch)
    >>> learner = jaxemb.training.dense(lambda key: {"mean": jnp.zeros(())}, loss, optax.sgd(0.5))
    >>> state = jaxemb.training.fit(learner, lambda step: jnp.array([2.0, 4.0]), steps=2)
    >>> float(state.params["mean"])
    3.0
"""

from typing import TYPE_CHECKING

from jaxemb.lazy import exports

if TYPE_CHECKING:
    from jaxemb.training.config import DenseConfig
    from jaxemb.training.dense_learner import Keys, dense, dense_adamw
    from jaxemb.training.fitting import TrainState, fit
    from jaxemb.training.learner import Job, Learner
    from jaxemb.training.rules import adagrad, rowwise_adagrad, sgd
    from jaxemb.training.sparse_learner import RowProblem, sparse
    from jaxemb.training.validation import Scorer, Validation

__getattr__, __dir__, __all__ = exports(__name__)
