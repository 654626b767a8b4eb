"""The folder that goes to every worker: a wheel of this code, and this machine's inputs.

An input keeps its whole path below that folder. A glob then matches what it matched here, and a
held-out file inside the corpus's folder is still known for what it is.
"""

import base64
import contextlib
import glob
import hashlib
import importlib.metadata
import io
import logging
import os
import shlex
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from jaxemb import models
from jaxemb.cluster.config import Experiment
from jaxemb.config import is_tokenizer_file
from jaxemb.data import tfds
from jaxemb.data.sources import open_source
from jaxemb.errors import JaxembError
from jaxemb.io import buckets
from jaxemb.io.paths import Name, local_path
from jaxemb.io.reading import Decoding
from jaxemb.tokenizers.files import FILES
from jaxemb.version import __version__

HOME = "jaxemb-launch"  # Ours, in a worker's home folder.
PYTHON = f"{HOME}/venv/bin/python"
FOLDER, TOKEN = "upload", "hf-token"
WHEEL = f"jaxemb-{__version__}-py3-none-any.whl"

_ELSEWHERE = ("gs://", "tfds:", "hf:")
_PACKAGE = Path(__file__).parents[1]
_PACKED = ("[!.]*.py", "py.typed", "assets/[!.]*")
_WHEEL = ("Wheel-Version: 1.0", "Generator: jaxemb", "Root-Is-Purelib: true", "Tag: py3-none-any")
_SCRIPTS = ("[console_scripts]", "jaxemb = jaxemb.cli.main:program")

log = logging.getLogger(__name__)


class Upload:
    """Unless it `is_sent`, only the names matter, and a missing input is only warned of."""

    def __init__(self, *, is_sent: bool) -> None:
        self._is_sent, self._wheel = is_sent, b""
        self.files: dict[Path, Path] = {}
        self.hf_token: str | None = None

    def gather(self, experiment: Experiment) -> Experiment:
        """Adds all that the experiment needs, and names its inputs as a worker will find them."""
        model, tuning, options = experiment.model, experiment.is_finetuning, experiment.options
        if options.action == "start" and not tuning and model not in models.BUILT_IN:
            raise JaxembError(
                f"The workers get jaxemb alone, and {model} is another package's model. "
                "Install both on the machines, and run `jaxemb train` there."
            )
        if self._is_sent:
            self._wheel = build_wheel()  # Once, so that later edits do not get into a watched run.
            self.hf_token = _hf_token() if options.send_hf_token else None
        add, settings = self._whole if tuning else self._corpus, dict(experiment.settings)
        inputs = {key: list(map(add, names)) for key, names in experiment.inputs.items()}
        if settings.get("init"):
            settings["init"] = self._whole(settings["init"])
        if is_tokenizer_file(settings.get("tokenizer", "words")):
            settings["tokenizer"] = self._tokenizer(settings["tokenizer"])
        if any(tfds.is_name(name) for names in inputs.values() for name in names):
            settings["data_dir"] = self._data_sets(inputs, settings.get("data_dir"))
        model = self._whole(model) if tuning else model
        return experiment._replace(model=model, inputs=inputs, settings=settings)

    @contextlib.contextmanager
    def laid_out(self, *, with_token: bool) -> Iterator[Path]:
        """FOLDER's parent. It has links, so that a large corpus is not copied here first."""
        with tempfile.TemporaryDirectory(prefix="jaxemb-") as folder:
            (root := Path(folder, FOLDER)).mkdir()
            (root / WHEEL).write_bytes(self._wheel)
            if with_token and self.hf_token:  # As a file, so that no command line has it.
                (root / TOKEN).touch(0o600)
                (root / TOKEN).write_text(self.hf_token)
            for place, file in self.files.items() if self._is_sent else ():
                link = root / "files" / place.relative_to("/")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
            yield Path(folder)

    def _corpus(self, name: str) -> str:
        if name.startswith(_ELSEWHERE):
            return name
        try:
            if (source := open_source([Name(name)], Decoding())).prepared:
                return self._whole(name)
            self._add(source.files)
        except JaxembError as error:
            self._missing(str(error))
        path = local_path(name)
        return _on_worker(path if path.exists() else glob.escape(str(Path.cwd())) / path)

    def _whole(self, name: str) -> str:
        """A file, or a folder with all that it holds."""
        if name.startswith(_ELSEWHERE):
            return name
        if not (path := local_path(name)).exists():
            self._missing(f"No such file or folder: {path}.")
        self._add(_files_under(path))
        return _on_worker(path)

    def _tokenizer(self, name: str) -> str:
        """A file is read with the merges and the settings beside it."""
        if not name.startswith(_ELSEWHERE) and (path := local_path(name)).is_file():
            self._add(filter(Path.is_file, map(path.with_name, FILES)))
        return self._whole(name)

    def _data_sets(self, inputs: Mapping[str, list[str]], folder: str | None) -> str:
        """Of TFDS's folder, only those that are named. A missing one is prepared here first."""
        folder = folder or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
        for key, names in inputs.items():
            split = tfds.TRAINING if key in ("corpus", "train") else tfds.HELD_OUT
            for name in filter(tfds.is_name, names):
                if self._is_sent:
                    tfds.find(name, folder, split)
                if not buckets.is_url(folder):
                    self._add(_files_under(local_path(folder) / name.split(":")[1]))
        return folder if buckets.is_url(folder) else _on_worker(local_path(folder))

    def _add(self, files: Iterable[Path]) -> None:
        for file in files:
            if not file.is_file() or "\n" in os.fspath(_absolute(file)):
                raise JaxembError(
                    f"scp cannot copy {os.fspath(file)!r}. It takes regular files, with no line "
                    "end in their names."
                )
            self.files[_absolute(file)] = file.resolve()

    def _missing(self, message: str) -> None:
        if self._is_sent:
            raise JaxembError(message)
        log.warning("%s", message)


def installing(extra: str) -> list[str]:
    """Shell lines that make `venv`. uv fetches this machine's Python: TPU images have 3.10."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    pins = [  # This machine's versions of what decides the numbers and the checkpoints' format.
        f"{name}=={importlib.metadata.version(name.partition('[')[0]).partition('+')[0]}"
        for name in (f"jax[{extra}]", "flax", "optax", "orbax-checkpoint")
    ]
    packages = shlex.join([f"{FOLDER}/{WHEEL}", *pins])
    return [
        "[ -x tools/bin/uv ] || python3 -m pip install --quiet --upgrade --target tools uv",
        f"tools/bin/uv venv --quiet --clear --python {python} venv",
        f"tools/bin/uv pip install --quiet --python venv --refresh-package jaxemb {packages}",
    ]


def build_wheel() -> bytes:
    """It is written directly, since an installed copy has no pyproject.toml to build from."""
    paths = sorted(path for pattern in _PACKED for path in _PACKAGE.rglob(pattern))
    files = {f"jaxemb/{path.relative_to(_PACKAGE).as_posix()}": path.read_bytes() for path in paths}
    metadata = ["Metadata-Version: 2.1", "Name: jaxemb", f"Version: {__version__}"]
    metadata += [f"Requires-Dist: {line}" for line in _requirements()]
    info = f"jaxemb-{__version__}.dist-info"
    for name, lines in (("METADATA", metadata), ("WHEEL", _WHEEL), ("entry_points.txt", _SCRIPTS)):
        files[f"{info}/{name}"] = "\n".join([*lines, ""]).encode()
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def _requirements() -> list[str]:
    """A checkout's own list comes first, since an editable install's goes stale."""
    project, listed = _PACKAGE.with_name("pyproject.toml"), _PACKAGE.with_name("requirements.txt")
    about = tomllib.loads(project.read_text("utf-8")) if project.is_file() else {}
    if about.get("project", {}).get("name") == "jaxemb":
        lines = (line.partition("#")[0].strip() for line in listed.read_text("utf-8").splitlines())
        return list(filter(None, lines))
    return [line for line in importlib.metadata.requires("jaxemb") or () if "extra ==" not in line]


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _hf_token() -> str:
    import huggingface_hub

    if not (token := huggingface_hub.get_token()):
        raise JaxembError("--send-hf-token found no token. Set HF_TOKEN, or run `hf auth login`.")
    return token


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
    return [file for child in children for file in _files_under(child)]


def _absolute(path: Path) -> Path:
    """Without `..`, and with links left as they are named."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _on_worker(path: Path) -> str:
    return f"{HOME}/{FOLDER}/files{_absolute(path)}"
