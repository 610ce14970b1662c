"""Random programs through NumPy, the compiled kernel and the row algebra, against JAX.

The graph's identities are exact in real arithmetic, so it may do better than JAX at an overflow or
a rounding. An element is therefore compared only if JAX's own value stays put when every earlier
rounding is nudged and every earlier NaN or infinity is replaced. What is unselected stays put.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import DECK, POINTS, Program, by_jax

from jaxbayes._backend import program as staging
from jaxbayes._backend.lower import Emitter
from jaxbayes._ir import shapes, tables
from jaxbayes._ir.build import simplify
from jaxbayes._ir.convert import convert
from jaxbayes._ir.evaluate import Evaluator
from jaxbayes._ir.node import BOOL, FLOAT, node, walk
from jaxbayes._ir.ops import LEAVES, OPS
from jaxbayes._ir.rows.algebra import algebra
from jaxbayes._ir.rows.fusion import fused
from jaxbayes._jax.compiler import compile_function
from jaxbayes._jax.tracing import make_jaxpr

SEEDS = range(int(os.environ.get("JAXBAYES_DECKS", 1)) * DECK)
NUDGES = np.array([0, 1e-13, -1e-13, 3e-13, -3e-13])
STAND_INS = np.array([0, 0.3, -1e4, 1e4, 0])


def compiled(function, *arguments):
    """The least optimisation compiles soonest. Other tests cover the optimised code."""
    options = {"xla_backend_optimization_level": 0}
    device = jax.devices()[0]
    executable = compile_function(function, *arguments, device=device, cpu_options=options)
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, executable(*arguments))


def reference(program):
    """For each step, JAX's values ``(*shape, points)`` and which of them are to be compared."""
    rng = np.random.default_rng(0)

    def once(point, nudge, stand_in, data):
        def after(step, value):
            if value.dtype.kind != "f":
                return value
            signs = rng.choice([-1, 1], value.shape) * rng.uniform(0.2, 1, value.shape)
            moved = value if step.exact else value * (1 + nudge * signs) + nudge * signs * 1e-3
            return jnp.where(jnp.isfinite(value) | (nudge == 0), moved, stand_in)

        return program.run(point, data, by_jax, after)

    points = np.repeat(program.points.T, len(NUDGES), axis=0)
    runs = compiled(
        lambda *args: jax.lax.map(lambda each: once(*each, args[-1]), args[:-1]),
        *(points, np.tile(NUDGES, POINTS), np.tile(STAND_INS, POINTS), program.data),
    )
    for values in runs:
        values = np.moveaxis(values.reshape(POINTS, len(NUDGES), *values.shape[1:]), 0, -1)
        steady = np.isclose(values, values[0], 1e-9, 1e-11, equal_nan=True)
        yield values[0], (steady if values.dtype.kind == "f" else values == values[0]).all(axis=0)


def as_graph(program):
    inputs = [
        node("input", (), (i,), x.shape, BOOL if x.dtype == bool else FLOAT)
        for i, x in enumerate(program.data)
    ]
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (np.zeros(4), *program.data)]

    def run(point, *data):
        values = program.run(point, data)
        # The last digits of a wide integer show in its remainder.
        return values + [x % 101 for x in values if x.dtype == np.int64]

    outputs = convert(make_jaxpr(run, specs), [node("point", (), (0,), (4,)), *inputs])
    given = {x: np.asarray(v, x.dtype)[..., None, None] for x, v in zip(inputs, program.data)}
    return [simplify("number", x) if x.dtype == BOOL else x for x in outputs], given


def masked_sums(outputs):
    masks = [node("input", (), (("mask", i),), x.shape, BOOL) for i, x in enumerate(outputs)]
    terms = (simplify("times", simplify("number", mask), x) for mask, x in zip(masks, outputs))
    fast = algebra()
    return [fast(shapes.reduction("reduce_sum", term)) for term in terms], masks


def through_a_kernel(outputs, inputs, points, vectorised):
    flat = shapes.concatenate([shapes.reshape(x, (x.size,)) for x in outputs], 0)
    staged = staging.Program(fused(flat)).stage(inputs, points.shape[1])[0]
    arrays = [tables.padded(a, n) if n else a for a, n in zip(staged.arrays, staged.capacities)]

    def kernel(*arguments):
        return Emitter(*arguments, vectorised)(staged.kernel.output)

    found = compiled(kernel, points, staged.scalars, arrays)
    found = np.broadcast_to(found, (flat.size, *points.shape[1:])).reshape(flat.size, POINTS)
    parts = np.split(found, np.cumsum([x.size for x in outputs])[:-1])
    return [part.reshape(*x.shape, POINTS) for part, x in zip(parts, outputs)]


def faults(seed):
    program = Program(seed)
    exact = list(reference(program))
    labels = [f"{name} of {operands}" for name, operands in zip(program.names, program.operands)]
    wide = [i for i, (values, _) in enumerate(exact) if values.dtype == np.int64]
    exact += [(exact[i][0] % 101, exact[i][1]) for i in wide]
    labels += [f"the last digits of {labels[i]}" for i in wide]
    outputs, inputs = as_graph(program)

    in_numpy = [x[..., 0, :] for x in Evaluator(outputs)(inputs, program.points[:, None])]
    # Each point is a problem of its own here, as its mask is its own.
    sums, masks = masked_sums(outputs)
    counted = [steady & np.isfinite(values) for values, steady in exact]
    inputs |= {mask: rows[..., None] for mask, rows in zip(masks, counted)}
    found = through_a_kernel(outputs + sums, inputs, program.points[..., None], seed % 2 == 0)

    for i, (label, (values, steady)) in enumerate(zip(labels, exact)):
        values = values.astype(float)
        for way, own in ("NumPy", in_numpy[i]), ("the kernel", found[i]):
            own = np.broadcast_to(own, values.shape)
            agrees = np.isclose(own, values, 1e-8, 1e-10)
            # Where JAX has no number, a parameter may cancel the cause, but data alone may not.
            agrees |= ~np.isfinite(values) & (outputs[i].varies or ~np.isfinite(own))
            if (wrong := steady & ~agrees).any():
                yield f"{label} in {way}: {own[wrong][:3]}, not {values[wrong][:3]}"
        terms = np.where(counted[i], values, 0).reshape(-1, POINTS)
        total = found[len(outputs) + i]
        if (wrong := ~(abs(total - terms.sum(0)) <= 1e-8 * (1 + abs(terms).sum(0)))).any():
            yield f"the sum of {label}: {total[wrong][:3]}, not {terms.sum(0)[wrong][:3]}"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_means_what_it_does_in_jax(seed):
    with np.errstate(all="ignore"):
        assert not list(faults(seed))


def test_the_programs_use_every_operation():
    used = set()
    for seed in range(DECK):
        outputs = as_graph(Program(seed))[0]
        nodes = walk(outputs + masked_sums(outputs)[0])
        used |= {x.op for x in nodes + walk(x.params[0] for x in nodes if x.op == "rowsum")}

    assert not sorted(OPS.keys() - LEAVES.keys() - used)
