"""The grid of a hierarchical model. Its points are whole: the shared parameters and every effect.

A question about the shared parameters alone is read off their lattice, or passed to their ordinary
grid where that cannot vouch for it. Any other is a mixture over the shared points of the lines of
the groups that it concerns.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxbayes.density import FLOOR, Family, Function
from jaxbayes.errors import AccuracyError
from jaxbayes.grid import draws, tails
from jaxbayes.grid.grouped import conditionals
from jaxbayes.grid.grouped.cells import CellLaw, Cells, along
from jaxbayes.grid.grouped.clouds import Cloud
from jaxbayes.grid.grouped.collapsed import Collapsed
from jaxbayes.grid.grouped.fit import Rule, Solution, affordable
from jaxbayes.grid.grouped.joint import NONE, Joint
from jaxbayes.grid.grouped.means import Means
from jaxbayes.grid.grouped.mixtures import Mixture, _sampled
from jaxbayes.grid.integrals import RARE
from jaxbayes.grid.laws import AtomLaw, DeferredLaw, Moments, quietly
from jaxbayes.grid.peaks import LIMITS
from jaxbayes.grid.rule import Estimate, Grid, Law
from jaxbayes.groups import Split

SKETCH_ELEMENTS = 1 << 19
"""Points times groups in `Grouped.nodes`."""
LINES_AT_ONCE = 1 << 13
"""Of the groups whose quantiles are found together."""
AT_A_TURN = 6
"""How much finer the nodes are for a function that turns or jumps along its lines."""
_NO_GROUPS = np.zeros(0, int)


@dataclass(frozen=True, eq=False)
class Grouped:
    """Implements ``Grid``."""

    solution: Solution
    aim: float
    rule: Rule
    evaluations: int

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def log_evidence(self) -> float:
        return self.solution.fine.log_evidence

    @property
    def error(self) -> float:
        return self.solution.fine.error

    @property
    def cloud(self) -> Cloud:
        """The rule for the shared parameters."""
        return self.solution.fine.cloud

    @property
    def split(self) -> Split:
        return self.solution.density.split

    @quietly
    def with_groups(self, split: Split) -> "Grouped":
        """The same shared rule, for a split that has further groups without rows."""
        density, rung = Collapsed(split), self.solution.fine
        density.settle(self.cloud.points[:, self.cloud.log_weights.argmax()], self.aim)
        known, unknown = len(split.scalars[0]), np.full(len(density.weights), np.nan)
        mean, sd = (np.append(each[:known], unknown) for each in (rung.mean, rung.sd))
        fine = rung._replace(mean=mean, sd=sd)
        return replace(self, solution=self.solution._replace(density=density, fine=fine))

    @cached_property
    def joint(self) -> Joint:
        return Joint(self.solution.density, self.cloud)

    @cached_property
    def _rows(self) -> np.ndarray:
        """Where each scalar is among the shared ones followed by the groups."""
        return np.argsort(np.concatenate(self.split.scalars))

    def _by_scalar(self, values: np.ndarray) -> np.ndarray:
        """From an array over the shared scalars and the distinct groups."""
        split = self.split
        shared = len(split.scalars[0])
        return values[np.append(np.arange(shared), shared + split.kinds)[self._rows]]

    @cached_property
    def mean(self) -> np.ndarray:
        return self._by_scalar(self.solution.fine.mean)

    @cached_property
    def sd(self) -> np.ndarray:
        return self._by_scalar(self.solution.fine.sd)

    # Points.

    def nodes(self) -> tuple[np.ndarray, np.ndarray]:
        """Shared nodes, each with a draw of the effects. They are a sketch, and no rule to sum over."""
        return self._sketch

    @cached_property
    @quietly
    def _sketch(self) -> tuple[np.ndarray, np.ndarray]:
        count = len(self.split.kinds)
        size = int(np.clip(SKETCH_ELEMENTS // count, 64, 4096))
        kept, weights = _sampled(self.cloud.weights, size // 2, self.aim, 0)
        repeats = np.maximum(weights * size / 2, 1).astype(int)
        point = np.arange(len(kept)).repeat(repeats)
        points = self._with_effects(self.cloud.points[:, kept], point, np.random.default_rng(0))
        return points, np.log(weights / repeats / weights.sum())[point]

    def _with_effects(
        self, shared: np.ndarray, point: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        density = self.solution.density
        uniforms = rng.random((len(density.split.kinds), len(point)))
        effects = conditionals.quantiles(density, shared, point, density.split.kinds, uniforms)
        return self.joint.whole(shared[:, point], effects)

    @quietly
    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        density, lattices = self.solution.density, self.cloud.lattices
        if not density.axes:
            return self._with_effects(self.cloud.points, np.zeros(n, int), rng)
        if self.solution.ordinary:
            shared = self.solution.ordinary.draw(n, rng)
        else:
            masses = np.array([np.exp(each.logs).sum() for each in lattices])
            counts = rng.multinomial(n, masses / masses.sum())
            parts = [draws.from_lattice(density, each, k, rng) for each, k in zip(lattices, counts)]
            shared = rng.permutation(np.hstack(parts), axis=1)
        return self._with_effects(shared, np.arange(n), rng)

    # The shared parameters' own grid.

    @cached_property
    def _ordinary(self) -> Grid | None:
        density, found, *_, grid = self.solution
        if grid or not found or not affordable(density):
            return grid
        try:
            return self.rule(density, found)
        except AccuracyError:
            return None

    def _of_shared(self, function: Function) -> Function:
        def shared(points: np.ndarray) -> np.ndarray:
            flat = points.reshape(len(points), -1, 1)
            values = self.joint(function, flat, _NO_GROUPS, np.empty((0, *flat.shape[1:])))
            return values.reshape(*values.shape[:-2], *points.shape[1:])

        return shared

    # Means.

    @cached_property
    def _means(self) -> Means:
        return Means(self.joint, self.solution.coarse, self.aim)

    @quietly
    def expect(self, function: Function) -> Estimate:
        shared = self.joint.owners(function) == NONE
        if self.solution.ordinary and shared.all():
            return self.solution.ordinary.expect(self._of_shared(function))
        mean, size, error = self._means(function)
        again = np.flatnonzero(shared & ~(error <= 3 * max(self.aim, self.error) * size))
        if len(again) and self._ordinary:
            mean[again], error[again] = self._ordinary.expect(
                self._of_shared(lambda at: function(at)[again])
            )
        return Estimate(mean, error)

    @quietly
    def covariance(self) -> np.ndarray:
        """Different groups vary together only through their means at each shared point."""
        density, cloud = self.solution.density, self.cloud.heavy(self.aim / 1e4)
        effects = [sweep.lines.mean for _, sweep in density.sweeps(cloud.points, moments=True)]
        shared = density.values(cloud.points) if density.axes else cloud.points
        moved = self._by_scalar(np.vstack([shared, np.hstack(effects)])) - self.mean[:, None]
        covariance = (moved * cloud.weights) @ moved.T
        np.fill_diagonal(covariance, self.sd**2)
        return covariance

    def _moments(self, function: Function) -> tuple[float, float, float]:
        points, log_weights = self.nodes()
        values = np.nan_to_num(function(points))
        order = np.argsort(values)
        marks = np.searchsorted(np.cumsum(np.exp(log_weights[order]))[:-1], [0.02, 0.5, 0.98])
        low, centre, high = values[order[marks]]
        unit = (high - low) / 4 or np.ptp(values) or abs(centre) or 1.0

        def powers(at: np.ndarray) -> np.ndarray:
            z = (function(at) - centre) / unit
            return np.stack([z, z * z])

        (first, second), errors = self.expect(powers)
        sd = np.sqrt(max(second - first * first, 0)) if np.isfinite(second) else second
        scale = sd if 1e-3 < sd < np.inf else 1.0
        errors = np.where(np.isfinite([first, second]), errors / [scale, 2 * scale**2], 0)
        return centre + unit * first, unit * sd, max(float(errors.max()), self.error)

    # Laws.

    @quietly
    def marginal(self, scalar: int) -> Law:
        split, row = self.split, int(self._rows[scalar])
        group = row - len(split.scalars[0])
        if group < 0 and self.solution.ordinary:
            return self.solution.ordinary.marginal(row)

        def moments() -> tuple[float, float, float]:
            return float(self.mean[scalar]), float(self.sd[scalar]), self.error

        if group < 0:

            def function(points: np.ndarray) -> np.ndarray:
                return split.shared.values(points[split.axes[0]])[row]

            own = [i for i, axis in enumerate(split.shared.axes) if axis.scalar == row]
            ends = self._shared_ends(own[0], row) if own else None
            return self._law(
                Mixture(self.joint, function, _NO_GROUPS, self.aim), moments, False, ends
            )
        block, member = self.solution.density.locate(split.kinds[group])

        def effect(points: np.ndarray) -> np.ndarray:
            """A line is at one shared point throughout."""
            sheaf = block.sheaf(points[split.axes[0], :, 0], np.full(points.shape[1], member))
            return sheaf.value(points[split.axes[1][group]] - sheaf.frame[0, :, None])

        mixture = Mixture(self.joint, effect, np.array([group]), self.aim)
        sheaf = block.sheaf(self.cloud.points, np.full(len(self.cloud.log_weights), member))
        far = np.tile([-1.0, 1.0], (len(self.cloud.log_weights), 1))
        values, logs = (
            sheaf.value(far * LIMITS[block.axis.kind]),
            sheaf.log_density(far * 1e3 * sheaf.frame[2, :, None]),
        )
        ends = _ends(np.array([values[:, 0].min(), values[:, 1].max()]), logs.max(axis=0))
        return self._law(mixture, moments, block.axis.kind == "integer", ends)

    def _shared_ends(self, axis: int, row: int) -> np.ndarray:
        shared = self.split.shared
        points = self.cloud.points[:, [self.cloud.log_weights.argmax()] * 2]
        points[axis] = np.array([-1, 1]) * LIMITS[shared.axes[axis].kind]
        return _ends(shared.values(points)[row], np.zeros(2))

    @quietly
    def law(self, function: Function, *, discrete: bool = False) -> Law:
        groups = self.joint.used(function)
        if not len(groups) and (self.solution.ordinary or (discrete and self._ordinary)):
            return self._ordinary.law(self._of_shared(function), discrete=discrete)  # type: ignore[union-attr]
        whole = len(groups) and self.joint.whole_numbers(groups)
        mixture = Mixture(self.joint, function, groups, self.aim)
        discrete = discrete or bool(whole and not self.joint.moves_with_shared(function))
        return self._law(mixture, lambda: self._moments(function), discrete, None)

    def _cells(self, mixture: Mixture) -> tuple[Cells, float, int]:
        cells, error = mixture.cells(self.cloud, 0)
        if cells.turns < self.aim or len(mixture.groups) > 2:
            return cells, error, 1
        return *mixture.cells(self.cloud, 0, AT_A_TURN), AT_A_TURN // 2

    def _law(
        self, mixture: Mixture, moments: Moments, discrete: bool, ends: np.ndarray | None
    ) -> Law:
        if discrete:
            return self._atoms(mixture, moments)

        def build() -> Law:
            cells, error, fine = self._cells(mixture)
            law = CellLaw(
                cells,
                lambda: mixture.cells(self.solution.coarse, 1, fine)[0],
                moments,
                max(error, self.error, 1e-9),
                ends,
            )
            shared = not len(mixture.groups) and self.cloud.lattices
            if shared and law.shortfall > 3 * max(self.aim, self.error) and self._ordinary:
                return self._ordinary.law(self._of_shared(mixture.function))
            return law

        return DeferredLaw(quietly(build), moments)

    def _atoms(self, mixture: Mixture, moments: Moments) -> Law:
        smooth = len(mixture.groups) and self.joint.whole_numbers(mixture.groups)
        laws = []
        for seed, (cloud, fine) in enumerate(
            [(self.cloud, 4 * AT_A_TURN), (self.solution.coarse, 3 * AT_A_TURN)]
        ):
            if not smooth or self.joint.moves_with_shared(mixture.function):
                cloud = cloud.heavy(self.aim / 100)
                rough = mixture.sketch(cloud)[0] if len(mixture.groups) else cloud.points[0]
                cloud = (
                    cloud.finer(rough, 4, self.aim / 100)
                    if len(cloud.log_weights) < 5000
                    else cloud
                )
            pairs = [
                (batch[0].ravel(), weights.ravel())
                for batch, weights in mixture.batches(cloud, 1 if smooth else fine, seed)
            ]
            laws.append(AtomLaw(*(np.concatenate(each) for each in zip(*pairs)), moments, 0.0))
        law, other = laws
        error = max(self.error, float(np.abs(law.cdf(law.values) - other.cdf(law.values)).max()))
        mean = law.weights @ law.values
        sd = np.sqrt(law.weights @ (law.values - mean) ** 2)
        return AtomLaw(
            law.values, law.weights, moments if smooth else lambda: (mean, sd, error), error
        )

    @quietly
    def probability(self, event: Function) -> Estimate:
        groups = self.joint.used(event)
        if not len(groups) and self.solution.ordinary:
            return self.solution.ordinary.probability(self._of_shared(event))
        # The CDF of minus the margin keeps the digits of a small probability.
        mixture = Mixture(self.joint, lambda at: -event(at), groups, self.aim)
        level = np.array([-1e-305])
        error, fine = np.inf, 1
        for fine in (1, AT_A_TURN):
            cells, known = mixture.cells(self.cloud, 0, fine)
            mass = cells.cdf(level)[0]
            other = mixture.cells(self.solution.coarse, 1, max(fine // 2, 1))[0].cdf(level)[0]
            error = max(abs(mass - other), known, self.error * mass)
            if len(groups) > 2 or (error < self.aim and cells.turns < self.aim):
                break
        if not len(groups) and (error > 3 * self.aim or mass < RARE) and self._ordinary:
            return self._ordinary.probability(self._of_shared(event))
        return Estimate(mass, np.float64(error))

    @quietly
    def quantiles(
        self, family: Family, count: int, q: np.ndarray, *, rough: bool = True
    ) -> np.ndarray:
        result = np.empty((count, len(q)))
        for member in range(count):

            def function(points: np.ndarray, member: int = member) -> np.ndarray:
                flat = points.reshape(len(points), 1, -1)
                return family(flat, np.array([member])).reshape(points.shape[1:])

            groups = self.joint.used(function)
            if len(groups) or self.cloud.lattices:
                cells = self._cells(Mixture(self.joint, function, groups, self.aim))[0]
                result[member] = [cells.ppf(level, self.aim)[0] for level in q]
            else:
                result[member] = self.law(function).ppf(q)
        return result

    @quietly
    def scalar_quantiles(self, q: np.ndarray) -> np.ndarray:
        """Quantiles (scalars, len(q)) of every parameter, at a cost that is linear in the groups."""
        density, split = self.solution.density, self.split
        first = np.unique(split.kinds, return_index=True)[1]
        scalars = np.append(split.scalars[0], split.scalars[1][first])
        result = np.full((len(scalars), len(q)), np.nan)
        cloud, effects = self.solution.coarse.heavy(self.aim / 100), result[len(split.scalars[0]) :]
        count = len(cloud.log_weights)
        for block, start in zip(split.blocks, density.starts):
            step = max(1, LINES_AT_ONCE // count)
            for some in np.split(start + np.arange(block.count), range(step, block.count, step)):
                if 0 < q.min() <= q.max() < 1:
                    effects[some] = self._together(cloud, some, q)
        for row in np.flatnonzero(np.isnan(result).any(axis=1)):
            result[row] = self.marginal(scalars[row]).ppf(q)
        return self._by_scalar(result)

    def _together(self, cloud: Cloud, kinds: np.ndarray, q: np.ndarray) -> np.ndarray:
        """The quantiles of some distinct groups, with NaN for those that need a finer cloud."""
        count = len(cloud.log_weights)
        runs = conditionals.runs(self.solution.density, cloud, kinds, 3 * self.aim, moments=False)
        weights = np.tile(cloud.weights, len(kinds))[:, None]
        parts = [
            along(r.line // count, r.values, r.density * weights[r.line], r.fractions) for r in runs
        ]
        cells = Cells(parts, len(kinds))
        found = np.column_stack([cells.ppf(level, self.aim) for level in q])
        if runs[0].fractions is None:
            return np.floor(found + 0.5)
        mean = sum(np.bincount(r.line, np.vecdot(r.weights, r.values), weights.size) for r in runs)
        size = sum(
            np.bincount(
                r.line, np.vecdot(r.weights, np.abs(r.values - mean[r.line, None])), weights.size
            )  # type: ignore[index]
            for r in runs
        )
        steps = cloud.staircase(*(np.reshape(each, (-1, count)) for each in (mean, 1.25 * size)))
        return np.where((steps[:, None] < 3 * self.aim) | (not cloud.lattices), found, np.nan)


def _ends(values: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """The limits of a parameter's map, or NaN on a side where a constraint cuts in first."""
    values = np.where(np.abs(values) > tails.HUGE, np.sign(values) * np.inf, values)
    return np.where((logs < FLOOR) & (logs > -np.inf), np.nan, values)
