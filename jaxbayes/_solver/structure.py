"""The methods that integrate effects out. Each passes over a problem that lacks its structure."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from jaxbayes._core.factorisation import Factorisation
from jaxbayes._core.limits import MOST_PARAMETERS, MOST_SHARED
from jaxbayes._model.structure.size import is_light
from jaxbayes._solution.rule import Rule
from jaxbayes._solution.solution import Solution
from jaxbayes._solver.problems import Outcome, Problems
from jaxbayes.errors import USE_NUTS, JaxBayesError, TooManyParametersError

if TYPE_CHECKING:
    from jaxbayes._latent.fit import LatentFit

MANY_GROUPS = 100
"""So many are corrected one by one at once. Fewer may share one importance weight, which leaves
fewer hyperparameters."""
VARIANCE_WITH_ALTERNATIVE = 1.0
"""That of one log weight, above which it is cheaper to correct small blocks one by one."""
CHEAP_HYPERPARAMETERS = 2
"""Up to so many, any rule for them is quicker than quasi-Monte Carlo over all the parameters."""
TRIAL_BUDGET = 0.04
"""For one more, only trapezoid grids are, and they get this share of their usual budget."""
TRIAL_SLACK = 7.0
"""The aims by which their quantiles may differ from a coarser grid's, unless a tolerance was asked
for. Quasi-Monte Carlo stops there too, and the next rule in three dimensions takes seconds."""
FEWER_NODES, NODE_OVERHEAD = 25, 500.0
"""They take so many times fewer nodes, each of which costs that rule these nanoseconds more."""

Structure = Callable[[Problems, int], Factorisation | str | None]
"""Takes a problem apart, if it can."""


def scalar_groups(problems: Problems, problem: int) -> Factorisation | str:
    """Independent scalar effects, under a few hyperparameters."""
    parts = problems.groups(problem, MOST_SHARED)
    if isinstance(parts, Factorisation) and len(parts.shared_axes) > CHEAP_HYPERPARAMETERS:
        with suppress(TooManyParametersError):  # they are then still independent
            if problems.partitions(problem).beside_gaussian <= CHEAP_HYPERPARAMETERS:
                return "they are Gaussian under fewer hyperparameters"
    return parts


def wide_groups(problems: Problems, problem: int) -> Factorisation | str:
    """The same under up to a dozen."""
    return problems.groups(problem, MOST_PARAMETERS)


def many_groups(problems: Problems, problem: int) -> Factorisation | None:
    parts = wide_groups(problems, problem)
    return (
        parts
        if isinstance(parts, Factorisation) and len(parts.effect_axes) >= MANY_GROUPS
        else None
    )


def few_groups(problems: Problems, problem: int) -> Factorisation | str | None:
    return None if many_groups(problems, problem) else wide_groups(problems, problem)


def gaussian(problems: Problems, problem: int) -> Factorisation | None:
    return problems.partitions(problem).gaussian


def cheap_gaussian(problems: Problems, problem: int) -> Factorisation | None:
    """The same in a small model, where that is sure to be quicker than an ordinary rule."""
    return _small_gaussian(problems, problem, range(CHEAP_HYPERPARAMETERS + 1))


def _small_gaussian(
    problems: Problems, problem: int, counts: Sequence[int]
) -> Factorisation | None:
    """That of a model with few rows, if it leaves one of these numbers of hyperparameters."""
    target = problems.single(problem)
    bounded = sum(axis.kind != "linear" for axis in target.axes)
    if bounded > counts[-1] or not is_light(target) or target.program.options.model_units:
        return None
    partitions = problems.partitions(problem)
    return partitions.gaussian if partitions.beside_gaussian in counts else None


def smooth(problems: Problems, problem: int) -> Factorisation:
    return problems.partitions(problem).smooth


def small_blocks(problems: Problems, problem: int) -> Factorisation | None:
    return problems.partitions(problem).small_blocks


def on_grids(
    structure: Structure,
    outer: Callable[..., Solution],
    problems: Problems,
    which: np.ndarray,
    aim: float,
) -> Iterator[Outcome]:
    def solve(fit: "LatentFit", problem: int) -> Rule | None:
        few = len(fit.factorisation.shared_axes) <= MOST_SHARED
        return fit.on_grids(partial(outer, aim / 2, problems.budget_factor)) if few else None

    return _outcomes(structure, solve, problems, which, aim)


def on_trial(
    outer: Callable[..., Solution], problems: Problems, which: np.ndarray, aim: float
) -> Iterator[Outcome]:
    """Those small models with one hyperparameter more whose grids soon converge.

    Whatever else befalls one, a refusal too, is left for the rule over all its parameters to find.
    """

    def solve(fit: "LatentFit", problem: int) -> Rule | None:
        costs = fit.factorisation.coupled.costs
        if costs.derivatives > FEWER_NODES * (fit.joint.cost + NODE_OVERHEAD):
            return None
        trial = replace(fit, budget_factor=TRIAL_BUDGET * fit.budget_factor)
        rule = trial.on_grids(partial(outer, aim / 2, problems.budget_factor), grids_only=True)
        return replace(rule, slack=TRIAL_SLACK if problems.budget_factor == 1 else 1.0)

    parts = partial(_small_gaussian, counts=[CHEAP_HYPERPARAMETERS + 1])
    return (
        pair for pair in _outcomes(parts, solve, problems, which, aim) if isinstance(pair[1], Rule)
    )


def by_importance(
    structure: Structure, limit: float, problems: Problems, which: np.ndarray, aim: float
) -> Iterator[Outcome]:
    def solve(fit: "LatentFit", problem: int) -> Rule:
        def most_variance() -> float:
            last = structure is not smooth or not small_blocks(problems, problem)
            return np.inf if last else VARIANCE_WITH_ALTERNATIVE

        return fit.by_importance(limit, most_variance)

    return _outcomes(structure, solve, problems, which, aim)


def _outcomes(
    structure: Structure,
    solve: Callable[["LatentFit", int], Rule | None],
    problems: Problems,
    which: np.ndarray,
    aim: float,
) -> Iterator[Outcome]:
    for problem in which.tolist():
        outcome: Rule | JaxBayesError | None = None
        try:
            if isinstance(parts := structure(problems, problem), Factorisation):
                from jaxbayes._latent.fit import LatentFit

                target, tick = problems.single(problem), partial(problems.spend, problem)
                outcome = solve(
                    LatentFit(target, parts, aim, problems.budget_factor, tick), problem
                )
        except TooManyParametersError as obstacle:
            problems.obstacles.setdefault(problem, str(obstacle))
        except JaxBayesError as refusal:
            outcome = refusal
        if outcome is not None:
            yield problem, outcome


def refuse_size(problems: Problems, which: np.ndarray, aim: float) -> Iterator[Outcome]:
    for problem in which.tolist():
        message = (
            f"The model has {len(problems.target.axes):,} parameters. At most {MOST_PARAMETERS} "
            "can be integrated together, and the others cannot be integrated out, since "
            f"{problems.obstacles.get(problem)}. {USE_NUTS}"
        )
        yield problem, TooManyParametersError(message)
