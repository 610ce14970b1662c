"""Solve many bracketed equations at once, in few calls.

SciPy's elementwise solver takes a third of a second to import and a millisecond to start, which is
more than a whole quantile may cost.
"""

from collections.abc import Callable

import numpy as np


def roots(
    gap: Callable[[np.ndarray, np.ndarray], np.ndarray],
    low: np.ndarray,
    high: np.ndarray,
    at_low: np.ndarray,
    at_high: np.ndarray,
    *,
    width: np.ndarray | float,
    height: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Where ``gap(x, rows)`` passes from negative at ``low`` to non-negative at ``high``.

    The ends may be in either order. It stops once a bracket is narrower than ``width``, or the gap
    is smaller than ``height``. The method is regula falsi with Anderson and Björck's scaling.
    """
    result = np.array(high, float)
    rows = np.arange(len(result))
    width, height = (np.broadcast_to(each, result.shape) for each in (width, height))
    old, new, at_old, at_new = low, high, at_low, at_high
    for step in range(120):
        if not len(rows):
            break
        part = at_new / (at_new - at_old)
        # Halving takes over where the function is too wild for a secant.
        part = np.where((part > 0) & (part < 1) & (step < 8 or step % 2 == 0), part, 0.5)
        x = new + part * (old - new)
        value = gap(x, rows)
        crossed = (value < 0) != (at_new < 0)
        shrink = 1 - value / at_new
        at_old = np.where(crossed, at_new, at_old * np.where(shrink > 0, shrink, 0.5))
        old, new, at_new = np.where(crossed, new, old), x, value
        close = np.abs(value) < height[rows]
        result[rows] = np.where(close | (value >= 0), x, old)
        go = ~close & (np.abs(new - old) > width[rows])
        if not go.all():
            rows, old, new, at_old, at_new = (each[go] for each in (rows, old, new, at_old, at_new))
    return result
