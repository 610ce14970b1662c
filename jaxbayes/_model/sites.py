"""The sites of a model by name, and users' functions of them, as expressions of the point."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbayes._ir import shapes
from jaxbayes._ir.build import NAN, simplify
from jaxbayes._ir.convert import convert
from jaxbayes._ir.node import BOOL, Node, const
from jaxbayes._jax.tracing import make_jaxpr
from jaxbayes._model.cache import cached
from jaxbayes._model.diagnosis.indices import refuse_in_function, spoilt_elements
from jaxbayes._model.elements import element
from jaxbayes._model.expression import Expression
from jaxbayes._model.labels import Labels
from jaxbayes._model.program import Inputs, LogDensityProgram
from jaxbayes._model.tracing.indexed import carried
from jaxbayes._model.tracing.inputs import ModelInputs
from jaxbayes._model.tracing.recorder import Site
from jaxbayes.errors import DataError, JaxBayesError

_ELEMENT = re.compile(r"(.+)\[\s*(-?\d+(?:\s*,\s*-?\d+)*)\s*\]")
_MOST_LISTED = 40
"""Names in an error message."""


class Sites(dict[str, Site]):
    """In the model's order, without outcomes that were left out."""

    def __init__(self, program: LogDensityProgram, inputs: Inputs, source: ModelInputs) -> None:
        ignored = program.options.ignored
        super().__init__(item for item in program.trace.sites.items() if item[0] not in ignored)
        self._program, self._inputs = program, inputs
        self.labels = Labels(source, program.trace)

    @property
    def parameters(self) -> list[str]:
        """The latent sites, whether they are free or fixed."""
        return [name for name, site in self.items() if site.role == "latent"]

    @property
    def axes(self) -> dict[str, range]:
        """The positions of the axes of each site that has a free element."""
        return {name: site.axes for name, site in self._program.layout.sites.items()}

    def node(self, name: str) -> Node:
        """The value of a site, as a graph of the point and the data. For the model layer alone."""
        if name not in self:
            raise self._unknown(name)
        x = self._program.trace.values[name]
        for elements, _ in self._spoilt(name):
            x = simplify("select", const(elements), NAN, simplify("number", x))
        return self._program.layout.at_point(x)

    @cached
    def _spoilt(self, name: str) -> list[tuple[np.ndarray, DataError]]:
        """Elements that a bad index gave, as in a masked row. They are NaN, or refused by name."""
        is_deterministic = self[name].role == "deterministic"
        return spoilt_elements(self._program, name, self._inputs) if is_deterministic else []

    def value(self, name: str) -> Expression:
        """A site of any shape."""
        return Expression(self.node(name), self._inputs, self[name].discrete)

    @cached
    def parameter(self, row: int) -> Expression:
        """One row of ``Density.values``, at the cost of that row alone."""
        return Expression(element(self._program.layout.values, row, self._inputs), self._inputs)

    def at(self, points: np.ndarray, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Arrays ``(n, *site shape)`` at points ``(d, n)``; by default, of all but the outcomes."""
        if names is None:
            names = [name for name, site in self.items() if site.role != "observed"]
        arrays = {}
        for name in names:
            values = np.moveaxis(self.value(name)(points), -1, 0)
            integer = self[name].discrete and not np.isnan(values).any()
            arrays[name] = np.ascontiguousarray(values, np.int64 if integer else float)
        return arrays

    def locate(self, name: str) -> tuple[str, int | None]:
        """The site that a name such as ``u[0]`` or ``u[Paris]`` is in, and any flat element."""
        if name in self:
            return name, None
        match = _ELEMENT.fullmatch(self.labels.positional(name)) if isinstance(name, str) else None
        if match is None or match[1] not in self:
            raise self._unknown_element(name)
        site, index = match[1], [int(i) for i in match[2].split(",")]
        shape = self[site].shape
        if len(index) != len(shape) or not all(-n <= i < n for i, n in zip(index, shape)):
            raise JaxBayesError(f"There is no {name}: the site {site!r} has shape {shape}.")
        return site, int(np.ravel_multi_index(index, shape, mode="wrap"))

    def scalar(self, name: str) -> Expression:
        """A scalar site, or one element of a site."""
        site, element = self.locate(name)
        x = self.node(site)
        if element is None and x.size != 1:
            first = self.labels.shown(f"{site}[{', '.join('0' * x.ndim)}]")
            raise JaxBayesError(
                f"The site {site!r} has shape {x.shape}. Name one element, as {first!r}."
            )
        for elements, refusal in self._spoilt(site):
            if np.broadcast_to(elements, x.shape).flat[element or 0]:
                raise refusal
        one = shapes.element(x, element or 0)
        return Expression(one, self._inputs, self[site].discrete, siblings=x.size)

    def function(self, f: Callable[..., Any]) -> Expression:
        """A user's jax.numpy function of the sites that its arguments name."""
        x, dtype = self._traced(f)
        return Expression(x, self._inputs, dtype.kind in "biu")

    def labels_of(self, name: str, x: Expression) -> Labels:
        """Those of a function's value, whose axes take the labels of the sites they run along."""
        known = {
            (self.node(site), axis): labels
            for site in self
            for axis, labels in enumerate(self.labels.axes(site))
            if labels
        }
        return self.labels.of_array(name, x.shape, carried(x.node, known))

    def event(self, f: Callable[..., Any]) -> Expression:
        """Like `function`, for one that has to be boolean."""
        x, dtype = self._traced(f)
        if dtype != BOOL:
            raise JaxBayesError(
                f"An event must be true or false, such as lambda a: a > 0, not {dtype}."
            )
        return Expression(x, self._inputs, True)

    def _traced(self, f: Callable[..., Any]) -> tuple[Node, np.dtype]:
        if not callable(f):
            raise JaxBayesError(
                f"Expected a function of the parameters, such as lambda a, b: a + b, not {f!r}."
            )
        parameters = inspect.signature(f).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        for name, p in named.items():
            if name not in self and p.default is p.empty:
                raise self._unknown(name)
        takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        nodes = {name: self.node(name) for name in self if takes_all or name in named}
        positional = [x for x, p in named.items() if p.kind == p.POSITIONAL_ONLY and x in self]
        specs = [
            jax.ShapeDtypeStruct(
                x.shape, np.int64 if self[name].discrete and x.dtype != BOOL else x.dtype
            )
            for name, x in nodes.items()
        ]

        def run(*values: Any) -> list[Any]:
            given = dict(zip(nodes, values))
            return [jnp.asarray(f(*[given.pop(name) for name in positional], **given))]

        try:
            jaxpr = make_jaxpr(run, specs)
        except JaxBayesError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            raise JaxBayesError(
                "The function must return one array, computed with jax.numpy: use jnp.where for "
                "`if`, & | ~ for `and`, `or`, `not`, and an element's position for its label. "
                f"It raised {type(error).__name__}: " + "".join(str(error).splitlines()[:1])
            ) from error
        if (dtype := jaxpr.out_avals[0].dtype).kind == "c":
            raise JaxBayesError("The function is complex. Take its real part, modulus or angle.")
        (value,) = convert(jaxpr, list(nodes.values()))
        refuse_in_function(value, self._inputs)
        return value, dtype

    def _unknown_element(self, name: Any) -> JaxBayesError:
        site = str(name).partition("[")[0]
        labelled = site in self and any(self.labels.axes(site))
        return self._unknown(name, self.labels.names(site) if labelled else None)

    def _unknown(self, name: Any, known: list[str] | None = None) -> JaxBayesError:
        known = known or [site for site in self if self[site].role != "observed"]
        listed = ", ".join(map(repr, known[:_MOST_LISTED]))
        more = ", ..." if len(known) > _MOST_LISTED else ""
        return JaxBayesError(
            f"The model has no parameter {name!r}. The known names are {listed}{more}."
        )
