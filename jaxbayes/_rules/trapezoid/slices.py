"""Distribution functions of a scalar from trapezoid grids.

The grid is rotated so that the scalar changes fastest along its first axis. The mass below a level
is then a smooth function of the other axes, which the trapezoid rule sums as well as it does the
density. Along the first axis, the log density is interpolated by local polynomials.

If the scalar is the same on all the lines, as a parameter or a linear combination is, they are
first summed into its marginal density. Otherwise each line is cut at its own crossing, and the
error is the aliasing error of the sum across the lines.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxbayes._core.density import Density, Family, Function, nothing
from jaxbayes._numerics.interpolation import interpolate
from jaxbayes._numerics.trapezoid import affine, stretch
from jaxbayes._rules.product import Crossings
from jaxbayes._rules.trapezoid.grid import (
    Converged,
    GridShape,
    TrapezoidGrid,
    aliasing_error,
    evaluated,
    first_shape,
    refine,
    unevaluated_grid,
    unit_nodes,
)
from jaxbayes._univariate.crossings import Along, LevelCrossings, LineDensities

STENCIL = 10
"""The nodes of a line through which its log density is interpolated."""
REMAINDER = 5e-4
"""Twice the factor of the tenth difference in that polynomial's error, half way between nodes."""
DEEPEST = 90.0
"""Nats below the highest node of a line at which it is levelled, so that no polynomial sees
-inf."""
CELLS_ALONE, CELLS_FOR_QUANTILES, CELLS_AMONG_MANY = 12, 5, 3
"""Quadratic cells to a step. A single line needs most, for its density as well as its CDF. The
errors of lines side by side cancel, so they need fewest."""
CELL_ERROR = 1e-5
"""What those cells then leave in a CDF, over the fourth power of the step. It was measured on the
skewed marginals of Dirichlet distributions."""
SLOPE_STEP = 0.02
"""In sds, for the differences that give a scalar's gradient to about eight digits."""
CDF_SHARE = 0.25
"""Of the aim, for a rotated grid: an error in a CDF moves an outer quantile several times over."""
COSTLY, COARSER = 1e4, 1.25
"""Mass alone may need fewer nodes than the moments did. Where a node takes over `COSTLY`
nanoseconds, a step that is `COARSER` times longer is worth a try."""
SPARSE, SAME = 3, 1e-5
"""One line in so many, on each axis, is compared with the central one. The scalar is the same on
all if its deviations move less than this share of the mass by a step. They cancel to first
order."""
CURVED = 1e-3
"""A scalar that strays by this share of its range, an sd to the side, is far from that. No grid
need be evaluated to show it."""
FINER, REFINEMENTS, MOST_REFINED = 0.6, 4, 600_000
"""The factor on the step of each further grid, the number of grids, and the nodes beyond which the
adaptive rule is cheaper."""


@cache
def _upsampler(cells: int) -> np.ndarray:
    """The matrix from a stencil of values to each half cell of its middle step."""
    x = STENCIL // 2 - 1 + np.arange(2 * cells) / (2 * cells)
    return interpolate(np.tile(np.arange(STENCIL), (STENCIL, 1)), np.eye(STENCIL), x[None])


def _interpolated(logs: np.ndarray, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Densities at the half cells of lines (s, n) of logs up to 0, and each one's error in mass."""
    logs = np.maximum(logs, np.maximum(logs.max(axis=1, keepdims=True), -600) - DEEPEST)
    padded = np.pad(logs, [(0, 0), (STENCIL // 2 - 1,) * 2], mode="reflect", reflect_type="odd")
    steps = sliding_window_view(padded, STENCIL, axis=1).reshape(-1, STENCIL) @ _upsampler(cells)
    fine = np.concatenate([steps.reshape(len(logs), -1), logs[:, -1:]], axis=1)
    # The levelling is a kink. Its ringing is harmless while it stays within a nat of the nodes.
    ceiling = np.repeat(np.maximum(logs[:, 1:], logs[:, :-1]) + 1, 2 * cells, axis=1)
    np.minimum(fine[:, :-1], ceiling, out=fine[:, :-1])
    left_out = np.abs(np.diff(logs, STENCIL)) * np.exp(logs[:, STENCIL // 2 : -(STENCIL // 2)])
    return np.exp(fine, out=fine), REMAINDER * cells * left_out.max(axis=1, initial=0)


def _slopes(base: TrapezoidGrid, family: Family) -> np.ndarray:
    """The direction (b, d) in which each member changes fastest at the centre of its grid."""
    count, d = base.centre.shape
    z = np.kron(np.eye(d), SLOPE_STEP * np.array([-2, -1, 1, 2]))
    near = family(affine(base.centre, base.cov_sqrt, z), np.arange(count)).reshape(count, d, 4)
    slope = np.nan_to_num(8 * (near[..., 2] - near[..., 1]) - (near[..., 3] - near[..., 0]))
    slope[~slope.any(axis=1), 0] = 1
    return slope / np.abs(slope).max(axis=1, keepdims=True)


def _may_be_flat(base: TrapezoidGrid, family: Family) -> np.ndarray:
    """False for the members whose level sets are plainly curved, an sd or so from the centre."""
    (count, d), slope = base.centre.shape, _slopes(base, family)
    unit = (slope / np.linalg.norm(slope, axis=1, keepdims=True))[:, :, None]
    z = np.broadcast_to(np.array([*product((-1.0, 1.0), repeat=d)]).T, (count, d, 2**d))
    both = np.concatenate([z, unit * (unit * z).sum(axis=1, keepdims=True)], axis=2)
    beside, along = np.hsplit(family(affine(base.centre, base.cov_sqrt, both), np.arange(count)), 2)
    return ~(np.abs(beside - along).max(axis=1) > CURVED * np.ptp(along, axis=1))


def _rotated(
    density: Density, base: TrapezoidGrid, family: Family, aim: float, met: float
) -> Iterator[Converged]:
    """Grids like ``base``, rotated so that each member changes fastest along the first axis.

    They are coarser if the aim is looser than that which ``base`` has ``met``.
    """
    d, slope = base.centre.shape[1], _slopes(base, family)
    coarser = first_shape(d, aim).step / first_shape(d, met).step
    if base.logs.size and not (np.abs(slope[:, 1:]) > 1e-9).any():
        start = base
    else:
        rotation = np.linalg.qr(slope[:, :, None], mode="complete")[0]
        extent = np.full(d, base.shape.half_widths().max() / coarser**0.5)
        step = base.shape.step * coarser * (COARSER if density.cost > COSTLY else 1.0)
        shape = GridShape.covering(step, step / 2 - extent, extent - step / 2)
        start = unevaluated_grid(base.which, base.centre, base.cov_sqrt @ rotation, shape)
    return refine(density, start, lambda points, rows: nothing(points), CDF_SHARE * aim)


def _lines(grid: TrapezoidGrid) -> np.ndarray:
    """The logs (b, nodes along the first axis, lines), relative to the highest of each grid."""
    logs = grid.logs - grid.logs.max(axis=1, keepdims=True)
    return logs.reshape(len(logs), grid.shape.counts[0], -1)


def _first_coordinate(shape: GridShape, steps: np.ndarray) -> np.ndarray:
    """The standardised coordinate at so many steps along the first axis."""
    return stretch(shape.steps[0] * (shape.first[0] + steps))


class _FirstMarginals(NamedTuple):
    """Each grid of a batch summed onto its first axis, and one scalar for each."""

    valid: np.ndarray  # (b,) whether the scalar depends on that axis alone
    values: np.ndarray  # (b, n) the scalar along the central line
    along: Along
    densities: LineDensities  # each of mass 1
    error: np.ndarray  # (b,) of the CDF


def _first_marginals(
    grid: TrapezoidGrid, family: Family, members: np.ndarray, cells: int
) -> _FirstMarginals:
    shape, weights = grid.shape, np.exp(np.maximum(_lines(grid), -700))
    marginal = weights.sum(axis=2)
    across = [np.arange(-k % SPARSE, n, SPARSE) for k, n in zip(shape.first[1:], shape.counts[1:])]
    compared = np.ravel(np.arange(weights.shape[2]).reshape(shape.counts[1:])[np.ix_(*across)])
    z = unit_nodes(shape)[0].reshape(len(shape.first), *weights.shape[1:])[:, :, compared]
    points = affine(grid.centre, grid.cov_sqrt, z.reshape(len(z), -1))
    values = family(points, members).reshape(len(weights), *z.shape[1:])
    central = values[:, :, np.abs(z[:, 0]).sum(axis=0).argmin()]
    moved = np.einsum("bnl,bnl->bn", np.abs(values - central[:, :, None]), weights[:, :, compared])
    moved *= SPARSE ** len(across) / np.abs(np.gradient(central, axis=1))
    valid = np.fmin(np.where(moved > 0, moved, 0), marginal).sum(1) < SAME * marginal.sum(1)

    def along(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        z = _first_coordinate(shape, position / cells)[:, None]
        return family(affine(grid.centre[line], grid.cov_sqrt[line, :, :1], z), members[line])

    samples, error = _interpolated(np.log(marginal / marginal.max(axis=1, keepdims=True)), cells)
    mass = LineDensities(samples).masses.sum(axis=1)
    densities = LineDensities(samples / mass[:, None])
    return _FirstMarginals(valid, central, along, densities, error / mass)


def quantiles(
    density: Density, base: TrapezoidGrid, family: Family, q: np.ndarray, aim: float
) -> np.ndarray:
    """Quantiles (b, len(q)) of the members that are monotone in one direction; NaN for others."""
    result = np.full((len(base.which), len(q)), np.nan)
    flat = np.flatnonzero(_may_be_flat(base, family))
    if not len(flat):
        return result
    grids = _rotated(density, base.take(flat), lambda x, i: family(x, flat[i]), aim, aim)
    for among, grid, _ in grids:
        rows = flat[among]
        needed = int(np.ceil(CELLS_AMONG_MANY * grid.shape.step * (CELL_ERROR / aim) ** 0.25))
        marginals = _first_marginals(grid, family, rows, max(CELLS_FOR_QUANTILES, needed))
        steps = np.diff(marginals.values, axis=1)
        rising, falling = steps.min(axis=1) >= 0, steps.max(axis=1) <= 0
        usable = marginals.valid & (marginals.error < aim) & (rising | falling)
        line = np.arange(len(rows))
        position = marginals.densities.find(line[:, None] + np.where(rising[:, None], q, 1 - q))[1]
        result[rows] = np.where(usable[:, None], marginals.along(line, position), np.nan)
    return result


def grid_crossings(
    density: Density, base: TrapezoidGrid, function: Function, aim: float, met: float
) -> Iterator[Crossings]:
    """Crossings along ever finer grids. Their errors count a grid's own if it is above ``met``."""

    def family(points: np.ndarray, members: np.ndarray) -> np.ndarray:
        return function(points)

    for rows, grid, sums in _rotated(density, base, family, aim, met):
        own = float(sums.error[0]) * (sums.error[0] > met)
        for _ in range(REFINEMENTS):
            valid, _, along, densities, error = _first_marginals(grid, family, rows, CELLS_ALONE)
            if not valid[0]:
                yield _on_every_line(grid, function, own)
            elif error[0] < aim / 2:
                levels = LevelCrossings(densities, along, many=False)
                yield Crossings(levels, partial(_constant, max(error[0], own)))
                return
            shape = GridShape.covering(FINER * np.array(grid.shape.steps), *grid.shape.ends())
            if np.prod(shape.counts) > MOST_REFINED:
                return
            grid = evaluated(density, grid._replace(shape=shape))


def _constant(error: float, level: float) -> float:
    return error


def _on_every_line(grid: TrapezoidGrid, function: Function, least: float) -> Crossings:
    shape, cov_sqrt = grid.shape, grid.cov_sqrt[0]
    origins = grid.points().reshape(len(cov_sqrt), shape.counts[0], -1)[:, -shape.first[0]]

    def along(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        z = _first_coordinate(shape, position / CELLS_AMONG_MANY)
        return function(origins[:, line, None] + cov_sqrt[:, 0, None, None] * z)

    samples, errors = _interpolated(_lines(grid)[0].T, CELLS_AMONG_MANY)
    # Cells below the rounding of the sum would only slow the search for crossings.
    levels = LevelCrossings(LineDensities(np.where(samples > 1e-18, samples, 0)), along)

    cells = CELL_ERROR * shape.step**4

    def error_at(x: float) -> float:
        aliasing = aliasing_error(levels.by_line(x)[None], shape.counts[1:])[0]
        along_lines = errors.sum() / levels.total / 4  # their signs differ
        return float(max(aliasing + cells + along_lines, least))

    return Crossings(levels, error_at)
