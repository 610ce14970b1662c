"""The self-placed grid of a few parameters: a lattice where that converges, and a tree otherwise.

Every question goes the same way. The lattice is tried first, and must vouch for its own answer. If it
cannot, a tree is grown for that question, from the peaks that the search has already found.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxbayes.density import FLOOR, Density, Family, Function
from jaxbayes.grid import draws, slices, tails
from jaxbayes.grid import tree as trees
from jaxbayes.grid.climb import climb
from jaxbayes.grid.lattice import Lattice, lay
from jaxbayes.grid.laws import (
    AtomLaw,
    CrossingLaw,
    EventLaw,
    IntegerLaw,
    Moments,
    SketchLaw,
    quietly,
)
from jaxbayes.grid.panels import NODES
from jaxbayes.grid.peaks import LIMITS, distinct, even_points, join
from jaxbayes.grid.rule import Estimate, Law
from jaxbayes.grid.search import Found, search
from jaxbayes.grid.strands import Crossings
from jaxbayes.grid.tree import Tree
from jaxbayes.grid.views import Restricted

SKETCH = 2**16
"""Evenly spread draws behind a rough answer, which is then good to about a thousandth of an sd."""
RARE = 1e-4
"""An event less likely than this gets a search of its own, so that it keeps its digits."""


@dataclass(frozen=True)
class Placed:
    """Implements ``Grid``."""

    density: Density
    found: Found
    base: Lattice | Tree
    log_evidence: float
    mean: np.ndarray
    sd: np.ndarray
    error: float
    evaluations: int
    aim: float
    patience: float
    _trees: dict[int, Tree] = field(default_factory=dict, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @quietly
    def nodes(self) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(self.base, Tree):
            return self.base.nodes()
        keep = self.base.logs[0] > FLOOR
        return self.base.points()[:, 0, keep], self.base.logs[0, keep] - self.log_evidence

    @quietly
    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        if isinstance(self.base, Lattice):
            return draws.from_lattice(self.density, self.base, n, rng)
        return draws.from_tree(self.density, self.base, rng.random((len(self.base.axes), n)))

    @cached_property
    def _sketch(self) -> np.ndarray:
        if isinstance(self.base, Lattice):
            return self.draw(SKETCH, np.random.default_rng(0))
        return draws.from_tree(self.density, self.base, even_points(len(self.base.axes), SKETCH))

    @cached_property
    def _probes(self) -> np.ndarray:
        """A few nodes from all over the posterior, tails included."""
        points, log_weights = self.nodes()
        ladder = np.cumsum(np.exp(log_weights / 8))
        return points[:, np.searchsorted(ladder, ladder[-1] * (np.arange(512) + 0.5) / 512)]

    def _grow(self, density: Density, found: Found, function: Function, **options: Any) -> Tree:
        return trees.grow(density, found, function, self.aim, patience=self.patience, **options)

    def _integrate(self, function: Function, second: bool) -> tuple[np.ndarray, np.ndarray, float]:
        """Means, scales and their error, for k quantities."""
        wild = np.array(tails.poles(self.density, self.found.peaks, function))
        tame = (wild[0] == 0)[:, None, None]
        if wild.any():  # integrate only what converges
            second = False

            def finite(points: np.ndarray) -> np.ndarray:
                return np.where(tame.reshape(-1, *[1] * (points.ndim - 1)), function(points), 0)
        else:
            finite = function  # type: ignore[assignment]
        mean, scale, error = self._by_lattice(finite, second) or self._by_tree(finite, second)
        return mean + wild[0], scale + wild[1] + np.abs(wild[0]), error

    def _by_lattice(
        self, function: Function, second: bool
    ) -> tuple[np.ndarray, np.ndarray, float] | None:
        if isinstance(self.base, Lattice):
            options: dict[str, Any] = {"second": second, "noise": self.error, "prune": False}
            for laid in lay(
                self.density, self.base, lambda at, _: function(at), self.aim, **options
            ):
                _, mean, scale, error = laid.measure
                return mean[0], scale[0], float(error[0])
        return None

    def _by_tree(self, function: Function, second: bool) -> tuple[np.ndarray, np.ndarray, float]:
        tree = self._grow(self.density, self.found, function, second=second)
        return tree.mean, tree.scale, max(tree.error, self._disagreement(tree))

    def _disagreement(self, tree: Tree) -> float:
        return abs(tree.log_evidence - self.log_evidence)

    @quietly
    def expect(self, function: Function) -> Estimate:
        mean, scale, error = self._integrate(function, second=False)
        return Estimate(mean, error * scale)

    def _moments(self, function: Function) -> tuple[float, float, float]:
        mean, sd, error = self._integrate(lambda points: function(points)[None], second=True)
        return float(mean[0]), float(sd[0]), error

    @quietly
    def marginal(self, scalar: int) -> Law:
        def function(points: np.ndarray) -> np.ndarray:
            return self.density.values(points)[scalar]

        def moments() -> tuple[float, float, float]:
            return float(self.mean[scalar]), float(self.sd[scalar]), self.error

        for index, axis in enumerate(self.density.axes):
            if axis.scalar == scalar and axis.kind == "integer":
                tree = self._with_outermost(index)
                return IntegerLaw(axis, tree.lines, moments, tree.error)
            if axis.scalar == scalar:
                return self._law(function, moments, [index], False)
        return self._law(function, moments, self._axes_of(function), False)

    @quietly
    def law(self, function: Function, *, discrete: bool = False) -> Law:
        return self._law(
            function, partial(self._moments, function), self._axes_of(function), discrete
        )

    def _axes_of(self, function: Function) -> list[int]:
        """The axes that a function depends on."""
        d, n = self._probes.shape
        trials = np.repeat(self._probes[:, None], d + 1, axis=1)
        trials[range(d), range(d)] = self._probes[:, np.random.default_rng(0).permutation(n)]
        values = function(trials)
        return [k for k in range(d) if not np.array_equal(values[k], values[d], equal_nan=True)]

    def _with_outermost(self, axis: int) -> Tree:
        if isinstance(self.base, Tree) and self.base.order[0] == axis:
            return self.base
        if axis not in self._trees:
            self._trees[axis] = self._grow(self.density, self.found, trees.nothing, outermost=axis)
        return self._trees[axis]

    def _law(self, function: Function, moments: Moments, used: list[int], discrete: bool) -> Law:
        axes = self.density.axes
        if all(axes[each].kind == "integer" for each in used) and (not used or self._enumerated()):
            points, log_weights = self.nodes()
            if used or not discrete:
                return AtomLaw(function(points), np.exp(log_weights), moments, self.error)
        between = partial(self._between, function)
        if discrete:
            points, log_weights = self.nodes()
            rough = AtomLaw(function(points), np.exp(log_weights), moments, 1.0)
            return EventLaw(between, rough, moments, self.aim)
        alone = len(used) == 1 and axes[used[0]].kind != "integer"
        for crossings, error_at in self._lattice_crossings(function):
            levels = np.array([0.025, 0.1, 0.3, 0.5, 0.7, 0.9, 0.975])
            error = max(map(error_at, crossings.ppf(levels))) if error_at else 0.0
            if error <= self.aim:
                ends = self._ends(function, used[0], crossings, True, True) if alone else None
                return CrossingLaw(crossings, moments, error, ends)
        if alone:
            tree = self._with_outermost(used[0])
            crossings = slices.along_outermost(
                tree.lines, partial(self._on_axis, function, used[0])
            )
            open_ends = tree.lines.logs[[0, -1], [0, -1]] > FLOOR
            ends = self._ends(function, used[0], crossings, *open_ends)
            return CrossingLaw(crossings, moments, max(tree.error, self._disagreement(tree)), ends)
        return EventLaw(between, SketchLaw(function(self._sketch), moments), moments, self.aim)

    def _enumerated(self) -> bool:
        """Whether every integer that holds any mass is a node."""
        return isinstance(self.base, Tree) and all(
            np.exp(weights[lines.panels.high - lines.panels.low > NODES]).sum() < self.aim / 100
            for axis, lines, weights in self.base.levels()
            if axis.kind == "integer"
        )

    def _on_axis(self, function: Function, axis: int, u: np.ndarray) -> np.ndarray:
        points = np.multiply.outer(self.found.peaks.point[0], np.ones(u.shape))
        points[axis] = u
        return function(points)

    def _ends(
        self, function: Function, axis: int, crossings: Crossings, *open_: bool
    ) -> np.ndarray:
        """The support of a monotonic function of one axis, or NaN where the strands must tell."""
        limit = LIMITS[self.density.axes[axis].kind]
        ends = self._on_axis(function, axis, np.array([-limit, limit]))
        ends = np.where(np.abs(ends) > tails.HUGE, np.sign(ends) * np.inf, ends)
        way = slice(None, None, -1 if ends[0] > ends[1] else 1)
        outside = ends[way] * [1, -1] <= [crossings.low.min(), -crossings.high.max()]
        return np.where(np.array(open_)[way] & outside & crossings.in_sequence, ends[way], np.nan)

    def _lattice_crossings(
        self, function: Function
    ) -> Iterator[tuple[Crossings, Callable[[float], float] | None]]:
        """Ever finer crossings along lattice lines, each with the error of its CDF at a level."""
        if isinstance(self.base, Tree):
            return

        def family(points: np.ndarray, members: np.ndarray) -> np.ndarray:
            return function(points)

        for laid in slices.aligned(self.density, self.base, family, max(self.aim, self.error)):
            flat, _, strands, along = slices.collapse(laid.lattice, family, laid.rows)
            if flat[0]:
                yield Crossings(strands, along), None
                return
            for lattice in slices.refinements(self.density, laid.lattice):
                crossings = slices.across(lattice, function)
                yield crossings, partial(slices.ripple, lattice, crossings)

    @quietly
    def quantiles(
        self, family: Family, count: int, q: np.ndarray, *, rough: bool = True
    ) -> np.ndarray:
        result = np.full((count, len(q)), np.nan)
        if isinstance(self.base, Lattice):
            copies = self.base._replace(logs=np.empty((1, 0))).take(np.zeros(count, int))
            result = slices.quantiles(self.density, copies, family, q, max(self.aim, self.error))
        for each in np.flatnonzero(np.isnan(result).any(axis=1) & rough):

            def function(points: np.ndarray, each: np.intp = each) -> np.ndarray:
                flat = points.reshape(len(points), 1, -1)
                return family(flat, np.array([each])).reshape(points.shape[1:])

            crossings = next(self._lattice_crossings(function), (None,))[0]
            result[each] = crossings.ppf(q) if crossings else np.quantile(function(self._sketch), q)
        return result

    def _between(self, function: Function, low: float, high: float) -> Estimate:
        def margin(points: np.ndarray) -> np.ndarray:
            values = function(points)
            above, below = (values - low if low > -np.inf else np.inf), high - values
            return np.fmin(above, np.where(below == 0, 1e-300, below))

        return self._restricted(margin)

    @quietly
    def probability(self, event: Function) -> Estimate:
        used = self._axes_of(event)
        if (
            used
            and all(self.density.axes[each].kind == "integer" for each in used)
            and self._enumerated()
        ):
            points, log_weights = self.nodes()
            mass = np.exp(log_weights[event(points) > 0]).sum()
            if mass > RARE:
                return Estimate(np.minimum(mass, 1), np.float64(self.error))
        for crossings, error_at in self._lattice_crossings(event):
            mass, error = 1 - crossings.cdf(np.zeros(1))[0], error_at(0.0) if error_at else 0.0
            if mass < RARE:
                break
            if error <= self.aim * min(1, 30 * mass):
                return Estimate(mass, np.float64(max(error, self.error * mass)))
        return self._restricted(event)

    @quietly
    def _restricted(self, margin: Function) -> Estimate:
        """The mass of an event, as the evidence of the posterior that is cut down to it."""
        density, found = Restricted(self.density, margin), self.found
        points, log_weights = self._bulk
        if np.exp(log_weights[margin(points) > 0]).sum() < 10 * RARE:
            own = search(density, np.zeros(1, int))
            peaks = distinct(join([own.peaks, climb(density, *found.peaks[:3])]), 32)
            if peaks.height[0] < FLOOR:
                return Estimate(np.float64(0), np.float64(0))
            found = Found(peaks, own.reach)
        tree = self._grow(density, found, trees.nothing)
        mass = np.minimum(np.exp(tree.log_evidence - self.log_evidence), 1)
        return Estimate(mass, mass * max(tree.error, self.error) if mass else mass)

    @cached_property
    def _bulk(self) -> tuple[np.ndarray, np.ndarray]:
        points, log_weights = self.nodes()
        keep = log_weights > -20
        return points[:, keep], log_weights[keep]
