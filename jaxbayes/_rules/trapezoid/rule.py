"""The trapezoid rule as a `Rule`.

A problem that has a thin feature, or on which it does not converge, is passed over, for the next
method to take. A later question that its grid cannot answer, such as one with a jump, goes to
`TrapezoidRule.fallback`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Density, Family, Function
from jaxbayes._core.views import Counted, member
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.linalg import triangular
from jaxbayes._numerics.samples import WeightedSample
from jaxbayes._rules.adaptive.iterated import enough_error
from jaxbayes._rules.adaptive.rule import AdaptiveRule
from jaxbayes._rules.moments import representation_error
from jaxbayes._rules.product import Crossings, ProductRule
from jaxbayes._rules.thin_features import thin_features
from jaxbayes._rules.trapezoid import slices
from jaxbayes._rules.trapezoid.grid import (
    TrapezoidGrid,
    first_shape,
    refine,
    shares_grid,
    unevaluated_grid,
)
from jaxbayes._rules.trapezoid.sampling import sample_grid
from jaxbayes._rules.trapezoid.settings import INTERPOLATION_SHARE, MOST_NODES, WORTH_INTERPOLATING
from jaxbayes._search.modes import SearchResult, rounding_at
from jaxbayes._solution.rule import Integral
from jaxbayes._solution.spikes import Spikes


def solve(
    density: Counted,
    search: SearchResult,
    which: np.ndarray,
    aim: float,
    budget_factor: float,
    lenient: bool = False,
) -> Iterator[tuple[int, "TrapezoidRule"]]:
    """Those problems of ``which`` on which the rule converges, in any order.

    If ``lenient``, so are those on which its last grid falls only a little short.
    """
    d, problems = len(density.axes), _with_one_smooth_mode(search, which)
    if d not in MOST_NODES or not len(problems):
        return
    modes = search.highest(problems)
    if thin := thin_features(density, modes, aim):
        modes = modes.take(~np.isin(problems, list(thin)))
        if not len(problems := modes.problem):
            return
    noise = rounding_at(density, modes)
    start = unevaluated_grid(problems, modes.point, triangular(modes.cov_sqrt), first_shape(d, aim))

    def values(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return density.values(points, problems[rows])

    left_by_noise = np.maximum(aim - 2 * noise, aim / 2)
    enough = enough_error(density.axes, aim, budget_factor) if lenient else 0.0
    for rows, grids, sums in refine(
        density, start, values, left_by_noise, noise=noise, enough=enough
    ):
        error = sums.error + noise[rows] + representation_error(sums.mean, sums.scale)
        for i in np.flatnonzero(_covers(grids, search)):
            problem = int(grids.which[i])
            grid = grids.take(slice(i, i + 1))._replace(which=np.zeros(1, int))
            log_evidence = float(sums.log_evidence[i])
            integral = Integral(log_evidence, sums.mean[i], sums.scale[i], float(error[i]))
            uncounted = member(density.base, problem)
            # Where the fit stopped short, so would each question, after as long a time.
            held = max(aim, enough) if max(aim, noise[rows[i]]) < sums.error[i] else aim
            rule = TrapezoidRule(uncounted, integral, held, budget_factor, search.of(problem), grid)
            yield problem, rule


def _with_one_smooth_mode(search: SearchResult, which: np.ndarray) -> np.ndarray:
    modes = search.modes
    highest = search.highest(modes.problem)
    unsuited = ~highest.smooth | (highest.log_density < LOG_ZERO)
    if len(modes.problem) > len(which):
        unsuited |= ~shares_grid(highest, modes)
    return np.setdiff1d(which, modes.problem[unsuited], assume_unique=not unsuited.any())


def _covers(grids: TrapezoidGrid, search: SearchResult) -> np.ndarray:
    """Whether each grid comes near all the distant points that the search said may matter."""
    distances = np.abs(search.reach[grids.which] - grids.centre[:, None])
    return (np.where(np.isinf(distances), 0, distances).max(axis=1) <= grids.reach()).all(axis=1)


@dataclass(frozen=True, eq=False)
class TrapezoidRule(ProductRule):
    grid: TrapezoidGrid

    @property
    def method(self) -> str:
        return "the trapezoid rule"

    @cached_property
    def fallback(self) -> AdaptiveRule:
        """The adaptive rule on the same density. It evaluates nothing until it is asked."""
        return AdaptiveRule(self.density, self.integral, self.aim, self.budget_factor, self.search)

    @cached_property
    def _for_slices(self) -> tuple[Density, float]:
        """The density of the rotated grids, and the error that it adds to a CDF."""
        if self.grid.logs.size * self.density.cost > WORTH_INTERPOLATING:
            from jaxbayes._rules.trapezoid.surrogate import Surrogate

            surrogate = Surrogate(self.density, self.grid)
            if surrogate.error <= INTERPOLATION_SHARE * self.goal:
                return surrogate, surrogate.error
        return self.density, 0.0

    def _grid_crossings(self, function: Function, aim: float) -> Iterator[Crossings]:
        density, more = self._for_slices
        for levels, error in slices.grid_crossings(density, self.grid, function, aim, self.goal):
            yield Crossings(levels, lambda x, error=error: error(x) + more)  # type: ignore[misc]

    def nodes(self) -> WeightedSample:
        points, logs = WeightedSample(self.grid.points()[:, 0], self.grid.logs[0]).above(LOG_ZERO)
        return WeightedSample(points, logs - self.integral.log_evidence)

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return sample_grid(self.density, self.grid, n, rng)

    def quantiles(self, family: Family, count: int, q: np.ndarray) -> np.ndarray:
        copies = self.grid._replace(logs=np.empty((1, 0))).take(np.zeros(count, int))
        return slices.quantiles(self._for_slices[0], copies, family, q, self.goal)

    # These try the grid, and then the fallback.

    def expect(self, function: Function) -> Estimate:
        def values(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return function(points)

        # A function may be large where the density is small, so no corner counts as empty.
        for *_, sums in refine(
            self.density, self.grid, values, self.goal, second=False, prune=False
        ):
            return Estimate(sums.mean[0], sums.error[0] * sums.scale[0])
        return self.fallback.expect(function)

    def crossings(self, function: Function, used: list[int], aim: float) -> Iterator[Crossings]:
        yield from self._grid_crossings(function, aim)
        yield from self.fallback.crossings(function, used, aim)

    def rough_quantiles(self, function: Function, q: np.ndarray) -> np.ndarray:
        # With more axes, there are too many lines for their crossings to be quick.
        if len(self.density.axes) < 3:
            for levels, _ in self._grid_crossings(function, self.goal):
                return levels.ppf(q)
        return self.fallback.rough_quantiles(function, q)

    # These always need the fallback.

    def expect_spiked(self, function: Function, spikes: Spikes) -> Estimate:
        return self.fallback.expect_spiked(function, spikes)

    def restrict(self, event: Function, function: Function) -> Estimate:
        return self.fallback.integrate_event(event, function, self.rough_mass(event))

    def from_uniforms(self, uniforms: np.ndarray) -> np.ndarray:
        return self.fallback.from_uniforms(uniforms)

    def axis_nodes(self, axis: int, count: int) -> WeightedSample:
        return self.fallback.axis_nodes(axis, count)
