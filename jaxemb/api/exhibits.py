"""What a report shows of each model, as JSON for its script."""

import base64
import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from jaxemb.api.model import Model
from jaxemb.api.options import CompareOptions
from jaxemb.data.passages import file_texts
from jaxemb.errors import JaxembError
from jaxemb.evaluation.report import table
from jaxemb.evaluation.report.tsne import lay_out
from jaxemb.inference.senses import by_group, find_uses, group_uses, in_context
from jaxemb.inference.uses import Use
from jaxemb.io.paths import local_path
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.words import is_mostly_chinese
from jaxemb.vectors.queries import Query, nearest
from jaxemb.vectors.table import principal_plane

_CANDIDATES, _NEIGHBOURS, _MAPPED = 50_000, 10, 1000
_USES, _REACH, _LONGEST_ATTENTION = 200, 60, 64
_FIRST_WORDS, _RANK_OF_A_FIRST_WORD = ("king", "国王"), 150


class Showcase(NamedTuple):
    """`uses` hold `word` in two meanings. In `sentence`, `pronoun` stands for `noun`."""

    word: str
    uses: tuple[str, ...]
    sentence: str
    pronoun: str
    noun: str


ENGLISH = Showcase(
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


CHINESE = Showcase(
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


def given_uses(
    chosen: CompareOptions, decoding: Decoding, field: str | None
) -> dict[int, Use] | None:
    if not (chosen.sense_word and chosen.sense_file):
        if chosen.sense_word or chosen.sense_file:
            raise JaxembError("--sense-word and --sense-file go together.")
        return None
    texts = file_texts(local_path(chosen.sense_file), decoding, field)
    uses = find_uses(chosen.sense_word, texts, chosen.sense_file)
    return dict(itertools.islice(uses.items(), _USES))


def common_words(sources: Iterable[Model], most: int | None) -> list[str]:
    """Each model's first words in turn."""
    lists = [_words_of(model, most) for model in sources]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*lists))
    return [word for word in dict.fromkeys(in_turn) if word is not None][:most]


def gather(
    named: Mapping[str, Model],
    rows: table.Rows,
    about: Mapping[str, Any],
    words: list[str],
    uses: dict[int, Use] | None,
    chosen: CompareOptions,
) -> dict[str, Any]:
    words = words[: chosen.report_words]
    is_chinese = is_mostly_chinese(words)
    usual = CHINESE if is_chinese else ENGLISH
    numbers = dict(zip(words, itertools.count()))  # Neighbours that are not asked about join it.
    labels, sources = _labels(list(named)), []
    for name, model in named.items():
        shown = {"name": labels[name], "about": about[name], "rows": rows[name]}
        shown["curves"] = _curves(model)
        shown |= _neighbours_and_map(model, words, numbers)
        if model._is_contextual:
            shown["senses"] = _or_note(_senses, model, uses, usual)
        if model._weights and model._is_contextual and model._weights.spec.attention:
            shown["attention"] = _or_note(_attention, model, chosen.sentence, usual)
        sources.append(shown)
    firsts = [word for word in _FIRST_WORDS if word in words]
    firsts += words[min(_RANK_OF_A_FIRST_WORD, len(words) // 2) :][:1]
    return {
        "language": "zh-Hans" if is_chinese else "en",  # It chooses the characters' forms.
        "headings": table.headings(rows),
        "notes": table.notes({labels[name]: own for name, own in rows.items()}),
        "sources": sources,
        "words": list(numbers),
        "asked": len(words),
        "first_word": firsts[0] if firsts else "",
    }


def _labels(names: list[str]) -> dict[str, str]:
    """Without their folders, if that keeps them apart."""
    short = [PurePath(name).name if os.path.lexists(name) else name for name in names]
    return dict(
        zip(names, short if all(short) and len({*short}) == len(names) else names, strict=True)
    )


def _words_of(model: Model, most: int | None) -> list[str]:
    lexicon = model._lexicon
    return (lexicon.whole_words() if lexicon.has_pieces else lexicon.listed.words)[:most]


def _or_note(make: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    try:
        return make(*arguments)
    except JaxembError as error:
        return {"note": str(error)}


def _curves(model: Model) -> dict[str, Any] | None:
    curves: dict[str, list[Any]] = {"step": [], "valid": []}
    if model._metrics and model._metrics.is_file():
        for line in model._metrics.read_bytes().splitlines():
            # Not every line has a loss, and the last may be half written.
            with contextlib.suppress(ValueError, LookupError, TypeError):
                record = json.loads(line)
                curves[record["kind"]].append([int(record["step"]), float(record["loss"])])
    return curves if curves["step"] else None


def _neighbours_and_map(model: Model, asked: list[str], numbers: dict[str, int]) -> dict[str, Any]:
    if not (listed := _words_of(model, _CANDIDATES)):
        return {"neighbours": None}
    more = asked if model._lexicon.has_pieces else []
    candidates = model._lexicon.with_words(list(dict.fromkeys(listed + more)))
    vectors, known = model._lexicon.look_up(asked)
    present = np.flatnonzero(known & vectors.any(axis=1)).tolist()
    queries = [
        Query(vectors[[n]], vectors[:0], frozenset([candidates.find(asked[n])])) for n in present
    ]
    lists = {
        number: [
            [numbers.setdefault(word, len(numbers)) for word, _ in found],
            [round(100 * score) for _, score in found],
        ]
        for number, found in zip(present, nearest(candidates, queries, _NEIGHBOURS), strict=True)
    }
    if not (mapped := present[:_MAPPED]):
        return {"neighbours": lists}
    points = lay_out(vectors[mapped]).astype(float).round(3).tolist()
    return {"neighbours": lists, "map": [[n, *p] for n, p in zip(mapped, points, strict=True)]}


def _senses(model: Model, uses: dict[int, Use] | None, usual: Showcase) -> dict[str, Any]:
    groups = None if uses else 2
    uses = uses or find_uses(usual.word, usual.uses, "the examples")
    senses, vectors = group_uses(model._embedder(None), uses, groups=groups, layer=None)
    points = dict(zip(uses, principal_plane(vectors).round(4).tolist(), strict=True))
    return {
        "groups": [
            [{"text": in_context(one, _REACH), "point": points[one["index"]]} for one in members]
            for members in by_group(senses)
        ]
    }


def _attention(model: Model, sentence: str | None, usual: Showcase) -> dict[str, Any]:
    tokens, weights = model.attention(sentence or usual.sentence)
    if len(tokens) > _LONGEST_ATTENTION:
        raise JaxembError(
            f"The sentence has {len(tokens)} tokens here, and a map has room for "
            f"{_LONGEST_ATTENTION}. Give a shorter --sentence."
        )

    def place(word: str, otherwise: int) -> int:
        """Its own token, or else the longest that it starts with."""
        starts = [n for n, token in enumerate(tokens) if word.startswith(token.lower())]
        return max(starts, key=lambda n: len(tokens[n]), default=otherwise)

    roots = np.round(255 * np.sqrt(weights)).astype(np.uint8)
    return {
        "tokens": [tokens[0].removeprefix("##"), *tokens[1:]],  # The first carries on no word.
        "layers": weights.shape[0],
        "heads": weights.shape[1],
        "weights": base64.b64encode(roots.tobytes()).decode(),
        "from": place(usual.pronoun, len(tokens) - 1),
        "to": place(usual.noun, len(tokens) // 2),
    }
