"""Evaluate chosen elements of an array expression, at a cost that does not grow with its size.

The expression is rewritten as a scalar one, whose data have one entry for each element. The
elements lie along the graph's axis of problems, so any of them can be evaluated together, each at
its own points.
"""

import numpy as np

from jaxbayes._backend.opaque_calls import TILE, remembering
from jaxbayes._core import progress
from jaxbayes._core.density import Function, member_of
from jaxbayes._ir import shapes
from jaxbayes._ir.evaluate import Inputs
from jaxbayes._ir.lazy import LazyEvaluator
from jaxbayes._ir.node import FLOAT, Node, const, node, walk
from jaxbayes._ir.ops import ELEMENTWISE
from jaxbayes._ir.passes.elements import Picker
from jaxbayes._numerics.threads import in_threads

VALUE = node("latent", (), ("\0value",))
"""A scalar leaf for the argument of a density or a CDF, which is given with each call."""

_PIECE = 1 << 16
"""Elements in the widest array of one piece, which then stays in the cache."""
_COSTLY_NS = 20
"""The pieces of an element that takes longer are worth sharing out among threads."""
_LEAST_POINTS = 128
"""NumPy's inner loops run over the points, and are slow if they are much shorter."""


def element(x: Node, flat: int, inputs: Inputs) -> Node:
    """One element of a node, with the data written into it."""
    picked = Picker(inputs, lambda values: const(values[0]))(x, np.array([flat]))
    new = {y: const(inputs[y][..., 0, 0]) for y in walk([picked]) if y in inputs}
    for y in walk([picked], new.__contains__) if new else ():
        if y not in new:
            new[y] = shapes.rebuild(y, [new[arg] for arg in y.args])
    return new.get(picked, picked)


class Elements:
    """The elements of a node, numbered flat, and problem after problem for a batch of inputs."""

    def __init__(self, x: Node, inputs: Inputs, problems: int = 1) -> None:
        self.count, self._size = x.size * problems, x.size
        self._columns: dict[Node, np.ndarray] = {}
        problem, at = np.divmod(np.arange(self.count), max(x.size, 1))
        scalar = Picker(inputs, self._column, problem)(x, at) if x.size else const(0.0)
        self._evaluate = LazyEvaluator([scalar], remembering)
        opaque = [y.params[0] for y in walk([scalar]) if y.op == "opaque"]
        self._has_loop = any(y.has_limit for y in opaque)
        costly = self._has_loop or sum(y.spec.cost for y in walk([scalar]) if y.args) > _COSTLY_NS
        self._in_threads = costly and not any(y.calls_numpy for y in opaque)
        of_value = {VALUE}
        for y in walk([scalar]):
            if not of_value.isdisjoint(y.args):
                of_value.add(y)
        self._broadcasts = all(y.op in ELEMENTWISE and not y.shape for y in of_value - {VALUE})
        self._arrays = {y: inputs[y] for y in walk([scalar]) if y in inputs}

    def _column(self, values: np.ndarray) -> Node:
        if (values == values[0]).all():
            return const(values[0])
        leaf = node("input", (), (("column", len(self._columns)),), (), values.dtype)
        self._columns[leaf] = values[:, None]
        return leaf

    def one(self, member: int) -> Function:
        """One element, as a function of points ``(d, ...)``."""
        return member_of(self, member)

    def __call__(
        self, points: np.ndarray, members: np.ndarray, value: np.ndarray | None = None
    ) -> np.ndarray:
        """Map points ``(d, 1, n)`` or ``(d, b, n)`` and members ``(b,)`` to ``(b, n)``.

        ``value`` is ``(b,)``. With values ``(k, b)`` the result is ``(k, b, n)``, and what does not
        depend on the value is computed once.
        """
        if value is not None and value.ndim > 1 and not self._broadcasts:
            return np.array([self(points, members, row) for row in value])
        given = {x: column[members] for x, column in self._columns.items()}
        for x, array in self._arrays.items():
            given[x] = array if array.shape[-2] == 1 else array[..., members // self._size, :]
        if value is not None:
            given[VALUE] = value[..., None]
        out = np.empty((*(members if value is None else value).shape, points.shape[2]), FLOAT)
        rows = max(out[..., :1].size, self._evaluate.widest * points.shape[1])
        step = max(_LEAST_POINTS, _PIECE // rows)
        if self._has_loop:  # whole tiles, which are the same for every choice of members
            step = -(-step // TILE) * TILE

        def fill(start: int) -> None:
            piece = slice(start, start + step)
            out[..., piece] = self._evaluate(given, points[..., piece])[0]

        starts = range(0, points.shape[2], step)
        progress.report()
        list(in_threads(fill, starts) if self._in_threads else map(fill, starts))
        return out
