"""A batch of problems, with what every method shares: the search, and the count of evaluations."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbayes._core.density import LOG_ZERO
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._core.limits import EXTREME_SD, FEW, WORST_USABLE
from jaxbayes._core.views import Compressed, Counted
from jaxbayes._model.program import LogDensityProgram
from jaxbayes._model.structure.centres import centres
from jaxbayes._model.structure.priors import flat_axes
from jaxbayes._model.target import Stack, Target
from jaxbayes._numerics.samples import centre_and_width
from jaxbayes._search import oscillation
from jaxbayes._search.global_search import FRUGAL, ONE_MODE, search
from jaxbayes._search.hints import with_hints
from jaxbayes._search.modes import SearchResult
from jaxbayes._solution.rule import Rule
from jaxbayes._solution.solution import BULK_NODES
from jaxbayes._solver import remote, unevaluated
from jaxbayes.errors import ImpossibleDataError, JaxBayesError

if TYPE_CHECKING:
    from jaxbayes._model.coupled.partition import Partitions

Tick = Callable[[int], object]
"""Is told of each further number of evaluations, as a progress bar is."""
Outcome = tuple[int, Rule | JaxBayesError]
"""A problem's number, with the rule that solved it or its refusal."""
SPARING = FRUGAL._replace(starts=4)
"""The search of a NumPy likelihood, where each start takes hundreds of calls of Python."""


class Problems:
    def __init__(self, target: Target | Stack, budget_factor: float, tick: Tick | None) -> None:
        self.target, self.budget_factor = target, budget_factor
        self.density = Counted(target, tick)
        self._singles: dict[int, Target] = {}
        self._groups: dict[tuple[int, int], Factorisation | str] = {}
        self._partitions: dict[int, Partitions] = {}
        self.obstacles: dict[int, str] = {}
        """For some problems, a clause that says why their effects could not be integrated out."""
        self.unknown: dict[int, tuple[int, ...]] = {}
        """For some problems, the scalars whose moments a rule has given up."""
        self._suspects: set[int] | None = None
        """Those in which a ray from the mode may meet a failure. None before any search."""
        self._divergent = np.zeros(1)
        """What failures add to each mean of a lone problem: 0, inf, -inf or nan."""
        self._remote = remote.Verdicts({}, {})

    @property
    def program(self) -> LogDensityProgram:
        """That of the first problem, whose form the others share."""
        return (self.target if isinstance(self.target, Target) else self.single(0)).program

    def single(self, problem: int) -> Target:
        if problem not in self._singles:
            self._singles[problem] = self.target.single(problem)
        return self._singles[problem]

    def groups(self, problem: int, most_shared: int) -> Factorisation | str:
        """A problem's shared parameters and independent effects, or why it has none."""
        from jaxbayes._model.groups.factorise import factorise

        if (key := (problem, most_shared)) not in self._groups:
            self._groups[key] = factorise(self.single(problem), most_shared=most_shared)
        return self._groups[key]

    def partitions(self, problem: int) -> "Partitions":
        """The ways to take a problem apart into hyperparameters and coupled effects."""
        from jaxbayes._model.coupled.partition import Partitions

        if problem not in self._partitions:
            self._partitions[problem] = Partitions(self.single(problem))
        return self._partitions[problem]

    def spend(self, problem: int, evaluations: int) -> None:
        """Count evaluations that were not made through `density`."""
        self.density.spent[problem] += evaluations
        if self.density.tick:
            self.density.tick(evaluations)

    @cached_property
    def search_result(self) -> SearchResult:
        sparing = self.target.count == 1 and self.program.calls_numpy
        effort = SPARING if sparing and len(self.target.axes) > 1 else None
        effort = ONE_MODE if self.target.has_one_mode else effort
        result = search(self.density, np.arange(self.target.count), effort)
        # Each of a batch of small variations would be staged again, which costs more than its fit.
        if self.target.count == 1 or len(self.target.axes) > FEW or isinstance(self.target, Stack):
            for problem in range(self.target.count):
                if len(hints := centres(self.single(problem))):
                    result = with_hints(self.density, result, problem, hints)
        self.density.zeros[:] = 0  # those that a rule meets are what counts
        return result

    @property
    def searched(self) -> bool:
        return self._suspects is not None

    def may_fail(self, problem: int) -> bool:
        """Whether the density may not be computable somewhere that matters."""
        return (
            self._suspects is None or problem in self._suspects or self.density.zeros[problem] > 0
        )

    def solved_by(
        self, solve: Callable[..., Any], which: np.ndarray, aim: float
    ) -> Iterator[Outcome]:
        """What a rule makes of those problems in which the search found the mass."""
        result = self.search_result
        best, refused = result.highest(which), dict(result.unresolved)
        for problem, point, log_density in zip(which.tolist(), best.point, best.log_density):
            if log_density < LOG_ZERO:
                yield problem, ImpossibleDataError(self.target.explain(point[:, None]))
            elif problem in refused:
                yield problem, oscillation.refusal(self.target, refused[problem])
        best = best.take((best.log_density >= LOG_ZERO) & ~np.isin(which, list(refused)))
        if self._suspects is None:
            self._remote = remote.examine(self.target, best, flat_axes(self.program))
            self._suspects = set(unevaluated.screen(self.target, best, aim).tolist())
            if self._suspects and self.target.count == 1:
                self._divergent = unevaluated.divergent_means(self.single(0), best, aim)
        if improper := {p: e for p, e in self._remote.refusals.items() if p in best.problem}:
            yield from improper.items()
            if not len((best := best.take(~np.isin(best.problem, list(improper)))).problem):
                return
        density, divergent = self.density, self._divergent
        if divergent.any():
            density = Compressed(density, np.flatnonzero(divergent))
        for problem, rule in solve(density, result, best.problem, aim, self.budget_factor):
            first, second = self._remote.moments.get(problem, (0.0, 0.0))
            if isinstance(rule, Rule) and self.budget_factor == 1:
                rule = self._without_extreme_moments(solve, problem, rule)
            if isinstance(rule, Rule) and (divergent.any() or problem in self._remote.moments):
                first = first + divergent
                mean, sd = rule.integral.mean + first, rule.integral.sd + abs(first) + second
                rule = replace(rule, integral=rule.integral._replace(mean=mean, sd=sd))
            yield problem, rule

    def _without_extreme_moments(self, solve: Callable[..., Any], problem: int, rule: Rule) -> Rule:
        """If a rule fell short on moments that come from far out, another that leaves them nan."""
        if rule.integral.error <= WORST_USABLE:
            return rule
        width = centre_and_width(rule.density.values(rule.nodes().resampled(BULK_NODES)))[1]
        extreme = (rule.integral.sd > EXTREME_SD * width) & (rule.integral.sd < np.inf)
        if not extreme.any():
            return rule
        density = Compressed(self.density, np.flatnonzero(extreme | (self._divergent != 0)))
        for _, other in solve(density, self.search_result, np.array([problem]), rule.aim, 1.0):
            if isinstance(other, Rule) and other.integral.error < rule.integral.error:
                mean, sd = np.where(extreme, np.nan, [other.integral.mean, other.integral.sd])
                self.unknown[problem] = tuple(np.flatnonzero(extreme).tolist())
                return replace(other, integral=other.integral._replace(mean=mean, sd=sd))
        return rule
