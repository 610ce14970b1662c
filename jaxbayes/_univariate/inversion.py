"""Quantiles from a CDF, many at once.

The quantile at q is the least x with F(x) >= q. It is found as the root of the difference of normal
scores, ndtri(F(x)) - ndtri(q). That is linear in x for a Gaussian, and nearly so for most
posteriors, so secant steps converge in a few evaluations. A tolerance on it also means the same
in the tails as in the bulk: about that many sds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._numerics.roots import Residual, bracket, find_integer, find_root

Tail = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps values, the quantiles that they are trials for, and flags for the upper side, to the mass
below or above each value. The smaller of the two keeps its digits."""

MOST_RESIDUAL = 8.0
"""A CDF of 0 or 1 has an infinite score, from which no secant step could be taken."""
TIE = 1e-10
"""A discrete CDF whose score is this close to a level has reached it, but for rounding."""
DIFFERENCE, BENT = 0.15, 0.12
"""The step of a central difference in normal scores, and the share of the rise by which its two
halves may differ."""
RESOLUTION = 1e-12
"""The share of a given bracket to which a jump of the CDF is located."""


class Quantiles(NamedTuple):
    x: np.ndarray
    scale: np.ndarray
    """The change in x for a unit of normal score, which for a Gaussian is the sd."""


def _residual(tail: Tail, q: np.ndarray, discrete: bool) -> Residual:
    upper, wanted = q > 0.5, ndtri(q) - TIE * discrete

    def residual(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        score = ndtri(np.clip(tail(x, rows, upper[rows]), 0, 1))
        difference = np.where(upper[rows], -score, score) - wanted[rows]
        return difference.clip(-MOST_RESIDUAL, MOST_RESIDUAL)

    return residual


@ignore_fp_errors
def invert_from(
    tail: Tail,
    q: np.ndarray,
    guess: Quantiles,
    *,
    tol: np.ndarray | float,
    width: np.ndarray | float,
    support: tuple[np.ndarray | float, np.ndarray | float] = (-np.inf, np.inf),
    discrete: bool = False,
) -> Quantiles:
    """Quantiles at levels strictly between 0 and 1, searched for from a guess.

    Each is a secant step from a point whose normal score is within ``tol`` of its level's. Where
    the CDF jumps past that level, it is within ``width`` of the jump. With ``discrete`` they are
    exact integers. The result can be the guess for a better CDF, which then needs a step or two.
    """
    residual = _residual(tail, q, discrete)
    if discrete:
        ends = bracket(residual, np.rint(guess.x), guess.scale, integer=True)
        return Quantiles(find_integer(residual, ends.low, ends.high), np.zeros(len(q)))
    scale, (last_x, last_value) = np.array(guess.scale, float), np.full((2, len(q)), np.nan)

    def noting_scale(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        value = residual(x, rows)
        secant = (x - last_x[rows]) / (value - last_value[rows])
        scale[rows] = np.where((secant > 0) & (secant < np.inf), secant, scale[rows])
        last_x[rows], last_value[rows] = x, value
        return value

    ends = bracket(noting_scale, guess.x, guess.scale, height=tol, limits=support)
    # A quantile that is very near a bound is located relative to its distance from the bound.
    width = np.minimum(width, tol * np.minimum(ends.high - support[0], support[1] - ends.low))
    x = find_root(noting_scale, *ends, width=width, height=tol)
    # One more secant step costs no evaluation. It is kept short, as the CDF may be level there.
    stepped = last_x - last_value * np.minimum(scale, 2 * guess.scale)
    usable = (np.abs(last_value) < tol) & (support[0] < stepped) & (stepped < support[1])
    return Quantiles(np.where(usable, stepped, x), scale)


@ignore_fp_errors
def local_scales(tail: Tail, q: np.ndarray, near: Quantiles) -> np.ndarray:
    """The scales of some quantiles by central differences, or NaN where the CDF is not smooth."""
    rows, step = np.tile(np.arange(len(q)), 2), DIFFERENCE * near.scale
    x = np.concatenate([near.x - step, near.x + step])
    below, above = _residual(tail, q, False)(x, rows).reshape(2, -1)
    return np.where(
        np.abs(above + below) < BENT * (above - below), 2 * step / (above - below), np.nan
    )


@ignore_fp_errors
def invert_between(
    cdf: Callable[[np.ndarray], np.ndarray],
    q: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    *,
    tol: float = 0.0,
    discrete: bool = False,
) -> np.ndarray:
    """Quantiles of one distribution that are known to lie from ``low`` to ``high``, inclusive."""
    residual = _residual(lambda x, rows, upper: np.abs(upper - cdf(x)), q, discrete)
    if discrete:
        return find_integer(residual, low - 1, high)
    both = np.tile(np.arange(len(q)), 2)
    at_low, at_high = residual(np.append(low, high), both).reshape(2, -1)
    high = np.where(at_low >= 0, low, high)
    width = RESOLUTION * (high - low)
    return find_root(residual, low, high, at_low, at_high, width=width, height=tol)


def with_ends(
    q: np.ndarray, invert: Callable[[np.ndarray], np.ndarray], end: Callable[[int], float]
) -> np.ndarray:
    """Quantiles from ``invert``, but for those at 0 and 1, which are ``end(0)`` and ``end(1)``."""
    result, inner = np.empty(len(q)), (q > 0) & (q < 1)
    for side, chosen in enumerate([q <= 0, q >= 1]):
        if chosen.any():
            result[chosen] = end(side)
    if inner.any():
        result[inner] = invert(q[inner])
    return result
