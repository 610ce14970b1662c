"""Quasi-random samples of all the parameters of a small model, for tables of three digits.

One coordinate of a scrambled Sobol sequence chooses an outer node, and the others draw the latent
variables there. That takes no evaluation of the joint density and no proposal, so a funnel is no
obstacle. Light nodes are chosen more often than their weights say, so that the tails are met.
Half of the scrambles use the coarse nodes, so that their spread shows the error of the nodes too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxbayes._core.density import Function
from jaxbayes._latent.joint import JointPosterior, joint_points
from jaxbayes._latent.means import MeanSums
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._numerics import qmc
from jaxbayes._numerics.arrays import blocks
from jaxbayes._solution.rule import Replicates

TEMPERING = 0.7
"""The power of its weight in proportion to which a node is chosen."""
LENGTHS, COMPLETE = (64, 256, 2048, 8192), 2048
"""Of each scramble in the successive samples, and the least whose spread can be relied on."""
STEP = 512
"""The points of each scramble at which a function is evaluated at once."""


@dataclass(frozen=True, eq=False)
class JointReplicates:
    joint: JointPosterior

    @cached_property
    def _sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Points (d, SCRAMBLES, n), and weights that are not normalised."""
        joint = self.joint
        u = qmc.first_sobol(1 + len(joint.variables), LENGTHS[-1])
        halves = map(self._at, (joint.nodes, joint.coarse), np.split(u, 2, axis=1))
        points, weights = (np.concatenate(parts, axis=-2) for parts in zip(*halves))
        return points, weights

    def _at(self, nodes: OuterNodes, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points and weights of uniforms (1 + variables, scrambles, n)."""
        joint, cumulative = self.joint, np.cumsum(nodes.weights**TEMPERING)
        chosen = cumulative.searchsorted(u[0].ravel() * cumulative[-1])
        order = np.argsort(chosen, kind="stable")
        used, point = np.unique(chosen[order], return_inverse=True)
        x = u[1:].reshape(len(joint.variables), -1)
        x[:, order] = joint.conditional.sample(
            nodes.points[:, used], point, joint.variables, x[:, order]
        )
        points = joint_points(joint.factorisation, nodes.points[:, chosen], x)
        weights = cumulative[-1] * nodes.weights[chosen] ** (1 - TEMPERING)
        return points.reshape(-1, *u.shape[1:]), weights.reshape(u.shape[1:])

    def __iter__(self) -> Iterator[Replicates]:
        points, weights = self._sample
        for n in LENGTHS:
            yield Replicates(points[..., :n], weights[:, :n] / weights[:, :n].sum(), n >= COMPLETE)

    def means(self, function: Function) -> MeanSums:
        points, weights = self._sample
        sums = sizes = np.zeros(1)
        for part in blocks(weights.shape[1], STEP):
            terms = function(points[..., part]) * weights[:, part]
            sums, sizes = sums + terms.sum(axis=2), sizes + np.abs(terms).sum(axis=(1, 2))
        means = sums / weights.sum(axis=1)
        error = qmc.CONFIDENCE * means.std(axis=1, ddof=1) / np.sqrt(qmc.SCRAMBLES)
        return MeanSums(sums.sum(axis=1) / weights.sum(), sizes / weights.sum(), error)
