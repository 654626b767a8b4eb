"""The model that --init names."""

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from jaxemb import models
from jaxemb.config import Config, GrowingConfig, flag, inherited_fields
from jaxemb.errors import JaxembError
from jaxemb.storage.run import Run
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.verbs.load import load
from jaxemb.verbs.runs import is_run

if TYPE_CHECKING:
    from jaxemb.contracts import Parent

_LITTLE_OVERLAP = 0.25

log = logging.getLogger(__name__)


def read_parent(model: str, source: str, run: Run, devices: int | None) -> "Parent":
    if is_run(source, run):
        raise JaxembError("--init and --out are the same run, which would be lost. Change --out.")
    from jaxemb.contracts import Parent
    from jaxemb.parallel import split_cpu

    split_cpu(devices)  # Loading starts JAX.
    loaded = load(source)
    weights, found = loaded._weights, loaded.info()["model"]
    same = weights.trained if weights and weights.model == model else None
    if not same and not issubclass(models.config_type(model), GrowingConfig):
        found = found if weights else "a vector file"
        raise JaxembError(f"--init {source} is {found}, and {model} can start only from {model}.")
    if not same and loaded._is_contextual:
        raise JaxembError(
            f"--init {source} is {found}, whose vectors depend on context. "
            "`jaxemb export` distils a table from it, which can be given instead."
        )
    return Parent(loaded._lexicon.table, same)


def inherit(config: Config, parent: "Parent") -> Config:
    """`config` with the shape of the model that it starts from."""
    shape: dict[str, Any] = {"dim": parent.table.dim}
    if run := parent.trained:
        shape = {field.name: getattr(run.config, field.name) for field in inherited_fields(config)}
    if ngrams := parent.table.ngrams:
        shape |= {"subwords": True, "min_ngram": ngrams.shortest, "max_ngram": ngrams.longest}
    fields = [field for field in dataclasses.fields(config) if field.name in shape]
    for field in fields:
        if getattr(config, field.name) not in (field.default, shape[field.name]):
            raise JaxembError(
                f"{flag(field.name)} cannot be chosen, since --init brings its own shape and "
                f"tokenizer, with {flag(field.name)} {shape[field.name]}. Leave it out."
            )
    return dataclasses.replace(config, **{field.name: shape[field.name] for field in fields})


def overlap(vocabulary: Vocabulary) -> dict[str, Any]:
    """How a grown vocabulary's old words meet its corpus."""
    old, counts = len(vocabulary.earlier), vocabulary.new_counts
    return {
        "old_words": old,
        "old_words_seen": int((counts[:old] > 0).sum()),
        "new_words": len(vocabulary) - old,
        "share_of_tokens": float(counts[:old].sum() / counts.sum()),
    }


def report_overlap(vocabulary: Vocabulary, source: str) -> None:
    found = overlap(vocabulary)
    text = (
        "{old_words_seen:,} of its {old_words:,} words are in the corpus, and make "
        "{share_of_tokens:.0%} of the tokens trained on. {new_words:,} words are new."
    )
    log.info("--init %s: %s", source, text.format_map(found))
    if found["share_of_tokens"] < _LITTLE_OVERLAP:
        log.warning(
            "That overlap is small. Check that --tokenizer writes words as %s does.", source
        )
