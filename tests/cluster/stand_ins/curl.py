"""In place of curl on a worker, for its metadata server and the Cloud TPU API."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

METADATA = {
    "instance/zone": "projects/123/zones/z",
    "project/project-id": "p",
    "instance/service-accounts/default/token": '{"access_token":"ya29.x","expires_in":3599}',
}

world, url = Path(os.environ["WORLD"]), sys.argv[-1]
if "Metadata-Flavor: Google" in sys.argv:
    print(METADATA[url.partition("/computeMetadata/v1/")[2]], end="")
    sys.exit()
cloud = json.loads((world / "cloud.json").read_text())
kind, name, more = re.fullmatch(
    r"https://tpu.googleapis.com/v2/projects/p/locations/z/(\w+)/([\w-]+)(.*)", url
).groups()
asked = sys.argv[sys.argv.index("-X") + 1], kind, more
if sys.stdin.read().strip() != "Authorization: Bearer ya29.x":
    print(401)
elif name not in cloud["tpu-vm"]:
    print(404)
else:
    if asked == ("POST", "nodes", ":stop"):
        cloud["tpu-vm"][name]["state"] = "STOPPED"
    else:
        if asked != ("DELETE", "nodes", ""):
            assert asked == ("DELETE", "queuedResources", "?force=true")
            del cloud["queued-resources"][name]
        del cloud["tpu-vm"][name]
        shutil.rmtree(world / "homes")
    (world / "cloud.json").write_text(json.dumps(cloud))
    print(200)
