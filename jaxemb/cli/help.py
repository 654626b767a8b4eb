"""How `--help` is laid out: the group that each flag is listed in, and what its value is called."""

import argparse
import textwrap
from collections.abc import Mapping, Sequence

COMMON, MODEL, OUTPUT = "common options", "model", "output"

# A command's groups, in order, and the flags in each. Its own `common` flags are taken out first.
_READING = "text-field id-field encoding source-encoding data-dir lenient"
_COLUMNS = "text-columns label-column header label-separator label-names first-option"
_SHARED = {"table columns": _COLUMNS, "reading files": _READING, OUTPUT: "overwrite quiet json"}
_TOKENS = (
    "tokenizer preset min-count max-vocab lowercase token-separator documents phrases "
    "phrase-threshold phrase-passes"
)
_RUN = {
    MODEL: "",  # It takes what is not named, and so the settings of another package's model.
    "tokenizer and vocabulary": _TOKENS,
    "training": "epochs steps batch-size learning-rate schedule warmup "
    "weight-decay beta2 clip-norm valid-every patience stride seed config",
    "warm start": "init freeze init-rate",
    "devices, memory and checkpoints": "devices dtype accumulate remat split-state fused-attention "
    "local-steps streams memory checkpoint-every tensorboard profile",
}
_BENCHMARKS = {
    "more on benchmarks": "mode restrict wic wic-train masked stride task probe-examples"
}
_GROUPS: Mapping[str, Mapping[str, str]] = {
    "train": _RUN,
    "finetune": _RUN,
    "prepare": {"tokenizer and vocabulary": _TOKENS},
    "evaluate": _BENCHMARKS,
    "compare": _BENCHMARKS | {"report": "report-words sense-word sense-file sentence"},
    "export": {"distilling ELMo, GPT or BERT": "corpus layer contexts min-count tokens"},
    "launch": {
        "Cloud TPU and SkyPilot": "topology zone spot queued runtime-version plan send-hf-token",
        "Cloud TPU": "watch keep project reserved reservation network subnetwork service-account "
        "internal-ips tunnel-through-iap",
        "SkyPilot": "infra disk-gb",
        "Slurm": "partition account time gpus cpus",
    },
}

# For the settings whose type alone would say too little.
METAVARS = {
    "init": "SOURCE",
    "model": "MODEL",
    "tokenizer": "TOKENIZER",
    "encoding": "ENCODING",
    "source_encoding": "ENCODING",
    "data_dir": "DIR",
    "token_separator": "CHAR",
    "label_separator": "CHAR",
    "text_columns": "COLUMNS",
    "label_column": "COLUMN",
    "label_names": "NAMES",
    "first_option": "0|1",
    "matryoshka_dims": "N,...",
    "filters": "WIDTH:NUMBER,...",
    "memory": "GB",
    "sense_word": "WORD",
    "sense_file": "FILE",
    "sentence": "TEXT",
    "topology": "TOPOLOGY",
    "zone": "ZONE",
    "project": "PROJECT",
    "runtime_version": "VERSION",
    "service_account": "EMAIL",
    "infra": "CLOUD[/REGION[/ZONE]]",
    "time": "TIME",
}


class Formatter(argparse.RawDescriptionHelpFormatter):
    """Examples keep their lines, and no flag is broken at a hyphen."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)


def grouped(command: str, common: str, flags: Sequence[str]) -> dict[str, list[str]]:
    """Each of `flags` under one title, in the order in which they are shown."""
    layout = {COMMON: common, **_GROUPS.get(command, {}), **_SHARED}
    left = list(flags)
    groups = {}
    for title, names in layout.items():
        groups[title] = [flag for name in names.split() if (flag := f"--{name}") in left]
        left = [flag for flag in left if flag not in groups[title]]
    groups[MODEL if MODEL in groups else COMMON] += left
    return {title: listed for title, listed in groups.items() if listed}
