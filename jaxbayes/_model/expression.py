"""An array-valued function of the point, which is all that the layers above see of the graph.

Sites, users' functions of them, the rows of a likelihood and the conditional distributions of a
prediction are all expressions. They run in NumPy, in pieces of bounded size, so asking a new
question compiles nothing.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxbayes._backend.program import Program, Staged
from jaxbayes._ir import shapes
from jaxbayes._ir.identities import simplify
from jaxbayes._ir.node import BOOL, Node, walk
from jaxbayes._ir.ops import ELEMENTWISE, MOVES
from jaxbayes._ir.passes.discreteness import is_integer, levels_of
from jaxbayes._ir.passes.margins import margin
from jaxbayes._model.elements import Elements, element

_PIECE = 1 << 17
"""Elements in the widest array of one piece, which then stays in the cache."""


def _simplest(x: Node) -> Node:
    new: dict[Node, Node] = {}
    for y in walk([x]):
        args = [new[arg] for arg in y.args]
        if y.op in ELEMENTWISE:
            new[y] = simplify(y.op, *args)
        else:
            new[y] = (shapes.move if y.op in MOVES else shapes.rebuild)(y, args)
    return new[x]


@dataclass(frozen=True, eq=False)
class Expression:
    """Maps points ``(d, ...)`` to float64 values ``(*shape, ...)``.

    Its fields are for the model layer alone.
    """

    node: Node
    inputs: dict[Node, np.ndarray]
    declared_discrete: bool = False
    """Whether its type or its distribution says that it takes only integer values."""
    problems: int = 1
    """The number of data sets among the inputs. Only `elements` can evaluate more than one."""
    siblings: int = 1
    """The size of the array of which it is one element, and with which it shares any effort."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.shape

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def varies(self) -> bool:
        """Whether it depends on the point."""
        return self.node.varies

    @property
    def is_boolean(self) -> bool:
        return bool(self.node.dtype == BOOL)

    @cached_property
    def discrete(self) -> bool:
        """Whether it takes only integer values, by its type or by its form, as a rounding does."""
        return self.declared_discrete or is_integer(self.node)

    @cached_property
    def levels(self) -> tuple[float, ...]:
        """Its values in increasing order if it chooses among a few constants, and else none."""
        return levels_of(self.node)

    @cached_property
    def elements(self) -> Elements:
        """Its elements as a family, any few of which cost no more than their own share."""
        return Elements(self.node, self.inputs, self.problems)

    def element(self, flat: int) -> "Expression":
        """One element, by its position in the flattened array."""
        return replace(self, node=element(self.node, flat, self.inputs), siblings=self.size)

    def equals(self, other: "Expression") -> bool:
        """Whether it is the same formula in the same data."""
        if self.problems != other.problems or _simplest(self.node) is not _simplest(other.node):
            return False
        used = (x for x in walk([self.node]) if x in self.inputs or x in other.inputs)
        return all(np.array_equal(self.inputs.get(x, ()), other.inputs.get(x, ())) for x in used)

    def scalar(self) -> "Expression":
        """An expression of one element, without its axes."""
        return replace(self, node=shapes.reshape(self.node, ()))

    def margin(self) -> "Expression":
        """Of a boolean: positive exactly where it is true, and continuous wherever that can be."""
        return Expression(margin(self.node), self.inputs)

    @cached_property
    def _staged(self) -> Staged:
        return Program(self.node).stage(self.inputs, 1)[0]

    def __call__(self, points: np.ndarray) -> np.ndarray:
        points = np.asarray(points, float)
        flat = points.reshape(len(points), 1, math.prod(points.shape[1:]))
        out = np.empty((*self.shape, *flat.shape[1:]))
        step = max(16, _PIECE // self._staged.kernel.widest)
        for start in range(0, flat.shape[2], step):
            piece = slice(start, start + step)
            out[..., piece] = self._staged.with_numpy(flat[..., piece])
        return out.reshape(self.shape + points.shape[1:])
