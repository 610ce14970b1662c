"""The proposal: a defensive mixture of triangular maps, and its fit to weighted points by EM.

A node is weighted against the density of the whole mixture, whichever component it came from (the
balance heuristic), so the components may overlap. Two broad ones are never fitted closely: a
widened copy of the posterior, and the prior. They bound the weights where the others do not look.

Veach and Guibas (1995), "Optimally combining sampling techniques for Monte Carlo rendering".
Hesterberg (1995), "Weighted average importance sampling and defensive mixture distributions".
Owen and Zhou (2000), "Safe and effective importance sampling".
Raftery and Bao (2010), "Estimating and projecting trends in HIV/AIDS generalized epidemics using
incremental mixture importance sampling".
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import Density
from jaxbayes._numerics.samples import WeightedSample, effective, logsumexp, temper, thin
from jaxbayes._numerics.threads import in_threads
from jaxbayes._rules.qmc.map_selection import selected
from jaxbayes._rules.qmc.triangular_map import TriangularMap
from jaxbayes._search.modes import Modes

DEFENSIVE_SHARES = np.array([0.03, 0.004])
"""Of the widened copy and of the prior. They add as little to the cost of a perfect proposal, and
still get a thousand and a hundred of the fewest nodes that may give an answer."""
DEFENSIVE_WIDTH, DEFENSIVE_FREEDOM, MODE_FREEDOM = 1.5, 3.0, 7.0
"""The widening, and degrees of freedom: the fewest that leave a variance, and for a mode's first
component enough to cover skew without wasting most nodes in twelve dimensions."""
LEAST_MODE_SHARES, LEAST_FITTED_SHARE = 0.02, 1e-4
"""Added to the shares, so that no component is starved by Laplace's estimate or by one round."""
NEGLIGIBLE_SHARE = 1e-6
"""Of the mass, with its influence counted in, below which a component is dropped."""
TRUNCATED = 3.0
"""A component is zero at points that are this many times further from it than from the nearest, so
that a node is weighted against only a few of many components."""
PRECISION = np.float32
"""Of the logs and exponentials behind a node's other components. Its rounding is of either sign and
about 1e-7, which no number of nodes could show."""
CHUNK = 2**14
"""The points that one thread weights at once. With fewer, it would wait for the interpreter."""
AXIS_COST, NEAR_COST, FAR_COST, MOST_NEAR = 60.0, 14.0, 2.0, 12
"""Nanoseconds for each axis of a node: to make it, and to weight it against each near component and
against any other."""

EM_STEPS, OVERLAP = 3, 0.02
"""The steps after a split. Otherwise one will do, or two if this share of the mass is ambiguous."""
FIT_POINTS = 16000
"""The most points that one component is fitted to. Up to 16 share them by a square root."""
FEWEST_PER_AXIS, TEMPERED_PER_AXIS, SPLIT_PER_AXIS = 10, 12.0, 30
"""Effective points for each axis: the fewest to refit a component, those to which uneven weights
are tempered, and the fewest to split it into two that can each be fitted."""
LEAST_LOG_MEMBERSHIP = -12.0
"""A point that belongs less to a component is left out of its fit."""
LEAST_EXCESS = 0.2
"""A component with a smaller share of the mean excess weight is not worth splitting."""
MINORITY, INTEGER_SHARPNESS = 0.05, 50.0
"""A component is split cleanly on an integer, by these log odds, if each side has this share."""
SHARPNESS, FURTHEST = 3.0, 6.0
"""Any other split is a logistic curve of this slope per sd, which is clipped at so many sds."""
DOMINANT = 0.5
"""The share of a component whose order and warps are worth a search."""
HIGH_RATIO, HIGH_PER_AXIS, HIGH_SHARE, LOG_RATIOS = 3.3, 3, 0.3, (-50.0, 6.0)
"""Weights above this multiple of their median get a component if they are so many for each axis,
and hold this share of the variance. Their logs are clipped, so that no one of them decides."""
LEAST_BOOST, BOOST_FREEDOM = 0.04, 4.0
"""The least share of that component, and its degrees of freedom."""


class Scored(NamedTuple):
    """Weighted points, with the unnormalised log density that they stand for."""

    sample: WeightedSample
    log_target: np.ndarray


class Sources(NamedTuple):
    """The component that made each of some points, and its own log density there."""

    components: np.ndarray
    log_density: np.ndarray


@dataclass(frozen=True)
class Proposal:
    """The fitted components come first, and the two defensive ones last."""

    components: tuple[TriangularMap, ...]
    shares: np.ndarray

    @staticmethod
    def of(
        fitted: list[TriangularMap], mass: np.ndarray, overall: TriangularMap, prior: TriangularMap
    ) -> "Proposal":
        """The mixture of these components by mass, defended by a widened ``overall`` one."""
        centre, cov_sqrt = overall.affine()
        widened = TriangularMap.around(
            overall.axes, centre, DEFENSIVE_WIDTH * cov_sqrt, DEFENSIVE_FREEDOM
        )
        shares = np.append(mass / mass.sum() * (1 - DEFENSIVE_SHARES.sum()), DEFENSIVE_SHARES)
        return Proposal((*fitted, widened, prior), shares)

    @staticmethod
    def on_modes(density: Density, modes: Modes) -> "Proposal":
        """A Student t on each mode, with shares by the roots of Laplace's rough estimates."""
        mass = np.nan_to_num(modes.log_mass(), nan=-np.inf)
        order = np.argsort(-mass, kind="stable")
        fitted = [
            TriangularMap.around(density.axes, modes.point[k], modes.cov_sqrt[k], MODE_FREEDOM)
            for k in order
        ]
        shares = np.exp((mass[order] - mass[order[0]]) / 2) + LEAST_MODE_SHARES / len(order) ** 0.5
        return Proposal.of(fitted, shares, fitted[0], on_prior(density))

    @property
    def fitted(self) -> tuple[TriangularMap, ...]:
        return self.components[:-2]

    @property
    def widened(self) -> TriangularMap:
        return self.components[-2]

    @property
    def prior(self) -> TriangularMap:
        return self.components[-1]

    @property
    def cost(self) -> float:
        """Roughly the nanoseconds that making and weighting one node takes."""
        count = len(self.fitted)
        per_axis = AXIS_COST + NEAR_COST * min(count, MOST_NEAR) + FAR_COST * count
        return len(self.prior.axes) * per_axis

    def with_component(self, component: TriangularMap, share: float) -> "Proposal":
        mass = np.append(self.shares[: len(self.fitted)], share)
        return Proposal.of([*self.fitted, component], mass, self.fitted[0], self.prior)

    def with_only(self, component: TriangularMap) -> "Proposal":
        return Proposal.of([component], np.ones(1), component, self.prior)

    def log_density(self, points: np.ndarray, sources: Sources | None = None) -> np.ndarray:
        """At points (d, n).

        Given where they came from, it is inf where a point's own component is truncated. That node
        then has no weight, as if it had been rejected, which keeps the estimate unbiased.
        """
        logs = _log_components(self.components, self.shares, points, len(self.fitted), sources)
        if sources is None:
            return logsumexp(logs)
        own, top = logs[sources.components, np.arange(points.shape[1])], logs.max(axis=0)
        total = top + np.log(np.exp(logs - top, dtype=PRECISION).sum(axis=0))
        return np.where(own > -np.inf, total, np.inf)

    def sample(self, uniforms: Iterable[tuple[int, np.ndarray]]) -> tuple[np.ndarray, Sources]:
        """Points (d, n), from some components, each with its points (d, m) of the unit cube."""
        parts = [(*self.components[k].sample(u), np.full(u.shape[1], k)) for k, u in uniforms]
        points, logs, components = (np.concatenate(x, axis=-1) for x in zip(*parts))
        return points, Sources(components, logs)

    def reselected(self, scored: Scored, budget: float) -> "Proposal":
        """With a better order and warps for a component that holds most of the mass, if any."""
        fitted, shares = list(self.fitted), self.shares[: len(self.fitted)]
        if shares[k := int(shares.argmax())] < DOMINANT:
            return self
        (points, logs), log_target = scored
        member = _log_memberships(fitted, shares, points)[k]
        weights = temper(logs, TEMPERED_PER_AXIS * len(points), member)
        if not (better := selected(fitted[k], points, weights, log_target + member, budget)):
            return self
        fitted[k] = _fit(better, member, points, logs, len(fitted))
        return Proposal((*fitted, self.widened, self.prior), self.shares)

    def boosted(self, scored: Scored) -> "Proposal":
        """With a further component where the weights are highest, if much of their variance is.

        A tail may hold too little mass to draw a fit to itself, and yet decide the error of an sd.
        """
        (points, logs), log_target = scored
        weights, d = np.exp(logs - logsumexp(logs)), len(points)
        log_ratios = log_target - self.log_density(points)
        ratios = np.exp(np.nan_to_num(log_ratios - np.median(log_ratios)).clip(*LOG_RATIOS))
        high, variance = ratios > HIGH_RATIO, weights @ ratios - 1 + DEFENSIVE_SHARES.sum()
        if high.sum() < HIGH_PER_AXIS * d or weights[high] @ ratios[high] < HIGH_SHARE * variance:
            return self
        excess = (weights * (ratios - 1))[high]
        new = self.widened.recentred(
            points[:, high], temper(np.log(excess), 2 * HIGH_PER_AXIS * d), BOOST_FREEDOM
        )
        return self.with_component(new, max(2 * (excess / ratios[high]).sum(), LEAST_BOOST))

    def refitted(self, points: np.ndarray, logs: np.ndarray, splits: int) -> "Proposal":
        """Fit to points with log weights, after splitting some components that serve worst."""
        fitted, weights = list(self.fitted), np.exp(logs - logs.max())
        members = _log_memberships(fitted, self.shares[: len(fitted)], points)
        if splits:
            fitted, members = _split(fitted, members, points, weights, splits)
        overlap = 1 - np.exp(members.max(axis=0)) @ weights / weights.sum()
        for step in range(EM_STEPS if splits else 2 if overlap > OVERLAP else 1):
            if step:
                members = _log_memberships(fitted, np.exp(members) @ weights, points)
            keep = np.flatnonzero(np.exp(members) @ weights > NEGLIGIBLE_SHARE * weights.sum())
            members = members[keep]
            fitted = [_fit(fitted[k], x, points, logs, len(keep)) for k, x in zip(keep, members)]
        overall = fitted[0]
        if len(fitted) > 1:
            index, kept = thin(temper(logs, TEMPERED_PER_AXIS * len(points)), FIT_POINTS)
            overall = self.widened.recentred(points[:, index], kept, DEFENSIVE_FREEDOM)
        mass = np.exp(members) @ weights
        return Proposal.of(fitted, mass + LEAST_FITTED_SHARE * mass.sum(), overall, self.prior)


def on_prior(density: Density) -> TriangularMap:
    centre, width = density.prior_box()
    return TriangularMap.around(density.axes, centre[:, 0], np.diag(width[:, 0]), DEFENSIVE_FREEDOM)


def _log_components(
    components: Sequence[TriangularMap],
    shares: np.ndarray,
    points: np.ndarray,
    fitted: int,
    sources: Sources | None = None,
) -> np.ndarray:
    """The log of share times density (components, n). The first ``fitted`` are truncated."""
    logs = np.full((len(components), points.shape[1]), -np.inf)

    def fill(start: int) -> None:
        columns = slice(start, start + CHUNK)
        chunk = points[:, columns]
        near = np.ones((len(components), chunk.shape[1]), bool)
        if fitted > 2:
            away = np.array([np.abs(c.whiten(chunk)).max(axis=0) for c in components[:fitted]])
            near[:fitted] = away < TRUNCATED * (1 + away.min(axis=0))
        if sources:
            own = sources.components[columns], np.arange(chunk.shape[1])
            logs[:, columns][own] = np.where(near[own], sources.log_density[columns], -np.inf)
            near[own] = False
        for row, component, wanted in zip(logs[:, columns], components, near):
            if wanted.all():
                row[:] = component.log_density(chunk, PRECISION)
            elif wanted.any():
                row[wanted] = component.log_density(chunk.compress(wanted, axis=1), PRECISION)

    list(in_threads(fill, range(0, points.shape[1], CHUNK)))
    return logs + np.log(shares)[:, None]


def _log_memberships(
    components: list[TriangularMap], shares: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """The E step: the log probability (components, n) that each point belongs to each."""
    if len(components) == 1:
        return np.zeros((1, points.shape[1]))
    logs = np.maximum(_log_components(components, shares, points, len(components)), -1e4)
    return logs - logsumexp(logs)


def _fit(
    component: TriangularMap, member: np.ndarray, points: np.ndarray, logs: np.ndarray, count: int
) -> TriangularMap:
    """The M step for one of ``count`` components, given its log memberships."""
    d = len(points)
    if count > 1 and effective(np.exp(member)) < FEWEST_PER_AXIS * d:
        return component
    near = np.flatnonzero(member + logs > (member + logs).max() - 1e10)
    near = near[member[near] > min(LEAST_LOG_MEMBERSHIP, member[near].max() - 1)]
    wanted = min(TEMPERED_PER_AXIS * d, effective(np.exp(member[near])) / 4)
    most = int(FIT_POINTS / min(count, 16) ** 0.5)
    index, kept = thin(temper(logs[near], wanted, member[near]), most)
    return component.refitted(points[:, near[index]], kept)


def _split(
    components: list[TriangularMap],
    members: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
    count: int,
) -> tuple[list[TriangularMap], np.ndarray]:
    """Halve the components whose weights are most uneven, across the heavy points' main axis."""
    excess = np.maximum(weights - np.median(weights), 0) ** 2
    unevenness = np.exp(members) @ excess
    components, rows = list(components), list(members)
    for k in np.argsort(-unevenness)[:count]:
        component, member = components[k], np.exp(members[k])
        mass = member * weights
        too_few = effective(mass) < SPLIT_PER_AXIS * len(points)
        if too_few or unevenness[k] < LEAST_EXCESS * unevenness.mean():
            continue
        integers = points[component.order[: len(component.discrete)]]
        offsets = integers - (integers @ mass / mass.sum())[:, None]
        minority = np.minimum((offsets > 0) @ mass, (offsets <= 0) @ mass) / mass.sum()
        if minority.max(initial=0) > MINORITY:
            side = INTEGER_SHARPNESS * np.sign(offsets[minority.argmax()])
        else:
            y = component.whiten(points).clip(-FURTHEST, FURTHEST)
            side = SHARPNESS * np.linalg.eigh((y * (member * excess)) @ y.T)[1][:, -1] @ y
        components.append(component)
        rows.append(members[k] - np.logaddexp(0, side))
        rows[k] = members[k] - np.logaddexp(0, -side)
    return components, np.array(rows)
