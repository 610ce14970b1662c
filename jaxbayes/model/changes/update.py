"""Add rows to a model's data, and make sure that they only add terms to its density."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbayes.errors import DataError, JaxBayesError
from jaxbayes.kernel.graph import node as graph
from jaxbayes.kernel.graph.build import ZERO, make
from jaxbayes.kernel.graph.evaluate import Evaluator
from jaxbayes.kernel.graph.node import Node
from jaxbayes.model.changes.lengths import longer_reading
from jaxbayes.model.plan import Plan
from jaxbayes.model.reading.data import Signature, clean, hint, outline
from jaxbayes.model.reading.source import Source, checked, source_of
from jaxbayes.model.reading.trace import Reading, model_key, parts, reading

_OFFSETS = np.array([0.0, 0.37, -0.61, 0.05])
"""Terms are compared at these multiples of the prior's width from its centre."""


def extended_source(
    source: Source, plan: Plan, inputs: Mapping[Node, np.ndarray], data: Any
) -> tuple[Source, Reading]:
    """The source and reading of the earlier rows followed by these."""
    model, old = source.model, plan.reading
    key = model_key(model)
    if key is None or old.derived.get("model") != key:
        source.reread(old.digest)
    signature = Signature(model)
    new, unused = signature.arguments(data)
    in_prior = _arguments(old, [x for t in old.terms if not t.likelihood for x in parts(t)])
    kept = {
        name: value
        for name, value in source.data.items()
        if name not in source.invented and (name in in_prior or not _rows(value))
    }
    outcomes = _outcomes(old, source.data)
    if source.prior:
        joined, found = source_of(model, {k: v for k, v in kept.items() if k not in outcomes} | new)
    else:
        if not outcomes & new.keys():
            raise DataError(
                f"The new rows need one of the outcomes {sorted(outcomes)}. {hint(new, unused)}"
            )
        defaults = {
            k: x for k, x in signature.defaults.items() if k in new and type(x) in (int, float)
        }
        joined = Source(model, _appended(defaults | dict(source.data), new, outcomes, old))
        try:
            found = checked(longer_reading(model, joined.data, key, old))
        except DataError as refusal:
            raise type(refusal)(
                f"{refusal} That counts the earlier rows too. In the new ones, {outline(new)}."
            ) from refusal.__cause__
    point = _probe(plan, inputs)
    before = _term_values(old, inputs, point)
    after = _term_values(found, found.bind(joined.data), point)
    for term in plan.terms:
        now = after.get(term.name)
        if term.likelihood and now is not None and before[term.name].ndim == now.ndim == 2:
            # One number for all the rows must have grown by that of the new rows alone.
            alone = {k: v for k, v in kept.items() if k not in new} | new
            if not _same(before[term.name], now) and (extra := reading(model, alone, key)):
                now = now - _term_values(extra, extra.bind(alone), point)[term.name]
        if now is None or not _same(before[term.name], now):
            raise _refusal(term.name, term.likelihood)
    found.derived["model"] = key
    return joined, found


def looks_ahead(source: Source, plan: Plan, inputs: Mapping[Node, np.ndarray], name: str) -> bool:
    """Whether the first row's likelihood changes with the later rows of a column, as by a mean."""
    column, point, key = source.data[name], _probe(plan, inputs), model_key(source.model)
    ends = np.fmin.reduce(column), np.fmax.reduce(column)

    def first_rows(first: np.ndarray, rest: np.ndarray) -> list[np.ndarray]:
        trial = np.broadcast_to(rest, column.shape).copy()
        trial[0] = first
        data = source.data | {name: clean(name, trial)}
        found = reading(source.model, data, key)
        values = _term_values(found, found.bind(data), point)
        rows = (t for t in found.terms if t.likelihood and t.log_prob.shape[:1] == column.shape[:1])
        return [values[term.name][0] for term in rows]

    try:
        with np.errstate(all="ignore"):
            pairs = ([first_rows(first, rest) for rest in ends] for first in ends)
            return not all(all(map(_same, *pair)) for pair in pairs)
    except JaxBayesError:  # the column sets a shape, as an index of groups does
        return False


def _refusal(name: str, likelihood: bool | None) -> JaxBayesError:
    return DataError(
        f"The new rows change the {'earlier terms' if likelihood else 'prior'} of site {name!r}, "
        "as when a model centres a column on its own mean. Compute such values outside the model, "
        "or fit all the rows afresh."
    )


def _rows(value: Any) -> int:
    return len(value) if isinstance(value, np.ndarray) and value.ndim else 0


def _arguments(found: Reading, nodes: list[Node]) -> set[str]:
    return {path[0] for path in graph.leaves(nodes, "input")}


def _outcomes(found: Reading, data: Mapping[str, Any]) -> set[str]:
    """The arguments that are observed. Concrete data leave no trail, so then names must tell."""
    terms = [term for term in found.terms if term.likelihood]
    names = _arguments(found, [t.log_prob if t.kind == "factor" else t.value for t in terms])
    if any(term.kind == "factor" for term in terms):
        names = {name for name in names if _rows(data[name])} or names
    names |= {term.name for term in terms} & data.keys()
    return names or {name for name in data if _rows(data[name])} or set(data)


def _appended(
    old: Mapping[str, Any], new: Mapping[str, Any], outcomes: set[str], found: Reading
) -> dict[str, Any]:
    """The data of all the rows. What is given again as it was, and is not rows, stays."""
    events = {
        path[0]: term.value.ndim - term.log_prob.ndim
        for term in found.terms
        if term.kind == "observed" and term.value.op == "input"
        for path in term.value.params
    }
    joined, counts = dict(old), []
    for name in sorted(outcomes & new.keys()):
        rank = max(np.ndim(old[name]) - 1, events.get(name, 0))
        before, after = (len(x) if np.ndim(x) > rank else 1 for x in (old[name], new[name]))
        counts.append([before, after])
        joined[name] = _stacked(name, old[name], new[name], before, after, rank)
    for name in new.keys() - outcomes:
        earlier: Any = old.get(name)
        value = new[name]
        if not all(isinstance(x, int | float | np.ndarray) for x in (earlier, value)):
            joined[name] = value
        elif (
            type(earlier) is type(value) is int
            and [earlier, value] in counts
            and (name,) not in found.inputs
        ):
            joined[name] = earlier + value  # it sizes a plate
        else:
            before, after = next((pair for pair in counts if pair[0] == _rows(earlier)), counts[0])
            is_rows = _rows(earlier) == before and _rows(value) in (after, 0)
            if is_rows or not np.array_equal(earlier, value):
                joined[name] = _stacked(
                    name, earlier, value, before, after, max(np.ndim(earlier) - 1, 0)
                )
    return joined


def _stacked(name: str, earlier: Any, value: Any, before: int, after: int, rank: int) -> Any:
    """Join rows of this rank. A side that has no axis of rows holds for all its rows."""
    sides = [
        x if np.ndim(x) > rank else np.broadcast_to(x, (count, *np.shape(x)))
        for x, count in ((earlier, before), (value, after))
    ]
    if sides[0].shape[1:] != sides[1].shape[1:] or any(x.dtype.kind not in "bif" for x in sides):
        raise DataError(
            f"The new rows of {name!r} must be numbers that continue the earlier ones, of shape "
            f"{np.shape(earlier)}, but they have shape {np.shape(value)}."
        )
    return clean(name, np.concatenate(sides))


def _probe(plan: Plan, inputs: Mapping[Node, np.ndarray]) -> dict[str, np.ndarray]:
    """A few values of each parameter, inside its support."""
    if (key := ("probe", plan.options)) not in plan.reading.derived:
        values = [plan.layout.at_point(x.value) for x in plan.reading.latents.values()]
        plan.reading.derived[key] = Evaluator([plan.layout.box]), Evaluator(values)
    box, values = plan.reading.derived[key]
    centre, width, low, high = box(inputs)[0][..., 0, :]
    turns = np.cos(np.arange(len(centre)))[:, None]
    points = centre + width * _OFFSETS * turns * np.array([1, 1, 1e-2, 1e-4])
    whole = [axis.kind == "integer" for axis in plan.layout.axes]
    points[whole] = np.clip(np.rint(points), low, high)[whole]
    return dict(zip(plan.reading.latents, values(inputs, points[:, None])))


def _term_values(
    found: Reading, inputs: Mapping[Node, np.ndarray], point: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Each term's rows at some values of the parameters, with a prior's bounds mixed in."""
    if "terms" not in found.derived:
        nodes = []
        for term in found.terms:
            x = make("times", make("times", make("number", term.mask), term.scale), term.log_prob)
            latent = found.latents.get(term.name)
            for end in (latent.low, latent.high) if latent and latent.free is None else ():
                x = (
                    make("add", x, make("select", make("is_finite", end), end, ZERO))
                    if end.ndim <= x.ndim
                    else x
                )
            nodes.append(x)
        found.derived["terms"] = Evaluator(nodes)
    given = dict(inputs)
    for name, latent in found.latents.items():
        value = point.get(name)
        if value is None or value.ndim != latent.value.ndim + 2:
            raise _refusal(name, False)
        # A plate that grows with the rows keeps the values of its earlier elements.
        growth = [(0, max(0, n - m)) for n, m in zip(latent.value.shape, value.shape)]
        given[latent.value] = (
            np.pad(value, [*growth, (0, 0), (0, 0)], "edge") if np.any(growth) else value
        )
    return dict(zip((term.name for term in found.terms), found.derived["terms"](given)))


def _same(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether the first rows are as they were."""
    before = before.reshape((1,) * (after.ndim - before.ndim) + before.shape)
    if before.ndim != after.ndim or any(np.greater(before.shape, after.shape)[:-2]):
        return False
    with np.errstate(all="ignore"):
        first = after[tuple(map(slice, before.shape[:-2]))]
        return bool(np.isclose(before, first, rtol=1e-10, atol=1e-10, equal_nan=True).all())
