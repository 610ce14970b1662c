"""The means, sds and quantiles of outcomes that have a density, but no CDF or no moments.

The predictive density p(y) = E[p(y | theta)] has one dimension. It is found on a trapezoid grid
about its mode, once for each of several independent samples of theta. Its total must be 1, which
shows whatever the grid has missed. No sample shows that a moment diverges, so that is judged apart.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit, log_expit

from jaxbayes._core.density import Axis
from jaxbayes._core.views import View
from jaxbayes._inference.predictive_mixture import PredictiveMixtures
from jaxbayes._inference.replicated_rows import MOST_ERROR, averaged
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.interpolation import calculus
from jaxbayes._numerics.roots import invert_cubic
from jaxbayes._numerics.samples import logsumexp
from jaxbayes._search.modes import Modes
from jaxbayes._search.optimise import maximise
from jaxbayes._solution.rule import Replicates

STEP, EXTENT, STRETCH = 0.3, 16.0, 1.5
"""The nodes lie at STRETCH sinh(t / STRETCH) sds, for t at these steps: out to 30,000."""
ATTEMPTS, ENOUGH = 3, MOST_ERROR / 2
"""Rows with a larger error are tried again, on a finer grid or a larger sample."""
REMOTE = 1e-12
"""What a variance owes to lighter nodes, or to the last ones, counts as error: it may diverge."""
MISSED = 1e3
"""Mass that two grids both lack may be a narrow mode far away, so it counts so many times over."""
LOCATING = slice(2, None, 4)
"""Of the bulk of the posterior, the points whose mixture places the grid."""
LOG_SIZES = np.arange(28.0, 701, 32)
"""Of the values at which a conditional moment's integrand is seen. Its largest stands for it, which
suits only a tail that is so long that it may overflow."""


class _Outcomes(View):
    """The rough predictive density of each member, on a coordinate that has no bounds."""

    def __init__(self, site: PredictiveMixtures, members: np.ndarray) -> None:
        super().__init__(site.fitted.target)
        self.axes, self.count = (Axis("outcome", "linear"),), len(members)
        self.site, self.members, self.ends = site, members, np.array(site.support(members))

    def outcome(self, u: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values at coordinates (n, rows), and the logs of their derivatives."""
        low, high = self.ends[:, rows]
        cases = [np.isfinite(high - low), np.isfinite(low), np.isfinite(high)]
        values = [low + (high - low) * expit(u), low + np.exp(u), high - np.exp(-u)]
        logs = [np.log(high - low) + log_expit(u) + log_expit(-u), u, -u]
        return np.select(cases, values, u), np.select(cases, logs, 0.0)

    def log_terms(self, u: np.ndarray, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The conditional log densities (n, rows, m) of the coordinates, at points (d, m)."""
        y, log_slope = self.outcome(u, rows)
        logs = self.site["log_prob"](points[:, None], self.members[rows], y) + log_slope[..., None]
        return np.where(logs < np.inf, logs, -np.inf)

    def log_density(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        assert which is not None
        bulk = self.site.solution.bulk[:, LOCATING]
        return logsumexp(self.log_terms(points[0].T, which, bulk), axis=2).T

    def modes(self) -> Modes:
        centre, spread, _ = self.site.guess(self.members)
        free = np.isinf(self.ends).all(axis=0)
        start, scale = np.where(free, [centre, spread], [[0.0], [1.0]])
        starts = Modes.starts(np.arange(self.count), start[:, None], scale[:, None, None])
        return maximise(self, starts).by_problem()


def density_rows(
    site: PredictiveMixtures, members: np.ndarray, q: np.ndarray, samples: Iterator[Replicates]
) -> Estimate:
    """Summary rows and their errors, from ever larger samples of the parameters."""
    outcomes = _Outcomes(site, members)
    modes, sample, step = outcomes.modes(), next(samples), STEP
    table = Estimate(np.full((len(members), 2 + len(q)), np.nan), np.full(len(members), np.inf))
    for _ in range(ATTEMPTS):
        (rows, noise), of_grid = _on_grid(outcomes, modes, q, sample, step)
        table.value[modes.problem], table.error[modes.problem] = rows, noise + of_grid
        if not (again := (noise + of_grid > ENOUGH) & (of_grid < np.inf)).any():
            break
        modes = modes.take(again)
        if of_grid[again].sum() > noise[again].sum():
            step /= 2
        else:
            sample = next(samples, sample)
    return table


def with_remote_tails(
    site: PredictiveMixtures, members: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same means and sds, but for those that diverge where the parameters are extreme."""
    moving = np.array([site.aspects[end].varies for end in ("low", "high")])
    signs = np.array([-1.0, 1.0])[np.isinf(site.support(members)).any(axis=1) | moving]
    y = np.outer(signs, np.exp(LOG_SIZES)).reshape(-1, 1).repeat(len(members), axis=1)

    def moments(points: np.ndarray) -> np.ndarray:
        logs = site["log_prob"](points.reshape(len(points), 1, -1), members, y)
        logs = np.where(logs < np.inf, logs, -np.inf).reshape(len(signs), len(LOG_SIZES), -1)
        terms = logs + np.outer([2, 3], LOG_SIZES)[:, None, :, None]
        largest = terms.max(axis=2)
        cut_off = (terms[:, :, -1] == largest) & (largest > -np.inf)
        return np.where(cut_off, np.inf, 1 + np.exp(largest)).reshape(-1, *points.shape[1:])

    if not len(signs):
        return mean, sd
    verdicts = np.broadcast_to(site.solution.remote_tails(moments), 2 * len(signs) * len(members))
    first, second = verdicts.reshape(2, len(signs), -1)
    first = (signs[:, None] * first).sum(axis=0)
    return mean + first, sd + second.sum(axis=0) + np.abs(first)


def _on_grid(
    outcomes: _Outcomes, modes: Modes, q: np.ndarray, sample: Replicates, step: float
) -> tuple[Estimate, np.ndarray]:
    """Summary rows, and the errors of their grids, which are inf if a moment may diverge."""
    t = step * np.arange(-(last := round(EXTENT / step)), last + 1)
    rows, centre, width = modes.problem, modes.point[:, 0], np.abs(modes.cov_sqrt[:, 0, 0])

    def coordinates(t: np.ndarray) -> np.ndarray:
        return centre + width * STRETCH * np.sinh(t / STRETCH)

    u, slopes = coordinates(t[:, None]), width * np.cosh(t[:, None] / STRETCH)
    pairs = zip(sample.points.swapaxes(0, 1), sample.weights)
    density = np.array([np.exp(outcomes.log_terms(u, rows, x)) @ w / w.sum() for x, w in pairs])
    density = np.maximum(density, 0) * slopes  # (replicates, nodes, rows)
    y = np.where(density.any(axis=0), outcomes.outcome(u, rows)[0], 0)
    _, mean, variance = _moments(density, y)
    places = _quantiles(t, np.moveaxis(density, 1, -1), q)
    quantiles = outcomes.outcome(coordinates(places), rows)[0]
    table = averaged(np.concatenate([mean, variance, quantiles], axis=1))

    density = density.mean(axis=0, keepdims=True)
    (total, middle, spread), (other_total, other_middle, other_spread) = (
        (x[0, 0] for x in _moments(every * step * density[:, ::every], y[::every]))
        for every in (1, 2)
    )
    gaps = [
        total - 1,
        (middle - other_middle) / np.sqrt(spread),
        np.sqrt(other_spread / spread) - 1,
    ]
    missed = np.maximum(np.abs(total - 1) - np.abs(total - other_total), 0)
    far = (step * density[0] < REMOTE) | (np.abs(t) > EXTENT - 1)[:, None]
    share = (far * step * density[0] * (y - middle) ** 2).sum(axis=0) / spread
    error = np.abs(gaps).max(axis=0) + MISSED * missed + share
    return table, np.where((share < MOST_ERROR / 10) & (error < np.inf), error, np.inf)


def _moments(density: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """The sum, mean and variance (r, 1, k) of weights (r, n, k) on values (n, k)."""
    total = density.sum(axis=1, keepdims=True)
    mean = (density * y).sum(axis=1, keepdims=True) / total
    return total, mean, (density * (y - mean) ** 2).sum(axis=1, keepdims=True) / total


def _quantiles(t: np.ndarray, density: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Those (r, len(q), k) of densities (r, k, n) at even steps, by a cubic within each cell."""
    cells = np.maximum(density @ calculus(t).cells, 0)
    through = cells.cumsum(axis=-1)
    levels, step = through[..., -1:] * q, t[1] - t[0]
    cell = (through[..., None, :-1] < levels[..., None]).sum(axis=-1)
    mass, end, left, right = (
        np.take_along_axis(x, cell, axis=-1) for x in (cells, through, density, density[..., 1:])
    )
    share = invert_cubic(1 - (end - levels) / mass, left * step / mass, right * step / mass)
    return (t[cell] + step * share).swapaxes(1, 2)
