"""Softplus warps, which undo the logarithm of an axis except near its bound.

A positive parameter whose density does not vanish at zero has a long tail in its logarithm, along
which a straight ridge of the posterior turns a corner. In the parameter's own units the posterior
is only a truncated Gaussian. A warped coordinate w is unbounded, and keeps the ridge straight:

    x = threshold + side * log(softplus(side * w)).

So w follows x on one side of the threshold, and exp(±x) on the other.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

STRAIGHT, LARGEST = -30.0, 300.0
"""Below the first, a warp is a mere shift to within rounding. The second keeps w a float."""
OFFSETS = (-3.0, -2.0, -1.0, 0.0, 1.0)
"""The thresholds that are tried, from the mean of an axis towards the side that is warped."""
LEAST_GAIN = 0.01
"""In nats for each point. A warp that gains less would only make a tail heavier."""


class Warp(NamedTuple):
    axis: int
    threshold: float
    side: int
    """1 or -1: the side of the threshold on which the logarithm is undone."""


def warped(warps: Sequence[Warp], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points (d, ...) in the warped coordinates, and the log of each warp's slope there."""
    moved, log_slopes = points.copy(), np.empty((len(warps), *points.shape[1:]))
    for k, (axis, threshold, side) in enumerate(warps):
        beyond = side * (points[axis] - threshold)
        value = np.exp(beyond.clip(STRAIGHT, LARGEST))
        log_slopes[k] = np.log(value / -np.expm1(-value))
        moved[axis] = side * (beyond + value - log_slopes[k])
    return moved, log_slopes


def unwarped(warps: Sequence[Warp], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `warped`, with the same slopes."""
    moved, log_slopes = points.copy(), np.empty((len(warps), *points.shape[1:]))
    for k, (axis, threshold, side) in enumerate(warps):
        w = np.maximum(side * points[axis], STRAIGHT)
        rest = np.log1p(np.exp(-np.abs(w)))
        beyond = np.log(np.maximum(w, 0) + rest)
        log_slopes[k] = beyond + rest - np.minimum(w, 0)
        moved[axis] = threshold + side * beyond + (points[axis] - side * w)
    return moved, log_slopes


def gaussianising(points: np.ndarray, weights: np.ndarray, axes: list[int]) -> tuple[Warp, ...]:
    """Warps of some of these axes, under which a Gaussian best fits weighted points (d, n)."""
    weights = weights / weights.sum()

    def log_likelihood(warps: Sequence[Warp]) -> float:
        moved, log_slopes = warped(warps, points)
        covariance = np.atleast_2d(np.cov(moved, aweights=weights))
        return log_slopes.sum(axis=0) @ weights - np.linalg.slogdet(covariance)[1] / 2

    chosen: list[Warp] = []
    best, mean = log_likelihood(chosen), points @ weights
    for axis, side, offset in product(2 * axes, (1, -1), OFFSETS):
        tried = [x for x in chosen if x.axis != axis]
        tried.append(Warp(axis, float(mean[axis] + side * offset), side))
        if (found := log_likelihood(tried)) > best + LEAST_GAIN:
            chosen, best = tried, found
    return tuple(sorted(chosen))
