"""Factorise many sparse positive definite matrices that share one pattern, as L D Lᵀ.

The order is multiple minimum degree: each *level* eliminates a set of variables of low degree, no
two of which are neighbours, so it is a few array operations over the whole batch. Independent
blocks take as many levels as a block has variables, and a chain takes the log of its length. What
is left when it has become dense goes to LAPACK. SciPy's sparse solvers take one matrix at a time,
and give neither a square root nor the variances.

Arrays have the variables or entries first, and the matrices of the batch second.

Liu (1985), "Modification of the minimum-degree algorithm by multiple elimination". Takahashi, Fagan
and Chin (1973), "Formation of a sparse bus impedance matrix and its application to short circuit
study", for the entries of the inverse.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri, dtrtrs
from scipy.sparse import coo_array, csr_array, eye_array

from jaxbayes._numerics.arrays import ragged
from jaxbayes._numerics.floats import EPS

PAIR_COST, EDGE_COST = 5.0, 10.0
"""Nanoseconds for one update of an entry, and for one entry of the factor, in a level."""
FEW = 8
"""So few variables are eliminated in levels, as a call of LAPACK for each matrix costs more."""
MOST_PAIRS = 3e7
"""The updates of all the levels, whose indices then take about a gigabyte."""
ROUNDS = 3
"""Of the choice of an independent set, after which it is nearly maximal."""


def _dense_cost(size: int) -> float:
    return 5.0 * size**2 + size**3 / 25


def _times(matrix: csr_array, x: np.ndarray) -> np.ndarray:
    return (matrix @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])


class _Sum(NamedTuple):
    """Adds up items by their ``targets``, which are distinct and sorted."""

    targets: np.ndarray
    matrix: csr_array | None
    """None if each item is a sum by itself."""

    @staticmethod
    def by(labels: np.ndarray) -> "_Sum":
        targets, index = np.unique(labels, return_inverse=True)
        if len(targets) == (count := len(labels)):
            return _Sum(labels, None)
        return _Sum(targets, csr_array((np.ones(count), (index, np.arange(count)))))

    def subtract(self, total: np.ndarray, items: np.ndarray) -> None:
        if self.matrix is not None:
            items = _times(self.matrix, items)
        total[self.targets] -= items


class _Level:
    """Some pivots, their edges to the variables that remain, and the pairs of each one's edges."""

    def __init__(self, plan: "Elimination", pivots: np.ndarray, edges: csr_array) -> None:
        counts, ends = np.diff(edges.indptr), edges.indices
        self.pivots, self.owner, self.ends = pivots, ragged(counts)[0], ends
        self.starts = pivots[self.owner]
        self.diagonal, self.edges = plan.position(pivots, pivots), plan.position(self.starts, ends)
        self.first, rank = ragged(counts[self.owner])
        self.second = edges.indptr[self.owner[self.first]] + rank
        self.pairs = plan.position(ends[self.first], ends[self.second])
        half = self.first >= self.second
        self.half = self.first[half], self.second[half]
        self.by_entry, self.by_end = _Sum.by(self.pairs[half]), _Sum.by(ends)
        self.by_pivot, self.by_edge = _Sum.by(self.starts), _Sum.by(self.first)


class Elimination:
    """The order for a symmetric pattern, given as distinct entries of one triangle.

    With a ``basis`` B of unit determinant, the matrices are the precisions of u, and all vectors
    and variances are those of x = B u.
    """

    def __init__(
        self, size: int, rows: np.ndarray, columns: np.ndarray, basis: csr_array | None = None
    ) -> None:
        self.size, self.basis, every = size, basis, np.arange(size)
        links = coo_array((np.ones(len(rows)), (rows, columns)), (size, size))
        links = (links if basis is None else links + abs(basis.T @ basis)).tocoo()
        apart = links.row != links.col
        graph = csr_array(
            (links.data[apart] > 0, (links.row[apart], links.col[apart])), links.shape
        )
        self._steps, self.dense = _order(graph + graph.T)
        self.cost = _dense_cost(len(self.dense)) + sum(_cost(edges) for _, edges in self._steps)
        """Roughly the nanoseconds that one matrix takes."""
        self._given = rows, columns, every

    @cached_property
    def _keys(self) -> np.ndarray:
        """Those of the entries of the factor, sorted."""
        every, (i, j) = self._given[2], np.tril_indices(len(self.dense))
        keys = [self._key(every, every), self._key(self.dense[i], self.dense[j])]
        keys += [self._key(p.repeat(np.diff(e.indptr)), e.indices) for p, e in self._steps]
        return np.unique(np.concatenate(keys))

    def _key(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.maximum(rows, columns) * np.int64(self.size) + np.minimum(rows, columns)

    def position(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._keys, self._key(rows, columns))

    @property
    def stored(self) -> int:
        """The entries of one factor."""
        return len(self._keys)

    @cached_property
    def levels(self) -> list[_Level]:
        return [_Level(self, *step) for step in self._steps]

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where the given entries, the diagonal and the dense part lie among those of a factor."""
        rows, columns, every = self._given
        dense = self.position(self.dense[:, None], self.dense)
        return self.position(rows, columns), self.position(every, every), dense

    @cached_property
    def to_variances(self) -> csr_array:
        """The matrix from the inverse, at the entries of a factor, to the variances."""
        basis = eye_array(self.size, format="csr") if self.basis is None else self.basis
        counts = np.diff(basis.indptr)
        first, rank = ragged(counts.repeat(counts))
        row = ragged(counts)[0][first]
        second = basis.indptr[row] + rank
        at = self.position(basis.indices[first], basis.indices[second])
        return csr_array(
            (basis.data[first] * basis.data[second], (row, at)), (self.size, self.stored)
        )

    def factor(self, entries: np.ndarray, damping: np.ndarray | float = 0.0) -> "Cholesky":
        """Each diagonal entry is first raised by ``damping`` (batch,) times its own size."""
        (given, diagonal, dense), count = self.places, entries.shape[1]
        work = np.zeros((self.stored, count))
        work[given] = entries
        work[diagonal] = original = work[diagonal] + damping * np.abs(work[diagonal])
        for level in self.levels:
            edges = work[level.edges]
            work[level.edges] = lower = edges / work[level.diagonal][level.owner]
            level.by_entry.subtract(work, lower[level.half[0]] * edges[level.half[1]])
        # LAPACK is given each transpose, which is in its own order, and works in place.
        pivots, roots = work[diagonal], _batch_first(work, dense)
        for root in roots if len(self.dense) else ():
            if dpotrf(root.T, lower=1, clean=0, overwrite_a=1)[1]:
                root[:] = np.nan
        pivots[self.dense] = np.diagonal(roots, axis1=1, axis2=2).T ** 2
        pivots[~((pivots > 0) & (pivots < np.inf))] = np.nan
        rounding = EPS * (np.abs(original) / pivots).sum(axis=0)
        return Cholesky(self, work, original, pivots, roots, rounding)


def _batch_first(entries: np.ndarray, index: np.ndarray) -> np.ndarray:
    return (
        np.ascontiguousarray(entries.T).take(index, axis=1) if index.size else entries.T[:, index]
    )


def _cost(edges: csr_array) -> float:
    degrees = np.diff(edges.indptr)
    return float(PAIR_COST / 2 * np.square(degrees, dtype=float).sum() + EDGE_COST * degrees.sum())


def _order(graph: csr_array) -> tuple[list[tuple[np.ndarray, csr_array]], np.ndarray]:
    """Each level's pivots with their rows of the graph, and the variables that are left."""
    size = graph.shape[0]
    left, steps, rng, pairs = np.arange(size), [], np.random.default_rng(0), 0.0
    while len(left):
        chosen = _independent(graph, rng)
        edges, kept = graph[chosen], np.flatnonzero(~chosen)
        pairs += np.square(np.diff(edges.indptr), dtype=float).sum()
        saving = _dense_cost(len(left)) - _dense_cost(len(kept))
        if len(left) > FEW and (_cost(edges) > saving or pairs > MOST_PAIRS):
            break
        named = edges.data, left[edges.indices], edges.indptr
        steps.append((left[chosen], csr_array(named, (edges.shape[0], size))))
        edges, left = edges[:, kept], left[kept]
        filled = (graph[kept][:, kept] + edges.T @ edges).tocoo()
        apart = filled.row != filled.col
        graph = csr_array(
            (filled.data[apart], (filled.row[apart], filled.col[apart])), filled.shape
        )
    return steps, left


def _independent(graph: csr_array, rng: np.random.Generator) -> np.ndarray:
    """Variables of low degree, of which no two are neighbours (Luby's method)."""
    degrees = np.diff(graph.indptr)
    rank, row = degrees + rng.random(len(degrees)), ragged(degrees)[0]
    waiting, chosen = degrees <= 1.25 * np.quantile(degrees, 0.25) + 1, np.zeros(len(rank), bool)
    for _ in range(ROUNDS):
        beaten = waiting[graph.indices] & (rank[graph.indices] < rank[row])
        chosen |= waiting & (np.bincount(row, beaten, len(rank)) == 0)
        waiting &= ~chosen & (np.bincount(row, chosen[graph.indices], len(rank)) == 0)
    return chosen


@dataclass(frozen=True, eq=False)
class Cholesky:
    """The factors of a batch of precision matrices. One that is not positive definite gives NaN."""

    plan: Elimination
    lower: np.ndarray  # (stored, batch)
    diagonal: np.ndarray  # (size, batch): that of the matrices themselves
    pivots: np.ndarray  # (size, batch)
    roots: np.ndarray  # (batch, t, t): the dense part's Cholesky factor, in the upper triangle
    rounding: np.ndarray  # (batch,): of the log determinant, by cancellation in the pivots

    @property
    def log_determinant(self) -> np.ndarray:
        return np.log(self.pivots).sum(axis=0)

    def take(self, which: np.ndarray) -> "Cholesky":
        parts = self.lower[:, which], self.diagonal[:, which], self.pivots[:, which]
        return Cholesky(self.plan, *parts, self.roots[which], self.rounding[which])

    def put(self, which: np.ndarray, other: "Cholesky") -> None:
        for name in "lower", "diagonal", "pivots":
            getattr(self, name)[:, which] = getattr(other, name)
        self.roots[which], self.rounding[which] = other.roots, other.rounding

    def _scaled(self, x: np.ndarray, transposed: bool) -> np.ndarray:
        """The part of a solve that is not the levels' unit triangle."""
        result = x / np.sqrt(self.pivots)[..., None]
        if len(at := self.plan.dense):
            sides = np.ascontiguousarray(x[at].transpose(1, 2, 0))
            for root, side in zip(self.roots, sides):
                dtrtrs(root.T, side.T, lower=1, trans=transposed, overwrite_b=1)
            result[at] = sides.transpose(2, 0, 1)
        return result

    def whiten(self, b: np.ndarray) -> np.ndarray:
        """Rᵀ b for vectors (size, batch, m), where the inverse of the matrix is R Rᵀ."""
        b = b if self.plan.basis is None else _times(self.plan.basis.T, b)
        b = b + np.zeros((*self.pivots.shape, 1))
        for level in self.plan.levels:
            level.by_end.subtract(b, self.lower[level.edges, :, None] * b[level.starts])
        return self._scaled(b, False)

    def colour(self, z: np.ndarray) -> np.ndarray:
        """R z, which turns standard normal vectors into draws of that covariance."""
        x = self._scaled(z, True)
        for level in reversed(self.plan.levels):
            level.by_pivot.subtract(x, self.lower[level.edges, :, None] * x[level.ends])
        return x if self.plan.basis is None else _times(self.plan.basis, x)

    def solve(self, b: np.ndarray) -> np.ndarray:
        """For one vector (size, batch) each."""
        return self.colour(self.whiten(b[..., None]))[..., 0]

    def covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """The inverse at the entries of the pattern, and the variances."""
        given, _, dense = self.plan.places
        result = np.zeros(self.lower.shape)
        if len(dense):
            inverses, upper = self.roots.copy(), np.flatnonzero(np.tri(len(dense)).T)
            for inverse in inverses:
                dpotri(inverse.T, lower=1, overwrite_c=1)
            result[dense.flat[upper]] = inverses.reshape(len(inverses), -1).take(upper, axis=1).T
        for level in reversed(self.plan.levels):
            lower = self.lower[level.edges]
            edges, variances = np.zeros(lower.shape), 1 / self.pivots[level.pivots]
            level.by_edge.subtract(edges, lower[level.second] * result[level.pairs])
            places = np.searchsorted(level.pivots, level.by_pivot.targets)
            level.by_pivot._replace(targets=places).subtract(variances, lower * edges)
            result[level.edges], result[level.diagonal] = edges, variances
        return result[given], self.plan.to_variances @ result
