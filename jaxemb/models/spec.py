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
    """A model as the commands see it, which a package names in a "jaxemb.models" entry point.

    Only the first three fields are required. A command that needs an ability which a model lacks
    names the models that have it. The `spec.py` of each built-in model shows how, though names
    outside `jaxemb`, `jaxemb.data` and `jaxemb.training` may change between releases.

    Attributes:
        config: A frozen dataclass that extends `TrainConfig` or `training.DenseConfig`. Each
            `setting` in it becomes a flag and a TOML key.
        job: `job(config, corpus, hardware)` gives the `training.Job`.
        table: `table(params)` picks the parameter [V, D] that has a row for each word.
        module: `module(config, vocab_size)` gives the Flax module, for `Model.flax`.
        resolve: `resolve(config, corpus, hardware)` gives the config with defaults that suit the
            corpus and the devices. It raises if the corpus is unfit.
        resolve_update: `resolve_update(config, corpus)` chooses settings before `resolve`, if
            `--init` is a run of this same model.
        useful_cores: `useful_cores(config, corpus)` says how many cores a CPU run is worth
            splitting over. XLA spreads large products by itself.
        word_vectors: From the trained model to its vectors [V, D], if they are not `table`.
        ngrams: From the trained model to its character n-grams, for words out of vocabulary.
        read_corpus: `read_corpus(config, source, path)` gives the corpus that files of the model's
            own format stand for, with its ids at `path`, or None for text.
        encode: Turns text into a stream of subwords, for a config that has `running_text`.
        prepare: `prepare(config, corpus, place)` adds to the corpus whatever is derived from it,
            before anything else sees it.
        warm_start: `warm_start(config, parent, vocabulary)` gives the parameters to start from with
            `--init`. A table may lack its last rows. The config extends `GrowingConfig`, whose
            `--freeze` and `--init-rate` the job must apply.
        scorer: `scorer(trained, hardware)` gives the `training.Scorer` for `--valid` and
            `--perplexity`. The config must be a `DenseConfig` with `predicts_text = True`.
        masked_scorer: Likewise, for a masked language model and `--masked`.
        with_stride: `with_stride(config, stride)` gives the config that scores with its longest
            windows at that stride.
        decoder: From the module to its decoder, for `generate`.
        fill_masks: `fill_masks(trained, text, top)` answers `Model.fill_mask`.
        embedder: `embedder(module, trained, tokenizer)` gives vectors in context. The config must
            have `contextual = True`.
        attention: `attention(module, trained, text)` answers `Model.attention`.
        context_shares: For I words i, it gives P(k | i) for every k [I, 2, V], as counted and as
            fitted, for `Model.ratios`.
        backbone: Makes the network that `finetune` trains. Without it, the table is fine-tuned. A
            table that trains must be the parameter `tokens`, and the names `head`, `reader`,
            `word_pooler` and `bag` are the task's.
        embed_backbone: Likewise, for `finetune --task embed` on a contextual model.
        translation: The model's form in Hugging Face transformers, for a `TransformerConfig`.
        folder_format: Reads and writes a folder in the model's own format.

    Example:
        >>> import functools
        >>> from jaxemb import data, training
        >>> def job(config, corpus, hardware):
        ...     module = jaxemb.GPT(vocab_size=len(corpus.vocabulary), dim=32, layers=1, heads=2)
        ...     init, loss = module.initial_params, functools.partial(jaxemb.gpt_loss, module)
        ...     batches = data.windows(corpus, length=17, batch_size=8, seed=config.seed)
        ...     steps = config.total_steps(batches.steps_per_epoch)
        ...     learner = training.dense_adamw(config, hardware, init, loss, steps=steps)
        ...     return training.Job(learner, batches, steps)
        >>> spec = jaxemb.ModelSpec(
        ...     config=training.DenseConfig, job=job, table=lambda params: params["tokens"]
        ... )
    """

    config: type[TrainConfig]
    job: Callable[[Any, Corpus, Hardware], Job]
    table: Callable[[Params], Any]

    module: Callable[[Any, int], Any] | None = None
    resolve: Callable[[Any, Corpus, Hardware], Any] = lambda config, corpus, hardware: config
    resolve_update: Callable[[Any, Corpus], Any] = lambda config, corpus: config
    useful_cores: Callable[[Any, Corpus], int] = lambda config, corpus: 1
    word_vectors: Callable[[Trained[Any]], Float[np.ndarray, "V D"]] | None = None
    ngrams: Callable[[Trained[Any]], Ngrams | None] | None = None

    read_corpus: Callable[[Any, Source, Path], Corpus | None] = lambda config, source, path: None
    encode: Encode = encode_stream
    prepare: Callable[[Any, Corpus, Workplace], Corpus] = lambda config, corpus, place: corpus
    warm_start: Callable[[Any, Parent, Vocabulary], Params] | None = None

    scorer: Callable[[Trained[Any], Hardware], Scorer] | None = None
    masked_scorer: Callable[[Trained[Any], Hardware], Scorer] | None = None
    with_stride: Callable[[Any, int | None], Any] | None = None
    decoder: Callable[[Any], Decoder] | None = None
    fill_masks: Callable[[Trained[Any], str, int], list[list[Filler]]] | None = None
    embedder: Callable[[Any, Trained[Any], str | None], Embedder] | None = None
    attention: Callable[[Any, Trained[Any], str], Any] | None = None
    context_shares: Callable[[Trained[Any], Sequence[int]], Float[np.ndarray, "I 2 V"]] | None = (
        None
    )

    backbone: MakeBackbone | None = None
    embed_backbone: MakeBackbone | None = None
    translation: Translation | None = None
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
        """:meta private:"""
        vocabulary = trained.vocabulary
        vectors = self.word_vectors(trained) if self.word_vectors else self.table(trained.params)
        counts = vocabulary.counts if vocabulary.counts.any() else None
        ngrams = self.ngrams(trained) if self.ngrams else None
        vectors = np.asarray(vectors)[: len(vocabulary)]
        return VectorTable(vocabulary.words, vectors, vocabulary.tokenizer, counts, ngrams)
