"""Find the modes of a density times a steep function, where the density alone has next to no mass.

The square of an EC50 has one on the faint plateau where a compound is inactive, and that may hold
nearly all of its mean. No line through the bulk meets it, since the noise is then larger too. So
the prior is scanned once, and Newton's method climbs from where the product is highest.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxbayes._core.density import Density, Function, rows_of
from jaxbayes._core.views import Reweighted
from jaxbayes._search.cross_entropy import cross_entropy
from jaxbayes._search.modes import MOST_MODES, USABLE_ROUNDING, Modes, distinct, join
from jaxbayes._search.newton import around, newton
from jaxbayes._search.scan import FIRST_STEP, Scan, scan

AFFORDABLE = 3e4
"""The most nanoseconds for a point at which the scan is made."""
SCAN, STARTS = 1024, 3
"""Points for each axis, and the highest of them from which to climb."""
TYPICAL = 64
"""The nodes that show the typical size of a function."""
STEEP = 14.0
"""Nats above its typical size at which a function makes up for a mode that a search dropped."""
BAND = 10.0
"""Nats of a function's size, by which the points of the scan are grouped."""
REACH, REACH_PER_AXIS = 30.0, 10.0
"""Nats by which the product at the best point of the scan may lie below the posterior's peak, and
yet lead to a mode that matters. The scan is sparser with each axis."""
MATTERS = 0.03
"""Of the aim: the share of a mean from which a mode counts."""
SOFT = 4.0
"""The typical sizes at which a tilt sets in, so that it leaves the bulk as smooth as it was."""
MOST_SUSPECTS = 8
"""The functions of one call that are each climbed."""
MOST_GAIN = 230.0
"""Nats. A tilt is level from here on, short of where a function overflows."""
EXTENT = 3.0
"""The sds around a mode that is not smooth, within which the tilt must not have levelled off."""


def log_tilt(function: Function, size: float) -> Function:
    """Of one function (1, ...): about the log of its size where that is far above the typical."""
    return lambda x: np.fmin(np.log(np.hypot(1, function(x)[0] / (SOFT * size))), MOST_GAIN)


def tilted_modes(density: Density, tilt: Function, starts: Modes) -> Modes | None:
    """The modes of the density under a tilt, or None if it rises or stays level for ever.

    One on a jump or a kink of the function counts if the product falls away on all sides.
    """
    found = newton(tilted := Reweighted(density, tilt), starts)
    bounded = tilt(found.point.T) < MOST_GAIN
    if not bounded[best := found.log_density.argmax()]:
        return None
    smooth, rough = found.take(bounded & found.smooth), found.take(bounded & ~found.smooth)
    if not len(rough.problem):
        return smooth
    # Newton's stencil has shrunk at the jump, and no longer shows the shape.
    wide = starts.cov_sqrt[0 * rough.problem]
    rough = cross_entropy(tilted, Modes.starts(rough.problem, rough.point, wide))
    ends = around(density, rough.point, EXTENT * np.dstack([-rough.cov_sqrt, rough.cov_sqrt]))
    enclosed = np.all(tilt(ends) < MOST_GAIN, axis=1)
    if not (found.smooth[best] or enclosed[rough.log_density.argmax()]):
        return None
    return distinct(join([rough.take(enclosed), smooth]), MOST_MODES)


def margin(aim: float) -> float:
    """The nats of mass below the heaviest mode of a tilted density down to which others count."""
    return float(-np.log(MATTERS * aim / SOFT))


@dataclass(frozen=True, eq=False)
class IntegrandModes:
    density: Density
    log_peak: float
    log_mass: float
    """That of the posterior, in the units of `Modes.log_mass`."""

    @property
    def _reach(self) -> float:
        return REACH + REACH_PER_AXIS * len(self.density.axes)

    @cached_property
    def _scanned(self) -> Scan:
        points, logs = scan(self.density, np.zeros(1, int), SCAN)
        visible = logs[0] - self.log_peak > -self._reach - MOST_GAIN
        visible[logs[0].argmax()] = True
        sound = self.density.rounding(points[:, 0, visible]) < USABLE_ROUNDING
        if sound.any():  # a point that rounding alone has raised would outrank every true mode
            visible[visible] = sound
        return Scan(points[:, 0, visible], logs[0, visible] - self.log_peak)

    def _heights(self, function: Function, sizes: np.ndarray) -> np.ndarray:
        """The log products (k, n) of k functions on the scan, or -inf where they hide nothing."""
        points, logs = self._scanned
        gain = np.log(np.abs(function(points)) / sizes[:, None])
        steep = (gain > STEEP) & (gain < MOST_GAIN) & (logs + gain > -self._reach)
        return np.where(steep, logs + gain, -np.inf)

    def _suspects(self, function: Function, sizes: np.ndarray) -> np.ndarray:
        """Which of k functions, of these mean sizes in the bulk, may draw on a remote mode."""
        if self.density.cost > AFFORDABLE:
            return np.zeros(len(sizes), bool)
        return self._heights(function, sizes).max(axis=1) > -np.inf

    def climbed(self, function: Function, size: float, *others: Modes) -> Modes | None:
        """The modes of the density under the tilt of one function, from the scan and from other
        starts. None says that it may rise for ever."""
        heights, tilt = self._heights(function, np.array([size]))[0], log_tilt(function, size)
        order = np.argsort(-heights)[: np.isfinite(heights).sum()]
        # The highest may all lead back to the bulk, so each band of gain gives a start too.
        bands = (heights[order] - self._scanned.log_density[order]) // BAND
        leaders = np.sort(np.unique(bands, return_index=True)[1])
        best = np.union1d(order[:STARTS], order[leaders[: STARTS + 1]])
        steps = np.tile(FIRST_STEP * np.diag(self.density.prior_box()[1][:, 0]), (len(best), 1, 1))
        starts = Modes.starts(0 * best, self._scanned.points[:, best].T, steps)
        return tilted_modes(self.density, tilt, join([starts, *others]))

    def remote(self, function: Function, sizes: np.ndarray, aim: float) -> dict[int, Modes]:
        """For those of k functions that have any, the modes beyond the bulk that matter."""
        suspects = np.flatnonzero(self._suspects(function, sizes))[:MOST_SUSPECTS].tolist()
        found = {k: self._remote(rows_of(function, np.array([k])), sizes[k], aim) for k in suspects}
        return {k: modes for k, modes in found.items() if modes}

    def _remote(self, function: Function, size: float, aim: float) -> Modes | None:
        if (found := self.climbed(function, size)) is None:
            return None
        beyond = log_tilt(function, size)(found.point.T) > STEEP
        found = found.take(beyond & (found.log_mass() > self.log_mass - margin(aim)))
        return found if len(found.problem) else None
