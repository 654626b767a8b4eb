"""The model that --init names."""

import dataclasses
import functools
import logging
from collections.abc import Container
from typing import Any

from jaxemb import models
from jaxemb.api.load import load
from jaxemb.api.model import Model
from jaxemb.config import Config, TrainConfig, flag, inherited_fields
from jaxemb.data.corpus import Corpus
from jaxemb.data.reading import adapted
from jaxemb.errors import JaxembError
from jaxemb.runs.directory import Run
from jaxemb.runs.resume import check_spared
from jaxemb.tokenizers.vocabulary import LINE_END_WORD, UNKNOWN_WORD, Vocabulary
from jaxemb.tokenizers.words import Tokenizer, subword_tokenizer
from jaxemb.trained import Params, Parent, checksum

_LITTLE_OVERLAP = 0.25


log = logging.getLogger(__name__)


def read_parent(model: str, config: TrainConfig, run: Run, given: Model | None = None) -> Parent:
    """`given` is the model itself, if `init` was one."""
    from jaxemb.distributed.parallel import split_cpu

    source = config.warm_start or ""
    if not models.spec_of(model).warm_start:
        raise JaxembError(f"{model} cannot take --init: its ModelSpec has no warm_start.")
    check_spared(run, source if given is None else given._home, "--init")
    split_cpu(config.devices)  # Loading starts JAX.
    encoding = vars(config).get("source_encoding", "utf-8")
    read = functools.partial(load, source_encoding=encoding, lenient=config.lenient)
    loaded = read(source) if given is None else given
    weights, found = loaded._weights, loaded.info()["model"]
    same = weights.trained if weights and weights.model == model else None
    if not same and not config.grows:
        found = found if weights else "a vector file"
        raise JaxembError(f"--init {source} is {found}, and {model} can start only from {model}.")
    if not same and loaded._is_contextual:
        raise JaxembError(
            f"--init {source} is {found}, whose vectors depend on context. "
            "`jaxemb export` distils a table from it, which can be given instead."
        )
    return Parent(loaded._lexicon.table, same)


def parent_digest(parent: Parent) -> str:
    return checksum(parent.table.words, parent.params or parent.table.vectors)


def read_alike(config: Config, parent: Parent, given: Container[str]) -> Config:
    """`config`, reading its text as the parent did unless the user says otherwise."""
    names = (field.name for field in dataclasses.fields(config) if field.metadata["follows_init"])
    theirs = vars(parent.trained.config) if parent.trained else {}
    return dataclasses.replace(
        config, **{n: theirs[n] for n in names if n in theirs and n not in given}
    )


def handed_down(
    config: TrainConfig, parent: Parent, given: Container[str]
) -> tuple[Vocabulary | None, Tokenizer | None]:
    """The words and the tokenizer that the corpus is read with."""
    tokenizer = parent.table.tokenizer
    if running := config.running_text:
        assert tokenizer and tokenizer.subwords
        return None, subword_tokenizer(adapted(tokenizer.subwords, running))
    if tokenizer and "tokenizer" in given and config.tokenizer != tokenizer.name:
        tokenizer = None
    if tokenizer and config.predicts_text:  # Its prompts and scores go word by word.
        tokenizer = dataclasses.replace(tokenizer, phrases=())
    return parent.table.vocabulary(), tokenizer


def inherit(config: Config, parent: Parent, given: Container[str]) -> Config:
    """`config` with the shape of the model that it starts from."""
    shape: dict[str, Any] = {"dim": parent.table.dim}
    if run := parent.trained:
        shape = {field.name: getattr(run.config, field.name) for field in inherited_fields(config)}
    if ngrams := parent.table.ngrams:
        shape |= {"subwords": True, "min_ngram": ngrams.shortest, "max_ngram": ngrams.longest}
    fields = [field for field in dataclasses.fields(config) if field.name in shape]
    for field in fields:
        if field.name in given and getattr(config, field.name) != shape[field.name]:
            raise JaxembError(
                f"{flag(field.name)} cannot be chosen, since --init brings its own shape and "
                f"tokenizer, with {flag(field.name)} {shape[field.name]}. Leave it out."
            )
    return dataclasses.replace(config, **{field.name: shape[field.name] for field in fields})


def new_parts(config: TrainConfig, needed: Params, initial: Params) -> list[str]:
    """Those of a language model that --init lacks. A table's vectors do not depend on any."""
    names = sorted(needed.keys() - initial.keys()) if config.predicts_text else []
    if names:
        said = f"--init {config.warm_start} has no weights for these parts, which start afresh"
        caveat = (
            " The loss at step 0 therefore says little about that model, and a lower one later "
            "does not show that the vectors are better. `jaxemb compare --valid` scores those."
        )
        log.warning("%s: %s.%s", said, ", ".join(names), caveat if config.valid else "")
    return names


def overlap(corpus: Corpus) -> dict[str, Any]:
    """How a grown vocabulary's old words meet its corpus."""
    vocabulary = corpus.vocabulary
    seen = vocabulary.new_counts[: len(vocabulary.earlier)]
    are_words = [
        word not in (UNKNOWN_WORD, LINE_END_WORD) for word in vocabulary.words[: len(seen)]
    ]
    return {
        "old_words": len(seen),
        "old_words_seen": int((seen > 0).sum()),
        "new_words": len(vocabulary) - len(seen),
        "share_of_tokens": float(seen[are_words].sum() / corpus.summary.tokens),
    }


def report_start(
    config: TrainConfig, parent: Parent, corpus: Corpus, *, keeps_ngrams: bool
) -> None:
    found, source = overlap(corpus), config.warm_start
    text = (
        "{old_words_seen:,} of its {old_words:,} words are in the corpus, and make "
        "{share_of_tokens:.0%} of its tokens. {new_words:,} words are new."
    )
    log.info("--init %s: %s", source, text.format_map(found))
    if found["share_of_tokens"] < _LITTLE_OVERLAP:
        log.warning("That overlap is small. Check that --tokenizer cuts text as %s does.", source)
    if config.max_vocab and config.max_vocab <= found["old_words"]:
        log.warning("The old words all stay, so --max-vocab leaves no room for a new one.")
    if (ngrams := parent.table.ngrams) and not keeps_ngrams:
        log.warning("Only word2vec keeps n-grams, so unseen words will have no vectors.")
    elif ngrams and ngrams.keys is None:
        log.info("Of fastText's n-grams, those that occur in a listed word are kept.")
