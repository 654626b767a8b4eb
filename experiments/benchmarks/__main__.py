"""Races jaxemb against its peers by turns, on the same cores. Run nothing else meanwhile."""

import argparse
import importlib.metadata
import os
import re
import tempfile
from pathlib import Path

from experiments.benchmarks import curves, duel, racing, reading, report, tables
from experiments.benchmarks.elmo import tasks as elmo
from experiments.benchmarks.engines import tasks as engines
from experiments.benchmarks.finetune import tasks as finetune
from experiments.benchmarks.gpt_bert import tasks as gpt_bert
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.nnlm import tasks as nnlm
from experiments.benchmarks.processes import cores
from experiments.benchmarks.stanford import PROGRAMS


def all_races(inputs: Inputs) -> list[racing.Race]:
    return [
        *tables.races(inputs),
        *reading.races(inputs),
        *duel.races(f"{__package__}.nnlm", nnlm.TASKS, "PyTorch", inputs, lines=30_000),
        *duel.races(f"{__package__}.elmo", elmo.TASKS, "PyTorch", inputs, lines=30_000),
        *duel.races(f"{__package__}.gpt_bert", gpt_bert.TASKS, "transformers", inputs, lines=3000),
        *finetune.races(inputs),
        *(
            race
            for peer, tasks in engines.TASKS.items()
            for race in duel.races(f"{__package__}.engines", tasks, peer, inputs, lines=50_000)
        ),
        *tables.shorter_races(inputs),
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder with corpora/, eval/ and tasks/")
    add("--log", type=Path, required=True, help="keeps each round; those in it are not run again")
    add("--rounds", type=int, default=3, help="0 only reports on the log")
    add("--only", type=re.compile, default="", help="run the races whose names match this")
    add("--alone", action="store_true", help="leave out the peers, as to time another jax")
    add("--stanford", type=Path, help=f"the folder with the programs {', '.join(PROGRAMS)}")
    add("--pword2vec", type=Path, help="Intel's program, built with MKL")
    add("--peoples-daily", type=Path, help="Chinese text, as word/POS")
    add("--plot", type=Path, help="an image of quality against time")
    return parser


def main() -> None:
    args = (parser := _parser()).parse_args()
    for name in PROGRAMS if args.stanford else ():
        if not os.access(args.stanford / name, os.X_OK):
            parser.error(f"{args.stanford} has no program {name}")
    if args.pword2vec and not (args.pword2vec.is_file() and os.access(args.pword2vec, os.X_OK)):
        parser.error(f"{args.pword2vec} is not a program")
    log = racing.Log(args.log)
    with tempfile.TemporaryDirectory() as scratch:
        stanford = args.stanford and args.stanford.resolve()
        pword2vec = args.pword2vec and args.pword2vec.resolve()
        inputs = Inputs(args.data, Path(scratch), stanford, args.peoples_daily, pword2vec)
        if not inputs.wikipedia.is_file():
            parser.error(f"{inputs.wikipedia} is missing")
        if not (races := [race for race in all_races(inputs) if args.only.search(race.name)]):
            parser.error("no race matches --only")
        for race in races:
            racing.run(race.alone() if args.alone else race, args.rounds, log)
    print(f"jax {importlib.metadata.version('jax')} on {cores()} cores\n")
    print(report.results(races, log))
    if args.plot:
        curves.draw(log, args.plot)


if __name__ == "__main__":
    main()
