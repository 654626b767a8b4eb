"""From a prompt to its continuation, for a model of words."""

import logging

import numpy as np
from jaxtyping import Float, Int

from jaxemb.errors import JaxembError, excerpt
from jaxemb.generation.options import GenerationOptions
from jaxemb.generation.search import Next, beam_search, sample
from jaxemb.text.vocabulary import LINE_END_WORD, UNKNOWN_WORD, Vocabulary

log = logging.getLogger(__name__)


def continue_text(
    predict: Next, vocabulary: Vocabulary, prompt: str, options: GenerationOptions
) -> str:
    """Continues the prompt's last line to its end, with at least one word and never `<unk>`."""
    if not isinstance(prompt, str):
        raise JaxembError(f"A prompt is a string, not {type(prompt).__name__}.")
    unknown, end = vocabulary.ids[UNKNOWN_WORD], vocabulary.ids[LINE_END_WORD]
    words = vocabulary.tokenizer(prompt.rstrip().rpartition("\n")[2])
    if strangers := [word for word in words if word not in vocabulary.ids]:
        listed = ", ".join(map(excerpt, strangers[:5]))
        log.warning("The model does not know %s, and reads <unk> instead.", listed)
    start = np.array([vocabulary.ids.get(word, unknown) for word in words], np.int32)

    def next_(continuations: Int[np.ndarray, "B T"]) -> Float[np.ndarray, "B V"]:
        starts = np.tile(start, (len(continuations), 1))
        log_probabilities = np.array(predict(np.hstack([starts, continuations])))
        log_probabilities[:, [unknown] if continuations.size else [unknown, end]] = -np.inf
        return log_probabilities

    tokens = (sample if options.samples else beam_search)(next_, end, options)
    return vocabulary.tokenizer.join([vocabulary.words[token] for token in tokens])
