"""A subword tokenizer, on the `tokenizers` library, and how a new one is learnt from text."""

import functools
import itertools
import logging
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers
from jaxtyping import Bool, Int
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jaxemb.errors import JaxembError

# Each role, as transformers names it, with its usual spellings. Ours is the first.
SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
    "mask_token": ("[MASK]", "<mask>"),
    "eos_token": ("<|endoftext|>", "</s>", "<eos>", "[EOS]"),
}

_CAUSAL_ROLES, _MASKED_ROLES = ("eos_token",), ("pad_token", "cls_token", "sep_token", "mask_token")
_UNKNOWN = SPELLINGS["unk_token"][0]
_USUAL_UNKNOWN_SHARE = 0.05
_SAMPLE_BYTES_FOR_A_TOKEN = 2048
_WORD_PATTERNS = {"words": r"<unk>|[\w&&[^\p{Han}]]+|\S", "whitespace": r"\S+"}

log = logging.getLogger(__name__)


class Pieces(NamedTuple):
    """A text's tokens, and the characters [start, stop) that each came from."""

    ids: Int[np.ndarray, " N"]
    spans: Int[np.ndarray, "N 2"]


@dataclass(frozen=True, eq=False)
class Subwords:
    """A special token that is spelt out in a text becomes its one id, as in transformers."""

    backend: Backend
    specials: Mapping[str, str]

    def id(self, role: str) -> int | None:
        return self.backend.token_to_id(self.specials[role]) if role in self.specials else None

    @functools.cached_property
    def tokens(self) -> list[str | None]:
        """By id. A vocab.txt that repeats a line leaves an id without a token."""
        by_id = {id_: token for token, id_ in self.backend.get_vocab().items()}
        return [by_id.get(id_) for id_ in range(max(by_id) + 1)]

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """GPT-2 has no unknown token, though its settings give that role to the end of text."""
        return None if self.id("unk_token") == self.id("eos_token") else self.id("unk_token")

    def spellable(self, rows: int) -> Bool[np.ndarray, " rows"]:
        """Which rows of a model's table have a token. It may have been padded for speed."""
        return np.pad([token is not None for token in self.tokens], (0, rows - len(self)))

    def ordinary(self, rows: int) -> Bool[np.ndarray, " rows"]:
        """Which rows have a token that is not special."""
        ordinary, added = self.spellable(rows), self.backend.get_added_tokens_decoder()
        ordinary[[id_ for id_, token in added.items() if token.special]] = False
        return ordinary

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """What goes before and after each text, such as [CLS] and [SEP]."""
        probe = self.backend.encode("a")
        added = probe.special_tokens_mask
        first = added.index(0) if 0 in added else len(added) // 2
        return probe.ids[:first], probe.ids[first + added.count(0) :]

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        found = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in found]

    def pieces(self, texts: Sequence[str]) -> list[Pieces]:
        def of(encoding: tokenizers.Encoding) -> Pieces:
            spans = np.fromiter(itertools.chain.from_iterable(encoding.offsets), int)
            return Pieces(np.array(encoding.ids, np.int32), spans.reshape(-1, 2))

        return list(map(of, self.backend.encode_batch(texts, add_special_tokens=False)))

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    @functools.cached_property
    def labels(self) -> list[str]:
        """A distinct, readable name for each id: `king` starts a word, `##ing` continues one."""
        tokens = [token or f"<unused {id_}>" for id_, token in enumerate(self.tokens)]
        decoder = self.backend.decoder
        if isinstance(decoder, decoders.ByteLevel):
            texts = [decoder.decode([token]) for token in tokens]
        elif isinstance(decoder, decoders.Metaspace):
            texts = [token.replace(decoder.replacement, " ") for token in tokens]
        else:
            return tokens
        words = {text[1:] for text in texts if text.startswith(" ")}
        labels: dict[str, None] = {}
        for id_, (token, text) in enumerate(zip(tokens, texts, strict=True)):
            if "\ufffd" in text or not text.strip() or not text.isprintable():
                label = f"<{token}>"
            elif text.startswith(" "):
                label = text[1:]
            else:
                label = f"##{text}" if text in words or text[0].swapcase() != text[0] else text
            labels[f"{label}<{id_}>" if label in labels else label] = None
        return list(labels)

    def for_training(self, *, causal: bool) -> Self:
        """A copy with the special tokens, and the frame, that a new model needs."""
        roles = _CAUSAL_ROLES if causal else _MASKED_ROLES
        made = self._copy(**{role: SPELLINGS[role][0] for role in roles})
        made.backend.add_special_tokens([made.specials[role] for role in roles])
        if not causal:
            made.add_bert_frame()
            if isinstance(made.backend.decoder, decoders.ByteLevel):  # Spaces are in its tokens.
                mask = tokenizers.AddedToken(made.specials["mask_token"], lstrip=True, special=True)
                made.backend.add_special_tokens([mask])
        elif any(self.frame):
            made.backend.post_processor = processors.TemplateProcessing(single="$A", pair="$A $B")
        return made

    def with_special_tokens(self, tokens: list[str]) -> Self:
        made = self._copy()
        made.backend.add_special_tokens(tokens)
        return made

    def with_frame(self, start: str, delimiter: str, end: str) -> Self:
        """A copy that puts these tokens around a text or a pair."""
        ids = [(mark, self.backend.token_to_id(mark)) for mark in (start, delimiter, end)]
        made = self._copy()
        made.backend.post_processor = processors.TemplateProcessing(
            single=[start, "$A", end], pair=[start, "$A", delimiter, "$B", end], special_tokens=ids
        )
        return made

    def add_bert_frame(self) -> None:
        sep, cls = ((self.specials[r], self.id(r) or 0) for r in ("sep_token", "cls_token"))
        self.backend.post_processor = processors.BertProcessing(sep, cls)

    def with_roberta_frame(self) -> Self:
        """A copy that puts two separators between the texts of a pair, if this puts one."""
        added = self.backend.num_special_tokens_to_add(is_pair=True)
        if added == 4 or {"sep_token", "cls_token"} - self.specials.keys():
            return self
        sep, cls = ((self.specials[r], self.id(r) or 0) for r in ("sep_token", "cls_token"))
        made = self._copy()
        made.backend.post_processor = processors.RobertaProcessing(sep, cls, add_prefix_space=False)
        return made

    @property
    def lowers_case(self) -> bool:
        return bool(self.backend.normalizer and "a" in self.backend.normalizer.normalize_str("A"))

    def lower_cased(self) -> Self:
        backend = (made := self._copy()).backend
        if isinstance(backend.normalizer, normalizers.BertNormalizer):
            backend.normalizer.lowercase = True
        else:
            _normalizing(backend, [normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return made

    def warn_if_much_is_unknown(self, unknown: int, total: int, where: str = "the text") -> None:
        if unknown <= _USUAL_UNKNOWN_SHARE * total:
            return
        advice = (
            "The tokenizer has no capitals: lower-case the text, or train with --lowercase."
            if self.ids(["A"]) == [[self.unknown_id]] != self.ids(["a"])
            else "Check that the tokenizer suits the text's language."
        )
        log.warning("%s of %s is out of vocabulary. %s", f"{unknown / total:.0%}", where, advice)

    def _copy(self, **default_specials: str) -> Self:
        backend = Backend.from_str(self.backend.to_str())
        return type(self)(backend, {**default_specials, **self.specials})


def word_piece(tokens: dict[str, int], unknown: str, **normalizing: Any) -> Backend:
    """BERT's pipeline."""
    backend = Backend(models.WordPiece(tokens, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(**normalizing)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def byte_level(model: models.BPE, *, prefix_space: bool = False) -> Backend:
    """GPT-2's pipeline."""
    backend = Backend(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = decoders.ByteLevel()
    return backend


def train_subwords(
    algorithm: str,
    texts: Iterable[str],
    *,
    text_bytes: int,
    size: int,
    min_count: int,
    lowercase: bool | None,
    causal: bool,
) -> Subwords:
    """A tokenizer of at most `size` tokens. Only that of a `causal` model keeps white space.

    The same text always gives the same ids.
    """
    roles = {*(_CAUSAL_ROLES if causal else _MASKED_ROLES), *["unk_token"] * (algorithm != "bpe")}
    specials = {role: spellings[0] for role, spellings in SPELLINGS.items() if role in roles}
    reserved, all_bytes = list(specials.values()), pre_tokenizers.ByteLevel.alphabet()
    if size < (least := len(reserved) + (len(all_bytes) if algorithm == "bpe" else 2)):
        raise JaxembError(f"--tokenizer {algorithm} needs a --max-vocab of at least {least}.")
    lowercase = algorithm in ("wordpiece", "words") if lowercase is None else lowercase
    # Lowercase alone would leave İ its dot as a second character.
    steps = [normalizers.Replace("İ", "i"), normalizers.Lowercase()] if lowercase else []
    options: dict[str, Any] = {"vocab_size": size, "min_frequency": min_count}
    options |= {"special_tokens": reserved, "show_progress": False}
    if algorithm in ("bpe", "wordpiece"):
        # Merges are learnt from a sample, since that takes memory for each byte.
        share, rng = _SAMPLE_BYTES_FOR_A_TOKEN * size / text_bytes, random.Random(0)
        texts = (text for text in texts if rng.random() < share)
        options["min_frequency"] = max(min_count, 2)

    if algorithm == "bpe":
        backend = _normalizing(byte_level(models.BPE()), steps)
        trainer = trainers.BpeTrainer(initial_alphabet=all_bytes, max_token_length=64, **options)
        backend.train_from_iterator(texts, trainer)
    elif algorithm == "wordpiece":
        words = _count_words(texts, _keeping_accents({}, steps))
        backend = _keeping_accents(_word_pieces(words, options), steps)
    elif algorithm == "chars":
        counts = Counter(itertools.chain.from_iterable(map(str.lower if lowercase else str, texts)))
        letters = [c for c in _ranked(counts, min_count) if causal or not c.isspace()]
        tokens = dict(zip([*reserved, *letters], range(size), strict=False))
        backend = _normalizing(Backend(models.BPE(tokens, [], unk_token=_UNKNOWN)), steps)
        backend.decoder = decoders.Fuse()
        if not causal:
            backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        backend = _normalizing(Backend(models.WordLevel(unk_token=_UNKNOWN)), steps)
        word = tokenizers.Regex(_WORD_PATTERNS[algorithm] + r"|\n" * causal)
        backend.pre_tokenizer = pre_tokenizers.Split(word, "removed", invert=True)
        backend.train_from_iterator(texts, trainers.WordLevelTrainer(**options))
    backend.add_special_tokens(reserved)
    if backend.get_vocab_size() == len(reserved):
        raise JaxembError(f"No token reaches --min-count {min_count}. Lower it, or add text.")
    return Subwords(backend, specials).for_training(causal=causal)


def _normalizing(backend: Backend, steps: list[Any]) -> Backend:
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    return backend


def _keeping_accents(tokens: dict[str, int], steps: list[Any]) -> Backend:
    """BERT's pipeline strips them, but in most scripts they tell words apart."""
    backend = word_piece(tokens, _UNKNOWN, lowercase=False, strip_accents=False)
    return _normalizing(backend, [normalizers.NFC(), backend.normalizer, *steps])


def _count_words(texts: Iterable[str], pipeline: Backend) -> Counter[str]:
    """Each distinct run between spaces goes through the pipeline once."""
    words: Counter[str] = Counter()
    for run, count in Counter(itertools.chain.from_iterable(map(str.split, texts))).items():
        normalized = pipeline.normalizer.normalize_str(run)
        for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(normalized):
            if len(word) <= pipeline.model.max_input_chars_per_word:
                words[word] += count
    return words


def _word_pieces(words: Counter[str], options: dict[str, Any]) -> dict[str, int]:
    # The trainer numbers the letters in an order that differs from run to run, and breaks ties
    # between merges by those numbers. So it is handed the letters, already numbered.
    first = [*options["special_tokens"], *_letters(words)][: options["vocab_size"]]
    known = set(first)
    spelt = (w for w in words if w[0] in known and known.issuperset(f"##{c}" for c in w[1:]))
    learner = Backend(models.WordPiece())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = options | {"special_tokens": first}
    trainer = trainers.WordPieceTrainer(**options)
    learner.train_from_iterator((f"{word} " * words[word] for word in spelt), trainer)
    return learner.get_vocab(with_added_tokens=False)


def _letters(words: Counter[str]) -> list[str]:
    """The characters, commonest first, each followed by its ## form if it occurs inside a word."""
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for letter in word:
            counts[letter] += count
    inner = {letter for word in words for letter in word[1:]}
    return [form for c in _ranked(counts, 0) for form in ([c, f"##{c}"] if c in inner else [c])]


def _ranked(counts: Counter[str], min_count: int) -> list[str]:
    kept = (token for token in counts if counts[token] >= min_count)
    return sorted(kept, key=lambda token: (-counts[token], token))
