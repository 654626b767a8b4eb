"""Requests to Cloud Storage. Each outlasts an outage, and none takes a refusal for an absence.

gcsfs's own `isdir` and `glob` pass over a 403, so everything here rests on plain listings.
"""

import asyncio
import contextlib
import functools
import logging
import os
import random
import re
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from jaxemb.batching import map_ahead
from jaxemb.errors import JaxembError, TransientError, gist
from jaxemb.io.paths import PathLike

PREFIX = "gs://"
SECONDS_OF_PATIENCE = 900.0
LONGEST_PAUSE = 30.0
PROBE = ".probe"
ABSENT = "0"  # The generation of an object that does not exist.

_RETRIED = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600)}
_QUIET_TRIES = 4
_BLOCK = 1 << 24

log = logging.getLogger(__name__)


class Object(NamedTuple):
    url: str
    size: int
    mtime: int
    generation: str = ABSENT
    is_encoded: bool = False  # As by `gsutil cp -Z`. Such an object has no ranges.

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def checked(url: PathLike) -> str:
    """Without doubled or final slashes."""
    url = os.fspath(url)
    if not re.fullmatch(r"gs://[a-z0-9][\w.-]*(/.*)?", url) or "/../" in url + "/":
        raise JaxembError(f"{url} is not of the form gs://BUCKET/PATH.")
    return PREFIX + "/".join(PurePosixPath(url.removeprefix(PREFIX)).parts)


def as_path(url: PathLike) -> Any:
    """An `epath.Path`, for Orbax and TFDS, whose requests are then as patient as ours."""
    from etils import epath

    _configure()
    return epath.Path(checked(url))


def listing(prefix: str, *, deep: bool = False) -> tuple[list[Object], list[str]]:
    """The objects whose URLs start so. Unless `deep`, those below a further slash are folders."""
    bucket, start = _parts(prefix)
    query = {"prefix": start} | ({} if deep else {"delimiter": "/"})
    objects, folders = [], []
    while True:
        with _reporting_errors(prefix.rstrip("/")):
            page = _client().call("GET", "b/{}/o", bucket, json_out=True, **query)
        folders += [f"{PREFIX}{bucket}/{name[:-1]}" for name in page.get("prefixes", ())]
        for item in page.get("items", ()):
            if not item["name"].endswith("/"):  # The console marks a folder so.
                url, changed = f"{PREFIX}{bucket}/{item['name']}", item["updated"]
                mtime = int(datetime.fromisoformat(changed).timestamp())
                more = str(item["generation"]), item.get("contentEncoding") == "gzip"
                objects.append(Object(url, int(item["size"]), mtime, *more))
        if "nextPageToken" not in page:
            return objects, folders
        query["pageToken"] = page["nextPageToken"]


def find(url: str) -> Object | None:
    return next((one for one in listing(url)[0] if one.url == url), None)


def objects_at(url: str) -> list[Object]:
    """Itself if it is an object, and otherwise those at any depth below it."""
    return [one] if (one := find(url)) else listing(f"{url}/", deep=True)[0]


def read(url: str) -> bytes | None:
    """None if it does not exist."""
    with _reporting_errors(url), contextlib.suppress(FileNotFoundError):
        return _client().call("GET", "b/{}/o/{}", *_parts(url), alt="media")[1]
    return None


def read_ranges(file: Object, ranges: Iterable[range], threads: int) -> Iterator[bytes]:
    """They are of this very object, even if another has taken its name."""

    def get(wanted: range) -> bytes:
        is_whole = len(wanted) >= file.size
        headers = {} if is_whole else {"Range": f"bytes={wanted.start}-{wanted.stop - 1}"}
        query = {"alt": "media", "generation": file.generation, "headers": headers}
        with _reporting_errors(file.url):
            return _client().call("GET", "b/{}/o/{}", *_parts(file.url), **query)[1]

    return map_ahead(get, ranges, threads)


def blocks_of(file: Object) -> Iterator[bytes]:
    size = file.size if file.is_encoded else _BLOCK
    return read_ranges(file, (range(n, n + size) for n in range(0, file.size, size)), threads=4)


def write(url: str, data: bytes, if_generation: str | None = None) -> str | None:
    """Its new generation, or None if it did not have that one."""
    client, (bucket, name) = _client(), _parts(url)
    address = f"{client.base.removesuffix('storage/v1/')}upload/storage/v1/b/{bucket}/o"
    query = {"uploadType": "media", "name": name, "ifGenerationMatch": if_generation}
    with _reporting_errors(url), contextlib.suppress(FileExistsError):
        return str(client.call("POST", address, data=data, json_out=True, **query)["generation"])
    return None


def delete(url: str, if_generation: str | None = None) -> None:
    with _reporting_errors(url), contextlib.suppress(FileNotFoundError, FileExistsError):
        _client().call("DELETE", "b/{}/o/{}", *_parts(url), ifGenerationMatch=if_generation)


def copy(url: str, target: str) -> None:
    """Nothing passes through this machine."""
    with _reporting_errors(url):
        _client().cp_file(url, target)


def upload(file: Path, url: str) -> None:
    with _reporting_errors(url):
        _client().put_file(os.fspath(file), url)


def check_writable(folder: str) -> None:
    write(probe := f"{folder}/{PROBE}", b"jaxemb")
    delete(probe)


@contextlib.contextmanager
def _reporting_errors(url: object) -> Iterator[None]:
    try:
        yield
    except JaxembError:
        raise
    except Exception as error:  # gcsfs, aiohttp and google-auth each have their own kinds.
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else str(error)
        if type(error).__name__ == "TransportError":  # google-auth's, on the way to a token.
            raise TransientError(f"Cannot reach {url}: {gist(cause)}.") from None
        raise JaxembError(
            f"Cannot use {url}: {' '.join(cause.split()).rstrip('.')}. Check the name, and that "
            "`gcloud auth application-default login` or the machine's account gives access."
        ) from None


def _parts(url: str) -> tuple[str, str]:
    bucket, _, name = url.removeprefix(PREFIX).partition("/")
    return bucket, name


@functools.cache
def _client() -> Any:
    _configure()
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem()


def _configure() -> None:
    import fsspec.config

    # Either would bring in a client that the settings below do not reach.
    os.environ.setdefault("EPATH_USE_TF", "false")
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    settings = fsspec.config.conf.setdefault("gcs", {})
    settings.setdefault("use_listings_cache", False)  # Other processes write there too.
    settings.setdefault("session_kwargs", {}).setdefault("middlewares", (_with_backoff,))
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs each error that it raises.


async def _with_backoff(request: Any, send: Any) -> Any:
    """aiohttp's middleware. gcsfs alone gives up after 35 seconds."""
    import aiohttp

    deadline, tries = time.monotonic() + SECONDS_OF_PATIENCE, 0
    while True:
        try:
            await (response := await send(request)).read()
            if response.status not in _RETRIED:
                return response
            cause = f"status {response.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = gist(error) or type(error).__name__
        outage = f"Cloud Storage is unavailable ({cause})."
        if time.monotonic() > deadline:
            raise TransientError(f"{outage} The same command resumes.")
        if (tries := tries + 1) == _QUIET_TRIES:
            log.warning("%s Trying for %.0f minutes.", outage, SECONDS_OF_PATIENCE / 60)
        await asyncio.sleep(min(2 ** min(tries, 9), LONGEST_PAUSE) * random.uniform(0.5, 1))
