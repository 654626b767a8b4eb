"""From a source to the file of ids that its model trains on, or is scored on."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxemb import models
from jaxemb.config import LEARNT_TOKENIZERS, TOKENIZER_NAMES, TrainConfig
from jaxemb.errors import JaxembError, suggest
from jaxemb.files.buckets import readable_path
from jaxemb.files.reading import Decoding
from jaxemb.hub import download
from jaxemb.pretraining.config import TransformerConfig
from jaxemb.progress import Meter, abbreviate
from jaxemb.text import running
from jaxemb.text.corpus import Corpus, build_corpus, encode_corpus, no_words
from jaxemb.text.passages import DOCUMENT_END, Seams
from jaxemb.text.phrases import PhraseSearch
from jaxemb.text.sources import CorpusLike, Source, open_source
from jaxemb.text.subword_corpus import store_subwords
from jaxemb.text.tfds import HELD_OUT
from jaxemb.text.tokenizers import Tokenizer, get_tokenizer
from jaxemb.text.vocabulary import Vocabulary
from jaxemb.training.config import SparseConfig
from jaxemb.verbs.resuming import Request

if TYPE_CHECKING:
    from jaxemb.text.subwords import Subwords

_NEW_TOKENIZER_SIZE = 8192
_FEWEST_HELD_OUT = 3  # A token to read, one to predict, and the end of text.


def seams_for(kind: type[TrainConfig]) -> Seams:
    if issubclass(kind, TransformerConfig):
        return Seams.DOCUMENT_END
    return Seams.LINE_END if kind.predicts_text else Seams.BLANK_LINE


def held_out_source(
    model: str, corpus: CorpusLike, decoding: Decoding, text_field: str, data_dir: str | None
) -> Source:
    options: Any = {"text_field": text_field, "data_dir": data_dir, "split": HELD_OUT}
    return open_source(corpus, decoding, seams=seams_for(models.config_type(model)), **options)


def read_corpus(request: Request, path: Path, stored: Vocabulary | None = None) -> Corpus:
    """`stored` is the vocabulary of a run that is carried on."""
    model, config = request.model, request.config
    if own := models.read_ready_corpus(model, config, request.source.files, path):
        return own
    earlier, tokenizer = _handed_down(request, stored)
    with (
        Meter("reading", visible=request.show_progress) as meter,
        _with_subwords(request, tokenizer, path.parent, meter) as (source, subwords),
    ):

        def report(tokens: int) -> None:
            meter.update(tokens, f"{abbreviate(tokens)} tokens")

        if subwords and isinstance(config, TransformerConfig):
            corpus = _store(model, config, source, path, subwords, report)
        else:
            if not tokenizer:
                tokenizer = subwords.as_tokenizer() if subwords else get_tokenizer(config.tokenizer)
            corpus = build_corpus(
                source,
                path,
                tokenizer,
                min_count=config.min_count,
                max_vocab=config.max_vocab,
                keep_rare=config.reads_spellings,
                search=None if stored else _phrase_search(config),
                earlier=earlier,
                report=report,
            )
        meter.say(f"read {corpus.summary.tokens:,} tokens; {len(corpus.vocabulary):,} words kept")
    has_markers = config.predicts_text and not isinstance(config, TransformerConfig)
    return corpus.with_markers() if has_markers else corpus


def _handed_down(
    request: Request, stored: Vocabulary | None
) -> tuple[Vocabulary | None, Tokenizer | None]:
    """The words and the tokenizer that come from the run so far, or from --init."""
    config = request.config
    if stored:
        return stored.before_growing(), stored.tokenizer
    if not request.parent:
        return None, None
    table = request.parent().table
    if isinstance(config, TransformerConfig):
        assert table.tokenizer and table.tokenizer.subwords
        return None, _adapted(table.tokenizer.subwords, config).as_tokenizer()
    tokenizer = table.tokenizer
    if tokenizer and "tokenizer" in request.given and config.tokenizer != tokenizer.name:
        tokenizer = None
    if tokenizer and config.predicts_text:  # Its prompts and scores go word by word.
        tokenizer = dataclasses.replace(tokenizer, phrases=())
    return table.vocabulary(), tokenizer


def _phrase_search(config: TrainConfig) -> PhraseSearch | None:
    if not (isinstance(config, SparseConfig) and config.phrases):
        return None
    return PhraseSearch(config.phrase_passes, config.phrase_threshold, config.min_count)


def read_held_out(
    model: str, config: TrainConfig, source: Source, path: Path, vocabulary: Vocabulary
) -> Corpus:
    """Reads text with a model's own vocabulary."""
    if not isinstance(config, TransformerConfig):
        return encode_corpus(source, path, vocabulary, keep_rare=config.reads_spellings)
    corpus = _store(model, config, source, path, vocabulary.subwords, lambda tokens: None)
    if corpus.summary.tokens - corpus.summary.unknown < _FEWEST_HELD_OUT:
        raise JaxembError(f"{source.name} is too short to score, or all unknown to the model.")
    return dataclasses.replace(corpus, vocabulary=vocabulary)


def _store(
    model: str,
    config: TransformerConfig,
    source: Source,
    path: Path,
    subwords: "Subwords",
    report: Callable[[int], None],
) -> Corpus:
    encode = models.family(model).encode
    assert encode, "A transformer says how its corpus is stored."
    batches = encode(config, source.passages, subwords)
    return store_subwords(batches, subwords, path, source.name, report)


@contextlib.contextmanager
def _with_subwords(
    request: Request, known: Tokenizer | None, folder: Path, meter: Meter
) -> "Iterator[tuple[Source, Subwords | None]]":
    """The run's tokenizer unless it is built in, and the source, which learning one uses up."""
    config, source = request.config, request.source
    transformer = config if isinstance(config, TransformerConfig) else None
    if known:
        yield source, known.subwords
        return
    if config.tokenizer not in TOKENIZER_NAMES + LEARNT_TOKENIZERS:
        given = _given(config.tokenizer)
        yield source, _adapted(given, transformer) if transformer else given
        return
    if not transformer and config.tokenizer in TOKENIZER_NAMES:
        yield source, None
        return

    from jaxemb.text.subword_training import train_subwords

    with running.spooled(source.passages, folder) as spool:
        texts = running.chunks(spool.passages(), blank_lines_end=False)
        if not spool.has_words:
            raise no_words(source.name)
        meter.say(f"learning the tokenizer from {abbreviate(spool.size)}B of text")
        subwords = train_subwords(
            config.tokenizer,
            (text for text in texts if text != DOCUMENT_END),
            text_bytes=spool.size,
            size=config.max_vocab or _NEW_TOKENIZER_SIZE,
            min_count=config.min_count,
            lowercase=transformer.lowercase if transformer else None,
            causal=not transformer or transformer.causal,
        )
        yield dataclasses.replace(source, passages=spool.passages()), subwords


def _adapted(given: "Subwords", transformer: TransformerConfig) -> "Subwords":
    if transformer.lowercase is False and given.lowers_case:
        raise JaxembError("The given tokenizer lower-cases, so leave out --no-lowercase.")
    given = given.lower_cased() if transformer.lowercase else given
    return given.for_training(causal=transformer.causal)


def _given(name: str) -> "Subwords":
    from jaxemb.text.subword_files import FILES, read_subwords

    if name.startswith(download.PREFIX):
        return read_subwords(download.fetch(name, FILES))
    if not os.path.exists(path := readable_path(name)):  # noqa: PTH110
        advice = suggest(name, TOKENIZER_NAMES + LEARNT_TOKENIZERS)
        raise JaxembError(f"Unknown tokenizer {name!r}, and there is no such file. {advice}")
    return read_subwords(path)
