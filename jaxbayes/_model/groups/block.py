"""Evaluate the conditionals of a block of groups.

An expression is evaluated in three stages: on the data once, on each conditional once, and at each
node. The last two run in NumPy, with the conditionals on the last axis, so nothing is compiled.
Only the density of a large batch of groups with many rows repays a compiled kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxbayes._backend.dispatch import Runner
from jaxbayes._backend.program import Staged
from jaxbayes._core.density import LOG_ZERO, OUTSIDE, VIOLATION_RANGE, Axis
from jaxbayes._ir.evaluate import Evaluator, Interpreter, operation
from jaxbayes._ir.node import BOOL, Node, copy, node, walk
from jaxbayes._model.cache import cached
from jaxbayes._numerics.arrays import leading
from jaxbayes._numerics.threads import in_threads

OFFSET = node("column", (), ("offset",))
"""The argument of a conditional. The hyperparameters are the graph's points."""
_PIECE = 1 << 15
"""Elements in the widest array of one piece, which then stays in the cache."""
_INNER_LOOP = 256
"""NumPy's inner loops run over the conditionals, so a piece gives up nodes to keep this many."""
_NUMPY_NS = 1.0
"""Roughly what one operation on one element takes."""
_COMPILED_ROWS, _COMPILED_TERMS = 12, 50_000
"""A kernel is compiled for groups of so many rows, in a batch of so many rows in all."""
_COMPILED_POINTS = 400
"""A call with fewer points for each group stays in NumPy even so."""


class Outputs(NamedTuple):
    """The expressions of a block. See `ConditionalBatch`."""

    log_density: Node
    violation: Node
    """By how much the constraints are broken, or 0."""
    magnitude: Node
    value: Node
    origin: Node
    prior_offset: Node
    prior_width: Node


def bundle(outputs: Outputs) -> Node:
    """One node that stands for them all, as a kernel has one output."""
    return node("outputs", tuple(outputs))


def _times(weight: np.ndarray, x: np.ndarray) -> np.ndarray:
    product = weight * x
    return product if weight.all() else np.where(weight == 0, 0.0, product)


def _softplus(z: np.ndarray) -> np.ndarray:
    return np.maximum(z, 0.0) + np.log1p(np.exp(-np.abs(z)))


def _total(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A weighted sum over the first axis, in one pass unless a row of no weight spoils it."""
    total = np.einsum("r...,r...->...", *np.broadcast_arrays(weights, rows))
    return _times(weights, rows).sum(axis=0) if np.isnan(total).any() else total


_QUICKER_FORMS: dict[str, Any] = {"times": _times, "softplus": _softplus, "total": _total}


def _numpy_form(x: Node) -> Any:
    return _QUICKER_FORMS.get(x.op) or operation(x)


class _Stages:
    """A kernel, cut where its expressions first meet the offset."""

    def __init__(self, kernel: Node) -> None:
        self.outputs = Outputs(*_with_rows_inline(kernel).args)
        of_offset = {OFFSET}
        for x in walk(self.outputs):
            if x.op == "total" or not of_offset.isdisjoint(x.args):
                of_offset.add(x)
        steps = {output: walk([output], lambda x: x not in of_offset) for output in self.outputs}
        self.size = len(steps[self.outputs.log_density])
        self.needs = {output: [x for x in steps[output] if x not in of_offset] for output in steps}
        """What each output takes from the stage before."""
        self.fixed = list(dict.fromkeys(x for needed in self.needs.values() for x in needed))
        self.data = [x for x in walk(self.fixed) if x.op in ("slot", "array")]
        self.per_conditional = Evaluator(self.fixed)
        self.per_node: dict[Node, Interpreter] = {
            output: Evaluator([output], set(needed), _numpy_form)
            for output, needed in self.needs.items()
        }


def _with_rows_inline(kernel: Node) -> Node:
    """Replace each row sum by "total" nodes over the first axis of its table."""
    new: dict[Node, Node] = {}
    for x in walk([kernel]):
        args = tuple(new[arg] for arg in x.args)
        if x.op == "rowsum":
            places = {
                y: node("index", args[:1], (0, *y.params))
                if y.op == "column"
                else args[1 + y.params[0]]
                for y in walk(x.params)
                if y.op in ("column", "slot")
            }
            new[x] = _summed(copy(x.params, places)[0])
        else:
            new[x] = node(x.op, args, x.params, x.shape, x.dtype) if args else x
    return new[kernel]


def _summed(body: Node) -> Node:
    """A body adds up terms ``times(weight, mul(coefficient, atom))``. Both factors join first."""
    if body.op == "add":
        return node("add", tuple(map(_summed, body.args)))
    weight, term = body.args
    coefficient, atom = term.args
    if OFFSET in walk([coefficient]):
        return node("times", (node("total", (weight, atom)), coefficient))
    return node("total", (node("times", (weight, coefficient)), atom))


_stages = lru_cache(maxsize=64)(_Stages)


@dataclass(frozen=True, eq=False)
class Groups:
    """Implements `GroupBlock`. The groups are the problems of the staged kernel."""

    axis: Axis
    staged: Staged

    @property
    def count(self) -> int:
        return self.staged.scalars.shape[1]

    @property
    def rows(self) -> int:
        """The length of the longest table."""
        return max((self.staged.arrays[i].shape[1] for i in self.staged.kernel.tables), default=1)

    @property
    def cost(self) -> float:
        """About half of the operations are on every row."""
        return _NUMPY_NS * _stages(self.staged.kernel.output).size * (1 + self.rows) / 2

    def conditionals(self, theta: np.ndarray, members: np.ndarray) -> "GroupConditionals":
        stages, staged = _stages(self.staged.kernel.output), self.staged
        members, inputs = np.atleast_2d(members), {}
        for x in stages.data:
            value = (staged.scalars if x.op == "slot" else staged.arrays)[x.params[0]]
            if value.shape[-2] == 1 or (x.op == "slot" and value.min() == value.max()):
                value = value[..., :1, :]
            else:
                value = value[..., 0].take(members, axis=-1)
            inputs[x] = value != 0 if x.dtype == BOOL else value
        shape = np.broadcast_shapes(members.shape, theta.shape[1:])

        def flat(x: np.ndarray) -> np.ndarray:
            if x.shape[-2:] == (1, 1):
                return x
            return np.broadcast_to(x, (*x.shape[:-2], *shape)).reshape(*x.shape[:-2], 1, -1)

        fixed = dict(zip(stages.fixed, map(flat, stages.per_conditional(inputs, theta[:, None]))))
        piece = max(1, _PIECE // max(self.rows, 1))
        count, compiled = shape[0] * shape[1], None
        if self.rows >= _COMPILED_ROWS and count * self.rows >= _COMPILED_TERMS:
            each = np.broadcast_to(theta[:, None], (len(theta), *shape)).reshape(len(theta), count)
            compiled = partial(self._compiled, each, np.broadcast_to(members, shape).ravel())
        return GroupConditionals(self.axis, stages, fixed, count, piece, compiled)

    @cached
    def _density(self, d: int) -> Staged:
        """The log density, with the offset as one more axis than the d hyperparameters."""
        density = Outputs(*self.staged.kernel.output.args).log_density
        return self.staged.with_output(copy([density], {OFFSET: node("point", (), (d,))})[0])

    def _compiled(
        self, theta: np.ndarray, members: np.ndarray, offsets: np.ndarray, rows: np.ndarray | None
    ) -> np.ndarray | None:
        """The log density, a group at a time, unless they have too few points for that to pay."""
        chosen = np.arange(len(members)) if rows is None else rows
        starts = np.flatnonzero(leading(members[chosen]))
        if offsets.size <= _COMPILED_POINTS * len(starts):
            return None
        points = np.empty((len(theta) + 1, *offsets.shape))
        points[:-1], points[-1] = theta[:, chosen, None], offsets

        def of_group(run: tuple[int, int]) -> np.ndarray:
            staged = self._density(len(theta)).select(members[chosen[run[0], None]])
            return Runner(staged)(points[:, slice(*run)])

        return np.concatenate(list(in_threads(of_group, list(pairwise([*starts, len(chosen)])))))


@dataclass(frozen=True, eq=False)
class GroupConditionals:
    """Implements `ConditionalBatch`."""

    axis: Axis
    stages: _Stages
    fixed: dict[Node, np.ndarray]
    """The values that do not depend on the offset."""
    count: int
    piece: int
    """The nodes that are evaluated at once."""
    compiled: Callable[[np.ndarray, np.ndarray | None], np.ndarray | None] | None
    """Gives the log density, if it can do so sooner."""

    def _run(self, output: Node, offsets: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        interpreter, (count, nodes) = self.stages.per_node[output], offsets.shape
        result = np.empty((nodes, count))
        step = max(1, min(count, max(self.piece // max(nodes, 1), min(self.piece, _INNER_LOOP))))
        width = max(1, self.piece // step)
        for start in range(0, count, step):
            chunk = slice(start, start + step)
            chosen = chunk if rows is None else rows[chunk]
            values = {x: self.fixed[x] for x in self.stages.needs[output]}
            values = {
                x: v if v.shape[-1] == 1 else np.ascontiguousarray(v[..., chosen])
                for x, v in values.items()
            }
            for first in range(0, nodes, width):
                values[OFFSET] = np.ascontiguousarray(offsets[chunk, first : first + width].T)
                (result[first : first + width, chunk],) = interpreter.run(values.__getitem__)
        return result.T

    def _for_each(self, output: Node) -> np.ndarray:
        return np.broadcast_to(self.fixed[output][0], self.count)

    @property
    def origin(self) -> np.ndarray:
        return self._for_each(self.stages.outputs.origin)

    @property
    def prior_offset(self) -> np.ndarray:
        return self._for_each(self.stages.outputs.prior_offset)

    @property
    def prior_width(self) -> np.ndarray:
        return self._for_each(self.stages.outputs.prior_width)

    def log_density(self, offsets: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        outputs = self.stages.outputs
        logs = self.compiled(offsets, rows) if self.compiled else None
        if logs is None:
            logs = self._run(outputs.log_density, offsets, rows)
        if not LOG_ZERO < logs.min(initial=0) <= logs.max(initial=0) < np.inf:
            logs[~((logs > LOG_ZERO) & (logs < np.inf))] = -np.inf
        if not outputs.violation.equals(0):
            violation = self._run(outputs.violation, offsets, rows)
            if (violation > 0).any():
                logs = np.where(violation > 0, OUTSIDE * violation.clip(*VIOLATION_RANGE), logs)
        return logs

    def value(self, offsets: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        return self._run(self.stages.outputs.value, offsets, rows)

    def magnitude(self, offsets: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        return self._run(self.stages.outputs.magnitude, offsets, rows)


def merged(staged: Staged) -> tuple[Staged, np.ndarray]:
    """The unique problems of a batch, and the number of each problem among them."""
    count = staged.scalars.shape[1]
    varying = [array for array in (staged.scalars, *staged.arrays) if array.shape[-2] == count]
    table = np.concatenate([array.reshape(-1, count) for array in varying], dtype=float)
    keys = np.ascontiguousarray(table.T).view(f"V{8 * len(table)}")[:, 0]
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return staged.select(first), inverse
