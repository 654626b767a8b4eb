"""The TPU slices that `launch` creates, and those and the cards that `plan` compiles for."""

import importlib.util
import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from jaxemb.errors import JaxembError, suggest

DEFAULT = "v5e-8"


class Generation(NamedTuple):
    name: str
    cloud_name: str
    runtime: str  # The image of its machines.
    memory: int  # A chip's bytes.
    cores: int  # Those of a chip, where a slice's name counts cores and not chips.
    shapes: tuple[str, ...]


class Topology(NamedTuple):
    name: str
    accelerator_type: str  # gcloud's name for it.
    generation: Generation
    shape: str
    chips: int
    hosts: int
    memory: int
    platform: str = "tpu"


class Card(NamedTuple):
    """An NVIDIA card in its SXM form."""

    name: str
    model: str
    capability: int  # The major number of its compute capability.
    cores: int
    gigahertz: float
    memory: int
    bytes_a_second: int


class Cards(NamedTuple):
    name: str
    card: Card
    chips: int
    hosts: int
    memory: int
    platform: str = "gpu"


_GIB = 1 << 30
_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_SOLID = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")
_GENERATIONS = (
    Generation("v4", "v4", "tpu-ubuntu2204-base", 32 * _GIB, 2, _SOLID),
    Generation("v5e", "v5litepod", "v2-alpha-tpuv5-lite", 16 * _GIB, 1, _FLAT),
    Generation("v5p", "v5p", "v2-alpha-tpuv5", 95 * _GIB, 2, _SOLID),
    Generation("v6e", "v6e", "v2-alpha-tpuv6e", 32 * _GIB, 1, _FLAT),
)
_CARDS = (
    Card("a100", "NVIDIA A100-SXM4-80GB", 8, 108, 1.41, 85_100_068_864, 2_039_040_000_000),
    Card("a100-40gb", "NVIDIA A100-SXM4-40GB", 8, 108, 1.41, 42_298_834_944, 1_555_200_000_000),
    Card("h100", "NVIDIA H100 80GB HBM3", 9, 132, 1.98, 84_942_979_072, 3_352_320_000_000),
    Card("h200", "NVIDIA H200", 9, 132, 1.98, 151_397_597_184, 4_800_000_000_000),
)
_CARDS_IN_A_HOST, _MOST_CARDS = 8, 1024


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
    hosts = math.ceil(count / _CARDS_IN_A_HOST)
    return Cards(f"{card.name}-{count}", card, count, hosts, card.memory)


def topology_named(name: str, others: Iterable[str] = ()) -> Topology:
    """By our name, such as v5e-8, or gcloud's. `others` are further names to suggest."""
    known = [_slice(one, shape) for one in _GENERATIONS for shape in one.shapes]
    for topology in known:
        if name.lower() in (topology.name, topology.accelerator_type):
            return topology
    if _card_in(name):
        raise JaxembError(f"--topology {name} names NVIDIA cards, and a TPU slice is needed here.")
    names = [*(topology.name for topology in known), *others]
    raise JaxembError(f"Unknown --topology {name!r}. {suggest(name, names)}")


def has_compiler(platform: str) -> bool:
    """Whether XLA's compiler for "tpu" or "gpu" is installed. It needs no such device."""
    if platform == "tpu":
        return bool(importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH"))
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def _slice(generation: Generation, shape: str) -> Topology:
    chips = math.prod(map(int, shape.split("x")))
    hosts = 1 if generation.cores == 1 and chips <= 8 else max(1, chips // 4)
    size = chips * generation.cores
    name, cloud_name = f"{generation.name}-{size}", f"{generation.cloud_name}-{size}"
    return Topology(name, cloud_name, generation, shape, chips, hosts, generation.memory)


def _card_in(name: str) -> Card | None:
    model, _, count = name.lower().rpartition("-")
    return next((card for card in _CARDS if card.name == model and count.isdecimal()), None)
