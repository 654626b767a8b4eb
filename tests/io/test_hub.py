"""Corpora on the Hugging Face Hub, against a stand-in that has the requests which they need."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

from tests.data.test_formats import by_arrow

FILES = {
    "README.md": b"A card",
    "en/train-0.parquet": by_arrow("parquet", [{"id": "1", "text": "otters swim"}]),
    "en/train-1.parquet": by_arrow("parquet", [{"id": "2", "text": "otters dive deep"}]),
    "en/test-0.parquet": by_arrow("parquet", [{"id": "3", "text": "unseen"}]),
}
_TREE, _FILE = "/api/datasets/owner/set/tree/main", "/datasets/owner/set/resolve/main/"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, body = unquote(urlsplit(self.path).path), None
        if path.startswith(_TREE):
            body = json.dumps(entries_of(path.removeprefix(_TREE).strip("/"))).encode()
        elif path.startswith(_FILE):
            body = FILES.get(path.removeprefix(_FILE))
        self.send_response(200 if body else 401)
        self.send_header("Content-Length", len(body or b""))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET") if body else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def entries_of(folder):
    found = [{"type": "directory", "path": "en", "oid": "1"}] * (not folder)
    for path, data in FILES.items():
        if path.rpartition("/")[0] == folder:
            oid = hashlib.sha1(data).hexdigest()
            found.append({"type": "file", "path": path, "size": len(data), "oid": oid})
    return found


CODE = """
from jaxemb import JaxembError
from jaxemb.io.reading import Decoding
from jaxemb.data.sources import open_source
for name in ("owner/set/en/train-*", "owner/set", "owner/set/de", "owner/other", "owner"):
    try:
        print(*"".join(open_source(f"hf://datasets/{name}", Decoding()).passages).split())
    except JaxembError as error:
        print(error)
"""


def test_a_data_sets_files_are_a_corpus(tmp_path):
    """In a process of its own, since the client reads its address once."""
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": ""}
        own |= dict.fromkeys(("HF_HOME", "XDG_CACHE_HOME"), str(tmp_path))
        said = subprocess.check_output(
            [sys.executable, "-c", CODE], env=os.environ | own, text=True
        )
        server.shutdown()
    glob, whole, *errors = said.splitlines()
    assert (glob, whole) == ("otters swim otters dive deep", f"unseen {glob}")
    for error, cause in zip(errors, ("No such file", "HF_TOKEN", "not of the form"), strict=True):
        assert cause in error
