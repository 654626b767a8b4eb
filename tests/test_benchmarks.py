"""The benchmarks' bookkeeping. Nothing here is timed."""

import sys

import pytest

from experiments.benchmarks import racing, report, tables
from experiments.benchmarks.__main__ import all_races
from experiments.benchmarks.inputs import Inputs
from experiments.benchmarks.processes import Command, Cost, measure
from experiments.benchmarks.racing import Lap, Log, Race
from tests.helpers import topic_lines


def scripted(turns):
    """By seed: the whole seconds of each side, and those of its work."""
    seconds = {
        "jaxemb": [(10, 2), (10, 4), (10, 1)],
        "other": [(5, 1), (5, 1), (5, 1)],
        "eager": [(20, 9), (30, 9), (40, 9)],
        "eager, compiled": [(90, 6), (90, 8), (90, 7)],
    }

    def side(name):
        def lap(folder, seed):
            turns.append((name, seed))
            whole, work = seconds[name][seed]
            return Lap(Cost(whole, 0, work * 10**6), work, {"F1": seed / len(name)})

        return lap

    return Race("work", {name: side(name) for name in seconds})


def test_sides_take_turns_and_a_log_resumes(tmp_path):
    race = scripted(turns := [])
    racing.run(race, 2, Log(tmp_path / "log"))
    racing.run(race, 3, Log(tmp_path / "log"))
    assert turns == [(name, seed) for seed in range(3) for name in race.sides]


def test_the_report_sets_us_against_the_fastest_peer_by_each_measure(tmp_path):
    racing.run(race := scripted([]), 3, Log(tmp_path / "log"))
    assert report.results([race], Log(tmp_path / "log")).splitlines()[-1] == (
        "| work | eager, compiled | 2.00 | 7.00 | 3.0x (2.0 to 7.0) | 3.0x (2.0 to 4.0) | 4 / 8 "
        "| F1 0.167 / 0.067 |"
    )
    assert "| other | 2.00 | 1.00 | 0.5x" in report.results([race], Log(tmp_path / "log"))


def test_we_can_run_alone(tmp_path):
    racing.run(race := scripted([]).alone(), 3, log := Log(tmp_path / "log"))
    assert report.results([race], log).endswith("| work |  | 2.00 |  |  |  | 4 | F1 0.167 |")


def test_races_have_distinct_names_and_each_curve_ends_in_one(tmp_path):
    names = [race.name for race in all_races(Inputs(*[tmp_path] * 5))]
    assert len(set(names)) == len(names)
    assert set(tables.SHORTER) <= set(names)


def test_a_timed_command_starts_with_nothing_compiled_and_a_failure_stops_all(tmp_path):
    count = "import os; print(len(os.listdir(os.environ['JAX_COMPILATION_CACHE_DIR'])))"
    measure([Command([sys.executable, "-c", count], stdout=tmp_path / "out")])
    assert (tmp_path / "out").read_text() == "0\n"
    with pytest.raises(SystemExit, match="status 3"):
        measure([Command([sys.executable, "-c", "exit(3)"])])


@pytest.mark.slow
def test_a_real_race_finds_gensims_words(tmp_path):
    inputs = Inputs(tmp_path, tmp_path)
    inputs.wikipedia.parent.mkdir()
    inputs.wikipedia.write_text("\n".join(topic_lines()))
    [race] = [race for race in all_races(inputs) if race.name == "Reading a corpus"]
    racing.run(race, 1, log := Log(tmp_path / "log"))
    assert report.results([race], log).endswith("| identical |")
