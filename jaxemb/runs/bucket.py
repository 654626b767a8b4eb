"""A run directory on a bucket.

Orbax writes the checkpoints straight there, from every host. The other files are worked on in a
folder on this machine, and copied in the order that keeps the bucket's run whole at every moment.
"""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxemb.batching import map_ahead
from jaxemb.distributed import hosts
from jaxemb.errors import JaxembError
from jaxemb.io import buckets, gcs
from jaxemb.io.paths import PathLike, local_path
from jaxemb.io.writing import PARTIAL_SUFFIX, atomic_file
from jaxemb.runs.directory import REPLACED, Run, RunRecord

LAUNCH_NOTES = ".launch"  # How each worker ended, which outlasts its slice.
_COMMITTED = "commit_success.txt"  # A bucket cannot rename a folder, so Orbax writes this last.
LEASE = ".lease"
SECONDS_TO_RENEW, SECONDS_TO_EXPIRE = 10.0, 60.0

log = logging.getLogger(__name__)


def run_to_train(place: PathLike) -> Run:
    if not buckets.is_url(place):
        return Run(local_path(place))
    if {*os.fspath(place)} & {*"*?["}:  # The bucket's client would list and delete by pattern.
        raise JaxembError(f"The name of a run on a bucket cannot have *, ? or [, as {place} has.")
    # What a reader fetches must not replace the newer files of a trainer on the same machine.
    return BucketRun(place, "runs") if hosts.is_first() else BucketRun(place)


class BucketRun(Run):
    def __init__(self, url: PathLike, purpose: str = "copies") -> None:
        self._url = gcs.checked(url)
        super().__init__(buckets.place_for(self._url, purpose))
        self.checkpoints = gcs.as_path(self._url) / self.checkpoints.name
        self._lease: Lease | None = None

    def __str__(self) -> str:
        return self._url

    def absolute(self) -> Run:
        return self

    def exists(self) -> bool:
        return bool(gcs.find(f"{self}/{self._record.name}"))

    def saved_steps(self) -> list[int]:
        steps = super().saved_steps()
        return [step for step in steps if gcs.find(f"{self.checkpoints}/{step}/{_COMMITTED}")]

    def checkpoint_names(self) -> list[str]:
        return [folder.rpartition("/")[2] for folder in gcs.listing(f"{self.checkpoints}/")[1]]

    def remove_checkpoint(self, name: str) -> None:
        folder = f"{self.checkpoints.name}/{name}"
        self._remove_remote(f"{folder}/{_COMMITTED}", folder)

    def fetch(self, *, tokens: bool = False) -> None:
        def is_wanted(name: str) -> bool:
            is_large = name in (self.tokens.name, self.held_out.name, self.tensorboard.name)
            return name != self.checkpoints.name and (
                tokens or not (is_large or self.names_counts(name))
            )

        wanted = {
            self.path / file.url.removeprefix(f"{self}/"): file
            for file in self._remote_files(is_wanted)
        }
        here = (entry for entry in self.path.glob("*") if is_wanted(entry.name))
        for stale in {*self._local_files(*here)} - wanted.keys():
            stale.unlink(missing_ok=True)
        for local, file in wanted.items():
            buckets.place_for(file.url)  # It refuses a name that would lead outside the folder.
            buckets.download(file, local)

    def fetch_record(self) -> None:
        """Only what says which run this is, and whether it has finished."""
        for local in (self._record, self._result):
            if file := gcs.find(f"{self}/{local.name}"):
                buckets.download(file, local)
            else:
                local.unlink(missing_ok=True)

    def fetched(self, name: str) -> Path:
        [file] = buckets.matches(f"{self}/{name}")
        return buckets.download(file, self.path / name)

    def share(self, *entries: Path) -> None:
        self._check_held()
        for file in self._local_files(*entries):
            buckets.upload(file, f"{self}/{file.relative_to(self.path).as_posix()}")

    def start(self, record: RunRecord) -> None:
        super().start(record)
        self.share(self._record)

    def _replaced(self) -> Run:
        earlier = BucketRun(f"{self}/{REPLACED}")
        earlier._lease = self._lease
        return earlier

    def clear(self) -> None:
        self._remove_remote(self._result.name)
        for step in self.saved_steps():
            self.remove_checkpoint(str(step))
        self._delete(self._remote_files(self._record.name.__ne__))
        super().clear()

    def _discard(self) -> None:
        if files := gcs.objects_at(self._url):
            self._remove_remote(self._record.name)
            self._delete(files)
        super()._discard()

    def _copy_to(self, other: Run) -> None:
        self._check_held()
        for file in self._remote_files(self._record.name.__ne__):
            gcs.copy(file.url, f"{other}{file.url.removeprefix(self._url)}")
        other._copy_record_from(self)

    def _copy_record_from(self, other: Run) -> None:
        super()._copy_record_from(other)
        self.share(self._record)

    def finish(self, result: dict[str, Any]) -> None:
        self.share(self.vectors, self.metrics, self.tensorboard)
        super().finish(result)
        self.share(self._result)
        self._remove_remote(self.tokens.name, self.held_out.name)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        note = buckets.place_for(self._url, "leases") / LEASE
        self._lease = Lease(self._url, note)
        try:
            with self._lease.held():
                yield
        finally:
            self._lease = None

    def _check_held(self) -> None:
        if self._lease:
            self._lease.check()

    def check_usable(self) -> None:
        if stored := gcs.read(f"{self}/{self._record.name}"):
            is_usable = b'"library": "jaxemb"' in stored  # Another program may have that name too.
        else:
            files, folders = gcs.listing(f"{self}/")
            others = {*folders, *(file.url for file in files)}
            others -= {f"{self}/{name}" for name in (LEASE, LAUNCH_NOTES, gcs.PROBE)}
            is_usable = not (others or gcs.find(self._url))
        if not is_usable:
            raise self._not_a_run()

    def _remote_files(self, is_wanted: Callable[[str], bool]) -> list[gcs.Object]:
        """Those of the run's own entries that are wanted, by their names."""
        files, folders = gcs.listing(f"{self}/")
        files = [file for file in files if self._is_ours(file.name) and is_wanted(file.name)]
        for folder in folders:
            if self._is_ours(name := folder.rpartition("/")[2]) and is_wanted(name):
                files += gcs.listing(f"{folder}/", deep=True)[0]
        return files

    def _is_ours(self, name: str) -> bool:
        ours = [entry.name for entry in (self._record, *self._outputs)]
        return name in ours or self.names_counts(name)

    def _local_files(self, *entries: Path) -> list[Path]:
        ours = [entry for entry in entries if self._is_ours(entry.name)]
        files = (file for entry in ours for file in (entry, *entry.rglob("*")) if file.is_file())
        return [file for file in files if not file.name.endswith(PARTIAL_SUFFIX)]

    def _remove_remote(self, *names: str) -> None:
        for name in names:
            self._delete(gcs.objects_at(f"{self}/{name}"))

    def _delete(self, files: list[gcs.Object]) -> None:
        self._check_held()
        list(map_ahead(gcs.delete, (file.url for file in files), threads=16))


class Lease:
    """One trainer at a time in a folder on a bucket, by Cloud Storage's generation preconditions.

    The holder rewrites an object every few seconds. One whose generation stays the same for a
    minute has been left behind. No two clocks need agree. `note` is a file that only the holder of
    this machine's own lock on the run may touch.
    """

    def __init__(self, folder: str, note: Path) -> None:
        self._folder, self._url, self._note = folder, f"{folder}/{LEASE}", note
        self._token, self._generation = uuid.uuid4().hex.encode(), gcs.ABSENT
        self._renewed_at, self._turn = 0.0, threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._take()
        done = threading.Event()
        threading.Thread(target=self._keep, args=[done], daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with self._turn, contextlib.suppress(JaxembError):  # It then expires.
                gcs.delete(self._url, self._generation)
                self._note.unlink(missing_ok=True)

    def check(self) -> None:
        """Before each write. A process that was cut off or asleep may have lost the lease."""
        with self._turn:
            is_fresh = abs(time.time() - self._renewed_at) < SECONDS_TO_RENEW
            if not (is_fresh or self._write(self._generation)):
                raise JaxembError(
                    f"Another process has taken over {self._folder}, so this one writes no more."
                )

    def _take(self) -> None:
        earlier = self._note.read_bytes() if self._note.exists() else None
        with atomic_file(self._note, overwrite=True) as note:
            note.write(self._token)
        seen = found.generation if (found := gcs.find(self._url)) else gcs.ABSENT
        if found and not (earlier and gcs.read(self._url) == earlier):
            log.info("Waiting to see whether another process is training in %s.", self._folder)
            deadline = time.monotonic() + SECONDS_TO_EXPIRE - self._age(found)
            while (now := self._current()) == seen and time.monotonic() < deadline:
                time.sleep(SECONDS_TO_RENEW / 5)
            seen = now if now == gcs.ABSENT else seen
        if not self._write(seen):
            raise JaxembError(
                f"Another process is training in {self._folder}. Wait, or choose another --out."
            )

    def _age(self, lease: gcs.Object) -> int:
        """The whole seconds that have surely passed since it was written, by the bucket's clock."""
        gcs.write(probe := f"{self._folder}/{gcs.PROBE}", self._token)
        now = gcs.find(probe)
        gcs.delete(probe)
        return max(0, now.mtime - lease.mtime - 1) if now else 0

    def _current(self) -> str:
        return found.generation if (found := gcs.find(self._url)) else gcs.ABSENT

    def _write(self, over: str) -> bool:
        began = time.time()  # Unlike the monotonic clock, this runs while a laptop sleeps.
        new = gcs.write(self._url, self._token, over)
        # If the answer was lost, the second try failed on the first one's work.
        if not new and (now := self._current()) and gcs.read(self._url) == self._token:
            new = now
        if new:
            self._generation, self._renewed_at = new, began
        return bool(new)

    def _keep(self, done: threading.Event) -> None:
        while not done.wait(SECONDS_TO_RENEW):
            with self._turn, contextlib.suppress(JaxembError):  # The next check finds it out.
                if not done.is_set() and not self._write(self._generation):
                    return
