"""Find mass that a proposal does not cover yet. What is found informs a fit, and is never summed.

Importance sampling sees only a little past its own nodes, so alone it creeps along a thin ridge.
Short Metropolis walks follow the density itself. Their steps are differences of nearby points, as
in ter Braak (2006), "A Markov chain Monte Carlo version of the genetic algorithm Differential
Evolution", so they take the local shape of the ridge.

The highest density may also lie far from the mass, as in the neck of a funnel. A second remedy
starts from the prior, and closes in by refitting to weights that are tempered to a fixed effective
sample size: Koblents and Míguez (2015), "A population Monte Carlo scheme with transformed weights
and its application to stochastic kinetic models".
"""

from collections.abc import Callable

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Density, project
from jaxbayes._numerics.qmc import SCRAMBLES, shifts, sobol
from jaxbayes._numerics.samples import effective, logsumexp, temper
from jaxbayes._rules.qmc.proposal import MODE_FREEDOM, Proposal, on_prior
from jaxbayes._rules.qmc.triangular_map import TriangularMap

WALK_STEPS, KEPT_STEPS = 36, (17, 23, 29, 35)
"""The first half tunes the stride. The points that are kept lie about one accepted move apart."""
LONGER, SHORTER = 1.4, 0.87
"""Factors on a stride after a move is accepted, or not. They balance at a rate of about 0.3."""
NEIGHBOURS, LANDMARKS = 24, 1024
"""A walker steps along the differences between its nearest few of this many points. Twice the most
axes there can be is enough to span them."""
JITTER_DECADES, INTEGER_JITTER = 4, 0.6
"""Walkers that all start from a few points have no differences to go by. So each step gets noise
at any of these many orders of magnitude, and an integer enough to be rounded to its neighbour."""
TEMPERING_NODES, TEMPERING_STEPS = 2048, 40
"""Each step narrows the component severalfold, so these cross tens of orders of magnitude."""
TEMPERED_EFFICIENCY, ARRIVED_EFFICIENCY = 1 / 10, 1 / 12
"""The effective share of the nodes that tempering keeps, and that at which none is needed."""
LEAST_NODES_PER_AXIS = 4
"""Fewer nodes in the support cannot give a covariance."""


def walk(
    density: Density,
    proposal: Proposal,
    starts: np.ndarray,
    emphasis: Callable[[np.ndarray], np.ndarray],
    seed: int,
) -> np.ndarray:
    """Points (d, 4 n) visited from ``starts`` (d, n), under the density times the emphasis."""
    rng, (d, n) = np.random.default_rng([2, seed]), starts.shape
    integer = np.array([axis.kind == "integer" for axis in density.axes])[:, None]
    landmarks = np.unique(starts[:, rng.permutation(n)[:LANDMARKS]], axis=1)
    y, x = (proposal.widened.whiten(at).clip(-1e6, 1e6) for at in (landmarks, starts))
    few = min(NEIGHBOURS, landmarks.shape[1])
    nearest = np.argpartition((y * y).sum(axis=0) - 2 * x.T @ y, few - 1, axis=1)[:, :few]
    cov_sqrt = proposal.fitted[int(proposal.shares[: len(proposal.fitted)].argmax())].affine()[1]

    def log_target(points: np.ndarray) -> np.ndarray:
        logs = density.log_density(points)
        return logs + np.log(emphasis(np.where(logs > LOG_ZERO, points, starts)))

    points, logs, stride, kept = starts, log_target(starts), np.ones(n), []
    for step in range(WALK_STEPS):
        one, other = nearest[np.arange(n), rng.integers(few, size=(2, n))]
        moves = landmarks[:, one] - landmarks[:, other]
        moves += cov_sqrt @ rng.standard_normal((d, n)) * 10 ** rng.uniform(-JITTER_DECADES, 0, n)
        moves *= stride * np.exp(rng.uniform(-1, 1, n)) / np.sqrt(d)
        moves += integer * rng.uniform(-INTEGER_JITTER, INTEGER_JITTER, (d, n))
        tried = project(density.axes, points + moves)
        reached = log_target(tried)
        accept = reached + rng.standard_exponential(n) > logs
        points, logs = np.where(accept, tried, points), np.where(accept, reached, logs)
        if step < KEPT_STEPS[0]:
            stride *= np.where(accept, LONGER, SHORTER)
        if step in KEPT_STEPS:
            kept.append(points)
    return np.concatenate(kept, axis=1)


def temper_from_prior(density: Density) -> tuple[TriangularMap, float]:
    """A component on the mass, and a rough log evidence, which is -inf if it never arrived."""
    component, d = on_prior(density), len(density.axes)
    for shift in shifts(0, TEMPERING_STEPS, d):
        uniforms = sobol(shift, 0, TEMPERING_NODES // SCRAMBLES).reshape(d, -1)
        points, proposed = component.sample(uniforms)
        logs = density.log_density(project(density.axes, points))
        usable = (logs > LOG_ZERO) & (proposed > LOG_ZERO)
        if usable.sum() < LEAST_NODES_PER_AXIS * d:
            break
        points, logs = points[:, usable], (logs - proposed)[usable]
        weights = temper(logs, TEMPERED_EFFICIENCY * len(logs))
        if effective(np.exp(logs - logs.max())) > ARRIVED_EFFICIENCY * len(logs):
            log_evidence = float(logsumexp(logs) - np.log(TEMPERING_NODES))
            return component.refitted(points, weights), log_evidence
        component = component.recentred(points, weights, MODE_FREEDOM)
    return component, -np.inf
