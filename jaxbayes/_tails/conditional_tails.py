"""Find the means that diverge along one axis only where another is far from the mode.

A lognormal parameter has moments at every value of its scale, and none if that has a heavy tail. A
Student's t has no variance if its degrees of freedom can be below 2. No ray from the mode shows
either. So one coordinate is held far out while each of the others is scanned, which gives the
slowest rate at which the mass falls that way. A function that grows faster has no mean.

Rates are in nats for each unit of distance. That is the coordinate itself, for a function that
grows exponentially with it, and its logarithm for one that grows like a power.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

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
"""The coordinates at which an axis is held. The nearer suits a scale with an upper bound."""
DISTANCES = np.array([25.0, 50, 100])
"""Where a function, or a density that falls like a power, is seen to have a steady rate."""
STEADY = 1e-3
"""The relative difference within which two such rates agree."""
OVERFLOW = 1500.0
"""Nats. An integrand that rises so far has no mean within the floats, however narrow its peak."""
MOST_ROUNDING = 1e-3
"""The share of a density's fall that may be rounding."""

Values = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes the arguments of `Density.values` to k quantities."""


def conditional_verdicts(
    density: Density,
    function: Values,
    origins: np.ndarray,
    problems: np.ndarray,
    ways: Directions,
    exponential: np.ndarray | bool,
    heavy: np.ndarray,
) -> np.ndarray:
    """What these tails add to k means of each problem (k, problems): 0, inf, -inf or nan.

    ``origins`` (d, problems) are in the bulk. Two masks (problems, rays) say where the function may
    be ``exponential``, and where the density is so ``heavy`` that it may fall like a power.
    """
    integer = np.array([axis.kind == "integer" for axis in density.axes])
    alone = (np.count_nonzero(ways.step, axis=0) == 1) & ~ways.shrinks.any(axis=0)
    alone &= ~ways.step[integer].any(axis=0) & (len(integer) > 1)
    verdicts = np.zeros((1, len(problems)))
    for power_law, tried in (False, exponential), (True, heavy & ways.linear):
        rows, rays = np.nonzero(np.broadcast_to(tried & alone, heavy.shape))
        if len(rows):
            starts = ways.step[:, rays, None], origins[:, rows, None], problems[rows]
            found = _Tails(density, function, power_law, *starts).verdicts()
            verdicts = verdicts + np.zeros((len(found), 1))
            np.add.at(verdicts.T, rows, found.T)
    return verdicts


@dataclass(frozen=True)
class _Tails:
    """m ends of axes, each with its step and a point of the bulk, (d, m, 1), and its problem."""

    density: Density
    function: Values
    power_law: bool
    step: np.ndarray
    origins: np.ndarray
    which: np.ndarray

    def verdicts(self) -> np.ndarray:
        """An array (k, m)."""
        growth = self.growth(self.origins)[0]
        steepest, result = np.fmax.reduce(growth, axis=0, initial=0), np.zeros(growth.shape)
        if (keep := steepest > 0).any():
            step, origins, which = self.step[:, keep], self.origins[:, keep], self.which[keep]
            growing = replace(self, step=step, origins=origins, which=which)
            for far in DISTANCES[-1:] if self.power_law else FAR:
                result[:, keep] += growing.scanned(far, steepest[keep])
        return result

    def far_out(self, starts: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Points (d, m, n len(distances)) that differ from starts (d, m, n) on the tail's axis."""
        far = self.step * (np.exp(distances) if self.power_law else distances)
        points = np.where(self.step[..., None], far[:, :, None], starts[..., None])
        return project(self.density.axes, points.reshape(*starts.shape[:2], -1))

    def growth(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The steady rates (k, m) at which the function grows, or else NaN, and its signs."""
        values = self.function(self.far_out(starts, DISTANCES), self.which)
        return _steady_rate(np.log(np.abs(values))), np.sign(values[..., 1])

    def decay(self, starts: np.ndarray, far: float) -> np.ndarray:
        """The rates (m, n) at which the mass falls, or else inf.

        That of a power law is steady. Any other is the mean from the bulk to the distance ``far``.
        """
        points = self.far_out(starts, DISTANCES if self.power_law else np.array([far]))
        logs = self.density.log_density(np.dstack([self.origins, points]), self.which)
        if self.power_law:
            logs = logs[:, 1:].reshape(*starts.shape[1:], -1)
            rates = -_steady_rate(logs) - 1 + RELATIVE * np.abs(logs[..., 0])
        else:
            rates = (logs[:, :1] - logs[:, 1:] + OVERFLOW) / far
        return np.where(rates > 0, rates, np.inf)

    def scanned(self, far: float, steepest: np.ndarray) -> np.ndarray:
        """The verdicts at one distance, given the function's highest growth (m,) from the bulk."""
        d, each = len(self.step), np.arange(len(self.which))
        others = np.nonzero(self.step[..., 0].T == 0)[1].reshape(-1, d - 1)
        moves = (np.eye(d)[:, others, None] * OFFSETS).reshape(d, len(each), -1)
        for factors in *FINER, np.ones(1):
            rates = self.decay(self.origins + moves, far)
            moves, least = moves[:, each, rates.argmin(axis=1), None] * factors, rates.min(axis=1)
            if not (least < HOPELESS * steepest).any():
                return np.zeros(1)
        growth, sign = self.growth(starts := self.origins + moves)
        if (diverges := growth > least * (1 + STEADY)).any():
            points = self.far_out(starts, np.array([far]))
            rounding = self.density.measured_rounding(points, self.which)[:, 0]
            diverges &= rounding < MOST_ROUNDING * np.maximum(least * far, 1)
        return np.where(diverges, sign * np.inf, 0)


def _steady_rate(logs: np.ndarray) -> np.ndarray:
    """The slope of logs (..., 3) at `DISTANCES`, if it is steady or the last has overflowed."""
    first, second = np.moveaxis(np.diff(logs) / np.diff(DISTANCES), -1, 0)
    steady = (np.abs(second - first) <= STEADY * np.abs(first)) | (second == np.inf)
    return np.where(steady & np.isfinite(first), first, np.nan)
