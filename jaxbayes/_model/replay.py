"""Run a target's model again under NumPyro's own handlers, inside a JAX trace.

The graph of a target has no derivatives, and a check of the graph should not rest on it. So
samplers and scores go back to the model itself, and to each distribution's own ``log_prob``.
"""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger

from jaxbayes._ir.build import broadcast, core
from jaxbayes._ir.convert import convert
from jaxbayes._ir.evaluate import Evaluator
from jaxbayes._ir.node import Node, node
from jaxbayes._jax.tracing import make_jaxpr
from jaxbayes._model.cache import cached
from jaxbayes._model.program import LogDensityProgram
from jaxbayes._model.target import Target
from jaxbayes._model.tracing.concrete import Concrete
from jaxbayes._model.tracing.data import flatten, with_values
from jaxbayes._model.tracing.recorder import with_wide_carry
from jaxbayes._model.tracing.trace import EAGER, row_weight
from jaxbayes._model.tracing.tracer import float_conversions

Trace = dict[str, dict[str, Any]]
"""NumPyro's record of each site."""


class Parameter(NamedTuple):
    """The form of a latent site."""

    shape: tuple[int, ...]
    discrete: bool
    unconstrained_shape: tuple[int, ...]
    """The same as ``shape``, unless the support ties the elements together, as a simplex does."""
    unbounded_below: bool
    unbounded_above: bool


class LikelihoodTerm(NamedTuple):
    """An observed site, or a factor that is computed from data."""

    name: str
    is_factor: bool
    support_varies: bool
    weights: np.ndarray
    """The scale of each row, which is zero where the row is masked."""


class NumPyFunction:
    """A traced function that NumPy evaluates, so that it needs no compilation."""

    def __init__(self, output: Node, leaves: Sequence[Node], inputs: Mapping[Node, Any]) -> None:
        self._evaluate, self._leaves, self._inputs = Evaluator([output]), leaves, inputs
        self.widest = self._evaluate.widest
        """The most elements that an intermediate value has for one member of a batch."""

    def __call__(self, *arguments: np.ndarray) -> np.ndarray:
        """The arguments and the result have a last axis for the batch, of length 1 or n."""
        given = {x: np.asarray(a, float)[..., None, :] for x, a in zip(self._leaves, arguments)}
        return self._evaluate({**self._inputs, **given})[0][..., 0, :]


class Replay:
    """The model of a target, as a JAX function of its data and parameters."""

    def __init__(self, target: Target) -> None:
        target.check_unchanged()
        self._target, self._trace = target, target.program.trace
        self.data = [target.inputs[x][..., 0, 0] for x in self._trace.inputs.values()]
        """The arrays of the data that the model accepts as tracers."""
        self.terms = [term.name for term in target.program.terms]
        """The sample sites whose log densities add up to that of the target."""
        self.rows = sum(term.log_prob.size for term in target.program.terms)
        self.parameters = {
            name: Parameter(
                latent.value.shape,
                latent.discrete,
                (latent.value if latent.free is None else latent.free).shape,
                latent.free is None and core(latent.low).equals(-np.inf),
                latent.free is None and core(latent.high).equals(np.inf),
            )
            for name, latent in self._trace.latents.items()
        }
        self.executables = _executables(target.program)
        """A cache for the results of `compile`, shared with the same model on other data."""

    def run(self, data: Sequence[Any], choose: Callable[[dict[str, Any]], Any]) -> Trace:
        """Run the model on tracers of `data`, with ``choose(site)`` as each parameter's value."""
        given = self._target.data
        try:
            return self._run(given, data, choose)
        except TypeError:  # the fit may have read integers as floats
            for converted in float_conversions(given):
                with contextlib.suppress(TypeError, IndexError, ValueError):
                    return self._run(with_values(given, converted), data, choose)
            raise

    def _run(self, given: dict[str, Any], data: Sequence[Any], choose: Any) -> Trace:
        tracers, arguments = dict(zip(self._trace.inputs, data)), {}
        for path, value in flatten(given):
            if path in tracers:
                arguments[path] = tracers[path].astype(np.asarray(value).dtype)
            else:
                is_array = type(value) is np.ndarray
                arguments[path] = value.copy().view(Concrete) if is_array else value

        def substitute(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["value"] is not None:
                return None
            if (parameter := self.parameters.get(site["name"])) is None:
                return site["fn"].v  # a Delta
            return choose(site).astype(int if parameter.discrete else float)

        eager = self._trace.level == EAGER
        with (
            jax.ensure_compile_time_eval() if eager else contextlib.nullcontext(),
            handlers.block(),
            handlers.trace() as sites,
            handlers.substitute(substitute_fn=substitute),
            _WideScans(),
        ):
            self._target.model(**with_values(given, arguments))
        return sites

    def in_numpy(self, function: Callable[..., Any], *shapes: tuple[int, ...]) -> NumPyFunction:
        """Trace ``function(run, parameters, *arrays)``, for further arrays of these shapes.

        ``parameters`` is a dict by site, and ``run`` maps such a dict to the model's `Trace`. The
        result is called with the value of each parameter in turn, and then with the arrays.
        """
        data = list(self._trace.inputs.values())
        leaves = [latent.value for latent in self._trace.latents.values()]
        leaves += [node("latent", (), (f"\0array {i}",), shape) for i, shape in enumerate(shapes)]

        def traced(tracers: list[Any], arguments: list[Any]) -> list[Any]:
            def run(parameters: Mapping[str, Any]) -> Trace:
                return self.run(tracers, lambda site: parameters[site["name"]])

            parameters = dict(zip(self.parameters, arguments))
            return [function(run, parameters, *arguments[len(parameters) :])]

        specs = [[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs] for xs in (data, leaves)]
        (output,) = convert(make_jaxpr(traced, specs), data + leaves)
        return NumPyFunction(output, leaves, self._target.inputs)

    def likelihood_terms(self, parameters: Mapping[str, np.ndarray]) -> list[LikelihoodTerm]:
        """The terms of the likelihood, with their weights at one value of the parameters."""
        leaves = [self._trace.latents[name].value for name in parameters]
        values = [np.asarray(value)[..., None] for value in parameters.values()]
        terms = []
        for term in self._target.rows.terms:
            weight = broadcast(row_weight(term), term.log_prob.shape)
            weights = NumPyFunction(weight, leaves, self._target.inputs)(*values)[..., 0]
            terms.append(
                LikelihoodTerm(term.name, term.kind == "factor", term.support.varies, weights)
            )
        return terms


@cached
def _executables(program: LogDensityProgram) -> dict[Hashable, Any]:
    return {}


class _WideScans(Messenger):
    """Lets a scan start from a carry of 32 bits, as it may when the model is first traced."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow":
            msg["fn"] = partial(_scan, msg["fn"])


def _scan(scan: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return scan(*args, **kwargs)
    except TypeError:
        return scan(*with_wide_carry(*args), **kwargs)
