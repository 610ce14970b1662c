"""Independent draws from a trapezoid grid, which fall between its nodes.

The cubic spline through the weights is a mixture of B-splines, one at each node. A cubic B-spline
is the density of the sum of four uniform variables, so a draw is a node plus such a sum.
"""

from collections.abc import Mapping

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Density
from jaxbayes._numerics.trapezoid import affine, stretch
from jaxbayes._rules.trapezoid.grid import TrapezoidGrid, resampled
from jaxbayes._rules.trapezoid.settings import SPLINE_SLACK, SPLINE_STEPS


def with_short_steps(grid: TrapezoidGrid, by_axes: Mapping[int, float]) -> TrapezoidGrid:
    step = by_axes[len(grid.shape.steps)]
    is_long = grid.shape.step > SPLINE_SLACK * step
    return resampled(grid, np.minimum(grid.shape.steps, step)) if is_long else grid


def sample_grid(
    density: Density,
    grid: TrapezoidGrid,
    n: int,
    rng: np.random.Generator,
    evaluated: np.ndarray | None = None,
) -> np.ndarray:
    """Points (d, n) from a batch of one grid. Those outside the support are drawn again.

    If only some nodes were ``evaluated``, the guesses at the others get no draws.
    """
    *_, shape, logs = with_short_steps(grid, SPLINE_STEPS)
    weights = at_nodes = np.exp(logs - logs.max()).reshape(shape.counts)
    for count in shape.counts:
        splines_at_nodes = (4 * np.eye(count) + np.eye(count, k=1) + np.eye(count, k=-1)) / 6
        weights = np.tensordot(weights, np.linalg.inv(splines_at_nodes), axes=(0, 0))
    if evaluated is not None:
        pairs = zip(grid.shape.ticks(), shape.ticks())
        nearest = [np.abs(old[:, None] - new).argmin(axis=0) for old, new in pairs]
        at_nodes = at_nodes * evaluated[np.ix_(*nearest)]
    # A lone peak has sqrt(3) times its weight on each axis. Any more is ringing from afar.
    weights = weights.clip(0, 2**weights.ndim * at_nodes).ravel()
    node = rng.permutation(
        np.repeat(np.arange(weights.size), rng.multinomial(n, weights / weights.sum()))
    )
    t = (
        np.array(np.unravel_index(node, shape.counts))
        + np.add(shape.first, shape.shifts)[:, None]
        - 2
    )
    for _ in range(4):
        t += rng.random(t.shape)
    points = affine(grid.centre, grid.cov_sqrt, stretch(np.array(shape.steps)[:, None] * t))[:, 0]
    if n and grid.logs.min() < LOG_ZERO:
        outside = np.flatnonzero(density.log_density(points) < LOG_ZERO)
        points[:, outside] = sample_grid(density, grid, len(outside), rng, evaluated)
    return points
