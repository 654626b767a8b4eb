"""From a corpus to a finished run."""

import contextlib
import dataclasses
import logging
import tempfile
from typing import Any

from jaxemb import models
from jaxemb.config import TrainConfig, build_config
from jaxemb.files.reading import Decoding, PathLike
from jaxemb.files.writing import local_path
from jaxemb.progress import Meter, abbreviate
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.corpus import Corpus, CorpusSummary, build_corpus, holds
from jaxemb.text.sources import CorpusLike, Source, open_source
from jaxemb.text.tokenizers import get_tokenizer
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.verbs import resuming
from jaxemb.verbs.load import load_run
from jaxemb.verbs.model import Model

log = logging.getLogger(__name__)


def train(
    model: str,
    corpus: CorpusLike,
    *,
    out: PathLike | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Trains `model` on `corpus`, or carries on the run in `out` if it was started the same way.

    Args:
        model: A model's name, such as "word2vec".
        corpus: A file, folder or glob, a list of those, or any iterable of lines, each a string or
            a list of tokens. It is read once.
        out: The run directory. Without one, nothing is kept on disk.
        preset: Named settings, such as "tiny".
        config: A TOML file of settings, which override the preset's.
        overwrite: Whether to replace a finished run in `out`, or one that was started another way.
        progress: Whether to show progress on stderr.
        **settings: The command's flags, with underscores. They override all others.
    """
    kind, file = models.config_type(model), local_path(config) if config else None
    requested = build_config(kind, preset=preset, file=file, overrides=settings)
    decoding = Decoding(requested.encoding, requested.lenient)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        run = Run(local_path(folder))
        stack.enter_context(run.claim())
        source = open_source(corpus, decoding, text_field=requested.text_field, skip=run.path)
        return _train(run, model, requested, source, overwrite=overwrite, progress=progress)


def _train(
    run: Run, model: str, requested: TrainConfig, source: Source, *, overwrite: bool, progress: bool
) -> Model:
    record = resuming.record_to_continue(run, model, requested, overwrite=overwrite)
    corpus = None
    if record and source.stamp is not None and source.stamp == record.corpus["stamp"]:
        if run.result():
            return _already_finished(run, record)
        corpus = _stored_corpus(run, record)
    corpus = corpus or _read_corpus(run, source, requested, progress)
    if record and corpus.summary.digest != record.corpus["digest"]:
        if not overwrite:
            raise resuming.another_corpus(run, record, corpus, source.name)
        record = None
    if record and run.result():
        return _already_finished(run, record)

    # JAX is imported only now, so that a mistake in the input is reported at once.
    from jaxemb.verbs.fitting import train_run

    record = train_run(
        run,
        record,
        model=model,
        requested=requested,
        source=source,
        corpus=corpus,
        progress=progress,
    )
    return load_run(run, record)


def _already_finished(run: Run, record: RunRecord) -> Model:
    log.info("%s has already finished training. Pass --overwrite to train it again.", run.path)
    return load_run(run, record)


def _stored_corpus(run: Run, record: RunRecord) -> Corpus | None:
    names = [field.name for field in dataclasses.fields(CorpusSummary)]
    summary = CorpusSummary(**{name: record.corpus[name] for name in names})
    if not holds(run.tokens, summary):
        return None
    return Corpus(run.tokens, Vocabulary.load(run.tokenizer), summary)


def _read_corpus(run: Run, source: Source, config: TrainConfig, progress: bool) -> Corpus:
    """Reads the text into a staging file, so that a bad corpus costs an existing run nothing."""
    with Meter("reading", visible=progress) as meter:
        corpus = build_corpus(
            source,
            run.staged_tokens,
            get_tokenizer(config.tokenizer),
            min_count=config.min_count,
            max_vocab=config.max_vocab,
            report=lambda tokens: meter.update(tokens, f"{abbreviate(tokens)} tokens"),
        )
        meter.say(f"read {corpus.summary.tokens:,} tokens; {len(corpus.vocabulary):,} words kept")
    return corpus
