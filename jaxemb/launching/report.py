"""What `launch` returns: its keys, and its lines for a terminal."""

import shlex
from collections.abc import Mapping
from typing import Any

_FACTS = ("state", "name", "slice_state", "job", "job_state", "script", "log", "out")
_FACTS_OF_AN_END = ("restarts", "preemptions", "error")


def complete(report: Mapping[str, Any]) -> dict[str, Any]:
    """With every key, whatever the place and the action, so that a script need not test for one."""
    empty = {"started": False, "logs": {}, "notes": [], "commands": [], "files": {}}
    return {**dict.fromkeys((*_FACTS, *_FACTS_OF_AN_END, "result")), **empty, **report}


def describe(report: Mapping[str, Any]) -> list[str]:
    if report["dry_run"]:
        return _as_shell(report)
    result = report["result"] or {}
    facts = {name: report[name] for name in (*_FACTS, *_FACTS_OF_AN_END)}
    # Fine-tuning gives rows of scores.
    facts |= result if isinstance(result, dict) else {row["metric"]: row["score"] for row in result}
    shown = {k: v for k, v in facts.items() if isinstance(v, str | int | float)}
    width = max(map(len, shown))
    lines = [f"{name:<{width}}  {_value(value)}" for name, value in shown.items()]
    for name, log in report["logs"].items():
        lines += ["", f"{name}:", *(f"  {line}" for line in log)]
    return [*lines, "", *report["notes"]] if report["notes"] else lines


def _value(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.4g}" if abs(value) < 1000 else f"{round(value):,}"


def _as_shell(report: Mapping[str, Any]) -> list[str]:
    lines = [f"# {line}" for note in report["notes"] for line in note.split("\n")]
    for name, text in report["files"].items():
        lines += [f"# ---- {name}", *text.rstrip("\n").split("\n"), f"# ---- end of {name}"]
    return lines + [line for words in report["commands"] for line in shlex.join(words).split("\n")]
