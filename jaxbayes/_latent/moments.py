"""The means and sds of all the parameters, as sums over weighted hyperparameters.

The rows are the hyperparameters and then the unique latent variables. Each is standardised as
``z = (x - centre) / unit``, as in `jaxbayes._rules.moments`. A latent variable enters through its
conditional moments, by the law of total expectation:

    E[z] = E[E[z | theta]],        E[z²] = E[E[z | theta]² + Var[z | theta]].

The grid is widened until it holds the tails of these sums. So a sum that still draws much of its
total from points of no weight, or from where rounding takes over, is taken to diverge.
"""

from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import project
from jaxbayes._latent.density import MarginalDensity
from jaxbayes._rules.moments import representation_error
from jaxbayes._search.modes import Modes
from jaxbayes._tails.divergence import DIVERGENT_SHARE

REMOTE = 50.0
"""Nats below the peak. No sample could show a moment that comes from further down."""
TOO_DEEP = 6 * REMOTE
"""Nats below the peak, beyond which the inner integrals are too rough to give moments."""
NOISY, NOISIER = 1e-4, 1e3
"""Rounding has taken over where it is above this many nats, and this many times its least."""
MOST_MOVE = 30.0
"""In units. A moment that may yet turn out to diverge moves the next sum's scales only so far."""
LEAST_INTEGER_SD = 0.01
"""A class that is all but certain has an sd near 0. Its errors are measured against this."""
CONSTANT = 1e-9
"""The least unit relative to the centre, as a smaller spread is rounding."""


class Scales(NamedTuple):
    """What is known of each row before a sum."""

    centre: np.ndarray
    unit: np.ndarray
    tail: np.ndarray
    """What the tails add to the mean: 0, inf, -inf or nan. Later grids leave such a tail out."""
    no_sd: np.ndarray

    @property
    def no_mean(self) -> np.ndarray:
        return self.tail != 0


class RowMoments(NamedTuple):
    """The result of one sum."""

    mean: np.ndarray
    sd: np.ndarray
    error: float
    """That of the inner integrals and of rounding, without the outer rule's own."""
    scales: Scales
    """For the next sum."""

    def distance(self, other: "RowMoments") -> float:
        """The largest difference, in sds, between moments that exist."""
        unit, no_mean, no_sd = self.scales.unit, self.scales.no_mean, self.scales.no_sd
        means, sds = np.abs(self.mean - other.mean), np.abs(self.sd - other.sd)
        gaps = np.nan_to_num(np.where(no_sd, means, np.fmax(means, sds)), nan=np.inf)
        return float((np.where(no_mean, 0, gaps) / unit).max())


def first_scales(density: MarginalDensity, modes: Modes | None) -> Scales:
    """From the conditional moments at the highest mode, and one sd away along each of its axes."""
    theta = np.zeros((0, 1))
    if modes is not None:
        steps = np.pad(modes.cov_sqrt[0], [(0, 0), (1, 0)])
        theta = project(density.axes, modes.point[0, :, None] + steps)
    parts = [moments for _, moments in density.moments(theta)]
    means = np.vstack([density.values(theta), np.hstack([part.mean for part in parts])])
    sd = np.pad(parts[0].sd[:, 0], (len(means) - len(parts[0].sd), 0))
    unit = np.fmax(np.fmax.reduce(np.abs(means - means[:, :1]), axis=1), sd)
    unit = np.where((unit > 0) & (unit < np.inf), unit, 1.0)
    centre, unknown = np.nan_to_num(means[:, 0], posinf=0, neginf=0), np.zeros(len(unit), bool)
    return Scales(centre, _at_least(density, centre, unit), 0.0 * unknown, unknown)


def _of_kind(density: MarginalDensity, kind: str, rows: int) -> np.ndarray:
    """Which rows are latent variables on that kind of axis."""
    latent = np.array([axis.kind == kind for axis in density.conditional.axes])
    return np.pad(latent, (rows - len(latent), 0))


def _at_least(density: MarginalDensity, centre: np.ndarray, unit: np.ndarray) -> np.ndarray:
    least = LEAST_INTEGER_SD * _of_kind(density, "integer", len(unit))
    return np.maximum(unit, least + CONSTANT * np.abs(centre) + 1e-300)


class MomentSums:
    """Running sums, to which points can be added."""

    def __init__(self, density: MarginalDensity, scales: Scales) -> None:
        self._density, self._scales = density, scales
        self._sums, self._remote = np.zeros((2, 2, len(scales.unit)))  # each of z and of z²
        self._bounded = _of_kind(density, "log", len(scales.unit))[:, None]
        self._mass, self._error, self._least_rounding = 0.0, 0.0, np.inf

    def add(
        self, theta: np.ndarray, log_volumes: np.ndarray, *, weighted: bool = False
    ) -> np.ndarray:
        """Add points (d, n). If ``weighted``, their volumes already hold the density.

        Returns their log weights, which are not normalised, and their influence: the largest
        standardised integrand of any moment that exists.
        """
        density, (centre, unit, _, no_sd) = self._density, self._scales
        log_weights, influence = result = np.empty((2, theta.shape[1]))
        for chunk, (log_density, mean, sd, rounding) in density.moments(theta):
            depth = density.log_peak - log_density.value
            log_weights[chunk] = log_volumes[chunk] + (0 if weighted else log_density.value)
            weights = np.exp(log_weights[chunk] - density.log_peak)
            z = np.vstack([density.values(theta[:, chunk]), mean])
            z = (z - centre[:, None]) / unit[:, None]
            squares = z**2
            squares[-len(sd) :] += (sd / unit[-len(sd) :, None]) ** 2
            counts = (depth < TOO_DEEP) & (weights > 0)
            z[:, ~counts] = squares[:, ~counts] = 0
            # A variable with a bound has a mean, if only an infinite one. Its NaN is an overflow.
            z[np.isnan(z) & self._bounded] = 0
            self._least_rounding = min(self._least_rounding, rounding.min())
            far = (depth > REMOTE) | (rounding > NOISY + NOISIER * self._least_rounding)
            self._sums += z @ weights, squares @ weights
            self._remote += z[:, far] @ weights[far], squares[:, far] @ weights[far]
            self._mass += weights.sum()
            errors = (log_density.error + log_density.rounding).clip(0, 1)
            self._error += np.where(counts, errors, 0) @ weights
            squares[no_sd] = np.where(self._scales.no_mean[no_sd, None], 0, np.abs(z[no_sd]))
            influence[chunk] = np.fmax.reduce(squares, axis=0, initial=0).clip(0, 1e200)
        return result

    def moments(self) -> RowMoments:
        (centre, unit, tail, no_sd), no_mean = self._scales, self._scales.no_mean
        sums, remote, mass = self._sums, self._remote, self._mass
        sizes = np.abs(sums) + mass
        diverges = ~(np.abs(remote) <= DIVERGENT_SHARE * sizes) | ~np.isfinite(sizes)
        new_tail = np.inf * np.where(np.isfinite(sums[0]), remote[0], sums[0])
        tail, no_mean = np.where(diverges[0] & ~no_mean, new_tail, tail), no_mean | diverges[0]
        no_sd = no_sd | diverges[1] | no_mean
        first, second = sums / mass
        mean = np.where(no_mean, tail, centre + unit * first)
        sd = np.where(no_sd, np.inf, unit * np.sqrt(np.maximum(second - first**2, 0)))
        centre = centre + unit * np.where(no_mean, 0, first.clip(-MOST_MOVE, MOST_MOVE))
        unit = np.where(no_sd, unit, np.minimum(sd, MOST_MOVE * unit))
        unit = _at_least(self._density, centre, unit)
        error = self._error / mass + float(representation_error(centre, unit))
        return RowMoments(mean, sd, error, Scales(np.nan_to_num(centre), unit, tail, no_sd))
