"""Means that lie so far out that a rule takes them to diverge, or finds nothing of them.

The square of exp(8 a), for a standard normal a, draws on values of 1e110. A rule reads a sum that
such values decide as one with no limit. But this integrand has a mode, at a = 16, and falls away
before it overflows. So the mean is found by importance sampling around that mode, in logs.
"""

import numpy as np
from scipy.special import stdtrit

from jaxbayes._core.density import Density, Function
from jaxbayes._core.views import Reweighted
from jaxbayes._numerics import qmc
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.linalg import marginal_sd
from jaxbayes._search.modes import Modes
from jaxbayes._search.newton import newton
from jaxbayes._search.optimise import maximise
from jaxbayes._tails.ray_ends import at, directions

DISTANCES = np.r_[0, np.geomspace(3, 60, 24)]
"""In sds along each axis. A Gaussian density has underflowed by the last."""
RISE, FALL = 20.0, 8.0
"""Nats: how far the integrand must rise along an axis, and then fall again."""
FREEDOM, POINTS = 6, 2048
"""Of the Student's t proposal, and the points of each of its scrambles."""
_LOG_T_NORMALISER = np.log(15 / (16 * np.sqrt(FREEDOM)))


def remote_mean(
    density: Density, modes: Modes, function: Function, log_evidence: float
) -> Estimate | None:
    """The mean of a scalar, if its integrand has a far higher mode beyond the bulk."""
    if any(axis.kind == "integer" for axis in density.axes):
        return None
    mode, ways = modes.take(slice(1)), directions(density.axes)
    ways = ways._replace(step=ways.step * marginal_sd(mode.cov_sqrt).T)
    points = at(density, ways, mode.point[0], np.tile(DISTANCES, (len(ways.linear), 1)))
    size = float(np.abs(function(points[:, :, :2])).mean())
    tilted = Reweighted(density, lambda x: np.log(np.hypot(size, function(x))))
    logs = tilted.log_density(points)
    logs = np.where(np.isfinite(function(points)), logs, np.nan)
    peak = np.fmax.reduce(logs, axis=1)
    last = np.take_along_axis(logs, np.isfinite(logs).sum(axis=1, keepdims=True) - 1, 1)[:, 0]
    risen = peak > logs[:, 0] + RISE
    if not risen.any() or not (last[risen] < peak[risen] - FALL).all():
        return None
    starts = points[:, risen, np.nanargmax(logs[risen], axis=1)].T
    found = newton(tilted, mode.take(np.zeros(len(starts), int))._replace(point=starts))
    if not found.smooth.all():
        return None
    sign = np.sign(function(found.point.T))
    sizes = Reweighted(density, lambda x: np.log(np.abs(function(x))))
    parts = [
        _mass_around(sizes, found.take(slice(i, i + 1)), log_evidence) for i in range(len(sign))
    ]
    value, error = np.transpose(parts)
    return Estimate(value @ sign, error.sum())


def remote_mean_of_exp(
    density: Density, modes: Modes, log_function: Function, log_evidence: float
) -> Estimate | None:
    """The mean of a function that underflows at the nodes. Its log leads to where that lies."""
    if any(axis.kind == "integer" for axis in density.axes):
        return None
    tilted = Reweighted(density, log_function)
    found = maximise(tilted, modes.take(slice(1))).take(slice(1))
    return _mass_around(tilted, found, log_evidence) if found.smooth[0] else None


def _mass_around(density: Density, mode: Modes, log_evidence: float) -> Estimate:
    """That of the neighbourhood of one mode, over the evidence."""
    d, (root,) = len(density.axes), mode.cov_sqrt
    t = stdtrit(FREEDOM, qmc.first_sobol(d, POINTS))
    log_proposal = (_LOG_T_NORMALISER - (FREEDOM + 1) / 2 * np.log1p(t * t / FREEDOM)).sum(axis=0)
    points = mode.point.T[..., None] + np.tensordot(root, t, 1)
    logs = density.log_density(points) - log_proposal + np.linalg.slogdet(root)[1] - log_evidence
    means = np.where(np.isfinite(logs), np.exp(logs), 0).mean(axis=1)
    scatter = (means / means.max()).std(ddof=1) * means.max()
    return Estimate(means.mean(), qmc.CONFIDENCE * scatter / np.sqrt(qmc.SCRAMBLES))
