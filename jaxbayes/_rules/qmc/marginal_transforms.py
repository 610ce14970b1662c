"""Distributions on one axis, fitted to weighted values, with exact densities and quantiles.

A continuous one is a kernel density estimate, tabulated as a broken line in ``asinh(r / 2)``. Its
CDF is then quadratic between knots, and is inverted in closed form. An integer one is a histogram.
Each is a defensive mixture with a Cauchy distribution, so that it goes on looking beyond the values
that it was fitted to.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxbayes._core.density import Axis, bounds
from jaxbayes._numerics.samples import effective

STEP = 0.04
KNOTS = STEP * np.arange(-450, 451)
"""Of ``arcsinh(r / 2)``, for a standardised residual r: even in the bulk, and out to 6e7."""
LOOKUP_CELLS = 4096
"""Of the table that finds the knot for most probabilities without a search."""
CAUCHY_SHARE = 2e-3
"""The least defensive share of each axis. Over twelve axes it costs a few percent of the nodes."""
BANDWIDTH = 0.35
"""Over the fifth root of the effective points. It is a little narrower than Silverman's rule, since
a unit residual is half a unit here."""
BROAD_BANDWIDTH, SPARSE = 0.3, 25.0
"""A tail with under `SPARSE` effective points gets the broad kernel, so that it has no gaps."""
LISTED = 600
"""An integer axis with no more values than this gives each its own probability."""
POINTS_PER_CELL = 5.0
"""With this many effective points to each occupied cell, a histogram is half trusted."""
LEAST_INTEGER_SD = 0.3
"""An integer that seems certain keeps this width, so that its neighbours are still proposed."""


class MarginalTransforms(NamedTuple):
    """Densities of several residuals, each linear from knot to knot."""

    density: np.ndarray  # (c, knots)
    slope: np.ndarray
    below: np.ndarray  # the mass below each knot
    lookup: np.ndarray  # (c, LOOKUP_CELLS)

    @staticmethod
    def through(density: np.ndarray) -> "MarginalTransforms":
        """From unnormalised densities (c, knots), per unit of the knots' coordinate."""
        below = np.cumsum(density, axis=1) - density / 2 - density[:, :1] / 2
        density, below = density / below[:, -1:], below / below[:, -1:]
        levels = np.arange(LOOKUP_CELLS) / LOOKUP_CELLS
        lookup = np.array([np.searchsorted(row, levels, "right") - 1 for row in below], np.int16)
        return MarginalTransforms(density, np.diff(density, axis=1, append=0), below, lookup)

    @staticmethod
    def student(count: int, freedom: float) -> "MarginalTransforms":
        shape = (1 + 4 * np.sinh(KNOTS) ** 2 / freedom) ** (-(freedom + 1) / 2) * np.cosh(KNOTS)
        return MarginalTransforms.through(np.tile(_with_cauchy(shape), (count, 1)))

    @staticmethod
    def fitted(residuals: np.ndarray, weights: np.ndarray) -> "MarginalTransforms":
        """Kernel estimates from ``residuals`` (c, n)."""
        count = effective(weights)
        narrow, broad = _kernel(BANDWIDTH * count**-0.2), _kernel(BROAD_BANDWIDTH)
        position = np.rint((np.arcsinh(residuals / 2) - KNOTS[0]) / STEP).clip(0, len(KNOTS) - 1)
        density = np.empty((len(residuals), len(KNOTS)))
        for row, index in zip(density, position.astype(np.intp)):
            mass, square = (np.bincount(index, w, len(KNOTS)) for w in (weights, weights**2))
            beyond = [
                (np.cumsum(mass[::way]) ** 2 / (np.cumsum(square[::way]) + 1e-300))[::way]
                for way in (1, -1)
            ]
            sparse = mass / (1 + (np.minimum(*beyond) / SPARSE) ** 2)
            smooth = np.convolve(mass - sparse, narrow, "same") + np.convolve(sparse, broad, "same")
            row[:] = _with_cauchy(smooth, CAUCHY_SHARE + 2 / count)
        return MarginalTransforms.through(density)

    def quantile(self, row: int, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals at these levels, and the density at each."""
        below = self.below[row]
        knot = self.lookup[row].take((u * LOOKUP_CELLS).astype(np.intp)).astype(np.intp)
        late = np.flatnonzero(below[1:].take(knot) < u)
        knot[late] = np.searchsorted(below, u[late]) - 1
        mass, density = 2 * (u - below.take(knot)), self.density[row].take(knot)
        height = np.sqrt(np.abs(density * density + self.slope[row].take(knot) * mass))
        up = np.exp((knot + mass / (density + height)) * STEP + KNOTS[0])
        down = 1 / up  # NumPy's sinh and arcsinh are three times as slow
        return up - down, height / ((up + down) * STEP)

    def log_density(self, residuals: np.ndarray, precision: DTypeLike = float) -> np.ndarray:
        """Of independent ``residuals`` (c, n)."""
        # The product of the squared densities, which needs one logarithm and no roots.
        total = np.ones(residuals.shape[1])
        for r, density, slope in zip(residuals, self.density, self.slope):
            square = r * r + 4
            size = np.log((np.sqrt(square) + np.abs(r)) * 0.5, dtype=precision)
            position = np.copysign(size, r) * (1 / STEP) - KNOTS[0] / STEP
            knot = position.astype(np.intp)
            value = np.subtract(position, knot, out=position)
            value *= slope.take(knot, mode="clip")
            value += density.take(knot, mode="clip")
            total *= value * value / square
            total[knot.view(np.uintp) >= len(KNOTS) - 1] = 0
        return np.log(total) / 2 - len(residuals) * np.log(STEP)


def _kernel(width: float) -> np.ndarray:
    bell = np.exp(-0.5 * (KNOTS[np.abs(KNOTS) < 5 * width] / width) ** 2)
    return bell / bell.sum()


def _with_cauchy(shape: np.ndarray, share: float = CAUCHY_SHARE) -> np.ndarray:
    """Add a share of a Cauchy residual, whose density at the knots is a hyperbolic secant."""
    return shape / shape.sum() + share * STEP / np.pi / np.cosh(KNOTS)


class DiscreteProposal(NamedTuple):
    """A distribution on integers, which is even from each edge up to the next."""

    edges: np.ndarray
    below: np.ndarray

    @staticmethod
    def around(axis: Axis, centre: float, width: float) -> "DiscreteProposal":
        (low,), (high,) = bounds([axis])
        edges = np.rint(centre + 2 * width * np.sinh(KNOTS)).clip(low, high + 1)
        edges = np.unique(np.arange(low, high + 2) if high - low < LISTED else edges)
        below = np.arctan((edges - 0.5 - centre) / width)
        return DiscreteProposal(edges, (below - below[0]) / (below[-1] - below[0]))

    def blended(self, values: np.ndarray, weights: np.ndarray) -> "DiscreteProposal":
        """Mostly the histogram of ``values``, as far as there are enough of them to tell."""
        mass = np.bincount(self._cell(values), weights, len(self.edges) - 1) / weights.sum()
        trust = (1 - CAUCHY_SHARE) / (1 + POINTS_PER_CELL * effective(mass) / effective(weights))
        return DiscreteProposal(
            self.edges, trust * np.append(0, np.cumsum(mass)) + (1 - trust) * self.below
        )

    def _cell(self, values: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges[1:-1], values, "right")

    def quantile(self, u: np.ndarray) -> np.ndarray:
        return np.minimum(np.floor(np.interp(u, self.below, self.edges)), self.edges[-1] - 1)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        logs = np.log(np.diff(self.below) / np.diff(self.edges))[self._cell(values)]
        return np.where((values >= self.edges[0]) & (values < self.edges[-1]), logs, -np.inf)
