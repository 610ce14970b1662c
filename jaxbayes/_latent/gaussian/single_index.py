"""Functions of many Gaussian effects that depend on them through one linear combination.

A contrast, a sum, a prediction's mean and any function of one of these are such. Given theta the
combination a·x is Gaussian, so one line of nodes covers it: that through the mean along C a, for
the covariance C. The weights a are the function's gradient, and the form is tested by moving the
effects at right angles to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxbayes._core.density import Function
from jaxbayes._core.limits import MOST_PARAMETERS
from jaxbayes._latent.gaussian.conditional import GaussianConditional, standard_nodes
from jaxbayes._latent.joint import ELEMENTS_AT_ONCE, JointPosterior
from jaxbayes._latent.mixtures import LatentMixture, MixtureNodes, Sketch
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.linalg import whiten
from jaxbayes._numerics.samples import resample

MOST_EVALUATIONS = 1 << 19
"""The gradient takes one for each variable at every outer node. Sobol points take fewer."""
STEP = 1e-5
"""Of the differences, in conditional sds. One along a line needs no more than its direction."""
TESTED_NODES, TESTED_WIDTHS, TOLERANCE = 8, np.geomspace(0.3, 4, 12), 1e-3
"""The outer nodes of the test, its moves in sds, and the share of the function's change along the
line that a move across it may make. The differences err by far less."""
NEGLIGIBLE = 1e-12
"""Of the largest change at any node. A tail may underflow at some nodes, and show no line there."""
REACH, ZOOMS, DEPTH = 40.0, (33, 33, 33, 257), 18.0
"""For a tiny mean: the sds beyond which a normal density underflows, the nodes of each pass along
the line, and the nats below its top at which a pass ends the range of the next."""


def mixture_of(
    joint: JointPosterior, function: Function, variables: np.ndarray, aim: float
) -> LatentMixture:
    """The quickest mixture for a function of these variables. Its first value gives the index."""
    lines = index_mixture(joint, function, variables, aim) if len(variables) > 1 else None
    return lines or LatentMixture(joint, function, variables, aim)


def index_mixture(
    joint: JointPosterior, function: Function, variables: np.ndarray, aim: float
) -> "IndexMixture | None":
    """The mixture along the index, if the function has one."""
    most = max(MOST_EVALUATIONS / len(joint.nodes), MOST_PARAMETERS)
    if not (joint.conditional.is_normal and 0 < len(variables) <= most):
        return None
    mixture = IndexMixture(joint, function, variables, aim)
    return mixture if mixture.holds() else None


@dataclass(frozen=True, eq=False)
class IndexMixture(LatentMixture):
    @property
    def sampled(self) -> bool:
        return False

    def _line(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means (v, k), the step of one sd along the line, and the gradient."""
        conditional, count = self.joint.conditional, len(self.variables)
        assert isinstance(conditional, GaussianConditional)
        if count <= MOST_PARAMETERS:  # in whitened coordinates, which collinearity cannot spoil
            mean, roots = conditional.joint(theta, self.variables)
            slope = self._rises(theta, mean.T, roots.transpose(1, 0, 2))
            slope /= np.linalg.norm(slope, axis=0) + 1e-300
            gradient = whiten(roots, np.eye(count)).transpose(1, 2, 0)
            return mean.T, np.einsum("kij,jk->ik", roots, slope), (slope[:, None] * gradient).sum(0)
        mean, sd = conditional.locate(theta, self.variables)
        slope = self._rises(theta, mean, sd[..., None], np.eye(count)[:, None])
        slope = np.nan_to_num(slope / sd, posinf=0, neginf=0)
        moved = conditional.times_covariance(theta, self.variables, slope)
        spread = np.sqrt((moved * slope).sum(axis=0) + 1e-300)
        return mean, moved / spread, slope / spread

    def _rises(
        self, theta: np.ndarray, mean: np.ndarray, moves: np.ndarray, pattern: Any = 1.0
    ) -> np.ndarray:
        """Those (v, k) of the first value along v moves, each column over its largest."""
        parts = []
        for at in blocks(theta.shape[1], ELEMENTS_AT_ONCE, len(mean) ** 2):
            steps = np.pad(STEP * moves[:, at] * pattern, [(0, 0), (0, 0), (0, 1)])
            values = self.at(theta[:, at, None], mean[:, at, None] + steps)
            parts.append(values.reshape(-1, *values.shape[-2:])[0])
        values = np.vstack(parts)
        rises = np.nan_to_num((values[:, :-1] - values[:, -1:]).T, posinf=0, neginf=0)
        return rises / (np.abs(rises).max(axis=0) + 1e-300)

    def holds(self) -> bool:
        """Whether every value is the same at some draws as at their projections onto the line."""
        nodes, count = self.joint.nodes, len(TESTED_WIDTHS)
        theta = nodes.points[:, resample(nodes.log_weights / 4, TESTED_NODES)]
        (mean, step, slope), point = self._line(theta), np.arange(TESTED_NODES).repeat(count)
        uniforms = np.random.default_rng(0).random((len(mean), len(point)))
        draws = self.joint.conditional.sample(theta, point, self.variables, uniforms)
        moves = TESTED_WIDTHS * (draws.reshape(*mean.shape, count) - mean[..., None])
        index = (slope[..., None] * moves).sum(axis=0)
        anywhere = self.at(theta[..., None], mean[..., None] + moves)
        along, beside, near = (
            self.at(theta[..., None], mean[..., None] + step[..., None] * z)
            for z in (index, index + TOLERANCE, [-1, 0, 1])
        )
        change = np.ptp(near, axis=-1, keepdims=True) + np.abs(along - near[..., 1:2])
        allowed = TOLERANCE * change + np.abs(beside - along)  # the latter in a steep tail
        allowed += NEGLIGIBLE * change.max(axis=(-2, -1), keepdims=True)
        return bool((np.abs(anywhere - along) < allowed).all())

    def means_of_exp(self, theta: np.ndarray) -> np.ndarray:
        """The conditional means (2, k) of the function's exponential, from all nodes and from half.

        Each pass of the trapezoid rule narrows the line to where the last one found the integrand.
        """
        means = np.empty((2, theta.shape[1]))
        for at in blocks(theta.shape[1], ELEMENTS_AT_ONCE, len(self.variables) * ZOOMS[-1]):
            mean, step, _ = self._line(theta[:, at])
            low, high = np.outer([-REACH, REACH], np.ones(len(at)))
            for count in ZOOMS:
                z, gap = np.linspace(low, high, count, axis=1, retstep=True)
                logs = self.at(theta[:, at, None], mean[..., None] + step[..., None] * z) - z**2 / 2
                held = logs >= logs.max(axis=1, keepdims=True) - DEPTH
                low = np.where(held, z, REACH).min(axis=1) - gap
                high = np.where(held, z, -REACH).max(axis=1) + gap
            terms = np.exp(logs) * np.abs(np.reshape(gap, (-1, 1))) / np.sqrt(2 * np.pi)
            means[:, at] = terms.sum(axis=1), 2 * terms[:, ::2].sum(axis=1)
        return means

    def sketch(self, nodes: OuterNodes) -> Sketch:
        mean, step, _ = self._line(nodes.points)
        values = self.at(nodes.points[..., None], mean[..., None] + step[..., None] * [-1, 0, 1])
        return Sketch(values[:, 1], np.abs(values[:, 2] - values[:, 0]) / 2, 0)

    def nodes(
        self, outer: OuterNodes, refinement: int, seed: int, leading: int = 0
    ) -> Iterator[MixtureNodes]:
        (mean, step, _), (z, weights, density) = (
            self._line(outer.points),
            standard_nodes(refinement),
        )
        values = self.at(outer.points[..., None], mean[..., None] + step[..., None] * z)
        yield MixtureNodes(
            values, np.outer(outer.weights, weights), np.outer(outer.weights, density), z
        )
