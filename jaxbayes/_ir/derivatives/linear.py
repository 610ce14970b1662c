"""The node "linear": a sum of constant matrices, each times one flattened argument.

It stands for every rearrangement, look-up, sum and product with data, and for any chain of them.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import itemgetter, matmul
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jaxbayes._ir.build import ZERO, broadcast, combine, core, simplify
from jaxbayes._ir.node import Node, Shape, const, node

DENSE = 0.2
"""BLAS is quicker for a matrix with more than this share of entries."""


def selection(index: np.ndarray, size: int, weights: Any = 1.0) -> csr_array:
    """The matrix that takes these flat elements of an array of that size, with weights."""
    index = np.ravel(index)
    data = np.broadcast_to(np.ravel(weights), index.shape).astype(float)
    return csr_array((data, index, np.arange(len(index) + 1)), (len(index), size), copy=True)


def spread(x: Node, shape: Shape) -> np.ndarray:
    """For each element of an array of that shape, the flat element of x that broadcasts to it."""
    return np.broadcast_to(np.arange(x.size).reshape(x.shape), shape).ravel()


def is_dense(matrix: csr_array) -> bool:
    return min(matrix.shape) > 1 and matrix.nnz > DENSE * math.prod(matrix.shape)


class Matrices:
    """The parameter of a "linear" node."""

    def __init__(self, matrices: Iterable[csr_array]) -> None:
        self.matrices = list(matrices)
        self._forms = list(map(_quickest, self.matrices))
        self.cost = sum(m.nnz * (0.1 if is_dense(m) else 1.0) + m.shape[0] for m in self.matrices)

    def __call__(self, x: Node, *values: np.ndarray) -> np.ndarray:
        products = []
        for form, value in zip(self._forms, values):
            flat = value.reshape(-1, math.prod(value.shape[-2:]))
            products.append(form(flat).reshape(x.shape + value.shape[-2:]))
        return reduce(np.add, products)


def _quickest(matrix: csr_array) -> Callable[[np.ndarray], np.ndarray]:
    """The product with columns. SciPy's takes longer to call than a small one does to compute."""
    counts = np.diff(matrix.indptr)
    if counts.max(initial=0) == 1 and (matrix.data == 1).all():
        if counts.all():
            return itemgetter(matrix.indices)
        return partial(_placed, len(counts), np.flatnonzero(counts), matrix.indices)
    is_full = is_dense(matrix) or matrix.nnz == math.prod(matrix.shape)
    return partial(matmul, matrix.toarray() if is_full else matrix)


def _placed(size: int, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    result = np.zeros((size, values.shape[1]))
    result[rows] = values[columns]
    return result


def linear(terms: Iterable[tuple[Node, csr_array]], shape: Shape) -> Node:
    """The sum of each matrix times its node, in that shape."""
    matrices: dict[Node, csr_array] = {}
    for x, matrix in terms:
        if (inner := core(x)) is not x:
            matrix = matrix @ selection(spread(inner, x.shape), inner.size)
        matrices[inner] = matrices[inner] + matrix if inner in matrices else matrix
    plain, rest = [], {}
    for x, matrix in matrices.items():
        matrix.eliminate_zeros()
        if x.op == "const":
            plain.append(_constant(matrix @ x.value.ravel(), shape))
        elif x.size == len(matrices) == 1:
            plain.append(simplify("mul", _constant(matrix.toarray(), shape), _scalar(x)))
        elif x.shape == shape and (matrix != selection(np.arange(x.size), x.size)).nnz == 0:
            plain.append(x)
        elif matrix.nnz:
            rest[x] = matrix
    if rest:
        plain.append(node("linear", tuple(rest), (Matrices(rest.values()),), shape))
    return broadcast(combine("add", plain, ZERO), shape)


def _scalar(x: Node) -> Node:
    return node("linear", (x,), (_IDENTITY,), ()) if x.shape else x


_IDENTITY = Matrices([selection(np.zeros(1, int), 1)])


def _constant(values: np.ndarray, shape: Shape) -> Node:
    """Equal values are one number, so that what they multiply need not be done for each."""
    same = values.size and (values == values.flat[0]).all()
    return const(values.flat[0] if same else values.reshape(shape))


def gather(x: Node, index: np.ndarray) -> Node:
    """Some flat elements."""
    return linear([(x, selection(index, x.size))], index.shape)


def unbroadcast(x: Node, to: Node) -> Node:
    """The transpose of broadcasting: x summed down to the shape of another node."""
    if x.shape == to.shape:
        return x
    return linear([(x, selection(spread(to, x.shape), to.size).T.tocsr())], to.shape)


def dot_elements(formula: str, a: Node, b: Node) -> list[np.ndarray]:
    """For each product within a "dot", the flat elements of a, of b and of the result."""
    left, right, result = formula.replace("->", ",").split(",")
    lengths = dict(zip(left + right, a.shape + b.shape))
    grids = dict(zip(lengths, np.ix_(*map(np.arange, lengths.values()))))
    flat = (
        reduce(lambda total, c: total * lengths[c] + grids[c], letters, np.zeros((), int))
        for letters in (left, right, result)
    )
    return [np.broadcast_to(index, tuple(lengths.values())) for index in flat]


def joined(parts: list[Node]) -> Node:
    """The flat elements of some nodes, one after another."""
    sizes = [part.size for part in parts]
    total, starts = sum(sizes), np.cumsum([0, *sizes])
    places = (
        selection(start + np.arange(size), total).T.tocsr() for start, size in zip(starts, sizes)
    )
    return linear(zip(parts, places), (total,))
