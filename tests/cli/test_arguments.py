import argparse
import doctest
import re
import shlex

import pytest

import jaxemb
from jaxemb import models
from jaxemb.cli.arguments import add_arguments
from jaxemb.cli.commands import COMMANDS, train_for
from jaxemb.cli.main import parse_args

EVERY = COMMANDS | {"train": train_for(None, models.BUILT_IN)}
EVERY |= {f"train {model}": train_for(model, models.BUILT_IN) for model in models.BUILT_IN}


def help_text(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        parse_args([*name.split(), "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("name", EVERY)
def test_help_describes_every_argument_and_ends_with_examples_that_parse(name, capsys):
    command, text = EVERY[name], help_text(capsys, name)
    actions = add_arguments(argparse.ArgumentParser(), command)
    assert all(action.help for action in actions)
    titles = re.findall(r"^(\S.*):$", text, re.MULTILINE)
    assert "options" not in titles and titles[-2:] == ["output", "examples"]
    assert "common options" not in titles[2:]
    assert command.examples and text.endswith(f"  {command.examples[-1]}\n")
    for example in command.examples:
        program, *words = shlex.split(example)
        assert (program, parse_args(words).command) == ("jaxemb", command.name)


@pytest.mark.parametrize(
    ("name", "terms"),
    [
        ("train word2vec", "embedding dimension,negative samples,subsampling,out-of-vocabulary"),
        ("train bert", "learning rate,gradient accumulation,mixed precision,FSDP,validation set"),
        ("finetune", "early stopping,gradient checkpointing,warmup,validation set"),
    ],
)
def test_help_uses_the_usual_terms(name, terms, capsys):
    text = " ".join(help_text(capsys, name).split())
    assert [term for term in terms.split(",") if term not in text] == []


@pytest.mark.parametrize("model", models.BUILT_IN)
def test_a_models_common_options_have_its_size_and_all_its_presets(model, capsys):
    common = help_text(capsys, f"train {model}").split("common options:")[1].split("\n\n")[0]
    wanted = {"--dim", "--epochs", "--learning-rate", *models.config_type(model).presets}
    assert wanted <= {*common.split()} and "--profile" not in common


def test_the_examples_of_the_configs_run():
    configs = map(models.config_type, models.BUILT_IN)
    for thing in (jaxemb.setting, jaxemb.TrainConfig, jaxemb.training.DenseConfig, *configs):
        example = doctest.DocTestParser().get_doctest(
            thing.__doc__, {"jaxemb": jaxemb, "__name__": __name__}, thing.__name__, None, 0
        )
        failed, tried = doctest.DocTestRunner().run(example)
        assert tried and not failed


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
