"""Put a limit on loops whose length depends on the point, such as an adaptive ODE solver's.

A search tries absurd parameters, at which such a loop may never end, and a tile waits for its
slowest point. A loop that reaches the limit gives NaN. The model layer then counts that region
as one where the density cannot be computed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

MAX_STEPS = 2000
"""Far more than a solver takes between two outputs where it is at all suited to the problem."""
CALLS = {
    *("jit", "closed_call", "eval_jaxpr", "checkpoint", "remat2"),
    *("custom_jvp_call", "custom_vjp_call"),
}
"""The primitives that only run their jaxpr."""

Apply = Callable[..., list[Any]]
"""From an equation and the values of its operands to its results."""
Results = tuple[list[Any], list[Any]]
"""Values, and whether each loop whose integers or booleans they may rest on is unfinished."""


def has_limit(equation: Any) -> bool:
    """Whether it holds a while loop, but for one that counts to an end as ``fori_loop`` does."""
    inner = (e for jaxpr in core.jaxprs_in_params(equation.params) for e in jaxpr.eqns)
    return _is_limited(equation) or any(map(has_limit, inner))


def _is_limited(equation: Any) -> bool:
    if equation.primitive.name != "while":
        return False
    tests = equation.params["cond_jaxpr"].jaxpr.eqns
    return not (len(tests) == 1 and jnp.issubdtype(tests[0].invars[0].aval.dtype, jnp.integer))


def carried(loop: Any, body: Any) -> slice:
    """Which arguments of the body of a scan or a while loop are its carry."""
    pairs = zip(reversed(loop.invars), reversed(body.invars))
    end = len(body.invars) - sum(a.aval.ndim > b.aval.ndim for a, b in pairs)
    count = sum(a.aval.ndim == b.aval.ndim for a, b in zip(loop.outvars, body.outvars))
    return slice(end - count, end)


def as_jax_does(equation: Any, *args: Any) -> list[Any]:
    results = equation.primitive.bind(*args, **equation.params)
    return results if equation.primitive.multiple_results else [results]


def bind(equation: Any, args: Sequence[Any], apply: Apply = as_jax_does) -> Results:
    """Apply an equation inside a trace, with the limit on its loops. `apply` does the rest."""
    name, params = equation.primitive.name, equation.params
    if name.startswith("custom_") or apply is not as_jax_does or has_limit(equation):
        if name in CALLS:
            return _run(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], args, apply)
        if name == "while":
            return _while(equation, args, apply)
        if name == "scan":
            return _scan(equation, args, apply)
        if name == "cond":
            branches = [partial(_branch, branch, apply) for branch in params["branches"]]
            return lax.switch(args[0], branches, args[1:])
    return apply(equation, *args), []


def nan_where(unfinished: Any, x: Any) -> Any:
    return jnp.where(unfinished, jnp.nan, x) if _is_float(x) else x


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _run(closed: Any, args: Sequence[Any], apply: Apply) -> Results:
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *args)))
    used = {id(var) for var in chain(jaxpr.outvars, *(e.invars for e in jaxpr.eqns))}
    unfinished = []

    def read(variables: Any) -> list[Any]:
        return [var.val if isinstance(var, core.Literal) else values[var] for var in variables]

    for equation in jaxpr.eqns:
        results, flags = bind(equation, read(equation.invars), apply)
        values.update(zip(equation.outvars, results))
        if flags and not (
            equation.primitive.name == "while"  # whose floats are NaN already
            and all(_is_float(var.aval) for var in equation.outvars if id(var) in used)
        ):
            unfinished += flags
    return read(jaxpr.outvars), unfinished


def _branch(closed: Any, apply: Apply, args: Sequence[Any]) -> Results:
    results, flags = _run(closed, args, apply)
    return results, [jnp.array(flags, bool).any()]


def _scan(equation: Any, args: Sequence[Any], apply: Apply) -> Results:
    body = equation.params["jaxpr"]
    options = {key: equation.params[key] for key in ("length", "reverse", "unroll")}
    carry = carried(equation, getattr(body, "jaxpr", body))

    def step(state: list[Any], row: list[Any]) -> Any:
        results, flags = _run(body, [*args[: carry.start], *state, *row], apply)
        return results[: len(state)], (results[len(state) :], flags)

    start, rows = list(args[carry]), list(args[carry.stop :])
    state, (stacked, flags) = lax.scan(step, start, rows, **options)
    return state + stacked, [flag.any() for flag in flags]


def _while(equation: Any, args: Sequence[Any], apply: Apply) -> Results:
    params, limit = equation.params, MAX_STEPS if _is_limited(equation) else jnp.inf
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(state: list[Any]) -> Any:
        return _run(params["cond_jaxpr"], [*args[:first], *state], apply)[0][0]

    def step(counted: Any) -> Any:
        count, state = counted
        state, flags = _run(params["body_jaxpr"], [*args[first:second], *state], apply)
        return (jnp.where(jnp.array(flags).any(), -1, count + 1) if flags else count + 1), state

    # A count of -1 stops the loop once one inside it is unfinished.
    start = (0, list(args[second:]))
    count, state = lax.while_loop(
        lambda c: goes_on(c[1]) & (c[0] >= 0) & (c[0] < limit), step, start
    )
    unfinished = _run(_goal(params["cond_jaxpr"]), [*args[:first], *state], apply)[0][0]
    unfinished |= count < 0
    return [nan_where(unfinished, x) for x in state], [unfinished]


def _goal(closed: Any) -> Any:
    """The part of a loop's condition that says that it has work left.

    ``odeint`` also stops at its ``mxstep`` or on a step of zero, and then extrapolates in silence.
    Its first test is whether it has reached the time of the next output.
    """
    jaxpr = getattr(closed, "jaxpr", closed)
    if "jax/experimental/ode.py" not in (jaxpr.debug_info.func_src_info or "").replace("\\", "/"):
        return closed
    return jaxpr.replace(eqns=jaxpr.eqns[:1], outvars=jaxpr.eqns[0].outvars)
