"""Find where the mass of each problem lies.

A scan covers the prior and forty orders of magnitude around it, and climbers start from the best
point of each region. Lines through the summit, and its mirror images, then look for other peaks.
Any sign of a second peak or of an awkward shape buys a far denser search. Distant points that could
still matter, as on a plateau or a heavy tail, are kept as a reach that the rule has to cover.
"""

from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxbayes.density import FLOOR, Density
from jaxbayes.grid.climb import climb
from jaxbayes.grid.peaks import (
    Peaks,
    admit,
    distinct,
    even_points,
    join,
    leading,
    spread,
    triangular,
    whiten,
)

SEARCH_COST = 3e4
"""Nanoseconds an evaluation, above which the search uses a subset of the rows."""
NEGLIGIBLE = 24.0
"""Nats of mass below the heaviest peak at which another is dropped."""
MOST_PEAKS, MOST_SPOTS = 200, 32
THOROUGH_ROUNDS = 5


class Effort(NamedTuple):
    scan: int  # points for each axis
    line: int  # points on each line through a peak
    starts: int


class Found(NamedTuple):
    """What the search saw, for each problem of a batch."""

    peaks: Peaks  # by problem, then by height
    reach: np.ndarray  # (count, 2, d): the lowest and highest coordinates that may matter

    def of(self, problem: int) -> "Found":
        """One problem's share, as a batch of one."""
        peaks = self.peaks.take(slice(*np.searchsorted(self.peaks.which, [problem, problem + 1])))
        return Found(peaks._replace(which=peaks.which * 0), self.reach[problem : problem + 1])


def search(density: Density, which: np.ndarray) -> Found:
    """Search the problems ``which``. Each gets at least one peak, if only one of zero density."""
    scout = density.thinned(SEARCH_COST) if density.cost > SEARCH_COST else density
    d = len(density.axes)
    # A lone cheap problem can afford dense lines, since a call's overhead outweighs them.
    line = int(np.clip(2e5 / (d * len(which) * (scout.cost + 10)), 256, 16384))
    effort = Effort(scan=256, line=line, starts=8 if d < 4 else 16)
    points, values = _scan(scout, which, effort)
    peaks = _trusted(scout, climb(scout, *_starts(scout, which, points, values, effort)))
    best = peaks.take(leading(peaks.which))
    rivals, probes, probed = _look_around(scout, best, effort)
    if len(rivals[0]):
        first = (each[: effort.starts * len(which)] for each in rivals)
        peaks = _trusted(scout, join([peaks, climb(scout, *first)]))

    doubt = np.unique(np.concatenate([peaks.which[~leading(peaks.which)], rivals[0]]))
    doubt = np.union1d(doubt, best.which[~best.smooth])
    if len(doubt):
        more = [_thorough(scout, peaks.take(peaks.which == problem)) for problem in doubt]
        peaks = join([peaks.take(~np.isin(peaks.which, doubt)), *more])
        peaks = peaks.take(np.argsort(peaks.which, kind="stable"))
    reach = np.tile(np.array([[np.inf], [-np.inf]]), (density.count, 1, d))
    seen = np.concatenate([points, probes], axis=2), np.concatenate([values, probed], axis=1)
    if scout is not density:
        peaks = _trusted(density, climb(density, *_heaviest(peaks, 10 * NEGLIGIBLE)[:3]))
    peaks = _heaviest(peaks, NEGLIGIBLE)
    _note_reach(density, peaks.take(leading(peaks.which)), *seen, reach)
    return Found(peaks, reach)


def _heaviest(peaks: Peaks, margin: float) -> Peaks:
    """Drop peaks that cannot matter, even to a second moment."""
    first = leading(peaks.which)
    if first.all():
        return peaks
    owner = np.cumsum(first) - 1
    mass = peaks.log_mass()
    starts = np.flatnonzero(first)
    mass = np.nan_to_num(mass - np.fmax.reduceat(mass, starts)[owner], nan=-np.inf)
    offset = (peaks.point - peaks.point[starts][owner]).clip(-1e100, 1e100)
    moment = np.exp(mass)[:, None] * (offset**2 + spread(peaks.frame) ** 2)
    share = (moment / np.add.reduceat(moment, starts)[owner]).max(axis=1)
    return peaks.take(first | (np.fmax(mass, np.log(share)) > -margin))


def _trusted(density: Density, peaks: Peaks) -> Peaks:
    """Distinct peaks, less those that rounding alone could have raised, where there are others."""
    peaks = distinct(peaks, MOST_PEAKS)
    if leading(peaks.which).all():
        return peaks
    sound = density.rounding(peaks.point.T[:, :, None], peaks.which)[:, 0] < 1e-2
    rough = np.flatnonzero(sound & ~peaks.smooth & (peaks.height > FLOOR))
    if len(rough):
        sound[rough] = (
            density.noise(peaks.point[rough].T[:, :, None], peaks.which[rough])[:, 0] < 0.1
        )
    return peaks.take(sound | ~np.isin(peaks.which, peaks.which[sound]))


@cache
def _pattern(kinds: tuple[str, ...], n: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spread offsets (d, n), and which of them are absolute rather than in prior widths."""
    d = len(kinds)
    signed = 2 * even_points(d, n) - 1
    bulk = np.arctanh(signed) * np.where(np.arange(n) % 4 == 1, 4.0, 1.2)
    decades = np.sign(signed) * 10 ** np.sinh(3.7 * (2 * np.abs(signed) - 1))
    remote = np.where(np.array(kinds)[:, None] == "log", np.sinh(4.5 * signed), decades)
    absolute = (np.arange(n) % 2 == 0) & (np.random.default_rng(0).random((d, n)) < 0.8)
    return np.where(absolute, remote, bulk), absolute


def _scan(density: Density, which: np.ndarray, effort: Effort) -> tuple[np.ndarray, np.ndarray]:
    kinds = tuple(axis.kind for axis in density.axes)
    offsets, absolute = (each[:, None] for each in _pattern(kinds, effort.scan * len(kinds)))
    centre, width = (each[:, which, None] for each in density.prior_box())
    points = admit(density.axes, np.where(absolute, offsets, centre + width * offsets))
    return points, density.log_density(points, which)


@cache
def _regions(kinds: tuple[str, ...], n: int, most: int) -> np.ndarray:
    """Split the scan into about ``most`` regions of equal size by repeated halving."""
    offsets = _pattern(kinds, n)[0]
    members = np.arange(n)[None]
    for level in range(int(np.log2(most))):
        order = np.argsort(offsets[level % len(kinds)][members], axis=1)
        members = np.take_along_axis(members, order, axis=1).reshape(2 * len(members), -1)
    return members


def _starts(
    density: Density, which: np.ndarray, points: np.ndarray, values: np.ndarray, effort: Effort
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Starts for a climb: the best point of each region, and the best that a valley cuts off.

    A small peak in the shadow of a great one is never the best of its region. But on its slopes, a
    step towards the great one leads down.
    """
    members = _regions(tuple(axis.kind for axis in density.axes), values.shape[1], effort.starts)
    rows, regions = np.arange(len(which))[:, None], np.arange(len(members))
    index = members[regions, values[:, members].argmax(axis=2)]
    usable = values[rows, index] > -np.inf
    usable[:, 0] |= ~usable.any(axis=1)

    best = points[:, rows, values.argmax(axis=1)[:, None]]
    nearer = density.log_density(admit(density.axes, points + 0.05 * (best - points)), which)
    apart = np.where((nearer < values - 1e-9 * np.abs(values)) & (values > FLOOR), values, -np.inf)
    apart[rows, index] = -np.inf
    others = members[regions, apart[:, members].argmax(axis=2)]
    index, usable = np.hstack([index, others]), np.hstack([usable, apart[rows, others] > -np.inf])
    row, region = np.nonzero(usable)
    start = points[:, row, index[row, region]].T
    centre, width = (each.T[which[row]] for each in density.prior_box())
    log = np.array([axis.kind == "log" for axis in density.axes])
    steps = np.where(log, np.minimum(width, 1.0), np.maximum(width, np.abs(start - centre)))
    return which[row], start, 0.3 * steps[:, :, None] * np.eye(len(log))


@cache
def _line_pattern(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Offsets in a peak's own widths, out to the float range, and offsets in prior widths."""
    out = np.concatenate([np.sinh(np.linspace(0.1, 12, n // 4 - 16)), np.geomspace(1e6, 1e140, 16)])
    return np.concatenate([-out[::-1], out]), 1.5 * np.arctanh(np.linspace(-1, 1, n // 2 + 2)[1:-1])


@cache
def _mirrors(d: int) -> np.ndarray:
    """Swaps of two coordinates and changes of sign: the usual symmetries of a likelihood."""
    unit = np.eye(d)
    maps = [-unit] + [unit - 2 * np.outer(row, row) for row in unit]
    for i, j in combinations(range(d), 2):
        maps += [unit - np.outer(unit[i] - unit[j], unit[i] - unit[j])]
        maps += [unit - 2 * np.diag(unit[i] + unit[j])]
    return np.array(maps)


def _known_spots(density: Density) -> np.ndarray:
    """Coordinates (d, n) where a narrow peak is likeliest: zero, and those that the model names."""
    spots = np.zeros((len(density.axes), 1 + MOST_SPOTS * (density.count == 1)))
    for axis in range(len(spots) if density.count == 1 else 0):
        breaks = np.unique(density.breaks(axis))
        breaks = np.concatenate([breaks, (breaks[1:] + breaks[:-1]) / 2])[:MOST_SPOTS]
        spots[axis, : len(breaks)] = breaks
    return spots


def _look_around(
    density: Density, peaks: Peaks, effort: Effort
) -> tuple[tuple[np.ndarray, np.ndarray, np.ndarray], np.ndarray, np.ndarray]:
    """Starts that may lead to other peaks, and the outlying points seen with their values."""
    p, d = peaks.point.shape
    own, prior = _line_pattern(effort.line)
    centre, width = (each[:, peaks.which].T[:, :, None] for each in density.prior_box())
    sd = spread(peaks.frame)[:, :, None]
    known = _known_spots(density)
    spots = [peaks.point[:, :, None] + sd * own, centre + width * prior, centre, known + 0 * sd]
    along = np.concatenate(spots, axis=2)
    admit(density.axes, along.swapaxes(0, 1))
    along.sort(axis=2, kind="stable")
    n = along.shape[2]
    mirrors = _mirrors(d)
    points = np.empty((d, p, d * n + len(mirrors)))
    points[...] = peaks.point.T[:, :, None]
    for axis in range(d):
        points[axis, :, axis * n : (axis + 1) * n] = along[:, axis]
    points[:, :, d * n :] = (mirrors @ peaks.point.T).transpose(1, 2, 0)
    values = density.log_density(admit(density.axes, points), peaks.which)

    # A bump is where a line turns from rising to falling, by more than rounding could explain.
    lines = values[:, : d * n].reshape(p, d, n)
    rise = np.diff(lines, axis=2)
    rising = (rise > 1e-12 * np.abs(lines[:, :, 1:])) & (lines[:, :, 1:] > FLOOR)
    repeated = np.diff(along, axis=2) <= 1e-9 * sd  # as when a prior is centred on zero
    latest = np.maximum.accumulate(np.where(repeated, 0, np.arange(n - 1)), axis=2)
    rising = np.take_along_axis(rising, latest, axis=2)
    # A point that repeats the one before it decides nothing.
    line, step = np.nonzero((along[:, :, 1:] != along[:, :, :-1]).reshape(p * d, -1))
    rising = rising.reshape(p * d, -1)[line, step]
    top = np.flatnonzero(rising[:-1] & ~rising[1:] & (line[:-1] == line[1:]))
    candidate = np.zeros(values.shape, bool)
    candidate[line[top] // d, line[top] % d * n + step[top] + 1] = True
    candidate[:, d * n :] = values[:, d * n :] > peaks.height[:, None] - NEGLIGIBLE
    row, index = np.nonzero(candidate)
    start = points[:, row, index].T
    away = peaks.take(row).distance(start)
    # A mirror image that lies on this peak's own slope is no rival.
    fresh = np.where(
        index < d * n, (away > 1.5) | (values[row, index] > peaks.height[row] + 0.5), away > 12
    )
    order = np.flatnonzero(fresh)[np.argsort(-values[row, index][fresh], kind="stable")]
    rivals = peaks.which[row[order]], start[order], peaks.frame[row[order]]
    every = slice(0, d * n, max(1, n // 128))
    ends = (np.arange(d)[:, None] * n + np.r_[:16:3, n - 16 : n : 3]).ravel()
    seen = np.r_[every, ends]
    return rivals, points[:, :, seen], values[:, seen]


def _thorough(density: Density, peaks: Peaks) -> Peaks:
    """Search one awkward problem harder, until a round finds no new peak that matters."""
    d = len(density.axes)
    size = 2 ** int(np.clip(np.log2(1e8 / (d * (density.cost + 500))), 9, 15))
    smooth = peaks.smooth.any()
    effort = Effort(scan=size, line=size, starts=min(size // 16, 128 if smooth else 16))
    which = peaks.which[:1]
    starts = _starts(density, which, *_scan(density, which, effort), effort)
    peaks = _trusted(density, join([peaks, climb(density, *starts)]))
    visited = peaks.take(slice(0))
    for _ in range(THOROUGH_ROUNDS):
        heavy = _heaviest(peaks, NEGLIGIBLE)
        if d > 3 and len(visited.which):  # on many axes, the rough peaks of one mass never run out
            heavy = heavy.take(heavy.smooth)
        fresh = heavy.take(~_near_any(visited, heavy.point)).take(slice(4))
        if not len(fresh.which):
            break
        visited = join([visited, fresh])
        rivals = _look_around(density, fresh, effort)[0]
        new = np.flatnonzero(~_near_any(peaks, rivals[1][:4096]))[: 2 * effort.starts]
        if len(new):
            peaks = _trusted(density, join([peaks, climb(density, *(r[new] for r in rivals))]))
    return _pooled(density, peaks)


def _pooled(density: Density, peaks: Peaks) -> Peaks:
    """Merge rough peaks that see each other across level ground, as the corners of a plateau do."""
    d = len(density.axes)
    around = peaks.point[:, :, None] + peaks.frame @ np.hstack([np.eye(d), -np.eye(d)])
    sides = density.log_density(admit(density.axes, around.transpose(1, 0, 2)), peaks.which)
    # A point on a curved ridge looks like a peak from close by, but is far steeper an sd away.
    gentle = sides.reshape(-1, 2, d).max(axis=1).min(axis=1) > peaks.height - 3
    peaks = peaks._replace(smooth=peaks.smooth & gentle)
    kept, rest = [peaks.take(peaks.smooth)], peaks.take(~peaks.smooth)
    while len(rest.which) > 1:
        first = rest.take(slice(1))
        way = (rest.point - first.point).T[:, :, None] * np.linspace(0.03, 0.97, 15)
        path = admit(density.axes, first.point.T[:, :, None] + way)
        level = density.log_density(path, rest.which).min(axis=1) > max(first.height[0] - 3, FLOOR)
        level[0] = True
        points = rest.point[level]
        moves = np.hstack([*rest.frame[level], (points - points.mean(axis=0)).T])
        frame = triangular(moves / np.sqrt(len(points)))[None]
        middle = admit(density.axes, points.mean(axis=0)[:, None, None])
        flat = density.log_density(middle, first.which)[0, 0] > first.height[0] - 0.5
        kept.append(first._replace(frame=frame, point=middle[:, 0].T if flat else first.point))
        rest = rest.take(~level)
    peaks = join([*kept, rest])
    return peaks.take(np.argsort(-peaks.height, kind="stable"))


def _near_any(peaks: Peaks, points: np.ndarray) -> np.ndarray:
    z = whiten(peaks.frame, points.T - peaks.point[:, :, None])
    return ((z * z).sum(axis=1) < 4).any(axis=0)


def _note_reach(
    density: Density, best: Peaks, points: np.ndarray, values: np.ndarray, reach: np.ndarray
) -> None:
    """Widen ``reach`` to the distant points whose surroundings could move a mean or an sd."""
    sd = spread(best.frame)
    row, index = np.nonzero(values > best.height[:, None] - 1000)
    far = np.abs(points[:, row, index].T - best.point[row]) / sd[row]
    keep = far.max(axis=1, initial=0) > 20
    if not keep.any():
        return
    row, index, far = row[keep], index[keep], far[keep]
    which, at = best.which[row], points[:, row, index]
    middle = best.point[row].T
    trio = density.values(np.stack([at, middle, middle + sd[row].T], axis=2), which)
    moved = np.abs(trio[..., 0] - trio[..., 1]) / np.abs(trio[..., 2] - trio[..., 1])
    lever = np.log(np.clip(np.nan_to_num(moved), 1, 1e150)).max(axis=0)
    weight = np.log(np.maximum(far, 1)).sum(axis=1) + 2 * lever - best.height[row]
    matter = np.flatnonzero(values[row, index] + weight > -16)
    if len(matter):
        # The values may have come from a subset of the rows, or from rounding alone.
        again = at[:, matter, None], which[matter]
        real = (density.log_density(*again)[:, 0] + weight[matter] > -16) & (
            density.rounding(*again)[:, 0] < 1e-2
        )
        matter = matter[real]
        np.minimum.at(reach[:, 0], which[matter], at[:, matter].T)
        np.maximum.at(reach[:, 1], which[matter], at[:, matter].T)
