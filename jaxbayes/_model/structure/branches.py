"""The conditions inside an expression: its two-way branches, and comparisons that NaN decides."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxbayes._ir.build import FALSE, TRUE, simplify
from jaxbayes._ir.evaluate import Evaluator
from jaxbayes._ir.node import BOOL, Node, copy, node, walk
from jaxbayes._ir.passes.discreteness import is_integer
from jaxbayes._model.expression import Expression
from jaxbayes._model.sites import Sites


class Branch(NamedTuple):
    """A scalar inside an expression, which takes one of two forms as a condition holds or not."""

    condition: Expression
    place: Node
    """The node that takes the two forms."""
    if_true: Node
    if_false: Node

    def negated(self) -> "Branch":
        """The same branch, stated by the opposite condition."""
        opposite = replace(self.condition, node=simplify("not", self.condition.node))
        return Branch(opposite, self.place, self.if_false, self.if_true)

    @property
    def tests_equality(self) -> bool:
        """Whether it asks if real numbers are exactly equal, as a guard against 0 / 0 does."""
        return _tests_equality(self.condition.node)

    def sides(self, x: Expression) -> tuple[Expression, Expression]:
        """The expression as if the condition always held, and as if it never did."""
        always, never = (copy([x.node], {self.place: y})[0] for y in (self.if_true, self.if_false))
        return replace(x, node=always), replace(x, node=never)


def _tests_equality(y: Node) -> bool:
    if y.op in ("and", "or", "not"):
        return all(map(_tests_equality, y.args))
    return y.op in ("eq", "ne") and not all(map(is_integer, y.args))


def may_branch(x: Expression) -> bool:
    """A quick test, for an array, of whether any of its elements could have a branch."""
    return any(y.varies and (y.dtype == BOOL or y.op in ("max", "min")) for y in walk([x.node]))


def branches_of(x: Expression, sites: Sites) -> list[Branch]:
    """The scalar conditions, maxima and minima between the parameters and x, outermost first."""
    parameters = {sites.node(name) for name in sites.parameters}
    nodes = [y for y in walk([x.node], parameters.__contains__) if y.varies and y not in parameters]
    # A condition that only feeds another scalar condition is part of that one.
    outermost = {x.node, *(arg for y in nodes if y.dtype != BOOL or y.shape for arg in y.args)}
    # Two quantities that are only put in order, as inside hypot, both count on either side.
    larger, smaller = ({frozenset(y.args) for y in nodes if y.op == op} for op in ("max", "min"))
    ordered = {pair for pair in larger & smaller if all(arg.varies for arg in pair)}
    branches = []
    for y in reversed(nodes):
        if not y.shape and y.dtype == BOOL and y in outermost:
            branches.append(Branch(Expression(y, x.inputs), y, TRUE, FALSE))
        elif not y.shape and y.op in ("max", "min") and frozenset(y.args) not in ordered:
            a, b = y.args
            less = Expression(simplify("lt", a, b), x.inputs)
            branches.append(Branch(less, y, b, a) if y.op == "max" else Branch(less, y, a, b))
    return branches


def decided_by_nan(event: Expression, points: np.ndarray) -> np.ndarray:
    """At which points ``(d, n)`` a scalar event rests on a comparison with NaN, which is false."""
    lenient = {}
    for y in walk([event.node]):
        if y.spec.compares and y.args[0] is not y.args[1]:
            numbers = tuple(node("eq", (a, a), (), a.shape, BOOL) for a in y.args)
            both = node("and", numbers, (), y.shape, BOOL)
            lenient[y] = node("select", (both, y, TRUE), (), y.shape, BOOL)
    evaluate = Evaluator([event.node, *copy([event.node], lenient)])
    as_written, otherwise = evaluate(event.inputs, points[:, None])
    return np.broadcast_to((as_written != otherwise).ravel(), points.shape[1:])
