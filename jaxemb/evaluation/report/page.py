"""The report: one HTML file, whose script draws everything from the JSON that it holds."""

import base64
import contextlib
import hashlib
import importlib.resources
import itertools
import json
import os
import string
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from jaxemb.errors import JaxembError, UnableError
from jaxemb.evaluation.benchmarks import ModelView
from jaxemb.evaluation.report import table
from jaxemb.evaluation.report.plots import tsne
from jaxemb.inference.alignment import Use
from jaxemb.inference.senses import by_group, find_uses, group_uses, in_context
from jaxemb.inference.words import Lexicon
from jaxemb.io.reading import Decoding
from jaxemb.io.writing import atomic_file, check_free
from jaxemb.tokenizers.words import is_mostly_chinese
from jaxemb.vectors.queries import Query, nearest
from jaxemb.vectors.table import principal_plane

_CANDIDATES, _NEIGHBOURS, _MAPPED = 50_000, 10, 1000
_USES, _REACH, _LONGEST_ATTENTION = 200, 60, 64
_FIRST_WORDS, _RANK_OF_A_FIRST_WORD = ("king", "国王"), 150
_SCRIPTS = ("elements.js", "scores.js", "words.js", "contexts.js")


class _Examples(NamedTuple):
    """`uses` hold `word` in two meanings. In `sentence`, `pronoun` stands for `noun`."""

    word: str
    uses: tuple[str, ...]
    sentence: str
    pronoun: str
    noun: str


_ENGLISH = _Examples(
    "bank",
    (
        "The bank raised the interest on her loan.",
        "They camped on the north bank of the river.",
        "He asked the bank for money to buy a house.",
        "The village lies on the left bank of the stream.",
        "A large bank bought the company and its debts.",
        "Trees grow along the bank where the water is deep.",
        "She keeps her savings in a bank in the city.",
        "The army crossed the river and climbed the far bank.",
    ),
    # Asimov's second law of robotics.
    "A robot must obey the orders given it by human beings except where such orders would "
    "conflict with the First Law.",
    "it",
    "robot",
)
_CHINESE = _Examples(
    "苹果",
    (
        "孩子们在树下捡苹果吃。",
        "苹果推出了更薄的笔记本电脑。",
        "今年雨水多，山上的苹果长得很大。",
        "投资者看好苹果明年的利润。",
        "她把苹果洗干净，放进了盘子里。",
        "苹果在上海又开了一家手机商店。",
        "这筐苹果红红的，闻着很香。",
        "苹果的工程师正在开发新的芯片。",
    ),
    "机器人必须服从人给它的命令，除非这些命令违反第一定律。",
    "它",
    "机",
)


def check_writable(path: Path, *, overwrite: bool, flag: str = "--report") -> None:
    check_free(path, overwrite=overwrite)
    if path.suffix.lower() not in (".html", ".htm"):
        raise JaxembError(f"{flag} writes HTML, so end its name in .html, unlike {path.name}.")


def report_data(
    models: Mapping[str, ModelView],
    rows: table.Rows,
    about: Mapping[str, Any],
    words: list[str],
    uses: dict[int, Use] | None,
    sentence: str | None,
) -> dict[str, Any]:
    """The scores, the neighbours of `words`, the senses in `uses` and attention in `sentence`."""
    usual = _CHINESE if is_mostly_chinese(words) else _ENGLISH
    numbers = dict(zip(words, itertools.count()))  # Neighbours that are not asked about join it.
    labels, sources = _labels(list(rows)), []
    for name, model in models.items():
        shown = {"name": labels[name], "about": about[name], "rows": rows[name]}
        shown["curves"] = _curves(model.metrics)
        shown |= _neighbours_and_map(model.lexicon, words, numbers)
        if model.is_contextual:
            shown["senses"] = _or_note(_senses, model, uses, usual)
            shown["attention"] = _or_note(_attention, model, sentence, usual)
        sources.append(shown)
    firsts = [word for word in _FIRST_WORDS if word in words]
    firsts += words[min(_RANK_OF_A_FIRST_WORD, len(words) // 2) :][:1]
    return {
        "language": "zh-Hans" if usual is _CHINESE else "en",  # It chooses the characters' forms.
        "headings": table.headings(rows),
        "notes": table.notes({labels[name]: own for name, own in rows.items()}),
        "sources": sources,
        "baselines": [
            {"name": labels[name], "about": about[name], "rows": rows[name]}
            for name in rows
            if name not in models
        ],
        "words": list(numbers),
        "asked": len(words),
        "first_word": firsts[0] if firsts else "",
    }


def write_report(data: Mapping[str, Any], path: Path, *, overwrite: bool) -> None:
    """The script only ever sets text, and the page's policy lets nothing else run or load."""
    style, script = asset("report.css"), "\n".join(map(asset, _SCRIPTS))
    policy = f"default-src 'none'; style-src {policy_hash(style)}; script-src {policy_hash(script)}"
    held = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    page = string.Template(asset("report.html")).substitute(
        policy=policy, style=style, script=script, data=held.replace("<", "\\u003c")
    )
    with atomic_file(path, overwrite=overwrite) as file:
        file.write(page.encode(errors="backslashreplace"))  # A file's name may hold surrogates.


def asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "assets" / name).read_text("utf-8")


def policy_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _labels(names: list[str]) -> dict[str, str]:
    """Without their folders, if that keeps them apart."""
    short = [PurePath(name).name if os.path.lexists(name) else name for name in names]
    are_apart = all(short) and len({*short}) == len(names)
    return dict(zip(names, short if are_apart else names, strict=True))


def _or_note(make: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any] | None:
    """A model that has no such part gets no card."""
    try:
        return make(*arguments)
    except JaxembError as error:
        return None if isinstance(error, UnableError) else {"note": str(error)}


def _curves(metrics: Path | None) -> dict[str, Any] | None:
    curves: dict[str, list[Any]] = {"step": [], "valid": []}
    if metrics and metrics.is_file():
        for line in metrics.read_bytes().splitlines():
            # Not every line has a loss, and the last may be half written.
            with contextlib.suppress(ValueError, LookupError, TypeError):
                record = json.loads(line)
                curves[record["kind"]].append([int(record["step"]), float(record["loss"])])
    return curves if curves["step"] else None


def _neighbours_and_map(
    lexicon: Lexicon, asked: list[str], numbers: dict[str, int]
) -> dict[str, Any]:
    if not (listed := lexicon.whole_words()[:_CANDIDATES]):
        return {"neighbours": None}
    more = asked if lexicon.has_subwords else []
    candidates = lexicon.with_words(list(dict.fromkeys(listed + more)))
    vectors, known = lexicon.look_up(asked)
    present = np.flatnonzero(known & vectors.any(axis=1)).tolist()
    queries = [
        Query(vectors[[n]], vectors[:0], frozenset([candidates.find(asked[n])])) for n in present
    ]
    lists = {}
    for n, found in zip(present, nearest(candidates, queries, _NEIGHBOURS), strict=True):
        words = [numbers.setdefault(word, len(numbers)) for word, _ in found]
        lists[n] = [words, [round(100 * score) for _, score in found]]
    if not (mapped := present[:_MAPPED]):
        return {"neighbours": lists}
    points = tsne(vectors[mapped]).astype(float).round(3).tolist()
    return {"neighbours": lists, "map": [[n, *p] for n, p in zip(mapped, points, strict=True)]}


def _senses(model: ModelView, given: dict[int, Use] | None, usual: _Examples) -> dict[str, Any]:
    found = given or find_uses(usual.word, usual.uses, Decoding())
    uses = dict(itertools.islice(found.items(), _USES))
    senses, vectors = group_uses(model.embedder(), uses, groups=None if given else 2, layer=None)
    points = dict(zip(uses, principal_plane(vectors).round(4).tolist(), strict=True))
    groups = [
        [{"text": in_context(one, _REACH), "point": points[one["index"]]} for one in members]
        for members in by_group(senses)
    ]
    return {"groups": groups}


def _attention(model: ModelView, sentence: str | None, usual: _Examples) -> dict[str, Any]:
    tokens, weights = model.attention(sentence or usual.sentence)
    if len(tokens) > _LONGEST_ATTENTION:
        raise JaxembError(
            f"The sentence has {len(tokens)} tokens here, and a map has room for "
            f"{_LONGEST_ATTENTION}. Give a shorter --sentence."
        )

    def position(word: str, otherwise: int) -> int:
        """Its own token, or else the longest that it starts with."""
        starts = [n for n, token in enumerate(tokens) if word.startswith(token.lower())]
        return max(starts, key=lambda n: len(tokens[n]), default=otherwise)

    roots = np.round(255 * np.sqrt(weights)).astype(np.uint8)
    return {
        "tokens": [tokens[0].removeprefix("##"), *tokens[1:]],  # The first continues no word.
        "layers": weights.shape[0],
        "heads": weights.shape[1],
        "weights": base64.b64encode(roots.tobytes()).decode(),
        "from": position(usual.pronoun, len(tokens) - 1),
        "to": position(usual.noun, len(tokens) // 2),
    }
