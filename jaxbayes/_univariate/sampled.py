"""The distribution of a scalar from a fixed sample of it, in chains (chains, steps).

Quantiles are the sample's own, so a table of many agrees with each one's marginal. The density is
that of `smoothed`, for which batches of consecutive draws take the place of scrambles.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from jaxbayes._numerics.monte_carlo import mean_of, moments_of
from jaxbayes._numerics.qmc import SCRAMBLES
from jaxbayes._univariate.base import CDF, CENTRAL, QUANTILE_ALLOWANCE, Moments, quantile_error
from jaxbayes._univariate.discrete import Discrete
from jaxbayes._univariate.empirical import Empirical
from jaxbayes._univariate.smoothed import ScoreSpline, Smoothed

FEW_VALUES = 0.02
"""A quantity whose distinct values are fewer than this share of the draws has a table."""

Ends = Callable[[np.ndarray], np.ndarray]
"""Gives the ends of the support, from the range that was seen."""


def cdf_of(values: np.ndarray, discrete: bool, ends: Ends) -> CDF:
    if not (discrete or _has_few_values(np.sort(values, axis=None))):
        return Sampled(values, ends)
    error = mean_of(values[None]).error[0] / (values.std() or 1)
    table = Discrete(values.ravel(), np.ones(values.size), float(error))
    table.moments = moments(values)
    return table


def moments(values: np.ndarray) -> Moments:
    return Moments(*(float(x[0]) for x in moments_of(values[None])))


def quantiles_of(values: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Those of `cdf_of` for many scalars (k, n), with NaN at the ends of a support."""
    values = np.sort(values, axis=1)
    steps = np.quantile(values, q, axis=1, method="inverted_cdf").T
    is_table = _has_few_values(values) | (values == np.rint(values)).all(axis=1)
    result = np.where(is_table[:, None], steps, np.quantile(values, q, axis=1, method="hazen").T)
    return np.where((q > 0) & (q < 1), result, np.nan)


def _has_few_values(ordered: np.ndarray) -> np.ndarray:
    return (ordered[..., 1:] != ordered[..., :-1]).mean(axis=-1) < FEW_VALUES


class Sampled(Empirical):
    """A continuous distribution."""

    def __init__(self, values: np.ndarray, ends: Ends) -> None:
        super().__init__(values.ravel(), 0.0)
        self._chains, self._find_ends = values, ends

    @cached_property
    def error(self) -> float:
        ppf = super().ppf
        noise = mean_of(1.0 * (self._chains <= ppf(CENTRAL)[:, None, None])).error
        return quantile_error(ppf, CENTRAL, noise) / QUANTILE_ALLOWANCE

    @cached_property
    def smooth(self) -> Smoothed:
        flat = self._chains.ravel()
        batches = flat[: len(flat) - len(flat) % SCRAMBLES].reshape(SCRAMBLES, -1)
        spline = ScoreSpline(batches, np.ones(batches.shape))
        return Smoothed(spline, self._find_ends)

    def ppf(self, q: np.ndarray) -> np.ndarray:
        x, at_end = super().ppf(q), (q == 0) | (q == 1)
        if at_end.any():
            x[at_end] = self.smooth.ppf(q[at_end])
        return x

    def density(self, x: np.ndarray) -> np.ndarray:
        return self.smooth.density(x)

    def plot_points(self) -> tuple[np.ndarray, np.ndarray]:
        return self.smooth.plot_points()
