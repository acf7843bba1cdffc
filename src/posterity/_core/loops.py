"""Whole-array operations as loops: Numba's own allocate, or take seconds to compile."""

import numpy as np

from posterity._core.jit import kernel, portable

_SCANNED = 16  # so few numbers are quicker to count than to bisect


@kernel(inline=True)
def fill(vector: np.ndarray, value: float) -> None:
    for index in range(len(vector)):
        vector[index] = value


@kernel(inline=True)
def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@kernel(inline=True)
def copy_rows(target: np.ndarray, source: np.ndarray) -> None:
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[row, column] = source[row, column]


@kernel(inline=True)
def largest_size(vector: np.ndarray) -> float:
    largest = 0.0
    for index in range(len(vector)):
        largest = max(largest, abs(vector[index]))
    return largest


@kernel(inline=True)
def alternating(index: int, count: int, lap: int) -> int:
    """Laps that alternate in direction cross a chain in two, whichever way it runs."""
    return index if lap % 2 == 0 else count - 1 - index


@portable
def search(cumulative: np.ndarray, start: int, stop: int, target: float) -> int:
    """The first position from `start` whose total passes `target`, or else the last."""
    stop -= 1
    while stop - start > _SCANNED:
        middle = (start + stop) >> 1
        if cumulative[middle] > target:
            stop = middle
        else:
            start = middle + 1
    for position in range(np.uint64(start), np.uint64(stop)):
        start += cumulative[position] <= target
    return start
