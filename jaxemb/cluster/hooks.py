"""What runs around training on a launched machine: `python -m jaxemb.cluster.hooks HOOK OUT ...`.

What has to outlast the machine is kept beside the run, on its bucket.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from jaxemb.errors import TRANSIENT, USER_ERROR, JaxembError, TransientError
from jaxemb.io import buckets, gcs
from jaxemb.io.paths import local_path
from jaxemb.runs.bucket import LAUNCH_NOTES
from jaxemb.runs.directory import REPLACED

LOG_LINES = 100  # All that any launcher keeps of a log.
MARK = "jaxemb-mark="

_FINISHED = "-finished"
_FAILED = 1


def main(hook: str, out: str, *words: str) -> int:
    before, after = {"mark": mark, "overwrite": overwrite}, {"ended": ended, "crashed": crashed}
    hooks: dict[str, Any] = before | after
    try:
        return hooks[hook](out, *words) or 0
    except JaxembError as error:
        if hook in after:  # It must pass neither for the run's own error, nor for its status.
            print(f"jaxemb: warning: {error}", file=sys.stderr)
            return _FAILED
        print(f"jaxemb: error: {error}", file=sys.stderr)
        return TRANSIENT if isinstance(error, TransientError) else USER_ERROR


def mark(out: str) -> None:
    """Prints which run this machine sees there."""
    found = mark_of(out)
    if buckets.is_url(out):  # Later, a worker that cannot write there could tell nobody.
        gcs.check_writable(gcs.checked(out))
    print(f"{MARK}{found}")


def overwrite(out: str, replaces: str, command: str, *words: str) -> None:
    """Becomes the command, with --overwrite only while `out` has the run that launch found.

    At every start, that flag would train a finished run again. At the first alone, it would be
    lost if that start died before it had replaced anything.
    """
    # Replacing a run removes its result first. One that has gained a result is our own work.
    flags = ["--overwrite"] * (replaces in (now := mark_of(out), now + _FINISHED))
    os.execv(sys.executable, [sys.executable, "-m", "jaxemb", command, *flags, *words])


def ended(out: str, folder: str, host: str) -> None:
    """Stores the fields of a TPU's Worker, from its `folder`, for when the slice has gone."""

    def text(name: str) -> str:
        return Path(folder, name).read_text(errors="backslashreplace").strip()

    fields: dict[str, Any] = {name: text(name) for name in ("run", "status", "replaces", "result")}
    fields |= {"host": host, "log": text("log").splitlines()[-LOG_LINES:]}
    fields["asked_to_stop"] = Path(folder, "stopped").exists() and fields["status"] != "0"
    gcs.write(f"{_notes(out)}{host}.json", json.dumps(fields).encode())


def crashed(out: str, restarts: str, job: str, began: str) -> int:
    """Counts the crash of the start that `began` then. Gives TRANSIENT if `job` may start again.

    SkyPilot either restarts every failure so many times, a user's error too, or restarts the
    statuses that it is given without end. So the count is ours.
    """
    file = f"{_notes(out)}crashes"
    noted = json.loads(gcs.read(file) or "{}")
    if noted.get("job") != job:
        noted = {"job": job, "count": 0, "time": 0}
    if noted["time"] < float(began):  # Otherwise another host has noted this crash.
        noted |= {"count": noted["count"] + 1, "time": time.time()}
        gcs.write(file, json.dumps(noted).encode())
    return TRANSIENT if noted["count"] <= int(restarts) else _FAILED


def mark_of(out: str) -> str:
    """Which run is there, and whether it has finished. Empty for none."""

    def read(name: str) -> bytes | None:
        if buckets.is_url(out):
            return gcs.read(f"{gcs.checked(out)}/{name}")
        return file.read_bytes() if (file := local_path(out) / name).is_file() else None

    # The replacement of an earlier run may have come to nothing.
    folder = f"{REPLACED}/" if read(f"{REPLACED}/run.json") else ""
    record = read(f"{folder}run.json") or b""
    try:
        run = json.loads(record)["id"]
    except (ValueError, LookupError, TypeError):  # Training says what is wrong with it.
        return ""
    return f"{run}{_FINISHED * bool(read(f'{folder}result.json'))}"


def read_endings(out: str) -> list[dict[str, Any]]:
    """What `ended` stored, for each worker."""
    files = [file for file in gcs.listing(_notes(out))[0] if file.name.endswith(".json")]
    return [json.loads(stored) for file in files if (stored := gcs.read(file.url))]


def clear_notes(out: str) -> None:
    for file in gcs.listing(_notes(out))[0]:
        gcs.delete(file.url)


def _notes(out: str) -> str:
    return f"{gcs.checked(out)}/{LAUNCH_NOTES}/"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
