"""Coupled effects as a `Conditional`, through the Gaussian at their mode given theta.

    log p(y | theta) = f(x*) + n/2 log(2 pi) - 1/2 log det H

for the mode x* of f and the precision H there. That is exact if f is quadratic, and is otherwise
Laplace's method. The cost follows the pattern of H, so it is linear for groups and for series.

Tierney and Kadane (1986), "Accurate approximations for posterior moments and marginal densities".
Rue and Held (2005), "Gaussian Markov random fields".
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from scipy.special import ndtri

from jaxbayes._core.coupled import Conditionals, CoupledTerms
from jaxbayes._core.density import Axis
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._core.limits import MOST_PARAMETERS
from jaxbayes._latent.conditional import ConditionalMoments, Location, LogMarginal, Segments, Split
from jaxbayes._latent.gaussian.newton import Mode, newton, quadratic_mode
from jaxbayes._numerics.arrays import blocks, ragged
from jaxbayes._numerics.floats import EPS
from jaxbayes._numerics.linalg import triangular, whiten
from jaxbayes._numerics.sparse_cholesky import Elimination
from jaxbayes._numerics.threads import in_threads
from jaxbayes.errors import TooManyParametersError

Result = TypeVar("Result")

MOST_COST = 3e8
"""Nanoseconds at one point. A fit needs some hundreds, so more would take minutes."""
MOST_COVARIANCE_WORK = 2e12
"""Multiplications for the covariance matrix of all the effects, which take about a minute."""
ELEMENTS_AT_ONCE = 1 << 19
"""In the widest array of one batch."""
MOST_POINTS = 3000
"""Of one batch. A small model's arrays then stay in the cache, and are too short for threads."""
KEPT_ELEMENTS, MOST_KEPT = 1 << 25, 24
"""Limits on the factors and moments that are kept for later questions."""
NEWTON_STEPS, SEARCH_SHORTFALL = 3, 1e-5
"""Typical of one point, and the shortfall that leaves Laplace's value smooth enough to search."""
HARMLESS, PENALTY = 0.01, 10.0
"""Rounding beyond HARMLESS, in nats, comes off the density times PENALTY, so that it never makes a
mode."""
OFF_CENTRE = 1e-3
SHIFT = 1e-3
"""Of a hyperparameter, relative to its size plus 1, that shows how the mode moves with it."""
STEP, EXTENT = 0.5, 6.5
"""Of the nodes of a marginal, in sds. The trapezoid rule is then exact to rounding."""
FEW_VARIABLES = 64
"""So many are drawn from their own covariance. More are taken from a draw of them all."""
PIECE = 16
"""Draws that share one copy of a factor."""


def gaussian_conditional(factorisation: Factorisation) -> "GaussianConditional":
    terms = factorisation.coupled
    if len(terms.axes) <= MOST_PARAMETERS and terms.basis is None:
        plan = _small_plan(len(terms.axes), *map(tuple, terms.pattern))
    else:
        plan = Elimination(len(terms.axes), *terms.pattern, terms.basis)
    conditional = GaussianConditional(factorisation, plan)
    if conditional.cost > MOST_COST:
        raise TooManyParametersError(
            f"{len(plan.dense) or plan.size:,} of them are too closely coupled to be factorised"
        )
    return conditional


@lru_cache
def _small_plan(size: int, rows: tuple[int, ...], columns: tuple[int, ...]) -> Elimination:
    return Elimination(size, np.array(rows, int), np.array(columns, int))


def standard_nodes(refinement: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The trapezoid rule for the standard normal: nodes, weights and densities."""
    z = np.linspace(-EXTENT, EXTENT, 1 + 2 * round(EXTENT / STEP) * refinement)
    density = np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    return z, density / density.sum(), density


@dataclass(frozen=True, eq=False)
class GaussianConditional:
    factorisation: Factorisation
    plan: Elimination
    peak: np.ndarray | None = None
    """Hyperparameters (d, 1) at which the mode is known."""
    anchor: np.ndarray | None = None
    """That mode (variables, 1 + d), and then its slope along each of their axes."""
    _kept: dict[Any, tuple[int, Any]] = field(default_factory=dict, init=False, repr=False)

    independent, method = False, "exactly"

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))

    @property
    def terms(self) -> CoupledTerms:
        return self.factorisation.coupled

    @property
    def is_normal(self) -> bool:
        return self.terms.is_quadratic

    @property
    def peak_point(self) -> np.ndarray:
        assert self.peak is not None
        return self.peak

    @cached_property
    def unique_index(self) -> np.ndarray:
        return np.arange(self.plan.size)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.terms.axes

    @property
    def step_cost(self) -> float:
        """The nanoseconds of one step of Newton's method."""
        return self.terms.costs.derivatives + self.terms.costs.log_density + 2 * self.plan.cost

    @property
    def cost(self) -> float:
        return self.step_cost * (1 if self.terms.is_quadratic else NEWTON_STEPS)

    # Modes.

    def batches(self, count: int, draws: int = 1) -> list[np.ndarray]:
        """So many points, in runs that are short enough to evaluate with so many draws each."""
        width = max(self.terms.costs.width, self.plan.stored)
        width = max(width, draws * self.terms.costs.rows, ELEMENTS_AT_ONCE // MOST_POINTS)
        return blocks(count, ELEMENTS_AT_ONCE, width)

    @cached_property
    def _prior_start(self) -> np.ndarray:
        """Just off the centre of the prior, which a symmetry can make a saddle or a kink."""
        centre, width = self.terms.prior_box
        noise = np.random.default_rng(0).standard_normal(len(centre))
        return (centre + OFF_CENTRE * np.minimum(width, 1) * noise)[:, None]

    def starts(self, theta: np.ndarray) -> np.ndarray:
        """Guesses (variables, k, m) at the modes."""
        guesses = [self._prior_start]
        if self.anchor is not None:
            known = self.anchor[:, :1]
            guesses = [known, known + self.anchor[:, 1:] @ (theta - self.peak), *guesses]
        return np.stack([np.broadcast_to(x, (len(x), theta.shape[1])) for x in guesses], axis=2)

    def mode(
        self, theta: np.ndarray, reference: Any = -np.inf, shortfall: float = SEARCH_SHORTFALL
    ) -> tuple[Conditionals, Mode]:
        """For one batch."""
        given = self.terms.given(theta)
        if self.terms.is_quadratic:
            start = self._prior_start if self.anchor is None else self.anchor[:, :1]
            return given, quadratic_mode(given, self.plan, start.repeat(theta.shape[1], axis=1))
        reference = np.broadcast_to(reference, theta.shape[1])
        return given, newton(given, self.plan, self.starts(theta), shortfall, reference)

    def at_modes(
        self, use: Callable[[Mode], Result], theta: np.ndarray, reference: Any = -np.inf
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Each batch of the points, with what ``use`` makes of its modes."""
        reference = np.broadcast_to(reference, theta.shape[1])

        def of(batch: np.ndarray) -> tuple[np.ndarray, Result]:
            return batch, use(self.mode(theta[:, batch], reference[batch])[1])

        batches = self.batches(theta.shape[1])
        return (map if batches and len(batches[0]) >= MOST_POINTS else in_threads)(of, batches)

    def tuned(self, theta: np.ndarray, aim: float) -> "GaussianConditional":
        return self.anchored(theta, self.mode(theta)[1].point)

    def anchored(self, theta: np.ndarray, point: np.ndarray) -> "GaussianConditional":
        """One that starts from this mode (variables, 1), and follows it as theta moves."""
        if not np.isfinite(point).all():
            return replace(self, peak=theta, anchor=None)
        steps = SHIFT * (1 + np.abs(theta[:, 0]))
        level = replace(self, peak=theta, anchor=np.pad(point, [(0, 0), (0, len(theta))]))
        if self.terms.is_quadratic or not len(theta):
            return level
        moved = np.hstack(
            [x for _, x in level.at_modes(attrgetter("point"), theta + np.diag(steps))]
        )
        return replace(level, anchor=np.hstack([point, np.nan_to_num((moved - point) / steps)]))

    def subsampled(self, cost: float) -> "GaussianConditional":
        return self

    # Integrals.

    def _log_marginal(self, mode: Mode) -> np.ndarray:
        rounding = mode.factor.rounding + EPS * np.abs(mode.log_density)
        error = mode.shortfall
        if self.terms.is_quadratic:
            error, rounding = 0 * error, rounding + error
        value = mode.log_mass - PENALTY * np.maximum(rounding - HARMLESS, 0)
        return np.array(
            [np.fmax(value, -np.inf), np.fmin(error, 1), np.nan_to_num(rounding, nan=1)]
        )

    def log_marginal(self, theta: np.ndarray, reference: np.ndarray) -> LogMarginal:
        def compute() -> np.ndarray:
            parts = [x for _, x in self.at_modes(self._log_marginal, theta, reference)]
            return np.hstack([np.empty((3, 0)), *parts])

        key = np.vstack([theta, np.broadcast_to(reference, theta.shape[1])])
        return LogMarginal(*self._remembered("logs", key, 3 + len(key), compute).copy())

    def _moments(self, mode: Mode) -> np.ndarray:
        """The means (variables, k) and the sds."""
        moments = np.array([mode.point, np.sqrt(mode.factor.covariances()[1])])
        return np.where(np.isfinite(moments), moments, 0)

    def moments(self, theta: np.ndarray, reference: np.ndarray) -> ConditionalMoments:
        parts = self.at_modes(
            lambda x: np.vstack([self._log_marginal(x), *self._moments(x)]), theta
        )
        rows = np.hstack([np.empty((3 + 2 * self.plan.size, 0)), *(x for _, x in parts)])
        mean, sd = np.split(rows[3:], 2)
        return ConditionalMoments(LogMarginal(*rows[:3]), mean, sd, rows[2])

    def mean_covariance(self, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of the covariance matrices at some points."""
        size = self.plan.size
        if len(weights) * float(size) ** 3 > MOST_COVARIANCE_WORK:
            raise TooManyParametersError(
                f"The covariance matrix of {size:,} coupled effects would take too long. Use "
                "derive for the combinations that matter, or estimate it from draws."
            )
        total = np.zeros((size, size))
        for batch in self.batches(len(weights), size):
            roots = self.mode(theta[:, batch])[1].factor.whiten(np.eye(size)[:, None])
            roots = np.nan_to_num(roots * np.sqrt(weights[batch, None])).reshape(-1, size)
            total += roots.T @ roots
        return total

    # The distributions of some variables.

    def _remembered(
        self, kind: str, theta: np.ndarray, each: int, compute: Callable[[], Result]
    ) -> Result:
        """Questions return to the same few sets of nodes, of ``each`` elements apiece."""
        key, size = (kind, theta.shape, theta.tobytes()), each * theta.shape[1]
        entry = self._kept.pop(key, None) or (size, compute())
        if size <= KEPT_ELEMENTS:
            sizes = [(old, known[0]) for old, known in list(self._kept.items())]
            while len(sizes) >= MOST_KEPT or size + sum(x for _, x in sizes) > KEPT_ELEMENTS:
                self._kept.pop(sizes.pop(0)[0], None)
            self._kept[key] = entry
        return entry[1]

    def _modes(self, theta: np.ndarray) -> Iterable[tuple[np.ndarray, Mode]]:
        each = self.plan.stored + 3 * self.plan.size + len(self.plan.dense) ** 2
        if 4 * each * theta.shape[1] > KEPT_ELEMENTS:
            return ((x, self.mode(theta[:, x])[1]) for x in self.batches(theta.shape[1]))
        return self._remembered(
            "modes", theta, each, lambda: list(self.at_modes(lambda x: x, theta))
        )

    def locate(self, theta: np.ndarray, variables: np.ndarray) -> Location:
        def every(rows: np.ndarray | slice = slice(None)) -> np.ndarray:
            return np.dstack([self._moments(mode)[:, rows] for _, mode in self._modes(theta)])

        if (each := 2 * self.plan.size) * theta.shape[1] > KEPT_ELEMENTS:
            return Location(*every(variables))
        return Location(*self._remembered("moments", theta, each, every)[:, variables])

    def times_covariance(
        self, theta: np.ndarray, variables: np.ndarray, a: np.ndarray
    ) -> np.ndarray:
        """The covariance of some variables, times a vector (variables, k) at each point."""
        result = np.empty(a.shape)
        for batch, mode in self._modes(theta):
            full = np.zeros(mode.point.shape)
            full[variables] = a[:, batch]
            result[:, batch] = mode.factor.solve(full)[variables]
        return np.nan_to_num(result)

    def marginals(
        self,
        theta: np.ndarray,
        variables: np.ndarray,
        tolerance: np.ndarray,
        *,
        refinement: int = 1,
        moments: bool = True,
    ) -> list[Segments]:
        z, weights, density = standard_nodes(refinement)
        mean, sd = (side.reshape(-1, 1) for side in self.locate(theta, variables))
        x = mean + sd * z
        weights, density = (np.broadcast_to(w, x.shape) for w in (weights, density))
        return [Segments(np.arange(len(x)), x, x, weights, density, z)]

    def joint(self, theta: np.ndarray, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means (k, v) of a few variables, and roots (k, v, v) of their covariances."""
        units = (self.unique_index[:, None, None] == variables) * 1.0
        mean, roots = np.empty((theta.shape[1], len(variables))), []
        for batch, mode in self._modes(theta):
            mean[batch] = mode.point[variables].T
            for part in self.batches(len(batch), len(variables)):
                whitened = mode.factor.take(part).whiten(units)
                roots.append(triangular(np.nan_to_num(whitened).transpose(1, 2, 0)))
        return mean, np.concatenate(roots)

    def sample(
        self, theta: np.ndarray, point: np.ndarray, variables: np.ndarray, uniforms: np.ndarray
    ) -> np.ndarray:
        z = ndtri(uniforms.clip(EPS, 1 - EPS))
        if len(variables) <= min(FEW_VARIABLES, self.plan.size - 1):
            mean, roots = self.joint(theta, variables)
            for part in blocks(len(point), ELEMENTS_AT_ONCE, len(variables) ** 2):
                at = point[part]
                z[:, part] = (mean[at] + np.einsum("kij,jk->ki", roots[at], z[:, part])).T
            return z
        counts = np.bincount(point, minlength=theta.shape[1])
        piece = PIECE if counts.mean() > PIECE / 2 else 1
        owner, rank = ragged(-(-counts // piece))
        first = np.cumsum(counts) - counts
        draws = (first[owner] + piece * rank)[:, None] + np.arange(piece)
        real = draws < (first + counts)[owner, None]
        rng = np.random.default_rng(uniforms[:, :1].view(np.uint64).ravel()[:4])
        used, owner = np.unique(owner, return_inverse=True)
        for points in self.batches(len(used)):
            mode = self.mode(theta[:, used[points]])[1]
            start, stop = owner.searchsorted([points[0], points[-1] + 1])
            for block in blocks(stop - start, ELEMENTS_AT_ONCE, piece * self.plan.stored):
                batch = start + block
                local, wanted = owner[batch] - points[0], draws[batch][real[batch]]
                noise = np.zeros((self.plan.size, len(batch), piece))
                if len(variables) < self.plan.size:
                    rng.standard_normal(out=noise)
                noise[variables] = z[:, np.where(real[batch], draws[batch], wanted[0])]
                x = mode.point[:, local, None] + mode.factor.take(local).colour(noise)
                z[:, wanted] = x[variables][:, real[batch]]
        return z

    def value(self, theta: np.ndarray, variable: int, coordinates: np.ndarray) -> np.ndarray:
        return coordinates

    def support(self, theta: np.ndarray, variable: int) -> np.ndarray:
        return np.array([-np.inf, np.inf])

    def split(self, variables: np.ndarray) -> Split:
        def log_factor(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
            if not len(variables):
                return np.zeros(theta.shape[1])
            distinct, point = np.unique(theta, axis=1, return_inverse=True)
            mean, roots = (part[point] for part in self.joint(distinct, variables))
            z = whiten(roots, (x.T - mean)[..., None])[..., 0]
            volumes = np.log(2 * np.pi * np.diagonal(roots, axis1=1, axis2=2) ** 2)
            return np.fmax(-(z * z + volumes).sum(axis=1) / 2, -np.inf)

        return Split(self, log_factor, lambda theta, x: np.zeros(theta.shape[1]), self.cost)
