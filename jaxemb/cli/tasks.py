"""The commands for labelled tasks."""

from typing import Any

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Result, argument, command
from jaxemb.cli.calls import load_source
from jaxemb.finetuning.config import ColumnOptions, FinetuneConfig
from jaxemb.io.paths import Name

_TASK_FORMATS = "TSV, CSV, JSON, Parquet, fastText's lines, CoNLL, SQuAD, COPA or tfds:NAME[:SPLIT]"


@command(
    "put any model to a labelled task",
    *arguments.SOURCE,
    argument("--train", "FILE", _TASK_FORMATS, required=True),
    argument("--dev", "FILE", "examples to choose the best checkpoint on", required=True),
    *arguments.RUN,
    FinetuneConfig,
    usage="jaxemb finetune SOURCE --task TASK --train FILE --dev FILE --out RUN [options]",
)
def finetune(source: str, train: str, dev: str, **options: Any) -> Result:
    model = jaxemb.finetune(source, train=Name(train), dev=Name(dev), **options)
    rows, mix = (model.summary or {})["dev"], model.info().get("mix")
    return rows, [*display.scores(rows), *(display.fields({"mix": mix}) if mix else ())]


@command(
    "label new examples with a fine-tuned model",
    *arguments.LOAD_FOR_TASK,
    argument("file", "FILE", "in one of the task's formats, or - for stdin"),
    arguments.ENCODING,
    arguments.DTYPE,
    ColumnOptions,
)
def predict(source: str, source_encoding: str, file: str, dtype: str, **options: Any) -> Result:
    records = load_source(source, source_encoding, options, dtype).predict(Name(file), **options)
    return records, list(map(display.prediction, records))


COMMANDS = finetune, predict
