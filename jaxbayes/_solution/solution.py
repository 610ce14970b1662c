"""Every question about a density, answered once for all rules.

Moments are means of a standardised quantity and its square. Poles and regions that could not be
computed are dealt with here, so a rule meets only integrands that it can sum.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxbayes._core.density import (
    Density,
    Family,
    Function,
    Selection,
    inside_only,
    nothing,
    rows_of,
)
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._core.limits import check_draws
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._numerics.samples import WeightedSample, resample
from jaxbayes._solution.quantity import Quantity
from jaxbayes._solution.rule import Draws, Integral, Rule
from jaxbayes._solution.spikes import Spikes, find_spikes
from jaxbayes._tails import failures
from jaxbayes._tails.failures import Failures
from jaxbayes._tails.poles import poles
from jaxbayes._tails.remote_means import remote_mean, remote_mean_of_exp
from jaxbayes._tails.remote_moments import remote_verdicts
from jaxbayes._univariate.base import Distribution, Moments
from jaxbayes.errors import AccuracyError

Columns = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps points (d, 1, n) and indices (k,) to quantities (k, n), or to groups (each, k, n)."""

EMPTY = -40.0
"""A node with a lower log weight than this holds no mass that any answer could show."""
SKETCH_NODES, SKETCH_WEIGHT = 4096, 1e-9
"""Enough to judge a scale, or to start a search, to a percent or two, and the lightest kept."""
BULK_NODES = 127
"""Enough for a median and a spread to about a tenth of an sd."""
PROBE_POWER = 1 / 8
"""Probes are chosen by this power of the weights, which spreads them to nearly thrice the sd."""
MOST_LISTED = 2**20
"""Draws stand in for more nodes than this, where the rule cannot choose to have fewer."""
VALUES_AT_ONCE, LEAST_COLUMNS = 2**18, 16
"""Nodes times quantities in one integral, which leaves the rule room to refine in little memory."""
SAMPLED_COLUMNS = 64
"""A sample is summed in batches, so it takes these, which may share work such as solving an ODE."""
MOST_UNRESOLVED = 0.1
"""A mean with this share in spikes that its rule cannot resolve is not worth attempting."""
CONSTANT = 1e-9
"""A quantity whose spread is below this share of its size is constant, up to rounding."""
SQUARE_FLOOR = 0.8
"""An sd has half the relative error of its square, so a second moment is found relative to itself
plus this share of the bulk's variance."""
LEAST_SCAN_UNIT = 1e-100
"""Far from a spike its values all but underflow. In units of those, its top would overflow."""
MOST_REMOTE = 64
"""The means of one call that a rule takes to diverge, and that are searched for a remote mode."""
BEYOND_NODES = 1e-13
"""A smaller probability may come from parameters so unlikely that no node lies near them."""
LEAST_FLOOR = 1e-50
"""A probability over this is still far from the size at which a quantity counts as remote."""
SOUND_TAIL = 0.05
"""The relative error up to which a tail that was found as an event replaces that of the CDF."""
AMPLE_NODES, LEAST_SHARE = 2**15, 0.4
"""A smaller sample is cheap to improve on, so it must be within a share of the allowed error."""
UNSEEN_NODES = 8.0
"""A small sample may have missed a region that holds the mass of this many of its nodes."""


@dataclass(frozen=True, eq=False)
class Solution:
    """One solved density. Its answers never change, whatever was asked before."""

    rule: Rule
    evaluations: int
    failures: Failures | None = None
    """Where the density could not be computed, if that could matter."""
    unknown: tuple[int, ...] = ()
    """The parameters whose moments are nan because they could not be computed."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def with_density(self, density: Density) -> "Solution":
        """The same solution, which evaluates an equal density by other means."""
        return replace(self, rule=self.rule.with_density(density))

    @ignore_fp_errors
    def extended(self, density: Density, factorisation: Factorisation) -> "Solution":
        """The solution of a density with further groups, which have no rows."""
        rule = replace(self.rule, integral=self.integral)  # which counts the failures
        return Solution(rule.extended(density, factorisation), self.evaluations)

    # The fit.

    @cached_property
    @ignore_fp_errors
    def integral(self) -> Integral:
        """The rule's, with what could not be computed counted in."""
        if self.failures is None:
            return self.rule.integral
        log_evidence, mean, sd, error = self.rule.integral
        mean, sd, more = failures.amended(self.rule.density, self.failures, self.bulk, mean, sd)
        return Integral(log_evidence, mean, sd, error + more)

    @property
    def log_evidence(self) -> float:
        return self.rule.integral.log_evidence

    @property
    def error(self) -> float:
        return self.integral.error

    @property
    def least_error(self) -> float:
        """What every answer inherits. A mean over draws owes nothing to the errors of others."""
        return 0.0 if self.draws else self.error

    @property
    def mean(self) -> np.ndarray:
        """Of each parameter."""
        return self.integral.mean

    @property
    def sd(self) -> np.ndarray:
        return self.integral.sd

    @property
    def aim(self) -> float:
        return self.rule.aim

    @property
    def method(self) -> str:
        return self.rule.method

    @property
    def refinable(self) -> bool:
        """Whether later questions may use nodes other than those of the fit."""
        return self.rule.refinable

    @property
    def unmissable(self) -> float:
        """The mass above which an event is too wide to lie between the nodes."""
        return self.rule.unmissable

    @property
    def factorisation(self) -> Factorisation | None:
        """The shared parameters and the effects, if the effects were integrated out."""
        return self.rule.factorisation

    @property
    def draws(self) -> Draws | None:
        """The nodes, if they are a fixed random sample."""
        return self.rule.draws

    # Points.

    @ignore_fp_errors
    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points (d, n)."""
        check_draws(n, len(self.rule.density.axes))
        return self.rule.draw(n, rng)

    @ignore_fp_errors
    def outer_nodes(self) -> WeightedSample:
        """All the nodes and log weights, on the axes that were not integrated out beforehand."""
        return self.rule.outer_nodes()

    @ignore_fp_errors
    def axis_nodes(self, axis: int, count: int) -> WeightedSample | None:
        """Coordinates and log volumes that follow one axis's modes and edges, if they are known."""
        return self.rule.axis_nodes(axis, count)

    @cached_property
    @ignore_fp_errors
    def nodes(self) -> WeightedSample:
        """The points (d, n) that hold any mass, and their log weights."""
        if not (self.refinable or self.draws) and self.evaluations > MOST_LISTED:
            n = MOST_LISTED // 16
            return WeightedSample(self.draw(n, np.random.default_rng(0)), np.full(n, -np.log(n)))
        return self.rule.nodes().above(EMPTY)

    @cached_property
    def sketch(self) -> tuple[np.ndarray, np.ndarray]:
        """A few nodes and their weights, from which to start a search or judge a scale."""
        points, log_weights = self.nodes
        weights = np.exp(log_weights)
        keep = np.flatnonzero(weights > SKETCH_WEIGHT)
        if len(keep) <= SKETCH_NODES:
            return points[:, keep], weights[keep] / weights[keep].sum()
        chosen, counts = np.unique(resample(log_weights, SKETCH_NODES), return_counts=True)
        return points[:, chosen], counts / SKETCH_NODES

    @cached_property
    def bulk(self) -> np.ndarray:
        """A very few nodes of equal weight."""
        points, weights = self.sketch
        return points[:, resample(np.log(weights), BULK_NODES)]

    @cached_property
    def probes(self) -> np.ndarray:
        """Nodes from all over the posterior, far tails included, at which to check a function."""
        points, log_weights = self.nodes
        return points[:, np.unique(resample(log_weights * PROBE_POWER, SKETCH_NODES // 4))]

    # Means.

    @ignore_fp_errors
    def remote_tails(self, function: Function) -> np.ndarray:
        """What the tails beyond any nodes add to k means: 0, inf, -inf or nan."""
        exact = self.rule.exact_subspace(function)
        return remote_verdicts(*exact) if exact else np.zeros(1)

    def _examined(
        self, function: Function, arbitrary: bool, tails: bool = True, growing: bool = False
    ) -> tuple[np.ndarray, Spikes | None]:
        """What poles and remote tails add to k means (0, inf, -inf or nan), and any spikes."""
        subspace = self.rule.subspace(function) if arbitrary or self.rule.modes else None
        if subspace is None:
            return self.remote_tails(function) if growing else np.zeros(1), None
        verdicts, present = poles(*subspace)
        if tails:
            verdicts = verdicts + self.remote_tails(function)
        return verdicts, find_spikes(subspace, ~present, self.aim) if arbitrary else None

    @ignore_fp_errors
    def expect(
        self, function: Function, *, arbitrary: bool = True, growing: bool = False
    ) -> Estimate:
        """The means (k,) of k quantities, each to the aim relative to its mean absolute value.

        One that diverges is inf or -inf, and one that is undefined is nan. An ``arbitrary``
        function, such as a user's, is first scanned for spikes. That, or one that may be
        ``growing`` without bound, has its far tails examined even where that is costly.
        """
        return self._expect(
            function, *self._examined(function, arbitrary, growing=growing), arbitrary
        )

    def _expect(
        self, function: Function, divergent: np.ndarray, spikes: Spikes | None, arbitrary: bool
    ) -> Estimate:
        """`expect`, given what `_examined` found."""
        more = np.zeros(1)
        if self.failures is not None:
            more, tails = failures.on_means(self.rule.density, self.failures, self.bulk, function)
            divergent = divergent + tails

        def convergent(points: np.ndarray) -> np.ndarray:
            return np.where(divergent == 0, function(points).T, 0).T

        integrand = convergent if divergent.any() else function
        if spikes is None and arbitrary:
            spikes = self.rule.remote_spikes(integrand)
        if spikes is None:
            value, error = self.rule.expect(integrand)
        elif estimate := self.rule.expect_spiked(integrand, spikes):
            value, error = estimate
        elif (spikes.mass > MOST_UNRESOLVED * spikes.size).any():
            value, error = spikes.centre, np.full(len(spikes.centre), np.inf)
        else:
            (value, error), more = self.rule.expect(integrand), more + spikes.mass
        value, error = value + 0.0, error + more
        doubtful = (np.isinf(value) | np.isnan(error)) & (divergent == 0)
        for k in np.flatnonzero(doubtful)[:MOST_REMOTE].tolist():
            value[k], error[k] = self._remote_mean(function, k) or (value[k], error[k])
        return Estimate(value + divergent, error)

    def _remote_mean(self, function: Function, k: int) -> Estimate | None:
        exact = self.rule.exact_subspace(rows_of(function, np.array([k])))
        if exact is None:
            return None
        density, modes, one = exact
        return remote_mean(density, modes, lambda points: one(points)[0], self.log_evidence)

    @ignore_fp_errors
    def mean_of_exp(self, rough: float, log_function: Function, *guides: Function) -> Estimate:
        """The mean of a positive scalar that is given by its log, to the aim relative to itself.

        A rule that might miss it refines for the exponentials of the ``guides`` too. A floor of
        about its ``rough`` value keeps a tail that rises steeply from passing for a divergent one.
        """
        found = self.rule.mean_of_exp(log_function) if self.failures is None else None
        if found is None:
            floor = max(rough, LEAST_FLOOR)
            value, error = self.expect(
                lambda at: np.exp([f(at) for f in (log_function, *guides)]) + floor, arbitrary=False
            )
            found = Estimate(value[0] - floor, error[0])
        if found.value < BEYOND_NODES and (exact := self.rule.exact_subspace(log_function)):
            remote = remote_mean_of_exp(*exact, self.log_evidence)
            if remote and remote.value - remote.error > found.value:
                return remote
        return found

    @ignore_fp_errors
    def means(
        self,
        columns: Columns,
        count: int,
        floor: Any = 0.0,
        each: int = 0,
        *,
        arbitrary: bool = False,
        growing: bool = False,
        bounded: bool = False,
    ) -> Estimate:
        """The means of many quantities, a few at a time, or of groups of ``each``.

        A mean is good to the aim, relative to its own size plus its ``floor``. A floor spares the
        rule from refining for the digits of what is too small to matter. What is ``bounded``, as a
        probability is, needs no search for poles or for tails that diverge.
        """
        floors = np.broadcast_to(floor, count)
        value, error = np.empty((2, *([each] if each else []), count))
        most = SAMPLED_COLUMNS
        if not self.has_replicates:
            most = max(LEAST_COLUMNS, VALUES_AT_ONCE // len(self.nodes.log_weights))

        def floored(block: np.ndarray, points: np.ndarray) -> np.ndarray:
            values = columns(points.reshape(len(points), 1, -1), block) + floors[block, None]
            return values.reshape(value[..., block].size, *points.shape[1:])

        for block in blocks(count, most, each):
            function = partial(floored, block) if each else Selection(floored, block)
            if bounded:
                flat = self._expect(function, np.zeros(1), None, False)
            else:
                flat = self.expect(function, arbitrary=arbitrary, growing=growing)
            value[..., block], error[..., block] = np.reshape(flat, (2, *value.shape[:-1], -1))
        value -= floors
        left = np.flatnonzero(np.isinf(np.atleast_2d(error)).any(axis=0))
        if len(left) and (finer := self.rule.finer()):
            value[..., left], error[..., left] = replace(self, rule=finer).means(
                lambda points, i: columns(points, left[i]),
                *(len(left), floors[left], each),
                arbitrary=arbitrary,
                growing=growing,
                bounded=bounded,
            )
        return Estimate(value, error)

    @ignore_fp_errors
    def masses_against(
        self, columns: Columns, levels: np.ndarray, allowed: np.ndarray, margin: np.ndarray
    ) -> np.ndarray:
        """The means of quantities in [0, 1], from as few nodes as will do, or else NaN.

        Each is either within its ``allowed`` error, or known to lie on its side of its level, and
        further from it than its ``margin``. That is all that a search for a quantile needs.
        """
        result, left = np.full(len(levels), np.nan), np.arange(len(levels))
        for sample in self.rule.replicates():
            _, weights, complete = sample
            flat, unseen = sample.interleaved(), UNSEEN_NODES / weights.size
            share = min(1.0, max(weights.size / AMPLE_NODES, LEAST_SHARE))
            for block in blocks(len(left), 4 * VALUES_AT_ONCE, weights.size):
                rows = left[block]
                mean, error = sample.mean(columns(flat, rows))
                known = np.abs(mean - levels[rows]) > np.maximum(error + unseen, margin[rows])
                known |= complete & (error <= share * allowed[rows])
                result[rows[known]] = mean[known]
            if not len(left := np.flatnonzero(np.isnan(result))):
                break
        return result

    @property
    def has_replicates(self) -> bool:
        """Whether `masses_against` has any nodes to go by."""
        return next(self.rule.replicates(), None) is not None

    @ignore_fp_errors
    def moments(
        self, function: Function, expect: Callable[[Function], Estimate] | None = None
    ) -> Moments:
        """The mean and sd of a scalar. ``expect``, if given, averages functions of its value."""
        (points, weights), floor = self.sketch, 0.0
        values = np.nan_to_num(function(points))
        order = np.argsort(values)
        low, centre, high = values[
            order[np.cumsum(weights[order])[:-1].searchsorted([0.02, 0.5, 0.98])]
        ]
        unit = (high - low) / 4 or np.ptp(values) or abs(centre) or 1.0
        offsets = values.clip(low, high) - centre
        centre += np.nan_to_num(shift := offsets @ weights, posinf=0, neginf=0)
        spread = np.nan_to_num(np.sqrt((offsets - shift) ** 2 @ weights), posinf=0)

        def floors(unit: float) -> np.ndarray:
            if unit < CONSTANT * abs(centre):
                return np.ones(2)
            return np.array([0, SQUARE_FLOOR * (spread / unit) ** 2])

        def powers(unit: float, values: np.ndarray) -> np.ndarray:
            z = (values - centre) / max(unit, CONSTANT * abs(centre))
            return (np.array([z, z * z]).T + floors(unit)).T

        def integrand(unit: float) -> Function:
            return lambda points: powers(unit, function(points))

        scan_unit = max(unit, LEAST_SCAN_UNIT)
        divergent, spikes = self._examined(integrand(scan_unit), True)
        if spikes:  # the nodes did not show its spread
            unit = max(scan_unit, CONSTANT * abs(centre)) * float(spikes.size[0])
        if expect:
            value, errors = expect(partial(powers, unit))
        elif spikes:
            value, errors = self.expect(integrand(unit))
        else:
            value, errors = self._expect(integrand(unit), divergent, None, True)
        first, second = value - floors(unit)
        if unit < CONSTANT * abs(centre):
            unit, floor = CONSTANT * abs(centre), 1.0
        if not np.isfinite(first):
            return Moments(first, abs(first), self.error)
        sd = np.sqrt(np.maximum(second - first * first, 0))
        if sd < np.inf:
            scale = max(sd, floor)
            error = max(errors[0] / scale, (errors[1] / 2 + abs(first) * errors[0]) / scale**2)
        else:
            error = errors[0] / max(abs(first), 1)
        return Moments(
            centre + unit * first,
            unit * sd,
            float(
                np.maximum(self.least_error, error if sd or not np.isfinite(errors).all() else 0)
            ),
        )

    @ignore_fp_errors
    def covariance(self) -> Estimate:
        """That of the parameters, with nan beside an sd that diverges, and its error in sds."""
        mean, sd, error = self.mean, self.sd, 0.0
        usable = np.isfinite(sd) & (sd > 0)
        i, j = np.nonzero(np.triu(np.outer(usable, usable), 1))

        def products(points: np.ndarray, pairs: np.ndarray) -> np.ndarray:
            z = (self.rule.density.values(points)[:, 0] - mean[:, None]) / sd[:, None]
            return z[i[pairs]] * z[j[pairs]]

        if (known := self.rule.covariance()) is None:
            upper, errors = self.means(products, len(i), 1.0)
            error = errors.max(initial=0)
        else:
            upper = known[i, j] / (sd[i] * sd[j])
        corr = np.full((len(sd), len(sd)), np.nan)
        corr[i, j] = corr[j, i] = upper.clip(-1, 1)
        cov = np.where(np.outer(sd, sd) == 0, 0, corr * np.outer(sd, sd))
        np.fill_diagonal(cov, sd**2)
        return Estimate(cov, error)

    # Events.

    @ignore_fp_errors
    def probability(self, event: Function) -> Estimate:
        """The mass where a scalar function is positive. A continuous margin finds rare events."""
        quick = self.rule.probability(self._quantity(event))
        mass, error = quick or (field[0] for field in self.rule.restrict(event, nothing))
        if self.failures is not None:
            points, logs = self.failures.sample
            error = error + np.exp(logs[event(points) > 0]).sum()
        return Estimate(np.minimum(mass, 1), error)

    def far_tail(self, function: Function, x: float, upper: bool) -> float | None:
        """The mass of more than x, or else of x or less, if it can be found as a rare event."""

        def margin(points: np.ndarray) -> np.ndarray:
            return function(points) - x if upper else np.nextafter(x, np.inf) - function(points)

        if self.draws:
            return None
        try:
            mass, error = self.probability(margin)
        except AccuracyError:
            return None
        return float(mass) if error <= SOUND_TAIL * mass else None

    @ignore_fp_errors
    def within(self, event: Function, function: Function, rest: np.ndarray) -> Estimate:
        """The means of k quantities that count as zero outside an event, or NaN at a pole.

        Each will be added to a mean of about the size ``rest``.
        """
        if (verdicts := self._examined(function, False, tails=False)[0]).any():
            return Estimate(verdicts * np.nan, 0 * verdicts)
        (value, error), inside = self.rule.restrict(event, function), inside_only(event, function)
        if self.failures is not None:
            more, tails = failures.on_means(self.rule.density, self.failures, self.bulk, inside)
            value, error = value + tails, error + more
        # The nodes for an event miss a remote mode. A floor gives its search a size to go by.
        floor = np.append(1, np.fmax(rest + np.abs(value[1:]), LEAST_FLOOR))

        def floored(points: np.ndarray) -> np.ndarray:
            return (inside(points).T + floor).T

        if rows := self.rule.with_remote_modes(floored):
            means, error[rows] = self.expect(rows_of(floored, np.array(rows)))
            value[rows] = means - floor[rows]
        return Estimate(value[1:], error[1:])

    # Distributions.

    def _quantity(self, function: Function, *options: Any) -> Quantity:
        return Quantity(function, self.rule.density, lambda: self.probes, *options)

    def marginal(self, scalar: int, function: Function | None = None) -> Distribution:
        """The distribution of one parameter, which a ``function`` may give without the others."""
        density = self.rule.density
        discrete = any(axis.scalar == scalar and axis.kind == "integer" for axis in density.axes)
        function = function or rows_of(density.values, scalar)
        error = float(self.draws.errors[scalar]) if self.draws else self.error
        return Distribution(
            lambda: self.rule.cdf(self._quantity(function, discrete, scalar)),
            lambda: Moments(float(self.mean[scalar]), float(self.sd[scalar]), error),
            self.least_error,
            far_tail=partial(self.far_tail, function),
        )

    def distribution(self, function: Function, *, discrete: bool = False) -> Distribution:
        """That of a scalar function, which may be promised to take only integer values."""

        def moments() -> Moments:
            return (discrete and result.estimated_cdf.moments) or self.moments(function)

        result = Distribution(
            lambda: self.rule.cdf(self._quantity(function, discrete)),
            moments,
            self.least_error,
            far_tail=partial(self.far_tail, function),
        )
        return result

    @property
    def quantile_error(self) -> float:
        """A bound on the `CDF.error` of `quantiles`."""
        return max(self.rule.quantile_error, self.error)

    @ignore_fp_errors
    def quantiles(self, family: Family, count: int, q: np.ndarray) -> np.ndarray:
        """Quantiles (count, len(q)) of many scalar functions at once, as for a band.

        Rows that cannot be found together are NaN, as where the posterior is not smooth.
        """
        return self.rule.quantiles(family, count, q)

    @ignore_fp_errors
    def parameter_quantiles(self, q: np.ndarray) -> np.ndarray:
        """Quantiles (parameters, len(q)) that come cheaply together, and NaN for the others."""
        return self.rule.parameter_quantiles(q)
