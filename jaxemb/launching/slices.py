"""A TPU slice, through `gcloud compute tpus`."""

import enum
import json
import logging
import time
from pathlib import Path
from typing import Any, NamedTuple

from jaxemb.errors import JaxembError
from jaxemb.launching.options import LaunchOptions
from jaxemb.launching.tools import ToolError, Tools
from jaxemb.topologies import topology_named

SECONDS_BETWEEN_LOOKS = 60.0
SECONDS_FOR_AN_ANSWER = 600.0

_NODE, _REQUEST = "tpu-vm", "queued-resources"

log = logging.getLogger(__name__)


class Phase(enum.StrEnum):
    ABSENT = "absent"
    CHANGING = "changing"
    READY = "ready"
    STOPPED = "stopped"
    PREEMPTED = "preempted"  # Its machines and their disks are gone, and only the name is left.
    RELEASED = "released"  # The same, by a user's wish.
    FAILED = "failed"


class Found(NamedTuple):
    """The API's records of the machines and of a queued request for them. Either may be empty."""

    node: dict[str, Any]
    request: dict[str, Any]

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
        if self.state == "SUSPENDED" and queue.get("stateInitiator") == "USER":
            return Phase.RELEASED
        if self.state in ("PREEMPTED", "TERMINATED", "SUSPENDED"):
            return Phase.PREEMPTED
        settled = {"READY": Phase.READY, "STOPPED": Phase.STOPPED, "FAILED": Phase.FAILED}
        return settled.get(self.state, Phase.CHANGING)


class Slice:
    def __init__(self, name: str, options: LaunchOptions, tools: Tools) -> None:
        self.name, self.tools, self._options = name, tools, options
        self.topology = topology_named(options.topology)
        self.may_exist = False  # And so cost money.
        self._counted_on = False  # If it then goes, someone wants it gone.

    def command(self, *words: str) -> list[str]:
        place = {"zone": self._options.zone, "project": self._options.project}
        flags = [f"--{name}={value}" for name, value in place.items() if value]
        return ["gcloud", "compute", "tpus", *words, *flags, "--quiet"]

    def find(self) -> Found:
        """By listing, where `describe` would fail alike for no slice and for no network."""
        found = Found(self._listed(_NODE), self._listed(_REQUEST))
        if self.tools.dry_run and (self.may_exist or self._options.action != "start"):
            node = {"state": "READY", "acceleratorType": self.topology.accelerator_type}
            found = Found(node, {"name": self.name} if self._options.queued else {})
        self.may_exist = found.phase is not Phase.ABSENT
        return found

    def _listed(self, kind: str) -> dict[str, Any]:
        words = self.command(kind, "list", "--format=json")
        try:
            records = json.loads(self.tools.run(*words, timeout=SECONDS_FOR_AN_ANSWER) or "[]")
        except json.JSONDecodeError as error:
            raise ToolError(f"gcloud's list of slices is not JSON: {error}.") from None
        except ToolError as error:
            unset = [f"--{name}" for name in ("zone", "project") if not vars(self._options)[name]]
            hint = f" If gcloud has no default, give {' and '.join(unset)}." if unset else ""
            raise ToolError(f"{error}{hint}") from None
        return next((one for one in records if one["name"].split("/")[-1] == self.name), {})

    def make_ready(self) -> None:
        """Reuses the slice, or creates it. What is left of a dead one is cleared away first."""
        created, told = False, ""
        while (found := self.find()).phase is not Phase.READY:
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
        self._counted_on = True
        if (kind := found.node.get("acceleratorType")) != self.topology.accelerator_type:
            raise JaxembError(
                f"The slice {self.name} is a {kind}, and --topology is {self.topology.name}. "
                "Change that, or choose another --name."
            )

    def _revive(self, found: Found) -> None:
        if found.phase is Phase.STOPPED:
            log.info("Starting the stopped slice %s.", self.name)
            self.tools.run(*self.command(_NODE, "start", self.name))
            return
        if found.phase is not Phase.ABSENT:
            log.info("%s is %s, so it is made anew.", self.name, found.state)
            self.delete(found)
        options = self._options
        runtime = options.runtime_version or self.topology.generation.runtime
        flags = [f"--accelerator-type={self.topology.accelerator_type}", *["--spot"] * options.spot]
        if options.queued:
            flags += [f"--runtime-version={runtime}", f"--node-id={self.name}"]
        else:
            flags += [f"--version={runtime}"]
        self.say(f"Creating {self.name}, {'spot' if options.spot else 'on demand'}.")
        self.may_exist = True
        kind = _REQUEST if options.queued else _NODE
        self.tools.run(*self.command(kind, "create", self.name, *flags))

    def delete(self, found: Found) -> None:
        """A queued request holds quota until it is deleted too, and takes its machines with it."""
        if found.request:
            force = ["--force"] * (bool(found.node) or self._options.action == "delete")
            self.tools.run(*self.command(_REQUEST, "delete", self.name, *force))
        elif found.node:
            self.tools.run(*self.command(_NODE, "delete", self.name))
        self.may_exist = self._counted_on = False

    def on_workers(self, script: str, timeout: float | None = None) -> str:
        """gcloud runs it again if the connection breaks, so twice must be as good as once."""
        words = self.command(_NODE, "ssh", self.name, "--worker=all")
        return self.tools.run(*words, f"--command={script}", timeout=timeout)

    def copy_to_workers(self, folder: Path, name: str, target: str) -> None:
        """`name` is relative to `folder`, since gcloud would take a colon in that for a host's."""
        words = [name, f"{self.name}:{target}", "--recurse", "--worker=all"]
        self.tools.run(*self.command(_NODE, "scp", *words), folder=folder)

    def say(self, message: str) -> None:
        if not self.tools.dry_run:
            log.info("%s", message)
