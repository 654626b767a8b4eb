"""In place of `python -m jaxemb`. It notes how it was started, and does as world/script.json says.

The script has a list for each start, with a deed for each process. The last list is repeated.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

world = Path(os.environ["WORLD"])
number = int(os.environ.get("JAXEMB_PROCESS") or os.environ.get("WORKER") or 0)


def starts(of):
    return len(list(world.glob(f"start-*-{of}.json")))


def note_signal(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # As in training, a second one does not save.
    signals.append(None)


def wait(until):
    deadline = time.monotonic() + 300
    while not until() and time.monotonic() < deadline:
        time.sleep(0.01)


if sys.argv[3] == "mark":  # A worker is asked what is in out.
    print(f"jaxemb-mark={''.join(file.read_text() for file in world.glob('mark'))}")
    sys.exit()
if sys.argv[3] == "ended":
    if (world / "writes-endings").exists():  # The real thing takes a second.
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    sys.exit()
if sys.argv[3] == "plan":
    print("".join(file.read_text() for file in world.glob("plan")) or '{"fits": true}')
    sys.exit()

signals = []
signal.signal(signal.SIGTERM, note_signal)
signal.signal(signal.SIGHUP, lambda *_: None)
attempt, script = starts(number), json.loads((world / "script.json").read_text())
deeds = script[min(attempt, len(script) - 1)]
record = {"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}
(partial := world / f"partial-{os.getpid()}").write_text(json.dumps(record | {"cwd": os.getcwd()}))  # noqa: PTH109
print(f"progress of {number}", file=sys.stderr, flush=True)
partial.rename(world / f"start-{attempt}-{number}.json")
wait(lambda: all(starts(other) > attempt for other in range(len(deeds))))

out = next((word[6:] for word in sys.argv if word.startswith("--out=")), "gs://")
if "WORKER" in os.environ and not out.startswith("gs://") and deeds[number] != "refuse":
    Path(out).mkdir(parents=True, exist_ok=True)
    Path(out, "run.json").write_text("the only copy")

match deeds[number]:
    case "be cut off":
        sys.exit(75)
    case "finish":
        print(json.dumps({"steps": 7, "loss": 1.5}) * (number == 0))
    case "refuse":
        print("jaxemb: error: The corpus is empty.", file=sys.stderr)
        sys.exit(2)
    case "crash":
        print("Traceback: out of luck", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    case "abort":
        sys.exit(134)
    case "hang":
        wait(lambda: signals)
        (world / f"asked-{number}").touch()
        wait(lambda: False)
    case "train":
        wait(lambda: signals)
        time.sleep(0.2)  # Room for a second signal to do its harm.
        (world / f"saved-{number}").touch()
        wait(lambda: len(list(world.glob("saved-*"))) == len(deeds))
        signal.raise_signal(signal.SIGTERM)
