"""The outer integral: over the hyperparameters, of the density and of every parameter's moments.

Smooth hyperparameters get successive trapezoid grids. Others, and those on which the grids do not
converge, get whichever ordinary rule the solver chooses, as any density would.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxbayes._core import progress
from jaxbayes._core.views import Counted
from jaxbayes._latent import refinement
from jaxbayes._latent.density import MarginalDensity
from jaxbayes._latent.moments import MomentSums, Scales, first_scales
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._latent.refinement import OuterSums
from jaxbayes._latent.tails import reconsidered
from jaxbayes._search.modes import SearchResult
from jaxbayes._solution.solution import Solution
from jaxbayes.errors import AccuracyError, ImproperPosteriorError

BUDGET = 2e10
"""Nanoseconds of estimated work for the grids. It counts evaluations, so results repeat."""
BUDGET_POINTS = 5e3
"""The budget covers at least this many points, so that accuracy does not fall with size."""
SLOW, ENOUGH = 7e8, 1e-3
"""A default fit stops at the error ENOUGH once a grid of many points takes SLOW nanoseconds."""
ORDINARY_NODES = 100
"""Roughly the nodes that an ordinary rule takes on each axis."""
USABLE = 100.0
"""Grids that came within this many times the aim are kept, if an ordinary rule is unaffordable."""
LEFT_WITHOUT_MOMENTS = 1e-4
"""Of the aim: what the nodes of an ordinary rule that get no moments may hold between them."""
INTERPOLATED, COARSER = 1 << 15, 3
"""The nodes that an ordinary rule interpolates, for a variable that is narrower than its gaps, and
how many times fewer there are in the set that checks the answer."""
OTHER_NODES = 2**14
"""Of an even sample, which checks nodes that skip integers to about 1e-4."""

OuterSolver = Callable[[Counted, SearchResult], Solution]
"""Integrates a density of few parameters by an ordinary rule."""


class OuterIntegral(NamedTuple):
    density: MarginalDensity
    search: SearchResult | None
    """There is none without hyperparameters."""
    level: OuterSums
    coarse: OuterNodes
    """Other nodes, against which later answers are checked."""
    ordinary: Solution | None = None
    """That of the hyperparameters, if an ordinary rule made the nodes."""


def integrate_outer(
    density: MarginalDensity,
    search: SearchResult | None,
    proper: bool,
    aim: float,
    budget_factor: float,
    solver: OuterSolver | None,
    tick: Callable[[int], object],
) -> OuterIntegral:
    """For a density that is tuned to its peak. ``proper`` says that its prior is so by its form."""
    peak = search.modes.point[:1].T if search else np.zeros((0, 1))
    scales = first_scales(density, search.modes if search else None)
    if search is None:
        nodes = OuterNodes(np.zeros((0, 1)), np.zeros(1))
        tick(1)
        return OuterIntegral(density, None, _level(density, scales, nodes, density.log_peak), nodes)

    best = coarse = None
    if (modes := refinement.grid_modes(density, search)) is not None:
        budget = budget_factor * max(BUDGET, BUDGET_POINTS * density.cost)
        for level in refinement.levels(density, scales, modes, search, aim, budget, tick):
            progress.report(level.error)
            if coarse and (best is None or level.error < best.level.error):
                best = OuterIntegral(density, search, level, coarse)
            slow = len(level.nodes) > max(BUDGET_POINTS, SLOW / density.cost) and budget_factor == 1
            if best and level.error <= (max(aim, ENOUGH) if slow else aim):
                return best
            coarse = level.nodes
    if solver is None:
        raise AccuracyError("The grids of the hyperparameters did not converge.")
    if best and best.level.error < USABLE * aim and not ordinary_is_affordable(density):
        return best
    try:
        solution = solver(Counted(density, tick), search)
    except ImproperPosteriorError as refusal:
        raise reconsidered(refusal, density, peak[:, 0], proper) from None
    except AccuracyError:
        if best is None:
            raise
        return best
    if best and best.level.error < solution.error:
        return best

    points, log_weights = solution.outer_nodes()
    keep = log_weights > np.log(LEFT_WITHOUT_MOMENTS * aim / len(log_weights))
    interpolate = partial(solution.rule.interpolated_nodes, INTERPOLATED)
    nodes = OuterNodes(points[:, keep], log_weights[keep], interpolate=interpolate)
    level = _level(density, scales, nodes, solution.log_evidence)
    tick(int(keep.sum()))
    # The rule's own moments of the hyperparameters have had their tails examined.
    known = len(solution.mean)
    level.moments.mean[:known], level.moments.sd[:known] = solution.mean, solution.sd
    interpolate = partial(solution.rule.interpolated_nodes, INTERPOLATED // COARSER)
    level = level._replace(error=level.error + solution.error)
    coarse = replace(nodes, interpolate=interpolate)
    if _skips_integers(density, nodes, aim) and (other := solution.rule.other_nodes()):
        coarse = OuterNodes(*other.take(slice(OTHER_NODES)).normalised())
    return OuterIntegral(density, search, level, coarse, solution)


def _skips_integers(density: MarginalDensity, nodes: OuterNodes, aim: float) -> bool:
    """Whether a few values stand for a run of integers, which suits only a smooth function."""
    points = nodes.without_lightest(aim).points
    rows = (row for row, axis in zip(points, density.axes) if axis.kind == "integer")
    return any((np.diff(np.unique(row)) > 1).any() for row in rows)


def ordinary_is_affordable(density: MarginalDensity) -> bool:
    return density.cost * ORDINARY_NODES ** len(density.axes) < BUDGET


def _level(
    density: MarginalDensity, scales: Scales, nodes: OuterNodes, log_evidence: float
) -> OuterSums:
    sums = MomentSums(density, scales)
    sums.add(nodes.points, nodes.log_weights + log_evidence, weighted=True)
    moments = sums.moments()
    return OuterSums(nodes, log_evidence, moments, moments.error)
