"""A model's form in transformers, and its weights in safetensors files under the names there.

Importing this needs no JAX.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from jaxemb.errors import JaxembError
from jaxemb.huggingface.settings import ConfigFile
from jaxemb.io.paths import check_inside
from jaxemb.io.reading import identify
from jaxemb.task import Task
from jaxemb.trained import Params

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PATTERNS = (WEIGHTS, INDEX, "model-*.safetensors")

# transformers' names, and ours. Of equal ones the first is written.
ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu-tanh"),
    **{"relu": "relu", "silu": "silu", "swish": "silu"},
}


class Tensor(NamedTuple):
    """One of our parameters, as the tensors of transformers that are joined to make it."""

    path: str
    names: Sequence[str]
    alias: str = ""  # A tied tensor may have been saved under its other name.
    transposed: bool = False

    @property
    def part(self) -> str:
        return self.path.partition("/")[0]


class Translation(NamedTuple):
    """A model in transformers' terms. Files may lack the `prefix`, and the `optional` parts."""

    read_config: Callable[[ConfigFile], Any]
    write_config: Callable[[Any], dict[str, Any]]  # Of a `Trained`.
    tensors: Callable[[Any, Task | None], Iterable[Tensor]]  # Given a task, with those of its head.
    head_class: Callable[[Any, Task, str], str]  # Its name, given a config and the usual ending.
    prefix: str | tuple[str, ...]
    optional: tuple[str, ...] = ()
    for_head_class: Callable[[Any], Any] = lambda trained: trained  # As that class needs it.
    for_export: Callable[[Any], Any] = lambda trained: trained
    takes_segments: Callable[[Any], bool] = lambda config: False  # From its tokenizer.
    tokenizer_class: Callable[[Any], str] = lambda config: ""  # Where the files name none.


def layer(path: str, *names: str, transposed: bool = False) -> Iterator[Tensor]:
    """The weights and bias of a linear layer, or the scale and bias of a layer norm."""
    weights = "scale" if path.endswith("norm") else "weights"
    yield Tensor(f"{path}/{weights}", [f"{name}.weight" for name in names], transposed=transposed)
    yield Tensor(f"{path}/bias", [f"{name}.bias" for name in names])


def their_activation(ours: str, names: Mapping[str, str] = ACTIVATIONS) -> str:
    return next(theirs for theirs, meaning in names.items() if meaning == ours)


def read_params(
    folder: Path, translation: Translation, tensors: list[Tensor], shapes: Params
) -> Params:
    """Fills `shapes`, on the device. A head or optional part that the files lack is left out."""
    import jax
    from flax.traverse_util import flatten_dict, unflatten_dict

    def plain(name: str) -> str:
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight")  # As in the first BERTs.
        name = name.replace("LayerNorm.beta", "LayerNorm.bias")
        return name.partition(".")[2] if name.startswith(translation.prefix) else name

    def read(tensor: Tensor, name: str) -> np.ndarray:
        if not (reader := readers.get(plain(name)) or readers.get(tensor.alias)):
            raise JaxembError(f"{folder} lacks the tensor {name}, which its config needs.")
        rows, *rest = wanted[tensor.path].shape
        shape = (rows // len(tensor.names), *rest)[:: -1 if tensor.transposed else 1]
        if (values := reader()).shape != shape:
            raise JaxembError(
                f"{folder}: the tensor {name} has shape {values.shape}, and its config needs "
                f"{shape}."
            )
        return values.T if tensor.transposed else values

    wanted, flat = flatten_dict(shapes, sep="/"), {}
    with open_tensors(folder) as stored:
        readers = {plain(name): reader for name, reader in stored.items()}
        present = {tensor.part for tensor in tensors if plain(tensor.names[0]) in readers}
        for tensor in tensors:
            if tensor.part in present or tensor.part not in ("head", *translation.optional):
                parts = [read(tensor, name) for name in tensor.names]
                joined = np.concatenate(parts) if parts[1:] else parts[0]
                flat[tensor.path] = jax.device_put(np.ascontiguousarray(joined))
    return unflatten_dict(flat, sep="/")


def write_params(params: Params, tensors: Iterable[Tensor], folder: Path) -> None:
    from flax.traverse_util import flatten_dict

    flat, theirs = flatten_dict(params, sep="/"), {}
    for tensor in (tensor for tensor in tensors if tensor.part in params):
        parts = np.split(np.asarray(flat[tensor.path]), len(tensor.names))
        for name, part in zip(tensor.names, parts, strict=True):
            theirs[name] = np.ascontiguousarray(part.T if tensor.transposed else part)
    try:
        safetensors.numpy.save_file(theirs, folder / WEIGHTS, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


@contextlib.contextmanager
def open_tensors(
    folder: Path, *, integers: bool = False
) -> Iterator[dict[str, Callable[[], np.ndarray]]]:
    """A function for each tensor in the folder, which reads it as float32."""
    with contextlib.ExitStack() as stack:
        readers: dict[str, Any] = {}
        for path in _files(folder):
            try:
                file = stack.enter_context(safetensors.safe_open(path, "numpy"))
            except (safetensors.SafetensorError, OSError) as error:
                raise _unreadable(path, error) from None
            for name in file.keys():  # noqa: SIM118
                readers[name] = functools.partial(_read, file, name, path, integers)
        yield readers


def _files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise JaxembError(
            f"{folder} has no {WEIGHTS}. A pytorch_model.bin is a pickle, which can run code and "
            "is never opened: load it in transformers, and call save_pretrained()."
        )
    shards: dict[str, Any] = ConfigFile(folder / INDEX).get("weight_map", {})
    files = [folder / name for name in sorted({Path(str(name)).name for name in shards.values()})]
    check_inside(folder, files)
    return files


def _unreadable(path: Path, error: Exception) -> JaxembError:
    what = f"missing or damaged ({error}). Copy or download it again"
    with contextlib.suppress(OSError), path.open("rb") as file:
        what = identify(file.read(512)) or what
    return JaxembError(f"{path} is {what}.")


def _read(file: Any, name: str, path: Path, integers: bool) -> np.ndarray:
    if (dtype := file.get_slice(name).get_dtype()) == "BF16":
        import jax  # noqa: F401 (It gives NumPy that type.)
    elif dtype not in ("F64", "F32", "F16") and not (integers and dtype[0] in "IU"):
        raise JaxembError(f"{path}: {name} has type {dtype}. Quantised models are not read.")
    values = file.get_tensor(name).astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise JaxembError(f"{path}: {name} holds values that are not finite.")
    return values
