"""The commands for labelled tasks."""

import shlex
from typing import Any

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Result, argument, command, number, switch
from jaxemb.cli.calls import load_source
from jaxemb.errors import JaxembError
from jaxemb.finetuning.config import ColumnOptions, FinetuneConfig
from jaxemb.io.paths import Name

_MOST_LABELS_SHOWN = 12
_TASK_FORMATS = "TSV, CSV, JSON, Parquet, fastText's lines, CoNLL, SQuAD, COPA or tfds:NAME[:SPLIT]"


@command(
    "put any model to a labelled task",
    *arguments.SOURCE,
    argument("--train", "FILE", _TASK_FORMATS, required=True),
    argument("--dev", "FILE", "the validation set (default: a stratified tenth of --train)"),
    *arguments.RUN,
    FinetuneConfig,
    usage="jaxemb finetune SOURCE --task TASK --train FILE --out RUN [options]",
)
def finetune(source: str, train: str, dev: str | None, **options: Any) -> Result:
    model = jaxemb.finetune(
        source, train=Name(train), dev=None if dev is None else Name(dev), **options
    )
    summary, mix = model.summary or {}, model.info().get("mix")
    rows, advice = summary["dev"], []
    if any(len(row.get("sections", ())) > _MOST_LABELS_SHOWN for row in rows):
        rows = [row | {"sections": ()} for row in rows]
        analysis = shlex.join(["jaxemb", "errors", options["out"], dev or train])
        advice = ["", "For each label's scores and the commonest mistakes, run:", f"  {analysis}"]
    lines = [*display.scores(rows), *(display.fields({"mix": mix}) if mix else ())]
    return summary["dev"], [*lines, *display.before_and_after(summary), *advice]


@command(
    "label new examples with a fine-tuned model",
    *arguments.LOAD_FOR_TASK,
    argument("file", "FILE", "in one of the task's formats, or - for stdin"),
    argument("--top", "K", "also give the K likeliest labels, with their scores", type=int),
    argument(
        "--out",
        "FILE",
        "write the input's rows with their predictions: .csv, .tsv, .jsonl or .parquet",
    ),
    arguments.OVERWRITE,
    arguments.ENCODING,
    arguments.DTYPE,
    ColumnOptions,
)
def predict(source: str, source_encoding: str, file: str, dtype: str, **options: Any) -> Result:
    found = load_source(source, source_encoding, options, dtype).predict(Name(file), **options)
    if options["out"] is None:
        return found, display.predictions(found)
    empty = " {empty:,} of them have no text, and so no prediction." if found["empty"] else ""
    return found, [f"Wrote {{rows:,}} rows to {{out}}.{empty}".format_map(found)]


@command(
    "show what a fine-tuned model gets wrong",
    *arguments.LOAD_FOR_TASK,
    argument("file", "FILE", "labelled examples; of a run's own --train, those that were held out"),
    argument("--html", "FILE", "also write a page with the examples behind each confusion"),
    number("--top", "K", 10, "rows to print of each list; --json has them all"),
    switch("--all-rows", "take a training file's other rows too, as when seeking wrong labels"),
    arguments.OVERWRITE,
    arguments.ENCODING,
    arguments.DTYPE,
    ColumnOptions,
)
def errors(
    source: str, source_encoding: str, file: str, dtype: str, top: int, **options: Any
) -> Result:
    if top < 1:
        raise JaxembError(f"--top must be at least 1, not {top}.")
    found = load_source(source, source_encoding, options, dtype).errors(Name(file), **options)
    wrote = ["", f"Wrote the page to {options['html']}"] if options["html"] else []
    return found, found.lines(top) + wrote


COMMANDS = finetune, predict, errors
