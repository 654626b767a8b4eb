"""What programs may rely on. It can grow, but nothing in surface.json may go or change.

`python -m tests.test_surface` prints the surface as it is now.
"""

import argparse
import dataclasses
import inspect
import json
import typing
from pathlib import Path

import pytest

import jaxemb
from jaxemb import models
from jaxemb.cli.arguments import add_arguments
from jaxemb.cli.commands import COMMANDS, train_for
from tests.stored.make import HERE, LABELLED, LINES

PINNED = Path(__file__).with_name("surface.json")
METHODS = {"BERT": "states pooled", "GPT": "states", "NNLM": "", "ELMo": "spell carry_on logits"}
METHODS |= {"GloVe": "parts loss", "Word2Vec": "", "ScalarMix": ""}
UNPINNED = ("self", "parent", "name", "longest_sum", "only")  # Flax's, and internal ones.


def parameters(function):
    """Each with its default, and its position if it may be given by that."""
    found = []
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        if one.name not in UNPINNED and not one.name.startswith("_"):
            plain = isinstance(one.default, int | float | str | tuple | None)
            default = f"={one.default!r}" if plain else ""
            at = f"{position}:" if one.kind is one.POSITIONAL_OR_KEYWORD else ""
            found.append(f"{at}{one.name}{default}")
    return found


def python_names():
    found = {}
    for package in (jaxemb, jaxemb.data, jaxemb.training):
        found[package.__name__] = package.__all__
        for name in package.__all__:
            thing = getattr(package, name)
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            is_alias = typing.get_origin(thing)
            if callable(thing) and not (is_error or is_alias or thing is jaxemb.Model):
                found[f"{package.__name__}.{name}"] = parameters(thing)
    for kind in (jaxemb.Model, jaxemb.Vectorizer):
        for name, member in inspect.getmembers(kind):
            if not name.startswith("_"):
                found[f"{kind.__name__}.{name}"] = parameters(member) if callable(member) else []
    for module, methods in METHODS.items():
        for name in ("__call__", "from_config", "initial_params", *methods.split()):
            if method := getattr(getattr(jaxemb, module), name, None):
                found[f"{module}.{name}"] = parameters(method)
    return found


def arguments_of(command):
    actions = add_arguments(argparse.ArgumentParser(), command)
    return ["-h", "--help", *(word for one in actions for word in one.option_strings or [one.dest])]


def flags():
    commands = COMMANDS | {"train": train_for(None, models.names())}
    commands |= {f"train {model}": train_for(model, models.names()) for model in models.names()}
    found = {name: arguments_of(command) for name, command in commands.items()}
    for model in models.names():
        kind = models.config_type(model)
        found[f"presets of {model}"] = list(kind.presets)
        found[f"choices of {model}"] = [
            f"{field.name}={choice}"
            for field in dataclasses.fields(kind)
            for choice in field.metadata["choices"] or ()
        ]
    return found | {"formats": models.export_formats()}


def test_no_name_argument_or_flag_is_lost():
    now = python_names() | flags()
    for name, pinned in json.loads(PINNED.read_text()).items():
        assert name in now and not {*pinned} - {*now[name]}, name


SCORE = "file metric score covered total"
RUN = "steps loss seconds tokens_per_second devices"
KEYS = {
    "info @gpt": "model dim vocab_size parameters finished config",
    "info @tuned-bert": "model dim vocab_size parameters task labels max_length source",
    "neighbors @glove cat": "word score",
    "analogy @glove cat dog mat": "word score",
    "odd-one-out @glove cat dog mat": "word score",
    "similarity @glove cat dog": "score",
    "align @glove @nnlm": "word score before after",
    "ratios @glove cat dog mat": "word counts model",
    "senses @elmo cat lines.txt": "sentence group score index start end",
    "embed @glove lines.txt --out e.npz": "shape texts words unknown cut",
    "export @glove v.txt": "out vocab_size dim",
    "evaluate @glove --similarity pairs.tsv": SCORE,
    "evaluate @gpt --perplexity lines.txt": f"{SCORE} context stride",
    "evaluate @glove --sts pairs.tsv": SCORE,
    "index @glove lines.txt --out index": "out documents passages dim model",
    "generate @nnlm the --max-tokens 2": "text",
    "fill-mask @bert [MASK]": "token score",
    "predict @tuned-bert lines.txt": "label score probabilities",
    "compare @glove --similarity pairs.tsv": (
        f"{SCORE} kind about note own_covered interval behind standing"
    ),
    "train word2vec lines.txt --preset tiny --steps 2 --out run": RUN,
    "finetune @glove --task classify --train t.tsv --dev t.tsv --steps 1 --out run": SCORE,
    "plan run.toml --estimate --topology v5e-4": (
        "fits advice bytes_per_device bytes_available state_bytes_per_device flops_per_step "
        "bytes_sent_per_device settings steps parameters"
    ),
    "launch run.toml --on local --dry-run": (
        "on out dry_run state started result error name slice_state job job_state script log "
        "restarts preemptions logs notes commands files"
    ),
}


@pytest.mark.parametrize("command", KEYS)
def test_no_json_key_is_lost(command, ask):
    Path("lines.txt").write_text("".join(f"{line}\n" for line in LINES), "utf-8")
    Path("t.tsv").write_text(
        "".join(f"{a}\t{b}\n" for a, b in [("text", "label"), *LABELLED]), "utf-8"
    )
    Path("pairs.tsv").write_text("cat\tdog\t9\ncat\tlog\t1\nmat\tlog\t4\n")
    Path("run.toml").write_text(
        'model = "nnlm"\ncorpus = "lines.txt"\nout = "run"\npreset = "tiny"'
    )
    found = ask(*(HERE / "format-1" / w[1:] if w[0] == "@" else w for w in command.split()))
    if command.startswith("compare"):
        [found] = found.values()
    while isinstance(found, list):
        found = found[0]
    assert {*KEYS[command].split()} <= found.keys()


if __name__ == "__main__":
    surface = (python_names() | flags()).items()
    print("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in surface) + "\n}")
