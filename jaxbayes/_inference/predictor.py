"""The posterior predictive distribution of each element of a site, at new inputs.

An element takes the first of these methods that suits it.

1. A deterministic site is a function of the point, and has the distribution of any such function.
2. A discrete outcome with few values has a table of P(y) = E[P(y | point)].
3. Another outcome is a mixture, whose CDF is F(y) = E[F(y | point)]. That needs a conditional CDF,
   and noise that is not so narrow that the integrand is a step.
4. The element, with whatever else is unknown upstream of it, becomes a parameter of a joint fit.
5. Last, it is estimated from draws, with their Monte Carlo error.

A table of many elements that would each take the fourth comes instead from their predictive
densities on a grid or, if something upstream is unknown, from simulation.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jaxbayes._core.limits import FEW, MOST_PARAMETERS, MOST_SHARED
from jaxbayes._inference import derived, summary
from jaxbayes._inference.density_rows import density_rows, with_remote_tails
from jaxbayes._inference.fitted import FittedModel
from jaxbayes._inference.marginal import Marginal
from jaxbayes._inference.predictive_mixture import (
    NARROW,
    SHORT_TABLE,
    PredictiveMixtures,
)
from jaxbayes._inference.replicated_rows import LEAST_TAIL, MOST_ERROR
from jaxbayes._inference.simulated_rows import simulated_rows
from jaxbayes._model.predictions.faults import with_inputs
from jaxbayes._model.predictions.joint import PREDICTED, joint_target
from jaxbayes._model.predictions.outcomes import PredictiveModel, predictive_models
from jaxbayes._model.predictions.simulate import simulate
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._solver.solve import MANY_ROWS, solve
from jaxbayes._tails.divergence import OVERFLOW_LIMITS
from jaxbayes._univariate import sampled
from jaxbayes._univariate.base import Distribution, Moments
from jaxbayes._univariate.discrete import Discrete
from jaxbayes._univariate.empirical import Empirical
from jaxbayes.errors import (
    AccuracyError,
    ImproperPosteriorError,
    JaxBayesError,
    TooManyParametersError,
)

DRAWS = 2**17
"""For the last method, which is good to about 1/200 of an sd."""
MANY_AXES = 32
"""A model with more parameters gets half as many."""
DRAWS_ALONG_CHAINS = 2**14
"""From a fixed sample, whose own error more could not mend."""
MOST_SIMULATED = 2**25
"""Up to this many such draws of a whole site are kept, as one element costs as much as all."""
INVALID = 0.1
"""The mass at which a distribution's arguments may be invalid, as a share of the aim."""
TABLE_FLOOR, SUMMARY_FLOOR = 1e-3, 0.1
"""A probability is found to the aim relative to itself plus a floor. TABLE_FLOOR is for one
element, whose small probabilities can be asked for. A summary shows only moments and central
quantiles."""
MOST_TABULATED, CHEAP_DRAW = 256, 2e3
"""A table is simulated only for a site of up to this size, which bounds the memory of a batch, and
a density of under so many nanoseconds, as each draw may take a few evaluations."""
DENSITIES_AT_ONCE = 32
"""The rows whose densities are found on their grids together, which bounds the memory."""
SMOOTHING = 0.3
"""A smaller share of the spread leaves steps between the nodes of a grid."""
SUMMED_ROUNDING = 1e-12
"""A sum of probabilities that is this close to a level has reached it."""
EVIDENCE_ERRORS, EVIDENCE_FLOOR = 10.0, 1e-6
"""A joint fit has lost mass if its log evidence differs from the fit's by more than so many of
their errors, plus the floor. Each error is an estimate, so the margin is wide."""
LARGEST_COUNT = OVERFLOW_LIMITS["integer"] / 10
"""A larger count, with its tail, does not fit on an integer axis."""
CHECKED_POINTS = slice(8, None, 16)
"""Of the bulk of the posterior, the eight at which a prediction's rows are compared."""
LONG_GRID = 1e6
"""The evaluations of a fit whose grid would take seconds to refine for one more mean."""


class Predictor:
    """The distributions of predicted elements, which a ``member`` numbers.

    With several sets of inputs, the numbers run through all the elements of one set, then the next.
    """

    def __init__(self, fitted: FittedModel, predictive: PredictiveModel) -> None:
        self.fitted, self.predictive = fitted, predictive
        self._mixtures: dict[str, PredictiveMixtures | None] = {}
        self._simulated: dict[str, np.ndarray] = {}

    def _mixtures_of(self, name: str, member: int | None = None) -> PredictiveMixtures | None:
        site, aspects = self.predictive.sites[name], self.predictive.conditional(name, member)
        # A point mass that moves with the parameters is spread out by the posterior.
        if aspects is None or ("atom" in aspects and aspects["atom"].varies):
            return None
        discrete = site.discrete or (not site.random and aspects["mean"].discrete)
        return PredictiveMixtures(self.fitted, aspects, discrete)

    def mixtures(self, name: str) -> PredictiveMixtures | None:
        """All the elements of a site, if nothing upstream of it is unknown at a point."""
        if name not in self._mixtures:
            self._mixtures[name] = self._mixtures_of(name)
        return self._mixtures[name]

    def check(self, name: str, site: PredictiveMixtures, members: np.ndarray) -> None:
        """Raise if these elements are NaN, or have no distribution, where there is mass."""
        try:
            self._check(name, site, members)
        except JaxBayesError as refusal:
            raise with_inputs(refusal, self.predictive, name, self.fitted.solution.probes) from None

    def _check(self, name: str, site: PredictiveMixtures, members: np.ndarray) -> None:
        if "valid" not in site.aspects:
            values = site["mean"](self.fitted.solution.probes[:, None], members)
            return derived.refuse_nan(self.fitted, values, repr(name))
        undefined = np.isnan(
            site["size"](self.fitted.solution.bulk[:, None, CHECKED_POINTS], members)
        )
        invalid = (1 - site.on_sketch("valid", members)) @ self.fitted.solution.sketch[1]
        invalid[undefined.all(axis=1)] = 1
        if invalid.max() > INVALID * self.fitted.aim:
            raise JaxBayesError(
                f"At these inputs the distribution of {name!r} has invalid arguments, such as a "
                f"negative scale or rate, with probability {invalid.max():.2g} (element "
                f"{members[invalid.argmax()]}). Use a link function that keeps them in range."
            )

    def distribution(self, name: str, member: int) -> Distribution:
        return self.exact_distribution(name, member) or self._drawn(name, member)

    def exact_distribution(self, name: str, member: int) -> Distribution | None:
        """An element's distribution, unless it can only be estimated from draws."""
        site, flat = self.mixtures(name), member
        if site is None and self.predictive.problems == 1:
            # One element may need nothing unknown, as for a fitted group among new ones.
            site, flat = self._mixtures_of(name, member), 0
        if site is None:
            return self._joint(name, member)
        members = np.array([flat])
        self.check(name, site, members)
        if "log_prob" not in site.aspects:
            function, levels = site["mean"].one(flat), site.aspects["mean"].levels
            return derived.distribution_of(self.fitted, function, site.discrete, levels)
        if table := site.table(members, TABLE_FLOOR):
            values, (mass, errors) = table
            error = max(float(errors.max()), self.fitted.solution.least_error)
            return Distribution.known(Discrete(values, mass[0].clip(0), error, complete=True))
        complete = {"log_cdf", "variance"} <= site.aspects.keys()
        awkward = not complete or self.is_narrow(site, members)[0]
        if awkward and (joint := self._joint(name, member)):
            if not self._has_only_density(site):
                return joint

            @ignore_fp_errors
            def moments() -> Moments:
                *found, error = joint.estimated_moments
                (mean,), (sd,) = with_remote_tails(site, members, *np.array(found)[:, None])
                return Moments(mean, sd, error)

            return replace(joint, find_moments=moments)
        return site.distribution(flat) if complete else None

    def is_narrow(self, site: PredictiveMixtures, members: np.ndarray) -> np.ndarray:
        """Whether the noise is so narrow that one joint fit beats many integrals of a step."""
        if "atom" in site.aspects:  # a fit needs a density
            return np.zeros(len(members), bool)
        centre, spread, share = site.guess(members)
        fits = not site.discrete or np.abs(centre) + spread < LARGEST_COUNT
        limit = NARROW * min(len(self.fitted.target.axes), FEW)
        if self.fitted.solution.factorisation:  # conditionals are far cheaper to refine than a fit
            limit = 0
        return (
            (share < limit)
            & fits
            & (spread > SHORT_TABLE * site.discrete)
            & (self.fitted.solution.refinable)
        )

    def _joint(self, name: str, member: int, rough: bool = False) -> Distribution | None:
        fitted = self.fitted
        room = MOST_PARAMETERS - len(fitted.target.axes)
        if groups := fitted.solution.factorisation:
            room = MOST_SHARED - len(groups.shared.axes)
        target = fitted.solution.refinable and joint_target(self.predictive, name, member, room)
        if not target:
            return None
        # A trapezoid grid can keep the fit's aim in one more dimension than it is chosen for.
        one_more = len(target.axes) == FEW + 1 and all(x.kind != "integer" for x in target.axes)
        for smooth in (True, False) if one_more and not rough else (False,):
            try:
                joint = solve(target, tol=fitted.aim if smooth else fitted.tol, smooth=smooth)
            except (AccuracyError, TooManyParametersError, ImproperPosteriorError):
                # The posterior is proper, so the outcome has only outrun the range of its axis.
                continue
            # What a density does not account for, such as a point mass, goes missing here.
            slack = EVIDENCE_ERRORS * (joint.error + fitted.solution.error) + EVIDENCE_FLOOR
            if abs(joint.log_evidence - fitted.solution.log_evidence) > slack:
                return None
            if self.predictive.sites[name].random:
                return joint.marginal(len(target.names) - 1)
            function = target.sites.scalar(PREDICTED)
            return joint.distribution(function, discrete=function.discrete)
        return None

    def draw(self, name: str, member: int, n: int, rng: np.random.Generator) -> np.ndarray:
        points = self.fitted.solution.draw(n, rng)
        return simulate(self.predictive, points, rng, [name], member)[name]

    @ignore_fp_errors
    def _drawn(self, name: str, member: int) -> Distribution:
        if sample := self.fitted.solution.draws:
            return self._along_chains(name, member, sample.points)
        d, size = len(self.fitted.target.axes), np.prod(self.predictive.sites[name].shape)
        count, rng = DRAWS if d <= MANY_AXES else DRAWS // 2, np.random.default_rng(0)

        def simulated(element: int | None) -> np.ndarray:
            rule, sizes = self.fitted.solution.rule, map(len, blocks(count, MOST_SIMULATED // 2, d))
            parts = (
                simulate(self.predictive, rule.draw_for_means(n, rng), rng, [name], element)
                for n in sizes
            )
            return np.concatenate([part[name] for part in parts]).reshape(count, -1).astype(float)

        if (
            name not in self._simulated
            and count * size <= MOST_SIMULATED
            and self.predictive.problems == 1
        ):
            self._simulated[name] = simulated(None)
        draws = (
            self._simulated[name][:, member] if name in self._simulated else simulated(member)[:, 0]
        )
        mean, sd = draws.mean(), draws.std()
        kurtosis = np.nan_to_num(np.mean(((draws - mean) / sd) ** 4))
        # Two standard errors, in sds, of the mean or of the sd, whichever is the larger.
        error = max(2, abs(kurtosis - 1) ** 0.5) / count**0.5 + self.fitted.solution.error
        discrete = self.predictive.sites[name].discrete
        cdf = Discrete(draws, np.ones(count), error) if discrete else Empirical(draws, error)
        return Distribution.known(cdf, Moments(mean, sd, error))

    def _along_chains(self, name: str, member: int, points: np.ndarray) -> Distribution:
        """A few draws at each point of a fixed sample, in an order that shows their error."""

        def simulated(element: int | None) -> np.ndarray:
            flat = points.reshape(len(points), -1).repeat(repeats, axis=1)
            draws = simulate(self.predictive, flat, np.random.default_rng(0), [name], element)[name]
            return draws.reshape(points.shape[1], repeats * points.shape[2], -1).astype(float)

        repeats, size = (
            -(-DRAWS_ALONG_CHAINS // points[0].size),
            np.prod(self.predictive.sites[name].shape),
        )
        if name not in self._simulated and repeats * points[0].size * size <= MOST_SIMULATED:
            self._simulated[name] = simulated(None)
        whole = self._simulated.get(name)
        draws = simulated(member)[..., 0] if whole is None else whole[..., member]
        cdf = sampled.cdf_of(draws, self.predictive.sites[name].discrete, lambda seen: seen)
        return Distribution.known(cdf, sampled.moments(draws))

    def marginal(self, label: str, name: str, member: int) -> Marginal:
        if self._is_fitted_scalar(name):
            return derived.marginal(self.fitted, name)

        def find() -> Distribution:
            return self.fitted.checked(label, self.distribution(name, member))

        def draw(n: int, rng: np.random.Generator) -> np.ndarray:
            if not self.predictive.can_draw(name):
                return marginal.ppf(rng.random(n))
            return self.draw(name, member, n, rng)

        marginal = Marginal(label, find, draw)
        return marginal

    @ignore_fp_errors
    def rows(self, name: str, members: np.ndarray, q: np.ndarray) -> Estimate:
        """Summary rows of some elements together, with NaN in those that need work of their own."""
        site, table = self.mixtures(name), summary.blank(len(members), q)
        if not 0 < q.min() <= q.max() < 1:
            return table
        if site is None:
            worth = self._worth_simulating(name, members, q)
            return self._simulated_rows(name, members, q) if worth else table
        self.check(name, site, members)
        if self._is_fitted_scalar(name):
            return self._scalar_row(name, site, q)
        if self._has_only_density(site) and self._may_be_sampled(members, q):
            return self._density_rows(site, members, q)
        noisy = np.zeros(len(members), bool)
        if "log_prob" in site.aspects:
            noisy = site.smoothing(members) > SMOOTHING
        for chosen, quick in (noisy, self.fitted.for_mixtures), (~noisy, self.fitted.for_table):
            if chosen.any():
                part = self._quick_rows(name, site, quick(len(members)), members[chosen], q)
                table.value[chosen], table.error[chosen] = part
        return table

    def _is_fitted_scalar(self, name: str) -> bool:
        """Whether a site is a deterministic scalar that the new inputs leave as it was fitted."""
        site, fitted = self.predictive.sites[name], self.fitted.target.sites
        if site.random or site.shape or name not in fitted:
            return False
        value = self.predictive.value(name)
        return value is not None and value.equals(fitted.value(name))

    def _scalar_row(self, name: str, site: PredictiveMixtures, q: np.ndarray) -> Estimate:
        """It is left to the fit's own marginal, unless the moments would take a long integral."""
        fitted, parts = self.fitted, self.fitted.solution.factorisation
        slow = fitted.solution.evaluations > LONG_GRID and not fitted.solution.has_replicates
        slow |= bool(parts and parts.has_independent_effects)
        if slow and (quick := fitted.for_mixtures(MANY_ROWS)) is not fitted:
            marginal = derived.marginal(fitted, name)
            with suppress(AccuracyError):
                row = Estimate(marginal.ppf(q)[None], np.array([marginal.distribution.cdf_error]))
                quicker = PredictiveMixtures(quick, site.aspects, site.discrete)
                return quicker.with_moments(name, np.zeros(1, int), row)
        return summary.blank(1, q)

    def _quick_rows(
        self,
        name: str,
        site: PredictiveMixtures,
        quick: FittedModel,
        members: np.ndarray,
        q: np.ndarray,
    ) -> Estimate:
        if quick is not self.fitted:
            with suppress(AccuracyError):  # the fit's own rule may do better
                quicker = PredictiveMixtures(quick, site.aspects, site.discrete)
                return self._mixture_rows(name, quicker, members, q)
        with suppress(*[AccuracyError] if self.fitted.tol else []):  # and each element alone
            return self._mixture_rows(name, site, members, q)
        return summary.blank(len(members), q)

    def _may_be_sampled(self, members: np.ndarray, q: np.ndarray) -> bool:
        """Whether these rows are many, and may come from a sample of the parameters."""
        fitted = self.fitted
        return bool(
            len(members) >= MANY_ROWS
            and 0 < len(fitted.target.axes) <= MOST_PARAMETERS
            and not fitted.tol
            and fitted.solution.refinable
            and np.isfinite(fitted.solution.sd).all()
            and min(q.min(), 1 - q.max()) >= LEAST_TAIL
        )

    @staticmethod
    def _has_only_density(site: PredictiveMixtures) -> bool:
        """Whether a continuous outcome lacks a CDF or moments."""
        aspects = site.aspects.keys()
        lacking = "log_prob" in aspects and not {"log_cdf", "variance"} <= aspects
        return lacking and not (site.discrete or "atom" in aspects)

    def _density_rows(
        self, site: PredictiveMixtures, members: np.ndarray, q: np.ndarray
    ) -> Estimate:
        parts = []
        for block in blocks(len(members), DENSITIES_AT_ONCE):
            rows, errors = density_rows(site, members[block], q, self.fitted.subsamples())
            rows[:, 0], rows[:, 1] = with_remote_tails(site, members[block], rows[:, 0], rows[:, 1])
            parts.append(Estimate(np.where(errors[:, None] < MOST_ERROR, rows, np.nan), errors))
        return summary.stacked(parts, q)

    def _worth_simulating(self, name: str, members: np.ndarray, q: np.ndarray) -> bool:
        """Whether each element would take a joint fit of many axes, and draws are far cheaper."""
        fitted, site = self.fitted, self.predictive.sites[name]
        return bool(
            self._may_be_sampled(members, q)
            and len(members) <= np.prod(site.shape) <= MOST_TABULATED
            and len(fitted.target.axes) >= FEW
            and fitted.target.cost < CHEAP_DRAW
            and not site.discrete
            and self.predictive.problems == 1
            and self.predictive.can_draw(name)
            and not any(self._mixtures_of(name, member) for member in members.tolist())
            and not fitted.for_table(len(members)).solution.factorisation
        )

    def _simulated_rows(self, name: str, members: np.ndarray, q: np.ndarray) -> Estimate:
        rule = self.fitted.for_table(len(members)).solution.rule

        def draw(n: int, rng: np.random.Generator) -> np.ndarray:
            points = rule.draw_for_means(n, rng)
            return simulate(self.predictive, points, rng, [name])[name].reshape(n, -1)[:, members]

        return simulated_rows(draw, lambda row: self._joint(name, int(members[row]), True), q)

    def _mixture_rows(
        self, name: str, site: PredictiveMixtures, members: np.ndarray, q: np.ndarray
    ) -> Estimate:
        quantiles = np.full((len(members), len(q)), np.nan)
        errors = np.full(len(members), site.table_error)
        if "log_prob" not in site.aspects:
            if not (site.discrete or site.aspects["mean"].levels):
                quantiles, errors = site.mean_quantiles(members, q)
        elif table := site.table(members, SUMMARY_FLOOR):
            values, (mass, missed) = table
            self.fitted.accept(missed.max(), f"The distribution of {name!r}")
            below = np.cumsum(mass, axis=1)[:, :-1, None] < q - SUMMED_ROUNDING
            rows = np.column_stack([*_table_moments(values, mass), values[below.sum(axis=1)]])
            return Estimate(rows, np.maximum(errors, missed.max(axis=1)))
        elif {"log_cdf", "variance"} <= site.aspects.keys():
            wide = ~self.is_narrow(site, members)
            if wide.any():
                pairs = np.repeat(members[wide], len(q)), np.tile(q, wide.sum())
                quantiles[wide] = site.ppf(*pairs, table=True).reshape(-1, len(q))
        is_last_resort = site.fitted is self.fitted
        return site.with_moments(name, members, Estimate(quantiles, errors), is_last_resort)


def _table_moments(values: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mass = np.maximum(mass, 0) / np.maximum(mass, 0).sum(axis=1, keepdims=True)
    mean = mass @ values
    return mean, np.sqrt(np.vecdot(mass, (values - mean[:, None]) ** 2))


def predictive_models_of(
    fitted: FittedModel, inputs: Sequence[Any], series: bool, same_rows: bool = True
) -> Iterator[tuple[list[int], PredictiveModel]]:
    """The `predictive_models` of a posterior."""
    return predictive_models(
        fitted.target, fitted.solution.bulk[:, CHECKED_POINTS], inputs, series, same_rows
    )
