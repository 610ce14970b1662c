"""Say why a density is zero past some boundary: truly, or because it cannot be computed there."""

import math

import numpy as np

from jaxbayes._core.density import LOG_ZERO
from jaxbayes._ir import shapes
from jaxbayes._ir.build import combine, simplify
from jaxbayes._ir.node import Node
from jaxbayes._ir.opaque import Opaque
from jaxbayes._ir.passes.breakdown import first_failure, saturated
from jaxbayes._jax import loops
from jaxbayes._model.diagnosis.diagnose import OUT_OF_RANGE
from jaxbayes._model.expression import Expression
from jaxbayes._model.target import Target


def _totals(target: Target, latents_only: bool = False) -> dict[str, Node]:
    """By site, its log density as the model wrote it, which is -inf where a condition fails."""
    program, totals = target.program, {}
    for term in program.terms:
        power = target.powers.likelihood if term.likelihood else target.powers.prior
        if power and (term.kind == "latent" or not latents_only):
            rows = program.where_possible(term, simplify("mul", power, program.row_log_prob(term)))
            totals[term.name] = shapes.reduction("reduce_sum", rows)
    return totals


def log_density(target: Target, *, latents_only: bool = False) -> Expression:
    """The log density as the model wrote it, in NumPy, or that of its latent sites alone."""
    jacobian = simplify("times", target.powers.jacobian, target.program.layout.log_jacobian)
    total = combine("add", _totals(target, latents_only).values(), jacobian)
    return Expression(
        simplify("select", simplify("lt", total, math.inf), total, -math.inf), target.inputs
    )


def cause(target: Target, inside: np.ndarray, outside: np.ndarray) -> str | None:
    """Why the density fails between two adjacent points, or None if it is truly zero there."""
    program, pair = target.program, np.stack([inside, outside], axis=1)[:, None]
    totals = {"": program.layout.log_jacobian} | _totals(target)
    parts = {site: saturated(x, target.inputs, pair[..., 1:]) for site, x in totals.items()}
    if all(LOG_ZERO < part.value.item() < math.inf for part in parts.values()):
        # The kernel orders its arithmetic otherwise, so NumPy may have had nothing to clamp.
        sites = [site for site, part in parts.items() if site and part.clamped]
        return f"at site {sites[-1]!r}, {OUT_OF_RANGE}" if sites else OUT_OF_RANGE
    for term in program.terms:
        rows = program.layout.at_point(program.row_log_prob(term))
        if failure := first_failure(rows, target.inputs, pair):
            return (
                None if failure.is_true_zero else f"at site {term.name!r}, {_why(failure.opaque)}"
            )
    return None


def _why(opaque: Opaque | None) -> str:
    if opaque is None:
        return OUT_OF_RANGE
    if opaque.has_limit:
        return (
            f"a loop gives NaN, as it does at its limit of {loops.MAX_STEPS:,} steps or at "
            "odeint's mxstep. For a stiff ODE use an implicit solver or a closed form, or else "
            "narrow the prior"
        )
    return (
        f"{opaque.name} gives NaN or overflows. Make it stable there, as with a jitter "
        "on a covariance, or rule those values out in the prior"
    )
