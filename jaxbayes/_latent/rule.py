"""The `Rule` of a hierarchical model. Its points hold all the parameters, latent ones included.

Each question takes one of three ways.

- One about the hyperparameters alone is read off their trapezoid grids. Where there are none, or
  they miss the aim, it goes to an ordinary rule on the marginal density.
- One about latent variables is a mixture over the outer nodes.
- A rare event, or a mean that comes from beyond the nodes, gets importance sampling of its own.

In a small model with Gaussian effects, whatever a mixture cannot answer to the aim goes to
importance sampling over all the parameters.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxbayes._core.density import (
    LOG_ZERO,
    Density,
    Family,
    Function,
    inside_only,
    member_of,
    nothing,
    rows_of,
)
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._core.limits import FEW, MOST_PARAMETERS, WORST_USABLE
from jaxbayes._core.views import Counted
from jaxbayes._latent import distributions, partial_density
from jaxbayes._latent.conditional import Conditional
from jaxbayes._latent.density import MarginalDensity, SharedTerms
from jaxbayes._latent.gaussian.conditional import GaussianConditional
from jaxbayes._latent.gaussian.leverages import leverages
from jaxbayes._latent.gaussian.single_index import index_mixture, mixture_of
from jaxbayes._latent.joint import JointPosterior, scalar_rows
from jaxbayes._latent.kinks import has_kink
from jaxbayes._latent.means import LatentMeans, MeanSums
from jaxbayes._latent.mixtures import LatentMixture, ScatteredMixture
from jaxbayes._latent.outer import (
    ENOUGH,
    ORDINARY_NODES,
    OuterIntegral,
    OuterSolver,
    ordinary_is_affordable,
)
from jaxbayes._latent.replicates import LENGTH, LONGER, joint_replicates
from jaxbayes._latent.tilted import TiltedMeans
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.blas import single_blas_thread
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.samples import WeightedSample, resample, thin
from jaxbayes._rules.product import RARE
from jaxbayes._solution.quantity import NONE, SEVERAL, Quantity
from jaxbayes._solution.rule import Integral, Leverages, Replicates, Rule
from jaxbayes._solution.solution import Solution
from jaxbayes._solution.spikes import Subspace
from jaxbayes._tails.divergence import DIVERGENT_SHARE
from jaxbayes._univariate.base import CDF
from jaxbayes._univariate.cells import PiecewiseCubic
from jaxbayes.errors import AccuracyError

INNER_SHARE = 1 / 4
"""Of the aim. Marginals and events are refined only to this, so no smaller error is claimed."""
SLACK = 3.0
"""A mean from the outer grids that misses the aim by this factor gets other nodes."""
SELDOM, DIGITS = 1e-2, 5e-3
"""An event less likely than SELDOM gets points of its own, unless the nodes of the fit give it
DIGITS as a relative error."""
UNSEEN_SHARE = 1e-2
"""Of the aim: the mass that the nodes of the fit may leave out, which any event may err by."""
PROPORTION = 5.0
"""The error of a sampled event is at most this times the root of its mass, times that of a CDF."""
MOST_REMOTE = 8
"""The means of one call that may each get an integral beyond the nodes, which takes seconds."""
TWO_TAILS = 1e3
"""In typical sizes: a quantity that goes this far on both sides has two heavy tails."""
SKETCH_ELEMENTS, SKETCH_POINTS = 1 << 19, (64, 4096)
"""Points times latent variables in `LatentRule.nodes`, and the range of the points."""
SKETCH_WORK, COSTLY_POINTS = 2e8, 1024
"""Nanoseconds for those points, past which there are no more than so many."""
SCATTERED_ERROR, JOINT_AIM = 3e-3, 1e-3
"""About that of a CDF from Sobol points, and the least aim of a sample of all the parameters."""
DRAWS, DRAWS_WORK = (2**14, 2**19), 4e9
"""The range of the draws whose share gives a probability, and their nanoseconds."""
KEPT_ELEMENTS = 1 << 23
"""Those draws are kept for the next event if they have no more coordinates than this."""
JOINT_BUDGET = 2.0
"""That sample gets so many times the budget of one that only saves time."""
QUICK_ORDINARY = 5e7
"""Nanoseconds for a first ordinary rule, at which it can trace a jump within a second."""
COVARIANCE_LOSS = 1e-4
"""Of the aim: what the nodes left out of a covariance may hold. Their squares weigh far more."""

Integrator = Callable[[Factorisation], Conditional]


@dataclass(frozen=True, eq=False)
class LatentRule(Rule):
    parts: Factorisation
    outer: OuterIntegral
    integrator: Integrator
    outer_solver: OuterSolver
    patient: bool
    """Whether a question takes whatever time the aim needs, as it must for a given tolerance."""
    slack: float = SLACK

    unmissable = 0.05
    """The marginals at different outer nodes have their own nodes in different places."""

    @staticmethod
    def of(
        density: Density,
        parts: Factorisation,
        outer: OuterIntegral,
        aim: float,
        integrator: Integrator,
        solver: OuterSolver,
        patient: bool,
    ) -> "LatentRule":
        _, log_evidence, moments, error = outer.level
        rows = scalar_rows(parts, outer.density.conditional.unique_index)
        error = max(error, INNER_SHARE * aim)
        integral = Integral(log_evidence, moments.mean[rows], moments.sd[rows], error)
        return LatentRule(density, integral, aim, parts, outer, integrator, solver, patient)

    @property
    def method(self) -> str:
        d, effects = len(self.parts.shared_axes), len(self.parts.effect_axes)
        outer = f"quadrature over {d} hyperparameter{'s' * (d > 1)}, with " if d else ""
        return f"{outer}{effects:,} effects integrated {self.outer.density.conditional.method}"

    @property
    def factorisation(self) -> Factorisation:
        return self.parts

    @property
    def met_no_zeros(self) -> bool:
        """Gaussian effects cannot fail by themselves, so only the outer nodes need be sound."""
        nodes = self.outer.level.nodes
        sound = (
            all((grid.logs > LOG_ZERO).all() for grid in nodes.grids) and not self.outer.ordinary
        )
        return self.outer.density.conditional.is_normal and sound

    def extended(self, density: Density, factorisation: Factorisation) -> "LatentRule":
        old = self.outer.density
        assert old.peak is not None
        marginal = MarginalDensity(SharedTerms(factorisation), self.integrator(factorisation))
        mean, sd = np.full(
            (2, len(factorisation.shared_scalars) + len(factorisation.effect_scalars)), np.nan
        )
        for new, known in ((mean, self.integral.mean), (sd, self.integral.sd)):
            new[factorisation.shared_scalars] = known[self.parts.shared_scalars]
        return replace(
            self,
            density=density,
            integral=self.integral._replace(mean=mean, sd=sd),
            parts=factorisation,
            outer=self.outer._replace(density=marginal.tuned(old.peak, self.aim)),
        )

    @cached_property
    def _joint(self) -> JointPosterior:
        marginal, _, level, coarse, _ = self.outer
        return JointPosterior(self.density, self.parts, marginal, level.nodes, coarse, self.aim)

    @cached_property
    def _ordinary(self) -> Solution | None:
        """An ordinary rule's solution for the hyperparameters, if there can be one."""
        marginal, found, _, _, ordinary = self.outer
        if ordinary or not found or not ordinary_is_affordable(marginal):
            return ordinary
        try:
            return self.outer_solver(Counted(marginal), found)
        except AccuracyError:
            return None

    def _mixture(self, function: Function, aim: float | None = None) -> LatentMixture:
        return mixture_of(self._joint, function, self._joint.used(function), aim or self.aim)

    # Points.

    def outer_nodes(self) -> WeightedSample:
        return WeightedSample(self._joint.nodes.points, self._joint.nodes.log_weights)

    def nodes(self) -> WeightedSample:
        """Outer nodes, each with draws of the latent variables. They are only a rough sample."""
        return self._sketch

    @cached_property
    def _sketch(self) -> WeightedSample:
        joint = self._joint
        affordable = max(SKETCH_WORK / joint.marginal.cost, COSTLY_POINTS)
        count = min(SKETCH_ELEMENTS // len(joint.variables), affordable)
        half = int(np.clip(count, *SKETCH_POINTS)) // 2
        kept, weights = thin(joint.nodes.weights, half, self.aim)
        repeats = np.maximum(weights * half, 1).astype(int)
        point = np.arange(len(kept)).repeat(repeats)
        points = joint.sample(joint.nodes.points[:, kept], point, np.random.default_rng(0))
        return WeightedSample(points, np.log(weights / repeats / weights.sum())[point])

    def draw_for_means(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Coupled effects share the factors of a few evenly resampled outer nodes."""
        nodes = self._joint.nodes
        if self._joint.conditional.independent:
            return self.draw(n, rng)
        order = rng.permutation(len(nodes))
        chosen, point = np.unique(order[resample(nodes.log_weights[order], n)], return_inverse=True)
        return self._joint.sample(nodes.points[:, chosen], np.sort(point), rng)

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        joint = self._joint
        if not joint.marginal.axes:
            return joint.sample(joint.nodes.points, np.zeros(n, int), rng)
        if self.outer.ordinary:
            theta = self.outer.ordinary.draw(n, rng)
        else:
            theta = joint.nodes.draw(joint.marginal, n, rng)
        return joint.sample(theta, np.arange(n), rng)

    def redrawn(self, points: np.ndarray) -> np.ndarray:
        theta = points[self.parts.shared_axes]
        return self._joint.sample(theta, np.arange(points.shape[1]), np.random.default_rng(1))

    def table_nodes(self, more: bool = False) -> Replicates:
        return joint_replicates(self._joint, LONGER if more else LENGTH)

    # Means.

    @property
    def _mean_goal(self) -> float:
        return min(self.slack, SLACK) * self.goal

    @property
    def _without_ordinary(self) -> float:
        """The error that is accepted from scattered points, where an ordinary rule is slow."""
        marginal = self.outer.density
        is_quick = marginal.cost * ORDINARY_NODES ** len(marginal.axes) < QUICK_ORDINARY
        return 0.0 if self.patient or is_quick else SCATTERED_ERROR

    @cached_property
    def _means(self) -> LatentMeans:
        return LatentMeans(self._joint, self.aim if self.patient else max(self.aim, ENOUGH))

    @cached_property
    def _tilted(self) -> TiltedMeans:
        return TiltedMeans(self.outer, self._joint, self._mean_goal)

    def subspace(self, function: Function) -> Subspace | None:
        return partial_density.rough_subspace(self._joint, function)

    def exact_subspace(self, function: Function) -> Subspace | None:
        return partial_density.exact_subspace(self._joint, function)

    def with_remote_modes(self, function: Function) -> list[int]:
        return list(self._tilted.remote(function, self._joint.used(function)))

    @single_blas_thread()
    def expect(self, function: Function) -> Estimate:
        joint = self._joint
        sole = joint.quantity(function).sole_among(self.parts.effect_axes)
        if self.outer.ordinary and (sole == NONE).all():
            return self.outer.ordinary.expect(joint.on_axes(function))
        mean, size, error = self._means(function, sole)
        used = joint.variables if (sole == SEVERAL).any() else np.unique(sole[sole >= 0])
        kinked = has_kink(joint, function, used) & np.isfinite(mean)
        if len(rows := np.flatnonzero(kinked)):
            plain = MeanSums(mean[rows], size[rows], error[rows])
            mean[rows], size[rows], error[rows] = self._means.across_kinks(
                rows_of(function, rows), sole[rows], plain
            )
        sums = MeanSums(mean, size, error)
        for k, found in self._tilted.means(function, used, sums, sole == NONE, kinked):
            mean[k], error[k] = found
            size[k] = max(size[k], abs(found.value))
        enough = np.maximum(self.slack * self.goal, kinked * self._without_ordinary)
        again = np.flatnonzero((sole == NONE) & ~(error <= enough * size))
        if len(again) and self._ordinary:
            mean[again], error[again] = self._ordinary.expect(
                joint.on_axes(rows_of(function, again))
            )
            size[again] = np.fmax(size[again], np.abs(mean[again]))
        short = (sole != NONE) & ~(error <= max(self._mean_goal, JOINT_AIM) * size)
        if len(short := np.flatnonzero(short)) and self._joint_sample:
            mean[short], error[short] = self._joint_sample.expect(rows_of(function, short))
            size[short] = np.inf  # it has judged their tails
        # A sum that the lightest nodes decide, or that others do not repeat, may have no limit.
        doubtful = np.flatnonzero(np.isfinite(mean) & ~(error <= DIVERGENT_SHARE * size))
        for i in doubtful.tolist():
            affordable = len(doubtful) <= MOST_REMOTE
            mean[i], error[i] = self._remote_mean(
                rows_of(function, i), mean[i], size[i], affordable
            )
        return Estimate(mean, error)

    def _remote_mean(
        self, function: Function, rough: float, size: float, affordable: bool
    ) -> Estimate:
        """A mean whose integrand has its mode beyond the nodes, or else has none and diverges."""
        from jaxbayes._latent import remote

        joint, variables = self._joint, self._joint.used(function)
        if not remote.covers(joint, variables):
            return Estimate(rough, np.inf)
        values = function(self.nodes().points)
        unit = float(np.median(np.abs(np.nan_to_num(values)))) or size
        if result := remote.mean(joint, variables, lambda x: function(x) / unit, affordable):
            return Estimate(result.value * unit, result.error * unit)
        both = min(-values.min(), values.max()) > TWO_TAILS * unit or abs(rough) < size / 2
        return Estimate(np.nan if both else rough * np.inf, 0.0)

    @single_blas_thread()
    def mean_of_exp(self, log_function: Function) -> Estimate | None:
        """That of a function of one index, with all the nodes placed for it alone."""
        joint = self._joint
        lines = index_mixture(joint, log_function, joint.used(log_function), self.aim)
        if lines is None:
            return None

        def inner(theta: np.ndarray) -> np.ndarray:
            means = lines.means_of_exp(theta.reshape(len(theta), np.prod(theta.shape[1:])))
            return means.reshape(2, *theta.shape[1:])

        if self._ordinary:
            (mean, rough), (error, _) = self._ordinary.expect(inner, arbitrary=False)
        else:
            mean, rough = inner(joint.nodes.points) @ joint.nodes.weights
            error = abs(inner(joint.coarse.points)[0] @ joint.coarse.weights - mean)
        return Estimate(mean, error + abs(mean - rough))

    def covariance(self) -> np.ndarray | None:
        """The mean of the conditional covariance, plus the covariance of the conditional means."""
        joint, rows = self._joint, self.parts.effect_scalars
        variances = self.integral.sd**2
        cheap = joint.nodes.without_lightest(COVARIANCE_LOSS * self.aim)
        coarse = joint.coarse.without_lightest(UNSEEN_SHARE * self.aim)
        # The variances are known, and show whether the light nodes are needed too.
        for nodes, inner in (cheap, coarse), (joint.nodes, joint.nodes):
            latent = np.hstack([part.mean for _, part in joint.marginal.moments(nodes.points)])
            means = np.vstack([joint.marginal.values(nodes.points), latent])
            deviations = means[scalar_rows(self.parts, joint.conditional.unique_index)]
            deviations -= self.integral.mean[:, None]
            covariance = (deviations * nodes.weights) @ deviations.T
            if not isinstance(joint.conditional, GaussianConditional):
                break
            within = joint.conditional.mean_covariance(inner.points, inner.weights)
            covariance[np.ix_(rows, rows)] += within
            if not (np.abs(np.diag(covariance) / variances - 1) > 2 * self._mean_goal)[
                np.isfinite(variances)
            ].any():
                break
        else:
            if self._joint_sample:
                return None
        np.fill_diagonal(covariance, variances)
        return covariance

    @single_blas_thread()
    def leverages(self, rows: Function, count: int, *, coarse: bool) -> Leverages | None:
        joint = self._joint
        nodes = joint.coarse if coarse else joint.nodes
        return leverages(joint, nodes, rows, count) if joint.conditional.is_normal else None

    # Distribution functions.

    @single_blas_thread()
    def cdf(self, quantity: Quantity) -> CDF:
        if quantity.scalar is not None:
            return self._parameter_cdf(quantity.scalar)
        joint, mixture = self._joint, self._mixture(quantity.function)
        if len(mixture.variables):
            integers = joint.is_integer[mixture.variables].all()
            if quantity.discrete or (integers and not joint.uses_hyperparameters(mixture.function)):
                return distributions.discrete_cdf(mixture, self.integral.error)
        elif (self.outer.ordinary or quantity.discrete) and self._ordinary:
            function = joint.on_axes(quantity.function)
            return self._ordinary.distribution(function, discrete=quantity.discrete).estimated_cdf
        elif quantity.discrete:
            return distributions.discrete_cdf(mixture, self.integral.error)
        if not mixture.sampled:
            cdf = self._continuous_cdf(mixture, None)
            if not len(mixture.variables) or cdf.error <= max(self._mean_goal, SCATTERED_ERROR):
                return cdf
        if self._joint_sample:
            return self._joint_sample.cdf(quantity)
        scattered = ScatteredMixture(joint, mixture.function, mixture.variables, mixture.aim)
        return self._continuous_cdf(scattered, None)

    @cached_property
    def _joint_sample(self) -> Rule | None:
        """Importance sampling over all the parameters of a small model, which can be refined."""
        from jaxbayes._rules.qmc.rule import seeded_by

        if len(self.density.axes) > MOST_PARAMETERS or self._joint.conditional.independent:
            return None
        return seeded_by(self, max(self.aim, JOINT_AIM), JOINT_BUDGET, WORST_USABLE)

    def _parameter_cdf(self, scalar: int) -> CDF:
        for row in np.flatnonzero(self.parts.shared_scalars == scalar).tolist():
            if self.outer.ordinary:
                return self.outer.ordinary.marginal(row).estimated_cdf
            return self._continuous_cdf(*distributions.hyperparameter(self._joint, row))
        variable = int(np.argmax(self.parts.effect_scalars == scalar))
        mixture, ends = distributions.latent_variable(self._joint, variable)
        if self._joint.is_integer[variable]:
            return distributions.discrete_cdf(mixture, self.integral.error)
        return self._continuous_cdf(mixture, ends)

    def _continuous_cdf(self, mixture: LatentMixture, ends: np.ndarray | None) -> CDF:
        on_grids = not len(mixture.variables) and self._joint.nodes.grids
        enough = max(self.slack * self.goal, min(self._without_ordinary, ENOUGH))
        scatter_above = enough if on_grids and self._without_ordinary else np.inf
        cdf = distributions.continuous_cdf(mixture, self.integral.error, ends, scatter_above)
        if on_grids and cdf.disagreement > max(enough, self._without_ordinary) and self._ordinary:
            return self._ordinary.distribution(self._joint.on_axes(mixture.function)).estimated_cdf
        return cdf

    @property
    def quantile_error(self) -> float:
        return max(self.goal, SCATTERED_ERROR)

    def quantiles(self, family: Family, count: int, q: np.ndarray) -> np.ndarray:
        result = np.full((count, len(q)), np.nan)
        for member in range(count):
            mixture = self._mixture(member_of(family, member))
            if len(mixture.variables) or self._joint.nodes.grids:
                cdf = distributions.continuous_cdf(mixture, self.integral.error)
                if not _is_spoilt(cdf, mixture):
                    result[member] = cdf.ppf(q)
        return result

    @single_blas_thread()
    def parameter_quantiles(self, q: np.ndarray) -> np.ndarray:
        """Quantiles (scalars, len(q)) of every parameter, at a cost linear in their number."""
        conditional, shared = self._joint.conditional, self.parts.shared_scalars
        variables = np.unique(conditional.unique_index, return_index=True)[1]
        latent = distributions.latent_quantiles(self._joint, variables, q)
        result = np.vstack([np.full((len(shared), len(q)), np.nan), latent])
        scalars = np.append(shared, self.parts.effect_scalars[variables])
        for row in np.flatnonzero(np.isnan(result).any(axis=1)):
            result[row] = self._parameter_cdf(scalars[row]).ppf(q)
        return result[scalar_rows(self.parts, conditional.unique_index)]

    # Events.

    @property
    def _samples_rare_events(self) -> bool:
        """In three dimensions an ordinary rule takes many seconds, which only more digits repay."""
        return len(self.parts.shared_axes) >= FEW and self.aim >= ENOUGH

    def probability(self, event: Quantity) -> Estimate:
        joint, margin = self._joint, event.function
        mixture = self._mixture(lambda points: -margin(points), INNER_SHARE * self.aim)
        shared_only = not len(mixture.variables)
        if shared_only and self.outer.ordinary:
            return self.outer.ordinary.probability(joint.on_axes(margin))
        mixed = not shared_only and (mixture.sampled or joint.uses_hyperparameters(margin))
        if mixed and (whole := self._from_joint_sample(event)):
            return whole
        mass, error = distributions.negative_mass(mixture, self.integral.error)
        enough = mixture.kinked * self._without_ordinary
        traced = error > max(self.slack * self.aim, enough) or (
            mass < RARE and not self._samples_rare_events
        )
        if shared_only and traced and self._ordinary:
            return self._ordinary.probability(joint.on_axes(margin))
        if shared_only and not joint.marginal.axes:  # it is certain, or impossible
            return Estimate(mass, np.array(0.0))
        error = max(error, UNSEEN_SHARE * self.aim)
        # Along a line, the margin of two conditions together has a kink that no cubic follows.
        kinked = not (shared_only or mixture.sampled) and error > max(self._mean_goal, enough)
        seldom = mass < SELDOM and error > DIGITS * mass
        if (kinked or seldom) and not shared_only and (whole := self._from_joint_sample(event)):
            return whole
        if seldom and (rare := self._rare_event(margin, nothing, mixture.variables)):
            # Its search can miss one of several parts, which the nodes have seen.
            if rare.error[0] < error and rare.value[0] > mass - SLACK * (error + rare.error[0]):
                return Estimate(rare.value[0], rare.error[0])
        # Sobol points share the outer nodes, which are too few for a condition on those.
        elif not seldom and (kinked or (mixed and mixture.sampled)):
            drawn = self._share_of_draws(margin)
            if drawn.error < error or mixture.sampled:
                return drawn
        if mixture.sampled:
            error *= min(1, PROPORTION * np.sqrt(mass + error**2))
        return Estimate(mass, np.array(error))

    @property
    def _draw_count(self) -> int:
        return int(np.clip(DRAWS_WORK / self._joint.marginal.cost, *DRAWS))

    def _draws(self) -> Iterator[np.ndarray]:
        rng, d = np.random.default_rng(0), len(self.density.axes)
        return (self.draw(len(x), rng) for x in blocks(self._draw_count, KEPT_ELEMENTS // 2, d))

    @cached_property
    def _kept_draws(self) -> list[np.ndarray]:
        fit = self._draw_count * len(self.density.axes) <= KEPT_ELEMENTS
        return list(self._draws()) if fit else []

    def _share_of_draws(self, margin: Function) -> Estimate:
        count = self._draw_count
        mass = sum((margin(x) > 0).sum() for x in self._kept_draws or self._draws()) / count
        return Estimate(mass, 2 * np.sqrt((mass * (1 - mass) + 1 / count) / count))

    def _from_joint_sample(self, event: Quantity) -> Estimate | None:
        if (rule := self._joint_sample) is None:
            return None
        return rule.probability(event) or Estimate(
            *(field[0] for field in rule.restrict(event.function, nothing))
        )

    def restrict(self, event: Function, function: Function) -> Estimate:
        joint = self._joint
        variables = np.union1d(joint.used(event), joint.used(function))
        if not len(variables) and not self._samples_rare_events and self._ordinary:
            return self._ordinary.rule.restrict(joint.on_axes(event), joint.on_axes(function))
        if len(variables) and self._joint_sample:
            return self._joint_sample.restrict(event, function)
        rare = self._rare_event(event, function, variables)
        return rare or self.expect(inside_only(event, function))

    def _rare_event(
        self, event: Function, function: Function, variables: np.ndarray
    ) -> Estimate | None:
        """`restrict` by importance sampling, unless there are too many variables for that."""
        from jaxbayes._latent import remote

        if not remote.covers(self._joint, variables):
            return None
        evidence = Estimate(self.integral.log_evidence, self.integral.error)
        return remote.within(self._joint, variables, event, function, evidence)


def _is_spoilt(cdf: CDF, mixture: LatentMixture) -> bool:
    """Whether the function turns along its lines so sharply that scattered points do better."""
    return (
        isinstance(cdf, PiecewiseCubic)
        and len(mixture.variables) > 0
        and not mixture.sampled
        and (cdf.cells.turning_mass > mixture.aim or cdf.known_error > SCATTERED_ERROR)
        and cdf.error > SCATTERED_ERROR
    )
