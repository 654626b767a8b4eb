"""The settings that depend on the model and the training file, for users who leave them open."""

import dataclasses
import logging
import math

from jaxemb.config import flag, with_default_epochs
from jaxemb.errors import JaxembError
from jaxemb.finetuning.backbone import Backbone
from jaxemb.finetuning.config import FinetuneConfig
from jaxemb.task import PER_TOKEN, QA_MAX_LENGTH

_MAX_LENGTH = 512
_LM_WEIGHT = 0.5
_MOST_SCORINGS = 10
_TRAINED_FOR_EACH_SCORED = 7  # Then scoring takes about a twentieth of the time.

log = logging.getLogger(__name__)


def for_model(config: FinetuneConfig, backbone: Backbone) -> FinetuneConfig:
    freeze, recipe = config.freeze or backbone.always_frozen, backbone.recipe
    has_lm_loss = backbone.language_loss and not freeze
    if config.lm_weight and not has_lm_loss:
        raise JaxembError("--lm-weight is for a GPT that is not frozen. Leave it out.")
    if backbone.positions and (config.max_length or 0) > backbone.positions:
        raise JaxembError(
            f"--max-length is {config.max_length}, but the model has {backbone.positions} "
            "positions. Lower it."
        )
    _warn_of_idle_settings(config, is_transformer=bool(backbone.positions))
    lm_weight = _LM_WEIGHT if has_lm_loss and config.task not in PER_TOKEN else 0.0
    return dataclasses.replace(
        config,
        max_length=config.max_length or max_length(config.task or "", backbone),
        learning_rate=config.learning_rate or recipe.rate,
        dropout=recipe.dropout if config.dropout is None else config.dropout,
        lm_weight=lm_weight if config.lm_weight is None else config.lm_weight,
    )


def _warn_of_idle_settings(config: FinetuneConfig, *, is_transformer: bool) -> None:
    idle = ["encoder_dim"] if is_transformer else ["remat", "attention_dropout"]
    for name in idle + ["overlap"] * (config.task != "qa"):
        if getattr(config, name) != getattr(FinetuneConfig, name):
            log.warning("%s has no effect on this model and task.", flag(name))


def max_length(task: str, backbone: Backbone) -> int:
    usual = QA_MAX_LENGTH if task == "qa" else _MAX_LENGTH
    return min(usual, backbone.positions or usual)


def for_data(
    config: FinetuneConfig, backbone: Backbone, instances: int, dev_instances: int, devices: int
) -> FinetuneConfig:
    """A small file takes smaller batches and more epochs, so that it still has enough steps."""
    usual = 32 if instances >= 2000 else 16 if instances >= 200 else 8
    size = config.batch_size or max(usual, devices)
    epoch, recipe = math.ceil(instances / size), backbone.recipe
    least = 1 if epoch >= recipe.long_epoch else recipe.epochs[0]
    config = with_default_epochs(config, recipe.steps / epoch, least=least, most=recipe.epochs[-1])
    every = _valid_every(config.total_steps(epoch), epoch, instances / dev_instances)
    return dataclasses.replace(
        config, batch_size=size, valid_every=config.valid_every or every, devices=devices
    )


def _valid_every(steps: int, epoch: int, train_to_dev: float) -> int:
    """A long run may be at its best within an epoch, so a small dev file is scored more often."""
    epochs = math.ceil(steps / epoch)
    in_an_epoch = min(_MOST_SCORINGS // epochs, int(train_to_dev / _TRAINED_FOR_EACH_SCORED))
    return math.ceil(epoch * math.ceil(epochs / _MOST_SCORINGS) / max(in_an_epoch, 1))
