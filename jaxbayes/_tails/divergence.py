"""Tell an integral that diverges from one that converges slowly.

A tail that has not decayed is followed until the floats end. Measure the way there on a log scale.
The slowest divergence, that of 1/x, has a third of its sum in the last third of the way, and a
faster one has more. A tail x**-(1 + a) has about 10**(-100 a) there. So an integral is taken to
diverge if more than `DIVERGENT_SHARE` of it lies in the last third. That one test serves the mass
and every moment. `extrapolation` may overrule it for a moment whose a is tiny.

A verdict is what the tails add to an integral: 0, inf, -inf, or nan if both of those meet. So
verdicts combine by addition.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbayes._core.density import LIMITS, Axis
from jaxbayes._numerics.samples import WeightedSample
from jaxbayes.errors import ImproperPosteriorError

OVERFLOW_LIMITS = {"linear": 1e80, "log": 300.0, "integer": 1e11}
"""A tail that was followed past this coordinate ran to the end of the floats. Each is short of
where a model's own arithmetic, such as a square or an exponential, first overflows."""
LARGEST, HUGE = 1e150, 1e100
"""Where a standardised quantity is clipped, so that it has a square, and its last third begins."""
FAR_TAIL = 1e4
"""Where the far tail of a standardised quantity begins. It is judged apart from the bulk, beside
which a slow divergence may be small."""
FAINT = 1e-7
"""A far tail with a smaller share of its moment than this is passed over: a tenth of the aim."""
DIVERGENT_SHARE = 0.2
"""Safely below a third."""
ONE_SIDE = 1e-3
"""The share from which each sign of a divergent integrand counts as diverging."""


def overflow_limits(axes: Sequence[Axis]) -> np.ndarray:
    return np.array([OVERFLOW_LIMITS[axis.kind] for axis in axes])


def last_third(kind: str, end: Any) -> Any:
    """Where the last third of the way to the coordinate ``end`` > 0 begins, on a log scale."""
    return end * 2 / 3 if kind == "log" else end ** (2 / 3)


def verdict(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Given the shares of an integral, of each sign, that lie in the last third of its tails."""
    signed = np.where(positive > ONE_SIDE, np.inf, 0) - np.where(negative > ONE_SIDE, np.inf, 0)
    return np.where(positive + negative > DIVERGENT_SHARE, signed, 0)


def classify(axes: Sequence[Axis], nodes: WeightedSample, z: np.ndarray) -> np.ndarray:
    """Raise if normalised nodes are improper, and else give the verdicts `of_moments`."""
    check_proper(axes, nodes)
    return of_moments(axes, nodes, z)


def _remote_ends(axes: Sequence[Axis], points: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    """For each (axis, sign) on which points pass the overflow limit, those in the last third."""
    ends = {}
    for index, axis in enumerate(axes):
        for sign, bound in (-1, axis.low), (1, axis.high):
            x, bounded = sign * points[index], abs(bound) <= LIMITS[axis.kind]
            if (end := x.max(initial=0)) > OVERFLOW_LIMITS[axis.kind] and not bounded:
                ends[index, sign] = x > last_third(axis.kind, end)
    return ends


def check_proper(axes: Sequence[Axis], nodes: WeightedSample) -> None:
    """Raise if the mass of normalised nodes diverges."""
    ends, log_weights = _remote_ends(axes, nodes.points), nodes.log_weights
    shares = {end: np.exp(log_weights[remote]).sum() for end, remote in ends.items()}
    if sum(shares.values()) > DIVERGENT_SHARE:
        worst = ends[max(shares, key=lambda end: shares[end])]
        weights = np.exp(log_weights[worst])
        together = [end for end in ends if weights[ends[end][worst]].sum() > weights.sum() / 2]
        raise improper(axes, together)


def of_moments(axes: Sequence[Axis], nodes: WeightedSample, z: np.ndarray) -> np.ndarray:
    """The verdicts (2, k) on the means and second moments of standardised quantities (k, n)."""
    remote = np.abs(z) > HUGE
    for end in _remote_ends(axes, nodes.points).values():
        remote |= end
    log_z, far, verdicts = np.log(np.abs(z)), np.abs(z) > FAR_TAIL, []
    for power, sign in ((1, z), (2, 1)):
        logs = nodes.log_weights + power * log_z
        terms = np.exp(logs - logs.max(axis=1, keepdims=True))
        tail = np.where(far, terms, 0).sum(axis=1, keepdims=True)
        matters = tail > FAINT * terms.sum(axis=1, keepdims=True)
        shares = np.where(remote & far & matters, terms / tail, 0)
        verdicts.append(verdict(*((shares * side).sum(axis=1) for side in (sign > 0, sign < 0))))
    return np.array(verdicts)


def improper(axes: Sequence[Axis], ends: Sequence[tuple[int, int]]) -> ImproperPosteriorError:
    """The refusal of a density that does not decay towards these (axis, sign) at once."""
    verbs = {-1: "falls", 1: "grows"}
    moves = [
        f"{axes[index].name!r} {verbs[sign]}"
        + (" to the end of its range" if axes[index].kind == "log" else " without limit")
        for index, sign in ends
    ]
    return ImproperPosteriorError(
        f"The posterior is improper: its density does not decay as {' and '.join(moves)}, so it "
        "has no finite total. Use a proper prior that falls off in that direction, or add data "
        "that pin it down."
    )
