"""Local maximisation: Newton's method where the density is smooth, and else cross-entropy.

`maximise` finds modes to a fraction of an sd, with their shapes, which is what a rule needs.
`highest` finds a maximum to nearly the precision of the floats, which is what a user asks for.
"""

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Density, project
from jaxbayes._core.views import Repeated, Sections
from jaxbayes._numerics.floats import EPS, ignore_fp_errors
from jaxbayes._numerics.linalg import triangular
from jaxbayes._search.cross_entropy import cross_entropy
from jaxbayes._search.modes import Modes, distinct, join
from jaxbayes._search.newton import SETBACKS, newton

PRECISE = 1e-5
"""Newton's last move, in sds. Its error, the stencil's and the rounding are then all near 1e-10."""
CANDIDATES, CLOSE = 6, 3.0
"""Up to so many modes are polished, if they are within so many nats of the highest."""
LOST = 1e8
"""Newton's method stalls at a log density of so many times that of a smooth mode, since differences
cannot resolve a nat there. That is no sign of a kink."""
JUMPS = 4.0 ** np.arange(6)
"""The moves that are tried along an integer axis, both ways."""
MOST_JUMPS = 600
"""Each goes strictly uphill, and the first starts within a few sds, so this is only a backstop."""


def maximise(density: Density, starts: Modes, known: Modes | None = None) -> Modes:
    """The modes reached from ``starts``, in no order.

    A start is dropped if it joins another, or is lost in rounding far below a mode, new or known.
    """
    starts = Modes.starts(starts.problem, starts.point, starts.cov_sqrt)
    if any(axis.kind == "integer" for axis in density.axes):
        return cross_entropy(density, starts)
    modes = newton(density, starts)
    if not modes.smooth.all():
        modes = modes.take(~_are_lost(modes, join([modes, known or modes]), density.count))
    if modes.smooth.all():
        return modes
    non_smooth = cross_entropy(density, modes.take(~modes.smooth))
    # A population may only have crossed kinks or edges on its way to a smooth mode.
    index = np.arange(len(non_smooth.problem))
    again = newton(
        Repeated(density, non_smooth.problem), non_smooth._replace(problem=index), SETBACKS
    )
    again = again.take(again.smooth)
    rest = non_smooth.take(np.setdiff1d(index, again.problem))
    again = again._replace(problem=non_smooth.problem[again.problem])
    return join([modes.take(modes.smooth), again, rest])


def _are_lost(ends: Modes, others: Modes, count: int) -> np.ndarray:
    """One outside the support is not, as it may yet find another part of that."""
    highest = np.full(count, -np.inf)
    np.maximum.at(highest, others.problem[others.smooth], others.log_density[others.smooth])
    lost = ends.log_density < -LOST * np.maximum(np.abs(highest[ends.problem]), 100)
    return lost & ~ends.smooth & (ends.log_density > LOG_ZERO)


def resolution(log_density: float) -> float:
    """The least difference from this log density that is more than its rounding."""
    return 8 * EPS * max(abs(log_density), 4)


def polish(density: Density, modes: Modes) -> Modes:
    """Move one mode of each problem, in order, to its maximum. No axis may be an integer."""
    polished = newton(density, modes, tol=PRECISE).by_problem()
    if polished.smooth.all():
        return polished
    non_smooth = modes.take(~polished.smooth)._replace(point=polished.point[~polished.smooth])
    tol = resolution(max(polished.log_density.max(), LOG_ZERO)) / 2
    return join(
        [polished.take(polished.smooth), cross_entropy(density, non_smooth, tol=tol)]
    ).by_problem()


@ignore_fp_errors
def highest(density: Density, starts: np.ndarray, cov_sqrt: np.ndarray) -> tuple[np.ndarray, float]:
    """The highest point reached from ``starts`` (p, d) of a single problem, and its log density."""
    p = len(starts)
    modes = maximise(density, Modes.starts(np.zeros(p, int), starts, np.tile(cov_sqrt, (p, 1, 1))))
    modes = distinct(modes, CANDIDATES)
    modes = modes.take(modes.log_density >= modes.log_density[0] - CLOSE)
    maxima = [_over_integers(density, *mode) for mode in zip(modes.point, modes.cov_sqrt)]
    return max(maxima, key=lambda maximum: maximum[1])


def _over_integers(
    density: Density, point: np.ndarray, cov_sqrt: np.ndarray
) -> tuple[np.ndarray, float]:
    """Move the integers by trial, and polish the continuous coordinates anew for each trial."""
    integer = np.array([axis.kind == "integer" for axis in density.axes])
    order, k = np.argsort(~integer, kind="stable"), integer.sum()
    # With the integers first, the Cholesky factor gives the regression of the other coordinates on
    # them, and the covariance that is left.
    lower = triangular(cov_sqrt[order])
    directions = (lower[:, :k] @ np.linalg.pinv(lower[:k, :k]))[np.argsort(order)].T
    moves = np.vstack([np.zeros(len(point)), np.kron(np.r_[JUMPS, -JUMPS][:, None], directions)])
    for _ in range(MOST_JUMPS):
        trials = project(density.axes, (point + moves).T)
        trials = trials[:, (density.log_density(trials) > LOG_ZERO) | ~moves.any(axis=1)]
        if k < len(point):
            p, sections = trials.shape[1], Sections(density, order.tolist(), trials[integer])
            starts = Modes.starts(
                np.arange(p), trials[~integer].T, np.tile(lower[k:, k:], (p, 1, 1))
            )
            trials[~integer] = polish(sections, starts).point.T
        logs = density.log_density(trials)
        best = int(np.argmax(logs >= logs.max() - resolution(logs.max())))
        settled, point = (trials[:, best] == point)[integer].all(), trials[:, best]
        if settled:
            break
    return point, float(logs[best])
