"""Iterated adaptive quadrature of the evidence and of the moments of some quantities.

By Fubini's theorem the integral is one along the outermost axis, of integrals along the next, and
so on. Each is done by adaptive Clenshaw-Curtis quadrature. The error is controlled globally: that
of every panel, at every level, is weighted by its part in the answers, and the absolute values are
added. Each pass cuts the panels above a threshold, which falls until that sum meets the aim.

The result is then audited between its nodes. If the lines have stepped over something, that counts
as error, and the integration starts again with more nodes on each innermost line.

Fritsch, Kahaner and Lyness (1981), "Double integration using one-dimensional adaptive quadrature
routines: a software interface problem".
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np

from jaxbayes._core import progress
from jaxbayes._core.density import LOG_ZERO, Axis, Density, Function, nothing
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import EPS
from jaxbayes._numerics.samples import WeightedSample
from jaxbayes._rules.adaptive import audit, settings
from jaxbayes._rules.adaptive import panels as panel_rule
from jaxbayes._rules.adaptive.initial_mesh import ENUMERATED, MARKS
from jaxbayes._rules.adaptive.lines import Lines, points_of
from jaxbayes._rules.adaptive.refiner import ErrorBudget, OutOfBudget, Refiner
from jaxbayes._rules.axis_order import natural_order
from jaxbayes._rules.moments import MomentIntegrand, StandardMoments, representation_error
from jaxbayes._search.modes import Modes, SearchResult, rounding_at
from jaxbayes._tails import divergence, extrapolation
from jaxbayes.errors import AccuracyError

SUM_ROUNDING = 20 * EPS
"""The relative rounding error of a panel's sum of 17 terms."""


@dataclass(frozen=True)
class IteratedGrid:
    """Nested lines, and what they integrate to."""

    axes: tuple[Axis, ...]
    order: tuple[int, ...]
    """The axes from the outermost in."""
    lines: Lines
    mean: np.ndarray
    scale: np.ndarray  # the sd or, without second moments, the mean absolute value
    error: float

    @property
    def log_evidence(self) -> float:
        return float(self.lines.log_mass[0])

    def levels(self) -> Iterator[tuple[Axis, Lines, np.ndarray]]:
        """From the outermost in: the axis, its lines, and the nodes' normalised log weights."""
        lines: Lines | None = self.lines
        weights = -self.lines.log_mass
        for index in self.order:
            assert lines
            weights = panel_rule.log_weights(self.axes[index], lines.panels, weights.ravel())
            yield self.axes[index], lines, weights + lines.logs
            lines = lines.inner

    def nodes(self) -> WeightedSample:
        *_, (axis, lines, log_weights) = self.levels()
        u = panel_rule.nodes(axis, lines.panels)[0]
        keep = log_weights > LOG_ZERO
        points = points_of(self.order, lines.outer[:, lines.panels.line], u)
        return WeightedSample(points[:, keep], log_weights[keep])


def first_size(axes: Sequence[Axis]) -> float:
    """The nodes of the smallest iterated grid over these axes."""
    sizes = [axis.high - axis.low + 1 if axis.kind == "integer" else np.inf for axis in axes]
    line = (len(MARKS) - 1) * panel_rule.NODES
    return float(np.prod([size if size <= ENUMERATED else line for size in sizes], dtype=float))


def enough_error(axes: Sequence[Axis], aim: float, budget_factor: float) -> float:
    """That at which a product rule may stop short of a default aim, or 0 if it may not."""
    nested = sum(axis.kind != "integer" for axis in axes) > 2 and budget_factor == 1
    return min(settings.NEAR * aim, settings.ENOUGH) if nested else 0.0


def integrate(
    density: Density,
    search: SearchResult,
    function: Function,
    aim: float,
    *,
    second: bool = True,
    outermost: int | None = None,
    budget_factor: float = 1.0,
    proper: bool = False,
    through: np.ndarray | None = None,
    brief: bool = False,
) -> IteratedGrid:
    """The best grid for k quantities that the budget allowed.

    ``proper`` promises that the integrals exist, however far out their mass lies. The points
    ``through`` (d, n) are made nodes. ``second`` asks for sds as well as means. If ``brief``, it
    raises `OutOfBudget` as soon as even the first lines prove slow.
    """
    job = _Integration(
        density, search, function, aim, second, outermost, budget_factor, proper, through, brief
    )
    best, subpanels = None, 1
    while True:
        restart = settings.FINER * subpanels * first_size(density.axes)
        can_restart = (
            restart < settings.RESTART_SHARE * job.budget and subpanels < settings.MOST_SUBPANELS
        )
        try:
            grid, abandoned = job.attempt(subpanels, can_restart)
        except AccuracyError:
            if best is None:
                raise
            return best
        missed = 0.0
        if grid.error < np.inf:
            grid, missed = replace(grid, error=grid.error + job.lost(grid)), job.missed(grid)
        if best is None or grid.error + missed < best.error:
            best = replace(grid, error=grid.error + missed)
        # More nodes pay if what was missed spoils the aim, or is the larger part of the error.
        tolerable = aim - grid.error if grid.error < aim else grid.error
        if not (can_restart and (abandoned or missed > tolerable)):
            return best
        subpanels *= settings.FINER


class _Integration:
    """What all the attempts at one integral share."""

    def __init__(
        self,
        density: Density,
        search: SearchResult,
        function: Function,
        aim: float,
        second: bool,
        outermost: int | None,
        budget_factor: float,
        proper: bool,
        through: np.ndarray | None,
        brief: bool,
    ) -> None:
        self.density, self.search, self.aim, self.proper = density, search, aim, proper
        self.axes, self.order = density.axes, natural_order(density.axes, outermost)
        self.through = through
        masses = np.nan_to_num(search.modes.log_mass(), nan=-np.inf)
        self.mode = search.modes.take(masses.argmax()[None])
        self.integrand = MomentIntegrand.near_mode(density, self.mode, function, second)
        self.noise = rounding_at(density, self.mode)[0]
        self.noise += representation_error(self.integrand.centre, self.integrand.unit)
        affordable = settings.BUDGET / (density.cost + settings.BOOKKEEPING)
        self.budget = budget_factor * max(affordable, settings.LEAST_GRIDS * first_size(self.axes))
        """In evaluations, for each attempt."""
        self.quick = settings.QUICK_BUDGET / (density.cost + settings.BOOKKEEPING)
        self.enough, self.brief = enough_error(self.axes, aim, budget_factor), brief
        # Memory limits the extension to the nodes that a density of no cost would have had.
        most = budget_factor * settings.BUDGET / settings.BOOKKEEPING
        self.extended_budget = max(self.budget, min(settings.BUDGET_EXTENSION * self.budget, most))

    def missed(self, grid: IteratedGrid) -> float:
        *_, innermost = grid.levels()
        return audit.between_nodes(self.density, grid.order, *innermost)

    def lost(self, grid: IteratedGrid) -> float:
        outer = islice(grid.levels(), len(self.axes) - 1)
        return sum(audit.on_empty_lines(self.density, grid.order, *level[1:]) for level in outer)

    def attempt(self, subpanels: int, can_restart: bool) -> tuple[IteratedGrid, bool]:
        """The best grid of the passes, and whether they were given up for want of nodes."""
        integrand, aim, noise = self.integrand, self.aim, self.noise
        refiner, lines = self._first_lines(subpanels)
        threshold = max(settings.FIRST_THRESHOLD, aim)
        next_audit = settings.FIRST_AUDIT * subpanels * first_size(self.axes)
        divergent = np.zeros((2, len(integrand.centre)))
        limits: list[extrapolation.Limit] | None = None
        best, abandoned, history = None, False, list[tuple[int, float]]()
        for step in range(settings.PASSES):
            early = step < settings.EARLY_PASSES
            grid = IteratedGrid(
                self.axes, self.order, lines, integrand.centre, integrand.unit, np.inf
            )
            if not LOG_ZERO < grid.log_evidence < np.inf:
                return grid, False
            if not self.proper and (early or limits is None) and self._overflowed(lines):
                divergent, limits = self._tails(grid.nodes(), limits)
            moments = self._moments(grid, divergent)
            allowed = ErrorBudget(-lines.log_mass, _column_units(moments, integrand), threshold)
            error = float(refiner.total_errors(lines, allowed).max())
            if best is None or early or error + noise < best.error:
                mean, scale = integrand.restored(moments)
                best = replace(grid, mean=mean, scale=scale, error=error + noise)

            progress.report(best.error)
            usable = best.error < settings.USABLE
            if error < max(settings.STOP_AT * aim - noise, noise) or (refiner.cut_short and usable):
                break
            if (
                step >= settings.EARLY_PASSES - 1
                and best.error < self.enough
                and refiner.evaluations > self.quick
            ):
                break
            history.append((refiner.evaluations, error))
            if step and best.error < settings.THREE_DIGITS and self._is_slow(*history[-2:]):
                break
            # Lines that step over a ridge differ from their neighbours, which no refinement mends.
            if can_restart and len(self.axes) < 3 and refiner.evaluations > next_audit:
                next_audit = settings.AUDIT_GROWTH * refiner.evaluations
                if abandoned := self.missed(grid) > aim:
                    break
            if step:
                bold = refiner.evaluations < settings.BOLD_UNTIL * self.budget
                smallest = settings.BOLD_FACTOR if bold else settings.CAUTIOUS_FACTOR
                wanted = settings.THRESHOLD_SOUGHT * aim / error
                threshold *= np.clip(wanted, smallest, settings.LARGEST_FACTOR)
            refiner.budget = self.budget if usable else self.extended_budget
            try:
                lines = refiner.improve(lines, replace(allowed, threshold=threshold))
            except OutOfBudget:
                break
        assert best
        return self._with_limits(best, limits) if limits else best, abandoned

    def _is_slow(self, before: tuple[int, float], now: tuple[int, float]) -> bool:
        """Whether the last pass, by its evaluations and error, leaves `enough` far out of reach."""
        if not self.enough or now[0] <= max(self.quick, before[0]) or now[1] >= before[1]:
            return False
        rate = np.log(now[0] / before[0]) / np.log(before[1] / now[1])
        return bool(now[0] * (now[1] / self.enough) ** rate > settings.SLOW * self.quick)

    def _first_lines(self, subpanels: int) -> tuple[Refiner, Lines]:
        """Resolved lines that come to all the distant points that the search said may matter."""
        noise = min(self.noise + SUM_ROUNDING, settings.MOST_NOISE)
        low, high = self.search.reach[0]
        budget, brief = self.budget, self.brief and subpanels == 1
        if brief:
            budget = max(settings.BRIEF * self.quick, settings.LEAST_GRIDS * first_size(self.axes))
        # Most such points lie on tails that the lines follow unbidden, with far fewer nodes.
        for search in (_without_reach(self.search.modes), self.search):
            refiner = Refiner(
                self.density,
                search,
                self.order,
                self.integrand.columns,
                noise,
                budget,
                subpanels,
                self.through,
            )
            try:
                lines = refiner.new_lines(np.empty((0, 1)))
                if brief and refiner.cut_short:
                    raise OutOfBudget
            except OutOfBudget:
                if brief:
                    raise
                raise AccuracyError(
                    f"The shape of the posterior was not traced within {self.budget:,.0f} "
                    "evaluations, so no accuracy can be given. Try parameters in which it is "
                    "simpler, or tighter priors."
                ) from None
            lowest, highest = _extent(lines, self.order)
            if not ((low < lowest).any() or (high > highest).any()):
                break
        return refiner, lines

    def _moments(self, grid: IteratedGrid, divergent: np.ndarray) -> StandardMoments:
        k, means = len(self.integrand.centre), grid.lines.means[1:, 0]
        size = means[k:]
        if not self.integrand.second:
            # |z| has kinks, so it is no column. The sizes of the panels' sums stand in for it.
            *_, (_, innermost, log_weights) = grid.levels()
            mass = np.exp(log_weights).sum(axis=1)
            size = np.nan_to_num(np.abs(innermost.sums[1:] / innermost.sums[0]) * mass).sum(axis=1)
        return self.integrand.moments(means[:k], size, divergent)

    # Tails.

    def _overflowed(self, lines: Lines) -> bool:
        """Whether a coordinate or a quantity went so far that the floats may have stopped it."""
        beyond = np.abs(_extent(lines, self.order)) > divergence.overflow_limits(self.axes)
        return self.integrand.overflowed or bool(beyond.any())

    def _tails(
        self, nodes: WeightedSample, limits: list[extrapolation.Limit] | None
    ) -> tuple[np.ndarray, list[extrapolation.Limit]]:
        """What the tails add to the moments (2, k), and the moments that are extrapolated.

        The lines need not be refined for the latter, so they count as divergent until the end.
        """
        divergent = divergence.classify(self.axes, nodes, self.integrand.z(nodes.points))
        if limits is None:
            limits = self._extrapolated(nodes, divergent) if divergent.size else []
        for limit in limits:
            divergent[limit.power - 1 :, limit.quantity] = np.inf
        return divergent, limits

    def _extrapolated(
        self, nodes: WeightedSample, divergent: np.ndarray
    ) -> list[extrapolation.Limit]:
        density, search, aim = self.density, self.search, settings.TAIL_AIM * self.aim

        @cache
        def log_evidence() -> float:
            return integrate(density, search, nothing, aim).log_evidence

        def log_mass(reweighted: Density, modes: Modes, aim: float) -> Estimate:
            factor = settings.TAIL_BUDGET_FACTOR
            grid = integrate(
                reweighted, _without_reach(modes), nothing, aim, budget_factor=factor, proper=True
            )
            return Estimate(grid.log_evidence, grid.error)

        tail = extrapolation.Extrapolation(
            density, search.modes, nodes, log_mass, log_evidence, aim
        )
        limits = tail.limits(self.integrand.z, divergent[: 1 + self.integrand.second], self.aim)
        return [limit for limit in limits if np.isfinite(limit.error)]

    def _with_limits(self, grid: IteratedGrid, limits: list[extrapolation.Limit]) -> IteratedGrid:
        integrand, moments = self.integrand, Estimate((grid.mean, grid.scale), grid.error)
        (mean, scale), error = extrapolation.with_limits(
            limits, integrand.centre, integrand.unit, moments, integrand.second
        )
        return replace(grid, mean=mean, scale=scale, error=error)


def _column_units(moments: StandardMoments, integrand: MomentIntegrand) -> np.ndarray:
    """Bounds (c, 1) on what an error in each column does to the answers."""
    if not integrand.second:
        return np.append(1.0, moments.per_first)[:, None]
    # The moments are taken about a mode, so an error in a lower one spills into those above it.
    spill = 1 + np.abs(np.where(moments.per_first > 0, moments.mean, 0)) * moments.per_first
    per_mass = np.nan_to_num(spill).max(initial=1) ** 2
    return np.concatenate([[per_mass], moments.per_first * spill, moments.per_second])[:, None]


def _without_reach(modes: Modes) -> SearchResult:
    """A search that saw these modes, and no distant point."""
    return SearchResult(modes, np.full((1, 2, modes.point.shape[1]), np.inf) * [[1], [-1]])


def _extent(lines: Lines, order: Sequence[int]) -> np.ndarray:
    """The lowest and highest coordinates (2, d) that any line came to."""
    extent = _extent(lines.inner, order) if lines.inner else np.empty((2, len(order)))
    extent[:, order[len(lines.outer)]] = lines.panels.low.min(), lines.panels.high.max()
    return extent
