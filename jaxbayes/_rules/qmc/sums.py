"""Self-normalised importance sampling estimates, and their errors from independent scrambles.

Each scramble of the Sobol sequence gives an unbiased estimate of every column's integral. The
evidence, the means and the sds are smooth functions of those, so their standard errors follow from
the scrambles' spread by the delta method. The components are independent strata, whose variances
add. A node that outweighs the others shows at once, since it belongs to one scramble alone.

Owen (2013), "Monte Carlo theory, methods and examples", the chapters on importance sampling and on
randomised quasi-Monte Carlo.
"""

from typing import NamedTuple

import numpy as np

from jaxbayes._core import progress
from jaxbayes._core.density import Function
from jaxbayes._numerics.arrays import leading
from jaxbayes._numerics.qmc import CONFIDENCE, SCRAMBLES
from jaxbayes._numerics.samples import WeightedSample
from jaxbayes._rules.moments import MomentIntegrand, representation_error
from jaxbayes._rules.qmc.importance import BATCH, CALL, ImportanceSample

DRAWS = 129
"""Enough for a median and a unit to a tenth of an sd."""
TAIL = 2.5
"""The sds beyond which a node matters more to a second moment than to the mass."""
QUANTILE_INFLUENCE = 4.0
"""The most that a node counts for in the tail of a quantity that has no mean. That tail matters
only to the outer quantiles."""
DEEPEST = 6.0
"""How far below its median a log scale gains emphasis, in widths of its central 80%."""
FEW_COLUMNS = 48
"""The most quantities that are worked out for a whole call of the density at once."""
NEARLY_WORST = 0.8
"""A refinement serves the answers with at least this share of the worst error."""
WORTH_DOUBLING = 0.35
"""It doubles those that it needs for LEAST_GAIN, and any with this share of their least variance
per node. That tends to Neyman's allocation, in which those variances are equal."""
NEAR_AIM, DOUBLING_GAIN = 0.93, 0.6
"""But it takes no more of them than should bring the error to this share of the aim, if each loses
this share of its variance."""
LEAST_GAIN = 0.1
"""It stops if those that can be afforded hold less than this share of the variance."""


class Integrand(NamedTuple):
    """What to integrate: the means of a function's k quantities, and what else is asked for."""

    function: Function
    second: bool = False
    """Their sds. Errors are then in sds, and otherwise relative to the mean absolute values."""
    evidence: bool = False
    absolute: bool = False
    """Whether the errors of the means are in the quantities' own units instead."""


class ImportanceSums:
    """Sums over the nodes, by component and scramble, of 1, z, and z² or |z|."""

    def __init__(self, nodes: ImportanceSample, integrand: Integrand, sizes: np.ndarray) -> None:
        self.nodes, self.integrand, self.sizes = nodes, integrand, 0 * sizes
        self._draws = nodes.listed(nodes.first).resampled(DRAWS)
        self.standard = MomentIntegrand.from_draws(
            self._draws, integrand.function, integrand.second
        )
        k = len(self.standard.centre)
        self._log_unit = max(logs.max() for _, logs in nodes.weighted(nodes.first))
        self._sums = np.zeros((len(sizes), SCRAMBLES, 1 + 2 * k))
        self.divergent = np.zeros((2, k))
        """What the tails add to the first and second moments: 0, or not finite."""
        self.extend(sizes)

    @property
    def count(self) -> int:
        return SCRAMBLES * int(self.sizes.sum())

    def extend(self, sizes: np.ndarray) -> None:
        """Add the nodes up to these sizes, and estimate again."""
        k = len(self.standard.centre)
        # A question's function may cost as much as the density, and gains as much from long calls.
        width = BATCH if self.integrand.evidence or k > FEW_COLUMNS else CALL
        for components, points, logs in self.nodes.batches(self.sizes, sizes, width):
            weights = np.exp(np.minimum(logs - self._log_unit, 100))
            if not weights.any():
                continue
            if not weights.all():  # a function need not be defined where there is no mass
                heaviest = points.reshape(len(points), -1)[:, logs.argmax(), None, None]
                points = np.where(weights > 0, points, heaviest)
            z = self.standard.z(points.reshape(len(points), -1)).reshape(k, *logs.shape)
            first = z * weights
            size = first * z if self.integrand.second else np.abs(first)
            starts = np.flatnonzero(leading(components))
            sums = [np.add.reduceat(x, starts, axis=2) for x in (weights[None], first, size)]
            self._sums[components[starts]] += np.concatenate(sums).T
        self.sizes = sizes
        self.estimate()

    def estimate(self) -> None:
        """Set the answers, their errors, and each component's part in the variance of each."""
        standard, k = self.standard, len(self.standard.centre)
        sums = self._sums * (self.nodes.proposal.shares / self.sizes)[:, None, None]
        total = sums[..., 0].mean(axis=1).sum()
        self.log_evidence = float(np.log(total) + self._log_unit)
        mass, firsts, sizes = np.split(sums / total, [1, 1 + k], axis=2)
        first, size = (x.mean(axis=1).sum(axis=0) for x in (firsts, sizes))
        self._moments = moments = standard.moments(first, size, self.divergent)
        self.mean, self.scale = standard.restored(moments)

        # The linearised answers of each component and scramble: means, log evidence and sds.
        of_first = firsts - first * mass
        per_first = standard.unit if self.integrand.absolute else moments.per_first
        answers = [np.where(per_first > 0, of_first * per_first, 0), mass * self.integrand.evidence]
        if standard.second:
            of_variance = sizes - size * mass - 2 * first * of_first
            answers.append(np.where(moments.per_second > 0, of_variance * moments.per_second, 0))
        self._variances = np.concatenate(answers, axis=2).var(axis=1, ddof=1) / SCRAMBLES
        self.errors = CONFIDENCE * np.sqrt(self._variances.sum(axis=0))
        self.error = float(self.errors.max() + representation_error(standard.centre, self.scale))
        progress.report(self.error)

    def refine(self, aim: float, most: float) -> None:
        """Double the components that pay best, until the aim is met, within ``most`` nodes."""
        while (worst := self.errors.max()) > aim:
            per_node = (
                self._variances[:, self.errors > NEARLY_WORST * worst].sum(axis=1) / self.sizes
            )
            total = per_node @ self.sizes
            order = np.argsort(-per_node)
            order = order[self.count + SCRAMBLES * self.sizes[order] <= most]
            order = order[self.count + SCRAMBLES * np.cumsum(self.sizes[order]) <= most]
            gains = np.cumsum((per_node * self.sizes)[order])
            if not (len(order) and gains[-1] > LEAST_GAIN * total):
                break
            last = order[np.argmax(gains > LEAST_GAIN * total)]
            wanted = (1 - (NEAR_AIM * aim / worst) ** 2) * total / DOUBLING_GAIN
            order = order[: 1 + max(gains.searchsorted(wanted), np.argmax(order == last))]
            chosen = np.zeros(len(per_node), bool)
            chosen[order] = per_node[order] >= WORTH_DOUBLING * per_node[last]
            self.extend(self.sizes * (1 + chosen))

    def refine_adapted(self, aim: float, most: float) -> None:
        """`refine`, keeping any error that the adaptation found and the scrambles do not show."""
        unseen = self.error if self.error > 1.01 * self.errors.max() else 0.0
        self.refine(aim, most)
        self.error = max(self.error, unseen)

    def leave_out(self, means: list[int]) -> None:
        """Stop counting the errors of some means, which have been found in another way."""
        before, self.errors[means] = self.errors.max(), 0
        self.error += self.errors.max() - before

    # What other points would have meant to these sums.

    def deviations(self, points: np.ndarray) -> np.ndarray:
        """Of each quantity (k, n) at ``points`` (d, n), in units of `TAIL`."""
        mean = np.where(self.divergent[0] == 0, self._moments.mean, 0)[:, None]
        z = np.nan_to_num((self.standard.z(points) - mean) / self._moments.error_unit[:, None])
        return np.abs(z).clip(max=1e70) / TAIL

    def influence(self, points: np.ndarray, quantiles: float = 0.0) -> np.ndarray:
        """How much more than its mass each of ``points`` (d, n) counts towards the errors.

        A quantity that has no mean counts for no more than ``quantiles``.
        """
        (has_mean, has_sd), z = self.divergent[:, :, None] == 0, self.deviations(points)
        if not self.standard.second:
            return np.hypot(1, z[has_mean[:, 0]].max(axis=0, initial=0))
        z = np.where(has_sd, z * z, z)
        z = np.where(has_mean, z, np.minimum(z, quantiles))
        return np.sqrt(1 + (z * z).sum(axis=0))

    def emphasis(self, points: np.ndarray) -> np.ndarray:
        """The influence, raised in what may be the neck of a funnel if one map has not sufficed.

        A neck narrows with its scale, so maps that were not fitted deep into it miss it altogether,
        and all the scrambles agree on the same bias.
        """
        influence = self.influence(points, QUANTILE_INFLUENCE)
        if len(self.nodes.proposal.fitted) == 1 or not self.integrand.evidence:
            return influence
        is_log = np.array([axis.kind == "log" for axis in self.nodes.density.axes])
        low, centre, high = np.quantile(self._draws[is_log], [0.1, 0.5, 0.9], axis=1, keepdims=True)
        depth = np.nan_to_num((centre - points[is_log]) / (high - low)).max(axis=0, initial=0)
        return np.hypot(influence, np.minimum(depth, DEEPEST) ** 3)

    def log_share(self, points: np.ndarray) -> np.ndarray:
        """The log share of the mass that a node at each of ``points`` (d, n) would have had."""
        ratios = self.nodes.density.log_density(points) - self.nodes.proposal.log_density(points)
        return np.fmin(ratios, 1e300) - np.log(self.count) - self.log_evidence

    def uncovered(self, sample: WeightedSample) -> WeightedSample:
        """The worst-served points that together could expect no node, weighted by influence.

        The mass of a point, over the share of a node there, is the nodes that it can expect.
        """
        points, logs = sample
        if not len(logs):
            return sample
        shares, log_influence = self.log_share(points), np.log(self.influence(points))
        order = np.argsort(-(shares + log_influence))
        order = order[logs[order] < shares[order]]
        order = order[np.cumsum(np.exp(logs - shares)[order]) < 1]
        return WeightedSample(points, logs + log_influence).take(order)
