"""Starts, follows and ends a run on a TPU slice."""

import contextlib
import json
import logging
import time
from typing import Any

from jaxemb.cluster import endings
from jaxemb.cluster.job import REFUSED, Check, Job, ToolError, Tools
from jaxemb.cluster.tpu import slices
from jaxemb.cluster.tpu.disposal import Disposal
from jaxemb.cluster.tpu.slices import Found, Phase, Slice
from jaxemb.cluster.tpu.workers import Worker, Workers, state_of
from jaxemb.cluster.upload import FOLDER, WHEEL, Upload, build_wheel
from jaxemb.errors import JaxembError
from jaxemb.io.buckets import is_url
from jaxemb.io.paths import local_path

_LINES_IN_A_STATUS, _LINES_OF_A_CRASH = 5, 30
_WITHOUT_WORKERS = {
    Phase.ABSENT: "absent",
    Phase.CHANGING: "queued",
    Phase.STOPPED: "stopped",
    Phase.RELEASED: "stopped",
    Phase.PREEMPTED: "crashed",
    Phase.FAILED: "crashed",
    Phase.BROKEN: "crashed",
}

Report = dict[str, Any]

log = logging.getLogger(__name__)


def launch(
    job: Job,
    upload: Upload,
    *,
    dry_run: bool,
    overwrite: bool,
    before_paying: Check,
) -> Report:
    tools = Tools("Install the Google Cloud CLI, and run `gcloud init`.", dry_run=dry_run)
    slice_ = Slice(job.name, job.options, tools, has_out=not is_url(job.out))
    disposal = Disposal(job, slice_, workers := Workers(slice_, job, overwrite=overwrite))
    own = _Launch(job, slice_, workers, disposal, upload, before_paying)
    try:
        report = getattr(own, job.options.action)()
    except BaseException:
        disposal.give_up()
        for note in disposal.notes() if not dry_run else ():
            log.warning("%s", note)
        raise
    if dry_run:
        is_sent = job.options.action == "start" and not job.options.keep
        files = {slices.STARTUP_SCRIPT: slice_.startup_script} if is_sent else {}
        notes = _assumed(job, upload) + disposal.notes()
        return {"name": job.name, "commands": tools.listed, "files": files, "notes": notes}
    return {"name": job.name} | report | {"notes": [*report.get("notes", ()), *disposal.notes()]}


def _assumed(job: Job, upload: Upload) -> list[str]:
    if job.options.action != "start":
        return ["These are the commands for a slice that is ready."]
    size = sum(file.stat().st_size for file in upload.files.values())
    return [
        "These are the commands for a new slice. One that exists is reused.",
        f"`{FOLDER}` holds {WHEEL}, made of the code that is running now, and "
        f"{len(upload.files):,} input file(s) of {size / 1e6:,.1f} MB.",
        *["--watch then repeats the lists and the first ssh each minute."] * job.options.watch,
    ]


class _Launch:
    """A method for each action."""

    def __init__(
        self,
        job: Job,
        slice_: Slice,
        workers: Workers,
        disposal: Disposal,
        upload: Upload,
        before_paying: Check,
    ) -> None:
        self._job, self._slice, self._workers, self._upload = job, slice_, workers, upload
        self._disposal = disposal
        self._before_paying, self._dry_run = before_paying, slice_.tools.dry_run
        self._package = build_wheel()  # Once, so that later edits do not get into a watched run.
        self._crashes = self._preemptions = 0
        self._started, self._mending, self._last_line = False, False, ""

    def start(self) -> Report:
        self._check_options()
        if self._slice.find().phase is not Phase.READY and not self._dry_run:
            if finished := self._before_paying():
                return finished | {"slice_state": self._slice.last_seen.state}
            slices.check()
            is_new = self._slice.last_seen.phase is Phase.ABSENT
            if (
                is_new
                and not is_url(out := self._job.out)
                and (local_path(out) / "run.json").exists()
            ):
                log.warning("The run in %s here is not sent, so the slice starts from step 0.", out)
        watching = self._job.options.watch and not self._dry_run
        try:
            self._bring_up()
        except ToolError:
            if not (watching and self._slice.find().phase is Phase.PREEMPTED):
                raise
        report = self._watch() if watching else {"state": "running", "slice_state": "READY"}
        return report | {"started": self._started}

    def status(self, *, whole_logs: bool = False) -> Report:
        found = self._slice.find()
        workers = self._disposal.look() if found.phase is Phase.READY else self._endings(found)
        if not workers:
            return _without_workers(found)
        if any(worker.run not in ("", self._job.label()) for worker in workers):
            log.warning("What follows is of another command, which was launched on this slice.")
        logs = {worker.host: worker.log for worker in workers if worker.log}
        if logs and not whole_logs:  # Only JAX's first process shows progress, on any worker.
            fullest = max(logs, key=lambda name: len(logs[name]))
            logs = {fullest: logs[fullest][-_LINES_IN_A_STATUS:]}
        return _report(workers) | {"slice_state": found.state, "logs": logs}

    def logs(self) -> Report:
        return self.status(whole_logs=True)

    def stop(self) -> Report:
        if (found := self._slice.find()).phase is not Phase.READY:
            return _without_workers(found)
        self._disposal.check_ours_to_end()
        self._workers.stop()
        return _report(self._disposal.look())

    def delete(self) -> Report:
        if (found := self._slice.find()).phase is Phase.ABSENT:
            log.warning("This zone and project have no slice %s.", self._slice.name)
        elif self._slice.may_hold_a_run and found.node and found.phase is not Phase.PREEMPTED:
            self._disposal.rescue(found)
        elif found.phase is Phase.READY:
            with contextlib.suppress(ToolError):  # One that does not answer still costs money.
                self._disposal.check_ours_to_end()
                self._disposal.check_holds_no_run(found)
        self._slice.delete(found)
        return _without_workers(Found({}, {}))

    def _endings(self, found: Found) -> list[Worker]:
        """The workers as they were last, if the slice has gone."""
        is_gone = found.phase is Phase.ABSENT or found.is_going
        if not (is_gone and is_url(self._job.out)):
            return []
        return [Worker(**fields) for fields in endings.read(self._job.out)]

    def _check_options(self) -> None:
        out, topology, options = self._job.out, self._slice.topology, self._job.options
        if options.queued and options.reserved and not options.zone:
            raise JaxembError("gcloud needs --zone for a queued request with --reserved.")
        if is_url(out):
            return
        if topology.hosts > 1:
            reason = f"The {topology.hosts} hosts of a {topology.name} share no disk"
        elif options.spot:
            reason = "A spot slice loses its disk when it is preempted"
        elif options.queued and not options.keep:
            reason = "A queued slice cannot be stopped, and without --keep it is deleted"
        else:
            return
        raise JaxembError(f"{reason}, so the run cannot go to {out}. Give --out gs://BUCKET/PATH.")

    def _bring_up(self) -> None:
        found = self._slice.make_ready()
        if found.is_temporary and self._job.options.keep:
            self._workers.keep()
        state = state_of(workers := self._disposal.look())
        if found.is_temporary and not self._disposal.is_kept and state == "absent":
            self._workers.check_can_delete()
        alive = [worker for worker in workers if worker.status == "running"]
        if state == "stopping":
            raise JaxembError(f"The run on {self._slice.name} is still saving. Launch again soon.")
        if state == "running":
            self._check_ours(alive)
            self._workers.replaces = alive[0].replaces  # A restart is of that launch, not of this.
            self._slice.is_new = False
            return
        if alive:
            self._workers.kill()
        self._workers.install(self._upload, self._package)
        self._workers.start()
        self._started, self._slice.is_new = True, False

    def _check_ours(self, workers: list[Worker]) -> None:
        for worker in workers:
            self._job.check_command(worker.run)

    def _watch(self) -> Report:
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
                if (failures := failures + 1) == slices.FAILURES_IN_A_ROW:
                    raise
                log.warning("%s Trying again.", error)

    def _look_after(self) -> Report | None:
        """A report once there is nothing more to watch."""
        found = self._slice.find()
        if found.phase in (Phase.PREEMPTED, Phase.BROKEN) and not self._mending:
            log.warning("%s is %s. The run resumes on a new slice.", self._slice.name, found.state)
            self._mending, self._preemptions = True, self._preemptions + 1
        if self._mending:
            self._bring_up()
            self._mending = False
        elif found.phase is Phase.READY:
            return self._look_after_workers()
        elif found.phase is not Phase.CHANGING:
            workers = self._endings(found)  # It may have deleted itself while this machine slept.
            report = _report(workers) if workers else _without_workers(found)
            if report["state"] == "refused":
                raise JaxembError(report["error"])
            return report | {"slice_state": found.state}
        return None

    def _look_after_workers(self) -> Report | None:
        self._check_ours(workers := self._disposal.look())
        report = _report(workers)
        lines = max((worker.log for worker in workers), key=len)
        if lines and lines[-1] != self._last_line:
            log.info("%s", lines[-1])
            self._last_line = lines[-1]
        if report["state"] == "finished":
            self._disposal.release()
            return report | {"slice_state": "READY" if self._slice.may_exist else "ABSENT"}
        if report["state"] == "stopped":  # Whoever stopped it may be about to launch again.
            return report
        if report["state"] in ("running", "stopping"):
            return None
        self._workers.kill()
        if report["state"] == "refused":
            self._disposal.release()
            raise JaxembError(report["error"])
        if self._crashes == self._job.options.restarts:
            for line in lines[-_LINES_OF_A_CRASH:]:
                log.info("%s", line)
            if is_url(self._job.out):  # Otherwise the slice has the checkpoint, and stops itself.
                self._disposal.release()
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


def _without_workers(found: Found) -> Report:
    state = "stopping" if found.is_going else _WITHOUT_WORKERS[found.phase]
    return {"state": state, "slice_state": found.state}


def _report(workers: list[Worker]) -> Report:
    report: Report = {"state": (state := state_of(workers)), "slice_state": "READY"}
    if state == "finished":
        report["result"] = next((json.loads(w.result) for w in workers if w.result), None)
    if state == "refused":
        errors = (worker.error for worker in workers)
        report["error"] = next(filter(None, errors), REFUSED)
    return report
