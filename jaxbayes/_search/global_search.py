"""Find the modes of each problem of a batch, by multistart local maximisation.

1. Scan the prior and its surroundings, and maximise from the best point of each region.
2. Scan the lines through the highest mode, and maximise from every other maximum on them.
3. Search again, far more densely, each problem that showed a second mode or has no smooth one.
   This repeats from each new mode, and refines any line that oscillates.
4. Drop the modes that cannot matter. Note how far away other points could matter, as on a plateau
   or a heavy tail, so that the rule covers them.

A costly density is searched on a subsample of its rows, and the modes are then found again on all.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Density, project
from jaxbayes._numerics.arrays import VALUES_AT_ONCE, blocks, leading
from jaxbayes._numerics.linalg import triangular
from jaxbayes._search.cross_entropy import cross_entropy
from jaxbayes._search.line_scans import reach, scan_lines
from jaxbayes._search.modes import (
    MOST_MODES,
    NEGLIGIBLE,
    USABLE_ROUNDING,
    Modes,
    SearchResult,
    distinct,
    join,
    near_any,
    significant,
)
from jaxbayes._search.newton import STEPS, around, newton
from jaxbayes._search.optimise import maximise
from jaxbayes._search.oscillation import LineRefiner
from jaxbayes._search.scan import Scan, choose_starts, scan

SEARCH_COST = 3e4
"""Nanoseconds an evaluation, above which the search uses a subsample of the rows."""
FRUGAL_COST = 3e5
"""Above this, even on the subsample, a lone problem gets the frugal search."""
FEW_AXES = 3
"""With more, there are twice the starts, and one mass has endlessly many non-smooth maxima."""
LINES_WORK, LINES_OVERHEAD, LINE_SIZES = 2e5, 10.0, (256, 16384)
"""Nanoseconds for the first lines, and for each point besides its density, and the range of their
sizes. They are a small part of the quickest fit, and a cheap density gets denser ones."""
DENSE_WORK, DENSE_OVERHEAD, DENSE_SIZES = 1e8, 500.0, (2**9, 2**15)
"""The same for the scan and each line of the second search, which only a slow fit will need."""
LATER_LINES = 4
"""Past its highest few modes, each line of that search has so many times fewer points."""
DENSE_REGION, DENSE_STARTS, NON_SMOOTH_STARTS = 16, 128, 16
"""In that search: the fewest points an axis for each start, and the most starts if any mode is
smooth and if none is."""
MOST_CANDIDATES = 4096
"""The highest maxima on a round's lines that are compared with the known modes."""
MEASURED_ROUNDING = 0.1
"""Nats, above which a non-smooth mode is spurious. The measurement errs high, by about tenfold."""
PLATEAU, FLAT = 3.0, 0.5
"""Nats below a mode within which two points are on one plateau, and at which they are equal."""
PATH = np.linspace(0.03, 0.97, 15)
"""Shares of the way between two non-smooth modes, at which to look for a valley."""


class Effort(NamedTuple):
    """How hard to search. The defaults are those of an ordinary density."""

    scan: int = 256
    """Points for each axis."""
    line: int = 256
    """Points on each line through a mode."""
    starts: int = 8
    """Regions of the scan."""
    rounds: int = 5
    """The most times that lines are scanned through new modes."""
    modes_a_round: int = 4
    margin: float = 10 * NEGLIGIBLE
    """Nats of mass by which a subsample may misjudge a mode."""
    frugal: bool = False
    """For a single problem whose every evaluation is an integral or as costly. There is then no
    dense search, and populations are spent only on the highest non-smooth modes."""


FRUGAL = Effort(scan=64, line=128, rounds=2, modes_a_round=1, frugal=True)
ONE_MODE = Effort(scan=32, line=128, starts=1)
"""For a density that is known to have no other. Its lines show only how far the mass reaches."""


def search(
    density: Density,
    problems: np.ndarray,
    effort: Effort | None = None,
    *,
    subsample: Density | None = None,
    check: Callable[[Modes], object] | None = None,
) -> SearchResult:
    """Search these problems. Each gets at least one mode, if only one of zero density.

    ``subsample`` replaces the density's own. ``check`` is shown the first modes of the subsample,
    and may raise to end the search.
    """
    if (cheap := subsample) is None:
        cheap = density.subsampled(SEARCH_COST) if density.cost > SEARCH_COST else density
    effort = effort or _first_effort(cheap)
    scanned = scan(cheap, problems, effort.scan)
    starts = choose_starts(cheap, problems, scanned, effort.starts)
    modes = _add_modes(cheap, starts.take(slice(0)), starts, effort, check)

    best = modes.take(leading(modes.problem))
    lines = [
        scan_lines(cheap, best.take(block), effort.line)
        for block in blocks(len(problems), VALUES_AT_ONCE, len(density.axes) * effort.line)
    ]
    starts = join([part.starts for part in lines])
    modes = _add_modes(cheap, modes, starts.take(slice(effort.starts * len(problems))), effort)

    several = modes.problem[~leading(modes.problem)]
    awkward = np.unique(np.concatenate([several, starts.problem, best.problem[~best.smooth]]))
    parts = [modes.take(~np.isin(modes.problem, awkward))]
    unresolved: list[tuple[int, int]] = []
    for problem in awkward.tolist():
        refiner, known = LineRefiner(cheap, problem), modes.take(modes.problem == problem)
        if effort.frugal:
            hidden = refiner.starts(best, lines[0].lines).take(slice(effort.starts))
            parts.append(
                _follow(cheap, _add_modes(cheap, known, hidden, effort), best, effort, refiner)
            )
        else:
            parts.append(_dense_search(cheap, known, refiner))
        unresolved += refiner.unresolved
    modes = join(parts).by_problem() if len(awkward) else modes

    if cheap is not density:
        modes = _without_spurious(density, maximise(density, significant(modes, effort.margin)))
    modes = significant(modes, NEGLIGIBLE)
    points, logs = (np.concatenate(f, axis=-2) for f in zip(*(part.kept for part in lines)))
    scanned = Scan(np.dstack([scanned.points, points]), np.hstack([scanned.log_density, logs]))
    box = reach(density, modes.take(leading(modes.problem)), scanned)
    return SearchResult(modes, box, tuple(unresolved))


def search_within(restricted: Density, bulk: Modes, most: int) -> SearchResult | None:
    """Up to ``most`` modes inside an event, or None if no point inside it can be found."""
    result = search(restricted, np.zeros(1, int))
    modes = distinct(join([result.modes, maximise(restricted, bulk)]), most)
    return SearchResult(modes, result.reach) if modes.log_density[0] > LOG_ZERO else None


def _first_effort(density: Density) -> Effort:
    if density.cost > FRUGAL_COST and density.count == 1:
        return FRUGAL
    d = len(density.axes)
    line = int(np.clip(LINES_WORK / (d * (density.cost + LINES_OVERHEAD)), *LINE_SIZES))
    return Effort(line=line, starts=Effort().starts * (1 if d <= FEW_AXES else 2))


def _add_modes(
    density: Density,
    modes: Modes,
    starts: Modes,
    effort: Effort,
    check: Callable[[Modes], object] | None = None,
) -> Modes:
    """The distinct ones among ``modes`` and those that are reached from ``starts``."""
    if not len(starts.problem):
        return modes
    sparing = effort.frugal and all(axis.kind != "integer" for axis in density.axes)
    new = newton(density, starts, STEPS // 2) if sparing else maximise(density, starts, modes)
    if sparing:
        # An unfinished start counts only if it is clearly higher than any mode.
        highest = np.r_[modes.log_density, new.log_density[new.smooth], -np.inf].max()
        new = new.take(new.smooth | (new.log_density >= highest + FLAT))
    merged = _without_spurious(density, join([modes, new]))
    if check:
        check(merged)
    if sparing and not new.smooth.all():
        non_smooth = distinct(new.take(~new.smooth), effort.starts // 2)
        merged = _without_spurious(
            density, join([modes, new.take(new.smooth), cross_entropy(density, non_smooth)])
        )
    return merged


def _without_spurious(density: Density, modes: Modes) -> Modes:
    """Distinct modes, less those that rounding alone could have raised, where there are others."""
    modes = distinct(modes, MOST_MODES)
    if leading(modes.problem).all():
        return modes
    points = modes.point.T[:, :, None]
    sound = density.rounding(points, modes.problem)[:, 0] < USABLE_ROUNDING
    if len(non_smooth := np.flatnonzero(sound & ~modes.smooth & (modes.log_density > LOG_ZERO))):
        measured = density.measured_rounding(points[:, non_smooth], modes.problem[non_smooth])
        sound[non_smooth] = measured[:, 0] < MEASURED_ROUNDING
    return modes.take(sound | ~np.isin(modes.problem, modes.problem[sound]))


def _dense_search(density: Density, modes: Modes, refiner: LineRefiner) -> Modes:
    """Search one problem again, with as many points as its cost allows."""
    affordable = DENSE_WORK / (len(density.axes) * (density.cost + DENSE_OVERHEAD))
    size, problem = 2 ** int(np.log2(np.clip(affordable, *DENSE_SIZES))), modes.problem[:1]
    regions = min(size // DENSE_REGION, DENSE_STARTS if modes.smooth.any() else NON_SMOOTH_STARTS)
    effort = Effort(scan=size, line=size, starts=regions)
    starts = choose_starts(density, problem, scan(density, problem, size), regions)
    modes = _add_modes(density, modes, starts, effort)
    return _pooled(density, _follow(density, modes, modes.take(slice(0)), effort, refiner))


def _follow(
    density: Density, modes: Modes, visited: Modes, effort: Effort, refiner: LineRefiner
) -> Modes:
    """Scan the lines through one problem's modes that matter, until all have been ``visited``."""
    sparser = max(effort.line // LATER_LINES, min(effort.line, DENSE_SIZES[0]))
    for later in range(effort.rounds):
        heavy = significant(modes, NEGLIGIBLE)
        if len(density.axes) > FEW_AXES and len(visited.problem):
            heavy = heavy.take(heavy.smooth)
        fresh = heavy.take(~near_any(visited, heavy.point)).take(slice(effort.modes_a_round))
        if not len(fresh.problem):
            break
        visited = join([visited, fresh])
        starts, _, lines = scan_lines(density, fresh, sparser if later else effort.line)
        hidden = refiner.starts(fresh, lines).take(slice(effort.starts if effort.frugal else None))
        modes = _add_modes(density, modes, hidden, effort)
        new = np.flatnonzero(~near_any(modes, starts.point[:MOST_CANDIDATES]))
        modes = _add_modes(density, modes, starts.take(new[: 2 * effort.starts]), effort)
    return modes


def _pooled(density: Density, modes: Modes) -> Modes:
    """Merge non-smooth modes that no valley parts, such as the corners of a plateau."""
    d = len(density.axes)
    # A point on a curved ridge looks like a mode from close by, but is far steeper an sd away.
    sides = around(density, modes.point, modes.cov_sqrt @ np.hstack([np.eye(d), -np.eye(d)]))
    sides = density.log_density(sides, modes.problem).reshape(-1, 2, d)
    smooth = modes.smooth & (sides.max(axis=1).min(axis=1) > modes.log_density - PLATEAU)
    modes = modes._replace(smooth=smooth)
    kept, rest = [modes.take(smooth)], modes.take(~smooth)
    while len(rest.problem) > 1:
        first, top = rest.take(slice(1)), rest.log_density[0]
        paths = around(density, first.point, (rest.point - first.point)[:, :, None] * PATH)
        level = density.log_density(paths, rest.problem).min(axis=1) > max(top - PLATEAU, LOG_ZERO)
        level[0] = True
        points = rest.point[level]
        scatter = np.hstack([*rest.cov_sqrt[level], (points - points.mean(axis=0)).T])
        cov_sqrt = triangular(scatter / np.sqrt(len(points)))[None]
        middle = project(density.axes, points.mean(axis=0)[:, None, None])
        flat = density.log_density(middle, first.problem)[0, 0] > top - FLAT
        kept.append(
            first._replace(cov_sqrt=cov_sqrt, point=middle[:, 0].T if flat else first.point)
        )
        rest = rest.take(~level)
    modes = join([*kept, rest])
    return modes.take(np.argsort(-modes.log_density, kind="stable"))
