"""From a corpus's name to its file of token ids, as a model's config asks."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxemb.config import (
    LEARNT_TOKENIZERS,
    TOKENIZER_NAMES,
    PhraseSearch,
    RunningText,
    TrainConfig,
    is_tokenizer_file,
)
from jaxemb.data.compounds import Cuts
from jaxemb.data.corpus import ID_MASK, Corpus, CorpusSummary, renumber, write_ids
from jaxemb.data.counting import TokenCounter, no_words
from jaxemb.data.passages import DOCUMENT_END, Passage, Seams, Spool, chunk_batches, chunks, spooled
from jaxemb.data.phrases import join_phrases
from jaxemb.data.prepared import TOKENS, PreparedCorpus
from jaxemb.data.sources import CorpusLike, Source, open_source
from jaxemb.errors import JaxembError, suggest
from jaxemb.io import hub
from jaxemb.io.buckets import readable_path
from jaxemb.io.fields import Fields
from jaxemb.io.paths import PathLike
from jaxemb.io.reading import Decoding
from jaxemb.progress import Meter, abbreviate
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import (
    LONGEST_WORD,
    Tokenizer,
    get_tokenizer,
    separated_by,
    subword_tokenizer,
    tokenizer_to_train,
)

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
    vocabulary: Vocabulary | None = None,
    text_field: Fields | None = None,
    token_separator: str | None = None,
    encoding: str = "utf-8",
    data_dir: PathLike | None = None,
    lenient: bool = False,
    progress: bool = True,
) -> Corpus:
    """Tokenises whatever `jaxemb.train` takes as a corpus, with its settings of the same names.

    The ids are in a temporary file, which lasts as long as the result does. Its `vocabulary` has
    the words by falling count, and then `<unk>` and `</s>`. For a validation set or a trained
    model's text, give the `vocabulary` of that corpus or model: its tokenizer and ids are kept.
    """
    named = {n: v for n, v in locals().items() if n not in ("corpus", "vocabulary", "progress")}
    given = {name: value for name, value in named.items() if value != getattr(TrainConfig, name)}
    if vocabulary is not None and not isinstance(vocabulary, Vocabulary):
        raise JaxembError("vocabulary must be a corpus's or a model's `.vocabulary`.")
    if vocabulary and (idle := given.keys() & {"tokenizer", "min_count", "max_vocab"}):
        raise JaxembError(f"vocabulary decides the tokens, so leave out {min(idle)}.")
    is_stream = vocabulary and vocabulary.is_of_subwords
    config = (_StreamConfig if is_stream else TrainConfig)(**given)
    reader = Reader(config, given=given, show_progress=progress)
    source, folder = reader.open(corpus), Path(tempfile.mkdtemp(prefix="jaxemb-"))
    remove = functools.partial(shutil.rmtree, folder, ignore_errors=True)
    try:
        if vocabulary:
            marked = vocabulary if is_stream else vocabulary.with_markers(unknown=0, line_ends=0)
            read = reader.read_held_out(source, folder / TOKENS, marked)
        else:
            read = reader.as_prepared(source).read(source, folder / TOKENS)
    except BaseException:
        remove()
        raise
    weakref.finalize(read.summary, remove)  # Copies by `dataclasses.replace` share that part.
    return read


def encode_stream(
    config: TrainConfig, passages: Iterable[Passage], subwords: "Subwords"
) -> Iterator[Int[np.ndarray, " N"]]:
    """One stream of tokens, with the end of text after each document."""
    assert config.running_text
    end, in_document = subwords.id("eos_token"), False

    def closing() -> list[int]:
        return [end] if in_document and end is not None else []

    at_blank_lines = config.running_text.documents != "files"
    for texts in chunk_batches(passages, blank_lines_end=at_blank_lines):
        stream: list[int] = []
        for text, ids in zip(texts, subwords.ids(texts), strict=True):
            if text == DOCUMENT_END:
                stream += closing()
                in_document = False
            elif ids and (in_document or not text.isspace()):
                stream += ids
                in_document = ids[-1] != end
        yield np.array(stream, np.int32)
    yield np.array(closing(), np.int32)


class _StreamConfig(TrainConfig):
    running_text = RunningText(lowercase=None, causal=True)


class Reader(NamedTuple):
    """Reads text for a model. `given` has the settings that the user named, even as the default."""

    config: TrainConfig
    model: str = "word2vec"
    encode: Encode = encode_stream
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
            "as_documents": config.reads_documents,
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
        return self._replace(config=replace(config, **changes))

    def read(
        self,
        source: Source,
        path: Path,
        *,
        tokenizer: Tokenizer | None = None,
        earlier: Vocabulary | None = None,
        finds_phrases: bool = True,
    ) -> Corpus:
        """Writes the ids to `path`. `tokenizer` and `earlier` are the run's so far, or --init's."""
        config = self.config
        with Meter("reading", visible=self.show_progress) as meter, contextlib.ExitStack() as stack:
            if not (tokenizer := tokenizer or self._ready_tokenizer(source)):
                spool = stack.enter_context(spooled(source.passages, path.parent))
                tokenizer = self._learn_tokenizer(spool, source.name, meter)
                source = replace(source, passages=spool.passages())
            if config.token_separator and not config.running_text:
                tokenizer = separated_by(config.token_separator)
            if source.prepared and not self._has_tokens(source, tokenizer):
                source = replace(source, prepared=None)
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
                    meter=meter,
                )
            elif prepared := source.prepared:
                corpus = prepared.corpus(path, prepared.vocabulary, prepared.summary)
            else:
                corpus = self._read_subwords(source, path, tokenizer, meter)
            tokens, words = corpus.summary.tokens, len(corpus.vocabulary)
            meter.say(f"read {tokens:,} tokens; {words:,} words kept")
        return corpus.with_markers() if config.has_markers and not config.running_text else corpus

    def read_held_out(self, source: Source, path: Path, vocabulary: Vocabulary) -> Corpus:
        """Reads text with a model's own vocabulary."""
        if not self.config.running_text:
            counter, summary = _count(source, path, vocabulary.tokenizer_of_text, None)
            return _finish(Corpus(path, vocabulary, summary), counter, self.config.reads_spellings)
        corpus = self._read_subwords(source, path, vocabulary.tokenizer, None)
        if corpus.summary.tokens - corpus.summary.unknown < _FEWEST_HELD_OUT:
            raise JaxembError(f"{source.name} is too short to score, or all unknown to the model.")
        return replace(corpus, vocabulary=vocabulary)

    def _read_subwords(
        self, source: Source, path: Path, tokenizer: Tokenizer, meter: Meter | None
    ) -> Corpus:
        subwords = tokenizer.subwords
        assert subwords, "A model of running text has such a tokenizer."
        counts = np.zeros(len(subwords), np.int64)

        def counted(ids: np.ndarray) -> np.ndarray:
            counts[:] += np.bincount(ids & ID_MASK, minlength=len(counts))
            return ids

        blocks = map(counted, self.encode(self.config, source.passages, subwords))
        digest = hashlib.sha256(json.dumps(subwords.tokens).encode())
        if not (total := write_ids(path, _metered(blocks, meter, counts.sum), digest)):
            raise no_words(source.name)
        unknown = 0 if subwords.unknown_id is None else int(counts[subwords.unknown_id])
        subwords.warn_if_much_is_unknown(unknown, total, source.name)
        summary = CorpusSummary(total, None, total, digest.hexdigest(), unknown)
        return Corpus(path, Vocabulary.of_subwords(subwords, counts), summary)

    def _ready_tokenizer(self, source: Source) -> Tokenizer | None:
        """A prepared corpus's, a file's or a built-in one. None if one must be learnt."""
        name, running = self.config.tokenizer, self.config.running_text
        if running and (prepared := self._prepared(source)):
            # It lacks that setting if its tokenizer was read from a file.
            is_overruled = "tokenizer" in self.given and "tokenizer" not in prepared.settings
            if not is_overruled and prepared.settings.items() <= vars(self.config).items():
                return prepared.vocabulary.tokenizer
        if is_tokenizer_file(name):
            given = given_subwords(name)
            return subword_tokenizer(adapted(given, running) if running else given)
        if running or name not in TOKENIZER_NAMES:
            return None
        if (prepared := self._prepared(source)) and prepared.has_raw_text:
            theirs = prepared.vocabulary.tokenizer  # It has the rules of the day it was prepared.
            if theirs.name == name and not theirs.separator:
                return theirs
        return tokenizer_to_train(name)

    def _learn_tokenizer(self, spool: Spool, name: str, meter: Meter) -> Tokenizer:
        from jaxemb.tokenizers.subwords import train_subwords

        if not spool.has_words:
            raise no_words(name)
        meter.say(f"learning the tokenizer from {abbreviate(spool.size)}B of text")
        config, running = self.config, self.config.running_text
        texts = chunks(spool.passages(), blank_lines_end=False)
        subwords = train_subwords(
            config.tokenizer,
            (text for text in texts if text != DOCUMENT_END),
            text_bytes=spool.size,
            size=config.max_vocab or _NEW_TOKENIZER_SIZE,
            min_count=config.min_count,
            lowercase=running.lowercase if running else None,
            causal=not running or running.causal,
        )
        return subword_tokenizer(subwords)

    def _prepared(self, source: Source) -> PreparedCorpus | None:
        """The source, if it was prepared with this model's kind of tokens."""
        prepared = source.prepared
        return prepared if prepared and prepared.model == self.prepared_for else None

    def _has_tokens(self, source: Source, tokenizer: Tokenizer) -> bool:
        """Whether it was prepared with the very tokens that `tokenizer` would give."""
        if not (prepared := self._prepared(source)):
            return False
        theirs = prepared.vocabulary.tokenizer
        if not (running := self.config.running_text):
            words: Any = tokenizer.as_json() | {"phrases": []}
            return not prepared.has_raw_text or theirs.as_json() == words
        assert theirs.subwords and tokenizer.subwords
        is_same = theirs.subwords.backend.to_str() == tokenizer.subwords.backend.to_str()
        return is_same and prepared.settings.get("documents") == running.documents


def adapted(given: "Subwords", running: RunningText) -> "Subwords":
    """With the case and the special tokens that the model needs."""
    if running.lowercase is False and given.lowers_case:
        raise JaxembError("The given tokenizer lower-cases, so leave out --no-lowercase.")
    given = given.lower_cased() if running.lowercase else given
    return given.for_training(causal=running.causal)


def given_subwords(name: str) -> "Subwords":
    """The tokenizer in a file, a folder or `hf:NAME`."""
    from jaxemb.tokenizers.files import FILES, read_subwords

    if name.startswith(hub.PREFIX):
        return read_subwords(hub.fetch(name, FILES))
    if not os.path.exists(path := readable_path(name)):  # noqa: PTH110
        advice = suggest(name, TOKENIZER_NAMES + LEARNT_TOKENIZERS)
        raise JaxembError(f"Unknown tokenizer {name!r}, and there is no such file. {advice}")
    return read_subwords(path)


def build_corpus(
    source: Source,
    path: Path,
    tokenizer: Tokenizer,
    *,
    min_count: int,
    max_vocab: int | None = None,
    keep_rare: bool = False,
    search: PhraseSearch | None = None,
    earlier: Vocabulary | None = None,
    meter: Meter | None = None,
) -> Corpus:
    """Reads `source` once, writes the ids of its words to `path`, and chooses their vocabulary.

    `search` adds phrases to the tokenizer's. The words of `earlier` all stay, with their ids.
    A prepared source has the ids already, which are copied only if phrases are to change them.
    """
    if prepared := source.prepared:
        counter, summary, own = TokenCounter(tokenizer), prepared.summary, prepared.vocabulary
        totals = summary.tokens, summary.lines or 0, prepared.has_raw_text
        counter.add(own.words, own.counts, *totals)
        counter.ids.issued += 1  # That of the words that were left out.
        if search or tokenizer.phrases:
            write_ids(path, Corpus(path, own, summary, prepared_ids=prepared.ids()).blocks())
            prepared = None
    else:
        counter, summary = _count(source, path, tokenizer, meter, earlier.ids if earlier else ())
        counter.check_segmented(source.name)
    phrases = join_phrases(path, counter, tokenizer.phrases, search)
    if not (counter.has_raw_text or earlier or tokenizer.separator):
        tokenizer = get_tokenizer("whitespace")  # Ready-made tokens were never normalised.
    tokenizer = replace(tokenizer, phrases=phrases) if phrases else tokenizer
    earlier = earlier or Vocabulary(tokenizer, [], np.zeros(0, np.int64))
    if phrases or earlier.words:  # The ids depend on these too.
        more = json.dumps([summary.digest, list(map(sorted, phrases)), earlier.words]).encode()
        size, digest = summary.ids - summary.tokens + counter.tokens, hashlib.sha256(more)
        summary = replace(summary, tokens=counter.tokens, ids=size, digest=digest.hexdigest())

    room = max_vocab and max(0, max_vocab - len(earlier))
    words = earlier.words + counter.ranked(source.name, min_count, earlier.ids)[:room]
    counts = counter.counts_of(words)
    counts[: len(earlier)] += earlier.counts
    vocabulary = Vocabulary(tokenizer, words, counts, earlier=earlier.counts)
    corpus = _finish(Corpus(path, vocabulary, summary), counter, keep_rare, prepared)
    if (dropped := corpus.summary.unknown / counter.tokens) > 0.5:
        advice = "Check --min-count and --tokenizer."
        log.warning("%.0f%% of the tokens are outside the vocabulary. %s", 100 * dropped, advice)
    return corpus


def _count(
    source: Source, path: Path, tokenizer: Tokenizer, meter: Meter | None, kept: Container[str] = ()
) -> tuple[TokenCounter, CorpusSummary]:
    """Writes provisional ids, since the words' ranks are not known before the end."""
    counter, digest = TokenCounter(tokenizer), hashlib.sha256()
    blocks = _metered(counter.encode(source.passages), meter, lambda: counter.tokens)
    size = write_ids(path, blocks, digest)
    if not counter.tokens:
        raise no_words(source.name)
    digest.update(json.dumps(list(counter.ids)).encode())
    (cuts := Cuts(counter, tokenizer, kept)).rewrite(path)
    size += cuts.growth
    return counter, CorpusSummary(counter.tokens, counter.lines, size, digest.hexdigest())


def _finish(
    corpus: Corpus, counter: TokenCounter, keep_rare: bool, prepared: PreparedCorpus | None = None
) -> Corpus:
    """Notes what lies outside the vocabulary, and gives the words their final ids."""
    ids = corpus.vocabulary.ids
    summary = replace(corpus.summary, unknown=counter.tokens - int(counter.counts_of(ids).sum()))
    others = (word for word in counter.ids if word not in ids and len(word) <= LONGEST_WORD)
    vocabulary = replace(corpus.vocabulary, rare=list(others) if keep_rare else [])
    if prepared:
        return prepared.corpus(corpus.path, vocabulary, summary)
    renumber(corpus.path, counter.ids, counter.ids.issued, vocabulary)
    return Corpus(corpus.path, vocabulary, summary)


def _metered(blocks: Iterable[Any], meter: Meter | None, count: Callable[[], int]) -> Iterator[Any]:
    for block in blocks:
        yield block
        if meter:
            meter.update(done := int(count()), f"{abbreviate(done)} tokens")
