"""The joint posterior of a fit, as the nodes of the hyperparameters and the conditional given each.

A function takes points on all the axes of the joint density. Here it is evaluated from the
hyperparameters and only those latent variables that it uses. The others stay at typical values.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxbayes._core.density import Density, Function
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._latent.conditional import Conditional, Location
from jaxbayes._latent.density import MarginalDensity
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._numerics.samples import resample
from jaxbayes._solution.quantity import Quantity

NO_VARIABLES = np.zeros(0, int)
PROBE_WIDTHS = np.geomspace(0.1, 40, 64)
"""How widely each probe is scattered, in conditional sds: from where all the variables are typical
at once, out to where a Gaussian underflows, since a variable may matter only inside a rare event of
another. An integer counts as at least one wide."""
TRUE_PROBES = 8
"""Further probes, which are draws of coupled effects."""
PROBE_TEMPERING = 1 / 4
"""The probes' hyperparameters are chosen by this power of their weights, to reach the tails."""
ELEMENTS_AT_ONCE = 1 << 21
SHIFTS = np.array([[0, 0, 0, 0], [1, 2, 3, 1], [2, 3, 1, 3], [3, 1, 2, 2]]) / 4
"""Of whole grids, in steps along each axis. Wherever a jump lies, they do not all agree on it."""
LEFT_OUT_OF_SHIFTED = 1e-2
"""Of the aim."""
SCATTERED_POWER, LATENT_POWERS, SCATTERED_WORK = 16, (10, 13), 2e8
"""The powers of two of a set of scattered hyperparameters: alone, and where each takes an integral.
Then the nanoseconds for those."""


@dataclass(frozen=True, eq=False)
class JointPosterior:
    density: Density
    """That of all the parameters. Only its axes are used."""
    factorisation: Factorisation
    marginal: MarginalDensity
    nodes: OuterNodes
    coarse: OuterNodes
    """Other nodes. The difference that they make to an answer estimates its error."""
    aim: float
    recent_samples: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def conditional(self) -> Conditional:
        return self.marginal.conditional

    @cached_property
    def shifted(self) -> list[OuterNodes]:
        return [self.nodes.shifted(x, LEFT_OUT_OF_SHIFTED * self.aim) for x in SHIFTS[1:]]

    def scattered(self, variables: np.ndarray, seed: int) -> OuterNodes:
        """As many points between the nodes as a function of these latent variables can afford."""
        power = SCATTERED_POWER
        if len(variables):
            share = len(variables) / len(self.variables) if self.conditional.independent else 1
            work = share * self.marginal.cost
            power = int(np.clip(np.log2(SCATTERED_WORK / work), *LATENT_POWERS))
        return self.nodes.scattered(power, seed)

    @cached_property
    def variables(self) -> np.ndarray:
        return np.arange(len(self.factorisation.effect_axes))

    @cached_property
    def is_integer(self) -> np.ndarray:
        """For each latent variable."""
        unique = np.array([axis.kind == "integer" for axis in self.conditional.axes])
        return unique[self.conditional.unique_index]

    @cached_property
    def typical(self) -> Location:
        """Of each latent variable, at the peak."""
        assert self.marginal.peak is not None
        centre, width = self.conditional.locate(self.marginal.peak, self.variables)
        return Location(centre[:, 0], width[:, 0])

    def evaluate(
        self, function: Function, theta: np.ndarray, variables: np.ndarray, coordinates: np.ndarray
    ) -> np.ndarray:
        """Values (..., p, n) at hyperparameters (d, p, 1 or n) and some coordinates (v, p, n)."""
        shared, latent = self.factorisation.shared_axes, self.factorisation.effect_axes
        p, n = np.broadcast_shapes(theta.shape[1:], coordinates.shape[1:])
        step = min(p, max(1, ELEMENTS_AT_ONCE // (n * len(self.density.axes))))
        points, parts = np.empty((len(self.density.axes), step, n)), []
        points[latent] = self.typical.centre[:, None, None]
        for start in range(0, p, step):
            chunk, size = slice(start, start + step), min(step, p - start)
            points[shared, :size] = theta[:, chunk]
            points[latent[variables], :size] = coordinates[:, chunk]
            parts.append(np.array(function(points[:, :size])))
        return np.concatenate(parts, axis=-2)

    def on_axes(self, function: Function, variables: np.ndarray = NO_VARIABLES) -> Function:
        """The same function, of points that hold only the hyperparameters and then these."""
        d = len(self.marginal.axes)

        def reduced(points: np.ndarray) -> np.ndarray:
            flat = points.reshape(len(points), int(np.prod(points.shape[1:])), 1)
            values = self.evaluate(function, flat[:d], variables, flat[d:])
            return values.reshape(*values.shape[:-2], *points.shape[1:])

        return reduced

    def sample(self, theta: np.ndarray, point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Joint points, with a draw of the latent variables at each of ``theta[:, point]``."""
        uniforms = rng.random((len(self.variables), len(point)))
        coordinates = self.conditional.sample(theta, point, self.variables, uniforms)
        return joint_points(self.factorisation, theta[:, point], coordinates)

    @cached_property
    def _probes(self) -> np.ndarray:
        rng, (centre, width) = np.random.default_rng(0), self.typical
        chosen = resample(PROBE_TEMPERING * self.nodes.log_weights, len(PROBE_WIDTHS))
        scatter = np.outer(np.maximum(width, self.is_integer), PROBE_WIDTHS)
        x = centre[:, None] + scatter * rng.standard_normal(scatter.shape)
        ranges = np.array([(axis.low, axis.high) for axis in self.conditional.axes])
        low, high = ranges[self.conditional.unique_index].T[:, :, None]
        x = np.where(self.is_integer[:, None], np.rint(x).clip(low, high), x)
        probes = joint_points(self.factorisation, self.nodes.points[:, rng.permutation(chosen)], x)
        if self.conditional.independent:
            return probes
        # Collinear effects that move separately are so far off that a function may be level there.
        heaviest = self.nodes.points[:, [self.nodes.log_weights.argmax()]]
        drawn = self.sample(heaviest, np.zeros(TRUE_PROBES, int), rng)
        return np.hstack([probes, drawn])

    def quantity(self, function: Function) -> Quantity:
        """With probes that are few enough for thousands of axes."""
        return Quantity(function, self.density, lambda: self._probes)

    def used(self, function: Function) -> np.ndarray:
        """The latent variables that any of its values depend on."""
        return self.quantity(function).used_among(self.factorisation.effect_axes)

    def uses_hyperparameters(self, function: Function) -> bool:
        return bool(len(self.quantity(function).used_among(self.factorisation.shared_axes)))


def joint_points(
    factorisation: Factorisation, theta: np.ndarray, coordinates: np.ndarray
) -> np.ndarray:
    """Points on the axes of the joint density, from theta (d, n) and all the latent variables."""
    points = np.empty((len(theta) + len(coordinates), coordinates.shape[1]))
    points[factorisation.shared_axes], points[factorisation.effect_axes] = theta, coordinates
    return points


def scalar_rows(factorisation: Factorisation, unique_index: np.ndarray) -> np.ndarray:
    """For each scalar of the joint density, its row among the hyperparameters and then the unique
    latent variables."""
    shared = len(factorisation.shared_scalars)
    rows = np.append(np.arange(shared), shared + unique_index)
    return rows[np.argsort(np.append(factorisation.shared_scalars, factorisation.effect_scalars))]
