"""word2vec's settings."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxemb.config import RunConfig, like, setting
from jaxemb.errors import JaxembError
from jaxemb.training.config import DescentConfig, ResolvedSparse, SparseConfig


def _ngram(which: str) -> Any:
    help = f"for --subwords, the length of the {which}"
    return setting(None, help, minimum=1, maximum=32)


@dataclass(frozen=True, kw_only=True)
class Word2VecConfig(SparseConfig):
    """The settings of word2vec: skip-gram or CBOW, with optional subwords as in fastText.

    Each field is a keyword of `jaxemb.train`, and a flag that `jaxemb train word2vec --help`
    describes. A field that is None is chosen when training starts.

    Example:
        >>> config = jaxemb.Word2VecConfig(dim=300, mode="cbow")
        >>> config.dim, config.negative
        (300, 5)
    """

    common_flags: ClassVar[str] = "dim window min-count mode negative sample subwords"
    about_presets: ClassVar[str] = (
        "tiny trains in seconds (dimension 32, 5 epochs, every word); paper is Mikolov et al.'s "
        "for a billion words (dimension 300, 15 negative samples, subsampling at 1e-5, learning "
        "rate 0.025)"
    )
    presets: ClassVar = {
        "tiny": {"dim": 32, "epochs": 5, "min_count": 1},
        # Mikolov et al. 2013b, section 4: for a corpus of a billion words or so.
        "paper": {"dim": 300, "negative": 15, "sample": 1e-5, "learning_rate": 0.025},
    }

    epochs: int | None = like(
        RunConfig,
        "epochs",
        usually="5, or up to 30 for a small corpus, so as to see 20 million tokens",
    )
    batch_size: int | None = setting(
        None,
        "global batch size, in tokens after subsampling (default: 128 for each CPU core and "
        "32,768 for each accelerator; fewer in a short run or with hierarchical softmax)",
        minimum=1,
        maximum=2**22,
    )
    mode: str = setting(
        "skipgram",
        "the architecture: skip-gram, or continuous bag of words (CBOW); gensim's sg",
        choices=("skipgram", "cbow"),
    )
    dim: int = setting(
        100, "embedding dimension; gensim's vector_size", minimum=1, maximum=65_536, inherited=True
    )
    window: int = setting(
        5,
        "context window: the maximum distance between a word and a context word",
        minimum=1,
        maximum=256,
    )
    negative: int = setting(
        5, "number of negative samples for each prediction", minimum=0, maximum=1024
    )
    ns_exponent: float = setting(
        0.75,
        "exponent of the word counts in negative sampling; 0 samples uniformly, and below 0 "
        "favours rare words",
        minimum=-10,
        maximum=10,
    )
    hierarchical_softmax: bool = setting(
        False,
        "use hierarchical softmax instead of negative sampling, so that --negative has no "
        "effect; gensim's hs",
    )
    sample: float | None = setting(
        None,
        "subsampling threshold: words above this frequency are randomly downsampled, and 0 keeps "
        "every token (default: 1e-4, or 1 / vocabulary size if that is larger)",
        minimum=0,
    )
    learning_rate: float | None = setting(
        None,
        "initial learning rate, which decays linearly to nearly 0; gensim's alpha (default: "
        "0.05, or up to 0.1 for skip-gram with a window under 5)",
        above=0,
    )
    dtype: str | None = like(DescentConfig, "dtype")
    subwords: bool = setting(
        False,
        "learn character n-grams too, as fastText does, so that out-of-vocabulary words get "
        "vectors",
    )
    min_ngram: int | None = _ngram("shortest character n-gram (default: 3, or 1 for Chinese)")
    max_ngram: int | None = _ngram("longest character n-gram (default: 6, or 4 for Chinese)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.negative == 0 and not self.hierarchical_softmax:
            raise JaxembError(
                "With --negative 0 there is nothing to learn from. "
                "Raise it, or pass --hierarchical-softmax."
            )
        if self.sample is not None and self.sample >= 1:
            raise JaxembError(
                f"--sample must be a frequency below 1, such as 1e-4, not {self.sample}."
            )
        if (self.min_ngram or self.max_ngram) and not (self.subwords or self.init):
            raise JaxembError("--min-ngram and --max-ngram need --subwords.")
        if self.subwords and self.split_state:
            raise JaxembError("--subwords cannot be used with --split-state. Leave one out.")
        if self.min_ngram and self.max_ngram and self.min_ngram > self.max_ngram:
            raise JaxembError(
                f"--min-ngram {self.min_ngram} is above --max-ngram {self.max_ngram}."
            )


class ResolvedWord2Vec(ResolvedSparse, Word2VecConfig):
    sample: float
    learning_rate: float
    dtype: str


CONFIG = Word2VecConfig
