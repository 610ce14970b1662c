"""Quasi-random samples of all the parameters of a small model, for tables of three digits.

One coordinate of a scrambled Sobol sequence chooses an outer node, and the others draw the latent
variables there. That takes no evaluation of the joint density and no proposal, so a funnel is no
obstacle. Light nodes are chosen more often than their weights say, so that the tails are met.
The scrambles use several sets of nodes, so that their spread shows the error of the nodes too.
"""

import numpy as np

from jaxbayes._latent.joint import LEFT_OUT_OF_SHIFTED, SHIFTS, JointPosterior, joint_points
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._numerics import qmc
from jaxbayes._solution.rule import Replicates

TEMPERING = 0.7
"""The power of its weight in proportion to which a node is chosen."""
FINER = 0.8
"""The factor on the steps of shifted grids, as the tail of an outcome is steeper than a moment."""
LENGTH, LONGER = 2048, 8192
"""Of each scramble: at first, and for what that leaves in doubt."""


def joint_replicates(joint: JointPosterior, length: int) -> Replicates:
    choice = bool(joint.marginal.axes)  # without one, twelve effects take every coordinate there is
    sets = [joint.nodes, joint.coarse]
    if joint.nodes.grids:
        sets = [joint.nodes.shifted(x, LEFT_OUT_OF_SHIFTED * joint.aim, FINER) for x in SHIFTS]
    uniforms = np.split(qmc.first_sobol(choice + len(joint.variables), length), len(sets), axis=1)
    samples = (_at(joint, nodes, u) for nodes, u in zip(sets, uniforms))
    points, weights = (np.concatenate(parts, axis=-2) for parts in zip(*samples))
    return Replicates(points, weights / weights.sum(), True)


def _at(joint: JointPosterior, nodes: OuterNodes, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From uniforms (k, scrambles, n): the first chooses a node, and the last draw there."""
    cumulative = np.cumsum(nodes.weights**TEMPERING)
    chosen = cumulative.searchsorted(u[0].ravel() * cumulative[-1])
    order = np.argsort(chosen, kind="stable")
    used, point = np.unique(chosen[order], return_inverse=True)
    x = u[-len(joint.variables) :].reshape(len(joint.variables), -1)
    x[:, order] = joint.conditional.sample(
        nodes.points[:, used], point, joint.variables, x[:, order]
    )
    points = joint_points(joint.factorisation, nodes.points[:, chosen], x)
    weights = cumulative[-1] * nodes.weights[chosen] ** (1 - TEMPERING)
    return points.reshape(-1, *u.shape[1:]), weights.reshape(u.shape[1:])
