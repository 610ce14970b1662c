"""The graph, its row algebra and its tiles, against JAX's own evaluation and exact arithmetic."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from scipy import special as sc
from scipy import stats

from jaxbayes._core.density import LOG_ZERO
from jaxbayes._ir import special
from jaxbayes._ir.ops import ELEMENTWISE
from jaxbayes._model import variants
from jaxbayes._model.read import read
from jaxbayes.dist import Flat

VECTORISED = {name: op.vectorised for name, op in ELEMENTWISE.items()}
RNG = np.random.default_rng(3)
DATA = {
    "x": RNG.normal(size=37).round(1),
    "m": RNG.normal(size=(37, 3)),
    "g": RNG.integers(0, 3, 37),
}
WIDE = RNG.normal(size=(20, 37))

EXPRESSIONS = {
    "polynomial": lambda v, x, m, g: (v[0] + v[1] * x - v[2] * x**2) ** 2 * (x - 0.2) + x**3 / v[0],
    "matmul": lambda v, x, m, g: jnp.tanh(m @ v) - (x - m @ v) ** 2,
    "wide matmul": lambda v, x, m, g: (
        jnp.cos(WIDE @ (x * v[0])) + (WIDE @ WIDE.T).diagonal() * v[1]
    ),
    "einsum": lambda v, x, m, g: jnp.einsum("ij,j,ik->ki", m, v, m),
    "gather": lambda v, x, m, g: (
        -((v[g] - x) ** 2) + jnp.exp(v)[(g - 1) % 3] * m[jnp.arange(37), g]
    ),
    "gather rows": lambda v, x, m, g: (
        jnp.take_along_axis(m * v, g[:, None], 1) + jnp.outer(v, v)[g]
    ),
    "index by parameter": lambda v, x, m, g: m[(v[0] > 0).astype(int) + 2] * x[jnp.argmax(v)],
    "slices": lambda v, x, m, g: jnp.diff(x * v[0])[::-2] + jnp.pad(v, (3, 12), constant_values=2),
    "cumulative": lambda v, x, m, g: jnp.cumsum(x * v[0])[:3] + jnp.cumprod(v) + jnp.sort(v),
    "reductions": lambda v, x, m, g: (
        jax.nn.logsumexp(m * v, axis=1) + (m * v).max(0).sum() + (x * v[1]).std()
    ),
    "where": lambda v, x, m, g: jnp.where(x > 0, v[0] - x, jnp.where(x < v[1], x, v[2] ** 2)),
    "integers": lambda v, x, m, g: (
        (g * 7 - 5) // 2 * v[0] + (g - 4) % 3 + (x * v[1]).astype(int) + jnp.round(v[2])
    ),
    "logic": lambda v, x, m, g: ((x > v[0]) ^ (g == 1)) * 1.0 + jnp.all(m > v, axis=1) + (g & 1),
    "powers": lambda v, x, m, g: (
        (abs(x) / jnp.exp(v[0])) ** jnp.exp(v[1]) + x ** jnp.floor(v[2] ** 2) + 2.0 ** v[0]
    ),
    "scatter": lambda v, x, m, g: jnp.zeros(3).at[g].add(x * v[0]) ** 2 + v.at[1].set(4.0),
    "scan": lambda v, x, m, g: lax.scan(lambda s, t: (jnp.tanh(v[0] * s + t), s), v[1], x)[1],
    "cond": lambda v, x, m, g: lax.cond(v[0] > 0, lambda: x * v[1], lambda: jnp.sin(x)),
    "algebra": lambda v, x, m, g: (
        jnp.linalg.solve(m.T @ m + jnp.diag(v**2), v) + jnp.linalg.slogdet(m.T @ m)[1]
    ),
    "interp": lambda v, x, m, g: jnp.interp(v, jnp.sort(m[:, 0]), x) + jnp.clip(v, -0.3, 0.4),
    "fft": lambda v, x, m, g: jnp.abs(jnp.fft.rfft(x * v[0] + v[1])) + jnp.convolve(x, v)[:19],
    "random": lambda v, x, m, g: jax.random.normal(jax.random.key(1), (5,)) * v[0],
    "outer": lambda v, x, m, g: jnp.exp(-(((x[:, None] - x) * v[0]) ** 2)).T.reshape(-1),
    "bits": lambda v, x, m, g: jnp.ldexp(*jnp.frexp(x * v[0])) + jnp.copysign(x, v[1]),
    "while": lambda v, x, m, g: lax.while_loop(lambda s: s < 9, lambda s: 2 * s + 1, v[0] ** 2),
    "long loop": lambda v, x, m, g: sum(jnp.sin(v[0] * i) * x for i in range(150)),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_both_evaluators_agree_with_jax(name):
    expression = EXPRESSIONS[name]

    def model(x, m, g):
        v = numpyro.sample("v", Flat(shape=3))
        numpyro.factor("f", numpyro.deterministic("e", expression(v, x, m, g)))

    target, points = read(model, DATA), np.random.default_rng(0).normal(size=(3, 5))
    with jax.enable_x64(True):
        exact = np.asarray(
            jax.jit(jax.vmap(expression, (1, None, None, None)))(points, *DATA.values())
        )

    assert target.sites.at(points, ["e"])["e"] == pytest.approx(exact, rel=1e-11, abs=1e-11)
    assert target.log_density(points) == pytest.approx(exact.reshape(5, -1).sum(1), rel=1e-10)


@pytest.mark.parametrize(
    "names",
    [
        "exp expm1 log log1p sqrt cbrt sin cos tan asin acos sinh cosh tanh asinh atanh",
        "erf erfc erf_inv lgamma digamma logistic bessel_i0e bessel_i1e floor ceil",
        "atan",
    ],
)
def test_a_full_tile_of_each_function_agrees_with_numpy(names):
    """XLA has its own vector forms of these, and one of them is wrong at one vector width."""

    def model(x):
        a = numpyro.sample("a", Flat())
        terms = [getattr(lax, name)(z) for name in names.split() for z in (a, a * x)]
        numpyro.factor("f", sum(terms))

    target, points = read(model, {"x": [0.3, 0.6, 0.9]}), np.linspace(0.01, 0.99, 600)[None]

    assert target.log_density(points) == pytest.approx(
        target.rows.log_likelihood(points).sum(0), rel=1e-11
    )


def test_an_adaptive_solver_gives_up_on_absurd_parameters():
    def model(t):
        rate = numpyro.sample("rate", Flat())
        numpyro.factor("f", odeint(lambda y, _, k: -k * y, 1.0, t, rate))

    t = np.arange(5.0)
    found = read(model, {"t": t}).log_density(np.array([[0.5, 1e12]]))

    assert found == pytest.approx([np.exp(-0.5 * t).sum(), -np.inf], rel=1e-6)


def line(x, y):
    a, b = numpyro.sample("a", Flat()), numpyro.sample("b", Flat())
    numpyro.factor("y", -((y - a - b * x) ** 2))


def test_squares_keep_their_digits_on_calendar_years():
    year = np.arange(1990.0, 2030.0)
    y = 1e6 + 0.25 * year + np.random.default_rng(0).normal(0, 0.01, 40)
    exact = -sum((Fraction(v) - 10**6 - Fraction(t) / 4) ** 2 for t, v in zip(year, y))

    found = read(line, {"x": year, "y": y}).log_density(np.array([[1e6], [0.25]]))

    assert found[0] == pytest.approx(float(exact), abs=1e-12)


STEPS = {
    "counts": lambda s, a, t, y: y * jnp.log(rate := jnp.where(t < s, jnp.exp(a), 2.0)) - rate,
    "levels": lambda s, a, t, y: (
        -(((y + 1e6 - jnp.where(s < t, a, -a) - 1e6) / jnp.where(t <= s, 2, a)) ** 2)
    ),
    "distances": lambda s, a, t, y: -jnp.abs(t - s) / jnp.exp(a) + y * jnp.maximum(s - t, 0),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_at_a_parameter_is_summed_without_a_loop(name):
    def model(t, y):
        s, a = numpyro.sample("s", Flat()), numpyro.sample("a", Flat())
        with numpyro.handlers.mask(mask=~jnp.isnan(t)):
            numpyro.factor("f", STEPS[name](s, a, t, y))

    rng = np.random.default_rng(0)
    t, y = rng.integers(0, 50, 3000).astype(float), rng.poisson(3, 3000)
    t[7] = np.nan
    target, points = read(model, {"t": t, "y": y}), np.array([[-1, 0, 20, 20.5, 49, 60], [0.7] * 6])
    rows = target.rows.log_likelihood(points)
    without = variants.without_rows(target, [0, 9]).log_density(np.stack([points] * 2, 1))

    assert target.cost < 300
    assert target.log_density(points) == pytest.approx(rows.sum(0), rel=1e-10)
    assert without == pytest.approx(rows.sum(0) - rows[[0, 9]], rel=1e-10)


def logistic(x, y):
    a, b = numpyro.sample("a", dist.Normal(0, 3.0)), numpyro.sample("b", dist.Normal(0, 3.0))
    numpyro.sample("y", dist.Bernoulli(logits=a + b * x), obs=y)


def flips(rows, seed=0, digits=9):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=rows).round(digits), "y": rng.integers(0, 2, rows)}


def exact_logistic(data, a, b):
    z = (a[..., None] + b[..., None] * data["x"]) * (2 * data["y"] - 1)
    return -np.logaddexp(0, -z).sum(-1) - (a**2 + b**2) / 18 - np.log(18 * np.pi)


def test_cost_follows_the_distinct_rows():
    assert read(line, flips(50_000)).cost == read(line, flips(50)).cost
    assert read(logistic, flips(50_000, digits=0)).cost < read(logistic, flips(50)).cost


@pytest.mark.parametrize(
    ("rows", "points"), [(9, 3), (9, 700), (70_000, 40), (300, 40_001), (140_000, 3)]
)
def test_tiles_of_every_size_give_the_exact_density(rows, points):
    data, at = flips(rows), np.random.default_rng(1).normal(size=(2, points)) * 30
    found = read(logistic, data).log_density(at)
    some = np.linspace(0, points - 1, 40).astype(int)

    assert found[some] == pytest.approx(exact_logistic(data, *at[:, some]), rel=1e-12)


@pytest.mark.parametrize("shift", [0, 2000], ids=["separated", "would overflow"])
def test_product_sums_equal_the_sums_of_the_nodes(shift):
    data = flips(20)
    data["x"] += shift
    axes = [np.linspace(-2, 2, 301) - shift * 0.5, 0.5 + np.linspace(-2, 2, 203) / (1 + shift)]
    exact = np.exp(exact_logistic(data, *np.meshgrid(*axes, indexing="ij")) + shift**2 / 72)

    top, lines, along, *_ = variants.in_model_units(read(logistic, data)).product_sums(axes)

    scale = np.exp(top + shift**2 / 72)
    assert lines * scale == pytest.approx(exact.sum(1), rel=1e-9, abs=0)
    assert along * scale == pytest.approx(exact.sum(0), rel=1e-9, abs=0)


@pytest.mark.parametrize(
    "log_rate",
    [
        lambda xp, a, b, x: a + b * x,
        lambda xp, a, b, x: -(a - b * x) * 0.3,
        lambda xp, a, b, x: a * b * x + a,
        lambda xp, a, b, x: xp.sin(a + b * x),
    ],
)
def test_product_sums_are_right_whether_or_not_an_exponential_separates(log_rate):
    def model(x, y):
        a, b = (numpyro.sample(name, dist.Normal()) for name in "ab")
        numpyro.sample("y", dist.Poisson(jnp.exp(log_rate(jnp, a, b, x))), obs=y)

    x, y, axes = np.linspace(-1, 1, 9), np.arange(9) % 3, [np.linspace(-1, 1, n) for n in (21, 33)]
    a, b = (grid[..., None] for grid in np.meshgrid(*axes, indexing="ij"))
    exact = stats.poisson.pmf(y, np.exp(log_rate(np, a, b, x))).prod(-1, keepdims=True)
    exact *= stats.norm.pdf(a) * stats.norm.pdf(b)

    top, lines, *_ = variants.in_model_units(read(model, {"x": x, "y": y})).product_sums(axes)

    assert lines * np.exp(top) == pytest.approx(exact.sum((1, 2)), rel=1e-10, abs=0)


def peak_on_a_slope(x, y):
    a, b = numpyro.sample("a", dist.Normal(0, 5)), numpyro.sample("b", dist.Normal(0, 5))
    numpyro.sample("y", dist.Poisson(jnp.exp(a * x) + b * jnp.exp(-((x - a) ** 2))), obs=y)


def test_loops_that_share_costly_work_are_one_and_keep_their_own_sums():
    """The rate is negative only in rows with no counts, which the sum of its logs leaves out."""
    x = np.linspace(-2, 2, 41)
    y = np.where(x > 0.5, np.arange(41) % 4, 0)
    target = read(peak_on_a_slope, {"x": x, "y": y})
    assert len(target.staged.density.kernel.tables) == 1
    points = np.array([[0.3, -1.0, 1.0, 0.1], [2.0, 0.5, -1.0, -1.05]])
    rates = np.exp(points[0, :, None] * x) + points[1, :, None] * np.exp(
        -((x - points[0, :, None]) ** 2)
    )
    exact = stats.poisson.logpmf(y, rates).sum(axis=1) + stats.norm(0, 5).logpdf(points).sum(axis=0)
    found = target.log_density(points)
    assert found[:3] == pytest.approx(exact[:3], rel=1e-13)
    assert rates[3].min() < 0 < rates[3, y > 0].min()
    assert -np.inf < found[3] < LOG_ZERO
    assert (target.measured_rounding(points[:, :3]) < 1e-12).all()


def test_loops_over_different_rows_stay_apart():
    def ordinal(x, y):
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.OrderedLogistic(b * x, np.array([-1.0, 0.3, 1.2])), obs=y)

    staged = read(ordinal, {"x": np.linspace(-2, 2, 400), "y": np.arange(400) % 4}).staged.density
    assert min(staged.arrays[i].shape[1] for i in staged.kernel.tables) == 100


@pytest.fixture
def compiles():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_model_compiles_once_whatever_its_data_constants_and_questions(compiles):
    def with_prior(sd):
        def model(x, y):
            a = numpyro.sample("a", dist.Normal(0.3, sd))
            numpyro.sample("y", dist.Poisson(jnp.exp(a * jnp.sin(x) + jnp.cos(a * x))), obs=y)

        return model

    points = np.linspace(-1, 1, 90)[None]
    for sd, rows in (3.0, 23), (3.0, 29), (7.0, 23):
        target = read(with_prior(sd), flips(rows, rows))
        target.log_density(points), target.rounding(points), target.values(points)
        variants.tempered(target, prior=0.5).log_density(points)
        target.sites.function(lambda a: jax.nn.sigmoid(a) * jnp.arange(3))(points)

    assert len(compiles) == 1


SIZES = np.concatenate([10.0 ** np.linspace(-300, 300, 201), np.linspace(0.01, 40, 400)])


@pytest.mark.parametrize(
    ("name", "exact", "at"),
    [
        ("log", np.log, np.append(SIZES, 1 + np.linspace(-1e-3, 1e-3, 50))),
        ("log1p", np.log1p, np.append(SIZES, -np.linspace(0, 1 - 1e-9, 50))),
        ("exp", np.exp, np.concatenate([SIZES[SIZES < 9], np.linspace(-707, 709.78, 9999)])),
        ("logistic", sc.expit, np.append(SIZES, -SIZES[SIZES < 700])),
        ("softplus", lambda z: np.logaddexp(z, 0), np.append(SIZES, -SIZES[SIZES < 700])),
        (
            "log1mexp",
            np.vectorize(lambda z: float(mp.log(-mp.expm1(z)) if z > -1 else mp.log1p(-mp.exp(z)))),
            -SIZES[SIZES < 700],
        ),
    ],
)
def test_vectorised_functions_are_good_to_a_few_units_in_the_last_place(name, exact, at):
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(VECTORISED[name])(at))

    assert found == pytest.approx(exact(at), rel=2e-15, abs=0)


def test_vectorised_waves_normal_tails_and_beta_function():
    x, z = np.append(np.linspace(-50, 50, 999), [1e-200, 3e5, 1e7]), np.linspace(-37, 9, 500)
    a, b = (v.ravel() for v in np.meshgrid(*[10.0 ** np.arange(-9, 9, 1.5)] * 2))
    forms = VECTORISED
    with jax.enable_x64(True):
        waves, tail, beta = jax.jit(
            lambda x, z, a, b: (
                [forms["sin"](x), forms["cos"](x)],
                forms["ndtr"](z),
                forms["betaln"](a, b),
            )
        )(x, z, a, b)
    with mp.workdps(40):
        exact = [float(mp.log(mp.beta(p, q))) for p, q in zip(a, b)]

    assert np.array(waves) == pytest.approx(np.array([np.sin(x), np.cos(x)]), rel=2e-15, abs=0)
    assert np.asarray(tail) == pytest.approx(sc.ndtr(z), rel=1e-12, abs=0)
    assert np.asarray(beta) == pytest.approx(exact, rel=1e-13, abs=1e-13)


def test_vectorised_log_gamma_holds_on_both_sides_of_zero():
    x = np.concatenate([SIZES, -SIZES[(SIZES > 1e-100) & (SIZES < 1e15)], [0, -3, np.inf, np.nan]])
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(special.lgamma)(x))

    assert found == pytest.approx(sc.gammaln(x), rel=1e-14, abs=1e-14, nan_ok=True)


def test_vectorised_powers_have_the_usual_signs_and_special_values():
    a = np.array([0, 1e-9, 0.3, 1, 7, 1e9, np.inf, -0.3, -1, -7, np.nan])[:, None]
    b = np.array([0, 1, 2, 3, -1, -2, 0.5, -2.5, 20, np.nan])[None]
    with jax.enable_x64(True), np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(special.power)(a, b), a**b, rtol=1e-13)


def test_vectorised_exp_has_the_usual_special_values():
    x = np.array([0, np.inf, 709.79, 1e300, -np.inf, -746, -1e300, np.nan])
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(special.exp)(x))

    np.testing.assert_array_equal(found, [1, np.inf, np.inf, np.inf, 0, 0, 0, np.nan])


def test_vectorised_log_has_the_usual_special_values():
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(special.log)(np.array([0, np.inf, -1, np.nan, 1])))

    np.testing.assert_array_equal(found, [-np.inf, np.inf, np.nan, np.nan, 0])


def test_log_ndtr_holds_in_both_tails():
    z = np.concatenate([-SIZES[SIZES < 1e150], SIZES[SIZES < 30], [np.inf, -np.inf]])
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(special.log_ndtr)(z))

    assert found == pytest.approx(sc.log_ndtr(z), rel=1e-12, abs=0)


def test_log_rising_does_not_cancel():
    a, k = (x.ravel() for x in np.meshgrid(10.0 ** np.arange(-9, 40, 3), [0, 0.5, 7, 1e6]))
    with mp.workdps(80):
        exact = [float(mp.loggamma(mp.mpf(p) + q) - mp.loggamma(p)) for p, q in zip(a, k)]
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(VECTORISED["log_rising"])(a, k))

    assert found == pytest.approx(exact, rel=1e-13, abs=1e-13)
    assert special.log_rising(np, a, k) == pytest.approx(exact, rel=1e-13, abs=1e-13)


@pytest.mark.parametrize("shape", [(70_001,), (9_001, 8), (2, 40_000)])
def test_long_tables_and_factors_keep_every_unmasked_row(shape):
    """These are made a piece at a time, or with their padding already in place."""
    rng = np.random.default_rng(0)
    x, seen = 2000 + rng.normal(size=shape[-1]), rng.random(shape) < 0.8
    seen[..., : shape[-1] // 2] = False
    y = np.where(seen, rng.normal(size=shape), np.nan)

    def model(x, y, seen):
        a = numpyro.sample("a", dist.Normal())
        numpyro.sample("y", dist.Normal(a * (x - 2000), 2).mask(seen), obs=y)
        numpyro.sample("z", dist.Cauchy(a, 2).mask(seen), obs=y)

    a = np.array([-0.3, 0.7])
    rows = [stats.norm(v * (x - 2000), 2).logpdf(y) + stats.cauchy(v, 2).logpdf(y) for v in a]
    found = read(model, {"x": x, "y": y, "seen": seen}).log_density(a[None])
    exact = stats.norm.logpdf(a) + [row[seen].sum() for row in rows]
    np.testing.assert_allclose(found, exact, rtol=1e-12)
