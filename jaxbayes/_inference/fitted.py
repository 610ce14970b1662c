"""A target with its solution and the options of its fit, which every later answer follows."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from jaxbayes._core.density import Family
from jaxbayes._core.limits import MOST_PARAMETERS, WORST_USABLE
from jaxbayes._inference.marginal import Marginal
from jaxbayes._model.labels import Labels
from jaxbayes._model.target import Target
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.samples import logsumexp
from jaxbayes._solution.rule import Replicates
from jaxbayes._solution.solution import Solution
from jaxbayes._solver.problems import Tick
from jaxbayes._solver.requested import Options, solve_as_asked, solve_each_as_asked
from jaxbayes._solver.solve import for_tables, is_slow_with_table, subsampled, suits_subsamples
from jaxbayes._univariate.base import Distribution
from jaxbayes.errors import AccuracyError, JaxBayesError

SUBSAMPLES = 2
"""The sizes of calibrated subsample that are complete. Any further sample is far larger."""
WORST_FROM_DRAWS = 1.0
"""A mean over fixed draws is given with its error, unless that is as large as the quantity."""


@dataclass(frozen=True, eq=False)
class FittedModel:
    target: Target
    solution: Solution
    options: Options

    def __reduce__(self) -> tuple[Any, ...]:
        return FittedModel, (self.target, self.solution, self.options)

    def again(self, target: Target) -> "FittedModel":
        """A changed target, solved with the same options."""
        return fit_target(target, self.options)

    @property
    def labels(self) -> Labels:
        """Those of the sites' elements and of the arguments' codes. `Labels` lists the calls."""
        return self.target.sites.labels

    @property
    def shown_names(self) -> list[str]:
        """The scalar parameters as tables and plots name them."""
        return list(map(self.labels.shown, self.target.names))

    @property
    def tol(self) -> float | None:
        return self.options.tol

    @property
    def aim(self) -> float:
        """The error worth striving for in an answer, which cannot be better than the fit."""
        return self.tol or min(max(self.solution.aim, self.solution.error), WORST_USABLE / 10)

    def within(self, tol: float | None) -> "FittedModel":
        """The same posterior, fitted again if it was not held to a tolerance as tight."""
        if tol is None or self.options.grid is not None or (self.tol or 1) <= tol:
            return self
        if tol not in self._refits:
            self._refits[tol] = fit_target(self.target, self.options._replace(tol=tol))
        return self._refits[tol]

    @cached_property
    def _refits(self) -> dict[float, "FittedModel"]:
        return {}

    def quantiles(self, family: Family, count: int, q: np.ndarray) -> Estimate:
        """Those of many functions that can be found together within any tolerance, or else NaN."""
        error = np.full(count, self.solution.quantile_error)
        if self.tol and self.solution.quantile_error > self.tol:
            return Estimate(np.full((count, len(q)), np.nan), error)
        return Estimate(self.solution.quantiles(family, count, q), error)

    def for_table(self, rows: int) -> "FittedModel":
        """The same posterior, on the nodes that give three digits of so many quantities soonest."""
        if self.tol or not is_slow_with_table(self.solution, rows):
            return self
        solution = self._scatter()
        return self if solution is self.solution else replace(self, solution=solution)

    def for_mixtures(self, rows: int) -> "FittedModel":
        """Like `for_table`, for outcomes whose noise makes them smooth in the parameters."""
        if self.tol or not suits_subsamples(self.solution, rows):
            return self.for_table(rows)
        return self._subsampled

    def subsamples(self) -> Iterator[Replicates]:
        """Ever larger samples of the parameters, of a few thousand points."""
        samples = (x for x in self._subsampled.solution.rule.replicates() if x.complete)
        return islice(samples, SUBSAMPLES)

    @cached_property
    def _subsampled(self) -> "FittedModel":
        return replace(self, solution=subsampled(self.solution, self._scatter))

    @cached_property
    def marginals(self) -> dict[str, Marginal]:
        """Those of the sites that have been asked for, by position."""
        return {}

    @cached_property
    def _scatter(self) -> Callable[[], Solution]:
        """It does not hold this object, which would then wait for the collector of cycles."""
        return cache(partial(for_tables, self.solution))

    def accept(self, error: float, what: str) -> None:
        """Refuse an answer whose error is above the limit at which a fit is refused."""
        limit = self.tol or WORST_USABLE
        if self.solution.draws and not error <= WORST_FROM_DRAWS:
            raise AccuracyError(
                f"{what} reached an error of {error:.1e}, so these draws give no digit of it. "
                "A mean that a few extreme draws decide may not exist. Ask for quantiles, or fit "
                "with a small tol for more draws."
            )
        if self.solution.refinable and not error <= limit:
            raise AccuracyError(
                f"{what} reached an error of {error:.1e}, short of {limit:.0e}. "
                + ("Fit with a larger tol, or estimate" if self.tol else "Estimate")
                + " it from the draws that sample gives."
            )

    def again_each(self, batch: Target) -> list[Solution | JaxBayesError]:
        """The solution of each problem of a batch of changed targets, or why it has none."""
        return solve_each_as_asked(batch, self.options)

    def checked(self, name: str, distribution: Distribution) -> Distribution:
        """The same distribution, with each of its answers passed through `accept`."""

        def accept(error: float, part: str) -> None:
            self.accept(error, f"{part} of {name!r}")

        return replace(distribution, accept=accept)

    def grid_nodes(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The parameters by site at the nodes, and the log weights.

        Effects are left out, but for the Gaussian ones of a small model, such as coefficients.
        """
        parts = self.solution.factorisation
        if parts and not parts.has_independent_effects and len(self.target.axes) <= MOST_PARAMETERS:
            points, log_weights = for_tables(self.solution).nodes
            return free_parameters(self.target, points), log_weights - logsumexp(log_weights)
        points, log_weights = self.solution.outer_nodes()
        target: Target = parts.shared.target if parts else self.target  # type: ignore[attr-defined]
        return free_parameters(target, points), log_weights.copy()


def free_parameters(target: Target, points: np.ndarray) -> dict[str, np.ndarray]:
    """The values at points (d, n) of each latent site that is not entirely fixed."""
    return target.sites.at(points, target.sites.axes)


def fit_target(target: Target, options: Options, tick: Tick | None = None) -> FittedModel:
    """Solve a target as the user asked."""
    target, solution = solve_as_asked(target, options, tick)
    grid = options.grid and deepcopy(dict(options.grid))
    return FittedModel(target, solution, options._replace(grid=grid))
