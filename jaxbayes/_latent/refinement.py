"""Integrate smooth hyperparameters on ever finer trapezoid grids, until two in a row agree.

The grids are those of `jaxbayes._rules.trapezoid`, but the driver is not, for three reasons that
all come from each node being an integral over every latent variable.

- The error is the distance from the last grid's answers. The aliasing estimate of a single grid is
  the error at twice its step, and so takes about 2**d times the nodes.
- Each grid predicts which nodes of the next are too light to evaluate.
- The moments of the latent variables come from the same evaluations as the density, and must
  converge too.

Modes that lie apart get a grid each, under a smooth partition of unity.

Naylor and Smith (1982), "Applications of a method for the efficient computation of posterior
distributions". Rue, Martino and Chopin (2009), "Approximate Bayesian inference for latent Gaussian
models by using integrated nested Laplace approximations", for the outer integral.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import LOG_ZERO
from jaxbayes._core.limits import FEW
from jaxbayes._latent.density import MarginalDensity
from jaxbayes._latent.moments import MomentSums, RowMoments, Scales
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._numerics.linalg import triangular, whiten
from jaxbayes._numerics.samples import logsumexp
from jaxbayes._numerics.trapezoid import unstretch
from jaxbayes._rules.trapezoid.grid import (
    GridShape,
    TrapezoidGrid,
    aliasing_by_axis,
    better_shape,
    first_shape,
    grid_sums,
    interpolated,
    shares_grid,
    unevaluated_grid,
    unit_nodes,
)
from jaxbayes._rules.trapezoid.settings import LOWEST, ONE_MODE
from jaxbayes._search.modes import Modes, SearchResult

MOST_MODES = 6
"""With more, one adaptive rule is cheaper than a grid for each."""
MOST_LEVELS, LEAST_LEVELS = 12, 3
"""The grids that may be tried, and those that are tried whatever they cost."""
STEP_TIMES_DIGITS, LEAST_DIGITS = 4.0, 3.0
"""The first step, for the digits of the aim. It is enough for a Gaussian."""
SHRINK, BOLD_SHRINK, CHEAP = 0.8, 0.7, 1e6
"""The factor on the step at each level. The smaller serves up to two axes, where a point takes
fewer nanoseconds than CHEAP, as overshooting then costs less than another level."""
RESOLVED, LEAD, BOLDEST_SHRINK = 4.0, 5.0, 0.6
"""An axis keeps its step if it aliases by less than RESOLVED aims, and LEAD times less than the
worst. Its nodes move by half a step, which turns the sign of its error, so that the next distance
shows that twice over. The other steps then shrink faster, down to this factor."""
GEOMETRIC = 4.0
"""An error that falls by less than this factor a level is falling only like a power of the step, as
at a kink. What is left is then up to twice what the last level removed."""
SMOOTH_LEVELS = 4
"""Three axes that take more grids for three digits have a curved ridge, on which two grids may
agree by luck. So their distance is doubled, unless a third agrees too, and no less than half the
aim is claimed."""
BADLY_CUT = 0.03
"""A grid that has cut off this share of a tail is redone at the same step, and judges no other."""
TAIL_AIM, TRIM, GROWTH = 10.0, 0.3, 2.0
"""The extents are those of the ordinary rule for this many times the aim, less this share of a
step, as no aliasing estimate needs protecting. A grid that is short of the search's reach grows."""
SKIPPED_SHARE = 1e-2
"""Of the aim: what the nodes that are skipped may hold between them."""
WORTH_SKIPPING = 1.5e6
"""Nanoseconds of evaluation below which a grid is evaluated in full."""
SURPRISE = 5.0
"""Nats above the skipped nodes at which a node next to them shows that they may matter."""
BEYOND = 3.0
"""Nats by which a skipped node beyond the last grid is taken to lie below the end of that grid."""


class OuterSums(NamedTuple):
    """The answers of one set of nodes."""

    nodes: OuterNodes
    log_evidence: float
    moments: RowMoments
    error: float
    """The worst of those, in nats and in sds."""


class _Prediction(NamedTuple):
    log_weights: np.ndarray
    wanted: np.ndarray
    """Whether each node is worth evaluating."""
    floor: np.ndarray
    """The log weight below which it is not."""


def grid_modes(density: MarginalDensity, search: SearchResult) -> Modes | None:
    """The modes that each get a grid, or None if the posterior is not smooth enough for grids."""
    if any(axis.kind == "integer" for axis in density.axes):
        return None
    kept, rest = [], np.arange(len(search.modes.problem))
    while len(rest):
        first, others = search.modes.take(rest[:1]), search.modes.take(rest[1:])
        kept.append(rest[0])
        rough_and_near = ~others.smooth & (first.distance(others.point) < ONE_MODE)
        rest = rest[1:][~(shares_grid(first, others) | rough_and_near)]
    modes = search.modes.take(np.array(kept))
    return modes if modes.smooth.all() and len(kept) <= MOST_MODES else None


def levels(
    density: MarginalDensity,
    scales: Scales,
    modes: Modes,
    search: SearchResult,
    aim: float,
    budget: float,
    tick: Callable[[int], object],
) -> Iterator[OuterSums]:
    """Ever finer answers, while the ``budget`` of nanoseconds lasts and there is hope.

    Their error is that of the inner integrals, plus the tails that the grids cut off, plus the
    distance from the last answers. That distance is doubled if it is not falling geometrically.
    """
    d, modes = len(density.axes), modes._replace(cov_sqrt=triangular(modes.cov_sqrt))
    shrink = BOLD_SHRINK if d <= 2 and density.cost < CHEAP else SHRINK
    usual, step = first_shape(d, aim), STEP_TIMES_DIGITS / max(-np.log10(aim), LEAST_DIGITS)
    # Across a known kink two grids may agree by luck, so each must also pass the aliasing test.
    if kinked := any(len(density.breakpoints(axis)) for axis in range(d)):
        step = usual.step / shrink
    extent = np.full(d, usual.step * usual.last[0])
    shapes = [GridShape.covering(step, -extent, extent)] * len(modes.problem)
    last: list[tuple[TrapezoidGrid, np.ndarray] | None] = [None] * len(shapes)
    previous: OuterSums | None = None
    distance = aliasing = np.inf
    for attempt in range(MOST_LEVELS):
        grids = [
            unevaluated_grid(np.zeros(1, int), point[None], cov_sqrt[None], shape)
            for point, cov_sqrt, shape in zip(modes.point, modes.cov_sqrt, shapes)
        ]
        predictions = [_predict(*pair, density.cost, aim) for pair in zip(shapes, last)]
        evaluations = sum(int(prediction.wanted.sum()) for prediction in predictions)
        budget -= density.cost * evaluations
        if budget < 0 and attempt >= LEAST_LEVELS:
            return
        level, influences = _evaluate(density, scales, modes, grids, predictions)
        tick(evaluations)
        scales, grids = level.moments.scales, list(level.nodes.grids)
        last = list(zip(grids, influences))

        # The extents have to hold the tails of the moments as well as those of the mass.
        sums = [grid_sums(grid, 1 + x[None, None], False) for grid, x in zip(grids, influences)]
        sizes = np.array([np.exp(s.log_evidence[0]) * s.mean[0, 0] for s in sums])
        truncation = float(sizes @ [s.error[0] - s.aliasing[0] for s in sums]) / 2
        if not np.isfinite(truncation + level.error):
            return
        last_distance, distance = distance, _distance(level, previous) if previous else np.inf
        last_aliasing, aliasing = aliasing, float(sizes @ [s.aliasing[0] for s in sums]) / 2
        error = distance * (2 if distance > last_distance / GEOMETRIC else 1)
        if d == FEW and aim >= 10**-LEAST_DIGITS and attempt >= SMOOTH_LEVELS:
            error = float(np.clip(last_distance, distance, max(2 * distance, aim / 2)))
        error = level.error + truncation + max(error, kinked * aliasing)
        covered = _covers(grids, search)
        yield level._replace(error=error if covered else np.inf)
        if kinked and previous and aliasing > max(last_aliasing / GEOMETRIC, truncation):
            return

        previous = level if truncation < BADLY_CUT else None
        steps, shifts = np.array(shapes[0].steps), np.array(shapes[0].shifts)
        if previous:
            spared = _are_resolved(grids, aim) & (not kinked)
            factor = max(shrink ** (d / (d - spared.sum())), BOLDEST_SHRINK)
            steps, shifts = np.where(spared, [steps, 0.5 - shifts], [factor * steps, 0 * shifts])
        trim = TRIM * steps if covered else -GROWTH
        for i, size in enumerate(sizes):
            goal = min(TAIL_AIM * aim / np.clip(size, 1e-30, TAIL_AIM), 1.0)
            wider = better_shape(shapes[i], 0.0, [profile[0] for profile in sums[i].profiles], goal)
            if wider is None:
                return
            low, high = wider.ends()
            shapes[i] = GridShape.covering(steps, low + trim, high - trim, shifts)


def _are_resolved(grids: list[TrapezoidGrid], aim: float) -> np.ndarray:
    """Whether the mass aliases too little along each axis for a shorter step to be of use."""
    aliasing = np.vstack([aliasing_by_axis(np.exp(x.logs), x.shape.counts) for x in grids]).sum(0)
    return aliasing < min(RESOLVED * aim, aliasing.max() / LEAD)


def _distance(level: OuterSums, other: OuterSums) -> float:
    return max(abs(level.log_evidence - other.log_evidence), level.moments.distance(other.moments))


def _evaluate(
    density: MarginalDensity,
    scales: Scales,
    modes: Modes,
    grids: list[TrapezoidGrid],
    predictions: list[_Prediction],
) -> tuple[OuterSums, list[np.ndarray]]:
    """The answers without the outer error, and the influence of each node of each grid."""
    theta = [grid.points()[:, 0] for grid in grids]
    cells = np.hstack([unit_nodes(x.shape)[1] + np.linalg.slogdet(x.cov_sqrt)[1] for x in grids])
    owner = np.repeat(np.arange(len(grids)), [x.shape[1] for x in theta])
    logs, wanted, floor = map(np.concatenate, zip(*predictions))
    points, influence, sums = np.hstack(theta), np.zeros(len(logs)), MomentSums(density, scales)

    def add(chosen: np.ndarray) -> None:
        at = points.compress(chosen, axis=1)
        log_volumes = cells[chosen] + _log_shares(modes, at, owner[chosen])
        logs[chosen], influence[chosen] = sums.add(at, log_volumes)

    add(wanted)
    # A poor prediction can skip a ridge, and would then go on predicting that it is not there.
    floor += logsumexp(logs[wanted])
    found = wanted & (logs > floor + SURPRISE)
    while not wanted.all() and found.any() and (front := _beside(grids, found) & ~wanted).any():
        add(front)
        wanted, found = wanted | front, front & (logs > floor)
    log_evidence, moments = float(logsumexp(logs[wanted])), sums.moments()
    logs[wanted] -= log_evidence
    # A moment that has just been found to diverge must not lead the next grid into its tail.
    new = moments.scales
    if (new.no_sd != scales.no_sd).any() or (new.no_mean != scales.no_mean).any():
        influence[:] = 0
    ends = np.cumsum([x.shape[1] for x in theta])[:-1]
    filled = tuple(grid._replace(logs=x[None]) for grid, x in zip(grids, np.split(logs, ends)))
    index = np.flatnonzero(wanted & (logs > LOG_ZERO))
    nodes = OuterNodes(points[:, index], logs[index], filled, index)
    level = OuterSums(nodes, log_evidence, moments, moments.error)
    return level, np.split(influence, ends)


def _beside(grids: list[TrapezoidGrid], marked: np.ndarray) -> np.ndarray:
    """The marked nodes, and those one step from them along an axis of their grid."""
    parts = np.split(marked, np.cumsum([np.prod(grid.shape.counts) for grid in grids])[:-1])
    result = []
    for grid, part in zip(grids, parts):
        cube = part.reshape(grid.shape.counts)
        grown = cube.copy()
        for axis in range(cube.ndim):
            old, new = cube.swapaxes(axis, 0), grown.swapaxes(axis, 0)
            new[1:] |= old[:-1]
            new[:-1] |= old[1:]
        result.append(grown.ravel())
    return np.concatenate(result)


def _log_shares(modes: Modes, points: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """The partition of unity: the share of each point's mode in a mixture of Gaussians in t."""
    if len(modes.problem) == 1:
        return np.zeros(1)
    inverse = whiten(modes.cov_sqrt, np.eye(len(points)))
    t = unstretch(inverse @ (points - modes.point[:, :, None]))
    logs = modes.log_density[:, None] - (t * t).sum(axis=1) / 2
    return logs[owner, np.arange(len(owner))] - logsumexp(logs)


def _predict(
    shape: GridShape, last: tuple[TrapezoidGrid, np.ndarray] | None, cost: float, aim: float
) -> _Prediction:
    """Interpolate the last grid, with its influence, onto a new shape."""
    count = int(np.prod(shape.counts))
    wanted = np.ones(count, bool)
    if last is None or count * cost < WORTH_SKIPPING:
        return _Prediction(np.zeros(count), wanted, np.zeros(count))
    (old, influence), beyond = last, np.zeros(shape.counts, bool)
    top = old.logs.max()
    both = np.maximum(old.logs[0] - top, -LOWEST) + np.log1p([0 * influence, influence])
    logs, log_sizes = interpolated(both, old.shape, shape)
    for axis, (known, ticks) in enumerate(zip(old.shape.ticks(), shape.ticks())):
        np.moveaxis(beyond, axis, 0)[(ticks < known[0]) | (ticks > known[-1])] = True
    order = np.argsort(log_sizes)[:-1]  # even the grid of a negligible mode keeps one node
    total = np.exp(logs).sum() / min(np.exp(old.logs).sum() + 1e-12, 1)  # that of all the grids
    wanted[order[np.cumsum(np.exp(log_sizes[order])) < SKIPPED_SHARE * aim * total]] = False
    floor = top + logs - log_sizes + log_sizes[wanted].min()
    return _Prediction(top + logs - BEYOND * beyond.ravel(), wanted, floor)


def _covers(grids: list[TrapezoidGrid], search: SearchResult) -> bool:
    """Whether the grids come near the distant points that the search said may matter."""
    low, high = search.reach[0]
    ends = [grid.centre[0] + sign * grid.reach()[0] for grid in grids for sign in (-1, 1)]
    return bool((low >= np.min(ends, axis=0)).all() and (high <= np.max(ends, axis=0)).all())
