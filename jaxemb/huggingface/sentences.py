"""The models of sentence-transformers: the modules after a transformer."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxemb.errors import JaxembError, excerpt
from jaxemb.huggingface.settings import CONFIG, MODULES, ConfigFile
from jaxemb.huggingface.tensors import WEIGHTS, open_tensors
from jaxemb.io.paths import check_inside
from jaxemb.io.reading import read_json
from jaxemb.io.writing import atomic_file, write_json
from jaxemb.tokenizers.files import SETTINGS as TOKENIZER_SETTINGS
from jaxemb.trained import Prompts, SentencePooling

SETTINGS, ABOUT = "sentence_bert_config.json", "config_sentence_transformers.json"
PATTERNS = (MODULES, SETTINGS, ABOUT, *(f"[0-9]*_*/*.{s}" for s in ("json", "safetensors", "txt")))
STATIC = "StaticEmbedding"

Step = Callable[[Any], Any]  # On vectors of NumPy's, or in training of JAX's.

# Each takes states and the position of the first. Those that older files flag are joined in order.
_POOLING_MODES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states, first: np.average(states, 0, 1 + first + np.arange(len(states))),
    "lasttoken": lambda states, _: states[-1],
}
_FLAG_ENDINGS = {"cls": "_token", "max": "_tokens", "mean": "_tokens", "weightedmean": "_tokens"}
_ACTIVATIONS: dict[str, Step] = {
    "torch.nn.modules.activation.Tanh": lambda vectors: vectors.__array_namespace__().tanh(vectors),
    "torch.nn.modules.linear.Identity": lambda vector: vector,
}
# The tokenizer's arguments that are followed, and those that change no vector.
_FOLLOWED = ("max_length", "truncation", "add_special_tokens")
_IDLE = {"padding", "pad_to_multiple_of", "return_tensors", "return_attention_mask", "verbose"}


def modules(folder: Path) -> list[tuple[str, Path]]:
    """The class and folder of each module, if this is a model of sentence-transformers."""
    if not (file := folder / MODULES).exists():
        return []
    try:
        found = [(m["type"].rpartition(".")[2], Path(m["path"])) for m in read_json(file)]
    except (TypeError, KeyError, AttributeError):
        raise JaxembError(f"{file} is not a list of modules with a type and a path.") from None
    kinds = [kind for kind, _ in found]
    is_pooled = kinds[:2] == ["Transformer", "Pooling"] and {*kinds[2:]} <= {"Dense", "Normalize"}
    if not is_pooled and kinds not in ([STATIC], [STATIC, "Normalize"]):
        raise JaxembError(
            f"{file} lists {excerpt(', '.join(kinds))}. jaxemb runs a Transformer, then Pooling, "
            f"then any of Dense and Normalize; or a {STATIC}, with or without Normalize."
        )
    if any(path.is_absolute() or ".." in path.parts for _, path in found):
        raise JaxembError(f"{file} names a folder outside the model's.")
    return [(kind, folder / path) for kind, path in found]


def check_links(folder: Path, patterns: Sequence[str]) -> None:
    """That no module's files lead out of the folder."""

    def check(inner: Path) -> None:
        check_inside(folder, [inner, *(file for name in patterns for file in inner.glob(name))])

    check(folder)  # Before its list of modules is read.
    for _, inner in modules(folder):
        check(inner)


def read_prompts(about: ConfigFile) -> Prompts:
    named: dict[str, Any] = about.get("prompts", {})
    if not all(isinstance(text, str | None) for text in named.values()):
        raise about.unsupported("prompts", named, "a text for each name")
    default = about.get("default_prompt_name", "")
    return Prompts({name: text or "" for name, text in named.items()}, default)


def read_pooling(folder: Path, *, dim: int, positions: int) -> SentencePooling:
    (_, transformer), (_, pooler), *after = found = modules(folder)
    about, stored = ConfigFile(folder / ABOUT, optional=True), ConfigFile(pooler / CONFIG)
    modes, kept = _pooling_modes(stored), slice(about.get("truncate_dim", 0) or None)
    steps = [_dense(path) if kind == "Dense" else _normalize for kind, path in after]

    def finish(joined: Any) -> Any:
        return functools.reduce(lambda vectors, step: step(vectors), steps, joined)[..., kept]

    def pool(states: Float[np.ndarray, "T D"], skipped: int) -> Float[np.ndarray, " E"]:
        skipped = min(skipped, len(states) - 1)
        return finish(
            np.hstack([_POOLING_MODES[mode](states[skipped:], skipped) for mode in modes])
        )

    try:
        width = len(pool(np.ones((1, dim), np.float32), 0))
    except ValueError:
        raise JaxembError(f"{folder}: a Dense module does not fit the one before it.") from None
    return SentencePooling(
        name="+".join(modes),
        dim=width,
        pool=pool,
        files=_own_files(folder, found),
        prompts=read_prompts(about),
        finish=finish,
        pools_prompt=stored.get("include_prompt", True),
        **_tokenizing(transformer, positions),
    )


def stored_pooling(folder: Path, config: Any) -> SentencePooling | None:
    """That of a run, if it has one."""
    if not modules(folder):
        return None
    return read_pooling(folder, dim=config.dim, positions=config.positions)


def tokenizer_settings(pooling: SentencePooling) -> dict[str, Any]:
    return {"model_max_length": pooling.max_tokens, "truncation_side": pooling.truncation_side}


def write_pooling(pooling: SentencePooling, folder: Path) -> None:
    """All that `read_pooling` needs. A tokenizer's settings that are there already stay."""
    if not (folder / TOKENIZER_SETTINGS).exists():
        write_json(folder / TOKENIZER_SETTINGS, tokenizer_settings(pooling))
    for name, content in pooling.files.items():
        with atomic_file(folder / name, overwrite=True) as file:
            file.write(content)


def mean_pooling(*, dim: int, positions: int) -> SentencePooling:
    """What makes a plain transformer a model there, in the layout that every version reads."""
    pooling = {"word_embedding_dimension": dim, "pooling_mode_mean_tokens": True}
    files = {
        MODULES: module_list(Transformer="", Pooling="1_Pooling"),
        SETTINGS: json.dumps({"max_seq_length": positions}).encode(),
        "1_Pooling/config.json": json.dumps(pooling).encode(),
    }
    return SentencePooling("mean", positions, dim, _POOLING_MODES["mean"], files)


def truncated(pooling: SentencePooling, dim: int) -> SentencePooling:
    """For an export whose vectors are to keep their first values alone."""
    about = json.loads(pooling.files.get(ABOUT, b"{}").decode("utf-8-sig")) | {"truncate_dim": dim}
    return pooling._replace(dim=dim, files={**pooling.files, ABOUT: json.dumps(about).encode()})


def module_list(**paths: str) -> bytes:
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    return json.dumps(listed, indent=2).encode()


def _tokenizing(transformer: Path, positions: int) -> dict[str, Any]:
    """The tokenizer's settings, then those that it is made with, then those of each call."""
    own, stored = (
        ConfigFile(transformer / n, optional=True) for n in (SETTINGS, TOKENIZER_SETTINGS)
    )
    if limit := own.get("max_seq_length", 0):
        stored.values["model_max_length"] = limit
    stored.values |= own.get("processor_kwargs", {}) or own.get("tokenizer_args", {})
    call = own.inner("processing_kwargs").inner("text")
    call.values |= own.inner("processing_kwargs").inner("common").values
    for key in call.values.keys() - _IDLE - {*_FOLLOWED}:
        raise own.unsupported("processing_kwargs", key, ", ".join(_FOLLOWED))
    longest = call.get("max_length", 0) or stored.get("model_max_length", 1e30)
    is_cut = call.values.get("truncation", True) not in (False, "do_not_truncate")
    sides = {"right": "right", "left": "left"}
    return {
        "max_tokens": int(min(longest, positions)) if is_cut else positions,
        "truncation_side": stored.choice("truncation_side", "right", sides),
        "framed": call.get("add_special_tokens", True),
    }


def _pooling_modes(stored: ConfigFile) -> list[str]:
    flags = {mode: f"pooling_mode_{mode}{_FLAG_ENDINGS.get(mode, '')}" for mode in _POOLING_MODES}
    flagged = [mode for mode, flag in flags.items() if stored.get(flag, False)]
    modes = stored.values.get("pooling_mode") or flagged or "mean"
    modes = list(map(str, modes if isinstance(modes, list) else [modes]))
    if set(modes) - _POOLING_MODES.keys():
        raise stored.unsupported("pooling_mode", modes, ", ".join(_POOLING_MODES))
    return list(dict.fromkeys(modes))


def _dense(folder: Path) -> Step:
    stored = ConfigFile(folder / CONFIG)
    stored.require({"module_input_name": "sentence_embedding", "use_residual": False})
    activation = stored.choice("activation_function", next(iter(_ACTIVATIONS)), _ACTIVATIONS)
    with open_tensors(folder) as readers:
        if "linear.weight" not in readers:
            raise JaxembError(f"{folder} lacks the tensor linear.weight.")
        weights = readers["linear.weight"]()
        bias = readers["linear.bias"]() if "linear.bias" in readers else 0
    return lambda vector: activation(_plus(vector @ weights.T, bias))


def _plus(vectors: Any, bias: Any) -> Any:
    return vectors + np.broadcast_to(bias, vectors.shape)


def _normalize(vectors: Any) -> Any:
    return vectors / (vectors**2).sum(axis=-1, keepdims=True).clip(1e-24) ** 0.5


def _own_files(folder: Path, found: list[tuple[str, Path]]) -> dict[str, bytes]:
    """What an export adds, for sentence-transformers to load it as it does the original."""
    (_, transformer), *after = found
    files = [folder / ABOUT, *(path / name for _, path in after for name in (CONFIG, WEIGHTS))]
    kept = {file.relative_to(folder).as_posix(): file for file in files}
    kept[SETTINGS] = transformer / SETTINGS
    listed = read_json(folder / MODULES)
    listed[0]["path"] = ""  # Some older models keep the transformer in a folder of its own.
    contents = {name: file.read_bytes() for name, file in kept.items() if file.exists()}
    return contents | {MODULES: json.dumps(listed, indent=2).encode()}
