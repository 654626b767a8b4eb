"""In place of gcloud. A worker is a home folder, in which its commands really run.

world/cloud.json has the slices and the queue, how many `hosts` a new slice has, the `phases` that a
new request goes through, and the commands that are to `fail`, as [words, times].
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

world = Path(os.environ["WORLD"])
cloud = json.loads((world / "cloud.json").read_text())
nodes, requests = cloud["tpu-vm"], cloud["queued-resources"]

# Only the flags that the real command has. Those with ! are required, and those with = have values.
CREATE = ["name", "--spot", "--reserved", "--internal-ips", "--labels=", "--metadata-from-file="]
CREATE += ["--network=", "--subnetwork=", "--service-account="]
COMMANDS = {
    "tpu-vm list": ["--format="],
    "tpu-vm create": [*CREATE, "--accelerator-type=", "--version=!"],
    "tpu-vm start": ["name"],
    "tpu-vm delete": ["name"],
    "tpu-vm ssh": ["name", "--worker=", "--command=", "--internal-ip"],
    "tpu-vm scp": ["source", "target", "--worker=", "--recurse", "--internal-ip"],
    "queued-resources list": ["--format="],
    "queued-resources create": [
        *CREATE,
        "--accelerator-type=!",
        "--runtime-version=!",
        "--node-id=!",
    ],
    "queued-resources delete": ["name", "--force"],
}
OF_ALPHA = {
    "create": "--reservation=",
    "ssh": "--tunnel-through-iap",
    "scp": "--tunnel-through-iap",
}


def parse(command, words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    more = [OF_ALPHA[command.split()[1]]] if is_alpha else []
    for word in [*COMMANDS[command], *more, "--zone=", "--project=", "--quiet"]:
        how = {"required": "!" in word} if "=" in word else {"action": "store_true"}
        parser.add_argument(word.rstrip("=!"), **how if word.startswith("-") else {})
    return parser.parse_args(words)


def fail(message):
    sys.exit(f"ERROR: (gcloud) {message}")


def node_of(args):
    if args.metadata_from_file:
        shutil.copy(args.metadata_from_file.removeprefix("startup-script="), world / "startup")
    return {"acceleratorType": args.accelerator_type, "labels": dict([args.labels.split("=")])}


def create(name, node):
    nodes[name] = {"state": "READY"} | node
    for worker in range(cloud["hosts"]):
        (world / "homes" / str(worker)).mkdir(parents=True)


def remove(name):
    if nodes.pop(name, None):
        shutil.rmtree(world / "homes", ignore_errors=True)


def homes(name, worker):
    if nodes.get(name, {}).get("state") != "READY":
        fail("The TPU VM is in a terminal state.")
    return sorted((world / "homes").iterdir())[: None if worker == "all" else 1]


def move_the_queue():
    for name, request in requests.items():
        if request.get("phases"):
            request["state"] = request["phases"].pop(0)
            if request["state"]["state"] == "ACTIVE":
                create(name, request["tpu"]["nodeSpec"][0]["node"])


def ssh(args):
    shells = []
    for home in homes(args.name, args.worker):
        environment = os.environ | {"HOME": str(home), "WORKER": home.name}
        shells.append(subprocess.Popen(["bash", "-c", args.command], cwd=home, env=environment))
    sys.exit(max(shell.wait() for shell in shells))


def run(command, args):
    match command.split():
        case [kind, "list"]:
            if kind == "tpu-vm":
                move_the_queue()
            listed = [one | {"name": f"projects/p/x/{name}"} for name, one in cloud[kind].items()]
            print(json.dumps(listed, indent=2))
        case [kind, "create"] if args.name in cloud[kind] or args.name in nodes:
            fail("ALREADY_EXISTS")
        case ["tpu-vm", "create"]:
            create(args.name, node_of(args))
        case [_, "create"]:
            wanted = {"nodeSpec": [{"node": node_of(args)}]}
            requests[args.name] = {"tpu": wanted, "phases": [*cloud["phases"]]}
        case [_, "start"]:
            nodes[args.name]["state"] = "READY"
        case ["tpu-vm", "delete"]:
            remove(args.name)
        case [_, "delete"]:
            if requests[args.name].get("state", {}).get("state") == "PROVISIONING":
                fail("DeleteQueuedResource is not supported when state is PROVISIONING")
            if args.name in nodes and not args.force:
                fail("The queued resource still has nodes.")
            del requests[args.name]
            remove(args.name)
        case [_, "ssh"]:
            ssh(args)
        case [_, "scp"] if ":" in args.source:
            name, _, source = args.source.partition(":")
            subprocess.run(["cp", "-Lr", homes(name, 0)[0] / source, args.target], check=True)
        case [_, "scp"]:
            if cloud["hosts"] > 1 and os.environ.get("SSH_AUTH_SOCK") == "has other keys":
                fail("SSH Key is not present in the SSH agent.")
            name, _, target = args.target.partition(":")
            for home in homes(name, args.worker):
                subprocess.run(["cp", "-L" + "r" * args.recurse, args.source, home / target])


with (world / "calls").open("a") as calls:
    print(json.dumps(["gcloud", *sys.argv[1:]]), file=calls)
if is_alpha := sys.argv[1] == "alpha":
    del sys.argv[1]
assert sys.argv[1:3] == ["compute", "tpus"]
try:
    for failure in cloud["fail"]:
        if failure[1] and failure[0] in " ".join(sys.argv):
            failure[1] -= 1
            fail("There is no more capacity.")
    run(command := " ".join(sys.argv[3:5]), parse(command, sys.argv[5:]))
finally:
    (world / "cloud.json").write_text(json.dumps(cloud))
