"""Lazy evaluation with NumPy: a branch of a select is skipped when no point takes it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxbayes._ir.evaluate import Evaluator, Semantics, operation
from jaxbayes._ir.node import Node, walk

Guard = tuple[Node, bool]
"""A condition, and the value that it must have at some point for a node to be needed."""


def guards(outputs: Sequence[Node]) -> dict[Node, frozenset[Guard]]:
    """For each node, the guards that lie on every path to it from the outputs."""
    found: dict[Node, frozenset[Guard]] = dict.fromkeys(outputs, frozenset())
    for x in reversed(walk(outputs)):
        for position, arg in enumerate(x.args):
            on_path = found[x]
            if x.op == "select" and position:
                on_path |= {(x.args[0], position == 1)}
            found[arg] = found.get(arg, on_path) & on_path
    return found


class LazyEvaluator(Evaluator):
    """Gives the values of `Evaluator`, with length 1 on a batch axis that no taken branch has."""

    def __init__(self, outputs: Sequence[Node], semantics: Semantics = operation) -> None:
        super().__init__(outputs, (), semantics)
        order, guarded = walk(outputs), guards(outputs)
        place = {x: i for i, x in enumerate(order)}
        # A select's condition is its first argument, so it is computed before what it guards.
        self._guards = [{(place[c], side) for c, side in guarded[x]} for x in order]
        branches = {y for x in order if x.op == "select" for y in x.args[1:] if guarded[y]}
        self._placeholders = {place[y]: np.zeros((*y.shape, 1, 1), y.dtype) for y in branches}
        self._conditions = {i for of_node in self._guards for i, _ in of_node}

    def run(self, leaf: Callable[[Node], Any]) -> list[Any]:
        values: list[Any] = self._constants.copy()
        failed: set[tuple[int, bool]] = set()
        for i, x in self._leaves:
            values[i] = leaf(x)
        for i, function, args, spent in self._steps:
            if failed.isdisjoint(self._guards[i]):
                values[i] = function(*[values[j] for j in args])
                if i in self._conditions and (not (some := np.any(values[i])) or np.all(values[i])):
                    failed.add((i, not some))
            else:
                values[i] = self._placeholders.get(i)
            for j in spent:
                values[j] = None
        return [values[i] for i in self._outputs]
