"""--overwrite for a command that may start many times. It replaces only the run that launch found.

At every start it would train a finished run again. At the first alone, it would be lost if that
start died before it had replaced anything. So each start runs this module, where `out` is.
"""

import json
import os
import sys

from jaxemb.errors import TRANSIENT, USER_ERROR, JaxembError, TransientError
from jaxemb.io import buckets, gcs
from jaxemb.io.paths import local_path
from jaxemb.runs.directory import REPLACED

UNREAD = "RUN-ID"  # The mark in a dry run, which asks no bucket and no worker.
TOLD = "jaxemb-mark="

_FINISHED = "-finished"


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


def main(out: str, mark: str = "", *command: str) -> None:
    """With `out` alone, prints its mark. Otherwise becomes `command`, the words after `jaxemb`."""
    now = mark_of(out)
    if not command:
        if buckets.is_url(out):  # Later, a worker that cannot write there could tell nobody.
            gcs.check_writable(gcs.checked(out))
        print(f"{TOLD}{now}")
        return
    # Replacing a run removes its result first. One that has gained a result is our own work.
    flags = ["--overwrite"] * (mark in (now, now + _FINISHED))
    os.execv(sys.executable, [sys.executable, "-m", "jaxemb", command[0], *flags, *command[1:]])


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except JaxembError as error:
        print(f"jaxemb: error: {error}", file=sys.stderr)
        sys.exit(TRANSIENT if isinstance(error, TransientError) else USER_ERROR)
