"""The one interpreter of graphs, and its use with NumPy, which compiles only opaque primitives."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxbayes._ir.node import Node, walk
from jaxbayes._ir.ops import ELEMENTWISE

Inputs = Mapping[Node, np.ndarray]
Semantics = Callable[[Node], Callable[..., Any]]
"""Gives the function from the values of a node's arguments to its own."""


def operation(x: Node) -> Callable[..., Any]:
    """The NumPy function from the values of a node's arguments to its own."""
    return x.spec.numpy if x.op in ELEMENTWISE else partial(x.spec.numpy, x)


class Interpreter:
    """The steps that compute some outputs, put in order once and run many times.

    Its leaves are the nodes with no arguments, but for constants, and those that are `given`.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        semantics: Semantics,
        constant: Callable[[np.ndarray], Any],
        given: Container[Node] = (),
    ) -> None:
        order = walk(outputs, given.__contains__)
        place = {x: i for i, x in enumerate(order)}
        last_use = {arg: x for x in order for arg in x.args} | dict.fromkeys(outputs)
        self.widest = max((x.size for x in order), default=1)
        """The most elements that any one value has for each point."""
        self._constants = [constant(x.value) if x.op == "const" else None for x in order]
        self._leaves = [
            (place[x], x) for x in order if (x in given or not x.args) and x.op != "const"
        ]
        self._outputs = [place[x] for x in outputs]
        # An array is dropped after its last use, so that the next takes its place in the cache.
        self._steps = [
            (
                place[x],
                semantics(x),
                [place[arg] for arg in x.args],
                [place[arg] for arg in x.args if last_use[arg] is x and arg.size > 1],
            )
            for x in order
            if x.args and x not in given
        ]

    def run(self, leaf: Callable[[Node], Any]) -> list[Any]:
        """The outputs, given the value of each leaf."""
        values: list[Any] = self._constants.copy()
        for i, x in self._leaves:
            values[i] = leaf(x)
        for i, function, args, spent in self._steps:
            values[i] = function(*[values[j] for j in args])
            for j in spent:
                values[j] = None
        return [values[i] for i in self._outputs]


def coordinates(x: Node, points: Any) -> Any:
    """The value of a "point" leaf at points ``(d, problems, n)``."""
    return points[x.params[0] : x.params[0] + x.size].reshape(x.shape + points.shape[1:])


class Evaluator(Interpreter):
    """An interpreter with NumPy. Other `semantics` may replace or wrap some of its operations."""

    def __init__(
        self, outputs: Sequence[Node], given: Container[Node] = (), semantics: Semantics = operation
    ) -> None:
        super().__init__(outputs, semantics, lambda value: value[..., None, None], given)

    def __call__(self, inputs: Inputs, points: Any = None) -> list[np.ndarray]:
        """Evaluate at points ``(d, problems, n)``. Inputs and results end in the two batch axes."""
        with np.errstate(all="ignore"):
            return self.run(lambda x: coordinates(x, points) if x.op == "point" else inputs[x])
