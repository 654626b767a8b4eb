"""A model's words and their vectors, and the queries on them that every Model answers."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import regex
from jaxtyping import Bool, Float

from jaxemb.errors import JaxembError, check_string, excerpt, plural
from jaxemb.inference.embedding import Embedder, embed_batches
from jaxemb.inference.static import StaticEmbedder, engine_for
from jaxemb.io.records import token_of
from jaxemb.progress import Meter
from jaxemb.tokenizers.words import PHRASE_JOINT, has_chinese
from jaxemb.trained import StaticModel
from jaxemb.vectors.queries import (
    Move,
    Neighbor,
    Neighbors,
    Query,
    moves,
    nearest,
    oddest_first,
    shared_words,
)
from jaxemb.vectors.table import VectorTable, folded_rows

if TYPE_CHECKING:
    from jaxemb.tokenizers.subwords import Subwords

_WHOLE_WORD = regex.compile(r"\w[\w'.-]*")
_PHRASE = regex.compile(rf"[\p{{L}}\p{{N}}.+#][{PHRASE_JOINT} ][\p{{L}}\p{{N}}]")
_MOST_SUGGESTED = 10  # Each takes a search of the vocabulary.

Term = str | int | Float[Any, " D"]
Terms = Term | Iterable[Term]

log = logging.getLogger(__name__)


class Probabilities(TypedDict):
    """P(k | a), P(k | b) and the first over the second. None is undefined."""

    given_a: float | None
    given_b: float | None
    ratio: float | None


class Ratio(TypedDict):
    word: str
    counts: Probabilities
    model: Probabilities


class Lexicon:
    """The `listed` words. A model that reads characters has vectors for other words too.

    If the vectors of `listed` have no columns, they are worked out when first needed.
    """

    def __init__(
        self, listed: VectorTable, char_embedder: Callable[[], Embedder | None] = lambda: None
    ) -> None:
        self.listed, self._char_embedder = listed, char_embedder
        self.static: StaticModel | None = None  # How a published table embeds a text.
        self.matryoshka_dims: Sequence[int] = ()  # Widths that were trained to stand alone.
        self._embedders: dict[str | None, StaticEmbedder] = {}

    @functools.cached_property
    def table(self) -> VectorTable:
        table = self.listed if self.listed.dim else self._embedded(self.listed.words)
        table.vectors.setflags(write=False)  # Queries keep the vectors' lengths.
        return table

    def embedder(self, tokenizer: str | None = None) -> StaticEmbedder:
        if tokenizer not in self._embedders:  # Each remembers the words that it has met.
            self._embedders[tokenizer] = StaticEmbedder(self.table, tokenizer)
        return self._embedders[tokenizer]

    @functools.cached_property
    def engine(self) -> Any:
        return self.static and engine_for(self.static)

    @property
    def has_subwords(self) -> bool:
        return bool(self.listed.tokenizer and self.listed.tokenizer.subwords)

    @property
    def subwords(self) -> "Subwords | None":
        """The subword tokenizer that reads raw text, if one does."""
        return self.static.subwords if self.static else self.listed.text_tokenizer.subwords

    def tokenize(self, text: str) -> list[str]:
        subwords = self.subwords
        if subwords and (self.static or subwords.labels == self.listed.words):
            return [subwords.labels[id_] for id_ in subwords.ids([text])[0]]
        return StaticEmbedder(self.listed).split(text)  # Which needs no vectors.

    def unknown(self, terms: Iterable[Any]) -> list[str]:
        """The words among `terms` that have no vector, of which it warns."""
        words = dict.fromkeys(term for term in terms if isinstance(term, str))
        unlisted = [word for word in words if self.listed.find(word) is None]
        if not unlisted or self._char_embedder():
            return []
        unknown = list(itertools.compress(unlisted, ~self.table.look_up(unlisted)[1]))
        for word in unknown[:_MOST_SUGGESTED]:
            log.warning("%s", self.table.about_unknown(word))
        if more := unknown[_MOST_SUGGESTED:]:
            log.warning(
                "There is no answer for %s out of vocabulary.", plural(len(more), "more word")
            )
        return unknown

    def whole_words(self) -> list[str]:
        """Those of the listed words that are neither subwords, special tokens nor punctuation."""
        words = self.listed.words
        return list(filter(_WHOLE_WORD.fullmatch, words)) if self.has_subwords else words

    def to_search(self) -> VectorTable:
        if not self.listed.words:
            raise JaxembError(
                "The model has no list of words. Put one in its folder as vocab.txt, a word a line."
            )
        return self.table

    def to_look_up(self, words: list[str]) -> VectorTable:
        """A table that has these words, if the model can give them vectors."""
        if not all(isinstance(word, str) for word in words):
            return self.listed  # Which refuses them.
        if self.listed.dim and None not in map(self.listed.find, words):
            return self.table
        return self._embedded(words)

    def to_score(self, words: Iterable[str]) -> VectorTable:
        """Likewise, but for folded words, and without those whose characters it never learnt."""
        if not (self.listed.ngrams or self.has_subwords):
            return self._embedded(words, only_known=True)
        rows, distinct = folded_rows(self.listed.words), list(dict.fromkeys(words))
        listed = [self.listed.words[rows[word]] if word in rows else word for word in distinct]
        return self._table_of(distinct, *self.look_up(listed))

    def with_words(self, words: list[str]) -> VectorTable:
        """Those of `words` that it can look up."""
        return self._table_of(words, *self.look_up(words))

    def look_up(self, words: list[str]) -> tuple[Float[np.ndarray, "N D"], Bool[np.ndarray, " N"]]:
        """As the table's, but a word that is cut into known subwords is their mean."""
        vectors, known = self.table.look_up(words)
        if (tokenizer := self.listed.tokenizer) and (subwords := tokenizer.subwords):
            unknown = subwords.unknown_id is not None and subwords.labels[subwords.unknown_id]
            for row in np.flatnonzero(~known):
                parts, found = self.table.look_up(tokens := tokenizer.split(words[row]))
                if tokens and found.all() and unknown not in tokens:
                    vectors[row], known[row] = parts.mean(axis=0), True
        return vectors, known

    def _embedded(self, words: Iterable[str], *, only_known: bool = False) -> VectorTable:
        """Each word as a text by itself, if the model reads characters. Otherwise its table."""
        if not (embedder := self._char_embedder()):
            return self.table
        distinct, batches, done = list(dict.fromkeys(words)), [], 0
        with Meter("embedding", total=len(distinct)) as meter:
            for batch in embed_batches(embedder, zip(distinct), None, -1):
                batches.append(batch)
                if done := done + len(batch.words):
                    meter.update(done, f"{done:,} words")
        vectors = np.concatenate([batch.vectors for batch in batches])
        if only_known:
            return self._table_of(distinct, vectors, np.concatenate([b.known for b in batches]))
        return VectorTable(distinct, vectors, self.listed.tokenizer)

    def _table_of(self, words: list[str], vectors: np.ndarray, kept: np.ndarray) -> VectorTable:
        words = list(itertools.compress(words, kept))
        return VectorTable(words, vectors[kept], self.listed.tokenizer)


class Words:
    """The part of a Model that needs only its lexicon, and so no JAX for a table."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon

    @functools.cached_property
    def words(self) -> list[str]:
        """Every word, in the order of `vectors`. A trained model has the commonest first.

        Example:
            >>> len(model.words) == len(model.vectors)
            True
        """
        return list(self)  # A copy, so that sorting it cannot mislabel the rows.

    @property
    def vectors(self) -> Float[np.ndarray, "V D"]:
        """The read-only float32 table [V, D], with a row for each of `words`.

        Example:
            >>> model.vectors.shape == (len(model), model.dim)
            True
        """
        return self._lexicon.table.vectors

    @functools.cached_property
    def counts(self) -> Counter[str] | None:
        """How often each word occurred in the training text.

        It is a `collections.Counter` in the order of `words`, or None if the source records no
        counts, as most vector files and published models do not.

        Example:
            >>> model.counts.most_common(2)
        """
        table = self._lexicon.listed
        if table.counts is None or not table.counts.any():
            return None
        return Counter(dict(zip(table.words, table.counts.tolist(), strict=True)))

    @functools.cached_property
    def phrases(self) -> list[str]:
        """The words that join several, such as `new_york`, in the order of `words`.

        They are those that `--phrases` found. For a vector file that records no tokenizer, they are
        the words with an underscore or a space inside.

        Example:
            >>> jaxemb.Model.from_vectors(["city", "new_york"], [[1, 0], [1, 1]]).phrases
            ['new_york']
        """
        if not (tokenizer := self._lexicon.listed.tokenizer):
            return list(filter(_PHRASE.search, self))
        joined = {PHRASE_JOINT.join(pair) for pairs in tokenizer.phrases for pair in pairs}
        return [word for word in self if word in joined]

    def tokenize(self, text: str) -> list[str]:
        """Cuts a text as the model does when it embeds one.

        Args:
            text: Raw text.

        Returns:
            Its tokens, spelt as in `words`, with phrases joined. Those that are out of vocabulary
            are there too. GPT, BERT and static models give subwords, without the special tokens
            or the prompt that they put around a text.

        Example:
            >>> model.tokenize("IL-6 rose in COVID-19.")
            ['il-6', 'rose', 'in', 'covid-19', '.']
        """
        check_string(text, "The text")
        return self._lexicon.tokenize(text)

    def __len__(self) -> int:
        return len(self._lexicon.listed.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self._lexicon.listed.words)

    def __contains__(self, word: object) -> bool:
        word = token_of(word)
        return isinstance(word, str) and self._lexicon.listed.find(word) is not None

    def __getitem__(self, words: str | Sequence[str]) -> Float[np.ndarray, "*N D"]:
        """A word's vector, or a row for each word of a list."""
        if getattr(words, "ndim", 0) == 1 and np.asarray(words).dtype.kind in "iu":  # Ids.
            words = np.asarray(words).tolist()
        vectors = self._vectors_of(_listed(words))
        return vectors[0] if _is_one(words) else vectors

    def neighbors(
        self,
        word: Terms | Float[Any, "N D"],
        top: int = 10,
        *,
        plus: Terms = (),
        minus: Terms = (),
        method: str = "add",
    ) -> Any:
        """Finds the nearest words by cosine similarity.

        Args:
            word: A word or a vector [D]. In a list of N, or an array [N, D], each is its own query.
            top: How many words to give.
            plus: Words or vectors that the answers should also be near.
            minus: Those that they should be far from.
            method: "add" for the cosine similarity to their sum, or "mul" for 3CosMul.

        Returns:
            A list of `Neighbor` tuples with a `word` and a `score`, the nearest first, which prints
            as a table. The query's own words are left out. N queries give N lists, and one that is
            out of vocabulary gets an empty list and a warning.

        Raises:
            UnknownWordError: If a single word, or any of `plus` and `minus`, is out of vocabulary.

        Example:
            >>> words, vectors = ["ice", "snow", "fire"], [[1, 0], [4, 3], [0, 1]]
            >>> jaxemb.Model.from_vectors(words, vectors).neighbors("ice")
             score  word
            0.8000  snow
            0.0000  fire
        """
        plus, minus = _listed(plus), _listed(minus)
        if not (each := _listed(word)) and (plus or minus):
            raise JaxembError(
                "Give a word to be near. To be far from one alone, negate its vector."
            )
        self._vectors_of(plus + minus)  # Every query needs these, so an unknown one is an error.
        asked = [([one, *plus], minus) for one in each]
        found = (self._search if _is_one(word) else self._search_known)(asked, top, method)
        return Neighbors(found[0]) if _is_one(word) else found

    def analogy(self, a: Terms, b: Terms, c: Terms, top: int = 10, *, method: str = "add") -> Any:
        """Answers "a is to b as c is to what?".

        Args:
            a: A word or a vector [D], or a list of N for as many questions.
            b: Likewise.
            c: Likewise.
            top: How many answers to give.
            method: "add" for 3CosAdd, or "mul" for 3CosMul.

        Returns:
            A list of `Neighbor` tuples, as from `neighbors`. N questions give N lists, and one with
            a word that is out of vocabulary gets an empty list.

        Example:
            >>> words, vectors = ["man", "woman", "king", "queen"], [[1, 0], [1, 1], [3, 0], [3, 3]]
            >>> jaxemb.Model.from_vectors(words, vectors).analogy("man", "woman", "king", top=1)
             score  word
            1.0000  queen
        """
        columns = [*map(_listed, (a, b, c))]
        if len({*map(len, columns)}) > 1:
            raise JaxembError("An analogy takes three words, or three lists of one length.")
        asked = [([y, z], [x]) for x, y, z in zip(*columns, strict=True)]
        if all(map(_is_one, (a, b, c))):
            return Neighbors(self._search(asked, top, method)[0])
        return self._search_known(asked, top, method)

    def odd_one_out(self, words: Iterable[str]) -> list[Neighbor]:
        """Ranks words by how well they fit among the others.

        Args:
            words: Three words or more.

        Returns:
            A `Neighbor` for each, whose `score` is its cosine similarity to their mean. The one
            that fits least is first.

        Example:
            >>> words, vectors = ["ice", "snow", "fire"], [[1, 0], [4, 1], [0, 1]]
            >>> jaxemb.Model.from_vectors(words, vectors).odd_one_out(words)[0].word
            'fire'
        """
        if len(listed := _listed(words)) < 3:
            raise JaxembError("It takes at least three words for one of them to be odd.")
        return Neighbors(oddest_first(listed, self._vectors_of(listed)))

    def moved(self, other: "Words", top: int = 10, *, restrict: int = 10_000) -> list[Move]:
        """Finds the words whose vectors differ most in another model, once the two are aligned.

        Args:
            other: The other model, such as one trained on later text.
            top: How many words to give.
            restrict: How many of the commonest shared words count, or 0 for all.

        Returns:
            A `Move` for each, the furthest first. It is a dict with the `word`, the cosine
            similarity of its two vectors as `score`, and its nearest words here and in `other` as
            `before` and `after`.

        Example:
            >>> list(model.moved(jaxemb.load("runs/w2v"), top=5)[0])
            ['word', 'score', 'before', 'after']
        """
        tables = self._lexicon.to_search(), other._lexicon.to_search()
        return moves(*tables, shared_words(*tables, restrict), top)

    def to_gensim(self) -> Any:
        """Copies the words, the vectors and any counts for gensim, which must be installed.

        Returns:
            A `gensim.models.KeyedVectors`.

        Example:
            >>> model.to_gensim().index_to_key == model.words
            True
        """
        try:
            from gensim.models import KeyedVectors
        except ImportError:
            raise JaxembError("to_gensim needs gensim: pip install gensim.") from None
        table = self._lexicon.to_search()
        vectors = KeyedVectors(table.dim)
        vectors.add_vectors(list(table.words), table.vectors)
        if table.counts is not None:
            vectors.expandos["count"] = np.array(table.counts)
        return vectors

    def _search_known(
        self, asked: list[tuple[list[Term], list[Term]]], top: int, method: str
    ) -> list[list[Neighbor]]:
        """A query with an unknown word has no answers, and the others go on."""
        terms = [plus + minus for plus, minus in asked]
        unknown = set(self._lexicon.unknown(itertools.chain.from_iterable(terms)))
        able = [not any(isinstance(t, str) and t in unknown for t in own) for own in terms]
        found = iter(self._search(list(itertools.compress(asked, able)), top, method))
        return [next(found) if is_able else [] for is_able in able]

    def _search(
        self, asked: list[tuple[list[Term], list[Term]]], top: int, method: str
    ) -> list[list[Neighbor]]:
        table, queries, start = self._lexicon.to_search(), [], 0
        vectors = self._vectors_of([term for plus, minus in asked for term in plus + minus])
        for plus, minus in asked:
            given = frozenset(table.find(term) for term in plus + minus if isinstance(term, str))
            middle, stop = start + len(plus), start + len(plus) + len(minus)
            queries.append(Query(vectors[start:middle], vectors[middle:stop], given))
            start = stop
        return nearest(table, queries, top, method)

    def _vector_of_text(self, text: str) -> Float[np.ndarray, " D"]:
        """A word's own vector, or else the mean of the words in it."""
        if text not in self:
            found = (embedder := self._lexicon.embedder())([text], "mean", -1)
            # A misspelt "e-mial" is an unknown word, not the known parts of one.
            if len(found.known) > 1 and (found.known.any() if " " in text else found.known.all()):
                embedder.warn(found.known, found.cut)
                if len(text.split()) == 1 and not has_chinese(text):
                    log.warning("%s is out of vocabulary, and is read by its parts.", excerpt(text))
                return found.vectors[0]
        return self[text]

    def _vectors_of(self, terms: Sequence[Any]) -> Float[np.ndarray, "N D"]:
        words = [term for term in terms if not isinstance(term, np.ndarray)]
        table = self._lexicon.to_look_up(words)
        vectors = np.zeros((len(terms), table.dim), np.float32)
        for row, term in enumerate(terms):
            vector = term if isinstance(term, np.ndarray) else table.vector(term)
            if vector.shape != (table.dim,):
                raise JaxembError(f"A vector here has {table.dim} values, not {vector.shape}.")
            if not np.isfinite(vector).all():
                whose = f" of {excerpt(term)}" if isinstance(term, str) else ""
                raise JaxembError(f"The vector{whose} holds NaN or infinity.")
            vectors[row] = vector
        return vectors


def common_words(lexicons: Iterable[Lexicon], most: int | None) -> list[str]:
    """Each model's first words in turn."""
    lists = [lexicon.whole_words()[:most] for lexicon in lexicons]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return [word for word in dict.fromkeys(in_turn) if word is not None][:most]


def ratio_rows(probes: Sequence[str], given: Float[np.ndarray, "2 2 K"]) -> list[Ratio]:
    """The table from which GloVe is derived (Pennington et al. 2014, table 1).

    `given` has P(k | a) and then P(k | b), each as counted and then as the model has it.
    """

    def cells(values: Float[np.ndarray, "3"]) -> Probabilities:
        given_a, given_b, ratio = (float(x) if np.isfinite(x) else None for x in values)
        return Probabilities(given_a=given_a, given_b=given_b, ratio=ratio)

    with np.errstate(divide="ignore", invalid="ignore"):
        counted, fitted = np.stack([*given, given[0] / given[1]], axis=-1)
    rows = zip(probes, map(cells, counted), map(cells, fitted), strict=True)
    return [Ratio(word=word, counts=counts, model=model) for word, counts, model in rows]


def _is_one(terms: Any) -> bool:
    if getattr(terms, "ndim", 0) == 1:
        return np.asarray(terms).dtype.kind in "fiu"
    return isinstance(terms, str | bytes) or not isinstance(terms, Iterable)


def _listed(terms: Any) -> list[Any]:
    """Words, and vectors as NumPy's."""
    listed = [terms] if _is_one(terms) else terms
    return [np.asarray(term) if getattr(term, "ndim", 0) else token_of(term) for term in listed]
