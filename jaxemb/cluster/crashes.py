"""Decides, on a SkyPilot machine whose run has crashed, whether the job starts again.

SkyPilot either restarts every failure so many times, a user's error too, or restarts the statuses
that it is given without end. So we give it a status, and keep the count in the bucket.
"""

import json
import sys
import time

from jaxemb.errors import TRANSIENT, JaxembError
from jaxemb.io import gcs
from jaxemb.runs.bucket import LAUNCH_NOTES

AGAIN, GIVE_UP = TRANSIENT, 1


def count(out: str, job: str, began: float) -> int:
    """Notes that the start of `job` which `began` then has crashed. Gives how many have."""
    file = f"{gcs.checked(out)}/{LAUNCH_NOTES}/crashes"
    noted = json.loads(gcs.read(file) or "{}")
    if noted.get("job") != job:
        noted = {"job": job, "count": 0, "time": 0}
    if noted["time"] < began:  # Otherwise another host has noted this crash.
        noted |= {"count": noted["count"] + 1, "time": time.time()}
        gcs.write(file, json.dumps(noted).encode())
    return noted["count"]


def main(out: str, restarts: str, job: str, began: str) -> int:
    try:
        return AGAIN if count(out, job, float(began)) <= int(restarts) else GIVE_UP
    except JaxembError as error:
        print(f"jaxemb: warning: {error}", file=sys.stderr)
        return GIVE_UP


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
