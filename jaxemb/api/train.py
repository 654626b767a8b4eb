"""From a corpus to a finished run: read, resolve the settings, start the run, fit, finish."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from jaxemb import models, training
from jaxemb.api import validations, warm_start
from jaxemb.api.load import load_run
from jaxemb.api.model import Model
from jaxemb.config import TrainConfig, flag, is_tokenizer_file, read_settings, stored_settings
from jaxemb.data.corpus import Corpus, CorpusSummary, holds
from jaxemb.data.passages import Seams
from jaxemb.data.prepared import PreparedCorpus
from jaxemb.data.reading import Reader, given_subwords
from jaxemb.data.sources import CorpusLike, Source
from jaxemb.data.tfds import HELD_OUT
from jaxemb.distributed import hosts
from jaxemb.errors import JaxembError, plural
from jaxemb.evaluation.halves import Halves
from jaxemb.io.paths import PathLike
from jaxemb.progress import with_notices
from jaxemb.runs.directory import Run
from jaxemb.runs.resume import Attempt, open_run
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.trained import Params, Parent, Trained, checksum, count_parameters
from jaxemb.vectors.formats import write_vectors

if TYPE_CHECKING:
    from jaxemb.models.spec import ModelSpec
    from jaxemb.training.learner import Job


_NEED_HELD_OUT = ("valid_every", "patience", "stride")
_FEW_STEPS = 100


log = logging.getLogger(__name__)


@with_notices
def train(
    model: str,
    corpus: CorpusLike,
    *,
    out: PathLike | None = None,
    valid: CorpusLike | None = None,
    init: PathLike | Model | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Trains `model` on `corpus`, or resumes the run in `out` if it was started the same way.

    Args:
        model: A model's name, such as "word2vec".
        corpus: A file, folder or glob, a list of those, "tfds:NAME[:SPLIT]", what `prepare`
            made, or any iterable of lines, each a string or a list of tokens. It is read once.
        out: The run directory, here or on gs://. Without one, a temporary one lasts as long as the
            model does.
        valid: Held-out text, in any form that `corpus` takes. Its loss chooses a language model's
            best checkpoint. For word2vec, GloVe and the retriever, the summary's `valid_mrr` tells
            how well one half of each text finds the other, as in `compare`.
        init: The model to start from: a Model, or whatever `load` takes. With `valid`, the summary
            has the scores `before` and `after`, and a run that ends worse gives its first weights.
        preset: Named settings, such as "tiny".
        config: A TOML file of settings, which override the preset's.
        overwrite: Whether to replace a finished run in `out`, or one that was started another way.
        progress: Whether to show progress on stderr.
        **settings: The command's flags, with underscores. They override all others.

    Returns:
        The `Model`. Its `summary` tells how training ended.

    Example:
        >>> model = jaxemb.train("word2vec", "corpus.txt", out="runs/mine", window=10)
        >>> model.neighbors("king", top=5)
    """
    in_memory = init if isinstance(init, Model) else None
    settings["init"] = init if in_memory is None else repr(init)
    requested, given = read_settings(
        models.config_type(model), settings, preset=preset, file=config
    )
    valid = requested.valid if valid is None else valid
    if valid is None and (idle := [name for name in _NEED_HELD_OUT if name in given]):
        log.warning("%s has no effect without --valid.", flag(idle[0]))

    hosts.connect(requested.devices)
    with open_run(out, overwrite=overwrite) as attempt:
        request = Request(model, requested, given, attempt.run, progress, init=in_memory)
        # The first process reads the corpus into the run, where the others find it.
        ready = hosts.on_first(lambda: _start(attempt, request, corpus, valid))
        attempt.agree(tokens=True)
        about = hosts.gather(ready and _not_stored(ready))[0]
        if not about:
            log.info(
                "%s has already finished training. Pass --overwrite to train it again.", attempt.run
            )
        else:
            ready = hosts.together(lambda: ready or _join(attempt, request, **about))
            _fit(attempt, request, ready)
            attempt.agree()
        assert attempt.record
        attempt.owner = trained = load_run(attempt.run, attempt.record)
    trained._home = str(attempt.run.absolute())
    return trained


@dataclass
class Request:
    """A train command. `given` has the settings that the user named, even as the default."""

    model: str
    config: TrainConfig
    given: Mapping[str, Any]
    run: Run
    show_progress: bool = False
    source: Source | None = None
    init: Model | None = None  # If it was given as one, and not by name.

    @property
    def spec(self) -> "ModelSpec":
        return models.spec_of(self.model)

    @property
    def reader(self) -> Reader:
        return Reader(self.config, self.model, self._encode, self.given, self.show_progress)

    def _encode(self, *arguments: Any) -> Any:
        """Through this, a corpus can be found before the spec has imported JAX."""
        return self.spec.encode(*arguments)

    @functools.cached_property
    def parent(self) -> Parent | None:
        """It is read on first use, since a run that is resumed can do without."""
        if not self.config.warm_start:
            return None
        return warm_start.read_parent(self.model, self.config, self.run, self.init)

    def open(self, corpus: CorpusLike, held_out: Source | None = None) -> Source:
        """Finds the training text. A prepared corpus brings its settings."""
        reader = self.reader
        source = reader.open(
            corpus, skip=self.run.path, held_out=held_out.files if held_out else ()
        )
        self.config, self.source = reader.as_prepared(source).config, source
        return source

    def read(self, source: Source, path: Path, stored: Vocabulary | None = None) -> Corpus:
        """`stored` is the vocabulary of a run that is resumed."""
        if own := self.spec.read_corpus(self.config, source, path):
            return own
        earlier, tokenizer = None, None
        if stored:
            earlier, tokenizer = stored.before_growing(), stored.tokenizer
        elif self.parent:
            earlier, tokenizer = warm_start.handed_down(self.config, self.parent, self.given)
        return self.reader.read(
            source, path, tokenizer=tokenizer, earlier=earlier, finds_phrases=not stored
        )

    def derive(self, corpus: Corpus) -> Corpus:
        """With whatever the model works out from it, such as GloVe's counts."""
        from jaxemb.models.spec import Workplace

        place = Workplace(self.source, self.run, self.show_progress)
        return self.spec.prepare(self.config, corpus, place)


class _Ready(NamedTuple):
    """All that `fit` needs."""

    config: Any
    corpus: Corpus
    valid: Corpus | Halves | None
    job: "Job"
    devices: list[Any]
    validation: Any
    initial_params: Params | None
    new_parts: list[str]


def _start(
    attempt: Attempt, request: Request, corpus: CorpusLike, valid: CorpusLike | None
) -> _Ready | None:
    """None if the run has finished. Nothing in it changes until every refusal is past."""
    run, by_loss = attempt.run, request.config.predicts_text
    layout: Any = {} if by_loss else {"as_documents": True, "seams": Seams.BLANK_LINE}
    layout |= {"skip": run.path, "split": HELD_OUT}
    held_out = None if valid is None else request.reader.open(valid, **layout)
    request.config = dataclasses.replace(request.config, valid=held_out.name if held_out else None)
    source = request.open(corpus, held_out)

    attempt.compare_settings(request.model, request.config, request.given)
    for role, digest in _start_digests(request).items():
        attempt.compare_start(role, vars(request.config)[role], digest)
    if not attempt.record:
        _check_before_reading(request)
    if attempt.record and not attempt.overwrite:  # The text is read as it was when the run began.
        request.config = attempt.settings(request.config)
    elif request.parent:
        request.config = warm_start.read_alike(request.config, request.parent, request.given)

    scored: Corpus | Halves | None = Halves.read(held_out) if held_out and not by_loss else None

    # New text goes into a staging file, so that a bad corpus costs an existing run nothing.
    if not (read := _stored_corpus(attempt, request, source)):
        goes_on = attempt.record and not attempt.overwrite and Vocabulary.is_in(run.tokenizer)
        read = request.read(
            source, run.staged_tokens, Vocabulary.load(run.tokenizer) if goes_on else None
        )
    if held_out and by_loss:
        scored = _read_held_out(request, held_out, read.vocabulary)
    attempt.compare(
        "corpus", f"{read.summary.tokens:,} tokens from {source.name}", read.summary.digest
    )
    attempt.compare("valid", request.config.valid, _about(scored)["digest"] if scored else None)
    if attempt.is_finished:
        return None
    if not attempt.record and read.path == run.tokens:  # Starting again removes that file.
        read = request.read(source, run.staged_tokens)

    ready = _set_up(attempt, request, read, scored)
    _store(attempt, request, source, ready)
    return ready


def _about(valid: Corpus | Halves) -> dict[str, Any]:
    """What the run records of it."""
    if isinstance(valid, Halves):
        return {"texts": len(valid.firsts), "digest": valid.digest}
    return dataclasses.asdict(valid.summary)


def _set_up(
    attempt: Attempt, request: Request, corpus: Corpus, valid: Corpus | Halves | None
) -> _Ready:
    from jaxemb.distributed.parallel import Hardware
    from jaxemb.training.sharding import check_fits

    run, spec, parent = (
        attempt.run,
        request.spec,
        None if attempt.has_checkpoint else request.parent,
    )
    config: Any = attempt.settings(request.config)
    config = warm_start.inherit(config, parent, request.given) if parent else config
    corpus = dataclasses.replace(request, config=config).derive(corpus)
    config = spec.resolve_update(config, corpus) if parent and parent.trained else config
    devices = attempt.devices(config.devices, spec.useful_cores(config, corpus))
    hardware = Hardware.of(devices)
    config = dataclasses.replace(spec.resolve(config, corpus, hardware), devices=len(devices))
    job = spec.job(config, dataclasses.replace(corpus, moves_to=run.tokens), hardware)
    check_fits(job.learner, hardware)
    job.batches.check_divides(hardware.devices)
    if len(shape := spec.table(job.learner.shapes().params).shape) != 2 or shape[0] < len(
        corpus.vocabulary
    ):
        raise JaxembError(f"The spec's table has shape {shape}, and needs a row for each word.")

    validation = None
    if isinstance(valid, Corpus):
        held_out = dataclasses.replace(valid, moves_to=run.held_out)
        validation = validations.by_loss(spec, config, job, held_out, devices)
    elif valid:
        validation = validations.by_halves(spec, config, job, corpus.vocabulary, valid)
    if parent and config.grows:
        warm_start.report_start(config, parent, corpus, keeps_ngrams=bool(spec.ngrams))
    initial = (
        spec.warm_start(config, parent, corpus.vocabulary) if parent and spec.warm_start else None
    )
    new = warm_start.new_parts(config, job.learner.shapes().params, initial) if initial else []
    return _Ready(config, corpus, valid, job, devices, validation, initial, new)


def _store(attempt: Attempt, request: Request, source: Source, ready: _Ready) -> None:
    run, corpus, valid = attempt.run, ready.corpus, ready.valid
    if not attempt.record:
        inputs = {
            "name": source.name,
            **dataclasses.asdict(corpus.summary),
            "stamp": source.stamp,
            "valid": valid and _about(valid),
            "new_parts": ready.new_parts,
            "counts": corpus.counts and corpus.counts.name,
            **{role: digest() for role, digest in _start_digests(request).items()},
        }
        attempt.start(
            request.model, request.config, request.given, ready.config, ready.devices, inputs
        )
        if (trained := request.parent and request.parent.trained) and trained.pooling:
            from jaxemb.huggingface.sentences import write_pooling

            write_pooling(trained.pooling, run.pooling)
    if corpus.path != run.tokens:
        corpus.vocabulary.save(run.tokenizer)
        if not corpus.prepared:
            corpus.path.replace(run.tokens)
    if isinstance(valid, Corpus):
        valid.path.replace(run.held_out)
    run.share(run.tokenizer, run.pooling, run.tokens, run.held_out, *filter(None, [corpus.counts]))


def _fit(attempt: Attempt, request: Request, ready: _Ready) -> None:
    assert attempt.record
    run, config, job, corpus = attempt.run, ready.config, ready.job, ready.corpus
    params, *_, summary = training.fit(
        job.learner,
        job.batches,
        steps=job.steps,
        out=run,
        devices=ready.devices,
        validation=ready.validation,
        initial_params=ready.initial_params,
        steps_per_call=job.steps_per_call,
        progress=request.show_progress,
        **config.loop_options,
    )
    _check_learnt(job, summary, from_scratch=not config.warm_start)
    if new_parts := attempt.record.corpus.get("new_parts"):
        summary["new_parts"] = new_parts
    if (before := summary.get("before")) and summary["best_step"]:
        name = ready.validation.goal or "loss"
        scores = before[name], summary["after"][name]
        log.info("The validation %s was %.4f before training, and is %.4f after.", name, *scores)

    def finish() -> None:
        table = request.spec.word_table(Trained(config, params, corpus.vocabulary))
        write_vectors(table, run.vectors, "safetensors", overwrite=True)
        grown = {"init": warm_start.overlap(corpus)} if len(corpus.vocabulary.earlier) else {}
        run.finish({"parameters": count_parameters(params), "summary": summary | grown})

    hosts.on_first(finish)


def _start_digests(request: Request) -> dict[str, Callable[[], str]]:
    """For the settings that name a model or a tokenizer, a way to tell its content."""
    if request.config.warm_start:
        return {"init": lambda: warm_start.parent_digest(cast(Parent, request.parent))}
    if is_tokenizer_file(tokenizer := request.config.tokenizer):
        return {"tokenizer": lambda: checksum([given_subwords(tokenizer).backend.to_str()], ())}
    return {}


def _check_before_reading(request: Request) -> None:
    """Reading may take hours, and standard input can be read only once."""
    if request.config.devices:
        from jaxemb.distributed.parallel import training_devices

        training_devices(request.config.devices, useful_cores=1, before=None)
    if request.parent:
        warm_start.inherit(request.config, request.parent, request.given)


def _stored_corpus(attempt: Attempt, request: Request, source: Source) -> Corpus | None:
    """The run's own copy, if the files are unchanged. A finished run needs no tokens."""
    run, record = attempt.run, attempt.record
    may_differ = attempt.overwrite and is_tokenizer_file(request.config.tokenizer)
    if not record or may_differ or source.stamp is None or source.stamp != record.corpus["stamp"]:
        return None
    summary = stored_settings(CorpusSummary, record.corpus)
    is_there = attempt.is_finished or holds(run.tokens, summary)
    return Corpus(run.tokens, Vocabulary.load(run.tokenizer), summary) if is_there else None


def _read_held_out(request: Request, source: Source, vocabulary: Vocabulary) -> Corpus:
    valid = request.reader.read_held_out(source, request.run.staged_valid, vocabulary)
    if (unknown := valid.summary.unknown / valid.summary.tokens) > 0.25:
        log.warning(
            "%.0f%% of the tokens in %s are outside the vocabulary and count as <unk>, which makes "
            "its perplexity misleading. Check --valid, --min-count and --tokenizer.",
            *(100 * unknown, source.name),
        )
    return valid


def _not_stored(ready: _Ready) -> dict[str, Any]:
    """For the other processes: the held-out text's rare words, and any prepared corpus."""
    return {
        "rare": ready.valid.vocabulary.rare if isinstance(ready.valid, Corpus) else [],
        "prepared": ready.corpus.prepared,
    }


def _join(attempt: Attempt, request: Request, rare: list[str], prepared: str | None) -> _Ready:
    assert attempt.record
    run, stored = attempt.run, attempt.record.corpus
    vocabulary, summary = Vocabulary.load(run.tokenizer), stored_settings(CorpusSummary, stored)
    corpus = Corpus(run.tokens, vocabulary, summary)
    if prepared:
        if not (found := PreparedCorpus.at(prepared)):
            raise JaxembError(
                f"There is no {prepared} here, and every host reads a prepared corpus."
            )
        corpus = found.corpus(run.tokens, vocabulary, summary)
    corpus = dataclasses.replace(corpus, counts=stored["counts"] and run.path / stored["counts"])
    held_out, its_words = stored["valid"], dataclasses.replace(vocabulary, rare=rare)
    valid: Corpus | Halves | None = None
    if held_out and request.config.predicts_text:
        valid = Corpus(run.held_out, its_words, stored_settings(CorpusSummary, held_out))
    elif held_out:  # The first process scores them.
        valid = Halves("", (), ())
    return _set_up(attempt, request, corpus, valid)


def _check_learnt(job: "Job", summary: dict[str, Any], *, from_scratch: bool) -> None:
    """A run must not pass random or exploded vectors off as trained ones."""
    if (loss := summary["loss"]) is None:
        raise JaxembError(
            "Training found nothing to learn from: every batch was empty. "
            "Raise --sample or --steps, or lower --min-count."
        )
    # A best checkpoint that is sound is worth having, whatever came after it.
    if min(loss, summary.get("valid_loss", math.inf)) > 1.5 * job.untrained_loss:
        raise JaxembError(
            f"Training diverged: the loss ended at {loss:.4g}, and an untrained model has "
            f"{job.untrained_loss:.3g}. Start again with a lower --learning-rate and --overwrite."
        )
    if from_scratch and job.steps < _FEW_STEPS:
        log.warning(
            "Training took only %s, so the vectors may be little better than random. "
            "Train for longer, or lower --batch-size.",
            plural(summary["steps"], "step"),
        )
