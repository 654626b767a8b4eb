"""ELMo as an embedder: the distinct words are encoded once, and the LSTMs read packed rows.

Their state is reset before each text, so that no other can affect it.
"""

import functools
import heapq
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxemb.batching import power_of_two, round_up
from jaxemb.distributed import parallel
from jaxemb.errors import check_string
from jaxemb.inference.alignment import Text, given_words
from jaxemb.inference.embedding import Embedded, Layer, check_pool, layer_index
from jaxemb.models.elmo.data import END, START, forms_of
from jaxemb.models.elmo.encoder import FILLER, columns_needed
from jaxemb.models.elmo.model import ELMo, Memories
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.trained import Params, Trained

_CPU_ROWS, _ACCELERATOR_ROWS = 64, 512
_STEPS = 16  # In one call.
_CPU_WORDS, _ACCELERATOR_WORDS = 256, 4096  # For the encoder at once.
_FEW = 8
_SMALLEST_TABLE = 256  # Of encoded words, or of sums.
_NO_WORD = -1

log = logging.getLogger(__name__)


class ELMoEmbedder:
    """A text is the mean of its words."""

    def __init__(self, module: ELMo, trained: Trained[Any], words: str | None) -> None:
        """`words` names the tokenizer that cuts the text. The model's own still sets the case."""
        self._module, self._vocabulary = module.clone(dtype=jnp.float32), trained.vocabulary
        self._params = parallel.Spread(trained.params)
        self._tokenizer = get_tokenizer(words) if words else trained.vocabulary.tokenizer_of_text
        self._on_cpu = jax.default_backend() == "cpu"

    def split(self, text: str) -> list[str]:
        return self._tokenizer.split(text)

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
        count = len(words if pool == "word" else texts)
        layers = (self._module.layers + 1,) if index is None else ()
        vectors = np.zeros((count, *layers, self._module.dim), np.float32)
        if words:
            forms = forms_of(self._module, self._vocabulary, distinct)  # START and END come first.
            self._add_states(vectors, owners, forms, 2 + ids, lengths, index)
        if pool != "word":
            np.divide(vectors.T, np.maximum(lengths, 1).astype(np.float32), out=vectors.T)
        known = np.fromiter(map(self._knows, distinct), bool)
        return Embedded(vectors, words, lengths, known[ids])

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        if (unknown := int((~known).sum())) > len(known) / 4:
            fault = "have characters that the model was not trained on"
            if self._module.encoder == "words":
                fault = "are outside the vocabulary, and were read as <unk>"
            advice = "Check that the text's language, case and --tokenizer suit the model."
            log.warning("%d of %d words %s. %s", unknown, len(known), fault, advice)

    def _knows(self, word: str) -> bool:
        if self._module.encoder == "words":
            return word in self._vocabulary.ids
        learnt = self._vocabulary.bytes_seen
        return learnt is None or learnt.issuperset(word.encode())

    def _add_states(
        self,
        vectors: np.ndarray,
        owners: Int[np.ndarray, " words"],
        forms: np.ndarray,
        ids: Int[np.ndarray, " words"],
        lengths: Int[np.ndarray, " texts"],
        layer: int | None,
    ) -> None:
        """Gives each of `vectors` the sum of the states of the words that it owns."""
        most = _CPU_ROWS if self._on_cpu else _ACCELERATOR_ROWS
        devices, params = self._params.over(np.count_nonzero(lengths) / most)
        positions = _pack(lengths, most, len(devices))
        # A text lies in one row, so each device has sums of its own. _NO_WORD has a spare one.
        held = [np.unique(owners[own[own != _NO_WORD]]) for own in positions[:, 0]]
        spare = max(map(len, held))
        targets = np.zeros(len(vectors), np.int32)
        for indices in held:
            targets[indices] = np.arange(len(indices))
        targets = np.append(targets[owners], spare)

        module = self._module if layer is None else self._module.clone(layers=layer)
        take, read, add = _compiled(module, layer is None, devices)
        tokens = parallel.replicate(self._encode(forms, params, devices), devices)
        shape = (power_of_two(spare + 1, _SMALLEST_TABLE), *vectors.shape[1:-1], module.dim // 2)
        blank = (np.zeros((2, *shape), np.float32), module.blank_memories(positions.shape[2]))
        sums, memories = parallel.one_for_each(blank, devices)
        markers = np.array([START, END])[:, None, None]
        for steps in np.split(positions, positions.shape[3] // _STEPS, axis=3):
            resets = steps == _NO_WORD
            inputs = take(tokens, np.where(resets, markers, ids[steps]))
            states, memories = read(params, inputs, resets, memories)
            sums = add(sums, targets[steps], states)
        for indices, own in zip(held, np.asarray(sums), strict=True):
            vectors[indices] = np.concatenate(own[:, : len(indices)], axis=-1)

    def _encode(
        self, forms: Int[np.ndarray, "N ..."], params: Params, devices: tuple[Any, ...]
    ) -> Float[np.ndarray, "rows D"]:
        """Words of like length go together, so that the CNN reads little padding."""
        each = _CPU_WORDS if self._on_cpu else _ACCELERATOR_WORDS
        each = _FEW * _FEW if len(forms) <= _FEW * _FEW else each
        size, encode = each * len(devices), _encoder(self._module, devices)
        order = (forms != FILLER).reshape(len(forms), -1).sum(axis=1).argsort()
        blocks = [self._block(forms[order[n : n + size]], size) for n in range(0, len(forms), size)]
        found = [encode(params, block.reshape(-1, each, *block.shape[1:])) for block in blocks]
        rows = np.resize(order.argsort(), power_of_two(len(forms), _SMALLEST_TABLE))
        return np.concatenate(found).reshape(-1, found[0].shape[-1])[rows]

    def _block(self, forms: Int[np.ndarray, "N ..."], size: int) -> Int[np.ndarray, "size ..."]:
        forms = np.resize(forms, (size, *forms.shape[1:]))
        if forms.ndim == 1:
            return forms
        needed = columns_needed(forms, max(self._module.filters)[0])
        columns = min(power_of_two(needed, 2 * _FEW), self._module.word_length)
        return np.pad(forms[:, :needed], ((0, 0), (0, columns - needed)), constant_values=FILLER)


def _pack(
    lengths: Int[np.ndarray, " texts"], most: int, devices: int
) -> Int[np.ndarray, "devices 2 B T"]:
    """Packs the texts into rows of about equal length, each after one _NO_WORD.

    For each device and direction, it gives the words' positions among all the texts' words.
    """
    sizes = np.where(lengths > 0, lengths + 1, 0)
    busy = min(most, max(1, int(sizes.sum() // sizes.max()) // devices))
    each = 1 if busy == 1 else _FEW if busy < 2 * _FEW else power_of_two(busy + 1) // 2
    count = each * devices
    filled, starts = [(0, row) for row in range(count)], np.zeros((len(sizes), 2), np.int64)
    for text in np.argsort(-sizes, kind="stable").tolist():
        column, row = starts[text] = filled[0]
        heapq.heapreplace(filled, (column + int(sizes[text]), row))
    columns, rows = starts.repeat(lengths, axis=0).T
    words, last = np.arange(lengths.sum()), (lengths - 1).repeat(lengths)
    within = words - (lengths.cumsum() - lengths).repeat(lengths)
    positions = np.full((2, count, round_up(max(filled)[0], _STEPS)), _NO_WORD)
    positions[0, rows, columns + 1 + within] = words
    positions[1, rows, columns + 1 + last - within] = words
    return positions.reshape(2, devices, each, -1).swapaxes(0, 1)


@functools.lru_cache(maxsize=16)
def _compiled(module: ELMo, all_layers: bool, devices: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """Taking and adding are apart, so that a new size of table does not compile `read` again."""

    @parallel.full_precision()
    def read(
        params: Params, inputs: Array, resets: Array, memories: Memories
    ) -> tuple[Array, Memories]:
        found: Any = module.apply({"params": params}, inputs, resets, memories, method="read")
        outputs, after = found
        states = jnp.stack(outputs, axis=3) if all_layers else outputs[-1]
        return states, jax.tree.map(lambda steps: steps[:, :, -1], after)

    return (
        parallel.on_each(_take, devices, in_axes=(None, 0)),
        parallel.on_each(read, devices, in_axes=(None, 0, 0, 0)),
        parallel.on_each(_add, devices, donate_argnums=0),
    )


def _take(tokens: Array, ids: Array) -> Array:
    return tokens[ids]


def _add(sums: Array, targets: Array, states: Array) -> Array:
    return sums.at[np.arange(2)[:, None, None], targets].add(states)


@functools.lru_cache(maxsize=16)
def _encoder(module: ELMo, devices: tuple[Any, ...]) -> Any:
    @parallel.full_precision()
    def encode(params: Params, forms: Array) -> Any:
        return module.apply({"params": params}, forms, method="encode")

    return parallel.on_each(encode, devices, in_axes=(None, 0))
