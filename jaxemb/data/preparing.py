"""Writes a prepared corpus: its text in shards, and its token ids.

Several processes cut the shards into words. Each numbers the words as it meets them, and the ids
are then made common to all. They run this module, since multiprocessing would run a user's script.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb.batching import batches_by_size, map_ahead
from jaxemb.config import TrainConfig, is_tokenizer_file
from jaxemb.data import prepared
from jaxemb.data.compounds import Cuts
from jaxemb.data.corpus import ID, UNKNOWN, Corpus, CorpusSummary, renumbering, write_ids
from jaxemb.data.counting import MAX_TYPES, TokenCounter, no_words, size_of
from jaxemb.data.passages import Seams, with_seams
from jaxemb.data.prepared import SHARD_CHARACTERS, TEXT, TOKENIZER, TOKENS, read_shard
from jaxemb.data.reading import Reader
from jaxemb.data.sources import CorpusLike, Source
from jaxemb.errors import JaxembError
from jaxemb.io import buckets, gcs
from jaxemb.io.paths import PREPARED, PathLike, cache, local_path
from jaxemb.io.reading import BLOCK_SIZE
from jaxemb.io.writing import atomic_folder, reporting_write_errors, write_json
from jaxemb.progress import Meter, abbreviate
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import Tokenizer, separated_by, stored_tokenizer, tokenizer_to_train

_UNFINISHED = b"{}"  # prepared.json while an upload is under way.


def write_prepared(
    reader: Reader, corpus: CorpusLike, out: PathLike, overwrite: bool, workers: int
) -> tuple[Vocabulary, CorpusSummary]:
    place = gcs.checked(out) if buckets.is_url(out) else local_path(out)
    _check_out(place, overwrite)
    reader = reader.as_prepared(source := reader.open(corpus, seams=Seams.OPEN))
    config = reader.config
    with _staged(place, overwrite) as folder:
        shards = _write_shards(source, folder, reader.show_progress)
        if config.running_text:
            text = with_seams(itertools.chain(*map(read_shard, shards)), Seams.DOCUMENT_END)
            read, has_raw_text = reader.read(Source(source.name, text), folder / TOKENS), True
        else:
            read, has_raw_text = _read_words(shards, source.name, config, folder / TOKENS, workers)
        read.vocabulary.save(folder / TOKENIZER)
        about = {
            "library": "jaxemb",
            "format": prepared.FORMAT,
            "corpus": source.name,
            "model": reader.prepared_for,
            "settings": _deciding_settings(config),
            "summary": dataclasses.asdict(read.summary),
            "shards": len(list((folder / TEXT).iterdir())),
            "has_raw_text": has_raw_text,
        }
        write_json(folder / PREPARED, about)
    return read.vocabulary, read.summary


def _deciding_settings(config: TrainConfig) -> dict[str, Any]:
    """Those that a run must share to use the tokens. A tokenizer's file is compared instead."""
    names = ["lowercase", "documents"] if config.running_text else ["tokenizer", "token_separator"]
    if config.running_text and not is_tokenizer_file(config.tokenizer):
        names += ["tokenizer", "max_vocab", "min_count"]
    return {name: vars(config)[name] for name in names if name in vars(config)}


def _check_out(place: str | Path, overwrite: bool) -> None:
    if isinstance(place, Path):
        names = {entry.name for entry in place.glob("[!.]*")}
    elif {*place} & {*"*?["}:
        rule = "The name of a folder on a bucket cannot have *, ? or ["
        raise JaxembError(f"{rule}, as {place} has.")
    elif gcs.read(f"{place}/{PREPARED}") == _UNFINISHED:
        return
    else:
        files, folders = gcs.listing(f"{place}/")
        names = {Path(url).name for url in (*folders, *(file.url for file in files))} - {gcs.PROBE}
    if names and not {PREPARED, TOKENIZER} <= names:
        raise JaxembError(
            f"{place} holds files and is not a prepared corpus, so it is left alone. Give --out a "
            "new or empty folder."
        )
    if names and not overwrite:
        raise JaxembError(f"{place} exists. Pass --overwrite to replace it.")


@contextlib.contextmanager
def _staged(place: str | Path, overwrite: bool) -> Iterator[Path]:
    """A folder whose files then move to `place`. Shards of an earlier corpus there are removed."""
    if isinstance(place, Path):
        with atomic_folder(place, PREPARED, overwrite=overwrite) as folder:
            yield folder
            new = {place / TEXT / file.name for file in (folder / TEXT).iterdir()}
        for file in {*(place / TEXT).glob("*.jsonl.zst")} - new:
            file.unlink()
        return
    gcs.check_writable(place)  # Before hours of work.
    with reporting_write_errors(cache()):
        cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache()) as name:
        yield (folder := Path(name))
        gcs.write(mark := f"{place}/{PREPARED}", _UNFINISHED)
        files = {f"{place}/{f.relative_to(folder).as_posix()}": f for f in folder.rglob("*.*")}
        list(map_ahead(lambda url: gcs.upload(files[url], url), files.keys() - {mark}, threads=4))
        for old in gcs.objects_at(f"{place}/{TEXT}"):
            if old.url not in files and old.name.endswith(".jsonl.zst"):
                gcs.delete(old.url)
        gcs.upload(files[mark], mark)


def _write_shards(source: Source, folder: Path, progress: bool) -> Iterator[Path]:
    """Yields each as soon as it is whole."""
    import pyarrow as pa

    (folder / TEXT).mkdir()
    with Meter("reading", visible=progress) as meter:
        for number, batch in enumerate(batches_by_size(source.passages, size_of, SHARD_CHARACTERS)):
            file = folder.absolute() / prepared.shard_name(number)
            with reporting_write_errors(file), pa.CompressedOutputStream(str(file), "zstd") as out:
                for type_, run in itertools.groupby(batch, type):
                    items: Any = run
                    if type_ is str:
                        items = map("".join, batches_by_size(items, len, BLOCK_SIZE))
                    lines = (json.dumps(item, ensure_ascii=False) + "\n" for item in items)
                    out.write("".join(lines).encode())
            meter.update(number + 1, f"{abbreviate((number + 1) * SHARD_CHARACTERS)} characters")
            yield file


def _read_words(
    shards: Iterable[Path], name: str, config: TrainConfig, path: Path, workers: int
) -> tuple[Corpus, bool]:
    """A corpus that keeps every word, and whether any came as raw text."""
    separator = config.token_separator
    tokenizer = separated_by(separator) if separator else tokenizer_to_train(config.tokenizer)
    counter, files, tables = _count_in_workers(shards, tokenizer, workers)
    if not counter.tokens:
        raise no_words(name)
    cuts = Cuts(counter, tokenizer)
    counter.check_segmented(name)
    words = counter.ranked(name, min_count=1)[:MAX_TYPES]
    vocabulary = Vocabulary(tokenizer, words, counter.counts_of(words))
    final = renumbering(counter.ids, counter.ids.issued, vocabulary.ids, other=len(words))

    def blocks() -> Iterator[np.ndarray]:
        for file, table in zip(files, itertools.cycle(tables)):
            yield final.take(cuts(table.take(np.fromfile(_ids_of(file), ID))))
            _ids_of(file).unlink()

    size = write_ids(path, blocks(), digest := hashlib.sha256(json.dumps(words).encode()))
    summary = CorpusSummary(counter.tokens, counter.lines, size, digest.hexdigest())
    return Corpus(path, vocabulary, summary), counter.has_raw_text


def _count_in_workers(
    shards: Iterable[Path], tokenizer: Tokenizer, workers: int
) -> tuple[TokenCounter, list[Path], list[np.ndarray]]:
    """The workers take the shards in turn. Each one's table leads from its ids to the counter's."""
    files, children = list[Path](), list[subprocess.Popen[str]]()
    command = [sys.executable, "-P", "-m", __name__, json.dumps(tokenizer.as_json())]
    pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def send(child: subprocess.Popen[str], file: str | None) -> None:
        with contextlib.suppress(BrokenPipeError):  # Its reason is read later.
            print(json.dumps(file), file=child.stdin, flush=True)

    with contextlib.ExitStack() as held:
        for number, file in enumerate(shards):
            if number < workers:
                children.append(held.enter_context(subprocess.Popen(command, text=True, **pipes)))
                held.callback(children[-1].kill)
            files.append(file)
            send(children[number % workers], str(file))
        for child in children:  # So that all finish side by side.
            send(child, None)
        total = TokenCounter(tokenizer)
        tables = [_merge(total, child) for child in children]
    total.ids.issued += 1  # A word that a worker forgot gets an id that no word has.
    return total, files, [np.where(t == UNKNOWN, total.ids.issued - 1, t) for t in tables]


def _merge(total: TokenCounter, child: subprocess.Popen[str]) -> np.ndarray:
    answer, complaint = child.communicate()
    if child.returncode:
        cause = complaint.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise JaxembError(f"Tokenising failed ({cause}). If memory ran out, lower --workers.")
    print(complaint, end="", file=sys.stderr)
    ids, issued, ready_made, *counted = json.loads(answer)
    total.ready_made.update(ready_made)
    total.add(list(ids), *counted)
    return renumbering(ids, issued, total.ids)


def _ids_of(shard: Path) -> Path:
    return shard.with_suffix(".ids")


def _work(tokenizer: Tokenizer) -> None:
    """Takes the names of shards on standard input, and ends by printing what it counted."""
    counter = TokenCounter(tokenizer)
    for file in map(Path, iter(lambda: json.loads(sys.stdin.readline()), None)):
        write_ids(_ids_of(file), counter.encode(with_seams(read_shard(file), Seams.LINE_END)))
        _ids_of(file).touch()  # It may have had no words.
    counted = counter.word_counts().tolist(), counter.tokens, counter.lines, counter.has_raw_text
    print(json.dumps([counter.ids, counter.ids.issued, list(counter.ready_made), *counted]))


if __name__ == "__main__":
    _work(stored_tokenizer(json.loads(sys.argv[1])))
