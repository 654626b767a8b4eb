"""ELMo as an embedder. Every text starts from blank memories, so that no other can affect it."""

import functools
import heapq
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxemb.batching import power_of_two
from jaxemb.contracts import Params, Trained
from jaxemb.embedding.pooling import Embedded, Layer, Text, check_pool, given_words, layer_index
from jaxemb.errors import check_string
from jaxemb.models.elmo.characters import FILLER, columns_needed
from jaxemb.models.elmo.data import END, START, forms_of
from jaxemb.models.elmo.model import ELMo, Memories
from jaxemb.parallel import full_precision
from jaxemb.text.tokenizers import get_tokenizer

_CPU_LANES, _ACCELERATOR_LANES = 64, 512
_STEPS = 16  # In one call.
_CPU_WORDS, _ACCELERATOR_WORDS = 256, 4096  # For the encoder at once.
_FEW = 8
_FEWEST_ROWS = 256
_NO_WORD = -1

log = logging.getLogger(__name__)


class ELMoEmbedder:
    """A text is the mean of its words."""

    def __init__(self, module: ELMo, trained: Trained[Any], words: str | None) -> None:
        """`words` names the tokenizer that cuts the text. The model's own still sets the case."""
        self._module, self._params, self._vocabulary = module, trained.params, trained.vocabulary
        self._split = (get_tokenizer(words) if words else trained.vocabulary.tokenizer).split
        self._on_cpu = jax.default_backend() == "cpu"

    def split(self, text: str) -> list[str]:
        return self._split(text)

    def __call__(self, texts: Sequence[Text], pool: str | None, layer: Layer) -> Embedded:
        check_pool(pool, has_cls=False)
        index = layer_index(layer, self._module.layers + 1)
        split = [self.split(text) if isinstance(text, str) else given_words(text) for text in texts]
        words, lengths = [w for text in split for w in text], np.fromiter(map(len, split), np.int64)
        check_string("".join(words), "A text")
        numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
        ids = np.fromiter(map(numbers.__getitem__, words), np.int64)
        distinct = list(map(self._vocabulary.tokenizer.normalize, numbers))

        owners = np.arange(len(words)) if pool == "word" else np.arange(len(texts)).repeat(lengths)
        layers = (self._module.layers + 1,) if index is None else ()
        rows, width = len(words if pool == "word" else texts), self._module.dim // 2
        sums: Any = np.zeros((2, power_of_two(rows + 1, _FEWEST_ROWS), *layers, width), np.float32)
        if words:
            tokens = self._encode(forms_of(self._module, self._vocabulary, distinct))
            owners = np.append(owners, rows)  # _NO_WORD picks this spare row.
            for places, states in self._states(tokens, 2 + ids, lengths, index):
                sums = _add(sums, owners[places], states)
        vectors = np.concatenate(np.asarray(sums)[:, :rows], axis=-1)
        if pool != "word":
            vectors = (vectors.T / np.maximum(lengths, 1).astype(np.float32)).T
        known = np.fromiter(map(self._knows, distinct), bool)
        return Embedded(vectors, words, lengths, known[ids])

    def _knows(self, word: str) -> bool:
        if self._module.encoder == "words":
            return word in self._vocabulary.ids
        learnt = self._vocabulary.bytes_seen
        return learnt is None or learnt.issuperset(word.encode())

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        if (unknown := int((~known).sum())) > len(known) / 4:
            fault = "have characters that the model was not trained on"
            if self._module.encoder == "words":
                fault = "are outside the vocabulary, and were read as <unk>"
            advice = "Check that the text's language, case and --tokenizer suit the model."
            log.warning("%d of %d words %s. %s", unknown, len(known), fault, advice)

    def _encode(self, forms: Int[np.ndarray, "N ..."]) -> Float[Array, "rows D"]:
        """Words of like length go together, so that the CNN reads little filler."""
        size = _CPU_WORDS if self._on_cpu else _ACCELERATOR_WORDS
        size = _FEW * _FEW if len(forms) <= _FEW * _FEW else size
        order = (forms != FILLER).reshape(len(forms), -1).sum(axis=1).argsort()
        blocks = [self._block(forms[order[n : n + size]], size) for n in range(0, len(forms), size)]
        found = [_encode(self._module, self._params, block) for block in blocks]
        rows = np.resize(order.argsort(), power_of_two(len(forms), _FEWEST_ROWS))
        return jax.device_put(np.concatenate(found)[rows])

    def _block(self, forms: Int[np.ndarray, "N ..."], size: int) -> Int[np.ndarray, "size ..."]:
        forms = np.resize(forms, (size, *forms.shape[1:]))
        if forms.ndim == 1:
            return forms
        needed = columns_needed(forms, max(self._module.filters)[0])
        columns = min(power_of_two(needed, 2 * _FEW), self._module.word_length)
        return np.pad(forms[:, :needed], ((0, 0), (0, columns - needed)), constant_values=FILLER)

    def _states(
        self, tokens: Array, slots: np.ndarray, lengths: np.ndarray, layer: int | None
    ) -> Iterator[tuple[np.ndarray, Array]]:
        """Yields which word each direction read at each step, and its states there."""
        places = _lanes(lengths, _CPU_LANES if self._on_cpu else _ACCELERATOR_LANES)
        module = self._module if layer is None else self._module.clone(layers=layer)
        memories = module.blank_memories(places.shape[1])
        openings = np.array([START, END])[:, None, None]
        for steps in np.split(places, places.shape[2] // _STEPS, axis=2):
            inputs = _take(tokens, np.where(resets := steps == _NO_WORD, openings, slots[steps]))
            states, memories = _read(module, layer is None, self._params, inputs, resets, memories)
            yield steps, states


def _lanes(lengths: Int[np.ndarray, " texts"], most: int) -> Int[np.ndarray, "2 B T"]:
    """Lays the texts end to end in lanes of about equal length, each after one _NO_WORD.

    For each direction, it gives the words' places among all the texts' words.
    """
    sizes = np.where(lengths > 0, lengths + 1, 0)
    busy = min(most, max(1, int(sizes.sum() // sizes.max())))
    count = 1 if busy == 1 else _FEW if busy < 2 * _FEW else power_of_two(busy + 1) // 2
    filled, seats = [(0, lane) for lane in range(count)], np.zeros((len(sizes), 2), np.int64)
    for text in np.argsort(-sizes, kind="stable").tolist():
        column, lane = seats[text] = filled[0]
        heapq.heapreplace(filled, (column + int(sizes[text]), lane))
    columns, lanes = seats.repeat(lengths, axis=0).T
    words, last = np.arange(lengths.sum()), (lengths - 1).repeat(lengths)
    within = words - (lengths.cumsum() - lengths).repeat(lengths)
    places = np.full((2, count, -(-max(filled)[0] // _STEPS) * _STEPS), _NO_WORD)
    places[0, lanes, columns + 1 + within] = places[1, lanes, columns + 1 + last - within] = words
    return places


# These two are apart from `_read`, so that a new number of rows does not compile the LSTMs again.
@jax.jit
def _take(tokens: Array, slots: np.ndarray) -> Array:
    return tokens[slots]


@functools.partial(jax.jit, donate_argnums=0)
def _add(sums: Array, rows: np.ndarray, states: Array) -> Array:
    return sums.at[np.arange(2)[:, None, None], rows].add(states)


@functools.partial(jax.jit, static_argnums=0)
@full_precision()
def _encode(module: ELMo, params: Params, forms: Array) -> Any:
    return module.apply({"params": params}, forms, method="encode")


@functools.partial(jax.jit, static_argnums=(0, 1))
@full_precision()
def _read(
    module: ELMo, every: bool, params: Params, inputs: Array, resets: Array, memories: Memories
) -> tuple[Array, Memories]:
    found: Any = module.apply({"params": params}, inputs, resets, memories, method="read")
    outputs, after = found
    states = jnp.stack(outputs, axis=3) if every else outputs[-1]
    return states, jax.tree.map(lambda steps: steps[:, :, -1], after)
