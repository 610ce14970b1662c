"""Summary rows from independent estimates, whose spread is the error: the method of batch means."""

import numpy as np

from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.qmc import CONFIDENCE
from jaxbayes._univariate.base import QUANTILE_ALLOWANCE

LEAST_TAIL = 0.005
"""Further into a tail, the bias of one estimate of a quantile would pass the error."""
MOST_ERROR = 7e-3
"""Of a row, in sds and at four standard errors."""


def averaged(estimates: np.ndarray) -> Estimate:
    """Rows (k, m) and their errors (k,), from r estimates (r, m, k) of each row's mean, variance
    and quantiles. The rows have the sd in place of the variance."""
    rows, errors = estimates.mean(axis=0), estimates.std(axis=0, ddof=1) / len(estimates) ** 0.5
    rows[1] = sd = np.sqrt(rows[1])
    errors[1] /= 2 * sd
    errors[2:] /= QUANTILE_ALLOWANCE
    return Estimate(rows.T, CONFIDENCE * errors.max(axis=0) / sd)
