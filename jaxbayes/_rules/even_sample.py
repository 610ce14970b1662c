"""Quantiles of any scalar to about a thousandth of an sd, from one quasi-Monte Carlo sample.

The sample is spread wider than the posterior and weighted back, so that the tails are well covered.
A plain quantile still counts the points on one side of a level, and that step is what Sobol points
integrate worst. So this is a kernel quantile estimator in the normal score, with the fourth-order
biweight kernel, which leaves a cubic as it is. Its bandwidth is the widest that the next narrower
one confirms.

Sheather and Marron (1990), "Kernel quantile estimators".
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from jaxbayes._numerics import qmc
from jaxbayes._numerics.samples import WeightedSample

POWERS, MOST_POWER = {1: 15, 2: 16}, 17
"""Of two, for the size of the sample: by the number of axes, and for any more."""
WIDER = 1.6
"""The factor on each normal score of the sample."""
HALF_WIDTHS = np.array([0.4, 0.2, 0.1, 0.0])
"""Of the kernel, in normal scores."""
OFFSETS = np.linspace(-1, 1, 257)
KERNEL = (1 - OFFSETS**2) ** 2 * (1 - 3 * OFFSETS**2)
CONFIRMED = 1e-3
"""Sds within which two widths agree."""
MOST_MOVE = 6e-3
"""Sds by which a plain quantile may be off. A kernel that moves it further spans a gap."""


def even_sample(d: int, from_uniforms: Callable[[np.ndarray], np.ndarray]) -> WeightedSample:
    """Of the distribution onto which a continuous map carries the unit cube."""
    z = ndtri(qmc.wide_sobol(d, POWERS.get(d, MOST_POWER), 0))
    return WeightedSample(from_uniforms(ndtr(WIDER * z)), (1 - WIDER**2) / 2 * (z * z).sum(axis=0))


def smoothed_quantiles(values: np.ndarray, log_weights: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The kernel estimates at the levels q, or the plain ones beside a gap or a point mass."""
    order = np.argsort(values)
    x, mass = values[order], np.exp(log_weights)[order]
    below = (np.cumsum(mass) - mass / 2) / mass.sum()
    around = np.interp(ndtr(ndtri(q)[:, None, None] + np.outer(HALF_WIDTHS, OFFSETS)), below, x)
    plain, sd = around[:, -1, 0], np.ptp(np.interp(ndtr([-2, 2]), below, x)) / 4
    moves = (around - plain[:, None, None]) @ KERNEL / KERNEL.sum()
    disagreement = np.maximum(np.abs(np.diff(moves)), CONFIRMED * sd)
    disagreement[np.abs(moves[:, :-1]) > MOST_MOVE * sd] = np.inf
    move = moves[np.arange(len(q)), disagreement.argmin(axis=1)]
    # A point mass keeps its exact value, and its neighbours stay on their own side of it.
    by_atom = (np.diff(around[:, 0]) == 0).any(axis=1)
    return np.where(~by_atom & (np.abs(move) <= MOST_MOVE * sd), plain + move, plain)
