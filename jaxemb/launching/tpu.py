"""Starts, follows and ends a run on a TPU slice. A live slice is deleted only when asked."""

import contextlib
import json
import logging
import shlex
import time
from typing import Any

from jaxemb.errors import JaxembError
from jaxemb.files.buckets import is_url
from jaxemb.launching import slices, wheel
from jaxemb.launching.job import REFUSED, Job
from jaxemb.launching.slices import Found, Phase, Slice
from jaxemb.launching.tools import ToolError, Tools
from jaxemb.launching.upload import FOLDER, Upload
from jaxemb.launching.workers import Worker, Workers, state_of

_FAILURES_IN_A_ROW = 30
_LINES_IN_A_STATUS = 5
_COST = "costs money, busy or idle, until --action delete."
_WITHOUT_WORKERS = {
    Phase.ABSENT: "absent",
    Phase.CHANGING: "queued",
    Phase.STOPPED: "stopped",
    Phase.RELEASED: "stopped",
    Phase.PREEMPTED: "crashed",
    Phase.FAILED: "crashed",
}

log = logging.getLogger(__name__)


def launch(job: Job, upload: Upload, *, dry_run: bool, overwrite: bool) -> dict[str, Any]:
    tools = Tools("Install the Google Cloud CLI, and run `gcloud init`.", dry_run=dry_run)
    slice_ = Slice(job.name, job.options, tools)
    try:
        workers = Workers(slice_, job, overwrite=overwrite)
        report = getattr(_Launch(job, slice_, workers, upload), job.options.action)()
    except BaseException:
        if slice_.may_exist and not dry_run:
            log.warning("The slice %s may be left. It %s", job.name, _COST)
        raise
    notes = [f"The slice {job.name} {_COST}"] * slice_.may_exist
    if slice_.may_exist and not is_url(job.out):
        source = f"{job.name}:{job.out}"
        fetch = shlex.join(slice_.command("tpu-vm", "scp", source, ".", "--recurse"))
        notes.append(f"The run is on the slice's disk, and goes with it. To fetch it: {fetch}")
    if dry_run:
        return {"name": job.name, "commands": tools.listed, "notes": _assumed(job, upload) + notes}
    return {"name": job.name} | report | {"notes": notes}


def _assumed(job: Job, upload: Upload) -> list[str]:
    if job.options.action != "start":
        return ["These are the commands for a slice that is ready."]
    size = sum(file.stat().st_size for file in upload.files.values())
    return [
        "These are the commands for a new slice. One that exists is reused.",
        f"`{FOLDER}` holds {wheel.NAME}, made of the code that is running now, and "
        f"{len(upload.files):,} input file(s) of {size / 1e6:,.1f} MB.",
        *["--watch then repeats the lists and the first ssh each minute."] * job.options.watch,
    ]


class _Launch:
    """A method for each action."""

    def __init__(self, job: Job, slice_: Slice, workers: Workers, upload: Upload) -> None:
        self._job, self._slice, self._workers, self._upload = job, slice_, workers, upload
        self._package = wheel.build()  # Once, so that later edits do not get into a watched run.
        self._crashes = self._preemptions = 0
        self._started, self._mending, self._last_line = False, False, ""

    def start(self) -> dict[str, Any]:
        self._check_out()
        watching = self._job.options.watch and not self._slice.tools.dry_run
        try:
            self._bring_up()
        except ToolError:
            if not (watching and self._slice.find().phase is Phase.PREEMPTED):
                raise
        report = self._watch() if watching else {"state": "running", "slice_state": "READY"}
        return report | {"started": self._started}

    def status(self, *, whole_logs: bool = False) -> dict[str, Any]:
        if (found := self._slice.find()).phase is not Phase.READY:
            return _without_workers(found)
        report = _report(workers := self._workers.look())
        if any(worker.run not in ("", self._job.label()) for worker in workers):
            log.warning("What follows is of another command, which was launched on this slice.")
        logs = {worker.host: worker.log for worker in workers if worker.log}
        if logs and not whole_logs:  # Only JAX's first process shows progress, on any worker.
            fullest = max(logs, key=lambda name: len(logs[name]))
            logs = {fullest: logs[fullest][-_LINES_IN_A_STATUS:]}
        return report | {"logs": logs}

    def logs(self) -> dict[str, Any]:
        return self.status(whole_logs=True)

    def stop(self) -> dict[str, Any]:
        if (found := self._slice.find()).phase is not Phase.READY:
            return _without_workers(found)
        self._check_ours_to_end()
        self._workers.stop()
        return _report(self._workers.look())

    def delete(self) -> dict[str, Any]:
        if (found := self._slice.find()).phase is Phase.ABSENT:
            log.warning("This zone and project have no slice %s.", self._slice.name)
        elif found.phase is Phase.READY:
            with contextlib.suppress(ToolError):  # One that does not answer still costs money.
                self._check_ours_to_end()
        self._slice.delete(found)
        return _without_workers(Found({}, {}))

    def _check_ours_to_end(self) -> None:
        if self._job.options.name:  # Otherwise the name is made from `out`, and vouches for it.
            for worker in self._workers.look():
                if worker.status == "running":
                    self._job.check_out(worker.run)

    def _check_out(self) -> None:
        out, topology = self._job.out, self._slice.topology
        if topology.hosts > 1 and not is_url(out):
            raise JaxembError(
                f"The {topology.hosts} hosts of a {topology.name} share no disk, so they cannot "
                f"write to {out}. Give --out gs://BUCKET/PATH."
            )
        if self._job.options.spot and not is_url(out):
            log.warning("Preemption takes %s with it. To resume, give --out gs://BUCKET/PATH.", out)

    def _bring_up(self) -> None:
        self._slice.make_ready()
        state = state_of(workers := self._workers.look())
        alive = [worker for worker in workers if worker.status == "running"]
        if state == "stopping":
            raise JaxembError(f"The run on {self._slice.name} is still saving. Launch again soon.")
        if state == "running":
            self._check_ours(alive)
            self._workers.replaces = alive[0].replaces  # A restart is of that launch, not of this.
            return
        if alive:
            self._workers.kill()
        self._workers.install(self._upload, self._package)
        self._workers.start()
        self._started = True

    def _check_ours(self, workers: list[Worker]) -> None:
        for worker in workers:
            self._job.check_command(worker.run)

    def _watch(self) -> dict[str, Any]:
        """Until the run ends, or someone stops it or deletes the slice."""
        log.info("Watching %s. After Ctrl-C the run goes on, unwatched.", self._slice.name)
        failures = 0
        while True:
            time.sleep(slices.SECONDS_BETWEEN_LOOKS)
            try:
                if report := self._look_after():
                    return report | {"restarts": self._crashes, "preemptions": self._preemptions}
                failures = 0
            except ToolError as error:  # No network, no capacity, or a preemption not yet shown.
                if (failures := failures + 1) == _FAILURES_IN_A_ROW:
                    raise
                log.warning("%s Trying again.", error)

    def _look_after(self) -> dict[str, Any] | None:
        """A report once there is nothing more to watch."""
        found = self._slice.find()
        if found.phase is Phase.PREEMPTED and not self._mending:
            log.warning("%s was preempted. The run resumes on a new slice.", self._slice.name)
            self._mending, self._preemptions = True, self._preemptions + 1
        if self._mending:
            self._bring_up()
            self._mending = False
        elif found.phase is Phase.READY:
            return self._look_after_workers()
        elif found.phase is not Phase.CHANGING:
            return _without_workers(found)
        return None

    def _look_after_workers(self) -> dict[str, Any] | None:
        self._check_ours(workers := self._workers.look())
        report = _report(workers)
        lines = max((worker.log for worker in workers), key=len)
        if lines and lines[-1] != self._last_line:
            log.info("%s", lines[-1])
            self._last_line = lines[-1]
        if report["state"] in ("finished", "stopped"):
            return report
        if report["state"] in ("running", "stopping"):
            return None
        self._workers.kill()
        if report["state"] == "refused":
            raise JaxembError(report["error"])
        if self._crashes == self._job.options.restarts:
            raise JaxembError(
                f"The run crashed, after {self._crashes} restart(s). --action logs shows why. "
                "Launching again carries on from the last checkpoint."
            )
        log.warning("A worker crashed. All start again from the last checkpoint.")
        self._crashes += 1
        if all(worker.run for worker in workers):
            self._workers.start()
        else:  # A repair has given one a new disk.
            self._mending = True
        return None


def _without_workers(found: Found) -> dict[str, Any]:
    state = "stopping" if found.is_going else _WITHOUT_WORKERS[found.phase]
    return {"state": state, "slice_state": found.state}


def _report(workers: list[Worker]) -> dict[str, Any]:
    report: dict[str, Any] = {"state": (state := state_of(workers)), "slice_state": "READY"}
    if state == "finished":
        report["result"] = next((json.loads(w.result) for w in workers if w.result), None)
    if state == "refused":
        errors = (worker.error for worker in workers)
        report["error"] = next(filter(None, errors), REFUSED)
    return report
