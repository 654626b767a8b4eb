"""word2vec's settings."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxemb.config import RunConfig, like, setting
from jaxemb.errors import JaxembError
from jaxemb.training.config import DescentConfig, ResolvedSparse, SparseConfig


def _ngram(which: str) -> Any:
    help = f"characters in an n-gram of --subwords: {which}"
    return setting(None, help, minimum=1, maximum=32)


@dataclass(frozen=True, kw_only=True)
class Word2VecConfig(SparseConfig):
    presets: ClassVar = {
        "tiny": {"dim": 32, "epochs": 5, "min_count": 1},
        # Mikolov et al. 2013b, section 4: for a corpus of a billion words or so.
        "paper": {"dim": 300, "negative": 15, "sample": 1e-5, "learning_rate": 0.025},
    }

    epochs: int | None = like(RunConfig, "epochs", usually="5, or up to 30 for a small one")
    batch_size: int | None = setting(
        None, "tokens a step, over all devices (default: to suit them)", minimum=1, maximum=2**22
    )
    mode: str = setting(
        "skipgram",
        "predict a word from each neighbour, or from their mean",
        choices=("skipgram", "cbow"),
    )
    dim: int = setting(100, "length of a word's vector", minimum=1, maximum=65_536, inherited=True)
    window: int = setting(5, "the furthest that a context word can be", minimum=1, maximum=256)
    negative: int = setting(5, "noise words for each prediction", minimum=0, maximum=1024)
    ns_exponent: float = setting(
        0.75,
        "draw noise words by their count to this power; 0 draws all alike",
        minimum=-10,
        maximum=10,
    )
    hierarchical_softmax: bool = setting(False, "predict through a Huffman tree instead of noise")
    sample: float | None = setting(
        None,
        "thin out words more frequent than this; 0 keeps all "
        "(default: 1e-4, or 1 / vocabulary size if that is more)",
        minimum=0,
    )
    learning_rate: float | None = setting(
        None,
        "the first step's learning rate, which then falls to 0 "
        "(default: 0.05, or up to 0.1 for skip-gram with a window under 5)",
        above=0,
    )
    dtype: str | None = like(DescentConfig, "dtype")
    subwords: bool = setting(
        False, "learn character n-grams too, which give vectors to unseen words"
    )
    min_ngram: int | None = _ngram("the shortest (default: 3, or 1 for Chinese)")
    max_ngram: int | None = _ngram("the longest (default: 6, or 4 for Chinese)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.negative == 0 and not self.hierarchical_softmax:
            raise JaxembError(
                "With --negative 0 there is nothing to learn from. "
                "Raise it, or pass --hierarchical-softmax."
            )
        if self.sample is not None and self.sample >= 1:
            raise JaxembError(
                f"--sample is a share of the tokens, such as 1e-4, not {self.sample}."
            )
        if (self.min_ngram or self.max_ngram) and not (self.subwords or self.init):
            raise JaxembError("--min-ngram and --max-ngram are for --subwords, so give that too.")
        if self.subwords and self.split_state:
            raise JaxembError("--subwords needs whole tables, which --split-state gives up.")
        if self.min_ngram and self.max_ngram and self.min_ngram > self.max_ngram:
            raise JaxembError(
                f"--min-ngram {self.min_ngram} is above --max-ngram {self.max_ngram}."
            )


class ResolvedWord2Vec(ResolvedSparse, Word2VecConfig):
    sample: float
    learning_rate: float
    dtype: str


CONFIG = Word2VecConfig
