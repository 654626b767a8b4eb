"""What a notebook says of a model."""

from collections.abc import Mapping
from typing import Any

from jaxemb.results import first_few

_MOST_LABELS = 10


def facts_of(info: Mapping[str, Any], summary: Mapping[str, Any] | None) -> dict[str, str]:
    """Its kind and size, any task and labels, and how training ended."""
    facts = {"model": info["model"]}
    facts |= {name: f"{info[name]:,}" for name in ("vocab_size", "dim", "parameters")}
    facts |= {name: str(info[name]) for name in ("format", "source", "task") if info.get(name)}
    if labels := info.get("labels"):
        facts["labels"] = first_few(labels, _MOST_LABELS)
    if not summary:
        return facts | ({"training": "not finished"} if info.get("finished") is False else {})
    facts["training"] = "finished at step {steps:,}, after {seconds:,.1f} seconds".format_map(
        summary
    )
    if (best := summary.get("best_step")) is not None:
        facts["best checkpoint"] = f"step {best:,}"
    scores = {"training loss": summary.get("loss")}
    for name, value in summary.items():
        if name.startswith("valid_"):
            scores[f"validation {name.removeprefix('valid_')}"] = value
    scores |= {f"validation {row['metric']}": row["score"] for row in summary.get("dev", ())}
    return facts | {name: f"{value:,.4f}" for name, value in scores.items() if value is not None}
