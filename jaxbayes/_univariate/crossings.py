"""The distribution of a function of the parameters, from where it crosses each level along lines.

A quadrature rule is a weighted set of parallel lines, each with its density p sampled finely. For a
function g, let t be the places on a line at which g(t) = x, which a root finder locates. Then

    F(x) = the sum over lines of the integral of p where g <= x, which ends at those places,
    f(x) = the sum over lines and crossings of p(t) / |g'(t)|.

The step of the indicator is integrated exactly along each line, so the CDF has no staircase, and is
as accurate as the sum across the lines. This is known as smoothing by preintegration: see Griewank,
Kuo, Leövey and Sloan (2018), "High dimensional integration of kinks and jumps".
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxbayes._numerics.arrays import ragged
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._numerics.maximise import maximise_scalar
from jaxbayes._numerics.roots import bisect, find_root, invert_cubic
from jaxbayes._univariate.base import CDF, PLOT_LEVELS
from jaxbayes._univariate.inversion import invert_between, with_ends

Along = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function's values on lines (s,) at positions (s, n), measured in cells."""

TOLERANCE = 1e-10
"""Of a crossing in cells, and a tenth of that of a quantile in sds: far below any aim."""
NEGLIGIBLE_LINE, NEGLIGIBLE_CELL = 1e-30, 1e-14
"""The shares of the mass below which a line is left out of a CDF, and a cell out of a plot."""
WINDOW = 7
"""The samples behind the polynomial in a cell of a coarse line."""
STEEP = 100.0
"""Samples that span a larger ratio make it ring. They are in a tail, where a quadratic will do."""
ROUNDING = 1e-14
"""A relative change of the function that is no larger than this is not a turn."""
TURN_WIDTH = 1e-8
"""In cells. An extremum that is located to this has its value to rounding error."""
CHECKED_LINES, BULK_CELL = 4, 1e-3
"""The lines on which the function is looked at inside each cell, and the share of the heaviest
cell's mass from which a cell counts in the function's spread."""
UNRESOLVED, MOST_KNOTS = 1e-8, 2**19
"""Cells are cut until those in which the function turns hold less than UNRESOLVED, a hundredth of
the tightest default aim, or until the knots of all the lines would pass MOST_KNOTS."""
SLOPE_STEP = 0.05
"""In cells, of the fourth-order difference that gives the slope of the function."""
OFF_CENTRE = 0.47
"""A level at which an error is measured is this far through its bracket. In the very middle, the
error of a symmetric distribution would cancel."""
RESOLVED, RESOLVED_SHARE = 1e-9, 1e-3
"""A cell has a usable slope if its values span this much of their size, or this share of the
heaviest cell's span. Those right beside a bound, which round onto it, do neither."""
AT_BOUND = 1e-6
"""The share of the range within which the last resolved cell counts as touching the bound."""


class LineDensities:
    """Densities that are quadratic in each cell, from samples (s, 2 cells + 1) at half cells."""

    def __init__(self, samples: np.ndarray) -> None:
        self.samples, self.cells = samples, samples.shape[1] // 2
        self.masses = (samples[:, :-1:2] + 4 * samples[:, 1::2] + samples[:, 2::2]) / 6
        self.before = np.cumsum(self.masses, axis=1) - self.masses

    def _quadratic(self, line: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, ...]:
        left, middle, right = (self.samples[line, 2 * cell + k] for k in range(3))
        return left, 4 * middle - 3 * left - right, 2 * (left + right) - 4 * middle

    def at(self, line: np.ndarray, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mass of each line up to a position, and the density there."""
        cell = np.clip(position.astype(int), 0, self.cells - 1)
        x = position - cell
        a, b, c = self._quadratic(line, cell)
        mass = self.before[line, cell] + x * (a + x * (b / 2 + x * c / 3))
        return mass, np.maximum(a + x * (b + x * c), 0)

    def find(self, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lines and positions at which, joined end to end, they have gathered ``mass``."""
        flat = self.masses.ravel()
        after = np.cumsum(flat)
        index = np.searchsorted(after, np.clip(mass, 1e-300, after[-1]))
        rest = np.clip(mass - after[index] + flat[index], 0, flat[index])
        line, cell = np.divmod(index, self.cells)
        left, right = self.samples[line, 2 * cell], self.samples[line, 2 * cell + 2]
        return line, cell + invert_cubic(*(np.array([rest, left, right]) / flat[index]))


class CoarseLineDensities(LineDensities):
    """Lines of few cells, each of which takes a sextic through the samples around it."""

    def __init__(self, samples: np.ndarray) -> None:
        super().__init__(samples)
        cells = np.arange(self.cells)
        self.first = np.clip(2 * cells - 2, 0, samples.shape[1] - WINDOW)
        x = (self.first[:, None] + np.arange(WINDOW)) / 2 - cells[:, None]
        self.to_powers = np.linalg.inv(x[:, :, None] ** np.arange(WINDOW))
        windows = sliding_window_view(samples, WINDOW, axis=1)[:, self.first]
        self.gentle = windows.max(axis=2) < STEEP * windows.min(axis=2)
        finer = np.einsum("scw,cw->sc", windows, (1 / np.arange(1, WINDOW + 1)) @ self.to_powers)
        self.masses = np.where(self.gentle, finer, self.masses)
        self.before = np.cumsum(self.masses, axis=1) - self.masses

    def at(self, line: np.ndarray, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mass, density = super().at(line, position)
        cell = np.clip(position.astype(int), 0, self.cells - 1)
        inside = self.gentle[line, cell] & (position > cell)
        line, cell = np.broadcast_to(line, cell.shape)[inside], cell[inside]
        windows = self.samples[line[:, None], self.first[cell, None] + np.arange(WINDOW)]
        x = position[inside] - cell
        coefficients = np.einsum("npw,nw->np", self.to_powers[cell], windows)
        terms = coefficients * x[:, None] ** np.arange(WINDOW)
        mass[inside] = self.before[line, cell] + x * (terms @ (1 / np.arange(1, WINDOW + 1)))
        density[inside] = np.maximum(terms.sum(axis=1), 0)
        return mass, density


class LevelCrossings:
    """The CDF, density and quantiles of a function along lines."""

    def __init__(self, lines: LineDensities, along: Along, *, many: bool = True) -> None:
        self.lines, self.along = lines, along
        self.many = many  # side by side, rather than parts of one line
        self.total = lines.masses.sum()
        live = np.flatnonzero(lines.masses.sum(axis=1) > NEGLIGIBLE_LINE * self.total)
        parts, self.unresolved = self._subdivision(live)
        """The error of the CDF from where the function turns more often than the cells show."""
        knots, values = self._knots(live, parts)
        gathered = lines.at(live[:, None], knots)[0]
        mass = np.diff(gathered, axis=1)
        row, cell = np.nonzero((mass > 0) & ~np.isnan(values[:, 1:] + values[:, :-1]))
        # Each cell is stored from its lower value to its higher.
        falling = values[row, cell + 1] < values[row, cell]
        rising = values[row, cell + 1] > values[row, cell]
        self.falling = bool(falling.any())
        self.ordered = not (self.falling and rising.any())
        low, high = cell + falling, cell + ~falling
        self.line, self.mass, self.gathered = live[row], mass[row, cell], gathered[row, low]
        self.start, self.end = knots[row, low], knots[row, high]
        self.low, self.high = values[row, low], values[row, high]

    def _subdivision(self, live: np.ndarray) -> tuple[int, float]:
        """The parts into which cells are cut to make the function monotonic, and what is left."""
        heaviest = live[np.argsort(-self.lines.masses[live].sum(axis=1))[:CHECKED_LINES]]
        parts = 1
        while True:
            knots, values = self._knots(heaviest, parts)
            mass = np.abs(np.diff(self.lines.at(heaviest[:, None], knots)[0], axis=1))
            inside = self.along(heaviest, knots[:, :-1] + OFF_CENTRE * np.diff(knots, axis=1))
            left, right = values[:, :-1], values[:, 1:]
            excess = np.fmax(inside - np.fmax(left, right), np.fmin(left, right) - inside)
            bulk = left[mass >= BULK_CELL * mass.max()]
            spread = np.fmax.reduce(bulk) - np.fmin.reduce(bulk) + RESOLVED * np.abs(inside)
            shares = np.nan_to_num(excess / spread).clip(0, 1)
            unresolved = float((mass * shares).sum() / mass.sum())
            if unresolved < UNRESOLVED or 4 * parts * self.lines.cells * len(live) > MOST_KNOTS:
                return parts, unresolved
            parts *= 4

    def _knots(self, live: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray]:
        """Positions and values. The knot beside each extremum or pole is moved onto it."""
        knots = np.tile(np.arange(self.lines.cells * parts + 1) / parts, (len(live), 1))
        values = self.along(live, knots)
        rise = np.diff(values, axis=1)
        noise = ROUNDING * np.abs(values[:, 1:-1])
        row, knot = np.nonzero((rise[:, 1:] * rise[:, :-1] < 0) & (np.abs(rise[:, 1:]) > noise))
        if not len(row):
            return knots, values
        sign, line = np.sign(rise[row, knot]), live[row]
        turn = maximise_scalar(
            lambda at, rows: sign[rows, None] * self.along(line[rows], at),
            (knot[:, None] + np.linspace(0, 2, 9)) / parts,
            xtol=TURN_WIDTH,
        )
        knots[row, knot + 1], values[row, knot + 1] = turn.x, sign * turn.value
        return knots, values

    def _cross(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For sorted levels: the cell, the level and the position of every crossing."""
        first = np.searchsorted(x, self.low)
        counts = np.searchsorted(x, self.high) - first
        crossed = np.flatnonzero(counts)
        owner, rank = ragged(counts[crossed])
        cell = crossed[owner]
        level = first[cell] + rank
        target, line = x[level], self.line[cell]
        low, high = self.low[cell], self.high[cell]
        position = find_root(
            lambda at, rows: target[rows] - self.along(line[rows], at[:, None])[:, 0],
            self.end[cell],
            self.start[cell],
            target - high,
            target - low,
            width=TOLERANCE,
            height=TOLERANCE
            * np.minimum(high - low, np.abs(target) + np.minimum(abs(low), abs(high))),
        )
        # A clipped function stays on its lowest level for a while, and all of that is below.
        if len(flat := np.flatnonzero(target == low)):
            position[flat] = bisect(
                lambda at: self.along(line[flat], at) <= target[flat, None],
                self.start[cell[flat]],
                self.end[cell[flat]],
            )
        return cell, level, position

    def _parts(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For sorted levels: the cell, the level and the mass below it of every crossing."""
        cell, level, position = self._cross(x)
        part = np.abs(self.lines.at(self.line[cell], position)[0] - self.gathered[cell])
        return cell, level, part

    def by_line(self, x: float) -> np.ndarray:
        """What each line adds to the CDF at one level."""
        below = np.where(self.high <= x, self.mass, 0)
        cell, _, below_level = self._parts(np.array([x]))
        below[cell] = below_level
        return np.bincount(self.line, below, len(self.lines.masses)) / self.total

    def cdf(self, x: np.ndarray) -> np.ndarray:
        levels, back = np.unique(x, return_inverse=True)
        passed = np.bincount(np.searchsorted(levels, self.high), self.mass, len(levels) + 1)
        _, level, part = self._parts(levels)
        below = np.cumsum(passed)
        return np.minimum((below[:-1] + np.bincount(level, part, len(levels))) / below[-1], 1)[back]

    def density(self, x: np.ndarray) -> np.ndarray:
        levels, back = np.unique(x, return_inverse=True)
        cell, level, position = self._cross(levels)
        line, step = self.line[cell], SLOPE_STEP
        near = self.along(line, position[:, None] + step * np.array([-2, -1, 1, 2]))
        slope = np.abs((8 * (near[:, 2] - near[:, 1]) - (near[:, 3] - near[:, 0])) / (12 * step))
        slope = np.where(slope > 0, slope, self.high[cell] - self.low[cell])
        terms = self.lines.at(line, position)[1] / slope
        return np.bincount(level, terms, len(levels))[back] / self.total

    @cached_property
    def in_sequence(self) -> bool:
        """Whether the function runs one way through all the lines, joined end to end."""
        way = slice(None, None, -1 if self.falling else 1)
        return self.ordered and not self.many and bool(np.all(np.diff(self.low[way]) >= 0))

    @cached_property
    def _sorted_ends(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The cells' lowest values in order with the share of mass so far, and their highest."""
        orders = [(ends, np.argsort(ends)) for ends in (self.low, self.high)]
        return [(ends[i], np.cumsum(self.mass[i])[:-1] / self.mass.sum()) for ends, i in orders]

    def brackets(self, q: np.ndarray) -> list[np.ndarray]:
        """Bounds on quantiles: those if each cell had all its mass at its low end, or its high."""
        return [ends[np.searchsorted(shares, q)] for ends, shares in self._sorted_ends]

    def near(self, q: np.ndarray) -> np.ndarray:
        """Levels close to these quantiles, found quickly. On a single line any level will do."""
        if not self.many:
            return np.zeros(1)
        low, high = self.brackets(q)
        return low + OFF_CENTRE * (high - low)

    def ppf(self, q: np.ndarray) -> np.ndarray:
        if self.in_sequence:
            line, position = self.lines.find((1 - q if self.falling else q) * self.total)
            return self.along(line, position[:, None])[:, 0]
        return invert_between(self.cdf, q, *self.brackets(q), tol=10 * TOLERANCE)


class PiecewiseCrossings(CDF):
    """A continuous distribution from level crossings, with the ends of its support."""

    def __init__(
        self, crossings: LevelCrossings, error: float, support: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """``support`` maps the range that the lines cover to the ends of the support."""
        super().__init__(error)
        self.crossings, self._support = crossings, support

    @cached_property
    def ends(self) -> np.ndarray:
        return self._support(np.array([self.crossings.low.min(), self.crossings.high.max()]))

    @cached_property
    def _resolved(self) -> np.ndarray:
        cells = self.crossings
        width = cells.high - cells.low
        return width >= np.minimum(
            RESOLVED * np.abs(cells.low), RESOLVED_SHARE * width[cells.mass.argmax()]
        )

    @ignore_fp_errors
    def density(self, x: np.ndarray) -> np.ndarray:
        # At the very end of its support, a density takes its value from just inside.
        cells, (first, last) = self.crossings, self.ends
        low, high = cells.low[self._resolved].min(), cells.high[self._resolved].max()
        near = AT_BOUND * (high - low)
        if low - first < near:
            x = np.where(x >= first, np.maximum(x, low), x)
        if last - high < near:
            x = np.where(x <= last, np.minimum(x, np.nextafter(high, low)), x)
        return cells.density(x)

    @ignore_fp_errors
    def cdf(self, x: np.ndarray) -> np.ndarray:
        return self.crossings.cdf(x)

    @ignore_fp_errors
    def ppf(self, q: np.ndarray) -> np.ndarray:
        return with_ends(q, self.crossings.ppf, lambda side: self.ends[side])

    def rough_ppf(self, q: np.ndarray) -> np.ndarray:
        return self.crossings.near(q) if self.crossings.many else self.ppf(q)

    @ignore_fp_errors
    def plot_points(self) -> tuple[np.ndarray, np.ndarray]:
        crossings = self.crossings
        if crossings.in_sequence:
            held = self._resolved & (crossings.mass > NEGLIGIBLE_CELL * crossings.total)
            # The cells beside those that hold mass show where each mode falls to zero.
            held = self._resolved & (held | np.roll(held, 1) | np.roll(held, -1))
            x = np.unique(((crossings.low + crossings.high) / 2)[held])
        else:
            x = np.unique(crossings.brackets(PLOT_LEVELS)[0])
            x = np.union1d(x, (x[1:] + x[:-1]) / 2)
        x = x[np.isfinite(x)]
        return x, crossings.density(x)
