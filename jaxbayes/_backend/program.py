"""Split a graph into a data stage, run once a data set, and a kernel, run at every point.

The kernel refers to its inputs by position, and graph nodes are unique, so two programs that differ
only in their data, their constants or their number of rows have the very same kernel node. That
node is the key under which compiled code is kept.

A kernel's scalars are, in order: the run-time scalars, those of the data stage, and the length of
each table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np

from jaxbayes._backend.opaque_calls import remembering
from jaxbayes._ir.evaluate import Evaluator, coordinates
from jaxbayes._ir.node import BOOL, FLOAT, Node, copy, node, walk
from jaxbayes._ir.ops import ELEMENTWISE
from jaxbayes._ir.rows.algebra import is_embedded
from jaxbayes._ir.tables import capacity

RUNTIME_SCALARS = 4
"""The first scalars of every kernel are set at run time, with no new data stage."""
_UNFUSED = 2
"""How many times slower an elementwise operation is outside a row sum."""
_GROWING = {"exp", "expm1", "sinh", "cosh", "pow"}
_LAPACK = {"cholesky", "triangular_solve", "lu", "eigh", "eig", "svd", "qr", "geqrf"}


def runtime_scalar(position: int) -> Node:
    return node("runtime", (), (position,))


@dataclass(frozen=True, eq=False)
class Kernel:
    """What varies, as a function of the point and of staged scalars and arrays."""

    output: Node
    widest: int
    """The most elements that one point needs at a time."""
    cost: float
    """Rough nanoseconds a point, apart from the row sums."""
    tables: dict[int, float]
    """Rough nanoseconds a row, by the position of each array that is a table."""
    factorises: bool
    """Whether it may call LAPACK, whose own threads would compete with those of the tiles."""

    @cached_property
    def may_hide_overflow(self) -> bool:
        """Whether it takes the log or the root of what an exponential may make infinite."""
        bodies = [body for x in walk([self.output]) if x.op == "rowsum" for body in x.params]
        large: set[Node] = set()
        for x in walk([self.output, *bodies]):
            if x.op in ("log", "log1p", "sqrt", "pow") and x.args[0] in large:
                return True
            grows = x.op in _GROWING and x.args[0].op != "point"
            if grows or not large.isdisjoint(x.args):
                large.add(x)
        return False

    def cost_with(self, rows: Sequence[int]) -> float:
        """Rough nanoseconds a point, if the arrays have these numbers of rows."""
        return self.cost + sum(row_cost * rows[i] for i, row_cost in self.tables.items())


@lru_cache(maxsize=256)
def _kernel(output: Node) -> Kernel:
    nodes = walk([output])
    tables: dict[int, float] = {}
    cost = 0.0
    for x in nodes:
        if x.op == "rowsum":
            position = x.args[0].params[0]
            row_cost = sum(y.spec.cost for y in walk(x.params) if y.args)
            tables[position] = row_cost + tables.get(position, 0.0)
        elif x.args:
            cost += x.spec.cost * (x.size * _UNFUSED if x.op in ELEMENTWISE else x.spec.work(x))
    widest = max([1, *(x.size for x in nodes if x.op != "array")])
    names = {p.name for x in nodes if x.op == "opaque" for p in x.params[0].primitives}
    return Kernel(output, widest, cost, tables, not names.isdisjoint(_LAPACK))


@lru_cache(maxsize=256)
def _evaluator(output: Node) -> Evaluator:
    return Evaluator([output], semantics=remembering)


@dataclass(frozen=True, eq=False)
class Staged:
    """A kernel with its data, for a batch of problems. Each array ends in ``(problems, 1)``."""

    kernel: Kernel
    scalars: np.ndarray
    arrays: tuple[np.ndarray, ...]
    """An array that all the problems share has length 1 on their axis."""
    capacities: tuple[int, ...]
    """For each array, the rows to pad it to if it is a table, and otherwise 0."""

    @property
    def cost(self) -> float:
        """Roughly the nanoseconds that one point takes."""
        return self.kernel.cost_with([array.shape[1] for array in self.arrays])

    def with_runtime_scalars(self, values: Sequence[float]) -> "Staged":
        scalars = self.scalars.copy()
        scalars[:RUNTIME_SCALARS, :, 0] = np.asarray(values)[:, None]
        return replace(self, scalars=scalars)

    def with_output(self, output: Node) -> "Staged":
        """Another kernel over the same data."""
        return replace(self, kernel=_kernel(output))

    def compact(self) -> "Staged":
        """With no more room than these tables need, which may be a kernel of another shape."""
        rooms = (room and capacity(a.shape[1]) for a, room in zip(self.arrays, self.capacities))
        return replace(self, capacities=tuple(rooms))

    def select(self, which: np.ndarray | slice) -> "Staged":
        """Some of the problems, in this order."""

        def chosen(a: np.ndarray) -> np.ndarray:
            return a[..., which, :] if isinstance(which, slice) else a.take(which, axis=-2)

        arrays = tuple(a if a.shape[-2] == 1 else chosen(a) for a in self.arrays)
        return Staged(self.kernel, chosen(self.scalars), arrays, self.capacities)

    def leaf(self, points: np.ndarray, x: Node) -> np.ndarray:
        """The value of a leaf of the kernel, at points ``(d, problems, n)``."""
        if x.op == "point":
            return coordinates(x, points)
        value = (self.arrays if x.op == "array" else self.scalars)[x.params[0]]
        return value != 0 if x.dtype == BOOL else value

    @np.errstate(all="ignore")
    def with_numpy(self, points: np.ndarray) -> np.ndarray:
        """Evaluate a kernel that has no row sums at points ``(d, problems, n)``."""
        return _evaluator(self.kernel.output).run(partial(self.leaf, points))[0]


def join(parts: Sequence[Staged]) -> Staged:
    """One batch from several that share a kernel."""
    counts = [part.scalars.shape[1] for part in parts]
    ends = np.cumsum(counts).tolist()
    arrays = []
    for pieces in zip(*(part.arrays for part in parts)):
        shape = tuple(map(max, zip(*(piece.shape[:-2] for piece in pieces))))
        joined = np.zeros((*shape, ends[-1], 1), pieces[0].dtype)
        for piece, count, end in zip(pieces, counts, ends):
            joined[(*map(slice, piece.shape[:-2]), slice(end - count, end))] = piece
        arrays.append(joined)
    scalars = np.concatenate([part.scalars for part in parts], axis=1)
    capacities = tuple(map(max, zip(*(part.capacities for part in parts))))
    return Staged(parts[0].kernel, scalars, tuple(arrays), capacities)


class Program:
    """A function of points and data. `extras` are data-only nodes to compute along with its own."""

    def __init__(self, output: Node, extras: Sequence[Node] = ()) -> None:
        def is_staged(x: Node) -> bool:
            return not x.varies and x.op not in ("broadcast", "opaque")

        staged = [x for x in walk([output], is_staged) if is_staged(x) and not is_embedded(x)]
        self._scalars = [x for x in staged if not x.shape and x.dtype in (FLOAT, BOOL)]
        self._arrays = [x for x in staged if x.shape or x.dtype not in (FLOAT, BOOL)]
        self._tables = [i for i, x in enumerate(self._arrays) if x.op == "distinct"]
        places = {
            x: node("slot", (), (i,), (), x.dtype)
            for i, x in enumerate(self._scalars, RUNTIME_SCALARS)
        }
        for i, x in enumerate(self._arrays):
            if x.op == "distinct":
                length = RUNTIME_SCALARS + len(self._scalars) + self._tables.index(i)
                places[x] = node("array", (), (i, length))
            else:
                places[x] = node("array", (), (i,), x.shape, x.dtype)
        self.kernel = _kernel(copy([output], places)[0])
        self._outputs = [*self._scalars, *self._arrays, *extras]
        self._stages: dict[frozenset[Node], Evaluator] = {}
        self._capacities = tuple(
            capacity(x.shape[1]) if x.op == "distinct" else 0 for x in self._arrays
        )

    def results(self, staged: Staged) -> dict[Node, np.ndarray]:
        """What a data stage computed. Among the inputs of another, it is not computed again."""
        scalars = zip(self._scalars, staged.scalars[RUNTIME_SCALARS:])
        computed = {x: value != 0 if x.dtype == BOOL else value for x, value in scalars}
        return computed | dict(zip(self._arrays, staged.arrays))

    def stage(
        self, inputs: Mapping[Node, np.ndarray], count: int
    ) -> tuple[Staged, list[np.ndarray]]:
        """Run the data stage for `count` problems, and return the extras too."""
        given = frozenset(x for x in inputs if x.args)
        if given not in self._stages:
            self._stages[given] = Evaluator(self._outputs, given)
        values = self._stages[given](inputs)
        first, last = len(self._scalars), len(self._scalars) + len(self._arrays)
        arrays = tuple(values[first:last])
        scalars = np.zeros((RUNTIME_SCALARS + first + len(self._tables), count, 1))
        lengths = [arrays[i].shape[1] for i in self._tables]
        for i, value in enumerate(values[:first] + lengths, RUNTIME_SCALARS):
            scalars[i] = value
        return Staged(self.kernel, scalars, arrays, self._capacities), values[last:]
