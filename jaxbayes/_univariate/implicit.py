"""The CDF of last resort, each of whose values is an integral of the posterior over an event.

F(x) is the mass of the event that the quantity is at most x. The smaller tail is integrated, so it
keeps its digits. The density is the mass of a narrow interval over its width. A rough CDF says
which tail is smaller, where to start looking for a quantile, and what to plot.
"""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._univariate.base import CDF
from jaxbayes._univariate.inversion import Quantiles, invert_from, with_ends
from jaxbayes.errors import AccuracyError

CHECKED = np.array([0.025, 0.5, 0.975])
INFLUENCE = np.array([3.0, 1.0, 3.0])
"""The quantiles at which the error is measured, and how much an error of the CDF counts at each."""
WORST_MASS = 1e-2
"""A value of the CDF with a larger error is refused, wherever it lies."""
SCORE_STEP, MOST_SCORE = 0.05, 2.5
"""The rough CDF gives a local scale over this step in normal score, up to this far into a tail."""
HALF_WIDTH = 5e-4
"""Of the interval behind a density, in local scales. Its square is the bias of the density."""
LEAST_WIDTH = 1e-9
"""Of that interval, relative to its place, so that rounding leaves seven digits of its width."""


class Implicit(CDF):
    """``between(low, high)`` is the probability that ``low < quantity <= high``."""

    def __init__(self, between: Callable[[float, float], Estimate], rough: CDF, aim: float) -> None:
        super().__init__(aim)
        self._between, self._rough, self._aim = cache(between), rough, aim
        self.discrete = rough.discrete

    @cached_property
    @ignore_fp_errors
    def error(self) -> float:
        """Measured at fixed levels, so that it does not depend on which values were asked for."""
        x = self._rough.ppf(CHECKED)
        errors = self._integrals(*_tail_ends(x, self._rough.cdf(x) > 0.5)).error
        return max(self._aim, float((errors * INFLUENCE).max()))

    def _integrals(self, low: np.ndarray, high: np.ndarray) -> Estimate:
        return Estimate(*np.array(list(map(self._between, low, high)), float).reshape(-1, 2).T)

    def _mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        mass, error = self._integrals(low, high)
        for i in np.flatnonzero(error > max(WORST_MASS, self._aim)):
            raise AccuracyError(
                f"The probability between {low[i]:.6g} and {high[i]:.6g} reached an error of "
                f"{error[i]:.1e}. Estimate it from the draws that sample gives."
            )
        return mass

    def _tail(self, x: np.ndarray, upper: np.ndarray | bool) -> np.ndarray:
        smaller = self._rough.cdf(x) > 0.5
        mass = self._mass(*_tail_ends(x, smaller))
        return np.where(smaller == upper, mass, 1 - mass)

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return self._tail(x, False)

    def sf(self, x: np.ndarray) -> np.ndarray:
        return self._tail(x, True)

    def _scale(self, q: np.ndarray) -> np.ndarray:
        """The change in the quantile for a unit of normal score."""
        score = ndtri(q).clip(-MOST_SCORE, MOST_SCORE)
        low, high = (self._rough.ppf(ndtr(score + way * SCORE_STEP)) for way in (-1, 1))
        return (high - low) / (2 * SCORE_STEP)

    def density(self, x: np.ndarray) -> np.ndarray:
        if self.discrete:
            return np.where(x == np.rint(x), self._mass(x - 0.5, x + 0.5), 0)
        half = HALF_WIDTH * self._scale(self._rough.cdf(x))
        half = np.maximum(half, LEAST_WIDTH * np.abs(x) + 1e-300)
        return self._mass(x - half, x + half) / (2 * half)

    def ppf(self, q: np.ndarray) -> np.ndarray:
        return with_ends(q, self._invert, lambda side: self._rough.ppf(np.array([1.0 * side]))[0])

    def _invert(self, q: np.ndarray) -> np.ndarray:
        low, _, high = self._rough.ppf(CHECKED)
        width = self._aim * ((high - low) / 2 or abs(high) or 1.0)
        guess = Quantiles(self._rough.ppf(q), np.maximum(self._scale(q), width))
        return invert_from(
            lambda x, rows, upper: self._tail(x, upper),
            q,
            guess,
            tol=self._aim,
            width=width,
            discrete=self.discrete,
        ).x

    def rough_ppf(self, q: np.ndarray) -> np.ndarray:
        return self._rough.rough_ppf(q)

    def plot_points(self) -> tuple[np.ndarray, np.ndarray]:
        return self._rough.plot_points()


def _tail_ends(x: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.where(upper, x, -np.inf), np.where(upper, np.inf, x)
