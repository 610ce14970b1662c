"""Posterior means of many quantities, on ever finer nodes until two sets of them agree.

Quantities that each depend on one latent variable are integrated together, with every variable at
a node of its own marginal. The others go through `LatentMixture`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxbayes._core.density import Function, rows_of
from jaxbayes._latent.conditional import NodeTable
from jaxbayes._latent.gaussian.single_index import mixture_of
from jaxbayes._latent.joint import ELEMENTS_AT_ONCE, JointPosterior, joint_points
from jaxbayes._latent.mixtures import LatentMixture, marginals, sobol_nodes
from jaxbayes._latent.outer_nodes import OuterNodes
from jaxbayes._solution.quantity import SEVERAL

REFINEMENTS = (2, 1), (3, 3), (8, 8)
"""The factors on the nodes of the marginals, and on one axis of the outer grid, that are tried in
turn. Marginals of one shape err alike, so even the first differs from the fit along them."""
TYPICAL_NODES, MOST_NODES = 40, 3e7
"""The nodes of a marginal, and the most in all with which a further refinement is made."""
QUICK_WORK = 5e8
"""The nanoseconds of a refinement that is worth making for a fourth digit."""
FRINGE_SHARE = 1e-3
"""The fringe is the lightest nodes, with this share of the aim between them. What they add to a
mean counts as error, since the tails beyond them may add as much again."""
INNER_FRINGE = 10.0
"""How much lighter a node of the fringe is, where each outer node is spread over a marginal."""
BAND, RISING = 100.0, 10.0
"""If the fringe adds more than the nodes that are up to BAND times heavier, and more than RISING
times the aim, the terms are still growing and nothing is known of their total."""
HARMLESS_WEIGHT = 1e-40
"""A function may overflow at a lighter node."""
SCRAMBLES, STANDARD_ERRORS = 4, 3.0
"""Of Sobol points, and the multiple of their standard error that is reported."""
SHARED_POINTS, SHARED_SCRAMBLES, MOST_SHARED_VARIABLES, SHARED_AIM = 4096, 6, 700, 5e-3
"""The points over all the variables that are kept for every question, unless the variables are too
many. A mean that they give to within SHARED_AIM of its size gets none of its own."""
KEPT_NODES = 1 << 24
"""Marginals are kept for the next question while they have no more nodes than this."""

Terms = Iterator[tuple[np.ndarray, np.ndarray]]
"""Values (k, p, m), and weights that broadcast to them."""


class MeanSums(NamedTuple):
    """Of k quantities."""

    mean: np.ndarray
    size: np.ndarray
    """The mean absolute value."""
    error: np.ndarray


@dataclass(frozen=True, eq=False)
class LatentMeans:
    joint: JointPosterior
    enough: float
    """The error past which a mean of latent variables is refined only if that is quick."""
    _tables: dict[Any, NodeTable] = field(default_factory=dict)

    def __call__(self, function: Function, sole: np.ndarray) -> MeanSums:
        """``sole`` is the one variable of each quantity, as from `Quantity.sole_among`."""
        result = np.empty((len(MeanSums._fields), len(sole)))
        if len(rows := np.flatnonzero(sole != SEVERAL)):
            variables = np.unique(sole[sole >= 0])
            terms = partial(self._separately, rows_of(function, rows), sole[rows])
            result[:, rows] = self._converged(terms, rows_of(function, rows), variables)
        if len(rows := np.flatnonzero(sole == SEVERAL)):
            result[:, rows] = self._jointly(rows_of(function, rows))
        return MeanSums(*result)

    def across_kinks(self, function: Function, sole: np.ndarray, plain: MeanSums) -> MeanSums:
        """The ``plain`` sums if shifted grids bear them out, or else those on scattered points."""
        joint, variables = self.joint, self.joint.used(function)
        others = [self._on(outer, function, sole, 0).mean for outer in joint.shifted]
        error = np.maximum(plain.error, np.ptp([plain.mean, *others], axis=0))
        if (error <= self.enough * plain.size).all():
            return plain._replace(error=error)
        sums = self._replicated(
            self._on(joint.scattered(variables, i), function, sole, i) for i in range(SCRAMBLES)
        )
        # A step along a latent variable's own nodes is an error that all the scrambles share.
        finer = self._on(joint.nodes, function, sole, 0, 3).mean
        inner = np.abs(finer - self._on(joint.nodes, function, sole, 0).mean)
        sums = sums._replace(error=sums.error + inner)
        return MeanSums(*np.where(sums.error < error, sums, plain._replace(error=error)))

    def _on(
        self,
        outer: OuterNodes,
        function: Function,
        sole: np.ndarray,
        seed: int,
        refinement: int = 2,
    ) -> MeanSums:
        if (sole != SEVERAL).all():
            return self._sums(self._separately(function, sole, outer, refinement))
        joint = self.joint
        mixture = LatentMixture(joint, function, joint.used(function), joint.aim)
        return self._sums((x.values, x.weights) for x in mixture.nodes(outer, refinement, seed))

    def _jointly(self, function: Function) -> MeanSums:
        """Coupled variables first get one line, or else the points that all questions share."""
        joint, variables = self.joint, self.joint.used(function)
        if joint.conditional.independent:
            return self._mixed(LatentMixture(joint, function, variables, joint.aim))
        mixture = mixture_of(joint, function, variables, joint.aim)
        if not mixture.sampled or len(joint.variables) > MOST_SHARED_VARIABLES:
            return self._mixed(mixture)
        result = self._replicated(
            self._sums(iter([(function(x), w)])) for x, w in self._shared_points
        )
        if len(again := np.flatnonzero(~(result.error <= SHARED_AIM * result.size))):
            some = rows_of(function, again)
            better = self._mixed(LatentMixture(joint, some, joint.used(some), joint.aim))
            for known, new in zip(result, better):
                known[again] = new
        return result

    @cached_property
    def _shared_points(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each scramble, points (d, n, 1) on all the axes, and their weights."""
        joint = self.joint
        scrambles = (
            sobol_nodes(joint, self._outer(i), joint.variables, SHARED_POINTS, i)
            for i in range(SHARED_SCRAMBLES)
        )
        return [
            (joint_points(joint.factorisation, theta, x)[..., None], w[:, None])
            for theta, x, w in scrambles
        ]

    def _outer(self, scramble: int) -> OuterNodes:
        """Scrambles take turns between two sets of nodes, so their spread shows both errors."""
        return self.joint.coarse if scramble % 2 else self.joint.nodes

    @staticmethod
    def _replicated(sums: Iterator[MeanSums]) -> MeanSums:
        means, sizes, _ = zip(*sums)
        error = STANDARD_ERRORS * np.std(means, axis=0, ddof=1) / np.sqrt(len(means))
        return MeanSums(np.mean(means, axis=0), np.mean(sizes, axis=0), error)

    def _mixed(self, mixture: LatentMixture) -> MeanSums:
        joint, function = self.joint, mixture.function

        def terms(outer: OuterNodes, refinement: int, seed: int = 0) -> Terms:
            nodes = mixture.nodes(outer, refinement, seed + (outer is joint.coarse))
            return ((part.values, part.weights) for part in nodes)

        if not mixture.sampled:
            return self._converged(terms, function, mixture.variables)
        return self._replicated(
            self._sums(terms(self._outer(i), 1, 2 * i)) for i in range(SCRAMBLES)
        )

    def _converged(
        self, terms: Callable[[OuterNodes, int], Terms], function: Function, variables: np.ndarray
    ) -> MeanSums:
        joint, nodes = self.joint, self.joint.nodes
        last, worst, settled = self._sums(terms(joint.coarse, 1)).mean, 0, False
        for refinement, factor in REFINEMENTS:
            outer = nodes
            if factor > 1:
                inner = TYPICAL_NODES * refinement if len(variables) else 1
                work = len(nodes) * factor * refinement * len(variables) * joint.marginal.cost
                if len(nodes) * factor * inner > MOST_NODES or (settled and work > QUICK_WORK):
                    break
                # The outer axis to refine is the one along which the worst quantity moves most.
                values = joint.on_axes(function)(nodes.points)[worst]
                if len(variables) and not np.ptp(values):
                    values = joint.conditional.locate(nodes.points, variables[:1]).centre[0]
                outer = nodes.finer(values, factor, joint.aim * FRINGE_SHARE / BAND)
            mean, size, fringe = self._sums(terms(outer, refinement))
            gap, last = np.abs(mean - last), mean
            worst = int(np.nan_to_num(gap / size).argmax())
            settled = not (gap > self.enough * size).any()
            if not (gap > joint.aim * size).any():
                break
        return MeanSums(mean, size, gap + fringe)

    def _sums(self, terms: Terms) -> MeanSums:
        """The error is only that of the fringe."""
        total: Any = 0.0
        light = self.joint.aim * FRINGE_SHARE / len(self.joint.nodes)
        for values, weights in terms:
            parts = values * weights
            if not np.isfinite(parts.sum()):
                parts = np.where(np.abs(weights) > HARMLESS_WEIGHT, parts, 0)
            sizes, weights = np.abs(parts), np.broadcast_to(weights, parts.shape)
            limit = light if parts.shape[-1] == 1 else light / INNER_FRINGE
            # The weights of an interpolatory rule may be negative, at nodes that are not light.
            bands = (sizes * (np.abs(weights) < x) for x in (limit, BAND * limit))
            total = total + np.array([x.sum(axis=(1, 2)) for x in (weights, parts, sizes, *bands)])
        mass, *sums = total
        mean, size, fringe, band = sums / mass
        rising = (fringe > band - fringe) & (fringe > RISING * self.joint.aim * size)
        return MeanSums(mean, size, np.where(rising, size, fringe))

    def _separately(
        self, function: Function, sole: np.ndarray, outer: OuterNodes, refinement: int
    ) -> Terms:
        variables, position = np.unique(sole[sole >= 0], return_inverse=True)
        if not len(variables):
            yield self.joint.on_axes(function)(outer.points[:, :, None]), outer.weights[:, None]
            return
        # A quantity of no variable takes the weights of any, which add up to 1.
        row = np.zeros(len(sole), int)
        row[sole >= 0] = position
        span = max(1, KEPT_NODES // (2 * TYPICAL_NODES * refinement * len(variables)))
        for first in range(0, len(outer), span):
            part = outer if span >= len(outer) else outer.take(slice(first, first + span))
            tables = self._marginals(part, variables, refinement)
            width = max(table.weights.shape[1] for table in tables)
            step = max(1, ELEMENTS_AT_ONCE // (4 * width * len(sole)))
            for chunk in (slice(start, start + step) for start in range(0, len(part), step)):
                theta, outer_weights = part.points[:, chunk, None], part.weights[chunk, None]
                coordinates, weights = np.zeros((2, len(variables), len(outer_weights), width))
                for i, table in enumerate(tables):
                    m = table.weights.shape[1]
                    coordinates[i, :, :m] = table.coordinates[chunk]
                    coordinates[i, :, m:] = table.coordinates[chunk, -1:]
                    weights[i, :, :m] = table.weights[chunk]
                values = self.joint.evaluate(function, theta, variables, coordinates)
                yield values, (weights * outer_weights)[row]

    def _marginals(
        self, outer: OuterNodes, variables: np.ndarray, refinement: int
    ) -> list[NodeTable]:
        """That of each variable at each node. Those at the nodes of the fit are kept."""
        joint, result = self.joint, []
        kept = self._tables if outer in (joint.nodes, joint.coarse) else {}
        if sum(table.weights.size for table in kept.values()) > KEPT_NODES:
            kept.clear()
        for variable, unique in zip(variables, joint.conditional.unique_index[variables].tolist()):
            if (key := (outer, unique, refinement)) not in kept:
                segments = marginals(joint, outer, variable[None], joint.aim, refinement=refinement)
                kept[key] = NodeTable.of(segments, len(outer))
            result.append(kept[key])
        return result
