"""The iterated rule as a `Rule`. A question that the fit's grid cannot answer gets a new grid."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxbayes._core.density import Density, Function, nothing
from jaxbayes._core.views import Counted, Restricted, Reweighted, member
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.samples import WeightedSample
from jaxbayes._rules.adaptive.integers import IntegerMarginal
from jaxbayes._rules.adaptive.interpolated import interpolated_nodes
from jaxbayes._rules.adaptive.iterated import IteratedGrid, integrate
from jaxbayes._rules.adaptive.panels import NODES
from jaxbayes._rules.adaptive.refiner import OutOfBudget
from jaxbayes._rules.adaptive.sampling import sample_iterated
from jaxbayes._rules.adaptive.slices import iterated_crossings
from jaxbayes._rules.axis_order import natural_order
from jaxbayes._rules.product import RARE, Crossings, ProductRule
from jaxbayes._rules.thin_features import thin_features
from jaxbayes._search.global_search import search_within
from jaxbayes._search.modes import SearchResult, distinct, join
from jaxbayes._search.optimise import maximise
from jaxbayes._solution.quantity import Quantity
from jaxbayes._solution.rule import Integral, Rule
from jaxbayes._solution.spikes import Spikes
from jaxbayes._tails import probes
from jaxbayes._tails.divergence import LARGEST
from jaxbayes._univariate.base import CDF
from jaxbayes.errors import AccuracyError, JaxBayesError

RIDGE_MODES = 8
"""More modes than this are likely to be points on a curved ridge, which may have no end."""
SEARCHED, MOST_EVENT_MODES = 10 * RARE, 32
"""An event with less weight at the nodes is far from the modes, and gets a search for its own."""
EMPTY_PANEL = 1e-10
"""A panel with less of the mass adds nothing to an analysis along its axis."""
UNLISTED_SHARE = 0.01
"""Of the aim: the mass of integers that are no nodes, up to which a sum over the nodes is exact."""


def solve(
    density: Counted,
    search: SearchResult,
    which: np.ndarray,
    aim: float,
    budget_factor: float,
    brief: bool = False,
) -> Iterator[tuple[int, Rule | JaxBayesError]]:
    """Each problem of ``which`` with its rule, or the reason why it has none.

    If ``brief``, it passes over those whose shape is slow to trace.
    """
    for problem in which.tolist():
        counted, searched = member(density, problem), search.of(problem)
        highest = searched.modes.take(slice(1))
        try:
            probes.check_mode(counted, highest)
            if len(searched.modes.problem) > RIDGE_MODES:
                probes.check_ridges(counted, highest)
            thin = thin_features(density, search.highest(np.array([problem])), aim).get(problem)
            options: dict[str, Any] = {"budget_factor": budget_factor, "brief": brief}
            grid = integrate(counted, searched, counted.values, aim, through=thin, **options)
            if not np.isfinite(grid.log_evidence):
                raise AccuracyError(
                    "The posterior could not be followed to its end, so no accuracy can be given. "
                    "It may be improper. Try tighter priors, or parameters in which it is simpler."
                )
        except OutOfBudget:
            continue
        except JaxBayesError as refusal:
            yield problem, refusal
        else:
            integral = Integral(grid.log_evidence, grid.mean, grid.scale, grid.error)
            uncounted = member(density.base, problem)
            yield (
                problem,
                AdaptiveRule(uncounted, integral, aim, budget_factor, searched, grid, thin),
            )


@dataclass(frozen=True, eq=False)
class AdaptiveRule(ProductRule):
    fitted: IteratedGrid | None = None
    """The grid of the fit. There is none where this is the fallback of another rule."""
    thin: np.ndarray | None = None
    """Points (d, n) in and around thin features, which every grid has to pass through."""

    @property
    def method(self) -> str:
        return "adaptive quadrature"

    def nodes(self) -> WeightedSample:
        return self._grid.nodes()

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return sample_iterated(self.density, self._grid, rng.random((len(self.density.axes), n)))

    def from_uniforms(self, uniforms: np.ndarray) -> np.ndarray:
        return sample_iterated(self.density, self._grid, uniforms)

    # Grids.

    def _integrate(
        self, density: Density, search: SearchResult, function: Function, **options: Any
    ) -> IteratedGrid:
        options = {"budget_factor": self.budget_factor, "through": self.thin} | options
        return integrate(density, search, function, self.goal, **options)

    @cached_property
    def _grids(self) -> dict[int, IteratedGrid]:
        return {self.fitted.order[0]: self.fitted} if self.fitted else {}

    @property
    def _grid(self) -> IteratedGrid:
        return self._with_outermost(natural_order(self.density.axes)[0])

    def _with_outermost(self, axis: int) -> IteratedGrid:
        """A grid whose outermost line is the marginal density of this axis."""
        if axis not in self._grids:
            self._grids[axis] = self._integrate(self.density, self.search, nothing, outermost=axis)
        return self._grids[axis]

    def _error_of(self, grid: IteratedGrid) -> float:
        """A second grid's own error, or its disagreement with the fit if that is larger."""
        return max(grid.error, abs(grid.log_evidence - self.integral.log_evidence))

    def interpolated_nodes(self, count: int) -> WeightedSample | None:
        return interpolated_nodes(self.fitted, count) if self.fitted else None

    def axis_nodes(self, axis: int, count: int) -> WeightedSample:
        _, lines, log_weights = next(self._with_outermost(axis).levels())
        panels = lines.panels.take(np.flatnonzero(np.exp(log_weights).sum(axis=1) > EMPTY_PANEL))
        x, weights = np.polynomial.legendre.leggauss(count)
        values, slopes = panels.at((x + 1) / 2)
        return WeightedSample(values.ravel(), np.log(slopes * weights / 2).ravel())

    # Integrals.

    def expect(self, function: Function) -> Estimate:
        grid = self._integrate(self.density, self.search, function, second=False)
        return Estimate(grid.mean, self._error_of(grid) * grid.scale)

    def expect_spiked(self, function: Function, spikes: Spikes) -> Estimate:
        """The spikes are moved into the density, where the lines know how to follow them.

        This is self-normalised importance sampling, done by quadrature. With a factor g > 0 that
        has those spikes, E[f] is the mean of f / g over that of 1 / g, under the density times g.
        """
        spiked = spikes.mass > 0

        def factor(values: np.ndarray) -> np.ndarray:
            z = (values[spiked].T - spikes.centre[spiked]) / spikes.size[spiked]
            return np.hypot.reduce(np.nan_to_num(z).clip(-LARGEST, LARGEST), axis=-1, initial=1).T

        def ratios(points: np.ndarray) -> np.ndarray:
            values = function(points)
            return np.concatenate([np.ones_like(values[:1]), values]) / factor(values)

        density = Reweighted(self.density, lambda points: np.log(factor(function(points))))
        modes = distinct(maximise(density, join([self.modes, spikes.starts])), MOST_EVENT_MODES)
        through = spikes.through if self.thin is None else np.hstack([self.thin, spikes.through])
        search = self.search._replace(modes=modes)
        grid = self._integrate(density, search, ratios, second=False, through=through)
        mean, size = grid.mean[1:] / grid.mean[0], grid.scale[1:] / grid.mean[0]
        # The same grid gives the fit's evidence again, which shows if it has missed either part.
        gap = abs(grid.log_evidence + np.log(grid.mean[0]) - self.integral.log_evidence)
        return Estimate(mean, max(2 * grid.error, gap) * size)

    def restrict(self, event: Function, function: Function) -> Estimate:
        return self.integrate_event(event, function, self.rough_mass(event))

    def integrate_event(self, event: Function, function: Function, rough_mass: float) -> Estimate:
        """`restrict`. The mass of an event is the evidence of the density restricted to it."""
        density = Restricted(self.density, event)
        rare = rough_mass < SEARCHED
        search = search_within(density, self.modes, MOST_EVENT_MODES) if rare else self.search
        grid = search and self._integrate(density, search, function, second=False)
        if not (grid and (mass := np.exp(grid.log_evidence - self.integral.log_evidence))):
            return Estimate(*np.zeros((2, 1 + len(function(self.modes.point[:1].T)))))
        error = mass * max(grid.error, self.integral.error)
        return Estimate(mass * np.append(1, grid.mean), error * np.append(1, grid.scale))

    # Distribution functions.

    @cached_property
    def _enumerated(self) -> bool:
        """Whether every integer that holds any mass is a node."""
        return all(
            np.exp(log_weights[lines.panels.high - lines.panels.low > NODES]).sum()
            < UNLISTED_SHARE * self.aim
            for axis, lines, log_weights in self._grid.levels()
            if axis.kind == "integer"
        )

    def takes_values_at_nodes(self, quantity: Quantity) -> bool:
        return quantity.on_integers and (not quantity.axes or self._enumerated)

    def cdf(self, quantity: Quantity) -> CDF:
        if (axis := quantity.own_axis) is not None and quantity.discrete and not self._enumerated:
            grid = self._with_outermost(axis)
            return IntegerMarginal(self.density.axes[axis], grid.lines, grid.error)
        return super().cdf(quantity)

    def crossings(self, function: Function, used: list[int], aim: float) -> Iterator[Crossings]:
        if not used:
            return
        alone, fill = len(used) == 1, self.modes.point[0]
        if not alone or (self.fitted and self.fitted.order[0] != used[0]):
            yield from iterated_crossings(self._grid, function, used, fill)
        if alone:
            grid = self._with_outermost(used[0])
            for levels, _ in iterated_crossings(grid, function, used, fill):
                yield Crossings(levels, lambda _: self._error_of(grid))
