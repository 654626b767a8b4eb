"""A word on each line, with its tag in a column and an empty line after each sentence."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from jaxemb.errors import JaxembError, excerpt
from jaxemb.labelled import names
from jaxemb.labelled.examples import BadRow, Example, Examples, Wanted, collect

_UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ranges and empty nodes.
_COMMENT = re.compile(r"# ?[\w.\[\] -]+ =( |$)|# new(doc|par)")
_LONGEST_WORD = 3  # By our own tokenizer, on average.


class _Line(NamedTuple):
    number: int
    fields: list[str]


class Columns(NamedTuple):
    """A file's sentences. `names` are those of a header, or of CoNLL-U."""

    sentences: list[list[_Line]]
    width: int
    names: tuple[str, ...] = ()


def split_columns(text: str) -> Columns:
    """Only tabs and plain spaces part fields, since any other character may be a word."""
    lines = text.split("\n")
    filled = [line for line in lines if line.strip(" \t") and not line.startswith("#")]
    by_tabs = sum("\t" in line.rstrip(" \t") for line in filled) > len(filled) / 2

    def fields(line: str) -> list[str]:
        line = line.rstrip(" \t")
        if by_tabs and "\t" in line:
            return [field.strip(" ") or field for field in line.split("\t")]
        found = re.split("[ \t]+", line.lstrip(" \t"))
        return [" ", *found] if line.startswith(" ") and len(found) == 1 < width else found

    width = 1
    width = Counter(len(fields(line)) for line in filled or [""]).most_common(1)[0][0]
    sentences = []
    for is_text, run in itertools.groupby(enumerate(lines, 1), lambda at: _is_text(at[1])):
        body = itertools.dropwhile(lambda at: _is_comment(at[1], len(fields(at[1])), width), run)
        if is_text and (sentence := [_Line(number, fields(line)) for number, line in body]):
            sentences.append(sentence)
    return _with_names(Columns(sentences, width))


def _is_text(line: str) -> bool:
    return bool(line.strip(" \t")) and not line.startswith("-DOCSTART-")


def _is_comment(line: str, fields: int, width: int) -> bool:
    """A hashtag is a word, and has a tag."""
    return bool(_COMMENT.match(line)) or (line.startswith("# ") and fields != width)


def _with_names(columns: Columns) -> Columns:
    if not columns.sentences:
        return columns
    (first, *rest), *others = columns.sentences
    if columns.width == len(_UNIVERSAL) and first.fields[0][:1].isdecimal():
        kept = [[x for x in s if not _NOT_A_WORD.fullmatch(x.fields[0])] for s in columns.sentences]
        return Columns(list(filter(None, kept)), columns.width, _UNIVERSAL)
    head = tuple(map(names.plain, first.fields))
    if {*head} & {*names.WORDS} and {*head[1:]} & {*names.TAGS} and len(head) == columns.width:
        return Columns(list(filter(None, [rest, *others])), columns.width, head)
    return columns


def has_a_word_a_line(columns: Columns, wanted: Wanted) -> bool:
    """Or else each line is a sentence, which is tagged as raw text."""
    lines = [line.fields for sentence in columns.sentences[:1000] for line in sentence]
    if columns.names == _UNIVERSAL:
        return True
    place = _word_column(columns)
    firsts = [fields[place] for fields in lines if len(fields) == columns.width]
    if sum(len(wanted.split(word)) for word in firsts) > _LONGEST_WORD * len(firsts):
        return len(columns.sentences) > 1 and len(lines) > 2 * len(columns.sentences)
    if wanted.labelled or columns.width == 1:
        return wanted.labelled or len(firsts) > 0.9 * len(lines)
    tagged = sum(bool({*fields[1:]} & {"O", "_", *wanted.labels}) for fields in lines)
    in_sentences = len(columns.sentences) > 1 and len(firsts) == len(lines) > len(columns.sentences)
    return tagged > len(lines) / 2 or in_sentences


def _word_column(columns: Columns) -> int:
    if named := [columns.names.index(name) for name in names.WORDS if name in columns.names]:
        return named[0]
    openings = {sentence[0].fields[0] for sentence in columns.sentences}
    seconds = {sentence[1].fields[0] for sentence in columns.sentences if sentence[1:]}
    return int(columns.width > 2 and (openings, seconds) in (({"1"}, {"2"}), ({"0"}, {"1"})))


def _flagged(name: str, columns: Columns, flag: str, given: str | None, usual: str) -> int | None:
    numbers = [str(number) for number in range(1, columns.width + 1)]
    for valid in (numbers, columns.names):
        if (chosen := names.plain(given or usual)) in valid:
            return valid.index(chosen)
    if given:
        valid_names = ", ".join(columns.names or numbers)
        raise JaxembError(f"{name} has no column {excerpt(given)} for {flag}, only {valid_names}.")
    return None


def examples_of_columns(name: str, columns: Columns, wanted: Wanted) -> Examples:
    """The tag is in the last column, or in CoNLL-U's UPOS."""
    word = _flagged(name, columns, "--text-columns", wanted.text_columns, wanted.usual_text_columns)
    tag = _flagged(name, columns, "--label-column", wanted.label_column, wanted.usual_label_column)
    word = _word_column(columns) if word is None else word
    named = [columns.names.index(known) for known in names.TAGS if known in columns.names]
    tag = (*named, columns.width - 1)[0] if tag is None else tag
    if wanted.labelled and word == tag:
        raise JaxembError(
            f"{name} has no column of tags. Give each line a word, a tab or a space, and its tag."
        )

    def sentence(lines: list[_Line]) -> Example:
        for number, fields in lines:
            if len(fields) != columns.width if wanted.labelled else len(fields) <= word:
                found = f"{len(fields)} column{'s' * (len(fields) != 1)}"
                raise BadRow(f"has {found} where the others have {columns.width}", f"line {number}")
            absent = ("", "_") if columns.names == _UNIVERSAL and 3 <= tag <= 4 else ("",)
            if wanted.labelled and fields[tag].strip() in absent:
                raise BadRow("has no tag", f"line {number}")
        tags = tuple(line.fields[tag] for line in lines) if wanted.labelled else None
        return Example(tuple(line.fields[word] for line in lines), tags)

    items = collect(name, (("", lines) for lines in columns.sentences), sentence, wanted)
    return Examples(name, items, (), wanted.text_columns or "", wanted.label_column or "")
