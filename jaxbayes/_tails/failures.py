"""Estimate what a posterior holds where its density cannot be computed.

A rule takes an overflow, a step limit or a value that rounding has spoilt for zero density. Where a
ray still matters as it meets such a *failure*, the boundary is found by bisection, and the density
is continued past it: the prior as it is, and the likelihood at its last rate of decay, or level if
it was rising. The share of each line that lies past the boundary, averaged over the rays' origins,
estimates the mass there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import (
    LOG_ZERO,
    OUTSIDE,
    VIOLATION_RANGE,
    Density,
    Function,
    bounds,
)
from jaxbayes._numerics.roots import bisect
from jaxbayes._numerics.samples import WeightedSample, centre_and_width, joined, logsumexp
from jaxbayes._search.modes import USABLE_ROUNDING
from jaxbayes._tails import divergence
from jaxbayes._tails.rays import STRIDES, Profile, Rays, follow

GAP, SPACINGS = 1e-8, 1e-14
"""Bounds on the error of a boundary's place, relative to its distance and to the ray's origin."""
APPROACH = np.array([0.7, 0.9, 0.97, 0.99])
"""Shares of the way to a zero, at which to see whether cancellation is its cause."""
ONSET_NODES = 12
"""Of the two subdivisions that locate the onset of rounding, to about a hundredth of a stride."""
BACK = 0.05
"""The spacing of the three points that give a rate of decay, as a share of the distance."""
NEAR_CUTS, FAR_CUTS = np.geomspace(1 / 64, 1e3, 64), 24
"""Cells past a boundary, in that spacing, and how many more then reach the end of the floats."""
LEVEL = 2 * USABLE_ROUNDING
"""A likelihood that falls by fewer nats than this in an e-fold is level, to within its rounding."""
STEADY = 0.5
"""Two rates of decay that differ by less than this are those of one power law."""

Cause = Callable[[np.ndarray, np.ndarray], str | None]
"""Why a density fails between two adjacent points (d,), or None if it is truly zero there."""


class Failures(NamedTuple):
    """The posterior where its density could not be computed."""

    mass: float
    sample: WeightedSample
    """Points and log shares of the posterior, but for those past the ends of the floats."""
    reason: str


def examine(
    density: Density,
    rays: Rays,
    aim: float,
    log_prior: Function,
    cause: Cause,
    all_far: bool = False,
) -> Failures | None:
    """The failures that the rays of a single problem meet, a direction at a time."""
    profile, direction = follow(density, rays, aim, all_far), 2 * rays.axis + (rays.step > 0)
    suspect, parts = profile.ends | profile.far, []
    for way in np.unique(direction[suspect]):
        index = np.flatnonzero(suspect & (direction == way))
        index = index[np.argsort(-profile.log_share[index])]
        if part := _examine_parallel(
            density, rays.take(index), profile.take(index), log_prior, cause
        ):
            parts.append(part)
    if not any(part.mass or len(part.sample.log_weights) for part in parts):
        return None
    worst, mass = max(parts, key=lambda part: part.mass), sum(part.mass for part in parts)
    return Failures(mass, joined(*(part.sample for part in parts)), worst.reason)


def _examine_parallel(
    density: Density, rays: Rays, profile: Profile, log_prior: Function, cause: Cause
) -> Failures | None:
    """The failures along rays of one direction. The first matters most, and names the cause."""
    edge, constrained = _boundaries(density, rays, profile)
    onset, reason = _rounding_onset(density, rays.take(slice(1)), profile.last[0], edge[0]), None
    if onset is not None:
        edge = np.minimum(edge, np.maximum((onset - rays.start) / rays.step, 0))
        reason = (
            "rounding drowns it, as large terms cancel or overflow. Write it in a form that does "
            "not cancel, as with jnp.logaddexp or jnp.expm1"
        )
    elif len(first := np.flatnonzero(np.isfinite(edge) & ~constrained)[:1]):
        edge[constrained], ray = np.inf, rays.take(first)
        reason = cause(*ray.at(density, _across(density, ray, edge[first]))[:, 0].T)
    if reason is None:
        return None
    failing = np.isfinite(edge)
    rays, axis = rays.take(failing), density.axes[rays.axis[0]]
    points, logs = _continued(density, rays, edge[failing], log_prior)
    logs += (rays.log_weight - profile.log_line[failing])[:, None]

    place = f"as {axis.name!r} {'grows' if rays.step[0] > 0 else 'falls'}"
    if axis.scalar is not None:
        heaviest = points[:, logsumexp(logs, axis=1).argmax(), :1]
        place += f" past {density.values(heaviest)[axis.scalar, 0]:.3g}"
    # Where the rule itself came to the end of the floats, its own tails judge the moments.
    early = np.abs(points[rays.axis[0], :, :1]) < divergence.OVERFLOW_LIMITS[axis.kind]
    kept = early & (logs > LOG_ZERO)
    message = f"The density cannot be computed {place}: {reason}."
    if not early.any():
        message += (
            f" Or use a prior that is less diffuse, as the posterior spreads further along "
            f"{axis.name!r} than float64 can follow."
        )
    return Failures(float(np.exp(logs).sum()), WeightedSample(points[:, kept], logs[kept]), message)


def _boundaries(density: Density, rays: Rays, profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """The last distance before each ray's zero, or inf, and whether a constraint explains it."""
    edge, constrained = np.full(len(rays.axis), np.inf), np.zeros(len(rays.axis), bool)
    if (ends := profile.ends).any():
        rays, last = rays.take(ends), profile.last[ends]

        def positive(s: np.ndarray) -> np.ndarray:
            return density.log_density(rays.at(density, np.sinh(s))) > LOG_ZERO

        edge[ends] = np.sinh(bisect(positive, *np.arcsinh(STRIDES[[last, last + 1]])))
        past = rays.at(density, _across(density, rays, edge[ends])[:, 1:])
        constrained[ends] = is_constrained(density.log_density(past)[:, 0])
    return edge, constrained


def is_constrained(logs: np.ndarray) -> np.ndarray:
    """Which log densities are zero by a constraint of the model, and not by a failure."""
    # An argument that overflows or underflows breaks its constraint by all or by nothing.
    violation, (least, most) = logs / OUTSIDE, VIOLATION_RANGE
    return (violation > 2 * least) & (violation < most / 2)


def _across(density: Density, rays: Rays, edge: np.ndarray) -> np.ndarray:
    """Distances (r, 2) on either side of a boundary, and clear of the error of its place."""
    width = np.abs(rays.step)
    gap = GAP * (edge + 1) + SPACINGS * np.abs(rays.start) / width
    integer = np.array([axis.kind == "integer" for axis in density.axes])[rays.axis]
    return edge[:, None] + np.where(integer, 0.5 / width, gap)[:, None] * [-1, 1]


def _rounding_onset(density: Density, ray: Rays, last: int, edge: float) -> np.ndarray | None:
    """The coordinate from which rounding spoils one ray, if it does so while the ray matters."""
    t = STRIDES[: last + 2]
    if np.isfinite(edge):
        t = np.union1d(t[:-1], edge * APPROACH)
    for _ in range(2):
        if not (spoilt := ray.spoilt(density, t)[0]).any():
            return None
        first = max(int(spoilt.argmax()), 1)
        t = np.sinh(np.linspace(np.arcsinh(t[first - 1]), np.arcsinh(t[first]), ONSET_NODES))
    return ray.start + ray.step * t[0]


def _continued(
    density: Density, rays: Rays, edge: np.ndarray, log_prior: Function
) -> tuple[np.ndarray, np.ndarray]:
    """Points (d, r, n) past the edges of parallel rays, and the logs of their masses in widths."""
    axis, width = density.axes[rays.axis[0]], np.abs(rays.step)
    back = np.maximum(BACK * (edge + 1), (axis.kind == "integer") / width)
    limit = bounds([axis])[int(rays.step[0] > 0)]
    room = np.maximum((limit - rays.start) / rays.step - edge, 1e-300)
    near = np.minimum(back[:, None] * NEAR_CUTS, room[:, None])
    cuts = np.hstack([near, np.geomspace(near[:, -1], room, FAR_CUTS + 1, axis=1)[:, 1:]])
    # The midpoint rule on a log scale, after one ordinary cell at the edge.
    middles = np.hstack([cuts[:, :1] / 2, np.sqrt(cuts[:, :-1] * cuts[:, 1:])])
    lengths = np.hstack([cuts[:, :1], middles[:, 1:] * np.diff(np.log(cuts))])
    before, just_past = _across(density, rays, edge).T
    t_known, t = before[:, None] - back[:, None] * [2, 1, 0], edge[:, None] + middles

    def e_folds(t: np.ndarray) -> np.ndarray:
        return t * width[:, None] if axis.kind == "log" else np.log(t + 1 + 2 * back[:, None])

    points = rays.at(density, np.column_stack([t_known, just_past, t]))
    known, _, unknown = np.split(points, [3, 4], axis=2)
    prior = log_prior(points)
    prior[~np.isfinite(prior[:, :4]).all(axis=1)] = 0  # the prior itself is what fails
    prior_known, _, prior = np.split(prior, [3, 4], axis=1)
    posterior = density.log_density(known)
    likelihood = posterior - prior_known
    steps, beyond = np.diff(e_folds(t_known)), e_folds(t) - e_folds(before[:, None])
    # The gentler of two rates, as the very last values are the least sound.
    rate = (np.diff(likelihood) / steps).max(axis=1, keepdims=True)
    logs = prior + likelihood[:, -1:] + np.where(rate < -LEVEL, rate, 0) * beyond
    # A likelihood that rises as steadily as the prior falls may cancel it for ever.
    rates = np.diff(posterior) / steps
    steady = (rate > LEVEL) & (np.ptp(rates, axis=1, keepdims=True) < STEADY)
    cancelled = posterior[:, -1:] + np.minimum(rates.max(axis=1, keepdims=True), 0) * beyond
    logs = np.where(steady, np.maximum(logs, cancelled), logs) + np.log(lengths)
    return unknown, np.where(logs > LOG_ZERO, logs, -np.inf)


def _effect(density: Density, failures: Failures, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What failures do to the first two moments of standardised quantities ``z`` (k, n).

    That is the error of each, and the verdict on its divergence: both (2, k).
    """
    z = np.nan_to_num(z).clip(-divergence.LARGEST, divergence.LARGEST)
    log_weights = failures.sample.log_weights
    # One node of weight 1, at z = 1, stands for the rest of the posterior.
    nodes = joined(WeightedSample(np.zeros((len(density.axes), 1)), np.zeros(1)), failures.sample)
    verdicts = divergence.of_moments(density.axes, nodes, np.hstack([np.ones((len(z), 1)), z]))
    errors = [
        np.exp(log_weights + power * np.log(np.abs(z))).sum(axis=1) / power for power in (1, 2)
    ]
    return np.where(verdicts == 0, errors, 0), verdicts


def amended(
    density: Density, failures: Failures, bulk: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The parameters' means and sds, and their further error, given some draws ``bulk`` (d, n)."""
    centre, width = centre_and_width(
        density.values(bulk), np.where((sd > 0) & (sd < np.inf), sd, 1)
    )
    z = (density.values(failures.sample.points) - centre[:, None]) / width[:, None]
    errors, (of_mean, of_square) = _effect(density, failures, z)
    mean, sd = mean + of_mean, sd + of_square + np.abs(of_mean)
    to_sds = width / np.where(np.isfinite(sd), np.fmax(sd, width), width)
    errors *= [to_sds * np.isfinite(mean), to_sds**2 * np.isfinite(sd)]
    return mean, sd, float(np.nan_to_num(errors, posinf=np.inf).max(initial=failures.mass))


def on_means(
    density: Density, failures: Failures, bulk: np.ndarray, function: Function
) -> tuple[np.ndarray, np.ndarray]:
    """The further error of k means, and the verdict on the divergence of each."""
    size = np.nan_to_num(np.abs(function(bulk))).mean(axis=1)
    size = np.where(size > 0, size, 1.0)
    errors, verdicts = _effect(density, failures, function(failures.sample.points) / size[:, None])
    return errors[0] * size, verdicts[0]
