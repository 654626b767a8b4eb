"""A word on each line, with its tag in a column and an empty line after each sentence."""

import itertools
import re
import statistics
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError
from jaxemb.finetuning.files import names
from jaxemb.finetuning.files.examples import (
    BadRow,
    Example,
    Examples,
    Wanted,
    collect,
    tags_as_learnt,
)
from jaxemb.io import tables
from jaxemb.io.reading import Entry
from jaxemb.io.tables import Row, plain_name
from jaxemb.task import entities, marks_spans

_UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ranges and empty nodes.
_COMMENT = re.compile(r"# ?[\w.\[\] -]+ =( |$)|# new(doc|par)")
_EMPTY_CELLS = re.compile(r'""([,;\t]"")+')
_SLASHED = re.compile(r"(.+)/([^/]+)")
_CHUNKS = {"", "NP", "VP", "PP"}
_LONGEST_WORD = 3  # By our own tokenizer, on average.


class _Line(NamedTuple):
    number: int
    fields: list[str]


class _Conll(NamedTuple):
    """A file's sentences. The `header` has plain names, or those of CoNLL-U."""

    sentences: list[list[_Line]]
    width: int
    header: tuple[str, ...] = ()
    is_delimited: bool = False  # Or else spaces separate its fields.
    titles: tuple[_Line, ...] = ()


def read_conll(entry: Entry, text: str, wanted: Wanted) -> Examples | None:
    """None if the file is a table, or raw text with a sentence on each line."""
    if conll := _slashed_columns(text, wanted):
        return _examples(entry.name, conll, wanted)
    comma, text = tables.find_separator(text) or "\t", re.sub(r"\Asep=.\n", "\n", text)
    header = map(plain_name, text.lstrip().partition("\n")[0].split(comma))
    is_csv = comma != "\t" and (entry.suffix == ".csv" or len(names.known("tag") & {*header}) > 1)
    conll = _split_columns(text, comma if is_csv else None)
    return _examples(entry.name, conll, wanted) if _has_a_word_a_line(conll, wanted) else None


def _split_columns(text: str, comma: str | None) -> _Conll:
    """Tabs or plain spaces split fields, or a CSV file's `comma`. Any other space may be a word."""
    blank, is_quoted = " \t" + (comma or ""), '"' in text and tables.has_only_csv_quotes(text)
    lines = ["" if _EMPTY_CELLS.fullmatch(line) else line for line in text.split("\n")]
    filled = [line for line in lines if line.strip(blank) and not line.startswith("#")]
    by_tabs = sum("\t" in line.rstrip(" \t") for line in filled) > len(filled) / 2

    def fields(line: str) -> list[str]:
        line = line.rstrip(" \t")
        if separator := comma or ("\t" if is_quoted and "\t" in line else None):
            cells = (cell for row in tables.split_rows([line], separator, "") for cell in row.cells)
            return [cell.strip(" ") or cell for cell in cells]
        if by_tabs and "\t" in line:
            return [field.strip(" ") or field for field in line.split("\t")]
        found = re.split("[ \t]+", line.lstrip(" \t"))
        return [" ", *found] if line.startswith(" ") and len(found) == 1 < width else found

    def is_text(at: tuple[int, str]) -> bool:
        return bool(at[1].strip(blank)) and not at[1].startswith("-DOCSTART-")

    width = 1  # `fields` needs one while the usual one is found.
    width = statistics.mode(len(fields(line)) for line in filled or [""])
    sentences = []
    for has_text, run in itertools.groupby(enumerate(lines, 1), is_text):
        body = itertools.dropwhile(lambda at: _is_comment(at[1], len(fields(at[1])), width), run)
        if has_text and (sentence := [_Line(number, fields(line)) for number, line in body]):
            sentences.append(sentence)
    conll = _with_header(_Conll(sentences, width, is_delimited=by_tabs or bool(comma)))
    if not conll.header and conll.is_delimited and sentences[1:] and not sentences[0][1:]:
        [first] = sentences[0]  # A line by itself is a title if it is not split as the rest are.
        if (comma or "\t") not in lines[first.number - 1].rstrip(blank) and width > 1:
            return conll._replace(sentences=sentences[1:], titles=(first,))
    return conll


def _slashed_columns(text: str, wanted: Wanted) -> _Conll | None:
    """A sentence on each line, as in The/DT dog/NN. None for any other text."""
    sample = [_SLASHED.fullmatch(item) for item in text[:10_000].split()]
    tags = [match[2] for match in sample if match]
    if not wanted.labelled:
        tags = [tag for tag in tags if tag in wanted.labels]
    if len(tags) <= 0.8 * len(sample):
        return None

    def word_and_tag(item: str) -> list[str]:
        return [*match.groups()] if (match := _SLASHED.fullmatch(item)) else [item]

    lines = enumerate(map(str.split, text.split("\n")), 1)
    sentences = [[_Line(n, word_and_tag(item)) for item in items] for n, items in lines if items]
    return _Conll(sentences, width=2)


def _is_comment(line: str, fields: int, width: int) -> bool:
    """A hashtag is a word, and has a tag."""
    return bool(_COMMENT.match(line)) or (line.startswith("# ") and fields != width)


def _with_header(conll: _Conll) -> _Conll:
    if not conll.sentences:
        return conll
    top = list(itertools.islice(itertools.chain(*conll.sentences), tables.MOST_TITLES + 1))
    if conll.width == len(_UNIVERSAL) and top[0].fields[0][:1].isdecimal():
        kept = [[x for x in s if not _NOT_A_WORD.fullmatch(x.fields[0])] for s in conll.sentences]
        return conll._replace(sentences=list(filter(None, kept)), header=_UNIVERSAL)
    for n, line in enumerate(top):
        head = tuple(map(plain_name, line.fields))
        if {*head} & {*names.WORDS} and {*head[1:]} & {*names.TAGS} and len(head) == conll.width:
            below = ([x for x in one if x.number > line.number] for one in conll.sentences)
            kept, titles = list(filter(None, below)), tuple(top[:n])
            return conll._replace(sentences=kept, header=head, titles=titles)
    return conll


def _has_a_word_a_line(conll: _Conll, wanted: Wanted) -> bool:
    if conll.header == _UNIVERSAL:
        return True
    lines = [line.fields for sentence in conll.sentences[:1000] for line in sentence]
    whole, word = [x for x in lines if len(x) == conll.width], _word_column(conll)
    has_sentences = sum(" " in x[word].strip() or " " in x[-1].strip() for x in whole)
    has_numbers = {*conll.header} & {*names.SENTENCE_ID} and {*conll.header} & {*names.TOKENS}
    if not lines or has_sentences > len(whole) / 4 or has_numbers:
        return False
    if wanted.labelled:
        return True
    if conll.width == 1:
        are_words = sum(len(wanted.split(x[0])) for x in whole) <= _LONGEST_WORD * len(whole)
        return are_words and len(whole) > 0.9 * len(lines)
    tagged = sum(bool({*fields[1:]} & {"O", "_", *wanted.labels}) for fields in lines)
    in_sentences = len(whole) == len(lines) > len(conll.sentences) > 1
    return tagged > len(lines) / 2 or (in_sentences and conll.is_delimited)


def _word_column(conll: _Conll) -> int:
    if named := names.matching(conll.header, names.WORDS):
        return named[0]
    openings = {sentence[0].fields[0] for sentence in conll.sentences}
    seconds = {sentence[1].fields[0] for sentence in conll.sentences if sentence[1:]}
    return int(conll.width > 2 and (openings, seconds) in (({"1"}, {"2"}), ({"0"}, {"1"})))


def _flagged(name: str, conll: _Conll, flag: str, given: str | None, usual: str) -> int | None:
    if given:
        return names.flagged_column(name, conll.header, conll.width, flag, given)
    return names.column_named(conll.header, conll.width, usual) if usual else None


def _check_one_column_of_tags(name: str, conll: _Conll, word: int, tag: int) -> None:
    """GermEval has outer and nested entities side by side. CoNLL's chunks are no entities."""
    lines = (x.fields for sentence in conll.sentences for x in sentence)
    whole = [fields for fields in lines if len(fields) == conll.width]
    tags = [sorted(set(column)) for column in zip(*whole, strict=True)]
    types = [{one.type for one in entities(own)} if marks_spans(own) else set() for own in tags]
    rivals = [n + 1 for n, own in enumerate(types) if n != word and own and not own & _CHUNKS]
    if rivals[1:] and tag + 1 in rivals:
        raise JaxembError(
            f"Columns {rivals[0]} and {rivals[1]} of {name} have the same kind of tags, as "
            "for outer and nested entities. Choose one with --label-column."
        )


def _examples(name: str, conll: _Conll, wanted: Wanted) -> Examples:
    """The tag is in the last column, or in CoNLL-U's UPOS."""
    word = _flagged(name, conll, "--text-columns", wanted.text_columns, wanted.usual_text_columns)
    tag = _flagged(name, conll, "--label-column", wanted.label_column, wanted.usual_label_column)
    word = _word_column(conll) if word is None else word
    if tag is None:
        tag = (*names.matching(conll.header, names.TAGS), conll.width - 1)[0]
        if wanted.labelled and conll.header != _UNIVERSAL:
            _check_one_column_of_tags(name, conll, word, tag)
    if wanted.labelled and word == tag:
        raise JaxembError(
            f"{name} has no column of tags. Give each line a word, a tab or a space, and its tag."
        )
    tables.pass_over(name, [Row(f"line {number}", fields) for number, fields in conll.titles])
    absent = ("", "_") if conll.header == _UNIVERSAL and 3 <= tag <= 4 else ("",)

    def sentence(lines: list[_Line]) -> Example:
        if not wanted.labelled:  # A line without a word keeps its place too.
            return Example(tuple("".join(line.fields[word : word + 1]) for line in lines))
        for number, fields in lines:
            if len(fields) != conll.width:
                raise BadRow.of_width(len(fields), conll.width, f"line {number}")
            if fields[tag].strip() in absent:
                raise BadRow("has no tag", f"line {number}")
        tags = tags_as_learnt((line.fields[tag] for line in lines), wanted)
        place = f"line {lines[0].number}" if wanted.located else None
        return Example(tuple(line.fields[word] for line in lines), tags, place=place)

    def columns(number: int, lines: list[_Line]) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {"sentence_id": [number] * len(lines)}
        for n, cells in enumerate(itertools.zip_longest(*(line.fields for line in lines))):
            usual = "word" if n == word else f"column_{n + 1}"
            name = conll.header[n] if conll.header[n:] else usual
            found[usual if name in found else name] = list(cells)
        return found

    items = collect(name, (("", lines) for lines in conll.sentences), sentence, wanted)
    rows = [] if wanted.labelled else [*itertools.starmap(columns, enumerate(conll.sentences, 1))]
    return Examples(
        name, items, (), wanted.text_columns or "", wanted.label_column or "", rows=rows
    )
