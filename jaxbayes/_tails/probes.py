"""Rough nodes from the bulk out to the end of the floats, for `divergence` to classify.

Each axis is walked outward in growing strides. In `along_axes` the other coordinates stay where
they were, which is cheap and finds a plateau. In `along_ridges` they move to their conditional mode
at each stride, which follows a funnel or a ridge. The mass of a stride is then its length times
Laplace's approximation of the marginal density (Tierney and Kadane 1986, "Accurate approximations
for posterior moments and marginal densities").
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Axis, Density, Function, bounds, project
from jaxbayes._core.views import Sections, View
from jaxbayes._numerics.linalg import marginal_sd, triangular, whiten
from jaxbayes._numerics.samples import WeightedSample, centre_and_width, joined, logsumexp
from jaxbayes._search.modes import NO_MOMENT, Modes
from jaxbayes._search.newton import newton
from jaxbayes._search.optimise import maximise
from jaxbayes._tails import divergence

BULK, FIRST_START = 3.0, 2.3
"""In widths: where the bulk ends, and where the first stride begins."""
DISTANCES = {
    "linear": np.concatenate([[3.3, 4, 5, 8, 20, 100], 10.0 ** np.r_[3:7, 8:20:3, 20:130:10]]),
    "log": np.concatenate([[3.3, 4], 5 * 1.6 ** np.arange(9), [1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9]]),
    "integer": np.concatenate([[3.3, 5, 8, 20], 10.0 ** np.arange(2, 13)]),
}
"""Where the strides end, in widths. Far out they are long, as only power laws are left."""
LOG_STOPS, LOG_STOPS_RANGE = np.array([120.0, 180.0, 250.0, 320.0, 650.0]), (100.0, 1e3)
"""On a log axis, strides that would end in that range end at these coordinates instead. They lie
just short of where the exponential, or a small power of it, overflows."""
LINES = 4
"""The draws through which `along_axes` passes."""
BULK_WIDTHS, BULK_RISE = 4.0, 3.0
"""The length of a line's bulk, and the nats by which it is higher than its first strides."""
MOST_ROUNDING = 0.1
"""Nats. A verdict needs a share only to within a tenth."""
LEAST_INTEGER_WIDTH = 2.0
"""A narrower integer axis is a switch, and has no ridge."""
GAUSSIAN_DRAWS = 64
"""Enough for the shape of a mode, from which Newton's method starts."""
THIN, THINNEST = 1e7, 1e13
"""The length of a ridge over its width, above which it may have no end, and above which float64
cannot follow it."""
RIDGE_SDS, RIDGE_FALL = 20.0, 2.0
"""A thin ridge has no end if, so many sds along it, it has fallen by under so many nats."""
PLATEAU_STOPS, PLATEAU_FALL, PLATEAU_DEPTH = np.array([1e70, 1e140]), 1.0, 14.0
"""A line has no end if its mass per e-fold falls by under a nat between these coordinates, and is
then within 14 nats of the mode's, which is the default aim."""
OFFSET = 0.0371
"""Sds. Any small number serves that a model is unlikely to hold."""


class _Strides(NamedTuple):
    end: np.ndarray
    log_length: np.ndarray
    """On a linear axis, it makes the sum exact for a density of 1/x."""


def off_centre(modes: Modes) -> np.ndarray:
    """A point beside each mode. A line through the mode itself may be special, and hold no mass."""
    return modes.point + modes.cov_sqrt @ (OFFSET / np.arange(1, modes.point.shape[1] + 1))


def _strides(density: Density, axis: int, sign: int, centre: float, width: float) -> _Strides:
    kind, limit = density.axes[axis].kind, bounds(density.axes)[sign > 0][axis]
    distance = width * DISTANCES[kind]
    if kind == "log":
        outside = (distance < LOG_STOPS_RANGE[0]) | (distance > LOG_STOPS_RANGE[1])
        distance = np.append(distance[outside], LOG_STOPS - sign * centre)
    distance = np.unique(np.minimum(distance, abs(limit - centre)))
    distance = distance[distance >= BULK * width]
    if kind == "integer":
        distance = np.unique(np.ceil(distance))
    before = np.append(FIRST_START * width, distance[:-1])
    length = distance - before if kind == "log" else distance * np.log(distance / before)
    return _Strides(centre + sign * distance, np.log(length))


def _usable(density: Density, probes: WeightedSample) -> WeightedSample:
    """The probes that could matter, and that rounding has not spoilt."""
    probes = probes.take(probes.log_weights > NO_MOMENT)
    if not len(probes.log_weights):
        return probes
    return probes.take(density.rounding(probes.points) < MOST_ROUNDING)


def along_axes(density: Density, draws: np.ndarray) -> WeightedSample:
    """Points and log shares of the mass, on rays from a few of ``draws`` (d, m).

    There are two along each axis, and one that scales all the linear axes at once, as into a cone.
    """
    (d, m), (centre, width) = draws.shape, centre_and_width(draws)
    origins = draws[:, None, m // (2 * LINES) :: m // LINES]
    rays, log_volumes = [], []
    for axis, sign in product(range(d), (-1, 1)):
        strides = _strides(density, axis, sign, centre[axis], width[axis])
        rays.append(np.repeat(origins, len(strides.end), axis=1))
        rays[-1][axis] = strides.end[:, None]
        log_volumes.append(strides.log_length - np.log(BULK_WIDTHS * width[axis]))
    linear = np.array([axis.kind == "linear" for axis in density.axes])
    if linear.sum() > 1:
        scales = DISTANCES["linear"][1:]
        rays.append(origins * np.where(linear[:, None], scales, 1)[:, :, None])
        e_folds = np.log(scales)
        log_volumes.append(e_folds * linear.sum() + np.log(np.diff(e_folds, prepend=1)))
    points = project(density.axes, np.concatenate([origins, *rays], axis=1))
    cuts = np.cumsum([1, *map(len, log_volumes[:-1])])
    at_origins, *on_rays = np.split(density.log_density(points), cuts)
    shares = []
    for logs, log_volume in zip(on_rays, log_volumes):
        # A draw may lie low on its line, so the first strides also say how high the bulk is.
        bulk = np.maximum(at_origins, logs[:2].max(axis=0, initial=-np.inf) + BULK_RISE)
        shares.append(logs - bulk + log_volume[:, None])
    log_weights = np.concatenate(shares).ravel() - np.log(origins.shape[2])
    return _usable(density, WeightedSample(points[:, 1:].reshape(d, -1), log_weights))


def along_ridges(density: Density, draws: np.ndarray, log_evidence: float) -> WeightedSample:
    """Points and log shares of the mass, along the ridge of each axis, both ways."""
    integer = np.array([axis.kind == "integer" for axis in density.axes])
    parts = [WeightedSample(np.empty((len(draws), 0)), np.empty(0))]
    if (~integer).sum() > 1:
        wide = centre_and_width(draws)[1] > LEAST_INTEGER_WIDTH
        for axes in map(np.flatnonzero, (~integer, integer & wide)):
            parts += _walks(density, draws, axes, log_evidence) if len(axes) else []
    return _usable(density, joined(*parts))


class _Ridges(View):
    """Conditionals, each with ``free`` axes (count, c) of its own, and the rest at its ``anchors``
    (count, d). Those are as many continuous axes, of any kind."""

    def __init__(self, base: Density, free: np.ndarray, anchors: np.ndarray) -> None:
        super().__init__(base)
        self.free, self.anchors, self.count = free, anchors, len(free)
        self.axes = tuple(Axis(base.axes[k].name, "linear") for k in free[0])

    def embedded(self, points: np.ndarray, which: Any) -> np.ndarray:
        """Points (c, p, n) of some problems, on all the axes."""
        full = np.repeat(self.anchors[which].T[..., None], points.shape[2], axis=2)
        full[self.free[which].T, np.arange(points.shape[1])] = points
        return project(self.base.axes, full)

    def _call(
        self, method: Callable[..., np.ndarray], points: np.ndarray, which: np.ndarray | None
    ) -> np.ndarray:
        return method(self.embedded(points, which))


def _walks(
    density: Density, draws: np.ndarray, axes: np.ndarray, log_evidence: float
) -> Iterator[WeightedSample]:
    """Follow the conditional mode of the other continuous axes along each of these, both ways, by
    continuation. All the walks take each stride together.

    The distance is counted in e-folds, in which a power law is a straight line, and so predicts the
    next mode.
    """
    (centre, width), kinds = centre_and_width(draws), np.array([x.kind for x in density.axes])
    axis, sign = np.repeat(axes, 2), [-1, 1] * len(axes)
    free = np.array([np.setdiff1d(np.flatnonzero(kinds != "integer"), k) for k in axis])
    strides = [_strides(density, k, way, centre[k], width[k]) for k, way in zip(axis, sign)]
    offsets = (draws.T - centre).clip(-BULK * width, BULK * width).T
    lower = triangular(offsets[np.column_stack([axis, free])]) / np.sqrt(draws.shape[1])
    (count, c), on_log_axis = free.shape, kinds[axis] == "log"
    ridges = _Ridges(density, free, np.tile(centre, (count, 1)))
    point, cov_sqrt, e_folds = centre[free], lower[:, 1:, 1:], np.zeros(count)
    drift, log_growth = np.zeros((2, count, c))  # of the mode and of its log sds, per e-fold
    sigma_points, step = np.sqrt(c) * np.hstack([np.eye(c), -np.eye(c)]), np.zeros((count, 1))
    live, lengths = np.arange(count), np.array([len(x.end) for x in strides])
    for i in range(lengths.max()):
        if not len(live := live[lengths[live] > i]):
            break
        end, log_length = np.transpose([[x[i] for x in strides[k]] for k in live])
        ridges.anchors[live, axis[live]], distance = end, np.abs(end - centre[axis[live]])
        reached = np.where(on_log_axis[live], distance, np.log(distance / lower[live, 0, 0]))
        step[live, 0], e_folds[live] = reached - e_folds[live], reached
        growth = np.exp(np.minimum(log_growth * step, divergence.OVERFLOW_LIMITS["log"]))
        factor = np.where(on_log_axis[:, None], growth, np.exp(step))
        scaled = centre[free] + (point - centre[free]) * factor
        guesses = np.stack([point, np.where(kinds[free] == "log", point + drift * step, scaled)], 1)
        best = ridges.log_density(guesses[live].transpose(2, 0, 1), live).argmax(axis=1)
        starts = Modes.starts(live, guesses[live, best], (growth[..., None] * cov_sqrt)[live])
        modes = newton(ridges, starts).by_problem()
        found = modes.smooth & (modes.log_density >= LOG_ZERO)
        if not found.any():
            break
        modes, live = modes.take(found), live[found]
        drift[live] = (modes.point - point[live]) / step[live]
        ratios = marginal_sd(modes.cov_sqrt) / marginal_sd(cov_sqrt[live])
        log_growth[live] = np.log(ratios) / step[live]
        point[live], cov_sqrt[live] = modes.point, modes.cov_sqrt
        share = modes.log_mass() + c / 2 * np.log(2 * np.pi) + log_length[found] - log_evidence
        around = (modes.point[..., None] + modes.cov_sqrt @ sigma_points).swapaxes(0, 1)
        points = ridges.embedded(around, live).reshape(len(draws), -1)
        yield WeightedSample(points, np.repeat(share - np.log(2 * c), 2 * c))
        live = live[~(share + 2 * e_folds[live] < NO_MOMENT / 2)]  # else even the variance is spent


def _gaussian_draws(density: Density, modes: Modes) -> np.ndarray:
    z = np.random.default_rng(0).standard_normal((len(density.axes), GAUSSIAN_DRAWS))
    return project(density.axes, modes.point[:1].T + modes.cov_sqrt[0] @ z)


def not_finite(density: Density, modes: Modes, function: Function) -> np.ndarray:
    """Those of k functions that are not finite somewhere on the axes where there is any mass."""
    points = along_axes(density, _gaussian_draws(density, modes)).points
    if not points.size:
        return np.zeros(0, int)
    return np.flatnonzero(~np.isfinite(function(points)).all(axis=1))


def check_ridges(density: Density, mode: Modes) -> None:
    """Raise if the mass along a curved ridge through this mode diverges."""
    points, logs = along_ridges(density, _gaussian_draws(density, mode), mode.log_mass()[0])
    shares = logs - np.logaddexp(0, logsumexp(logs))  # the mode itself has a weight of 1
    divergence.check_proper(density.axes, WeightedSample(points, shares))


def check_mode(density: Density, mode: Modes) -> None:
    """Raise if this mode lies at the end of the floats, on a plateau, or on a level ridge."""
    beyond = np.flatnonzero(np.abs(mode.point[0]) > divergence.overflow_limits(density.axes))
    if len(beyond):
        raise divergence.improper(density.axes, list(zip(beyond, np.sign(mode.point[0, beyond]))))
    _check_plateaus(density, mode)
    cov_sqrt, d = mode.cov_sqrt[0], len(density.axes)
    # Each axis's marginal sd over its conditional one.
    thinness = np.linalg.norm(whiten(cov_sqrt, np.diag(marginal_sd(cov_sqrt))), axis=0)
    along = np.flatnonzero(thinness > THIN)
    if len(along) < 2:
        return
    order = [along[0], *(k for k in range(d) if k != along[0])]
    lower = triangular(cov_sqrt[order])
    further = mode.point[0, order] + np.outer([-RIDGE_SDS, RIDGE_SDS], lower[:, 0])
    starts = Modes.starts(np.arange(2), further[:, 1:], np.tile(lower[1:, 1:], (2, 1, 1)))
    there = maximise(Sections(density, order, further[:, :1].T), starts).log_density.max()
    if thinness.max() > THINNEST or there > mode.log_density[0] - RIDGE_FALL:
        signs = np.sign(cov_sqrt[along] @ cov_sqrt[along[0]])
        raise divergence.improper(density.axes, list(zip(along, signs)))


def _check_plateaus(density: Density, mode: Modes) -> None:
    """Raise if a line along a linear axis holds as much at its far end as it does half way."""
    linear = [k for k, axis in enumerate(density.axes) if axis.kind == "linear"]
    for axis, sign in product(linear, (-1, 1)):
        points = np.repeat(off_centre(mode).T, 2, axis=1)
        points[axis] = sign * PLATEAU_STOPS
        logs = density.log_density(project(density.axes, points))
        half, far = logs + np.log(PLATEAU_STOPS / marginal_sd(mode.cov_sqrt[0])[axis])
        level = far > max(half - PLATEAU_FALL, mode.log_density[0] - PLATEAU_DEPTH)
        if level and density.measured_rounding(points).max() < MOST_ROUNDING:
            raise divergence.improper(density.axes, [(axis, sign)])
