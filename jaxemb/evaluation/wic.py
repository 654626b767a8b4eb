"""Word in Context: whether a word means the same in two sentences, told by a threshold on cosines.

No pair's label has a say in the threshold or the layer that it is scored with. The files may have
the layout of WiC, MCL-WiC or SuperGLUE.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.errors import JaxembError, check_string, excerpt
from jaxemb.evaluation.scores import Outcomes, Score, SectionScore
from jaxemb.inference.alignment import Use
from jaxemb.inference.embedding import Embedder, embed_uses
from jaxemb.io.buckets import readable_path
from jaxemb.io.paths import COMPRESSED_SUFFIXES, PathLike, plain_or_compressed, visible_files
from jaxemb.io.reading import Decoding, only_entry
from jaxemb.io.records import content_of, intact
from jaxemb.io.tables import pass_over, rows_of

_FOLDS = 10
_DECIMALS = 9  # So that a threshold never falls between two roundings of one cosine.
_LABELS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_POSITIONS = re.compile(r"([0-9]{1,9})-([0-9]{1,9})")
_EXPECTED = "a word, its part of speech, two positions such as 2-0 and two sentences, between tabs"
_GIVE_DATA = " Give the data file, and its labels will be found."


class Pair(NamedTuple):
    first: Use
    second: Use
    same: bool


class Split(NamedTuple):
    file: str
    pairs: list[Pair]


class Features(NamedTuple):
    """Pairs, by their cosine in each layer."""

    cosines: Float[np.ndarray, "N L"]
    same: Bool[np.ndarray, " N"]
    indices: Int[np.ndarray, " N"]  # In their file.

    def where(self, chosen: Bool[np.ndarray, " N"]) -> "Features":
        return Features._make(field[chosen] for field in self)


class Classifier(NamedTuple):
    thresholds: Float[np.ndarray, " L"]
    layer: int  # The best of them.

    def right(self, pairs: Features) -> Bool[np.ndarray, "N L"]:
        return (pairs.cosines > self.thresholds) == pairs.same[:, None]


class _Entry(NamedTuple):
    place: str
    first: Use
    second: Use
    label: Any = None
    id: Any = None


def score_wic(
    embedder: Embedder, split: Split, training: Split | None = None
) -> tuple[Score, Outcomes]:
    """The accuracy at the layer that `training` prefers, with a section for each layer.

    Also whether each pair was right. Without `training`, the pairs are cross-validated.
    """
    scored = _features(embedder, split)
    fitted_on = _features(embedder, training) if training else scored
    covered, total = len(scored.same), len(split.pairs)
    row = Score(file=split.file, metric="accuracy", score=None, covered=covered, total=total)
    right = np.full(total, np.nan)
    if not covered or len(fitted_on.same) < 2:
        return row, right
    whole = fit(fitted_on)
    folds = [(whole, scored)] if training else list(_cross_validated(scored))
    for classifier, fold in folds:
        right[fold.indices] = classifier.right(fold)[:, classifier.layer]
    row["score"] = float(np.nanmean(right))
    row["layer"], row["threshold"] = whole.layer, float(whole.thresholds[whole.layer])
    row["chosen_on"] = training.file if training else "cross-validation"
    by_layer = np.concatenate([classifier.right(fold) for classifier, fold in folds]).mean(axis=0)
    row["sections"] = [
        SectionScore(section=f"layer {layer}", score=score, covered=covered, total=total)
        for layer, score in enumerate(by_layer.tolist())
    ]
    return row, right


def fit(pairs: Features) -> Classifier:
    """The thresholds that get the most pairs right. Each lies midway between two cosines."""
    thresholds = []
    for cosines in pairs.cosines.T:
        values, ranks = np.unique(cosines, return_inverse=True)
        gains = np.append(0, np.bincount(ranks, np.where(pairs.same, -1, 1)).cumsum())
        cuts = np.concatenate([[-2], (values[1:] + values[:-1]) / 2, [1]])
        thresholds.append(cuts[gains.argmax()])
    found = Classifier(np.array(thresholds), 0)
    return found._replace(layer=int(found.right(pairs).sum(axis=0).argmax()))


def _cross_validated(pairs: Features) -> Iterator[tuple[Classifier, Features]]:
    """Each fold, with what the others fit. The folds have like shares of each label."""
    folds = pairs.same.argsort(kind="stable").argsort() % _FOLDS
    for fold in np.unique(folds):
        yield fit(pairs.where(folds != fold)), pairs.where(folds == fold)


def _features(embedder: Embedder, split: Split) -> Features:
    """Of those pairs whose two words the model knows."""
    uses, cosines = [use for pair in split.pairs for use in pair[:2]], {}
    found = embed_uses(embedder, uses, "all", f"embedding {split.file}")
    for index, ((a, knows_a), (b, knows_b)) in enumerate(zip(found, found, strict=True)):
        if knows_a and knows_b:
            a, b = a.astype(np.float64), b.astype(np.float64)
            lengths = np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
            cosines[index] = (np.vecdot(a, b) / np.where(lengths > 0, lengths, 1)).round(_DECIMALS)
    same = np.array([split.pairs[index].same for index in cosines], bool)
    return Features(np.array([*cosines.values()]), same, np.array([*cosines], int))


def read_splits(
    name: str, training: PathLike | None, decoding: Decoding
) -> tuple[Split, Split | None]:
    """The pairs to score, from a file or a folder, and any training pairs not among them."""
    if (path := readable_path(name)).is_dir():
        path, own = _files_in(path)
        name, training = str(path), own if training is None else training
    split = Split(name, read_wic(path, decoding))
    if training is None:
        return split, None
    scored, file = {frozenset(pair[:2]) for pair in split.pairs}, os.fspath(training)
    pairs = read_wic(readable_path(training), decoding)
    if not (others := [pair for pair in pairs if frozenset(pair[:2]) not in scored]):
        raise JaxembError(
            f"Every pair of {file} is also in {name}, so it cannot choose the threshold. "
            "Leave out --wic-train, and it is chosen by cross-validation."
        )
    return split, Split(file, others)


def read_wic(path: Path, decoding: Decoding) -> list[Pair]:
    """Labels are in the file itself, or else in one beside it with `gold` for `data`."""
    found = _records_or_text(path, decoding)
    entries = list(_from_rows(path, found) if isinstance(found, str) else map(_from_record, found))
    if not entries:
        advice = _GIVE_DATA * ("gold" in path.name)
        raise JaxembError(f"{path} is not a WiC file: no line has {_EXPECTED}.{advice}")
    if any(entry.label is not None for entry in entries):
        labels = [_label(entry.label, entry.place) for entry in entries]
    else:
        labels = _read_gold(_gold_beside(path), entries, decoding)
    return [Pair(e.first, e.second, same) for e, same in zip(entries, labels, strict=True)]


def _files_in(folder: Path) -> tuple[Path, Path | None]:
    """A data set's file to score, and its training file if it has one."""
    files = visible_files(folder, "**/*data*", "**/*.jsonl*")
    training = [file for file in files if "train" in file.name]
    scored = [file for file in files if re.search("dev|val", file.name)] or files
    if len(scored) != 1:
        found = ", ".join(file.name for file in scored) or "no file named like dev.data.txt"
        raise JaxembError(f"{folder} has {found}. Give --wic the one file to score.")
    return scored[0], training[0] if len(training) == 1 and training != scored else None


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
        raise JaxembError(f"{place} has no {missing[0]}.{_GIVE_DATA * ('tag' in record)}")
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
