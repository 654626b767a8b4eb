"""ELMo's options.json. Each option in one is either honoured or refused by name."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict

from jaxemb.config import flag
from jaxemb.errors import JaxembError, excerpt
from jaxemb.hub.settings import Stored
from jaxemb.models.elmo.characters import CHARACTERS
from jaxemb.models.elmo.config import ELMoConfig, filters_text
from jaxemb.text.tokenizers import CASED, TOKENIZERS, Tokenizer

# Their names, and ours for the same values.
_SAME = {
    "lstm.dim": "cells",
    "lstm.n_layers": "layers",
    "lstm.use_skip_connections": "skip",
    "lstm.cell_clip": "cell_clip",
    "lstm.proj_clip": "projection_clip",
    "char_cnn.embedding.dim": "char_dim",
    "char_cnn.n_highway": "highways",
    "char_cnn.max_characters_per_token": "word_length",
    "char_cnn.activation": "activation",
}
_WIDTH, _FILTERS, _CHARACTERS = "lstm.projection_dim", "char_cnn.filters", "char_cnn.n_characters"
_TOKENIZER = "jaxemb.tokenizer"  # Other readers pass it over.
_OFF_IF_ABSENT = {"skip": False, "cell_clip": 0, "projection_clip": 0, "highways": 0}
# These describe how the weights were trained, and change no vector.
_OF_TRAINING = {
    *("all_clip_norm_val", "all_clip_norm", "batch_size", "dropout", "learning_rate", "n_epochs"),
    *("n_negative_samples_batch", "n_tokens_vocab", "n_train_tokens", "sample_softmax"),
    *("clip_grad_norm", "lr_decay_steps", "unroll_steps"),
}
_ALLENNLP_WORD_LENGTH = 50
_ONLY = {"bidirectional": True, "share_embedding_softmax": False}


def read_options(path: Path) -> tuple[ELMoConfig, Tokenizer]:
    stored = Stored(path)
    stored.values = dict(_flattened(stored.values))
    known = {*_SAME, _WIDTH, _FILTERS, _CHARACTERS, _TOKENIZER, *_OF_TRAINING, *_ONLY}
    if unknown := sorted(stored.values.keys() - known):
        raise JaxembError(
            f"{path} has the option {excerpt(unknown[0])}, which jaxemb cannot honour. "
            "Delete it if it concerns only training."
        )
    stored.require(_ONLY)
    # The count is 261 for training and 262 afterwards, with the same table for both.
    if (count := stored.get(_CHARACTERS, CHARACTERS)) not in (CHARACTERS, CHARACTERS + 1):
        raise stored.unsupported(_CHARACTERS, count, f"{CHARACTERS} or {CHARACTERS + 1}")
    names = _SAME | {_WIDTH: "dim", _FILTERS: "filters"}
    values: dict[str, Any] = _OFF_IF_ABSENT | {
        ours: stored.values[n] for n, ours in names.items() if n in stored.values
    }
    if missing := [theirs for theirs, ours in names.items() if ours not in values]:
        raise JaxembError(f"{path} lacks the option {missing[0]}, which a character ELMo has.")
    filters = stored.get(_FILTERS, [[1, 32]])
    if not all(isinstance(pair, list) and list(map(type, pair)) == [int, int] for pair in filters):
        raise stored.unsupported(_FILTERS, filters, "pairs of a width and a number")
    values |= {"dim": 2 * stored.get(_WIDTH, 512), "filters": filters_text(filters)}
    try:
        config = ELMoConfig(**values)
    except JaxembError as error:
        raise JaxembError(f"{path} is unusable: {_in_their_words(str(error), names)}") from None
    return config, stored.choice(_TOKENIZER, CASED, TOKENIZERS)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted name. A null is as good as absent."""
    for key, value in values.items():
        if isinstance(value, dict) and prefix.count(".") < 2:
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _in_their_words(message: str, names: Mapping[str, str]) -> str:
    for theirs, ours in names.items():
        message = message.replace(f"{flag(ours)} ", f"{'twice ' * (theirs == _WIDTH)}{theirs} ")
    return message


def written_options(config: ELMoConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    if not config.reads_spellings or tokenizer.subwords:
        raise JaxembError(
            "--format elmo is for a model that reads whole words by their characters, and this one "
            f"was trained with {'subwords' if tokenizer.subwords else '--encoder words'}."
        )
    values = {theirs: getattr(config, ours) for theirs, ours in _SAME.items()}
    values |= {name: values[name] or None for name in values if name.endswith("_clip")}
    values |= {
        _WIDTH: config.dim // 2,
        _FILTERS: config.filter_shapes,
        _CHARACTERS: CHARACTERS + 1,
        _TOKENIZER: tokenizer.name,
    }
    return unflatten_dict(values, sep=".")


def limits_elsewhere(config: ELMoConfig) -> Iterator[str]:
    """The shapes that the format can hold and its first readers cannot."""
    if config.word_length != _ALLENNLP_WORD_LENGTH:
        yield f"AllenNLP needs --word-length {_ALLENNLP_WORD_LENGTH}"
    if not config.skip:
        yield "AllenNLP needs skip connections"
    if min(config.cells, sum(number for _, number in config.filter_shapes)) <= config.dim // 2:
        yield "bilm-tf needs more cells, and more filters, than half of --dim"
