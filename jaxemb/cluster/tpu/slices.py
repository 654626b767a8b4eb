"""Finds, creates, reaches and deletes a TPU slice, through `gcloud compute tpus`."""

import enum
import json
import logging
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.cluster.launch import Launch, ToolError
from jaxemb.config import flag
from jaxemb.distributed.topologies import topology_named
from jaxemb.errors import JaxembError
from jaxemb.io.paths import local_path

SECONDS_BETWEEN_LOOKS = 60.0
SECONDS_FOR_AN_ANSWER = 600.0
FAILURES_IN_A_ROW = 30
STARTUP_SCRIPT = "startup.sh"

_NODE, _REQUEST = "tpu-vm", "queued-resources"
_LABEL, _TEMPORARY, _KEPT = "jaxemb", "temporary", "kept"
_LOOKS_UNTIL_STUCK = 120
_KEY = "~/.ssh/google_compute_engine"

log = logging.getLogger(__name__)


class Phase(enum.StrEnum):
    ABSENT = "absent"
    CHANGING = "changing"
    READY = "ready"
    STOPPED = "stopped"
    PREEMPTED = "preempted"  # Its machines and their disks are gone, and only the name is left.
    RELEASED = "released"  # The same, by a user's wish.
    FAILED = "failed"
    BROKEN = "broken"  # Out of use, and perhaps with its disks.


_PHASES = {"READY": Phase.READY, "STOPPED": Phase.STOPPED, "FAILED": Phase.FAILED}
_PHASES |= dict.fromkeys(("PREEMPTED", "TERMINATED", "SUSPENDED"), Phase.PREEMPTED)
_PHASES |= dict.fromkeys(("UNKNOWN", "HIDDEN"), Phase.BROKEN)  # The first follows a failed repair.


class Found(NamedTuple):
    """The API's records of the machines and of a queued request for them. Either may be empty."""

    node: dict[str, Any]
    request: dict[str, Any]
    is_stuck: bool = False

    @property
    def label(self) -> str | None:
        """What `launch` marked it with, if it made it."""
        specs = self.request.get("tpu", {}).get("nodeSpec", [])
        nodes = [self.node, *(spec.get("node", {}) for spec in specs)]
        return next(filter(None, (node.get("labels", {}).get(_LABEL) for node in nodes)), None)

    @property
    def is_temporary(self) -> bool:
        return self.label == _TEMPORARY

    @property
    def state(self) -> str:
        """In the API's own word."""
        return str(self.node.get("state") or self.request.get("state", {}).get("state", "ABSENT"))

    @property
    def is_going(self) -> bool:
        states = {self.state, self.request.get("state", {}).get("state")}
        return bool(states & {"SUSPENDING", "DELETING"})

    @property
    def phase(self) -> Phase:
        queue = self.request.get("state", {})
        if not (self.node or self.request):
            return Phase.ABSENT
        if self.is_going:
            return Phase.CHANGING
        if self.is_stuck:
            return Phase.BROKEN
        if self.state == "SUSPENDED" and queue.get("stateInitiator") == "USER":
            return Phase.RELEASED
        return _PHASES.get(self.state, Phase.CHANGING)


class Slice:
    def __init__(self, launch: Launch, startup_script: str) -> None:
        self.name, self._launch, self._startup_script = launch.name, launch, startup_script
        self._options = options = launch.options
        self.topology = topology_named(options.topology)
        # Under a --name, an earlier run may have had its disk.
        is_shared = bool(options.name) and self.topology.hosts == 1 and not options.spot
        self.may_hold_a_run = is_shared or not launch.is_on_bucket
        self.may_exist = False  # And so cost money.
        self.is_new = False  # Whether this launch made it, and has started nothing on it.
        self.last_seen = Found({}, {})
        self._counted_on = False  # If it then goes, someone wants it gone.
        self._looks_changing = 0

    def find(self) -> Found:
        """By listing, where `describe` would fail alike for no slice and for no network."""
        found, options = Found(self._listed(_NODE), self._listed(_REQUEST)), self._options
        if self._launch.dry_run and (self.may_exist or options.action != "start"):
            node = {"state": "READY", "acceleratorType": self.topology.accelerator_type}
            labels = {"labels": {_LABEL: _KEPT if options.keep else _TEMPORARY}}
            found = Found(node | labels, {"name": self.name} if options.queued else {})
        self.may_exist = found.phase is not Phase.ABSENT
        is_changing = bool(found.node) and found.phase is Phase.CHANGING  # The queue has no limit.
        self._looks_changing = (self._looks_changing + 1) * is_changing
        self.last_seen = found._replace(is_stuck=self._looks_changing > _LOOKS_UNTIL_STUCK)
        return self.last_seen

    def find_patiently(self) -> Found:
        """Once there is a slice to wait for, one failed look must not abandon it."""
        for _ in range((FAILURES_IN_A_ROW - 1) * self.may_exist):
            try:
                return self.find()
            except ToolError as error:
                log.warning("%s Trying again.", error)
                time.sleep(SECONDS_BETWEEN_LOOKS)
        return self.find()

    def make_ready(self) -> Found:
        """From how it was last seen, reuses the slice or creates it. A dead one is cleared away."""
        found, created, told = self.last_seen, False, ""
        while found.phase is not Phase.READY:
            if found.phase is Phase.CHANGING:
                self._counted_on |= not found.is_going
                if told != found.state:
                    log.info("%s is %s. Waiting for it.", self.name, told := found.state)
                time.sleep(SECONDS_BETWEEN_LOOKS)
            elif self._counted_on and found.phase in (Phase.ABSENT, Phase.RELEASED):
                raise JaxembError(f"{self.name} was deleted meanwhile. Launch again for a new one.")
            elif created:
                cause = found.request.get("state", {}).get("failedData", {}).get("error", {})
                raise ToolError(
                    f"{self.name} is {found.state} before it was ever ready. "
                    + cause.get("message", "Launch again, or try another --zone.")
                )
            else:
                self._revive(found)
                created = self._counted_on = True
            found = self.find_patiently()
        self._counted_on = True
        chips = found.node.get("acceleratorType")
        if self._options.action == "start" and chips != self.topology.accelerator_type:
            raise JaxembError(
                f"The slice {self.name} is a {chips}, and --topology is {self.topology.name}. "
                "Change that, or choose another --name."
            )
        return found

    def delete(self, found: Found) -> None:
        while found.state == "PROVISIONING" or (found.request and found.state == "CREATING"):
            log.info("%s is %s, and can be deleted only after that.", self.name, found.state)
            time.sleep(SECONDS_BETWEEN_LOOKS)
            if (found := self.find_patiently()).is_stuck:
                break
        if found.phase is not Phase.ABSENT:
            self._launch.call(*self.deletion(found))
        self.may_exist = self._counted_on = self.is_new = False

    def deletion(self, found: Found) -> list[str]:
        """A queued request holds quota until it is deleted too, and takes its machines with it."""
        if found.request:
            return self._gcloud(_REQUEST, "delete", self.name, "--force")
        return self._gcloud(_NODE, "delete", self.name)

    def on_workers(self, script: str, timeout: float | None = None) -> str:
        """gcloud runs it again if the connection breaks, so twice must be as good as once."""
        words = self._over_ssh("ssh", self.name, "--worker=all")
        return self._launch.call(*words, f"--command={script}", timeout=timeout)

    def copy_to_workers(self, folder: Path, name: str, target: str) -> None:
        """`name` is relative to `folder`, since gcloud would take a colon in that for a host's."""
        words = self._over_ssh("scp", name, f"{self.name}:{target}", "--recurse", "--worker=all")
        # gcloud refuses several workers if there is an agent that lacks its key, needed or not.
        hides_agent = self.topology.hosts > 1 and not (self._launch.dry_run or _needs_agent())
        environment = {"SSH_AUTH_SOCK": ""} if hides_agent else {}
        self._launch.call(*words, folder=folder, environment=environment)

    def copy_from_worker(self, source: str, folder: Path, name: str) -> None:
        words = self._over_ssh("scp", f"{self.name}:{source}", name, "--recurse")
        self._launch.call(*words, folder=folder)

    def _listed(self, resource: str) -> dict[str, Any]:
        words = self._gcloud(resource, "list", "--format=json")
        try:
            records = json.loads(self._launch.call(*words, timeout=SECONDS_FOR_AN_ANSWER) or "[]")
        except json.JSONDecodeError as error:
            raise ToolError(f"gcloud's list of slices is not JSON: {error}.") from None
        except ToolError as error:
            unset = [f"--{name}" for name in ("zone", "project") if not vars(self._options)[name]]
            hint = f" If gcloud has no default, give {' and '.join(unset)}." if unset else ""
            raise ToolError(f"{error}{hint}") from None
        return next((one for one in records if one["name"].split("/")[-1] == self.name), {})

    def _revive(self, found: Found) -> None:
        if found.phase is Phase.STOPPED:
            log.info("Starting the stopped slice %s.", self.name)
            self._launch.call(*self._gcloud(_NODE, "start", self.name))
            return
        if found.phase is not Phase.ABSENT:
            self._check_replaceable(found)
            log.info("%s is %s, so it is made anew.", self.name, found.state)
            self.delete(found)
        self._create()

    def _check_replaceable(self, found: Found) -> None:
        if self._options.name and not found.label:  # A name that is made from `out` vouches for it.
            reason = "launch did not create it"
        elif self.may_hold_a_run and found.phase is Phase.BROKEN:
            reason = "its disk may have the only copy of a run"
        else:
            return
        raise JaxembError(
            f"The slice {self.name} is {found.state}, and {reason}, so it is left alone. Choose "
            f"another --name, or delete it yourself: {shlex.join(self.deletion(found))}"
        )

    def _create(self) -> None:
        options = self._options
        runtime = options.runtime_version or self.topology.generation.runtime
        flags = [f"--accelerator-type={self.topology.accelerator_type}"]
        flags += self._passed_on("spot", "reserved", "internal_ips", "reservation")
        flags += self._passed_on("network", "subnetwork", "service_account")
        if options.queued:
            flags += [f"--runtime-version={runtime}", f"--node-id={self.name}"]
        else:
            flags += [f"--version={runtime}"]
        flags += [f"--labels={_LABEL}={_KEPT if options.keep else _TEMPORARY}"]
        flags += [f"--metadata-from-file=startup-script={STARTUP_SCRIPT}"] * (not options.keep)
        is_reserved = options.reserved or options.reservation
        how = "spot" if options.spot else "reserved" if is_reserved else "on demand"
        self._launch.announce(f"Creating {self.name}, {how}.")
        self.may_exist = self.is_new = True
        words = _REQUEST if options.queued else _NODE, "create", self.name, *flags
        command = self._gcloud(*words, alpha=bool(options.reservation))
        with tempfile.TemporaryDirectory(prefix="jaxemb-") as folder:
            Path(folder, STARTUP_SCRIPT).write_text(self._startup_script)
            try:
                self._launch.call(*command, folder=Path(folder))
            except ToolError as error:
                if not re.search("(?i)already.exists", str(error)):
                    raise
                self.is_new = False  # Another launch has made it since we looked.
                if self.find_patiently().phase is Phase.ABSENT:
                    raise

    def _over_ssh(self, *words: str) -> list[str]:
        by_iap = self._options.tunnel_through_iap
        way = ["--tunnel-through-iap"] if by_iap else ["--internal-ip"] * self._options.internal_ips
        return self._gcloud(_NODE, *words, *way, alpha=by_iap)

    def _gcloud(self, *words: str, alpha: bool = False) -> list[str]:
        place = self._passed_on("zone", "project")
        return ["gcloud", *["alpha"] * alpha, "compute", "tpus", *words, *place, "--quiet"]

    def _passed_on(self, *names: str) -> list[str]:
        """Those of these options that are set, as gcloud's flags of the same names."""
        given = {flag(name): value for name in names if (value := vars(self._options)[name])}
        return [name if value is True else f"{name}={value}" for name, value in given.items()]


def check_ssh() -> None:
    for program in ("ssh", "scp", "ssh-keygen"):
        if not shutil.which(program):
            raise JaxembError(f"{program} is not on PATH, and gcloud needs it. Install OpenSSH.")
    if _needs_agent() and not _succeeds("ssh-add", "-T", f"{local_path(_KEY)}.pub"):
        raise JaxembError(
            f"The ssh key {_KEY} has a passphrase, or cannot be read, and is not in ssh-agent. "
            f"Run `ssh-add {_KEY}`."
        )


def _needs_agent() -> bool:
    """Whether the key has a passphrase. One that gcloud has yet to make will have none."""
    key = local_path(_KEY)
    return key.exists() and not _succeeds("ssh-keygen", "-y", "-P", "", "-f", str(key))


def _succeeds(*words: str) -> bool:
    return not subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True).returncode
