"""A model with its data, as the density that a rule integrates.

A target holds a graph and its own copy of the data, and never runs the model again to answer, so a
model that changes later cannot change it. `read` makes one, and `variants` makes others from it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxbayes._backend.product import product_sums
from jaxbayes._core.views import View
from jaxbayes._ir.node import node
from jaxbayes._model.changes.held import held_input
from jaxbayes._model.changes.roles import Roles, roles_of
from jaxbayes._model.changes.subsets import thinning_weights
from jaxbayes._model.diagnosis import diagnose
from jaxbayes._model.diagnosis.hidden_indices import wrapped_arguments
from jaxbayes._model.diagnosis.indices import hidden_overflows
from jaxbayes._model.program import (
    Inputs,
    LogDensityProgram,
    Options,
    inputs_of,
    program_of,
    weight_input,
)
from jaxbayes._model.rows import Rows
from jaxbayes._model.sites import Sites
from jaxbayes._model.staged import Box, StagedDensity, joined
from jaxbayes._model.structure import breakpoints
from jaxbayes._model.tracing.data import Model
from jaxbayes._model.tracing.inputs import ModelInputs
from jaxbayes._model.tracing.tracer import ModelTracer
from jaxbayes.errors import JaxBayesError


class Powers(NamedTuple):
    """What each part of the density is raised to."""

    prior: float = 1.0
    likelihood: float = 1.0
    jacobian: float = 1.0


_WORTH_SUBSAMPLING = 0.5
"""A larger share of the rows saves less than another data stage costs."""
_CONCAVE_SAVING, _CONCAVE_SHARE = 8, 1 / 64
"""A log-concave density has one mode, which a few rows lead to as well as many. So its share of
the rows is divided by the first, but is no less than the second."""


@dataclass(frozen=True, eq=False)
class Target(View):
    """The posterior of one model and data set up to its normalisation, or a batch of variations."""

    staged: StagedDensity
    source: ModelInputs
    program: LogDensityProgram
    inputs: Inputs
    powers: Powers

    def __post_init__(self) -> None:
        vars(self).update(vars(View(self.staged)))

    @property
    def model(self) -> Model:
        return self.source.model

    @property
    def data(self) -> dict[str, Any]:
        """The model's arguments. The arrays are read-only."""
        return dict(self.source.data)

    @property
    def names(self) -> tuple[str, ...]:
        """The scalar parameters, which are the rows of `values`."""
        return self.staged.names

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.program, self.inputs, self.source)

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.program, self.inputs)

    @cached_property
    def roles(self) -> Roles:
        """What each argument is to the model, which is found by running it again."""
        self.tracer()
        return vars(self)["roles"]

    @property
    def fixed(self) -> dict[str, np.ndarray]:
        """The values at which sites are held, with NaN for their elements that are free."""
        fixed = {}
        for site, elements in self.program.options.held:
            values = self.inputs[held_input(site, self.program.trace.sites[site].shape)][..., 0, 0]
            is_held = np.isin(np.arange(values.size), elements).reshape(values.shape)
            fixed[site] = np.where(is_held, values, np.nan)
        return fixed

    def check_unchanged(self) -> None:
        """Raise if the model no longer behaves as it did. Call this before running it again."""
        self.source.retraced(self.program.trace.digest)

    def tracer(self) -> ModelTracer:
        """For one call that runs the unchanged model on other data. This also settles `roles`."""
        tracer = self.source.retraced(self.program.trace.digest)[0]
        if "roles" not in vars(self):
            vars(self)["roles"] = roles_of(tracer, self.source.data, self.program, self.inputs)
        return tracer

    def product_sums(
        self, axes: Sequence[np.ndarray], tick: Callable[[int], object] | None = None
    ) -> tuple[float, np.ndarray, np.ndarray, np.ndarray, bool]:
        """Sums of the density of a single problem over the product of these nodes."""
        return product_sums(self.staged.runner, axes, tick)

    # What is known of the density without evaluating it.

    def explain(self, points: np.ndarray) -> str:
        """Which site and row make the density zero at these points ``(d, ...)``."""
        inputs = inputs_of(self.inputs, 0)
        return diagnose.explain(self.program, inputs, np.reshape(points, (len(self.axes), -1)))

    def breakpoints(self, axis: int, problem: int = 0) -> np.ndarray:
        return breakpoints.on_axis(self.program, inputs_of(self.inputs, problem), axis)

    def cancellation(self, points: np.ndarray) -> np.ndarray:
        """The part of `measured_rounding` that needs no compiled kernel."""
        return self.staged.cancellation(points)

    def is_smooth_within(self, low: np.ndarray, high: np.ndarray) -> bool:
        """Whether the density is sure to have no jump or kink in a box of the scalars' values."""
        box = self.staged.box
        inside = (low >= box.low.T).all() and (high <= box.high.T).all()
        return breakpoints.is_smooth(self.program) and bool(inside)

    @property
    def is_log_concave(self) -> bool:
        """Whether the formula of the density, in the model's units, is sure to be log-concave."""
        return min(self.powers) >= 0 and bool(self.program.concave(self.inputs)[0].all())

    @property
    def has_one_mode(self) -> bool:
        """Whether the density is sure to be log-concave all over its own coordinates."""
        plain = all(axis.kind == "linear" for axis in self.axes) and not self.program.has_edges
        return plain and self.is_log_concave

    @property
    def may_hide_overflow(self) -> bool:
        return self.staged.density.kernel.may_hide_overflow

    # Other targets of the same trace.

    def single(self, problem: int) -> "Target":
        """One problem of the batch."""
        if self.count == 1:
            return self
        return checked_target(
            self.source, self.program, inputs_of(self.inputs, problem), self.powers
        )

    def changed(self, inputs: Inputs, **options: Any) -> "Target":
        """With some inputs and `Options` replaced."""
        new = program_of(self.program.trace, self.program.options._replace(**options))
        return checked_target(self.source, new, self.inputs | inputs, self.powers)

    def weighted(self, weights: Mapping[str, np.ndarray]) -> "Target":
        """With a weight for each element of each likelihood term, or a column for each problem."""
        inputs = {}
        for term in self.rows.terms:
            x = weight_input(term)
            weight = weights[term.name].reshape(*x.shape, -1, 1)
            inputs[x] = weight * self.inputs[x] if x in self.inputs else weight
        return self.changed(inputs, weighted=True)

    def subsampled(self, cost: float) -> "Target":
        """The rows may cost what the rest of the kernel leaves of `cost`, and at least half."""
        staged = self.staged.density
        by_row = self.cost - staged.kernel.cost
        share = max(cost - staged.kernel.cost, cost / 2) / by_row if by_row else 1.0
        if share > _WORTH_SUBSAMPLING or self.count > 1:
            return self
        if share > _CONCAVE_SHARE and self.is_log_concave:
            share = max(share / _CONCAVE_SAVING, _CONCAVE_SHARE)
        kept = share * max(staged.arrays[i].shape[1] for i in staged.kernel.tables)
        thin = self.weighted(thinning_weights(self.rows, kept))
        return replace(thin, staged=replace(thin.staged, density=thin.staged.density.compact()))

    def __reduce__(self) -> tuple[Any, ...]:
        """The graph cannot be pickled, so the model is read again, and must not have changed."""
        trace = self.program.trace
        extra = [
            (x.params, x.shape, v) for x, v in self.inputs.items() if x not in trace.inputs.values()
        ]
        return _restore, (self.source, trace.digest, self.program.options, extra, self.powers)


def _restore(
    source: ModelInputs, digest: str, options: Options, extra: list[Any], powers: Powers
) -> Target:
    trace = source.retraced(digest)[1]
    inputs = trace.bind(source.data) | {
        node("input", (), params, shape): v for params, shape, v in extra
    }
    return checked_target(source, program_of(trace, options), inputs, powers)


def stage(
    source: ModelInputs, program: LogDensityProgram, inputs: Inputs, powers: Powers, count: int = 1
) -> tuple[Target, dict[int, JaxBayesError]]:
    """Run the data stage of a batch, and find what is wrong with any of its problems."""
    count = max([count, *(value.shape[-2] for value in inputs.values())])
    density, (valid, box) = program.density.stage(inputs, count)
    density.scalars[: len(powers), :, 0] = np.array(powers)[:, None]
    suspect = not valid.all() or np.isnan(density.scalars).any()
    errors = diagnose.data_errors(program, inputs, count, source) if suspect else {}
    errors = hidden_overflows(program, inputs, count) | errors
    errors = wrapped_arguments(program, inputs, count, source.model, source.data) | errors
    values, layout = program.values.stage(inputs, count)[0], program.layout
    parts = tuple(layout.names), tuple(layout.axes), density, values, Box(*box[..., 0])
    return Target(StagedDensity(*parts, source.devices), source, program, inputs, powers), errors


def checked_target(
    source: ModelInputs, program: LogDensityProgram, inputs: Inputs, powers: Powers
) -> Target:
    target, errors = stage(source, program, inputs, powers)
    if errors:
        raise errors[min(errors)]
    return target


class Stack(View):
    """One batch from single targets of equal structure, which may differ in their row counts."""

    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__(joined([target.staged for target in targets]))
        self._targets = targets

    @property
    def has_one_mode(self) -> bool:
        return all(target.has_one_mode for target in self._targets)

    @property
    def may_hide_overflow(self) -> bool:
        return self._targets[0].may_hide_overflow

    def single(self, problem: int) -> Target:
        return self._targets[problem]

    def breakpoints(self, axis: int, problem: int = 0) -> np.ndarray:
        return self._targets[problem].breakpoints(axis)

    def subsampled(self, cost: float) -> "Stack":
        return self

    def explain(self, points: np.ndarray) -> str:
        return "The data are impossible."  # such a problem is solved again alone
