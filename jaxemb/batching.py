"""Streams are worked through in batches of bounded size."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int

Item = TypeVar("Item")
Result = TypeVar("Result")


def batches_by_size(
    items: Iterable[Item], size_of: Callable[[Item], int], limit: int
) -> Iterator[list[Item]]:
    """Groups items in order, closing a batch as soon as its sizes add up to `limit`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def one_behind(items: Iterable[Item]) -> Iterator[Item]:
    """Yields each item once the next is begun, so that a device works while the host does."""
    following: list[Any] = [None]
    return (item for item, _ in itertools.pairwise(itertools.chain(items, following)))


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = 2
) -> Iterator[Result]:
    """`map`, with threads at work on the next few items. Only the caller's thread reads `items`."""
    with ThreadPoolExecutor(threads) as pool:
        begun: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            begun.append(pool.submit(function, item))
            if len(begun) > threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()


def ranges_by_size(sizes: Int[np.ndarray, " N"], limit: int) -> Iterator[range]:
    """Cuts range(N) into runs whose sizes add up to at most `limit`. A larger item stands alone."""
    before = np.concatenate([[0], sizes.cumsum()])
    start = 0
    while start < len(sizes):
        stop = max(start + 1, int(before.searchsorted(before[start] + limit, side="right")) - 1)
        yield range(start, stop)
        start = stop


def round_up(size: Any, multiple: int) -> Any:
    return size + -size % multiple


def power_of_two(size: int, least: int = 1) -> int:
    """Rounds a size up, so that few shapes are ever compiled."""
    return max(least, 1 << (size - 1).bit_length())
