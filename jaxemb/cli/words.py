"""The commands that ask about words."""

import math
from typing import Any

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Result, argument, command, number, repeated, switch
from jaxemb.cli.calls import ranked, records
from jaxemb.errors import JaxembError, check_top


@command(
    "list a word's nearest neighbours (most similar words)",
    *arguments.LOAD,
    argument("words", "WORD", "the query word; several words each get their own list", nargs="+"),
    repeated("--plus", "WORD", "add this word's vector to the query, like gensim's positive"),
    repeated(
        "--minus", "WORD", "subtract this word's vector from the query, like gensim's negative"
    ),
    number("--top", "K", 10, "number of neighbours to list"),
    arguments.METHOD,
    examples=(
        "jaxemb neighbors runs/w2v king --top 5",
        "jaxemb neighbors runs/w2v king --plus woman --minus man",
    ),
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
    "find the word that does not match the others",
    *arguments.LOAD,
    argument("words", "WORD", "the words to rank, from the worst fit to the best", nargs="+"),
    examples=("jaxemb odd-one-out runs/w2v breakfast cereal dinner lunch",),
)
def odd_one_out(words: list[str], **source: Any) -> Result:
    return ranked(jaxemb.load(**source).odd_one_out(words))


@command(
    "solve a word analogy: A is to B as C is to what",
    *arguments.LOAD,
    argument("a", "A", "the first word of the known pair, such as man"),
    argument("b", "B", "the second word of the known pair, such as king"),
    argument("c", "C", "the first word of the pair to complete, such as woman"),
    number("--top", "K", 10, "number of answers to list"),
    arguments.METHOD,
    examples=("jaxemb analogy runs/w2v man king woman",),
)
def analogy(a: str, b: str, c: str, top: int, method: str, **source: Any) -> Result:
    return ranked(jaxemb.load(**source).analogy(a, b, c, top, method=method))


@command(
    "give the cosine similarity of two words or texts",
    *arguments.LOAD,
    argument("a", "A", "a word, or a text in quotation marks"),
    argument("b", "B", "the word or text to compare it with"),
    examples=("jaxemb similarity runs/w2v cat dog",),
)
def similarity(a: str, b: str, **source: Any) -> Result:
    cosine = jaxemb.load(**source).similarity(a, b)
    score = None if math.isnan(cosine) else cosine
    return {"score": score}, [display.score(score)]


@command(
    "show GloVe's co-occurrence probability ratios",
    *arguments.LOAD,
    argument("a", "A", "the first word, such as ice"),
    argument("b", "B", "the second word, such as steam"),
    argument(
        "probes",
        "K",
        "probe words, such as solid and gas; P(K|A) / P(K|B) is shown for each, from the counts "
        "and from the model",
        nargs="+",
    ),
    examples=("jaxemb ratios runs/glove ice steam solid gas water fashion",),
)
def ratios(a: str, b: str, probes: list[str], **source: Any) -> Result:
    rows = jaxemb.load(**source).ratios(a, b, probes)
    return rows, display.ratios(rows, a, b)


@command(
    "show a text's tokens, and which are out of vocabulary",
    *arguments.LOAD,
    argument("text", "TEXT", "the text; several arguments are joined by spaces", nargs="+"),
    examples=('jaxemb tokenize runs/w2v "New York is not cheap."',),
)
def tokenize(text: list[str], **source: Any) -> Result:
    model = jaxemb.load(**source)
    tokens = model.tokenize(" ".join(text))
    return tokens, [token + "  (out of vocabulary)" * (token not in model) for token in tokens]


@command(
    "list a model's vocabulary, with counts",
    *arguments.LOAD,
    switch("--phrases", "list only phrases, such as new_york"),
    argument("--top", "K", "list only the K most frequent (default: all)", type=int),
    examples=("jaxemb vocab runs/w2v --top 20",),
)
def vocab(phrases: bool, top: int | None, **source: Any) -> Result:
    if top is not None:
        check_top(top)
    model = jaxemb.load(**source)
    words = model.phrases if phrases else model.words
    if not words:
        return [], [f"The model has no {'phrases' if phrases else 'list of words'}."]
    if not (counts := model.counts):
        return [{"word": word, "count": None} for word in words[:top]], words[:top]
    words, width = sorted(words, key=lambda word: -counts[word])[:top], len(str(counts.total()))
    rows = [{"word": word, "count": counts[word]} for word in words]
    return rows, [f"{counts[word]:{width}}  {word}" for word in words]


COMMANDS = neighbors, analogy, odd_one_out, similarity, ratios, tokenize, vocab
