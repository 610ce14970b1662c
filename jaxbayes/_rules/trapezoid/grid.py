"""The product trapezoid rule after a sinh map, with an estimate of its aliasing error.

The nodes are ``centre + cov_sqrt @ stretch(t)``, where t runs over a grid with one step h. By
Poisson's summation formula, the rule's error is the sum of the integrand's Fourier transform at
the nonzero multiples of 2π/h. The nodes cannot show those, but their alternating sum shows the
transform at the Nyquist frequency π/h, which is the leading error of the rule with step 2h. That is
taken as the error. It is cautious for an analytic integrand, whose error is about its square, and
it is still of the right order at a kink, where the transform falls only like a power. A kink half
way between two nodes cancels at π/h, so a frequency just below is examined too.

The error of truncation is that of continuing each axis's marginal terms as a geometric series.
A grid that misses the aim is replaced by one whose step and extents are extrapolated from both.

Trefethen and Weideman (2014), "The exponentially convergent trapezoidal rule".
Naylor and Smith (1982), "Applications of a method for the efficient computation of posterior
distributions", for product rules on axes that are whitened to suit the posterior.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxbayes._core import progress
from jaxbayes._core.density import LOG_ZERO, Density
from jaxbayes._numerics.interpolation import log_interpolated
from jaxbayes._numerics.trapezoid import affine, stretch, stretch_slope
from jaxbayes._rules.moments import standard_moments
from jaxbayes._rules.trapezoid import settings
from jaxbayes._search.modes import Modes

Values = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps points (d, b, n) and the rows (b,) of the batch that they belong to, to (k, b, n)."""


class GridShape(NamedTuple):
    """On each axis, nodes sit at ``t = step * (k + shift)``, for k from ``first`` to ``last``."""

    steps: tuple[float, ...]
    first: tuple[int, ...]
    last: tuple[int, ...]
    shifts: tuple[float, ...]

    @property
    def step(self) -> float:
        return max(self.steps)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(b - a + 1 for a, b in zip(self.first, self.last))

    def ticks(self) -> list[np.ndarray]:
        return [step * (np.arange(a, b + 1) + shift) for step, a, b, shift in zip(*self)]

    def ends(self) -> np.ndarray:
        """The least and the greatest t (2, d)."""
        return np.add([self.first, self.last], self.shifts) * self.steps

    def half_widths(self) -> np.ndarray:
        """The furthest t on each axis, on either side."""
        return np.abs(self.ends()).max(axis=0)

    @staticmethod
    def covering(steps: Any, low: np.ndarray, high: np.ndarray, shifts: Any = 0.0) -> "GridShape":
        steps, shifts = np.full(len(low), steps, float), np.full(len(low), shifts, float)
        first, last = np.floor(low / steps - shifts + 1e-9), np.ceil(high / steps - shifts - 1e-9)
        fields = steps, first.astype(int), last.astype(int), shifts
        return GridShape(*(tuple(field.tolist()) for field in fields))


class TrapezoidGrid(NamedTuple):
    """A batch of grids of one shape."""

    which: np.ndarray  # (b,) the problem
    centre: np.ndarray  # (b, d)
    cov_sqrt: np.ndarray  # (b, d, d)
    shape: GridShape
    logs: np.ndarray  # (b, n) the log of density times volume, or (b, 0) until it is evaluated

    def take(self, index: np.ndarray | slice) -> "TrapezoidGrid":
        which, centre, cov_sqrt, shape, logs = self
        return TrapezoidGrid(which[index], centre[index], cov_sqrt[index], shape, logs[index])

    def points(self) -> np.ndarray:
        return affine(self.centre, self.cov_sqrt, unit_nodes(self.shape)[0])

    def reach(self) -> np.ndarray:
        """The distances (b, d) from the centre within which the estimate of the tails holds."""
        return settings.REACH * np.abs(self.cov_sqrt) @ stretch(self.shape.half_widths())


class GridSums(NamedTuple):
    """Integrals over each grid of a batch."""

    log_evidence: np.ndarray  # (b,)
    mean: np.ndarray  # (b, k)
    scale: np.ndarray  # (b, k) the sd or, without second moments, the mean absolute value
    error: np.ndarray  # (b,) in nats and in units of scale
    aliasing: np.ndarray  # (b,) the part of that error which is due to the step
    profiles: list[np.ndarray]  # for each axis, the share (b, count) of the integrands at each tick

    def take(self, index: np.ndarray | slice) -> "GridSums":
        log_evidence, mean, scale, error, aliasing = (field[index] for field in self[:-1])
        profiles = [profile[index] for profile in self.profiles]
        return GridSums(log_evidence, mean, scale, error, aliasing, profiles)


def shares_grid(highest: Modes, others: Modes) -> np.ndarray:
    """Whether each other mode is near enough to the highest, and wide enough, to share its grid."""
    near = highest.distance(others.point) <= settings.ONE_MODE
    return near & (others.distance(highest.point) <= 2 * settings.ONE_MODE)


def unevaluated_grid(
    which: np.ndarray, centre: np.ndarray, cov_sqrt: np.ndarray, shape: GridShape
) -> TrapezoidGrid:
    return TrapezoidGrid(which, centre, cov_sqrt, shape, np.empty((len(which), 0)))


def joined(grids: Sequence[TrapezoidGrid]) -> TrapezoidGrid:
    """One batch. If their shapes differ, it is yet to be evaluated, on one that covers them all."""
    which, centre, cov_sqrt, shapes, logs = zip(*grids)
    places = np.concatenate(which), np.concatenate(centre), np.concatenate(cov_sqrt)
    if len(set(shapes)) == 1:
        return TrapezoidGrid(*places, shapes[0], np.concatenate(logs))
    ends = np.array([shape.ends() for shape in set(shapes)])
    steps = np.min([shape.steps for shape in set(shapes)], axis=0)
    return unevaluated_grid(
        *places, GridShape.covering(steps, ends[:, 0].min(axis=0), ends[:, 1].max(axis=0))
    )


# Evaluation.


@lru_cache(maxsize=8)
def unit_nodes(shape: GridShape) -> tuple[np.ndarray, np.ndarray]:
    """The standardised coordinates (d, n) of the nodes, and their log volumes (n,)."""
    ticks = shape.ticks()
    z = np.stack(np.meshgrid(*map(stretch, ticks), indexing="ij", copy=False))
    widths = [np.log(step * stretch_slope(t)) for step, t in zip(shape.steps, ticks)]
    return z.reshape(len(ticks), -1), np.ravel(sum(np.ix_(*widths)))


def evaluated(density: Density, grid: TrapezoidGrid) -> TrapezoidGrid:
    return grid._replace(logs=_log_terms(density, grid, grid.points(), prune=False))


def _log_terms(
    density: Density, grid: TrapezoidGrid, points: np.ndarray, prune: bool
) -> np.ndarray:
    volume = unit_nodes(grid.shape)[1] + np.linalg.slogdet(grid.cov_sqrt)[1][:, None]
    if not prune or len(volume) > 1 or volume.size * density.cost < settings.WORTH_PRUNING:
        return density.log_density(points, grid.which) + volume
    # Evaluate every other node first. Where all around is empty, a neighbour's value stands in.
    counts = grid.shape.counts
    cube = points.reshape(len(counts), *counts)
    even = (slice(None, None, 2),) * len(counts)
    sparse = cube[:, *even]
    coarse = density.log_density(sparse.reshape(len(counts), 1, -1), grid.which)
    logs = highest_near = coarse.reshape(sparse.shape[1:])
    for axis, n in enumerate(counts):
        below, above = np.arange(n) // 2, np.minimum(np.arange(1, n + 1) // 2, (n - 1) // 2)
        logs = np.minimum(logs.take(below, axis), logs.take(above, axis))
        highest_near = np.maximum(highest_near.take(below, axis), highest_near.take(above, axis))
    wanted = highest_near > coarse.max() - settings.EMPTY
    wanted[even] = False
    logs[wanted] = density.log_density(cube[:, wanted][:, None], grid.which)[0]
    return logs.reshape(1, -1) + volume


def interpolated(logs: np.ndarray, old: GridShape, new: GridShape) -> np.ndarray:
    """Finite logs (b, nodes) of density times volume, carried from one shape to another."""
    cube = logs.reshape(-1, *old.counts)
    for known, ticks in zip(old.ticks(), new.ticks()):
        cube = log_interpolated(np.moveaxis(cube, 1, -1), known, ticks)
    return cube.reshape(len(logs), -1) + np.log(np.divide(new.steps, old.steps)).sum()


def resampled(grid: TrapezoidGrid, steps: Any, shifts: Any = 0.0) -> TrapezoidGrid:
    """A batch of one grid with other steps, or shifted, at no further evaluations."""
    (low, high), top = grid.shape.ends(), grid.logs.max()
    shape = GridShape.covering(steps, low, high, shifts)
    logs = interpolated(np.maximum(grid.logs - top, -settings.LOWEST), grid.shape, shape)
    return grid._replace(shape=shape, logs=logs + top)


# Sums and their errors.


@lru_cache(maxsize=256)
def _harmonics(n: int) -> np.ndarray:
    """Columns (n, 4): a constant, the Nyquist frequency, and both phases of one just below it."""
    nyquist = np.pi * np.arange(n)
    lower = settings.SECOND_FREQUENCY * nyquist
    return np.stack([np.ones(n), np.cos(nyquist), np.cos(lower), np.sin(lower)], axis=1)


@cache
def _squared_moduli(d: int) -> np.ndarray:
    """The matrix (4**d, 3**d - 1) that adds the squared phases of each frequency but zero.

    Those that involve the second frequency get its gain.
    """
    phases: np.ndarray = np.ones((1, 1))
    for _ in range(d):
        phases = np.kron(phases, np.eye(3)[[0, 1, 2, 2]])
    gain = np.where(phases.sum(axis=0) > 1, settings.SECOND_FREQUENCY_GAIN, 1)
    return (phases * gain**2)[:, 1:]


@cache
def _involves(d: int) -> np.ndarray:
    """Whether each of those frequencies oscillates along each axis: (3**d - 1, d)."""
    return np.indices((3,) * d).reshape(d, -1).T[1:] > 0


def aliasing_error(terms: np.ndarray, counts: tuple[int, ...]) -> np.ndarray:
    return aliasing_by_axis(terms, counts).max(axis=1, initial=0)


def aliasing_by_axis(terms: np.ndarray, counts: tuple[int, ...]) -> np.ndarray:
    """The largest weighted Fourier coefficient near each axis's Nyquist frequency: (rows, d).

    A row holds the terms of one sum, on a grid with these counts. Every combination of axes is
    examined, so a slanted kink shows too.
    """
    rows, terms = len(terms), terms.reshape(len(terms), *counts)
    # Many small products: BLAS would share one large one among threads, at a loss.
    for count in reversed(counts):
        terms = np.moveaxis(terms @ _harmonics(count), -1, 1)
    squares = terms.reshape(rows, -1) ** 2 @ _squared_moduli(len(counts))
    # The frequencies π/h and -π/h coincide on the nodes, so each has half of the sum.
    return np.sqrt((squares[:, :, None] * _involves(len(counts))).max(axis=1, initial=0)) / 2


def _geometric_tail(last: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The sum of a geometric series that follows these two terms."""
    return last / np.maximum(before / (last + 1e-300) - 1, settings.SLOWEST_DECAY)


def grid_sums(grid: TrapezoidGrid, values: np.ndarray, second: bool) -> GridSums:
    """The evidence, and the means of ``values`` (k, b, n) with their sds if ``second``."""
    counts, (k, b, n) = grid.shape.counts, values.shape
    top = np.maximum(grid.logs.max(axis=1, keepdims=True), LOG_ZERO)
    # The terms of the moments' columns. All values are at hand, so the centre is the mean itself.
    terms = np.empty((1 + (1 + second) * k, b, n))
    weights = np.exp(np.maximum(grid.logs - top, -700.0), out=terms[0])
    total = weights.sum(axis=1, keepdims=True)
    weights /= total
    if not np.isfinite(values.sum()):
        values = np.where(weights > settings.NEGLIGIBLE_WEIGHT, values, 0.0)
    mean = np.einsum("kbn,bn->kb", values, weights)
    centred = values - mean[:, :, None]
    linear = np.multiply(centred, weights, out=terms[1 : 1 + k])
    sizes = np.multiply(linear, centred, out=terms[1 + k :]) if second else abs(values) * weights
    least = settings.CONSTANT * np.abs(mean) + 1e-300
    moments = standard_moments(np.zeros((k, b)), sizes.sum(axis=2), second=second, least=least)

    per_term = np.concatenate([np.ones((1, b)), moments.per_first, moments.per_second])
    aliasing = aliasing_error(terms.reshape(-1, n), counts).reshape(-1, b) * per_term[: len(terms)]
    aliasing = aliasing.max(axis=0)

    # One profile for each axis serves all the columns: the mass, plus the mean of the k sizes.
    per_size = moments.per_second if second else moments.per_first
    cube = (weights + np.einsum("kbn,kb->bn", sizes, per_size) / max(k, 1)).reshape(b, *counts)
    letters = "ijkl"[: len(counts)]
    profiles = [np.einsum(f"b{letters}->b{letter}", cube) for letter in letters]
    truncation = sum(
        _geometric_tail(p[:, 0], p[:, 1]) + _geometric_tail(p[:, -1], p[:, -2]) for p in profiles
    )
    error = np.nan_to_num(aliasing + max(k, 1) * truncation, nan=np.inf)
    return GridSums((top + np.log(total))[:, 0], mean.T, moments.scale.T, error, aliasing, profiles)


# Refinement.


@cache
def first_shape(d: int, aim: float) -> GridShape:
    """Just enough for a Gaussian."""
    digits = -np.log10(aim)
    extent = np.full(d, settings.EXTENT + settings.EXTENT_PER_DIGIT * digits)
    step = settings.STEP_TIMES_DIGITS / (digits + settings.SPARE_DIGITS)
    return GridShape.covering(step, -extent, extent)


def _extent(profile: np.ndarray, distances: np.ndarray, allowed: float) -> float:
    """How far a tail must go to leave only ``allowed``. Its terms come outermost first."""
    if profile[0] <= allowed:
        return max(distances[np.argmax(np.cumsum(profile) > allowed) - 1], settings.LEAST_EXTENT)
    decay = max(np.log(profile[1] / profile[0] + 1e-300), settings.LEAST_DECAY_PER_STEP)
    rate = decay / (distances[0] - distances[1])
    return distances[0] + min(np.log(profile[0] / allowed) / rate, settings.MOST_GROWTH)


def better_shape(
    shape: GridShape, aliasing: float, profiles: list[np.ndarray], aim: float
) -> GridShape | None:
    """The shape that should meet the aim, or None where no grid of a fair size will."""
    steps, allowed, ticks = np.array(shape.steps), settings.TAIL_SOUGHT * aim, shape.ticks()
    below = np.array([_extent(p, -t, allowed) for p, t in zip(profiles, ticks)])
    above = np.array([_extent(p[::-1], t[::-1], allowed) for p, t in zip(profiles, ticks)])
    if max(below.max(), above.max()) > settings.FURTHEST:
        return None
    # A truncated tail is a jump, which shows as aliasing whatever the step.
    jump = max(max(profile[0], profile[-1]) for profile in profiles)
    if aliasing > max(settings.ALIASING_ALLOWED * aim, 2 * settings.SECOND_FREQUENCY_GAIN * jump):
        # The logarithm of the error is inversely proportional to the step.
        factor = np.log(min(aliasing, 0.5)) / np.log(settings.ALIASING_SOUGHT * aim)
        steps *= np.clip(factor, *settings.STEP_FACTORS)
    better = GridShape.covering(steps.round(3), -below, above, shape.shifts)  # so that shapes recur
    return better if np.prod(better.counts) <= settings.MOST_NODES[len(profiles)] else None


class Converged(NamedTuple):
    rows: np.ndarray  # positions in the batch that was asked for
    grid: TrapezoidGrid
    sums: GridSums


def refine(
    density: Density,
    start: TrapezoidGrid,
    values: Values,
    aim: np.ndarray | float,
    *,
    second: bool = True,
    noise: np.ndarray | float = 0.0,
    prune: bool = True,
    enough: float = 0.0,
) -> Iterator[Converged]:
    """Refine grids until ``values`` are integrated to the aim, or to the ``noise`` if larger.

    ``start`` may be unevaluated. Problems are yielded in groups as they converge, and those that
    no grid suits are never yielded, unless one came within ``enough``. ``prune`` lets a costly grid
    skip its empty corners.
    """
    goal = np.broadcast_to(np.maximum(aim, noise), start.which.shape)
    pending = [(np.arange(len(start.which)), start.shape, 0)]
    near: dict[int, Converged] = {}
    while pending:
        rows, shape, attempt = pending.pop()
        at_once = max(1, settings.NODES_AT_ONCE // int(np.prod(shape.counts)))
        missed = []
        for chunk in (rows[i : i + at_once] for i in range(0, len(rows), at_once)):
            grid = start.take(chunk)._replace(shape=shape)
            points = grid.points()
            if attempt or not grid.logs.size:
                grid = grid._replace(logs=_log_terms(density, grid, points, prune))
            sums = grid_sums(grid, values(points, chunk), second)
            met = sums.error <= goal[chunk]
            if len(start.which) == 1:  # a large batch is of inner integrals
                progress.report(sums.error[0])
            if met.any():
                index = slice(None) if met.all() else met
                yield Converged(chunk[index], grid.take(index), sums.take(index))
            for i in np.flatnonzero(met | (sums.error <= enough)).tolist() if enough else ():
                near.pop(chunk[i], None)
                if not met[i]:
                    one = slice(i, i + 1)
                    near[chunk[i]] = Converged(chunk[one], grid.take(one), sums.take(one))
            again = ~met & np.isfinite(sums.error)
            if attempt and len(shape.counts) > 2:
                again &= sums.aliasing < settings.ONE_NODE
            if again.any() and attempt + 1 < settings.ATTEMPTS:
                fields = chunk, sums.error, sums.aliasing, *sums.profiles
                missed.append([field[again] for field in fields])
        if not missed:
            continue
        # Problems whose errors are of one order of magnitude share their next shape.
        rows, error, aliasing, *profiles = map(np.concatenate, zip(*missed))
        magnitudes = np.floor(np.log10(error))
        for group in (magnitudes == magnitude for magnitude in np.unique(magnitudes)):
            worst = [profile[group].max(axis=0) for profile in profiles]
            better = better_shape(shape, aliasing[group].max(), worst, goal[rows[group]].min())
            if better is not None:
                pending.append((rows[group], better, attempt + 1))
            elif group.sum() > 1:  # no one shape suits them all, but each may have its own
                pending += [(row[None], shape, attempt + 1) for row in rows[group]]
    yield from near.values()
