"""Nodes for a function of some latent variables: a mixture over the nodes of the hyperparameters.

    E[f] = sum over outer nodes k of w_k E[f | theta_k]

The inner mean is taken along the marginal of one variable, or over the product of the marginals of
two independent ones. Any other function gets a scrambled Sobol sequence, which the conditional's
sampler carries to the variables (randomised quasi-Monte Carlo).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbayes._core.density import Function
from jaxbayes._latent.conditional import NodeTable, Segments
from jaxbayes._latent.joint import ELEMENTS_AT_ONCE, JointPosterior
from jaxbayes._latent.kinks import has_kink
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._numerics.arrays import ragged
from jaxbayes._numerics.qmc import wide_sobol
from jaxbayes._numerics.samples import thin
from jaxbayes._univariate.cells import CubicCells, line_cells

MARGINALS_SHARE, TIGHTEST_SHARE, LOOSEST = 1 / 10, 1 / 30, 1e-2
"""The marginals at all the nodes share the first part of the aim, by the inverse of their weights.
None is held to less than the second part, or to more than the third as an error."""
LEFT_OUT_OF_CDF = 1e-3
"""Of the aim: what the outer nodes that a CDF leaves out may hold between them."""
MOST_LINES = 1 << 16
"""Along one variable, at the nodes of another. Beyond this the lighter ones are thinned."""
SOBOL_POINTS, SOBOL_ELEMENTS = (1 << 10, 1 << 17), 1 << 24
"""The range of the points for a function of many variables, and the most coordinates in all."""
COUPLED_SAVING = 2
"""Coupled variables get so many times fewer, as each takes a solve."""
KEPT_SAMPLES, KEPT_ELEMENTS = 4, 1 << 21
"""Of those, for the next function of the same variables, and the coordinates of each."""
POINTS_A_NODE = 8
"""Sobol points for each outer node that is kept, on average."""
SOBOL_ERROR = 0.6
"""The least error of a CDF from them, times the root of their effective number. It is about that of
independent draws, since the one other scramble that checks it may agree by luck."""
CUBIC_ERROR, MOST_REFINEMENT = 2e-5, 8
"""The error of the cubics between a marginal's own nodes, which falls with the fourth power of
their width, and the most that they are refined for it."""
SCATTERED_AIM = 1e-4
"""From this aim on, scattered points serve a function with a kink sooner than smoothed grids do."""
OUTER_REFINEMENT = 3
"""Cells to a step of the outer grid, which is coarser than the grid of a marginal."""


class MixtureNodes(NamedTuple):
    """A function along p lines of m nodes."""

    values: np.ndarray  # (..., p, m)
    weights: np.ndarray  # (p, m)
    density: np.ndarray  # (p, m) with respect to the fraction
    fractions: np.ndarray | None  # (m,), or None where the nodes are atoms


class Sketch(NamedTuple):
    """A scalar's rough conditional moments at each outer node."""

    mean: np.ndarray
    sd: np.ndarray
    leading: int
    """The position among the variables of the one that moves it most."""


def marginals(
    joint: JointPosterior,
    nodes: OuterNodes,
    variables: np.ndarray,
    aim: float,
    *,
    refinement: int = 1,
    moments: bool = True,
) -> list[Segments]:
    """`Conditional.marginals` at some outer nodes, good enough for a mixture to meet the aim."""
    tolerance = (MARGINALS_SHARE * aim / (nodes.weights * len(nodes))).clip(
        TIGHTEST_SHARE * aim, LOOSEST
    )
    return joint.conditional.marginals(
        nodes.points, variables, tolerance, refinement=refinement, moments=moments
    )


def sobol_nodes(
    joint: JointPosterior, outer: OuterNodes, variables: np.ndarray, size: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The hyperparameters, coordinates and weights of about so many points.

    Each outer node takes a stretch of the sequence in proportion to its weight.
    """
    key = outer.points.tobytes(), outer.log_weights.tobytes(), variables.tobytes(), size, seed
    if (nodes := joint.recent_samples.get(key)) is None:
        nodes = _sobol_nodes(joint, outer, variables, size, seed)
        if nodes[1].size <= KEPT_ELEMENTS:
            joint.recent_samples[key] = nodes
            for old in list(joint.recent_samples)[:-KEPT_SAMPLES]:
                joint.recent_samples.pop(old, None)
    return nodes


def _sobol_nodes(
    joint: JointPosterior, outer: OuterNodes, variables: np.ndarray, size: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    kept, weights = thin(outer.weights, size // POINTS_A_NODE, joint.aim, seed)
    repeats = 2 ** np.floor(np.log2(np.maximum(weights * size, 1))).astype(int)
    # Stretches of 2**k points are evenly spread if they start at a multiple of their length.
    order = np.argsort(-repeats, kind="stable")
    point, theta = ragged(repeats[order])[0], outer.points[:, kept[order]]
    uniforms = wide_sobol(len(variables), int(len(point) - 1).bit_length(), seed)[:, : len(point)]
    coordinates = joint.conditional.sample(theta, point, variables, uniforms)
    return theta[:, point], coordinates, (weights / repeats)[order][point]


@dataclass(frozen=True, eq=False)
class LatentMixture:
    """A function, and the latent variables that it uses."""

    joint: JointPosterior
    function: Function
    variables: np.ndarray
    aim: float

    @property
    def sampled(self) -> bool:
        """Whether its nodes are Sobol points."""
        return len(self.variables) > (2 if self.joint.conditional.independent else 1)

    @cached_property
    def kinked(self) -> bool:
        """Whether a scalar has a kink or a jump among the hyperparameters."""
        return bool(has_kink(self.joint, self.function, self.variables))

    def at(self, theta: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        return self.joint.evaluate(self.function, theta, self.variables, coordinates)

    def sketch(self, nodes: OuterNodes) -> Sketch:
        """From steps of one conditional sd: in each variable, or in all with random signs."""
        count, integer = len(self.variables), self.joint.is_integer[self.variables, None]
        centre, width = self.joint.conditional.locate(nodes.points, self.variables)
        signs = np.sign(np.random.default_rng(0).standard_normal((count, 2)))
        steps = signs if self.sampled else np.eye(count)
        steps = np.hstack([np.zeros((count, 1)), steps, -steps])[:, None]
        coordinates = centre[:, :, None] + (width * ~integer)[:, :, None] * steps
        values = self.at(nodes.points[:, :, None], coordinates)
        moves = np.nan_to_num(np.abs(values[:, 1:] - values[:, :1]), posinf=0)
        moves = moves.reshape(len(values), 2, -1).mean(axis=1)
        variance = (moves**2).mean(axis=1) if self.sampled else (moves**2).sum(axis=1)
        return Sketch(values[:, 0], np.sqrt(variance), int((nodes.weights @ moves).argmax()))

    def nodes(
        self, outer: OuterNodes, refinement: int, seed: int, leading: int = 0
    ) -> Iterator[MixtureNodes]:
        """The function along lines in the ``leading`` variable, or at separate points."""
        if not len(self.variables):
            values = self.joint.on_axes(self.function)(outer.points[:, :, None])
            yield MixtureNodes(values, outer.weights[:, None], outer.weights[:, None], None)
        elif self.sampled:
            yield from self._sobol_nodes(outer, seed)
        else:
            yield from self._product_nodes(outer, refinement, seed, leading)

    def _product_nodes(
        self, outer: OuterNodes, refinement: int, seed: int, leading: int
    ) -> Iterator[MixtureNodes]:
        def marginal(position: int, refinement: int) -> list[Segments]:
            variable = self.variables[[position]]
            return marginals(self.joint, outer, variable, self.aim, refinement=refinement)

        # Each line starts from an outer node, and from a node of any other variable.
        point, other, weights = np.arange(len(outer)), np.zeros(len(outer)), outer.weights
        if len(self.variables) == 2:
            table = NodeTable.of(marginal(1 - leading, min(refinement, 2)), len(outer))
            products = (table.weights * weights[:, None]).ravel()
            kept, weights = thin(products, MOST_LINES // refinement, self.aim, seed)
            point, other = kept // table.weights.shape[1], table.coordinates.flat[kept]
        starts = np.searchsorted(point, np.arange(len(outer) + 1))
        for part in marginal(leading, refinement):
            row, rank = ragged(np.diff(starts)[part.owner])
            if len(row):
                line = starts[part.owner[row]] + rank
                coordinates = np.empty((len(self.variables), len(row), part.weights.shape[1]))
                coordinates[:] = other[line, None]
                coordinates[leading] = part.coordinates[row]
                values = self.at(outer.points[:, point[line], None], coordinates)
                weight = weights[line, None]
                yield MixtureNodes(
                    values, part.weights[row] * weight, part.density[row] * weight, part.fractions
                )

    def _sobol_nodes(self, outer: OuterNodes, seed: int) -> Iterator[MixtureNodes]:
        count = len(self.variables)
        size = 1 << int(np.log2(np.clip(SOBOL_ELEMENTS / count, *SOBOL_POINTS)))
        size //= 1 if self.joint.conditional.independent else COUPLED_SAVING
        theta, coordinates, weights = sobol_nodes(self.joint, outer, self.variables, size, seed)
        step = max(1, ELEMENTS_AT_ONCE // count)
        for chunk in (slice(start, start + step) for start in range(0, len(weights), step)):
            values = self.at(theta[:, chunk, None], coordinates[:, chunk, None])
            yield MixtureNodes(values, weights[chunk, None], weights[chunk, None], None)

    def cells(self, outer: OuterNodes, seed: int, refinement: int = 1) -> tuple[CubicCells, float]:
        """The distribution of a scalar, and any error that other outer nodes would not show."""
        outer = outer.without_lightest(LEFT_OUT_OF_CDF * self.aim)
        needed = min(int((CUBIC_ERROR / self.aim) ** 0.25) + 1, MOST_REFINEMENT)
        refinement, error, leading = max(refinement, needed), 0.0, 0
        if len(self.variables):
            mean, sd, leading = self.sketch(outer)
            if not self.kinked or self.joint.aim < SCATTERED_AIM:
                outer, error = outer.smoothed(mean, sd, self.aim)
        if len(self.variables) or not outer.grids:
            lines = self.nodes(outer, refinement, seed, leading)
        else:
            lines = self._outer_lines(outer, OUTER_REFINEMENT * refinement)
        cells = CubicCells(
            [
                line_cells(np.zeros(len(x.values), int), x.values, x.density, x.fractions)
                for x in lines
            ]
        )
        if self.sampled:
            squares = sum((part.mass**2).sum() for part in cells.parts)
            error = max(error, SOBOL_ERROR * np.sqrt(squares))
        return cells, error

    def _outer_lines(self, outer: OuterNodes, factor: int) -> Iterator[MixtureNodes]:
        """A function of the hyperparameters alone, along the lines of their grids."""
        function = self.joint.on_axes(self.function)
        for points, logs in outer.lines(function(outer.points), factor):
            values, weights = function(points), np.exp(logs)
            if (values == values[..., :1, :]).all():  # as for a function of the first axis
                values, weights = values[..., :1, :], weights.sum(axis=0, keepdims=True)
            yield MixtureNodes(values, weights, weights, np.arange(float(logs.shape[1])))


class ScatteredMixture(LatentMixture):
    """One on Sobol points, however few its variables are."""

    @property
    def sampled(self) -> bool:
        return True
