"""The held-out text that `evaluate` and `compare` are given."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from jaxemb.api.weights import Weights, ability
from jaxemb.data.reading import Reader
from jaxemb.data.sources import CorpusLike, Source, are_paths
from jaxemb.data.tfds import HELD_OUT
from jaxemb.errors import JaxembError
from jaxemb.evaluation.scores import Score
from jaxemb.io.reading import Decoding


class Reading(NamedTuple):
    decoding: Decoding
    text_field: str | None
    data_dir: str | None

    def open(self, weights: Weights, corpus: CorpusLike) -> tuple[Reader, Source]:
        """These settings hold, and not those by which the model's own corpus was read."""
        config = dataclasses.replace(
            weights.trained.config,
            encoding=self.decoding.encoding,
            lenient=self.decoding.lenient,
            text_field=self.text_field,
            data_dir=self.data_dir,
            token_separator=None,
        )
        reader = Reader(config, weights.model, weights.spec.encode)
        return reader, reader.open(corpus, split=HELD_OUT)


class Corpora(NamedTuple):
    perplexity: list[CorpusLike]
    masked: list[CorpusLike]
    stride: int | None

    @classmethod
    def of(cls, perplexity: Any, masked: Any, stride: int | None) -> "Corpora":
        found = cls(_each(perplexity), _each(masked), stride)
        if stride is not None and not found.perplexity:
            raise JaxembError("--stride is for --perplexity, so give that too.")
        return found

    def score(self, weights: Weights | None, reading: Reading) -> Iterator[Score]:
        if not (self.perplexity or self.masked):
            return
        from jaxemb.evaluation.perplexity import score_masked, score_perplexity

        for corpus in self.perplexity:
            scorer, able = ability(weights, "scorer", "--perplexity")
            trained, windows = able.trained, cast(Any, {})
            if with_stride := able.spec.with_stride:
                trained = trained._replace(config=with_stride(trained.config, self.stride))
                windows = {"context": trained.config.context, "stride": trained.config.stride}
            elif self.stride is not None:
                raise JaxembError(
                    f"--stride is for a model that reads in windows, and {able.model} does not."
                )
            yield cast(
                Score, score_perplexity(scorer, trained, *reading.open(able, corpus)) | windows
            )
        for corpus in self.masked:
            scorer, able = ability(weights, "masked_scorer", "--masked")
            yield from score_masked(scorer, able.trained, *reading.open(able, corpus))


def _each(given: Any) -> list[Any]:
    """One corpus, or several: a list of files, or of lists of paths."""
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        return [given]
    are_lists = all(
        isinstance(one, list) and one and isinstance(one[0], os.PathLike) for one in given
    )
    return list(given) if are_lists or are_paths(list(given)) else [given]
