"""From a corpus to a folder of token ids that any run can train on."""

import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb import models
from jaxemb.api.options import PrepareOptions
from jaxemb.batching import batches_by_size, map_ahead
from jaxemb.config import TOKENIZER_NAMES, TrainConfig, flag, is_tokenizer_file, read_settings
from jaxemb.data import prepared
from jaxemb.data.corpus import CorpusSummary, append_ids, check_segmented, choose_words, no_words
from jaxemb.data.counting import ID, LINE_END, MAX_TYPES, size_of
from jaxemb.data.parallel_counting import count_words
from jaxemb.data.passages import Seams, with_seams
from jaxemb.data.prepared import SHARD_CHARACTERS, TEXT, TOKENIZER, TOKENS
from jaxemb.data.reading import Reader
from jaxemb.data.sources import CorpusLike, Source
from jaxemb.errors import JaxembError
from jaxemb.io import buckets, gcs
from jaxemb.io.paths import PREPARED, cache, local_path
from jaxemb.io.reading import PathLike
from jaxemb.io.writing import atomic_folder, reporting_write_errors, write_json
from jaxemb.progress import Meter, abbreviate
from jaxemb.tokenizers.vocabulary import Vocabulary
from jaxemb.tokenizers.words import get_tokenizer, separated_by

_UNFINISHED = b"{}"  # The mark while an upload is under way.
_OF_NEW_SUBWORDS = ("tokenizer", "max_vocab", "min_count")


def prepare(
    corpus: CorpusLike,
    *,
    out: PathLike,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Tokenises `corpus` once. `train` takes the folder as its corpus, and reads it by ranges.

    Args:
        corpus: Whatever `train` takes.
        out: A new folder, here or on gs://.
        overwrite: Whether to replace a prepared corpus in `out`.
        progress: Whether to show progress on stderr.
        **settings: The command's flags, with underscores. GPT and BERT need `model`.

    Returns:
        `out`, and the numbers of `tokens` and of distinct ones, `vocab_size`.
    """
    options = PrepareOptions.from_options(settings)
    given = {name: value for name, value in settings.items() if value is not None}
    config, place = _config(options), gcs.checked(out) if buckets.is_url(out) else local_path(out)
    _check_out(place, overwrite)
    reader = Reader(config, options.model, given=given, show_progress=progress)
    reader = reader.as_prepared(source := reader.open(corpus, seams=Seams.OPEN))
    config = reader.config
    with _staged(place, overwrite) as folder:
        (folder / TEXT).mkdir()
        shards = _written(source, folder, progress)
        if config.running_text:
            text = (part for file in list(shards) for part in prepared.read_shard(file))
            source = Source(source.name, with_seams(text, Seams.DOCUMENT_END))
            reader = reader._replace(encode=models.spec_of(options.model).encode)
            read = reader.read(source, folder / TOKENS)
            vocabulary, summary, has_raw_text = read.vocabulary, read.summary, True
        else:
            workers = options.workers or os.cpu_count() or 1
            vocabulary, summary, has_raw_text = _words(shards, source.name, config, folder, workers)
        vocabulary.save(folder / TOKENIZER)
        about = {"library": "jaxemb", "format": prepared.FORMAT, "corpus": source.name}
        about |= {
            "model": reader.prepared_for,
            "settings": {name: vars(config)[name] for name in _deciding(config)},
            "summary": dataclasses.asdict(summary),
            "shards": len(list((folder / TEXT).iterdir())),
            "has_raw_text": has_raw_text,
        }
        write_json(folder / PREPARED, about)
    return {"out": os.fspath(out), "tokens": summary.tokens, "vocab_size": len(vocabulary)}


def _config(options: PrepareOptions) -> TrainConfig:
    kind, settings = models.config_type(options.model), dict(vars(options))
    del settings["model"], settings["workers"], settings["preset"]
    if not kind().running_text:
        for name in filter(settings.get, ("max_vocab", "min_count")):
            raise JaxembError(f"Every word is kept, so give {flag(name)} to `train` instead.")
        if options.tokenizer not in (None, *TOKENIZER_NAMES):
            raise JaxembError(f"--tokenizer {options.tokenizer} needs --model gpt or --model bert.")
    return read_settings(kind, settings, preset=options.preset)[0]


def _deciding(config: TrainConfig) -> list[str]:
    """The settings that a run must share to use the tokens. A tokenizer's file is compared."""
    if not config.running_text:
        return ["tokenizer", "token_separator"]
    names = [
        "lowercase",
        "documents",
        *_OF_NEW_SUBWORDS * (not is_tokenizer_file(config.tokenizer)),
    ]
    return [name for name in names if name in vars(config)]


def _check_out(place: str | Path, overwrite: bool) -> None:
    if isinstance(place, Path):
        names = {entry.name for entry in place.glob("[!.]*")}
    elif {*place} & {*"*?["}:
        raise JaxembError(
            f"The name of a folder on a bucket cannot have *, ? or [, as {place} has."
        )
    elif gcs.read(f"{place}/{PREPARED}") == _UNFINISHED:
        return
    else:
        files, folders = gcs.listing(f"{place}/")
        names = {url.rpartition("/")[2] for url in (*folders, *(file.url for file in files))}
        names -= {gcs.PROBE}
    if {PREPARED, TOKENIZER} <= names:
        if not overwrite:
            raise JaxembError(f"{place} exists. Pass --overwrite to replace it.")
    elif names:
        raise JaxembError(
            f"{place} holds files and is not a prepared corpus, so it is left alone. Give --out a "
            "new or empty folder."
        )


@contextlib.contextmanager
def _staged(place: str | Path, overwrite: bool) -> Iterator[Path]:
    """A folder whose files then move to `place`. Shards of an earlier corpus there are removed."""
    if isinstance(place, Path):
        with atomic_folder(place, PREPARED, overwrite=overwrite) as folder:
            yield folder
            new = {file.name for file in (folder / TEXT).iterdir()}
        for file in (place / TEXT).glob("*.jsonl.zst"):
            if file.name not in new:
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


def _written(source: Source, folder: Path, progress: bool) -> Iterator[Path]:
    """The text, in shards."""
    with Meter("reading", visible=progress) as meter:
        for number, batch in enumerate(batches_by_size(source.passages, size_of, SHARD_CHARACTERS)):
            prepared.write_shard(file := folder / prepared.shard_name(number), batch)
            meter.update(number + 1, f"{abbreviate((number + 1) * SHARD_CHARACTERS)} characters")
            yield file.absolute()


def _words(
    shards: Iterable[Path], name: str, config: TrainConfig, folder: Path, workers: int
) -> tuple[Vocabulary, CorpusSummary, bool]:
    separator = config.token_separator
    tokenizer = separated_by(separator) if separator else get_tokenizer(config.tokenizer)
    counter, pieces = count_words(shards, tokenizer, workers)
    if not counter.tokens:
        raise no_words(name)
    check_segmented(counter, name, tokenizer)
    words = choose_words(counter, name, 1, Vocabulary(tokenizer, [], np.zeros(0, int)))[:MAX_TYPES]
    kept = [counter.ids[word] for word in words]
    final = np.full(counter.ids.issued + 2, len(words), ID)
    final[kept], final[LINE_END] = np.arange(len(words)), LINE_END
    digest, size = hashlib.sha256(json.dumps(words).encode()), 0
    for ids in map(final.take, pieces):
        append_ids(folder / TOKENS, ids)
        digest.update(ids.data)
        size += len(ids)
    summary = CorpusSummary(counter.tokens, counter.lines, size, digest.hexdigest())
    return Vocabulary(tokenizer, words, counter.counts[kept]), summary, counter.saw_raw_text
