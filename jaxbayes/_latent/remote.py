"""Answers that lie beyond the nodes of a hierarchical fit: rare events, and moments of a far tail.

Both get adaptive importance sampling over the hyperparameters and the few latent variables that
they concern. Where the others are too costly to integrate out at every point, a smooth surrogate
stands for their term. It is refitted where the answer lies. What it still misses there is measured
on a resample of the points, and corrected for as an importance weight with its standard error.
"""

from itertools import combinations_with_replacement

import numpy as np

from jaxbayes._core.density import Function, project
from jaxbayes._core.views import Restricted
from jaxbayes._latent.joint import JointPosterior
from jaxbayes._latent.partial_density import PartialDensity, rest_of, rough_rest
from jaxbayes._numerics.blas import single_blas_thread
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.qmc import CONFIDENCE
from jaxbayes._numerics.samples import logsumexp, resample
from jaxbayes._rules.qmc import events
from jaxbayes._rules.qmc.adapt import adapt, extrapolate
from jaxbayes._rules.qmc.proposal import Proposal
from jaxbayes._rules.qmc.rule import QUESTION_BUDGET
from jaxbayes._rules.qmc.sums import Integrand
from jaxbayes._search.integrand_modes import tilted_modes
from jaxbayes._search.modes import Modes, join
from jaxbayes._tails.divergence import LARGEST

MOST_AXES = 12
"""The most that the importance rule covers."""
AIM, EXACT_AIM = 1e-3, 5e-3
"""The relative error that these answers aim for, and that where a surrogate has failed."""
AFFORDABLE, AFFORDABLE_MEAN, SURROGATE_COST = 3e4, 3e5, 200.0
"""Nanoseconds a point: the most at which an event needs no surrogate, the most at which a mean
(which has none) is attempted, and what a surrogate takes."""
CHECKED, REFITS = 512, 4
"""The points at which a surrogate is compared with the exact density, and how often."""
DEGREE = 3
"""Of the polynomial that corrects a surrogate."""
DEEPEST = 30.0
"""Nats. A point that a surrogate overrates by more has no weight, and would spoil the fit."""
STARTS = np.array([-6.0, -3.0, 0.0, 3.0, 6.0])
"""In conditional sds, where the search for the mode of a mean's integrand may start."""


def covers(joint: JointPosterior, variables: np.ndarray) -> bool:
    return 0 < len(joint.marginal.axes) + len(variables) <= MOST_AXES


@single_blas_thread()
def within(
    joint: JointPosterior,
    variables: np.ndarray,
    event: Function,
    function: Function,
    evidence: Estimate,
) -> Estimate:
    """The mass of an event, and then the means of k quantities that count as zero outside it."""
    d, exact = len(joint.marginal.axes), rest_of(joint, variables, everywhere=True)
    rest = rough_rest(joint) if d else exact
    density = PartialDensity(joint, variables, rest, cost := SURROGATE_COST)
    if d and joint.marginal.cost <= AFFORDABLE:
        rest, cost = rest_of(joint, variables, everywhere=False), joint.marginal.cost
    event, function = joint.on_axes(event, variables), joint.on_axes(function, variables)
    bulk = density.bulk()
    if (proposal := events.first_proposal(Restricted(density, event), bulk)) is None:
        return Estimate(*np.zeros((2, 1 + len(function(bulk.point.T)))))
    aim = AIM
    for attempt in range(REFITS):
        restricted = Restricted(PartialDensity(joint, variables, rest, cost), event)
        sums = events.integrate(restricted, proposal, function, aim, QUESTION_BUDGET)
        points, logs = sums.nodes.listed(sums.nodes.first)
        points, proposal = points[:, resample(logs, CHECKED)], sums.nodes.proposal
        log_ratios = exact(points[:d]) - rest(points[:d])
        log_mean = logsumexp(log_ratios) - np.log(CHECKED)
        misses = np.expm1(log_ratios - log_mean) * np.vstack([np.ones(CHECKED), function(points)])
        doubt = CONFIDENCE * misses.std(axis=1) / np.sqrt(CHECKED)
        if doubt[0] < 2 * AIM:
            break
        if attempt and joint.marginal.cost <= AFFORDABLE_MEAN:  # one correction was not enough
            rest, cost, aim = exact, joint.marginal.cost, EXACT_AIM
        else:
            rest = _Corrected(rest, points[:d], log_ratios)
    value, error = events.unconditional(sums, evidence.value - log_mean, evidence.error)
    return Estimate(value + value[0] * misses.mean(axis=1), error + value[0] * doubt)


class _Corrected:
    """A surrogate plus a least-squares polynomial for its errors, level beyond their points."""

    def __init__(self, surrogate: Function, theta: np.ndarray, errors: np.ndarray) -> None:
        self.surrogate, self.low = surrogate, theta.min(axis=1, keepdims=True)
        self.width = np.ptp(theta, axis=1, keepdims=True) + 1e-300
        errors = np.maximum(errors, errors.max() - DEEPEST)
        self.coefficients = np.linalg.lstsq(self._monomials(theta).T, errors, rcond=1e-9)[0]
        self.range = errors.min(), errors.max()

    def _monomials(self, theta: np.ndarray) -> np.ndarray:
        z = np.vstack([np.ones(theta.shape[1]), ((theta - self.low) / self.width).clip(0, 1)])
        terms = combinations_with_replacement(range(len(z)), DEGREE)
        return np.array([z[list(term)].prod(axis=0) for term in terms])

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        correction = (self.coefficients @ self._monomials(theta)).clip(*self.range)
        return self.surrogate(theta) + correction


def mean(
    joint: JointPosterior, variables: np.ndarray, function: Function, affordable: bool
) -> Estimate | None:
    """The mean of a quantity of about unit size, with an infinite error unless ``affordable``.

    None says that its integrand has no mode, but rises or stays level for ever.
    """
    density, z = _exact_density(joint, variables), joint.on_axes(function, variables)
    if (modes := _integrand_modes(density, z)) is None:
        return None
    if not affordable or joint.marginal.cost > AFFORDABLE_MEAN:
        return Estimate(1.0, np.inf)
    return _sampled_mean(density, z, modes)


def mean_around(
    joint: JointPosterior, variables: np.ndarray, function: Function, outer: Modes
) -> Estimate | None:
    """The same, where it is known at which hyperparameters the integrand has its modes."""
    density, d = _exact_density(joint, variables), len(joint.marginal.axes)
    centre, width = joint.conditional.locate(outer.point.T, variables)
    cov_sqrt = np.eye(len(density.axes)) * np.vstack([outer.point.T, width]).T[:, None]
    cov_sqrt[:, :d, :d] = outer.cov_sqrt
    modes = outer._replace(point=np.hstack([outer.point, centre.T]), cov_sqrt=cov_sqrt)
    return _sampled_mean(density, joint.on_axes(function, variables), modes)


def _exact_density(joint: JointPosterior, variables: np.ndarray) -> PartialDensity:
    rest = rest_of(joint, variables, everywhere=True)
    return PartialDensity(joint, variables, rest, joint.marginal.cost)


@single_blas_thread()
def _sampled_mean(density: PartialDensity, z: Function, modes: Modes) -> Estimate | None:
    both = join([density.bulk(), modes])
    both = both._replace(log_density=-np.linalg.slogdet(both.cov_sqrt)[1])  # equal masses
    integrand = Integrand(lambda points: z(points)[None])
    sums, tails = adapt(density, Proposal.on_modes(density, both), integrand, AIM, QUESTION_BUDGET)
    extrapolate(sums, tails, AIM)
    return Estimate(sums.mean[0], sums.error * sums.scale[0]) if np.isfinite(sums.mean[0]) else None


@single_blas_thread()
def _integrand_modes(density: PartialDensity, z: Function) -> Modes | None:
    """Those of the density times about |z|, from the node of the fit that adds most to it."""
    nodes = density.joint.nodes
    centre, width = density.joint.conditional.locate(nodes.points, density.variables)
    theta = np.repeat(nodes.points[:, :, None], len(STARTS), axis=2)
    x = centre[:, :, None] + width[:, :, None] * STARTS
    points = project(density.axes, np.concatenate([theta, x]))

    def log_size(at: np.ndarray) -> np.ndarray:
        return np.log(np.hypot(1, np.fmin(np.abs(z(at)), LARGEST)))

    terms = nodes.log_weights[:, None] - STARTS**2 / 2 + log_size(points)
    best = points.reshape(len(points), -1)[:, np.nan_to_num(terms, nan=-np.inf).argmax()]
    return tilted_modes(density, log_size, density.bulk()._replace(point=best[None]))
