"""Newton's method for the mode of the effects, at many hyperparameters at once.

A step solves H s = g, for the gradient g and the precision H. The squared decrement g·s is twice
the rise that it promises. Where H is not positive definite, its diagonal is raised until it is, as
in the Levenberg-Marquardt method. A step that does not rise about as promised is rescaled.

Nocedal and Wright (2006), "Numerical Optimization", section 3.4.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxbayes._core.coupled import Conditionals
from jaxbayes._numerics.sparse_cholesky import Cholesky, Elimination

MOST_STEPS = 40
"""Far more than a smooth mode needs. An exponential slope is crossed by the long multiples."""
MULTIPLES = np.array([1e-8, 1e-5, 1e-3, 0.02, 0.15, 0.45, 2.0, 4.0, 12.0])
"""Of a step that is rescaled."""
AS_PROMISED = 0.25, 0.6
"""The range of the rise, over the squared decrement, in which a step is kept. A quadratic gives
one half, and an exponential slope 0.63."""
DAMPINGS = np.array([1e-10, 1e-3, 0.1, 1.5, 5.0, 30.0, 1e3, 1e6])
"""Shares of each diagonal entry's size that are added to it in turn. The first is for rounding."""
DEPTH_SHARE = 0.01
"""A point far below the peak is finished when a step promises no more than this share of that."""
FEW_POINTS = 32
"""Up to so many, a second call costs more than NumPy's slow broadcasts along a last axis of two."""


class Mode(NamedTuple):
    """The Gaussian at a mode, for each of k hyperparameters."""

    point: np.ndarray  # (variables, k)
    log_density: np.ndarray
    factor: Cholesky
    shortfall: np.ndarray
    """The rise that the last step promised, in nats. It is inf at what is not a maximum."""

    @property
    def log_mass(self) -> np.ndarray:
        """Laplace's approximation to the integral, or -inf if there is none."""
        volume = len(self.point) * np.log(2 * np.pi) - self.factor.log_determinant
        return np.fmax(self.log_density + volume / 2, -np.inf)


def _positive_factor(plan: Elimination, precision: np.ndarray) -> tuple[Cholesky, np.ndarray]:
    """The factors, and whether each needed more damping than rounding explains."""
    factor, damped = plan.factor(precision), np.zeros(precision.shape[1], bool)
    for damping in DAMPINGS:
        failed = np.isnan(factor.rounding) & np.isfinite(precision).all(axis=0)
        if not failed.any():
            break
        factor.put(failed, plan.factor(precision[:, failed], damping))
        damped |= failed & (damping > DAMPINGS[0])
    return factor, damped


def newton(
    given: Conditionals,
    plan: Elimination,
    starts: np.ndarray,
    tolerance: float,
    reference: np.ndarray,
) -> Mode:
    """From the best of some ``starts`` (variables, k, m), to a shortfall of ``tolerance``.

    That is relaxed where the log mass falls below its ``reference`` (k,).
    """
    tried, active = given.log_density(starts), np.arange(starts.shape[1])
    x, logs, result = starts[:, active, tried.argmax(axis=1)], tried.max(axis=1), None
    for steps in range(MOST_STEPS):
        slope, precision = given.derivatives(x)
        factor, damped = _positive_factor(plan, precision)
        step = factor.solve(slope)
        promised = np.abs(np.einsum("ik,ik->k", slope, step)) / 2
        here = Mode(x, logs, factor, np.where(damped, np.inf, promised))
        depth = np.maximum(reference[active] - here.log_mass - 2 * promised, 0)
        allowed = np.minimum(
            tolerance * np.exp(np.minimum(depth, 50)), tolerance + DEPTH_SHARE * depth
        )
        done = (promised < allowed) & (~damped | (promised < tolerance) | (depth > 0))
        here = here._replace(
            point=x + np.where(done, step, 0), log_density=logs + np.where(done, promised, 0)
        )
        if result is None:
            result = here
        else:
            result.factor.put(active, factor)
            for field in ("point", "log_density", "shortfall"):
                getattr(result, field)[..., active] = getattr(here, field)
        go = np.flatnonzero(~done & np.isfinite(promised) & (logs > -np.inf))
        if not len(go) or steps == MOST_STEPS - 1:
            break
        given, before = given.take(go), logs[go]
        x, logs = _line_search(given, x[:, go], before, step[:, go], promised[go])
        if not (rose := logs > before).any():
            break
        given, active, x, logs = (
            given.take(np.flatnonzero(rose)),
            active[go][rose],
            x[:, rose],
            logs[rose],
        )
    assert result is not None
    return result


def _line_search(
    given: Conditionals, x: np.ndarray, logs: np.ndarray, step: np.ndarray, promised: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    reached, multiple = given.log_density((x + step)[..., None])[:, 0], np.ones(len(logs))
    share = (reached - logs) / (2 * promised)
    odd = np.flatnonzero(~((share > AS_PROMISED[0]) & (share < AS_PROMISED[1])))
    if len(odd):
        tried = given.take(odd).log_density(x[:, odd, None] + step[:, odd, None] * MULTIPLES)
        better = tried.max(axis=1) > reached[odd]
        multiple[odd[better]] = MULTIPLES[tried.argmax(axis=1)[better]]
        reached[odd[better]] = tried.max(axis=1)[better]
    return x + multiple * step, reached


@lru_cache(maxsize=4)
def _normal_draw(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((size, 1, 1))


def quadratic_mode(given: Conditionals, plan: Elimination, start: np.ndarray) -> Mode:
    """One step finds the mode of a quadratic. Its shortfall is how far the density at a random
    draw is from the Gaussian's, which shows both rounding and any want of linearity."""
    slope, precision = given.derivatives(start)
    factor = plan.factor(precision)
    z = _normal_draw(len(start))
    draw = factor.colour(z.repeat(start.shape[1], axis=1))
    point = start + factor.solve(slope)
    both = point[..., None], point[..., None] + draw
    if start.shape[1] <= FEW_POINTS:
        logs, drawn = given.log_density(np.concatenate(both, axis=2)).T
    else:
        logs, drawn = (given.log_density(x)[:, 0] for x in both)
    return Mode(point, logs, factor, np.abs(logs - drawn - (z * z).sum() / 2))
