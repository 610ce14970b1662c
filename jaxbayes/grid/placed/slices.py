"""Cut a lattice or a tree into strands that suit one function."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxbayes.density import FLOOR, Density, Family, Function
from jaxbayes.grid.lattice import (
    Laid,
    Lattice,
    Shape,
    evaluated,
    lay,
    offsets,
    place,
    stretch,
    unlaid,
    waves,
)
from jaxbayes.grid.nested import panels as rule
from jaxbayes.grid.nested.panels import Panels
from jaxbayes.grid.nested.tree import Tree, nothing
from jaxbayes.grid.strands import Along, CoarseStrands, Crossings, Strands

STENCIL = 10
"""The nodes of a lattice line through which its log density is interpolated."""
MOST_REFINED, MOST_STRANDS = 600_000, 150_000
"""Nodes of a refined lattice and panels of a tree, beyond which a fresh integral is cheaper."""
CELLS = {"one": 12, "batch": 5, "many": 3, "panel": 128}
"""Cells to a step of a lattice: on one strand, where only its quantiles are wanted, and on each of
many strands, whose errors cancel. And cells to a panel of a tree."""


@cache
def _upsampler(cells: int) -> np.ndarray:
    """The matrix from a stencil of values to each half cell of its middle step."""
    x = STENCIL // 2 - 1 + np.arange(2 * cells) / (2 * cells)
    return rule.interpolate(np.tile(np.arange(STENCIL), (STENCIL, 1)), np.eye(STENCIL), x[None])


def _strands(logs: np.ndarray, cells: int) -> tuple[Strands, np.ndarray]:
    """Strands through lattice lines (s, n) of logs up to 0, and each one's error in mass."""
    logs = np.maximum(logs, np.maximum(logs.max(axis=1, keepdims=True), -600) - 90)
    padded = np.pad(logs, [(0, 0), (STENCIL // 2 - 1,) * 2], mode="reflect", reflect_type="odd")
    steps = sliding_window_view(padded, STENCIL, axis=1).reshape(-1, STENCIL) @ _upsampler(cells)
    fine = np.concatenate([steps.reshape(len(logs), -1), logs[:, -1:]], axis=1)
    # The floor above is a kink. Its ripples are harmless while they stay near the nodes' level.
    ceiling = np.repeat(np.maximum(logs[:, 1:], logs[:, :-1]) + 1, 2 * cells, axis=1)
    np.minimum(fine[:, :-1], ceiling, out=fine[:, :-1])
    # The first term that the interpolation leaves out, halfway between two nodes.
    left_out = np.abs(np.diff(logs, STENCIL)) * np.exp(logs[:, STENCIL // 2 : -(STENCIL // 2)])
    return Strands(np.exp(fine, out=fine)), 5e-4 * cells * left_out.max(axis=1, initial=0)


def aligned(density: Density, base: Lattice, family: Family, aim: float) -> Iterator[Laid]:
    """Lattices like ``base``, turned so that each member changes most along the first axis.

    The sum across their lines is then as smooth as the density, whatever the level.
    """
    count, d = base.centre.shape
    z = np.kron(np.eye(d), [-0.04, -0.02, 0.02, 0.04])
    near = family(place(base.centre, base.frame, z), np.arange(count)).reshape(count, d, 4)
    slope = np.nan_to_num(8 * (near[..., 2] - near[..., 1]) - (near[..., 3] - near[..., 0]))
    slope[~slope.any(axis=1), 0] = 1
    slope /= np.abs(slope).max(axis=1, keepdims=True)
    if base.logs.size and not (np.abs(slope[:, 1:]) > 1e-9).any():
        start = base
    else:
        turn = np.linalg.qr(slope[:, :, None], mode="complete")[0]
        extent = np.full(d, base.shape.step * max(-min(base.shape.first), *base.shape.last))
        # Mass alone may need fewer nodes than the moments did: worth a try where they are dear.
        step = base.shape.step * (1.25 if density.cost > 1e4 else 1.0)
        shape = Shape.covering(step, step / 2 - extent, extent - step / 2)
        start = unlaid(base.which, base.centre, base.frame @ turn, shape)
    # An error in a CDF moves an outer quantile by many times as much.
    return lay(density, start, lambda points, rows: nothing(points), aim / 4)


def _lines(lattice: Lattice) -> np.ndarray:
    """The logs (b, nodes along the first axis, lines), relative to the highest of each lattice."""
    logs = lattice.logs - lattice.logs.max(axis=1, keepdims=True)
    return logs.reshape(len(logs), lattice.shape.counts[0], -1)


def _along_centres(lattice: Lattice, family: Family, members: np.ndarray, cells: int) -> Along:
    """Each member along the first axis of its own lattice."""

    def along(strand: np.ndarray, position: np.ndarray) -> np.ndarray:
        t = lattice.shape.step * (lattice.shape.first[0] + position / cells)
        way = lattice.frame[strand, :, :1]
        return family(place(lattice.centre[strand], way, stretch(t)[:, None]), members[strand])

    return along


def collapse(
    lattice: Lattice, family: Family, members: np.ndarray, cells: int
) -> tuple[np.ndarray, np.ndarray, Strands, Along, np.ndarray]:
    """Sum each lattice across its lines, which is right where its member is the same on them all.

    Gives where that is so, the member's values along the first axis, strands of mass 1, the member
    along them, and the error of their CDFs.
    """
    weights = np.exp(np.maximum(_lines(lattice), -700))
    marginal = weights.sum(axis=2)
    # Every third line is enough to tell, and the central one is among them.
    shape = lattice.shape
    across = [np.arange(-first % 3, n, 3) for first, n in zip(shape.first[1:], shape.counts[1:])]
    some = np.ravel(np.arange(weights.shape[2]).reshape(shape.counts[1:])[np.ix_(*across)])
    z = offsets(shape).reshape(len(shape.first), *weights.shape[1:])[:, :, some]
    points = place(lattice.centre, lattice.frame, z.reshape(len(z), -1))
    values = family(points, members).reshape(len(weights), *z.shape[1:])
    centre = values[:, :, np.abs(z[:, 0]).sum(axis=0).argmin()]
    stray = np.einsum("bnl,bnl->bn", np.abs(values - centre[:, :, None]), weights[:, :, some])
    stray *= 3 ** len(across) / np.abs(np.gradient(centre, axis=1))
    flat = np.fmin(np.where(stray > 0, stray, 0), marginal).sum(1) < 1e-5 * marginal.sum(1)
    logs = np.log(marginal / marginal.max(axis=1, keepdims=True))
    strands, blur = _strands(logs, cells)
    mass = strands.masses.sum(axis=1)
    along = _along_centres(lattice, family, members, cells)
    return flat, centre, Strands(strands.samples / mass[:, None]), along, blur / mass


def quantiles(
    density: Density, base: Lattice, family: Family, q: np.ndarray, aim: float
) -> np.ndarray:
    """Quantiles (b, len(q)) of the members that vary in one direction only; NaN for others."""
    result = np.full((len(base.which), len(q)), np.nan)
    for rows, lattice, _ in aligned(density, base, family, aim):
        flat, centre, strands, along, blur = collapse(lattice, family, rows, CELLS["batch"])
        flat &= blur < aim
        steps = np.diff(centre, axis=1)
        rising, falling = steps.min(axis=1) >= 0, steps.max(axis=1) <= 0
        each = np.arange(len(rows))
        position = strands.find(each[:, None] + np.where(rising[:, None], q, 1 - q))[1]
        result[rows] = np.where((flat & (rising | falling))[:, None], along(each, position), np.nan)
    return result


def through_lattice(
    density: Density, base: Lattice, function: Function, aim: float
) -> Iterator[tuple[Crossings, Callable[[float], float]]]:
    """Crossings along ever finer lattices, each with the error of its CDF at a level."""

    def family(points: np.ndarray, members: np.ndarray) -> np.ndarray:
        return function(points)

    for rows, lattice, _ in aligned(density, base, family, aim):
        for _ in range(4):
            flat, _, strands, along, blur = collapse(lattice, family, rows, CELLS["one"])
            if not flat[0]:
                yield _across(lattice, function)
            elif blur[0] < aim / 2:
                yield Crossings(strands, along, many=False), partial(_constant, blur[0])
                return
            step, first, last = lattice.shape
            shape = Shape.covering(0.6 * step, step * np.array(first), step * np.array(last))
            if np.prod(shape.counts) > MOST_REFINED:
                return
            lattice = evaluated(density, lattice._replace(shape=shape))


def _constant(error: float, level: float) -> float:
    return error


def _across(lattice: Lattice, function: Function) -> tuple[Crossings, Callable[[float], float]]:
    """The crossings along every line of one lattice. Their error shows as waves across them."""
    shape, frame = lattice.shape, lattice.frame[0]
    points = lattice.points().reshape(len(frame), shape.counts[0], -1)
    origins = points[:, -shape.first[0]]

    def along(strand: np.ndarray, position: np.ndarray) -> np.ndarray:
        z = stretch(shape.step * (shape.first[0] + position / CELLS["many"]))
        return function(origins[:, strand, None] + frame[:, 0, None, None] * z)

    strands, blur = _strands(_lines(lattice)[0].T, CELLS["many"])
    crossings = Crossings(Strands(np.where(strands.samples > 1e-18, strands.samples, 0)), along)

    def error_at(x: float) -> float:
        ripple = waves(crossings.by_strand(x)[None], shape.counts[1:])[0] / 2
        return float(ripple + blur.sum() / crossings.total / 4)

    return crossings, error_at


def panel_samples(panels: Panels, logs: np.ndarray, cells: int) -> np.ndarray:
    """The integrand of continuous panels at every half cell, from its logs at the nodes."""
    coefficients = rule.chebyshev_coefficients()
    x = np.linspace(-1, 1, 2 * cells + 1)
    fine = (np.polynomial.chebyshev.chebvander(x, rule.NODES - 1) @ coefficients).T
    logs = np.maximum(logs + np.log(panels.at(rule.FRACTIONS)[1]), FLOOR)
    terms = np.exp(logs)
    # Interpolating the log keeps the digits of a tail, and is used wherever it is the better fit.
    log_error, error = (np.abs(each @ coefficients[-3:].T).max(axis=1) for each in (logs, terms))
    better = (log_error * terms.max(axis=1) <= error) & (log_error < 0.01)
    return np.maximum(np.where(better[:, None], np.exp(logs @ fine), terms @ fine), 0)


def through_tree(
    tree: Tree, function: Function, used: list[int], fill: np.ndarray
) -> Iterator[tuple[Crossings, Callable[[float], float]]]:
    """Crossings along the innermost axis that a function uses, and the error of the CDF at a level.

    Axes that it does not use take their coordinates from ``fill``.
    """
    depth = max(tree.order.index(each) for each in used)
    levels = list(islice(tree.levels(), depth + 1))
    axis, lines, log_weights = levels[-1]
    mass = np.exp(log_weights).sum(axis=1)
    kept = np.flatnonzero(mass > (1e-9 / len(mass) if depth else -1))
    if axis.kind == "integer" or len(kept) > MOST_STRANDS:
        return
    cells = int(np.clip(MOST_REFINED / len(kept), 12, CELLS["panel"] / (1 + 3 * bool(depth))))
    panels = lines.panels.take(kept)
    samples = panel_samples(
        panels, lines.logs[kept] - np.maximum(lines.top[kept, None], FLOOR), cells
    )
    form = CoarseStrands if depth else Strands
    samples *= np.nan_to_num(mass[kept] / form(samples).masses.sum(axis=1))[:, None]
    origins = np.repeat(fill[:, None], len(kept), axis=1)
    origins[list(tree.order[:depth])] = lines.outer[:, panels.line]

    def along(strand: np.ndarray, position: np.ndarray) -> np.ndarray:
        points = np.repeat(origins[:, strand, None], position.shape[1], axis=2)
        points[tree.order[depth]] = panels.take(strand).at(position / cells)[0]
        return function(points)

    crossings = Crossings(form(samples), along, many=depth > 0)

    def error_at(x: float) -> float:
        below, error = np.zeros(len(mass)), 0.0
        below[kept] = crossings.by_strand(x)
        for (outer_axis, outer, _), (_, inner, _) in zip(levels[-2::-1], levels[::-1]):
            terms = np.add.reduceat(below, inner.starts[:-1]).reshape(outer.logs.shape)
            weights = rule.rule(outer_axis, outer.panels)[..., 0]
            integrand = np.where(weights > 0, terms / weights, 0)[None]
            error += rule.integrate(outer_axis, outer.panels, integrand, 100.0)[1].sum()
            below = terms.sum(axis=1)
        return error / 3  # the panels' errors are of either sign

    yield crossings, error_at
