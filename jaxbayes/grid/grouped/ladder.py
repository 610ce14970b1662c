"""The rule for smooth shared parameters: ever finer lattices, until two in a row agree.

A shared point costs a line for every group. So the lattices are judged against each other, which
needs half as many nodes on each axis as a lattice that vouches for itself, and each tells the next
which of its nodes are too faint to evaluate. Peaks that lie apart get a lattice each, and share out
the density smoothly between them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp

from jaxbayes.density import FLOOR
from jaxbayes.grid.grouped.clouds import LOWEST, Cloud
from jaxbayes.grid.grouped.collapsed import Collapsed
from jaxbayes.grid.grouped.lines import Integrals
from jaxbayes.grid.grouped.polynomials import log_interpolated
from jaxbayes.grid.lattice import (
    STRETCH,
    Lattice,
    Shape,
    _better,
    _nodes,
    first_shape,
    measure,
    stretch,
    unlaid,
)
from jaxbayes.grid.peaks import EPS, Peaks, triangular, whiten
from jaxbayes.grid.place import ONE_PEAK
from jaxbayes.grid.search import Found

MOST_PEAKS = 6
RUNGS = 12
FAINT = 1e-3
"""The share of the aim that the nodes which are skipped may hold between them."""
WORTH_SKIPPING = 2e7
"""Nanoseconds of evaluation below which a lattice is evaluated in full."""


class Rung(NamedTuple):
    """One rule's answers. The scalars are the shared ones, and then each distinct group's effect."""

    cloud: Cloud
    log_evidence: float
    mean: np.ndarray
    sd: np.ndarray
    error: float


class Tally:
    """Adds up the effects' moments and the lines' errors over shared points."""

    def __init__(self, density: Collapsed, summit: Integrals) -> None:
        self.density = density
        self.centre = np.nan_to_num(summit.mean, posinf=0, neginf=0)[:, None]
        self.unit = np.where(summit.sd > 0, summit.sd, 1.0)[:, None]
        if any(block.axis.kind == "integer" for block in density.split.blocks):
            self.unit = np.maximum(self.unit, 0.5)
        self.sums, self.error, self.total = np.zeros((2, len(self.centre))), 0.0, 0.0

    def add(
        self, points: np.ndarray, log_volumes: np.ndarray, weighted: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log weight of each point, and how far out it puts any effect, in sds at the summit.

        If ``weighted``, the volumes already hold the density.
        """
        logs, lever = np.empty((2, points.shape[1]))
        for some, sweep in self.density.sweeps(points, moments=True):
            logs[some] = log_volumes[some] + (0 if weighted else sweep.logs)
            weights = np.exp(logs[some] - self.density.summit)
            live = (sweep.logs > self.density.summit - 100) & (weights > 0)
            moved = np.where(live, sweep.lines.mean - self.centre, 0)
            second = np.where(live, moved**2 + sweep.lines.sd**2, 0)
            self.sums += moved @ weights, second @ weights
            self.error += np.where(live, sweep.error.clip(0, 1), 0) @ weights
            self.total += weights.sum()
            lever[some] = np.sqrt(np.nan_to_num(second / self.unit**2, posinf=0).max(axis=0))
        return logs, lever

    def rung(self, cloud: Cloud, error: float) -> Rung:
        """The answers, from a cloud whose weights are not yet normalised."""
        log_evidence = float(logsumexp(cloud.log_weights))
        lattices = tuple(each._replace(logs=each.logs - log_evidence) for each in cloud.lattices)
        cloud = Cloud(cloud.points, cloud.log_weights - log_evidence, lattices, cloud.index)
        weights = np.exp(cloud.log_weights)
        values = self.density.values(cloud.points) if len(cloud.points) else cloud.points
        values = np.where(weights > 1e-40, values, 0)
        mean = values @ weights
        first, second = self.sums / self.total
        spread = np.where(np.isinf(second), np.inf, np.sqrt(np.maximum(second - first**2, 0)))
        sd = np.append(np.sqrt((values - mean[:, None]) ** 2 @ weights), spread)
        mean = np.append(mean, self.centre[:, 0] + first)
        rounding = np.nan_to_num(EPS * np.abs(mean) / sd, posinf=0).clip(0, 1e-6).max()
        return Rung(cloud, log_evidence, mean, sd, error + self.error / self.total + rounding)


def leaders(density: Collapsed, found: Found) -> Peaks | None:
    """The peaks that each get a lattice, or None if the posterior is too awkward for lattices."""
    if any(a.kind == "integer" or len(density.breaks(i)) for i, a in enumerate(density.axes)):
        return None
    kept, rest = [], np.arange(len(found.peaks.which))
    while len(rest):
        first, others = found.peaks.take(rest[:1]), found.peaks.take(rest)
        kept.append(rest[0])
        near = first.distance(others.point) < ONE_PEAK
        near &= (others.distance(first.point) < 2 * ONE_PEAK) | ~others.smooth
        rest = rest[1:][~near[1:]]
    peaks = found.peaks.take(np.array(kept))
    return peaks if peaks.smooth.all() and len(kept) <= MOST_PEAKS else None


def rungs(
    density: Collapsed, summit: Integrals, peaks: Peaks, found: Found, aim: float, budget: float
) -> Iterator[Rung]:
    """Ever finer answers, each with its distance from the one before, while the budget lasts."""
    d, frames = len(density.axes), triangular(peaks.frame)
    least = first_shape(d, aim)
    extent = np.full(d, least.step * least.last[0])
    step = 4 / max(-np.log10(aim), 3)
    shapes = [Shape.covering(step, -extent, extent)] * len(frames)
    guides: list[tuple[Lattice, np.ndarray] | None] = [None] * len(frames)
    previous, gap = None, np.inf
    for attempt in range(RUNGS):
        lattices = [
            unlaid(np.zeros(1, int), peaks.point[i : i + 1], frames[i : i + 1], shape)
            for i, shape in enumerate(shapes)
        ]
        plans = [_plan(each, guide, density.cost, aim) for each, guide in zip(lattices, guides)]
        budget -= density.cost * sum(wanted.sum() for _, wanted in plans)
        if budget < 0 and attempt > 2:
            return
        tally, parts, cuts, sizes = Tally(density, summit), [], [], []
        for i, (logs, wanted) in enumerate(plans):
            points, lever = lattices[i].points()[:, 0], np.zeros(len(logs))
            volumes = _nodes(shapes[i])[1] + np.linalg.slogdet(frames[i])[1]
            volumes = volumes[wanted] + _shares(peaks, frames, points[:, wanted])[i]
            logs[wanted], lever[wanted] = tally.add(points[:, wanted], volumes)
            lattices[i] = lattices[i]._replace(logs=logs[None])
            parts.append((points, logs, wanted & (logs > FLOOR)))
            values = np.vstack([density.values(points), lever + 1e3])[:, None]
            result, ripple, shares = measure(lattices[i], values, True)
            z = np.nan_to_num((values[:, 0] - result.mean.T) / result.scale.T)
            guides[i] = lattices[i], np.log1p(np.minimum(z * z, 1e100).max(axis=0))
            cuts.append(result.error[0] - ripple[0])
            sizes.append(([share[0] for share in shares], result.log_evidence[0]))
        points, logs, kept = (np.concatenate(each, axis=-1) for each in zip(*parts))
        portions = np.exp(log_softmax([log_mass for _, log_mass in sizes]))
        cut = float(portions @ cuts)
        rung = tally.rung(
            Cloud(points[:, kept], logs[kept], tuple(lattices), np.flatnonzero(kept)), cut
        )
        if not np.isfinite(rung.error):
            return
        before, gap = gap, _distance(rung, previous) if previous else np.inf
        # Slow convergence, as at a kink, leaves more error than the last step removed.
        covered = _covers(lattices, found)
        yield rung._replace(
            error=rung.error + gap * (2 if gap > before / 4 else 1) if covered else np.inf
        )
        previous = rung if cut < 30 * aim else None
        step *= 1.0 if previous is None else 0.7 if d < 3 and density.cost < 1e6 else 0.8
        for i, ((shares, _), portion) in enumerate(zip(sizes, portions)):
            wider = _better(shapes[i], 0.0, shares, min(3 * aim / max(portion, 1e-30), 1.0))
            if wider is None:
                return
            low, high = wider.step * np.array([wider.first, wider.last])
            spare = 0.3 * step if covered else -2.0
            shapes[i] = Shape.covering(step, low + spare, high - spare)


def _shares(peaks: Peaks, frames: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The log of each peak's share (p, n) of the density at each point."""
    if len(frames) == 1:
        return np.zeros((1, points.shape[1]))
    t = STRETCH * np.arcsinh(whiten(frames, points - peaks.point[:, :, None]) / STRETCH)
    return log_softmax(peaks.height[:, None] - (t * t).sum(axis=1) / 2, axis=0)


def _plan(
    lattice: Lattice, guide: tuple[Lattice, np.ndarray] | None, cost: float, aim: float
) -> tuple[np.ndarray, np.ndarray]:
    """The log weights that the last lattice predicts, and the nodes that are worth evaluating."""
    count = int(np.prod(lattice.shape.counts))
    if guide is None or count * cost < WORTH_SKIPPING:
        return np.zeros(count), np.ones(count, bool)
    old, lever = guide
    top, outside = old.logs.max(), np.zeros(lattice.shape.counts, bool)
    both = np.maximum(old.logs[0] - top, -LOWEST) + np.array([0 * lever, lever])
    both = both.reshape(2, *old.shape.counts)
    for axis, (known, x) in enumerate(zip(old.shape.ticks(), lattice.shape.ticks())):
        both = log_interpolated(np.moveaxis(both, 1, -1), known, x)
        np.moveaxis(outside, axis, 0)[(x < known[0]) | (x > known[-1])] = True
    logs, sizes = both.reshape(2, -1)
    sizes = np.exp(sizes)
    order = np.argsort(sizes)
    wanted = np.ones(count, bool)
    wanted[order[np.cumsum(sizes[order]) < FAINT * aim * np.exp(logs).sum()]] = False
    logs += top + len(lattice.shape.counts) * np.log(lattice.shape.step / old.shape.step)
    return np.where(outside.ravel(), logs - 3, logs), wanted


def _distance(a: Rung, b: Rung) -> float:
    # A class that is all but certain has an sd near 0, and is right if its probability is.
    unit = np.maximum(a.sd, 1e-9 * np.abs(a.mean) + 1e-300)
    unit = np.where(np.abs(a.mean - np.rint(a.mean)) < 3 * a.sd**2, np.maximum(unit, 0.01), unit)
    gaps = np.maximum(np.abs(a.mean - b.mean), np.abs(a.sd - b.sd)) / unit
    return max(abs(a.log_evidence - b.log_evidence), float(np.nan_to_num(gaps).max(initial=0)))


def _covers(lattices: list[Lattice], found: Found) -> bool:
    """Whether the lattices come near the distant points that the search said may matter."""
    low, high = found.reach[0]
    ends = []
    for _, centre, frame, shape, _ in lattices:
        extent = stretch(shape.step * np.maximum(np.negative(shape.first), shape.last))
        ends += [centre[0] + way * 3 * np.abs(frame[0]) @ extent for way in (-1, 1)]
    return bool((low >= np.min(ends, axis=0)).all() and (high <= np.max(ends, axis=0)).all())
