"""Word-level tokenizers. Nothing else in the library decides where a word ends."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import regex

from jaxemb.errors import check_choice
from jaxemb.tokenizers.terms import MOST_PARTS, has_form_of_term, longest_first

if TYPE_CHECKING:
    from jaxemb.tokenizers.subwords import Subwords


SUBWORDS = "subwords"  # The name of every tokenizer that is stored and not built in.
CASED = "cased"  # That of a published ELMo: `words`, as they are written.
LISTED = "listed"  # That of a vector file which names none: `words`, but its own are kept whole.
LONGEST_WORD = 1000  # In characters.
PHRASE_JOINT = "_"
PIECE_END = "\0"  # No source lets a NUL through.

Pairs = frozenset[tuple[str, str]]

_MOST_CHARACTERS = 16  # In a listed Chinese word.
_LETTER = r"[[\p{L}\p{N}\p{M}_\u00ad\u200c\u200d]--\p{Han}]"
_POSSESSIVE = rf"['’][sS](?!{_LETTER})"
_WORD = regex.compile(
    rf"""
      \p{{Han}}+
    | </?(?i: unk | s | eos | bos | pad | mask )>   # the markers of prepared corpora
    | [[\p{{L}}\p{{N}}_]--\p{{Han}}]
      (?: {_LETTER}
        | (?<=\d) [.,．] (?=\d)                      # 3.14 and 1,000
        | (?!{_POSSESSIVE}) ['’] (?={_LETTER})      # don't and o'clock
      )*
    | (?<![\p{{P}}\p{{S}}]) {_POSSESSIVE} (?!['’])  # king's, but not a quoted 's'
    | (?=[^\s\p{{C}}]) \X                           # any other visible character
    """,
    regex.VERBOSE | regex.VERSION1,
)
# The same for ASCII text, on which the standard library is several times faster.
_ASCII_WORD = r"""
      \w+ (?: (?: (?<=\d) [.,] (?=\d) | ' (?![sS]\b) ) \w+ )*
    | </?(?i: unk | s | eos | bos | pad | mask )>
    | (?<![!-/:-@[-`{-~]) '[sS]\b (?!')
    | [!-~]
"""
_split_ascii = re.compile(_ASCII_WORD, re.VERBOSE | re.ASCII).findall
_split_ascii_pieces = re.compile(_ASCII_WORD + r"| \0", re.VERBOSE | re.ASCII).findall
# These two also go on across the marks that a term may hold.
_COMPOUND = regex.compile(
    rf"""
      \p{{Han}}+
    | (?: (?<! {_LETTER} | [.)\]] ) \. (?=[A-Za-z]) )?  # .NET
      [[\p{{L}}\p{{N}}_]--\p{{Han}}]
      (?: {_LETTER}
        | (?<=\d) [,．] (?=\d)
        | (?!{_POSSESSIVE}) ['’] (?={_LETTER})
        | [\-.&\u2010\u2011－] (?={_LETTER})
      )*
      (?: [+＋]{{2}} | [+\#＋＃] (?!{_LETTER})
        | (?<=[A-Za-z]{{2}}\d|[A-Za-z]\d\d) \+          # CD4+CD25+, but not a+b
        | (?<=(?<!{_LETTER})[A-Za-z]\.[A-Za-z]) \.      # U.S.
      )?
    | (?<=[+\#.]) {_POSSESSIVE} (?!['’])
    | {_WORD.pattern}
    """,
    regex.VERBOSE | regex.VERSION1,
)
_ASCII_COMPOUND = r"""
      (?: \w+ | \. (?<![\w.)\]]\.) [A-Za-z]\w* )
      (?: (?=[-.,'&]\w) (?: [-.&] | (?<=\d) , (?=\d) | ' (?![sS]\b) ) \w+ )*
      (?: \+\+ | [+\#] (?!\w)
        | \+ (?: (?<=[A-Za-z]{2}\d\+) | (?<=[A-Za-z]\d\d\+) )
        | \. (?<=\b[A-Za-z]\.[A-Za-z]\.)
      )?
    | </?(?i: unk | s | eos | bos | pad | mask )>
    | ' (?<![!"$-*,\-/:-@[-`{-~]') [sS]\b (?!')
    | [!-~]
"""
_ascii_compounds = re.compile(_ASCII_COMPOUND, re.VERBOSE | re.ASCII).findall
_ascii_compounds_of_pieces = re.compile(_ASCII_COMPOUND + r"| \0", re.VERBOSE | re.ASCII).findall
# A full stop that lacks its space, as in `It ended.Then` and `in cells.IL-6 rose`.
_SENTENCE_END = re.compile(r"\.(?=[A-Z])(?:(?=.[a-z])|(?<=[a-z\d]{2}\.)(?!NET\b|JS\b))")
_HAN, _HAN_RUN = regex.compile(r"\p{Han}"), regex.compile(r"\p{Han}{3,}")
_CHINESE = r"[\p{Han}\u3001-\u303f\uff01-\uff5e]"
_SPACE_IN_CHINESE = regex.compile(rf"(?<={_CHINESE}) | (?={_CHINESE})")
_CHARACTER = regex.compile(r"(?=\S)\X")

# Chinese text writes Latin letters and digits at full width as often as not.
_FULL_WIDTH = {ord(c) + 0xFEE0: c for c in "0123456789abcdefghijklmnopqrstuvwxyz."}
_PLAIN_FORMS = _FULL_WIDTH | {ord("’"): "'", ord("\u00ad"): ""}
_PLAIN_MARKS = str.maketrans("\u2010\u2011－＋＃", "---+#")


@dataclass(frozen=True)
class Tokenizer:
    """Cuts text into tokens, none of which crosses white space.

    `split` gives the tokens as they are written, and `normalize` gives one's vocabulary form.
    `join` writes tokens as text again. `phrases` has, for each pass, the pairs of tokens that
    become one afterwards. `in_bulk` splits and normalises ASCII text in one go, and keeps each
    PIECE_END in it. A run keeps the `revision` of the rules that it was trained with. With a
    `separator`, that parts the tokens instead of white space.

    One that keeps terms such as `il-6` whole has `compounds`, a tokenizer that leaves together all
    that may be one. A corpus chooses among those, and `knowing` then finds the chosen ones.
    """

    name: str
    split: Callable[[str], list[str]]
    normalize: Callable[[str], str] = str
    join: Callable[[list[str]], str] = " ".join
    subwords: "Subwords | None" = None
    phrases: tuple[Pairs, ...] = ()
    in_bulk: Callable[[str], list[str]] | None = None
    revision: int = 2
    separator: str | None = None
    compounds: "Tokenizer | None" = None

    def __call__(self, text: str) -> list[str]:
        return [self.normalize(token) for token in self.split(text)]

    def each(self, pieces: Iterable[str]) -> list[str]:
        """The tokens of many pieces that hold no NUL, with PIECE_END after those of each."""
        tokens: list[str] = []
        for is_ascii, run in itertools.groupby(pieces, str.isascii):
            if is_ascii and self.in_bulk:
                tokens += self.in_bulk(f" {PIECE_END} ".join([*run, ""]))
            else:
                tokens += (token for piece in run for token in (*self(piece), PIECE_END))
        return tokens

    def knowing(self, words: Collection[str]) -> "Tokenizer":
        """One that keeps the terms among `words` whole, and cuts other compounds into parts.

        An unknown term stays whole too, unless one of its words is known.
        """
        if not (compounds := self.compounds):
            return self
        in_phrases = {word for pairs in self.phrases for pair in pairs for word in pair}

        def is_known(word: str) -> bool:
            return word in words or (form := self.normalize(word)) in words or form in in_phrases

        def cut(token: str) -> Sequence[str]:
            if is_known(token) or len(parts := self.split(token)) < 2:
                return [token]
            names = (part for part in parts if any(map(str.isalpha, part)))
            if has_form_of_term(self.normalize(token)) and not any(map(is_known, names)):
                return [token]
            return longest_first(parts, is_known)

        def cutting(split: Any) -> Callable[[str], list[str]]:
            return lambda text: [
                part
                for token in split(text)
                for part in ((token,) if token.isalnum() or token in words else cut(token))
            ]

        split, in_bulk = cutting(compounds.split), cutting(compounds.in_bulk)
        return dataclasses.replace(self, split=split, in_bulk=in_bulk, compounds=None)

    def as_json(self) -> dict[str, Any]:
        about = {"tokenizer": self.name, "revision": self.revision, "separator": self.separator}
        return about | {"phrases": list(map(sorted, self.phrases))}


def fold(token: str) -> str:
    """One spelling for all that differ only in case, width or how an accent is encoded."""
    if token.isascii():
        return token.lower()
    return _fold_keeping_dots(token).replace("i\u0307", "i")  # The lower case of İ has two dots.


def has_chinese(text: str) -> bool:
    return bool(_HAN.search(text))


def is_mostly_chinese(words: list[str]) -> bool:
    """Judged by a few hundred from all over the list."""
    sample = words[:: 1 + len(words) // 500]
    return 2 * sum(map(has_chinese, sample)) > len(sample)


def split_han(run: str) -> list[str]:
    """The words of a run of Chinese characters."""
    import rjieba  # It loads a dictionary, which text without Chinese never needs.

    return rjieba.cut(run)


def _split_words(text: str) -> list[str]:
    return _split_ascii(text) if text.isascii() else _segmented(text, _WORD.findall(text))


def _split_compounds(text: str) -> list[str]:
    text = _SENTENCE_END.sub(". ", text)
    return _ascii_compounds(text) if text.isascii() else _segmented(text, _COMPOUND.findall(text))


def _segmented(text: str, tokens: list[str]) -> list[str]:
    if not has_chinese(text):
        return tokens
    return [word for run in tokens for word in (split_han(run) if _HAN.match(run) else [run])]


def _join_words(words: list[str]) -> str:
    """Chinese is written without spaces, which would also stand badly around its punctuation."""
    return _SPACE_IN_CHINESE.sub("", " ".join(words))


def _fold_keeping_dots(token: str) -> str:
    return unicodedata.normalize("NFC", token.lower().translate(_PLAIN_FORMS))


def _fold_ascii_pieces(text: str) -> list[str]:
    return _split_ascii_pieces(text.lower())


def _fold_term(token: str) -> str:
    return token.lower() if token.isascii() else fold(token).translate(_PLAIN_MARKS)


def _fold_ascii_compounds(text: str) -> list[str]:
    return _ascii_compounds_of_pieces(_SENTENCE_END.sub(". ", text).lower())


TOKENIZERS = {
    "words": Tokenizer("words", _split_words, fold, _join_words, in_bulk=_fold_ascii_pieces),
    LISTED: Tokenizer(LISTED, _split_words, fold, _join_words, in_bulk=_fold_ascii_pieces),
    CASED: Tokenizer(CASED, _split_words, join=_join_words, in_bulk=_split_ascii_pieces),
    "whitespace": Tokenizer("whitespace", str.split, in_bulk=str.split),
    "chars": Tokenizer("chars", _CHARACTER.findall, join="".join),
}
# `words` as a new run has it. The one above needs no vocabulary, and serves BM25 and taggers.
WITH_TERMS = dataclasses.replace(
    TOKENIZERS["words"],
    normalize=_fold_term,
    revision=3,
    compounds=Tokenizer("words", _split_compounds, _fold_term, in_bulk=_fold_ascii_compounds),
)


def tokenizer_to_train(name: str) -> Tokenizer:
    return WITH_TERMS if name == WITH_TERMS.name else get_tokenizer(name)


def get_tokenizer(name: str) -> Tokenizer:
    check_choice("tokenizer", name, TOKENIZERS)
    return TOKENIZERS[name]


def separated_by(separator: str) -> Tokenizer:
    def split(text: str) -> list[str]:
        items = text.replace("\n", separator).split(separator)
        return [token for item in items if (token := item.strip())]

    return Tokenizer("whitespace", split, join=separator.join, separator=separator)


def subword_tokenizer(subwords: "Subwords") -> Tokenizer:
    """The view of a word-level model, to which each piece is a word."""
    normalizer = subwords.backend.normalizer

    def split(text: str) -> list[str]:
        spaced = "".join(f" {word}" for word in text.split())
        ids = subwords.backend.encode(spaced, add_special_tokens=False).ids
        return [subwords.labels[id_] for id_ in ids if subwords.labels[id_] != " "]

    def normalize(word: str) -> str:
        keep = not normalizer or word in subwords.specials.values() or word.startswith("<")
        return word if keep else normalizer.normalize_str(word).strip()

    def join(labels: list[str]) -> str:
        return " ".join(labels).replace(" ##", "")

    return Tokenizer(SUBWORDS, split, normalize, join, subwords=subwords)


def stored_tokenizer(about: Mapping[str, Any], base: Tokenizer | None = None) -> Tokenizer:
    """The one whose `as_json` gave `about`. `base` is needed unless it is built in."""
    if separator := about.get("separator"):
        base = separated_by(str(separator))
    revision = int(about.get("revision", 1))
    named = tokenizer_to_train if revision >= WITH_TERMS.revision else get_tokenizer
    base = base or named(about["tokenizer"])
    normalize = _fold_keeping_dots if (base.normalize, revision) == (fold, 1) else base.normalize
    passes = about.get("phrases", ())
    phrases = tuple(frozenset((str(a), str(b)) for a, b in pairs) for pairs in passes)
    return dataclasses.replace(base, normalize=normalize, revision=revision, phrases=phrases)


def keeping_listed(tokenizer: Tokenizer, words: Collection[str]) -> Callable[[str], list[str]]:
    """`tokenizer.split`, but for words such as `c++`. The longest that fits is taken.

    A run segmented its Chinese itself, so only a vector file's words overrule the segmenter.
    """
    if tokenizer.name not in (LISTED, "words", "whitespace") or tokenizer.revision < 2:
        return tokenizer.split
    is_file, tokenizer = tokenizer.name == LISTED, tokenizer.knowing(words)
    cut = (tokenizer.split(word) for word in itertools.filterfalse(str.isalnum, words))
    openings = {tokens[0].lower() for tokens in cut if tokens[1:]}

    def is_listed(word: str) -> bool:
        is_in = word in words or tokenizer.normalize(word) in words
        return is_in and (is_file or (not word.isalnum() and len(tokenizer.split(word)) > 1))

    def joined(text: str, in_chinese: bool) -> list[str]:
        tokens = tokenizer.split(text)
        if not in_chinese and openings.isdisjoint(map(str.lower, tokens)):
            return tokens
        starts, stops, found, first = [], [0], [], 0
        for token in tokens:
            starts.append(text.index(token, stops[-1]))
            stops.append(starts[-1] + len(token))
        while first < len(tokens):
            reach = MOST_PARTS if in_chinese or tokens[first].lower() in openings else 1
            longest_first = range(min(first + reach, len(tokens)), first + 1, -1)
            fitting = (n for n in longest_first if is_listed(text[starts[first] : stops[n]]))
            stop = next(fitting, first + 1)
            found.append(text[starts[first] : stops[stop]])
            first = stop
        return found

    def split(text: str) -> list[str]:
        if not is_file or text.isascii() or not has_chinese(text):
            return joined(text, False)
        edges = [0, *_edges_of_new_words(text, words), len(text)]
        return [word for a, b in itertools.pairwise(edges) for word in joined(text[a:b], True)]

    return split if openings or is_file else tokenizer.split


def _edges_of_new_words(text: str, words: Collection[str]) -> Iterator[int]:
    """The segmenter may join the end of a word that it does not know to what follows."""
    for run in _HAN_RUN.finditer(text):
        start, end = run.span()
        while start < end:
            stops = range(min(start + _MOST_CHARACTERS, end), start + 2, -1)
            stop = next((stop for stop in stops if text[start:stop] in words), start + 1)
            if stop > start + 1 and len(split_han(text[start:stop])) > 1:
                yield from (start, stop)
            start = stop
