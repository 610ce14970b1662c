"""Find the means whose integrand stops decaying far beyond any rule's nodes.

The mean of a lognormal, exp(mu + s**2 / 2), has no posterior mean if the density of s falls like a
power. Its integrand dips by any number of nats, and then rises without bound. So the integrand is
judged where each ray ends: where the density does, or else where the function overflows. There it
diverges if it is rising, or if it would be with the function continued at a slower rate.
"""

from functools import partial

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Density, Function
from jaxbayes._numerics.linalg import marginal_sd
from jaxbayes._search.modes import Modes
from jaxbayes._tails.conditional_tails import conditional_verdicts
from jaxbayes._tails.divergence import HUGE
from jaxbayes._tails.probes import off_centre
from jaxbayes._tails.ray_ends import (
    Directions,
    End,
    at,
    directions,
    end_of,
    few_distances,
    may_be_power_law,
    may_diverge,
)

OVERFLOW_POINTS, NEAREST = 256, 1e-2
"""The points at which an overflow is located, and the least distance among them."""
DEEPEST = 1e4
"""Nats. A density that has fallen further before a function overflows is too steep to be outgrown
there: the function's log rises by only 1,400 nats in all."""
SLOWER = 0.8
"""Past an overflow, the slope of a function's log grows at this share of its last rate."""
STEEPEST_POWER = 2.5
"""A slope that grows by a higher power than this of the e-folds is taken to be exponential."""


def remote_verdicts(density: Density, modes: Modes, function: Function) -> np.ndarray:
    """What the ends of the rays add to each of k means: 0, inf, -inf or nan."""
    mode, ways = modes.take(slice(1)), directions(density.axes, cones=True)
    origin = off_centre(mode)[0]
    ways = ways._replace(step=ways.step * np.where(ways.grows, marginal_sd(mode.cov_sqrt).T, 1))
    t = few_distances(ways)
    points = at(density, ways, origin, np.column_stack([0 * t[:, 0], t]))
    values, logs = function(points), density.log_density(points)
    sizes = np.log(np.abs(values))
    finite = np.where(sizes < np.inf, sizes, -np.inf)
    level = may_diverge(ways, t, (logs + finite)[..., 1:]).sum(axis=0) > 0
    heavy = may_be_power_law(ways, t, logs)
    first = (np.diff(sizes == np.inf) & (sizes[..., 1:] == np.inf)).any(axis=0)
    overflows = (first & (heavy[:, None] | (logs[:, :-1] > logs[:, :1] - DEEPEST))).any(axis=1)
    bulk = origin[:, None], np.zeros(1, int)
    verdicts = conditional_verdicts(
        density, lambda x, _: function(x), *bulk, ways, True, heavy[None]
    )
    verdicts = verdicts[:, 0] + np.zeros(len(values))
    for i in np.flatnonzero(level | overflows).tolist():
        way, found = ways.take(slice(i, i + 1)), np.zeros(len(values))
        end = end_of(density, way, origin) if level[i] or heavy[i] else None
        if end:
            found = at_end(end, function)
        if overflows[i]:
            furthest = t[i, np.flatnonzero(first[i])[-1]]
            found += _at_overflow(density, way, origin, function, furthest, end)
        verdicts += found
    return verdicts


def at_end(end: End, function: Function) -> np.ndarray:
    """The verdicts on k means, of which only those that are finite where a ray ends are judged."""
    values = function(end.points)
    verdicts, sizes = np.zeros(len(values)), np.log(np.abs(values))
    steps = np.diff((sizes + end.log_masses)[:, :3])
    for k in np.flatnonzero(np.isfinite(sizes).all(axis=1) & (steps > -1).all(axis=1)).tolist():
        integrand = end.times(sizes[k])
        if integrand.persists and not integrand.decays and np.ptp(np.sign(values[k])) == 0:
            verdicts[k] = np.sign(values[k, 0]) * np.inf
    return verdicts


def _at_overflow(
    density: Density,
    way: Directions,
    origin: np.ndarray,
    function: Function,
    furthest: float,
    end: End | None,
) -> np.ndarray:
    """The verdicts on those of k means whose function overflows before this distance."""
    on_ray = partial(at, density, way, origin)
    if not _is_unbounded(density, way, on_ray(np.array([[0, way.longest[0]]]))[:, 0]):
        return np.zeros(1)
    t = np.geomspace(NEAREST, furthest, OVERFLOW_POINTS)[None]
    values = function(on_ray(t)[:, 0])
    edge = np.isinf(values).argmax(axis=1)
    last = np.maximum(edge[:, None] - [3, 2, 1], 0)
    values, logs = np.take_along_axis(values, last, axis=1), density.log_density(on_ray(t)[:, 0])
    sizes = np.log(np.abs(values))
    terms = sizes + (logs + way.log_volume(t)[0])[last]
    diverges = (terms[:, 2] > terms[:, 1]) & (logs[last] > LOG_ZERO).all(axis=1)
    if end:
        diverges |= _outgrows(t[0, last], sizes, end)
    # An infinity that no large value leads up to is a pole or an underflow, and not an overflow.
    diverges &= (edge > 2) & (np.abs(values[:, 2]) > HUGE)
    return np.where(diverges, np.sign(values[:, 2]) * np.inf, 0)


def _outgrows(t: np.ndarray, logs: np.ndarray, end: End) -> np.ndarray:
    """Whether functions with these last logs (k, 3) would rise faster than a ray's end falls.

    The slope of a log is continued as a power of the distance, or else as an exponential.
    """
    slopes, further = np.diff(logs) / np.diff(t), end.distances[:3] / t[:, 2:]
    power = np.diff(np.log(slopes)) / np.log(t[:, 2:] / t[:, 1:2])
    exponential = (power > STEEPEST_POWER) & ~end.way.linear
    power = np.minimum(power * SLOWER, power / SLOWER)
    slopes = slopes[:, 1:] * np.exp(power * np.where(exponential, further - 1, np.log(further)))
    rises = np.minimum(slopes[:, 1:], slopes[:, :-1]) * np.diff(end.distances[:3])
    return (rises + np.diff(end.log_masses[:3]) > 0).all(axis=1) & (further[:, 0] > 1)


def _is_unbounded(density: Density, way: Directions, ends: np.ndarray) -> bool:
    """Whether a parameter goes to zero or infinity between two points, and not to some bound.

    Before a bound, a function that overflows may still level off.
    """
    sizes = np.log(np.abs(density.values(ends)))
    return bool(way.linear[0] or (np.abs(np.diff(sizes)) > np.log(HUGE) / 2).any())
