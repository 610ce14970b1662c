"""The contract between a model and a rule: a batch of log densities over free coordinates.

Points are arrays of shape ``(d, ...)``, coordinates first. A continuous coordinate ranges over the
whole real line, with the Jacobian of its support already in the density. An integer coordinate
holds the value itself, as a float.

A log density is never NaN or +inf. Where a constraint is broken it is ``OUTSIDE`` times the size of
the violation, so that a search outside a thin support still knows which way to go. Where nothing is
known, as after an overflow, it is -inf. Both mean zero density, and both are below ``LOG_ZERO``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

LOG_ZERO = -1e100
"""A log density below this stands for zero density."""
OUTSIDE = -1e200
VIOLATION_RANGE = (1e-90, 1e90)
"""A violation is clipped to this range, which keeps its multiple of OUTSIDE below LOG_ZERO."""
MAX_ROUNDING, ROUNDING_PENALTY = 0.2, 1e5
"""Where a bound on rounding passes MAX_ROUNDING, in nats, no answer is usable. The excess, times
ROUNDING_PENALTY, is taken off the log density. So it falls continuously, and rounding never makes a
mode."""
PYTHON_COST = 1e5
"""The `cost` of a density that calls a Python function at each point."""

Function = Callable[[np.ndarray], np.ndarray]
"""Maps points ``(d, ...)`` to float64 values ``(...)``, or to ``(k, ...)`` for k quantities."""
Family = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps points ``(d, b, n)`` to ``(b, n)``, taking row i through the function ``members[i]``."""


@dataclass(frozen=True)
class Axis:
    """One free coordinate."""

    name: str
    kind: Literal["linear", "log", "integer"]
    """"log" is any coordinate that meets a bound or infinity exponentially: a log or a logit."""
    low: float = -np.inf
    high: float = np.inf
    """Inclusive bounds of an integer axis. Bounds set by another parameter are constraints."""
    scalar: int | None = None
    """The row of ``values`` that is an increasing function of this coordinate alone, if any."""


class Density(Protocol):
    """``count`` problems over the same axes. One fit is a batch of one."""

    @property
    def axes(self) -> tuple[Axis, ...]: ...

    @property
    def count(self) -> int: ...

    @property
    def cost(self) -> float:
        """Roughly the nanoseconds that one evaluation takes, from the size of the computation."""

    def log_density(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        """Map points ``(d, b, n)`` to ``(b, n)``, where row i belongs to problem ``which[i]``.

        A batch of one ignores ``which``, and takes points of any shape ``(d, ...)``.
        """

    def values(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        """The scalar parameters in the model's own units, ``(scalars, ...)``."""

    def prior_box(self) -> tuple[np.ndarray, np.ndarray]:
        """A rough centre and width of the prior on each axis, both finite and ``(d, count)``."""

    def breakpoints(self, axis: int, problem: int = 0) -> np.ndarray:
        """Coordinates at which the density is known to jump or kink, whatever the others are."""

    def rounding(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        """An estimate of the rounding error of ``log_density`` at a few points, in nats."""

    def measured_rounding(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        """Like ``rounding`` but far slower, as it also sees cancellation within a formula."""

    def subsampled(self, cost: float) -> "Density":
        """An approximation for the search, of about this cost, from a weighted subset of rows."""


LIMITS = {"linear": 1e150, "log": 1e7, "integer": 1e12}
"""How far a coordinate may go: its square stays finite, and a factorial keeps some digits."""


def bounds(axes: Sequence[Axis]) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest coordinate that may be visited on each axis."""
    low = [max(axis.low, -LIMITS[axis.kind]) for axis in axes]
    high = [min(axis.high, LIMITS[axis.kind]) for axis in axes]
    return np.array(low, float), np.array(high, float)


def project(axes: Sequence[Axis], points: np.ndarray) -> np.ndarray:
    """Move ``points`` (d, ...) in place to the nearest that may be visited."""
    for row, axis in zip(points, axes):
        limit = LIMITS[axis.kind]
        np.fmin(np.fmax(row, max(axis.low, -limit), out=row), min(axis.high, limit), out=row)
        if axis.kind == "integer":
            np.rint(row, out=row)
    return points


def nothing(points: np.ndarray) -> np.ndarray:
    """No quantities at all, for when only the mass is wanted."""
    return np.empty((0, *points.shape[1:]))


def member_of(family: Family, member: int) -> Function:
    """One function of a family."""

    def function(points: np.ndarray) -> np.ndarray:
        flat = points.reshape(len(points), 1, -1)
        return family(flat, np.array([member])).reshape(points.shape[1:])

    return function


@dataclass(frozen=True, eq=False)
class Selection:
    """A `Function` of k quantities, any few of which cost no more than their own share."""

    evaluate: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Of the members, and then the points."""
    members: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.evaluate(self.members, points)


def rows_of(function: Function, rows: np.ndarray | int) -> Function:
    """Some of a function's k quantities, or one of them as a scalar."""
    if isinstance(function, Selection):
        few = Selection(function.evaluate, np.atleast_1d(function.members[rows]))
        return few if np.ndim(rows) else lambda points: few(points)[0]
    return lambda points: function(points)[rows]


def inside_only(event: Function, function: Function) -> Function:
    """The indicator of an event, and then k quantities that are zero outside it."""

    def columns(points: np.ndarray) -> np.ndarray:
        values = function(points)
        return np.where(
            event(points) > 0, np.concatenate([np.ones((1, *points.shape[1:])), values]), 0
        )

    return columns
