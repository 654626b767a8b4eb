"""The object that `train` and `load` return."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxemb import models
from jaxemb.embedding.files import embed_file, warn_of_unknown_words
from jaxemb.embedding.pooling import Layer, Text, pool_states
from jaxemb.embedding.static import static_embedder
from jaxemb.errors import JaxembError
from jaxemb.evaluation.analogy import read_questions, score_analogies
from jaxemb.evaluation.ratios import Ratio, ratio_rows
from jaxemb.evaluation.scores import Score
from jaxemb.evaluation.similarity import read_pairs, score_similarity
from jaxemb.files.reading import Decoding, PathLike
from jaxemb.files.writing import local_path
from jaxemb.generation.options import GenerationOptions
from jaxemb.generation.text import continue_text
from jaxemb.text.sources import CorpusLike, open_source
from jaxemb.vectors.formats import write_vectors
from jaxemb.vectors.names import format_for
from jaxemb.vectors.table import Neighbor, VectorTable, unit
from jaxemb.verbs.weights import StoredWeights

if TYPE_CHECKING:
    from jaxemb.contracts import Trained


class Model:
    """Word vectors from a run or a file. `model["king"]` is a vector, and `in` tests a word.

    `summary` tells how training ended (steps, loss, seconds, tokens_per_second and devices, and
    with held-out text valid_loss, valid_perplexity and best_step). It is None for a vector file or
    an unfinished run.
    """

    def __init__(
        self,
        table: VectorTable,
        about: Mapping[str, Any],
        summary: dict[str, Any] | None = None,
        weights: StoredWeights | None = None,
    ) -> None:
        table.vectors.setflags(write=False)  # Queries keep the vectors' lengths.
        self._table, self._about, self.summary, self._weights = table, about, summary, weights

    @functools.cached_property
    def words(self) -> list[str]:
        """Every word, in the order of `vectors`: for a trained model, the commonest first."""
        return list(self._table.words)  # A copy, so that sorting it cannot mislabel the rows.

    @property
    def vectors(self) -> Float[np.ndarray, "V D"]:
        return self._table.vectors

    @property
    def dim(self) -> int:
        return self._table.dim

    def __len__(self) -> int:
        return len(self._table.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.words)

    def __contains__(self, word: object) -> bool:
        return isinstance(word, str) and self._table.find(word) is not None

    def __getitem__(self, word: str) -> Float[np.ndarray, " D"]:
        return self.vectors[self._table.row(word)].copy()

    def __repr__(self) -> str:
        return f"<jaxemb.Model {self._about['model']}: {len(self):,} words x {self.dim}>"

    def info(self) -> dict[str, Any]:
        """model, dim, vocab_size and parameters, then whatever else the source records."""
        sizes = {"dim": self.dim, "vocab_size": len(self), "parameters": self.vectors.size}
        return {"model": self._about["model"], **sizes, **self._about}

    def neighbors(self, word: str, top: int = 10) -> list[Neighbor]:
        """The other words with the largest cosine to `word`, as (word, score)."""
        return self._table.neighbors(word, top)

    def analogy(self, a: str, b: str, c: str, top: int = 10) -> list[Neighbor]:
        """The best answers to "a is to b as c is to what?", as (word, score)."""
        return self._table.analogy(a, b, c, top)

    def similarity(self, a: str, b: str) -> float:
        """The cosine of two words, or of two texts' means. NaN if either vector is zero."""
        first, second = unit(np.stack([self._vector_of(a), self._vector_of(b)]))
        return float(np.clip(first @ second, -1, 1)) if first.any() and second.any() else np.nan

    def _vector_of(self, text: str) -> Float[np.ndarray, " D"]:
        if text not in self:
            found = static_embedder(self._table)([text])
            # A misspelt "e-mial" is an unknown word, not the known pieces of one.
            if len(found.words) > 1 and (found.known.any() if " " in text else found.known.all()):
                warn_of_unknown_words(found.known)
                return pool_states(found, "mean", -1)[0]
        return self[text]

    def embed(
        self,
        texts: Iterable[Text],
        *,
        pool: str = "mean",
        layer: Layer = -1,
        tokenizer: str | None = None,
    ) -> Any:
        """Embeds raw texts or lists of words.

        Returns an array [texts, D], or for `pool="word"` a list with an array [words, D] for each
        text. An unknown word is a zero vector, and means leave it out.
        """
        if isinstance(texts, str):
            raise JaxembError("embed takes a list of texts. For one text, pass [text].")
        found = static_embedder(self._table, tokenizer)(list(texts))
        pooled = pool_states(found, pool, layer)
        warn_of_unknown_words(found.known)
        return np.split(pooled, found.lengths.cumsum())[:-1] if pool == "word" else pooled

    def embed_file(
        self,
        file: PathLike,
        out: PathLike,
        *,
        pool: str = "mean",
        layer: Layer = -1,
        tokenizer: str | None = None,
        encoding: str = "utf-8",
        lenient: bool = False,
        overwrite: bool = False,
    ) -> dict[str, Any]:
        """Embeds each line of `file` into the npz file `out`, and returns what was counted."""
        return embed_file(
            static_embedder(self._table, tokenizer),
            local_path(file),
            local_path(out),
            pool=pool,
            layer=layer,
            decoding=Decoding(encoding, lenient),
            overwrite=overwrite,
        )

    def evaluate(
        self,
        *,
        similarity: PathLike | Iterable[PathLike] = (),
        analogy: PathLike | Iterable[PathLike] = (),
        perplexity: CorpusLike | None = None,
        restrict: int = 30_000,
        text_field: str = "text",
        encoding: str = "utf-8",
        lenient: bool = False,
    ) -> list[Score]:
        """Scores the vectors on each file, ignoring case, and a language model on a corpus.

        Analogies are asked and answered among the first `restrict` words, or all if it is 0.
        """
        if restrict < 0:
            raise JaxembError(f"--restrict must be at least 0, not {restrict}.")
        decoding = Decoding(encoding, lenient)
        # Every file is read before any is scored, so that a bad one fails at once.
        pairs = [(name, read_pairs(path, decoding)) for name, path in _files(similarity)]
        questions = [(name, read_questions(path, decoding)) for name, path in _files(analogy)]
        if not pairs and not questions and perplexity is None:
            raise JaxembError(
                "Nothing to evaluate. Give --similarity FILE, --analogy FILE or --perplexity FILE."
            )
        last = []
        if perplexity is not None:
            source = open_source(perplexity, decoding, text_field=text_field, exact_lines=True)
            scorer, trained = self._ability("scorer", "--perplexity")
            from jaxemb.verbs.perplexity import score_perplexity

            last.append(score_perplexity(scorer, trained, source))
        table, limit = self._table, restrict or None
        return [
            *(score_similarity(table, items, name) for name, items in pairs),
            *(score_analogies(table, items, name, restrict=limit) for name, items in questions),
            *last,
        ]

    def generate(self, prompt: str, **options: Any) -> str:
        """A language model's continuation of `prompt`, without the prompt.

        The options are max_tokens, temperature, top_k, top_p, beams and seed. With none of those
        that concern sampling, the likeliest word is taken each time.
        """
        GenerationOptions.check_names(options)
        checked = GenerationOptions(**{k: v for k, v in options.items() if v is not None})
        predictor, trained = self._ability("predictor", "generate")
        return continue_text(predictor(trained), trained.vocabulary, prompt, checked)

    def ratios(self, a: str, b: str, probes: Iterable[str]) -> list[Ratio]:
        """GloVe's P(k | a), P(k | b) and their ratio for each probe k, counted and fitted."""
        probes = [probes] if isinstance(probes, str) else list(probes)
        shares, trained = self._ability("context_shares", "ratios")
        first, second, *rows = (self._table.row(word) for word in (a, b, *probes))
        words = [self._table.words[row] for row in rows]
        given_a, given_b = shares(trained, [first, second])[..., rows]
        return ratio_rows(words, given_a, given_b)

    def _ability(self, name: str, asked: str) -> tuple[Any, "Trained[Any]"]:
        """A function that only some families have, with the weights to call it on."""
        model = self._about["model"]
        if self._weights and (function := getattr(models.family(model), name)):
            return function, self._weights.read()
        able = [other for other in models.names() if getattr(models.family(other), name)]
        this = f"a run of {model}" if self._weights else "a vector file"
        raise JaxembError(f"{asked} needs a run of {' or '.join(able)}, and this is {this}.")

    def export(self, out: PathLike, format: str | None = None, *, overwrite: bool = False) -> Path:
        """Writes the vectors for another tool. Without `format`, the suffix of `out` decides."""
        path = local_path(out)
        write_vectors(self._table, path, format or format_for(path), overwrite=overwrite)
        return path


def _files(files: PathLike | Iterable[PathLike]) -> list[tuple[str, Path]]:
    listed = [files] if isinstance(files, str | os.PathLike) else files
    return [(os.fspath(file), local_path(file)) for file in listed]
