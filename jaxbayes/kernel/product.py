"""Sum a density over a product grid, a tile of lines at a time, without ever holding it whole.

A line runs along the last axis. The axes stay apart inside the kernel, so whatever depends on the
line alone, or on the place along it alone, is computed once. Each tile is reduced on the device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbayes.density import FLOOR
from jaxbayes.kernel.dispatch import CORES, Runner
from jaxbayes.kernel.graph import Node
from jaxbayes.kernel.lower import Emitter
from jaxbayes.kernel.special import spread

_TILE = 1 << 17
"""Nodes in a tile: enough to hide a call, while their accumulators stay in a core's cache."""
_LEAST_LINES = 16
"""A long line is cut so that a tile has this many, over which the work along it is shared."""
_SAMPLED_LINES = 16


def _reduced(
    separate: bool, output: Node, outer: Any, inner: Any, scalars: Any, *arrays: Any
) -> Any:
    """The last row of `outer` and of `inner` is 0 for a true node and -inf for padding."""
    emitter = Emitter([*outer[:-1], inner[0]], scalars, arrays, True, separate)
    logs = spread(emitter(output), (outer.shape[1], inner.shape[2])) + outer[-1] + inner[-1]
    top = jnp.maximum(logs.max(), FLOOR)
    weights = jnp.exp(logs - top)
    head = jnp.stack([jnp.asarray(emitter.unsafe, float), top])
    lines, along = weights @ jnp.ones(logs.shape[1]), jnp.ones(logs.shape[0]) @ weights
    return jnp.concatenate([head, lines, along]), weights


def _separated_tile(*arguments: Any) -> Any:
    return _reduced(True, *arguments)


def _plain_tile(*arguments: Any) -> Any:
    return _reduced(False, *arguments)


def _even(total: int, most: int, parts: int = 1) -> int:
    """The size, up to `most`, that cuts a total evenly into a multiple of `parts` pieces."""
    pieces = -(-total // (max(most, 1) * parts)) * parts
    return -(-total // pieces)


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    """Coordinates ``(k, n)`` as ``(k + 1, length)``, whose last row marks the padding."""
    k, n = values.shape
    padded = np.empty((k + 1, length))
    padded[:k, :n], padded[:k, n:] = values, values[:, :1]
    padded[k, :n], padded[k, n:] = 0, -np.inf
    return padded


def product_sums(
    runner: Runner, axes: Sequence[np.ndarray], tick: Callable[[int], object] | None = None
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """The sums of the density over the nodes of these axes, as `grid.midpoint.Product` has them."""
    *others, last = axes
    shape = tuple(map(len, others))
    count, tile = math.prod(shape), min(runner.room, _TILE * runner.scale)
    width = _even(len(last), tile // min(count, _LEAST_LINES))
    height = _even(count, tile // width, CORES if width == len(last) else 1)
    arguments = runner.arguments

    def job(corner: int) -> tuple[int, int, np.ndarray, Any]:
        first, start = (i * size for i, size in zip(divmod(corner, across), (height, width)))
        index = np.unravel_index(np.arange(first, min(first + height, count)), shape or (1,))
        outer = np.array([axis[i] for axis, i in zip(others, index)]).reshape(
            len(others), len(index[0])
        )
        place = (
            _padded(outer, height)[:, :, None],
            _padded(last[None, start : start + width], width)[:, None],
        )
        for variant in (_separated_tile, _plain_tile):
            sums, weights = runner.run(variant, *place, *arguments)
            if not (sums := np.asarray(sums))[0]:
                break
        return first, start, sums[1:], weights

    across = -(-len(last) // width)
    top, heaviest, sample = FLOOR, -np.inf, np.zeros((0, len(last)))
    lines, along = np.zeros(count), np.zeros(len(last))
    corners = range(-(-count // height) * across)
    for first, start, sums, weights in runner.each(job, corners, height * width):
        if sums[0] > top + 300:  # sums are rescaled only when they might otherwise overflow
            scale, top = math.exp(top - sums[0]), sums[0]
            lines, along = lines * scale, along * scale
        own_lines, own_along = lines[first : first + height], along[start : start + width]
        scaled = sums[1:] * math.exp(sums[0] - top)
        own_lines += scaled[: len(own_lines)]
        own_along += scaled[height : height + len(own_along)]
        if across == 1 and sums[0] > heaviest:
            heaviest, sample = sums[0], weights
        if tick:
            tick(len(own_lines) * len(own_along))
    sample = np.asarray(sample)
    chosen = np.argsort(-sample.sum(axis=1))[:_SAMPLED_LINES]
    return top, lines.reshape(shape), along, sample[chosen]
