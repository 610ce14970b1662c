"""A smooth distribution through the weighted values of randomised quasi-Monte Carlo.

The normal score of the CDF, ndtri(F(x)), is fitted by a monotone cubic regression spline in x. For
a Gaussian that is a line. Knots are added greedily, and only where the spline strays from the
empirical CDF by more than its standard error, which the independent scrambles measure. So the
density is smooth in the bulk, and still follows a gap, an edge or a pole.

References
----------
J. M. Hyman (1983). Accurate monotonicity preserving cubic interpolation. SIAM Journal on Scientific
and Statistical Computing 4.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from jaxbayes._numerics.arrays import leading
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._numerics.qmc import CONFIDENCE, SCRAMBLES
from jaxbayes._numerics.roots import find_root
from jaxbayes._univariate.base import CDF, PLOT_LEVELS, QUANTILE_ALLOWANCE, quantile_error
from jaxbayes._univariate.inversion import RESOLUTION

SCORES = np.linspace(-6, 6, 1201)
"""The normal scores at which the spline is held to the values."""
CHECKED = np.array([0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975])
"""The levels at which the error is measured. They are many, as each measurement is noisy."""
FIRST_KNOTS = np.array([-2.7, -1.96, -1.0, 0.0, 1.0, 1.96, 2.7])
"""Normal scores. A knot at each of the usual quantiles keeps the smoothing from biasing it."""
MOST_KNOTS, ROUNDS = 250, 40
"""Limits on the work of a fit. A round adds a knot to each piece that misses by a quarter of the
worst miss."""
NOISE, LEAST_SLACK = 3.0, 1e-4
"""The spline may stray by this many standard errors, plus this much in score."""
NOISE_BANDWIDTH, NOISE_STRIDE = 0.15, 8
"""A variance from so few scrambles is noisy itself. So it is averaged by a Gaussian kernel of this
width in score, which is centred on every so many values."""
LEAST_SLOPE = 1 / 30
"""Of the spline at a knot, as a share of Hyman's limit. It keeps the density positive."""
SWEEPS, MOST_MOVE = 3, 0.3
"""Of the knots' scores towards least squares, and the share of the way to a neighbour's score that
each may go, which keeps them in order."""
WIDE_RANGE = 1e6
"""The ratio of the quartiles of the values' sizes, above which the spline is in their logarithm."""
GAP_RATIO, GAP_LEVEL, MOST_GAPS = 3.0, 1e-4, 30
"""A step between candidates may span a gap if it is this much longer than a neighbour, and no
further into a tail than this. So many of the longest are looked into."""
INTO_GAP = np.geomspace(1e-5, 0.5, 24)
"""Further candidates, as shares of such a step from either side, which find the gap's edges."""
TINY = 1e-290
"""A positive number that is safely above the subnormal ones."""


def _slopes(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Those of the natural spline, limited so that each piece rises."""
    width = np.diff(x)
    chord = np.fmin(np.diff(z) / width, 1e300)
    share = np.concatenate([[0], width[1:] / (width[1:] + width[:-1]), [1]])
    before, after = np.append(chord[0], chord), np.append(chord, chord[-1])
    limit = 3 * np.minimum(before, after)
    # Beside a jump, a slope must not pass its steepness on to its neighbours.
    pull = 3 * (share * np.minimum(before, 3 * limit) + (1 - share) * np.minimum(after, 3 * limit))
    system = 2 * np.eye(len(x)) + np.diag(share[1:], -1) + np.diag(1 - share[:-1], 1)
    return np.linalg.solve(system, pull).clip(LEAST_SLOPE * limit, limit)


class _Spline:
    def __init__(self, x: np.ndarray, z: np.ndarray) -> None:
        self.x, self.z, self.slopes = x, z, _slopes(x, z)

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scores and their derivatives. Beyond the knots it goes on straight."""
        piece = np.searchsorted(self.x[1:-1], x, "right")
        width, rise = np.diff(self.x)[piece], np.diff(self.z)[piece]
        inside = x.clip(self.x[0], self.x[-1])
        t = (inside - self.x[piece]) / width
        left, right = self.slopes[piece] * width - rise, self.slopes[piece + 1] * width - rise
        z = self.z[piece] + t * (rise + (1 - t) * (left * (1 - t) - right * t))
        slope = (rise + left * (1 - t) * (1 - 3 * t) - right * t * (2 - 3 * t)) / width
        return z + (x - inside) * slope, slope


class _Abscissa:
    """The axis of the spline: the values, or their logarithms where they span many decades."""

    def __init__(self, x: np.ndarray) -> None:
        sizes = np.sort(np.abs(x[x != 0]))
        wide = len(sizes) and WIDE_RANGE * sizes[len(sizes) // 4] < sizes[3 * len(sizes) // 4]
        self.least = max(sizes[0], TINY) if wide else 0.0

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Places on the axis, and their derivatives."""
        if not self.least:
            return x, 1.0
        size = np.abs(x) + self.least
        return np.sign(x) * (np.log(size) - np.log(self.least)), 1 / size

    def inverse(self, t: np.ndarray) -> np.ndarray:
        if not self.least:
            return t
        return np.sign(t) * np.exp(np.abs(t) + np.log(self.least)) * -np.expm1(-np.abs(t))


class ScoreSpline:
    """The spline through ``values`` with ``weights``, both (SCRAMBLES, n), and its error."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        held = np.flatnonzero((weights > 0) & np.isfinite(values))
        order = held[np.argsort(values.take(held))]
        x, mass = values.take(order), weights.take(order)
        mass /= mass.sum()
        below = np.cumsum(mass)
        at = _candidates(x, below)
        first, last = np.searchsorted(x, at), np.searchsorted(x, at, "right") - 1
        # A value that many nodes share is an atom, with a level on either side of it.
        atom = last > first + SCRAMBLES
        levels = below[last] - np.where(atom, 0, mass[last] / 2)
        at = np.append(at, at[atom] - np.maximum(np.spacing(np.abs(at[atom])), TINY))
        at, index = np.unique(at, return_index=True)
        levels = np.append(levels, (below - mass)[first[atom]])[index].clip(1e-15, 1 - 1e-15)
        # The scores must rise strictly, for the spline to be invertible.
        z = np.maximum.accumulate(ndtri(levels)) + 1e-12 * np.arange(len(at))

        noise = _score_errors(x, mass, order // values.shape[1], at, z)
        self.seen = x[[0, -1]]
        self.abscissa = _Abscissa(at)
        places, index = np.unique(self.abscissa.forward(at)[0], return_index=True)
        self._data = places, z[index], NOISE * noise[index] + LEAST_SLACK
        central = np.interp(CHECKED, levels, noise * _normal_density(z))
        self.error = _quantile_error(lambda q: np.interp(ndtri(q), z, at), CHECKED, central)

    @cached_property
    @ignore_fp_errors
    def spline(self) -> _Spline:
        """It is fitted only once its error has been found small enough."""
        return _fit(*self._data)


def _score_errors(
    x: np.ndarray, mass: np.ndarray, scramble: np.ndarray, at: np.ndarray, z: np.ndarray
) -> np.ndarray:
    """The standard errors of the scores ``z`` of the empirical CDF of sorted values, at ``at``."""
    counts = np.diff(np.r_[0, x.searchsorted(at, "right"), len(x)])
    cell = np.repeat(np.arange(len(counts)), counts) * SCRAMBLES + scramble
    below = np.bincount(cell, mass, SCRAMBLES * len(counts)).reshape(-1, SCRAMBLES).cumsum(axis=0)
    variance = (below[:-1] / below[-1]).var(axis=1, ddof=1) / SCRAMBLES / _normal_density(z) ** 2
    centres = z[::NOISE_STRIDE]
    kernel = _normal_density(
        ((z[:, None] - centres) / NOISE_BANDWIDTH).clip(-30, 30)
    )  # no underflow
    return np.sqrt(np.interp(z, centres, np.minimum(variance, 1) @ kernel / kernel.sum(axis=0)))


def _normal_density(z: np.ndarray) -> np.ndarray:
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def _candidates(x: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Those of the sorted values that mark even steps in score, and the edges of each gap."""
    at = np.unique(x[np.searchsorted(below[:-1], ndtr(SCORES))])
    width = np.diff(at)
    bulk = np.abs(below[np.searchsorted(x, at[1:-2])] - 0.5) < 0.5 - GAP_LEVEL
    gap = 1 + np.flatnonzero(bulk & (width[1:-1] > GAP_RATIO * np.minimum(width[:-2], width[2:])))
    gap = gap[np.argsort(-width[gap])[:MOST_GAPS], None]
    inward = width[gap] * INTO_GAP
    edges = np.searchsorted(x, [at[gap] + inward, at[gap + 1] - inward])
    return np.union1d(at, x[[edges, np.maximum(edges - 1, 0)]])


def _closest(x: np.ndarray, z: np.ndarray, slack: np.ndarray, knots: np.ndarray) -> _Spline:
    """Close to the least-squares spline on these knots, which averages the noise between them."""
    spline = _Spline(x[knots], z[knots])
    piece = np.searchsorted(knots[1:-1], np.arange(len(x)), "right")
    t = (x - spline.x[piece]) / np.diff(spline.x)[piece]
    owner, share = np.append(piece, piece + 1), np.append(1 - t, t) * np.tile(slack**-2, 2)
    room = np.diff(spline.z, prepend=-np.inf, append=np.inf)
    room = np.minimum(slack[knots], MOST_MOVE * np.minimum(room[1:], room[:-1]))
    for _ in range(SWEEPS):
        miss = np.tile(z - spline(x)[0], 2)
        move = spline.z - z[knots] + np.bincount(owner, share * miss) / np.bincount(owner, share)
        spline = _Spline(spline.x, z[knots] + move.clip(-room, room))
    return spline


def _fit(x: np.ndarray, z: np.ndarray, slack: np.ndarray) -> _Spline:
    knots = np.unique(np.r_[0, np.searchsorted(z[:-1], FIRST_KNOTS), len(x) - 1])
    for _ in range(ROUNDS):
        spline = _closest(x, z, slack, knots)
        miss = np.abs(spline(x)[0] - z) / slack
        miss[knots] = 0
        piece = np.searchsorted(knots, np.arange(len(x)))
        order = np.lexsort((-miss, piece))
        worst = order[leading(piece[order])]
        worst = worst[miss[worst] > max(1, miss.max() / 4)]
        if not len(worst) or len(knots) > MOST_KNOTS:
            break
        # Knots that crowd together would turn the noise between them into a bump.
        low, high = knots[piece[worst] - 1], knots[piece[worst]]
        knots = np.union1d(knots, worst.clip(low + (high - low) // 3, high - (high - low) // 3))
    return spline


def quantiles(values: np.ndarray, weights: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, float]:
    """Quick quantiles of ``values`` (SCRAMBLES, n), with no smoothing, and their error."""
    order = np.argsort(values, axis=None)
    x, mass = values.ravel()[order], weights.ravel()[order] / weights.sum()
    below = np.cumsum(mass) - mass / 2
    at = np.interp(q, below, x)
    sums = np.array([np.einsum("rn,rn->r", weights, values <= level) for level in at])
    noise = np.sqrt((sums / weights.sum(axis=1)).var(axis=1, ddof=1) / SCRAMBLES)
    return at, _quantile_error(lambda levels: np.interp(levels, below, x), q, noise)


def _quantile_error(
    ppf: Callable[[np.ndarray], np.ndarray], q: np.ndarray, noise: np.ndarray
) -> float:
    """In the units of `CDF.error`, from the standard errors of the CDF at ``q``."""
    return quantile_error(ppf, q, CONFIDENCE * noise) / QUANTILE_ALLOWANCE


class Smoothed(CDF):
    """A continuous distribution through a spline, between the ends of its support."""

    def __init__(self, fit: ScoreSpline, find_ends: Callable[[np.ndarray], np.ndarray]) -> None:
        """``find_ends`` widens the range of the values to the support."""
        super().__init__(fit.error)
        self._fit, self._find_ends = fit, find_ends

    @cached_property
    def _ends(self) -> np.ndarray:
        return self._find_ends(self._fit.seen)

    def _scores(self, x: np.ndarray) -> np.ndarray:
        fit, (low, high) = self._fit, self._ends
        return np.where(
            x < low, -np.inf, np.where(x >= high, np.inf, fit.spline(fit.abscissa.forward(x)[0])[0])
        )

    @ignore_fp_errors
    def cdf(self, x: np.ndarray) -> np.ndarray:
        return ndtr(self._scores(x))

    @ignore_fp_errors
    def sf(self, x: np.ndarray) -> np.ndarray:
        return ndtr(-self._scores(x))

    @ignore_fp_errors
    def density(self, x: np.ndarray) -> np.ndarray:
        fit, (low, high) = self._fit, self._ends
        place, stretch = fit.abscissa.forward(x)
        z, slope = fit.spline(place)
        density = _normal_density(z) * slope * stretch
        return np.where((x >= low) & (x <= high) & np.isfinite(x), density, 0)

    @ignore_fp_errors
    def ppf(self, q: np.ndarray) -> np.ndarray:
        fit, spline, z = self._fit, self._fit.spline, ndtri(q)
        inside = z.clip(spline.z[0], spline.z[-1])
        piece = np.searchsorted(spline.z[1:-1], inside)
        low, high = spline.x[piece], spline.x[piece + 1]
        at_ends = spline.z[piece] - inside, spline.z[piece + 1] - inside
        x = find_root(
            lambda at, rows: spline(at)[0] - inside[rows],
            *(low, high, *at_ends),
            width=RESOLUTION * (high - low),
            height=RESOLUTION,
        )
        x += (z - inside) / spline.slopes[np.where(z < inside, 0, -1)]
        x = fit.abscissa.inverse(x)
        return x if (x == x.clip(*fit.seen)).all() else x.clip(*self._ends)

    def plot_points(self) -> tuple[np.ndarray, np.ndarray]:
        knots, x = self._fit.spline.x, self.ppf(PLOT_LEVELS)
        fine = np.interp(np.arange(0, len(knots) - 1, 1 / 8), np.arange(len(knots)), knots)
        fine = self._fit.abscissa.inverse(fine)
        x = np.union1d(x, fine[(fine > x[0]) & (fine < x[-1])])
        return x, self.density(x)
