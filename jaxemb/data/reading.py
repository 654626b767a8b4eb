"""From a corpus's name to its file of token ids, as a model's config asks."""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxemb.config import (
    LEARNT_TOKENIZERS,
    TOKENIZER_NAMES,
    RunningText,
    TrainConfig,
    is_tokenizer_file,
)
from jaxemb.data import passages
from jaxemb.data.corpus import (
    Corpus,
    CorpusSummary,
    build_corpus,
    encode_corpus,
    no_words,
    store_subwords,
)
from jaxemb.data.passages import DOCUMENT_END, Passage, Seams
from jaxemb.data.prepared import TOKENS, Prepared
from jaxemb.data.sources import CorpusLike, Source, open_source
from jaxemb.errors import JaxembError, suggest
from jaxemb.io import hub
from jaxemb.io.buckets import readable_path
from jaxemb.io.reading import Decoding, PathLike
from jaxemb.progress import Meter, abbreviate
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import Tokenizer, get_tokenizer, separated_by, subword_tokenizer

if TYPE_CHECKING:
    from jaxemb.tokenizers.subwords import Subwords


# How a model of running text stores it: (config, passages, subwords) to blocks of ids.
Encode = Callable[[Any, Iterable[Passage], "Subwords"], Iterable[Int[np.ndarray, " N"]]]

_FEWEST_HELD_OUT = 3  # A token to read, one to predict, and the end of text.
_NEW_TOKENIZER_SIZE = 8192


log = logging.getLogger(__name__)


def prepare(
    corpus: CorpusLike,
    *,
    tokenizer: PathLike = "words",
    min_count: int = 5,
    max_vocab: int | None = None,
    text_field: str | None = None,
    token_separator: str | None = None,
    encoding: str = "utf-8",
    data_dir: PathLike | None = None,
    lenient: bool = False,
    progress: bool = True,
) -> Corpus:
    """Tokenises whatever `jaxemb.train` takes as a corpus, with its settings of the same names.

    The ids are in a temporary file, which lasts as long as the result does. Its `vocabulary` has
    the words by falling count, and then `<unk>` and `</s>`.
    """
    named = {name: value for name, value in locals().items() if name not in ("corpus", "progress")}
    given = {name: value for name, value in named.items() if value != getattr(TrainConfig, name)}
    reader = Reader(TrainConfig(**given), given=given, show_progress=progress)
    source, folder = reader.open(corpus), Path(tempfile.mkdtemp(prefix="jaxemb-"))
    remove = functools.partial(shutil.rmtree, folder, ignore_errors=True)
    try:
        read = reader.as_prepared(source).read(source, folder / TOKENS)
    except BaseException:
        remove()
        raise
    weakref.finalize(read, remove)
    return read


class Reader(NamedTuple):
    """Reads text for a model. `given` has the settings that the user named, even as the default."""

    config: TrainConfig
    model: str = "word2vec"
    encode: Encode | None = None
    given: Mapping[str, Any] = MappingProxyType({})
    show_progress: bool = False

    @property
    def prepared_for(self) -> str | None:
        """The `model` of a prepared corpus that has this one's kind of tokens."""
        return self.model if self.config.running_text else None

    def open(self, corpus: CorpusLike, **options: Any) -> Source:
        """`options` are for `open_source`."""
        config, seams = self.config, Seams.LINE_END if self.config.has_markers else Seams.BLANK_LINE
        usual: dict[str, Any] = {
            "text_field": config.text_field,
            "token_separator": config.token_separator,
            "data_dir": config.data_dir,
            "seams": Seams.DOCUMENT_END if config.running_text else seams,
        }
        return open_source(corpus, Decoding(config.encoding, config.lenient), **usual | options)

    def as_prepared(self, source: Source) -> Self:
        """With a prepared corpus's settings for cutting text, unless the user has named others."""
        config, prepared = self.config, self._prepared(source)
        if not prepared or config.warm_start:
            return self
        changes = {n: v for n, v in prepared.settings.items() if vars(config).get(n, v) != v}
        if changes.keys() & self.given.keys():
            return self
        return self._replace(config=dataclasses.replace(config, **changes))

    def read(
        self,
        source: Source,
        path: Path,
        *,
        tokenizer: Tokenizer | None = None,
        earlier: Vocabulary | None = None,
        finds_phrases: bool = True,
    ) -> Corpus:
        """`tokenizer` and the `earlier` words come from the run so far, or from --init."""
        config, prepared = self.config, self._prepared(source)
        if prepared and prepared.model and not tokenizer and self._has_its_tokenizer(prepared):
            tokenizer = prepared.vocabulary.tokenizer
        with Meter("reading", visible=self.show_progress) as meter, contextlib.ExitStack() as stack:

            def report(tokens: int) -> None:
                meter.update(tokens, f"{abbreviate(tokens)} tokens")

            if not tokenizer:
                tokenizer, source = self._new_tokenizer(source, path.parent, meter, stack)
            if config.token_separator and not config.running_text:
                tokenizer = separated_by(config.token_separator)
            if source.prepared and not (prepared and self._has_tokens(prepared, tokenizer)):
                prepared = None
                log.warning(
                    "%s was prepared for another model or tokenizer, so its text is tokenised "
                    "again. To do that once, give it to `jaxemb prepare --model %s` with this "
                    "run's tokenizer settings.",
                    *(source.name, self.model),
                )

            if not config.running_text:
                corpus = build_corpus(
                    source,
                    path,
                    tokenizer,
                    min_count=config.min_count,
                    max_vocab=config.max_vocab,
                    keep_rare=config.reads_spellings,
                    search=config.phrase_search if finds_phrases else None,
                    earlier=earlier,
                    prepared=prepared,
                    report=report,
                )
            elif prepared:
                summary = CorpusSummary(**prepared.summary)
                corpus = Corpus.of_prepared(prepared, path, prepared.vocabulary, summary)
            else:
                corpus = self._store(source, path, tokenizer, report)
            meter.say(
                f"read {corpus.summary.tokens:,} tokens; {len(corpus.vocabulary):,} words kept"
            )
        return corpus.with_markers() if config.has_markers and not config.running_text else corpus

    def read_held_out(self, source: Source, path: Path, vocabulary: Vocabulary) -> Corpus:
        """Reads text with a model's own vocabulary."""
        if not self.config.running_text:
            return encode_corpus(source, path, vocabulary, keep_rare=self.config.reads_spellings)
        corpus = self._store(source, path, vocabulary.tokenizer, lambda tokens: None)
        if corpus.summary.tokens - corpus.summary.unknown < _FEWEST_HELD_OUT:
            raise JaxembError(f"{source.name} is too short to score, or all unknown to the model.")
        return dataclasses.replace(corpus, vocabulary=vocabulary)

    def _store(
        self, source: Source, path: Path, tokenizer: Tokenizer, report: Callable[[int], None]
    ) -> Corpus:
        assert self.encode and tokenizer.subwords, "A model of running text has both."
        blocks = self.encode(self.config, source.passages, tokenizer.subwords)
        return store_subwords(blocks, tokenizer.subwords, path, source.name, report)

    def _new_tokenizer(
        self, source: Source, folder: Path, meter: Meter, stack: contextlib.ExitStack
    ) -> tuple[Tokenizer, Source]:
        """And the source afresh, since learning a tokenizer uses it up."""
        config, running = self.config, self.config.running_text
        if is_tokenizer_file(config.tokenizer):
            given = given_subwords(config.tokenizer)
            return subword_tokenizer(adapted(given, running) if running else given), source
        if not running and config.tokenizer in TOKENIZER_NAMES:
            return get_tokenizer(config.tokenizer), source
        from jaxemb.tokenizers.training import train_subwords

        spool = stack.enter_context(passages.spooled(source.passages, folder))
        if not spool.has_words:
            raise no_words(source.name)
        meter.say(f"learning the tokenizer from {abbreviate(spool.size)}B of text")
        texts = passages.chunks(spool.passages(), blank_lines_end=False)
        subwords = train_subwords(
            config.tokenizer,
            (text for text in texts if text != DOCUMENT_END),
            text_bytes=spool.size,
            size=config.max_vocab or _NEW_TOKENIZER_SIZE,
            min_count=config.min_count,
            lowercase=running.lowercase if running else None,
            causal=not running or running.causal,
        )
        return subword_tokenizer(subwords), dataclasses.replace(source, passages=spool.passages())

    def _prepared(self, source: Source) -> Prepared | None:
        prepared = source.prepared
        return prepared if prepared and prepared.model == self.prepared_for else None

    def _has_its_tokenizer(self, prepared: Prepared) -> bool:
        """`prepared` has no setting for a tokenizer that was read from a file."""
        if "tokenizer" in self.given and "tokenizer" not in prepared.settings:
            return False
        return prepared.settings.items() <= vars(self.config).items()

    def _has_tokens(self, prepared: Prepared, tokenizer: Tokenizer) -> bool:
        theirs = prepared.vocabulary.tokenizer
        if not (running := self.config.running_text):
            words: Any = tokenizer.as_json() | {"phrases": []}
            return not prepared.has_raw_text or theirs.as_json() == words
        assert theirs.subwords and tokenizer.subwords
        is_same = theirs.subwords.backend.to_str() == tokenizer.subwords.backend.to_str()
        return is_same and prepared.settings.get("documents") == running.documents


def adapted(given: "Subwords", running: RunningText) -> "Subwords":
    if running.lowercase is False and given.lowers_case:
        raise JaxembError("The given tokenizer lower-cases, so leave out --no-lowercase.")
    given = given.lower_cased() if running.lowercase else given
    return given.for_training(causal=running.causal)


def given_subwords(name: str) -> "Subwords":
    from jaxemb.tokenizers.files import FILES, read_subwords

    if name.startswith(hub.PREFIX):
        return read_subwords(hub.fetch(name, FILES))
    if not os.path.exists(path := readable_path(name)):  # noqa: PTH110
        advice = suggest(name, TOKENIZER_NAMES + LEARNT_TOKENIZERS)
        raise JaxembError(f"Unknown tokenizer {name!r}, and there is no such file. {advice}")
    return read_subwords(path)
