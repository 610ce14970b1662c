"""JAX primitives that the graph has no operation for, such as a scan or a Cholesky factor.

One is kept intact, compared by its content, and mapped over the batch axes by JAX itself.
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxbayes._core.density import PYTHON_COST
from jaxbayes._ir.arrays import batch_shape
from jaxbayes._ir.node import BOOL, FLOAT, INT
from jaxbayes._jax import loops, overflow
from jaxbayes._jax.compiler import COMPILING, compile_function, default_device
from jaxbayes._jax.content import Content
from jaxbayes._jax.lookups import INDEXING, lookups
from jaxbayes._jax.numpy_function import is_numpy_call

_WHILE_STEPS = 30
"""A guess at the steps of a while loop. Like every cost, it only sizes tiles."""
_FUSED_NS = 0.2
"""The cost of an element within a loop, where XLA fuses the arithmetic across the points."""
_PIECES, _SOLVER_PIECES = (64, 511), (1, 64)
"""The points in a piece, and the most that are taken in such pieces to spare a compilation. For one
point, a solver compiles in half the time."""
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
"""So few points take far less time than their compilation, of which this saves a third."""
_MATRIX_PRIMITIVES = ("cholesky", "triangular_solve", "lu", "eigh", "svd", "qr")


def is_signed(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "i"


def _graph_dtype(dtype: Any) -> Any:
    """Floats and signed integers widen. Types that the graph lacks pass between primitives."""
    return (
        INT if is_signed(dtype) else FLOAT if jax.dtypes.issubdtype(dtype, np.floating) else dtype
    )


@cache
def is_native(dtype: Any) -> bool:
    return _graph_dtype(dtype) in (FLOAT, INT, BOOL)


class Opaque:
    """One equation of a jaxpr, as a function of graph values. If `saturating`, no integer wraps."""

    def __init__(self, equation: Any, saturating: bool = False) -> None:
        self.equation, self.name = equation, equation.primitive.name
        self.has_limit = loops.has_limit(equation)
        self.results = [_graph_dtype(var.aval.dtype) for var in equation.outvars]
        if self.has_limit:  # its integers must be able to be NaN
            self.results = [FLOAT if dtype == INT else dtype for dtype in self.results]
        self._apply = overflow.saturating if saturating else loops.as_jax_does
        self.calls_numpy = is_numpy_call(equation)
        self.cost = PYTHON_COST if self.calls_numpy else _cost(equation)
        content = Content(equation)
        self.key, self.primitives = content.digest + "s" * saturating, content.primitives
        self.indexes = any(primitive.name.startswith(INDEXING) for primitive in self.primitives)
        self.lookups = lookups(equation) if self.indexes else set()

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Opaque):
            return False
        return self.key == other.key and self.primitives == other.primitives

    def __repr__(self) -> str:
        return f"{self.name}:{self.key}"

    def _single(self, *values: Any) -> list[Any]:
        operands = [_cast(v, var.aval.dtype) for v, var in zip(values, self.equation.invars)]
        results, unfinished = loops.bind(self.equation, operands, self._apply)
        results = list(map(_cast, results, self.results))
        for flag in unfinished:
            results = [loops.nan_where(flag, result) for result in results]
        return results

    def traced(self, *values: Any) -> list[Any]:
        """The results, inside a JAX trace."""
        batch = batch_shape(values)
        count = batch[0] * batch[1]
        axes = [None if v.shape[-2:] == (1, 1) else -1 for v in values]
        flat = [
            v[..., 0, 0]
            if axis is None
            else jax.numpy.broadcast_to(v, v.shape[:-2] + batch).reshape(*v.shape[:-2], count)
            for v, axis in zip(values, axes)
        ]
        if batch == (1, 1):
            return [r[..., None, None] for r in self._single(*flat)]
        results = jax.vmap(self._single, in_axes=tuple(axes), out_axes=-1)(*flat)
        return [r.reshape(r.shape[:-1] + batch) for r in results]

    def eager(self, *values: Any) -> list[Any]:
        """The results for NumPy values. Points are padded to 64, 512, ..., so few compile."""
        points = batch_shape(values)[1]
        piece, most = _SOLVER_PIECES if self.has_limit else _PIECES
        if piece < points <= most and all(map(is_native, self.results)):
            each = (self.eager(*_cut(values, i, piece)) for i in range(0, points, piece))
            return [np.concatenate(parts, axis=-1)[..., :points] for parts in zip(*each)]
        padded = _cut(values, 0, 8 ** max(2, -(-(points - 1).bit_length() // 3)))
        specs = tuple((v.shape, v.dtype) for v in padded)
        with COMPILING:
            executable = _compiled(self, specs, default_device())
        with jax.enable_x64(True), jax.disable_jit(False):
            results = executable(*padded)
        # NumPy has no type for a random key.
        return [
            (np.asarray(r) if isinstance(r.dtype, np.dtype) else r)[..., :points] for r in results
        ]


def _cut(values: Sequence[Any], start: int, size: int) -> list[Any]:
    """So many points of each value that has several, with the last repeated if need be."""
    index = np.arange(start, start + size)
    return [v if v.shape[-1] == 1 else v.take(index, axis=-1, mode="clip") for v in values]


def _cast(value: Any, dtype: Any) -> Any:
    return value if value.dtype == dtype else value.astype(dtype)


@lru_cache(maxsize=512)
def _compiled(opaque: Opaque, specs: tuple[Any, ...], device: Any) -> Any:
    structs = (jax.ShapeDtypeStruct(*spec) for spec in specs)
    is_one_point = all(shape[-2:] == (1, 1) for shape, _ in specs)
    return compile_function(
        partial(Opaque.traced, opaque),
        *structs,
        device=device,
        cpu_options=_UNOPTIMISED if opaque.has_limit and is_one_point else None,
        has_solver=opaque.has_limit,
    )


def _cost(equation: Any, element_ns: float = 1.0) -> float:
    """Roughly the nanoseconds that an equation takes, counting the steps of its loops."""
    name, bodies = equation.primitive.name, core.jaxprs_in_params(equation.params)
    inner = sum(_cost(e, _FUSED_NS) for jaxpr in bodies for e in jaxpr.eqns)
    steps = equation.params.get("length", _WHILE_STEPS if name == "while" else 1)
    size = float(max((np.prod(getattr(v.aval, "shape", ())) for v in equation.invars), default=1))
    if name in _MATRIX_PRIMITIVES:
        element_ns = 10 + size**0.5 / 10  # the work is cubic in the side
    return inner * steps + size * element_ns
