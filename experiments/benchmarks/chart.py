"""Draws the README's chart from the tables of docs/benchmarks.md, so that the two cannot differ."""

import itertools
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[2] / "docs"

# What is raced, its row in the tables, the column of its speed-up, and that of its quality.
# Of the processors on which a race ran, the row is the one with jaxemb's lowest speed-up.
RACES = (
    ("Skip-gram, against gensim", "Skip-gram†", "Speed-up", "Analogy"),
    ("Subwords, against gensim's FastText", "Subwords", "Speed-up", "Analogy"),
    ("CBOW, against gensim", "CBOW†", "Speed-up", "Analogy"),
    ("GloVe, against Stanford's", "GloVe†", "Speed-up", "Analogy"),
    ("Fine-tuning BERT, against transformers", "STS-B", "Speed-up", "Score"),
    ("Embedding, against sentence-transformers", "Embedding with MiniLM‡", "Speed-up", None),
    ("Embedding, against ONNX Runtime", "MiniLM, 600 texts", "Speed-up‡", None),
)


class Bar(NamedTuple):
    label: str
    speed_up: float
    quality: str


def bars() -> list[Bar]:
    rows: dict[str, dict[str, str]] = {}
    lines = (DOCS / "benchmarks.md").read_text("utf-8").splitlines()
    for is_table, table in itertools.groupby(lines, lambda line: line.startswith("|")):
        header, *body = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table)
        if is_table and "Speed-up" in header:
            rows |= {cells[0]: dict(zip(header, cells, strict=True)) for cells in body}

    def quality(row: dict[str, str], column: str | None) -> str:
        return f"{row.get('Metric', column)} {row[column]}" if column else "The same vectors"

    return [
        Bar(label, float(rows[name][speed].partition("x")[0]), quality(rows[name], score))
        for label, name, speed, score in RACES
    ]


def draw(path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    labels, speeds, qualities = zip(*bars()[::-1], strict=True)
    axes = (figure := Figure(figsize=(9, 3.1), layout="constrained")).subplots()
    drawn = axes.barh(
        labels, speeds, 0.65, color=["#0072b2" if x >= 1 else "#d55e00" for x in speeds]
    )
    axes.bar_label(drawn, [f"{speed}x" for speed in speeds], padding=15)
    axes.axvline(1, color="#444", linewidth=1)
    axes.set(xlim=(0, 1.25 * max(speeds)), xticks=[1], xticklabels=["the peer"])
    axes.set_title("Speed on two CPU cores", fontsize=10, weight="bold", loc="left")
    right = axes.secondary_yaxis("right")
    right.set_ticks(range(len(labels)), qualities)
    axes.text(1.01, 1.03, "Quality, ours / the peer's", weight="bold", transform=axes.transAxes)
    for one in (axes, right):
        one.spines[:].set_visible(False)
        one.tick_params(length=0)
    with matplotlib.rc_context({"svg.hashsalt": "jaxemb"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(DOCS / "chart.svg")
