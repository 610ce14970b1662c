"""Several transports that share a posterior, and how they are refitted to weighted points.

A node is weighed against the density of the whole mixture, whichever part laid it. So the parts may
overlap, and two broad ones can guard against mass where the fitted ones do not look.
"""

from dataclasses import dataclass

import numpy as np

from jaxbayes.density import Density
from jaxbayes.grid.peaks import Peaks
from jaxbayes.grid.sobol.points import SCRAMBLES, STRIDE
from jaxbayes.grid.sobol.transport import Transport
from jaxbayes.grid.sobol.warps import effective

GUARD_SHARES = np.array([0.02, 0.004])
"""Of a widened copy of the whole posterior, and of the prior."""
GUARD_WIDTH, GUARD_FREEDOM, PEAK_FREEDOM = 1.5, 3.0, 7.0
MOST_PARTS = 128
NEGLIGIBLE_SHARE = 1e-7
"""Of the mass, with its leverage on the moments counted in, below which a part is dropped."""
FIT_POINTS = 6000
"""The most points that one part is fitted to."""


def log_sum(logs: np.ndarray) -> np.ndarray:
    """``logsumexp`` over the first axis, without the overhead of SciPy's."""
    top = np.maximum(logs.max(axis=0, initial=-np.inf), -1e300)
    return np.log(np.exp(logs - top).sum(axis=0)) + top


def thin(weights: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights of about ``most`` points that stand for all. Heavy ones are all kept."""
    if len(weights) <= 1.5 * most:
        index = np.flatnonzero(weights > 1e-12 * weights.max())
        return index, weights[index]
    least = weights.sum() / most
    for _ in range(3):
        least *= max(np.minimum(weights, least).sum() / least / most, 1e-2)
    index = np.flatnonzero(np.diff(np.floor(np.cumsum(np.minimum(weights / least, 1))), prepend=0))
    return index, np.maximum(weights[index], least)


def temper(logs: np.ndarray, wanted: float, base: np.ndarray | float = 0.0) -> np.ndarray:
    """Weights ``exp(base + power * logs)``, with the highest power that leaves enough points."""
    logs = logs - logs.max()
    for power in 0.7 ** np.r_[:20, 20:200:4]:
        tempered = base + power * logs
        weights = np.exp(tempered - tempered.max())
        if effective(weights) >= wanted:
            break
    return weights


@dataclass(frozen=True)
class Mixture:
    """The fitted parts come first, and the two guards last."""

    parts: tuple[Transport, ...]
    shares: np.ndarray

    @staticmethod
    def of(fitted: list[Transport], mass: np.ndarray, whole: Transport, prior: Transport) -> "Mixture":
        centre, frame = whole.outline()
        guard = Transport.around(whole.axes, centre, GUARD_WIDTH * frame, GUARD_FREEDOM)
        shares = np.append(mass / mass.sum() * (1 - GUARD_SHARES.sum()), GUARD_SHARES)
        return Mixture((*fitted, guard, prior), shares)

    @staticmethod
    def on_peaks(density: Density, peaks: Peaks) -> "Mixture":
        mass = np.nan_to_num(peaks.log_mass(), nan=-np.inf)
        best = np.argsort(-mass, kind="stable")[:MOST_PARTS]
        parts = [
            Transport.around(density.axes, peaks.point[k], peaks.frame[k], PEAK_FREEDOM) for k in best
        ]
        # Laplace's estimates are too rough to starve any peak on their word.
        shares = np.exp((mass[best] - mass[best[0]]) / 4) + 0.01
        return Mixture.of(parts, shares, parts[0], on_prior(density))

    @property
    def fitted(self) -> tuple[Transport, ...]:
        return self.parts[: -len(GUARD_SHARES)]

    @property
    def cost(self) -> float:
        """Roughly the nanoseconds that laying and weighing one node takes."""
        return len(self.parts[0].axes) * (50.0 + 16 * len(self.fitted))

    def joined(self, others: list[Transport]) -> "Mixture":
        mass = np.append(self.shares[: len(self.fitted)], np.full(len(others), 0.5 / len(others)))
        return Mixture.of([*self.fitted, *others], mass, self.parts[0], self.parts[-1])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return log_sum(_log_parts(self.parts, self.shares, points))

    def refitted(self, points: np.ndarray, logs: np.ndarray, splits: int) -> "Mixture":
        """Fit to points with log weights by EM, after splitting the parts that serve worst."""
        parts, d = list(self.fitted), len(points)
        weights = np.exp(logs - logs.max())
        member = _membership(parts, self.shares[: len(parts)], points)
        if splits:
            parts, member = _split(parts, member, points, weights, splits)
        for sweep in range(1 if len(parts) == 1 else 3 if splits else 2):
            if sweep:
                member = _membership(parts, np.exp(member) @ weights, points)
            keep = np.exp(member) @ weights > NEGLIGIBLE_SHARE * weights.sum()
            parts, member = [part for part, kept in zip(parts, keep) if kept], member[keep]
            for k, own in enumerate(member):
                near = np.flatnonzero(own + logs > (own + logs).max() - 1e10)
                near = near[own[near] > min(-12, own[near].max() - 1)]
                wanted = min(12.0 * d, effective(np.exp(own[near])) / 4)
                index, kept = thin(temper(logs[near], wanted, own[near]), FIT_POINTS)
                parts[k] = parts[k].refitted(points[:, near[index]], kept)
        whole = parts[0]
        if len(parts) > 1:
            index, kept = thin(temper(logs, 12.0 * d), FIT_POINTS)
            whole = self.parts[-2].recentred(points[:, index], kept, GUARD_FREEDOM)
        mass = np.exp(member) @ weights
        return Mixture.of(parts, mass + 1e-4 * mass.sum(), whole, self.parts[-1])


def on_prior(density: Density) -> Transport:
    centre, width = (each[:, 0] for each in density.prior_box())
    return Transport.around(density.axes, centre, np.diag(width), GUARD_FREEDOM)


def _log_parts(
    parts: tuple[Transport, ...] | list[Transport], shares: np.ndarray, points: np.ndarray
) -> np.ndarray:
    logs = np.empty((len(parts), points.shape[1]))
    for start in range(0, points.shape[1], SCRAMBLES * STRIDE):
        some = slice(start, start + SCRAMBLES * STRIDE)
        for row, part in zip(logs, parts):
            row[some] = part.log_density(points[:, some])
    return logs + np.log(shares)[:, None]


def _membership(parts: list[Transport], shares: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The log probability (parts, n) that each point belongs to each part."""
    if len(parts) == 1:
        return np.zeros((1, points.shape[1]))
    logs = np.maximum(_log_parts(parts, shares, points), -1e4)
    return logs - log_sum(logs)


def _split(
    parts: list[Transport], member: np.ndarray, points: np.ndarray, weights: np.ndarray, count: int
) -> tuple[list[Transport], np.ndarray]:
    """Halve the parts whose weights are most uneven, across the way in which the heavy ones lie."""
    own = np.exp(member)
    excess = np.maximum(weights - np.median(weights), 0) ** 2
    trouble = own @ excess
    parts, rows = list(parts), list(member)
    for k in np.argsort(-trouble)[:count]:
        mass = own[k] * weights
        if trouble[k] < 0.2 * trouble.mean() or effective(mass) < 30 * len(points):
            continue
        y = parts[k].whiten(points).clip(-6, 6)
        whole = len(parts[k].steps)
        integers = points[parts[k].order[:whole]]
        offsets = integers - (integers @ mass / mass.sum())[:, None]
        minority = np.minimum((offsets > 0) @ mass, (offsets <= 0) @ mass) / mass.sum()
        if minority.max(initial=0) > 0.05:
            side = 50 * np.sign(offsets[minority.argmax()])
        else:
            side = 3 * np.linalg.eigh((y * (own[k] * excess)) @ y.T)[1][:, -1] @ y
        parts.append(parts[k])
        rows.append(member[k] - np.logaddexp(0, side))
        rows[k] = member[k] - np.logaddexp(0, -side)
    return parts, np.array(rows)
