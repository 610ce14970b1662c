"""Events and distribution functions under the product rules, whose nodes lie along lines.

An indicator has a jump, so summing it over the nodes would lose the rule's accuracy. Instead the
density is integrated along each line exactly up to where the quantity crosses the level, and the
lines are summed across. Each rule offers such crossings, from the cheapest to the costliest, with
an estimate of their error. Where none is good enough, the mass below each level is integrated
afresh, as the evidence of a restricted density.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import Function, nothing
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._numerics.qmc import even_points
from jaxbayes._numerics.samples import WeightedSample
from jaxbayes._rules.even_sample import even_sample, smoothed_quantiles
from jaxbayes._search.integrand_modes import TYPICAL, IntegrandModes
from jaxbayes._search.modes import Modes, SearchResult, join
from jaxbayes._solution.quantity import Quantity
from jaxbayes._solution.rule import ROUGH_DRAWS, Rule
from jaxbayes._solution.spikes import Spikes
from jaxbayes._univariate.base import CDF
from jaxbayes._univariate.crossings import LevelCrossings, PiecewiseCrossings
from jaxbayes._univariate.discrete import Discrete
from jaxbayes._univariate.empirical import Empirical
from jaxbayes._univariate.implicit import Implicit

RARE = 1e-4
"""A less likely event is integrated by itself, as an absolute error of 1e-6 leaves it under two
digits."""
SMALL_EVENT = 1 / 30
"""Below this mass, the error allowed in a probability shrinks in proportion to it."""
BULK_LOG_WEIGHT = -20.0
"""Lighter nodes hold too little between them to tell whether an event is rare."""
DRAWS_CDF_ERROR, DRAWS_ERROR = 2e-4, 1e-3
"""About the error of evenly spread draws: in their CDF, and in their quantiles in sds. Crossings
that are worse than the first are not even used as a first guess."""
CHECKED_LEVELS = {0.5: 1, 0.025: 3, 0.975: 3, 0.1: 1, 0.9: 1, 0.3: 1, 0.7: 1, 0.002: 3, 0.998: 3}
"""Where the error of a CDF is measured, and its weight there: it moves an outer quantile most."""
SLACK_IN_3D = 10.0
"""From three axes on, a CDF may miss the aim by this factor and say so in its error, since the
last digit would cost seconds for each of its values."""
LARGE, LARGE_AIM = 150_000, DRAWS_CDF_ERROR
"""On a grid of three axes with more nodes than LARGE, the crossings of a function of several take a
second, and each value of a fresh integral many. By default they stop at LARGE_AIM."""
SAMPLED_AIM, MANY_SIBLINGS = 1e-3, 8
"""On such a grid, a function whose crossings fall short is read off a sample, if that reaches this
error. So is each element of an array that has so many."""


class Crossings(NamedTuple):
    """A function's crossings along some lines, and the error of their CDF at any level."""

    levels: LevelCrossings
    density_error: Callable[[float], float]
    """The part that comes from integrating the density."""

    def error_at(self, level: float) -> float:
        return self.density_error(level) + self.levels.unresolved


@dataclass(frozen=True, eq=False)
class ProductRule(Rule):
    """A rule whose nodes lie along lines: the trapezoid rule or the iterated one."""

    budget_factor: float
    search: SearchResult

    @abstractmethod
    def crossings(self, function: Function, used: list[int], aim: float) -> Iterator[Crossings]:
        """Ever costlier crossings of a function of the axes ``used``, for about this aim."""

    @abstractmethod
    def from_uniforms(self, uniforms: np.ndarray) -> np.ndarray:
        """Carry points (d, n) of the unit cube onto the posterior, continuously."""

    @cached_property
    def even_draws(self) -> np.ndarray:
        """A low-discrepancy sample (d, n) of equal weights, for first guesses."""
        return self.from_uniforms(even_points(len(self.density.axes), ROUGH_DRAWS))

    @cached_property
    def _even_sample(self) -> WeightedSample:
        return even_sample(len(self.density.axes), self.from_uniforms)

    def other_nodes(self) -> WeightedSample:
        return self._even_sample

    @cached_property
    def _is_large(self) -> bool:
        return len(self.density.axes) > 2 and len(self.nodes().log_weights) > LARGE

    @cached_property
    def _sampled(self) -> Rule | None:
        from jaxbayes._rules.qmc.rule import seeded_by

        return seeded_by(self, SAMPLED_AIM)

    def _sampled_cdf(self, quantity: Quantity) -> CDF | None:
        cdf = self._sampled.cdf(quantity) if self._sampled else None
        return cdf if cdf and cdf.error <= SAMPLED_AIM else None

    def takes_values_at_nodes(self, quantity: Quantity) -> bool:
        """Whether every value of the quantity is met at a node, so that sums over them are
        exact."""
        return not quantity.axes

    @property
    def modes(self) -> Modes:
        return self.search.modes

    @cached_property
    def _integrand_modes(self) -> tuple[IntegrandModes, np.ndarray]:
        """With points (d, n) that show the typical size of a function."""
        modes = self.modes
        search = IntegrandModes(self.density, modes.log_density.max(), np.nanmax(modes.log_mass()))
        return search, self._bulk.resampled(TYPICAL)

    def remote_spikes(self, function: Function) -> Spikes | None:
        search, typical = self._integrand_modes
        sizes = np.abs(function(typical)).mean(axis=1)
        if not (found := search.remote(function, sizes, self.goal)):
            return None
        mass = sizes * np.isin(np.arange(len(sizes)), list(found))
        return Spikes(join(list(found.values())), typical[:, :0], 0 * sizes, sizes, mass)

    @cached_property
    def _bulk(self) -> WeightedSample:
        return self.nodes().above(BULK_LOG_WEIGHT)

    def rough_mass(self, event: Function) -> float:
        """The weight of the nodes at which a function is positive."""
        points, log_weights = self._bulk
        return float(np.exp(log_weights[event(points) > 0]).sum())

    def rough_quantiles(self, function: Function, q: np.ndarray) -> np.ndarray:
        points, log_weights = self._even_sample
        return smoothed_quantiles(function(points), log_weights, q)

    def probability(self, event: Quantity) -> Estimate | None:
        if self.takes_values_at_nodes(event):
            points, log_weights = self.nodes()
            mass = np.exp(log_weights[event.function(points) > 0]).sum()
            if mass > RARE:
                return Estimate(mass, np.float64(self.integral.error))
        for crossings in self.crossings(event.function, event.axes, self.goal):
            mass, error = 1 - crossings.levels.cdf(np.zeros(1))[0], crossings.error_at(0.0)
            if mass < RARE:
                break
            if error <= self.goal * min(1, mass / SMALL_EVENT):
                return Estimate(mass, np.float64(max(error, self.integral.error * mass)))
        return None

    def cdf(self, quantity: Quantity) -> CDF:
        function = quantity.function
        # A count that is the same at all the probes may still take other values, rarely.
        exact = self.takes_values_at_nodes(quantity) and bool(
            quantity.axes or not quantity.discrete
        )
        if exact or quantity.discrete:
            points, log_weights = self.nodes()
            atoms = Discrete(function(points), np.exp(log_weights), self.integral.error)
            best = cache(lambda: self._best_crossings(quantity)[0])
            return (
                atoms if exact else Implicit(partial(self._mass, function, best), atoms, self.aim)
            )

        large = self.budget_factor == 1 and self._is_large
        slow = large and len(quantity.axes) > 1
        if slow and quantity.siblings >= MANY_SIBLINGS and (sampled := self._sampled_cdf(quantity)):
            return sampled
        enough = self.goal * (SLACK_IN_3D if len(self.density.axes) > 2 else 1)
        if slow:
            enough = max(enough, LARGE_AIM)
        crossings, error = self._best_crossings(quantity, enough if large else 0.0)
        # Nothing improves on a single line, as a fresh integral would be along the same one.
        final = crossings is not None and (error <= enough or not crossings.levels.many)
        # In three dimensions, a fresh integral for each value would take seconds.
        if self.budget_factor == 1 and len(self.density.axes) > 2 and len(quantity.axes) > 1:
            slow |= error > DRAWS_CDF_ERROR
        if slow and not final and (sampled := self._sampled_cdf(quantity)):
            return sampled
        guess: CDF
        if crossings and (final or error < DRAWS_CDF_ERROR):
            guess = PiecewiseCrossings(crossings.levels, error, quantity.support)
        else:
            guess = Empirical(function(self.even_draws), DRAWS_ERROR)
        if final:
            return guess
        return Implicit(partial(self._mass, function, lambda: crossings), guess, self.aim)

    def _best_crossings(
        self, quantity: Quantity, enough: float = 0.0
    ) -> tuple[Crossings | None, float]:
        """The first crossings that meet the goal, or ``enough``, or else the best, with their worst
        error."""
        best, least, aim = None, np.inf, max(self.goal, enough)
        for crossings in self.crossings(quantity.function, quantity.axes, aim):
            error, checked = 0.0, crossings.levels.near(np.array(list(CHECKED_LEVELS)))
            for level, weight in zip(checked, CHECKED_LEVELS.values()):
                error = max(error, crossings.error_at(level) * weight)
                if error > DRAWS_CDF_ERROR:
                    break
            if error < least or not crossings.levels.many:
                best, least = crossings, error
            if error <= aim:
                break
        return best, least

    @ignore_fp_errors
    def _mass(
        self, function: Function, best: Callable[[], Crossings | None], low: float, high: float
    ) -> Estimate:
        """The mass where ``low < function <= high``: from crossings, if they are good enough."""
        if crossings := best():
            ends = [end for end in (low, high) if np.isfinite(end)]
            error = max(map(crossings.error_at, ends), default=0.0)
            if error * max(CHECKED_LEVELS.values()) <= self.goal:
                below = crossings.levels.cdf(np.array([low, high]).clip(-1e300, 1e300))
                if min(below[1], 1 - below[0]) > RARE:
                    return Estimate(below[1] - below[0], np.float64(error))

        def margin(points: np.ndarray) -> np.ndarray:
            values = function(points)
            above, below = (values - low if low > -np.inf else np.inf), high - values
            return np.fmin(above, np.where(below == 0, 1e-300, below))

        (mass,), (error,) = self.restrict(margin, nothing)
        return Estimate(np.minimum(mass, 1), error)
