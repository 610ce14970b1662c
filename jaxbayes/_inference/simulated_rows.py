"""Summary rows of a whole site from joint draws, where each element would take a fit of its own.

The draws come in independent batches. They cannot show that a moment diverges, so the rows with the
heaviest tail and the widest spread are confirmed by their own distributions.
"""

from collections.abc import Callable

import numpy as np

from jaxbayes._inference.replicated_rows import MOST_ERROR, averaged
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.threads import in_threads
from jaxbayes._univariate.base import Distribution

BATCHES, BATCH = 32, 2**15
"""Together they give a mean with a standard error of a thousandth of an sd."""
ALIKE = 0.1
"""Rows have one shape if their kurtoses are within this share of each other."""


def simulated_rows(
    draw: Callable[[int, np.random.Generator], np.ndarray],
    exact: Callable[[int], Distribution | None],
    q: np.ndarray,
) -> Estimate:
    """Rows (k, 2 + len(q)) from draws (n, k). Those that fall short are NaN."""

    def statistics(rng: np.random.Generator) -> list[np.ndarray]:
        x = np.sort(draw(BATCH, rng).T.astype(float, order="C"), axis=1)
        at = np.rint(q * BATCH - 0.5).astype(int)
        squares = (x - (mean := x.mean(axis=1))[:, None]) ** 2
        variance = squares.mean(axis=1)
        fourth = np.einsum("kn,kn->k", squares, squares)  # BLAS would wait for its threads
        return [mean, variance, *x[:, at].T, fourth / variance**2]

    batches = np.array(list(in_threads(statistics, np.random.default_rng(0).spawn(BATCHES))))
    (rows, errors), kurtosis = averaged(batches[:, :-1]), batches[:, -1].mean(axis=0)
    result, sd = Estimate(np.full(rows.shape, np.nan), errors), rows[:, 1]
    good = np.flatnonzero(errors < MOST_ERROR)
    # Among rows of one shape, the highest kurtosis is only noise.
    sizes = (kurtosis, sd) if np.ptp(kurtosis) > ALIKE * kurtosis.min() else (sd,)
    for row in {int(good[x[good].argmax()]) for x in sizes if len(good)}:
        if distribution := exact(row):
            mean, spread, error = distribution.estimated_moments
            gap = np.abs(rows[row, :2] - [mean, spread]).max()
            if not gap <= (MOST_ERROR + min(error, MOST_ERROR)) * sd[row]:
                return result
    result.value[good] = rows[good]
    return result
