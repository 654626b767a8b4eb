"""Reads `tfds:NAME[:SPLIT]` without TensorFlow. TFDS is imported only when one is named."""

import contextlib
import functools
import importlib
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb.batching import batches_by_size
from jaxemb.data.passages import Passage, Seams, SeveralFields, record_passages
from jaxemb.errors import JaxembError, gist, suggest
from jaxemb.io.buckets import is_url, readable_path, release
from jaxemb.io.fields import names_in
from jaxemb.io.gcs import as_path
from jaxemb.io.paths import PathLike, local_path
from jaxemb.io.records import numbered
from jaxemb.root_logger import root_logger_spared

PREFIX = "tfds:"
TRAINING, HELD_OUT = "train", "validation"

_NAME = re.compile(r"tfds:(?P<name>[^:]+(:[\d*]+\.[\d*]+\.[\d*]+)?)(:(?P<split>.+))?")
_RECORDS_AT_ONCE = 1024
_BYTES_AT_ONCE = 1 << 24
_PACKAGES = {"apache_beam": "apache-beam", "bs4": "beautifulsoup4"}

log = logging.getLogger(__name__)


def is_name(name: PathLike) -> bool:
    return os.fspath(name).startswith(PREFIX)


@root_logger_spared()
def find(name: str, data_dir: str | None, split: str) -> "DataSet":
    """A data set that is not in `data_dir` yet is downloaded and prepared there."""
    if not (parts := _NAME.fullmatch(name)):
        raise JaxembError(f"{name!r} is not of the form {PREFIX}NAME[:SPLIT].")
    tfds = _tfds()
    if data_dir:
        data_dir = os.fspath((as_path if is_url(data_dir) else local_path)(data_dir))
    try:
        builder = tfds.core.read_only_builder.builder_from_files(parts["name"], data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        builder = _prepared(parts["name"], data_dir)
    except Exception as error:
        raise JaxembError(f"Cannot open {name}: {_first_line(error)}") from None
    if not parts["split"] and split == HELD_OUT and "dev" in builder.info.splits:
        split = "dev"
    return DataSet(name, builder, parts["split"] or split)


class DataSet:
    """One split of a prepared data set, in the order in which TFDS stores it."""

    def __init__(self, name: str, builder: Any, split: str) -> None:
        self.name, self._info = name, builder.info
        try:
            self._files = builder.info.splits[split].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            if split.partition("[")[0] in builder.info.splits:
                raise JaxembError(f"{name} has a bad slice: {_first_line(error)}") from None
            advice = suggest(split, map(str, builder.info.splits))
            raise JaxembError(
                f"{name} has no split {split!r}. {advice} Write it as {PREFIX}NAME:SPLIT."
            ) from None
        sizes = [[Path(file.filename).name, file.skip, file.take] for file in self._files]
        self.stamp = [builder.info.full_name, int(builder.info.dataset_size), sizes]

    def passages(self, field: str, seams: Seams) -> Iterator[Passage]:
        """Of `field`, or if that is the default and missing, of the only field that has text."""
        fields = list(_text_fields(self._info.features))
        field = fields[0] if field == "text" and len(fields) == 1 else field
        wanted = [field] if field in fields else names_in(field)
        for absent in (one for one in wanted if one not in fields):
            listed = ", ".join(fields)
            choice = f"Choose one with --text-field: {listed}." if fields else "It has none."
            raise JaxembError(f"{self.name} has no text in a field {absent!r}. {choice}")
        several = SeveralFields(field)

        def text_of(record: Any) -> Any:
            cells = {one: functools.reduce(getitem, one.split("/"), record) for one in wanted}
            return cells[field] if field in cells else several.text_of(cells, self.name)

        placed = numbered(map(text_of, self.records()), f"{self.name}, record")
        return (part for place, text in placed for part in record_passages(text, place, seams))

    def records(self, *, name_classes: bool = True, no_class: str | None = None) -> Iterator[Any]:
        """Plain Python values. A class that is -1, as a hidden label is, becomes `no_class`."""
        features, class_label = self._info.features, _tfds().features.ClassLabel

        def plain(value: Any, feature: Any) -> Any:
            if isinstance(value, dict):
                return {name: plain(inner, feature[name]) for name, inner in value.items()}
            if isinstance(value, np.ndarray | np.generic):
                value = value.tolist()
            if isinstance(value, list):
                return [plain(item, feature) for item in value]
            if isinstance(feature := _element(feature), class_label):
                return no_class if value < 0 else feature.int2str(value) if name_classes else value
            return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value

        for file in self._files:
            stop = None if file.take < 0 else file.skip + file.take
            path, found = readable_path(file.filename), 0
            payloads = self._payloads(path, file)
            try:
                for payload in itertools.islice(payloads, file.skip, stop):
                    found += 1
                    yield plain(features.deserialize_example_np(payload), features)
            except JaxembError:
                raise
            except Exception as error:  # Arrow, Riegeli and protobuf each have their own types.
                raise JaxembError(f"Cannot read {file.filename}: {_first_line(error)}") from None
            release(path)
            if found < file.take:
                raise JaxembError(f"{file.filename} is cut off. Prepare {self.name} again.")

    def _payloads(self, path: Path, file: Any) -> Iterator[bytes]:
        format = getattr(self._info.file_format, "value", "tfrecord")
        if format == "tfrecord":
            yield from read_records(path)
        elif format == "parquet":
            import pyarrow.parquet

            shard = pyarrow.parquet.ParquetFile(path)
            # The gaps would be within the shard, where a slice would take the wrong records.
            if (rows := shard.metadata.num_rows) < file.examples_in_shard:
                raise JaxembError(
                    f"{file.filename} has only {rows:,} of its {file.examples_in_shard:,} records, "
                    "as happens when TFDS itself writes Parquet. Delete its folder and let jaxemb "
                    "prepare it, or prepare it as array_record."
                )
            for batch in shard.iter_batches(_RECORDS_AT_ONCE):
                yield from batch.column(0).to_pylist()
        elif format == "array_record":
            from array_record.python.array_record_module import ArrayRecordReader

            if not (reader := ArrayRecordReader(str(path))).ok():
                reader.close()  # Which raises the cause.
            for first in range(0, total := reader.num_records(), _RECORDS_AT_ONCE):
                yield from reader.read(first, min(first + _RECORDS_AT_ONCE, total))
        else:
            raise JaxembError(f"{self.name} is stored as {format}. Prepare it as array_record.")


class _ParquetWriter:
    """An ExampleWriter. That of TFDS 4.9.10 drops most of a shard's records after the first 100."""

    def __init__(self) -> None:
        self.file_format = _tfds().core.FileFormat.PARQUET

    def write(self, path: PathLike, examples: Iterable[tuple[Any, bytes]]) -> None:
        import pyarrow.parquet

        schema = pyarrow.schema({"data": pyarrow.binary()})
        payloads = (payload for _, payload in examples)
        with pyarrow.parquet.ParquetWriter(os.fspath(path), schema) as shard:
            for batch in batches_by_size(payloads, len, _BYTES_AT_ONCE):
                shard.write_table(pyarrow.table([batch], schema=schema))


def read_records(path: Path) -> Iterator[bytes]:
    """TFRecord's: each one's length in 8 bytes and then itself, both followed by a checksum.

    TFDS needs TensorFlow for this, and TensorBoard's reader computes its checksums in Python.
    """
    import google_crc32c

    def checked(size: int) -> bytes:
        crc = google_crc32c.value(data := file.read(size))
        masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
        if file.read(4) != masked.to_bytes(4, "little"):
            raise JaxembError(f"{path} is damaged or cut off at record {number:,}.")
        return data

    with path.open("rb") as file:
        number = 1
        while file.peek(1):
            yield checked(int.from_bytes(checked(8), "little"))
            number += 1


def _element(feature: Any) -> Any:
    return _element(feature.feature) if isinstance(feature, _tfds().features.Sequence) else feature


def _text_fields(feature: Any, path: str = "") -> Iterator[str]:
    if isinstance(feature, _tfds().features.FeaturesDict):
        for name, inner in feature.items():
            yield from _text_fields(inner, f"{path}/{name}" if path else name)
    elif not hasattr(one := _element(feature), "keys") and one.np_dtype in (np.str_, object):
        yield path


def _prepared(name: str, data_dir: str | None) -> Any:
    tfds = _tfds()
    where = data_dir or tfds.core.utils.file_utils.get_default_data_dir()
    try:
        builder = _builder(name, data_dir)
        if isinstance(builder, tfds.core.BeamBasedBuilder):  # Before hours of downloading.
            importlib.import_module("apache_beam")
        log.info("%s%s is not in %s, so it is downloaded and prepared there.", PREFIX, name, where)
        builder._example_writer = _ParquetWriter  # The hook that TFDS documents for builders.
        with contextlib.redirect_stdout(sys.stderr):
            # The one format that needs no TensorFlow to write, on every system.
            builder.download_and_prepare(file_format="parquet")
    except tfds.core.DatasetNotFoundError as error:
        near = re.search(r"Did you mean: \S+ -> (\S+)", str(error))
        raise JaxembError(
            f"{PREFIX}{name} is not prepared in {where}, and TFDS knows no such data set. "
            + (f"Did you mean {near[1]}?" if near else "Check the name and --data-dir.")
        ) from None
    except Exception as error:
        if package := _missing_package(error):
            raise JaxembError(
                f"{PREFIX}{name} is not prepared in {where}, and preparing it needs {package}: "
                f"pip install {package}. Reading it afterwards does not, so another machine can "
                "prepare it."
            ) from None
        raise JaxembError(f"Cannot prepare {PREFIX}{name}: {_first_line(error)}") from None
    return builder


def _builder(name: str, data_dir: str | None) -> Any:
    tfds = _tfds()
    try:
        return tfds.builder(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        # Without TensorFlow, TFDS finds its older data sets only once their modules are imported.
        stem = re.split("[/:]", name)[0]
        for module in (f"text.{stem}", f"text.{stem}.{stem}", f"question_answering.{stem}"):
            file = Path(*tfds.__path__, module.replace(".", "/") + ".py")
            if stem.isidentifier() and file.exists():
                importlib.import_module(f"{tfds.__name__}.{module}")
        return tfds.builder(name, data_dir=data_dir)


def _missing_package(error: BaseException | None) -> str | None:
    while error:
        if isinstance(error, ImportError) and error.name:
            module = error.name.partition(".")[0]
            return _PACKAGES.get(module, module)
        error = error.__cause__ or error.__context__
    return None


def _first_line(error: Exception) -> str:
    return gist(error) or type(error).__name__


@functools.cache
def _tfds() -> Any:
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import read_only_builder, visibility  # noqa: F401
    except ImportError as error:
        remedy = "pip install tensorflow-datasets"
        raise JaxembError(f"TFDS cannot be imported ({error}). {remedy}") from None
    # The community's are looked up on Cloud Storage, for minutes on a closed network.
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds
