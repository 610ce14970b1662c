"""The choice of method, where the user gave no grid."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import Axis
from jaxbayes._core.limits import FEW, MOST_PARAMETERS, WORST_USABLE
from jaxbayes._core.views import Counted
from jaxbayes._rules.adaptive.iterated import first_size
from jaxbayes._rules.trapezoid.batch import parameter_quantiles
from jaxbayes._search.modes import SearchResult
from jaxbayes._solution.solution import Solution
from jaxbayes._solver import structure
from jaxbayes._solver.problems import Outcome, Problems
from jaxbayes.errors import AccuracyError, JaxBayesError

__all__ = ["MANY_AIM", "choose", "parameter_quantiles"]

AIM, LATENT_AIM, MANY_AIM, STRUCTURE_AIM = 1e-6, 1e-4, 1e-3, 1e-2
"""The default aims: for few dimensions, for few with the effects integrated out exactly, for up to
a dozen, and for more."""
NUMPY_AIM = 9.5e-3
"""That for more than a few dimensions, where each node is a call of Python: just within
WORST_USABLE. Two or three then aim for MANY_AIM."""
WORST_STRUCTURED = 5e-2
"""It replaces WORST_USABLE where the aim is STRUCTURE_AIM."""
SMALL_PRODUCT, LARGEST_PRODUCT = 3e5, 1.5e7
"""The nodes of a first adaptive grid that beats quasi-Monte Carlo at MANY_AIM, and at any aim."""
LEAST_TOL = 1e-14
"""The rounding of a sum of nodes is above a tenth of this, so the budget would be spent in vain."""
AXIS_NODES, FIRST_GRID_WORK = 32, 1.5e10
"""The nodes on each axis of the first grid for AIM, and the nanoseconds that it may take."""
ADAPTIVE_WORK = 2e9
"""If a first adaptive grid would take longer, its passes would take many seconds, so
quasi-Monte Carlo is tried before it."""
LEAST_QMC_AIM = 1e-4
"""Where a product rule has failed, quasi-Monte Carlo has no hope of a tighter tolerance."""

Solve = Callable[[Problems, np.ndarray, float], Iterator[Outcome]]


class Method(NamedTuple):
    """A way to solve some problems of a batch. It passes over those that it does not suit."""

    solve: Solve
    aim: float
    limit: float
    """The largest error that is accepted."""


def choose(problems: Problems, tol: float | None, smooth: bool = False) -> list[Method]:
    """The methods to try in turn, each on the problems that those before it did not solve."""
    if tol and tol < LEAST_TOL:
        raise AccuracyError(f"float64 cannot reach tol={tol:g}. Ask for {LEAST_TOL:g} or more.")
    axes, limit = problems.target.axes, tol or WORST_USABLE

    def rule(name: str, aim: float) -> Method:
        return Method(partial(_integrate, name), tol or aim, limit)

    def on_grids(parts: structure.Structure) -> Method:
        solve = partial(structure.on_grids, parts, _integrate_hyperparameters)
        return Method(solve, tol or LATENT_AIM, limit)

    def by_importance(parts: structure.Structure) -> Method:
        most = tol or WORST_STRUCTURED
        return Method(partial(structure.by_importance, parts, most), tol or STRUCTURE_AIM, most)

    if len(axes) > MOST_PARAMETERS:
        return [
            on_grids(structure.scalar_groups),
            on_grids(structure.gaussian),
            by_importance(structure.gaussian),
            by_importance(structure.many_groups),
            by_importance(structure.smooth),
            by_importance(structure.few_groups),
            by_importance(structure.small_blocks),
            Method(structure.refuse_size, 0, 0),
        ]
    cost = problems.target.cost
    aim = AIM if len(axes) <= FEW and cost * AXIS_NODES ** len(axes) < FIRST_GRID_WORK else MANY_AIM
    if len(axes) > 1 and problems.program.calls_numpy:
        aim = MANY_AIM if len(axes) <= FEW else NUMPY_AIM
    exact = structure.scalar_groups, structure.cheap_gaussian
    trial = Method(partial(structure.on_trial, _integrate_hyperparameters), tol or aim, limit)
    methods = [*map(on_grids, exact), trial] if len(axes) > FEW else []
    rules = _rules_for(axes, tol or aim)
    if smooth:
        return methods + [rule(name, aim) for name in rules if name == "trapezoid"]
    methods += [rule(name, aim) for name in rules]
    # Scattered points give fewer digits, but need not trace a shape that is too intricate.
    continuous = sum(axis.kind != "integer" for axis in axes)
    if "qmc" not in rules and continuous > 1 and (tol or MANY_AIM) >= LEAST_QMC_AIM:
        scattered = rule("qmc", MANY_AIM)
        if not tol and cost * first_size(axes) > ADAPTIVE_WORK:
            methods.insert(-1, scattered)
        elif not tol and continuous > 2:
            brief, lenient, full = (Method(solve, aim, limit) for solve in _in_stages())
            methods[-1:] = brief, lenient, scattered, full
        else:
            methods.append(scattered)
    return [*methods, on_grids(structure.gaussian)] if len(axes) > FEW else methods


def _rules_for(axes: Sequence[Axis], aim: float) -> list[str]:
    """Folders of ``_rules``, quickest first. The last gives every problem an outcome.

    A product rule costs little more for each further digit, so a tight aim favours it.
    """
    affordable = min(SMALL_PRODUCT * MANY_AIM / aim, LARGEST_PRODUCT)
    if len(axes) <= FEW or first_size(axes) <= affordable:
        return ["trapezoid", "adaptive"]
    return ["qmc"]


def _solver(rule: str) -> Callable[..., Iterator[Outcome]]:
    """A rule is imported when it is first needed, so that a small fit starts sooner."""
    return import_module(f"jaxbayes._rules.{rule}.rule").solve


def _integrate(rule: str, problems: Problems, which: np.ndarray, aim: float) -> Iterator[Outcome]:
    return problems.solved_by(_solver(rule), which, aim)


def _in_stages() -> tuple[Solve, Solve, Solve]:
    """The adaptive rule where it is quick. Then, for the shapes that it passed over, a trapezoid
    grid that may stop short of the aim, and the adaptive rule with its whole budget."""
    tried: list[int] = []

    def brief(problems: Problems, which: np.ndarray, aim: float) -> Iterator[Outcome]:
        for outcome in problems.solved_by(partial(_solver("adaptive"), brief=True), which, aim):
            tried.append(outcome[0])
            yield outcome

    def later(
        rule: str, problems: Problems, which: np.ndarray, aim: float, **options: bool
    ) -> Iterator[Outcome]:
        if len(left := np.setdiff1d(which, tried)):
            yield from problems.solved_by(partial(_solver(rule), **options), left, aim)

    return brief, partial(later, "trapezoid", lenient=True), partial(later, "adaptive")


def _integrate_hyperparameters(
    aim: float, budget_factor: float, density: Counted, search: SearchResult
) -> Solution:
    """Their marginal density is integrated like any other, but is too costly for a large grid."""
    _, outcome = next(
        outcome
        for rule in _rules_for(density.axes, MANY_AIM)
        for outcome in _solver(rule)(density, search, np.zeros(1, int), aim, budget_factor)
    )
    if isinstance(outcome, JaxBayesError):
        raise outcome
    return Solution(outcome, 0)
