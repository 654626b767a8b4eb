"""How each worker's run ended, kept beside it on the bucket for when the slice has gone."""

import json
import sys
from pathlib import Path
from typing import Any

from jaxemb.io import gcs
from jaxemb.runs.bucket import LAUNCH_NOTES

LOG_LINES = 100


def read(out: str) -> list[dict[str, Any]]:
    """The fields of a Worker, for each."""
    files = gcs.listing(f"{out}/{LAUNCH_NOTES}/")[0]
    files = [file for file in files if file.name.endswith(".json")]
    return [json.loads(stored) for file in files if (stored := gcs.read(file.url))]


def clear(out: str) -> None:
    for file in gcs.listing(f"{out}/{LAUNCH_NOTES}/")[0]:
        gcs.delete(file.url)


def write(out: str, ours: Path, host: str) -> None:
    """On a worker, whose folder `ours` is."""

    def text(name: str) -> str:
        return (ours / name).read_text(errors="backslashreplace").strip()

    fields: dict[str, Any] = {name: text(name) for name in ("run", "status", "replaces", "result")}
    fields |= {"host": host, "log": text("log").splitlines()[-LOG_LINES:]}
    fields["asked_to_stop"] = (ours / "stopped").exists() and fields["status"] != "0"
    gcs.write(f"{out}/{LAUNCH_NOTES}/{host}.json", json.dumps(fields).encode())


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
