"""Means of functions that are steep in the hyperparameters, on nodes that are placed for each.

Such a mean can come from where the posterior has no mass that a fit would keep. With a tilt t of
about |f| there,

    E[f] = Z_t / Z  E_t[f / t],        where p_t = p t / Z_t,

and f / t is bounded. The modes of the tilted density get the grids that the posterior's got. A
function with a jump, or of latent variables too, gets importance sampling around those modes.

Tierney and Kadane (1986), "Accurate approximations for posterior moments and marginal densities",
who likewise centre the numerator of a mean on its own mode.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxbayes._core.density import Function, rows_of
from jaxbayes._core.views import Reweighted
from jaxbayes._latent import refinement
from jaxbayes._latent.joint import JointPosterior
from jaxbayes._latent.means import MeanSums
from jaxbayes._latent.moments import first_scales
from jaxbayes._latent.outer import OuterIntegral
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.samples import resample
from jaxbayes._search.integrand_modes import (
    AFFORDABLE,
    MOST_SUSPECTS,
    STEEP,
    TYPICAL,
    IntegrandModes,
    log_tilt,
    margin,
)
from jaxbayes._search.modes import MOST_MODES, Modes, SearchResult, distinct, join, significant

BUDGET = 1e9
"""Nanoseconds for the grids of one mean."""
SCATTER = np.array([0.5, 1.5, 3.0])
"""The conditional sds to either side at which the latent variables show a function's size."""
ROUGH = 3e-3
"""The error, as a share of its size, past which a sum across a jump rests on a few far points."""


@dataclass(frozen=True, eq=False)
class TiltedMeans:
    outer: OuterIntegral
    joint: JointPosterior
    aim: float

    @property
    def applies(self) -> bool:
        return bool(self.outer.level.nodes.grids) and self.outer.density.cost <= AFFORDABLE

    @property
    def _fitted(self) -> Modes:
        assert self.outer.search is not None
        return self.outer.search.modes

    @cached_property
    def _search(self) -> IntegrandModes:
        density = self.outer.density
        return IntegrandModes(density, density.log_peak, float(self._fitted.log_mass().max()))

    def _sizes(self, function: Function, variables: np.ndarray) -> Function:
        """Functions of the hyperparameters alone, which are about as large as these are there."""
        joint = self.joint
        if not len(variables):
            return joint.on_axes(function)
        scatter = SCATTER * np.random.default_rng(0).choice(
            [-1, 1], (len(variables), 1, len(SCATTER))
        )
        scatter = np.dstack([scatter, -scatter]) * ~joint.is_integer[variables, None, None]

        def sizes(theta: np.ndarray) -> np.ndarray:
            flat = theta.reshape(len(theta), -1)
            centre, width = joint.conditional.locate(flat, variables)
            x = centre[..., None] + width[..., None] * scatter
            values = np.abs(joint.evaluate(function, flat[..., None], variables, x))
            return values.mean(axis=-1).reshape(-1, *theta.shape[1:])

        return sizes

    def remote(
        self, function: Function, variables: np.ndarray, sizes: np.ndarray | None = None
    ) -> dict[int, Modes]:
        """The hyperparameters' modes beyond the nodes, for those of k integrands that have any."""
        if not self.applies:
            return {}
        of_theta = self._sizes(function, variables)
        sizes = np.abs(of_theta(self._typical)).mean(axis=1) if sizes is None else sizes
        return self._search.remote(of_theta, sizes, self.aim)

    @cached_property
    def _typical(self) -> np.ndarray:
        return self.joint.nodes.points[:, resample(self.joint.nodes.log_weights, TYPICAL)]

    def means(
        self,
        function: Function,
        variables: np.ndarray,
        sums: MeanSums,
        shared: np.ndarray,
        kinked: np.ndarray,
    ) -> Iterator[tuple[int, Estimate]]:
        """Those of k functions that need a tilt, given their plain sums.

        Two masks say which are of the hyperparameters alone, and which have a kink or a jump.
        """
        if not self.applies:
            return
        sound = sums.error <= np.where(kinked, ROUGH, self.aim) * sums.size
        remote = self.remote(function, variables, np.where(sound | ~shared, sums.size, np.inf))
        unsound = np.flatnonzero(shared & ~sound & np.isfinite(sums.size))[:MOST_SUSPECTS]
        for k in *remote, *unsound.tolist():
            one = rows_of(function, np.array([k]))
            if found := self._mean(one, sums.size[k], remote.get(k), shared[k] and not kinked[k]):
                yield k, found

    def _mean(
        self, function: Function, size: float, remote: Modes | None, smooth: bool
    ) -> Estimate | None:
        """That of one function (1, n), or None if the sum over the nodes is the best to be had.

        That sum has either converged but for some ``remote`` modes, or else not converged. Grids
        serve only for a ``smooth`` function of the hyperparameters.
        """
        nodes, fitted, of_theta = self.joint.nodes, self._fitted, self.joint.on_axes(function)
        if remote:
            found: Modes | None = join([remote, fitted])
        else:  # a few nodes may have set the size
            size = float(np.median(np.abs(of_theta(self._typical)))) or size
            heaviest = (nodes.log_weights + log_tilt(of_theta, size)(nodes.points)).argmax()
            start = fitted.take(slice(1))._replace(point=nodes.points[None, :, heaviest])
            found = self._search.climbed(of_theta, size, start, fitted)
        if found is None:
            return None
        modes = significant(distinct(found, MOST_MODES), margin(self.aim))
        tilt = log_tilt(of_theta, size)
        if smooth and modes.smooth.all():
            return self._on_grids(of_theta, tilt, modes)
        if remote or not smooth or (tilt(modes.point.T) > STEEP).any():
            return self._sampled(function, size, modes)
        return None

    def _sampled(self, function: Function, size: float, modes: Modes) -> Estimate | None:
        from jaxbayes._latent import remote

        if not remote.covers(self.joint, variables := self.joint.used(function)):
            return Estimate(size, np.inf)
        found = remote.mean_around(self.joint, variables, lambda x: function(x)[0] / size, modes)
        return found and Estimate(found.value * size, found.error * size)

    def _on_grids(self, function: Function, tilt: Function, modes: Modes) -> Estimate | None:
        plain, log_evidence = self.outer.density, self.outer.level.log_evidence
        density = replace(plain, prior=Reweighted(plain.prior, tilt), peak=modes.point[:1].T)
        search = SearchResult(modes, np.tile([[np.inf], [-np.inf]], (1, 1, len(density.axes))))
        if (apart := refinement.grid_modes(density, search)) is None:
            return None
        result, last, scales = None, np.inf, first_scales(density, modes)
        for level in refinement.levels(density, scales, apart, search, self.aim, BUDGET, int):
            theta, logs = level.nodes.points, level.nodes.log_weights + level.log_evidence
            terms = function(theta)[0] * np.exp(logs - log_evidence - tilt(theta))
            value, total = terms.sum(), np.abs(terms).sum()
            error, last = max(level.error * total, abs(value - last)), value
            if error < (result.error if result else total):
                result = Estimate(value, error)
            if error <= self.aim * total:
                break
        return result
