"""Means of a function with a branch that the nodes may miss: a narrow window, or a far tail.

Let f equal g on a rare event A, and h elsewhere. Then

    E[f] = E[h] + E[(g - h) 1(A)].

The first mean has no such branch. The second is an integral over an event, which gets a search and
nodes of its own, and so keeps its relative accuracy however rare the event is. The branches of h
are taken out in the same way, one after another.
"""

from collections.abc import Callable

import numpy as np

from jaxbayes._core.density import Function
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._model.expression import Expression
from jaxbayes._model.structure.branches import Branch, branches_of
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors

MOST_BRANCHES = 6
"""Each costs an integral. If there are more, only those below `SEEN` get one."""
SEEN = 1e-3
"""A rule refines itself for a branch that has this much of the nodes' mass."""
MOST_UNSEEN = 32
"""More such branches than this are guards against overflow in a loop, and would take minutes."""
NO_VOLUME = 1e-12
"""An exact equality that no node meets has no volume in which a rule could place any."""
CANCELLED = 10.0
"""Parts whose errors sum to more than this many aims have cancelled each other."""


def rare_branches(fitted: FittedModel, x: Expression, every: bool = False) -> list[Branch]:
    """The branches that need their own integral, outermost first, each as its rarer side.

    With ``every``, that includes those of which both sides are common.
    """
    points, weights = fitted.solution.sketch
    unmissable = 0.5 if every else fitted.solution.unmissable
    rare = []
    for branch in branches_of(x, fitted.target.sites):
        mass = (branch.condition.margin()(points) > 0) @ weights
        if branch.tests_equality and min(mass, 1 - mass) < NO_VOLUME:
            continue
        if mass <= unmissable:
            rare.append((mass, branch))
        elif mass > 1 - unmissable:
            rare.append((1 - mass, branch.negated()))
    chosen = [branch for mass, branch in rare if mass < SEEN or len(rare) <= MOST_BRANCHES]
    return chosen if len(chosen) <= MOST_UNSEEN else []


@ignore_fp_errors
def means(
    fitted: FittedModel,
    x: Expression,
    columns: Callable[[np.ndarray], np.ndarray],
    every: bool = False,
) -> Estimate | None:
    """The means ``(k,)`` of quantities made from a scalar x, or None if one integral is better."""
    solution = fitted.solution

    def quantities(y: Expression) -> Function:
        # One side of a branch may have no value where the other is taken.
        return lambda at: np.nan_to_num(columns(y(at)), posinf=np.inf, neginf=-np.inf)

    def correction(event: Expression, rare: Expression, usual: Expression) -> Estimate:
        def difference(at: np.ndarray) -> np.ndarray:
            return quantities(rare)(at) - quantities(usual)(at)

        if rare.varies or usual.varies:
            return solution.within(event, difference, seen)
        (mass, error), step = solution.probability(event), difference(solution.bulk[:, :1])[:, 0]
        return Estimate(step * mass, np.abs(step) * error)

    if not rare_branches(fitted, x, every):
        return None
    points, weights = solution.sketch
    parts, usual, seen = [], x, np.abs(quantities(x)(points)) @ weights
    while branches := rare_branches(fitted, usual, every):
        rare, usual = branches[0].sides(usual)
        parts.append(correction(branches[0].condition.margin(), rare, usual))
    value, error = np.sum([*parts, solution.expect(quantities(usual))], axis=0)
    if not np.isfinite(value).all():
        return None
    if (error <= CANCELLED * fitted.aim * np.maximum(np.abs(value), seen)).all():
        return Estimate(value, error)
    # The one integral is the better only where the parts show that it has missed nothing.
    plain = solution.expect(quantities(x))
    better = (plain.error < error) & (np.abs(plain.value - value) <= error)
    return Estimate(*np.where(better, plain, (value, error)))
