"""The Hugging Face Hub: models as `hf:NAME`, and data as `hf://datasets/OWNER/NAME/PATH`."""

import contextlib
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxemb.errors import JaxembError, TransientError, gist
from jaxemb.io.gcs import Object

PREFIX, DATA_PREFIX = "hf:", "hf://"

_URL = re.compile(r"(hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?)(?:/(.*))?")


def fetch(name: str, patterns: Sequence[str], *, with_token: bool = True) -> Path:
    """The cached folder of `hf:NAME` or `hf:NAME@REVISION`, with the files that match."""
    from huggingface_hub import snapshot_download, utils

    class Bar(utils.tqdm):
        """Shown only on a terminal, and not for files that are there already."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": None, "delay": 1, "leave": False})

    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    access: dict[str, Any] = {"revision": revision or None, "token": None if with_token else False}
    with _reporting_errors(name):
        folder = snapshot_download(repository, allow_patterns=[*patterns], tqdm_class=Bar, **access)
    return Path(folder)


def listing(prefix: str) -> tuple[list[Object], list[str]]:
    """As for a bucket. The Hub lists no times, so a file's hash stands for one."""
    import huggingface_hub as hub

    root, name, revision, folder = _parts(prefix.rpartition("/")[0])
    with _reporting_errors(prefix.rstrip("/")):
        found = hub.list_repo_tree(name, folder or None, repo_type="dataset", revision=revision)
        entries = {url: one for one in found if (url := f"{root}/{one.path}").startswith(prefix)}
    files = {url: one for url, one in entries.items() if isinstance(one, hub.hf_api.RepoFile)}
    objects = [Object(url, f.size, zlib.crc32(f.blob_id.encode()) >> 1) for url, f in files.items()]
    return objects, [url for url in entries if url not in files]


def download(url: str, local: Path) -> None:
    """`local` ends with the file's path in its data set."""
    import huggingface_hub as hub

    _, name, revision, path = _parts(url)
    with _reporting_errors(url):
        root = local.parents[path.count("/")]
        hub.hf_hub_download(name, path, repo_type="dataset", revision=revision, local_dir=root)


def check_public(url: str) -> None:
    """That it can be read without a token."""
    import huggingface_hub as hub

    with _reporting_errors(url):
        hub.auth_check(_parts(url)[1], repo_type="dataset", token=False)


@contextlib.contextmanager
def _reporting_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    logging.getLogger("httpx").setLevel(logging.WARNING)  # It would log each request.
    try:
        yield
    except errors.HFValidationError:
        example = "google-bert/bert-base-uncased"
        raise JaxembError(f"{name} is no name on the Hugging Face Hub, as {example} is.") from None
    except errors.RevisionNotFoundError:
        raise JaxembError(f"{name} names a revision that does not exist.") from None
    except Exception as error:  # The library lets those of its HTTP client through.
        cause = error.__cause__ or error
        answer = getattr(error, "response", getattr(cause, "response", None))
        if getattr(answer, "status_code", 0) in (401, 403, 404):
            raise JaxembError(
                f"{name} was not found. Check the name, and if it is private or gated, set "
                "HF_TOKEN. `launch` passes that on with --send-hf-token."
            ) from None
        raise TransientError(
            f"{name} could not be downloaded ({gist(cause)}). Check the connection, or give a copy "
            "on this machine."
        ) from None


def _parts(url: str) -> tuple[str, str, str | None, str]:
    """The data set's own URL, its name, any revision, and the path within it."""
    if not (parts := _URL.fullmatch(url)) or "/../" in url + "/":
        raise JaxembError(f"{url} is not of the form hf://datasets/OWNER/NAME/PATH.")
    return parts[1], parts[2], parts[3], parts[4] or ""
