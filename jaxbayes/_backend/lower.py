"""Emit a graph as JAX operations, inside a trace.

A row sum is a loop that adds a few rows at a time into one accumulator for each point. Its body is
then one elementwise pass, which XLA vectorises, and its length is a run-time value. An accelerator
would have to ask the host at each step whether to go on, so there it runs over the padding too.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes._ir import special
from jaxbayes._ir.arrays import batch_shape
from jaxbayes._ir.evaluate import Interpreter, coordinates
from jaxbayes._ir.node import BOOL, FLOAT, Node, walk
from jaxbayes._ir.ops import ELEMENTWISE
from jaxbayes._ir.special import broadcast_to, where

_STEP_TERMS = 2048
"""Rows times points in one step of a row sum: enough to hide the loop, and within the cache."""
_SEPARATED_TERMS = 16 * _STEP_TERMS
"""A step with `separate` is quicker and has more overhead, so it is made longer."""
_ACCELERATOR_TERMS = 1 << 25
"""On an accelerator each step is a launch, and is reduced at once so that it is never stored."""
_MAX_STEPS = 1 << 17
"""A longer table is spread over more accumulators, which keeps their rounding small."""
_SAFE_EXPONENT = 350.0
"""Two exponentials of no more than this have a product that neither overflows nor underflows."""
_SUM_DEPTH = 16
"""A sum that is nested deeper is not separated, which bounds the time of a trace."""
_LONG_RUN = 7
"""So many operations, as in a linear predictor of four terms, cost more to repeat than to store."""

Values = dict[Node, Any]


class Emitter:
    """Emits a kernel, reading its leaves from arguments; `points` is indexed by coordinate.

    With `vectorised`, functions are the polynomials of `special`, as they always are in a row
    sum. With `separate`, exp(a + b) becomes exp(a) exp(b) where a and b lie along different batch
    axes, so that a product grid has no exponential in its inner loop. `unsafe` then says whether
    that overflowed anywhere, in which case the result must not be used.
    """

    def __init__(
        self,
        points: Any,
        scalars: Any,
        arrays: Any,
        vectorised: bool,
        on_host: bool = True,
        separate: bool = False,
    ) -> None:
        self._points, self._scalars, self._arrays = points, scalars, arrays
        self._vectorised, self._on_host, self._separate = vectorised, on_host, separate
        self.unsafe: Any = False

    def __call__(self, output: Node) -> Any:
        return self._emit([output], self._leaf, self._vectorised, False, {})[0]

    def _leaf(self, x: Node) -> Any:
        i = x.params[0]
        if x.op == "point":
            if not x.shape:
                return self._points[i]
            if not isinstance(self._points, list):
                return coordinates(x, self._points)
            block = jnp.broadcast_arrays(*self._points[i : i + x.size])
            return jnp.stack(block).reshape(x.shape + block[0].shape)
        if x.op == "array":
            return self._arrays[i]
        value = lax.index_in_dim(self._scalars, i, 0, False)
        return lax.ne(value, 0.0) if x.dtype == BOOL else value

    def _emit(
        self,
        outputs: Sequence[Node],
        leaf: Callable[[Node], Any],
        vectorised: bool,
        separate: bool,
        divisors: Values,
    ) -> list[Any]:
        seen: Values = {}

        def apply(x: Node, *args: Any) -> Any:
            if separate:
                seen.update(zip(x.args, args))
                if (apart := _separated(x, seen)) is not None:
                    return apart
            if x.op in ELEMENTWISE:
                value = ((vectorised and x.spec.vectorised) or x.spec.jax)(*_aligned(args))
                return lax.div(value, divisors[x]) if x in divisors else value
            if x.op == "rowsum":
                length = self._scalars[x.args[0].params[1]].max().astype(int)
                totals = self._rowsum(x.params, length, *map(_batched, args))
                return jnp.stack(totals) if x.shape else totals[0]
            return x.spec.jax(x, *map(_batched, args))

        # A scalar constant gets no batch axes until it needs them, which spares JAX a broadcast.
        interpreter = Interpreter(outputs, lambda x: partial(apply, x), lambda value: value[()])
        return list(map(_batched, interpreter.run(leaf)))

    def _rowsum(self, bodies: Sequence[Node], length: Any, table: Any, *scalars: Any) -> list[Any]:
        batch, capacity = batch_shape([table, *scalars]), table.shape[1]
        terms = _SEPARATED_TERMS if self._separate else _STEP_TERMS
        terms = terms if self._on_host else _ACCELERATOR_TERMS
        rows = max(terms // (batch[0] * batch[1]), capacity // _MAX_STEPS, 1)
        rows = min(1 << (rows.bit_length() - 1), capacity & -capacity)
        # An overflow is marked by NaN, which a comparison would swallow.
        separate = self._separate and not any(
            x.dtype == BOOL and x.args and x.op not in ("eq", "not") for x in walk(bodies)
        )
        # XLA repeats arithmetic for each use, but stores a quotient. It cannot see that this is 1.
        shared = _shared_arithmetic(bodies) if self._on_host and not separate else []
        ones = dict.fromkeys(shared, lax.min(length + 1.0, 1.0)) if shared else {}

        def step(i: Any, totals: list[Any]) -> list[Any]:
            part = lax.dynamic_slice_in_dim(table, i * rows, rows, 1, allow_negative_indices=False)

            def leaf(x: Node) -> Any:
                at = x.params[0]
                return lax.index_in_dim(part, at, 0, False) if x.op == "column" else scalars[at]

            return [
                lax.add(*_aligned([total, terms if self._on_host else terms.sum(axis=0)]))
                for total, terms in zip(totals, self._emit(bodies, leaf, True, separate, ones))
            ]

        steps = lax.div(length + (rows - 1), rows) if self._on_host else capacity // rows
        zeros = lax.full((rows if self._on_host else 1, *batch), 0.0, float)
        totals = [x.sum(axis=0) for x in lax.fori_loop(0, steps, step, [zeros] * len(bodies))]
        for total in totals if separate else ():
            self.unsafe |= jnp.isnan(total.sum())
        return totals


def _shared_arithmetic(bodies: Sequence[Node]) -> list[Node]:
    """The results of long runs of cheap operations that have several uses."""
    nodes, shared, runs = walk(bodies), [], dict[Node, set[Node]]()
    uses = Counter(arg for x in nodes for arg in set(x.args))
    for x in nodes:
        is_cheap = x.args and x.spec.cost < ELEMENTWISE["div"].cost
        runs[x] = {x}.union(*(runs[arg] for arg in x.args)) if is_cheap else set()
        if len(runs[x]) >= _LONG_RUN and uses[x] > 1 and x.dtype == FLOAT:
            shared.append(x)
            runs[x] = set()
    return shared


def _batched(value: Any) -> Any:
    return value if isinstance(value, list) or np.ndim(value) else broadcast_to(value, (1, 1))


def _aligned(values: Sequence[Any]) -> list[Any]:
    """Add leading axes, as lax broadcasts only scalars and arrays of one rank."""
    rank = max(map(np.ndim, values))
    return [
        broadcast_to(v, (1,) * (rank - v.ndim) + v.shape) if 0 < np.ndim(v) < rank else v
        for v in values
    ]


def _spans(value: Any) -> tuple[bool, bool]:
    """Whether a value varies along each batch axis."""
    outer, inner = np.shape(value)[-2:] or (1, 1)
    return outer > 1, inner > 1


def _sides(x: Node, values: Values, depth: int = _SUM_DEPTH) -> list[Any] | None:
    """x as the sum of two parts that each lie along one batch axis, if it is such a sum."""
    outer, inner = _spans(values[x])
    if not (outer and inner):
        return [0.0, values[x]] if inner else [values[x], 0.0]
    if depth == 0 or x.op not in ("add", "sub", "neg", "mul"):
        return None
    parts = [_sides(arg, values, depth - 1) for arg in x.args]
    if x.op == "mul":
        factors = [i for i, arg in enumerate(x.args) if not any(_spans(values[arg]))]
        if not factors:
            return None
        parts[factors[0]] = [values[x.args[factors[0]]]] * 2
    if None in parts:
        return None
    return [x.spec.jax(*_aligned(side)) for side in zip(*parts)]


def _separated(x: Node, values: Values) -> Any:
    """The value of x through exp(a) exp(b), NaN where that may overflow, or None if it has none."""
    if x.op not in ("exp", "softplus_tail") or not all(_spans(values[x.args[0]])):
        return None
    sides = _sides(x.args[0], values)
    if sides is None:
        return None
    guarded = [where(lax.lt(lax.abs(side), _SAFE_EXPONENT), side, np.nan) for side in sides]
    up = lax.mul(*_aligned([lax.exp(side) for side in guarded]))
    if x.op == "exp":
        return up
    down = lax.mul(*_aligned([lax.exp(lax.neg(side)) for side in guarded]))
    return special.log1p_unit(lax.select(lax.lt(up, down), up, down))
