"""The first panels of a line, from where the peaks expect its mass to be.

This is only a head start. A line that was guided badly still finds its own mass by refinement.
"""

from collections.abc import Sequence

import numpy as np

from jaxbayes.density import Axis
from jaxbayes.grid.panels import NODES, Panels, split
from jaxbayes.grid.peaks import bounds, triangular
from jaxbayes.grid.search import Found

MARKS = np.array([-8.5, -2.2, 2.2, 8.5])
"""Panel boundaries around a peak, in sds. Three panels resolve a Gaussian to eight digits."""
ENUMERATED = 600
"""An integer axis with no more values than this is summed in full."""
NEARBY = 12.0
"""How many sds a peak may lie from a line and still guide it."""


class Guide:
    """The conditional Gaussians of the peaks of a problem, in one order of nesting."""

    def __init__(self, axes: Sequence[Axis], found: Found, order: Sequence[int]) -> None:
        peaks = found.peaks
        self.soft = ~peaks.smooth if (~peaks.smooth).sum() > 2 else np.zeros_like(peaks.smooth)
        # Every line passes all the peaks, so that it sees each branch of a ridge that folds back.
        passed = peaks.point if len(peaks.point) > 1 else peaks.point[:0]
        low, high = found.reach[0]
        low = np.minimum(low, passed.min(axis=0, initial=np.inf))
        self.reach = np.array([low, np.maximum(high, passed.max(axis=0, initial=-np.inf))])[
            :, order
        ]
        self.axes = [axes[each] for each in order]
        self.mean = peaks.point[:, order]
        self.lower = triangular(peaks.frame[:, order])

    def panels(self, outer: np.ndarray) -> Panels:
        """Panels for the lines at ``outer`` coordinates (level, lines)."""
        level, count = outer.shape
        axis = self.axes[level]
        (low,), (high,) = bounds([axis])
        if axis.kind == "integer" and high - low < ENUMERATED:
            whole = Panels(np.arange(count), *np.tile([[low], [high + 1], [0], [1], [0]], count))
            return split(axis, whole, np.tile(np.arange(low, high + 1, NODES), (count, 1)))
        mean, sd = self._conditionals(outer)
        return _between_marks(axis, np.clip(mean, low, high), sd, self.reach[:, level])

    def _conditionals(self, outer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Means and sds (lines, peaks). The mean is NaN where the peak is too far off to guide."""
        level, count = outer.shape
        z = np.empty((level, count, len(self.mean)))
        for k in range(level):
            shift = np.einsum("jlp,pj->lp", z[:k], self.lower[:, k, :k])
            z[k] = (outer[k, :, None] - self.mean[:, k] - shift) / self.lower[:, k, k]
        z = np.nan_to_num(z).clip(-1e150, 1e150)
        distance = np.abs(z).max(axis=0, initial=0)
        widening = np.maximum(1, distance / 6)
        if self.axes[level].kind == "log":  # a straight ridge does not carry a log far
            z, widening = z.clip(-NEARBY, NEARBY), np.minimum(widening, 4)
        mean = self.mean[:, level] + np.einsum("jlp,pj->lp", z, self.lower[:, level, :level])
        sd = np.clip(self.lower[:, level, level] * widening, 1e-14 * np.abs(mean) + 1e-150, 1e148)
        near = distance <= np.maximum(distance.min(axis=1, keepdims=True), NEARBY)
        if self.soft.any():
            # Rough peaks are mostly points on one ridge. The nearest on each branch is enough.
            rows, left = np.arange(count), self.soft & (near | (level == 0))
            apart = np.ptp(self.mean[:, level]) / 4 if level else 0
            near &= ~self.soft
            for _ in range(3 if level else len(self.soft)):
                pick = np.where(left, distance, np.inf).argmin(axis=1)
                near[rows, pick] |= left[rows, pick]
                gap = np.abs(mean - mean[rows, pick, None])
                left &= gap > np.maximum(apart, 3 * np.minimum(sd, sd[rows, pick, None]))
                left[rows, pick] = False
        keep = np.argsort(~near, axis=1, kind="stable")[:, : near.sum(axis=1).max()]
        mean = np.where(near, mean, np.nan)
        return np.take_along_axis(mean, keep, axis=1), np.take_along_axis(sd, keep, axis=1)


def _between_marks(axis: Axis, mean: np.ndarray, sd: np.ndarray, reach: np.ndarray) -> Panels:
    """Merge the marks of each line's peaks, and map each panel around the peak that suits it."""
    (low,), (high,) = bounds([axis])
    count = len(mean)
    if axis.kind == "integer":
        sd, high = np.maximum(sd, NODES / 4.4), high + 1
    marks = (mean[:, :, None] + sd[:, :, None] * MARKS).reshape(count, -1).clip(low, high)
    if mean.shape[1] > 1:
        order = np.argsort(marks, axis=1)
        marks = np.take_along_axis(marks, order, axis=1)
        room = 4 * np.take_along_axis(np.repeat(sd, len(MARKS), axis=1), order, axis=1)
        last = marks[:, 0]
        for column in range(1, marks.shape[1]):
            keep = marks[:, column] - last >= room[:, column]
            keep |= (marks[:, column] == high) & (last < high)
            marks[:, column] = last = np.where(keep, marks[:, column], last)
    # One more panel on either side, where needed, takes a line well past all that it must reach.
    first, last = marks[:, :1], marks[:, -1:]
    below, above = (np.maximum(gap, 0) for gap in (first - reach[0], reach[1] - last))
    marks = np.hstack([first - 1.5 * below, marks, last + 1.5 * above]).clip(low, high)
    if axis.kind == "integer":
        start = np.floor(marks[:, :1])
        marks = np.minimum(start + NODES * np.ceil((marks - marks[:, :1]) / NODES), high)
    line, piece = np.nonzero(marks[:, 1:] > marks[:, :-1])
    left, right = marks[line, piece], marks[line, piece + 1]
    middle = (left + right)[:, None] / 2
    peak = np.nan_to_num(np.hypot(middle - mean[line], 2 * sd[line]), nan=np.inf).argmin(axis=1)
    side = np.zeros(len(line))
    side[(right == marks[line, -1]) & (right <= axis.high)] = 1
    side[(left == marks[line, 0]) & (left > axis.low)] = -1
    return Panels(line, left, right, mean[line, peak], 2 * sd[line, peak], side)
