"""What the commands ask of a model."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxemb.config import TrainConfig
from jaxemb.data.corpus import Corpus
from jaxemb.data.reading import Encode, encode_stream
from jaxemb.data.sources import Source
from jaxemb.distributed.parallel import Hardware
from jaxemb.errors import JaxembError
from jaxemb.finetuning.backbone import MakeBackbone
from jaxemb.huggingface.tensors import Translation
from jaxemb.inference.embedding import Embedder
from jaxemb.inference.generation import Decoder
from jaxemb.inference.transformer import Filler
from jaxemb.io.reading import Decoding
from jaxemb.runs.directory import Run
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Parent, Trained
from jaxemb.training.learner import Job
from jaxemb.training.validation import Scorer
from jaxemb.vectors.table import Ngrams, VectorTable


class Workplace(NamedTuple):
    """What `ModelSpec.prepare` may use: the corpus as it was found, and the run."""

    source: Source | None  # Only the first process has it.
    run: Run
    show_progress: bool


class FolderFormat(NamedTuple):
    """`read(marks, decoding)` and `write(trained, folder, overwrite)`, for an `own_format`."""

    read: Callable[[list[Path], Decoding], Trained[Any]]
    write: Callable[[Trained[Any], Path, bool], None]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model, as the commands see it. They ask for an ability, never for a model by name.

    `job(config, corpus, hardware)` gives the arguments of `fit`, and `table(params)` the parameter
    that has a row for each word. All the rest is optional.
    """

    config: type[TrainConfig]
    job: Callable[[Any, Corpus, Hardware], Job]
    table: Callable[[Params], Any]

    # Its Flax module, from a config and the size of the vocabulary.
    module: Callable[[Any, int], Any] | None = None
    # The config with every automatic setting chosen. It raises if the corpus is unfit.
    resolve: Callable[[Any, Corpus, Hardware], Any] = lambda config, corpus, hardware: config
    # How many cores a CPU run is worth splitting over. XLA spreads large products by itself.
    useful_cores: Callable[[Any, Corpus], int] = lambda config, corpus: 1
    word_vectors: Callable[[Trained[Any]], Float[np.ndarray, "V D"]] | None = (
        None  # If not `table`.
    )
    ngrams: Callable[[Trained[Any]], Ngrams | None] | None = None

    # The corpus that files of its own format stand for, with its ids at a path, or None for text.
    read_corpus: Callable[[Any, Source, Path], Corpus | None] = lambda config, source, path: None
    encode: Encode = encode_stream  # For a config that has `running_text`.
    # Adds to the corpus whatever is derived from it, before anything else sees it.
    prepare: Callable[[Any, Corpus, Workplace], Corpus] = lambda config, corpus, place: corpus
    # The parameters to start from with --init. A table may lack its last rows.
    warm_start: Callable[[Any, Parent, Vocabulary], Params] | None = None

    scorer: Callable[[Trained[Any], Hardware], Scorer] | None = None  # From left to right.
    masked_scorer: Callable[[Trained[Any], Hardware], Scorer] | None = None
    # The config that scores with its longest windows, at a stride.
    with_stride: Callable[[Any, int | None], Any] | None = None
    decoder: Callable[[Any], Decoder] | None = None  # Given its module.
    fill_masks: Callable[[Trained[Any], str, int], list[list[Filler]]] | None = None
    # A contextual model's, given its module and the tokenizer that says what a word is.
    embedder: Callable[[Any, Trained[Any], str | None], Embedder] | None = None
    attention: Callable[[Any, Trained[Any], str], Any] | None = None
    # P(k | i) for some words i and every k: as counted, and as the model has it.
    context_shares: Callable[[Trained[Any], Sequence[int]], Float[np.ndarray, "I 2 V"]] | None = (
        None
    )

    backbone: MakeBackbone | None = None  # Without one, its table is fine-tuned.
    embed_backbone: MakeBackbone | None = None  # A contextual model's, for --task embed.
    translation: Translation | None = None  # Its form in transformers.
    folder_format: FolderFormat | None = None

    def __post_init__(self) -> None:
        name = self.config.__name__
        fields = {field.name: field.metadata for field in dataclasses.fields(self.config)}
        for setting, hint in inspect.get_annotations(self.config).items():
            if "ClassVar" not in str(hint) and not fields.get(setting):
                raise JaxembError(
                    f"{name}.{setting} is no setting. Make it `jaxemb.setting(default, help)`, in "
                    "a class with @dataclass(frozen=True, kw_only=True)."
                )
        has_scorer = bool(self.scorer or self.masked_scorer)
        if has_scorer != self.config.predicts_text or (has_scorer and "patience" not in fields):
            raise JaxembError(
                f"For --valid, the spec needs a scorer, and {name} must be a DenseConfig with "
                "`predicts_text = True`."
            )

    def word_table(self, trained: Trained[Any]) -> VectorTable:
        vocabulary = trained.vocabulary
        vectors = self.word_vectors(trained) if self.word_vectors else self.table(trained.params)
        counts = vocabulary.counts if vocabulary.counts.any() else None
        ngrams = self.ngrams(trained) if self.ngrams else None
        vectors = np.asarray(vectors)[: len(vocabulary)]
        return VectorTable(vocabulary.words, vectors, vocabulary.tokenizer, counts, ngrams)
