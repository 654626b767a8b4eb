"""The arguments of the verbs that make a run. A model's flags come from its config."""

import argparse
from collections.abc import Sequence
from typing import Any

from jaxemb import models
from jaxemb.api.options import PrepareOptions
from jaxemb.cli.flags import add_settings, add_source, new_verb
from jaxemb.cluster.config import LaunchOptions
from jaxemb.config import Settings, TrainConfig
from jaxemb.distributed import topologies
from jaxemb.finetuning.config import FinetuneConfig


def add_all(verbs: Any, model: str | None, known: Sequence[str]) -> None:
    _add_demo(verbs)
    _add_prepare(verbs)
    _add_train(verbs, model, known)
    _add_finetune(verbs)
    _add_launch(verbs)
    _add_plan(verbs)


def _add_demo(verbs: Any) -> None:
    verb = new_verb(
        verbs, "demo", "train on text that is already installed, and show the result", writes=True
    )
    verb.add_argument("--out", default="jaxemb-demo", metavar="DIR", help="default: %(default)s")


def _add_corpus(verb: argparse.ArgumentParser) -> None:
    verb.add_argument(
        "corpus",
        nargs="+",
        metavar="CORPUS",
        help="text, JSON, CSV, Parquet or Arrow files, archives, folders, globs, gs://, "
        "hf://datasets/, tfds:NAME[:SPLIT], a prepared folder, or - for stdin",
    )


def _add_prepare(verbs: Any) -> None:
    verb = new_verb(verbs, "prepare", "tokenise a corpus once, for any number of runs", writes=True)
    _add_corpus(verb)
    verb.add_argument("--out", required=True, metavar="FOLDER", help="a new folder, or gs://")
    verb.add_argument("--quiet", action="store_true", help="show no progress")
    add_settings(verb, PrepareOptions)


def _add_train(verbs: Any, model: str | None, known: Sequence[str]) -> None:
    verb = new_verb(
        verbs, "train", "train a model, or carry on a run that was stopped", writes=True
    )
    kind = models.config_type(model) if model else TrainConfig
    verb.usage = f"jaxemb train {model or 'MODEL'} CORPUS... --out RUN [options]"
    verb.epilog = None if model else "`jaxemb train MODEL --help` adds that model's own settings."
    verb.add_argument("model", metavar="MODEL", help=", ".join(known))
    _add_corpus(verb)
    verb.add_argument(
        "--preset", metavar="NAME", help=f"named settings: {', '.join(kind.presets) or 'tiny'}"
    )
    _add_run(verb, kind)


def _add_run(verb: argparse.ArgumentParser, kind: type[Settings]) -> None:
    verb.add_argument("--out", required=True, metavar="RUN", help="the run directory, or gs://")
    verb.add_argument("--config", metavar="FILE", help="a TOML file of settings; flags override it")
    verb.add_argument("--quiet", action="store_true", help="show no progress")
    add_settings(verb, kind)


def _add_finetune(verbs: Any) -> None:
    verb = new_verb(verbs, "finetune", "put any model to a labelled task", writes=True)
    verb.usage = "jaxemb finetune SOURCE --task TASK --train FILE --dev FILE --out RUN [options]"
    add_source(verb)
    formats = "TSV, CSV, JSON, Parquet, fastText's lines, CoNLL, SQuAD, COPA or tfds:NAME[:SPLIT]"
    verb.add_argument("--train", required=True, metavar="FILE", help=formats)
    verb.add_argument(
        "--dev", required=True, metavar="FILE", help="examples to choose the best checkpoint on"
    )
    _add_run(verb, FinetuneConfig)


def _verb_on_experiment(verbs: Any, name: str, summary: str) -> argparse.ArgumentParser:
    verb = new_verb(verbs, name, summary)
    verb.add_argument("config", metavar="CONFIG.toml", help="settings, with model, corpus and out")
    verb.add_argument("--corpus", nargs="+", metavar="CORPUS", help="in place of the file's")
    return verb


def _add_launch(verbs: Any) -> None:
    verb = _verb_on_experiment(
        verbs, "launch", "train on several processes, a TPU, Slurm or SkyPilot"
    )
    verb.add_argument("--out", metavar="RUN", help="in place of the file's")
    verb.add_argument(
        "--dry-run", action="store_true", help="print what would run, and run nothing"
    )
    help = "replace the run that is in out now, if it is finished or was started another way"
    verb.add_argument("--overwrite", action="store_true", help=help)
    add_settings(verb, LaunchOptions)


def _add_plan(verbs: Any) -> None:
    verb = _verb_on_experiment(verbs, "plan", "tell whether a run fits TPUs or GPUs, without any")
    help = f"a TPU slice, or cards such as h100-8 (default: the file's, or {topologies.DEFAULT})"
    verb.add_argument("--topology", metavar="NAME", help=help)
    help = "do without the accelerator's compiler; memory is then a rough guide"
    verb.add_argument("--estimate", action="store_true", help=help)
    help = "leave the corpus unread, and plan for a large one with max_vocab words"
    verb.add_argument("--stand-in", action="store_true", help=help)
