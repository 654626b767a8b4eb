"""From prompts to their continuations."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxemb.errors import JaxembError, check_string, excerpt
from jaxemb.inference.decoding import NO_TOKEN, Decoder, Rules, search
from jaxemb.inference.options import GenerationOptions
from jaxemb.tokenizers.vocabulary import LINE_END_WORD, UNKNOWN_WORD, Vocabulary
from jaxemb.trained import Params

_BEAMS_AT_ONCE = 32
_INCOMPLETE = "\ufffd"

log = logging.getLogger(__name__)


class Script(NamedTuple):
    """How a model's tokens stand for text."""

    read: Callable[[str], list[int]]  # At least one token.
    write: Callable[[list[int], list[int]], str]  # A continuation, given its prompt.
    rules: Rules


def lines_of_words(vocabulary: Vocabulary, rows: int) -> Script:
    """Continues the prompt's last line to its end, with at least one word and never `<unk>`."""
    unknown, end = vocabulary.ids[UNKNOWN_WORD], vocabulary.ids[LINE_END_WORD]

    def read(prompt: str) -> list[int]:
        words = vocabulary.tokenizer(prompt.rstrip().rpartition("\n")[2])
        if strangers := [word for word in words if word not in vocabulary.ids]:
            listed = ", ".join(map(excerpt, strangers[:5]))
            log.warning("The model does not know %s, and reads <unk> instead.", listed)
        return [end, *(vocabulary.ids.get(word, unknown) for word in words)]

    def write(prompt: list[int], tokens: list[int]) -> str:
        return vocabulary.tokenizer.join([vocabulary.words[token] for token in tokens])

    return Script(read, write, Rules(end, np.arange(rows) != unknown, min_tokens=1))


def running_text(vocabulary: Vocabulary, rows: int) -> Script:
    """Continues to the end of text. An empty prompt starts a document."""
    subwords = vocabulary.subwords
    end, unknown = subwords.id("eos_token"), subwords.unknown_id

    def read(prompt: str) -> list[int]:
        [ids] = subwords.ids([prompt])
        subwords.warn_if_much_is_unknown(sum(id_ == unknown for id_ in ids), len(ids), "the prompt")
        if ids or end is not None:
            return ids or [end or 0]
        raise JaxembError("The prompt is empty, and this model has no token to start from.")

    def write(prompt: list[int], tokens: list[int]) -> str:
        """Bytes wait until their character is whole, and are dropped if it never is."""
        whole = subwords.decode(prompt + tokens)
        return whole[len(subwords.decode(prompt)) :].replace(_INCOMPLETE, "")

    allowed = subwords.spellable(rows) & (np.arange(rows) != unknown)
    return Script(read, write, Rules(NO_TOKEN if end is None else end, allowed))


def continue_texts(
    decoder: Decoder,
    params: Params,
    script: Script,
    prompts: Sequence[str],
    options: GenerationOptions,
    stream: Callable[[str], object] | None = None,
) -> list[str]:
    """`stream` gets each new piece of text as it is made."""
    for prompt in prompts:
        check_string(prompt, "A prompt")
    starts = list(map(script.read, prompts))
    if too_long := sum(len(start) > decoder.window for start in starts):
        log.warning("Of %d prompt(s), only the last %d tokens are read.", too_long, decoder.window)
    texts: list[str] = []
    shown, size, seen = 0, max(1, _BEAMS_AT_ONCE // options.beams), Counter[int]()
    for batch in (starts[first : first + size] for first in range(0, len(starts), size)):
        for made in search(
            decoder, params, batch, script.rules, options, occurrences=seen, stepwise=bool(stream)
        ):
            so_far = list(map(script.write, batch, made))
            if stream and len(so_far[0]) > shown:
                stream(so_far[0][shown:])
                shown = len(so_far[0])
        texts += so_far
    return texts


class Filler(NamedTuple):
    token: str
    score: float
