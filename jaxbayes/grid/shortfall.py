"""Judge a midpoint rule from its own sums: how much its box cuts off, and its cells miss.

Both estimates lean to the pessimistic. Each is in the units of a grid's error: nats of evidence,
and sds of a mean or an sd.
"""

import numpy as np

from jaxbayes.grid.midpoint import Midpoint, Product

_PERIOD = 20
_NEAR, _FAR = [5, 6], [8, 9]
"""Frequencies, in cycles for each `_PERIOD` cells, between which a spectrum's decay is measured."""
_MOMENTS = 10.0
"""A mean or an sd may be wrong by several times as much as the evidence."""


def _aliasing(lines: np.ndarray) -> float:
    """The relative error of summing lines ``(k, cells)`` of a density.

    That error is the density's spectrum at one cycle a cell. It is extrapolated from lower
    frequencies as a power, which is right for a jump or a kink, and too slow for anything smooth.
    """
    cells, total = lines.shape[1], lines.sum()
    whole = cells - cells % _PERIOD
    folded = lines[:, :whole].reshape(len(lines), whole // _PERIOD, _PERIOD).sum(axis=1)
    folded[:, : cells - whole] += lines[:, whole:]
    spectrum = np.abs(np.fft.rfft(folded)).sum(axis=0) / max(total, 1e-300)
    near, far = spectrum[_NEAR].mean(), spectrum[_FAR].mean()
    steps = np.log(_PERIOD / np.mean(_FAR)) / np.log(np.mean(_FAR) / np.mean(_NEAR))
    return float(_MOMENTS * far * min(far / max(near, 1e-300), 1) ** steps)


def coarseness(rule: Midpoint, sums: Product) -> np.ndarray:
    """The error that each axis's cells leave, taking the axes from the last inward."""
    last = len(rule.box) - 1
    errors, lines = np.zeros(last + 1), sums.lines
    errors[last] = max(_aliasing(sums.sample), _aliasing(sums.along[None]))
    for axis in reversed(range(last)):
        errors[axis] = _aliasing(lines.reshape(-1, lines.shape[-1]))
        lines = lines.sum(axis=-1)
    return errors * [axis.kind != "integer" for axis in rule.density.axes]


def cut_off(rule: Midpoint) -> np.ndarray:
    """The error ``(d, 2)`` from beyond each end of each axis, if the tail goes on as a power."""
    errors = np.zeros((len(rule.box), 2))
    for i, (side, weights, axis) in enumerate(zip(rule.box, rule.weights, rule.density.axes)):
        for end, (edge, inward) in enumerate(((side.low, weights), (side.high, weights[::-1]))):
            beyond = edge + (end - 0.5)
            if inward[0] == 0 or (axis.kind == "integer" and not axis.low <= beyond <= axis.high):
                continue
            errors[i, end], step = np.inf, max(1, side.cells // 100)
            outer = abs(edge - rule.mean[i]) - side.width / 2
            inner = outer - step * side.width
            if step < side.cells and inner > 0 and inward[step] > inward[0] and rule.sd[i] > 0:
                power = (np.log(inward[step]) - np.log(inward[0])) / np.log(outer / inner)
                if power > 3:
                    lever = max(outer / rule.sd[i], 1) ** 2
                    errors[i, end] = inward[0] * outer / side.width * lever / (power - 3)
    return errors
