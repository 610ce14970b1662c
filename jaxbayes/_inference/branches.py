"""Means of a function with a branch that the nodes may miss: a narrow window, or a far tail.

Let f equal g on a rare event A, and h elsewhere. Then

    E[f] = E[h] + E[(g - h) 1(A)].

The first mean has no such branch. The second is an integral over an event, which gets a search and
nodes of its own, and so keeps its relative accuracy however rare the event is. The branches of h
are taken out in the same way, one after another.

Where h is huge on A, the two means cancel. Then only f clipped to the values that g and h take in
the bulk is taken apart, and what the clipping removed joins the first mean.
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

Values = Callable[[Expression], Function]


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

    def correction(event: Expression, rare: Expression, usual: Expression, of: Values) -> Estimate:
        def difference(at: np.ndarray) -> np.ndarray:
            return of(rare)(at) - of(usual)(at)

        if rare.varies or usual.varies:
            return solution.within(event, difference, seen)
        (mass, error), step = solution.probability(event), difference(solution.bulk[:, :1])[:, 0]
        return Estimate(step * mass, np.abs(step) * error)

    def by_parts(of: Values, rest: Function) -> Estimate:
        parts = [correction(*step, of) for step in steps]
        return Estimate(*np.sum([*parts, solution.expect(rest)], axis=0))

    def clipped(y: Expression) -> Function:
        return lambda at: quantities(y)(at).T.clip(low, high).T

    steps, usual = [], x
    while branches := rare_branches(fitted, usual, every):
        rare, usual = branches[0].sides(usual)
        steps.append((branches[0].condition.margin(), rare, usual))
    if not steps:
        return None
    points, weights = solution.sketch
    seen = np.abs(quantities(x)(points)) @ weights
    value, error = whole = by_parts(quantities, quantities(usual))
    if not np.isfinite(value).all():
        return None
    if (error <= CANCELLED * fitted.aim * np.maximum(np.abs(value), seen)).all():
        return whole
    sides = np.hstack([quantities(y)(points) for step in steps for y in step[1:]])
    low, high = sides.min(axis=1), sides.max(axis=1)
    other = by_parts(clipped, lambda at: quantities(x)(at) - clipped(x)(at) + clipped(usual)(at))
    # That is the better only where the first parts show that it has missed nothing.
    better = (other.error < error) & (np.abs(other.value - value) <= error + other.error)
    return Estimate(*np.where(better, other, whole))
