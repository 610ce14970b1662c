"""Distribution functions and quantiles, from mixtures over the nodes of the hyperparameters.

Each is built twice, on the nodes of the fit and on coarser ones, and the difference is its error.
A function with a kink or a jump is also built on shifted grids and, if those differ, on scattered
points.
"""

from functools import partial
from operator import attrgetter

import numpy as np

from jaxbayes._core.density import LIMITS
from jaxbayes._latent.joint import NO_VARIABLES, JointPosterior
from jaxbayes._latent.means import SCRAMBLES, STANDARD_ERRORS
from jaxbayes._latent.mixtures import LatentMixture, marginals
from jaxbayes._latent.outer import ENOUGH
from jaxbayes._latent.outer_nodes import MEAN_DEVIATIONS, OuterNodes
from jaxbayes._numerics.arrays import VALUES_AT_ONCE, blocks
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._tails.divergence import HUGE
from jaxbayes._univariate.cells import CubicCells, PiecewiseCubic, line_cells
from jaxbayes._univariate.discrete import Discrete
from jaxbayes._univariate.normal_mixture import normal_mixture_ppf

AT_A_TURN = 6
"""The refinement for a function that turns along its lines, where cubics do not know its range."""
AT_A_JUMP, COARSE_AT_A_JUMP = 24, 18
"""Those for a discrete function of continuous variables, whose error is of first order."""
OUTER_AT_A_JUMP, FEW_NODES = 4, 5000
"""The refinement of the outer grid for such a function, if it has fewer nodes than FEW_NODES."""
LEFT_OUT_OF_TABLE = 1e-2
"""Of the aim: what the outer nodes that are left out of a table or a summary may hold."""
LEAST_SCATTERED = 1e-3
"""A rarer event would get too few scattered points."""
LEAST_ERROR = 1e-9
"""Even on one node, cubics are no better than this."""
SUMMARY_SLACK = 3.0
"""A quantile may err by ten times the aim, so the marginals behind a summary get this much more."""
MARGINALS_AT_ONCE = 1 << 13


def cells(mixture: LatentMixture) -> tuple[CubicCells, float, int]:
    """The distribution on the nodes of the fit, its known error, and a refinement for a check."""
    result, error = mixture.cells(mixture.joint.nodes, 0)
    if result.turning_mass < mixture.aim or mixture.sampled:
        return result, error, 2
    return *mixture.cells(mixture.joint.nodes, 0, AT_A_TURN), AT_A_TURN // 2


def continuous_cdf(
    mixture: LatentMixture, fit_error: float, ends: np.ndarray | None = None, enough: float = np.inf
) -> PiecewiseCubic:
    """``ends`` are those of the support, where they are known.

    Scattered points are tried if the grids disagree by more than ``enough``.
    """
    result, error, refinement = cells(mixture)
    if ends is not None:
        ends = np.where(np.abs(ends) > HUGE, np.sign(ends) * np.inf, ends)
    joint, least = mixture.joint, max(fit_error, LEAST_ERROR)

    def beside(built: CubicCells, known: float, other: OuterNodes) -> PiecewiseCubic:
        check = partial(mixture.cells, other, 1, refinement)
        return PiecewiseCubic(built, lambda: check()[0], max(known, least), ends)

    cdf = beside(result, error, joint.coarse)
    if mixture.kinked:
        builds = (beside(result, error, other) for other in joint.shifted)
        cdf, enough = max(cdf, *builds, key=attrgetter("disagreement")), joint.aim
    if enough == np.inf or cdf.disagreement <= enough:
        return cdf
    first, second = (joint.scattered(mixture.variables, seed) for seed in (0, 1))
    return min(cdf, beside(*mixture.cells(first, 0, refinement), second), key=attrgetter("error"))


def discrete_cdf(mixture: LatentMixture, fit_error: float) -> Discrete:
    joint, loss = mixture.joint, LEFT_OUT_OF_TABLE * mixture.aim
    on_integers = bool(len(mixture.variables) and joint.is_integer[mixture.variables].all())
    jumps = not on_integers or joint.uses_hyperparameters(mixture.function)

    def table(outer: OuterNodes, refinement: int, seed: int) -> Discrete:
        if jumps and len(outer := outer.without_lightest(loss)) < FEW_NODES and outer.grids:
            rough = mixture.sketch(outer).mean if len(mixture.variables) else outer.points[0]
            outer = outer.finer(rough, OUTER_AT_A_JUMP, loss)
        parts = mixture.nodes(outer, 1 if on_integers else refinement, seed)
        values, weights = zip(*((part.values.ravel(), part.weights.ravel()) for part in parts))
        return Discrete(np.concatenate(values), np.concatenate(weights), 0.0)

    def beside(outer: OuterNodes, *others: OuterNodes) -> Discrete:
        result = table(outer, AT_A_JUMP, 0)
        checks = [table(other, COARSE_AT_A_JUMP, 1).cdf(result.values) for other in others]
        error = max(fit_error, float(np.abs(result.cdf(result.values) - checks).max()))
        return Discrete(result.values, result.weights, error, complete=not on_integers)

    result = beside(joint.nodes, joint.coarse, *(joint.shifted if mixture.kinked else ()))
    if not mixture.kinked or result.error <= ENOUGH:
        return result
    sets = (joint.scattered(mixture.variables, seed) for seed in range(3))
    return min(result, beside(*sets), key=attrgetter("error"))


def negative_mass(mixture: LatentMixture, fit_error: float) -> Estimate:
    """The probability that a scalar is below zero. It keeps its digits when it is small."""
    joint, level = mixture.joint, np.array([-1e-305])
    for refinement in (1, AT_A_TURN):
        result, known = mixture.cells(joint.nodes, 0, refinement)
        check, _ = mixture.cells(joint.coarse, 1, max(refinement // 2, 2))
        (mass,), (other,) = result.cdf(level), check.cdf(level)
        error = max(abs(mass - other), known, fit_error * mass)
        if mixture.sampled or known > joint.aim or max(error, result.turning_mass) < joint.aim:
            break
    if not mixture.kinked:
        return Estimate(mass, error)

    def mass_on(outer: OuterNodes, seed: int) -> float:
        return mixture.cells(outer, seed, refinement)[0].cdf(level)[0]

    inner = abs(mixture.cells(joint.nodes, 0, 2 * refinement)[0].cdf(level)[0] - mass)
    error = max(error, np.ptp([mass, *(mass_on(outer, 1) for outer in joint.shifted)]))
    if error < joint.aim or mass < LEAST_SCATTERED:
        return Estimate(mass, error)
    masses = [mass_on(joint.scattered(mixture.variables, i), i) for i in range(SCRAMBLES)]
    noise = STANDARD_ERRORS * np.std(masses, ddof=1) / np.sqrt(SCRAMBLES) + fit_error * mass
    noise += inner * bool(len(mixture.variables))
    return Estimate(np.mean(masses), noise) if noise < error else Estimate(mass, error)


def hyperparameter(joint: JointPosterior, row: int) -> tuple[LatentMixture, np.ndarray | None]:
    """The mixture for a row of the marginal density's values, and the ends of its support."""
    density, shared = joint.marginal, joint.factorisation.shared_axes
    mixture = LatentMixture(
        joint, lambda x: density.values(x[shared])[row], NO_VARIABLES, joint.aim
    )
    for i, axis in enumerate(density.axes):
        if axis.scalar == row:
            theta = joint.nodes.points[:, [joint.nodes.log_weights.argmax()] * 2]
            theta[i] = -LIMITS[axis.kind], LIMITS[axis.kind]
            return mixture, density.values(theta)[row]
    return mixture, None


def latent_variable(joint: JointPosterior, variable: int) -> tuple[LatentMixture, np.ndarray]:
    """Likewise for a latent variable."""
    shared, axis = joint.factorisation.shared_axes, joint.factorisation.effect_axes[variable]

    def value(points: np.ndarray) -> np.ndarray:
        """A mixture's points (d, lines, m) have the same hyperparameters all along a line."""
        return joint.conditional.value(points[shared, :, 0], variable, points[axis])

    mixture = LatentMixture(joint, value, np.array([variable]), joint.aim)
    return mixture, joint.conditional.support(joint.nodes.points, variable)


def latent_quantiles(joint: JointPosterior, variables: np.ndarray, q: np.ndarray) -> np.ndarray:
    """Quantiles (variables, len(q)) found together, with NaN where the outer nodes are too few."""
    result = np.full((len(variables), len(q)), np.nan)
    if 0 < q.min() <= q.max() < 1:
        outer = joint.coarse.without_lightest(LEFT_OUT_OF_TABLE * joint.aim)
        if joint.conditional.is_normal:
            return _normal_quantiles(joint, outer, variables, q)
        step, integer = max(1, MARGINALS_AT_ONCE // len(outer)), joint.is_integer[variables]
        for rows in (np.flatnonzero(integer), np.flatnonzero(~integer)):
            for chunk in (rows[start : start + step] for start in range(0, len(rows), step)):
                result[chunk] = _quantiles(joint, outer, variables[chunk], q)
    return result


def _quantiles(
    joint: JointPosterior, outer: OuterNodes, variables: np.ndarray, q: np.ndarray
) -> np.ndarray:
    n, weights = len(outer), np.tile(outer.weights, len(variables))[:, None]
    parts = marginals(joint, outer, variables, SUMMARY_SLACK * joint.aim, moments=False)
    lines = [
        line_cells(p.owner // n, p.values, p.density * weights[p.owner], p.fractions) for p in parts
    ]
    mixtures = CubicCells(lines, len(variables))
    result = np.column_stack([mixtures.ppf(level, joint.aim) for level in q])
    if joint.is_integer[variables[0]]:
        return np.floor(result + 0.5)
    mean, deviation = np.zeros((2, len(weights)))
    for p in parts:
        np.add.at(mean, p.owner, np.vecdot(p.weights, p.values))
    for p in parts:
        np.add.at(deviation, p.owner, np.vecdot(p.weights, np.abs(p.values - mean[p.owner, None])))
    steps = outer.aliasing(mean.reshape(-1, n), MEAN_DEVIATIONS * deviation.reshape(-1, n))
    return np.where(steps[:, None] < joint.aim, result, np.nan)


def _normal_quantiles(
    joint: JointPosterior, outer: OuterNodes, variables: np.ndarray, q: np.ndarray
) -> np.ndarray:
    """The same for mixtures of Gaussians, whose CDFs have a closed form."""
    means, sds = joint.conditional.locate(outer.points, variables)
    result = np.empty((len(variables), len(q)))
    for rows in blocks(len(variables), VALUES_AT_ONCE, len(outer)):
        mean, sd = means[rows], sds[rows]
        for column, level in enumerate(q):
            result[rows, column] = normal_mixture_ppf(mean, sd, outer.weights, level, joint.aim)
        result[rows[outer.aliasing(mean, sd) >= joint.aim]] = np.nan
    return result
