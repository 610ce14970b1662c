"""Sum a density over a product grid, a tile of lines at a time, without ever holding all of it.

A line runs along the last axis. The axes stay apart inside the kernel, so whatever depends on the
line alone, or on the place along it alone, is computed once. Each tile is reduced on the device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbayes._backend.dispatch import Job, Runner, Tile
from jaxbayes._backend.lower import Emitter
from jaxbayes._core.density import LOG_ZERO
from jaxbayes._ir.node import Node
from jaxbayes._ir.special import broadcast_to
from jaxbayes._numerics.arrays import even_size

_TILE = 1 << 17
"""Nodes in a tile: enough to hide a call, while their accumulators stay in a core's cache."""
_LEAST_LINES = 16
"""A long line is cut so that a tile has this many, over which the work along it is shared."""
_LANES = 16
"""A longer line is padded to a multiple of this, as XLA vectorises some other lengths badly."""
_SAMPLED_LINES = 16
"""The heaviest lines of a tile are kept node by node, for the rule's estimate of its error."""
_HEADROOM = 300.0
"""Sums are rescaled only when a tile is this many nats above their scale, far short of overflow."""


class _TileSums(NamedTuple):
    zero_end: bool
    """Whether any line ends in zero density."""
    top: float
    """The highest log density, to which the rest is relative."""
    lines: np.ndarray
    along: np.ndarray
    heaviest_lines: np.ndarray


@cache
def _reduction(separate: bool, sampled: int) -> Tile:
    """Reduces a tile to one array: whether it is unsafe, and then the fields of `_TileSums`."""

    def tile(output: Node, on_host: bool, outer: Any, inner: Any, *data: Any) -> Any:
        """The last row of `outer` and of `inner` is 0 for a true node and -inf for padding."""
        emitter = Emitter([*outer[:-1], inner[0]], data[0], data[1:], True, on_host, separate)
        logs = broadcast_to(emitter(output), (outer.shape[1], inner.shape[2]))
        zero_end = ~(logs[:, :: max(logs.shape[1] - 1, 1)] > LOG_ZERO).all()
        logs += outer[-1] + inner[-1]
        top = jnp.maximum(logs.max(), LOG_ZERO)
        weights = jnp.exp(logs - top)
        head = jnp.stack([jnp.asarray(emitter.unsafe, float), zero_end, top])
        lines, along = weights @ jnp.ones(logs.shape[1]), jnp.ones(logs.shape[0]) @ weights
        sample = weights[jnp.argsort(-lines)[:sampled]]
        return jnp.concatenate([head, lines, along, sample.ravel()])

    return tile


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    """Coordinates ``(k, n)`` as ``(k + 1, length)``, whose last row marks the padding."""
    k, n = values.shape
    padded = np.empty((k + 1, length))
    padded[:k, :n], padded[:k, n:] = values, values[:, -1:]
    padded[k, :n], padded[k, n:] = 0, -np.inf
    return padded


def product_sums(
    runner: Runner, axes: Sequence[np.ndarray], tick: Callable[[int], object] | None = None
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray, bool]:
    """The sums of the density over the nodes of these axes, as the midpoint rule takes them.

    They are a log scale and, relative to it, the sum of each line, the sum over lines at each node
    of the last axis, and the values along the heaviest lines; then whether a line ends in zero.
    """
    *others, last = axes
    shape = tuple(map(len, others))
    count, tile = math.prod(shape), min(runner.most_points, _TILE * runner.scale)
    width = even_size(len(last), tile // min(count, _LEAST_LINES))
    width += -width % _LANES if width > _LANES else 0
    across = -(-len(last) // width)
    height = even_size(count, tile // width, runner.workers if across == 1 else 1)
    sampled = min(_SAMPLED_LINES, height) if across == 1 else 0

    def job(number: int) -> Job:
        first, start = number // across * height, number % across * width
        index = np.unravel_index(np.arange(first, min(first + height, count)), shape or (1,))
        outer = np.array([axis[i] for axis, i in zip(others, index)]).reshape(-1, len(index[0]))
        inner = last[None, start : start + width]
        return _padded(outer, height)[:, :, None], _padded(inner, width)[:, None], None

    def results() -> Iterator[tuple[int, _TileSums]]:
        numbers: Sequence[int] = range(-(-count // height) * across)
        for separate in (True, False):
            tiles = runner.map(_reduction(separate, sampled), job, numbers, height * width)
            unsafe = []
            for number, result in zip(numbers, tiles):
                if result[0]:
                    unsafe.append(number)
                else:
                    by_line, rest = result[3 : 3 + height], result[3 + height :]
                    parts = by_line, rest[:width], rest[width:]
                    yield number, _TileSums(bool(result[1]), result[2], *parts)
            numbers = unsafe

    top, heaviest, sample = LOG_ZERO, -np.inf, np.zeros(sampled * width)
    lines, along, any_zero_end = np.zeros(count), np.zeros(len(last)), False
    for number, sums in results():
        any_zero_end |= sums.zero_end
        first, start = number // across * height, number % across * width
        if sums.top > top + _HEADROOM:
            scale, top = math.exp(top - sums.top), sums.top
            lines, along = lines * scale, along * scale
        tile_lines, tile_along = lines[first : first + height], along[start : start + width]
        scale = math.exp(sums.top - top)
        tile_lines += scale * sums.lines[: len(tile_lines)]
        tile_along += scale * sums.along[: len(tile_along)]
        if sums.top > heaviest:
            heaviest, sample = sums.top, sums.heaviest_lines
        if tick:
            tick(len(tile_lines) * len(tile_along))
    sample = sample.reshape(sampled, across * width)[:, : len(last)]
    return top, lines.reshape(shape), along, sample, any_zero_end
