"""Take a target apart into its shared terms and its groups, or say what couples the groups.

A plate promises nothing here. The effects are independent only if every row of every term, and of
every condition, is found to depend on at most one of them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbayes._backend.program import Program
from jaxbayes._core.density import Axis
from jaxbayes._core.factorisation import Factorisation, IndependentGroups
from jaxbayes._core.limits import MOST_SHARED
from jaxbayes._ir import shapes
from jaxbayes._ir.build import ZERO, broadcast, combine, simplify
from jaxbayes._ir.node import Node, const, leaves, walk
from jaxbayes._ir.passes.dependence import Dependence
from jaxbayes._ir.passes.margins import clauses, violation
from jaxbayes._ir.rows import algebra as rows
from jaxbayes._model.changes.held import held_input
from jaxbayes._model.coordinates import rough_box, to_range
from jaxbayes._model.groups.block import OFFSET, Groups, Outputs, bundle, merged
from jaxbayes._model.groups.local import EFFECT, Localiser
from jaxbayes._model.groups.shared import factorisation_of, shared_target, without_effects
from jaxbayes._model.target import Target
from jaxbayes._model.tracing.recorder import Term

_PADDING = 1.6
"""Groups share a block while padding them to the largest adds no more than this factor of rows."""
_FREE_PADDING = 256
"""Rows of padding that cost less than another block would."""
_MOST_UNOBSERVED = 8
"""If more scalars of a site have no rows and differ from each other, one stands for the rest."""


class _GroupedRows(NamedTuple):
    """The elements of an array that count, sorted by group."""

    x: Node
    power: float | None
    """None for a condition."""
    prior_of: str | None
    """The site of effects whose prior this is, if any."""
    elements: np.ndarray
    starts: np.ndarray
    """Where the elements of each group begin, and at last their number."""


class _Coupled(Exception):
    """Its text is a clause that says why the chosen effects are not independent."""


def factorise(
    target: Target, effects: tuple[str, ...] | None = None, most_shared: int = MOST_SHARED
) -> Factorisation | str:
    """A target's shared terms and independent groups, or a clause that says why it has none.

    Unless the sites of the ``effects`` are given, each vector site is tried, from the longest down,
    and then the longest few together.
    """
    latents, spans = target.program.trace.latents, target.sites.axes
    if target.program.options.model_units:
        return "it is wanted in the model's own units"
    sites = [name for name in spans if latents[name].free is None and latents[name].value.ndim]
    if not sites:
        return "it has no vector of scalar effects"
    sites.sort(key=lambda name: -len(spans[name]))
    choices = [(name,) for name in sites] + [tuple(sites[: n + 1]) for n in range(1, len(sites))]
    reasons = []
    for choice in [effects] if effects else choices:
        if effects or len(target.axes) - sum(len(spans[name]) for name in choice) <= most_shared:
            try:
                return _Factoriser(target, {name: spans[name] for name in choice}).factorise()
            except _Coupled as reason:
                reasons.append(str(reason))
    if reasons:
        return reasons[0]
    rest = len(target.axes) - len(spans[sites[0]])
    return f"beside {sites[0]!r} it has {rest}, where at most {most_shared} may be shared"


class _Factoriser:
    """Groups are numbered through the sites of ``spans``, those that are held fixed included."""

    def __init__(self, target: Target, spans: dict[str, range]) -> None:
        self.target, self.spans = target, spans
        self.latents = target.program.trace.latents
        self.held = dict(target.program.options.held)
        sizes = [self.latents[name].value.size for name in spans]
        self.first = dict(zip(spans, np.cumsum([0, *sizes]).tolist()))
        self.count = sum(sizes)
        self.free = {name: self._free(name) for name in spans}
        effects = {
            self.latents[x].value: self.first[x] + np.arange(n) for x, n in zip(spans, sizes)
        }
        self.dependence = Dependence(effects, target.inputs)
        self.with_held = shapes.Rewriter({leaf: self._selected(leaf) for leaf in effects})

    def _free(self, name: str) -> np.ndarray:
        return np.setdiff1d(np.arange(self.latents[name].value.size), self.held.get(name, ()))

    def _selected(self, leaf: Node) -> Node:
        name = leaf.params[0]
        if name not in self.held:
            return leaf
        free = np.isin(np.arange(leaf.size), self.free[name]).reshape(leaf.shape)
        return simplify("select", const(free), leaf, held_input(name, leaf.shape))

    def _name(self, effect: float) -> str:
        name = [name for name, first in self.first.items() if first <= effect][-1]
        at = np.unravel_index(int(effect) - self.first[name], self.latents[name].value.shape)
        return f"{name}[{', '.join(map(str, at))}]"

    def factorise(self) -> Factorisation:
        target, program = self.target, self.target.program
        for name, latent in self.latents.items():
            ends = [] if latent.free is not None else [latent.low, latent.high]
            if any(self.dependence.involves(end) for end in ends):
                raise _Coupled(f"the bounds of {name!r} depend on the effects")
        terms, rows_by_term = zip(*map(self._divided, program.terms))
        shared = shared_target(target, self.spans, terms)
        all_rows = [part for term_rows in rows_by_term for part in term_rows]
        sizes = sum((np.diff(part.starts) for part in all_rows), np.zeros(self.count, int))
        blocks: list[Groups] = []
        unique_index, constant = np.zeros(self.count, int), 0.0
        for name, free in self.free.items():
            for groups in _by_size(self.first[name] + free, sizes[self.first[name] + free]):
                block, inverse, block_constant = self._block(name, groups, all_rows, shared)
                unique_index[groups] = inverse + sum(earlier.count for earlier in blocks)
                blocks.append(block)
                constant += block_constant
        free = np.concatenate([self.first[name] + self.free[name] for name in self.spans])

        names = tuple(target.axes[i].name for span in self.spans.values() for i in span)
        unobserved = self._unobserved(all_rows, unique_index)
        groups_terms = IndependentGroups(
            tuple(blocks), constant, names, unique_index[free], unobserved
        )
        recipe = factorise, (target, tuple(self.spans))
        return factorisation_of(target, shared, tuple(self.spans), groups_terms, recipe)

    def _unobserved(
        self, all_rows: Sequence[_GroupedRows], unique_index: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """See `IndependentGroups.unobserved`."""
        program, result = self.target.program, []
        used = {x for t in program.terms for x in leaves([t.log_prob], "latent") if x != t.name}
        counts = [np.diff(part.starts) for part in all_rows if part.power and not part.prior_of]
        empty = sum(counts, np.zeros(self.count)) == 0
        for name in self.target.sites.axes:
            scalars = kinds = np.array(program.layout.sites[name].scalars, int)
            if name in self.spans:
                groups = self.first[name] + self.free[name]
                scalars, kinds = scalars[empty[groups]], unique_index[groups][empty[groups]]
            elif name in used:
                continue
            kinds = kinds * (len(np.unique(kinds)) <= _MOST_UNOBSERVED)
            result += [scalars[kinds == kind] for kind in np.unique(kinds)]
        return tuple(result)

    def _divided(self, term: Term) -> tuple[Term, list[_GroupedRows]]:
        """The part of a term that holds no effect, and the rows of the rest."""
        program, dependence = self.target.program, self.dependence
        power = self.target.powers.likelihood if term.likelihood else self.target.powers.prior
        prior_of = term.name if term.name in self.spans else None
        total, term_rows, kept = ZERO, [], []
        for x in dependence.summands(self.with_held(program.row_log_prob(term))):
            if not dependence.involves(x):
                total = simplify("add", total, shapes.reduction("reduce_sum", x))
            elif power:
                term_rows.append(self._rows(term, x, power, prior_of))
        for ok in program.conditions(term).values():
            for x in clauses(self.with_held(ok)):
                if not dependence.involves(x):
                    kept.append(x)
                elif power or not term.likelihood:
                    term_rows.append(self._rows(term, x, None, None))
        return without_effects(term, total, kept), term_rows

    def _rows(self, term: Term, x: Node, power: float | None, prior_of: str | None) -> _GroupedRows:
        low, high = self.dependence.span(x)
        if (low < high).any():
            row = int((low < high).argmax())
            where = f"row {row} of site {term.name!r}" if x.size > 1 else f"site {term.name!r}"
            opaque = [y for y in walk([x]) if y.op == "opaque" and self.dependence.involves(y)]
            through = f", through {opaque[0].params[0].name}" if opaque else ""
            both = f"{self._name(low[row])} and {self._name(high[row])}"
            raise _Coupled(f"{where} depends on both {both}{through}")
        counts = np.ones(x.size, bool)
        if x.op == "times" and not x.args[0].varies:
            counts = np.broadcast_to(self.dependence.fixed(x.args[0]) != 0, x.shape).ravel()
        # A row that no effect reaches is constant in any conditional, so the first group takes it.
        name = next(iter(self.spans))
        owner = np.where(low > high, self.first[name] + self.free[name][0], low)[counts]
        order = np.argsort(owner, kind="stable")
        starts = np.searchsorted(owner[order], np.arange(self.count + 1))
        return _GroupedRows(x, power, prior_of, np.flatnonzero(counts)[order], starts)

    def _block(
        self, name: str, groups: np.ndarray, all_rows: Sequence[_GroupedRows], shared: Target
    ) -> tuple[Groups, np.ndarray, float]:
        """The unique groups among these, which one each is, and the sum of their constants."""
        target, latent = self.target, self.latents[name]
        axes = [target.axes[i] for i in self.spans[name]]
        axis = Axis(name, axes[0].kind, min(a.low for a in axes), max(a.high for a in axes))
        bounded = latent.discrete and np.isfinite([axis.low, axis.high]).all()
        values = range(int(axis.low), int(axis.high) + 1) if bounded else range(0)
        local = Localiser(self.dependence, latent.value, values)
        localised = [(part, _of_groups(local, part, groups)) for part in all_rows]
        present = [(part, x) for part, x in localised if x is not None]

        def of_effect(x: Node) -> Node:
            x = ZERO if self.dependence.involves(x) else broadcast(x, latent.value.shape)
            return shared.program.layout.at_point(local(x, groups[None] - self.first[name]))

        def from_origin(origin: Node) -> tuple[shapes.Rewriter, Node]:
            at = simplify("add", origin, OFFSET)
            value, log_slope = (at, ZERO) if latent.discrete else to_range(at, low, high)
            return shapes.Rewriter(shared.program.layout.at_point.done | {EFFECT: value}), log_slope

        low, high = of_effect(latent.low), of_effect(latent.high)
        priors = [x for part, x in present if part.prior_of == name and not latent.discrete]
        origin = _origin(list(map(from_origin(ZERO)[0], priors)))
        rewrite, log_slope = from_origin(origin)
        reduced = rows.algebra()
        density = (
            simplify("mul", float(target.powers.jacobian), log_slope)
            if target.powers.jacobian
            else ZERO
        )
        required = [] if latent.discrete else [simplify("lt", low, high)]
        for part, x in present:
            if part.power is None:
                required.append(rewrite(x))
            else:
                total = reduced(shapes.reduction("reduce_sum", rewrite(x)))
                density = simplify("add", density, simplify("mul", float(part.power), total))
        checks = dict.fromkeys(x for ok in required for x in clauses(ok) if x.varies)
        violated = combine("add", (reduced(violation(x)) for x in checks))
        density, constant = _without_constant(density)

        centre, width = rough_box(tuple(map(of_effect, latent.typical)), low, high, latent.discrete)
        outputs = Outputs(
            log_density=density,
            violation=violated,
            magnitude=rows.magnitude(density),
            value=rewrite(EFFECT),
            origin=origin,
            prior_offset=simplify("sub", centre, origin),
            prior_width=width,
        )
        program = Program(bundle(outputs), [constant])
        staged, (fixed,) = program.stage(target.inputs | local.inputs, len(groups))
        staged, inverse = merged(staged)
        return Groups(axis, staged), inverse, float(np.broadcast_to(fixed, (len(groups), 1)).sum())


def _of_groups(local: Localiser, part: _GroupedRows, groups: np.ndarray) -> Node | None:
    """The rows of each of some groups, padded with rows that count for nothing."""
    starts, counts = part.starts[groups], np.diff(part.starts)[groups]
    if not counts.any():
        return None
    rank = np.arange(counts.max())[:, None]
    real = rank < counts
    x = local(part.x, part.elements[np.where(real, starts + rank, starts[counts.argmax()])])
    if part.power is None:
        return x if real.all() else simplify("or", local.column(~real), x)
    x = x if real.all() else simplify("times", local.column(real.astype(float)), x)
    return broadcast(x, rank.shape[:1]) if len(rank) > 1 else x


def _by_size(groups: np.ndarray, sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Blocks of groups, from the largest down."""
    order = np.argsort(-sizes, kind="stable")
    while len(order):
        padded = sizes[order[0]] * np.arange(1, len(order) + 1)
        count = np.flatnonzero(padded <= _PADDING * np.cumsum(sizes[order]) + _FREE_PADDING)[-1] + 1
        yield groups[order[:count]]
        order = order[count:]


def _origin(priors: list[Node]) -> Node:
    """What an effect's prior subtracts from its coordinate. From there the difference is exact."""
    for x in walk(priors):
        if x.op == "sub" and x.args[0] is OFFSET and OFFSET not in walk(x.args[1:]):
            return x.args[1] if x.args[1].size == 1 else ZERO
    return ZERO


def _without_constant(x: Node) -> tuple[Node, Node]:
    """Part a sum from its terms in the data alone, which would keep equal groups apart."""
    if not x.varies:
        return ZERO, x
    if x.op not in ("add", "sub"):
        return x, ZERO
    (a, first), (b, second) = map(_without_constant, x.args)
    return simplify(x.op, a, b), simplify(x.op, first, second)
