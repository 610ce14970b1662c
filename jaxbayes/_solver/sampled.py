"""Solve a target by MCMC: sound chains, drawn until a tolerance is met, with their evidence."""

import math

import numpy as np

from jaxbayes._core import progress
from jaxbayes._mcmc import bridge
from jaxbayes._mcmc.convergence import Sample, most_steps, sound_sample
from jaxbayes._mcmc.kernels import BLOCK
from jaxbayes._mcmc.sampler import CHAINS, Sampler
from jaxbayes._model.target import Target
from jaxbayes._numerics.blas import single_blas_thread
from jaxbayes._numerics.monte_carlo import moments_of
from jaxbayes._rules.draws.rule import DrawsRule
from jaxbayes._solution.rule import Draws, Integral
from jaxbayes._solution.solution import Solution
from jaxbayes._solver.problems import Tick
from jaxbayes.errors import AccuracyError

MOST_STEPS = 2**18
"""Of each chain, for a tolerance. A million draws give an error of about 0.005."""
MARGIN, HOPELESS = 1.2, 2.0
"""On the draws that a tolerance is forecast to need, and the multiple of the budget at which that
forecast is a refusal."""
NO_EVIDENCE = (
    "bridge sampling could not find its evidence, as the posterior is too far from any Gaussian "
    "for so few draws"
)


@single_blas_thread()
def solve_by_sampling(target: Target, tol: float | None, seed: int, tick: Tick | None) -> Solution:
    """The solution of a target in free coordinates."""
    sampler = Sampler(target, np.random.default_rng(seed), tick)
    rules: list[DrawsRule] = []

    def more_steps(sample: Sample) -> int:
        rules[:] = [_rule(sampler, sample)]
        return _steps_to_meet(tol, sampler, rules[0]) if tol else 0

    sound_sample(sampler, more_steps)
    return Solution(rules[0], sampler.evaluations)


def _rule(sampler: Sampler, sample: Sample) -> DrawsRule:
    mean, sd, errors = moments_of(sample.values)
    log_evidence, evidence_error = map(float, bridge.log_evidence(sampler, sample.path))
    error, reason = float(errors.max()), ""
    if evidence_error < math.inf:
        error = max(error, evidence_error)
    else:
        log_evidence, reason = math.nan, NO_EVIDENCE
    draws = Draws(sample.points, errors, sample.diagnostics, reason)
    progress.report(error)
    integral = Integral(log_evidence, mean, sd, error)
    return DrawsRule(sampler.target, integral, error, draws, _description(sampler, sample))


def _description(sampler: Sampler, sample: Sample) -> str:
    parts = [f"{sampler.kernel}, {CHAINS} chains of {sample.steps:,} draws"]
    if sample.thinning > 1:
        parts.append(f"thinned by {sample.thinning}")
    if sampler.enumeration:
        parts.append("with the discrete sites summed out")
    if sampler.proposal:
        parts.append("with jumps between modes")
    if divergent := sample.path.diverged.sum():
        parts.append(f"{divergent:,} divergent")
    return ", ".join(parts)


def _steps_to_meet(tol: float, sampler: Sampler, rule: DrawsRule) -> int:
    """The error falls as the root of the number of draws."""
    if (error := rule.integral.error) <= tol:
        return 0
    steps, most = rule.draws.points.shape[2], min(MOST_STEPS, most_steps(sampler))
    needed = steps * (error / tol) ** 2
    if steps < most and needed < HOPELESS * most:
        return min(BLOCK * math.ceil((MARGIN * needed - steps) / BLOCK), most - steps)
    errors = rule.draws.errors
    worst = repr(sampler.target.names[errors.argmax()]) if errors.max() == error else "the evidence"
    raise AccuracyError(
        f"The chains reached an error of {error:.1e}, in {worst}, with {CHAINS * steps:,} draws. "
        f"An error of {tol:.1e} would take about {CHAINS * needed:.0e}, and the limit is "
        f"{CHAINS * most:,}. Ask for a larger tol."
    )
