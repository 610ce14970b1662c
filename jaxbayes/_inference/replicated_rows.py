"""Summary rows of a whole site from independent estimates, where each element would take a fit.

Every mean, sd and quantile is the average of the estimates, and their spread is its error: the
method of batch means. A sample cannot show that a moment diverges, so the rows with the heaviest
tail and the widest spread are confirmed by their own distributions.
"""

from collections.abc import Callable

import numpy as np

from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.qmc import CONFIDENCE
from jaxbayes._univariate.base import QUANTILE_ALLOWANCE, Distribution

LEAST_TAIL = 0.005
"""Further into a tail, the bias of one estimate of a quantile would pass the error."""
MOST_ERROR = 7e-3
"""Of a row, in sds and at four standard errors."""
ALIKE = 0.1
"""Rows have one shape if their kurtoses are within this share of each other."""


def averaged(estimates: np.ndarray) -> Estimate:
    """Rows (k, m) and their errors (k,), from r estimates (r, m, k) of each row's mean, variance,
    quantiles and, last, kurtosis. The rows have the sd in place of the variance."""
    rows, errors = estimates.mean(axis=0), estimates.std(axis=0, ddof=1) / len(estimates) ** 0.5
    rows[1] = sd = np.sqrt(rows[1])
    errors[1] /= 2 * sd
    errors[2:] /= QUANTILE_ALLOWANCE
    return Estimate(rows.T, CONFIDENCE * errors[:-1].max(axis=0) / sd)


def confirmed(table: Estimate, exact: Callable[[int], Distribution | None]) -> Estimate:
    """The summary rows of an `averaged` table. Those that fall short are NaN."""
    rows, kurtosis, sd = table.value[:, :-1], table.value[:, -1], table.value[:, 1]
    result = Estimate(np.full(rows.shape, np.nan), table.error)
    if not len(good := np.flatnonzero(table.error < MOST_ERROR)):
        return result
    # Among rows of one shape, the highest kurtosis is only noise.
    unlike = np.ptp(kurtosis[good]) > ALIKE * kurtosis[good].min()
    for row in {int(good[x[good].argmax()]) for x in ((kurtosis, sd) if unlike else (sd,))}:
        if distribution := exact(row):
            mean, spread, error = distribution.estimated_moments
            gap = np.abs(rows[row, :2] - [mean, spread]).max()
            if not gap <= (MOST_ERROR + min(error, MOST_ERROR)) * sd[row]:
                return result
    result.value[good] = rows[good]
    return result
