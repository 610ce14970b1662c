"""The textbook rule: the density at the middle of each cell of a box, in the model's own units.

A fit keeps only sums along the axes, so its memory does not grow with the nodes. Later questions
run over exactly those nodes again, a piece at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from jaxbayes.density import Density, Family, Function
from jaxbayes.errors import JaxBayesError
from jaxbayes.grid.explicit.cells import CellLaw, NodeLaw, moments
from jaxbayes.grid.laws import AtomLaw, quietly
from jaxbayes.grid.rule import Estimate, Law

_PIECE = 1 << 18
"""Nodes that are evaluated together for a question."""
_MOST_KEPT = 1 << 22
"""A grid of up to this many nodes keeps them once asked. A larger one is resampled for a law."""
_MOST_LISTED = 100_000_000
_NEGLIGIBLE = -745.0
"""A node with a lower log weight has weight 0 in float64."""


class Side(NamedTuple):
    """One axis of a box. The cells of an integer axis have width 1, around the integers."""

    low: float
    high: float
    cells: int

    @property
    def width(self) -> float:
        return (self.high - self.low) / self.cells

    def nodes(self) -> np.ndarray:
        return self.low + self.width * np.arange(0.5, self.cells)


class Product(NamedTuple):
    """Sums of a density over a product grid, in units of exp(`top`)."""

    top: float
    lines: np.ndarray
    """Over the last axis, for each node of the others."""
    along: np.ndarray
    """Over the others, for each node of the last axis."""
    sample: np.ndarray
    """A few heavy lines in full, in units of their own; none if lines are very long."""

    def marginal(self, axis: int) -> np.ndarray:
        """The normalised weights of one axis."""
        others = tuple(i for i in range(self.lines.ndim) if i != axis)
        sums = self.along if axis == self.lines.ndim else self.lines.sum(axis=others)
        return sums / sums.sum()


class ProductDensity(Density, Protocol):
    """A density whose axes are its scalars, and which can sum itself over a product grid."""

    def product_sums(
        self, axes: Sequence[np.ndarray], tick: Callable[[int], object] | None = None
    ) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        """The fields of a `Product`."""


@dataclass(frozen=True, eq=False)
class Midpoint:
    """A `Grid` on the middles of the cells of a box."""

    density: ProductDensity
    box: tuple[Side, ...]
    log_evidence: float
    weights: tuple[np.ndarray, ...]
    """The marginal weights of each axis."""
    mean: np.ndarray
    sd: np.ndarray
    error: float = np.inf

    @staticmethod
    def of(density: ProductDensity, box: Sequence[Side], sums: Product) -> "Midpoint":
        """The rule with these sums, whose error is not yet known."""
        log_evidence = sums.top + math.log(sums.lines.sum()) + sum(math.log(s.width) for s in box)
        weights = tuple(sums.marginal(axis) for axis in range(len(box)))
        mean, sd = np.array([moments(side.nodes(), w) for side, w in zip(box, weights)]).T
        return Midpoint(density, tuple(box), log_evidence, weights, mean, sd)

    @property
    def evaluations(self) -> int:
        return math.prod(side.cells for side in self.box)

    def _pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The nodes of nonzero density, in row-major order, with their log weights."""
        axes, shape = [side.nodes() for side in self.box], [side.cells for side in self.box]
        shift = sum(math.log(side.width) for side in self.box) - self.log_evidence
        for start in range(0, self.evaluations, _PIECE):
            index = np.unravel_index(np.arange(start, min(start + _PIECE, self.evaluations)), shape)
            points = np.array([axis[i] for axis, i in zip(axes, index)])
            logs = self.density.log_density(points) + shift
            possible = logs > -1e100
            yield points[:, possible], logs[possible]

    @cached_property
    def _kept(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(self._pieces())

    def _weighted(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The nodes that hold any mass, with their weights."""
        for points, logs in self._kept if self.evaluations <= _MOST_KEPT else self._pieces():
            if (held := logs > _NEGLIGIBLE).any():
                yield points[:, held], np.exp(logs[held])

    def nodes(self) -> tuple[np.ndarray, np.ndarray]:
        if self.evaluations > _MOST_LISTED:
            raise JaxBayesError(
                f"A grid of {self.evaluations:,} nodes is too large to list. Use expect or sample."
            )
        points, logs = zip(*(self._kept if self.evaluations <= _MOST_KEPT else self._pieces()))
        return np.concatenate(points, axis=1), np.concatenate(logs)

    def _at_levels(self, levels: np.ndarray) -> np.ndarray:
        """The nodes at which the running total of the weights passes these sorted levels."""
        chosen, total, done = np.empty((len(self.box), len(levels))), 0.0, 0
        for points, weights in self._weighted():
            running = total + np.cumsum(weights)
            total, end = running[-1], int(np.searchsorted(levels, running[-1]))
            chosen[:, done:end] = points[:, np.searchsorted(running, levels[done:end])]
            done, last = end, points[:, -1:]
        chosen[:, done:] = last
        return chosen

    @cached_property
    def _bulk(self) -> tuple[np.ndarray, np.ndarray]:
        """The weighted nodes or, if they are too many, an evenly weighted selection of them."""
        if self.evaluations > _MOST_KEPT:
            count = _MOST_KEPT // 4
            return self._at_levels(np.arange(0.5, count) / count), np.full(count, 1 / count)
        points, weights = (np.concatenate(part, axis=-1) for part in zip(*self._weighted()))
        held = weights > 1e-18 / len(weights)
        return points[:, held], weights[held]

    def marginal(self, scalar: int) -> Law:
        side, weights = self.box[scalar], self.weights[scalar]
        known = (float(self.mean[scalar]), float(self.sd[scalar]), self.error)
        if self.density.axes[scalar].kind == "integer":
            return AtomLaw(side.nodes(), weights, lambda: known, self.error)
        return CellLaw(side.low, side.width, weights, known)

    @quietly
    def law(self, function: Function, *, discrete: bool = False) -> Law:
        points, weights = self._bulk
        values = function(points)
        if np.isnan(values).any():
            raise JaxBayesError("The function gives NaN where the posterior has mass.")
        mean, sd = moments(values, weights)
        if self.evaluations > _MOST_KEPT:
            centre = mean
            first, second = self.expect(
                lambda x: (function(x) - centre) ** np.array([[1], [2]])
            ).value
            mean, sd = centre + first, math.sqrt(max(second - first**2, 0))
        if discrete or sd == 0 or all(axis.kind == "integer" for axis in self.density.axes):
            return AtomLaw(values, weights, lambda: (mean, sd, self.error), self.error)
        return NodeLaw(values, weights, (mean, sd, self.error))

    @quietly
    def expect(self, function: Function) -> Estimate:
        """The error adds the difference between alternate nodes, which shows a step in f."""
        totals = np.zeros((3, 1))
        origin, widths = (np.array(x)[:, None] for x in zip(*((s.low, s.width) for s in self.box)))
        smooth = [axis.kind != "integer" for axis in self.density.axes]
        for points, weights in self._weighted():
            values = np.reshape(function(points), (-1, len(weights)))
            signs = 1 - 2 * (np.floor((points - origin) / widths)[smooth].sum(axis=0) % 2)
            totals = totals + np.array(
                [
                    values @ weights,
                    abs(values) @ weights,
                    values @ (signs * weights) * any(smooth),
                ]
            )
        return Estimate(totals[0], self.error * totals[1] + abs(totals[2]))

    def probability(self, event: Function) -> Estimate:
        """A cell that the boundary crosses counts whole or not at all, and so is the error."""
        steps = [s.width * (a.kind != "integer") / 2 for s, a in zip(self.box, self.density.axes)]
        mass, doubt = 0.0, np.zeros(2)
        for points, weights in self._weighted():
            inside = event(points) > 0
            mass += float(weights[inside].sum())
            moves = np.concatenate([np.diag(steps), -np.diag(steps)])
            crossed = np.any(
                [(event(points + move[:, None]) > 0) != inside for move in moves], axis=0
            )
            doubt += weights[crossed & inside].sum(), weights[crossed & ~inside].sum()
        return Estimate(np.array(min(mass, 1.0)), np.array(self.error + doubt.max() / 2))

    @quietly
    def quantiles(
        self, family: Family, count: int, q: np.ndarray, *, rough: bool = True
    ) -> np.ndarray:
        if not rough:
            return np.full((count, len(q)), np.nan)
        points = self._at_levels(np.arange(0.5, 1 << 15) / (1 << 15))
        rows = (family(points[:, None], np.array([i])) for i in range(count))
        return np.array([np.quantile(row, q) for row in rows]).reshape(count, len(q))

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        points = self._at_levels(np.sort(rng.random(n)))[:, rng.permutation(n)]
        for row, side, axis in zip(points, self.box, self.density.axes):
            if axis.kind != "integer":
                row += side.width * (rng.random(n) - 0.5)
        return points
