"""Solve many equations in one unknown at once, in few calls of the function.

`bracket` finds an interval in which an increasing function changes sign. `find_root` closes in on
the change over the reals, and `find_integer` over the integers. `bisect` finds the boundary of a
condition that has no values to interpolate, and `invert_cubic` is the one equation that is solved
too often, once for each draw, to afford a test of convergence.

SciPy's elementwise solver takes a third of a second to import and a millisecond to start, which is
more than a whole quantile may cost.

References
----------
N. Anderson and Å. Björck (1973). A new high order method of regula falsi type for computing a root
of an equation. BIT 13.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Residual = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps abscissae (p,) and the equations (p,) that they belong to, to values (p,)."""

MOST_STEPS = 200
"""Of any search. Bisection at every other step still narrows a bracket by 1e28."""
SECANT_STEPS = 8
"""A smooth function has converged by then. Afterwards every other step is a bisection."""
OVERSHOOT = 1.01
"""A search for a bracket aims this far past the secant's root, as it must cross the root."""
GROWTH, MOST_GROWTH = 4.0, 100.0
"""The factor by which its step grows where the function is level, and the most that it may."""
TOWARDS_LIMIT = 0.9
"""The share of the way to a limit that one step may go, as a root may be many decades from it."""
NEWTON_STEPS = 4
"""On a cubic. They reach rounding error unless its slope changes severalfold."""
LEAST_SLOPE = 0.05
"""Keeps Newton's step short where the cubic, whose mean slope is 1, is level."""


class Bracket(NamedTuple):
    """Intervals with ``at_low < 0 <= at_high``. One with equal ends is a root already."""

    low: np.ndarray
    high: np.ndarray
    at_low: np.ndarray
    at_high: np.ndarray


def bracket(
    residual: Residual,
    x: np.ndarray,
    scale: np.ndarray,
    *,
    height: np.ndarray | float = 0.0,
    limits: tuple[np.ndarray | float, np.ndarray | float] = (-np.inf, np.inf),
    integer: bool = False,
) -> Bracket:
    """Bracket the roots of increasing functions, by secant steps from ``x``.

    ``scale`` is a guess at the reciprocal of the slope. The search stays within ``limits``, and
    stops early at a residual smaller than ``height``. Where the sign never changes, both ends are
    the last point that it reached.
    """
    rows, new = np.arange(len(x)), np.clip(x, *limits).astype(float)
    at_new = np.array(residual(new, rows), float)
    old, at_old, upward = new.copy(), at_new.copy(), at_new < 0
    limit, way = np.where(upward, limits[1], limits[0]), np.where(upward, 1, -1)
    step = np.abs(at_new) * scale
    for _ in range(MOST_STEPS):
        step = np.fmax(step, 1 if integer else np.spacing(np.abs(new)))
        step = np.minimum(np.ceil(step) if integer else step, TOWARDS_LIMIT * way * (limit - new))
        trial = new + way * step
        short = ((at_new < 0) == upward) & (np.abs(at_new) >= height)
        rows = np.flatnonzero(short & (step > 0) & (trial != new) & np.isfinite(trial))
        if not len(rows):
            break
        old[rows], at_old[rows] = new[rows], at_new[rows]
        new[rows], at_new[rows] = trial[rows], residual(trial[rows], rows)
        gain = np.abs(at_old) - np.abs(at_new)
        secant = OVERSHOOT * np.abs(at_new) / np.where(gain > 0, gain, np.inf)
        step = step * np.where(gain > 0, np.minimum(secant, MOST_GROWTH), GROWTH)
    crossed = ((at_new < 0) != upward) & (np.abs(at_new) >= height)
    old, at_old = np.where(crossed, [old, at_old], [new, at_new])
    return Bracket(*np.where(upward, [old, new, at_old, at_new], [new, old, at_new, at_old]))


def find_root(
    residual: Residual,
    low: np.ndarray,
    high: np.ndarray,
    at_low: np.ndarray,
    at_high: np.ndarray,
    *,
    width: np.ndarray | float,
    height: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Where a function passes from negative at ``low`` to non-negative at ``high``.

    The ends may be in either order. It stops at a residual smaller than ``height``, or else gives
    the non-negative end of a bracket no wider than ``width``, so the function may jump. The method
    is regula falsi with Anderson and Björck's scaling, of order 1.7.
    """
    result = np.array(high, float)
    width, height = (np.broadcast_to(limit, result.shape) for limit in (width, height))
    rows = np.arange(len(result))
    old, new, at_old, at_new = low, high, at_low, at_high
    unsolved = np.abs(new - old) > width
    for step in range(MOST_STEPS):
        if not unsolved.all():
            rows, old, new, at_old, at_new = (a[unsolved] for a in (rows, old, new, at_old, at_new))
        if not len(rows):
            break
        share = at_new / (at_new - at_old)
        by_secant = (share > 0) & (share < 1) & (step < SECANT_STEPS or step % 2 == 0)
        x = new + np.where(by_secant, share, 0.5) * (old - new)
        value = residual(x, rows)
        crossed = (value < 0) != (at_new < 0)
        shrink = 1 - value / at_new
        at_old = np.where(crossed, at_new, at_old * np.where(shrink > 0, shrink, 0.5))
        old, new, at_new = np.where(crossed, new, old), x, value
        close = np.abs(value) < height[rows]
        result[rows] = np.where(close | (value >= 0), x, old)
        unsolved = ~close & (np.abs(new - old) > np.maximum(width[rows], np.spacing(np.abs(x))))
    return result


def find_integer(residual: Residual, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The least integer in ``(low, high]`` at which an increasing function is non-negative."""
    low, high = np.array(low, float), np.array(high, float)
    while True:
        middle = np.floor((low + high) / 2)
        if not len(rows := np.flatnonzero((low < middle) & (middle < high))):
            return high
        reached = residual(middle[rows], rows) >= 0
        high[rows[reached]], low[rows[~reached]] = middle[rows[reached]], middle[rows[~reached]]


def bisect(
    holds: Callable[[np.ndarray], np.ndarray], inside: np.ndarray, outside: np.ndarray
) -> np.ndarray:
    """The last point from ``inside`` towards ``outside`` at which ``holds`` (of (p, n)) is true.

    It is found to within 2**-36 of the distance between them.
    """
    # A few brackets cost only the overhead of each call, so they are cut finer and further.
    parts, rounds = (32, 10) if len(inside) < 64 else (4, 18) if len(inside) < 1024 else (2, 36)
    step = outside - inside
    for _ in range(rounds):
        step = step / parts
        good = holds(inside[:, None] + step[:, None] * np.arange(1, parts))
        inside = inside + step * np.cumprod(good, axis=1).sum(axis=1)
    return inside


def cubic(t: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The Hermite cubic from (0, 0) to (1, 1), with the slopes a and b at those ends."""
    return t * (t * (3 - 2 * t) + (1 - t) * (a * (1 - t) - b * t))


def invert_cubic(y: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where a rising `cubic` equals ``y``: by Newton's method, from the root of a quadratic."""
    tiny = np.finfo(float).tiny
    first = (2 * a + tiny) / (a + b + tiny)
    t = 2 * y / np.maximum(first + np.sqrt(np.abs(first * first + 4 * (1 - first) * y)), tiny)
    second, third = 3 - 2 * a - b, a + b - 2
    for _ in range(NEWTON_STEPS):
        slope = np.maximum(a + t * (2 * second + 3 * third * t), LEAST_SLOPE)
        t = np.clip(t - (t * (a + t * (second + third * t)) - y) / slope, 0, 1)
    return t
