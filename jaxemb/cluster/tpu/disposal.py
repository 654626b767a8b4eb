"""When a slice may go: never with the only copy of a run, and unasked only if a launch made it."""

import contextlib
import logging
import shlex

from jaxemb.cluster.job import Job, ToolError
from jaxemb.cluster.tpu import reaper
from jaxemb.cluster.tpu.slices import Found, Phase, Slice
from jaxemb.cluster.tpu.workers import Worker, Workers
from jaxemb.errors import JaxembError
from jaxemb.io.buckets import is_url

log = logging.getLogger(__name__)


class Disposal:
    def __init__(self, job: Job, slice_: Slice, workers: Workers) -> None:
        self._job, self._slice, self._workers = job, slice_, workers
        self.is_kept, self._fetched = job.options.keep, list[str]()

    def give_up(self) -> None:
        """After a failure or Ctrl-C. A new slice with nothing to do need not wait to go."""
        if self._slice.is_new and not (self._slice.tools.dry_run or self._job.options.keep):
            try:
                found = self._slice.find()
                if (found.is_temporary or found.phase is Phase.ABSENT) and not self._is_used(found):
                    log.info("Nothing was started, so %s is deleted.", self._slice.name)
                    self._slice.delete(found)
            except ToolError as error:
                log.warning("%s", error)

    def _is_used(self, found: Found) -> bool:
        """By another launch that waited for it too."""
        with contextlib.suppress(ToolError):
            workers = self.look() if found.phase is Phase.READY else []
            return any(worker.status or worker.run or worker.holds for worker in workers)
        return False

    def notes(self) -> list[str]:
        name, found = self._slice.name, self._slice.last_seen
        has_out = not is_url(self._job.out)
        if not self._slice.may_exist:
            return self._fetched
        if found.phase is Phase.STOPPED:
            cost = f"The slice {name} is stopped, so it cannot tell how its run ended."
        elif self.is_kept or not (found.is_temporary or self._slice.is_new):
            cost = f"The slice {name} costs money, busy or idle, until --action delete."
        else:
            cost = (
                f"The slice {name} {'stops' if has_out else 'deletes'} itself "
                f"{reaper.MINUTES_AFTER_THE_END} minutes after the run's end, or once it has been "
                f"idle for {reaper.MINUTES_IDLE}."
            )
        rescue = "The run is on the slice's disk. --action delete fetches it first."
        return [*self._fetched, cost, *[rescue] * (has_out and not self._fetched)]

    def look(self) -> list[Worker]:
        """At the workers, one of which may say that another launch had --keep."""
        workers = self._workers.look()
        self.is_kept |= any(reaper.KEEP in worker.holds for worker in workers)
        return workers

    def rescue(self, found: Found) -> None:
        """Fetches the run from the slice's disk. If that fails, the slice must stay."""
        try:
            if found.phase is Phase.STOPPED:
                self._slice.make_ready()
            self.check_ours_to_end()
            if not is_url(self._job.out):
                self._workers.stop()
                self._fetch()
            self.check_holds_no_run(found)
        except ToolError as error:
            raise JaxembError(
                f"{error} The slice may have the only copy of a run, so it is left. To "
                f"delete it all the same: {shlex.join(self._slice.deletion(found))}"
            ) from None

    def _fetch(self) -> None:
        if place := self._workers.fetch():
            self._fetched = [f"The run was fetched to {place}."]

    def check_holds_no_run(self, found: Found) -> None:
        if any(held != reaper.KEEP for worker in self.look() for held in worker.holds):
            raise JaxembError(
                f"{self._slice.name} has the only copy of another run. Give that run's --out, so "
                f"that it is fetched, or delete all: {shlex.join(self._slice.deletion(found))}"
            )

    def release(self) -> None:
        """At the end of a watched run."""
        found = self._slice.last_seen
        try:
            if not is_url(self._job.out):
                self._fetch()
            if found.is_temporary and not self.is_kept:
                self.check_holds_no_run(found)
                self._slice.say(f"Deleting {self._slice.name}.")
                self._slice.delete(found)
        except JaxembError as error:  # The run's own result matters more.
            log.warning("%s", error)

    def check_ours_to_end(self) -> None:
        if self._job.options.name:  # Otherwise the name is made from `out`, and vouches for it.
            for worker in self._workers.look():
                if worker.status == "running":
                    self._job.check_out(worker.run)
