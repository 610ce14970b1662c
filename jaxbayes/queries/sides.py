"""Means of a function with a branch that the nodes may miss: a narrow window, or a far tail.

The function is integrated as if each branch always went its usual way. What that leaves out lies on
the branch's other side, which is an event, and so gets a search and a grid of its own.
"""

from collections.abc import Callable

import numpy as np

from jaxbayes.density import Function
from jaxbayes.grid.laws import quietly
from jaxbayes.grid.placed.integrals import Integrals
from jaxbayes.grid.rule import Estimate
from jaxbayes.kernel.graph.build import make
from jaxbayes.kernel.graph.margins import margin
from jaxbayes.kernel.graph.node import BOOL, Node, const, copy, walk
from jaxbayes.queries.solved import Solved

MOST_BRANCHES = 6
"""Each costs an integral of its own."""
SLACK = 10.0
"""Parts whose errors sum to more than this many aims have cancelled each other."""
UNMISSABLE = 0.3
"""A side with this much of the mass is wider than any gap between the nodes."""


def may_branch(x: Node) -> bool:
    return any(y.varies and (y.dtype == BOOL or y.op in ("max", "min")) for y in walk([x]))


def branches(solved: Solved, x: Node) -> list[tuple[Node, Node, Node]]:
    """Outermost first: a node, its usual value, and the condition under which it has another."""
    target, (points, weights) = solved.target, solved.sketch
    parameters = {target.site_node(name) for name in target.plan.reading.latents}
    nodes = [y for y in walk([x], parameters.__contains__) if y.varies and y not in parameters]
    tested = {x, *(arg for y in nodes if y.dtype != BOOL or y.shape for arg in y.args)}
    found = []
    for y in reversed(nodes) if isinstance(solved.grid, Integrals) else ():
        if not y.shape and y.dtype == BOOL and y in tested:
            test, sides = y, [const(False), const(True)]
        elif not y.shape and y.op in ("max", "min"):
            test, sides = make("lt", *y.args), list(y.args)[:: 1 if y.op == "max" else -1]
        else:
            continue
        mass = (target.of_node(margin(test))(points) > 0) @ weights
        if mass < UNMISSABLE:
            found.append((y, sides[0], test))
        elif mass > 1 - UNMISSABLE:
            found.append((y, sides[1], make("not", test)))
        if len(found) > MOST_BRANCHES:
            return []
    return found


@quietly
def means(solved: Solved, x: Node, columns: Callable[[np.ndarray], np.ndarray]) -> Estimate | None:
    """The means ``(k,)`` of quantities made from x, or None where one integral serves better."""
    target, grid = solved.target, solved.grid

    def function(y: Node) -> Function:
        values = target.of_node(y)
        # A branch that is taken against its will may have no value.
        return lambda at: np.nan_to_num(columns(values(at)), posinf=np.inf, neginf=-np.inf)

    parts, whole = [], function(x)
    while isinstance(grid, Integrals) and (found := branches(solved, x)):
        y, usual, otherwise = found[0]
        before, after = function(x), function(x := copy([x], {y: usual})[0])
        event = target.of_node(margin(otherwise))
        parts.append(grid.within(event, lambda at, f=before, g=after: f(at) - g(at)))  # type: ignore[misc]
    if not parts:
        return None
    parts.append(grid.expect(function(x)))
    value, error = np.sum(parts, axis=0)
    size = np.maximum(np.abs(value), np.abs(whole(solved.sketch[0])) @ solved.sketch[1])
    usable = np.isfinite(value) & (error <= SLACK * solved.aim * size)
    return Estimate(value, error) if usable.all() else None
