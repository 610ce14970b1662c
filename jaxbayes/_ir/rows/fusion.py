"""Loop fusion: row sums that repeat each other's costly work become one, with several results.

A Poisson rate is needed by the sum of its logs, by its own sum and by the check of its sign. Each
has a table of its own, so that it may merge or drop as many rows as it can. Where the tables come
from the same data, that saves little, and one loop computes the rate once.
"""

from collections.abc import Sequence

from jaxbayes._ir.node import Node, copy, node, walk
from jaxbayes._ir.rows.algebra import COSTLY_NS


def fused(output: Node) -> Node:
    """The same expression, with fewer loops."""
    groups: list[tuple[object, set[Node], list[Node]]] = []
    for x in walk([output]):
        if x.op == "rowsum" and all(y.op != "rowsum" for y in walk(x.args)):
            source, work, members = _source(x), _costly_work(x), [x]
            for other in [g for g in groups if g[0] == source and not work.isdisjoint(g[1])]:
                groups.remove(other)
                work, members = work | other[1], other[2] + members
            groups.append((source, work, members))
    replacements: dict[Node, Node] = {}
    for *_, members in (group for group in groups if len(group[2]) > 1):
        loop = _joined(members)
        replacements |= {x: node("index", (loop,), (0, i)) for i, x in enumerate(members)}
    return copy([output], replacements)[0] if replacements else output


def _keys(x: Node) -> tuple[Node, ...]:
    """The columns of a row sum's table that are not weights."""
    return x.args[0].args[: x.args[0].params[1]]


def _source(x: Node) -> object:
    """The shape of the rows, the arrays that tell them apart, and the masks that drop some."""
    table, keys = x.args[0], _keys(x)
    masks = {y for y in walk(table.args[len(keys) :]) if y.op == "number" and y.shape}
    return table.params[0], {y for y in walk(keys) if y.shape and not y.args}, masks


def _costly_work(x: Node) -> set[Node]:
    """In terms of the columns and scalars themselves, so that other bodies can be compared."""
    (table, *scalars), operands = x.args, {*x.args[0].args, *x.args}
    work = set(walk([_body(x, table.args, scalars)], operands.__contains__)) - operands
    return {y for y in work if y.spec.cost >= COSTLY_NS}


def _body(x: Node, columns: Sequence[Node], scalars: Sequence[Node]) -> Node:
    """That of a row sum, with these in the places of its columns and scalars."""
    operands = {"column": columns, "slot": scalars}
    places = {y: operands[y.op][y.params[0]] for y in walk(x.params) if y.op in operands}
    return copy(x.params, places)[0]


def _joined(members: list[Node]) -> Node:
    keys = list(dict.fromkeys(key for x in members for key in _keys(x)))
    weights = list(dict.fromkeys(w for x in members for w in x.args[0].args[len(_keys(x)) :]))
    scalars = list(dict.fromkeys(scalar for x in members for scalar in x.args[1:]))
    bodies = []
    for x in members:
        own = [*map(keys.index, _keys(x))]
        own += [len(keys) + weights.index(w) for w in x.args[0].args[len(own) :]]
        slots = [node("slot", (), (scalars.index(y),), (), y.dtype) for y in x.args[1:]]
        bodies.append(_body(x, [node("column", (), (i,)) for i in own], slots))
    first = members[0].args[0]
    layout = len(keys) + len(weights), first.shape[1]
    table = node("distinct", (*keys, *weights), (first.params[0], len(keys)), layout)
    return node("rowsum", (table, *scalars), tuple(bodies), (len(bodies),))
