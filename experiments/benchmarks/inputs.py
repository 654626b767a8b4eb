"""The benchmarks' data, and the files that are made from it when a race first needs them."""

import functools
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxemb.io.reading import Decoding, read_lines
from jaxemb.tokenizers.words import get_tokenizer

VECTOR_ROWS, VECTOR_DIM = 400_000, 300


@dataclass(frozen=True)
class Inputs:
    data: Path
    scratch: Path
    stanford: Path | None = None
    peoples_daily: Path | None = None
    pword2vec: Path | None = None

    @property
    def wikipedia(self) -> Path:
        return self.data / "corpora" / "enwiki-17m.txt.xz"

    def raw(self, lines: int | None = None) -> Path:
        """The first lines of the Wikipedia text, or all, as they are written."""
        if not (path := self.scratch / f"raw-{lines}.txt").exists():
            with path.open("w", encoding="utf-8") as file:
                for line in itertools.islice(read_lines(self.wikipedia, Decoding()), lines):
                    print(line, file=file)
        return path

    def english(self, millions: int | None = None) -> Path:
        """The same in text8's style, or its first tokens: a to z, with a paragraph on each line."""
        if not (path := self.scratch / f"english-{millions}.txt").exists():
            left = millions * 1e6 if millions else math.inf
            with path.open("wb") as file:
                for line in read_lines(self.wikipedia, Decoding()):
                    if left > 0 and (words := re.findall(rb"[a-z]+", line.encode().lower())):
                        file.write(b" ".join(words) + b"\n")
                        left -= len(words)
        return path

    @functools.cached_property
    def chinese(self) -> tuple[Path, Path]:
        """`word/POS` text without its tags and spaces, and for gensim, with jaxemb's segments."""
        assert self.peoples_daily
        raw, segmented = self.scratch / "chinese.txt", self.scratch / "chinese-segmented.txt"
        lines = [
            "".join(token.rpartition("/")[0] or token for token in line.split())
            for line in read_lines(self.peoples_daily, Decoding())
        ]
        tokenizer = get_tokenizer("words")
        raw.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        segmented.write_text("".join(" ".join(tokenizer(line)) + "\n" for line in lines), "utf-8")
        return raw, segmented

    def vectors(self, rows: int = VECTOR_ROWS, dim: int = VECTOR_DIM) -> Path:
        """Random vectors as text, with the five digits that glove.6B has."""
        if not (path := self.scratch / f"vectors-{rows}x{dim}.txt").exists():
            rng, template = np.random.default_rng(0), "w%d" + " %.5g" * dim + "\n"
            with path.open("w") as file:
                file.write(f"{rows} {dim}\n")
                file.writelines(
                    template % (n, *rng.normal(0, 0.4, dim).tolist()) for n in range(rows)
                )
        return path
