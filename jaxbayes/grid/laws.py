"""The distribution of one scalar, in the forms that the rules give it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from jaxbayes.density import Axis
from jaxbayes.grid import panels as rule
from jaxbayes.grid.lines import Lines
from jaxbayes.grid.roots import roots
from jaxbayes.grid.rule import Estimate, Law
from jaxbayes.grid.strands import Crossings

Moments = Callable[[], tuple[float, float, float]]
"""Computes a mean, an sd and their error, when they are first wanted."""
quietly = np.errstate(all="ignore")
"""Far-flung nodes overflow as a matter of course, and the rules deal with the results."""
OUTLINE_LEVELS = (1 + np.tanh(np.linspace(-5.5, 5.5, 121))) / 2


class _Base:
    discrete = False

    def __init__(self, moments: Moments, error: float) -> None:
        self._find_moments, self._error = moments, error

    @cached_property
    def _moments(self) -> tuple[float, float, float]:
        with np.errstate(all="ignore"):
            return self._find_moments()

    @property
    def error(self) -> float:
        return max(self._error, self._moments[2])

    def moments(self) -> tuple[float, float]:
        return self._moments[:2]

    def cdf(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def sf(self, x: np.ndarray) -> np.ndarray:
        return 1 - self.cdf(x)


class DeferredLaw(_Base):
    """A continuous law that is built only when more than its moments are wanted."""

    def __init__(self, build: Callable[[], Law], moments: Moments) -> None:
        super().__init__(moments, 0.0)
        self._build = build

    @cached_property
    def _law(self) -> Law:
        with np.errstate(all="ignore"):
            return self._build()

    @property
    def error(self) -> float:
        return self._law.error

    def density(self, x: np.ndarray) -> np.ndarray:
        return self._law.density(x)

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return self._law.cdf(x)

    def sf(self, x: np.ndarray) -> np.ndarray:
        return self._law.sf(x)

    def ppf(self, q: np.ndarray) -> np.ndarray:
        return self._law.ppf(q)

    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        return self._law.outline()


class CrossingLaw(_Base):
    """A continuous law, read off strands."""

    def __init__(
        self, crossings: Crossings, moments: Moments, error: float, ends: np.ndarray | None = None
    ) -> None:
        super().__init__(moments, error)
        self.crossings = crossings
        seen = np.array([crossings.low.min(), crossings.high.max()])
        self.ends = seen if ends is None else np.where(np.isnan(ends), seen, ends)

    @cached_property
    def _resolved(self) -> np.ndarray:
        """The cells that span enough floats to have a slope, which those hard by a bound do not."""
        cells = self.crossings
        width = cells.high - cells.low
        return width >= np.minimum(1e-9 * np.abs(cells.low), 1e-3 * width[cells.mass.argmax()])

    @quietly
    def density(self, x: np.ndarray) -> np.ndarray:
        # At the very end of its support, a density takes its value from just inside.
        cells, (first, last) = self.crossings, self.ends
        low, high = cells.low[self._resolved].min(), cells.high[self._resolved].max()
        near = 1e-6 * (high - low)
        if low - first < near:
            x = np.where(x >= first, np.maximum(x, low), x)
        if last - high < near:
            x = np.where(x <= last, np.minimum(x, np.nextafter(high, low)), x)
        return cells.density(x)

    @quietly
    def cdf(self, x: np.ndarray) -> np.ndarray:
        return self.crossings.cdf(x)

    @quietly
    def ppf(self, q: np.ndarray) -> np.ndarray:
        return np.where(q <= 0, self.ends[0], np.where(q >= 1, self.ends[1], self.crossings.ppf(q)))

    @quietly
    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        crossings = self.crossings
        if crossings.in_sequence:
            held = self._resolved & (crossings.mass > 1e-14 * crossings.total)
            # The cells beside those that hold mass are the feet of each bump.
            held = self._resolved & (held | np.roll(held, 1) | np.roll(held, -1))
            x = np.unique(((crossings.low + crossings.high) / 2)[held])
        else:
            x = np.unique(crossings.bounds[0][np.searchsorted(crossings.bounds[1], OUTLINE_LEVELS)])
            x = np.interp(np.arange(0, len(x) - 0.9, 0.5), np.arange(len(x)), x)
        x = x[np.isfinite(x)]
        return x, crossings.density(x)


class SketchLaw(_Base):
    """A rough continuous law, through the sorted values of evenly spread draws."""

    def __init__(self, values: np.ndarray, moments: Moments) -> None:
        super().__init__(moments, 1e-3)
        self.values = np.sort(values[~np.isnan(values)])
        self.levels = (np.arange(len(self.values)) + 0.5) / len(self.values)

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return np.interp(x, self.values, self.levels)

    def ppf(self, q: np.ndarray) -> np.ndarray:
        return np.interp(q, self.levels, self.values)

    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        q = (1 - np.cos(np.linspace(0.02, np.pi - 0.02, 100))) / 2
        edges, first = np.unique(self.ppf(q), return_index=True)
        widths = np.diff(edges)
        # A bin far wider than its neighbours is a gap, and is drawn empty from side to side.
        padded = np.pad(widths, 1, mode="edge") if len(widths) else np.zeros(2)
        inset = np.minimum(widths / 2, 2 * np.minimum(padded[:-2], padded[2:]))
        x, index = np.unique([edges[:-1] + inset, edges[1:] - inset], return_index=True)
        return x, np.tile(np.diff(q[first]) / widths, 2)[index]


class AtomLaw(_Base):
    """A law on a list of values."""

    discrete = True

    def __init__(
        self, values: np.ndarray, weights: np.ndarray, moments: Moments, error: float
    ) -> None:
        super().__init__(moments, error)
        self.values, index = np.unique(values[weights > 0], return_inverse=True)
        self.weights = np.bincount(index, weights[weights > 0]) / weights.sum()
        self.below = np.append(0, np.minimum(np.cumsum(self.weights), 1))

    def moments(self) -> tuple[float, float]:
        return (self.values[0], 0.0) if len(self.values) == 1 else super().moments()

    def density(self, x: np.ndarray) -> np.ndarray:
        index = np.searchsorted(self.values[:-1], x)
        return np.where(self.values[index] == x, self.weights[index], 0)

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return self.below[np.searchsorted(self.values, x, side="right")]

    def ppf(self, q: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.below[1:-1], np.where(q < 1, q - 1e-12, 2))]

    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        return self.values, self.weights


class IntegerLaw(_Base):
    """The law of a tree's outermost integer, which may range too widely to list."""

    discrete = True

    def __init__(self, axis: Axis, lines: Lines, moments: Moments, error: float) -> None:
        super().__init__(moments, error)
        self.axis, self.panels = axis, lines.panels
        self.known = rule.nodes(axis, lines.panels)[0]
        self.terms = np.exp(lines.logs - lines.log_mass[0])
        mass = lines.shares(lines.sums[0])
        self.before, self.held = np.cumsum(mass) - mass, np.flatnonzero(mass > 0)

    def _panel(self, k: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.panels.low[1:], k, side="right")

    def _terms(self, panel: np.ndarray, k: np.ndarray) -> np.ndarray:
        """The probabilities of the integers ``k`` (p, n), which lie in the panels ``panel``."""
        offset = np.clip(k - self.panels.low[panel, None], 0, self.terms.shape[1] - 1).astype(int)
        terms = self.terms[panel[:, None], offset]
        wide = (self.panels.high - self.panels.low)[panel] > rule.NODES
        if wide.any():
            terms[wide] = rule.interpolate(
                self.known[panel[wide]], self.terms[panel[wide]], k[wide]
            )
        return np.maximum(terms, 0)

    @quietly
    def density(self, x: np.ndarray) -> np.ndarray:
        valid = (x == np.rint(x)) & (x >= self.panels.low[0]) & (x < self.panels.high[-1])
        k = np.where(valid, x, self.panels.low[0])
        return np.where(valid, self._terms(self._panel(k), k[:, None])[:, 0], 0)

    @quietly
    def cdf(self, x: np.ndarray) -> np.ndarray:
        k, back = np.unique(
            np.floor(x).clip(self.panels.low[0], self.panels.high[-1] - 1), return_inverse=True
        )
        panel = self._panel(k)
        part = self.panels.take(panel)._replace(high=k + 1)
        nodes, width = rule.nodes(self.axis, part)
        mass = (self._terms(panel, nodes) * width * rule.rule(self.axis, part)[..., 0]).sum(axis=1)
        return np.where(x < self.panels.low[0], 0, np.minimum(self.before[panel] + mass, 1)[back])

    def ppf(self, q: np.ndarray) -> np.ndarray:
        level = np.clip(q - 1e-12, 1e-300, None)
        panel = self.held[np.searchsorted(self.before[self.held][1:], np.where(q < 1, level, 2))]
        found = first_integer(self.cdf, level, self.panels.low[panel], self.panels.high[panel] - 1)
        endless = (q >= 1) & (self.panels.side[-1] & rule.ABOVE > 0) & (self.terms[-1, -1] > 0)
        return np.where(endless, self.axis.high, found)

    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.ppf(np.array([1e-9, 1 - 1e-9]))
        k = np.arange(low, min(high, low + 4_000) + 1)
        if k[-1] < high:
            k = np.union1d(k, self.ppf(np.linspace(0, 1, 301)[1:-1]))
        return k, self.density(k)


def first_integer(
    cdf: Callable[[np.ndarray], np.ndarray], q: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The smallest integer from ``low`` to ``high`` whose CDF reaches ``q``."""
    while (low < high).any():
        middle = np.floor((low + high) / 2)
        reached = cdf(middle) >= q
        low, high = (
            np.where(reached, low, np.minimum(middle + 1, high)),
            np.where(reached, middle, high),
        )
    return high


class EventLaw(_Base):
    """A law for when nothing simpler is accurate: each value of its CDF is an integral of its own.

    A rough law says where to start looking for a quantile, and serves for plots.
    """

    def __init__(
        self,
        between: Callable[[float, float], Estimate],
        rough: CrossingLaw | SketchLaw | AtomLaw,
        moments: Moments,
        aim: float,
    ) -> None:
        super().__init__(moments, aim)
        self.between, self.rough, self.aim, self.discrete = between, rough, aim, rough.discrete
        self._known: dict[tuple[float, float], float] = {}

    def _mass(self, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
        """The probability of each interval (low, high]."""
        pairs = list(zip(*np.broadcast_arrays(low, high)))
        for pair in pairs:
            if pair not in self._known:
                mass, error = self.between(*pair)
                self._known[pair], self._error = float(mass), max(self._error, float(error))
        return np.array([self._known[pair] for pair in pairs])

    def _smaller_side(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        upper = self.rough.cdf(x) > 0.5
        return upper, self._mass(np.where(upper, x, -np.inf), np.where(upper, np.inf, x))

    def cdf(self, x: np.ndarray) -> np.ndarray:
        upper, mass = self._smaller_side(x)
        return np.where(upper, 1 - mass, mass)

    def sf(self, x: np.ndarray) -> np.ndarray:
        upper, mass = self._smaller_side(x)
        return np.where(upper, mass, 1 - mass)

    def density(self, x: np.ndarray) -> np.ndarray:
        if self.discrete:
            return np.where(x == np.rint(x), self._mass(x - 0.5, x + 0.5), 0)
        q = self.rough.cdf(x).clip(0.01, 0.99)
        half = (self.rough.ppf(q + 0.005) - self.rough.ppf(q - 0.005)) / 100
        half = np.maximum(half, 1e-9 * np.abs(x) + 1e-300)
        return self._mass(x - half, x + half) / (2 * half)

    @quietly
    def ppf(self, q: np.ndarray) -> np.ndarray:
        result = self.rough.ppf(q)
        for index in np.flatnonzero((q > 0) & (q < 1)):
            result[index] = self._quantile(q[index : index + 1], result[index : index + 1])[0]
        return result

    def _quantile(self, q: np.ndarray, x: np.ndarray) -> np.ndarray:
        close = self.aim * np.minimum(4 * np.minimum(q, 1 - q), 0.3)
        gap = self.cdf(x) - q
        if abs(gap) < close and not self.discrete:
            return x
        # Step as the rough law suggests, and then further each time, until the level is passed.
        step = np.abs(self.rough.ppf(np.clip(q - 1.2 * gap, 0, 1)) - x)
        least = 1.0 if self.discrete else 1e-7 * np.ptp(self.rough.ppf(np.array([0.1, 0.9])))
        step = np.maximum(step, least + 1e-15 * np.abs(x) + 1e-300) * (1 if gap < 0 else -1)
        for _ in range(60):
            other = self.cdf(x + step) - q
            if (other < 0) != (gap < 0):
                break
            x, gap, step = x + step, other, 3 * step
        (low, at_low), (high, at_high) = ((x, gap), (x + step, other))[:: 1 if gap < 0 else -1]
        if self.discrete:
            return first_integer(self.cdf, q, low + 1, high)
        width = self.aim * least * 1e7
        return roots(
            lambda at, _: self.cdf(at) - q, low, high, at_low, at_high, width=width, height=close
        )

    def outline(self) -> tuple[np.ndarray, np.ndarray]:
        return self.rough.outline()
