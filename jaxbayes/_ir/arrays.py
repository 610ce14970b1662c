"""The operations that are not elementwise, each written once for NumPy and for JAX.

Each takes `xp`, which is numpy or jax.numpy, then the node, then the values of its arguments.

A value has its node's shape followed by two batch axes, problems and points, either of which may
have length 1. With the batch last, scalars broadcast against rows as they stand, an axis number
means the same as in the node, and whatever depends on one batch axis is computed once along the
other.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import lax

if TYPE_CHECKING:
    from jaxbayes._ir.node import Node

_LONG_SUM = 4096
"""Adding this many terms one after another can lose 1e-12 of a sum, so more are added pairwise."""


def batch_shape(values: Any) -> tuple[int, ...]:
    """The two batch axes of values that are used together."""
    return np.broadcast_shapes(*(value.shape[-2:] for value in values))


def broadcast(xp: Any, x: "Node", a: Any) -> Any:
    return xp.broadcast_to(a, x.shape + a.shape[-2:])


def reshape(xp: Any, x: "Node", a: Any) -> Any:
    return a.reshape(x.shape + a.shape[-2:])


def transpose(xp: Any, x: "Node", a: Any) -> Any:
    return a.transpose(*x.params, x.ndim, x.ndim + 1)


def index(xp: Any, x: "Node", a: Any) -> Any:
    axis, at = x.params
    return a[(slice(None),) * axis + (at,)]


def cut(xp: Any, x: "Node", a: Any) -> Any:
    axis, *ends = x.params
    return a[(slice(None),) * axis + (slice(*ends),)]


def concatenate(xp: Any, x: "Node", *parts: Any) -> Any:
    batch = batch_shape(parts)
    return xp.concatenate([xp.broadcast_to(a, a.shape[:-2] + batch) for a in parts], *x.params)


def take(xp: Any, x: "Node", table: Any, positions: Any) -> Any:
    """Positions are clamped to the ends of the table, and NaN counts as 0."""
    inside = xp.where(positions > 0, xp.minimum(positions, len(table) - 1), 0).astype(int)
    if positions.shape[-2:] == (1, 1):
        return table[inside[..., 0, 0]]
    taken = xp.take_along_axis(table, inside.reshape(-1, *positions.shape[-2:]), axis=0)
    return taken.reshape(x.shape + taken.shape[-2:])


def over_axes(method: str) -> Callable[..., Any]:
    """A reduction by an array method, such as "max"."""
    return lambda xp, x, a: getattr(a, method)(axis=x.params)


def along_axis(method: str) -> Callable[..., Any]:
    """An array method of one axis, such as "cumsum" or "argmax"."""
    return lambda xp, x, a: getattr(a, method)(axis=x.params[0]).astype(x.dtype)


def total(xp: Any, x: "Node", a: Any) -> Any:
    if xp is np and x.size == 1 and math.prod(a.shape[:-2]) > _LONG_SUM:
        # NumPy sums pairwise only along a contiguous axis.
        flat = np.ascontiguousarray(a.reshape(-1, math.prod(a.shape[-2:])).T)
        return flat.sum(axis=1).reshape(x.shape + a.shape[-2:])
    return a.sum(axis=x.params)


def search(xp: Any, x: "Node", table: Any, value: Any) -> Any:
    """How many elements of a sorted table are below a value, by bisection."""
    (inclusive,) = x.params

    def halve(i: Any, count: Any) -> Any:
        more = count + (1 << (bits - 1 - i))
        last = xp.take_along_axis(table, xp.minimum(more, len(table))[None] - 1, axis=0)[0]
        below = last <= value if inclusive else last < value
        return xp.where((more <= len(table)) & below, more, count)

    bits, start = len(table).bit_length(), xp.zeros(batch_shape((table, value)), int)
    if xp is np:
        return reduce(lambda count, i: halve(i, count), range(bits), start).astype(float)
    return lax.fori_loop(0, bits, halve, start).astype(float)


def dot(xp: Any, x: "Node", a: Any, b: Any) -> Any:
    """An einsum from which batch axes of length 1 are left out, so that it is one matmul."""
    left, right, result = x.params[0].replace("->", ",").split(",")
    of_a, of_b = ("".join(c for c, n in zip("YZ", v.shape[-2:]) if n > 1) for v in (a, b))
    formula = f"{left}{of_a},{right}{of_b}->{result}{''.join(sorted({*of_a, *of_b}))}"
    squeezed = (v.reshape(v.shape[:-2] + tuple(n for n in v.shape[-2:] if n > 1)) for v in (a, b))
    product = xp.einsum(formula, *squeezed, optimize=True)
    return product.reshape(product.shape[: len(result)] + batch_shape((a, b)))
