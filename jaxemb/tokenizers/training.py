"""Learns a tokenizer from text. The same text always gives the same ids."""

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from jaxemb.errors import JaxembError
from jaxemb.tokenizers.files import byte_level, word_piece
from jaxemb.tokenizers.subwords import CAUSAL_ROLES, MASKED_ROLES, SPELLINGS, Subwords

_SAMPLE_BYTES_FOR_A_TOKEN = 2048
_BYTES = 256
_WORD_PATTERNS = {"words": r"<unk>|[\w&&[^\p{Han}]]+|\S", "whitespace": r"\S+"}


def train_subwords(
    kind: str,
    texts: Iterable[str],
    *,
    text_bytes: int,
    size: int,
    min_count: int,
    lowercase: bool | None,
    causal: bool,
) -> Subwords:
    """A tokenizer of at most `size` tokens. Only that of a `causal` model keeps white space.

    Merges are learnt from a sample of `texts`, since that takes memory for each byte.
    """
    roles = {*(CAUSAL_ROLES if causal else MASKED_ROLES), *(["unk_token"] * (kind != "bpe"))}
    specials = {role: spellings[0] for role, spellings in SPELLINGS.items() if role in roles}
    reserved = list(specials.values())
    if size < (least := len(reserved) + (_BYTES if kind == "bpe" else 2)):
        raise JaxembError(f"--tokenizer {kind} needs a --max-vocab of at least {least}.")
    lowercase = kind in ("wordpiece", "words") if lowercase is None else lowercase
    share, rng = _SAMPLE_BYTES_FOR_A_TOKEN * size / text_bytes, random.Random(0)
    sample = (text for text in texts if rng.random() < share)

    if kind == "bpe":
        backend = _bpe(sample, reserved, size, max(min_count, 2), lowercase)
    elif kind == "wordpiece":
        backend = _word_piece(sample, reserved, size, max(min_count, 2), lowercase)
    elif kind == "chars":
        backend = _chars(texts, reserved, size, min_count, lowercase, keep_spaces=causal)
    else:
        pattern = _WORD_PATTERNS[kind] + r"|\n" * causal
        backend = _whole_words(texts, reserved, size, min_count, lowercase, pattern)
    backend.add_special_tokens(reserved)
    if backend.get_vocab_size() == len(reserved):
        raise JaxembError(f"No token reaches --min-count {min_count}. Lower it, or add text.")
    return Subwords(backend, specials).for_training(causal=causal)


def _bpe(
    texts: Iterable[str], reserved: list[str], size: int, min_count: int, lowercase: bool
) -> tokenizers.Tokenizer:
    backend = byte_level(models.BPE())
    if lowercase:
        backend.normalizer = normalizers.Sequence(_lower_casing())
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=min_count,
        special_tokens=reserved,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _word_piece(
    texts: Iterable[str], reserved: list[str], size: int, min_count: int, lowercase: bool
) -> tokenizers.Tokenizer:
    unknown = SPELLINGS["unk_token"][0]
    words = _count_words(texts, _keeping_marks({}, unknown, lowercase))
    # The trainer numbers the letters in an order that differs from run to run, and breaks ties
    # between merges by those numbers. So it is handed the letters, already numbered.
    letters = _letters(words, size - len(reserved))
    known = set(letters)
    spelt = (w for w in words if w[0] in known and known.issuperset(f"##{c}" for c in w[1:]))
    learner = tokenizers.Tokenizer(models.WordPiece())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        min_frequency=min_count,
        special_tokens=reserved + letters,
        show_progress=False,
    )
    learner.train_from_iterator((f"{word} " * words[word] for word in spelt), trainer)
    return _keeping_marks(learner.get_vocab(with_added_tokens=False), unknown, lowercase)


def _keeping_marks(tokens: dict[str, int], unknown: str, lowercase: bool) -> tokenizers.Tokenizer:
    """BERT strips them, but in most scripts they tell words apart."""
    backend = word_piece(tokens, unknown, lowercase=False, strip_accents=False)
    steps = [normalizers.NFC(), backend.normalizer, *(_lower_casing() if lowercase else ())]
    backend.normalizer = normalizers.Sequence(steps)
    return backend


def _lower_casing() -> list[normalizers.Normalizer]:
    return [normalizers.Replace("İ", "i"), normalizers.Lowercase()]  # Or İ would keep its dot too.


def _count_words(texts: Iterable[str], pipeline: tokenizers.Tokenizer) -> Counter[str]:
    """Each distinct run between spaces goes through the pipeline once."""
    words: Counter[str] = Counter()
    for run, count in Counter(itertools.chain.from_iterable(map(str.split, texts))).items():
        for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(
            pipeline.normalizer.normalize_str(run)
        ):
            if len(word) <= pipeline.model.max_input_chars_per_word:
                words[word] += count
    return words


def _letters(words: Counter[str], room: int) -> list[str]:
    """The commonest characters, each followed by its ## form if it occurs inside a word."""
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for letter in word:
            counts[letter] += count
    inner = {letter for word in words for letter in word[1:]}
    forms = ([c, f"##{c}"] if c in inner else [c] for c in _commonest_first(counts, 0))
    return list(itertools.islice(itertools.chain.from_iterable(forms), room))


def _commonest_first(counts: Counter[str], min_count: int) -> Iterator[str]:
    ranked = sorted(counts, key=lambda token: (-counts[token], token))
    return (token for token in ranked if counts[token] >= min_count)


def _chars(
    texts: Iterable[str],
    reserved: Sequence[str],
    size: int,
    min_count: int,
    lowercase: bool,
    keep_spaces: bool,
) -> tokenizers.Tokenizer:
    counts = Counter(itertools.chain.from_iterable(map(str.lower, texts) if lowercase else texts))
    letters = [c for c in _commonest_first(counts, min_count) if keep_spaces or not c.isspace()]
    tokens = dict(zip([*reserved, *letters], range(size), strict=False))
    backend = tokenizers.Tokenizer(models.BPE(tokens, [], unk_token=SPELLINGS["unk_token"][0]))
    backend.decoder = decoders.Fuse()
    if lowercase:
        backend.normalizer = normalizers.Sequence(_lower_casing())
    if not keep_spaces:
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


def _whole_words(
    texts: Iterable[str],
    reserved: list[str],
    size: int,
    min_count: int,
    lowercase: bool,
    pattern: str,
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordLevel(unk_token=SPELLINGS["unk_token"][0]))
    if lowercase:
        backend.normalizer = normalizers.Sequence(_lower_casing())
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True)
    trainer = trainers.WordLevelTrainer(
        vocab_size=size, min_frequency=min_count, special_tokens=reserved, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend
