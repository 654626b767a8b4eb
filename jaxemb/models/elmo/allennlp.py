"""A folder with options.json and HDF5 weights, as AllenNLP and bilm-tf read them."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.config import flag
from jaxemb.distributed.parallel import check_memory
from jaxemb.errors import JaxembError, UnableError, excerpt
from jaxemb.huggingface.settings import ConfigFile
from jaxemb.io.paths import check_inside, plain_or_compressed, visible_files
from jaxemb.io.reading import Decoding, read_lines
from jaxemb.io.writing import atomic_folder, write_json
from jaxemb.models.elmo.config import ELMoConfig, filters_text
from jaxemb.models.elmo.encoder import CHARACTERS
from jaxemb.models.elmo.model import DIRECTIONS, ELMo
from jaxemb.tokenizers.vocabulary import LINE_END_WORD, UNKNOWN_WORD, Vocabulary
from jaxemb.tokenizers.words import CASED, TOKENIZERS, WITH_TERMS, Tokenizer
from jaxemb.trained import Params, Trained

_OPTIONS, _WEIGHTS, _WORDS = "options.json", "weights.hdf5", "vocab.txt"
_HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
_THEIR_MARKERS = ("<S>", "</S>", "<UNK>")
_ALLENNLP_WORD_LENGTH = 50

# The options that are settings of ours under other names.
_SAME = {
    "lstm.dim": "cells",
    "lstm.n_layers": "layers",
    "lstm.use_skip_connections": "skip",
    "lstm.cell_clip": "cell_clip",
    "lstm.proj_clip": "projection_clip",
    "char_cnn.embedding.dim": "char_dim",
    "char_cnn.n_highway": "highways",
    "char_cnn.max_characters_per_token": "word_length",
    "char_cnn.activation": "activation",
}
_WIDTH, _FILTERS, _CHARACTERS = "lstm.projection_dim", "char_cnn.filters", "char_cnn.n_characters"
_TOKENIZER = "jaxemb.tokenizer"  # Other readers pass it over.
_TERMS = "terms"
_OFF_IF_ABSENT = {"skip": False, "cell_clip": 0, "projection_clip": 0, "highways": 0}
# These describe how the weights were trained, and change no vector.
_OF_TRAINING = {
    *("all_clip_norm_val", "all_clip_norm", "batch_size", "dropout", "learning_rate", "n_epochs"),
    *("n_negative_samples_batch", "n_tokens_vocab", "n_train_tokens", "sample_softmax"),
    *("clip_grad_norm", "lr_decay_steps", "unroll_steps"),
}
_ONLY = {"bidirectional": True, "share_embedding_softmax": False}

log = logging.getLogger(__name__)


class Dataset(NamedTuple):
    """One of the file's tensors, and our parameters that lie one above the other in it."""

    name: str
    paths: list[str]
    leading: tuple[int, ...] = ()  # Axes of length 1 that we do without.
    optional: bool = False  # bilm-tf leaves out a projection that keeps the width: the identity.


def read_folder(marks: list[Path], decoding: Decoding) -> Trained[ELMoConfig]:
    """`marks` are the folder's files of options."""
    folder = (options := _only(marks, "files of options")).parent
    files = [file for file in visible_files(folder, "*") if file.suffix in _HDF5_SUFFIXES]
    check_inside(folder, [options, *files, *folder.glob(f"{_WORDS}*")])
    config, tokenizer = read_options(options)
    # Stored embeddings are HDF5 files too.
    if not (weights := files if len(files) == 1 else list(filter(_holds_weights, files))):
        raise JaxembError(f"{folder} has {options.name}, but no .hdf5 file of ELMo's weights.")
    params = _read_params(_only(weights, "files of weights"), config, options.name)
    listed = plain_or_compressed(folder / _WORDS)
    lines = map(str.strip, read_lines(listed, decoding)) if listed else ()
    words = list(dict.fromkeys(word for word in lines if word and word not in _THEIR_MARKERS))
    return Trained(config, params, Vocabulary(tokenizer, words, np.zeros(len(words), np.int64)))


def write_folder(trained: Trained[ELMoConfig], path: Path, overwrite: bool) -> None:
    config, vocabulary = trained.config, trained.vocabulary
    settings = written_options(config, vocabulary.tokenizer)
    params = flatten_dict(trained.params, sep="/")
    markers = (UNKNOWN_WORD, LINE_END_WORD, *_THEIR_MARKERS)
    words = [word for word in vocabulary.words if word.split() == [word] and word not in markers]
    with atomic_folder(path, _OPTIONS, overwrite=overwrite) as folder:
        write_json(folder / _OPTIONS, settings)
        (folder / _WORDS).write_text("".join(f"{w}\n" for w in (*_THEIR_MARKERS, *words)), "utf-8")
        # Through Python's file, so that a full disk is an ordinary error.
        with (folder / _WEIGHTS).open("w+b") as stream, h5py.File(stream, "w") as file:
            for name, paths, leading, _ in _datasets(config):
                values = np.concatenate([params[part] for part in paths])
                file.create_dataset(name, data=values.reshape(*leading, *values.shape))
    # The format holds shapes that its first readers cannot.
    warn = functools.partial(log.warning, "jaxemb opens %s, but %s.", path)
    if config.word_length != _ALLENNLP_WORD_LENGTH:
        warn(f"AllenNLP needs --word-length {_ALLENNLP_WORD_LENGTH}")
    if not config.skip:
        warn("AllenNLP needs skip connections")
    if min(config.cells, sum(number for _, number in config.filter_shapes)) <= config.dim // 2:
        warn("bilm-tf needs more cells, and more filters, than half of --dim")


def check_has_softmax(trained: Trained[ELMoConfig]) -> None:
    if "softmax" not in trained.params:
        raise UnableError(
            "ELMo's weight files have no softmax, so they give no perplexity. Score the run itself."
        )


def read_options(path: Path) -> tuple[ELMoConfig, Tokenizer]:
    stored = ConfigFile(path)
    stored.values = dict(_flattened(stored.values))
    known = {*_SAME, _WIDTH, _FILTERS, _CHARACTERS, _TOKENIZER, *_OF_TRAINING, *_ONLY}
    if unknown := sorted(stored.values.keys() - known):
        raise JaxembError(
            f"{path} has the option {excerpt(unknown[0])}, which jaxemb cannot honour. "
            "Delete it if it concerns only training."
        )
    stored.require(_ONLY)
    # The count is 261 for training and 262 afterwards, with the same table for both.
    if (count := stored.get(_CHARACTERS, CHARACTERS)) not in (CHARACTERS, CHARACTERS + 1):
        raise stored.unsupported(_CHARACTERS, count, f"{CHARACTERS} or {CHARACTERS + 1}")
    names = _SAME | {_WIDTH: "dim", _FILTERS: "filters"}
    given = {ours: stored.values[n] for n, ours in names.items() if n in stored.values}
    values: dict[str, Any] = _OFF_IF_ABSENT | given
    if missing := [theirs for theirs, ours in names.items() if ours not in values]:
        raise JaxembError(f"{path} lacks the option {missing[0]}, which a character ELMo has.")
    filters = stored.get(_FILTERS, [[1, 32]])
    if not all(isinstance(pair, list) and list(map(type, pair)) == [int, int] for pair in filters):
        raise stored.unsupported(_FILTERS, filters, "pairs of a width and a number")
    values |= {"dim": 2 * stored.get(_WIDTH, 512), "filters": filters_text(filters)}
    try:
        config = ELMoConfig(**values)
    except JaxembError as error:
        said = str(error)
        for theirs, ours in names.items():  # It names our flags.
            said = said.replace(f"{flag(ours)} ", f"{'twice ' * (theirs == _WIDTH)}{theirs} ")
        raise JaxembError(f"{path} is unusable: {said}") from None
    return config, stored.choice(_TOKENIZER, CASED, TOKENIZERS | {_TERMS: WITH_TERMS})


def written_options(config: ELMoConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    if not config.reads_spellings or tokenizer.subwords:
        raise JaxembError(
            "--format elmo is for a model that reads whole words by their characters, and this one "
            f"was trained with {'subwords' if tokenizer.subwords else '--encoder words'}."
        )
    values = {theirs: getattr(config, ours) for theirs, ours in _SAME.items()}
    values |= {name: values[name] or None for name in values if name.endswith("_clip")}
    values |= {_WIDTH: config.dim // 2, _FILTERS: config.filter_shapes}
    name = _TERMS if tokenizer.compounds else tokenizer.name
    values |= {_CHARACTERS: CHARACTERS + 1, _TOKENIZER: name}
    return unflatten_dict(values, sep=".")


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted name. A null is as good as absent."""
    for key, value in values.items():
        if isinstance(value, dict) and prefix.count(".") < 2:
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _datasets(config: ELMoConfig) -> Iterator[Dataset]:
    yield Dataset("char_embed", ["tokens/characters"])
    for n in range(len(config.filter_shapes)):
        yield Dataset(f"CNN/W_cnn_{n}", [f"tokens/filter_{n}/kernel"], leading=(1,))
        yield Dataset(f"CNN/b_cnn_{n}", [f"tokens/filter_{n}/bias"])
    same = sum(number for _, number in config.filter_shapes) == config.dim // 2
    for letter, part in (("W", "kernel"), ("b", "bias")):
        for n in range(config.highways):
            yield Dataset(f"CNN_high_{n}/{letter}_carry", [f"tokens/gate_{n}/{part}"])
            yield Dataset(f"CNN_high_{n}/{letter}_transform", [f"tokens/transform_{n}/{part}"])
        yield Dataset(f"CNN_proj/{letter}_proj", [f"tokens/projection/{part}"], optional=same)
    same = config.cells == config.dim // 2
    for (number, direction), n in itertools.product(enumerate(DIRECTIONS), range(config.layers)):
        cell, ours = f"RNN_{number}/RNN/MultiRNNCell/Cell{n}/LSTMCell", f"{direction}_{n}"
        yield Dataset(f"{cell}/W_0", [f"{ours}/inputs", f"{ours}/recurrent"])
        yield Dataset(f"{cell}/B", [f"{ours}/bias"])
        yield Dataset(f"{cell}/W_P_0", [f"{ours}/projection"], optional=same)


def _read_params(path: Path, config: ELMoConfig, options_name: str) -> Params:
    tree = jax.eval_shape(ELMo.from_config(config, 1).initial_params, jax.random.key(0))
    check_memory(f"The model of {options_name}", shapes := flatten_dict(tree, sep="/"))
    params: dict[Any, np.ndarray] = {}
    misfit, unused = f"{path} does not fit {options_name}", dict[str, Any]()

    def note(name: str, item: Any) -> None:  # HDF5 can also point at other files.
        if isinstance(item, h5py.Dataset) and not (item.is_virtual or item.external):
            unused[name] = item

    with _opened(path) as file:
        file.visititems(note)
        for name, paths, leading, optional in _datasets(config):
            rows, *rest = shapes[paths[0]].shape
            shape = (*leading, rows * len(paths), *rest)
            if (tensor := unused.pop(name, None)) is None:
                if not optional:
                    raise JaxembError(f"{misfit}: the tensor {name} is missing.")
                tensor = np.eye(rows) if rest else np.zeros(rows)
            elif tensor.shape != shape or tensor.dtype.kind != "f":
                raise JaxembError(
                    f"{misfit}: the tensor {name} is {tensor.dtype} {tensor.shape}, and the "
                    f"options call for float32 {shape}."
                )
            elif not tensor.id.get_storage_size():  # It would read as zeros, of any size.
                raise JaxembError(f"{path}: the tensor {name} was never written.")
            if not np.isfinite(values := np.asarray(tensor[()], np.float32)).all():
                raise JaxembError(f"{path}: the tensor {name} has values that are not finite.")
            params |= zip(paths, np.split(values.reshape(-1, *rest), len(paths)), strict=True)
    if spare := [name for name in unused if name.startswith(("CNN", "RNN"))]:
        raise JaxembError(f"{misfit}: the options have no place for the tensor {spare[0]}.")
    return unflatten_dict(params, sep="/")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, RuntimeError, KeyError) as error:
        raise JaxembError(
            f"{path} is not a whole HDF5 file ({error}). Copy or download it again."
        ) from None


def _holds_weights(path: Path) -> bool:
    with _opened(path) as file:
        return "RNN_0" in list(file)


def _only(files: list[Path], what: str) -> Path:
    if len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise JaxembError(f"{files[0].parent} has several {what}: {names}. Keep one model in it.")
    return files[0]
