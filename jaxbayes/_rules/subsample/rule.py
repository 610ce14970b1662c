"""A `Rule` for tables of many smooth integrands, on a few thousand of a solution's nodes.

The spread of independent subsamples is the error. Whatever they leave in doubt is for a finer
rule, which is made only then.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxbayes._core.density import Function, rows_of
from jaxbayes._core.factorisation import Factorisation
from jaxbayes._core.limits import WORST_USABLE
from jaxbayes._numerics.blas import single_blas_thread
from jaxbayes._numerics.calibration import Subsampler
from jaxbayes._numerics.estimate import Estimate
from jaxbayes._numerics.qmc import SCRAMBLES
from jaxbayes._numerics.samples import WeightedSample
from jaxbayes._search.modes import Modes
from jaxbayes._solution.quantity import Quantity
from jaxbayes._solution.rule import Replicates, Rule
from jaxbayes._solution.solution import Solution
from jaxbayes._solution.spikes import Subspace
from jaxbayes._tails import probes
from jaxbayes._univariate.base import CDF

STEERING = 48
"""The size of each of the samples that only steer a search."""
ACCEPTED = {256: 2.0, 1024: 4.0}
"""By the size of each sample: the error of a mean, at four standard errors, in units of the aim."""
LAST_ACCEPTED, COSTLY = 7.0, 1e4
"""The same on all the nodes of a hierarchy, or of a density of so many nanoseconds a point, for
which a finer rule may take seconds."""
MOST_ERROR = 0.8 * WORST_USABLE
"""However rough the fit is, a mean must be good enough for the table to be accepted."""
STEP = 8192
"""The points at which a function is evaluated at once."""


@dataclass(frozen=True, eq=False)
class SubsampleRule(Rule):
    base: Solution
    make_finer: Callable[[], Solution]

    @property
    def method(self) -> str:
        return self.base.method

    @property
    def factorisation(self) -> Factorisation | None:
        return self.base.factorisation

    def finer(self) -> Rule:
        return self.make_finer().rule

    def nodes(self) -> WeightedSample:
        return self.base.nodes

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self.base.draw(n, rng)

    def subspace(self, function: Function) -> Subspace | None:
        return self.base.rule.subspace(function)

    def exact_subspace(self, function: Function) -> Subspace | None:
        return self.base.rule.exact_subspace(function)

    @property
    def modes(self) -> Modes | None:
        return self.base.rule.modes

    @cached_property
    def _source(self) -> Replicates:
        with single_blas_thread():
            return self.base.rule.table_nodes()

    @cached_property
    def _more(self) -> Replicates:
        with single_blas_thread():
            return self.base.rule.table_nodes(more=True)

    @cached_property
    def _subsampler(self) -> Subsampler:
        return Subsampler(self._source.points, self._source.weights)

    @cached_property
    def _samples(self) -> dict[int, Replicates]:
        return {}

    def _sample(self, size: int) -> Replicates:
        if size not in self._samples:
            with single_blas_thread():
                points, weights = self._subsampler(SCRAMBLES, size)
            self._samples[size] = Replicates(points, weights / SCRAMBLES, size in ACCEPTED)
        return self._samples[size]

    def replicates(self) -> Iterator[Replicates]:
        yield from map(self._sample, (STEERING, *ACCEPTED))
        least = 0
        if self.base.has_replicates:  # the finer rule is then the base, and has all the sizes
            least = SCRAMBLES * max(ACCEPTED)
        elif len(self._source.weights) == SCRAMBLES:
            yield self._source
            yield self._more
            least = self._more.weights.size
        yield from (x for x in self.finer().replicates() if x.complete and x.weights.size > least)

    def _for_means(self) -> Iterator[tuple[Replicates, float]]:
        for size, allowed in ACCEPTED.items():
            yield self._sample(size), allowed
        if self.factorisation:
            yield self._source, max(ACCEPTED.values())
            yield self._more, LAST_ACCEPTED
        elif len(self._source.weights) == SCRAMBLES:
            yield self._source, max(ACCEPTED.values())
            if self.density.cost > COSTLY:
                *_, largest = self.base.rule.replicates()
                yield largest, LAST_ACCEPTED

    def expect(self, function: Function) -> Estimate:
        """A mean that they leave in doubt has an infinite error."""
        count = len(function(self.base.bulk[:, :2]))
        result = Estimate(np.zeros(count), np.full(count, np.inf))
        left = np.setdiff1d(np.arange(count), self.base.rule.with_remote_modes(function))
        if exact := self.exact_subspace(function):
            left = np.setdiff1d(left, probes.not_finite(*exact))
        for sample, allowed in self._for_means() if len(left) else ():
            flat = sample.interleaved()[:, 0]
            pieces = np.split(flat, range(STEP, flat.shape[1], STEP), axis=1)
            values = np.hstack(list(map(rows_of(function, left), pieces)))
            mean, error = sample.mean(values)
            size = np.abs(values) @ np.abs(sample.weights.T.ravel())
            met = error <= min(allowed * self.goal, MOST_ERROR) * size
            result.value[left[met]], result.error[left[met]] = mean[met], error[met]
            if not len(left := left[~met]):
                break
        return result

    def restrict(self, event: Function, function: Function) -> Estimate:
        return self.finer().restrict(event, function)

    def cdf(self, quantity: Quantity) -> CDF:
        return self.finer().cdf(quantity)
