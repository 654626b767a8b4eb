"""The report: one HTML file, whose script draws everything from the JSON that it holds."""

import base64
import hashlib
import importlib.resources
import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.io.writing import atomic_file, check_free


def check_writable(path: Path, *, overwrite: bool) -> None:
    check_free(path, overwrite=overwrite)
    if path.suffix.lower() not in (".html", ".htm"):
        raise JaxembError(f"--report writes HTML, so end its name in .html, unlike {path.name}.")


def write_report(data: Mapping[str, Any], path: Path, *, overwrite: bool) -> None:
    """The script only ever sets text, and the page's policy lets nothing else run or load."""
    style = _part("report.css")
    script = "\n".join(_part(f"{name}.js") for name in ("elements", "scores", "words", "contexts"))
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}"
    held = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    page = string.Template(_part("report.html")).substitute(
        policy=policy, style=style, script=script, data=held.replace("<", "\\u003c")
    )
    with atomic_file(path, overwrite=overwrite) as file:
        file.write(page.encode(errors="backslashreplace"))  # A file's name may hold surrogates.


def _part(name: str) -> str:
    return (importlib.resources.files(__package__) / "assets" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
