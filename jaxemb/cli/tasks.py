"""The commands for labelled tasks."""

import shlex
from typing import Any

import jaxemb
from jaxemb.cli import arguments, display
from jaxemb.cli.arguments import Result, argument, command, number, switch
from jaxemb.cli.calls import load_source
from jaxemb.errors import check_top, plural
from jaxemb.finetuning.config import ColumnOptions, FinetuneConfig
from jaxemb.io.paths import Name

_MOST_LABELS_SHOWN = 12
_TASK_FORMATS = "TSV, CSV, JSON, Parquet, fastText's lines, CoNLL, SQuAD, COPA or tfds:NAME[:SPLIT]"


@command(
    "fine-tune a model on labelled data",
    *arguments.SOURCE,
    argument("--train", "FILE", f"training set: {_TASK_FORMATS}", required=True),
    argument(
        "--dev",
        "FILE",
        "validation set, which chooses the best checkpoint (default: about a tenth of "
        "--train is held out, stratified)",
    ),
    *arguments.RUN,
    FinetuneConfig,
    usage="jaxemb finetune SOURCE --task TASK --train FILE --out RUN [options]",
    common="task train dev out epochs batch-size learning-rate max-length freeze",
    examples=(
        "jaxemb finetune runs/bert --task classify --train train.csv --out runs/topics",
        "jaxemb finetune runs/bert --task embed --train pairs.jsonl --out runs/embedder",
    ),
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
    "predict labels with a fine-tuned model",
    *arguments.LOAD_FOR_TASK,
    argument(
        "file",
        "FILE",
        "the examples, in any format that `jaxemb finetune` reads or with one text on each line, "
        "or - for standard input",
    ),
    argument(
        "--top", "K", "also give the K most likely labels, with their probabilities", type=int
    ),
    argument(
        "--out",
        "FILE",
        "write the input rows with their predictions to a .csv, .tsv, .jsonl or .parquet file "
        "(default: print the predictions)",
    ),
    arguments.OVERWRITE,
    arguments.ENCODING,
    arguments.DTYPE,
    ColumnOptions,
    examples=("jaxemb predict runs/topics new.csv --out labelled.csv",),
)
def predict(source: str, source_encoding: str, file: str, dtype: str, **options: Any) -> Result:
    found = load_source(source, source_encoding, options, dtype).predict(Name(file), **options)
    if options["out"] is None:
        return found, display.predictions(found)
    said = f"Wrote {plural(found['rows'], 'row')} to {found['out']}."
    if found["empty"]:
        said += f" There is no prediction for {plural(found['empty'], 'empty or damaged row')}."
    return found, [said]


@command(
    "analyse a fine-tuned model's errors and confusions",
    *arguments.LOAD_FOR_TASK,
    argument(
        "file",
        "FILE",
        "labelled examples; if it is the model's training file, only the held-out rows are "
        "analysed",
    ),
    argument("--html", "FILE.html", "also write a page with the examples behind each confusion"),
    number("--top", "K", 10, "number of rows to print in each list; --json gives them all"),
    switch(
        "--all-rows",
        "analyse the rows that the model was trained on too, for example to find wrong labels",
    ),
    arguments.OVERWRITE,
    arguments.ENCODING,
    arguments.DTYPE,
    ColumnOptions,
    examples=("jaxemb errors runs/topics test.csv --html errors.html",),
)
def errors(
    source: str, source_encoding: str, file: str, dtype: str, top: int, **options: Any
) -> Result:
    check_top(top)
    found = load_source(source, source_encoding, options, dtype).errors(Name(file), **options)
    wrote = ["", f"Wrote the page to {options['html']}"] if options["html"] else []
    return found, found.lines(top) + wrote
