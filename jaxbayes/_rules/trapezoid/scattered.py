"""Weighted Sobol points between the nodes of a trapezoid grid, at no further evaluations.

They serve a function with a jump or a kink, which the grid's own rule sums only roughly. Each
coordinate inverts the conditional CDF over the cells of a finer grid, which is Rosenblatt's
transform. The weights restore the shape of the density within a cell.
"""

import numpy as np

from jaxbayes._numerics.qmc import wide_sobol
from jaxbayes._numerics.samples import WeightedSample, logsumexp
from jaxbayes._numerics.trapezoid import affine, stretch
from jaxbayes._rules.trapezoid.grid import TrapezoidGrid
from jaxbayes._rules.trapezoid.settings import LOWEST

MOST_SLOPE = 3.0
"""Nats a step. A steeper cell lies at an edge, or holds no mass."""


def scattered(grid: TrapezoidGrid, power: int, seed: int) -> WeightedSample:
    """2**power points that share the mass of a batch of one grid, whose steps must be short."""
    shape, d = grid.shape, len(grid.shape.counts)
    logs, cell = grid.logs.reshape(shape.counts), np.zeros(2**power, int)
    weights, offsets = (
        np.exp(np.maximum(logs - logs.max(), -LOWEST)),
        wide_sobol(d, power, seed).copy(),
    )
    for axis, count in enumerate(shape.counts):
        masses = weights.reshape(-1, count, weights[(0,) * (axis + 1)].size).sum(axis=2)
        # The CDFs of all the rows, one after another, rise by 1 each.
        shares = (masses / masses.sum(axis=1, keepdims=True)).ravel()
        ends, level = shares.cumsum(), cell + offsets[axis]
        cell = ends.searchsorted(level).clip(cell * count, cell * count + count - 1)
        offsets[axis] = (0.5 - (ends[cell] - level) / shares[cell]).clip(-0.5, 0.5)
    index, log_weights = np.array(np.unravel_index(cell, shape.counts)), np.zeros(len(cell))
    for step, x in zip(np.eye(d, dtype=int), offsets):
        sides = (
            np.ravel_multi_index(index + k * step[:, None], logs.shape, "clip") for k in (-1, 1)
        )
        down, up = ((logs.flat[at] - logs.flat[cell]).clip(-MOST_SLOPE, MOST_SLOPE) for at in sides)
        log_weights += x * (up - down + x * (up + down)) / 2
    t = shape.ends()[0, :, None] + np.array(shape.steps)[:, None] * (index + offsets)
    log_weights += logsumexp(grid.logs[0]) - logsumexp(log_weights)
    return WeightedSample(affine(grid.centre, grid.cov_sqrt, stretch(t))[:, 0], log_weights)
