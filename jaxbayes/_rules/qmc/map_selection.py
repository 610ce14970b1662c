"""Choose the order of a triangular map's axes, and their warps, by trial fits.

Any order is exact in theory, but a map of few terms suits some far better than others. Given the
noise of a regression, for one, its coefficients are nearly Gaussian, while the noise given them is
not. A greedy search keeps each change that makes the log weights clearly more even.
"""

from collections.abc import Iterator

import numpy as np

from jaxbayes._numerics.samples import thin
from jaxbayes._rules.axis_order import natural_order
from jaxbayes._rules.qmc.triangular_map import TriangularMap
from jaxbayes._rules.qmc.warp import Warp, gaussianising

FITTED_POINTS, TRIAL_COST = 2000, 2e6
"""The points of a trial fit, and its nanoseconds for each axis."""
LARGEST_DEVIATION = 3.0
"""In nats. A log weight counts for no more, as defensive components cover what lies beyond."""
CLEAR_GAIN = 0.9
"""A change must leave no more than this share of the variance."""

Layout = tuple[tuple[int, ...], tuple[Warp, ...]]  # an order, and warps


def selected(
    component: TriangularMap,
    points: np.ndarray,
    weights: np.ndarray,
    log_target: np.ndarray,
    budget: float,
) -> TriangularMap | None:
    """A better map to refit to weighted points (d, n), given the log density that they stand for.

    The search takes about ``budget`` nanoseconds.
    """
    weights, trials = weights / weights.sum(), budget / (len(points) * TRIAL_COST)
    if trials < len(points) + 3:  # too few to try each axis in the first place
        return None
    index, kept = thin(weights, FITTED_POINTS)
    few = points[:, index]

    def variance(layout: Layout) -> float:
        logs = log_target - component.rearranged(*layout).refitted(few, kept).log_density(points)
        logs = np.nan_to_num(logs - np.median(logs)).clip(-LARGEST_DEVIATION, LARGEST_DEVIATION)
        return weights @ (logs - weights @ logs) ** 2

    def changes() -> Iterator[Layout]:
        """Of the best layout so far, with those that tend to gain most coming first."""
        axes, first = component.axes, len(component.discrete)
        warps = gaussianising(few, kept, [j for j, x in enumerate(axes) if x.kind == "log"])
        yield natural_order(axes), ()
        for place in 2 * list(range(first, len(axes) - 1)):
            if place == first:
                yield best[0], warps
            head, tail = best[0][:place], best[0][place:]
            for axis in reversed(tail):
                yield (*head, axis, *(j for j in tail if j != axis)), best[1]
            for warp in warps if place == first else ():
                others = {x for x in best[1] if x.axis != warp.axis}
                yield best[0], tuple(sorted(others if warp in best[1] else {warp, *others}))

    best = start = tuple(component.order.tolist()), component.warps
    least, tried = variance(start), {start}
    for layout in changes():
        if len(tried) > trials:
            break
        if layout not in tried and (found := variance(layout)) < CLEAR_GAIN * least:
            best, least = layout, found
        tried.add(layout)
    return None if best == start else component.rearranged(*best)
