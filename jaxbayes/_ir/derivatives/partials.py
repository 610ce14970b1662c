"""The derivatives of elementwise nodes, by the chain rule.

A whole formula of one predictor, such as a row's log likelihood, is differentiated at once, so that
no matrix is made for any step within it.
"""

import math
from collections.abc import Callable, Container
from typing import Any

from jaxbayes._ir.build import ONE, ZERO, core, is_elementwise, simplify
from jaxbayes._ir.node import FLOAT, Node, walk

STEP = 1e-3
"""Of a central difference, relative to the argument. Three in a row still leave six digits."""

_PHI = ("mul", -0.5, ("add", ("square", "a"), math.log(2 * math.pi)))
_SLOPES: dict[str, tuple[Any, ...]] = {
    "add": (1, 1),
    "sub": (1, -1),
    "neg": (-1,),
    "mul": ("b", "a"),
    "times": ("b", "a"),
    "div": (("div", 1, "b"), ("neg", ("div", "x", "b"))),
    "square": (("mul", 2, "a"),),
    "sqrt": (("div", 0.5, "x"),),
    "pow": (("mul", "b", ("pow", "a", ("sub", "b", 1))), ("times", "x", ("log", "a"))),
    "abs": (("sign", "a"),),
    "max": (("number", ("le", "b", "a")), ("number", ("lt", "a", "b"))),
    "min": (("number", ("le", "a", "b")), ("number", ("lt", "b", "a"))),
    "rem": (1, ("neg", ("trunc", ("div", "a", "b")))),
    "exp": ("x",),
    "expm1": (("exp", "a"),),
    "log": (("div", 1, "a"),),
    "log1p": (("div", 1, ("add", "a", 1)),),
    "logistic": (("mul", "x", ("sub", 1, "x")),),
    "softplus": (("logistic", "a"),),
    "logaddexp": (("logistic", ("sub", "a", "b")), ("logistic", ("sub", "b", "a"))),
    "log1mexp": (("div", -1, ("expm1", ("neg", "a"))),),
    "sin": (("cos", "a"),),
    "cos": (("neg", ("sin", "a")),),
    "tan": (("add", 1, ("square", "x")),),
    "sinh": (("cosh", "a"),),
    "cosh": (("sinh", "a"),),
    "asinh": (("div", 1, ("cosh", "x")),),
    "tanh": (("sub", 1, ("square", "x")),),
    "atan": (("div", 1, ("add", 1, ("square", "a"))),),
    "erf": (("mul", 2 / math.sqrt(math.pi), ("exp", ("neg", ("square", "a")))),),
    "erfc": (("mul", -2 / math.sqrt(math.pi), ("exp", ("neg", ("square", "a")))),),
    "ndtr": (("exp", _PHI),),
    "log_ndtr": (("exp", ("sub", _PHI, "x")),),
    "lgamma": (("digamma", "a"),),
    "between": (1, 0, 0, 0),
    "number": (1,),
    "probability": (1,),
}
"""By each argument, in the notation of `identities`, for the node x of a and b."""


def _slope(x: Node, position: int) -> Node:
    """The derivative by one argument. An operation that is not listed gets a difference."""
    names = {"x": x, **dict(zip("ab", x.args))}

    def fill(form: Any) -> Any:
        if isinstance(form, tuple):
            return simplify(form[0], *map(fill, form[1:]))
        return names[form] if isinstance(form, str) else simplify("mul", ONE, float(form))

    if x.op in _SLOPES:
        return fill(_SLOPES[x.op][position])
    before, arg, after = x.args[:position], x.args[position], x.args[position + 1 :]
    step = simplify(
        "mul", simplify("max", simplify("abs", arg), 0.0 if arg.low >= 0 else 1e-4), STEP
    )
    sides = (simplify(x.op, *before, simplify(op, arg, step), *after) for op in ("add", "sub"))
    return simplify("div", simplify("sub", *sides), simplify("mul", step, 2.0))


def _chained(x: Node, position: int) -> Callable[[Node], Node]:
    """From the derivative of one argument to its part in that of the node. Masks stay masks."""
    if x.op == "broadcast":
        return lambda inner: inner
    if x.op == "select":
        return lambda inner: simplify("select", x.args[0], *(inner, ZERO)[:: 3 - 2 * position])
    if x.op == "times" and position:
        return lambda inner: core(simplify("times", x.args[0], inner))
    slope = _slope(x, position)
    return lambda inner: core(simplify("mul", slope, inner))


class Partials:
    """Which nodes have a derivative by some leaves, and the partials of the elementwise ones."""

    def __init__(self, output: Node, leaves: Container[Node]) -> None:
        self.order: list[Node] = []
        """The nodes that have a derivative, arguments first."""
        self.of: dict[Node, dict[Node, Node]] = {}
        """For each of those, its derivative by each of the nodes at which its formula ends."""
        for x in walk([output], lambda x: not x.varies):
            if x in leaves or (_is_differentiable(x) and any(arg in self.of for arg in x.args)):
                self.order.append(x)
                self.of[x] = self._fused(x) if is_elementwise(x) else {x: ONE}

    def _fused(self, x: Node) -> dict[Node, Node]:
        """A sum of several nodes ends the formula of a function of it, which it has in common."""
        adds = x.op in ("add", "sub", "neg", "select", "broadcast")
        total: dict[Node, Node] = {}
        for position, arg in enumerate(x.args):
            if arg in self.of:
                inner = self.of[arg] if adds or len(self.of[arg]) == 1 else {arg: ONE}
                chained = _chained(x, position)
                for end, partial in inner.items():
                    total[end] = core(simplify("add", total.get(end, ZERO), chained(partial)))
        return {end: partial for end, partial in total.items() if not partial.equals(0)}


def _is_differentiable(x: Node) -> bool:
    if is_elementwise(x):
        return x.dtype == FLOAT and x.spec.integer != "always"
    return x.op in ("linear", "dot", "call")
