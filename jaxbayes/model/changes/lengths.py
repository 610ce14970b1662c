"""Carry a reading over to more rows without a trace, for a run of small updates.

If two traces of a model differ in nothing but the length of their rows, that is taken to hold for
up to twice as many rows. Only updates rely on this, as they refuse a model that counts its rows.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxbayes.kernel.graph.node import Node, Shape, node, walk
from jaxbayes.kernel.graph.shapes import SHORT
from jaxbayes.model.reading.data import Model
from jaxbayes.model.reading.trace import Reading, flatten, layout, reading


def _parts(found: Reading) -> tuple[Any, ...]:
    return found.terms, found.latents, found.values, found.inputs


def _resized(found: Reading, rows: int, new_rows: int) -> Reading | None:
    def resize(shape: Shape) -> Shape:
        return tuple(new_rows if length == rows else length for length in shape)

    nodes, tree = jax.tree.flatten(_parts(found)[:3])
    new: dict[Node, Node] = {}
    for x in walk([*nodes, *found.inputs.values()]):
        if x.op == "const" and rows in x.shape:
            return None
        new[x] = node(x.op, tuple(new[arg] for arg in x.args), x.params, resize(x.shape), x.dtype)
    terms, latents, values = jax.tree.unflatten(tree, [new[x] for x in nodes])
    sites = {name: replace(site, shape=resize(site.shape)) for name, site in found.sites.items()}
    inputs = {path: new[x] for path, x in found.inputs.items()}
    latents = {name: latents[name] for name in found.latents}
    return Reading(terms, latents, sites, values, inputs, found.level)


def _lengths(old: Reading, data: Mapping[str, Any]) -> tuple[int, int] | None:
    """The one length that the data have changed in an earlier reading, before and after."""
    given = dict(flatten(data))
    shapes = [(x.shape, np.shape(given.get(path, 0))) for path, x in old.inputs.items()]
    changes = {pair for a, b in shapes for pair in zip(a, b) if pair[0] != pair[1]}
    return changes.pop() if len(changes) == 1 else None


def _apart_from(rows: int, data: Mapping[str, Any], level: int) -> Hashable | None:
    """The layout of data, with one length left out."""
    stubs = {
        str(path): value[tuple(slice(0 if n == rows else n) for n in value.shape)]
        if isinstance(value, np.ndarray) and value.ndim
        else value
        for path, value in flatten(data)
    }
    return layout(stubs, level)


def longer_reading(
    model: Model, data: Mapping[str, Any], key: Hashable | None, old: Reading
) -> Reading:
    """The reading of data that extend those of `old`."""
    change = _lengths(old, data)
    if key is None or change is None or change[0] <= SHORT:
        return reading(model, data, key)
    before, rows = change
    rest = (key, _apart_from(rows, data, old.level))
    base, base_rows, known = old.derived.get("template", (None, 0, None))
    found = _resized(base, base_rows, rows) if known == rest and rows <= 2 * base_rows else None
    if found is not None:
        found.derived["template"] = base, base_rows, known
        return found
    found, guess = reading(model, data, key), _resized(old, before, rows)
    if guess is None or rest[1] is None or _parts(guess) != _parts(found):
        return found
    # Resizing back shows that no other axis happens to have the new length.
    if (back := _resized(found, rows, before)) is not None and _parts(back) == _parts(old):
        found.derived["template"] = found, rows, rest
    return found
