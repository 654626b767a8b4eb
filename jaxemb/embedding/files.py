"""Embeds a file of texts into an npz file, a batch at a time."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxemb.batching import batches_by_size
from jaxemb.embedding.pooling import Embedder, Layer, pool_states
from jaxemb.errors import JaxembError
from jaxemb.files.reading import Decoding, display_name, read_lines
from jaxemb.files.writing import atomic_file

_BATCH_CHARACTERS = 1 << 18

log = logging.getLogger(__name__)


def embed_file(
    embedder: Embedder,
    path: Path,
    out: Path,
    *,
    pool: str,
    layer: Layer,
    decoding: Decoding,
    overwrite: bool,
) -> dict[str, Any]:
    """Every line is a text, a blank one too, so that rows and lines stay aligned."""
    words: list[str] = []
    lengths, known = [], []
    rows = 0
    # The rows wait on disk, since an array's length is written before its values.
    with (
        atomic_file(out, overwrite=overwrite) as file,
        tempfile.TemporaryFile(dir=out.parent) as spool,
    ):
        for texts in batches_by_size(read_lines(path, decoding), _size, _BATCH_CHARACTERS):
            found = embedder(texts)
            pooled = pool_states(found, pool, layer)
            spool.write(pooled.tobytes())
            rows += len(pooled)
            words += found.words if pool == "word" else []
            lengths.append(found.lengths)
            known.append(found.known)
        if not sum(map(len, known)):
            raise JaxembError(
                f"Found no words in {display_name(path)}. Give it a text on each line."
            )
        spool.flush()
        shape = (rows, *pooled.shape[1:])
        arrays: dict[str, Any] = {"embeddings": np.memmap(spool, np.float32, "r", shape=shape)}
        arrays["lengths"], is_known = np.concatenate(lengths), np.concatenate(known)
        if pool == "word":
            arrays |= {"words": np.array(words), "known": is_known}
        np.savez(file, **arrays)

    warn_of_unknown_words(is_known)
    unknown = int((~is_known).sum())
    counts = {"texts": len(arrays["lengths"]), "words": len(is_known), "unknown": unknown}
    return {"out": str(out), "shape": list(shape)} | counts


def _size(line: str) -> int:
    return len(line) + 4  # A blank line costs a row too.


def warn_of_unknown_words(known: Bool[np.ndarray, " N"]) -> None:
    unknown, total = int((~known).sum()), len(known)
    if unknown > total / 4:
        log.warning(
            "%d of %d words have no vector: they are zeros, and means leave them out. "
            "Check that the text's language and --tokenizer suit the model.",
            *(unknown, total),
        )
