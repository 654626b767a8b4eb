"""The start-up script by which an idle slice deletes itself, with no help from this machine.

It runs on every worker from the moment that it boots, so it also ends a slice that came out of the
queue when nobody was waiting. A slice whose disk has the only copy of a run is stopped instead.
"""

from jaxemb.cluster.upload import FOLDER, HOME
from jaxemb.errors import USER_ERROR

MINUTES_AFTER_THE_END, MINUTES_IDLE = 3, 15
KEEP, FETCHING = "keep", "fetching"  # Marks. The second counts for six hours.
ONLY_COPIES = "only-copies"  # A folder of links to runs.

# Not every image is known to have gcloud. The token goes by a pipe, so that `ps` cannot show it.
API = r"""ask() {
  curl -fsS -m 30 -H 'Metadata-Flavor: Google' "http://metadata.google.internal/computeMetadata/v1/$1"
}
api() {
  zone=$(ask instance/zone) && project=$(ask project/project-id) &&
  ask instance/service-accounts/default/token |
  sed 's/.*"access_token" *: *"\([^"]*\)".*/Authorization: Bearer \1/' |
  curl -sS -m 60 --retry 2 -o /dev/null -w '%{http_code}\n' -H @- -H 'Content-Length: 0' -X "$1" \
    "https://tpu.googleapis.com/v2/projects/$project/locations/${zone##*/}/$2"
}"""

_SCRIPT = """#!/bin/sh
{api}
idle=0; mark=$(mktemp)
while sleep 60; do
  idle=$((idle + 1)); limit={idle}; has_only_copy=false
  for ours in /home/*/{home} /root/{home}; do
    [ -e "$ours/lock" ] || continue
    copying=$(find "$ours/{folder}" -newer "$mark" | head -n 1; find "$ours/{fetching}" -mmin -360)
    if [ -e "$ours/{keep}" ] || [ -n "$copying" ] || ! flock -sn "$ours/lock" true; then idle=0; fi
    case $(cat "$ours/status") in 0|{refused}) limit={ended};; esac
    if ls "$ours"/{copies}/*/run.json; then has_only_copy=true; fi
  done
  touch "$mark"
  [ $idle -ge $limit ] || continue
  if $has_only_copy; then api POST nodes/{name}:stop; else api DELETE '{resource}'; fi
done </dev/null >/dev/null 2>&1 &
"""


def script(name: str, *, is_queued: bool) -> str:
    return _SCRIPT.format(
        api=API,
        home=HOME,
        folder=FOLDER,
        keep=KEEP,
        fetching=FETCHING,
        copies=ONLY_COPIES,
        refused=USER_ERROR,
        idle=MINUTES_IDLE,
        ended=MINUTES_AFTER_THE_END,
        name=name,
        resource=f"queuedResources/{name}?force=true" if is_queued else f"nodes/{name}",
    )
