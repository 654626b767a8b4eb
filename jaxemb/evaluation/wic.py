"""Reads Word-in-Context pairs in the layouts of WiC, MCL-WiC and SuperGLUE."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.errors import JaxembError, check_string, excerpt
from jaxemb.evaluation.scores import Score, SectionScore
from jaxemb.inference.embedding import Embedder
from jaxemb.inference.uses import Use, embed_uses
from jaxemb.io.archives import only_entry
from jaxemb.io.paths import COMPRESSED_SUFFIXES
from jaxemb.io.reading import Decoding, plain_or_compressed, visible_files
from jaxemb.io.records import content_of, intact
from jaxemb.io.tables import pass_over, rows_of
from jaxemb.progress import Meter

_LABELS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_POSITIONS = re.compile(r"([0-9]{1,9})-([0-9]{1,9})")
_EXPECTED = "a word, its part of speech, two positions such as 2-0 and two sentences, between tabs"


class Pair(NamedTuple):
    first: Use
    second: Use
    same: bool


class _Entry(NamedTuple):
    place: str
    first: Use
    second: Use
    label: Any = None
    id: Any = None


def files_in(folder: Path) -> tuple[Path, Path | None]:
    """A data set's file to score, and its training file if it has one."""
    files = visible_files(folder, "**/*data*", "**/*.jsonl*")
    training = [file for file in files if "train" in file.name]
    scored = [file for file in files if re.search("dev|val", file.name)] or files
    if len(scored) != 1:
        found = ", ".join(file.name for file in scored) or "no file named like dev.data.txt"
        raise JaxembError(f"{folder} has {found}. Give --wic the one file to score.")
    return scored[0], training[0] if len(training) == 1 and training != scored else None


def read_wic(path: Path, decoding: Decoding) -> list[Pair]:
    """Labels are in the file itself, or else in one beside it with `gold` for `data`."""
    found = _records_or_text(path, decoding)
    entries = list(_from_rows(path, found) if isinstance(found, str) else map(_from_record, found))
    if not entries:
        advice = " Give the data file, and its labels will be found." * ("gold" in path.name)
        raise JaxembError(f"{path} is not a WiC file: no line has {_EXPECTED}.{advice}")
    if any(entry.label is not None for entry in entries):
        labels = [_label(entry.label, entry.place) for entry in entries]
    else:
        labels = _read_gold(_gold_beside(path), entries, decoding)
    return [Pair(e.first, e.second, same) for e, same in zip(entries, labels, strict=True)]


def _from_rows(path: Path, text: str) -> Iterator[_Entry]:
    titles, begun = [], False
    for row in rows_of(text, _positions, ";,\t")[0]:
        if positions := _positions(row.cells):
            place, begun = f"{path}, {row.place}", True
            first, second = (_token(row.cells[2 + n], int(positions[n]), place) for n in (1, 2))
            yield _Entry(place, first, second, *row.cells[5:6])
        elif not row.line.startswith("#"):
            if begun:
                raise row.refusal(path, _EXPECTED)
            titles.append(row)
    if begun:
        pass_over(path, titles)


def _positions(cells: list[str]) -> re.Match[str] | None:
    fits = len(cells) >= 5 and not "".join(cells[6:]).strip()
    return _POSITIONS.fullmatch(cells[2].strip()) if fits else None


def _token(sentence: str, position: int, place: str) -> Use:
    tokens = list(re.finditer(r"\S+", sentence))
    if position >= len(tokens):
        raise JaxembError(
            f"{place}: {excerpt(sentence)} has no token {position}. The first is token 0."
        )
    return Use(sentence, *tokens[position].span())


def _records_or_text(path: Path, decoding: Decoding) -> list[tuple[str, dict[str, Any]]] | str:
    with only_entry(path) as entry:
        if not (content := content_of(entry, decoding)).records:
            return "".join(content.blocks)
        records = list(intact(content.records, entry.name))
    for place, record in records:
        if not isinstance(record, dict):
            raise JaxembError(f"{place} is not a JSON object: {excerpt(str(record))}.")
    return records


def _from_record(placed: tuple[str, dict[str, Any]]) -> _Entry:
    place, record = placed
    label = record.get("label", record.get("tag"))
    return _Entry(place, _span(record, 1, place), _span(record, 2, place), label, record.get("id"))


def _span(record: dict[str, Any], number: int, place: str) -> Use:
    names = [f"{name}{number}" for name in ("sentence", "start", "end")]
    if missing := [name for name in names if record.get(name) is None]:
        advice = " Give the data file, and its labels will be found." * ("tag" in record)
        raise JaxembError(f"{place} has no {missing[0]}.{advice}")
    sentence, start, stop = (record[name] for name in names)
    check_string(sentence, f"{place}: {names[0]}")
    if offsets := _POSITIONS.fullmatch(f"{start}-{stop}"):
        use = Use(sentence, *map(int, offsets.groups()))
        if use.stop <= len(sentence) and sentence[use.start : use.stop].strip():
            return use
    raise JaxembError(
        f"{place}: characters {excerpt(f'{start} to {stop}')} are no word of {excerpt(sentence)}."
    )


def _gold_beside(path: Path) -> Path:
    name = path.stem if path.suffix in COMPRESSED_SUFFIXES else path.name
    before, data, after = name.rpartition("data")
    if not data:
        raise JaxembError(
            f"{path} has no labels. Add T or F to each pair, or name the file like dev.data.txt "
            "and put dev.gold.txt beside it."
        )
    if not (found := plain_or_compressed(gold := path.with_name(f"{before}gold{after}"))):
        raise JaxembError(f"{path} has no labels, and {gold.name} is not beside it.")
    return found


def _read_gold(path: Path, entries: list[_Entry], decoding: Decoding) -> list[bool]:
    """JSON records are matched by id, and lines by their order."""
    if isinstance(records := _records_or_text(path, decoding), str):
        lines = records.split("\n")
        filled = ((f"{path}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip())
        labels = [_label(line, place) for place, line in filled]
        if len(labels) != len(entries):
            raise JaxembError(f"{path} has {len(labels):,} labels for {len(entries):,} pairs.")
        return labels
    by_id = {str(r.get("id")): _label(r.get("tag", r.get("label")), place) for place, r in records}
    for entry in entries:
        if entry.id is None or str(entry.id) not in by_id:
            raise JaxembError(f"{entry.place}: {path} has no label with its id.")
    return [by_id[str(entry.id)] for entry in entries]


def _label(value: Any, place: str) -> bool:
    if (name := str(value).strip().lower()) not in _LABELS:
        found = "missing" if value is None else excerpt(str(value))
        raise JaxembError(f"{place}: the label is {found}, and should be T or F.")
    return _LABELS[name]


# No pair's label has a say in the threshold or the layer that it is scored with.


_FOLDS = 10
_DECIMALS = 9  # So that a threshold never falls between two roundings of one cosine.


class Measured(NamedTuple):
    """Pairs, by their cosine in each layer."""

    cosines: Float[np.ndarray, "N L"]
    same: Bool[np.ndarray, " N"]
    places: Int[np.ndarray, " N"]  # In their file.

    def where(self, chosen: Bool[np.ndarray, " N"]) -> "Measured":
        return Measured._make(field[chosen] for field in self)


class Rule(NamedTuple):
    thresholds: Float[np.ndarray, " L"]
    layer: int  # The best of them.

    def right(self, pairs: Measured) -> Bool[np.ndarray, "N L"]:
        return (pairs.cosines > self.thresholds) == pairs.same[:, None]


class Exam(NamedTuple):
    file: str
    pairs: list[Pair]
    training_file: str = ""
    training: list[Pair] | None = None


def with_training(task: Exam, file: str, pairs: list[Pair]) -> Exam:
    """Leaves out any training pair that is also scored."""
    scored = {frozenset(pair[:2]) for pair in task.pairs}
    if not (others := [pair for pair in pairs if frozenset(pair[:2]) not in scored]):
        raise JaxembError(
            f"Every pair of {file} is also in {task.file}, so it cannot choose the threshold. "
            "Leave out --wic-train, and it is chosen by cross-validation."
        )
    return task._replace(training_file=file, training=others)


def fit(pairs: Measured) -> Rule:
    """The thresholds that get the most pairs right. Each lies midway between two cosines."""
    thresholds = []
    for cosines in pairs.cosines.T:
        values, ranks = np.unique(cosines, return_inverse=True)
        gains = np.append(0, np.bincount(ranks, np.where(pairs.same, -1, 1)).cumsum())
        cuts = np.concatenate([[-2], (values[1:] + values[:-1]) / 2, [1]])
        thresholds.append(cuts[gains.argmax()])
    rule = Rule(np.array(thresholds), 0)
    return rule._replace(layer=int(rule.right(pairs).sum(axis=0).argmax()))


def cross_validated(pairs: Measured) -> Iterator[tuple[Rule, Measured]]:
    """Each fold, with the rule that the others give. The folds have like shares of each label."""
    folds = pairs.same.argsort(kind="stable").argsort() % _FOLDS
    for fold in np.unique(folds):
        yield fit(pairs.where(folds != fold)), pairs.where(folds == fold)


def score_wic(embedder: Embedder, task: Exam) -> tuple[Score, Float[np.ndarray, " N"]]:
    """The accuracy at the layer that the training pairs prefer, with a section for each layer.

    Also whether each pair was right, which is NaN if it was not scored.
    """
    scored = _measure(embedder, task.pairs, task.file)
    training = _measure(embedder, task.training, task.training_file) if task.training else scored
    covered, total = len(scored.same), len(task.pairs)
    row = Score(file=task.file, metric="accuracy", score=None, covered=covered, total=total)
    right = np.full(total, np.nan)
    if not covered or len(training.same) < 2:
        return row, right
    whole = fit(training)
    parts = [(whole, scored)] if task.training else list(cross_validated(scored))
    for rule, part in parts:
        right[part.places] = rule.right(part)[:, rule.layer]
    row["score"] = float(np.nanmean(right))
    row["layer"], row["threshold"] = whole.layer, float(whole.thresholds[whole.layer])
    row["chosen_on"] = task.training_file or "cross-validation"
    by_layer = np.concatenate([rule.right(part) for rule, part in parts]).mean(axis=0)
    row["sections"] = [
        SectionScore(section=f"layer {layer}", score=score, covered=covered, total=total)
        for layer, score in enumerate(by_layer.tolist())
    ]
    return row, right


def _measure(embedder: Embedder, pairs: list[Pair], file: str) -> Measured:
    """Those whose two words the model knows."""
    found = embed_uses(embedder, (use for pair in pairs for use in pair[:2]), "all")
    cosines, places = [], []
    with Meter(f"embedding {file}", total=len(pairs)) as meter:
        for done, (first, second) in enumerate(zip(found, found, strict=True), 1):
            if first.known and second.known:
                cosines.append(_cosines(first.vector, second.vector))
                places.append(done - 1)
            meter.update(done, f"{done:,} pairs")
    same = np.array([pairs[place].same for place in places], bool)
    return Measured(np.array(cosines), same, np.array(places, int))


def _cosines(a: Float[np.ndarray, "L D"], b: Float[np.ndarray, "L D"]) -> Float[np.ndarray, " L"]:
    a, b = a.astype(np.float64), b.astype(np.float64)
    lengths = np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    return (np.vecdot(a, b) / np.where(lengths > 0, lengths, 1)).round(_DECIMALS)
