"""Solve a split: search the shared parameters, lay a rule on them, and gather the moments."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxbayes.density import FLOOR, Axis
from jaxbayes.errors import AccuracyError
from jaxbayes.grid import tails
from jaxbayes.grid.grouped import ladder, summits
from jaxbayes.grid.grouped.clouds import Cloud
from jaxbayes.grid.grouped.collapsed import Collapsed
from jaxbayes.grid.grouped.joint import Joint
from jaxbayes.grid.grouped.lines import Integrals
from jaxbayes.grid.grouped.tally import Rung, Scales, Tally, first_scales
from jaxbayes.grid.lattice import Lattice
from jaxbayes.grid.placed.grid import Placed
from jaxbayes.grid.rule import Grid
from jaxbayes.grid.search.peaks import Found
from jaxbayes.groups import Split

BUDGET = 2e10
"""Nanoseconds of estimated work for the lattices. It counts evaluations, so results repeat."""
BUDGET_POINTS = 5e3
"""The budget covers at least this many shared points, so that accuracy does not fall with size."""
SPREAD = 1 << 15
"""The points that a nested rule is spread over, for an effect that is narrower than its gaps."""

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
        scales = first_scales(density, None, _settle(density, np.zeros(0), aim))
        rung = _on_nodes(density, scales, Cloud(np.zeros((0, 1)), np.array([density.summit])), 0.0)
        return Solution(density, None, rung, rung.cloud, None)

    found = summits.find(density)
    scales = first_scales(density, found.peaks, _settle(density, found.peaks.point[0], aim))
    budget = patience * max(BUDGET, BUDGET_POINTS * density.cost)
    best = coarse = None
    if (peaks := ladder.leaders(density, found)) is not None:
        for rung in ladder.rungs(density, scales, peaks, found, aim, budget):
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
    return Solution(density, found, *_on_grid(density, scales, grid, aim), grid)


def _on_grid(density: Collapsed, scales: Scales, grid: Grid, aim: float) -> tuple[Rung, Cloud]:
    """The effects' moments on the nodes of an ordinary grid, and a cloud to check answers on."""
    points, log_weights = grid.nodes()
    keep = log_weights > np.log(aim * 1e-4 / len(log_weights))
    cloud = Cloud(points[:, keep], log_weights[keep] + grid.log_evidence)
    rung, known = _on_nodes(density, scales, cloud, grid.error), len(grid.mean)
    rung.mean[:known], rung.sd[:known] = grid.mean, grid.sd
    cloud, base = rung.cloud, grid.base if isinstance(grid, Placed) else None
    if isinstance(base, Lattice):
        lattices = (base._replace(logs=base.logs - grid.log_evidence),)
        cloud = replace(cloud, lattices=lattices, index=np.flatnonzero(base.logs > FLOOR)[keep])
    elif base and base.axes[base.order[-1]].kind != "integer":
        cloud = replace(cloud, tree=base, spread_over=SPREAD)
    coarse = replace(cloud, spread_over=SPREAD // 3)
    return rung._replace(cloud=cloud, log_evidence=grid.log_evidence), coarse


def affordable(density: Collapsed) -> bool:
    """Whether the ordinary rule, with about a hundred nodes an axis, fits in the budget."""
    return density.cost * 100 ** len(density.axes) < BUDGET


def _settle(density: Collapsed, point: np.ndarray, aim: float) -> Integrals:
    summit = density.settle(point, aim)
    if density.summit < FLOOR:
        raise Impossible(Joint(density, Cloud(point[:, None], np.zeros(1))).summit)
    return summit


def _on_nodes(density: Collapsed, scales: Scales, cloud: Cloud, error: float) -> Rung:
    tally = Tally(density, scales)
    tally.add(cloud.points, cloud.log_weights, weighted=True)
    return tally.rung(cloud, error)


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
