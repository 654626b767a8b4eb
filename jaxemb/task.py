"""What a task model is for, and its schemes of tags. Readers need both, without JAX."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

QA_MAX_LENGTH = 384
# A linear probe reads BERT's mean state times this, plus that of [CLS]. An export does likewise.
MEAN_WEIGHT = 256


_PREFIXED = re.compile(r"([BIMESLU])(?:[-_](.+))?", re.IGNORECASE)
_OUTSIDE = ("O", "o", "0")
_OPENING, _CLOSING = "BSU", "ESLU"
_SCHEMES = ("BIOES", "IOB2", "IOB1")  # BMES and BILOU are BIOES in other letters.
_STRAYS = 0.05  # The share of a file's entities that may break its scheme.


@dataclass(frozen=True)
class Task:
    """What a task model must remember of its training file and settings."""

    name: str
    max_length: int = 0
    labels: tuple[str, ...] = ()  # In the order of the head's outputs.
    texts: int = 0  # In an example, or 0 if either one or two will do.
    mean: float = 0.0  # The head gives (score - mean) / spread.
    spread: float = 1.0
    entities: bool = False  # Whether tags mark spans.
    tokenizer: str = "words"  # It cuts raw text to be tagged.
    overlap: int = 128  # Of a context's windows, in tokens.
    longest_answer: int = 30
    may_abstain: bool = False
    text_columns: str = ""
    label_column: str = ""
    label_separator: str = ""
    label_names: tuple[str, ...] = ()  # What the numbers of its files stand for.
    scheme: str = ""  # That of the tags, in which predictions are valid.
    uneven: bool = False  # Whether some classes are so rare that accuracy would overlook them.
    class_weights: tuple[float, ...] = ()  # In the loss, by label.
    linear_probe: bool = False  # Whether it began as one, and so reads a text's mean vector.
    finds_phrases: bool = False  # Whether a table's phrases and longer words are found in text.
    # For embed: what its training and dev files hold, "pairs", "ratings" or "classes".
    training_kind: str = ""
    dev_kind: str = ""
    scale: float = 0.0
    matryoshka_dims: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in (
            "labels",
            "label_names",
            "class_weights",
            "matryoshka_dims",
        ):  # JSON gives lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def per_token(self) -> bool:
        """Whether its head reads every token's state, and not one for a sequence."""
        return self.name in ("tag", "qa")

    @property
    def starts_able(self) -> bool:
        """Whether the model before training may already be the best."""
        return self.linear_probe or self.name == "embed"


class Entity(NamedTuple):
    type: str
    start: int
    end: int  # One past its last word.


def entities(tags: Sequence[str]) -> list[Entity]:
    """From BIO, BMES, BIOES, BILOU or bare types. A tag that continues nothing opens a span."""
    found: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        if tag in _OUTSIDE:
            is_open = False
            continue
        prefix, type_ = _split_tag(tag)
        if is_open and prefix not in _OPENING and found[-1].type == type_:
            found[-1] = found[-1]._replace(end=index + 1)
        else:
            found.append(Entity(type_, index, index + 1))
        is_open = prefix not in _CLOSING
    return found


def may_follow(scheme: str, before: str, tag: str) -> bool:
    """A sentence's start and end count as O."""
    (last, last_type), (prefix, type_) = _split_tag(before), _split_tag(tag)
    is_open = last in "BIM"
    carries_on = is_open and type_ == last_type
    if scheme == "BIOES":
        return carries_on if prefix in "IMEL" else not is_open
    return carries_on or prefix != {"IOB2": "I", "IOB1": "B"}.get(scheme)


def scheme_of(sentences: Iterable[Sequence[str]]) -> str:
    """The one that the tags keep to, if any."""
    pairs = Counter(pair for tags in sentences for pair in itertools.pairwise(("O", *tags, "O")))
    spans = sum(n for (a, b), n in pairs.items() if a in _OUTSIDE and b not in _OUTSIDE)

    def faults(scheme: str) -> int:
        return sum(count for pair, count in pairs.items() if not may_follow(scheme, *pair))

    best = min(_SCHEMES, key=faults)
    return best if faults(best) <= max(_STRAYS * spans, min(spans // 5, 2)) else ""


def marks_spans(tags: Collection[str]) -> bool:
    """Whether all have the prefixes of such a scheme."""
    are_prefixed = all(tag in _OUTSIDE or _PREFIXED.fullmatch(tag) for tag in tags)
    return are_prefixed and any(tag[0] in "BIbi" for tag in tags)


def plain_tag(tag: str) -> str:
    """The same for `B-PER` and `b_per`, and for `O` and `0`."""
    return "o" if tag in _OUTSIDE else tag.casefold().replace("_", "-")


def _split_tag(tag: str) -> tuple[str, str]:
    """Its prefix and its entity's type."""
    if tag in _OUTSIDE:
        return "O", ""
    prefix, type_ = match.groups("") if (match := _PREFIXED.fullmatch(tag)) else ("I", tag)
    return prefix.upper(), type_
