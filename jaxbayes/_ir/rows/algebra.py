"""The row algebra: rewrite a sum over rows so that as little as possible is done for each row.

The sum is pushed down through additions, products and masks until it meets one of these.

- What depends on the data alone is summed once a data set.
- What depends on the point alone is multiplied by a summed weight: a sufficient statistic.
- The square of a linear form is summed through a QR factor of its columns.
- Rows that only fall on either side of a parameter are summed from running totals, in `steps`.
- Any other elementwise part becomes a "rowsum" over a table of its distinct rows.
- What is left, such as the output of a scan, is summed as it stands.

Each part is weight * coefficient * atom, summed over the rows. The weight depends on the row alone,
the coefficient on the point alone, and the *atom* is what cannot be split further.

For a design X with weights W and the QR factorisation W^(1/2) X = Q R, the sum of squares is
|R c|^2. Unlike the normal equations, this does not square the condition number of X. See Golub and
Van Loan (2013), Matrix Computations.
"""

import math

from jaxbayes._ir import shapes
from jaxbayes._ir.build import MAX_DEPTH, ONE, ZERO, broadcast, combine, core, nonzero, simplify
from jaxbayes._ir.node import BOOL, FLOAT, INT, Node, Shape, copy, node, walk
from jaxbayes._ir.ops import ELEMENTWISE
from jaxbayes._ir.rows import steps
from jaxbayes._ir.rows.linear import Form, factors, is_operand, linear_form, row_work

_MAX_PARTS = 500
"""Past this many parts, the rest of a sum is not taken apart."""
_FEW = 4
"""A vector of parameters this short is written out, which spares XLA a loop."""
COSTLY_NS = ELEMENTWISE["exp"].cost
"""An operation as slow as this is worth sharing between the atoms that need it."""
_EMBEDDED = (0.0, 1.0, -1.0, 2.0, 0.5, -0.5, math.inf, -math.inf)
"""Constants that come from the form of a density, and so stay the same when its data change."""

Atom = tuple[Node, Node]
"""A row-shaped expression and its scalar coefficient."""


def is_embedded(x: Node) -> bool:
    """Whether a constant is compiled in. Others are arguments, so new values compile nothing."""
    return x.op == "const" and not x.shape and x.low == x.high and x.low in _EMBEDDED


def algebra() -> shapes.Rewriter:
    """A rewriter that puts every sum to one number in its fast form."""
    return shapes.Rewriter(after=_rewrite)


def _rewrite(x: Node) -> Node:
    if x.op == "reduce_sum" and x.size == 1:
        return broadcast(_total(x.args[0]), x.shape)
    if x.op == "take" and not x.args[1].varies and x.dtype == FLOAT and x.size > 1:
        table, positions = x.args
        if table.size <= min(shapes.SHORT, x.size * _FEW):
            return shapes.take_as_sum(table, positions)
    return x


def _sum(column: Node, shape: Shape) -> Node:
    """The sum of something that broadcasts to the rows."""
    column = core(column)
    repeats = math.prod(shape) // max(column.size, 1)
    return simplify("mul", shapes.reduction("reduce_sum", column), float(repeats))


def _total(x: Node) -> Node:
    while x.op in ("reshape", "transpose") or (x.op == "reduce_sum" and x.args[0].varies):
        x = x.args[0]
    if x.op == "concatenate":
        return combine("add", map(_total, x.args))
    shape, forms = x.shape, dict[Node, Form | None]()
    parts: list[Node] = []
    tabled: dict[Atom, Node] = {}
    # A coefficient that was the weight of a "times", as in xlogy(k, p), still masks when it is 0.
    masks = any(y.op == "times" and y.args[0].varies for y in row_work(x))
    scale = "times" if masks else "mul"
    for (atom, coefficient), weight in _atoms(x).items():
        if atom is ONE:
            total = _sum(weight, shape)
            used = simplify("number", nonzero(coefficient)) if masks else ONE
            parts.append(simplify("times", used, simplify("times", total, coefficient)))
        elif atom.op == "square" and linear_form(factors(atom.args[0]).rest, forms):
            total = simplify(scale, coefficient, _squares(atom.args[0], weight, shape, forms))
            parts.append(simplify("times", _is_used(weight), total))
        elif _fits_a_table(atom):
            tabled[atom, coefficient] = weight
        else:
            weighted = broadcast(
                simplify("times", weight, simplify(scale, coefficient, atom)), shape
            )
            if weighted.size <= _FEW:
                parts.extend(shapes.element(weighted, i) for i in range(weighted.size))
            else:
                parts.append(_sum(weighted, shape))
    loops = (_rowsum(group, shape, scale) for group in _groups(tabled))
    parts.extend(_by_steps(tabled, shape) or loops)
    return combine("add", sorted(parts, key=lambda part: part.varies))


def _is_used(weight: Node) -> Node:
    """0 if no row has any weight, so that what they would multiply may be NaN, and otherwise 1."""
    if weight.low > 0:
        return ONE
    return simplify("number", shapes.reduction("reduce_or", nonzero(core(weight))))


def _fits_a_table(atom: Node) -> bool:
    """A table holds its columns as float64."""
    elementwise = all(y.op in ELEMENTWISE for y in row_work(atom))
    return elementwise and all(column.dtype != INT for column in _columns(atom))


def _by_steps(tabled: dict[Atom, Node], shape: Shape) -> list[Node]:
    """The sums of these atoms from running totals, or none unless that replaces the entire loop."""
    if math.prod(shape) < steps.LEAST_ROWS:
        return []
    parts = []
    for (atom, coefficient), weight in tabled.items():
        if (total := steps.step_sum(atom, weight, shape, _atoms)) is None:
            return []
        parts.append(simplify("mul", coefficient, total))
    return parts


def _atoms(x: Node) -> dict[Atom, Node]:
    """The parts of a sum that cannot be split further, each with its column of weights."""
    atoms: dict[Atom, Node] = {}
    pending, budget = [(x, ONE, ONE)], _MAX_PARTS
    while pending:
        x, coefficient, weight = pending.pop()
        scalar, column, x = factors(x)
        coefficient = simplify("mul", coefficient, scalar)
        weight = simplify("times", weight, column)
        budget -= 1
        op = x.op if budget > 0 and x.depth <= MAX_DEPTH else None
        if op in ("add", "sub"):
            a, b = _about_a_pivot(x, weight)
            pending.append(
                (b, simplify("neg", coefficient) if op == "sub" else coefficient, weight)
            )
            pending.append((a, coefficient, weight))
        elif op == "select" and not x.args[0].varies:
            for part, chosen in (x.args[1], x.args[0]), (x.args[2], simplify("not", x.args[0])):
                pending.append(
                    (part, coefficient, simplify("times", simplify("number", chosen), weight))
                )
        elif op == "softplus":
            pending.append((simplify("max", x.args[0], 0.0), coefficient, weight))
            pending.append((simplify("softplus_tail", x.args[0]), coefficient, weight))
        elif not (coefficient.equals(0) or weight.equals(0)):
            atoms[x, coefficient] = simplify("add", atoms.get((x, coefficient), ZERO), weight)
    return atoms


def _about_a_pivot(x: Node, weight: Node) -> tuple[Node, ...]:
    """The two sides. In data minus a scalar both shift by a datum, so less cancels."""
    data, other = sorted(x.args, key=lambda arg: arg.varies)
    if x.op != "sub" or data.varies or other.size > 1:
        return x.args
    pivot = shapes.reduction("reduce_max", simplify("select", nonzero(weight), data, -math.inf))
    return tuple(simplify("sub", arg, pivot) for arg in x.args)


def _squares(x: Node, weight: Node, shape: Shape, forms: dict[Node, Form | None]) -> Node:
    """The weighted sum of squares of a linear form X c, as |R c|^2 by `tables.qr_factor`."""
    if weight.low < 0:
        above, below = simplify("max", weight, 0.0), simplify("max", simplify("neg", weight), 0.0)
        return simplify("sub", _squares(x, above, shape, forms), _squares(x, below, shape, forms))
    scale, _, rest = factors(x)
    form = dict(linear_form(rest, forms) or {})
    constant, size = form.pop(ONE, ZERO), len(form) + 1
    factor = node("qr_factor", (weight, *form), (shape,), (size + 1, size))

    def row(i: int, start: int, coefficients: list[Node]) -> Node:
        """A column of zeros, from a branch that no row takes, may have a NaN coefficient."""
        entries = shapes.index(factor, 0, i)
        terms = (
            simplify("times", shapes.index(entries, 0, j), coefficients[j])
            for j in range(start, size)
        )
        return combine("add", terms)

    coefficients = [constant, *form.values()]
    coefficients[0] = simplify("add", constant, row(size, 1, coefficients))
    lengths = (simplify("mul", scale, row(i, i, coefficients)) for i in range(size))
    return combine("add", (simplify("square", length) for length in lengths))


def _columns(*outputs: Node) -> list[Node]:
    return [y for y in walk(outputs, is_operand) if y.size != 1 and not y.varies]


def _groups(atoms: dict[Atom, Node]) -> list[dict[Atom, Node]]:
    """Atoms share a table if they share their columns, and their costly work if they have any.

    Keeping the others apart lets each table merge more rows, and drop those of weight zero.
    """
    groups: dict[tuple[frozenset[Node], Node | None], dict[Atom, Node]] = {}
    costly = {
        atom: next((y for y in row_work(atom[0]) if y.spec.cost >= COSTLY_NS), None)
        for atom in atoms
    }
    for atom in sorted(atoms, key=lambda atom: costly[atom] is None):
        key = (frozenset(_columns(atom[0])), costly[atom])
        if key[1] is None:
            key = next((other for other in groups if other[0] == key[0]), key)
        groups.setdefault(key, {})[atom] = atoms[atom]
    return list(groups.values())


def _hoist_division(x: Node) -> Node:
    if x.op == "div" and x.size != 1 and is_operand(x.args[1]):
        return simplify("mul", x.args[0], simplify("div", ONE, x.args[1]))
    return x


def _rowsum(group: dict[Atom, Node], shape: Shape, scale: str) -> Node:
    """The sum of some atoms over a table. Its body refers to columns and scalars by position."""
    hoist = shapes.Rewriter(after=_hoist_division)
    # Hoisting can set off an identity, after which an atom may no longer be work for each row.
    hoisted = ((hoist(atom), atom) for atom, _ in group)
    atoms = [new if row_work(new) and _fits_a_table(new) else atom for new, atom in hoisted]
    columns, weights = _columns(*atoms), list(dict.fromkeys(group.values()))
    places = [node("column", (), (i,)) for i in range(len(columns) + len(weights))]
    replacements = {
        column: nonzero(place) if column.dtype == BOOL else place
        for column, place in zip(columns, places)
    }
    scalars = [y for y in walk(atoms, is_operand) if y.size == 1 and not is_embedded(y)]
    scalars = list(dict.fromkeys(scalars + [c for _, c in group if not is_embedded(c)]))
    replacements |= {y: node("slot", (), (i,), (), y.dtype) for i, y in enumerate(scalars)}
    body = ZERO
    for atom, ((_, coefficient), weight) in zip(copy(atoms, replacements, True), group.items()):
        term = node(scale, (replacements.get(coefficient, coefficient), atom))
        term = node("times", (places[len(columns) + weights.index(weight)], term))
        body = term if body is ZERO else node("add", (body, term))
    layout = (len(places), math.prod(shape))
    table = node("distinct", (*columns, *weights), (shape, len(columns)), layout)
    return node("rowsum", (table, *(shapes.reshape(y, ()) for y in scalars)), (body,))


def magnitude(x: Node) -> Node:
    """The sum of the sizes of the parts of a sum, which sets the scale of its rounding error."""
    sizes: dict[Node, Node] = {}

    def is_scaled(y: Node) -> bool:
        return y.op in ("mul", "times") and any(
            not a.varies or a.op in ("runtime", "number") for a in y.args
        )

    def is_sum(y: Node) -> bool:
        return y.varies and (y.op in ("add", "sub", "neg") or is_scaled(y))

    for y in walk([x], lambda y: not is_sum(y)):
        if not is_sum(y):
            sizes[y] = simplify("abs", y)
        elif is_scaled(y):
            sizes[y] = simplify(y.op, *(sizes[arg] for arg in y.args))
        else:
            sizes[y] = combine("add", (sizes[arg] for arg in y.args))
    return sizes[x]
