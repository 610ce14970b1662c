"""Assemble the terms of a trace into the one function of points that a rule integrates.

    log density = a log prior + b log likelihood + c log Jacobian

The powers a, b and c are run-time scalars, and held values and row weights are data, so changing
any of them compiles nothing new. The result keeps the contract of `Density`: it is never NaN, and
where a constraint is broken it tells by how much.
"""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbayes._backend.program import Program, runtime_scalar
from jaxbayes._core.density import (
    LOG_ZERO,
    MAX_ROUNDING,
    OUTSIDE,
    ROUNDING_PENALTY,
    VIOLATION_RANGE,
)
from jaxbayes._core.limits import WORST_USABLE
from jaxbayes._ir import integers, shapes
from jaxbayes._ir.build import FALSE, TRUE, ZERO, broadcast, combine, nonzero, simplify
from jaxbayes._ir.evaluate import Evaluator
from jaxbayes._ir.node import FLOAT, Node, node, walk
from jaxbayes._ir.passes.curvature import concave_if
from jaxbayes._ir.passes.margins import clauses, violation
from jaxbayes._ir.rows import algebra as rows
from jaxbayes._ir.rows.fusion import fused
from jaxbayes._model.cache import cached
from jaxbayes._model.changes.held import Held
from jaxbayes._model.parameterisation import Parameterisation
from jaxbayes._model.tracing.recorder import Term
from jaxbayes._model.tracing.trace import ModelTrace, is_active, row_weight

Inputs = dict[Node, np.ndarray]
"""Each value is ``(*shape, problems, 1)``, with one problem if they all share it."""

PRIOR, LIKELIHOOD, JACOBIAN, MAGNITUDE = map(runtime_scalar, range(4))
"""The last asks for the size of the parts of the log density, in place of their sum."""

_ROUNDING = 8 * np.finfo(float).eps
"""A bound on the rounding of the sum, relative to the sizes of its parts: a few steps for each."""
_HARMLESS_ROUNDING = 16 * WORST_USABLE
"""A bound beyond this many nats is taken off the density, so that rounding never makes a mode. A
fit states a sixteenth of the bound as its error, so none that is accepted has lost any of it."""
_CANCELLED = 1e3
"""Parts have cancelled where their sizes add up to this many times their sum."""


class Options(NamedTuple):
    """What sets a program apart from the others of its trace."""

    held: Held = ()
    model_units: bool = False
    """Whether the axes are the scalars themselves, in place of free coordinates."""
    weighted: bool = False
    """Whether each row of the likelihood has a weight among the inputs."""
    ignored: frozenset[str] = frozenset()
    """Terms that are left out."""


def one_problem(array: np.ndarray, problem: int) -> np.ndarray:
    """Of an input or a result, whose problems are on the axis before the last."""
    return array[..., problem % array.shape[-2], None, :]


def inputs_of(inputs: Mapping[Node, np.ndarray], problem: int) -> Inputs:
    return {x: one_problem(array, problem) for x, array in inputs.items()}


def weight_input(term: Term) -> Node:
    """The input that weights a term's rows."""
    return node("input", (), (("weight", term.name),), term.log_prob.shape)


@cached
def program_of(trace: ModelTrace, options: Options) -> "LogDensityProgram":
    return LogDensityProgram(trace, options)


class LogDensityProgram:
    """The programs of a trace under some options."""

    def __init__(self, trace: ModelTrace, options: Options) -> None:
        self.trace, self.options = trace, options
        self.layout = Parameterisation(trace, options.held, options.model_units)
        self.terms = [term for term in trace.terms if term.name not in options.ignored]

    def row_log_prob(self, term: Term) -> Node:
        """A term's log density in each row, as a function of the model's parameters."""
        weight = row_weight(term)
        if self.options.weighted and term.likelihood:
            weight = simplify("times", weight_input(term), weight)
        return broadcast(simplify("times", weight, term.log_prob), term.log_prob.shape)

    def conditions(self, term: Term) -> dict[str, Node]:
        """What must hold in each row of a term, by what it requires; "" is the support."""
        inactive = simplify("not", is_active(term))
        if self.options.weighted and term.likelihood:
            inactive = simplify("or", inactive, simplify("not", nonzero(weight_input(term))))
        required = term.conditions | ({} if term.name in self.layout.mapped else {"": term.support})
        return {requirement: simplify("or", inactive, ok) for requirement, ok in required.items()}

    def where_possible(self, term: Term, log_prob: Node) -> Node:
        """A term's rows as a function of the point, with -inf in each that breaks a condition."""
        possible = combine("and", self.conditions(term).values(), TRUE)
        return self.layout.at_point(simplify("select", possible, log_prob, -math.inf))

    @cached_property
    def density(self) -> Program:
        """The log density. Its extras are whether the data pass their checks, and the axes' box."""
        by_rows = rows.algebra()
        total = self._total(by_rows)
        size = rows.magnitude(total)
        value = simplify("sub", total, _rounding_penalty(total, size))
        in_range = simplify("and", simplify("lt", LOG_ZERO, value), simplify("lt", value, math.inf))
        value = simplify("select", in_range, value, -math.inf)
        valid, broken = self._constraints(by_rows)
        clipped = simplify("min", simplify("max", broken, VIOLATION_RANGE[0]), VIOLATION_RANGE[1])
        outside = simplify("mul", clipped, OUTSIDE)
        value = simplify("select", simplify("lt", 0.0, broken), outside, value)
        output = simplify("select", nonzero(MAGNITUDE), size, value)
        return Program(fused(output), [valid, self.layout.box])

    def _total(self, by_rows: Callable[[Node], Node]) -> Node:
        totals = {PRIOR: ZERO, LIKELIHOOD: ZERO}
        for term in self.terms:
            total = shapes.reduction("reduce_sum", self.layout.at_point(self.row_log_prob(term)))
            power = LIKELIHOOD if term.likelihood else PRIOR
            totals[power] = simplify("add", totals[power], by_rows(total))
        totals[JACOBIAN] = by_rows(self.layout.log_jacobian)
        return combine("add", (simplify("times", power, x) for power, x in totals.items()))

    def _constraints(self, by_rows: Callable[[Node], Node]) -> tuple[Node, Node]:
        """Whether the data meet those on them alone, and by how much a point breaks the others."""
        required = {False: list(self.layout.conditions), True: []}
        for term in self.terms:
            conditions = self.conditions(term).values()
            required[bool(term.likelihood)] += map(self.layout.at_point, conditions)
        valid, broken = simplify("not", self._needs_diagnosis()), ZERO
        for likelihood, oks in required.items():
            # At a power of zero, the data rule nothing out.
            weight = simplify("number", nonzero(LIKELIHOOD)) if likelihood else 1.0
            for clause in dict.fromkeys(part for ok in oks for part in clauses(ok)):
                if clause.varies:
                    amount = simplify("times", weight, by_rows(violation(clause)))
                    broken = simplify("add", broken, amount)
                else:
                    valid = simplify("and", valid, shapes.reduction("reduce_and", clause))
        return valid, broken

    def _needs_diagnosis(self) -> Node:
        """Whether the data hold a NaN or an infinity, or fail a check, masked or not."""
        nodes = walk(x for term in self.terms for x in (term.log_prob, term.value, term.scale))
        suspects = [x for x in self.trace.inputs.values() if x.dtype == FLOAT]
        suspects += [
            x for x in nodes if x.op == "const" and x.dtype == FLOAT and np.isnan(x.value).any()
        ]
        suspects += [x.args[1] for x in nodes if x.op == "take" and not x.args[1].varies]
        finite = (shapes.reduction("reduce_and", simplify("is_finite", x)) for x in suspects)
        valid = (c.valid for c in map(integers.check_of, nodes) if c)
        passed = (*finite, *(shapes.reduction("reduce_and", ok) for ok in valid))
        return combine("or", (simplify("not", ok) for ok in passed), FALSE)

    @cached_property
    def calls_numpy(self) -> bool:
        """Whether each evaluation calls the user's Python, and so should be made sparingly."""
        nodes = walk(term.log_prob for term in self.terms)
        return any(x.op == "opaque" and x.params[0].calls_numpy for x in nodes)

    @cached_property
    def concave(self) -> Evaluator:
        """From the data, whether the log density is provably concave in the model's units."""
        return Evaluator([concave_if([self.row_log_prob(term) for term in self.terms])])

    @cached_property
    def has_edges(self) -> bool:
        """Whether any condition on the point can make the density zero."""
        required = (ok for term in self.terms for ok in self.conditions(term).values())
        return any(ok.varies for ok in (*self.layout.conditions, *required))

    @cached_property
    def values(self) -> Program:
        return Program(self.layout.values)


def _rounding_penalty(total: Node, size: Node) -> Node:
    """What to take off a sum whose parts have this size, so that rounding never passes for mass.

    The steep part is for cancellation alone. A density that is merely very low keeps its digits,
    and leads a search back to the mass.
    """
    gentle = simplify("sub", simplify("mul", size, _ROUNDING), _HARMLESS_ROUNDING)
    cancelled = simplify("sub", size, simplify("mul", simplify("abs", total), _CANCELLED))
    excess = simplify("sub", simplify("mul", cancelled, _ROUNDING), MAX_ROUNDING)
    return simplify("max", simplify("max", gentle, simplify("mul", excess, ROUNDING_PENALTY)), 0.0)
