"""Compile a function with XLA. All that the package compiles goes through here.

This is the one place that works around the faults of jaxlib 0.10.2 on a CPU, the newest release for
Python 3.11. Each workaround applies to the compiled function alone, and changes no global setting.

- A dot followed by a sum is fused wrongly (jax-ml/jax#39103), so that fusion is off.
- The vector form of atan is wrong (jax-ml/jax#39352), so the C library's atan2 is called.
- A batch of LAPACK calls, or an FFT, holds one of XLA's threads while it waits for the others.
  Enough of them at once, even within one function, wait for ever. So each stays on its own thread.
"""

import math
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax
import jaxlib.version
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jax.extend import core

from jaxbayes._jax.callbacks import float64_callbacks

COMPILING = threading.RLock()
"""Held while using a cache of executables, so that threads compile each one only once."""

_FAULTY = tuple(map(int, jaxlib.version.__version__.split(".")[:2])) < (0, 12)
"""jaxlib 0.12.2 has none of these faults. The releases between are not tested, so not trusted."""
_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_multi_thread_eigen": False}
_SOLVER_OPTIONS = {"xla_cpu_use_fusion_emitters": False}
"""An adaptive solver has many small steps, which the older emitters compile a third sooner."""
_UNSHARED_WORK = 200_000 // 40
"""jaxlib keeps a batch on one thread if it is one matrix, or under 200,000 operations. Its count
for a matrix is well under 40 times the size of the largest operand times the longest side."""


def default_device() -> Any:
    device = jax.default_device.value or jax.local_devices()[0]
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


def compile_function(
    function: Callable[..., Any],
    *arguments: Any,
    device: Any,
    cpu_options: Mapping[str, Any] | None = None,
    has_solver: bool = False,
    **jit_options: Any,
) -> Any:
    """An executable, in float64, for arguments of these shapes on devices of one kind."""
    on_host = device.platform == "cpu"
    options = dict(cpu_options or {}) if on_host else {}
    with jax.enable_x64(True), jax.disable_jit(False):
        traced = jax.jit(function, **jit_options).trace(*arguments)
        parameters = None
        if on_host and _FAULTY:
            parameters = mlir.LoweringParameters(override_lowering_rules=_lowering_rules())
            options |= _OPTIONS | (_SOLVER_OPTIONS if has_solver else {})
        with float64_callbacks():
            lowered = traced.lower(_private_parameters=parameters)
        return lowered.compile(options)


@cache
def _lowering_rules() -> Any:
    on_cpu = mlir._platform_specific_lowerings["cpu"]  # noqa: SLF001
    lapack = (x for x in vars(linalg).values() if isinstance(x, core.Primitive) and x in on_cpu)
    return (
        *(
            (primitive, partial(_in_pieces, primitive, on_cpu[primitive].rule))
            for primitive in lapack
        ),
        (lax.atan_p, mlir.lower_fun(_atan, multiple_results=False)),
        (lax.atan2_p, _lower_atan2),
    )


def _in_pieces(primitive: Any, rule: Any, context: Any, *operands: Any, **params: Any) -> Any:
    """Lower a batch of matrices as a loop over pieces that are too small to be shared out."""
    shapes = [aval.shape for aval in context.avals_in]
    batch = max(shapes, key=len)[:-2]
    sides = [shape[len(batch) :] for shape in shapes]
    work = max(map(math.prod, sides)) * max(max(side, default=1) for side in sides)
    count, piece = math.prod(batch), max(1, _UNSHARED_WORK // max(work, 1))
    if count <= piece:
        return rule(context, *operands, **params)

    def looped(*arrays: Any) -> Any:
        flat = [x.reshape(count, *side) for x, side in zip(arrays, sides)]
        results = lax.map(
            lambda matrices: primitive.bind(*matrices, **params), flat, batch_size=piece
        )
        return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)

    return mlir.lower_fun(looped, primitive.multiple_results)(context, *operands)


def _atan(x: Any) -> Any:
    return lax.atan2(x, lax.full_like(x, 1))


def _lower_atan2(context: Any, *operands: Any) -> Any:
    """XLA takes atan2(y, 1) for atan. Both sides are scaled exactly, so that it cannot see a 1."""

    def scaled(y: Any, x: Any) -> Any:
        y, x = jax.numpy.broadcast_arrays(y, x)
        scale = lax.select(lax.abs(y) < 1, lax.full_like(y, 2), lax.full_like(y, 0.5))
        return y * scale, x * scale

    both = context.replace(avals_out=[*context.avals_out] * 2)
    sides = mlir.lower_fun(scaled)(both, *operands)
    rule = mlir._lowerings[lax.atan2_p].rule  # noqa: SLF001
    return rule(context.replace(avals_in=both.avals_out), *sides)
