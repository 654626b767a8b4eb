"""From a corpus to a finished run."""

import dataclasses
import functools
import logging
from typing import TYPE_CHECKING, Any

from jaxemb import models
from jaxemb.config import TrainConfig, build_config
from jaxemb.errors import JaxembError
from jaxemb.files.reading import Decoding, PathLike
from jaxemb.files.writing import local_path
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.corpus import Corpus, CorpusSummary, holds
from jaxemb.text.sources import CorpusLike, Source, open_source
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.verbs import reading, resuming
from jaxemb.verbs.load import load, load_run
from jaxemb.verbs.model import Model
from jaxemb.verbs.runs import in_run

if TYPE_CHECKING:
    from jaxemb.contracts import Trained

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

    def work(run: Run) -> Model:
        init = getattr(requested, "init", None)
        parent = init and functools.cache(lambda: _read_parent(model, init, run, requested.devices))
        held_out = None if valid is None else _open(valid, requested, run)
        source = _open(corpus, requested, run, held_out)
        named = dataclasses.replace(requested, valid=held_out.name if held_out else None)
        return _train(
            run, resuming.Request(model, named, source, held_out, overwrite, progress, parent)
        )

    return in_run(out, work)


def _read_parent(model: str, source: str, run: Run, devices: int | None) -> "Trained[Any]":
    if local_path(source).resolve() == run.path.resolve():
        raise JaxembError("--init and --out are the same run, which would be lost. Change --out.")
    from jaxemb.parallel import split_cpu

    split_cpu(devices)  # Loading starts JAX.
    weights = load(source)._weights
    if not weights or weights.model != model:
        found = weights.model if weights else "a vector file"
        raise JaxembError(f"--init {source} is {found}, and {model} can start only from {model}.")
    return weights.trained


def _open(
    corpus: CorpusLike, config: TrainConfig, run: Run, held_out: Source | None = None
) -> Source:
    return open_source(
        corpus,
        Decoding(config.encoding, config.lenient),
        text_field=config.text_field,
        skip=run.path,
        held_out=held_out.files if held_out else (),
        seams=reading.seams_for(type(config)),
    )


def _train(run: Run, request: resuming.Request) -> Model:
    record = resuming.record_to_continue(
        run, request.model, request.config, overwrite=request.overwrite
    )
    # New text goes into a staging file, so that a bad corpus costs an existing run nothing.
    read = functools.partial(reading.read_corpus, request, run.staged_tokens)
    if not (corpus := record and _stored_corpus(run, record, request.source)):
        goes_on = record and not request.overwrite and (run.tokenizer / "tokenizer.json").exists()
        corpus = read(Vocabulary.load(run.tokenizer).tokenizer.subwords if goes_on else None)
    valid = _read_held_out(run, request, corpus.vocabulary)
    if record and not resuming.has_same_text(run, record, request, corpus, valid):
        record = None
        if corpus.path == run.tokens:  # Starting again removes that file.
            corpus = read()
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


def _read_held_out(run: Run, request: resuming.Request, vocabulary: Vocabulary) -> Corpus | None:
    if not (source := request.valid):
        return None
    valid = reading.read_held_out(
        request.model, request.config, source, run.staged_valid, vocabulary
    )
    if (unknown := valid.summary.unknown / valid.summary.tokens) > 0.25:
        log.warning(
            "%.0f%% of the tokens in %s are outside the vocabulary and count as <unk>, which makes "
            "its perplexity misleading. Check --valid, --min-count and --tokenizer.",
            *(100 * unknown, source.name),
        )
    return valid
