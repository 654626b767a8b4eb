"""In place of Slurm's commands, of which the first argument names one. Jobs really run, here."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

world, (tool, *words) = Path(os.environ["WORLD"]), sys.argv[1:]
with (world / "calls").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)


def sbatch():
    if (world / "full").exists():
        sys.exit("sbatch: error: Batch job submission failed: Job violates accounting/QOS policy")
    lines = Path(words[-1]).read_text().splitlines()
    flags = (word for line in lines if line.startswith("#SBATCH") for word in shlex.split(line[7:]))
    asked = dict(flag.partition("=")[::2] for flag in flags)
    job = {"SLURM_JOB_ID": "42", "SLURM_JOB_NUM_NODES": asked["--nodes"], "SLURM_JOB_NODELIST": "n"}
    # The wrapper leaves the status, and the script's own process takes the signals.
    wrapper = """bash -c 'echo $$ >"$WORLD/pid"; exec bash "$0"' "$0"; echo $? >"$WORLD/status" """
    (world / "status").unlink(missing_ok=True)
    (world / "job.json").write_text(json.dumps(asked))
    if (world / "held").exists():
        print(42)
        return
    name = asked["--output"]
    name = re.sub(r"\\(.)", r"\1", name) if "\\" in name else re.sub("%(.)", r"\1", name)
    with Path(name).open("a") as log:
        command = ["sh", "-c", wrapper, words[-1]]
        subprocess.Popen(command, env=os.environ | job, stdout=log, stderr=log)
    while not (world / "pid").exists():
        time.sleep(0.01)
    print("42;cluster")


def srun():
    command = words[next(i for i, word in enumerate(words) if not word.startswith("--")) :]
    tasks = []
    with (world / "tasks").open("w", buffering=1) as file:
        for number in range(int(os.environ["SLURM_JOB_NUM_NODES"])):
            environment = os.environ | {"SLURM_PROCID": str(number)}
            tasks.append(subprocess.Popen(command, env=environment, start_new_session=True))
            print(tasks[-1].pid, file=file)
    while None in (statuses := [task.poll() for task in tasks]):
        if any(statuses) and "--kill-on-bad-exit=1" in words:
            time.sleep(0.1)
            signal_tasks(signal.SIGKILL)
        time.sleep(0.01)
    sys.exit(max(128 - status if status < 0 else status for status in statuses))


def signal_tasks(number):
    for pid in (world / "tasks").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(pid), number)


def scancel():
    if len(words) == 1:
        (world / "held").unlink(missing_ok=True)
        if (world / "pid").exists():
            os.kill(int((world / "pid").read_text()), signal.SIGKILL)
            signal_tasks(signal.SIGKILL)
        return
    number = signal.Signals["SIG" + words[-2].removeprefix("--signal=")]
    if "--batch" in words:
        os.kill(int((world / "pid").read_text()), number)
    else:
        signal_tasks(number)


def squeue():
    """world/held has the state of a job that is in the queue and does not run."""
    held, runs = world / "held", (world / "pid").exists() and not (world / "status").exists()
    if (world / "job.json").exists() and (held.exists() or runs):
        asked = json.loads((world / "job.json").read_text())
        state = held.read_text() if held.exists() else "RUNNING"
        print(f"42 {state} {asked['--comment']}" * (f"--name={asked['--job-name']}" in words))


def scontrol():
    print("node0\nnode1" * (words[:2] == ["show", "hostnames"]))


globals()[tool]()
