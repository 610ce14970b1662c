"""Leave-one-out from a fixed sample, by Pareto-smoothed importance sampling.

Without row i, a draw has the weight 1 / p(y_i | draw). The largest weights are replaced by the
quantiles of a generalised Pareto distribution that is fitted to them, whose shape k tells whether
their mean can be trusted. The smoothing is that of ArviZ. A few rows on which it fails are sampled
again without that row, and any more are named.

Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance sampling".
"""

import contextlib
from typing import NamedTuple

import numpy as np

from jaxbayes._analysis.loo_states import conditionals_of_states
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._model import variants
from jaxbayes._numerics.arrays import VALUES_AT_ONCE, blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.monte_carlo import mean_of
from jaxbayes._numerics.qmc import SCRAMBLES
from jaxbayes.errors import JaxBayesError

WORST_K = 0.7
"""Past this, the draws that a mean needs grow impractically fast."""
DOUBTFUL_K = 0.5
"""Past this the weights have no variance, and a true k near 1 may be estimated so low. Such rows
take any refits that are left."""
LEVEL = 2.0
"""Weights that are all within this factor of their mean have no tail to smooth."""
MOST_REFITS, MOST_WORK, ROWS_FOR_A_STEP = 8, 2e9, 1000
"""Limits on the refits, and on their evaluations times rows, to which a step's overhead adds."""
DRAWN, DRAWN_ELEMENTS = (1000, 8000), 1 << 25
"""The range of the draws from a fit that keeps none, and the coordinates that they may hold."""
MOST_STEPS = 4000
"""Longer chains are thinned to about this many draws."""


class Smoothed(NamedTuple):
    """The fields are as in `LeaveOneOut`, with an error for each row."""

    pointwise: np.ndarray
    errors: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray
    unreliable: np.ndarray


def smoothed(fitted: FittedModel, uncovered: np.ndarray) -> Smoothed:
    """``uncovered`` are the rows without which the posterior has mass where no draw can be."""
    points, rows = points_of(fitted), fitted.target.rows.log_likelihood
    pointwise, errors, pareto_k = np.empty((3, rows.size))
    for block in blocks(rows.size, 8 * VALUES_AT_ONCE, points[0].size):
        logs = rows.elements(points.reshape(len(points), 1, -1), block)
        pointwise[block], errors[block], pareto_k[block] = _harmonic_means(logs, points.shape[1])
    for block, _, _, logs in conditionals_of_states(fitted, points):
        pointwise[block], errors[block], pareto_k[block] = _harmonic_means(logs, points.shape[1])
    pareto_k[uncovered] = np.inf
    failed = ~(pareto_k <= WORST_K)
    unreliable = failed.copy()
    affordable = MOST_WORK / fitted.solution.evaluations / (rows.size + ROWS_FOR_A_STEP)
    most, refitted = int(min(MOST_REFITS, affordable)), []
    worst = np.argsort(-np.nan_to_num(pareto_k, nan=np.inf))[: most if failed.sum() <= most else 0]
    for row in np.sort(worst[~(pareto_k[worst] <= DOUBTFUL_K)]).tolist():
        with contextlib.suppress(JaxBayesError):  # the row is then named
            value, error = _log_mean(rows.elements.one(row)(points_without(fitted, row))[None])
            if error[0] < 1:
                pointwise[row], errors[row], unreliable[row] = value[0], error[0], False
                refitted.append(row)
    return Smoothed(
        pointwise, errors, pareto_k, np.array(refitted, int), np.flatnonzero(unreliable)
    )


def points_without(fitted: FittedModel, row: int) -> np.ndarray:
    return points_of(fitted.again(variants.without_rows(fitted.target, [row])))


def points_of(fitted: FittedModel) -> np.ndarray:
    """Draws (d, chains, steps), which are the same at every call."""
    if fitted.solution.draws is None:
        d = len(fitted.target.axes)
        count = int(np.clip(DRAWN_ELEMENTS // d, *DRAWN)) // SCRAMBLES * SCRAMBLES
        return fitted.solution.draw(count, np.random.default_rng(0)).reshape(d, SCRAMBLES, -1)
    points = fitted.solution.draws.points
    return points[:, :, :: -(-points.shape[2] // MOST_STEPS)]


def log_weights_of(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From log likelihoods (rows, n): the smoothed log weights, unnormalised, and each row's k."""
    from arviz_stats.base import array_stats

    log_weights = logs.min(axis=1, keepdims=True) - logs
    pareto_k = np.zeros(len(logs))
    for row in np.flatnonzero(LEVEL * np.exp(log_weights).mean(axis=1) < 1):
        with contextlib.suppress(ValueError):  # the largest weights are equal, and so bounded
            log_weights[row], pareto_k[row] = array_stats.psislw(logs[row])
    return log_weights, pareto_k


def _harmonic_means(logs: np.ndarray, chains: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the same: each log density given the rest, its error and its k."""
    log_weights, pareto_k = log_weights_of(logs)
    shape = len(logs), chains, -1
    total, weighted = (_log_mean(x.reshape(shape)) for x in (log_weights, log_weights + logs))
    return weighted.value - total.value, total.error + weighted.error, pareto_k


def _log_mean(logs: np.ndarray) -> Estimate:
    top = logs.max(axis=(1, 2))
    mean, error = mean_of(np.exp(logs - top[:, None, None]))
    return Estimate(top + np.log(mean), error / mean)
