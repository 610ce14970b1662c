"""Emit a graph as JAX operations, inside a trace."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbayes.kernel.graph import BOOL, Node, walk
from jaxbayes.kernel.ops import ELEMENTWISE, batch_shape, rearrange
from jaxbayes.kernel.special import spread

_CHUNK_TERMS = 1 << 15
"""Rows times points in one step of a row sum: enough to hide the loop, and within the cache."""


def emit(output: Node, leaf: Callable[[Node], Any]) -> Any:
    """The value of a node, given those of its leaves. A table's is its array and its length."""
    values: dict[Node, Any] = {}
    for x in walk([output]):
        args = [values[arg] for arg in x.args]
        if x.op == "const":
            values[x] = x.value[()]
        elif not x.args:
            values[x] = leaf(x)
        elif x.op in ELEMENTWISE:
            rank = max(map(np.ndim, args))
            values[x] = ELEMENTWISE[x.op][1](*(_ranked(arg, rank) for arg in args))
        elif x.op == "rowsum":
            values[x] = _rowsum(x.params[0], *args[0], [_ranked(arg, 2, True) for arg in args[1:]])
        elif x.op == "result":
            values[x] = args[0][x.params[0]]
        elif x.op == "foreign":
            values[x] = x.params[0].traced(*(_ranked(arg, 2, True) for arg in args))
        else:
            values[x] = rearrange(jnp, x, *(_ranked(arg, 2, True) for arg in args))
    return _ranked(values[output], 2, True)


def _ranked(value: Any, rank: int, scalars: bool = False) -> Any:
    """Add leading axes, as lax broadcasts only scalars and arrays of one rank."""
    missing = rank - np.ndim(value)
    if missing <= 0 or (missing == rank and not scalars):
        return value
    return spread(value, (1,) * missing + np.shape(value))


def _rowsum(body: Node, table: Any, length: Any, scalars: list[Any]) -> Any:
    batch = batch_shape([table, *scalars])
    capacity = table.shape[1]
    chunk = min(capacity, max(32, _CHUNK_TERMS // (batch[0] * batch[1])))

    def part(rows: Any) -> Any:
        def leaf(x: Node) -> Any:
            i = x.params[0]
            return lax.index_in_dim(rows, i, 0, False) if x.op == "column" else scalars[i]

        return spread(emit(body, leaf), (chunk, *batch)).sum(axis=0)

    def step(i: Any, total: Any) -> Any:
        return total + part(lax.dynamic_slice_in_dim(table, i * chunk, chunk, 1))

    if chunk == capacity:
        return part(table)
    return lax.fori_loop(0, (length + chunk - 1) // chunk, step, jnp.zeros(batch))


def leaf_reader(points: Any, scalars: Any, arrays: Any) -> Callable[[Node], Any]:
    """Reads a kernel's leaves from its arguments; `points` is indexed by coordinate."""

    def leaf(x: Node) -> Any:
        i = x.params[0]
        if x.op == "point":
            if not x.shape:
                return points[i]
            block = jnp.broadcast_arrays(*(points[j] for j in range(i, i + x.size)))
            return jnp.stack(block).reshape(x.shape + block[0].shape)
        if x.op == "array" and len(x.params) > 1:
            return arrays[i], scalars[x.params[1]].max().astype(int)
        if x.op == "array":
            return arrays[i]
        value = lax.index_in_dim(scalars, i, 0, False)
        return lax.ne(value, 0.0) if x.dtype == BOOL else value

    return leaf
