"""Solve a split: search the shared parameters, lay a rule on them, and gather the effects' moments."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbayes.density import FLOOR, Axis
from jaxbayes.errors import AccuracyError
from jaxbayes.grid import tails
from jaxbayes.grid.grouped import ladder
from jaxbayes.grid.grouped.collapsed import Collapsed
from jaxbayes.grid.grouped.clouds import Cloud
from jaxbayes.grid.grouped.joint import Joint
from jaxbayes.grid.grouped.ladder import Rung, Tally
from jaxbayes.grid.grouped.lines import Integrals
from jaxbayes.grid.peaks import Peaks, admit, spread
from jaxbayes.grid.rule import Grid
from jaxbayes.grid.search import Found, search
from jaxbayes.groups import Split

BUDGET = 2e10
"""Nanoseconds of estimated work for the lattices. It counts evaluations, so results repeat."""
BUDGET_POINTS = 5e3
"""The budget covers at least this many shared points, so that accuracy does not fall with size."""
RAY = np.concatenate([1.5 ** np.arange(4, 15), 10.0 ** np.arange(4, 100, 8)])
"""Distances from the summit at which a flat prior's posterior must be seen to fall."""

Rule = Callable[[Collapsed, Found], Grid]
"""The ordinary rule for a density with few parameters."""


class Impossible(Exception):
    """The density is zero wherever the search went. The argument is the nearest miss, a point."""


class Solution(NamedTuple):
    density: Collapsed
    found: Found | None
    fine: Rung
    coarse: Cloud
    """The rule before the last, against which later answers are checked."""
    ordinary: Grid | None
    """The shared parameters' grid, if lattices did not suit them."""


def solve(
    split: Split, aim: float, patience: float, rule: Rule, tick: Callable[[int], object] | None
) -> Solution:
    density = Collapsed(split, tick)
    _check_effects(density)
    if not density.axes:
        summit = _settle(density, np.zeros(0), aim)
        rung = _on_nodes(density, summit, Cloud(np.zeros((0, 1)), np.array([density.summit])), 0.0)
        return Solution(density, None, rung, rung.cloud, None)

    found = search(density, np.zeros(1, int))
    summit = _settle(density, found.peaks.point[0], aim)
    _check_shared(density, found.peaks.take(slice(1)))
    budget = patience * max(BUDGET, BUDGET_POINTS * density.cost)
    best = coarse = None
    if (peaks := ladder.leaders(density, found)) is not None:
        for rung in ladder.rungs(density, summit, peaks, found, aim, budget):
            if coarse and (best is None or rung.error < best.fine.error):
                best = Solution(density, found, rung, coarse, None)
            if best and rung.error <= aim:
                return best
            coarse = rung.cloud
    if best and best.fine.error < 100 * aim and not affordable(density):
        return best
    try:
        grid = rule(density, found)
    except AccuracyError:
        if best is None:
            raise
        return best
    if best and best.fine.error < grid.error:
        return best
    points, log_weights = grid.nodes()
    keep = log_weights > np.log(aim * 1e-4 / len(log_weights))
    cloud = Cloud(points[:, keep], log_weights[keep] + grid.log_evidence)
    rung, known = _on_nodes(density, summit, cloud, grid.error), len(grid.mean)
    rung.mean[:known], rung.sd[:known] = grid.mean, grid.sd
    return Solution(density, found, rung._replace(log_evidence=grid.log_evidence), rung.cloud, grid)


def affordable(density: Collapsed) -> bool:
    """Whether the ordinary rule, with about a hundred nodes an axis, fits in the budget."""
    return density.cost * 100 ** len(density.axes) < BUDGET


def _settle(density: Collapsed, point: np.ndarray, aim: float) -> Integrals:
    summit = density.settle(point, aim)
    if density.summit < FLOOR:
        raise Impossible(Joint(density, Cloud(point[:, None], np.zeros(1))).summit)
    return summit


def _on_nodes(density: Collapsed, summit: Integrals, cloud: Cloud, error: float) -> Rung:
    tally = Tally(density, summit)
    tally.add(cloud.points, cloud.log_weights, weighted=True)
    return tally.rung(cloud, error)


def _check_shared(density: Collapsed, peak: Peaks) -> None:
    """Raise if the density levels off along an axis whose prior is flat.

    As a spread goes to zero the groups merge, and the likelihood tends to that of one group. However
    far below the peak that plateau lies, it has no end.
    """
    for index in density.split.unbounded:
        ways = np.array([[-1.0], [1.0]])
        points = np.repeat(peak.point.T[:, :, None], 2, axis=1).repeat(len(RAY), axis=2)
        points[index] += ways * RAY * max(spread(peak.frame[0])[index], 1.0)
        limit = tails.WALLS[density.axes[index].kind]
        inside = np.abs(points[index]) <= limit
        logs, noise = (
            f(admit(density.axes, points)) for f in (density.log_density, density.rounding)
        )
        for way, log, error, usable in zip(ways[:, 0], logs, noise, inside):
            trusted = np.flatnonzero(usable & (error < 1e-3) & (log > -np.inf))
            if len(trusted) > 1 and log[trusted[-1]] > FLOOR:
                rise = np.diff(log[trusted[-3:]])
                if (rise > -1e-4 - 4 * error[trusted[-1]] - 1e-9 * abs(log[trusted[-1]])).all():
                    raise tails.improper(density.axes, [(index, int(way))])


def _check_effects(density: Collapsed) -> None:
    """Raise if an effect's line has no end, as with a flat prior on a group without rows."""
    split = density.split
    middle = split.shared.prior_box()[0]
    for first, block in zip(density.starts, split.blocks):
        axis = block.axis
        if axis.kind == "integer":
            continue
        far = tails.WALLS[axis.kind]
        near = far / 2 if axis.kind == "log" else far**0.5
        sheaf = block.sheaf(middle.repeat(block.count, axis=1), np.arange(block.count))
        logs = sheaf.log_density(np.tile([-near, near, -far, far], (block.count, 1)))
        least = -1e-6 - (0 if axis.kind == "log" else np.log(far / near))
        endless = (logs[:, 2:] - logs[:, :2] > least) & (logs[:, 2:] > FLOOR)
        for member, side in np.argwhere(endless)[:1]:
            group = int(np.argmax(split.kinds == first + member))
            raise tails.improper([Axis(split.names[group], axis.kind)], [(0, 2 * side - 1)])
