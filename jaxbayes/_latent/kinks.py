"""Find the functions that have a jump, a kink or a steep rise among the hyperparameters.

The trapezoid rule sums those only roughly, and two of its grids then often agree by luck. Such a
feature shows along a line as a second difference that is far larger than those on either side. An
exponential has none, however steep it is.
"""

import numpy as np

from jaxbayes._core.density import Function, project
from jaxbayes._latent.joint import JointPosterior
from jaxbayes._numerics.samples import resample

ORIGINS, OFFSETS = 12, np.linspace(-6, 6, 97)
"""The nodes through which each axis of the grid is scanned, and the places, in sds."""
SIDE, RATIO = 6, 8.0
"""How many places away the other second differences are, and how many times smaller."""
FAINT, ROUNDING = 1e-4, 1e-9
"""The least that matters: of the function's median deviation, and of its value."""


def has_kink(joint: JointPosterior, function: Function, variables: np.ndarray) -> np.ndarray:
    """For each of its values. Without grids there is no such luck, and the answer is no."""
    nodes, rng = joint.nodes, np.random.default_rng(0)
    if not nodes.grids:
        return np.array(False)
    order = rng.permutation(len(nodes))
    origins = nodes.points[:, order[resample(nodes.log_weights[order], ORIGINS)], None, None]
    theta = origins + nodes.grids[0].cov_sqrt[0][:, None, :, None] * OFFSETS
    theta = project(joint.marginal.axes, theta.reshape(len(theta), -1, len(OFFSETS)))
    centre, width = (field[variables, None, None] for field in joint.typical)
    scatter = rng.standard_normal((len(variables), theta.shape[1], 1))
    x = centre + width * scatter * ~joint.is_integer[variables, None, None]
    values = joint.evaluate(function, theta, variables, x)
    bends, middle = np.abs(np.diff(values, 2)), values[..., len(OFFSETS) // 2]
    spread = np.median(np.abs(middle - np.median(middle, axis=-1, keepdims=True)), axis=-1)
    least = FAINT * spread[..., None, None] + ROUNDING * np.abs(values[..., SIDE + 1 : -SIDE - 1])
    sides = np.maximum(bends[..., : -2 * SIDE], bends[..., 2 * SIDE :])
    return (bends[..., SIDE:-SIDE] > RATIO * sides + least).any(axis=(-2, -1))
