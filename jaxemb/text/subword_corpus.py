"""The file of ids of a model that reads subwords."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from jaxemb.text.corpus import ID_MASK, Corpus, CorpusSummary, append_ids, no_words
from jaxemb.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from jaxemb.text.subwords import Subwords


def store_subwords(
    batches: Iterable[Int[np.ndarray, " N"]],
    subwords: "Subwords",
    path: Path,
    name: str,
    report: Callable[[int], None] = lambda tokens: None,
) -> Corpus:
    """Writes the ids of the corpus `name` to `path`, and counts them."""
    counts = np.zeros(len(subwords), np.int64)
    digest = hashlib.sha256(json.dumps(subwords.tokens).encode())
    path.unlink(missing_ok=True)
    for ids in batches:
        append_ids(path, ids)
        digest.update(ids.data)
        counts += np.bincount(ids & ID_MASK, minlength=len(counts))
        report(int(counts.sum()))
    if not (total := int(counts.sum())):
        raise no_words(name)
    unknown = 0 if subwords.unknown_id is None else int(counts[subwords.unknown_id])
    subwords.warn_if_much_is_unknown(unknown, total, name)
    summary = CorpusSummary(total, None, ids=total, digest=digest.hexdigest(), unknown=unknown)
    return Corpus(path, Vocabulary.of_subwords(subwords, counts), summary)
