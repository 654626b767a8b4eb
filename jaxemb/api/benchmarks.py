"""Reads the benchmarks of whole texts, for `evaluate` and `compare`."""

import os

import numpy as np

from jaxemb.errors import JaxembError, check_choice
from jaxemb.evaluation.benchmarks import Benchmark, Benchmarks, Files, each_file, each_task_file
from jaxemb.evaluation.retrieval import Retrieval
from jaxemb.evaluation.scores import Measure
from jaxemb.evaluation.similarity import Pair, score_sts
from jaxemb.finetuning.config import ColumnOptions
from jaxemb.finetuning.files.examples import Wanted
from jaxemb.finetuning.files.reading import ExamplesLike, read_examples
from jaxemb.io.reading import Decoding
from jaxemb.retrieval.options import MODES


def with_texts(
    given: Benchmarks,
    sts: ExamplesLike | Files | None,
    retrieval: Files,
    mode: str | None,
    columns: ColumnOptions,
) -> Benchmarks:
    """`given` and those. Rated pairs are read as for `finetune --task similarity`."""
    encoding, lenient, text_field, _ = given.reading
    check_choice("mode", mode or "dense", MODES)
    wanted, folders = Wanted.by("similarity", columns, lenient=lenient), list(each_file(retrieval))
    if mode and not folders:
        raise JaxembError("--mode is for --retrieval, so give that too.")

    def of_sts(file: ExamplesLike) -> Benchmark:
        read = read_examples(file, wanted, encoding)
        name = os.fspath(file) if isinstance(file, str | os.PathLike) else read.name
        pairs = [Pair(item.texts[0], item.texts[1], item.target) for item in read.items]
        measure = Measure("sts", name, len(pairs), np.array([pair.rating for pair in pairs]))
        return Benchmark(measure, lambda model: score_sts(model.embedder(), pairs, name))

    files = [*given.files, *map(of_sts, each_task_file(sts))]
    found = [Retrieval(os.fspath(one), Decoding(encoding, lenient), text_field) for one in folders]
    return given._replace(files=files, collections=found, mode=mode or "dense")
