"""Importance sampling as a `Rule`, for 4 to 12 free dimensions.

Every question is first put to the nodes of the fit, which are doubled if need be. If that will not
do, as for a rare event or a steep tail, the proposal is adapted to that question alone.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from jaxbayes._core.density import Density, Family, Function, inside_only, rows_of
from jaxbayes._core.views import Compressed, Counted, Restricted, member
from jaxbayes._numerics.blas import single_blas_thread
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.qmc import CONFIDENCE, SCRAMBLES
from jaxbayes._numerics.samples import WeightedSample, joined
from jaxbayes._rules.qmc import events, settings
from jaxbayes._rules.qmc.adapt import adapt, extrapolate
from jaxbayes._rules.qmc.first_proposal import first_proposal
from jaxbayes._rules.qmc.importance import CALL, ImportanceSample
from jaxbayes._rules.qmc.proposal import Proposal, on_prior
from jaxbayes._rules.qmc.settings import MOST_LISTED, MOST_SORTED, QUESTION_BUDGET
from jaxbayes._rules.qmc.stopping import FEWEST_NODES, forecast
from jaxbayes._rules.qmc.sums import ImportanceSums, Integrand
from jaxbayes._rules.qmc.tail_diagnostics import TailDiagnostics
from jaxbayes._rules.qmc.tilted import tilted_mean
from jaxbayes._rules.qmc.triangular_map import TriangularMap
from jaxbayes._search.integrand_modes import IntegrandModes
from jaxbayes._search.modes import Modes, SearchResult, rounding_at
from jaxbayes._solution.quantity import Quantity
from jaxbayes._solution.rule import Integral, Replicates, Rule
from jaxbayes._univariate.base import CDF
from jaxbayes._univariate.discrete import Discrete
from jaxbayes._univariate.smoothed import ScoreSpline, Smoothed, quantiles
from jaxbayes.errors import JaxBayesError

Components = dict[int, tuple[TriangularMap, ...]]
"""By the position of a quantity."""


def solve(
    density: Counted, search: SearchResult, which: np.ndarray, aim: float, budget_factor: float
) -> Iterator[tuple[int, "ImportanceRule | JaxBayesError"]]:
    """Each problem of ``which`` with its rule, or the reason why it has none."""
    for problem in which.tolist():
        try:
            yield problem, _fit(density, problem, search.of(problem).modes, aim, budget_factor)
        except JaxBayesError as refusal:
            yield problem, refusal


@single_blas_thread()
def _fit(
    batch: Counted, problem: int, modes: Modes, aim: float, budget_factor: float
) -> "ImportanceRule":
    density = member(batch, problem)
    budget = budget_factor * max(settings.BUDGET, settings.ALWAYS_AFFORDED * density.cost)
    proposal, uncounted = first_proposal(density, modes), member(batch.base, problem)
    return _adapted(density, uncounted, proposal, aim, budget, budget_factor)


@single_blas_thread()
def seeded_by(
    rule: Rule, aim: float, budget_factor: float = 1.0, limit: float = 0.0, enough: float = 0.0
) -> "ImportanceRule | None":
    """Scattered nodes for a posterior that another rule has solved, which give a few digits of
    many answers sooner than that rule would. None unless they cheaply reproduce its integrals, to
    the aim or to a larger ``limit``. Within ``enough``, the aim is met only if that is quick."""
    density, exact, budget = rule.density, rule.integral, budget_factor * settings.SEEDED_BUDGET
    finite, limit = np.isfinite(exact.sd), max(aim, limit)
    if 2 * FEWEST_NODES * density.cost > budget or not (finite.all() or limit > aim):
        return None
    nodes = rule.nodes().thinned(settings.SEED_NODES)
    prior, tame = on_prior(density), Compressed(Counted(density), np.flatnonzero(~finite))
    try:
        proposal = Proposal.of([prior], np.ones(1), prior, prior).refitted(*nodes, splits=0)
        sampled = _adapted(tame, density, proposal, aim, budget, 1.0, enough)
    except JaxBayesError:
        return None
    log_evidence, mean, sd, error = sampled.integral
    gaps = np.abs([mean - exact.mean, sd - exact.sd]) / np.maximum(exact.sd, 1e-300)
    gap = max(gaps[:, finite].max(initial=0), abs(log_evidence - exact.log_evidence))
    if error <= limit and gap <= max(aim, error) + exact.error:
        return replace(sampled, patient=limit == aim)
    return None


def _adapted(
    density: Density,
    uncounted: Density,
    proposal: Proposal,
    aim: float,
    budget: float,
    budget_factor: float,
    enough: float = 0.0,
) -> "ImportanceRule":
    """Once its error is within ``enough``, it takes no more than QUICK_NODES."""
    integrand, impatient = Integrand(density.values, second=True, evidence=True), budget_factor <= 1
    sums, tails = adapt(density, proposal, integrand, max(aim, enough), budget, impatient=impatient)
    if enough > aim:
        sums.refine_adapted(aim, settings.QUICK_NODES)
    extrapolate(sums, tails, aim)
    error = sums.error + float(np.median(rounding_at(density, tails.modes())))
    integral = Integral(sums.log_evidence, sums.mean, sums.scale, error)
    rule = ImportanceRule(
        density, integral, aim, budget_factor, sums.nodes, sums.sizes, tails, budget_factor > 1
    )
    return rule.with_density(uncounted)


@dataclass(frozen=True, eq=False)
class ImportanceRule(Rule):
    budget_factor: float
    sample: ImportanceSample
    sizes: np.ndarray
    """Those at which the fit ended. Every question starts from them, whatever was asked before."""
    tails: TailDiagnostics
    patient: bool
    """Whether a question spends its whole budget on the aim, as it must for a given tolerance."""

    unmissable = settings.RARE

    @property
    def method(self) -> str:
        return "quasi-Monte Carlo importance sampling"

    def with_density(self, density: Density) -> "ImportanceRule":
        sample, tails = copy(self.sample), copy(self.tails)
        sample.density = tails.density = density
        return replace(self, density=density, sample=sample, tails=tails)

    @cached_property
    def modes(self) -> Modes:
        return self.tails.modes()

    @property
    def _budget(self) -> float:
        least = settings.ALWAYS_AFFORDED * self.density.cost
        return max(QUESTION_BUDGET, min(least, settings.BUDGET)) * self.budget_factor

    @property
    def _affordable(self) -> float:
        """The nodes that a question may have."""
        return SCRAMBLES * self.sizes.sum() + self._budget / self.sample.cost

    def _enough(self, error: float) -> float:
        """The error past which a question goes on only as far as is quick."""
        return self.goal if self.patient else max(self.goal, error)

    @property
    def _quickly_affordable(self) -> float:
        return SCRAMBLES * self.sizes.sum() + settings.QUICK_BUDGET / self.sample.cost

    def _at_most(self, total: int) -> np.ndarray:
        return self.sample.at_most(self.sizes, total)

    # Points.

    @single_blas_thread()
    def nodes(self) -> WeightedSample:
        return self.sample.listed(self._at_most(MOST_LISTED))

    @cached_property
    def _replicates(self) -> dict[int, Replicates]:
        return {}

    def _replicates_of(self, total: int) -> Replicates:
        if total not in self._replicates:
            with single_blas_thread():
                points, logs = self.sample.prefix(self.sizes, total)
            weights = np.exp(logs - logs.max())
            points = np.where(weights > 0, points, self.tails.draws[:, :1, None])
            complete = total >= FEWEST_NODES
            self._replicates[total] = Replicates(points, weights / weights.sum(), complete)
        return self._replicates[total]

    def replicates(self) -> Iterator[Replicates]:
        for total in settings.REPLICATE_NODES:
            yield self._replicates_of(total)
            if total >= max(SCRAMBLES * self.sizes.sum(), FEWEST_NODES):
                return

    def table_nodes(self, more: bool = False) -> Replicates:
        return self._replicates_of(settings.QUICK_NODES)

    @cached_property
    def _ceiling(self) -> tuple[float, float]:
        return self.sample.log_ceiling(self._at_most(MOST_LISTED), settings.DRAW_BIAS * self.goal)

    @single_blas_thread()
    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        ceiling, log_evidence = self._ceiling
        return self.sample.draw(ceiling, np.exp(log_evidence - ceiling), n, rng)

    @cached_property
    def _listed(self) -> tuple[np.ndarray, np.ndarray]:
        points, log_weights = self.nodes()
        return points, np.exp(log_weights).cumsum()

    def draw_for_means(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """A systematic resample of the nodes, in a random order."""
        points, cumulative = self._listed
        chosen = cumulative.searchsorted((np.arange(n) + rng.random()) * cumulative[-1] / n)
        return points[:, rng.permutation(chosen)]

    # Means.

    @single_blas_thread()
    def expect(self, function: Function) -> Estimate:
        sums, uncovered = self._on_fitted_nodes(Integrand(function))
        remote = self._remote_components(sums)
        uncovered[list(remote)] = True
        apart = self._tilted_means(sums, uncovered, remote)
        if apart:
            sums.leave_out(list(apart))
        else:
            sums = self._converged(sums, bool(uncovered.any()), remote)
        extrapolate(sums, self.tails, self.goal)
        errors = sums.errors[: len(sums.mean)] + (sums.error - sums.errors.max())
        result = Estimate(sums.mean.copy(), errors * sums.scale)
        for k, found in apart.items():
            result.value[k], result.error[k] = found
        return result

    def _quick(self, sums: ImportanceSums) -> int:
        """The nodes at which its quantities are quick to work out."""
        return int(settings.QUICK_BUDGET / settings.COLUMN_COST / max(len(sums.mean), 1))

    def _on_fitted_nodes(self, integrand: Integrand) -> tuple[ImportanceSums, np.ndarray]:
        """Sums on as many of them as are needed, and which quantities draw on mass beyond."""
        sums = ImportanceSums(self.sample, integrand, self._at_most(settings.FIRST_FOR_QUESTION))
        self.tails.mark_divergent(sums)
        uncovered, enough = self._uncovered(sums), self._enough(settings.ENOUGH)
        for sizes, wanted in (self._at_most(self._quick(sums)), self.goal), (self.sizes, enough):
            if uncovered.any() or sums.error > wanted:
                sums.extend(np.maximum(sizes, sums.sizes))
                uncovered = self._uncovered(sums) if uncovered.any() else uncovered
        return sums, uncovered

    def _uncovered(self, sums: ImportanceSums) -> np.ndarray:
        points, logs = sums.uncovered(joined(*self.tails.probes(sums)))
        if not np.exp(logs).sum() > self.goal:
            return np.zeros(len(sums.mean), bool)
        parts = np.hypot(1, sums.deviations(points)) @ (np.exp(logs) / sums.influence(points))
        has_mean = sums.divergent[0] == 0
        return has_mean & (parts >= min(self.goal, parts[has_mean].max(initial=0)))

    def _tilted_means(
        self, sums: ImportanceSums, uncovered: np.ndarray, remote: Components
    ) -> dict[int, Estimate]:
        """All those that the nodes do not give, if each is found sooner by itself, or else none."""
        aim, enough, k = self.goal, self._enough(settings.ENOUGH), len(sums.mean)
        hard = np.flatnonzero(uncovered | (sums.errors[:k] > enough)).tolist()
        cost = self.sample.cost + k * settings.COLUMN_COST
        work = len(hard) * settings.TILTED_NODES * cost
        refining = (forecast(sums.count, sums.error, enough) - sums.count) * cost
        if self.patient or (refining < work and not uncovered.any()):
            return {}
        if len(hard) * FEWEST_NODES * self.density.cost > self._budget:
            return {}
        if len(hard) > settings.FEW_TILTED:
            aim = enough = max(enough, settings.ENOUGH_FOR_MANY)
        found = {}
        for i in hard:
            one, budget = rows_of(sums.integrand.function, i), settings.QUICK_BUDGET / len(hard)
            options = remote.get(i, ()), (aim, enough), budget
            if (mean := tilted_mean(self.sample, self.integral, one, *options)) is None:
                return {}
            found[i] = mean
        return found

    def _converged(
        self, sums: ImportanceSums, uncovered: bool, remote: Components
    ) -> ImportanceSums:
        """Sums on the fit's proposal if it can meet the goal, and else on a new one."""
        aim, enough, proposal = self.goal, self._enough(settings.ENOUGH), self.sample.proposal
        needed = forecast(sums.count, sums.error, enough)
        if not uncovered and needed < settings.OPTIMISM * self._affordable:
            sums.refine(enough, self._affordable)
            sums.refine(aim, min(self._quick(sums), self._quickly_affordable))
        elif uncovered or sums.error > settings.NEAR_ENOUGH * aim:
            for component in chain.from_iterable(remote.values()):
                proposal = proposal.with_component(component, settings.JOINED_SHARE)
            options = enough, self._budget, sums.divergent
            adapted = adapt(self.density, proposal, sums.integrand, *options)[0]
            adapted.refine_adapted(aim, adapted.count + settings.QUICK_BUDGET / adapted.nodes.cost)
            if uncovered or adapted.error < sums.error:
                return adapted
        return sums

    @cached_property
    def _integrand_modes(self) -> IntegrandModes:
        log_mass = self.integral.log_evidence - len(self.density.axes) * np.log(2 * np.pi) / 2
        return IntegrandModes(self.density, self.modes.log_density.max(), log_mass)

    def _remote_modes(self, function: Function) -> dict[int, Modes]:
        sizes = np.abs(function(self.tails.draws)).mean(axis=1)
        return self._integrand_modes.remote(function, sizes, self.goal)

    def with_remote_modes(self, function: Function) -> list[int]:
        return list(self._remote_modes(function))

    def _remote_components(self, sums: ImportanceSums) -> Components:
        """One on each mode of an integrand that the fit's proposal lacks.

        The slope of such a mode may have passed for a tail that diverges, so that is judged again.
        """
        found = self._remote_modes(sums.integrand.function)
        sums.divergent[:, list(found)] = 0
        return {k: Proposal.on_modes(self.density, modes).fitted for k, modes in found.items()}

    # Events.

    def _indicator_sums(self, event: Function) -> ImportanceSums:
        indicator = Integrand(lambda points: 1.0 * (event(points) > 0)[None], absolute=True)
        return ImportanceSums(self.sample, indicator, self.sizes)

    @single_blas_thread()
    def probability(self, event: Quantity) -> Estimate | None:
        sums = self._indicator_sums(event.function)
        if sums.mean[0] >= settings.RARE:
            sums.refine(self.goal * min(1, sums.mean[0] / settings.SMALL_EVENT), self._affordable)
        elif not sums.error < settings.RARE_AIM * self.goal * sums.mean[0]:
            return None
        return Estimate(sums.mean[0], np.asarray(sums.error))

    @single_blas_thread()
    def restrict(self, event: Function, function: Function) -> Estimate:
        density, rough = Restricted(self.density, event), self._indicator_sums(event)
        nodes = self.sample.listed(self._at_most(MOST_SORTED))
        inside = nodes.take(event(nodes.points) > 0)
        enough = len(inside.log_weights) > settings.EVENT_NODES * len(density.axes)
        first: Proposal | None
        if enough and rough.error < settings.EVENT_ERROR * rough.mean[0]:
            first = self.sample.proposal.refitted(*inside, splits=0)
        elif (first := events.first_proposal(density, self.modes)) is None:
            return self.expect(inside_only(event, function))
        aim = settings.RARE_AIM * self.goal
        sums = events.integrate(density, first, function, aim, self._budget)
        return events.unconditional(sums, self.integral.log_evidence, self.integral.error)

    # Distribution functions.

    def _values(self, function: Function, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values of a function and their weights, both (SCRAMBLES, n)."""
        values, weights = [], []
        for points, logs in self.sample.weighted(sizes, CALL):
            weights.append(np.exp(logs - self.integral.log_evidence))
            if not weights[-1].all():  # a function need not be defined where there is no mass
                points = np.where(weights[-1] > 0, points, self.tails.draws[:, :1, None])
            flat = function(points.reshape(len(points), -1))
            values.append(flat.reshape(flat.shape[:-1] + logs.shape))
        return np.concatenate(values, axis=-1), np.concatenate(weights, axis=1)

    @single_blas_thread()
    def cdf(self, quantity: Quantity) -> CDF:
        if (atoms := self._atoms(quantity)) is not None:
            return atoms
        sizes, most = self._at_most(MOST_SORTED), 2 * MOST_LISTED * self.budget_factor
        most = min(self._affordable, most)
        while True:
            spline = ScoreSpline(*self._values(quantity.function, sizes))
            count = SCRAMBLES * sizes.sum()
            aim = self._enough(settings.ENOUGH_FOR_CDF)
            if spline.error <= aim:
                aim = self._enough(settings.NEAR_FOR_CDF * self.goal)
                most = min(most, self._quickly_affordable)
            if not (spline.error > aim and 2 * count < most):
                return Smoothed(spline, quantity.support)
            wanted = np.rint(settings.CDF_RATE * np.log2(spline.error / aim) + 0.25)
            sizes = sizes * 2 ** max(int(min(wanted, np.log2(most / count))), 1)

    def _atoms(self, quantity: Quantity) -> Discrete | None:
        """The table of a quantity that is an integer, or that is seen to take few values."""
        function, draws = quantity.function, self.tails.draws
        distinct_draws = len(np.unique(draws[-1] + draws[0]))
        repeats = len(np.unique(function(draws))) < settings.REPEATED * distinct_draws
        if not (quantity.discrete or repeats):
            return None
        values, weights = self._values(function, self._at_most(4 * MOST_LISTED))
        atoms, index = np.unique(values, return_inverse=True)
        if not (quantity.discrete or len(atoms) < settings.ATOMS * values.size):
            return None
        cdfs = [np.bincount(i, w, len(atoms)).cumsum() for i, w in zip(index, weights)]
        sd = np.std([cdf / cdf[-1] for cdf in cdfs], axis=0, ddof=1).max()
        error = max(CONFIDENCE * sd / np.sqrt(SCRAMBLES), self.integral.error)
        return Discrete(values.ravel(), weights.ravel(), error)

    @property
    def quantile_error(self) -> float:
        return self._enough(settings.ENOUGH)

    @single_blas_thread()
    def quantiles(self, family: Family, count: int, q: np.ndarray) -> np.ndarray:
        points, weights = self._values(lambda at: at, self._at_most(MOST_SORTED))
        points, result = points.reshape(len(points), 1, -1), np.empty((count, len(q)))
        blocks = 1 + count * points.size // settings.MOST_FAMILY_COORDINATES
        for members in np.array_split(np.arange(count), blocks):
            block = family(np.repeat(points, len(members), axis=1), members) if len(members) else ()
            for row, values in zip(members, block):
                result[row], error = quantiles(values.reshape(weights.shape), weights, q)
                if error > self.quantile_error:
                    result[row] = np.nan
        return result

    @single_blas_thread()
    def rough_quantiles(self, function: Function, q: np.ndarray) -> np.ndarray:
        return quantiles(*self._values(function, self._at_most(MOST_SORTED)), q)[0]
