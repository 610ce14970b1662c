"""Weighted hyperparameters, and more of them between the nodes at no further evaluations.

The CDF of a latent variable is the mixture of its conditional CDFs over these nodes. As a spread
goes to zero, the conditional sd s becomes less than the distance h that the conditional mean moves
from one node to the next, and the mixture ripples about the true CDF. That is aliasing. By
Poisson's summation formula, its size is in proportion to ``h exp(-2 (pi s / h)**2)``.

The log weights are still smooth there. So those lines of a grid that alias too much are
interpolated onto more nodes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import Density
from jaxbayes._numerics.interpolation import log_interpolated
from jaxbayes._numerics.samples import WeightedSample, joined
from jaxbayes._numerics.trapezoid import affine, stretch
from jaxbayes._rules.trapezoid.grid import TrapezoidGrid, resampled
from jaxbayes._rules.trapezoid.sampling import sample_grid, with_short_steps
from jaxbayes._rules.trapezoid.scattered import scattered
from jaxbayes._rules.trapezoid.settings import LOWEST, SCATTERED_STEPS

FACTORS = 2 ** np.arange(10)
"""By which the nodes of one line may be multiplied."""
MOST_SMOOTHED = 2e6
"""The nodes in all, beyond which scattered points are the cheaper way to that accuracy."""
PHASES = (0.5 + np.arange(7) * (5**0.5 - 1) / 2) % 1
"""Neighbouring lines are shifted against each other, so that their ripples do not add up."""
LEAST_SHARE = 1 / 64
"""Of the scattered points, for the grid of a light mode."""
IN_PHASE = 10.0
"""Lines that are left as they are have no such shift, so about this many of them do add up."""
FURTHEST_MOVE = 3.0
"""In sds of the mixture: a move that leaves separate peaks, and an error of one sd."""
NARROW, UNKNOWN_GAPS = 0.15, 0.1
"""Without a grid, a conditional is taken to alias if it is narrower than NARROW times the
mixture. That is cautious, and UNKNOWN_GAPS scales it to the error that is reported."""
DROPPED_SHARE = 1 / 300
"""Of the aim: what the interpolated nodes that are dropped may hold between them."""
MEAN_DEVIATIONS = np.sqrt(np.pi / 2)
"""In the sd of a Gaussian."""


class _Placed(NamedTuple):
    """Those of the nodes that come from one grid."""

    grid: TrapezoidGrid
    nodes: np.ndarray  # (m,)
    positions: np.ndarray  # (d, m) on each axis of the grid

    def lines(self, axis: int) -> tuple[np.ndarray, int]:
        """The number of the line along this axis that each lies on, and the count of lines."""
        counts = (1, *np.delete(self.grid.shape.counts, axis))
        others = np.vstack([0 * self.nodes, np.delete(self.positions, axis, axis=0)])
        return np.ravel_multi_index(tuple(others), counts), int(np.prod(counts))


@dataclass(frozen=True, eq=False)
class OuterNodes:
    points: np.ndarray  # (d, n)
    log_weights: np.ndarray
    grids: tuple[TrapezoidGrid, ...] = ()
    """Those that the points come from, if any, with logs on the same scale."""
    index: np.ndarray | None = None
    """The number of each point among the nodes of the grids, taken one after another."""
    interpolate: Callable[[], WeightedSample | None] | None = None
    """Gives more nodes, if another rule made these."""

    def __len__(self) -> int:
        return len(self.log_weights)

    @property
    def weights(self) -> np.ndarray:
        return np.exp(self.log_weights)

    def take(self, keep: np.ndarray | slice) -> "OuterNodes":
        index = None if self.index is None else self.index[keep]
        points, log_weights = self.points[:, keep], self.log_weights[keep]
        return replace(self, points=points, log_weights=log_weights, index=index)

    def without_lightest(self, loss: float) -> "OuterNodes":
        """The points that are dropped hold this much between them."""
        order = np.argsort(self.log_weights)
        return self.take(np.sort(order[np.cumsum(self.weights[order]) > loss]))

    @cached_property
    def _placed(self) -> list[_Placed]:
        ends, result = np.cumsum([0, *(grid.logs.size for grid in self.grids)]), []
        for grid, start, end in zip(self.grids, ends, ends[1:]):
            assert self.index is not None
            nodes = np.flatnonzero((self.index >= start) & (self.index < end))
            positions = np.unravel_index(self.index[nodes] - start, grid.shape.counts)
            result.append(_Placed(grid, nodes, np.array(positions)))
        return result

    def draw(self, density: Density, n: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points (d, n) between the nodes of the grids."""
        masses = np.array([self.weights[placed.nodes].sum() for placed in self._placed])
        draws = []
        for (grid, _, at), count in zip(self._placed, rng.multinomial(n, masses / masses.sum())):
            evaluated = np.zeros(grid.shape.counts, bool)
            evaluated[*at] = True
            draws += [sample_grid(density, grid, count, rng, evaluated)] if count else []
        return rng.permutation(np.hstack([self.points[:, :0], *draws]), axis=1)

    def shifted(self, shifts: np.ndarray, loss: float, factor: float = 1.0) -> "OuterNodes":
        """The grids' nodes, moved by shares of a step, with steps so many times as long."""
        grids = tuple(
            resampled(
                x, np.multiply(factor, x.shape.steps), shifts[: len(self.points)] + x.shape.shifts
            )
            for x in self.grids
        )
        parts = joined(*(WeightedSample(x.points()[:, 0], x.logs[0]) for x in grids))
        nodes = OuterNodes(*parts.normalised(), grids, np.arange(len(parts.log_weights)))
        return nodes.without_lightest(loss)

    def scattered(self, power: int, seed: int) -> "OuterNodes":
        """About 2**power Sobol points between the nodes of the grids."""
        shares = np.array([np.exp(grid.logs).sum() for grid in self._fine]).clip(LEAST_SHARE, 1)
        powers = power + np.rint(np.log2(shares)).astype(int)
        parts = (scattered(grid, int(k), seed) for grid, k in zip(self._fine, powers))
        return OuterNodes(*joined(*parts).normalised())

    @cached_property
    def _fine(self) -> list[TrapezoidGrid]:
        return [with_short_steps(grid, SCATTERED_STEPS) for grid in self.grids]

    @cached_property
    def _next(self) -> np.ndarray:
        """The next point (d, n) along each axis of its grid, or else the point itself."""
        result = np.tile(np.arange(len(self)), (len(self.points), 1))
        for grid, nodes, positions in self._placed:
            cube = np.full(np.add(grid.shape.counts, 1), -1)
            cube[*positions] = nodes
            for axis, step in enumerate(np.eye(len(positions), dtype=int)):
                neighbours = cube[*(positions + step[:, None])]
                result[axis, nodes] = np.where(neighbours < 0, nodes, neighbours)
        return result

    def _moves(self, values: np.ndarray) -> np.ndarray:
        """How far values (..., n) move to the next node along each axis: (..., d, n)."""
        return np.nan_to_num(np.abs(values[..., self._next] - values[..., None, :]), posinf=0)

    def _steepest(self, values: np.ndarray) -> Iterator[tuple[TrapezoidGrid, int, np.ndarray]]:
        """Each grid, the axis along which the values move most, and its lines that have nodes."""
        moves, weights = self._moves(values), self.weights
        for placed in self._placed:
            if len(placed.nodes):
                axis = int((moves[:, placed.nodes] @ weights[placed.nodes]).argmax())
                yield placed.grid, axis, np.unique(placed.lines(axis)[0])

    def aliasing(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        """The error, in sds, of quantiles from a mixture of conditionals with moments (..., n)."""
        spread = _spread(mean, sd, self.weights)[..., None]
        if not self.grids:
            return np.sqrt(((sd < NARROW * spread) & (len(self) > 1)) @ self.weights**2)
        return _aliasing(self._moves(mean).max(axis=-2), sd, spread) @ self.weights

    def smoothed(self, mean: np.ndarray, sd: np.ndarray, aim: float) -> tuple["OuterNodes", float]:
        """Nodes that alias by no more than the aim, or else these and their error."""
        if (error := float(self.aliasing(mean, sd))) < aim / 2:
            return self, 0.0
        if not self.grids:
            if (more := self.interpolate() if self.interpolate else None) is None:
                return self, UNKNOWN_GAPS * error
            return _gathered([more], DROPPED_SHARE * aim), 0.0
        moves, weights, parts, total = self._moves(mean), self.weights, [], 0
        spread = _spread(mean, sd, weights)
        for placed in self._placed:
            nodes = placed.nodes
            axis = int((_aliasing(moves[:, nodes], sd[nodes], spread) @ weights[nodes]).argmax())
            line, count = placed.lines(axis)
            ripples = _aliasing(moves[axis, nodes] / FACTORS[:, None], sd[nodes], spread)
            errors = np.array([np.bincount(line, row * weights[nodes], count) for row in ripples])
            errors[0] *= IN_PHASE
            allowed = aim / 2 / max(1.0, np.sqrt(count) / IN_PHASE)
            factors = FACTORS[np.minimum((errors > allowed).sum(axis=0), len(FACTORS) - 1)]
            if (total := total + factors.sum() * placed.grid.shape.counts[axis]) > MOST_SMOOTHED:
                return self, error
            plain = nodes[factors[line] == 1]
            parts.append(WeightedSample(self.points[:, plain], self.log_weights[plain]))
            for factor in np.unique(factors[factors > 1]):
                parts += _shifted(placed.grid, axis, np.flatnonzero(factors == factor), factor)
        return _gathered(parts, DROPPED_SHARE * aim), 0.0

    def finer(self, values: np.ndarray, factor: int, loss: float) -> "OuterNodes":
        """With more points on every line along which the values move most, if there are grids."""
        if not self.grids:
            return self
        parts = [part for lines in self._steepest(values) for part in _shifted(*lines, factor)]
        return _gathered(parts, loss)

    def lines(self, values: np.ndarray, factor: int) -> list[WeightedSample]:
        """Like `finer`, as points (d, lines, m) and log weights (lines, m) for each grid."""
        return [_between(*lines, factor, 0) for lines in self._steepest(values)]


def _spread(mean: np.ndarray, sd: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Near the sd of the mixture, and moderate even if its tails are heavy."""
    moved = mean - (np.nan_to_num(mean) @ weights)[..., None]
    return np.nan_to_num(np.hypot(MEAN_DEVIATIONS * moved, sd), posinf=0) @ weights + 1e-300


def _aliasing(moves: np.ndarray, sd: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """The ripple in the CDF of a row of Gaussians that lie these distances apart."""
    height = np.minimum(moves / spread / FURTHEST_MOVE, 1)
    return np.nan_to_num(height * np.exp(-2 * (np.pi * sd / moves) ** 2))


def _between(
    grid: TrapezoidGrid, axis: int, lines: np.ndarray, factor: int, phase: float
) -> WeightedSample:
    """Points (d, lines, m) at a fraction of the step along some lines, and their weights."""
    shape, top, ticks = grid.shape, grid.logs.max(), grid.shape.ticks()
    known = ticks.pop(axis)
    t = known[0] + (np.arange((len(known) - 1) * factor) + phase) * shape.steps[axis] / factor
    logs = np.moveaxis(grid.logs.reshape(shape.counts), axis, -1).reshape(-1, len(known))
    logs = log_interpolated(np.maximum(logs[lines] - top, -LOWEST), known, t) + top - np.log(factor)
    positions = np.unravel_index(lines, (1, *map(len, ticks)))[1:]
    z = [stretch(others[i])[:, None] for others, i in zip(ticks, positions)]
    z.insert(axis, np.broadcast_to(stretch(t), logs.shape))
    points = affine(grid.centre, grid.cov_sqrt, np.reshape(np.broadcast_arrays(*z), (len(z), -1)))
    return WeightedSample(points.reshape(len(z), *logs.shape), logs)


def _shifted(
    grid: TrapezoidGrid, axis: int, lines: np.ndarray, factor: int
) -> Iterator[WeightedSample]:
    for i, phase in enumerate(PHASES[: len(lines)]):
        points, logs = _between(grid, axis, lines[i :: len(PHASES)], factor, phase)
        yield WeightedSample(points.reshape(len(points), -1), logs.ravel())


def _gathered(parts: list[WeightedSample], loss: float) -> OuterNodes:
    return OuterNodes(*joined(*parts).normalised()).without_lightest(loss)
