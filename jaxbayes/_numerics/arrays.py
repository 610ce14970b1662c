"""Bookkeeping for flat arrays that hold runs of unequal length."""

import numpy as np

VALUES_AT_ONCE = 2**17
"""A megabyte of float64, which stays in the processor's cache. It changes no answer."""


def leading(values: np.ndarray) -> np.ndarray:
    """Mark the first of each run of equal values."""
    first = np.ones(len(values), bool)
    first[1:] = values[1:] != values[:-1]
    return first


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For consecutive runs of these lengths, the run of each item and its place in it."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def blocks(count: int, most: int = 256, each: int = 1) -> list[np.ndarray]:
    """The integers below ``count``, in consecutive runs that are short enough to evaluate at once.

    An item takes ``each`` values, and a run holds at least one item and at most ``most`` values.
    """
    size = max(1, most // max(each, 1))
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]


def even_size(total: int, most: int, parts: int = 1) -> int:
    """The size, up to `most`, that cuts a total evenly into a multiple of `parts` pieces."""
    pieces = -(-total // (max(most, 1) * parts)) * parts
    return -(-total // pieces)
