"""A Knothe-Rosenblatt map from the unit cube onto one component of a proposal, and its density.

The axes, some of them warped, are whitened to y and taken in turn. Integers come first, and each
has a table of its own. Each continuous axis is

    y[j] = mean[j](y[:j]) + exp(log_scale[j](y[:j])) * Q[j](u[j]).

The mean is a polynomial, which follows a curved ridge. The log scale follows a funnel. The quantile
function Q is tabulated, and takes up skew and heavy tails. The Jacobian is triangular, so the
density is a product of conditional densities. The coefficients are fitted by weighted maximum
likelihood, as a Student t regression for each axis.

Rosenblatt (1952), "Remarks on a multivariate transformation".
Marzouk, Moselhy, Parno and Spantini (2016), "Sampling via measure transport: an introduction".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg.lapack import dtrtri

from jaxbayes._core.density import Axis
from jaxbayes._numerics.floats import EPS
from jaxbayes._numerics.linalg import triangular
from jaxbayes._numerics.samples import effective
from jaxbayes._rules.axis_order import natural_order
from jaxbayes._rules.qmc.marginal_transforms import (
    LEAST_INTEGER_SD,
    DiscreteProposal,
    MarginalTransforms,
)
from jaxbayes._rules.qmc.warp import Warp, unwarped, warped

SATURATION = 7.0
"""The sds at which the polynomial terms level off, as they are no guide beyond their points."""
FREEDOM = 8.0
"""The regressions assume a Student t, so that a few remote points cannot take them over."""
SIGNIFICANT = 4.0
"""The squared t statistic below which a coefficient is taken for noise."""
POINTS_PER_TERM = 3.0
"""With fewer effective points for each term of its log scale, an axis stays affine."""
SCORING_STEPS, SCALE_SETTLED, MEAN_SETTLED = 8, 2e-3, 0.03
"""Fisher scoring stops at these mean squared changes, which no longer show in the weights."""
SCALE_INFORMATION, SCALE_STEP = 1.5, 0.65
"""The Fisher information of a Student t's log scale, 2 ν / (ν + 3), and about its inverse."""
ROBUST_STEPS, OUTLYING_PER_AXIS, OUTLYING = 3, 3.0, 10.0
"""A covariance is reweighted so many times. Beyond this squared distance, which a Gaussian all but
never reaches, a point's weight falls faster than its square grows."""
PRIOR_POINTS = 0.3
"""The old covariance counts for this many points, which keeps the new one from being singular."""
LARGEST_SQUARE = 1e37
"""The logs among the regressors are taken in float32, where they are far quicker. The map and its
density are still exact, as they use the same regressors."""
WIDEST = 60.0
"""A bound on each log scale, which keeps it a float."""


def _first_term(axis: int) -> int:
    """How many terms of a mean come from the axes before this one."""
    return 1 + 2 * axis + axis * (axis + 1) // 2


class _Terms:
    """The regressors of the means and log scales, filled in as each axis becomes known.

    An axis adds to the means its value, its products with the axes so far, and its cube. To the log
    scales it adds its value, the logs of the radius so far and of its own size, and its cube.
    """

    def __init__(self, d: int, n: int) -> None:
        self.mean, self.scale = np.empty((_first_term(d - 1), n)), np.empty((4 * d - 3, n))
        self.mean[0] = self.scale[0] = 1
        self.bounded, self.radius = np.empty((d - 1, n)), np.ones(n, np.float32)

    def add(self, axis: int, y: np.ndarray, kind: str) -> None:
        if axis < len(self.bounded):
            bounded = np.maximum(np.minimum(y, SATURATION), -SATURATION, out=self.bounded[axis])
            if kind == "integer":  # a count tends to act through its logarithm
                np.arcsinh(y, out=bounded)
            mean = self.mean[_first_term(axis) : _first_term(axis + 1)]
            mean[0] = y
            np.multiply(self.bounded[: axis + 1], bounded, out=mean[1:-1])
            np.multiply(mean[-2], bounded, out=mean[-1])
            scale = self.scale[1 + 4 * axis : 5 + 4 * axis]
            scale[0] = y if kind == "log" else y.clip(-2 * SATURATION, 2 * SATURATION)
            square = np.minimum(y * y / 4, LARGEST_SQUARE).astype(np.float32)
            self.radius += square
            scale[1], scale[2], scale[3] = np.log(self.radius), np.log(1 + square), mean[-1]


@dataclass(frozen=True)
class TriangularMap:
    """All but ``axes`` and the points that go in and out are in the order of the map."""

    axes: tuple[Axis, ...]
    order: np.ndarray
    warps: tuple[Warp, ...]
    centre: np.ndarray
    lower: np.ndarray
    discrete: tuple[DiscreteProposal, ...]
    """For the first k axes, which are the integers."""
    marginals: MarginalTransforms
    coefficients: tuple[np.ndarray, np.ndarray] | None = None
    """The coefficients of the means and of the log scales, one row a continuous axis."""

    @staticmethod
    def around(
        axes: Sequence[Axis],
        point: np.ndarray,
        cov_sqrt: np.ndarray,
        freedom: float,
        order: Sequence[int] = (),
        warps: tuple[Warp, ...] = (),
    ) -> "TriangularMap":
        """Independent Student t residuals on the whitened axes of the warped coordinates."""
        rows = np.array(order or natural_order(axes))
        k = sum(axis.kind == "integer" for axis in axes)
        centre, lower = point[rows], triangular(np.nan_to_num(cov_sqrt[rows]).clip(-1e149, 1e149))
        least = np.where(
            np.arange(len(axes)) < k, LEAST_INTEGER_SD, 4 * EPS * np.abs(centre) + 1e-150
        )
        np.fill_diagonal(lower, np.maximum(lower.diagonal(), least))
        widths = np.linalg.norm(lower, axis=1)
        discrete = tuple(
            DiscreteProposal.around(axes[rows[j]], centre[j], widths[j]) for j in range(k)
        )
        marginals = MarginalTransforms.student(len(axes) - k, freedom)
        return TriangularMap(tuple(axes), rows, warps, centre, lower, discrete, marginals)

    @cached_property
    def _warped_affine(self) -> tuple[np.ndarray, np.ndarray]:
        back = np.argsort(self.order)
        return self.centre[back], self.lower[back]

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the root of the covariance there, in the coordinates of the density."""
        centre, cov_sqrt = map(np.copy, self._warped_affine)
        centre, log_slopes = unwarped(self.warps, centre)
        cov_sqrt[[warp.axis for warp in self.warps]] /= np.exp(log_slopes)[:, None]
        return centre, cov_sqrt

    @cached_property
    def _whitening(self) -> tuple[np.ndarray, np.ndarray]:
        back = np.argsort(self.order)
        return _inverse(self.lower)[:, back], self.centre[back, None]

    def whiten(self, points: np.ndarray) -> np.ndarray:
        return self._whitened(points)[0]

    def _whitened(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """With the log Jacobian of the warps."""
        inverse, centre = self._whitening
        if not self.warps:
            return inverse @ (points - centre), 0.0
        points, log_slopes = warped(self.warps, points)
        return inverse @ (points - centre), log_slopes.sum(axis=0)

    def forward(self, u: np.ndarray) -> np.ndarray:
        """Carry points (d, n) of the unit cube to the coordinates of the density."""
        return self.sample(u)[0]

    def sample(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points of `forward`, and their `log_density`, which here costs little more."""
        k, y = len(self.discrete), np.empty(u.shape)
        logs, heights = (
            np.full(u.shape[1], -np.log(self.lower.diagonal()[k:]).sum()),
            np.ones(u.shape[1]),
        )
        terms = _Terms(*u.shape) if self.coefficients else None
        integers = [table.quantile(row) for table, row in zip(self.discrete, u)]
        for j, axis in enumerate(self.order):
            if j < k:
                y[j] = (integers[j] - self.centre[j] - self.lower[j, :j] @ y[:j]) / self.lower[j, j]
            else:
                y[j], height = self.marginals.quantile(j - k, u[j])
                heights *= height
            if terms and self.coefficients:
                if j >= k:
                    mean, scale = (rows[j - k] for rows in self.coefficients)
                    log_scale = (scale[: 1 + 4 * j] @ terms.scale[: 1 + 4 * j]).clip(
                        -WIDEST, WIDEST
                    )
                    logs -= log_scale
                    y[j] *= np.exp(log_scale)
                    y[j] += mean[: _first_term(j)] @ terms.mean[: _first_term(j)]
                terms.add(j, y[j], self.axes[axis].kind)
        centre, cov_sqrt = self._warped_affine
        points, log_slopes = unwarped(self.warps, cov_sqrt @ y + centre[:, None])
        for table, axis, row in zip(self.discrete, self.order, integers):
            points[axis] = row
            logs += table.log_density(row)
        return points, logs + np.log(heights) + log_slopes.sum(axis=0)

    def _terms(self, y: np.ndarray) -> _Terms:
        """The regressors at whitened points. All the maps over the same axes have the same."""
        terms = _Terms(*y.shape)
        for j, axis in enumerate(self.order):
            terms.add(j, y[j], self.axes[axis].kind)
        return terms

    def log_density(self, points: np.ndarray, precision: DTypeLike = float) -> np.ndarray:
        """The density of ``forward`` of uniform points, at ``points`` (d, n).

        The ``precision`` is that of its exponentials and logs alone, so nothing cancels in it.
        """
        k, (y, logs) = len(self.discrete), self._whitened(points)
        logs, residuals = logs - np.log(self.lower.diagonal()[k:]).sum(), y[k:]
        if self.coefficients:
            terms = self._terms(y)
            log_scale = (self.coefficients[1] @ terms.scale).clip(-WIDEST, WIDEST)
            residuals = residuals - self.coefficients[0] @ terms.mean
            residuals *= np.exp(-log_scale, dtype=precision)
            logs = logs - log_scale.sum(axis=0)
        logs = logs + self.marginals.log_density(residuals, precision)
        for table, axis in zip(self.discrete, self.order):
            logs += table.log_density(points[axis])
        return np.fmax(logs, -np.inf)

    def recentred(self, points: np.ndarray, weights: np.ndarray, freedom: float) -> "TriangularMap":
        """An affine map for weighted points, from an M-estimate of their mean and covariance.

        Where they are too few, the old shape remains.
        """
        y, weights = self.whiten(points).clip(-1e100, 1e100), weights / weights.sum()
        d, count, robust = len(y), effective(weights), weights
        for _ in range(ROBUST_STEPS):
            mean = y @ robust / robust.sum()
            offsets = y - mean[:, None]
            shape = (offsets * robust) @ offsets.T / robust.sum()
            root = np.linalg.cholesky(
                shape + np.diag(1e-12 * shape.diagonal() + PRIOR_POINTS / count)
            )
            distance = ((_inverse(root) @ offsets) ** 2).sum(axis=0)
            robust = weights * np.minimum(1, (OUTLYING_PER_AXIS * d + OUTLYING) / distance) ** 1.5
        centre, cov_sqrt = self._warped_affine
        centre, order = centre + cov_sqrt @ mean, self.order.tolist()
        return TriangularMap.around(self.axes, centre, cov_sqrt @ root, freedom, order, self.warps)

    def rearranged(self, order: Sequence[int], warps: tuple[Warp, ...]) -> "TriangularMap":
        """A map of about the same shape to refit, with another order and other warps."""
        centre, cov_sqrt = self.affine()
        centre, log_slopes = warped(warps, centre)
        cov_sqrt[[warp.axis for warp in warps]] *= np.exp(log_slopes)[:, None]
        return TriangularMap.around(self.axes, centre, cov_sqrt, FREEDOM, order, warps)

    def refitted(self, points: np.ndarray, weights: np.ndarray) -> "TriangularMap":
        """The map that suits weighted points (d, n)."""
        new, weights = self.recentred(points, weights, FREEDOM), weights / weights.sum()
        k, y = len(new.discrete), new.whiten(points).clip(-1e100, 1e100)
        terms, count = self._terms(y), effective(weights)
        means, scales = (np.zeros((len(y) - k, len(rows))) for rows in (terms.mean, terms.scale))
        residuals = y[k:].copy()
        for j, (mean, scale, residual) in enumerate(zip(means, scales, residuals), k):
            a, b = terms.mean[: _first_term(j)], terms.scale[: 1 + 4 * j]
            if count > POINTS_PER_TERM * len(b):
                mean[: len(a)], scale[: len(b)], residual[:] = _regress(y[j], a, b, weights)
        discrete = tuple(
            table.blended(points[axis], weights) for table, axis in zip(new.discrete, new.order)
        )
        marginals = MarginalTransforms.fitted(residuals, weights)
        return replace(new, discrete=discrete, marginals=marginals, coefficients=(means, scales))


def _inverse(lower: np.ndarray) -> np.ndarray:
    return dtrtri(lower, lower=1)[0]


def _regress(
    y: np.ndarray, of_mean: np.ndarray, of_scale: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The coefficients of a mean and a log scale by Fisher scoring, and the residuals."""
    count = effective(weights)
    mean, scale = np.zeros(len(of_mean)), np.zeros(len(of_scale))
    gram = (of_scale * weights) @ of_scale.T
    basis = _basis(gram)
    offset, shrink = y, np.ones(len(y))
    for _ in range(SCORING_STEPS):
        for _ in range(SCORING_STEPS):
            square = (offset * shrink) ** 2
            score = ((FREEDOM + 1) * square / (FREEDOM - 2 + square) - 1) * SCALE_STEP
            moments = of_scale @ (weights * score) + gram @ scale
            old, scale = scale, _solve(basis, moments, count * SCALE_INFORMATION)
            shrink = np.exp(-(scale @ of_scale).clip(-WIDEST, WIDEST))
            if (scale - old) @ gram @ (scale - old) < SCALE_SETTLED:
                break
        precision = weights * shrink**2 * (FREEDOM + 1) / (FREEDOM - 2 + (offset * shrink) ** 2)
        rooted = of_mean * np.sqrt(precision)
        mean = _solve(_basis(rooted @ rooted.T), of_mean @ (precision * y), count)
        old, offset = offset, y - mean @ of_mean
        if precision @ (offset - old) ** 2 < MEAN_SETTLED:
            break
    return mean, scale, offset * shrink


def _basis(gram: np.ndarray) -> np.ndarray:
    """Rows that make each term orthonormal to those before it."""
    unit = np.sqrt(gram.diagonal()) + 1e-150
    return (
        _inverse(np.linalg.cholesky(gram / np.outer(unit, unit) + 1e-10 * np.eye(len(gram)))) / unit
    )


def _solve(basis: np.ndarray, moments: np.ndarray, count: float) -> np.ndarray:
    """Least squares with shrinkage, so that a term keeps only what it clearly adds to those before.

    Each orthonormal coefficient is multiplied by ``max(0, 1 - (SIGNIFICANT / t²)²)``, where t is
    its t statistic from ``count`` effective points.
    """
    effects = basis @ moments
    keep = np.maximum(1 - (SIGNIFICANT / (count * effects**2 + 1e-100)) ** 2, 0)
    keep[0] = 1
    return (effects * keep) @ basis
