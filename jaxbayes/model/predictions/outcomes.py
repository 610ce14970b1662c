"""A fitted model at new inputs: its outcomes and deterministic sites, as graphs.

The model is traced once for each shape of input, with every sample site given a leaf as its value.
A leaf that is not a fitted parameter is unknown even at a point of the grid: an outcome, or the
effect of a new group.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from jaxbayes.dist import Flat
from jaxbayes.errors import DataError, JaxBayesError
from jaxbayes.kernel.graph import node as graph
from jaxbayes.kernel.graph import shapes
from jaxbayes.kernel.graph.build import make
from jaxbayes.kernel.graph.convert import latent
from jaxbayes.kernel.graph.evaluate import Evaluator
from jaxbayes.kernel.graph.node import Node, const, node
from jaxbayes.model.densities.pointwise import unvalidated
from jaxbayes.model.predictions import conditionals
from jaxbayes.model.predictions.elements import VALUE
from jaxbayes.model.predictions.inputs import Call, Completer
from jaxbayes.model.reading.trace import Reading, layout, model_key, reading, remember
from jaxbayes.model.target import Target

_MARK = "\0"
"""Separates a site's name from that of an aspect, as no name of a user's holds it."""


class _Describer(Messenger):
    """Gives each sample site a leaf, and notes the aspects of those that were not fitted."""

    def __init__(self, anchor: Any, fitted: Mapping[str, tuple[int, ...]], draws: bool) -> None:
        super().__init__()
        self.anchor, self.fitted, self.draws = anchor, fitted, draws
        self.found: dict[str, Any] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample":
            return
        name, given, fn = msg["name"], msg["value"], conditionals.uncensored(unvalidated(msg["fn"]))
        if isinstance(fn, dist.Delta) and given is None:
            return
        msg["stop"] = True
        if isinstance(fn, dist.Unit):
            return
        paired = conditionals.is_interval(msg["fn"])
        shape = msg["kwargs"].get("sample_shape", ()) + msg["fn"].shape()
        shape = jnp.broadcast_shapes(shape, np.shape(given))[: -1 if paired else None]
        value = latent(self.anchor, name, shape, int if fn.support.is_discrete else float)
        msg["value"] = jnp.stack([value, value], -1) if paired else value
        if self.fitted.get(name) == shape and not self.draws:
            self.found[f"{name}{_MARK}value"] = value
            return
        if self.draws:
            aspects = conditionals.draw_aspects(fn, shape, self.anchor)
        else:
            aspects = conditionals.law_aspects(fn, self.anchor)
            aspects |= {"joined": True} if fn.event_dim else {}
        for aspect, x in ({"value": value} | aspects).items():
            self.found[f"{name}{_MARK}{aspect}"] = jnp.broadcast_to(x, shape)


def _describe(target: Target, key: Hashable, arguments: dict[str, Any], draws: bool) -> Reading:
    fitted = {name: x.value.shape for name, x in target.plan.reading.latents.items()}

    def described(**data: Any) -> None:
        describer = _Describer(numpyro.sample(VALUE.params[0], Flat()), fitted, draws)
        with describer:
            target.model(**data)
        for label, value in describer.found.items():
            # With obs_mask NumPyro splits a site in two, and either half has its distribution.
            stem, split, aspect = label.partition(f"_observed{_MARK}")
            whole = split and f"{stem}_unobserved{_MARK}value" in describer.found
            numpyro.deterministic(f"{stem}{_MARK}{aspect}" if whole else label, value)

    return reading(described, arguments, (key, "outcomes", draws, tuple(fitted.items())))


def _by_site(found: Reading) -> dict[str, dict[str, Node]]:
    """The aspects of each sample site, in the model's order."""
    if "aspects" not in found.derived:
        sites: dict[str, dict[str, Node]] = {}
        for label in found.sites:
            name, _, aspect = label.partition(_MARK)
            if name and aspect:
                sites.setdefault(name, {})[aspect] = found.values[label]
        found.derived["aspects"] = sites
    return found.derived["aspects"]


@dataclass(frozen=True)
class Outcome:
    """A site at the new inputs."""

    value: Node
    """A leaf if the site is random at a point, and otherwise its expression."""
    discrete: bool
    random: bool
    aspects: dict[str, Node]
    """As `conditionals` names them. A deterministic site has only a "mean"."""


class Forecast:
    """One or more new inputs that share a trace. Several lie along the graph's axis of problems."""

    def __init__(self, target: Target, key: Hashable, found: Reading, calls: list[Call]) -> None:
        self.target, self.problems = target, len(calls)
        self._key, self._reading, self._call = key, found, calls[0]
        bound = [found.bind(call.arguments) for call in calls]
        self.inputs = target.inputs | {
            _renamed(x): np.concatenate([each[x] for each in bound], axis=-2) for x in bound[0]
        }
        self.sites = self._sites()
        """What can be predicted, in the model's order, with the sample sites first."""

    def _bound(self, found: Reading, nodes: Mapping[str, Node]) -> dict[str, Node]:
        """The nodes of a trace, in terms of the new data and of the fitted parameters' leaves."""
        places = {x: _renamed(x) for x in found.inputs.values()}
        for name, aspects in _by_site(found).items():
            if name in self.target.plan.reading.latents:
                places[aspects["value"]] = self._parameter(name, aspects["value"])
        wanted = {key: x for key, x in nodes.items() if key != "value"}
        return dict(zip(wanted, graph.copy(wanted.values(), places)))

    def at_point(self, nodes: Mapping[str, Node]) -> dict[str, Node]:
        """The nodes with the fitted parameters written in terms of points."""
        latents = self.target.plan.reading.latents
        places = {x.value: self.target.site_node(name) for name, x in latents.items()}
        return dict(zip(nodes, graph.copy(nodes.values(), places)))

    def _parameter(self, name: str, leaf: Node) -> Node:
        """A plate that has grown keeps its fitted elements, unless it is the plate of the rows."""
        fitted = self.target.plan.reading.latents[name].value
        if fitted.shape == leaf.shape:
            return fitted
        of_rows = fitted.ndim and leaf.shape[:1] == (self._call.rows.get(fitted.shape[0]),)
        if fitted.ndim != leaf.ndim or of_rows:
            return leaf
        at = np.full(leaf.shape, -1)
        shared = tuple(map(slice, np.minimum(fitted.shape, leaf.shape)))
        at[shared] = np.arange(fitted.size).reshape(fitted.shape)[shared]
        known = shapes.take(shapes.reshape(fitted, (fitted.size,)), const(at.clip(0)))
        return make("select", const(at >= 0), known, leaf) if (at < 0).any() else known

    def _sites(self) -> dict[str, Outcome]:
        found, fitted = self._reading, self.target.plan.reading.latents
        sites = {}
        for name, aspects in _by_site(found).items():
            if name in fitted and fitted[name].value is aspects["value"]:
                continue
            discrete = found.sites[f"{name}{_MARK}value"].discrete
            sites[name] = Outcome(aspects["value"], discrete, True, self._bound(found, aspects))
            if missing := self._missing(f"{name}{_MARK}log_prob"):
                raise DataError(
                    f"To predict {name!r} at the new rows, the model also needs {missing[0]!r}. "
                    "Give a value for each row, or one for them all."
                )
        for name, site in found.sites.items():
            plain = _MARK not in name and name not in sites and site.role == "deterministic"
            if plain and not self._missing(name):
                aspects = self._bound(found, {"mean": found.values[name]})
                sites[name] = Outcome(aspects["mean"], site.discrete, False, aspects)
        self._check_indices(sites)
        return sites

    def _missing(self, label: str) -> list[str]:
        """The placeholders that a recorded value depends on."""
        found, call = self._reading, self._call
        if label not in found.values or not call.placeholders:
            return []
        x = found.values[label]
        used = {path[0] for path in graph.leaves([x], "input")} & call.placeholders
        # Concrete data leave no trail, so see whether the value changes when they do.
        for name in call.placeholders - {path[0] for path in found.inputs}:
            given = np.asarray(call.arguments[name])
            other = call.arguments | {name: np.where(given == 1, 0, 1).astype(given.dtype)}
            try:
                same = _describe(self.target, self._key, other, False).values.get(label) is x
            except JaxBayesError:
                same = False
            used |= set() if same else {name}
        return sorted(used)

    def _check_indices(self, sites: Mapping[str, Outcome]) -> None:
        nodes = [x for site in sites.values() for x in (site.value, *site.aspects.values())]
        for x in graph.walk(nodes):
            if x.op != "take" or (at := x.args[1]).varies:
                continue
            if (bad := np.argwhere(np.isnan(Evaluator([at])(self.inputs)[0]))).size:
                used = sorted({path[-1] for path in graph.leaves([at], "input")})
                raise DataError(
                    f"An index in {used or 'the inputs'} is out of range in row {bad[0, 0]}. "
                    "For a new group, also give the argument that sets the number of groups."
                )

    def unknowns(self, nodes: Iterable[Node]) -> set[str]:
        """The random sites that these nodes depend on."""
        used = set(graph.walk(nodes))
        return {name for name, site in self.sites.items() if site.random and site.value in used}

    @cached_property
    def samplers(self) -> dict[str, dict[str, Node]]:
        """The aspects by which each random site is drawn. They take a trace of their own."""
        if model_key(self.target.model) != self._key:
            self.target.check_unchanged()
        found = _describe(self.target, self._key, self._call.arguments, True)
        sites = ((name, own) for name, own in _by_site(found).items() if name in self.sites)
        return {name: self.at_point(self._bound(found, aspects)) for name, aspects in sites}


def _renamed(x: Node) -> Node:
    """New data get leaves of their own, as a parameter's bounds may refer to the fitted data."""
    return node("input", (), (("new", *x.params[0]),), x.shape, x.dtype)


def forecasts(target: Target, inputs: Sequence[Any]) -> Iterator[tuple[list[int], Forecast]]:
    """The model at each of some inputs, in groups that share a trace, with their positions."""
    key, completer = model_key(target.model) or object(), Completer(target)
    if target.plan.reading.derived.get("model") != key:  # an update notes the key that it saw
        target.check_unchanged()
    observed = any(term.kind == "observed" for term in completer.terms)
    groups: dict[Hashable, tuple[Reading, list[int], list[Call]]] = {}
    for position, data in enumerate(inputs):
        found, call = _first_that_runs(target, key, list(completer.attempts(data)), observed)
        _, positions, calls = groups.setdefault((found, call.placeholders), (found, [], []))
        positions.append(position)
        calls.append(call)
    for found, positions, calls in groups.values():
        yield positions, Forecast(target, key, found, calls)


def _first_that_runs(
    target: Target, key: Hashable, calls: list[Call], observed: bool
) -> tuple[Reading, Call]:
    """A model may need its outcome for a shape, or skip the site when that is None."""
    memo = (key, "call", layout(calls[0].arguments, 1))
    for attempt in range((memo[2] and remember(memo)) or 0, len(calls)):
        last = attempt == len(calls) - 1
        try:
            found = _describe(target, key, calls[attempt].arguments, False)
        except JaxBayesError:
            if last:
                raise
            continue
        if last or not observed or _by_site(found).keys() - target.plan.reading.latents.keys():
            break
    remember(memo, attempt)
    return found, calls[attempt]
