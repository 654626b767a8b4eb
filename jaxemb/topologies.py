"""The TPU slices that `launch` creates and `plan` compiles for."""

import math
from typing import NamedTuple

from jaxemb.errors import JaxembError, suggest

DEFAULT = "v5e-8"

_GIB = 1 << 30
_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_SOLID = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")


class Generation(NamedTuple):
    name: str
    cloud_name: str
    runtime: str  # The image of its machines.
    memory: int  # A chip's bytes.
    cores: int  # Those of a chip, where a slice's name counts cores and not chips.
    shapes: tuple[str, ...]


_GENERATIONS = (
    Generation("v4", "v4", "tpu-ubuntu2204-base", 32 * _GIB, 2, _SOLID),
    Generation("v5e", "v5litepod", "v2-alpha-tpuv5-lite", 16 * _GIB, 1, _FLAT),
    Generation("v5p", "v5p", "v2-alpha-tpuv5", 95 * _GIB, 2, _SOLID),
    Generation("v6e", "v6e", "v2-alpha-tpuv6e", 32 * _GIB, 1, _FLAT),
)


class Topology(NamedTuple):
    generation: Generation
    shape: str

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.shape.split("x")))

    @property
    def hosts(self) -> int:
        return 1 if self.generation.cores == 1 and self.chips <= 8 else max(1, self.chips // 4)

    @property
    def name(self) -> str:
        return f"{self.generation.name}-{self.chips * self.generation.cores}"

    @property
    def accelerator_type(self) -> str:
        """gcloud's name for it."""
        return f"{self.generation.cloud_name}-{self.chips * self.generation.cores}"


def topology_named(name: str) -> Topology:
    """By our name, such as v5e-8, or gcloud's."""
    known = [Topology(kind, shape) for kind in _GENERATIONS for shape in kind.shapes]
    for topology in known:
        if name.lower() in (topology.name, topology.accelerator_type):
            return topology
    raise JaxembError(f"Unknown --topology {name!r}. {suggest(name, (t.name for t in known))}")
