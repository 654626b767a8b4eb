import pytest

from jaxemb import models
from jaxemb.cli.commands import COMMANDS
from jaxemb.cli.main import parse_args


def test_the_overview_lists_every_command_and_each_has_help(capsys):
    def help_of(*words):
        with pytest.raises(SystemExit, match="0"):
            parse_args(words)
        return capsys.readouterr().out

    overview = help_of()
    assert "COMMAND" in overview
    for name in COMMANDS:
        assert f"\n    {name}" in overview
        assert help_of(name, "--help").startswith(f"usage: jaxemb {name} ")


def test_only_train_looks_for_the_models_of_other_packages(monkeypatch):
    scans = []
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: scans.append(group) or [])
    parse_args(["export", "run", "out.txt"])
    parse_args(["train", "glove", "a.txt", "--out", "run"])
    assert not scans
    parse_args(["train", "--out", "run", "glove", "a.txt"])
    assert scans == [models.ENTRY_POINTS]


def test_a_folder_may_have_a_models_name(ask, corpus_file):
    assert ask("prepare", corpus_file, "--out", "gpt", "--quiet", "--workers=1")["out"] == "gpt"


def test_words_after_two_hyphens_are_no_flags():
    parsed = parse_args(["neighbors", "--top", "3", "run", "--", "--top", "--", "-x"])
    assert (parsed.top, parsed.words) == (3, ["--top", "--", "-x"])
