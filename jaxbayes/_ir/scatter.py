"""``x.at[indices].set`` and ``.add`` at constant places, as a "take" from the old and new values.

The transforms of correlation matrices and simplexes are made of these. Left opaque, each would be
compiled again for NumPy's use of the graph.
"""

from typing import Any

import numpy as np
from jax import lax

from jaxbayes._ir import indexing, shapes
from jaxbayes._ir.build import ZERO, broadcast, core, simplify
from jaxbayes._ir.node import FLOAT, Node, const

MOST_ELEMENTS = 256
"""Of the array that is updated. The graph keeps a position for each."""


def scatter(args: list[Node], params: dict[str, Any], add: bool) -> Node | None:
    """None unless the array is small, and its places are constant and distinct."""
    x, indices, updates = args
    small = 0 < x.size <= MOST_ELEMENTS and 0 < updates.size <= MOST_ELEMENTS
    if not small or x.dtype != FLOAT or updates.dtype != FLOAT:
        return None
    if (places := _places(x, indices, updates, params)) is None:
        return None
    if add and core(updates).op == "const":
        amounts = np.broadcast_to(core(updates).value, updates.shape).ravel()
        sums = np.bincount(places + 1, amounts, x.size + 1)[1:]
        return simplify("add", x, const(sums.reshape(x.shape)))
    if places.min() < 0 or len(np.unique(places)) < len(places):
        return None
    source = np.arange(x.size)
    source[places] = x.size + np.arange(len(places))
    kept = broadcast(ZERO, x.shape) if add else x
    table = shapes.concatenate([shapes.reshape(part, (part.size,)) for part in (kept, updates)], 0)
    placed = shapes.take(table, const(source.reshape(x.shape)))
    return simplify("add", x, placed) if add else placed


def _places(x: Node, indices: Node, updates: Node, params: dict[str, Any]) -> np.ndarray | None:
    """The flat place of each update, or -1 if it is dropped: what the matching gather reads."""
    numbers, clips = params["dimension_numbers"], params["mode"] == lax.GatherScatterMode.CLIP
    if numbers.operand_batching_dims or core(indices).op != "const":
        return None
    window, inserted = iter(numbers.update_window_dims), numbers.inserted_window_dims
    matching = {
        "dimension_numbers": lax.GatherDimensionNumbers(*numbers[:3]),
        "slice_sizes": [1 if i in inserted else updates.shape[next(window)] for i in range(x.ndim)],
        "mode": params["mode"] if clips else lax.GatherScatterMode.FILL_OR_DROP,
        "fill_value": -1.0,
    }
    labels = const(np.arange(x.size).reshape(x.shape))
    read = core(indexing.gather(labels, indices, matching, updates.shape))
    if read.op != "const":
        return None
    return np.broadcast_to(read.value, updates.shape).ravel().astype(int)
