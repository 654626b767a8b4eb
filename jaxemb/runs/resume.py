"""Opens a run directory for a command, and decides whether that resumes the run."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxemb.config import Config, RunConfig, flag, is_tokenizer_file
from jaxemb.distributed import hosts
from jaxemb.errors import JaxembError
from jaxemb.io import buckets, gcs
from jaxemb.io.paths import PathLike, local_path
from jaxemb.runs.bucket import run_to_train
from jaxemb.runs.directory import Run, RunRecord
from jaxemb.version import __version__

_SHARED = "a folder that all the hosts share, or gs://BUCKET/PATH"
_RECORDED_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "rjieba", "tokenizers")
_DIFFERENCES = {
    "corpus": "was trained on another corpus: {before}. Now there are {now}, and the text differs",
    "valid": "has other held-out text: --valid was {before} and is now {now}",
    "source": "had {before} for SOURCE, and {now} now has other content",
    "learner": "has parameters or an optimiser of other shapes",
    "batches": "began with other batches",
    "initial_params": "began with other initial_params",
}
_DIFFERENCE = "began with other content for {flag}, {before}, than {now} has now"


log = logging.getLogger(__name__)


class Attempt:
    """One command's hold on a run directory.

    `record` is the run's for as long as the command agrees with it, and None if the run is to start
    afresh. A difference is an error, unless the command may `overwrite` the run. Even then a
    stopped run is resumed, since that ends as starting again would.
    """

    def __init__(self, run: Run, *, overwrite: bool) -> None:
        self.run, self.overwrite = run, overwrite
        self.record: RunRecord | None = None
        self.owner: object = None  # A temporary directory lasts as long as this does.

    @property
    def is_finished(self) -> bool:
        return bool(self.record and self.run.result())

    @property
    def has_checkpoint(self) -> bool:
        return bool(self.record and self.run.saved_steps())

    def compare_settings(self, kind: str, requested: RunConfig, given: Mapping[str, Any]) -> None:
        """This comes first. `kind` is a model's name or "fine-tuning"."""
        self.record = record = self.run.record()
        if not record or not (self.has_checkpoint or self.is_finished):  # There is nothing to lose.
            self.record = None
        elif difference := _difference(record, kind, requested, given):
            self.differs(difference)
        elif self.overwrite:
            same_devices = requested.devices in (
                record.requested["devices"],
                record.config["devices"],
            )
            self.record = record if same_devices and not self.is_finished else None

    def compare(self, role: str, name: str | None, digest: str | None) -> None:
        """Compares the content of an input, such as the "corpus", with the run's."""
        if self.record and (before := _stored_input(self.record, role))[1] != digest:
            names = {"before": before[0] or "not given", "now": name or "not given"}
            self.differs(_DIFFERENCES.get(role, _DIFFERENCE).format(flag=flag(role), **names))

    def compare_start(self, role: str, name: str, digest: Callable[[], str]) -> None:
        """Likewise for what only a new run needs, and which therefore need not be there still."""
        if not self.record:
            return
        before, stored = _stored_input(self.record, role)
        try:
            now = digest() if stored or name != before else None
        except JaxembError:
            if name != before or self.overwrite:
                raise
        else:
            self.compare(role, name, now)

    def differs(self, difference: str) -> None:
        if not self.overwrite:
            raise JaxembError(
                f"{self.run} {difference}. Choose another --out, or pass --overwrite to start it "
                "again."
            )
        self.record = None

    def settings(self, requested: Config) -> Config:
        """A run that is resumed keeps the automatic choices made when it started."""
        stored = self.record.config if self.record else {}
        fixed = (
            one.name for one in dataclasses.fields(requested) if not one.metadata["may_change"]
        )
        return dataclasses.replace(requested, **{n: stored[n] for n in fixed if n in stored})

    def devices(self, requested: int | None, useful_cores: int) -> list[Any]:
        """As many as the run had, if it can have them."""
        from jaxemb.distributed.parallel import training_devices

        record = self.record
        before = record.config["devices"] if record else None
        devices = training_devices(requested, useful_cores=useful_cores, before=before)
        if record and (platform := devices[0].platform) != record.platform:
            devices = training_devices(requested, useful_cores=useful_cores, before=None)
            platforms = map(str.upper, (record.platform, platform))
            log.warning("The run began on a %s, and JAX now has a %s.", *platforms)
        if before and before != len(devices):
            log.warning(
                "The run began on %d devices and resumes with %d, so its weights will differ a "
                "little from an unbroken run's.",
                *(before, len(devices)),
            )
        return devices

    def start(
        self,
        model: str,
        requested: RunConfig,
        given: Mapping[str, Any],
        resolved: RunConfig,
        devices: Sequence[Any],
        inputs: dict[str, Any],
        tuning: dict[str, Any] | None = None,
    ) -> None:
        """Makes this a new run. Any refusal must come before."""
        settings = (dict(given), dataclasses.asdict(requested), dataclasses.asdict(resolved))
        platform = devices[0].platform
        self.record = RunRecord(model, platform, *settings, inputs, library_versions(), tuning)
        self.run.start(self.record)

    def agree(self, *, tokens: bool = False) -> None:
        """Gives every process the first one's decision, and the run's files. All call this."""
        if not hosts.gather(bool(self.record))[0]:
            self.record = None
            return

        def look() -> RunRecord | None:
            if not hosts.is_first():
                self.run.fetch(tokens=tokens)
            return self.run.record()

        self.record = record = hosts.together(look)
        seen = repr(record and dataclasses.astuple(record)).encode(errors="backslashreplace")
        if len({*hosts.gather(hashlib.sha256(seen).hexdigest())}) > 1 or not record:
            raise JaxembError(
                f"The processes do not see the same {self.run}. Give --out {_SHARED}."
            )


@contextlib.contextmanager
def open_run(out: PathLike | None, *, overwrite: bool) -> Iterator[Attempt]:
    """Holds the directory, or without `out` a temporary one. Every process calls this."""
    if out is None and hosts.count() > 1:
        raise JaxembError(f"Several processes need `out`: {_SHARED}.")
    run = run_to_train(tempfile.mkdtemp(prefix="jaxemb-") if out is None else out)
    remove = functools.partial(shutil.rmtree, run.path, ignore_errors=True)
    try:
        with contextlib.ExitStack() as stack:
            hosts.on_first(lambda: stack.enter_context(run.claim()))
            yield (attempt := Attempt(run, overwrite=overwrite))
    except BaseException:
        if out is None and run.saved_steps():
            log.warning("The unfinished run is kept. To resume it, pass out=%r.", str(run))
        elif out is None:
            remove()
        raise
    if out is None:
        remove() if attempt.owner is None else weakref.finalize(attempt.owner, remove)


def check_spared(run: Run, source: PathLike | None, role: str) -> None:
    """Raises if starting the run again would remove the model that it starts from."""
    if not source:
        return
    if buckets.is_url(source):
        is_part = f"{gcs.checked(source)}/".startswith(f"{run}/")
    else:
        is_part = run.would_replace(local_path(source))
    if is_part:
        raise JaxembError(f"{role} and --out are the same run, which would be lost. Change --out.")


def _stored_input(record: RunRecord, role: str) -> tuple[str | None, str | None]:
    """Its name and its digest."""
    if role == "corpus":
        return "{tokens:,} tokens from {name}".format_map(record.corpus), record.corpus["digest"]
    if isinstance(entry := record.corpus.get(role), dict):
        return entry.get("name") or record.config.get(role), entry["digest"]
    return record.requested.get(role), entry


def _difference(
    record: RunRecord, kind: str, requested: RunConfig, given: Mapping[str, Any]
) -> str | None:
    if record.kind != kind:
        return f"is a run of {record.kind}, not {kind}"
    differences, same_preset = [], given.get("preset") == record.given.get("preset")
    for field in dataclasses.fields(requested):
        if same_preset and field.name not in (*given, *record.given):
            continue  # The run keeps its own, even if this version has another default.
        now = getattr(requested, field.name)
        # A setting that is newer than the run had its default then.
        asked = record.requested.get(field.name, field.default)
        used = record.config.get(field.name, field.default)
        if now and used and _names_content(field.name, now) and _names_content(field.name, used):
            continue  # What they name is compared instead.
        if now not in (asked, used) and not field.metadata["may_change"]:
            differences.append(f"{flag(field.name)} was {_show(used)} and is now {_show(now)}")
    return f"has other settings: {'; '.join(differences)}" if differences else None


def _names_content(name: str, value: Any) -> bool:
    return name == "init" or (name == "tokenizer" and is_tokenizer_file(value))


def _show(value: Any) -> str:
    return "not given" if value is None else repr(value)


def library_versions() -> dict[str, str]:
    versions = {"jaxemb": __version__}
    for name in _RECORDED_LIBRARIES:
        # Some are imported only for the text that needs them.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
