"""Models that rest on a detail of JAX: indices, integers, keys of compiled code and threads."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import sample
from numpyro.handlers import mask
from scipy import integrate, stats
from scipy.special import gamma

import jaxbayes as jb
from jaxbayes._jax.compiler import compile_function
from jaxbayes._model.read import read
from jaxbayes.dist import Flat

CODES, Y = np.array([0, 1, 1, -1, 0]), np.array([0.3, 1.2, 0.8, 40.0, -0.1])
AT = np.array([[0.2, -1.0], [1.1, 0.4]])


def two_means(lookup, masked=False):
    def model(codes, y):
        u = sample("u", Flat(shape=2))
        with mask(mask=(y < 10) if masked else True):
            sample("y", dist.Normal(numpyro.deterministic("mu", lookup(u, codes))), obs=y)

    return model


LOOKUPS = {
    "index": lambda u, g: u[g],
    "take": lambda u, g: jnp.take(u, g),
    "take along": lambda u, g: jnp.take_along_axis(u, g, 0),
    "filled": lambda u, g: u.at[g].get(mode="fill", fill_value=0.0),
    "two axes": lambda u, g: jnp.stack([u, u])[jnp.zeros_like(g), g],
    "from floats": lambda u, g: u[(g * 1.0).astype(int)],
    "shifted": lambda u, g: u[(g + 1) * (g + 1) // (g + 1).clip(1) - 1],
    "then a scan": lambda u, g: lax.map(lambda x: x, u[g]),
    "then a product": lambda u, g: jnp.eye(5) @ u[g],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_negative_index_from_the_data_is_refused_unless_its_row_is_masked(name):
    data = {"codes": CODES, "y": Y}
    with pytest.raises(jb.DataError, match="'y' uses a negative index in row 3: -1 from 'codes'"):
        read(two_means(LOOKUPS[name]), data)

    target = read(two_means(LOOKUPS[name], masked=True), data)

    exact = stats.norm.logpdf(Y[:, None], AT[CODES])[Y < 10].sum(0)
    assert target.log_density(AT) == pytest.approx(exact, rel=1e-12)
    means = np.where(CODES < 0, np.nan, AT[CODES].T)
    assert target.sites.at(AT, ["mu"])["mu"] == pytest.approx(means, nan_ok=True)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda u, g: jnp.where(g == -1, 5.0, u[g]),
        lambda u, g: u[g] * (g >= 0),
        lambda u, g: u[g % 2],
        lambda u, g: u[-abs(g)] + u[-1 - abs(g)] / 2,
        lambda u, g: u[-1] + u[np.array([0, -1, -2, 1, 0])] + u[jnp.arange(5) // 3 - 1] * g,
        lambda u, g: jnp.take(u, g, mode="clip"),
        lambda u, g: u.at[abs(g) + 1].get(mode="fill", fill_value=2.0),
    ],
)
def test_an_index_that_the_model_deals_with_is_accepted(lookup):
    target = read(two_means(lookup), {"codes": CODES, "y": Y})
    with jax.enable_x64(True):
        means = np.asarray(jax.jit(jax.vmap(lookup, (1, None)))(AT.copy(), CODES.copy()))

    assert target.log_density(AT) == pytest.approx(stats.norm.logpdf(Y, means).sum(1), rel=1e-12)


@pytest.mark.parametrize("name", ["index", "take", "then a scan"])
def test_an_index_past_the_end_is_refused(name):
    with pytest.raises(jb.DataError, match="out of range in row 2: 2 from 'codes'"):
        read(two_means(LOOKUPS[name]), {"codes": [0, 1, 2, 0, 0], "y": Y})


IN_LOOPS = {
    "scan": lambda u, g: lax.map(lambda k: u[k], g),
    "concrete": lambda u, g: lax.map(lambda k: u[k], np.asarray(g)),
    "shifted": lambda u, g: lax.map(lambda k: u[k - 2], g + 2),
    "by position": lambda u, g: lax.map(lambda t: u[g[t]], jnp.arange(5)),
    "rows of a table": lambda u, g: lax.map(lambda k: jnp.stack([u, u], 1)[k].mean(), g),
}


@pytest.mark.parametrize("name", IN_LOOPS)
def test_an_index_past_the_end_is_refused_inside_a_loop(name):
    data = {"codes": [0, 1, 1, 2, 0], "y": Y}
    with pytest.raises(jb.DataError, match="out of range in row 3: 2 from 'codes'"):
        read(two_means(IN_LOOPS[name]), data)

    read(two_means(IN_LOOPS[name], masked=True), data)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda u, k: u[jnp.minimum(k, 1)],
        lambda u, k: u[jnp.where(k > 1, 1, k)],
        lambda u, k: jnp.where(k > 1, 3.0, u[k]),
        lambda u, k: jnp.take(u, k, mode="clip"),
    ],
)
def test_a_loop_may_deal_with_an_index_past_the_end(lookup):
    codes = np.array([0, 1, 1, 2, 0])
    target = read(
        two_means(lambda u, g: lax.map(lambda k: lookup(u, k), g)), {"codes": codes, "y": Y}
    )
    means = [lookup(jnp.asarray(AT[:, 0]), k) for k in codes]

    assert target.log_density(AT)[0] == pytest.approx(stats.norm.logpdf(Y, means).sum(), rel=1e-6)


def test_only_the_data_set_with_a_negative_index_fails_in_a_batch():
    def model(codes, y):
        sample("y", dist.Normal(sample("u", dist.Normal().expand([2]))[codes]), obs=y)

    posts = jb.fit_many(model, [{"codes": codes, "y": Y} for codes in (abs(CODES), CODES)])

    assert list(posts.errors) == [1]


OFFSETS = np.array([0.5, -0.5, 0.1, 0.7])
UNCHECKED = {
    "concrete": lambda u, g: u[g] + 0 * len(np.unique(g)),
    "evaluated at once": lambda u, g: u[g] + 0 * int(jnp.max(g)),
    "in NumPy": lambda u, g: u[0] + OFFSETS[g],
    "in Python": lambda u, g: jnp.stack([u[int(k)] for k in g]),
    "inside a scan": lambda u, g: lax.map(lambda k: u[k], g),
}


@pytest.mark.parametrize("name", UNCHECKED)
def test_a_negative_index_is_found_where_the_graph_does_not_see_it(name):
    lookup, data = UNCHECKED[name], {"codes": CODES, "y": Y}
    with pytest.raises(jb.DataError, match="negative index in row 3: -1 from 'codes'"):
        read(two_means(lookup), data)

    read(two_means(lookup, masked=True), data)
    read(two_means(lambda u, g: jnp.where(g == -1, 5.0, lookup(u, g))), data)
    read(two_means(lambda u, g: lookup(u, g % 2)), data)
    read(two_means(lambda u, g: lookup(u, abs(g)) + u[np.array([-1])] * g), data)


SHIFTED = {
    **{name: lambda u, g, f=lookup: f(u, g - 1) for name, lookup in UNCHECKED.items()},
    "a plain array": lambda u, g: u[np.asarray(g) - 1],
    "a JAX array": lambda u, g: u[jnp.asarray(g) - 1] + 0 * int(jnp.max(g)),
    "a second axis": lambda u, g: jnp.stack([u, u])[0 * np.asarray(g), np.asarray(g) - 1],
    "concrete in a scan": lambda u, g: lax.map(lambda k: u[k - 1], np.asarray(g)),
    "shifted in a scan": lambda u, g: lax.map(lambda k: u[k - 1], g),
}


@pytest.mark.parametrize("name", SHIFTED)
def test_an_index_that_a_subtraction_makes_negative_is_found(name):
    lookup, data = SHIFTED[name], {"codes": CODES + 1, "y": Y}
    with pytest.raises(jb.DataError, match="negative index in row 3: -1 from 'codes'"):
        read(two_means(lookup), data)

    read(two_means(lookup, masked=True), data)
    read(two_means(lookup), {"codes": abs(CODES) + 1, "y": Y})
    read(two_means(lambda u, g: lookup(u, (g - 1) % 2 + 1)), data)


def test_a_negative_index_into_a_sum_by_group_is_refused():
    model = two_means(lambda u, g: jnp.zeros(2).at[g].add(u[0] * jnp.arange(5)) @ u)
    with pytest.raises(jb.DataError, match="negative index in row 3: -1 from 'codes'"):
        read(model, {"codes": CODES, "y": Y})


def test_a_prediction_refuses_a_negative_index_only_if_it_uses_it():
    def model(codes, y=None, reference=False):
        means = sample("u", dist.Normal().expand([2]))[codes]
        sample("y", dist.Normal(jnp.where(codes < 0, 3.0, means) if reference else means), obs=y)

    plain = jb.fit(model, {"codes": abs(CODES), "y": Y})
    with pytest.raises(jb.DataError, match=r"'codes'.* negative .* row 1"):
        plain.predict({"codes": [0, -1]})
    careful = jb.fit(model, {"codes": CODES, "y": Y, "reference": True})

    assert careful.predict({"codes": [0, -1]})["y[1]"].mean() == pytest.approx(3)


@pytest.mark.parametrize("xp", [np, jnp])
def test_integers_that_float64_would_round_are_exact(xp):
    def model(ids, y):
        column = xp.remainder(ids, 3) + xp.subtract(ids, ids[0])
        sample("y", dist.Normal(sample("b", dist.Normal()) * column), obs=y)

    sets = [{"ids": first + np.arange(5), "y": Y} for first in (4**10, 4**30)]
    column = np.array([1, 2, 0, 1, 2]) + np.arange(5)

    for post in jb.fit_many(model, sets):
        assert post["b"].mean() == pytest.approx(column @ Y / (1 + column @ column), abs=1e-6)


def test_a_lookup_that_is_filled_with_minus_infinity_rules_values_out():
    def model():
        k = sample("k", dist.DiscreteUniform(0, 6))
        numpyro.factor("f", jnp.take(jnp.log(np.array([1.0, 2, 5])), k, fill_value=-jnp.inf))

    assert jb.fit(model)["k"].mean() == pytest.approx(12 / 8, abs=1e-9)


def test_a_branch_that_no_row_takes_may_be_nan():
    def model(x, y):
        a, b = sample("a", dist.Normal(0.5, 1)), sample("b", dist.Normal())
        sample("y", dist.Normal(jnp.where(x < 0, jnp.log(a) * x, b * x)), obs=y)

    post = jb.fit(model, {"x": [1.0, 2], "y": [1.0, 4]})

    assert [post["a"].mean(), post["b"].mean()] == pytest.approx([0.5, 9 / 6], abs=1e-5)


def test_products_of_integers_keep_their_last_digits():
    def model(ids, y):
        sample("y", dist.Normal(sample("b", Flat()) * (ids * ids % 10)), obs=y)

    ids = 2_000_000_001 + np.arange(5)
    found = read(model, {"ids": ids, "y": Y}).log_density(np.ones((1, 1)))

    assert found == pytest.approx(stats.norm.logpdf(Y, [1, 4, 9, 6, 5]).sum(), rel=1e-12)


TIMES = np.array([1, 2, 3, 4 * 10**9, 5])
OVERFLOWS = {
    "square": lambda t: t**2,
    "tiny beside the rest": lambda t: t**4 / 1e38,
    "divided": lambda t: t * t // 10**18,
    "running product": lambda t: jnp.cumprod(jnp.stack([t, t]), 0)[1],
    "narrow": lambda t: t.astype(jnp.int32),
    "concrete": lambda t: t**2 + 0 * len(np.unique(t)),
    "concrete in JAX": lambda t: jnp.asarray(np.asarray(t)) ** 2,
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_integer_arithmetic_that_wraps_round_is_refused(name):
    def model(t, y):
        sample("y", dist.Normal(1 + sample("b", dist.Normal()) * OVERFLOWS[name](t)), obs=y)

    source = "the data" if name == "concrete in JAX" else "'t'"
    with pytest.raises(jb.DataError, match=rf"(?=.*overflows)(?=.*{source}).*Convert it to floats"):
        read(model, {"t": TIMES, "y": Y})

    read(model, {"t": TIMES % 1000, "y": Y})


def test_an_overflow_is_refused_only_in_rows_that_count():
    def model(t, y=None):
        b = sample("b", dist.Normal())
        with mask(mask=True if y is None else y < 10):
            sample("y", dist.Normal(b * t**2), obs=y)

    squares, y = np.array([1, 4, 9, 25]), Y[Y < 10]
    post = jb.fit(model, {"t": TIMES, "y": Y})

    assert post["b"].mean() == pytest.approx(squares @ y / (1 + squares @ squares), abs=1e-6)
    with pytest.raises(jb.DataError, match=r"overflows.*'t'"):
        post.predict({"t": TIMES})


def scanned(step, start=0):
    return lambda t: lax.scan(step, start, t)[1]


INSIDE_LOOPS = {
    "square": scanned(lambda c, t: (c, t**2)),
    "lagged product": scanned(lambda c, t: ((t, c[0]), t * c[1] * c[0] * t), (1, 1)),
    "running product": lambda t: scanned(lambda c, t: (c * t, c), 1)(jnp.tile(1 + (t > 9), 70))[
        -5:
    ],
    "narrow total": lambda t: scanned(lambda c, t: (c + t, c), np.int32(0))(
        jnp.tile(t // 4, 4).astype(jnp.int32)
    )[-5:],
    "dot": scanned(lambda c, t: (c, jnp.stack([t, t]) @ jnp.stack([t, t]))),
    "cast": lambda t: scanned(lambda c, t: (c, t.astype(int) ** 2))(1.0 * t),
    "branch": scanned(lambda c, t: (c, lax.cond(t > 2, jnp.square, jnp.negative, t))),
    "counted loop": lambda t: lax.fori_loop(0, t[4], lambda i, c: c + t[i] * t[i], 0),
}


@pytest.mark.parametrize("name", INSIDE_LOOPS)
def test_an_overflow_inside_a_loop_is_refused_and_small_data_compile_nothing(name, monkeypatch):
    def model(t, y):
        sample("y", dist.Normal(sample("b", dist.Normal()) * INSIDE_LOOPS[name](t)), obs=y)

    with pytest.raises(jb.DataError, match=r"overflows.*inside.*'t'.*Convert it to floats"):
        read(model, {"t": TIMES, "y": Y})

    monkeypatch.setattr("jaxbayes._model.diagnosis.indices.overflow_matters", None)
    read(model, {"t": np.array([1, 2, 3, 4, 5]), "y": Y})


def test_an_overflow_inside_a_scan_is_refused_only_where_it_counts():
    def model(t, y=None):
        b = sample("b", dist.Normal())
        with mask(mask=True if y is None else y < 10):
            sample("y", dist.Normal(scanned(lambda c, t: (c, b * t**2))(t)), obs=y)

    squares, y = np.array([1, 4, 9, 25]), Y[Y < 10]
    post = jb.fit(model, {"t": TIMES, "y": Y})

    assert post["b"].mean() == pytest.approx(squares @ y / (1 + squares @ squares), abs=1e-6)
    with pytest.raises(jb.DataError, match=r"overflows.*'t'"):
        post.predict({"t": TIMES})


def steps_to_one(rate):
    return lax.while_loop(lambda c: c[1] < 1, lambda c: (c[0] + 1, c[1] + rate), (0, 0.0))[0]


@pytest.mark.parametrize(
    "count",
    [
        steps_to_one,
        lambda rate: lax.map(steps_to_one, jnp.stack([rate, rate]))[1],
        lambda rate: lax.cond(rate > 0, lambda: 1.0 * steps_to_one(rate), lambda: 0.0),
        lambda rate: lax.while_loop(lambda c: c < 1, lambda c: c + steps_to_one(rate), 0.0),
    ],
)
def test_the_count_of_a_loop_that_reaches_its_limit_is_not_used(count):
    target = read(lambda: numpyro.factor("steps", -count(sample("rate", Flat())) / 1000))

    logs = target.log_density(np.array([[2.0**-10, 2.0**-12]]))

    assert logs == pytest.approx([-1.024, -np.inf])


def test_the_nan_at_the_poles_of_the_gamma_function_is_not_missing_data():
    def model(y):
        k = sample("k", dist.Uniform(0.5, 5))
        sample("y", dist.Weibull(4 / jax.scipy.special.gamma(1 + 1 / k), k), obs=y)

    def moment(k, power):
        return k**power * stats.weibull_min.pdf([3, 4, 5], k, 0, 4 / gamma(1 + 1 / k)).prod()

    mass, first = (integrate.quad(moment, 0.5, 5, (power,))[0] for power in (0, 1))

    assert jb.fit(model, {"y": [3.0, 4, 5]})["k"].mean() == pytest.approx(first / mass, abs=1e-6)
    with pytest.raises(jb.DataError, match="NaN in row 1"):
        read(model, {"y": [3.0, np.nan, 5]})


def test_calls_that_print_alike_are_kept_apart():
    def with_root(weights):
        inner = jax.jit(lambda z: jnp.sum(weights * z))

        def model(knots):
            a = sample("a", Flat())
            z = lax.custom_root(
                lambda z: inner(z) - a, 1.0, lambda f, z: z - f(z) / inner(1.0), lambda g, y: y
            )
            numpyro.factor("f", z + jnp.searchsorted(knots, a))

        return model

    for middle, knots in (1.0, [0.0, 1, 2]), (6.0, [0.0, 1, 2]), (6.0, [0.0, 1, 2, 3, 9]):
        weights = np.ones(2001)
        weights[1000] = middle
        found = read(with_root(weights), {"knots": knots}).log_density(np.array([[5.0]]))

        assert found == pytest.approx(5 / weights.sum() + np.searchsorted(knots, 5), rel=1e-12)


@pytest.mark.parametrize(
    ("function", "smooth"),
    [
        (lambda a: jnp.exp(a) * jnp.sqrt(1 + a * a), True),
        (lambda a: jnp.where(a == 0, 1.0, jnp.sin(a) / a), True),
        (lambda a: jnp.sqrt((a - 0.3) ** 2), False),
        (lambda a: jnp.cbrt(a - 0.3), False),
        (lambda a: jnp.arcsin(jnp.sin(a)), False),
        (lambda a: jax.scipy.special.i0e(a), False),
        (lambda a: jnp.isfinite(jnp.log(a)) * 1.0, False),
        (lambda a: jnp.isnan(jnp.log(a)) * 1.0, False),
    ],
)
def test_only_what_is_known_to_be_smooth_counts_as_smooth(function, smooth):
    def model():
        numpyro.factor("f", function(sample("a", dist.Normal())))

    assert read(model).is_smooth_within(np.array([-1.0]), np.array([1.0])) == smooth


def test_what_jaxlib_miscompiles_comes_out_right():
    rng = np.random.default_rng(0)
    matrix, rows = rng.normal(size=(3, 3)), rng.normal(size=(20_000, 3))

    def function(rows):
        lengths = jax.vmap(lambda row: jnp.square(matrix @ row).sum())(rows)
        return lengths, jnp.arctan(rows), jnp.arctan2(rows, 1.0), jnp.arctan(rows.astype("float32"))

    wide = {"xla_cpu_prefer_vector_width": 512}
    executable = compile_function(function, rows, device=jax.devices()[0], cpu_options=wide)
    with jax.enable_x64(True):
        lengths, *angles = map(np.asarray, executable(rows))

    np.testing.assert_allclose(lengths, np.square(rows @ matrix.T).sum(1), rtol=1e-12)
    for found in angles:
        np.testing.assert_allclose(found, np.arctan(rows), rtol=8 * np.finfo(found.dtype).eps)


@pytest.mark.parametrize("cores", [1, 2, 8])
def test_linear_algebra_and_callbacks_from_several_threads_finish(cores):
    script = Path(__file__).parents[1] / "concurrent_fits.py"
    done = subprocess.run([sys.executable, script, str(cores)], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    "lookup",
    [
        lambda u, g: jax.vmap(lambda i: u[i])(g),
        lambda u, g: jnp.zeros(2).at[g].add(1.0) @ u,
        lambda u, g: jax.ops.segment_sum(u[0] * jnp.arange(3), g, 2).sum() + u[1],
    ],
)
def test_an_index_past_the_end_is_refused_under_vmap_and_in_a_sum_by_group(lookup):
    def model(g, y):
        u = numpyro.sample("u", dist.Normal(jnp.zeros(2), 1))
        numpyro.sample("y", dist.Normal(lookup(u, g), 1), obs=y)

    jb.fit(model, {"g": [0, 1, 1], "y": np.ones(3)})
    with pytest.raises(jb.DataError, match=r"out of range in row 2: 2 from 'g'"):
        jb.fit(model, {"g": [0, 1, 2], "y": np.ones(3)})


@pytest.mark.parametrize("bad", [-1, 2])
def test_a_bad_index_spoils_only_its_own_element_of_a_deterministic_site(bad):
    def model(g):
        numpyro.deterministic("pick", numpyro.sample("u", dist.Normal(jnp.array([0.0, 5]), 1))[g])

    post = jb.fit(model, {"g": [1, bad]})
    assert post["pick[0]"].mean() == pytest.approx(5)
    assert np.isnan(post.sample(3, seed=0)["pick"]).tolist() == [[False, True]] * 3
    with pytest.raises(jb.DataError, match=rf"'pick' uses .* in row 1: {bad} from 'g'"):
        post["pick[1]"]


@pytest.mark.parametrize(
    "update",
    [
        lambda a, v: a.at[1, 2].set(v[0]),
        lambda a, v: a.at[np.array([2, 0]), 1:].add(v[:2, None]),
        lambda a, v: a.at[np.array([0, 0, -1])].add(v[:, None]),
        lambda a, v: a.at[np.array([0, 7]), np.array([1, 1])].set(v[1:], mode="drop"),
        lambda a, v: a.at[np.array([1, 7]), 0].add(v[1:], mode="clip"),
        lambda a, v: (a * v).at[np.array([1, 1, 9])].add(2.0),
        lambda a, v: a.at[jnp.tril_indices(3, -1)].set(v),
    ],
)
def test_an_update_at_constant_places_is_that_of_jax(update):
    weights = np.arange(1.0, 10).reshape(3, 3)

    def total(v):
        return (update(jnp.asarray(weights**2), v) * weights).sum()

    def model():
        numpyro.deterministic("total", total(numpyro.sample("v", dist.Normal().expand([3]))))

    draws = jb.fit(model).sample(4, seed=0)
    with jax.enable_x64(True):
        np.testing.assert_allclose(draws["total"], [total(v) for v in draws["v"]], rtol=1e-12)


def test_hypot_is_jaxs_at_zero_infinity_and_nan():
    def model():
        b = sample("b", Flat(shape=2))
        numpyro.deterministic("size", jnp.hypot(b[0], b[1]))

    ends = [0.0, -1e-200, 3.0, 1e200, -np.inf, np.nan]
    points = np.reshape(np.meshgrid(ends, ends), (2, -1))
    with np.errstate(all="ignore"):
        found = read(model, {}).sites.value("size")(points)
    np.testing.assert_allclose(found, np.hypot(*points), rtol=1e-15)
