"""The likeliest tokens for each mask in a text."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.batching import power_of_two
from jaxemb.distributed.parallel import full_precision
from jaxemb.errors import JaxembError, UnableError, excerpt
from jaxemb.inference.transformer import Filler
from jaxemb.models.bert.config import BERTConfig
from jaxemb.models.bert.model import BERT
from jaxemb.trained import Params, Trained

_MASK = "[MASK]"
_NARROWEST = 16


def check_has_head(trained: Trained[BERTConfig]) -> None:
    if "masked_head" not in trained.params or trained.vocabulary.subwords.id("mask_token") is None:
        raise UnableError(
            "This model was saved without its head for masked tokens. Use the pre-trained BERT "
            "that it came from, or give it a new head with `train bert --init`."
        )


def fill_masks(trained: Trained[BERTConfig], text: str, top: int) -> list[list[Filler]]:
    """A text that is too long for the model gives each mask the window around it."""
    check_has_head(trained)
    module, subwords = BERT.from_config(trained.config), trained.vocabulary.subwords
    [ids] = subwords.ids([text.replace(_MASK, subwords.specials["mask_token"])])
    masks = np.flatnonzero(np.array(ids) == subwords.id("mask_token"))
    if not len(masks):
        raise JaxembError(f"{excerpt(text)} has no mask. Put {_MASK} where a token is missing.")
    subwords.warn_if_much_is_unknown(sum(id_ == subwords.unknown_id for id_ in ids), len(ids))
    before, after = subwords.frame
    room = module.positions - len(before) - len(after)
    spellable = np.flatnonzero(subwords.spellable(module.vocab_size))

    def fillers(mask: int) -> list[Filler]:
        start = max(0, min(mask - room // 2, len(ids) - room))
        window = [*before, *ids[start : start + room], *after]
        width = min(power_of_two(len(window), _NARROWEST), module.positions)
        tokens = np.pad(np.array(window, np.int32), (0, width - len(window)))
        position = len(before) + mask - start
        probs = np.asarray(_mask_probs(module, trained.params, tokens, len(window), position))
        best = spellable[np.argsort(-probs[spellable], kind="stable")[:top]]
        return [Filler(subwords.labels[id_], float(probs[id_])) for id_ in best]

    return [fillers(mask) for mask in masks.tolist()]


@functools.partial(jax.jit, static_argnums=0)
@full_precision()
def _mask_probs(
    module: BERT, params: Params, tokens: Int[Array, " T"], length: Array, position: Array
) -> Float[Array, " V"]:
    attention_mask = jnp.arange(len(tokens))[None] < length
    outputs: Any = module.apply(
        {"params": params}, tokens[None], attention_mask, masked=position[None, None], pairs=False
    )
    return jax.nn.softmax(outputs[0][0, 0])
