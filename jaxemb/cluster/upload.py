"""The folder that goes to every worker: the wheel, and the inputs that are on this machine.

An input keeps its whole path below that folder. A glob then matches what it matched here, and a
held-out file inside the corpus's folder is still known for what it is.
"""

import base64
import glob
import hashlib
import importlib.metadata
import io
import logging
import os
import re
import shlex
import sys
import tomllib
import zipfile
from collections.abc import Iterable
from pathlib import Path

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

log = logging.getLogger(__name__)


class Upload:
    """Each method takes an input's name here, and gives its name on a worker.

    Unless `strict`, one that is missing is only warned of.
    """

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self.files: dict[Path, Path] = {}
        self.hf_token: str | None = None  # It goes as a file, so that no command line has it.

    def corpus(self, name: str) -> str:
        if _is_elsewhere(name):
            return name
        try:
            if (source := open_source([Name(name)], Decoding())).prepared:
                return self.whole(name)
            self._add(source.files)
        except JaxembError as error:
            self._missing(str(error))
        path = local_path(name)
        return _on_worker(path if path.exists() else glob.escape(str(Path.cwd())) / path)

    def whole(self, name: str) -> str:
        """A file, or a folder with all that it holds."""
        if _is_elsewhere(name):
            return name
        if not (path := local_path(name)).exists():
            self._missing(f"No such file or folder: {path}.")
        self._add(_files_under(path))
        return _on_worker(path)

    def tokenizer(self, name: str) -> str:
        """A file is read with the merges and the settings beside it."""
        if not _is_elsewhere(name) and (path := local_path(name)).is_file():
            self._add(filter(Path.is_file, map(path.with_name, FILES)))
        return self.whole(name)

    def data_dir(self, name: str, data_sets: Iterable[tuple[str, str]]) -> str:
        """Only these go, each given with its usual split. A missing one is prepared here first."""
        for data_set, split in data_sets:
            if self._strict:
                tfds.find(data_set, name, split)
            if not buckets.is_url(name):
                self._add(_files_under(local_path(name) / data_set.split(":")[1]))
        return name if buckets.is_url(name) else _on_worker(local_path(name))

    def lay_out(self, folder: Path, package: bytes) -> None:
        """With links, which scp follows, so that a large corpus is not copied here first."""
        (root := folder / FOLDER).mkdir()
        (root / WHEEL).write_bytes(package)
        if self.hf_token:
            (root / TOKEN).touch(0o600)
            (root / TOKEN).write_text(self.hf_token)
        for place, file in self.files.items():
            link = root / "files" / place.relative_to("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)

    def _add(self, files: Iterable[Path]) -> None:
        for file in files:
            if not file.is_file() or "\n" in os.fspath(_absolute(file)):
                raise JaxembError(
                    f"scp cannot copy {os.fspath(file)!r}. It takes regular files, with no line "
                    "end in their names."
                )
            self.files[_absolute(file)] = file.resolve()

    def _missing(self, message: str) -> None:
        if self._strict:
            raise JaxembError(message)
        log.warning("%s", message)


def _is_elsewhere(name: str) -> bool:
    return bool(re.match("gs://|tfds:|hf:", name))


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


# It is written directly, since an installed copy has no pyproject.toml to build from.


WHEEL = f"jaxemb-{__version__}-py3-none-any.whl"

_PACKAGE = Path(__file__).parents[1]
_PACKED = ("[!.]*.py", "py.typed", "assets/[!.]*")
_WHEEL = ("Wheel-Version: 1.0", "Generator: jaxemb", "Root-Is-Purelib: true", "Tag: py3-none-any")
_SCRIPTS = ("[console_scripts]", "jaxemb = jaxemb.cli.main:program")


def build_wheel() -> bytes:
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


def installing(file: str, extra: str) -> list[str]:
    """Shell lines that make `venv`. uv fetches this machine's Python: TPU images have 3.10."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    packages = shlex.join([file, *_pins(extra)])
    return [
        "[ -x tools/bin/uv ] || python3 -m pip install --quiet --upgrade --target tools uv",
        f"tools/bin/uv venv --quiet --clear --python {python} venv",
        f"tools/bin/uv pip install --quiet --python venv --refresh-package jaxemb {packages}",
    ]


def _pins(extra: str) -> list[str]:
    """This machine's versions of what decides the numbers and the checkpoints' format."""
    return [
        f"{name}=={importlib.metadata.version(name.partition('[')[0]).partition('+')[0]}"
        for name in (f"jax[{extra}]", "flax", "optax", "orbax-checkpoint")
    ]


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
