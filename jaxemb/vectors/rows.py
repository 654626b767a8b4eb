"""What all vector formats share: checks on the rows read, and keys made fit to write."""

import itertools
import logging
import re
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxemb.errors import JaxembError, excerpt
from jaxemb.tokenizers.words import Tokenizer
from jaxemb.vectors.ngrams import Ngrams
from jaxemb.vectors.table import VectorTable

MAX_DIM = 65_536

log = logging.getLogger(__name__)


def checked_table(
    name: str,
    words: list[str],
    vectors: Float[np.ndarray, "N D"],
    *,
    tokenizer: Tokenizer | None = None,
    counts: Int[np.ndarray, " N"] | None = None,
    ngrams: Ngrams | None = None,
) -> VectorTable:
    """A table of the rows read from the file `name`. Of repeated words the first is kept."""
    if len(words) != len(vectors):
        raise JaxembError(f"{name} has {len(words):,} words but {len(vectors):,} vectors.")
    if not vectors.size:
        raise JaxembError(f"{name} holds no vectors.")
    check_finite(name, words, vectors)
    if len(set(words)) < len(words):
        first_rows: dict[str, int] = {}
        keep = np.array([first_rows.setdefault(word, row) == row for row, word in enumerate(words)])
        example = excerpt(words[keep.argmin()])
        log.warning(
            "%s: %d rows repeat an earlier word, such as %s. The first vector of each is used.",
            *(name, (~keep).sum(), example),
        )
        words, vectors = list(first_rows), vectors[keep]
        counts = None if counts is None else counts[keep]
    return VectorTable(words, vectors, tokenizer, counts, ngrams)


def check_dim(name: str, dim: int) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise JaxembError(f"{name} claims vectors of {dim:,} values; the limit is {MAX_DIM:,}.")


def check_finite(name: str, words: list[str], vectors: Float[np.ndarray, "N D"]) -> None:
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(vectors.sum(axis=1, dtype=np.float64))
    if not finite.all():
        row = int(finite.argmin())
        raise JaxembError(
            f"{name}, row {row + 1} ({excerpt(words[row])}) holds NaN or infinity, as do "
            f"{(~finite).sum() - 1:,} more rows. The training that made it probably diverged."
        )


def check_row_count(name: str, promised: int, words: list[str]) -> None:
    # GloVe's header does not count the <unk> row that it appends.
    if len(words) != promised and words[promised:] != ["<unk>"]:
        cause = "is cut off" if len(words) < promised else "has been added to"
        raise JaxembError(
            f"{name} {cause}: its header promises {promised:,} rows, and it has {len(words):,}."
        )


def escape_keys(
    words: list[str], unfit: re.Pattern[str], stand_in: Callable[..., str]
) -> list[str]:
    """Replaces what `unfit` matches, which a format cannot hold. Distinct words stay distinct."""
    rows = [row for row, word in enumerate(words) if unfit.search(word)]
    if not rows:
        return words
    escaped, taken = list(words), set(words)
    for row in rows:
        base = unfit.sub(stand_in, words[row])
        numbered = (f"{base}_{number}" for number in itertools.count(2))
        escaped[row] = next(key for key in itertools.chain([base], numbered) if key not in taken)
        taken.add(escaped[row])
    log.warning(
        "%d words hold white space that this format cannot, and are escaped: %s becomes %s. "
        "The npz and safetensors formats keep words as they are.",
        *(len(rows), excerpt(words[rows[0]]), excerpt(escaped[rows[0]])),
    )
    return escaped


def keys_without_spaces(words: list[str]) -> list[str]:
    """Keys for the formats in which a space ends the key: `new york` becomes `new_york`."""
    return escape_keys(words, re.compile(r"[ \t\n\r\f\v\0\ufeff]|\A\Z"), lambda match: "_")
