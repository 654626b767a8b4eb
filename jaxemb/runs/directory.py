"""The run directory: its layout, its lock, and the order of writes that makes it survive a kill."""

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.io.paths import check_inside
from jaxemb.io.reading import read_json
from jaxemb.io.writing import PARTIAL_SUFFIX, reporting_write_errors, write_json

FORMAT = 1
CUSTOM = "custom"  # The model of a run that `fit` began.
START = 0  # The step whose checkpoint has the starting weights alone, in case they stay the best.
REPLACED = ".replaced"  # The earlier run, until the one that replaces it has a checkpoint.
_LOCK = ".lock"
_COUNTS = "counts-{}.bin"
_COUNTS_KEY_LENGTH = 16
# What readers take for granted in run.json and result.json.
_RECORD = {"model": str} | dict.fromkeys(("given", "requested", "config", "corpus"), dict)
_TUNED_RECORD = _RECORD | {
    "corpus": {"source": {"name": str}},
    "tuning": {"task": {"name": str, "labels": list}, "model": dict | None},
}
_RESULT = {"summary": dict}
_BLOCK = 1 << 22


@dataclass(frozen=True)
class RunRecord:
    """run.json, written once.

    `given` has what the user named, `requested` the preset's values and the defaults too, and
    `config` the values that were then chosen for the corpus and the devices.
    """

    model: str
    platform: str
    given: dict[str, Any]
    requested: dict[str, Any]
    config: dict[str, Any]
    corpus: dict[str, Any]
    versions: dict[str, str]
    tuning: dict[str, Any] | None = None  # A fine-tuned run's task and source.
    # It tells a run from another with the same settings that has since replaced it.
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def kind(self) -> str:
        return "fine-tuning" if self.tuning else self.model


class Run:
    """One in a folder. `path` is where its files are worked on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokenizer = path / "tokenizer"
        self.checkpoints: Any = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.vectors = path / "vectors.safetensors"
        self.frozen = path / "frozen.safetensors"
        self.pooling = path / "sentence-transformers"
        self.tokens = path / "tokens.bin"
        self.held_out = path / "valid.bin"
        self.staged_tokens = path / f".{self.tokens.name}{PARTIAL_SUFFIX}"
        self.staged_valid = path / f".{self.held_out.name}{PARTIAL_SUFFIX}"
        self._record = path / "run.json"
        self._result = path / "result.json"
        # In the order of removal: without its result, a run is merely unfinished.
        self._outputs = [self._result, self.vectors, self.checkpoints, self.tokenizer, self.pooling]
        self._outputs += [self.frozen, self.metrics, self.tensorboard, self.tokens, self.held_out]

    def __str__(self) -> str:
        return str(self.path)

    def absolute(self) -> "Run":
        return Run(self.path.absolute())

    def fetch(self, *, tokens: bool = False) -> None:
        """Brings `path` up to date, with or without what only training reads."""

    def fetched(self, name: str) -> Path:
        """One of the files that only training reads as a rule."""
        return self.path / name

    def share(self, *entries: Path) -> None:
        """Lets other hosts see these files and folders of `path`."""

    def exists(self) -> bool:
        return self._record.exists()

    def record(self) -> RunRecord | None:
        """What the run is, or None if the folder is no run."""
        check_inside(self.path, [self._record])
        stored = _read_json(self._record)
        if not isinstance(stored, dict) or stored.get("library") != "jaxemb":
            return None
        if stored.get("format") != FORMAT:
            raise JaxembError(
                f"{self} has run format {stored.get('format')}, and this version reads "
                f"format {FORMAT}. Upgrade jaxemb to open it."
            )
        try:
            record = RunRecord(*(stored[field.name] for field in dataclasses.fields(RunRecord)))
        except KeyError as error:
            raise JaxembError(f"{self._record} is damaged: it lacks {error}.") from None
        if not _has_shape(stored, _TUNED_RECORD if record.tuning else _RECORD) or (
            (counts := record.corpus.get("counts")) and not self.names_counts(str(counts))
        ):
            raise JaxembError(f"{self._record} is damaged: its entries are not a run's.")
        self._check_links()
        return record

    def _check_links(self) -> None:
        """A run may come from anyone, and its files are both read and written."""
        own = [*self._outputs, *self._counts(), self.path / _LOCK, self.path / REPLACED]
        check_inside(self.path, own)
        # Unlike rglob, os.walk passes over a checkpoint that is dropped meanwhile.
        for folder, *names in (found for entry in own for found in os.walk(entry)):
            check_inside(self.path, (Path(folder, name) for name in itertools.chain(*names)))

    def would_replace(self, path: Path) -> bool:
        """Whether starting this run again removes what `path` names."""
        home, path = self.path.resolve(), path.resolve()
        names = [REPLACED, *(own.name for own in self._outputs)]
        return path == home or any(path.is_relative_to(home / name) for name in names)

    def result(self) -> dict[str, Any] | None:
        """How the run ended, or None if it has not."""
        if (result := _read_json(self._result)) is not None and not _has_shape(result, _RESULT):
            raise JaxembError(f"{self._result} is damaged. Delete it, and run the command again.")
        return result

    def counts(self, digest: str) -> Path:
        """The file of co-occurrences, named by what was counted, so that it can be reused."""
        return self.path / _COUNTS.format(digest[:_COUNTS_KEY_LENGTH])

    @staticmethod
    def names_counts(name: str) -> bool:
        return bool(re.fullmatch(_COUNTS.format(f"[0-9a-f]{{{_COUNTS_KEY_LENGTH}}}"), name))

    def saved_steps(self) -> list[int]:
        """The steps that training can resume from, newest first. START is no work to protect."""
        steps = {*map(int, filter(str.isdecimal, self.checkpoint_names()))}
        return sorted(steps - {START}, reverse=True)

    def checkpoint_names(self) -> list[str]:
        """Those of unfinished ones too."""
        return [entry.name for entry in self.checkpoints.glob("*")]

    def remove_checkpoint(self, name: str) -> None:
        folder = self.checkpoints / name
        with contextlib.suppress(OSError):
            _remove(folder) if name.isdecimal() else shutil.rmtree(folder)

    def start(self, record: RunRecord) -> None:
        """Makes this a new run. Of an earlier one, only the files that it wrote are removed."""
        if self.exists() and (self.saved_steps() or self.result()):
            self._copy_to(self._replaced())
        self.clear()
        write_json(
            self._record, {"library": "jaxemb", "format": FORMAT} | dataclasses.asdict(record)
        )

    def in_force(self) -> "Run":
        """This run, or the one that it is to replace if it has no checkpoint yet."""
        if not (earlier := self._replaced()).exists():
            return self
        earlier.fetch()
        old, new = earlier.record(), self.record()
        return self if old and new and new.id != old.id and self.saved_steps() else earlier

    def settle(self) -> None:
        """Drops the run that this one replaced, or brings it back if this one came to nothing."""
        if (earlier := self.in_force()) is not self:
            self._copy_record_from(earlier)  # So that half a copy never counts as the new run.
            self.clear()
            earlier._copy_to(self)
            self.fetch(tokens=True)
        self._replaced()._discard()

    def _replaced(self) -> "Run":
        return Run(self.path / REPLACED)

    def clear(self) -> None:
        """The record stays, so that at every moment the folder is a valid run."""
        with reporting_write_errors(self.path):
            for entry in self._outputs:
                _remove(entry)

    def _discard(self) -> None:
        with reporting_write_errors(self.path):
            _remove(self.path)

    def _copy_to(self, other: "Run") -> None:
        """The record goes last, and shows that the copy is whole."""
        with reporting_write_errors(other.path):
            other.path.mkdir(exist_ok=True)
            for entry in filter(Path.exists, (*self._outputs, *self._counts())):
                if entry.is_dir():
                    shutil.copytree(entry, other.path / entry.name, copy_function=_link_or_copy)
                else:
                    _link_or_copy(entry, other.path / entry.name)
        other._copy_record_from(self)

    def _copy_record_from(self, other: "Run") -> None:
        write_json(self._record, read_json(other._record))

    def download(self, folder: Path) -> None:
        """Copies it to a folder here, with all that it takes to answer and to resume."""
        self.fetch(tokens=True)
        for entry in (*self._outputs, *self._counts(), self._record):
            source = self.checkpoints if entry.name == self.checkpoints.name else entry
            if source.exists():
                _copy(source, folder / entry.name)

    def check_intact(self, file: Path) -> None:
        """Raises if one of a finished run's files of weights has changed."""
        stored = (self.result() or {}).get("checksums", {})
        if file.exists() and first_damaged(self.path, stored, [file]):
            raise JaxembError(f"{file} is damaged: it fails its checksum. Restore it from a copy.")

    def finish(self, result: dict[str, Any]) -> None:
        sums = checksums_of(self.path, [self.vectors, self.frozen])
        write_json(self._result, result | {"checksums": sums})
        self.tokens.unlink(missing_ok=True)
        self.held_out.unlink(missing_ok=True)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder for one training command. If no run comes of it, no trace is left."""
        import filelock  # Readers take no lock, and it is slow to import.

        self.check_usable()
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = filelock.FileLock(self.path / _LOCK)
        with reporting_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise JaxembError(
                    f"Another process is training in {self}. Wait, or choose another --out."
                ) from None
        try:
            self._remove_partial_files()
            with self._alone():
                self.fetch(tokens=True)
                self.settle()
                try:
                    yield
                finally:
                    with contextlib.suppress(JaxembError):  # The next command settles it then.
                        self.settle()
        finally:
            self._remove_partial_files()
            self._remove_unused_counts()
            with contextlib.suppress(OSError):
                if not self._record.exists():  # While it is held, or a rival could lock it first.
                    (self.path / _LOCK).unlink(missing_ok=True)
                    for folder in created:
                        folder.rmdir()
            lock.release()

    def _alone(self) -> contextlib.AbstractContextManager[None]:
        """Keeps out the trainers that this machine's lock cannot."""
        return contextlib.nullcontext()

    def check_usable(self) -> None:
        """Raises unless this is a run, or a place for a new one."""
        if not self.path.exists() or (self.path.is_dir() and self.record()):
            return
        if not self.path.is_dir():
            raise JaxembError(
                f"{self.path} is a file, and a run is a folder. Choose another --out."
            )
        self._check_links()
        if {*self.path.iterdir()} - {self.path / _LOCK, *self._partial_files(), *self._counts()}:
            raise self._not_a_run()

    def _not_a_run(self) -> JaxembError:
        return JaxembError(
            f"{self} holds files and is not a run, so it is left alone, even with --overwrite. "
            "Give --out a new or empty folder."
        )

    def _partial_files(self) -> list[Path]:
        """What a killed command left. An export into the folder may be under way, and is spared."""
        names = [_COUNTS.format("*"), REPLACED, self._record.name]
        names += [entry.name for entry in self._outputs]
        return [path for name in names for path in self.path.glob(f".{name}*{PARTIAL_SUFFIX}")]

    def _counts(self) -> list[Path]:
        return [path for path in self.path.glob("*") if self.names_counts(path.name)]

    def _remove_unused_counts(self) -> None:
        with contextlib.suppress(OSError, JaxembError):
            record = self.record()
            for path in self._counts():
                if not record or path.name != record.corpus.get("counts"):
                    path.unlink()

    def _remove_partial_files(self) -> None:
        for path in self._partial_files():
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _copy(source: Any, copy: Path) -> None:
    """Unlike shutil's, `source` may be on a bucket."""
    if source.is_dir():
        copy.mkdir()
        for entry in source.iterdir():
            _copy(entry, copy / entry.name)
    else:
        with source.open("rb") as original, copy.open("wb") as file:
            shutil.copyfileobj(original, file, _BLOCK)


def _link_or_copy(file: Any, copy: Any) -> None:
    if not Path(copy).exists():
        try:
            os.link(file, copy)
        except OSError:  # Not every file system has hard links.
            shutil.copy2(file, copy)


def _remove(path: Path) -> None:
    if path.is_dir():  # Renamed first, so that a kill leaves all of it or none.
        shutil.rmtree(path.rename(path.with_name(f".{path.name}{PARTIAL_SUFFIX}")))
    else:
        path.unlink(missing_ok=True)


def _has_shape(value: Any, shape: Any) -> bool:
    """`shape` is a type, or has one for each key that must be there."""
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    return isinstance(value, dict) and all(
        key in value and _has_shape(value[key], inner) for key, inner in shape.items()
    )


def _read_json(path: Path) -> Any:
    return read_json(path) if path.exists() else None


def checksums_of(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """CRC-32s by name within the folder. Neither Orbax nor safetensors notices a flipped bit."""
    return {file.relative_to(folder).as_posix(): _crc(file) for file in files if file.is_file()}


def first_damaged(folder: Path, stored: Mapping[str, str], files: Iterable[Path]) -> str | None:
    """The name of one of `files` that has changed since its checksum was stored, if it has one."""
    for file in files:
        name = file.relative_to(folder).as_posix()
        if name in stored and _crc(file) != stored[name]:
            return name
    return None


def _crc(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            value = zlib.crc32(block, value)
    return f"{value:08x}"
