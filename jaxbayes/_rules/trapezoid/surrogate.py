"""A stand-in for a costly density, interpolated from the grid of its fit.

A marginal needs a rotated grid, which would cost as much as the fit. Instead a quintic spline is
put through the fourth root of the grid's terms. That root is twice as wide as the density, so it is
interpolated far better, and its fourth power is never negative. The error is measured against the
density itself, at posterior draws: E|q / p - 1| bounds the error of any probability.

Unser (1999), "Splines: a perfect fit for signal and image processing".
"""

import numpy as np
from scipy import ndimage

from jaxbayes._core.density import Density
from jaxbayes._core.views import View
from jaxbayes._numerics.trapezoid import stretch_slope, unstretch
from jaxbayes._rules.trapezoid.grid import TrapezoidGrid
from jaxbayes._rules.trapezoid.sampling import sample_grid

ROOT, ORDER = 4, 5
CHECKS = 256
"""The draws at which the error is measured."""
COST = 1e3
"""Nanoseconds for a point of the spline."""


class Surrogate(View):
    """Of a batch of one grid. It is zero beyond that grid."""

    def __init__(self, density: Density, grid: TrapezoidGrid) -> None:
        super().__init__(density)
        self._grid, self._top, self.cost = grid, grid.logs.max(), COST
        roots = np.exp((grid.logs - self._top) / ROOT).reshape(grid.shape.counts)
        self._spline = ndimage.spline_filter(roots, ORDER, mode="mirror")
        draws = sample_grid(density, grid, CHECKS, np.random.default_rng(0))
        self.error = float(
            np.abs(np.expm1(self.log_density(draws) - density.log_density(draws))).mean()
        )
        """Its distance from the density, as a share of the mass."""

    def log_density(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        _, (centre,), (cov_sqrt,), shape, _ = self._grid
        steps = np.array(shape.steps)[:, None]
        z = np.linalg.solve(cov_sqrt, points.reshape(len(points), -1) - centre[:, None])
        t = unstretch(z)
        index = (t - shape.ends()[0, :, None]) / steps
        roots = ndimage.map_coordinates(self._spline, index, order=ORDER, prefilter=False)
        volume = np.log(steps * stretch_slope(t)).sum(axis=0) + np.linalg.slogdet(cov_sqrt)[1]
        return (ROOT * np.log(np.abs(roots)) + self._top - volume).reshape(points.shape[1:])
