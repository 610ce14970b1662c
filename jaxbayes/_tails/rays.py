"""Rays from points of a posterior along its axes, to see where its density cannot be computed.

A ray is sampled at growing strides, for as long as its line could move the mass or a second moment.
It is suspect if it then meets a density of zero, or one that rounding has spoilt.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Density, project
from jaxbayes._numerics.samples import WeightedSample, logsumexp
from jaxbayes._search.modes import USABLE_ROUNDING
from jaxbayes._tails.divergence import LARGEST

_NEAR = np.concatenate([[0, 1 / 16, 1 / 4, 1 / 2], 1.6 ** np.arange(16)])
STRIDES = np.concatenate([_NEAR, 10.0 ** np.array([4, 5, 6, 8, 12, 20, 70])])
"""Distances in widths of the posterior. The near ones are close enough for the trapezoid rule."""
_ONE_WIDTH = int(np.argmax(STRIDES == 1))
MATTERS = 1e-3
"""The share of the aim that a stride must hold. A region past it may hold far more."""
DEEPEST = -700.0
"""The log share of a moment from which even a tail that rises to 1e150 cannot come to matter."""
FAR = {"log": 8.0, "linear": 1e3, "integer": 1e3}
"""How far a ray must go, in e-folds or in widths, before cancellation that the mode does not show
can cost 13 digits. Nearer points are spared the slow measurement of their rounding."""
ABRUPT = 100.0
"""Nats in one stride, which is three times what a Gaussian loses where it ceases to matter. A
posterior may owe its whole width to cancellation, which then ends it abruptly. Before such a fall,
FAR is therefore also counted in widths of the prior."""
RELATIVE_ROUNDING = 1e-9
"""A log density that has merely fallen very far keeps nine digits. One that cancels does not."""


class Rays(NamedTuple):
    """Half-lines along the axes. From `cast`, rays 2i and 2i + 1 make up a line."""

    problem: np.ndarray  # (r,)
    origin: np.ndarray  # (r, d)
    axis: np.ndarray  # (r,)
    step: np.ndarray  # (r,) one width, with the sign of the direction
    log_weight: np.ndarray  # (r,) the share of the posterior that the origin stands for

    @staticmethod
    def cast(
        problem: np.ndarray, origins: WeightedSample, widths: np.ndarray, axes: Sequence[int]
    ) -> "Rays":
        """Both ways along ``axes`` from n origins, whose ``widths`` are (n, d)."""
        row = np.repeat(np.arange(len(problem)), 2 * len(axes))
        axis = np.tile(np.repeat(axes, 2), len(problem))
        step = widths[row, axis] * np.resize([-1.0, 1.0], len(row))
        return Rays(problem[row], origins.points.T[row], axis, step, origins.log_weights[row])

    def take(self, index: np.ndarray | slice) -> "Rays":
        return Rays(*(field[index] for field in self))

    @property
    def start(self) -> np.ndarray:
        """The origin's coordinate on the ray's own axis."""
        return self.origin[np.arange(len(self.axis)), self.axis]

    def at(self, density: Density, t: np.ndarray) -> np.ndarray:
        """The points (d, r, n) at distances (n,) or (r, n)."""
        points = np.repeat(self.origin.T[:, :, None], t.shape[-1], axis=2)
        points[self.axis, np.arange(len(self.axis))] += self.step[:, None] * t
        return project(density.axes, points)

    def spoilt(self, density: Density, t: np.ndarray) -> np.ndarray:
        """Whether rounding spoils the density at these distances."""
        points = self.at(density, t)
        allowed = -RELATIVE_ROUNDING * density.log_density(points, self.problem)
        return density.measured_rounding(points, self.problem) > np.maximum(
            USABLE_ROUNDING, allowed
        )


class Profile(NamedTuple):
    """What the strides of some rays show."""

    log_line: np.ndarray  # (r,) the integral of the ray's line, in widths
    last: np.ndarray  # (r,) the last stride that matters, before any zero
    log_share: np.ndarray  # (r,) what that stride adds to the mass or to a second moment
    ends: np.ndarray  # (r,) whether the density is zero at the next stride
    far: np.ndarray  # (r,) whether the last stride is far enough out for cancellation

    def take(self, index: np.ndarray) -> "Profile":
        return Profile(*(field[index] for field in self))


def follow(density: Density, rays: Rays, aim: float, all_far: bool = False) -> Profile:
    """Follow rays while they could move the mass or a parameter's moment.

    ``all_far`` says that the density may be spoilt at any distance, as by a hidden overflow.
    """
    points, rows = rays.at(density, STRIDES), np.arange(len(rays.axis))
    logs, values = density.log_density(points, rays.problem), density.values(points, rays.problem)
    values = values[(values[..., -1] != values[..., 0]).any(axis=1)]  # those that any ray moves
    z = np.abs(values - values[..., :1])
    z = np.nan_to_num(z / z[..., _ONE_WIDTH, None]).max(axis=0, initial=1)
    terms = logs[:, : len(_NEAR)] + np.log(np.gradient(_NEAR))
    log_line = np.repeat(logsumexp(terms.reshape(len(terms) // 2, -1), axis=1), 2)
    shares = logs + np.log(STRIDES + 1) + 2 * np.log(np.minimum(z, LARGEST))
    shares += (rays.log_weight - log_line)[:, None]

    distance = np.abs(points[rays.axis, rows] - rays.start[:, None])
    matters = shares > np.log(MATTERS * aim)
    matters[:, 1:] |= (np.diff(shares) > 0) & (shares[:, 1:] > DEEPEST) & (np.diff(distance) > 0)
    matters &= np.logical_and.accumulate(logs > LOG_ZERO, axis=1)
    last = np.minimum((matters * np.arange(len(STRIDES))).max(axis=1), len(STRIDES) - 2)
    kinds = [axis.kind for axis in density.axes]
    abrupt = logs[rows, last + 1] < logs[rows, last] - ABRUPT
    prior_width = np.where(abrupt, density.prior_box()[1][rays.axis, rays.problem], np.inf)
    unit = np.where(
        np.equal(kinds, "log")[rays.axis], 1, np.minimum(np.abs(rays.step), prior_width)
    )
    far = distance[rows, last] > unit * np.array([FAR[kind] for kind in kinds])[rays.axis]
    ends = matters[rows, last] & (logs[rows, last + 1] < LOG_ZERO)
    return Profile(log_line, last, shares[rows, last], ends, far | all_far)


def suspects(density: Density, rays: Rays, aim: float, all_far: bool = False) -> np.ndarray:
    """Which rays end in a zero, or are spoilt by rounding, while they still matter."""
    profile = follow(density, rays, aim, all_far)
    suspect, far = profile.ends.copy(), np.flatnonzero(profile.far & ~profile.ends)
    if len(far):
        t = STRIDES[profile.last[far, None] + [0, 1]]
        suspect[far] = rays.take(far).spoilt(density, t).any(axis=1)
    return suspect
