"""In place of SkyPilot 0.14's `sky`. A host is a home folder, in which its scripts really run.

world/sky.json has the `jobs`, the state of the `controller`, and a slice's `hosts`. A job waits
until a test calls `sky work`, which does as the controller would, to the job's end.
"""

import argparse
import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

world = Path(os.environ["WORLD"])
sky = json.loads((world / "sky.json").read_text())
KILLED = 137


def parse(words):
    flags = {
        "queue": ["--all", "--verbose", "--refresh", "--output="],
        "launch": ["file", "--yes", "--output=", "--secret="],
        "logs": ["number", "--no-follow", "--tail="],
        "cancel": ["number", "--yes"],
    }
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for word in flags[words[0]]:
        is_switch = word.startswith("-") and "=" not in word
        parser.add_argument(word.rstrip("="), **{"action": "store_true"} if is_switch else {})
    return parser.parse_args(words[1:])


def queue(args):
    if sky["controller"] != "UP" and not args.refresh:
        sys.exit("sky.exceptions.ClusterNotUpError: No in-progress managed jobs.")
    if not sky["controller"]:
        sys.exit("ClusterDoesNotExist: Cluster 'sky-jobs-controller-1a2b' does not exist.")
    if sky["controller"] == "STOPPED":
        print("\x1b[33mRestarting managed jobs controller...\x1b[0m")
        sky["controller"] = "UP"
    rows = [
        {"job_id": number, "job_name": job["task"]["name"], "status": job["status"]}
        | {"metadata": job["task"].get("_metadata") if args.verbose else None}
        | {"failure_reason": job.get("reason") if args.verbose else None}
        for number, job in enumerate(sky["jobs"], 1)
    ]
    print(json.dumps(rows[::-1], indent=2))
    for job in sky["jobs"]:
        job["status"] = job["status"].replace("CANCELLING", "CANCELLED")


def launch(args):
    site.main()  # Only now, so that the other commands start quickly.
    import yaml

    secrets = {args.secret: os.environ[args.secret]} if args.secret else {}
    if sky.get("broken"):
        sys.exit(f"ValueError: Invalid task YAML: {secrets}")
    task = yaml.safe_load(Path(args.file).read_text("utf-8"))
    sky["jobs"].append({"task": task, "secrets": secrets, "status": "PENDING", "log": []})
    sky["controller"] = "UP"
    print(len(sky["jobs"]))


def logs(args):
    job = sky["jobs"][int(args.number) - 1]
    assert job["status"] not in ("PENDING", "STARTING", "RECOVERING"), "It would wait."
    print(*job["log"][-int(args.tail) :], sep="\n")
    sys.exit({"SUCCEEDED": 0, "RUNNING": 101, "CANCELLED": 103}.get(job["status"], 100))


def cancel(args):
    sky["jobs"][int(args.number) - 1]["status"] = "CANCELLING"


def on_hosts(job, script, homes):
    """Their statuses. The first to fail ends the rest."""
    shells = {}
    for rank, home in enumerate(homes):
        environment = os.environ | job["task"]["envs"] | job["secrets"]
        environment |= {"HOME": str(home), "WORKER": str(rank), "SKYPILOT_NODE_RANK": str(rank)}
        environment |= {
            "SKYPILOT_NODE_IPS": "\n".join(f"127.0.0.{n + 1}" for n in range(len(homes))),
            "SKYPILOT_NUM_NODES": str(len(homes)),
            "SKYPILOT_TASK_ID": f"sky-managed-{len(sky['jobs'])}-0",
        }
        with (home / "log").open("w") as log:
            how = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
            shell = subprocess.Popen(["bash", "-c", script], cwd=home / "sky_workdir", **how)
        shells[shell.pid] = rank, shell
    codes = [0] * len(homes)
    while shells and not any(codes):
        pid, status = os.wait()
        codes[shells.pop(pid)[0]] = os.waitstatus_to_exitcode(status)
    for pid, (rank, shell) in shells.items():
        os.killpg(pid, 9)
        shell.wait()
        codes[rank] = KILLED
    for rank, home in enumerate(homes):
        name = f"\x1b[36m(worker{rank}, rank={rank}, pid=7)\x1b[0m"
        job["log"] += [f"{name} {line}" for line in (home / "log").read_text().splitlines()]
    return codes


def work(job):
    task, errors = job["task"], 0
    recovery = task["resources"]["job_recovery"]
    for attempt in range(10):
        folder = world / f"machines-{len(sky['jobs'])}-{attempt}"
        homes = [folder / str(rank) for rank in range(task["num_nodes"] * sky["hosts"])]
        for home in homes:
            (home / "sky_workdir").mkdir(parents=True)
            for target, source in task["file_mounts"].items():
                (copy := home / target.removeprefix("~/")).parent.mkdir(exist_ok=True)
                shutil.copy(source, copy, follow_symlinks=False)
        job["status"], job["log"] = "FAILED_SETUP", []
        if not any(codes := on_hosts(job, task["setup"], homes)):
            codes = on_hosts(job, task["run"], homes)
            job["status"] = "FAILED" if any(codes) else "SUCCEEDED"
        if not any(codes):
            return
        if not {*codes} & {*recovery["recover_on_exit_codes"]}:
            errors += 1
        if errors > recovery["max_restarts_on_errors"]:
            told = f"codes {codes}" if len(codes) > 1 else f"code {codes[0]}"
            job["reason"] = f"Job exited with exit {told} (user program failure)."
            return
    sys.exit("It restarts for ever.")


try:
    if sys.argv[1] == "work":
        work(sky["jobs"][-1])
    else:
        with (world / "calls").open("a") as calls:
            print(json.dumps(["sky", *sys.argv[1:]]), file=calls)
        assert sys.argv[1] == "jobs"
        globals()[sys.argv[2]](parse(sys.argv[2:]))
finally:
    (world / "sky.json").write_text(json.dumps(sky))
