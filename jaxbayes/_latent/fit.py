"""Fit a density whose effects can be integrated out: find the hyperparameters, then integrate.

A few of them, over an exact inner integral, get the grids of `outer`. Any others get `importance`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxbayes._core.density import LOG_ZERO
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._latent.conditional import Conditional
from jaxbayes._latent.density import MarginalDensity, SharedTerms
from jaxbayes._latent.gaussian import peaks
from jaxbayes._latent.gaussian.conditional import GaussianConditional, gaussian_conditional
from jaxbayes._latent.gaussian.flat_directions import check_bounded
from jaxbayes._latent.joint import joint_points
from jaxbayes._latent.moment_tails import with_tails
from jaxbayes._latent.outer import OuterSolver, integrate_outer
from jaxbayes._latent.rule import LatentRule
from jaxbayes._latent.scalar.quadrature import scalar_quadrature
from jaxbayes._latent.search import find_hyperparameters
from jaxbayes._latent.tails import check_reach, reconsidered
from jaxbayes._numerics.blas import single_blas_thread
from jaxbayes._search.modes import SearchResult
from jaxbayes._solution.rule import Rule
from jaxbayes._tails.probes import check_mode
from jaxbayes.errors import (
    USE_NUTS,
    AccuracyError,
    ImpossibleDataError,
    ImproperPosteriorError,
    TooManyParametersError,
)

MOST_NODE_COST = 5e7
"""Nanoseconds. Importance sampling takes thousands of nodes, so more would be many minutes."""


def conditional_of(factorisation: Factorisation) -> Conditional:
    """The inner integrator that suits the effects."""
    integrator = (
        scalar_quadrature if factorisation.has_independent_effects else gaussian_conditional
    )
    return integrator(factorisation)


@dataclass(frozen=True)
class LatentFit:
    """Its methods raise the reason why there is no rule."""

    joint: Any
    """The density of all the parameters, which can `explain` a zero."""
    factorisation: Factorisation
    aim: float
    budget_factor: float
    tick: Callable[[int], object]
    integrator: Callable[[Factorisation], Conditional] = conditional_of

    def _marginal(self) -> MarginalDensity:
        parts = self.factorisation
        density = MarginalDensity(SharedTerms(parts), self.integrator(parts))
        if isinstance(density.conditional, GaussianConditional) and not parts.proper:
            check_bounded(density.conditional, density.prior_box()[0])
        return density

    def _located(
        self, density: MarginalDensity, check: Callable[[np.ndarray], object] | None = None
    ) -> tuple[MarginalDensity, SearchResult | None]:
        """The density, tuned to its peak, and the search for that."""
        parts, search = self.factorisation, None
        if density.axes:
            search = find_hyperparameters(density, parts.unbounded, self.tick, check)
        elif check:
            check(np.zeros((0, 1)))
        peak = search.modes.point[:1].T if search else np.zeros((0, 1))
        density = density.tuned(peak, self.aim)
        if density.log_peak > LOG_ZERO:
            if search and not parts.has_independent_effects:
                check_reach(density, peak[:, 0], self.aim)
            return density, search
        if search and search.modes.log_density[0] > LOG_ZERO:  # it climbed to where floats fail
            try:
                check_mode(density, search.modes.take(slice(1)))
            except ImproperPosteriorError as refusal:
                raise reconsidered(refusal, density, peak[:, 0], parts.proper) from None
        latent = density.conditional.locate(peak, np.arange(len(parts.effect_axes))).centre
        point = joint_points(parts, peak, latent)
        if parts.has_independent_effects or self.joint.log_density(point)[0] < LOG_ZERO:
            raise ImpossibleDataError(self.joint.explain(point))
        raise AccuracyError(
            f"No peak could be found in {', '.join(map(repr, parts.sites))}, as the density has no "
            f"curvature that can be computed there. {USE_NUTS}"
        )

    @single_blas_thread()
    def on_grids(self, solver: OuterSolver, grids_only: bool = False) -> LatentRule:
        """With ``grids_only``, the ``solver`` serves only later questions."""
        density, search = self._located(self._marginal())
        parts, options = self.factorisation, (self.aim, self.budget_factor)
        fallback = None if grids_only else solver
        outer = integrate_outer(density, search, parts.proper, *options, fallback, self.tick)
        if search and not parts.has_independent_effects:
            level = with_tails(density, search.modes, outer.level, outer.ordinary)
            outer = outer._replace(level=level)
        patient = self.budget_factor > 1
        return LatentRule.of(self.joint, parts, outer, self.aim, self.integrator, solver, patient)

    @single_blas_thread()
    def by_importance(self, limit: float, most_variance: Callable[[], float]) -> Rule:
        """It gives up on an error above the ``limit``, or on Laplace's method if its log weights
        vary by more than the other."""
        from jaxbayes._latent.importance.estimates import Estimator, ExactEstimator
        from jaxbayes._latent.importance.solve import integrate

        density, parts = self._marginal(), self.factorisation
        if density.axes and density.cost > MOST_NODE_COST:
            raise TooManyParametersError(
                f"integrating {len(parts.effect_axes):,} of them would take "
                f"{density.cost / 1e9:.2g} s at each of thousands of values of the others"
            )
        estimator: Estimator
        if parts.has_independent_effects or parts.coupled.is_quadratic:
            density, search = self._located(density)
            estimator = ExactEstimator(density.conditional)
        else:
            density, search, estimator = self._corrected(density, most_variance())
        modes = search and search.modes
        options = self.aim, limit, self.budget_factor, self.tick
        return integrate(self.joint, parts, density, estimator, modes, *options)

    def _corrected(self, density: MarginalDensity, most_variance: float) -> tuple[Any, ...]:
        from jaxbayes._latent.importance.laplace import LaplaceEstimator

        first: Any = density.conditional

        def refuse_rugged(theta: np.ndarray) -> None:
            if peaks.is_rugged(first, theta):
                raise peaks.several_peaks(first, slice(None))

        density, search = self._located(density, refuse_rugged)
        conditional: Any = density.conditional
        conditional = peaks.with_one_peak(conditional, conditional.peak_point)
        estimator = LaplaceEstimator(self.joint, conditional)
        estimator = estimator.sized(self.aim, most_variance)
        return replace(density, conditional=conditional), search, estimator
