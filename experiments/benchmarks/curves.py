"""Draws quality against time, from whole runs of more and more epochs."""

from pathlib import Path

from experiments.benchmarks.racing import Log
from experiments.benchmarks.report import mean_score, median_seconds
from experiments.benchmarks.tables import SHORTER, shorter_name

_EXAMS = {"analogy": "Analogy accuracy", "WordSim": "WordSim-353, Spearman"}


def draw(log: Log, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    grid = figure.subplots(len(_EXAMS), len(SHORTER), sharex="col")
    for column, (model, epochs) in zip(grid.T, SHORTER.items(), strict=True):
        names = [*(shorter_name(model, number) for number in epochs), model]
        points = [rounds for name in names if (rounds := log.rounds(name))]
        for axes, (exam, label) in zip(column, _EXAMS.items(), strict=True):
            for side in points[0][0] if points else ():
                laps = [[each[side] for each in rounds] for rounds in points]
                scores = [mean_score(point, exam) for point in laps]
                axes.plot(list(map(median_seconds, laps)), scores, "o-", label=side)
            axes.set(ylabel=label, xlim=(0, None))
            axes.grid(alpha=0.3)
        column[0].set_title(model)
        column[0].legend(loc="lower right")
        column[-1].set_xlabel("Seconds from text to vectors")
    figure.savefig(path, dpi=110)
