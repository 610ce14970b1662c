"""Account for the parts of a posterior where the density could not be computed.

What they could hold is added to the error of a solution. A moment whose tail goes on into them
without decaying does not exist. See `jaxbayes._tails.failures` for the method.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import chain, islice

import numpy as np

from jaxbayes._core.density import Density, bounds, project
from jaxbayes._core.views import Restricted, View
from jaxbayes._model import variants
from jaxbayes._model.diagnosis import breakdown
from jaxbayes._model.target import Stack, Target
from jaxbayes._numerics.linalg import marginal_sd
from jaxbayes._numerics.samples import WeightedSample, centre_and_width, resample
from jaxbayes._search.global_search import search
from jaxbayes._search.modes import Modes, join
from jaxbayes._search.optimise import maximise
from jaxbayes._tails import failures
from jaxbayes._tails.failures import Failures
from jaxbayes._tails.rays import STRIDES, Rays, suspects
from jaxbayes.errors import AccuracyError

DRAWS = 256
"""Enough to give each axis's width to within a tenth."""
NARROW_DRAWS, WIDE = 32, 3.0
"""The other draws around a mode are so much wider, to reach a failure that lies in a corner."""
ORIGINS = 32
"""Enough lines to estimate a share to within a factor of two or so."""
TEMPERING = 1 / 3
"""Origins are chosen by this power of their weights, so that some lie in the tails."""
BUDGET = 2e8
"""Nanoseconds of estimated work, which a costly density meets with fewer origins."""
MOST_AXES = 12
"""With more axes than this, as with group effects, rays are cast along some and run in NumPy."""
NUMPY_SLOWDOWN = 20.0
"""Roughly how much longer an evaluation takes in NumPy than in a compiled kernel."""
MODERATE, POLE_RISE = 20.0, 5.0
"""Past so many e-folds from the centre of the prior, a pole rises by over so many nats more. A
plateau does not."""


class _Uncompiled(View):
    """A target whose kernel no rule has compiled, evaluated in NumPy."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._target, self._function = target, breakdown.log_density(target)
        self.cost = NUMPY_SLOWDOWN * target.cost + len(target.axes)

    def log_density(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        return self._function(points)

    def measured_rounding(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        return self._target.cancellation(points)


def screen(density: Target | Stack, modes: Modes, aim: float) -> np.ndarray:
    """The problems of a batch in which a ray from the mode may meet a failure that matters."""
    if not len(modes.problem):
        return modes.problem
    origins = WeightedSample(modes.point.T, np.zeros(len(modes.problem)))
    rays = Rays.cast(modes.problem, origins, marginal_sd(modes.cov_sqrt), range(len(density.axes)))
    return np.unique(rays.problem[suspects(density, rays, aim, density.may_hide_overflow)])


def find(
    target: Target,
    nodes: WeightedSample,
    aim: float,
    shared: Sequence[int] | None = None,
) -> Failures | None:
    """The failures around weighted points that could move the mass, or a parameter's moment.

    With group effects, ``shared`` lists the other axes. By default, the shortest sites are those.
    """
    if shared is None and len(target.axes) > MOST_AXES:
        spans = sorted(target.sites.axes.values(), key=len)
        shared = list(islice(chain.from_iterable(spans), MOST_AXES // 2))
    density: Density = target if shared is None else _Uncompiled(target)
    points, log_weights = nodes
    centre, widths = centre_and_width(points[:, resample(log_weights, DRAWS)])
    axes = list(range(len(widths)))
    if shared is not None and len(axes) > MOST_AXES:
        effects = np.setdiff1d(axes, shared)
        extremes = np.argsort(centre[effects])[[0, 1, -2, -1]]
        axes = [*shared, *effects[extremes]]

    work = 2 * len(axes) * len(STRIDES) * density.cost
    chosen = resample(TEMPERING * log_weights, int(np.clip(BUDGET / (work + 1), 2, ORIGINS)))
    shares = (1 - TEMPERING) * log_weights[chosen]
    origins = WeightedSample(points[:, chosen], shares).normalised()
    rays = Rays.cast(0 * chosen, origins, np.tile(widths, (len(chosen), 1)), axes)
    prior = cache(lambda: breakdown.log_density(target, latents_only=True))
    return failures.examine(
        density,
        rays,
        aim,
        lambda at: prior()(at),
        partial(breakdown.cause, target),
        target.may_hide_overflow,
    )


def around(target: Target, modes: Modes) -> WeightedSample:
    """Weighted draws of the highest mode's Gaussian, for when no rule has given nodes."""
    d = len(target.axes)
    z = np.random.default_rng(0).standard_normal((d, DRAWS))
    z[:, 0] = 0
    z[:, NARROW_DRAWS:] *= WIDE
    points = project(target.axes, modes.point[:1].T + modes.cov_sqrt[0] @ z)
    points[:, 0] = modes.point[0]
    fall = (z * z).sum(axis=0) / 2
    log_wide = fall * (1 - WIDE**-2) - d * np.log(WIDE) + np.log(DRAWS / NARROW_DRAWS - 1)
    # What falls four times as far as the Gaussian, there or on average, has left the mode.
    logs = target.log_density(points)  # the mode's own height may be that of a subsample
    near = logs >= logs[0] - 4 * np.maximum(fall, d / 2)
    return WeightedSample(points, -np.logaddexp(0, log_wide)).take(near)


def divergent_means(target: Target, modes: Modes, aim: float) -> np.ndarray:
    """What failures near the highest mode add to each scalar's mean: 0, inf, -inf or nan."""
    nodes, zeros = around(target, modes), np.zeros(len(target.names))
    if (failed := find(target, nodes, aim)) is None or failed.mass > 1:
        return zeros
    return failures.amended(target, failed, nodes.resampled(DRAWS), zeros, zeros + 1)[0]


def refusal(failed: Failures, error: float = 0.0) -> AccuracyError:
    share = failed.mass / (1 + failed.mass) if failed.mass < np.inf else 1.0
    moves = f", and move a mean or an sd by {error:.0e} sd" if 10 * failed.mass < error else ""
    return AccuracyError(f"{failed.reason} That part may hold {share:.0e} of the posterior{moves}.")


def is_bounded(target: Target, modes: Modes) -> bool:
    """Whether the likelihood has a highest value, rather than a pole."""
    likelihood = variants.tempered(target, prior=0, jacobian=0)
    maxima = join([search(likelihood, np.zeros(1, int)).modes, maximise(likelihood, modes)])
    top = maxima.take(np.argsort(-maxima.log_density)[:1])
    centre, width = (a[:, 0] for a in target.prior_box())
    reach = np.where(
        [axis.kind == "log" for axis in target.axes], MODERATE, np.exp(MODERATE) * width
    )

    def margin(points: np.ndarray) -> np.ndarray:
        return (1 - np.abs(points.T - centre) / reach).min(axis=-1).T

    moderate = search(Restricted(likelihood, margin), np.zeros(1, int)).modes
    interior = top.smooth[0] and (np.abs(top.point[0]) < np.abs(bounds(target.axes)).max(0)).all()
    return bool(interior or top.log_density[0] < moderate.log_density[0] + POLE_RISE)
