"""From a corpus to a finished run."""

import contextlib
import dataclasses
import importlib.metadata
import logging
import tempfile
from typing import Any

from jaxemb import models
from jaxemb.config import TrainConfig, build_config
from jaxemb.contracts import Hardware
from jaxemb.errors import JaxembError
from jaxemb.files.reading import Decoding, PathLike
from jaxemb.files.writing import local_path
from jaxemb.progress import Meter, abbreviate
from jaxemb.storage.run import Run, RunRecord
from jaxemb.text.corpus import Corpus, CorpusSummary, build_corpus, holds
from jaxemb.text.sources import CorpusLike, Source, open_source
from jaxemb.text.tokenizers import get_tokenizer
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.vectors.formats import write_vectors
from jaxemb.verbs import resuming
from jaxemb.verbs.load import load_run, word_table
from jaxemb.verbs.model import Model
from jaxemb.version import VERSION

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
        overwrite: Whether to discard the run in `out` and start again.
        progress: Whether to show progress on stderr.
        **settings: The command's flags, with underscores. They override all others.
    """
    file = local_path(config) if config else None
    requested = build_config(
        models.config_type(model), preset=preset, file=file, overrides=settings
    )
    decoding = Decoding(requested.encoding, requested.lenient)
    with contextlib.ExitStack() as stack:
        run = Run(
            local_path(stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out)
        )
        stack.enter_context(run.claim())
        source = open_source(corpus, decoding, text_field=requested.text_field, skip=run.path)
        if record := None if overwrite else run.record():
            resuming.check_same_settings(run, record, model, requested)
        if record and run.result():
            if not _unchanged(source, record):
                _read_corpus(run, record, source, requested, progress)
            log.info("%s has already finished training. Pass --overwrite to train it again.", out)
            return load_run(run, record)
        stored = record and _unchanged(source, record) and _stored_corpus(run, record)
        prepared = stored or _read_corpus(run, record, source, requested, progress)
        return load_run(run, _train(run, record, model, requested, source, prepared, progress))


def _unchanged(source: Source, record: RunRecord) -> bool:
    return source.stamp is not None and source.stamp == record.corpus["stamp"]


def _stored_corpus(run: Run, record: RunRecord) -> Corpus | None:
    summary = CorpusSummary(
        *(record.corpus[field.name] for field in dataclasses.fields(CorpusSummary))
    )
    if not holds(run.tokens, summary):
        return None
    return Corpus(run.tokens, Vocabulary.load(run.tokenizer), summary)


def _read_corpus(
    run: Run, record: RunRecord | None, source: Source, config: TrainConfig, progress: bool
) -> Corpus:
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
    if record:
        resuming.check_same_corpus(run, record, corpus, source.name)
    return corpus


def _train(
    run: Run,
    record: RunRecord | None,
    model: str,
    requested: TrainConfig,
    source: Source,
    corpus: Corpus,
    progress: bool,
) -> RunRecord:
    # JAX is imported only now, so that a mistake in the input is reported at once.
    from jaxemb.training.loop import check_fits, fit

    family = models.family(model)
    devices = _devices(record, requested, family.useful_cores(requested, corpus))
    hardware = Hardware(devices[0].platform, len(devices))
    config = resuming.resumed_config(record, requested) if record else requested
    config = dataclasses.replace(family.resolve(config, corpus, hardware), devices=len(devices))
    # The job reads no tokens until it runs, by when they have moved from staging into the run.
    job = family.job(config, dataclasses.replace(corpus, path=run.tokens), hardware)
    check_fits(job, devices[0])
    if not record:
        record = _describe(model, requested, config, source, corpus)
        run.start(record)
    if corpus.path != run.tokens:
        corpus.vocabulary.save(run.tokenizer)
        corpus.path.replace(run.tokens)

    state, reached = fit(
        job,
        run,
        devices,
        seed=config.seed,
        checkpoint_every=config.checkpoint_every,
        show_progress=progress,
    )
    if reached.loss is None:
        raise JaxembError(
            f"Training found nothing to learn from in {source.name}: no two known words were "
            "ever together on a line. Check --min-count, --sample and --tokenizer."
        )
    table, parameters = word_table(model, state.params, corpus.vocabulary)
    write_vectors(table, run.vectors, "safetensors", overwrite=True)
    summary = {
        "steps": reached.step,
        "loss": reached.loss,
        "seconds": reached.seconds,
        "tokens_per_second": job.tokens_per_step * reached.step / reached.seconds,
        "devices": len(devices),
    }
    run.finish({"parameters": parameters, "summary": summary})
    return record


def _devices(record: RunRecord | None, requested: TrainConfig, useful_cores: int) -> list[Any]:
    """The devices asked for; or, if a run has begun, as many as it began with if they exist."""
    from jaxemb.parallel import choose_devices

    before = record.config["devices"] if record else None
    count = requested.devices or before
    devices = choose_devices(
        requested=count, useful_cores=useful_cores, exact=bool(requested.devices)
    )
    if before and before != len(devices):
        log.warning(
            "The run began on %d devices and carries on with %d, so its weights will differ a "
            "little from an unbroken run's.",
            *(before, len(devices)),
        )
    return devices


def _describe(
    model: str, requested: TrainConfig, config: TrainConfig, source: Source, corpus: Corpus
) -> RunRecord:
    libraries = ("jax", "flax", "orbax-checkpoint", "numpy", "rjieba")
    return RunRecord(
        model=model,
        requested=dataclasses.asdict(requested),
        config=dataclasses.asdict(config),
        corpus={"name": source.name, **dataclasses.asdict(corpus.summary), "stamp": source.stamp},
        versions={"jaxemb": VERSION}
        | {name: importlib.metadata.version(name) for name in libraries},
    )
