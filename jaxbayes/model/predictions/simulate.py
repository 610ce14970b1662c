"""Draw every site of a forecast in the model's order, at given points."""

from collections.abc import Iterable

import numpy as np

from jaxbayes.errors import JaxBayesError
from jaxbayes.kernel.graph.evaluate import Evaluator
from jaxbayes.kernel.graph.node import Node
from jaxbayes.model.predictions.conditionals import SAMPLERS
from jaxbayes.model.predictions.elements import VALUE
from jaxbayes.model.predictions.outcomes import Forecast

_TILE_ELEMENTS = 1 << 20
_TILES = (4096, 512, 64)
"""Draws that are made together. JAX's samplers are compiled for these very sizes."""


def simulate(
    forecast: Forecast,
    points: np.ndarray,
    rng: np.random.Generator,
    names: Iterable[str],
    element: int | None = None,
) -> dict[str, np.ndarray]:
    """Joint draws ``(n, *shape)`` of some sites at points (d, n), or ``(n,)`` of one element."""
    sites, n = forecast.sites, points.shape[1]
    out = {x: np.empty((n, *(sites[x].value.shape if element is None else ()))) for x in names}
    needed = forecast.unknowns([sites[name].value for name in out])
    steps = {}
    for name, aspects in reversed(forecast.samplers.items()) if needed else ():
        if name in needed:
            if not aspects:
                raise JaxBayesError(
                    f"The distribution of {name!r} needs a sample method to be drawn."
                )
            steps[name] = Evaluator(list(aspects.values()))
            needed |= forecast.unknowns(aspects.values())
    results = Evaluator(list(forecast.at_point({x: sites[x].value for x in out}).values()))
    widest = max(each.widest for each in (results, *steps.values()))
    tile = next((size for size in _TILES if size * widest <= _TILE_ELEMENTS), _TILES[-1])
    for start in range(0, n, tile):
        some = np.resize(points.T[start : start + tile], (tile, len(points))).T[:, None]
        given = dict(forecast.inputs)
        for name, step in reversed(steps.items()):
            _draw(forecast, name, step, given, some, rng)
        for (name, draws), value in zip(out.items(), results(given, some)):
            value = np.broadcast_to(value[..., 0, :], (*sites[name].value.shape, tile))
            value = np.moveaxis(value, -1, 0)[: n - start]
            draws[start : start + tile] = (
                value if element is None else value.reshape(len(value), -1)[:, element]
            )
    for name, draws in out.items():
        if np.isnan(draws).any():
            raise JaxBayesError(
                f"The site {name!r} is NaN at these inputs where the posterior has mass."
            )
    return {x: draws.astype(np.int64) if sites[x].discrete else draws for x, draws in out.items()}


def _draw(
    forecast: Forecast,
    name: str,
    step: Evaluator,
    given: dict[Node, np.ndarray],
    points: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Put one site's draws among the given values."""
    aspects, leaf = forecast.samplers[name], forecast.sites[name].value
    shape, seed = (*leaf.shape, *points.shape[1:]), rng.integers(2**53)
    given[leaf] = np.ones(shape)
    # In a scan each element depends on those before it, and every sweep settles one more.
    for _ in range(leaf.size if name in forecast.unknowns(aspects.values()) else 1):
        own = np.random.default_rng(seed)
        given[VALUE] = own.integers(2**53, size=points.shape[1:]).astype(float)
        values = step(given, points)
        if "draw" in aspects:
            given[leaf] = values[0]
            continue
        _, sampler = list(SAMPLERS.values())[int(next(iter(aspects)).split()[0])]
        try:
            given[leaf] = sampler(own, *(np.broadcast_to(x, shape) for x in values)).astype(float)
        except ValueError as error:
            raise JaxBayesError(
                f"The site {name!r} cannot be drawn at these inputs: {error}."
            ) from None
