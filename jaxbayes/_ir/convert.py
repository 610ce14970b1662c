"""Flatten a jaxpr into the graph.

Calls are inlined and every constant is copied, so nothing of the trace or of the user's arrays is
kept. Narrow floats widen to float64 on the way, and integers keep JAX's meaning.
"""

import string
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxbayes._ir import indexing, integers, shapes
from jaxbayes._ir.build import ONE, ZERO, broadcast, fold, nonzero, simplify
from jaxbayes._ir.node import BOOL, FLOAT, Node, const, node
from jaxbayes._ir.opaque import Opaque, is_native, is_signed
from jaxbayes._ir.ops import ELEMENTWISE, REDUCTIONS
from jaxbayes._ir.scatter import scatter
from jaxbayes._jax.loops import CALLS
from jaxbayes._jax.tracing import make_jaxpr

_GRAPH_OP = core.Primitive("jaxbayes")
"""Carries an operation or a leaf of the graph through a trace."""
_GRAPH_OP.def_abstract_eval(lambda *_, op, name, shape, dtype: jax.core.ShapedArray(shape, dtype))
_GRAPH_OP.def_impl(
    lambda *args, op, **_: jax.numpy.asarray(ELEMENTWISE[op].numpy(*map(np.asarray, args)))
)

_PRODUCTS = {"reduce_prod", "cumprod", "dot_general"}
_INDEXED = {"gather", "dynamic_slice"}
_SHAPING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "stack"}
"""What JAX does to indices between wrapping and using them."""
_UNCHANGED = {"stop_gradient", "copy", "device_put", "name", "optimization_barrier", "real"}
_KNOWN: dict[tuple[str, int], Callable[..., Node]] = {
    ("xlogy", 2): lambda x, y: simplify("times", x, simplify("log", y)),
    ("xlog1py", 2): lambda x, y: simplify("times", x, simplify("log1p", y)),
    ("logaddexp", 2): lambda a, b: simplify("logaddexp", a, b),
    ("hypot", 2): lambda a, b: _hypot(a, b),
    ("ndtr", 1): lambda z: simplify("ndtr", z),
    ("log_ndtr", 1): lambda z: simplify("log_ndtr", z),
}
"""JAX's own functions that the graph has an operation for, by name and number of arguments."""


def apply(op: str, *args: Any) -> jax.Array:
    """Use one of the graph's elementwise operations inside a function that is being traced."""
    shape = np.broadcast_shapes(*map(np.shape, args))
    return _GRAPH_OP.bind(*args, op=op, name=None, shape=shape, dtype=ELEMENTWISE[op].dtype)


def latent(anchor: jax.Array, name: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """A new varying leaf inside a function that is being traced. `anchor` is any traced value."""
    return _GRAPH_OP.bind(anchor, op="latent", name=name, shape=shape, dtype=np.dtype(dtype))


def convert(closed: Any, args: Sequence[Node]) -> list[Node]:
    """The outputs of a jaxpr as functions of these nodes."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, args))
    values.update(zip(jaxpr.constvars, map(_constant, getattr(closed, "consts", ()))))

    def read(var: Any) -> Node:
        return _constant(var.val) if isinstance(var, core.Literal) else values[var]

    needed, live = {var for var in jaxpr.outvars if isinstance(var, core.Var)}, []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            live.append(equation)
            needed.update(var for var in equation.invars if isinstance(var, core.Var))
    for equation in reversed(live):
        results = _equation(equation, [read(var) for var in equation.invars])
        values.update(zip(equation.outvars, [results] if isinstance(results, Node) else results))
    return [read(var) for var in jaxpr.outvars]


def _constant(value: Any) -> Node:
    return integers.as_number(const(value))


def _equation(equation: Any, args: list[Node]) -> Node | Sequence[Node]:
    name, params = equation.primitive.name, equation.params
    if name == "jaxbayes":
        if params["op"] == "latent":
            return node("latent", (), (params["name"],), params["shape"])
        return simplify(
            params["op"], *(args if params["op"] in ("and", "or") else map(_number, args))
        )
    inputs, outputs = ([var.aval for var in part] for part in (equation.invars, equation.outvars))
    if all(is_native(aval.dtype) for aval in (*inputs, *outputs)):
        if name in CALLS:
            return _call(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], args)
        if name in _UNCHANGED or not outputs:
            return args
        if (made := _native(name, args, params, inputs, outputs[0])) is not None:
            return made
    if equation.primitive.is_high(*inputs, **params):
        return convert(_expanded(equation, inputs), args)
    opaque = Opaque(equation)
    args = [integers.exact(x) if is_signed(a.dtype) else x for x, a in zip(args, inputs)]
    call = node("opaque", tuple(args) or (ZERO,), (opaque,))
    results = (
        integers.as_number(node("result", (call,), (i,), aval.shape, dtype))
        for i, (aval, dtype) in enumerate(zip(outputs, opaque.results))
    )
    return [
        integers.wrapped(x, aval.dtype) if is_signed(aval.dtype) and not opaque.has_limit else x
        for x, aval in zip(results, outputs)
    ]


def _expanded(equation: Any, inputs: list[Any]) -> Any:
    """The plain jaxpr of a higher-level primitive, such as JAX 0.12 has for ``searchsorted``."""

    def lowered(*args: Any) -> Any:
        results = equation.primitive.to_lojax(*args, **equation.params)
        return results if equation.primitive.multiple_results else [results]

    return make_jaxpr(lowered, inputs)


def _native(name: str, args: list[Node], params: dict[str, Any], inputs: Any, out: Any) -> Any:
    """An equation in the graph's own operations, or None if it has none for it."""
    if name == "convert_element_type":
        return _converted(args[0], inputs[0].dtype, out.dtype)
    if name in ("scatter", "scatter-add"):
        made = scatter(args, params, add=name != "scatter")
        return integers.wrapped(made, out.dtype) if made and is_signed(out.dtype) else made
    if name == "dot_general" and is_signed(out.dtype):
        return _integer_movement(name, args, params, out)
    if args and is_signed(inputs[-1].dtype) and name not in (*_INDEXED, "dot_general", "pow"):
        return _integer_equation(name, args, params, out)
    if name in _INDEXED and integers.is_wide(args[0]):
        args = [integers.as_int64(args[0]), *args[1:]]
    made = _logic(name, args, simplify) or _arithmetic(name, args, params, out)
    made = made or _movement(name, args, params, out)
    return integers.as_number(made) if isinstance(made, Node) else made


def _converted(x: Node, old: Any, new: Any) -> Node:
    if new == BOOL:
        return x if x.dtype == BOOL else nonzero(x)
    if not is_signed(new) or old == BOOL:
        return _number(x)
    if not is_signed(old):
        return integers.from_float(x, new)
    narrow = integers.wrapped(x, new) if new.itemsize < old.itemsize else x
    if (written := indexing.as_written(x)) is not x:
        indexing.note_written(narrow, written)
    return narrow


def _integer_equation(name: str, args: list[Node], params: dict[str, Any], out: Any) -> Any:
    """An equation whose last operand is a signed integer."""
    if made := _logic(name, args, integers.compare):
        return made
    if name == "select_n":
        made = _selected(args, integers.choose)
        if args[0].dtype == BOOL:
            indexing.note_if_wrapping(made, args[0], args[2], args[1])
        return made
    if name in ("max", "min", "clamp"):
        if name == "clamp":
            name, args = "min", [integers.extreme("max", args[1], args[0]), args[2]]
        return integers.extreme(name, *args)
    if name == "sign":
        return simplify(name, *args)
    if name in ("add", "add_any", "sub", "mul", "neg", "square"):
        made = integers.arithmetic(name.removesuffix("_any"), *args)
    elif name in ("div", "rem"):
        made = integers.divide(name, *args)
    elif name == "abs":
        made = integers.extreme(name, *args)
    elif name == "integer_pow":
        made = integers.power(args[0], params["y"], integers.arithmetic)
    else:
        return _integer_movement(name, args, params, out)
    return integers.wrapped(made, out.dtype)


def _integer_movement(name: str, args: list[Node], params: dict[str, Any], out: Any) -> Any:
    varies = any(arg.varies for arg in args)
    sums = name in (*_PRODUCTS, "reduce_sum", "cumsum")
    operands = args
    if integers.needs_int64(args) or (name in _PRODUCTS and not varies):
        if varies and (sums or name in REDUCTIONS):
            return None
        operands = [integers.as_int64(arg) for arg in args]
    made = _movement(name, operands, params, out)
    if not isinstance(made, Node):
        return made and [integers.as_number(part) for part in made]
    made = integers.as_number(made)
    written = [indexing.as_written(arg) for arg in args]
    if name in _SHAPING and written != args:
        indexing.note_written(made, _movement(name, written, params, out))
    return integers.wrapped(made, out.dtype) if sums else made


def _call(closed: Any, args: list[Node]) -> Node | Sequence[Node]:
    source = getattr(closed, "jaxpr", closed).debug_info.func_src_info or ""
    key = (source.split(" ")[0].strip("_"), len(args))
    if key in _KNOWN and "/jax/_src/" in source.replace("\\", "/"):
        return _KNOWN[key](*map(_number, args))
    return convert(closed, args)


def _hypot(a: Node, b: Node) -> Node:
    """Newer JAX rescales at thresholds, which would pass for rare branches of a user's function."""
    a, b = simplify("abs", a), simplify("abs", b)
    larger, zero, one, inf = simplify("max", a, b), const(0.0), const(1.0), const(np.inf)
    unit = simplify("select", simplify("eq", larger, zero), one, larger)
    ratio = simplify("div", simplify("min", a, b), unit)
    root = simplify("sqrt", simplify("add", one, simplify("mul", ratio, ratio)))
    infinite = simplify("or", simplify("eq", a, inf), simplify("eq", b, inf))
    return simplify("select", infinite, inf, simplify("mul", larger, root))


def _number(x: Node) -> Node:
    return simplify("number", x) if x.dtype == BOOL else x


def _logic(name: str, args: list[Node], compare: Callable[..., Node]) -> Node | None:
    if name in ("lt", "le", "gt", "ge", "eq", "ne"):
        a, b = map(_number, args[::-1] if name[0] == "g" else args)
        if name == "ne":
            return simplify("not", compare("eq", a, b))
        return compare(name.replace("g", "l"), a, b)
    if not args or args[0].dtype != BOOL:
        return None
    if name == "xor":
        return simplify("select", args[0], simplify("not", args[1]), args[1])
    op = {"and": "and", "or": "or", "not": "not", "max": "or", "min": "and"}.get(name)
    return simplify(op, *args) if op else None


def _selected(args: list[Node], choose: Callable[..., Node]) -> Node:
    which, *cases, result = args
    if which.dtype == BOOL and cases:
        return choose(which, result, cases[0])
    for i, case in enumerate(cases):
        result = choose(simplify("eq", which, float(i)), case, result)
    return result


def _arithmetic(name: str, args: list[Node], params: dict[str, Any], out: Any) -> Node | None:
    if name == "select_n":
        return _selected(args, partial(simplify, "select"))
    if not args or args[0].dtype != FLOAT:
        return None
    a, b = args[0], args[-1]
    if name == "round" and params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return simplify("rint", a)
    if name == "integer_pow":
        size = integers.power(a, abs(params["y"]), simplify)
        return simplify("div", ONE, size) if params["y"] < 0 else size
    if name in ELEMENTWISE:
        return simplify(name, *args)
    composites: dict[str, Callable[[], Node]] = {
        "rsqrt": lambda: simplify("div", ONE, simplify("sqrt", a)),
        "exp2": lambda: simplify("pow", 2.0, a),
        "add_any": lambda: simplify("add", a, b),
        "clamp": lambda: simplify("min", simplify("max", args[1], a), b),
    }
    return composites[name]() if name in composites else None


def _movement(name: str, args: list[Node], params: dict[str, Any], out: Any) -> Any:
    if name == "iota":
        axis = params["dimension"]
        steps = np.arange(out.shape[axis]).reshape(-1, *[1] * (out.ndim - axis - 1))
        return broadcast(const(steps), out.shape)
    if not args:
        return None
    x = args[0]
    if name == "broadcast_in_dim":
        lengths = dict(zip(params["broadcast_dimensions"], x.shape))
        first = min(lengths, default=out.ndim)
        x = shapes.reshape(x, tuple(lengths.get(i, 1) for i in range(first, out.ndim)))
        return broadcast(x, out.shape)
    if name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
        return shapes.reshape(x, out.shape)
    if name == "tile":
        x = shapes.reshape(x, tuple(n for length in x.shape for n in (1, length)))
        copies = tuple(n for pair in zip(params["reps"], args[0].shape) for n in pair)
        return shapes.reshape(broadcast(x, copies), out.shape)
    if name == "slice":
        strides = params["strides"] or [1] * x.ndim
        for axis, ends in enumerate(zip(params["start_indices"], params["limit_indices"], strides)):
            x = shapes.cut(x, axis, *map(int, ends))
        return x
    if name == "rev":
        for axis in params["dimensions"]:
            x = shapes.cut(x, axis, None, None, -1)
        return x
    if name == "split":
        ends = np.cumsum([0, *params["sizes"]]).tolist()
        return [shapes.cut(x, params["axis"], i, j) for i, j in pairwise(ends)]
    if name == "unstack":
        return [shapes.index(x, params["axis"], i) for i in range(x.shape[params["axis"]])]
    if name == "pad" and all(min(p) >= 0 and not p[2] for p in params["padding_config"]):
        for axis, (*sides, _) in enumerate(params["padding_config"]):
            pads = [broadcast(args[1], (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in sides]
            x = shapes.concatenate([pads[0], x, pads[1]], axis)
        return x
    if name in REDUCTIONS and (x.dtype == BOOL) == (name in ("reduce_and", "reduce_or")):
        return shapes.reduction(name, x, params["axes"])
    if name in ("cumsum", "cumprod") and not params["reverse"]:
        return shapes.accumulate(name, x, params["axis"])
    if name in ("argmax", "argmin"):
        return fold(name, (x,), tuple(params["axes"]), out.shape, FLOAT)
    others: dict[str, Callable[[], Node | None]] = {
        "transpose": lambda: shapes.transpose(x, params["permutation"]),
        "concatenate": lambda: shapes.concatenate(args, params["dimension"]),
        "stack": lambda: shapes.stack(args, params["axis"]),
        "dot_general": lambda: _dot(x, args[1], params["dimension_numbers"], out.dtype),
        "dynamic_slice": lambda: indexing.dynamic_slice(x, args[1:], out.shape) if x.size else None,
        "gather": lambda: indexing.gather(x, args[1], params, out.shape) if x.size else None,
    }
    return others[name]() if name in others else None


def _dot(a: Node, b: Node, dimensions: Any, dtype: Any) -> Node:
    """A product of booleans says whether any pair is true."""
    (left_sum, right_sum), (left_batch, right_batch) = dimensions
    left = list(string.ascii_lowercase[: a.ndim])
    right = list(string.ascii_lowercase[a.ndim : a.ndim + b.ndim])
    for i, j in zip((*left_sum, *left_batch), (*right_sum, *right_batch)):
        right[j] = left[i]
    result = [left[i] for i in left_batch]
    result += [c for c in left if c not in right] + [c for c in right if c not in left]
    formula = f"{''.join(left)},{''.join(right)}->{''.join(result)}"
    product = shapes.dot(formula, _number(a), _number(b))
    return nonzero(product) if dtype == BOOL else product
