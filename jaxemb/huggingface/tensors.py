"""Weights in safetensors files, under transformers' names."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.errors import JaxembError
from jaxemb.huggingface.settings import Stored
from jaxemb.io.paths import check_inside
from jaxemb.io.reading import identify
from jaxemb.task import Task
from jaxemb.trained import Params, Trained

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PATTERNS = (WEIGHTS, INDEX, "model-*.safetensors")

_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}

Readers = dict[str, Callable[[], np.ndarray]]


class Tensor(NamedTuple):
    """One of our parameters, as the tensors of transformers that are joined to make it."""

    path: str
    names: Sequence[str]
    alias: str = ""  # A tied tensor may have been saved under its other name.
    transposed: bool = False

    @property
    def part(self) -> str:
        return self.path.partition("/")[0]

    @classmethod
    def linear(cls, path: str, *names: str, transposed: bool = False) -> Iterator["Tensor"]:
        yield cls(f"{path}/weights", [f"{name}.weight" for name in names], transposed=transposed)
        yield cls(f"{path}/bias", [f"{name}.bias" for name in names])

    @classmethod
    def norm(cls, path: str, name: str) -> Iterator["Tensor"]:
        yield cls(f"{path}/scale", [f"{name}.weight"])
        yield cls(f"{path}/bias", [f"{name}.bias"])


class Translation(NamedTuple):
    """A model in transformers' terms. Files may lack the `prefix`, and the `optional` parts."""

    read_config: Callable[[Any], Any]
    write_config: Callable[[Any], dict[str, Any]]  # Of a `Trained`.
    tensors: Callable[[Any], Iterable[Tensor]]
    prefix: str
    optional: tuple[str, ...] = ()
    head: Callable[[Task], Iterable[Tensor]] | None = None  # If task heads have a form there.
    # The name of the class that has a task's head, and the model as that class needs it.
    head_class: Callable[[Any, Task], str] = lambda config, task: ""
    for_head_class: Callable[[Any], Any] = lambda trained: trained  # Of a `Trained`.


@contextlib.contextmanager
def open_tensors(folder: Path) -> Iterator[Readers]:
    """A function for each tensor in the folder, which reads it as float32."""
    with contextlib.ExitStack() as stack:
        readers: Readers = {}
        for path in _files(folder):
            try:
                file = stack.enter_context(safetensors.safe_open(path, "numpy"))
            except (safetensors.SafetensorError, OSError) as error:
                raise _unreadable(path, error) from None
            readers |= {name: _reader(file, name, path) for name in file.keys()}  # noqa: SIM118
        yield readers


def _files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise JaxembError(
            f"{folder} has no {WEIGHTS}. A pytorch_model.bin is a pickle, which can run code and "
            "is never opened: load it in transformers, and call save_pretrained()."
        )
    shards: dict[str, Any] = Stored(folder / INDEX).get("weight_map", {})
    files = [folder / name for name in sorted({Path(str(name)).name for name in shards.values()})]
    check_inside(folder, files)
    return files


def _unreadable(path: Path, error: Exception) -> JaxembError:
    what = f"missing or damaged ({error}). Copy or download it again"
    with contextlib.suppress(OSError), path.open("rb") as file:
        what = identify(file.read(512)) or what
    return JaxembError(f"{path} is {what}.")


def _reader(file: Any, name: str, path: Path) -> Callable[[], np.ndarray]:
    def read() -> np.ndarray:
        if (kind := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise JaxembError(f"{path}: {name} has type {kind}. Quantised models are not read.")
        values = file.get_tensor(name).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise JaxembError(f"{path}: {name} holds values that are not finite.")
        return values

    return read


def read_params(folder: Path, translation: Translation, config: Any, shapes: Params) -> Params:
    """Fills `shapes`, on the device. An optional part that the files lack is left out."""

    def plain(name: str) -> str:
        for old, new in _OLD_ENDINGS.items():
            name = name.replace(old, new)
        return name.removeprefix(translation.prefix)

    wanted, flat = flatten_dict(shapes, sep="/"), {}
    with open_tensors(folder) as stored:
        readers = {plain(name): read for name, read in stored.items()}
        tensors = list(translation.tensors(config))
        absent = set(translation.optional) - {
            t.part for t in tensors if plain(t.names[0]) in readers
        }
        for tensor in (tensor for tensor in tensors if tensor.part not in absent):
            parts = []
            for name in tensor.names:
                if not (read := readers.get(plain(name)) or readers.get(tensor.alias)):
                    raise JaxembError(f"{folder} lacks the tensor {name}, which its config needs.")
                parts.append(_checked(read(), name, tensor, wanted[tensor.path].shape, folder))
            joined = np.concatenate(parts) if parts[1:] else parts[0]
            flat[tensor.path] = jax.device_put(np.ascontiguousarray(joined))
    return unflatten_dict(flat, sep="/")


def _checked(
    values: np.ndarray, name: str, tensor: Tensor, whole: tuple[int, ...], folder: Path
) -> np.ndarray:
    shape = (whole[0] // len(tensor.names), *whole[1:])[:: -1 if tensor.transposed else 1]
    if values.shape != shape:
        raise JaxembError(
            f"{folder}: the tensor {name} has shape {values.shape}, and its config needs {shape}."
        )
    return values.T if tensor.transposed else values


def write_params(trained: Trained[Any], translation: Translation, folder: Path) -> None:
    flat, theirs = flatten_dict(trained.params, sep="/"), {}
    for tensor in translation.tensors(trained.config):
        if tensor.part in trained.params:
            parts = np.split(np.asarray(flat[tensor.path]), len(tensor.names))
            for name, part in zip(tensor.names, parts, strict=True):
                theirs[name] = np.ascontiguousarray(part.T if tensor.transposed else part)
    try:
        safetensors.numpy.save_file(theirs, folder / WEIGHTS, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
