"""Random JAX programs over every primitive, type and identity that the graph takes.

A program is a list of steps. Each takes earlier values of given kinds and makes a new one, which is
a scalar or has one element for each row. The kinds are f (float), i (integer) and b (boolean), and
a capital asks for a value with rows. Steps are dealt from a shuffled deck, so all come round.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.special as jsp
import numpy as np
from jax import lax

from jaxbayes._ir.build import IDENTITIES
from jaxbayes._ir.convert import apply

FLOATS = [0.0, 0.0, 1.0, 1.0, -1.0, 2.0, -2.5, 0.5, 0.25, 0.75, 3.0, 7.0, 49.0, -30.0]
AWKWARD = [np.nan, np.inf, -np.inf]
INTEGERS = [0, 0, 1, 1, 2, 3, 5, -1, -2, -7, 49, 127, 300]
LARGE = [2**31 - 1, -(2**31), 3_037_000_501, 2**40 + 1, -(2**45) - 3]
WIDE = [2**53 + 1, 2**63 - 1, -(2**63), 1_500_000_000_000_000_001, 4, -3]
POINTS = 8

REFERENCE = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "neg": jnp.negative,
    "pow": jnp.power,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "logistic": jax.nn.sigmoid,
    "times": lambda w, x: jnp.where(w == 0, 0.0, w * x),
    "softplus": jax.nn.softplus,
    "softplus_tail": lambda z: jnp.log1p(jnp.exp(-abs(z))),
    "log1mexp": lambda z: jnp.where(z > -1, jnp.log(-jnp.expm1(z)), jnp.log1p(-jnp.exp(z))),
    "log_rising": lambda a, k: jsp.gammaln(a + k) - jsp.gammaln(a),
    "betaln": lambda a, b: jsp.gammaln(a) + jsp.gammaln(b) - jsp.gammaln(a + b),
    "between": lambda x, *_: x,
    "probability": lambda p: p,
    "is_defined": lambda x: x == x,
    "is_integer": lambda x: jnp.floor(x) == x,
}


def by_jax(name, *args):
    """One of the graph's operations in JAX's own terms."""
    function = REFERENCE.get(name) or getattr(jnp, name, None) or getattr(jsp, name)
    return lax.optimization_barrier(function(*args))  # or XLA applies identities of its own


class Step(NamedTuple):
    kinds: str
    function: object
    exact: bool = False
    """Whether its result is free of rounding, so that a tie after it is still a tie."""
    own: bool = False
    """Whether the function first takes `by_jax` or the graph's `apply`."""


def positive(x):
    return jnp.exp(jnp.tanh(x))


def finite(x):
    return jnp.nan_to_num(x, posinf=9.0, neginf=-9.0)


def cast(x, dtype):
    """XLA does not define what NaN becomes as an integer."""
    undefined = x.dtype.kind == "f" and np.dtype(dtype).kind == "i"
    return (jnp.where(x == x, x, 0.0) if undefined else x).astype(dtype)


def table(x):
    return x.reshape(-1, 3)


def rows_like(x, y):
    return jnp.resize(y, x.shape)


def pairs(function):
    """lax wants operands of one shape and type."""

    def call(*args):
        dtype = jnp.result_type(*args)
        return function(*(x.astype(dtype) for x in jnp.broadcast_arrays(*args)))

    return call


def bounded(op, z, low):
    high = low + 3
    x = op("between", low + (high - low) * jax.nn.sigmoid(z), low, high, z)
    return (x - low) * (high - x) + (x + -low) * x


def normal_cdf(z):
    w = z * (0.5 * np.sqrt(2))
    tails = jnp.where(w > 0, 2 - lax.erfc(abs(w)), lax.erfc(abs(w)))
    return 0.5 * jnp.where(abs(w) < 0.5 * np.sqrt(2), 1 + lax.erf(w), tails)


STEPS = {}
FUNCTIONS = (
    "exp expm1 log log1p sqrt rsqrt cbrt exp2 sin cos tan asin acos atan sinh cosh tanh asinh "
    "acosh atanh erf erfc erf_inv lgamma digamma logistic bessel_i0e bessel_i1e"
)
BINARY = "add sub mul div rem max min lt le gt ge eq ne"
for name in FUNCTIONS.split():
    STEPS[name] = Step("f", getattr(lax, name))
STEPS["every function of a parameter"] = Step(
    "p", lambda x: sum(getattr(lax, f)(positive(x) / 3 + (f == "acosh")) for f in FUNCTIONS.split())
)
for name in ("floor", "ceil", "round", "is_finite", "stop_gradient"):
    STEPS[name] = Step("f", getattr(lax, name), True)
for name in ("atan2", "pow", "nextafter"):
    STEPS[name] = Step("ff", pairs(getattr(lax, name)))
for name in ("softplus", "softplus_tail", "log1mexp", "is_integer"):
    STEPS[name] = Step("f", lambda op, x, name=name: op(name, x), own=True)
for name in ("log_rising", "betaln"):
    STEPS[name] = Step("ff", lambda op, *x, name=name: op(name, *map(positive, x)), own=True)
for kind in "fi":
    for name in ("neg", "abs", "sign", "square"):
        STEPS[f"{name} {kind}"] = Step(kind, getattr(lax, name), name != "square")
    for name in BINARY.split():
        exact = name in ("max", "min")
        STEPS[f"{name} {kind}"] = Step(2 * kind, pairs(getattr(lax, name)), exact)
    STEPS[f"clamp {kind}"] = Step(3 * kind, pairs(lax.clamp), True)
    STEPS[f"cube {kind}"] = Step(kind, lambda x: x**3 + x**0)
    STEPS[f"floor division {kind}"] = Step(2 * kind, lambda a, b: a // b)
    STEPS[f"remainder {kind}"] = Step(2 * kind, lambda a, b: a % b)
    for name, function in {
        "sum": jnp.sum,
        "row sum": lambda x: table(x).sum(1).repeat(3),
        "product": lambda x: x[:18].prod(),
        "cumsum": lambda x: rows_like(x, jnp.cumsum(x[:18])),
        "cumprod": lambda x: rows_like(x, jnp.cumprod(x[:18])),
        "short cumsum": lambda x: jnp.cumsum(table(x), 1).ravel(),
        "short cumprod": lambda x: jnp.cumprod(table(x), 1).ravel(),
        "reversed cumsum": lambda x: lax.cumsum(table(x), 1, reverse=True).ravel(),
        "empty": lambda x: x[:0].sum() + x[:0].prod() + jnp.concatenate([x[:0], x]),
        "empty product": lambda x: x[:0] @ x[:0] + (table(x)[:, :0] @ x[:0]).sum(),
    }.items():
        STEPS[f"{name} {kind}"] = Step(kind.upper(), function)
    STEPS[f"scatter {kind}"] = Step(kind.upper() + "I", lambda x, at: x.at[at].add(x))
for kind in "fib":
    K = kind.upper()
    for name, function in {
        "highest": jnp.max,
        "lowest": jnp.min,
        "argmax": jnp.argmax,
        "argmin": lambda x: table(x).argmin(1).repeat(3),
        "row extreme": lambda x: table(x).max(1).repeat(3),
        "transpose": lambda x: table(x).T.ravel(),
        "slices": lambda x: jnp.concatenate([x[1::2], x[::-2]]),
        "split": lambda x: jnp.stack(jnp.split(x, 3)[::-1], 1).ravel(),
        "unstack": lambda x: jnp.concatenate(jnp.unstack(table(x), axis=1)),
        "element": lambda x: table(x).T[1, -1],
        "pad": lambda x: lax.pad(x[3:], x[0], [(1, 2, 0)]),
        "spaced pad": lambda x: lax.pad(x, x[0], [(-1, 0, 1)])[: len(x)],
        "sort": jnp.sort,
        "copy": lambda x: jax.checkpoint(jnp.copy)(x),
    }.items():
        STEPS[f"{name} {kind}"] = Step(K, function, True)
    chosen = {"f": -np.inf, "i": 7, "b": False}[kind]
    for name, function in {
        "index": lambda x, at: x[at],
        "short index": lambda x, at: x[:3][at],
        "take": lambda x, at: jnp.take(x, at.astype(np.int32)),
        "clipped": lambda x, at: jnp.take(x, at, mode="clip"),
        "filled": lambda x, at, fill=chosen: x.at[at].get(mode="fill", fill_value=fill),
        "two indices": lambda x, at: table(x)[at, at // 2],
        "integer rows": lambda x, at: table(x)[at][..., 1],
        "along": lambda x, at: jnp.take_along_axis(table(x), table(rows_like(x, at)), 1).ravel(),
        "roll": lambda x, at: jnp.roll(x, at.ravel()[0]),
        "window": lambda x, at: rows_like(x, lax.dynamic_slice(x, [at.ravel()[0]], [4])),
    }.items():
        STEPS[f"{name} {kind}"] = Step(K + "i", function, True)
    STEPS[f"where {kind}"] = Step("b" + 2 * kind, jnp.where, True)
    STEPS[f"dot {kind}"] = Step(2 * K, lambda a, b: a[:18] @ b[:18])
    STEPS[f"short matmul {kind}"] = Step(2 * K, lambda a, b: (table(a) @ b[:3]).repeat(3))
    STEPS[f"matmul {kind}"] = Step(
        2 * K, lambda a, b: rows_like(a, a[:18] @ jnp.tri(18, dtype=bool))
    )
    for dtype in (bool, np.int8, np.int16, np.int32, np.int64, float):
        STEPS[f"{kind} as {dtype.__name__}"] = Step(kind, partial(cast, dtype=dtype), True)
for kind in "ib":
    for name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        STEPS[f"{name} {kind}"] = Step(2 * kind, pairs(getattr(lax, name)))
    STEPS[f"not {kind}"] = Step(kind, lax.bitwise_not)
STEPS |= {
    "all": Step("B", lambda x: x[:18].all() | x[:0].any()),
    "any": Step("B", lambda x: x[:18].any() & table(x).all(1).repeat(3)),
    "boolean order": Step("bb", lambda a, b: (a < b) | (jnp.maximum(a, b) == jnp.minimum(a, b))),
    "cases": Step("ifff", lambda k, *x: lax.select_n(*jnp.broadcast_arrays(k % 3, *x)), True),
    "shifts": Step("ii", pairs(lambda a, k: (a << (k & 63)) + (a >> 1))),
    "unsigned": Step("i", lambda x: (x.astype(np.uint32) * np.uint32(2654435761)).astype(int)),
    "hash": Step("ii", lambda a, b: (a.astype(int) * 6364136223846793005 + b) % 1001),
    "integer power": Step("fi", lambda x, k: x ** (k % 4)),
    "weights of zero": Step(
        "kDp", lambda k, x, a: jsp.xlogy(k, abs(x)) + jsp.xlogy(k, jnp.tanh(x * a) ** 2)
    ),
    "sign of a quotient": Step("pD", lambda a, x: 1.0 * (positive(a) / finite(x) >= 0)),
    "reciprocal": Step("f", lambda x: x**-2),
    "rint": Step("f", jnp.rint, True),
    "xlogy": Step("ff", jsp.xlogy),
    "xlog1py": Step("ff", jsp.xlog1py),
    "logaddexp": Step("ff", jnp.logaddexp),
    "ndtr": Step("f", jsp.ndtr),
    "log_ndtr": Step("f", lambda x: jsp.log_ndtr(jnp.clip(x, -15, 4))),
    "igamma": Step("ff", lambda a, x: jsp.gammainc(positive(a), x)),
    "igammac": Step("ff", lambda a, x: jsp.gammaincc(positive(a), x)),
    "incomplete beta": Step("fff", lambda a, b, x: jsp.betainc(positive(a), positive(b), x)),
    "times": Step("ff", lambda op, w, x: op("times", w, x), own=True),
    "between": Step("pd", bounded, own=True),
    "probability": Step("pp", lambda op, a, b: op("probability", a * b + jnp.sin(a)), own=True),
    "settled by bounds": Step("p", lambda x: 1.0 * (jnp.tanh(jnp.log(x)) < 2)),
    "written ndtr": Step("p", normal_cdf),
    "gradient": Step("f", lambda x: jax.grad(lambda z: (z * jnp.sin(z)).sum())(x)),
    "searchsorted": Step("Ff", lambda x, at: jnp.searchsorted(jnp.sort(x), at)),
    "scan": Step("F", lambda x: lax.scan(lambda s, t: (s / 2 + t, s), 0.0, x)[1]),
    "cond": Step("Bff", lambda c, a, b: lax.cond(c[0], jnp.add, jnp.subtract, a, b)),
    "log of a choice": Step("bpp", lambda c, a, b: jnp.log(jnp.where(c, a, b * b))),
    "log of a flag": Step("p", lambda a: jnp.log((a > 0).astype(float))),
    "log of parts": Step("Fi", lambda x, at: jnp.log(jnp.concatenate([jnp.exp(x)[1:], x[:1]])[at])),
    "complement": Step("p", lambda a: jnp.log1p(-jax.nn.sigmoid(a)) * (1 - (1 - a))),
    "settled": Step("f", lambda a: (jnp.exp(a) > 0) & (jnp.sin(a) <= 1)),
    "power law": Step("Dp", lambda x, b: jnp.where(abs(x) ** b > 0, b, 3.0)),
    "regression": Step("DDpp", lambda x, y, a, b: ((y - a - b * x) / positive(a)) ** 2),
    "branches": Step(
        "DDpp", lambda x, y, a, b: (y - jnp.where(x > 5, jnp.sqrt(a) * x, b * x)) ** 2
    ),
    "unused square": Step("Dp", lambda x, a: jnp.where(x > 99, (x - a) ** 2 / jnp.log(a), x)),
    "change point": Step("DDpp", lambda t, y, at, a: (y - jnp.where(t < at, a, jnp.log(a))) ** 2),
    "distance": Step("Dp", lambda t, at: abs(t - at) + jnp.maximum(at - t, 0)),
    "integer division": Step(
        "Dp", lambda x, a: (49 * (finite(x) + jnp.floor(a)).astype(int)) // 49
    ),
    "wide sum": Step("wk", lambda ids, k: (ids + k - ids[0]) % 10),
    "wide product": Step("nk", lambda n, k: (n * n * k + k) % 1001 + (n * n == n)),
    "signs": Step("pp", lambda a, b: abs(b / jnp.exp(a)) + abs(b * jnp.exp(a)) + jnp.log(1 - b)),
    "signs compared": Step(
        "pD",
        lambda a, x: sum(
            compare(0.0, z) * 2**i
            for i, z in enumerate(
                [jnp.exp(a) * (x - a), (x + a) * jnp.exp(a), a / jnp.exp(finite(x))]
            )
            for compare in (lax.lt, lax.le)
        ),
    ),
    "log of a power": Step(
        "pp", lambda a, b: jnp.log((a * a) ** b) + jnp.log(3.0**b) + jnp.log(jnp.sqrt(b))
    ),
}


def _names(pattern):
    if isinstance(pattern, tuple):
        return list(dict.fromkeys(name for part in pattern[1:] for name in _names(part)))
    return [pattern] if isinstance(pattern, str) else []


def _instance(pattern, prepare, op, *args):
    """The left side of an identity."""
    if "pow" in str(pattern[1]):  # XLA makes log(a ** b) a product, which is NaN at 1 ** inf
        args = map(finite, args)
    if "expm1" in str(pattern[1]):  # further down, JAX's own value loses its digits to the 1
        args = [jnp.maximum(x, -9) for x in args]
    named = dict(zip(_names(pattern), map(prepare, args)))

    def build(part):
        if isinstance(part, tuple):
            return op(part[0], *map(build, part[1:]))
        return named[part] if isinstance(part, str) else jnp.asarray(part, float)

    return build(pattern)


for name, rules in IDENTITIES.items():
    for i, (operands, _) in enumerate(rules):
        pattern = (name, *operands)
        if not any(word in str(pattern) for word in ("between", "select", "number")):
            count = len(_names(pattern))
            for kind, prepare in ("f", jnp.asarray), ("p", positive):
                function = partial(_instance, pattern, prepare)
                STEPS[f"{pattern} {i} {kind}"] = Step(kind * count, function, own=True)

LENGTH = 36
"""The steps in a program."""
DECK = -(-len(STEPS) // LENGTH)
"""The programs that deal every step once."""


class Program:
    """A step may also ask for a real or integer parameter (p, k), or for data (d, n, w): floats,
    large integers or wide ones."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        deck = np.random.default_rng(seed // DECK).permutation(list(STEPS))
        self.names = [str(name) for name in deck[seed % DECK :: DECK]]
        self.rows = rows = 516 if "change point" in self.names else 24
        self._seed = seed
        self.data = [
            rng.choice(FLOATS, rows),
            rng.normal(size=rows),
            rng.choice(FLOATS + AWKWARD, rows),
            np.array(rng.choice(FLOATS)),
            rng.choice(INTEGERS, rows),
            rng.choice(INTEGERS + LARGE, rows),
            rng.random(rows) < 0.7,
        ]
        self._wide = rng.choice(WIDE, rows)
        """Data of this size are never traced, so they are constants."""
        self.points = np.where(
            rng.random((4, POINTS)) < 0.5,
            rng.choice(FLOATS, (4, POINTS)),
            rng.normal(size=(4, POINTS)),
        )
        self.points[3] = rng.choice(INTEGERS, POINTS)

    def run(self, point, data, op=apply, after=lambda step, value: value):
        """The value of each step. `after` may change it before later steps see it."""
        rng, k = np.random.default_rng(self._seed), point[3].astype(int)
        parameters = [point[0], point[1], point[2]]
        pool = [*parameters, *data, jnp.asarray(self._wide), k, k + data[4], k * data[5]]
        pool += [point[0] * data[0], point[1] + data[1], data[0] < point[2], point[1] > 0]
        leaves, values = len(pool), []
        varying, self.operands = {0, 1, 2, *range(11, leaves)}, []

        def pick(kind):
            if kind in "pdD":
                return int(rng.integers(3)) + (0 if kind == "p" else 3)
            if kind in "nwk":
                return {"n": 8, "w": 10, "k": 11}[kind]
            fits = [
                i
                for i, x in enumerate(pool)
                if x.dtype.kind == kind.lower() and (x.ndim or kind.islower())
            ]
            return int(rng.choice(fits))

        for name in self.names:
            step = STEPS[name]
            chosen = [pick(kind) for kind in step.kinds]
            operands = [pool[i] for i in chosen]
            if not varying.isdisjoint(chosen):
                varying.add(len(pool))
                # Sums and products of parameters are in float64, so only small ones are exact.
                operands = [
                    jnp.clip(x, -7, 7) if kind in "iI" else x
                    for kind, x in zip(step.kinds, operands)
                ]
            values.append(step.function(*[op] * step.own, *operands))
            pool.append(after(step, values[-1]))
            self.operands.append([self.names[i - leaves] if i >= leaves else i for i in chosen])
        return values
