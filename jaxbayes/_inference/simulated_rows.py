"""Summary rows of a whole site from joint draws, where each element would take a fit of its own.

The draws come in independent batches. Every mean, sd and quantile is the average of the batches',
and their spread is its error: the method of batch means. Draws cannot show that a moment diverges,
so the rows with the heaviest tail and the widest spread are confirmed by their own distributions.
"""

from collections.abc import Callable

import numpy as np

from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.qmc import CONFIDENCE
from jaxbayes._numerics.threads import in_threads
from jaxbayes._univariate.base import QUANTILE_ALLOWANCE, Distribution

BATCHES, BATCH = 32, 2**15
"""Together they give a mean with a standard error of a thousandth of an sd."""
LEAST_TAIL = 0.005
"""Further into a tail, the bias of a batch's quantile would pass that."""
MOST_ERROR = 7e-3
"""Of a row, in sds and at four standard errors. A normal's is 4e-3."""
ALIKE = 0.1
"""Rows have one shape if their kurtoses are within this share of each other."""


def simulated_rows(
    draw: Callable[[int, np.random.Generator], np.ndarray],
    exact: Callable[[int], Distribution | None],
    q: np.ndarray,
) -> Estimate:
    """Rows (k, 2 + len(q)) from ``draw(n, rng)``, which is (n, k). Those that fall short are NaN."""

    def statistics(rng: np.random.Generator) -> list[np.ndarray]:
        x = np.sort(draw(BATCH, rng).T.astype(float, order="C"), axis=1)
        at = np.rint(q * BATCH - 0.5).astype(int)
        squares = (x - (mean := x.mean(axis=1))[:, None]) ** 2
        variance = squares.mean(axis=1)
        fourth = np.einsum("kn,kn->k", squares, squares)  # BLAS would wait for its threads
        return [mean, variance, *x[:, at].T, fourth / variance**2]

    batches = list(in_threads(statistics, np.random.default_rng(0).spawn(BATCHES)))
    *table, kurtosis = np.mean(batches, axis=0)
    rows, errors = np.array(table), np.std(batches, axis=0, ddof=1)[:-1] / BATCHES**0.5
    rows[1] = sd = np.sqrt(rows[1])
    errors[1] /= 2 * sd
    errors[2:] /= QUANTILE_ALLOWANCE
    result = Estimate(np.full(rows.T.shape, np.nan), CONFIDENCE * errors.max(axis=0) / sd)
    good = np.flatnonzero(result.error < MOST_ERROR)
    # Among rows of one shape, the highest kurtosis is only noise.
    sizes = (kurtosis, sd) if np.ptp(kurtosis) > ALIKE * kurtosis.min() else (sd,)
    for row in {int(good[x[good].argmax()]) for x in sizes if len(good)}:
        if distribution := exact(row):
            mean, spread, error = distribution.estimated_moments
            gap = np.abs(rows[:2, row] - [mean, spread]).max()
            if not gap <= (MOST_ERROR + min(error, MOST_ERROR)) * sd[row]:
                return result
    result.value[good] = rows.T[good]
    return result
