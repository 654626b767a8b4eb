"""The TPU slices that `launch` creates, and those and the cards that `plan` compiles for."""

import math
from collections.abc import Iterable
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
    def memory(self) -> int:
        return self.generation.memory

    @property
    def platform(self) -> str:
        return "tpu"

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


class Card(NamedTuple):
    """An NVIDIA card in its SXM form."""

    name: str
    model: str
    capability: int  # The major number of its compute capability.
    cores: int
    gigahertz: float
    memory: int
    bytes_a_second: int


_CARDS = (
    Card("a100", "NVIDIA A100-SXM4-80GB", 8, 108, 1.41, 85_100_068_864, 2_039_040_000_000),
    Card("a100-40gb", "NVIDIA A100-SXM4-40GB", 8, 108, 1.41, 42_298_834_944, 1_555_200_000_000),
    Card("h100", "NVIDIA H100 80GB HBM3", 9, 132, 1.98, 84_942_979_072, 3_352_320_000_000),
    Card("h200", "NVIDIA H200", 9, 132, 1.98, 151_397_597_184, 4_800_000_000_000),
)
_CARDS_IN_A_HOST, _MOST_CARDS = 8, 1024


class Cards(NamedTuple):
    card: Card
    chips: int

    @property
    def memory(self) -> int:
        return self.card.memory

    @property
    def platform(self) -> str:
        return "gpu"

    @property
    def hosts(self) -> int:
        return math.ceil(self.chips / _CARDS_IN_A_HOST)

    @property
    def name(self) -> str:
        return f"{self.card.name}-{self.chips}"


def _slices() -> dict[str, Topology]:
    return {
        (one := Topology(kind, shape)).name: one for kind in _GENERATIONS for shape in kind.shapes
    }


def topology_named(name: str, others: Iterable[str] = ()) -> Topology:
    """By our name, such as v5e-8, or gcloud's. `others` are further names to suggest."""
    for topology in (known := _slices()).values():
        if name.lower() in (topology.name, topology.accelerator_type):
            return topology
    if _card_in(name):
        raise JaxembError(f"--topology {name} names NVIDIA cards, and a TPU slice is needed here.")
    raise JaxembError(f"Unknown --topology {name!r}. {suggest(name, [*known, *others])}")


def accelerators_named(name: str) -> Topology | Cards:
    """A TPU slice, or so many cards, such as h100-8."""
    if not (card := _card_in(name)):
        return topology_named(name, (f"{card.name}-8" for card in _CARDS))
    count = int(name.rpartition("-")[2])
    if not 0 < count <= _MOST_CARDS or (count > _CARDS_IN_A_HOST and count % _CARDS_IN_A_HOST):
        raise JaxembError(
            f"--topology {name} needs 1 to {_CARDS_IN_A_HOST} cards, or whole hosts of "
            f"{_CARDS_IN_A_HOST} up to {_MOST_CARDS:,}."
        )
    return Cards(card, count)


def _card_in(name: str) -> Card | None:
    kind, _, count = name.lower().rpartition("-")
    return next((card for card in _CARDS if card.name == kind and count.isdecimal()), None)
