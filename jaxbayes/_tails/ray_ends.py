"""How a density ends, on rays from a point of the bulk out to the end of the floats.

A rule stops where the density is negligible, so it cannot see a plateau far below the mode, or an
integrand that rises again past a deep dip. A ray starts beside the mode, at a point that is in no
way special. It then stands for a tube of rays around it, and an integral that diverges along it
diverges as a whole (Tonelli's theorem). Only the last points that can be trusted are judged.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Axis, Density
from jaxbayes._tails.divergence import OVERFLOW_LIMITS
from jaxbayes._tails.failures import is_constrained

DISTANCES = np.concatenate([1.25 ** np.arange(6, 26), 10.0 ** np.r_[3, 4, 6, 8, 10, 12, 20:80:8]])
"""Of the points of a ray: close together on the scale of a logarithm, and then out to overflow."""
FEW_DISTANCES = np.array([[9.0, 15, 22, 40, 90, 180], [20, 100, 1e4, 1e8, 1e12, 1e40]])
"""Those that show whether a ray needs a close look: in e-folds, and along linear axes alone."""
SETTLED = 0.1
"""A ray needs that if it somewhere falls by fewer nats than this in an e-fold."""
POWER_LAW = 1e8
"""A density that falls by fewer nats than this in an e-fold, far out, may fall like a power."""
LONGEST_DIAGONAL = 1e12
"""Further out, rounding would lose a diagonal's place beside the mode."""
SPREAD_POWERS = 1, 2, -2
"""A positive parameter may be an sd, a variance or a precision: these powers of a spread."""
EVERY_DIAGONAL = 3
"""With more axes than this, diagonals move only two of them at once."""
TRUSTED, RELATIVE = 1e-3, 1e-9
"""A ray ends where its rounding passes TRUSTED, in nats, plus RELATIVE times its fall."""
LEVEL = 3e-3
"""Nats within which a ray's last steps are level. A plateau may still be settling by this much."""
ROUNDING_BOUND = 8.0
"""The most that rounding can do to a difference, as a multiple of its estimate."""
STEADY = 0.9
"""A fall whose slope keeps this share from one step to the next is no approach to a plateau."""
LAST_STEP_POINTS, CLIFF = 24, 1.0
"""The step that ends a ray is searched at so many points for a fall of so many nats."""


class Directions(NamedTuple):
    """r ways to leave a point x. At a distance t, each coordinate is at x + t step.

    But one that ``grows`` is at x + (exp(t) - 1) step, and one that ``shrinks`` is at x exp(-t).
    """

    step: np.ndarray  # (d, r)
    grows: np.ndarray  # (d, r)
    shrinks: np.ndarray  # (d, r)
    linear: np.ndarray  # (r,) whether no log axis moves, so that t is not a number of e-folds
    longest: np.ndarray  # (r,) the distance at which the floats end

    def take(self, index: np.ndarray | slice | list[int]) -> "Directions":
        return Directions(*(field[..., index] for field in self))

    def points(self, origin: np.ndarray, t: np.ndarray) -> np.ndarray:
        """The points (d, ..., r, n) at distances (r, n) from origins (d, ...)."""
        shape, origin = (len(origin), *[1] * (origin.ndim - 1), -1, 1), origin[..., None, None]
        step, grows, shrinks = (field.reshape(shape) for field in self[:3])
        if not (grows.any() or shrinks.any()):
            return origin + step * t
        moved = origin + step * np.where(grows, np.expm1(t), t)
        return np.where(shrinks, origin * np.exp(-t), moved)

    def e_folds(self, t: np.ndarray) -> np.ndarray:
        return np.where(self.linear[:, None], np.log(t), t)

    def log_volume(self, t: np.ndarray) -> np.ndarray:
        """That of the tubes for each e-fold, at distances (r, n)."""
        power = self.linear + self.grows.sum(axis=0) - self.shrinks.sum(axis=0)
        return power[:, None] * self.e_folds(t)


Scaled = tuple[tuple[int, tuple[int, ...]], ...]
"""Log axes, each with the linear axes whose spread it may set."""


@lru_cache(maxsize=64)
def directions(
    axes: tuple[Axis, ...], diagonal: tuple[int, ...] = (), scaled: Scaled = (), cones: bool = False
) -> Directions:
    """Both ways along each axis that has no bound, and along the diagonals of some.

    A spread that is ``scaled`` also falls to zero together with its axes, down a funnel. With
    ``cones``, each linear axis also grows with each log axis, as a location does with its scale.
    """
    ways = [
        [sign for sign, end in ((-1, axis.low), (1, axis.high)) if np.isinf(end)] for axis in axes
    ]
    logs = np.array([axis.kind == "log" for axis in axes], bool)
    sizes = range(2, len(diagonal) + 1 if len(diagonal) <= EVERY_DIAGONAL else 3)
    groups: list[tuple[int, ...]] = [(i,) for i in range(len(axes))]
    groups += [group for size in sizes for group in combinations(diagonal, size)]
    rays: list[tuple[Mapping[int, int], Sequence[int], Sequence[int]]] = [
        (dict(zip(group, signs)), (), ())
        for group in groups
        for signs in product(*(ways[i] for i in group))
    ]
    linear = [i for i, axis in enumerate(axes) if axis.kind == "linear"]
    for spread, others in scaled:
        if logs[spread] and (narrowing := [i for i in others if i in linear]):
            rays.append(({spread: -1}, (), narrowing))
    spreads = np.flatnonzero(logs & cones).tolist()
    for spread, power, i, sign in product(spreads, SPREAD_POWERS, linear, (-1, 1)):
        rays.append(({spread: power, i: sign}, [i], ()))
    step, (grows, shrinks) = np.zeros((len(axes), len(rays))), np.zeros((2, len(axes), len(rays)))
    for ray, (signs, growing, shrinking) in enumerate(rays):
        step[list(signs), ray] = list(signs.values())
        grows[list(growing), ray], shrinks[list(shrinking), ray] = 1, 1
    limits = np.array([OVERFLOW_LIMITS[axis.kind] for axis in axes])[:, None]
    limits = np.where(grows, np.log(limits), np.where(step, limits / np.abs(step).clip(1), np.inf))
    longest = limits.min(axis=0, initial=np.inf)
    longest = np.where(np.abs(step).sum(axis=0) > 1, longest.clip(0, LONGEST_DIAGONAL), longest)
    return Directions(step, grows > 0, shrinks > 0, ~step[logs].any(axis=0), longest)


def at(density: Density, ways: Directions, origin: np.ndarray, t: np.ndarray) -> np.ndarray:
    """`Directions.points`, with whole numbers on the integer axes."""
    points = ways.points(origin, t)
    for row, axis in zip(points, density.axes):
        if axis.kind == "integer":
            np.clip(np.rint(row), axis.low, axis.high, out=row)
    return points


def few_distances(ways: Directions) -> np.ndarray:
    return np.minimum(FEW_DISTANCES[ways.linear.astype(int)], ways.longest[:, None])


def may_diverge(ways: Directions, t: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Which rays (..., r) need a close look, given log values (..., r, n) at `few_distances`."""
    fall, e_folds = -np.diff(logs + ways.log_volume(t)), np.diff(ways.e_folds(t))
    return ((fall < SETTLED * e_folds) & (logs[..., 1:] > LOG_ZERO)).any(axis=-1)


def may_be_power_law(ways: Directions, t: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Which rays (..., r) may end so, given log densities (..., r, n) out to `few_distances`."""
    return logs[..., -1] - logs[..., 0] > -POWER_LAW * ways.e_folds(t)[:, -1]


class End(NamedTuple):
    """The last three points of a ray that can be trusted, and then any within its next step."""

    way: Directions
    distances: np.ndarray
    points: np.ndarray
    logs: np.ndarray
    noise: float
    """What rounding can do to a difference of the logs."""

    def times(self, log_factor: np.ndarray) -> "End":
        """That of the density times a function, given its log at the points."""
        return self._replace(logs=self.logs + log_factor)

    @property
    def moves(self) -> list[tuple[int, int]]:
        """The (axis, sign) of each coordinate that leaves."""
        return [(i, int(np.sign(s))) for i, s in enumerate(self.way.step[:, 0].tolist()) if s]

    @property
    def log_masses(self) -> np.ndarray:
        """For each e-fold of the distance."""
        return self.logs + self.way.log_volume(self.distances[None])[0]

    @property
    def rises(self) -> bool:
        """Whether the density itself does, measurably."""
        return bool((np.diff(self.logs[:3]) > LEVEL + self.noise).any())

    @property
    def persists(self) -> bool:
        """Whether the mass is level or rising, right up to where the ray ends."""
        masses = self.log_masses
        level = (np.diff(masses[:3]) > -LEVEL - self.noise).all()
        return bool(level and not (masses[3:] < masses[2] - CLIFF).any())

    @property
    def log_remainder(self) -> float:
        """The mass beyond, if it falls measurably and no more slowly as it goes on, or else inf.

        It may fall as a power of the distance or, on a linear axis, exponentially.
        """
        forms = [(self.log_masses, self.way.e_folds(self.distances[None])[0])]
        for logs, x in forms + [(self.logs, self.distances)] * int(self.way.linear[0]):
            slopes = (steps := np.diff(logs[:3])) / np.diff(x[:3])
            if (steps < -self.noise).all() and slopes[1] < STEADY * slopes[0]:
                return float(logs[2] - np.log(-slopes[1]))
        return np.inf

    @property
    def decays(self) -> bool:
        return self.log_remainder < np.inf


def end_of(density: Density, way: Directions, origin: np.ndarray) -> End | None:
    """How one ray ends. There is nothing to judge if a constraint ends it, or it ends at once."""

    def trusted(t: np.ndarray, first: float | None = None) -> tuple[np.ndarray, ...]:
        points = at(density, way, origin, t[None])[:, 0]
        logs = density.log_density(points)
        rounding = np.nan_to_num(density.measured_rounding(points), nan=np.inf)
        allowed = TRUSTED + RELATIVE * np.abs(logs - (logs[0] if first is None else first))
        return points, logs, rounding, (logs > LOG_ZERO) & (rounding < allowed)

    t = DISTANCES[way.longest[0] >= DISTANCES]
    points, logs, rounding, sound = trusted(t)
    count = int(np.logical_and.accumulate(sound).sum())
    if count < 3 or is_constrained(logs[count : count + 1]).any():
        return None
    last = slice(count - 3, count)
    noise = ROUNDING_BOUND * rounding[count - 1] + RELATIVE * abs(logs[count - 1])
    parts = [(t[last], points[:, last], logs[last])]
    if count < len(t):
        within = np.geomspace(t[count - 1], t[count], LAST_STEP_POINTS)
        more, more_logs, _, sound = trusted(within, logs[0])
        sound = np.logical_and.accumulate(sound)
        parts.append((within[sound], more[:, sound], more_logs[sound]))
    distances, points, logs = (np.concatenate(field, axis=-1) for field in zip(*parts))
    return End(way, distances, points, logs, float(noise))
