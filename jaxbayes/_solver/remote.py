"""What the ends of rays say of a batch: which problems are improper, and which lack moments.

A few points on each ray clear nearly every problem. See `jaxbayes._tails.ray_ends`.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import Density, rows_of
from jaxbayes._core.views import member
from jaxbayes._model.structure.priors import FlatAxes
from jaxbayes._search.modes import Modes
from jaxbayes._solution.rule import Rule
from jaxbayes._tails.conditional_tails import conditional_verdicts
from jaxbayes._tails.flat_priors import among, check_rays
from jaxbayes._tails.probes import off_centre
from jaxbayes._tails.ray_ends import (
    at,
    directions,
    end_of,
    few_distances,
    may_be_power_law,
    may_diverge,
)
from jaxbayes._tails.remote_moments import at_end, remote_verdicts
from jaxbayes.errors import JaxBayesError


class Verdicts(NamedTuple):
    """By problem, for those that have any."""

    refusals: dict[int, JaxBayesError]
    moments: dict[int, np.ndarray]
    """What the tails add to each scalar's mean and mean square (2, scalars): 0, inf or nan."""


def examine(density: Density, modes: Modes, flat: FlatAxes) -> Verdicts:
    """From the highest mode of each problem."""
    verdicts, ways = Verdicts({}, {}), directions(density.axes, flat.axes, flat.scaled)
    if not (len(modes.problem) and len(ways.linear)):
        return verdicts
    origins, t = off_centre(modes), few_distances(ways)
    points = at(density, ways, origins.T, t)
    shape, points = points.shape[1:], points.reshape(*points.shape[:2], -1)
    logs = density.log_density(points, modes.problem)
    largest = np.abs(density.values(points, modes.problem)).max(axis=0, initial=1)
    suspect = may_diverge(ways, t, (logs + 2 * np.log(largest)).reshape(shape))
    heavy, powers = may_be_power_law(ways, t, logs.reshape(shape)), partial(_powers, density)
    added = conditional_verdicts(
        density, powers, origins.T, modes.problem, ways, ~ways.linear, heavy
    ).T
    for row in np.flatnonzero(suspect.any(axis=1) | added.any(axis=1)).tolist():
        problem, origin = int(modes.problem[row]), origins[row]
        single = member(density, problem)
        endless = may_diverge(ways, t, logs[row].reshape(shape[1:])) & among(ways, flat.axes)
        try:
            check_rays(single, ways.take(endless), origin, modes.point[row])
        except JaxBayesError as refusal:
            verdicts.refusals[problem] = refusal
            continue
        rays = np.flatnonzero(suspect[row]).tolist()
        ends = (end_of(single, ways.take([i]), origin) for i in rays)
        total = added[row] + sum(at_end(end, partial(_powers, single)) for end in ends if end)
        if np.any(total):
            verdicts.moments[problem] = np.reshape(total, (2, -1))
    return verdicts


def with_unobserved_tails(rule: Rule) -> Rule:
    """The same rule for independent groups, less the moments that remote hyperparameters take away.

    Only a scalar that no row depends on keeps its prior's tails, and all would be slow to examine.
    """
    parts = rule.factorisation
    if not (parts and parts.has_independent_effects and parts.groups.unobserved):
        return rule
    mean, sd = rule.integral.mean.copy(), rule.integral.sd.copy()
    for rows in parts.groups.unobserved:
        powers = rows_of(partial(_powers, rule.density), rows[0] + np.array([0, len(mean)]))
        if np.isfinite(mean[rows[0]]) and (exact := rule.exact_subspace(powers)):
            first, second = remote_verdicts(*exact)
            mean[rows], sd[rows] = mean[rows] + first, sd[rows] + abs(first) + second
    return replace(rule, integral=rule.integral._replace(mean=mean, sd=sd))


def _powers(density: Density, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
    values = density.values(points, which)
    return np.vstack([values, values**2])
