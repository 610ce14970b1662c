"""Integrate out independent scalar effects, with one quadrature for each group at each theta.

    log p(y | theta) = constant + sum over unique groups j of m_j log integral exp f_j(x, theta) dx,

where m_j is the multiplicity of group j. Each rule is centred on the mode of its own conditional,
as in the adaptive Gauss-Hermite quadrature of mixed models (Liu and Pierce 1994, "A note on
Gauss-Hermite quadrature"), but it is a rule that estimates its own error.

There are two passes. In the first, every conditional gets one trapezoid grid. In the second, those
that missed their tolerance are refined until they meet it. A point that lies t nats below the
reference has its tolerance raised by exp(t / 2), so the error that it adds to the posterior still
falls like exp(-t / 2).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from jaxbayes._core.density import LIMITS, LOG_ZERO, Axis, project
from jaxbayes._core.factorisation import ConditionalBatch, Factorisation, GroupBlock
from jaxbayes._latent.conditional import (
    ConditionalMoments,
    Location,
    LogMarginal,
    Segments,
    Split,
)
from jaxbayes._latent.scalar import marginals
from jaxbayes._latent.scalar.batch import ROUNDING_BOUND, THOROUGH_STEPS, BatchQuadrature, Integrals
from jaxbayes._latent.scalar.modes import two_modes
from jaxbayes._numerics.arrays import leading
from jaxbayes._numerics.floats import EPS
from jaxbayes._rules.trapezoid.grid import GridShape, first_shape
from jaxbayes._tails import divergence

UNTUNED_AIM = 1e-2
"""Enough to choose a point at which to tune."""
UNTUNED_SHAPE = GridShape((0.5,), (-11,), (11,), (0.0,))
"""The first grid before tuning, which integrates a Gaussian to about 1e-10."""
DEEPEST = 40.0
"""Nats below the reference at which the first pass will do, however rough it is."""
LOOSEST, WORST_FIRST_PASS = 1e-2, 3.0
"""In nats: the largest tolerance of the second pass, and what the first may miss by at most."""
LOST = 0.1
"""A first grid with a larger error than this may lie beside its mode. A kink leaves less."""
TAIL_SHARE = 0.05
"""At most this much of a conditional's error is lost mass, as tails weigh far more in its sd."""
SERVED = 0.85
"""The share of the conditionals at the peak that the tuned first grid is to suffice for."""
PANEL_NODES = 250
"""Adaptive panels take about this many. A larger grid has only just resolved a kink."""
SECOND_STEP, SECOND_REACH = 0.75, 1.5
"""How the second pass begins: a factor on the step of the first grid, and what its extents gain."""
MARGINAL_STEP, DRAW_STEP, MARGINAL_EXTENT = 0.38, 0.5, 0.95
"""The least first steps for marginals and for draws, and their extent relative to the fit's. They
need fewer digits than the evidence does, as their errors do not add up over the groups."""
TIGHT = 1e-7
"""Below this tolerance, marginals begin with the step of the fit."""
DRAW_TOLERANCE = 3e-3
"""In probability. It would take a hundred thousand draws to show an error of this size."""
FEWEST_GROUPS = 16
"""In the subsample that stands in for all the groups during the search."""
FAR = 1e3
"""In prior widths: where a constraint that bounds an effect is taken to be broken."""

# These set only the time and the memory.
TYPICAL_NODES, NODE_COST, SETUP_COST = 45, 20.0, 300.0
"""The nodes of a conditional, and the nanoseconds of bookkeeping for a node and a conditional."""
BATCH_SIZE, POINTS_AT_ONCE, PAIRS_AT_ONCE, DRAWN_AT_ONCE = 1 << 12, 1 << 10, 1 << 19, 1 << 15


def scalar_quadrature(factorisation: Factorisation) -> "ScalarQuadrature":
    """The integrator of a factorisation's effects. Raises if one has no finite integral."""
    multiplicity = np.bincount(factorisation.groups.unique_index).astype(float)
    unknown = np.full(len(multiplicity), np.nan)
    _check_tails(factorisation)
    return ScalarQuadrature(
        factorisation,
        multiplicity,
        UNTUNED_AIM,
        (UNTUNED_SHAPE,) * len(factorisation.groups.blocks),
        Location(unknown, unknown),
        np.full(len(multiplicity), np.inf),
        Location(unknown, unknown),
        np.zeros(len(multiplicity), bool),
    )


@dataclass(frozen=True, eq=False)
class ScalarQuadrature:
    """Implements `Conditional`. Its arrays have an element for each unique group."""

    factorisation: Factorisation
    multiplicity: np.ndarray
    """The groups that each stands for. A subsample gives most of them none."""
    aim: float
    shapes: tuple[GridShape, ...]
    """The first grid of each block."""
    start: Location
    """Where the search for each mode begins, or NaN to begin at the prior."""
    log_mass: np.ndarray
    """Roughly, at the point of tuning, or inf before that."""
    second_mode: Location
    """NaN unless one was seen in tuning."""
    needs_panels: np.ndarray
    """Whether no trapezoid grid of a fair size converged in tuning, so that none is refined."""

    independent, is_normal, method = True, False, "out"

    @property
    def unique_index(self) -> np.ndarray:
        return self.factorisation.groups.unique_index

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return sum(((block.axis,) * block.count for block in self.factorisation.groups.blocks), ())

    @cached_property
    def cost(self) -> float:
        nodes = [
            min(TYPICAL_NODES, b.axis.high - b.axis.low + 1)
            for b in self.factorisation.groups.blocks
        ]
        costs = np.multiply(nodes, [b.cost + NODE_COST for b in self.factorisation.groups.blocks])
        return float(costs[self._block_of[self._active]].sum())

    @cached_property
    def _active(self) -> np.ndarray:
        return np.flatnonzero(self.multiplicity)

    @cached_property
    def _block_of(self) -> np.ndarray:
        counts = [block.count for block in self.factorisation.groups.blocks]
        return np.repeat(np.arange(len(counts)), counts)

    def _tolerance(self, aim: float) -> float:
        """What each conditional may err by, if all together are to take a quarter of the aim."""
        return aim / 4 / (float(self._total_error(np.ones(len(self._active)))) or 1.0)

    def _total_error(self, errors: np.ndarray) -> np.ndarray:
        """The aliasing errors of unlike groups have unrelated signs. Lost tails have one sign.

        So the errors are added in quadrature, and a share of them linearly as well.
        """
        multiplicity = self.multiplicity[self._active]
        return np.sqrt(multiplicity**2 @ errors**2) + TAIL_SHARE * multiplicity @ errors

    # Integrals over all the effects.

    def log_marginal(self, theta: np.ndarray, reference: np.ndarray) -> LogMarginal:
        parts = [self._total(part) for part in self._in_chunks(theta, reference, moments=False)]
        return LogMarginal(*map(np.concatenate, zip(*parts)))

    def moments(self, theta: np.ndarray, reference: np.ndarray) -> ConditionalMoments:
        parts = self._in_chunks(theta, reference, moments=True)
        integrals = Integrals(*map(np.hstack, zip(*parts)))
        rounding = integrals.rounding.max(axis=0)
        return ConditionalMoments(self._total(integrals), integrals.mean, integrals.sd, rounding)

    def _total(self, integrals: Integrals) -> LogMarginal:
        multiplicity = self.multiplicity[self._active]
        return LogMarginal(
            self.factorisation.groups.constant + multiplicity @ integrals.log_mass,
            self._total_error(integrals.error),
            multiplicity @ integrals.rounding,
        )

    def _in_chunks(
        self, theta: np.ndarray, reference: np.ndarray, *, moments: bool
    ) -> Iterator[Integrals]:
        step = int(np.clip(PAIRS_AT_ONCE // max(len(self._active), 1), 1, POINTS_AT_ONCE))
        for start in range(0, max(len(reference), 1), step):
            chunk = slice(start, start + step)
            yield self._integrals(theta[:, chunk], reference[chunk], moments)

    def _integrals(self, theta: np.ndarray, reference: np.ndarray, moments: bool) -> Integrals:
        """Those (active groups, n) of both passes."""
        groups, multiplicity = self._active, self.multiplicity[self._active]
        integrals = self._first_pass(theta, moments, thorough=False)
        lost = ~(integrals.error < LOST) | (integrals.log_mass < LOG_ZERO)
        again = self._may_matter(integrals, lost, reference)
        if again.any():
            redone = self._first_pass(theta[:, again], moments, thorough=True)
            integrals.put(np.s_[:, again], redone)
            unsure = (integrals.error > LOST) & (integrals.rounding < LOOSEST)
            again = self._may_matter(integrals, unsure, reference)

        logs = self.factorisation.groups.constant + multiplicity @ integrals.log_mass
        slack = multiplicity @ np.nan_to_num(integrals.error).clip(0, WORST_FIRST_PASS)
        depth = np.nan_to_num(reference - logs - slack, nan=np.inf)
        tolerance = self._tolerance(self.aim) * np.exp(depth.clip(0, DEEPEST) / 2)
        tolerance = np.minimum(tolerance, LOOSEST)
        missed = ~(integrals.error <= np.maximum(tolerance, 4 * integrals.rounding))
        missed |= ~np.isnan(self.second_mode.centre[groups, None])
        row, point = np.nonzero(missed & ((depth < DEEPEST) | again) & (logs > LOG_ZERO))
        shapes = [
            _scaled(shape, SECOND_STEP * shape.step, 1, SECOND_REACH) for shape in self.shapes
        ]
        for pairs, quadrature in self._converged(
            theta[:, point], groups[row], tolerance[point], shapes, moments
        ):
            integrals.put((row[pairs], point[pairs]), quadrature.result())
        return integrals

    def _may_matter(
        self, integrals: Integrals, lost: np.ndarray, reference: np.ndarray
    ) -> np.ndarray:
        """The points with ``lost`` conditionals that would not be deep if those fitted as well as
        at the point of tuning. A grid that has missed its mode gives only a lower bound."""
        hoped = np.where(lost, self.log_mass[self._active, None], integrals.log_mass)
        hope = self.factorisation.groups.constant + self.multiplicity[self._active] @ hoped
        return lost.any(axis=0) & (hope > reference - DEEPEST)

    def _first_pass(self, theta: np.ndarray, moments: bool, *, thorough: bool) -> Integrals:
        groups, n = self._active, theta.shape[1]
        integrals = Integrals.zeros(len(groups), n)
        for rows, quadrature in self._crossed(theta, groups, moments, thorough):
            quadrature.trapezoid(self.shapes[self._block_of[groups[rows.start]]], np.inf)
            integrals.put(rows, quadrature.result().reshape(-1, n))
        return integrals

    # Batches of conditionals. Here ``groups`` are numbers of unique groups.

    def _conditionals(self, theta: np.ndarray, groups: np.ndarray) -> ConditionalBatch:
        """As `GroupBlock.conditionals`, for groups of one block."""
        index = self._block_of[groups.flat[0]]
        block: GroupBlock = self.factorisation.groups.blocks[index]
        return block.conditionals(theta, groups - np.searchsorted(self._block_of, index))

    def _batches(self, groups: np.ndarray, size: int) -> Iterator[slice]:
        """Stretches of at most this size that lie in one block."""
        starts = np.flatnonzero(leading(self._block_of[groups])).tolist()
        for low, high in pairwise([*starts, len(groups)]):
            yield from (slice(start, min(start + size, high)) for start in range(low, high, size))

    def _crossed(
        self, theta: np.ndarray, groups: np.ndarray, moments: bool, thorough: bool
    ) -> Iterator[tuple[slice, BatchQuadrature]]:
        """Each of the groups at every point, with only the modes found."""
        n = theta.shape[1]
        for rows in self._batches(groups, max(1, BATCH_SIZE // n)) if n else ():
            batch = self._conditionals(theta, groups[rows, None])
            start = self.start.take(groups[rows].repeat(n))
            yield rows, BatchQuadrature(batch, start, moments=moments, thorough=thorough)

    def _converged(
        self,
        theta: np.ndarray,
        groups: np.ndarray,
        tolerance: np.ndarray,
        shapes: list[GridShape],
        moments: bool,
    ) -> Iterator[tuple[slice, BatchQuadrature]]:
        """Each of the groups at its own point, integrated to its own tolerance."""
        for rows in self._batches(groups, BATCH_SIZE):
            members = groups[rows]
            batch = self._conditionals(theta[:, rows], members)
            second = self.second_mode.take(members)
            quadrature = BatchQuadrature(batch, self.start.take(members), moments=moments)
            skipped = self.needs_panels[members] | ~np.isnan(second.centre)
            quadrature.trapezoid(shapes[self._block_of[members[0]]], tolerance[rows], skipped)
            quadrature.adaptive(tolerance[rows], second)
            yield rows, quadrature

    def _of_variable(self, theta: np.ndarray, variable: int) -> ConditionalBatch:
        return self._conditionals(theta, np.full(theta.shape[1], self.unique_index[variable]))

    # The distributions of some effects.

    def locate(self, theta: np.ndarray, variables: np.ndarray) -> Location:
        groups, inverse = np.unique(self.unique_index[variables], return_inverse=True)
        centre, width = np.empty((2, len(groups), theta.shape[1]))
        for start in range(0, theta.shape[1], BATCH_SIZE):
            chunk = slice(start, start + BATCH_SIZE)
            for rows, quadrature in self._crossed(theta[:, chunk], groups, True, True):
                centre[rows, chunk], width[rows, chunk] = np.reshape(
                    quadrature.location, (2, rows.stop - rows.start, -1)
                )
        return Location(centre, width).take(inverse)

    def marginals(
        self,
        theta: np.ndarray,
        variables: np.ndarray,
        tolerance: np.ndarray,
        *,
        refinement: int = 1,
        moments: bool = True,
    ) -> list[Segments]:
        step = MARGINAL_STEP if tolerance.min() > TIGHT else 0.0
        groups = self.unique_index[variables]
        return self._segments(theta, groups, tolerance, step, refinement, moments)

    def _segments(
        self,
        theta: np.ndarray,
        groups: np.ndarray,
        tolerance: np.ndarray,
        least_step: float,
        refinement: int,
        moments: bool,
    ) -> list[Segments]:
        shapes = [_scaled(s, max(s.step, least_step), MARGINAL_EXTENT, 0) for s in self.shapes]
        point = np.tile(np.arange(len(tolerance)), len(groups))
        batches = self._converged(
            theta[:, point], groups.repeat(len(tolerance)), tolerance[point], shapes, moments
        )
        return [
            segments._replace(owner=segments.owner + rows.start)
            for rows, quadrature in batches
            for segments in marginals.segments(quadrature, refinement)
        ]

    def sample(
        self, theta: np.ndarray, point: np.ndarray, variables: np.ndarray, uniforms: np.ndarray
    ) -> np.ndarray:
        groups, inverse = np.unique(self.unique_index[variables], return_inverse=True)
        result, step = np.empty(uniforms.shape), max(1, DRAWN_AT_ONCE // len(groups))
        end = point.max(initial=-1) + 1
        for start in range(0, end, step):
            n = min(step, end - start)
            draws = slice(*np.searchsorted(point, [start, start + n]))
            tolerance = np.full(n, DRAW_TOLERANCE)
            parts = self._segments(
                theta[:, start : start + n], groups, tolerance, DRAW_STEP, 1, False
            )
            owner = inverse[:, None] * n + point[draws] - start
            result[:, draws] = marginals.quantiles(
                parts, len(groups) * n, owner, uniforms[:, draws]
            )
        return result

    def value(self, theta: np.ndarray, variable: int, coordinates: np.ndarray) -> np.ndarray:
        batch = self._of_variable(theta, variable)
        return batch.value(coordinates - batch.origin[:, None])

    def support(self, theta: np.ndarray, variable: int) -> np.ndarray:
        batch, sides = self._of_variable(theta, variable), np.array([-1.0, 1.0])
        low, high = batch.value(np.tile(sides * LIMITS[batch.axis.kind], (theta.shape[1], 1))).T
        logs = batch.log_density(FAR * np.outer(batch.prior_width, sides)).max(axis=0)
        return np.where((logs < LOG_ZERO) & (logs > -np.inf), np.nan, [low.min(), high.max()])

    # Other integrators made from this one.

    def tuned(self, theta: np.ndarray, aim: float) -> "ScalarQuadrature":
        """Integrate every group at one point, and keep what that shows about its conditional."""
        unknown = np.full(len(self.multiplicity), np.nan)
        needs_panels, log_mass = np.zeros(len(unknown), bool), self.log_mass.copy()
        start, second = (Location(unknown.copy(), unknown.copy()) for _ in range(2))
        groups, tolerance = self._active, self._tolerance(aim)
        shapes = [first_shape(1, tolerance)] * len(self.shapes)
        accepted: list[list[GridShape]] = [[] for _ in shapes]
        for rows in self._batches(groups, BATCH_SIZE):
            members, block = groups[rows], self._block_of[groups[rows.start]]
            batch = self._conditionals(theta, members[:, None])
            first = self.start.take(members)
            if batch.axis.kind != "integer":
                first, other = two_modes(batch, first, THOROUGH_STEPS)
                second.centre[members], second.width[members] = other
            quadrature = BatchQuadrature(batch, first, moments=True)
            quadrature.trapezoid(shapes[block], tolerance)
            needs_panels[members] = quadrature.pending
            log_mass[members] = quadrature.integrals.log_mass
            for done, shape in quadrature.accepted_shapes:
                if shape.counts[0] > PANEL_NODES:
                    needs_panels[members[done]] = True
                else:
                    accepted[block] += [shape] * len(done)
            start.centre[members], start.width[members] = quadrature.location
        usual = tuple(_usual(seen) if seen else shape for seen, shape in zip(accepted, shapes))
        return replace(
            self,
            aim=aim,
            shapes=usual,
            start=start,
            log_mass=log_mass,
            second_mode=second,
            needs_panels=needs_panels,
        )

    def subsampled(self, cost: float) -> "ScalarQuadrature":
        """A systematic sample of the groups, each of which stands for an equal share of all."""
        count = max(FEWEST_GROUPS, int(len(self._active) * cost / self.cost))
        if 2 * count > len(self._active):
            return self
        share = self.multiplicity.sum() / count
        chosen = np.searchsorted(np.cumsum(self.multiplicity), (np.arange(count) + 0.5) * share)
        return replace(self, multiplicity=share * np.bincount(chosen, minlength=len(self.axes)))

    def split(self, variables: np.ndarray) -> Split:
        def total(rounding: bool, theta: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
            result = np.zeros(theta.shape[1])
            for rows in self._batches(groups, max(1, DRAWN_AT_ONCE // max(len(result), 1))):
                batch = self._conditionals(theta, groups[rows, None])
                offsets = (coordinates[rows].ravel() - batch.origin)[:, None]
                terms = EPS * batch.magnitude(offsets) if rounding else batch.log_density(offsets)
                result += terms.reshape(coordinates[rows].shape).sum(axis=0)
            return result

        groups = self.unique_index[variables]
        left = self.multiplicity - np.bincount(groups, minlength=len(self.multiplicity))
        cost = sum(
            SETUP_COST + self.factorisation.groups.blocks[i].cost for i in self._block_of[groups]
        )
        rest = replace(self, multiplicity=left)
        return Split(rest, partial(total, False), partial(total, True), cost)


def _scaled(shape: GridShape, step: float, factor: float, gain: float) -> GridShape:
    """A shape with another step, and with extents that are multiplied and then lengthened."""
    low, high = factor * shape.ends()
    return GridShape.covering(round(step, 3), low - gain, high + gain)


def _usual(shapes: list[GridShape]) -> GridShape:
    """A shape as fine, and as wide on each side, as most of these."""
    step, low, high = np.array(
        [(s.step, s.step * s.first[0], s.step * s.last[0]) for s in shapes]
    ).T
    extents = np.quantile(low, [1 - SERVED]), np.quantile(high, [SERVED])
    return GridShape.covering(round(float(np.quantile(step, 1 - SERVED)), 3), *extents)


def _check_tails(factorisation: Factorisation) -> None:
    """Raise if a conditional does not decay, as with a flat prior on a group without rows.

    It must fail to at the centre of the prior and at coordinates of 0 alike, as the centre of a
    diffuse prior may be so extreme that a proper conditional is level to within rounding.
    """
    centre, first = factorisation.shared.prior_box()[0], 0
    theta = project(factorisation.shared.axes, np.hstack([centre, 0 * centre]))
    for block in factorisation.groups.blocks:
        kind, first = block.axis.kind, first + block.count
        if kind == "integer":
            continue
        far = divergence.OVERFLOW_LIMITS[kind]
        near = far / 2 if kind == "log" else far**0.5
        batch = block.conditionals(theta, np.arange(block.count)[:, None])
        nearer, further = (np.tile([-x, x], (2 * block.count, 1)) for x in (near, far))
        logs, stretched = batch.log_density(further), 0 if kind == "log" else np.log(far / near)
        fall = batch.log_density(nearer) - logs - stretched
        level = fall <= ROUNDING_BOUND * EPS * (batch.magnitude(further) + stretched)
        level, known = (x.reshape(-1, 2, 2) for x in (level & (logs > LOG_ZERO), logs > LOG_ZERO))
        for member, side in np.argwhere(level.any(axis=1) & (level | ~known).all(axis=1))[:1]:
            group = int(
                np.argmax(factorisation.groups.unique_index == first - block.count + member)
            )
            raise divergence.improper(
                [Axis(factorisation.groups.names[group], kind)], [(0, 2 * side - 1)]
            )
