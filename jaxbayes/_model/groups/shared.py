"""The terms that hold no effect. Unless they sum over rows, they compile nothing.

They are a target of their own, over the hyperparameters, whatever integrates the effects.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxbayes._backend.program import RUNTIME_SCALARS, Kernel, Staged, runtime_scalar
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._ir.build import ONE, TRUE, ZERO
from jaxbayes._ir.node import Node, copy, node
from jaxbayes._ir.shapes import Rewriter
from jaxbayes._model.cache import Last, cached
from jaxbayes._model.program import LogDensityProgram, program_of
from jaxbayes._model.structure.priors import flat_axes
from jaxbayes._model.target import Target, checked_target
from jaxbayes._model.tracing.recorder import Term
from jaxbayes._model.tracing.trace import is_bounded_above


@cached
def _uncompiled(program: LogDensityProgram) -> Kernel:
    kernel = program.density.kernel
    slots = {runtime_scalar(i): node("slot", (), (i,)) for i in range(RUNTIME_SCALARS)}
    return replace(kernel, output=copy([kernel.output], slots)[0])


@dataclass(frozen=True, eq=False)
class Shared:
    """A ``Density`` that passes on to its target whatever it does not do itself."""

    target: Target

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "target"), name)

    @cached
    def _staged(self, magnitude: bool) -> Staged:
        staged = self.target.staged.density.with_runtime_scalars((*self.target.powers, magnitude))
        return replace(staged, kernel=_uncompiled(self.target.program))

    def _run(self, points: np.ndarray, magnitude: bool) -> np.ndarray:
        flat = points.reshape(len(points), 1, math.prod(points.shape[1:]))
        logs = self._staged(magnitude).with_numpy(flat)
        return (logs + np.zeros(flat.shape[1:])).reshape(points.shape[1:])

    def log_density(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        compiled = self.target.staged.density.kernel.tables and len(points)
        return self.target.log_density(points) if compiled else self._run(points, False)

    def rounding(self, points: np.ndarray, which: np.ndarray | None = None) -> np.ndarray:
        if self.target.staged.density.kernel.tables:
            return self.target.rounding(points)
        return np.nan_to_num(self._run(points, True), posinf=0) * np.finfo(float).eps


def without_effects(term: Term, log_prob: Node, conditions: Iterable[Node]) -> Term:
    """What is left of a term that holds effects."""
    plain: dict[str, Any] = {"value": ZERO, "scale": ONE, "mask": TRUE, "support": TRUE}
    numbered = {str(i): ok for i, ok in enumerate(conditions, 1)}
    return replace(term, log_prob=log_prob, conditions=numbered, **plain)


def shared_target(target: Target, effects: Collection[str], terms: Sequence[Term]) -> Target:
    """The target of these terms, over the sites that are not effects."""
    last = Last.of(target.program, shared_target)
    key = list(effects), [(term.log_prob, term.conditions) for term in terms]
    if (program := last.get(key)) is None:
        last.put(key, program := _shared_program(target.program, effects, terms))
    return checked_target(target.source, program, target.inputs, target.powers)


def _shared_program(
    whole: LogDensityProgram, effects: Collection[str], terms: Sequence[Term]
) -> LogDensityProgram:
    trace, options = whole.trace, whole.options
    # A search starts from the priors, which may depend on the effects.
    typical = Rewriter({trace.latents[x].value: whole.layout.centre(x) for x in effects})
    others = {
        name: replace(latent, typical=latent.typical and tuple(map(typical, latent.typical)))
        for name, latent in trace.latents.items()
        if name not in effects
    }
    held = tuple(pair for pair in options.held if pair[0] in others)
    return program_of(
        replace(trace, terms=tuple(terms), latents=others),
        options._replace(held=held, weighted=False),
    )


def factorisation_of(
    target: Target, shared: Target, sites: tuple[str, ...], terms: Any, recipe: tuple[Any, ...]
) -> Factorisation:
    effect_axes = np.concatenate([np.array(target.sites.axes[name], int) for name in sites])
    scalar = {name: i for i, name in enumerate(target.names)}
    shared_scalars = np.array([scalar[name] for name in shared.names], int)
    own = [target.program.layout.sites[name].scalars for name in sites]
    doubtful = _may_diverge(target)
    flat = {target.axes[i].name for i in flat_axes(target.program).axes}
    return Factorisation(
        shared=Shared(shared),
        sites=sites,
        shared_axes=np.setdiff1d(np.arange(len(target.axes)), effect_axes),
        effect_axes=effect_axes,
        shared_scalars=shared_scalars,
        effect_scalars=np.concatenate([np.array(span, int) for span in own]),
        unbounded=tuple(i for i, axis in enumerate(shared.axes) if axis.name in flat),
        proper=target.powers.prior == 1 and all(term.likelihood for term in doubtful),
        recipe=recipe,
        terms=terms,
    )


def _may_diverge(target: Target) -> list[Term]:
    """The priors that are not normalised by their form, and the factors with no upper bound."""
    latents = target.program.trace.latents
    return [
        term
        for term in target.program.terms
        if (term.kind == "latent" and not latents[term.name].proper)
        or (term.kind == "factor" and not is_bounded_above(term))
    ]
