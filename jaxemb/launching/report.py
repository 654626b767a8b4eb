"""What `launch` returns, as lines for a terminal."""

import shlex
from collections.abc import Mapping
from typing import Any

_SHOWN = ("state", "name", "slice", "job", "script", "log", "out", "restarts", "preemptions")


def describe(report: Mapping[str, Any]) -> list[str]:
    if report["dry_run"]:
        return _as_shell(report)
    result = report.get("result") or {}
    facts = {name: report.get(name) for name in (*_SHOWN, "error")}
    # Fine-tuning gives rows of scores.
    facts |= result if isinstance(result, dict) else {row["metric"]: row["score"] for row in result}
    shown = {k: v for k, v in facts.items() if isinstance(v, str | int | float)}
    width = max(map(len, shown))
    lines = [f"{name:<{width}}  {_value(value)}" for name, value in shown.items()]
    for name, log in report.get("logs", {}).items():
        lines += ["", f"{name}:", *(f"  {line}" for line in log)]
    return [*lines, "", *report["notes"]] if report["notes"] else lines


def _value(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.4g}" if abs(value) < 1000 else f"{round(value):,}"


def _as_shell(report: Mapping[str, Any]) -> list[str]:
    lines = [f"# {line}" for note in report["notes"] for line in note.split("\n")]
    for name, text in report.get("files", {}).items():
        lines += [f"# ---- {name}", *text.rstrip("\n").split("\n"), f"# ---- end of {name}"]
    return lines + [line for words in report["commands"] for line in shlex.join(words).split("\n")]
