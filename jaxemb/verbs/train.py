"""From a corpus to a finished run."""

import contextlib
import dataclasses
import logging
import shutil
import tempfile
import weakref
from typing import Any

from jaxemb import models
from jaxemb.config import TrainConfig, build_config
from jaxemb.errors import JaxembError
from jaxemb.files.reading import Decoding, PathLike
from jaxemb.files.writing import local_path
from jaxemb.progress import Meter, abbreviate
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.corpus import Corpus, CorpusSummary, build_corpus, encode_corpus, holds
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
    valid: CorpusLike | None = None,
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
        out: The run directory. Without one, a temporary one lasts as long as the model does.
        valid: Held-out text, in any form that `corpus` takes, by which a language model's best
            checkpoint is chosen.
        preset: Named settings, such as "tiny".
        config: A TOML file of settings, which override the preset's.
        overwrite: Whether to replace a finished run in `out`, or one that was started another way.
        progress: Whether to show progress on stderr.
        **settings: The command's flags, with underscores. They override all others.
    """
    kind, file = models.config_type(model), local_path(config) if config else None
    requested = build_config(kind, preset=preset, file=file, overrides=settings)
    valid = requested.valid if valid is None else valid
    if valid is not None and not requested.predicts_text:
        able = [name for name in models.names() if models.config_type(name).predicts_text]
        raise JaxembError(f"{model} has no held-out loss. --valid is for: {', '.join(able)}.")

    with contextlib.ExitStack() as on_failure:
        if temporary := out is None:
            out = tempfile.mkdtemp(prefix="jaxemb-")
            on_failure.callback(shutil.rmtree, out, ignore_errors=True)
        run = Run(local_path(out))
        with run.claim():
            held_out = None if valid is None else _open(valid, requested, run)
            source = _open(corpus, requested, run, held_out)
            requested = dataclasses.replace(requested, valid=held_out.name if held_out else None)
            request = resuming.Request(model, requested, source, held_out, overwrite, progress)
            trained = _train(run, request)
        if temporary:
            weakref.finalize(trained, on_failure.pop_all().close)
    return trained


def _open(
    corpus: CorpusLike, config: TrainConfig, run: Run, held_out: Source | None = None
) -> Source:
    return open_source(
        corpus,
        Decoding(config.encoding, config.lenient),
        text_field=config.text_field,
        skip=run.path,
        held_out=held_out.files if held_out else (),
        exact_lines=config.predicts_text,
    )


def _train(run: Run, request: resuming.Request) -> Model:
    record = resuming.record_to_continue(run, request)
    corpus = (record and _stored_corpus(run, record, request.source)) or _read_corpus(run, request)
    valid = _read_held_out(run, request.valid, corpus.vocabulary) if request.valid else None
    if record and not resuming.has_same_text(run, record, request, corpus, valid):
        record = None
        if corpus.path == run.tokens:  # Starting again removes that file.
            corpus = _read_corpus(run, request)
    if record and run.result():
        log.info("%s has already finished training. Pass --overwrite to train it again.", run.path)
        return load_run(run, record)

    # JAX is imported only now, so that a mistake in the input is reported at once.
    from jaxemb.verbs.fitting import train_run

    return load_run(run, train_run(run, record, request, corpus, valid))


def _stored_corpus(run: Run, record: RunRecord, source: Source) -> Corpus | None:
    """The run's own copy, if the files are unchanged. A finished run needs no tokens."""
    names = [field.name for field in dataclasses.fields(CorpusSummary)]
    summary = CorpusSummary(**{name: record.corpus[name] for name in names})
    unchanged = source.stamp is not None and source.stamp == record.corpus["stamp"]
    if not unchanged or not (run.result() or holds(run.tokens, summary)):
        return None
    return Corpus(run.tokens, Vocabulary.load(run.tokenizer), summary)


def _read_corpus(run: Run, request: resuming.Request) -> Corpus:
    """Reads the text into a staging file, so that a bad corpus costs an existing run nothing."""
    source, config = request.source, request.config
    if own := models.read_own_format(request.model, config, source.files, run.staged_tokens):
        return own
    with Meter("reading", visible=request.show_progress) as meter:
        corpus = build_corpus(
            source,
            run.staged_tokens,
            get_tokenizer(config.tokenizer),
            min_count=config.min_count,
            max_vocab=config.max_vocab,
            report=lambda tokens: meter.update(tokens, f"{abbreviate(tokens)} tokens"),
        )
        meter.say(f"read {corpus.summary.tokens:,} tokens; {len(corpus.vocabulary):,} words kept")
    return corpus.with_markers() if config.predicts_text else corpus


def _read_held_out(run: Run, source: Source, vocabulary: Vocabulary) -> Corpus:
    valid = encode_corpus(source, run.staged_valid, vocabulary)
    if (unknown := valid.unknown_tokens() / valid.summary.tokens) > 0.25:
        log.warning(
            "%.0f%% of the tokens in %s are outside the vocabulary and count as <unk>, which makes "
            "its perplexity misleading. Check --valid, --min-count and --tokenizer.",
            *(100 * unknown, source.name),
        )
    return valid
