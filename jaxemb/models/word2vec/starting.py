"""word2vec's first tables, where it carries on from another model."""

import logging

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

from jaxemb.contracts import Params, Parent
from jaxemb.models.word2vec.config import Word2VecConfig
from jaxemb.models.word2vec.ngrams import Spellings, spellings_for
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.vectors.table import VectorTable

log = logging.getLogger(__name__)


def carry_over(config: Word2VecConfig, parent: Parent, vocabulary: Vocabulary) -> Params:
    table, run = parent.table, parent.trained
    start = {"inputs": table.vectors}
    # New counts give a new Huffman tree, in which the old nodes' weights mean nothing.
    if run and not (config.hierarchical_softmax or run.config.hierarchical_softmax):
        start["outputs"] = run.params["outputs"]
    else:
        log.info(
            "Only the words' vectors carry over from %s. The output weights are new.", config.init
        )
    if spellings := spellings_for(config, vocabulary):
        start["ngrams"] = _first_ngrams(spellings, table)
    if table.ngrams:
        new = table.ngrams.spell(vocabulary.words[len(table.words) :])[0]
        start["inputs"] = np.concatenate([table.vectors, new])
    return start


def _first_ngrams(spellings: Spellings, table: VectorTable) -> Float[np.ndarray, "G D"]:
    """A row is the mean of its n-grams' earlier vectors, or without any, of its words'."""
    if not table.ngrams:
        uses = spellings.uses[: len(table.words)].T
        return uses @ table.vectors / np.maximum(uses.sum(axis=1), 1)[:, None]
    known = (earlier := table.ngrams.rows_of(spellings.keys)) >= 0
    sizes = np.bincount(spellings.rows).astype(np.float32)
    entries = (1 / sizes[spellings.rows[known]], (spellings.rows[known], earlier[known]))
    return csr_array(entries, (len(sizes), len(table.ngrams.vectors))) @ table.ngrams.vectors
