"""Target in, solution out: run the chosen methods in turn, and accept a result or refuse."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxbayes._core.limits import FEW, MOST_PARAMETERS, WORST_USABLE
from jaxbayes._model import variants
from jaxbayes._model.diagnosis.latent_indices import clamped_index, latent_lookups
from jaxbayes._model.target import Stack, Target
from jaxbayes._numerics.floats import ignore_fp_errors
from jaxbayes._solution.rule import Rule
from jaxbayes._solution.solution import Solution
from jaxbayes._solver import remote, unevaluated
from jaxbayes._solver.methods import MANY_AIM, choose
from jaxbayes._solver.problems import Problems, Tick
from jaxbayes._tails.flat_priors import DiffusePriorError
from jaxbayes.errors import USE_NUTS, AccuracyError, ImproperPosteriorError, JaxBayesError

TOL_BUDGET_FACTOR = 4.0
"""How many times the default budget is spent on a tolerance that the user asked for."""
MANY_ROWS = 8
"""A table of so many rows repays a sample of its own."""
WORST_FOR_TABLE = 5e-3
"""The largest error of that sample, at four standard errors, which still leaves three digits."""


def solve(
    target: Target, *, tol: float | None = None, tick: Tick | None = None, smooth: bool = False
) -> Solution:
    """The solution of one target. With ``smooth``, it is refused unless trapezoid grids serve."""
    (result,) = solve_each(target, tol=tol, tick=tick, smooth=smooth)
    if isinstance(result, JaxBayesError):
        raise result
    return result


@ignore_fp_errors
def solve_each(
    target: Target | Stack,
    *,
    tol: float | None = None,
    tick: Tick | None = None,
    smooth: bool = False,
) -> list[Solution | JaxBayesError]:
    """The solution of each problem of a batch, or the reason why it has none."""
    problems = Problems(target, TOL_BUDGET_FACTOR if tol else 1.0, tick)
    results: dict[int, Solution | JaxBayesError] = {}
    left = set(range(target.count))
    for method in choose(problems, tol, smooth):
        if not left:
            break
        for problem, rule in method.solve(problems, np.array(sorted(left)), method.aim):
            # Only a rule that fell short is followed by another, and the first refusal stands.
            if isinstance(rule, Rule):
                short = not rule.integral.error <= method.limit
            else:
                short = isinstance(rule, AccuracyError) and not isinstance(rule, DiffusePriorError)
            if not short:
                left.remove(problem)
            if isinstance(rule, Rule) and not (short and problem in results):
                results[problem] = _accepted(problems, problem, rule, method.limit, tol)
            elif isinstance(rule, JaxBayesError) and problem not in results:
                results[problem] = _explained(problems, problem, rule, method.aim)
    unsuited = AccuracyError("The posterior is not smooth enough for a trapezoid grid.")
    return [results.get(problem, unsuited) for problem in range(target.count)]


def is_slow_with_table(solution: Solution, rows: int) -> bool:
    """From three axes on, each mean takes a long sum."""
    d = len(solution.rule.density.axes)
    return rows >= MANY_ROWS and FEW <= d <= MOST_PARAMETERS and solution.refinable


def suits_subsamples(solution: Solution, rows: int) -> bool:
    """Under group effects each mean takes inner integrals, so two rows are as slow as many."""
    groups = solution.factorisation and solution.factorisation.has_independent_effects
    slow = is_slow_with_table(solution, MANY_ROWS if groups and rows > 1 else rows)
    return slow and bool(np.isfinite(solution.sd).all())


@ignore_fp_errors
def subsampled(solution: Solution, finer: Callable[[], Solution]) -> Solution:
    """The same posterior on calibrated subsamples, which leave what they cannot do to ``finer``."""
    from jaxbayes._rules.subsample.rule import SubsampleRule

    rule, aim = solution.rule, max(MANY_AIM, solution.aim)
    return replace(solution, rule=SubsampleRule(rule.density, rule.integral, aim, solution, finer))


@ignore_fp_errors
def for_tables(solution: Solution) -> Solution:
    """The same posterior on scattered points to `MANY_AIM`, if those can be had cheaply."""
    from jaxbayes._rules.qmc.rule import seeded_by
    from jaxbayes._rules.qmc.settings import ENOUGH

    if solution.has_replicates:
        return solution
    sampled = seeded_by(solution.rule, MANY_AIM, 1.0, WORST_FOR_TABLE, ENOUGH)
    return Solution(sampled, solution.evaluations, solution.failures) if sampled else solution


def _accepted(
    problems: Problems, problem: int, rule: Rule, limit: float, tol: float | None
) -> Solution | JaxBayesError:
    """A solution, once what could not be computed has been counted, or its refusal."""
    failed = None
    if latent_lookups(problems.program):
        target = problems.single(problem)
        if error := clamped_index(target.program, target.inputs, rule.nodes(), rule.aim):
            return error
    if not rule.met_no_zeros and (rule.factorisation or problems.may_fail(problem)):
        shared = rule.factorisation.shared_axes.tolist() if rule.factorisation else None
        failed = unevaluated.find(problems.single(problem), rule.nodes(), rule.aim, shared)
    unknown = tuple(i for i in problems.unknown.get(problem, ()) if np.isnan(rule.integral.sd[i]))
    evaluations = int(problems.density.spent[problem])
    solution = Solution(remote.with_unobserved_tails(rule), evaluations, failed, unknown)
    if solution.error <= limit:
        return solution
    if failed and solution.error > 1.1 * rule.integral.error:
        return unevaluated.refusal(failed, solution.error - rule.integral.error)
    remedy = "Ask for a larger tol, or " if tol else "Try to "
    remedy += "centre and scale the data, or choose parameters that are less entangled."
    if problems.searched and not rule.factorisation:
        mode = problems.search_result.of(problem).modes.point[:1].T
        if (noise := problems.single(problem).measured_rounding(mode)[0]) > limit / 2:
            remedy = (
                f"Rounding moves the log density by {noise:.1e} at its mode. Its terms are too "
                "large, as for counts over 1e12, or they cancel, as in 1 - q for a tiny q. "
                + "Ask for a larger tol. " * bool(tol)
                + "Centre and scale the data, or write such terms with jnp.log1p and jnp.expm1."
            )
    return AccuracyError(
        f"The integration reached an error of {solution.error:.1e} in {solution.evaluations:,} "
        f"evaluations, short of {limit:.0e}. {remedy} {USE_NUTS}"
    )


def _explained(
    problems: Problems, problem: int, refusal: JaxBayesError, aim: float
) -> JaxBayesError:
    """A rule's refusal, or one that names a deeper cause."""
    if not (problems.searched and isinstance(refusal, AccuracyError | ImproperPosteriorError)):
        return refusal
    target, modes = problems.single(problem), problems.search_result.of(problem).modes
    if isinstance(refusal, ImproperPosteriorError):
        if not (_has_proper_prior(target) and unevaluated.is_bounded(target, modes)):
            return refusal
        refusal = AccuracyError(
            "The posterior is proper, as its prior is, but it spreads further than float64 can "
            "follow. Use a prior that is less diffuse, or rescale the data."
        )
    failed = unevaluated.find(target, unevaluated.around(target, modes), aim)
    return refusal if failed is None or failed.mass < aim else unevaluated.refusal(failed)


def _has_proper_prior(target: Target) -> bool:
    if not target.powers.likelihood:  # the prior is what was refused
        return False
    (prior,) = solve_each(variants.tempered(target, likelihood=0), tol=WORST_USABLE)
    return not isinstance(prior, ImproperPosteriorError)
