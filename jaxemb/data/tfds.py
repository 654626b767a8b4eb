"""Reads `tfds:NAME[:SPLIT]` without TensorFlow. TFDS is imported only when one is named."""

import contextlib
import functools
import importlib
import itertools
import logging
import os
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxemb.errors import JaxembError, gist, suggest
from jaxemb.io.buckets import is_url, readable_path, release
from jaxemb.io.gcs import as_path
from jaxemb.io.paths import local_path

PREFIX = "tfds:"
TRAINING, HELD_OUT = "train", "validation"

_NAME = re.compile(r"tfds:(?P<name>[^:]+(:[\d*]+\.[\d*]+\.[\d*]+)?)(:(?P<split>.+))?")
_RECORDS_AT_ONCE = 1024
_PACKAGES = {"apache_beam": "apache-beam", "bs4": "beautifulsoup4"}

log = logging.getLogger(__name__)


def is_name(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).startswith(PREFIX)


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

    def text_field(self, wanted: str) -> str:
        """`wanted`, or if that is the default and missing, the only field that has text."""
        fields = list(_text_fields(self._info.features))
        if wanted in fields:
            return wanted
        if wanted == "text" and len(fields) == 1:
            return fields[0]
        choice = f"Choose one with --text-field: {', '.join(fields)}." if fields else "It has none."
        raise JaxembError(f"{self.name} has no text in a field {wanted!r}. {choice}")

    def texts(self, field: str) -> Iterator[Any]:
        """Each record's text or list of tokens."""
        for record in self.records():
            for part in field.split("/"):
                record = record[part]
            yield record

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
            with _reporting_damage(file.filename):
                found = 0
                for payload in itertools.islice(self._payloads(file.filename), file.skip, stop):
                    found += 1
                    yield plain(features.deserialize_example_np(payload), features)
            if found < file.take:
                raise JaxembError(f"{file.filename} is cut off. Prepare {self.name} again.")

    def _payloads(self, name: str) -> Iterator[bytes]:
        path, format = readable_path(name), getattr(self._info.file_format, "value", "tfrecord")
        if format == "tfrecord":
            yield from read_records(path)
        elif format == "parquet":
            import pyarrow.parquet

            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(_RECORDS_AT_ONCE):
                yield from batch.column(0).to_pylist()
        elif format == "array_record":
            from array_record.python.array_record_module import ArrayRecordReader

            if not (reader := ArrayRecordReader(str(path))).ok():
                reader.close()  # Which raises the cause.
            for first in range(0, total := reader.num_records(), _RECORDS_AT_ONCE):
                yield from reader.read(first, min(first + _RECORDS_AT_ONCE, total))
        else:
            raise JaxembError(f"{self.name} is stored as {format}. Prepare it as parquet.")
        release(path)


@contextlib.contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except JaxembError:
        raise
    except Exception as error:  # Arrow, Riegeli and protobuf each have their own kinds.
        raise JaxembError(f"Cannot read {name}: {_first_line(error)}") from None


def _element(feature: Any) -> Any:
    return _element(feature.feature) if isinstance(feature, _tfds().features.Sequence) else feature


def _text_fields(feature: Any, path: str = "") -> Iterator[str]:
    if isinstance(feature, _tfds().features.FeaturesDict):
        for name, inner in feature.items():
            yield from _text_fields(inner, f"{path}/{name}" if path else name)
    elif not hasattr(element := _element(feature), "keys") and element.np_dtype in (
        np.str_,
        object,
    ):
        yield path


def find(name: str, data_dir: str | None, split: str) -> DataSet:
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


def _prepared(name: str, data_dir: str | None) -> Any:
    tfds = _tfds()
    where = data_dir or tfds.core.utils.file_utils.get_default_data_dir()
    try:
        builder = _builder(name, data_dir)
        if isinstance(builder, tfds.core.BeamBasedBuilder):  # Before hours of downloading.
            importlib.import_module("apache_beam")
        log.info("%s%s is not in %s, so it is downloaded and prepared there.", PREFIX, name, where)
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
            if (
                stem.isidentifier()
                and Path(*tfds.__path__, *module.split(".")).with_suffix(".py").exists()
            ):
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
        from tensorflow_datasets.core.utils import gcs_utils
    except ImportError as error:
        raise JaxembError(
            f"TFDS cannot be imported ({error}). pip install tensorflow-datasets"
        ) from None
    # Either would look things up on Cloud Storage, and retry for minutes on a closed network.
    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


# A frame is the payload's length in 8 bytes and then the payload, each followed by its checksum.


_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def read_records(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:

        def checked(size: int, number: int) -> bytes:
            if _checksum(data := file.read(size)) != file.read(_CHECKSUM.size):
                raise JaxembError(f"{path} is damaged or cut off at record {number:,}.")
            return data

        for number in itertools.count(1):
            if not file.peek(1):
                return
            [length] = _LENGTH.unpack(checked(_LENGTH.size, number))
            yield checked(length, number)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
