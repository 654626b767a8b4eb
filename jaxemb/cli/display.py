"""Results as lines for a terminal. Words come last on a line where they can, so that it aligns."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxemb import terminal
from jaxemb.evaluation.report.table import comparison as comparison
from jaxemb.evaluation.report.table import score as score
from jaxemb.evaluation.report.table import scores as scores
from jaxemb.terminal import harmless, padded

_SCORE_COLUMNS = 9  # A score and the gap after it.


class ReaderLeft(Exception):
    """What reads the results, such as `head`, has all it wants."""


def show(data: object, lines: list[str]) -> None:
    """Prints `data` as JSON, or without it the lines."""
    if data is None:
        _write("\n".join(map(harmless, lines)) + "\n")
    else:
        utf8 = (sys.stdout.encoding or "").lower().replace("-", "") == "utf8"
        _write(json.dumps(data, ensure_ascii=not utf8, allow_nan=False) + "\n")


def stream(text: str) -> None:
    """Prints a piece of running text at once, with its line ends and tabs."""
    _write(re.sub("[^\n\t]+", lambda run: harmless(run[0]), text))


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise ReaderLeft from None


def ranking(neighbors: Iterable[tuple[str, float]]) -> list[str]:
    return [f"{cosine:7.4f}  {word}" for word, cosine in neighbors]


def hits(found: Sequence[Any]) -> list[str]:
    lines = labelled([hit.id for hit in found], [hit.passage for hit in found], _SCORE_COLUMNS)
    return [f"{hit.score:7.3f}  {line}" for hit, line in zip(found, lines, strict=True)]


def labelled(ids: Sequence[str], texts: Sequence[str], indent: int) -> list[str]:
    """Each id, and as much of its text as fits on a line that has `indent` columns in use."""
    return [
        f"{id_}  {terminal.shortened(text, indent=indent + terminal.width(id_) + 2)}"
        for id_, text in zip(padded(ids, right=False), texts, strict=True)
    ]


def fields(record: Mapping[str, Any], indent: str = "") -> list[str]:
    names = dict(zip(record, padded(list(record), right=False), strict=True))
    lines = []
    for name, value in record.items():
        if isinstance(value, Mapping):
            lines += [name, *fields(value, indent + "  ")]
        elif value is not None:
            lines.append(f"{indent}{names[name]}  {_value(value)}")
    return lines


def _value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_value, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and abs(value) < 1000:
        return f"{value:.4g}"
    return f"{round(value):,}" if isinstance(value, int | float) else str(value)


def before_and_after(summary: Mapping[str, Any]) -> list[str]:
    """The validation results of step 0 and of the best checkpoint, if the first was measured."""
    if not (before := summary.get("before")):
        return []
    after = summary["after"]
    rows = [(name, score(value), score(after.get(name))) for name, value in before.items()]
    heading = "validation", "before", f"after (step {summary['best_step']:,})"
    return ["", *terminal.table([heading, *rows], "<>>")]


def moves(found: Iterable[Mapping[str, Any]]) -> list[str]:
    return ranking(
        (f"{one['word']}: {', '.join(one['before'])} -> {', '.join(one['after'])}", one["score"])
        for one in found
    )


def predictions(records: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = list(map(_prediction, records))
    if not any("id" in record for record in records):
        return lines
    ids = padded([record.get("id", "") for record in records], right=False)
    return [f"{id_}  {line}".rstrip() for id_, line in zip(ids, lines, strict=True)]


def _prediction(record: Mapping[str, Any]) -> str:
    if "tags" in record:
        return " ".join(map("/".join, zip(record["words"], record["tags"], strict=True)))
    if "top" in record:
        return "  ".join(f"{score(one['score'])}  {one['label']}" for one in record["top"])
    if "labels" in record:
        return ", ".join(record["labels"])
    if record["score"] is None:
        return ""
    said = (record[key] for key in ("label", "choice", "answer") if key in record)
    return "  ".join([score(record["score"]), *said])


def senses(found: list[Any]) -> list[str]:
    from jaxemb.inference.senses import by_group

    def line(one: Mapping[str, Any]) -> str:
        return terminal.around(one["sentence"], one["start"], one["end"], indent=_SCORE_COLUMNS)

    lines = []
    for number, members in enumerate(by_group(found)):
        lines += ["", f"Group {number}: {len(members):,} of {len(found):,}"]
        lines += ranking((line(one), one["score"]) for one in members)
    return lines[1:]


def ratios(rows: Iterable[Mapping[str, Any]], a: str, b: str) -> list[str]:
    def cells(shares: Mapping[str, float | None]) -> str:
        return " ".join("-".rjust(9) if x is None else f"{x:9.3g}" for x in shares.values())

    heading = " ".join(f"{name:>9}" for name in ("P(k|A)", "P(k|B)", "ratio"))
    return [
        f"A = {a}, B = {b}",
        f"{'counts':>29} | {'model':>29} |",
        f"{heading} | {heading} | k",
        *(f"{cells(row['counts'])} | {cells(row['model'])} | {row['word']}" for row in rows),
    ]


def plan(found: Mapping[str, Any]) -> list[str]:
    def size(name: str) -> str:
        return "an unknown amount" if found[name] is None else f"{found[name] / 2**30:.2f} GiB"

    verdict = "fits" if found["fits"] else "does not fit"
    by = "a rough estimate" if found["estimated"] else f"XLA's {found['compiler'].upper()} compiler"
    sent = found["bytes_sent_per_device"]
    about = {
        "memory of a chip": f"{size('bytes_per_device')} of {size('bytes_available')}",
        "of which state": size("state_bytes_per_device"),
        "FLOPs in a step": f"{found['flops_per_step']:.3g}, over {found['devices']} chips",
        "sent in a step": None if sent is None else f"{sent / 1e6:,.1f} MB by each chip",
    }
    about |= {name: found[name] for name in ("parameters", "steps", "corpus")} | found["settings"]
    known = {name: value for name, value in about.items() if value is not None}
    advice = ["", "To make it fit:", *(f"- {line}" for line in found["advice"])]
    return [
        f"It {verdict} {found['topology']}, by {by}.",
        *fields(known),
        *([] if found["fits"] else advice),
    ]


def demo(
    near: Mapping[str, list[Any]],
    query: str,
    found: list[Any],
    run: str,
    vectors: str,
    report: str,
    index: str,
) -> list[str]:
    return [
        "word2vec, trained on the docstrings of NumPy, SciPy and JAX. Nearest words:",
        "",
        *(f"  {word:>8} -> {', '.join(n.word for n in found)}" for word, found in near.items()),
        "",
        f"To see it beside GloVe, open {report} in a browser.",
        f"The vectors are in {vectors}. Ask for more with:",
        f"  jaxemb neighbors {shlex.quote(run)} matrix",
        "Train on your own text with:",
        "  jaxemb train word2vec corpus.txt --out runs/mine",
        "",
        "The docstrings are indexed too, so they can be searched:",
        f"  jaxemb search {shlex.quote(index)} {shlex.quote(query)} --top {len(found)}",
        "",
        *hits(found),
    ]


def launch(report: Mapping[str, Any]) -> list[str]:
    if report["dry_run"]:
        return _as_shell_script(report)
    names = "state name slice_state job job_state script log out restarts preemptions error"
    facts, result = {name: report[name] for name in names.split()}, report["result"] or {}
    # Fine-tuning gives rows of scores.
    facts |= result if isinstance(result, dict) else {row["metric"]: row["score"] for row in result}
    lines = fields({k: v for k, v in facts.items() if isinstance(v, str | int | float)})
    for name, log in report["logs"].items():
        lines += ["", f"{name}:", *(f"  {line}" for line in log)]
    return [*lines, "", *report["notes"]] if report["notes"] else lines


def _as_shell_script(report: Mapping[str, Any]) -> list[str]:
    lines = [f"# {line}" for note in report["notes"] for line in note.split("\n")]
    for name, text in report["files"].items():
        lines += [f"# ---- {name}", *text.rstrip("\n").split("\n"), f"# ---- end of {name}"]
    return lines + [line for words in report["commands"] for line in shlex.join(words).split("\n")]
