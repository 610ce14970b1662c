"""Means of steep functions of the hyperparameters, on grids that are placed for each of them.

Such a mean can come from where the posterior has no mass that a fit would keep. With a tilt t of
about |f| there,

    E[f] = Z_t / Z  E_t[f / t],        where p_t = p t / Z_t,

and f / t is bounded. The modes of the tilted density get the grids that the posterior's got.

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
from jaxbayes._latent.moments import first_scales
from jaxbayes._latent.outer import OuterIntegral
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.samples import resample
from jaxbayes._search.integrand_modes import (
    AFFORDABLE,
    MOST_SUSPECTS,
    TYPICAL,
    IntegrandModes,
    log_tilt,
    margin,
)
from jaxbayes._search.modes import MOST_MODES, Modes, SearchResult, distinct, join, significant

BUDGET = 1e9
"""Nanoseconds for the grids of one mean."""


@dataclass(frozen=True, eq=False)
class TiltedMeans:
    outer: OuterIntegral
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

    def means(
        self, function: Function, sizes: np.ndarray, sound: np.ndarray
    ) -> Iterator[tuple[int, Estimate]]:
        """Those of k functions that need a tilt, given which of their plain sums have converged."""
        remote = self._search.remote(function, np.where(sound, sizes, np.inf), self.aim)
        for k in *remote, *np.flatnonzero(~sound & np.isfinite(sizes))[:MOST_SUSPECTS].tolist():
            if found := self._mean(rows_of(function, np.array([k])), sizes[k], remote.get(k)):
                yield k, found

    def _mean(self, function: Function, size: float, remote: Modes | None) -> Estimate | None:
        """That of one function (1, n), or None if the sum over the nodes is the best to be had.

        That sum has either converged but for some ``remote`` modes, or else not converged.
        """
        nodes, fitted = self.outer.level.nodes, self._fitted
        if remote:
            found: Modes | None = join([remote, fitted])
        else:  # a few nodes may have set the size
            typical = np.abs(function(nodes.points[:, resample(nodes.log_weights, TYPICAL)]))
            size = float(np.median(typical)) or size
            heaviest = (nodes.log_weights + log_tilt(function, size)(nodes.points)).argmax()
            start = fitted.take(slice(1))._replace(point=nodes.points[None, :, heaviest])
            found = self._search.climbed(function, size, start, fitted)
        if found is None:
            return None
        modes = significant(distinct(found, MOST_MODES), margin(self.aim))
        return self._on_grids(function, log_tilt(function, size), modes)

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
