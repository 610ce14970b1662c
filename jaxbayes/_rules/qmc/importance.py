"""The nodes of one proposal, and their importance ratios.

Each component is a stratum, with scrambled Sobol sequences of its own, which can be doubled
apart from the others. A node from component j has the weight ``share[j] / n[j] * p(x) / q(x)``,
where p is the unnormalised posterior and q the whole mixture, so the weights sum to the evidence.

Log ratios are kept once they are known. Points are kept only up to a limit, as they can be made
again without the density.
"""

import threading
from collections.abc import Iterator
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from jaxbayes._core.density import LOG_ZERO, Density, project
from jaxbayes._numerics.qmc import SCRAMBLES, STRIDE, shifts, sobol
from jaxbayes._numerics.samples import WeightedSample, logsumexp
from jaxbayes._rules.qmc.proposal import Proposal, Sources

KEPT_COORDINATES = 2**24
"""128 MB of points for one sample, and as much between all those that came before it."""
SHORTEST = 4
"""The points of each scramble that even the lightest component gets."""
CALL, BATCH = 16 * STRIDE, 2 * STRIDE
"""Points of each scramble. The density is faster on long calls, and NumPy within the cache."""
DOUBTFUL, USUAL_RANK = 5.0, 50
"""A ratio this many nats above the top fiftieth of its call is checked. If the density's rounding
error there is over a nat, that alone may have raised it, and the node is dropped."""
SPARE_TRIES, MOST_TRIES = 1.1, 8 * SCRAMBLES * STRIDE
"""Rejection sampling tries a little more than it expects to need, a cacheful at a time."""

Piece = tuple[int, int, int]  # component, start, length


class _KeptPoints:
    """Those of one sample. Older samples give way, or a thousand posteriors would fill memory."""

    _order: ClassVar["WeakKeyDictionary[_KeptPoints, None]"] = WeakKeyDictionary()
    _lock = threading.Lock()

    def __init__(self) -> None:
        self.pieces: dict[Piece, np.ndarray] = {}
        self.size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _KeptPoints, ()

    def add(self, piece: Piece, points: np.ndarray) -> None:
        with self._lock:
            if self not in self._order:
                total = 0
                for older in reversed(list(self._order)):
                    if (total := total + older.size) > KEPT_COORDINATES:
                        older.pieces, older.size = {}, 0
                        del self._order[older]
                self._order[self] = None
            if self.size < KEPT_COORDINATES:
                self.pieces[piece], self.size = points, self.size + points.size


def log_ratios(
    density: Density, proposal: Proposal, points: np.ndarray, sources: Sources
) -> np.ndarray:
    """The log of the posterior's density over the proposal's, at ``points`` (d, n).

    A point that may not be visited has no weight, and is moved in place to one that may.
    """
    allowed = project(density.axes, points.copy())
    logs = density.log_density(allowed)
    ratios = logs - proposal.log_density(points, sources)
    ratios[~((logs > LOG_ZERO) & (ratios < np.inf) & (allowed == points).all(axis=0))] = -np.inf
    rank = -len(ratios) // USUAL_RANK
    usual = np.partition(ratios, rank)[rank]
    high = np.flatnonzero(ratios > usual + DOUBTFUL)
    if len(high):
        ratios[high[density.rounding(points[:, high]) > 1]] = -np.inf
    points[...] = allowed
    return ratios


class ImportanceSample:
    """The nodes. Their sizes count the points of one scramble, by component, in powers of two."""

    def __init__(self, density: Density, proposal: Proposal, total: int, seed: int) -> None:
        self.density, self.proposal = density, proposal
        wanted = np.maximum(proposal.shares * total / SCRAMBLES, SHORTEST)
        self.first = 2 ** np.rint(np.log2(wanted)).astype(int)
        self._shifts = shifts(seed, len(proposal.components), len(density.axes))
        self._logs: dict[Piece, np.ndarray] = {}
        self._kept = _KeptPoints()

    @property
    def cost(self) -> float:
        return self.density.cost + self.proposal.cost

    def _groups(self, low: np.ndarray, high: np.ndarray) -> Iterator[list[Piece]]:
        """The pieces from one set of sizes to another, in groups of one call of the density."""
        group: list[Piece] = []
        for component, (start, stop) in enumerate(zip(low.tolist(), high.tolist())):
            while start < stop:
                group.append(
                    (component, start, min(max(start, int(self.first[component])), STRIDE))
                )
                start += group[-1][2]
                if sum(piece[2] for piece in group) >= CALL:
                    yield group
                    group = []
        if group:
            yield group

    def _made(self, pieces: list[Piece]) -> list[np.ndarray]:
        """The points of each piece. Their log ratios are found too, if any are not known yet."""
        d = len(self.density.axes)
        points, sources = self.proposal.sample(
            (k, sobol(self._shifts[k], start, n).reshape(d, -1)) for k, start, n in pieces
        )
        cuts = SCRAMBLES * np.cumsum([length for *_, length in pieces])[:-1]
        if all(piece in self._logs for piece in pieces):
            project(self.density.axes, points)
        else:
            logs = log_ratios(self.density, self.proposal, points, sources)
            for piece, ratios in zip(pieces, np.split(logs, cuts)):
                self._logs.setdefault(piece, ratios.reshape(SCRAMBLES, -1))
        return [part.reshape(d, SCRAMBLES, -1) for part in np.split(points, cuts, axis=1)]

    def _points_of(self, group: list[Piece]) -> np.ndarray:
        kept = self._kept.pieces
        found = {piece: kept[piece] for piece in group if piece in kept}
        if missing := [piece for piece in group if piece not in found]:
            for piece, points in zip(missing, self._made(missing)):
                self._kept.add(piece, found.setdefault(piece, points))
        return np.concatenate([found[piece] for piece in group], axis=2)

    def batches(
        self, low: np.ndarray, high: np.ndarray, width: int = BATCH
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """From one set of sizes to another: components (n,), points (d, SCRAMBLES, n) and log
        ratios."""
        for group in self._groups(low, high):
            components, _, lengths = np.array(group).T
            components = np.repeat(components, lengths)
            points = self._points_of(group)
            logs = np.concatenate([self._logs[piece] for piece in group], axis=1)
            for start in range(0, len(components), width):
                columns = slice(start, start + width)
                yield (
                    components[columns],
                    np.ascontiguousarray(points[..., columns]),
                    logs[:, columns],
                )

    def log_volumes(self, sizes: np.ndarray) -> np.ndarray:
        """What turns the log ratio of a node of each component into its log weight."""
        return np.log(self.proposal.shares / sizes / SCRAMBLES)

    def weighted(
        self, sizes: np.ndarray, width: int = BATCH
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of points (d, SCRAMBLES, n) and log weights, whose sum is the evidence."""
        volumes = self.log_volumes(sizes)
        for components, points, logs in self.batches(0 * sizes, sizes, width):
            yield points, logs + volumes[components]

    def at_most(self, sizes: np.ndarray, total: int) -> np.ndarray:
        """Halve ``sizes`` until they come to no more than about ``total`` nodes."""
        while SCRAMBLES * sizes.sum() > total and (sizes > self.first).any():
            sizes = np.maximum(sizes // 2, self.first)
        return sizes

    def listed(self, sizes: np.ndarray) -> WeightedSample:
        """All points (d, n) that have any weight, with normalised log weights."""
        batches = [(x.reshape(len(x), -1), logs.ravel()) for x, logs in self.weighted(sizes, CALL)]
        points, logs = (np.concatenate(x, axis=-1) for x in zip(*batches))
        return WeightedSample(points, logs).above(LOG_ZERO).normalised()

    def prefix(self, sizes: np.ndarray, total: int) -> tuple[np.ndarray, np.ndarray]:
        """The first points (d, SCRAMBLES, n) of every sequence, about ``total`` in all, and their
        log weights. They may be fewer than the first nodes of the round."""
        halvings = max(int(np.rint(np.log2(SCRAMBLES * sizes.sum() / total))), 0)
        wanted = np.maximum(sizes >> halvings, np.minimum(sizes, SHORTEST))
        batches = self.batches(0 * sizes, np.maximum(wanted, self.first))
        components, points, logs = (np.concatenate(x, axis=-1) for x in zip(*batches))
        keep = np.arange(len(components)) - components.searchsorted(components) < wanted[components]
        return points[..., keep], (logs + self.log_volumes(wanted)[components])[:, keep]

    def log_ceiling(self, sizes: np.ndarray, lost: float) -> tuple[float, float]:
        """The rejection sampler's log bound, which clips a share ``lost``, and the log evidence."""
        volumes = self.log_volumes(sizes)
        pieces = [piece for group in self._groups(0 * sizes, sizes) for piece in group]
        ratios = np.concatenate([self._logs[piece].ravel() for piece in pieces])
        log_volumes = np.repeat(
            [volumes[component] for component, *_ in pieces], [SCRAMBLES * p[2] for p in pieces]
        )
        order = np.argsort(-ratios)
        ratios, log_volumes = ratios[order], log_volumes[order]
        total = float(logsumexp(ratios + log_volumes))
        excess = np.cumsum(np.exp(ratios + log_volumes - total))
        excess -= np.exp(ratios - total) * np.cumsum(np.exp(log_volumes))
        return float(ratios[np.argmax(excess > lost) - 1]), total

    def draw(self, ceiling: float, rate: float, n: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points by rejection from the proposal, of which ``rate`` are accepted."""
        d, kept, missing = len(self.density.axes), [], n
        while missing > 0:
            size = int(min(SPARE_TRIES * missing / rate + 64, MOST_TRIES))
            counts = rng.multinomial(size, self.proposal.shares)
            uniforms = ((k, rng.random((d, count))) for k, count in enumerate(counts) if count)
            points, sources = self.proposal.sample(uniforms)
            ratios = log_ratios(self.density, self.proposal, points, sources)
            accepted = np.flatnonzero(ratios + rng.standard_exponential(size) > ceiling)
            kept.append(points[:, rng.permutation(accepted)[:missing]])
            missing -= len(accepted)
        return np.concatenate([np.empty((d, 0)), *kept], axis=1)
