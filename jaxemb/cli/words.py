"""The commands that ask about words."""

import math
from typing import Any

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Result, argument, command, number, repeated, switch
from jaxemb.cli.calls import ranked, records
from jaxemb.errors import JaxembError


@command(
    "list the words nearest to a word",
    *arguments.LOAD,
    argument("words", "WORD", "each gets its own answers", nargs="+"),
    repeated("--plus", "WORD", "also be near this word"),
    repeated("--minus", "WORD", "be far from this word"),
    number("--top", "K", 10),
    arguments.METHOD,
)
def neighbors(
    source: str, source_encoding: str, lenient: bool, words: list[str], **options: Any
) -> Result:
    model = jaxemb.load(source, source_encoding=source_encoding, lenient=lenient)
    if len(words) == 1:
        return ranked(model.neighbors(words[0], **options))
    each = dict(zip(words, model.neighbors(words, **options), strict=True))
    if not any(each.values()) and not any(word in model for word in words):
        raise JaxembError("All the words are out of vocabulary. `jaxemb vocab` lists the model's.")
    lines = [line for word, near in each.items() for line in ("", word, *display.ranking(near))]
    return {word: records(near) for word, near in each.items()}, lines[1:]


@command(
    "rank words by how little they fit the others",
    *arguments.LOAD,
    argument("words", "WORD", nargs="+"),
)
def odd_one_out(words: list[str], **source: Any) -> Result:
    return ranked(jaxemb.load(**source).odd_one_out(words))


@command(
    "complete: A is to B as C is to ?",
    *arguments.LOAD,
    *(argument(name, name.upper()) for name in "abc"),
    number("--top", "K", 10),
    arguments.METHOD,
)
def analogy(a: str, b: str, c: str, top: int, method: str, **source: Any) -> Result:
    return ranked(jaxemb.load(**source).analogy(a, b, c, top, method=method))


@command(
    "give the cosine of two words or texts", *arguments.LOAD, argument("a", "A"), argument("b", "B")
)
def similarity(a: str, b: str, **source: Any) -> Result:
    cosine = jaxemb.load(**source).similarity(a, b)
    score = None if math.isnan(cosine) else cosine
    return {"score": score}, [display.score(score)]


@command(
    "show GloVe's P(k|A) / P(k|B), counted and fitted",
    *arguments.LOAD,
    argument("a", "A", "such as ice"),
    argument("b", "B", "such as steam"),
    argument("probes", "K", "such as solid gas water fashion", nargs="+"),
)
def ratios(a: str, b: str, probes: list[str], **source: Any) -> Result:
    rows = jaxemb.load(**source).ratios(a, b, probes)
    return rows, display.ratios(rows, a, b)


@command(
    "show how a model cuts a text into tokens",
    *arguments.LOAD,
    argument("text", "TEXT", "several are joined by spaces", nargs="+"),
)
def tokenize(text: list[str], **source: Any) -> Result:
    model = jaxemb.load(**source)
    tokens = model.tokenize(" ".join(text))
    return tokens, [token + "  (out of vocabulary)" * (token not in model) for token in tokens]


@command(
    "list a model's words or phrases, with their counts",
    *arguments.LOAD,
    switch("--phrases", "list only phrases, such as new_york"),
    argument("--top", "K", "list only the K commonest (default: all)", type=int),
)
def vocab(phrases: bool, top: int | None, **source: Any) -> Result:
    if top is not None and top < 1:
        raise JaxembError(f"--top must be at least 1, not {top}.")
    model = jaxemb.load(**source)
    words = model.phrases if phrases else model.words
    if not (counts := model.counts):
        return [{"word": word, "count": None} for word in words[:top]], words[:top]
    words, width = sorted(words, key=lambda word: -counts[word])[:top], len(str(counts.total()))
    rows = [{"word": word, "count": counts[word]} for word in words]
    return rows, [f"{counts[word]:{width}}  {word}" for word in words]


COMMANDS = neighbors, analogy, odd_one_out, similarity, ratios, tokenize, vocab
