"""Name the site and the row that make a density undefined or zero.

Nothing here runs unless a quick check has already failed.
"""

from typing import Any

import numpy as np

from jaxbayes._ir.build import FALSE, broadcast, combine, joint_shape, simplify
from jaxbayes._ir.evaluate import Evaluator, Inputs
from jaxbayes._ir.node import Node, walk
from jaxbayes._ir.passes.breakdown import saturated
from jaxbayes._ir.passes.margins import clauses
from jaxbayes._ir.passes.nans import tainted
from jaxbayes._model.cache import cached
from jaxbayes._model.diagnosis import indices
from jaxbayes._model.program import LogDensityProgram, inputs_of, one_problem
from jaxbayes._model.tracing.data import flatten
from jaxbayes._model.tracing.inputs import ModelInputs
from jaxbayes._model.tracing.recorder import Term
from jaxbayes._model.tracing.trace import is_active
from jaxbayes.errors import DataError, ImpossibleDataError, JaxBayesError

OUT_OF_RANGE = (
    "a number overflows or underflows. Work in logs, with functions such as logsumexp and log_ndtr"
)
_NOT_FINITE = "the density is zero or undefined"
_MASKING = "Remove that row, or mask it with numpyro.handlers.mask."
_MOST_POINTS, _MOST_ELEMENTS = 64, 10_000_000
"""Bounds on the work of choosing the point at which to explain a failure."""


def _where(term: Term, flags: np.ndarray, value: np.ndarray) -> tuple[str, str]:
    """The first flagged row in words, and the value that the site has there."""
    rows = term.log_prob.shape
    flags = np.broadcast_to(flags, np.broadcast_shapes(flags.shape, rows))
    at = indices.first_true(flags)
    place = indices.in_row(at)
    if (more := int(flags.sum()) - 1) > 0:
        place += f" (and {more} more)"
    if term.kind == "factor":
        return place, ""
    try:
        return place, f"{np.broadcast_to(value, flags.shape)[at]:.10g}"
    except ValueError:  # each row is a vector
        return place, "a value"


def _violation_text(term: Term, requirement: str, flags: np.ndarray, value: np.ndarray) -> str:
    place, shown = _where(term, flags, value)
    if requirement:
        return f"At site {term.name!r}{place}, {requirement}."
    verb = "has the value" if term.kind == "latent" else "observes"
    return f"Site {term.name!r} {verb} {shown}{place}, outside {term.family}."


@cached
def _data_checks(program: LogDensityProgram) -> tuple[list[tuple[Term, str | None]], Evaluator]:
    """The checks that the data alone can fail, each as a term and a requirement, or None for NaN.

    The evaluator gives the failing rows of each check, and then the site's value for each.
    """
    labels: list[tuple[Term, str | None]] = [(term, None) for term in program.terms]
    flags = []
    for term in program.terms:
        # An outcome's NaN may be compared away, as in the form of a categorical density.
        is_outcome = term.kind == "observed" and term.value.shape == term.log_prob.shape
        mark = combine(
            "or", map(tainted, [term.log_prob, term.scale, *[term.value] * is_outcome]), FALSE
        )
        flags.append(simplify("and", mark, is_active(term)) if not term.mask.varies else mark)
    for term in program.terms:
        for requirement, ok in program.conditions(term).items():
            fixed = [x for x in clauses(program.layout.at_point(ok)) if not x.varies]
            labels.append((term, requirement))
            flags.append(combine("or", (simplify("not", x) for x in fixed), FALSE))
    values = [program.layout.at_point(term.value) for term, _ in labels]
    values = [FALSE if value.varies else value for value in values]
    return labels, Evaluator([*flags, *values])


def data_errors(
    program: LogDensityProgram, inputs: Inputs, count: int, source: ModelInputs
) -> dict[int, JaxBayesError]:
    """The chief fault of each problem in a batch that has one. `source` is the first problem's."""
    labels, evaluator = _data_checks(program)
    results = evaluator(inputs)
    concrete = [
        str(path[0])
        for path, value in flatten(source.data)
        if path not in program.trace.inputs and _holds_nan(value)
    ]
    bad_indices = indices.failed_checks(program, inputs, count, dict(source.levels))
    root_causes: dict[int, JaxBayesError] = dict(bad_indices)
    symptoms: dict[int, JaxBayesError] = {}
    for (term, requirement), flags, values in zip(labels, results, results[len(labels) :]):
        failing = np.broadcast_to(flags.reshape(-1, flags.shape[-2]).any(axis=0), count)
        for i in set(np.flatnonzero(failing).tolist()) - root_causes.keys():
            rows, value = (one_problem(x, i)[..., 0, 0] for x in (flags, values))
            if requirement is None:
                is_root, error = _undefined(term, rows, value, inputs_of(inputs, i), concrete)
                (root_causes if is_root else symptoms).setdefault(i, error)
            else:
                root_causes[i] = ImpossibleDataError(
                    f"{_violation_text(term, requirement, rows, value)} "
                    "No value of the parameters allows this. Correct the data or the model."
                )
    return symptoms | root_causes


def _holds_nan(value: Any) -> bool:
    return isinstance(value, float | np.ndarray) and bool(np.isnan(value).any())


def _undefined(
    term: Term, flags: np.ndarray, value: np.ndarray, inputs: Inputs, concrete: list[str]
) -> tuple[bool, DataError]:
    """Why a term is NaN, and whether that is the root cause: a broken condition may explain it."""
    place, _ = _where(term, flags, value)
    nodes = walk([term.log_prob, term.scale, term.value])
    if error := indices.filled_with_nan(term, flags, inputs):
        return True, error
    names = [x.params[0][0] for x in nodes if x.op == "input" and np.isnan(inputs[x]).any()]
    names = names or concrete
    source = (
        f"from the argument {' or '.join(map(repr, names))}"
        if names
        else "from the model's own arrays, or a function such as the log of a negative number"
    )
    error = DataError(f"Site {term.name!r} meets NaN{place}, {source}. {_MASKING}")
    return bool(names) or _holds_nan(value), error


def explain(program: LogDensityProgram, inputs: Inputs, points: np.ndarray) -> str:
    """Why the density is zero at these points ``(d, n)``, told for the one nearest to working."""
    labels: list[tuple[Term, str]] = []
    nodes: list[Node] = []
    at_point = program.layout.at_point
    for term in program.terms:
        finite = {_NOT_FINITE: simplify("is_finite", program.row_log_prob(term))}
        for requirement, ok in (program.conditions(term) | finite).items():
            labels.append((term, requirement))
            nodes += map(at_point, (broadcast(ok, joint_shape((ok, term.log_prob))), term.value))
    evaluator, candidates = Evaluator(nodes), []
    for point in points.T[: np.clip(_MOST_ELEMENTS // evaluator.widest, 1, _MOST_POINTS)]:
        results = [r[..., 0, 0] for r in evaluator(inputs, point[:, None, None])]
        failures = [(i, ~ok) for i, ok in enumerate(results[::2]) if not ok.all()]
        if failures:
            # A point that the prior rules out says little about the data.
            in_prior = sum(bad.sum() for i, bad in failures if not labels[i][0].likelihood)
            i, bad = failures[0]
            rank = in_prior, sum(bad.sum() for _, bad in failures)
            candidates.append((rank, point, *labels[i], bad, results[2 * i + 1]))
    if not candidates:
        return "The density is zero or undefined at every point that was tried."
    _, point, term, requirement, bad, value = min(candidates, key=lambda candidate: candidate[0])
    if requirement == _NOT_FINITE:
        rows = saturated(at_point(program.row_log_prob(term)), inputs, point[:, None, None])
        if np.isfinite(rows.value).all():
            requirement = OUT_OF_RANGE
        elif any(x.op == "opaque" for x in walk([term.log_prob])):  # which cannot be seen into
            requirement += ". If a loop multiplies many probabilities, add their logs instead"
    return _violation_text(term, requirement, bad, value)
