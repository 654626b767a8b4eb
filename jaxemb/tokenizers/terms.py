"""Which compounds are terms, such as `il-6`, and which are prose, such as `well-known`.

A compound is a run of words and marks with no space between them. Its form may show that it is a
term. Otherwise the corpus decides, by how seldom its rarest word occurs outside it.
"""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

MOST_PARTS = 12

_FEWEST_USES = 5
# The share of its rarest word's uses that a term has. Prose seldom has a full stop inside a word.
_SHARE, _SHARE_IF_DOTTED = 0.5, 0.1

_LETTER, _GREEK = r"[^\W\d_]", "[α-ωµ]"
_OF_PROSE = "anti|non|pre|post|pro|mid|late|early|under|over|to|and|or|by|of|in"
_NAME = rf"(?!(?:{_OF_PROSE})-){_LETTER}[^\W_]*"
_CODE = rf"(?:{_LETTER}{{0,3}}\d+(?:\.\d+)*|{_LETTER}?{_GREEK})[^\W_]{{0,3}}"
# These are terms even inside a longer compound, as in `anti-il-6` and `u.s.-based`.
_ANYWHERE = rf"""
      {_NAME} (?:-{_LETTER}{{2,3}})? -{_CODE}          # covid-19, sars-cov-2, tnf-α, nf-κb
    | \d{{1,2}} - {_LETTER}{{1,3}} \d [^\W_]*          # 5-ht2a
    | {_GREEK}\d? - {_NAME}                            # α-synuclein
    | {_NAME} (?: \+\+? | \# )                         # c++, cd4+, c#
    | (?:{_LETTER}\.){{2,}}                            # u.s.
    | {_NAME} \. (?:js|net|py|io|com|org)              # node.js
"""
_ALONE = rf"""
    | {_LETTER} - {_LETTER}{{2,}} | {_NAME} - {_LETTER}  # e-mail, vegf-a
    | {_LETTER}{{1,2}} & {_LETTER}{{1,2}}              # at&t
    | \.net
"""
_is_term_anywhere = re.compile(_ANYWHERE, re.VERBOSE).fullmatch
has_form_of_term = re.compile(_ANYWHERE + _ALONE, re.VERBOSE).fullmatch
_may_be_term = re.compile(rf"(?:\d+-|\.)?{_LETTER}+(?:[-.&]{_LETTER}+)*").fullmatch


def cuts_of(
    compounds: Mapping[str, Sequence[str]],
    counts_of: Callable[[Iterable[str]], list[int]],
    listed: Container[str],
) -> dict[str, Sequence[str]]:
    """The tokens of each of a corpus's compounds that is no term.

    Args:
        compounds: The parts of each.
        counts_of: How often each of some compounds or words stands by itself.
        listed: Those that stay whole in any case.
    """
    counts = dict(zip(compounds, counts_of(compounds), strict=True))
    common = [one for one, count in counts.items() if count >= _FEWEST_USES and _may_be_term(one)]
    words = {part for one in common for part in compounds[one] if part.isalnum()}
    uses = dict(zip(words, counts_of(words), strict=True))
    for parts, count in zip(compounds.values(), counts.values(), strict=True):
        for word in filter(words.__contains__, parts):
            uses[word] += count

    def is_fixed(compound: str) -> bool:
        share = _SHARE if "-" in compound else _SHARE_IF_DOTTED
        rarest = min(uses[part] for part in compounds[compound] if part in words)
        return counts[compound] >= share * rarest

    terms = {*filter(is_fixed, common), *filter(has_form_of_term, compounds)}
    return {
        compound: longest_first(parts, lambda run: run in terms or _is_term_anywhere(run))
        for compound, parts in compounds.items()
        if compound not in terms and compound not in listed
    }


def longest_first(parts: Sequence[str], is_term: Callable[[str], object]) -> Sequence[str]:
    """The parts of a compound that is no term itself, with any terms among them joined."""
    if len(parts) <= 3:
        return parts
    tokens, start = [], 0
    while start < len(parts):
        stops = range(min(start + MOST_PARTS, len(parts)), start + 1, -1)
        # After a word, a mark joins it to the next, and does not open a term such as `.net`.
        fitting = (n for n in stops if is_term("".join(parts[start:n])))
        stop = next(fitting, start + 1) if parts[start][0].isalnum() else start + 1
        tokens.append("".join(parts[start:stop]))
        start = stop
    return tuple(tokens)
