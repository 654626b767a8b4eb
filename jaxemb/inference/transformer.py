"""What any transformer answers: embeddings, by windows in packed rows, and attention weights."""

import copy
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxemb.batching import one_behind
from jaxemb.distributed import parallel
from jaxemb.errors import JaxembError, check_string, plural
from jaxemb.inference.alignment import Text, locate_words, tokens_of_words, windows
from jaxemb.inference.embedding import CONTEXT_PREFIX, Embedded, Layer, check_pool, layer_index
from jaxemb.inference.packing import Batch, pack
from jaxemb.nn.attention import attend, split_heads
from jaxemb.nn.transformer import Transformer
from jaxemb.progress import Meter
from jaxemb.tokenizers.words import get_tokenizer
from jaxemb.trained import Params, Prompts, SentencePooling, Trained

_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16_384  # In a batch.
_LONGEST_SUM = 384

log = logging.getLogger(__name__)


class Attention(NamedTuple):
    """`weights[layer, head, i, j]` is the share of token i's attention that token j gets."""

    tokens: list[str]
    weights: Float[np.ndarray, "L H T T"]


class Filler(NamedTuple):
    """A token for a mask, and its probability."""

    token: str
    score: float


class TransformerEmbedder:
    """A word is the mean of its tokens, and a text the mean of all, [CLS] and [SEP] included."""

    def __init__(self, module: Transformer, trained: Trained[Any], words: str | None) -> None:
        """`words` names the tokenizer that says what a word is. The model reads its own tokens."""
        if module.pre_norm and jax.default_backend() == "cpu":
            # GPT-2's states reach 3,000, where XLA's long sums round several times as much as
            # PyTorch's.
            module = module.clone(longest_sum=_LONGEST_SUM)
        self._module, self._pooling = module, trained.pooling
        self._params = parallel.Spread(trained.params)
        self._subwords, self._words = trained.vocabulary.subwords, get_tokenizer(words or "words")
        frame = ([], []) if self._pooling and not self._pooling.framed else self._subwords.frame
        self._before, self._after = (np.array(ids, np.int32) for ids in frame)
        self._prompts = self._pooling.prompts if self._pooling else Prompts()
        self._asked: str | None = None

    def prompted(self, name: str) -> Self:
        """The same, with the prompt of that name before each text."""
        made = copy.copy(self)
        made._asked = self._prompts.text(name)
        return made

    def split(self, text: str) -> list[str]:
        return self._words.split(text)

    def __call__(self, texts: Sequence[Text], pool: str | None, layer: Layer) -> Embedded:
        check_pool(pool, has_cls=not self._module.causal)
        index = layer_index(layer, self._module.layers + 1)
        located = [locate_words(text, self._words) for text in texts]
        pieces = self._subwords.pieces([text.text for text in located])
        ids = [found.ids for found in pieces]
        ranges = [tokens_of_words(t.spans, p.spans) for t, p in zip(located, pieces, strict=True)]

        pooling, cut = self._pooling, 0
        if pooling and pool in (None, pooling.name) and index == self._module.layers:
            vectors, cut = self._as_published([text.text for text in located], ids, pooling)
        elif self._asked:
            raise JaxembError(
                "--prompt needs the model's own pooling. Leave out --pool and --layer."
            )
        elif pool == "word":
            vectors = self._of_words(ids, ranges, index)
        else:
            vectors = self._of_texts(ids, index, cls=pool == "cls")
        words = [word for text in located for word in text.words]
        lengths = np.array([len(text.words) for text in located], np.int64)
        known = np.concatenate([np.zeros(0, bool), *map(self._known, ids, ranges)])
        return Embedded(vectors, words, lengths, known, cut)

    def token_vectors(self, layer: int) -> Float[np.ndarray, "V D"]:
        """Each token as a text by itself. Only a sentence model's special tokens have a part."""
        index = layer_index(layer, self._module.layers + 1)
        before = self._subwords.ids([CONTEXT_PREFIX.strip(" ")])[0] if self._module.causal else []
        own, size = len(self._before) + len(before), len(self._subwords)
        kept = slice(None) if self._pooling and not before else slice(own, own + 1)
        vectors, bodies = (
            self._zeros(size, index),
            [np.array([*before, n], np.int32) for n in range(size)],
        )
        with Meter("embedding", total=size) as meter:
            for done, (token, states) in enumerate(self._states(bodies, index), 1):
                vectors[token] = states[kept].mean(axis=0)
                meter.update(done, f"{done:,} tokens")
        return vectors

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        self._subwords.warn_if_much_is_unknown(int((~known).sum()), len(known))
        if cut and self._pooling:
            limit = self._pooling.max_tokens
            log.warning(
                "Truncated %s to the model's limit of %d tokens.", plural(cut, "text"), limit
            )

    def _known(self, ids: np.ndarray, ranges: np.ndarray) -> Bool[np.ndarray, " W"]:
        unknown_before = np.append(0, np.cumsum(ids == self._subwords.unknown_id))
        first, stop = ranges.T
        return (first < stop) & (unknown_before[first] == unknown_before[stop])

    def _as_published(
        self, texts: list[str], ids: list[np.ndarray], pooling: SentencePooling
    ) -> tuple[np.ndarray, int]:
        """As sentence-transformers does, which cuts long texts. Also how many were cut."""
        room, skipped = self._room(pooling.max_tokens), 0
        if prompt := self._prompts.text() if self._asked is None else self._asked:
            prompted = self._subwords.ids([prompt + text for text in texts])
            ids = [np.array(one, np.int32) for one in prompted]
            if not pooling.pools_prompt:
                skipped = len(self._before) + len(self._subwords.ids([prompt])[0])
        kept = slice(room) if pooling.truncation_side == "right" else slice(-room, None)
        vectors = np.zeros((len(ids), pooling.dim), np.float32)
        for text, states in self._states([one[kept] for one in ids], self._module.layers):
            vectors[text] = pooling.pool(states, skipped)
        return vectors, sum(len(one) > room for one in ids)

    def _of_words(
        self, texts: list[np.ndarray], ranges: list[np.ndarray], layer: int | None
    ) -> np.ndarray:
        offsets = np.cumsum([0, *map(len, ranges)])
        vectors = self._zeros(offsets[-1], layer)
        for text, window, states in self._windowed(texts, layer):
            (first, stop), used = ranges[text].T, window.used
            words = slice(stop.searchsorted(used.start, "right"), first.searchsorted(used.stop))
            # Each word's sum is the difference of two running sums.
            running = np.cumsum(states, axis=0, dtype=np.float64)
            running = np.concatenate([np.zeros_like(running[:1]), running])
            edges = ranges[text][words].clip(used.start, used.stop)
            low, high = (edges - window.read.start + len(self._before)).T
            sizes = np.maximum(stop - first, 1)[words].reshape(-1, *[1] * (states.ndim - 1))
            vectors[offsets[text] :][words] += (running[high] - running[low]) / sizes
        return vectors

    def _of_texts(self, texts: list[np.ndarray], layer: int | None, *, cls: bool) -> np.ndarray:
        """A long text has one [CLS] and one [SEP] in its mean, and for `cls` each window's."""
        vectors, counts = self._zeros(len(texts), layer), np.zeros(len(texts), np.float32)
        for text, (read, used), states in self._windowed(texts, layer):
            shift = len(self._before) - read.start
            low = 0 if used.start == 0 else used.start + shift
            high = None if used.stop == len(texts[text]) else used.stop + shift
            counted = states[:1] if cls else states[low:high]
            vectors[text] += counted.sum(axis=0)
            counts[text] += len(counted)
        return (vectors.T / np.maximum(counts, 1)).T

    def _zeros(self, rows: int, layer: int | None) -> np.ndarray:
        layers = (self._module.layers + 1,) if layer is None else ()
        return np.zeros((rows, *layers, self._module.dim), np.float32)

    def _room(self, positions: int) -> int:
        return max(1, positions - len(self._before) - len(self._after))

    def _windowed(self, texts: list[np.ndarray], layer: int | None) -> Iterator[Any]:
        """Yields a text's number, one of its windows, and that window's states."""
        room, causal = self._room(self._module.positions), self._module.causal
        each = (windows(len(ids), room, causal=causal) for ids in texts)
        cuts = [(text, window) for text, own in enumerate(each) for window in own]
        bodies = [texts[text][window.read.start : window.read.stop] for text, window in cuts]
        return ((*cuts[index], states) for index, states in self._states(bodies, layer))

    def _states(
        self, bodies: list[np.ndarray], layer: int | None
    ) -> Iterator[tuple[int, Float[np.ndarray, "T ..."]]]:
        """Yields, in any order, each sequence's number and its states, special tokens included."""
        numbers = [n for n, ids in enumerate(bodies) if len(ids) or len(self._before)]
        if not numbers:
            return
        framed = [np.concatenate([self._before, bodies[n], self._after]) for n in numbers]
        tokens = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
        devices, params = self._params.over(sum(map(len, framed)) / tokens)
        encode = _encoder(self._module, layer, devices)

        def shard(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(len(devices), -1, rows.shape[1])

        running = (
            (encode(params, jax.tree.map(shard, batch)), segments)
            for batch, segments in pack(framed, tokens, len(devices))
        )
        for found, segments in one_behind(running):
            states = np.asarray(found).reshape(-1, *found.shape[2:])
            yield from ((numbers[index], states[row, columns]) for index, row, columns in segments)


def attention_in(module: Transformer, trained: Trained[Any], text: str) -> Attention:
    check_string(text, "The text")
    subwords = trained.vocabulary.subwords
    (before, after), [body] = subwords.frame, subwords.ids([text])
    if not body or len(ids := before + body + after) > module.positions:
        room = module.positions - len(before + after)
        raise JaxembError(f"The text has {len(body):,} tokens, and may have from 1 to {room}.")

    @parallel.full_precision()
    def weights(params: Params, tokens: Array) -> Array:
        _, kept = module.apply(
            {"params": params},
            tokens[None],
            method="states",
            capture_intermediates=lambda part, method: part.name == "qkv",
        )
        found, shape = [], (1, module.heads, len(ids), len(ids))
        for layer in range(module.layers):
            [qkv] = kept["intermediates"][f"block_{layer}"]["qkv"]["__call__"]
            queries, keys, _ = split_heads(qkv, module.heads)
            # Mixing the rows of the identity gives the weights themselves.
            identity = jnp.broadcast_to(jnp.eye(len(ids), dtype=qkv.dtype), shape)
            bias = params.get("relative_bias")
            found.append(
                attend(queries, keys, identity, causal=module.causal, relative_bias=bias)[0]
            )
        return jnp.stack(found)

    found = jax.jit(weights)(trained.params, np.array(ids, np.int32))
    return Attention([subwords.labels[id_] for id_ in ids], np.asarray(found))


@functools.lru_cache(maxsize=32)
def _encoder(module: Transformer, layer: int | None, devices: tuple[Any, ...]) -> Any:
    @parallel.full_precision()
    def encode(params: Params, batch: Batch) -> Array:
        tokens, segment_ids, position_ids = batch
        states: Any = module.apply(
            {"params": params}, tokens, segment_ids, position_ids=position_ids, method="states"
        )
        return jnp.stack(states, axis=2) if layer is None else states[layer]

    return parallel.on_each(encode, devices, in_axes=(None, 0))
