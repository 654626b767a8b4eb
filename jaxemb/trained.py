"""A model with its weights, whatever it was read from."""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemb.config import Config
from jaxemb.errors import JaxembError, excerpt
from jaxemb.task import Task
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.vectors.table import Ngrams, VectorTable

if TYPE_CHECKING:
    from jaxemb.tokenizers.subwords import Subwords

Params = dict[str, Any]

# The two names that every model accepts, and what a model may call each.
_ROLES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Prompts(NamedTuple):
    """What a model expects before a text, by name. `default` is the name for when none is given."""

    texts: Mapping[str, str] = {}
    default: str = ""

    def text(self, name: str | None = None) -> str:
        if name is None:
            return self.texts.get(self.default, "")
        if not isinstance(name, str) or name not in {*_ROLES, *self.texts}:
            names = ", ".join(map(excerpt, _ROLES | dict.fromkeys(self.texts, ())))
            raise JaxembError(
                f"The model has no prompt named {excerpt(str(name))}. --prompt takes {names}. "
                "Put any other before the texts yourself."
            )
        return next(filter(None, map(self.texts.get, _ROLES.get(name, [name]))), "")


class SentencePooling(NamedTuple):
    """How a model of sentence-transformers makes a text's vector, and the files that say so.

    `pool` takes the states, and the number of those at the start to leave out.
    """

    name: str
    max_tokens: int
    dim: int
    pool: Callable[[Float[np.ndarray, "T D"], int], Float[np.ndarray, " dim"]]
    files: Mapping[str, bytes]
    prompts: Prompts = Prompts()
    pools_prompt: bool = True
    truncation_side: str = "right"
    framed: bool = True  # Whether a text gets its [CLS] and [SEP].
    finish: Callable[[Any], Any] = lambda vectors: vectors  # The part of `pool` after its modes.


class StaticModel(NamedTuple):
    """How model2vec or a StaticEmbedding makes a text's vector: the mean of its tokens' rows."""

    subwords: "Subwords"
    vectors: Float[np.ndarray, "V D"]  # By id.
    normalizes: bool = False
    skips_unknown: bool = False
    max_tokens: int | None = None
    max_characters: int | None = None
    truncation_side: str = "right"
    dim: int | None = None  # The columns to keep, after normalising.
    prompts: Prompts = Prompts()


class Head(NamedTuple):
    """What a task adds to a model. A run that split its file has the checksums of its texts."""

    task: Task
    params: Params
    trained_on: np.ndarray | None = None


class Trained(NamedTuple, Generic[Config]):
    """What a run or a published model holds. `counts` is a run's file of co-occurrences."""

    config: Config
    params: Params
    vocabulary: Vocabulary
    counts: Path | None = None
    pooling: SentencePooling | None = None
    head: Head | None = None
    ngrams: Ngrams | None = None  # Those of a table that is put to a task.


class Parent(NamedTuple):
    """What --init names: its words' vectors, and its weights if it is the same kind of model."""

    table: VectorTable
    trained: Trained[Any] | None

    @property
    def params(self) -> Params:
        return self.trained.params if self.trained else {}


def checksum(words: list[str], arrays: Any) -> str:
    """Tells one model from another. A large one would take seconds to hash."""
    import jax

    value = zlib.crc32(json.dumps(words).encode())
    for leaf in jax.tree.leaves(arrays):
        value = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"


def count_parameters(params: Any) -> int:
    import jax

    return sum(leaf.size for leaf in jax.tree.leaves(params))
