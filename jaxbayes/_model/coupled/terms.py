"""The terms that hold coupled effects, with their derivatives, as `CoupledTerms`.

All of it runs in NumPy, so nothing is compiled but an opaque primitive. What depends on the
hyperparameters alone is computed once for a batch of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from jaxbayes._core.coupled import Blocks, Costs
from jaxbayes._core.limits import MOST_PARAMETERS
from jaxbayes._ir import shapes
from jaxbayes._ir.build import simplify
from jaxbayes._ir.derivatives.forward import jacobian
from jaxbayes._ir.derivatives.interpreter import cost, evaluator
from jaxbayes._ir.derivatives.linear import linear, selection
from jaxbayes._ir.derivatives.normal_form import normal_form
from jaxbayes._ir.derivatives.partials import Partials
from jaxbayes._ir.derivatives.reverse import gradient
from jaxbayes._ir.derivatives.variables import Variables
from jaxbayes._ir.evaluate import Evaluator
from jaxbayes._ir.node import BOOL, Node, const, node, varying, walk
from jaxbayes._ir.passes.curvature import concave_if
from jaxbayes._ir.passes.dependence import Dependence
from jaxbayes._model.cache import Last
from jaxbayes._model.coupled.graph import DensityGraph, as_log, rules_out_nan_alone
from jaxbayes._model.coupled.increments import Increments
from jaxbayes._model.coupled.offsets import opened


def _with_shared_tail(x: Node) -> Node:
    """A binomial row has the softplus of both signs of its logit, and those share their cost."""
    if x.op != "softplus":
        return x
    return simplify("add", simplify("max", x.args[0], 0.0), simplify("softplus_tail", *x.args))


class _Function:
    """Some outputs, in a stage that needs only the hyperparameters and one that needs the rest."""

    def __init__(self, outputs: Sequence[Node], variables: Variables) -> None:
        nodes, moving = varying(outputs), set[Node]()
        for x in nodes:
            if x in variables or x.op == "slot" or not moving.isdisjoint(x.args):
                moving.add(x)
        below = [arg for x in nodes if x in moving for arg in x.args]
        self.known = [x for x in dict.fromkeys([*below, *outputs]) if x.varies and x not in moving]
        self.run: Evaluator = evaluator(outputs, set(self.known))
        self.cost = cost(outputs, set(self.known))
        self.rows = max([1, *(x.size for x in nodes if x in moving)])
        calls = (x.params[0].width for x in nodes if x.op == "call")
        self.width = max([self.run.widest, *calls])


class Coupled:
    def __init__(
        self,
        graph: DensityGraph,
        sites: tuple[str, ...],
        summands: list[Node],
        conditions: list[Node],
        quadratic: bool,
    ) -> None:
        target, self._graph, self.is_quadratic = graph.target, graph, quadratic
        inside = np.isin(graph.site_of, sites)
        self.axes = tuple(axis for axis, own in zip(target.axes, inside) if own)
        self.prior_box = tuple(side[inside, 0] for side in target.prior_box())
        ends = np.cumsum([len(target.sites.axes[x]) for x in sites])
        self.site_spans = dict(zip(sites, map(slice, [0, *ends], ends)))
        self._scalars = np.concatenate([target.program.layout.sites[x].scalars for x in sites])
        self.offsets = np.zeros(0)
        if is_small := quadratic and len(inside) <= MOST_PARAMETERS:
            summands, self.offsets = opened(summands, len(inside))
        self.variables = Variables(np.pad(inside, (0, len(self.offsets))))
        last, key = Last.of(target.program, Coupled), (sites, quadratic, summands, conditions)
        if (shared := last.get(key)) is not None:
            vars(self).update(shared)
            return
        own = set(vars(self))
        self._differentiate(summands, conditions)
        # A "call" is analysed at values that depend on the data.
        if is_small and all(x.op != "call" for x in varying([self._total])):
            last.put(key, {name: x for name, x in vars(self).items() if name not in own})

    def _differentiate(self, summands: list[Node], conditions: list[Node]) -> None:
        """Set all that follows from the graph alone."""
        sample = partial(self._graph.sample, further=self.offsets)
        self._summands, self._rows = (
            summands,
            [*map(shapes.Rewriter(after=_with_shared_tail), summands), *map(as_log, conditions)],
        )
        self.increments = Increments(summands, self.variables)
        self.basis = self.increments.matrix(len(self.axes))
        self._total, self._conditions = (
            normal_form(self.increments.outputs, self.variables, sample),
            conditions,
        )
        slope = gradient(self._total, self.variables)
        rows, columns, self._hessian, _ = jacobian(slope, self.variables, lower=True)
        self.pattern = rows, columns
        self.value = self._function([shapes.reduction("reduce_sum", x) for x in self._rows])
        self.gradient = self._function([slope])
        self.derivatives = self._function([slope, simplify("neg", self._hessian)])
        self.known = list(dict.fromkeys(self.value.known + self.derivatives.known))
        self.first_stage = evaluator(self.known)
        width = max(self.value.width, self.derivatives.width, self.first_stage.widest)
        self.costs = Costs(
            self.value.cost,
            self.gradient.cost,
            self.derivatives.cost + cost(self.known),
            width,
            max(len(self.axes), self.value.rows),
        )

    def _function(self, outputs: Sequence[Node]) -> _Function:
        return _Function(outputs, self.variables)

    def _leaves(self, outputs: Sequence[Node]) -> list[Node]:
        return [x for x in varying(outputs) if x in self.variables]

    def given(self, theta: np.ndarray) -> "Given":
        given = Given(self, theta, {})
        return replace(given, known=dict(zip(self.known, given.from_theta(self.first_stage))))

    @property
    def covariances(self) -> Node:
        return node("slot", (), ("covariances",), self.pattern[0].shape)

    @cached_property
    def is_continuous(self) -> bool:
        def is_harmless(x: Node) -> bool:
            return not x.varies or (x.dtype == BOOL and rules_out_nan_alone(x))

        moving, smooth = set[Node](), Partials(self._total, self.variables).of
        for x in walk([self._total, *self._conditions], is_harmless):
            if not is_harmless(x) and (x in self.variables or not moving.isdisjoint(x.args)):
                moving.add(x)
                domains = zip(x.args, x.spec.domain)
                leaves_domain = any(
                    a in moving and (a.low < low or a.high > high) for a, (low, high) in domains
                )
                if x not in smooth or (x.op == "call" and not x.params[0].linear) or leaves_domain:
                    return False
        return True

    @cached_property
    def skew(self) -> _Function:
        weights = np.where(np.equal(*self.pattern), 0.5, 1.0)
        products = simplify("mul", self._hessian, self.covariances)
        trace = linear([(products, csr_array(weights[None]))], ())
        return self._function([gradient(trace, self.variables)])

    @cached_property
    def _independence(self) -> tuple[Blocks, _Function]:
        """The blocks that the Hessian suggests, if the graph confirms that no row links two."""
        size, (rows, columns) = len(self.axes), self.pattern
        links = coo_array((np.ones(len(rows)), (rows, columns)), (size, size))
        number, labels = connected_components(links, directed=False)
        if number > 1:
            leaves = self._leaves([*self._rows, self._graph.values])
            dependence = Dependence({x: labels[self.variables.span(x)] for x in leaves}, {})
            parts = [part for x in self._rows for part in dependence.summands(x)]
            spans = [dependence.span(x) for x in (*parts, self._graph.values)]
            if all((low >= high).all() for low, high in spans):
                *owners, of_scalar = (np.maximum(high, 0).astype(int) for _, high in spans)
                sums = [
                    linear([(x, selection(at, number).T.tocsr())], (number,))
                    for x, at in zip(parts, owners)
                ]
                return Blocks(number, labels, of_scalar[self._scalars]), self._function(sums)
        return Blocks(1, 0 * labels, 0 * self._scalars), self.value

    @property
    def blocks(self) -> Blocks:
        return self._independence[0]

    @property
    def by_block(self) -> _Function:
        return self._independence[1]

    def is_concave(self, theta: np.ndarray) -> bool:
        known = self.given(theta).known
        fixed = {x: const(known[x][..., 0, 0]) for x in self.value.known}
        free = {x: node("latent", (), (x.params,), x.shape) for x in self._leaves(self._summands)}
        proof = concave_if(list(map(shapes.Rewriter(fixed | free), self._summands)))
        return bool(Evaluator([proof])({})[0].all())


@dataclass(frozen=True, eq=False)
class Given:
    """`Conditionals` at some hyperparameters. The first batch axis runs over those."""

    terms: Coupled
    theta: np.ndarray
    known: dict[Node, np.ndarray]

    def take(self, which: np.ndarray) -> "Given":
        known = {x: v[..., which, :] if v.shape[-2] > 1 else v for x, v in self.known.items()}
        return Given(self.terms, self.theta[:, which], known)

    def _coordinates(self, leaf: Node, points: np.ndarray) -> np.ndarray:
        span, shape = self.terms.variables.span(leaf), leaf.shape + points.shape[1:]
        if span.start < len(points):
            return points[span].reshape(shape)
        offsets = self.terms.offsets[span.start - len(points) : span.stop - len(points)]
        return offsets.reshape(*leaf.shape, 1, 1)

    @np.errstate(all="ignore")
    def from_theta(self, stage: Evaluator) -> list[np.ndarray]:
        return stage.run(lambda leaf: self._coordinates(leaf, self.theta[..., None]))

    @np.errstate(all="ignore")
    def _run(self, function: _Function, x: np.ndarray, *more: np.ndarray) -> list[np.ndarray]:
        """Its outputs, whose batch axes may have length 1."""
        if missing := [y for y in function.known if y not in self.known]:
            self.known.update(zip(missing, self.from_theta(evaluator(missing))))

        def leaf(y: Node) -> np.ndarray:
            if y in self.known:
                return self.known[y]
            return self._coordinates(y, x) if y.op == "point" else more[0]

        return function.run.run(leaf)

    def _full(self, value: Any, x: np.ndarray) -> np.ndarray:
        shape = (*value.shape[:-2], self.theta.shape[1], x.shape[2])
        return value if value.shape == shape else np.broadcast_to(value, shape)

    @np.errstate(all="ignore")
    def _total(self, function: _Function, x: np.ndarray) -> np.ndarray:
        total = self._full(sum(self._run(function, x)), x)
        return np.where(total < np.inf, total, -np.inf)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        return self._total(self.terms.value, x)

    def by_block(self, x: np.ndarray) -> np.ndarray:
        total = self._total(self.terms.by_block, x)
        return total.reshape(-1, *total.shape[-2:])

    def _derivative(
        self, function: _Function, x: np.ndarray, *more: np.ndarray
    ) -> list[np.ndarray]:
        """Its first output is a gradient."""
        sums = self.terms.increments.sums
        slope, *rest = (self._full(v, x) for v in self._run(function, sums(x), *more))
        return [sums(slope, backwards=True), *rest]

    def gradient(self, x: np.ndarray) -> np.ndarray:
        return self._derivative(self.terms.gradient, x)[0]

    def derivatives(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slope, precision = self._derivative(self.terms.derivatives, x[..., None])
        return slope[..., 0], precision[..., 0]

    def skew(self, x: np.ndarray, covariances: np.ndarray) -> np.ndarray:
        return self._derivative(self.terms.skew, x[..., None], covariances[..., None])[0][..., 0]
