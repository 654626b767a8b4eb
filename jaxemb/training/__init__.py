"""Learners, and the loop that fits them. With `jaxemb.data`, this is the training kit."""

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
