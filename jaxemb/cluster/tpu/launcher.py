"""Starts, watches and ends a run on a TPU slice.

The slice never goes with the only copy of a run, and goes unasked only if a launch made it.
"""

import contextlib
import json
import logging
import shlex
import time

from jaxemb.cluster import hooks, preflight
from jaxemb.cluster.launch import LINES_OF_A_CRASH, REFUSED, Launch, Report, ToolError
from jaxemb.cluster.tpu import slices
from jaxemb.cluster.tpu.slices import Found, Phase, Slice
from jaxemb.cluster.tpu.workers import (
    MINUTES_AFTER_THE_END,
    MINUTES_IDLE,
    Worker,
    Workers,
    startup_script,
)
from jaxemb.cluster.upload import FOLDER, WHEEL
from jaxemb.errors import USER_ERROR, JaxembError, plural
from jaxemb.io.paths import local_path

_WITHOUT_WORKERS = {Phase.ABSENT: "absent", Phase.CHANGING: "queued"}
_WITHOUT_WORKERS |= dict.fromkeys((Phase.STOPPED, Phase.RELEASED), "stopped")
_WITHOUT_WORKERS |= dict.fromkeys((Phase.PREEMPTED, Phase.FAILED, Phase.BROKEN), "crashed")

log = logging.getLogger(__name__)


def run(launch: Launch) -> Report:
    launcher, options = _Launcher(launch), launch.options
    try:
        report = getattr(launcher, options.action)()
    except BaseException:
        if not launch.dry_run:
            launcher.give_up()
            for note in launcher.notes():
                log.warning("%s", note)
        raise
    if not launch.dry_run:
        return report | {"notes": launcher.notes()}
    if options.action != "start":
        return {"notes": ["These are the commands for a slice that is ready.", *launcher.notes()]}
    size = sum(file.stat().st_size for file in launch.upload.files.values())
    assumed = [
        "These are the commands for a new slice. One that exists is reused.",
        f"`{FOLDER}` holds {WHEEL}, made of the code that is running now, and "
        f"{plural(len(launch.upload.files), 'input file')} of {size / 1e6:,.1f} MB.",
        *["--watch then repeats the lists and the first ssh each minute."] * options.watch,
    ]
    files = {} if options.keep else {slices.STARTUP_SCRIPT: startup_script(launch)}
    return {"files": files, "notes": assumed + launcher.notes()}


class _Launcher:
    """A method for each action, then those that watch the run, then those that end the slice."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._options, self._name = launch, launch.options, launch.name
        self._slice = Slice(launch, startup_script(launch))
        self._workers = Workers(launch, self._slice)
        self._crashes = self._preemptions = 0
        self._started = self._mending = False
        self._last_line = ""

    def start(self) -> Report:
        launch, out = self._launch, self._launch.out
        self._check_options()
        if (found := self._slice.find()).phase is not Phase.READY and not launch.dry_run:
            if finished := preflight.check(launch):
                return finished | {"slice_state": found.state}
            slices.check_ssh()
            if found.phase is not Phase.ABSENT:
                self._slice.find_patiently()  # The checks take minutes, and it may have come back.
            elif not launch.is_on_bucket and (local_path(out) / "run.json").exists():
                log.warning("The run in %s here is not sent, so the slice starts from step 0.", out)
        watching = self._options.watch and not launch.dry_run
        try:
            self._bring_up()
        except ToolError:
            if not (watching and self._slice.find().phase is Phase.PREEMPTED):
                raise
        report = self._watch() if watching else {"state": "running", "slice_state": "READY"}
        return report | {"started": self._started}

    def status(self) -> Report:
        found = self._slice.find()
        workers = self._workers.look() if found.phase is Phase.READY else self._endings(found)
        if any(worker.run not in ("", self._launch.label()) for worker in workers):
            log.warning("What follows is of another command, which was launched on this slice.")
        logs = {worker.host: worker.log for worker in workers if worker.log}
        if logs and self._options.action == "status":  # Only JAX's first process shows progress.
            logs = self._launch.last_lines(*max(logs.items(), key=lambda item: len(item[1])))
        return _report(found, workers) | {"logs": logs}

    logs = status

    def stop(self) -> Report:
        if (found := self._slice.find()).phase is not Phase.READY:
            return _report(found, [])
        self._check_ours_to_end()
        self._workers.stop()
        return _report(found, self._workers.look())

    def delete(self) -> Report:
        if (found := self._slice.find()).phase is Phase.ABSENT:
            log.warning("This zone and project have no slice %s.", self._name)
        elif self._slice.may_hold_a_run and found.node and found.phase is not Phase.PREEMPTED:
            self._rescue(found)
        elif found.phase is Phase.READY:
            with contextlib.suppress(ToolError):  # One that does not answer still costs money.
                self._check_ours_to_end()
                self._check_holds_no_run(found)
        self._slice.delete(found)
        return {"state": "absent", "slice_state": "ABSENT"}

    def _check_options(self) -> None:
        out, topology, options = self._launch.out, self._slice.topology, self._options
        if options.queued and options.reserved and not options.zone:
            raise JaxembError("gcloud needs --zone for a queued request with --reserved.")
        if self._launch.is_on_bucket:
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
        if found.is_temporary and self._options.keep:
            self._workers.keep()
        state = _state_of(workers := self._workers.look())
        if found.is_temporary and not self._workers.is_kept and state == "absent":
            self._workers.check_can_delete()
        alive = [worker for worker in workers if worker.status == "running"]
        if state == "stopping":
            raise JaxembError(f"The run on {self._name} is still saving. Launch again soon.")
        if state == "running":
            for worker in alive:
                self._launch.check_command(worker.run)
            self._workers.replaces = alive[0].replaces  # A restart is of that launch, not of this.
        else:
            if alive:
                self._workers.kill()
            self._workers.install()
            self._workers.start()
            self._started = True
        self._slice.is_new = False

    def _endings(self, found: Found) -> list[Worker]:
        """The workers as they were last, if the slice has gone."""
        if self._launch.is_on_bucket and (found.phase is Phase.ABSENT or found.is_going):
            return [Worker(**fields) for fields in hooks.read_endings(self._launch.out)]
        return []

    def _watch(self) -> Report:
        """Until the run ends, or someone stops it or deletes the slice."""
        log.info("Watching %s. After Ctrl-C the run goes on, unwatched.", self._name)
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
            log.warning("%s is %s. The run resumes on a new slice.", self._name, found.state)
            self._mending, self._preemptions = True, self._preemptions + 1
        if self._mending:
            self._bring_up()
            self._mending = False
        elif found.phase is Phase.READY:
            return self._look_after_workers(found)
        elif found.phase is not Phase.CHANGING:
            # It may have deleted itself while this machine slept.
            if (report := _report(found, self._endings(found)))["state"] == "refused":
                raise JaxembError(report["error"])
            return report
        return None

    def _look_after_workers(self, found: Found) -> Report | None:
        for worker in (workers := self._workers.look()):
            self._launch.check_command(worker.run)
        report, lines = _report(found, workers), max((worker.log for worker in workers), key=len)
        if lines and lines[-1] != self._last_line:
            log.info("%s", lines[-1])
            self._last_line = lines[-1]
        if report["state"] == "finished":
            self._release(found)
            return report | {"slice_state": "READY" if self._slice.may_exist else "ABSENT"}
        if report["state"] == "stopped":  # Whoever stopped it may be about to launch again.
            return report
        if report["state"] in ("running", "stopping"):
            return None
        self._workers.kill()
        if report["state"] == "refused":
            self._release(found)
            raise JaxembError(report["error"])
        if self._crashes == self._options.restarts:
            for line in lines[-LINES_OF_A_CRASH:]:
                log.info("%s", line)
            if self._launch.is_on_bucket:  # Else the slice has the checkpoint, and stops itself.
                self._release(found)
            raise JaxembError(
                f"The run crashed, after {plural(self._crashes, 'restart')}. --action logs shows "
                "why. Launching again resumes from the last checkpoint."
            )
        log.warning("A worker crashed. All start again from the last checkpoint.")
        self._crashes += 1
        if all(worker.run for worker in workers):
            self._workers.start()
        else:  # A repair has given one a new disk.
            self._mending = True
        return None

    def _release(self, found: Found) -> None:
        """At the end of a watched run."""
        try:
            if not self._launch.is_on_bucket:
                self._workers.fetch()
            if found.is_temporary and not self._workers.is_kept:
                self._check_holds_no_run(found)
                log.info("Deleting %s.", self._name)
                self._slice.delete(found)
        except JaxembError as error:  # The run's own result matters more.
            log.warning("%s", error)

    def _rescue(self, found: Found) -> None:
        """Fetches the run from the slice's disk. If that fails, the slice must stay."""
        try:
            if found.phase is Phase.STOPPED:
                self._slice.make_ready()
            self._check_ours_to_end()
            if not self._launch.is_on_bucket:
                self._workers.stop()
                self._workers.fetch()
            self._check_holds_no_run(found)
        except ToolError as error:
            raise JaxembError(
                f"{error} The slice may have the only copy of a run, so it is left. To "
                f"delete it all the same: {shlex.join(self._slice.deletion(found))}"
            ) from None

    def _check_ours_to_end(self) -> None:
        if self._options.name:  # Otherwise the name is made from `out`, and vouches for it.
            for worker in self._workers.look():
                if worker.status == "running":
                    self._launch.check_out(worker.run)

    def _check_holds_no_run(self, found: Found) -> None:
        if any(worker.only_copies for worker in self._workers.look()):
            raise JaxembError(
                f"{self._name} has the only copy of another run. Give that run's --out, so "
                f"that it is fetched, or delete all: {shlex.join(self._slice.deletion(found))}"
            )

    def give_up(self) -> None:
        """After a failure or Ctrl-C. A new slice with nothing to do need not wait to go."""
        if self._slice.is_new and not self._options.keep:
            try:
                found = self._slice.find()
                if (found.is_temporary or found.phase is Phase.ABSENT) and not self._is_used(found):
                    log.info("Nothing was started, so %s is deleted.", self._name)
                    self._slice.delete(found)
            except ToolError as error:
                log.warning("%s", error)

    def _is_used(self, found: Found) -> bool:
        """By another launch that waited for it too."""
        with contextlib.suppress(ToolError):
            workers = self._workers.look() if found.phase is Phase.READY else []
            is_busy = any(one.status or one.run or one.only_copies for one in workers)
            return is_busy or self._workers.is_kept
        return False

    def notes(self) -> list[str]:
        """Where the run is, and for how long the slice will cost money."""
        name, found, is_on_disk = self._name, self._slice.last_seen, not self._launch.is_on_bucket
        fetched = (
            [f"The run was fetched to {place}."] if (place := self._workers.fetched_to) else []
        )
        if not self._slice.may_exist:
            return fetched
        if found.phase is Phase.STOPPED:
            cost = f"The slice {name} is stopped, so it cannot tell how its run ended."
        elif self._workers.is_kept or not (found.is_temporary or self._slice.is_new):
            cost = f"The slice {name} costs money, busy or idle, until --action delete."
        else:
            cost = (
                f"The slice {name} {'stops' if is_on_disk else 'deletes'} itself "
                f"{MINUTES_AFTER_THE_END} minutes after the run's end, or once it has been "
                f"idle for {MINUTES_IDLE}."
            )
        rescue = "The run is on the slice's disk. --action delete fetches it first."
        return [*fetched, cost, *[rescue] * (is_on_disk and not fetched)]


def _report(found: Found, workers: list[Worker]) -> Report:
    report: Report = {"slice_state": found.state}
    if not workers:
        return report | {"state": "stopping" if found.is_going else _WITHOUT_WORKERS[found.phase]}
    if (state := _state_of(workers)) == "finished":
        report["result"] = next((json.loads(one.result) for one in workers if one.result), None)
    elif state == "refused":
        report["error"] = next((one.error for one in workers if one.error), REFUSED)
    return report | {"state": state}


def _state_of(workers: list[Worker]) -> str:
    statuses = {worker.status for worker in workers}
    if any(worker.asked_to_stop for worker in workers):
        return "stopping" if "running" in statuses else "stopped"
    if statuses <= {"running", "0"}:
        return "running" if "running" in statuses else "finished"
    if str(USER_ERROR) in statuses:
        return "refused"
    return "crashed" if any(worker.run for worker in workers) else "absent"
