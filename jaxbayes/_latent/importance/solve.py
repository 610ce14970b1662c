"""Adapt the proposal of the hyperparameters, add nodes until the aim is met, and keep a sample.

The proposal is that of `jaxbayes._rules.qmc`, but not its rounds, whose tens of thousands of nodes
are meant for a density that costs nanoseconds. The moments and the evidence come from the weighted
sums. Every later question is answered from a resample of the joint draws.
"""

from collections.abc import Callable

import numpy as np

from jaxbayes._core import progress
from jaxbayes._core.density import LOG_ZERO, Density
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._latent.density import MarginalDensity
from jaxbayes._latent.importance.estimates import Estimator
from jaxbayes._latent.importance.nodes import OuterDesign
from jaxbayes._latent.importance.rule import ResampledRule
from jaxbayes._latent.importance.scales import scales_of
from jaxbayes._latent.importance.sums import OuterSums
from jaxbayes._latent.joint import JointPosterior, joint_points, scalar_rows
from jaxbayes._latent.moments import Scales
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._numerics.arrays import blocks
from jaxbayes._numerics.qmc import SCRAMBLES
from jaxbayes._numerics.samples import effective, resample, tail_index
from jaxbayes._rules.qmc.proposal import Proposal
from jaxbayes._rules.qmc.stopping import forecast
from jaxbayes._rules.qmc.sums import TAIL
from jaxbayes._search.modes import Modes
from jaxbayes._solution.rule import Draws, Integral
from jaxbayes.errors import USE_NUTS, AccuracyError

BUDGET = 3e10
"""Nanoseconds of estimated work. The first rounds are made whatever they cost."""
NODE_COST = 3e3
"""What making and summing one node adds to its inner integral."""
FIRST_NODES, AXES_PER_DOUBLING, FEWEST_NODES, MOST_FITTED = 256, 2, 1024, 8192
"""The first round has FIRST_NODES, and as many again for every few axes. An answer takes at least
FEWEST_NODES, and rounds double up to MOST_FITTED."""
FITTED_PER_AXIS = 768
"""The nodes of a round whose proposal is not expected to gain from one more fit."""
MOST_ROUNDS, GAIN, EVEN, MODEST = 8, 1.1, 0.6, 4.0
"""A proposal is refitted while the effective share of its nodes grows by GAIN and is short of EVEN,
unless a MODEST multiple of them would meet the aim."""
HOPELESS = 10.0
"""The budget is not spent if an acceptable error is forecast to take this many times more."""
DRAWS, KEPT_ELEMENTS = 1 << 15, 1 << 24
"""The joint draws that are kept, unless they would hold more coordinates than KEPT_ELEMENTS."""
HEAVY_TAIL, NO_VARIANCE = 0.7, 0.5
"""Pareto shapes of the weights: above HEAVY_TAIL no mean of them is practical, and above
NO_VARIANCE their variance is infinite, so the scrambles understate the error."""
UNDERSTATED = 2.0
"""The factor that the error then gets."""
FURTHEST = 4.0
"""In units of TAIL sds, beyond which a point gains no more emphasis."""
OUTER_SKETCH = 64
"""The nodes that are kept, to show where to look for the poles and tails of a function."""
SAMPLED_AT_ONCE = 1 << 21


def integrate(
    joint: Density,
    factorisation: Factorisation,
    density: MarginalDensity,
    estimator: Estimator,
    modes: Modes | None,
    aim: float,
    limit: float,
    budget_factor: float,
    tick: Callable[[int], object],
) -> ResampledRule:
    d, affordable = len(density.axes), budget_factor * BUDGET / (estimator.cost + NODE_COST)
    scales = scales_of(density, estimator, modes)
    proposal = modes and Proposal.on_modes(density, modes)
    size, efficiency = FIRST_NODES * (1 + d // AXES_PER_DOUBLING) if d else FEWEST_NODES, 0.0
    wanted = min(DRAWS, KEPT_ELEMENTS // len(joint.axes))
    for seed in range(MOST_ROUNDS):
        kept = int(np.clip(wanted // size, 1, estimator.draws))
        design = OuterDesign(density.prior, proposal, size, seed)
        sums = OuterSums(density, estimator, design, scales, seed)
        sums.extend(design.first, kept if seed or not d else 0)
        tick(sums.count)
        if not np.isfinite(sums.log_evidence):
            raise AccuracyError(f"No draw of the effects met the model's constraints. {USE_NUTS}")
        nodes, logs = sums.weighted(sums.sizes)
        before, efficiency = efficiency, effective(np.exp(logs - logs.max())) / sums.count
        affordable -= sums.count
        enough = forecast(sums.count, sums.error, aim) < MODEST * sums.count
        stalled = size >= FITTED_PER_AXIS * d and (efficiency > EVEN or efficiency < GAIN * before)
        if not proposal or (seed and (enough or stalled or affordable < MODEST * size)):
            break
        scales, theta = _recentred(scales, sums), nodes.theta[:, logs > LOG_ZERO]
        logs = logs[logs > LOG_ZERO] + _log_emphasis(density, scales, theta)
        proposal = proposal.refitted(theta, logs, 0)
        size = min(max(2 * size, FEWEST_NODES), MOST_FITTED)

    with_draws, batches = sums.sizes, len(sums.batches)
    while sums.error > aim and sums.count < affordable:
        if forecast(sums.count, sums.error, limit) > HOPELESS * affordable:
            break
        affordable -= sums.count
        tick(sums.count)
        keeps = sums.count * kept < wanted
        sums.extend(2 * sums.sizes, kept * keeps)
        progress.report(sums.error)
        if keeps:
            with_draws, batches = sums.sizes, len(sums.batches)

    log_weights = _log_weights(sums)
    factor, rows = _tail_factor(log_weights), scalar_rows(factorisation, estimator.unique_index)
    error = factor * sums.error
    integral = Integral(sums.log_evidence, sums.mean[rows], sums.sd[rows], error)
    points = _joint_draws(factorisation, sums, with_draws, batches, wanted)
    outer = f"importance sampling over {d} hyperparameter{'s' * (d > 1)}, with " if d else ""
    method = f"{outer}{len(factorisation.effect_axes):,} effects integrated {estimator.method}"
    nodes, logs = sums.weighted(sums.sizes)
    index = resample(logs, OUTER_SKETCH)
    sketch = OuterNodes(nodes.theta[:, index], np.full(len(index), -np.log(len(index))))
    posterior = JointPosterior(joint, factorisation, density, sketch, sketch, aim)
    return ResampledRule(
        joint,
        integral,
        aim,
        Draws(points, factor * sums.errors[rows]),
        method,
        posterior,
        float(np.mean(log_weights == -np.inf)),
    )


def _recentred(scales: Scales, sums: OuterSums) -> Scales:
    usable = np.isfinite(sums.mean) & np.isfinite(sums.sd) & (sums.sd > 0)
    centre, unit = np.where(usable, [sums.mean, sums.sd], scales[:2])
    return scales._replace(centre=centre, unit=unit)


def _log_emphasis(density: MarginalDensity, scales: Scales, theta: np.ndarray) -> np.ndarray:
    """How much more than its mass each point counts towards the errors of the sds."""
    values = density.values(theta)
    centre, unit, _, no_sd = (field[: len(values), None] for field in scales)
    z = np.nan_to_num(np.where(no_sd, 0, values - centre) / unit / TAIL).clip(-FURTHEST, FURTHEST)
    return np.log1p((z**4).sum(axis=0)) / 2


def _log_weights(sums: OuterSums) -> np.ndarray:
    """Those of the joint draws where one weight serves all the effects, and else of the nodes."""
    volumes, parts = sums.design.log_volumes(sums.sizes), []
    for nodes, logs, ratios, _ in sums.batches:
        parts.append((logs[:, None] if ratios is None else ratios) + volumes[nodes.stratum, None])
    return np.concatenate(parts, axis=None)


def _tail_factor(logs: np.ndarray) -> float:
    """What the tail of the weights does to the error. A heavy one is refused."""
    shape = tail_index(logs)
    if shape > HEAVY_TAIL:
        raise AccuracyError(
            "The posterior has a tail or a second peak that its Gaussian approximation does not "
            f"cover: the importance weights have a Pareto k of {shape:.1f}, where {HEAVY_TAIL} is "
            f"the limit. {USE_NUTS}"
        )
    return UNDERSTATED if shape > NO_VARIANCE else 1.0


def _joint_draws(
    factorisation: Factorisation, sums: OuterSums, sizes: np.ndarray, batches: int, wanted: int
) -> np.ndarray:
    """Equally weighted points (d, scrambles, n) from the first batches, which make these sizes.

    Those of one node stay together, so that its share in an error shows as autocorrelation.
    """
    (_, scramble, theta, _), logs = sums.weighted(sizes, batches)
    rng, first = np.random.default_rng(0), sums.batches[:batches]
    draws = [batch.draws for batch in first if batch.draws is not None]
    made = np.hstack(draws) if draws else None
    each = sums.estimator.draws if made is None else made.shape[2]
    count, chains = max(min(wanted, len(logs) * each) // SCRAMBLES, 2), []
    for chain in range(SCRAMBLES):
        nodes = rng.permutation(np.flatnonzero(scramble == chain))
        picks = resample(logs[nodes].repeat(each), count)
        chains.append(nodes[picks // each] * each + picks % each)
    node, draw = np.divmod(np.concatenate(chains), each)
    if made is None:
        x, conditional = (
            np.empty((len(factorisation.effect_axes), len(node))),
            sums.density.conditional,
        )
        order, variables = np.argsort(node, kind="stable"), np.arange(len(x))
        for part in (order[block] for block in blocks(len(node), SAMPLED_AT_ONCE, len(x))):
            distinct, point = np.unique(node[part], return_inverse=True)
            uniforms = rng.random((len(x), len(part)))
            x[:, part] = conditional.sample(theta[:, distinct], point, variables, uniforms)
    else:
        x = made[:, node, draw]
    return joint_points(factorisation, theta[:, node], x).reshape(-1, SCRAMBLES, count)
