"""Cuts shards of text into words in several processes, and joins their ids into one file.

Each process numbers the words as it meets them, and the ids are then made common to all.
"""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb.data.corpus import append_ids
from jaxemb.data.counting import ID, LINE_END, TokenCounter
from jaxemb.data.passages import Seams, with_seams
from jaxemb.data.prepared import read_shard
from jaxemb.errors import JaxembError
from jaxemb.tokenizers.words import Tokenizer, stored_tokenizer


def count_words(
    shards: Iterable[Path], tokenizer: Tokenizer, workers: int
) -> tuple[TokenCounter, Iterator[np.ndarray]]:
    """The counts, and each shard's ids in turn. The id of a forgotten word was never issued."""
    files, children = list[Path](), list[subprocess.Popen[str]]()
    command = [sys.executable, "-P", "-m", __name__, json.dumps(tokenizer.as_json())]
    pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as held:
        for number, file in enumerate(shards):
            if number < workers:
                children.append(held.enter_context(subprocess.Popen(command, text=True, **pipes)))
                held.callback(children[-1].kill)
            files.append(file)
            with contextlib.suppress(BrokenPipeError):  # Its reason is read below.
                print(json.dumps(str(file)), file=children[number % workers].stdin, flush=True)
        for child in children:  # So that all finish side by side.
            with contextlib.suppress(BrokenPipeError):
                print("null", file=child.stdin, flush=True)
        total = TokenCounter(tokenizer)
        tables = [_merge(total, child) for child in children]
    for table in tables:
        table[table < LINE_END] = total.ids.issued

    def ids() -> Iterator[np.ndarray]:
        for number, file in enumerate(files):
            yield tables[number % workers].take(np.fromfile(_ids_of(file), ID))
            _ids_of(file).unlink()

    return total, ids()


def _merge(total: TokenCounter, child: subprocess.Popen[str]) -> np.ndarray:
    """For each of the child's ids, that of its word in `total`."""
    answer, complaint = child.communicate()
    if child.returncode:
        cause = complaint.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise JaxembError(f"Tokenising failed ({cause}). If memory ran out, lower --workers.")
    print(complaint, end="", file=sys.stderr)
    found = json.loads(answer)
    table = np.full(found["issued"] + 1, LINE_END - 1, ID)
    table[list(found["ids"].values())] = total.add(
        list(found["ids"]), np.array(found["counts"], int)
    )
    table[LINE_END] = LINE_END
    total.tokens, total.lines = total.tokens + found["tokens"], total.lines + found["lines"]
    total.saw_raw_text |= found["saw_raw_text"]
    return table


def _ids_of(shard: Path) -> Path:
    return shard.with_suffix(".ids")


def _work(tokenizer: Tokenizer) -> None:
    """Takes the names of shards on standard input, and ends by printing what it counted."""
    counter = TokenCounter(tokenizer)
    for file in map(Path, iter(lambda: json.loads(sys.stdin.readline()), None)):
        _ids_of(file).touch()
        for ids in counter.encode(with_seams(read_shard(file), Seams.LINE_END)):
            append_ids(_ids_of(file), ids)
    counts = counter.counts[list(counter.ids.values())].tolist()
    found = {name: vars(counter)[name] for name in ("ids", "tokens", "lines", "saw_raw_text")}
    print(json.dumps(found | {"counts": counts, "issued": counter.ids.issued}))


if __name__ == "__main__":
    _work(stored_tokenizer(json.loads(sys.argv[1])))
