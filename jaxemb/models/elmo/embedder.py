"""ELMo as an embedder. Every text starts from blank memories, so that no other can affect it."""

import functools
import heapq
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxemb.batching import power_of_two
from jaxemb.distributed import parallel
from jaxemb.errors import check_string
from jaxemb.inference.embedding import Embedded, Layer, Text, check_pool, given_words, layer_index
from jaxemb.models.elmo.data import END, START, forms_of
from jaxemb.models.elmo.encoder import FILLER, columns_needed
from jaxemb.models.elmo.model import ELMo, Memories
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.trained import Params, Trained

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
        self._module, self._vocabulary = module.clone(dtype=jnp.float32), trained.vocabulary
        self._params = parallel.Spread(trained.params)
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
        vectors = np.zeros(
            (len(words if pool == "word" else texts), *layers, self._module.dim), np.float32
        )
        if words:
            self._add_states(
                vectors,
                owners,
                forms_of(self._module, self._vocabulary, distinct),
                2 + ids,
                lengths,
                index,
            )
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

    def _add_states(
        self,
        vectors: np.ndarray,
        owners: Int[np.ndarray, " words"],
        forms: np.ndarray,
        slots: Int[np.ndarray, " words"],
        lengths: Int[np.ndarray, " texts"],
        layer: int | None,
    ) -> None:
        """Gives each of `vectors` the sum of the states of the words that it owns."""
        most = _CPU_LANES if self._on_cpu else _ACCELERATOR_LANES
        devices, params = self._params.over(np.count_nonzero(lengths) / most)
        positions = _lanes(lengths, most, len(devices))
        # A text lies in one lane, so each device adds up rows of its own. _NO_WORD has a spare one.
        held = [np.unique(owners[own[own != _NO_WORD]]) for own in positions[:, 0]]
        spare = max(map(len, held))
        sum_rows = np.zeros(len(vectors), np.int32)
        for rows in held:
            sum_rows[rows] = np.arange(len(rows))
        sum_rows = np.append(sum_rows[owners], spare)

        module = self._module if layer is None else self._module.clone(layers=layer)
        run = _compiled(module, layer is None, devices)
        tokens = parallel.replicate(self._encode(forms, params, devices), devices)
        shape = (power_of_two(spare + 1, _FEWEST_ROWS), *vectors.shape[1:-1], module.dim // 2)
        blank = (np.zeros((2, *shape), np.float32), module.blank_memories(positions.shape[2]))
        sums, memories = parallel.one_for_each(blank, devices)
        openings = np.array([START, END])[:, None, None]
        for steps in np.split(positions, positions.shape[3] // _STEPS, axis=3):
            resets = steps == _NO_WORD
            inputs = run.take(tokens, np.where(resets, openings, slots[steps]))
            states, memories = run.read(params, inputs, resets, memories)
            sums = run.add(sums, sum_rows[steps], states)
        for rows, own in zip(held, np.asarray(sums), strict=True):
            vectors[rows] = np.concatenate(own[:, : len(rows)], axis=-1)

    def _encode(
        self, forms: Int[np.ndarray, "N ..."], params: Params, devices: tuple[Any, ...]
    ) -> Float[np.ndarray, "rows D"]:
        """Words of like length go together, so that the CNN reads little filler."""
        each = _CPU_WORDS if self._on_cpu else _ACCELERATOR_WORDS
        each = _FEW * _FEW if len(forms) <= _FEW * _FEW else each
        size, encode = each * len(devices), _encoder(self._module, devices)
        order = (forms != FILLER).reshape(len(forms), -1).sum(axis=1).argsort()
        blocks = [self._block(forms[order[n : n + size]], size) for n in range(0, len(forms), size)]
        found = [encode(params, block.reshape(-1, each, *block.shape[1:])) for block in blocks]
        rows = np.resize(order.argsort(), power_of_two(len(forms), _FEWEST_ROWS))
        return np.concatenate(found).reshape(-1, found[0].shape[-1])[rows]

    def _block(self, forms: Int[np.ndarray, "N ..."], size: int) -> Int[np.ndarray, "size ..."]:
        forms = np.resize(forms, (size, *forms.shape[1:]))
        if forms.ndim == 1:
            return forms
        needed = columns_needed(forms, max(self._module.filters)[0])
        columns = min(power_of_two(needed, 2 * _FEW), self._module.word_length)
        return np.pad(forms[:, :needed], ((0, 0), (0, columns - needed)), constant_values=FILLER)


def _lanes(
    lengths: Int[np.ndarray, " texts"], most: int, devices: int
) -> Int[np.ndarray, "devices 2 B T"]:
    """Lays the texts end to end in lanes of about equal length, each after one _NO_WORD.

    For each device and direction, it gives the words' positions among all the texts' words.
    """
    sizes = np.where(lengths > 0, lengths + 1, 0)
    busy = min(most, max(1, int(sizes.sum() // sizes.max()) // devices))
    each = 1 if busy == 1 else _FEW if busy < 2 * _FEW else power_of_two(busy + 1) // 2
    count = each * devices
    filled, starts = [(0, lane) for lane in range(count)], np.zeros((len(sizes), 2), np.int64)
    for text in np.argsort(-sizes, kind="stable").tolist():
        column, lane = starts[text] = filled[0]
        heapq.heapreplace(filled, (column + int(sizes[text]), lane))
    columns, lanes = starts.repeat(lengths, axis=0).T
    words, last = np.arange(lengths.sum()), (lengths - 1).repeat(lengths)
    within = words - (lengths.cumsum() - lengths).repeat(lengths)
    positions = np.full((2, count, -(-max(filled)[0] // _STEPS) * _STEPS), _NO_WORD)
    positions[0, lanes, columns + 1 + within] = positions[1, lanes, columns + 1 + last - within] = (
        words
    )
    return positions.reshape(2, devices, each, -1).swapaxes(0, 1)


class _Compiled(NamedTuple):
    """`take` and `add` are apart, so that a new number of rows does not compile `read` again."""

    take: Any
    read: Any
    add: Any


@functools.lru_cache(maxsize=16)
def _compiled(module: ELMo, every: bool, devices: tuple[Any, ...]) -> _Compiled:
    @parallel.full_precision()
    def read(
        params: Params, inputs: Array, resets: Array, memories: Memories
    ) -> tuple[Array, Memories]:
        found: Any = module.apply({"params": params}, inputs, resets, memories, method="read")
        outputs, after = found
        states = jnp.stack(outputs, axis=3) if every else outputs[-1]
        return states, jax.tree.map(lambda steps: steps[:, :, -1], after)

    return _Compiled(
        parallel.on_each(_take, devices, in_axes=(None, 0)),
        parallel.on_each(read, devices, in_axes=(None, 0, 0, 0)),
        parallel.on_each(_add, devices, donate_argnums=0),
    )


def _take(tokens: Array, slots: Array) -> Array:
    return tokens[slots]


def _add(sums: Array, rows: Array, states: Array) -> Array:
    return sums.at[np.arange(2)[:, None, None], rows].add(states)


@functools.lru_cache(maxsize=16)
def _encoder(module: ELMo, devices: tuple[Any, ...]) -> Any:
    @parallel.full_precision()
    def encode(params: Params, forms: Array) -> Any:
        return module.apply({"params": params}, forms, method="encode")

    return parallel.on_each(encode, devices, in_axes=(None, 0))
