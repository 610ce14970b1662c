"""Find the means that diverge along one axis only where another is far from the mode.

A lognormal parameter has moments at every value of its scale, and none if that has a heavy tail. A
Student's t has no variance if its degrees of freedom can be below 2. No ray from the mode shows
either. So one coordinate is held far out while each of the others is scanned, which gives the
slowest rate at which the mass falls that way. A function that grows faster has no mean.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxbayes._core.density import LIMITS, Density, project
from jaxbayes._tails.ray_ends import RELATIVE, Directions

OFFSETS = np.outer([-1, 1], [1.5, 3, 6, 12, 24]).ravel()
"""By which each of the other coordinates is moved."""
FINER = 2 ** np.outer([1 / 4, 1 / 24], np.arange(-3, 4))
"""The factors by which the best offset is then changed, in two rounds."""
HOPELESS = 1e3
"""They lower a rate by no more than this factor."""
FAR = np.array([1e4, LIMITS["log"]])
"""The coordinates at which a log axis is held. The nearer suits a scale with an upper bound."""
E_FOLDS = np.array([25.0, 50, 100])
"""Where a function, or a density on a linear axis, is seen to follow a power law."""
STEADY = 1e-3
"""The relative difference within which the two slopes of a power law agree."""
OVERFLOW = 1500.0
"""Nats. An integrand that rises so far has no mean within the floats, however narrow its peak."""
MOST_ROUNDING = 1e-3
"""The share of a density's fall that may be rounding."""


def conditional_verdicts(
    density: Density,
    origins: np.ndarray,
    problems: np.ndarray,
    ways: Directions,
    heavy: np.ndarray,
    function: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """What these tails add to k means of each problem (k, problems): 0, inf, -inf or nan.

    ``origins`` (d, problems) are in the bulk, and ``heavy`` (problems, rays) marks where the
    density may fall like a power. ``function`` takes the arguments of `Density.values`.
    """
    kinds = np.array([axis.kind for axis in density.axes])
    alone = (np.count_nonzero(ways.step, axis=0) == 1) & ~ways.shrinks.any(axis=0)
    rows, rays = np.nonzero(heavy & alone & ~ways.step[kinds == "integer"].any(axis=0))
    if len(kinds) < 2 or not len(rows):
        return np.zeros((1, len(problems)))
    tails = _Tails(density, ways.step[:, rays], origins[:, rows], problems[rows])
    power = tails.growth(function, tails.origins)[0]
    verdicts = np.zeros((len(power), len(problems)))
    for linear in True, False:
        if (chosen := (power > 0).any(axis=0) & (ways.linear[rays] == linear)).any():
            some = _Tails(density, *(x[..., chosen] for x in tails.fields))
            steepest = np.nanmax(power[:, chosen], axis=0)
            for far in [None] if linear else FAR:
                np.add.at(verdicts.T, rows[chosen], some.verdicts(function, far, steepest).T)
    return verdicts


class _Tails:
    """m ends of axes, each with its step (d, m), a point of the bulk (d, m) and its problem."""

    def __init__(
        self, density: Density, step: np.ndarray, origins: np.ndarray, which: np.ndarray
    ) -> None:
        self.density, self.fields = density, (step, origins, which)
        self.step, self.origins, self.which = step[..., None], origins[..., None], which
        self.linear = np.array([axis.kind == "linear" for axis in density.axes])[:, None, None]

    def far_out(self, starts: np.ndarray, e_folds: np.ndarray) -> np.ndarray:
        """Points (d, m, n len(e_folds)) that differ from starts (d, m, n) on the tail's axis."""
        far = self.step * np.where(self.linear, np.exp(e_folds), e_folds)
        points = np.where(self.step[..., None], far[:, :, None], starts[..., None])
        return project(self.density.axes, points.reshape(*starts.shape[:2], -1))

    def growth(self, function: Callable, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The powers (k, m) with which a function grows, or else NaN, and its signs."""
        values = function(self.far_out(starts, E_FOLDS), self.which)
        return _power(np.log(np.abs(values))), np.sign(values[..., 1])

    def rates(self, far: float | None, starts: np.ndarray) -> np.ndarray:
        """The nats (m, n) that the mass loses in an e-fold, or inf if that is unknown.

        On a linear axis that is a power law's exponent, and on a log axis the mean up to ``far``.
        """
        points = self.far_out(starts, E_FOLDS if far is None else np.array([far]))
        logs = self.density.log_density(np.dstack([self.origins, points]), self.which)
        if far is None:
            logs = logs[:, 1:].reshape(*starts.shape[1:], -1)
            rates = -_power(logs) - 1 + RELATIVE * np.abs(logs[..., 0])
        else:
            rates = (logs[:, :1] - logs[:, 1:] + OVERFLOW) / far
        return np.where(rates > 0, rates, np.inf)

    def verdicts(self, function: Callable, far: float | None, steepest: np.ndarray) -> np.ndarray:
        """Those (k, m) of each tail, given the highest power (m,) of the function from the bulk."""
        d, each, rates = len(self.step), np.arange(len(self.which)), partial(self.rates, far)
        others = np.nonzero(self.step[..., 0].T == 0)[1].reshape(-1, d - 1)
        moves = (np.eye(d)[:, others, None] * OFFSETS).reshape(d, len(each), -1)
        for factors in *FINER, np.ones(1):
            found = rates(self.origins + moves)
            moves = moves[:, each, found.argmin(axis=1), None] * factors
            if not (found.min(axis=1) < HOPELESS * steepest).any():
                return np.zeros((1, len(each)))
        power, sign = self.growth(function, starts := self.origins + moves)
        if (diverges := power > (rate := found.min(axis=1)) * (1 + STEADY)).any():
            last = far or E_FOLDS[-1]
            points = self.far_out(starts, np.array([last]))
            rounding = self.density.measured_rounding(points, self.which)[:, 0]
            diverges &= rounding < MOST_ROUNDING * np.maximum(rate * last, 1)
        return np.where(diverges, sign * np.inf, 0)


def _power(logs: np.ndarray) -> np.ndarray:
    """The slope of logs (..., 3) at `E_FOLDS`, if it is steady or the last has overflowed."""
    first, second = np.moveaxis(np.diff(logs) / np.diff(E_FOLDS), -1, 0)
    steady = (np.abs(second - first) <= STEADY * np.abs(first)) | (second == np.inf)
    return np.where(steady & np.isfinite(first), first, np.nan)
