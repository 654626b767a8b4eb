"""A text's vector from a table: the mean of its words, or of a static folder's tokens."""

import functools
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.data.passages import between_tokens
from jaxemb.data.phrases import join_words
from jaxemb.errors import JaxembError, check_string, plural
from jaxemb.inference.alignment import Segmented, Text, given_words
from jaxemb.inference.embedding import Embedded, Embedder, Layer, check_pool, layer_index
from jaxemb.tokenizers.cached import CachedIds, Ragged, ragged
from jaxemb.tokenizers.words import PIECE_END, get_tokenizer
from jaxemb.trained import StaticModel
from jaxemb.vectors.table import VectorTable, unit

_WORDS_AT_ONCE = 1 << 15
_SIF_SMOOTHING = 1e-3
_LONGEST_SUM = 2048
_SAMPLED_TEXTS, _SAMPLED_CHARACTERS = 4, 100  # Of each batch.

log = logging.getLogger(__name__)


class StaticEmbedder:
    """A word that not even its n-grams know is a zero vector, and means leave it out."""

    def __init__(self, table: VectorTable, tokenizer_name: str | None = None) -> None:
        """Cuts raw text with the named tokenizer, or else as the table does."""
        own = table.text_tokenizer
        name = None if own.compounds and own.name == tokenizer_name else tokenizer_name
        self._table, self._named = table, name and get_tokenizer(name)

    def split(self, text: str) -> list[str]:
        table, tokenizer = self._table, self._named or self._table.text_tokenizer
        tokens, rows = tokenizer.split(text) if self._named else table.split(text), table.rows
        if table.spells_with_case:
            return tokens
        # A file of vectors may be cased, so a word as written comes before its normal form.
        words = [token if token in rows else tokenizer.normalize(token) for token in tokens]
        return join_words(words, tokenizer.phrases, rows) if tokenizer.phrases else words

    def __call__(self, texts: Sequence[Text], pool: str | None, layer: Layer) -> Embedded:
        check_pool(pool, has_cls=False, is_table=True)
        all_layers = layer_index(layer, 1) is None
        found = self._of_words(texts) if pool == "word" else self._of_texts(texts, pool == "sif")
        return found._replace(vectors=found.vectors[:, None]) if all_layers else found

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        if (unknown := int((~known).sum())) > len(known) / 4:
            fault = "have no vector (out of vocabulary), and are zeros or left out of means"
            advice = "Check that the text's language and --tokenizer suit the model."
            log.warning("%d of %d words %s. %s", unknown, len(known), fault, advice)

    def _of_words(self, texts: Sequence[Text]) -> Embedded:
        split = [list(itertools.chain.from_iterable(self._chunks(text))) for text in texts]
        vectors, known = self._table.look_up(words := [word for text in split for word in text])
        return Embedded(vectors, words, np.array(list(map(len, split)), np.int64), known)

    def _of_texts(self, texts: Sequence[Text], sif: bool) -> Embedded:
        rows, lengths = self._rows_of(texts)
        known = rows >= 0
        weights = (known * self._sif[0][rows] if sif else known).astype(np.float32)
        sums = weighted_sums(self._table.vectors, np.maximum(rows, 0), weights, lengths)
        if self._table.ngrams:
            self._add_unseen(texts, lengths, sums, known)
        sums /= np.maximum(_totals(known, lengths), 1).astype(np.float32)[:, None]
        sums -= np.outer(sums @ self._sif[1], self._sif[1]) if sif else 0
        return Embedded(sums, [], lengths, known)

    def _rows_of(self, texts: Sequence[Text]) -> Ragged:
        """-1 stands for a word that is not listed."""
        if self._cached and all(isinstance(text, str) for text in texts):
            return self._cached(texts)  # type: ignore[arg-type]
        return ragged(map(self._listed_rows, texts))

    def _listed_rows(self, text: Text) -> list[int]:
        find = self._table.find
        return [-1 if (row := find(w)) is None else row for own in self._chunks(text) for w in own]

    @functools.cached_property
    def _cached(self) -> CachedIds | None:
        """Unless a word may hold a space."""
        tokenizer = self._named or self._table.term_tokenizer
        spelt = "".join(self._table.words)
        if tokenizer.subwords or tokenizer.separator or tokenizer.phrases or " " in spelt:
            return None
        is_plain = not self._named and self._table.split == tokenizer.split
        if is_plain and tokenizer.in_bulk and tokenizer.normalize(spelt) == spelt:
            return CachedIds(self._rows_in_bulk)
        return CachedIds(lambda pieces: map(self._listed_rows, pieces))

    def _rows_in_bulk(self, pieces: list[str]) -> Iterable[list[int]]:
        """For a table whose words are all in the tokenizer's own form."""
        if PIECE_END in "".join(pieces):
            return map(self._listed_rows, pieces)
        tokens = self._table.term_tokenizer.each(pieces)
        rows = list(map(self._table.rows.get, tokens, itertools.repeat(-1)))
        ends = [place for place, token in enumerate(tokens) if token == PIECE_END]
        return (rows[start + 1 : end] for start, end in itertools.pairwise([-1, *ends]))

    def _add_unseen(
        self, texts: Sequence[Text], lengths: np.ndarray, sums: np.ndarray, known: np.ndarray
    ) -> None:
        """Adds the words that only their n-grams know, a few at a time. SIF counts them as rare."""
        places = np.flatnonzero(~known)
        owners = lengths.cumsum().searchsorted(places, "right")
        words = (w for n in np.unique(owners) for own in self._chunks(texts[n]) for w in own)
        unseen = (word for word in words if self._table.find(word) is None)
        for start in range(0, len(places), _WORDS_AT_ONCE):
            some = slice(start, start + _WORDS_AT_ONCE)
            found = self._table.look_up(list(itertools.islice(unseen, _WORDS_AT_ONCE)))
            np.add.at(sums, owners[some], found[0])
            known[places[some]] = found[1]

    @functools.cached_property
    def _sif(self) -> tuple[Float[np.ndarray, " V"], Float[np.ndarray, " D"]]:
        """The weights a / (a + p) of Arora, Liang and Ma (2017), and the direction to remove.

        They fit that on the texts. Here it is the mean text's, so that no text affects another.
        """
        weights = _SIF_SMOOTHING / (_SIF_SMOOTHING + (shares := self._table.frequencies))
        common = unit((shares * weights).astype(np.float32) @ self._table.vectors)
        return weights.astype(np.float32), common

    def _chunks(self, text: Text) -> Iterable[list[str]]:
        blocks = (
            map(self.split, between_tokens(text)) if isinstance(text, str) else [given_words(text)]
        )
        for words in blocks:
            yield from (words[n : n + _WORDS_AT_ONCE] for n in range(0, len(words), _WORDS_AT_ONCE))


class FolderEmbedder:
    """The model's own mean, over its tokens. Any other pooling is left to the `plain` table.

    With an `engine` it counts no tokens, and warns of unknown ones by a sample.
    """

    def __init__(
        self, model: StaticModel, plain: Embedder, prompt: str | None, engine: Any = None
    ) -> None:
        self._model, self._plain, self._engine, self._sample = model, plain, engine, list[str]()
        self._prompt, self._is_asked = model.prompts.text(prompt), prompt is not None

    def split(self, text: str) -> list[str]:
        return self._plain.split(text)

    def __call__(self, texts: Sequence[Text], pool: str | None, layer: Layer) -> Embedded:
        if pool not in (None, "mean"):
            if self._is_asked and self._prompt:
                raise JaxembError("--prompt needs the model's own pooling. Leave out --pool.")
            return self._plain(texts, pool, layer)
        whole = [self._prompt + (text if type(text) is str else _raw(text)) for text in texts]
        check_string("".join(whole), "A text")
        found = self._by_engine(whole) if self._engine and whole else self._counted(whole)
        vectors = np.ascontiguousarray(found.vectors[:, : self._model.dim])
        return found._replace(
            vectors=vectors[:, None] if layer_index(layer, 1) is None else vectors
        )

    def warn(self, known: Bool[np.ndarray, " words"], cut: int) -> None:
        subwords = self._model.subwords
        if self._sample:
            known = ragged(subwords.ids(self._sample))[0] != subwords.unknown_id
        subwords.warn_if_much_is_unknown(int((~known).sum()), len(known))
        if cut:
            limit = self._model.max_tokens
            log.warning(
                "Truncated %s to the model's limit of about %d tokens.", plural(cut, "text"), limit
            )

    def _by_engine(self, texts: list[str]) -> Embedded:
        some, cut = texts[:: 1 + len(texts) // _SAMPLED_TEXTS], 0
        self._sample += (text[:_SAMPLED_CHARACTERS] for text in some)
        if (limit := self._model.max_tokens) and (long := [x for x in texts if len(x) > limit]):
            are_full = np.diff(self._engine.tokenizer.tokenize(long, limit)[1]) >= limit
            cut = int((are_full | self._are_too_long(long)).sum())
        return Embedded(
            self._engine.encode(texts), [], np.zeros(len(texts), int), np.ones(0, bool), cut
        )

    def _counted(self, texts: list[str]) -> Embedded:
        model, are_cut = self._model, self._are_too_long(texts)
        found, limit = (
            model.subwords.ids([x[: model.max_characters] for x in texts]),
            model.max_tokens,
        )
        kept = slice(-limit, None) if limit and model.truncation_side != "right" else slice(limit)
        ids, lengths = ragged(own[kept] for own in found)
        counted = (known := ids != model.subwords.unknown_id) | (not model.skips_unknown)
        means = weighted_sums(model.vectors, ids, counted.astype(np.float32), lengths)
        means /= np.maximum(_totals(counted, lengths), 1).astype(np.float32)[:, None]
        cut = int((are_cut | (lengths < list(map(len, found)))).sum())
        return Embedded(unit(means) if model.normalizes else means, [], lengths, known, cut)

    def _are_too_long(self, texts: list[str]) -> Bool[np.ndarray, " texts"]:
        return np.fromiter(map(len, texts), int) > (self._model.max_characters or np.inf)


def engine_for(model: StaticModel) -> Any:
    """model2vec's own, in Rust, for a model that follows its rules. None for any other."""
    if not model.skips_unknown or bool(model.max_tokens) != bool(model.max_characters):
        return None
    import model2vec_rs

    return model2vec_rs.StaticModel.from_arrays(
        model.subwords.backend.to_str(),
        np.ascontiguousarray(model.vectors, np.float32),
        normalize=model.normalizes,
        max_length=model.max_tokens,
    )


def weighted_sums(
    table: Float[np.ndarray, "V D"],
    rows: Int[np.ndarray, " N"],
    weights: Float[np.ndarray, " N"],
    lengths: Int[np.ndarray, " texts"],
) -> Float[np.ndarray, "texts D"]:
    """Of each text's rows, as one sparse product, which copies none of them."""
    if len(lengths) == 1 and len(rows) <= _LONGEST_SUM:  # A query need not wait for the import.
        return np.sum(weights[:, None] * table[rows], axis=0, keepdims=True)
    from scipy.sparse import csr_array

    bounds, is_long = np.append(0, lengths.cumsum()), lengths.max(initial=0) > _LONGEST_SUM
    matrix = csr_array((weights, rows, bounds), (len(lengths), len(table)), copy=is_long)
    if is_long:  # Adding a row once, times its count, rounds far less.
        matrix.sum_duplicates()
    return matrix @ table


def _totals(marks: Bool[np.ndarray, " N"], lengths: Int[np.ndarray, " texts"]) -> np.ndarray:
    owners = lengths.cumsum().searchsorted(np.flatnonzero(~marks), "right")
    return lengths - np.bincount(owners, minlength=len(lengths))


def _raw(text: Text) -> str:
    if isinstance(text, Segmented):
        return text.text
    check_string(raw := text if isinstance(text, str) else " ".join(given_words(text)), "A text")
    return raw
