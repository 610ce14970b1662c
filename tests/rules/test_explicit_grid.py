"""``grid=``: the midpoint rule on exactly the given box, and the honesty of its error."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy import special as special_jax
from numpyro import sample
from scipy import special, stats

import jaxbayes as jb
from jaxbayes._model.read import read

pytestmark = pytest.mark.filterwarnings("error::jaxbayes.GridWarning")
X, Y = np.array([1.0, 2.0, 3.0, 5.0]), np.array([0.5, 1.4, 1.1, 2.9])
DESIGN = np.column_stack([np.ones(4), X])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(2) / 9)
MEAN, SD = COVARIANCE @ DESIGN.T @ Y, np.sqrt(COVARIANCE.diagonal())
EVIDENCE = stats.multivariate_normal(cov=np.eye(4) + 9 * DESIGN @ DESIGN.T).logpdf(Y)


def line(x, y):
    a, b = sample("a", dist.Normal(0, 3)), sample("b", dist.Normal(0, 3))
    sample("y", dist.Normal(a + b * x, 1), obs=y)


def coin(heads):
    sample("heads", dist.Binomial(6, sample("p", dist.Uniform(0, 1))), obs=heads)


def fit_line(a=(-8, 8, 90), b=(-8, 8, 70)):
    """The sides are in posterior sds from the mean."""
    sides = zip("ab", MEAN, SD, (a, b))
    grid = {name: (m + low * s, m + high * s, n) for name, m, s, (low, high, n) in sides}
    return jb.fit(line, {"x": X, "y": Y}, grid=grid), grid


def true_error(post):
    found = np.array([[post[name].mean(), post[name].std()] for name in "ab"]).T
    return max(abs(post.log_evidence - EVIDENCE), (abs(found - [MEAN, SD]) / SD).max())


def test_it_is_the_textbook_sum_over_exactly_those_nodes():
    with pytest.warns(jb.GridWarning):
        post, grid = fit_line((-1, 2, 7), (-2, 2, 5))
    axes = [low + (high - low) * (np.arange(n) + 0.5) / n for low, high, n in grid.values()]
    a, b = (x.ravel() for x in np.meshgrid(*axes, indexing="ij"))
    logs = stats.norm(0, 3).logpdf([a, b]).sum(0) + stats.norm(a + b * X[:, None]).logpdf(
        Y[:, None]
    ).sum(0)
    weights = special.softmax(logs)

    assert post.evaluations == 35
    assert post.log_evidence == pytest.approx(
        special.logsumexp(logs) + np.log(np.prod([x[1] - x[0] for x in axes]))
    )
    assert post.grid.nodes["b"] == pytest.approx(b)
    assert np.exp(post.grid.log_weights) == pytest.approx(weights)
    assert post["a"].mean() == pytest.approx(weights @ a)
    assert post.expect(lambda a, b: a * b) == pytest.approx(weights @ (a * b))
    # The boundary cuts a cell as it does the draws, which are uniform within it.
    da, db = (x[1] - x[0] for x in axes)
    across = (np.arange(0.5, 2000) / 2000 - 0.5)[:, None]
    inside = np.clip((a + da * across - b) / db + 0.5, 0, 1).mean(axis=0)
    assert post.prob(lambda a, b: a > b) == pytest.approx(weights @ inside, abs=5e-4)
    assert post.derive(lambda a, b: a - b).mean() == pytest.approx(weights @ (a - b))


def test_a_good_box_is_exact_and_says_so():
    post = pickle.loads(pickle.dumps(fit_line()[0]))
    levels = np.array([0.025, 0.5, 0.9])

    assert true_error(post) <= post.error < 1e-8
    assert post["b"].ppf(levels) == pytest.approx(
        stats.norm(MEAN[1], SD[1]).ppf(levels), abs=1e-4 * SD[1]
    )


@pytest.mark.parametrize("weights", [(1, 2), (0, 3)])
def test_a_function_of_the_nodes_has_a_smooth_density(weights):
    exact = stats.norm(MEAN @ weights, np.sqrt(weights @ COVARIANCE @ weights))
    law = fit_line()[0].derive(lambda a, b: weights[0] * a + weights[1] * b)
    x = exact.ppf([0.1, 0.4, 0.8])

    assert law.pdf(x) == pytest.approx(exact.pdf(x), rel=0.03)
    assert np.ravel(law.hdi(0.9)) == pytest.approx(exact.interval(0.9), abs=0.05 * exact.std())


def test_draws_fill_the_cells():
    draws = fit_line()[0].sample(20_000, seed=0)["a"]

    assert len(np.unique(draws)) == 20_000
    assert stats.kstest(draws, stats.norm(MEAN[0], SD[0]).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("sides", "message"),
    [
        ({"a": (-8, 1.3, 90)}, "cuts the posterior off at 'a' above.*Widen"),
        ({"b": (-3, 8, 90)}, "cuts the posterior off at 'b' below"),
        ({"b": (20, 30, 90)}, "cuts the posterior off at 'b' below"),
        ({"b": (-8, 8, 6)}, "too coarse along .*'b' \\(6 cells\\).*more cells"),
        ({"a": (-900, 900, 90)}, "too coarse along 'a'"),
    ],
)
def test_a_bad_box_gets_a_warning_and_its_true_error(sides, message):
    with pytest.warns(jb.GridWarning, match=message) as caught:
        post, _ = fit_line(**sides)

    assert post.error == pytest.approx(true_error(post), rel=0.01)
    assert caught[0].filename == __file__


def test_the_error_is_never_much_too_small():
    rng = np.random.default_rng(0)
    for _ in range(25):
        sides = [
            (-rng.uniform(3.5, 8), rng.uniform(3.5, 8), int(rng.integers(12, 60))) for _ in "ab"
        ]
        with warnings.catch_warnings(action="ignore"):
            post, _ = fit_line(*sides)

        assert true_error(post) < 2 * post.error, sides


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (lambda: dist.Laplace(), stats.laplace()),
        (lambda: dist.Uniform(), stats.uniform()),
        (lambda: dist.Gamma(2.0), stats.gamma(2)),
        (lambda: jb.dist.Triangular(0.0, 0.3, 1.0), stats.triang(0.3)),
    ],
)
def test_the_error_allows_for_jumps_and_kinks(prior, law):
    rng, mean, sd = np.random.default_rng(1), law.mean(), law.std()
    for _ in range(10):
        reach = sd * rng.uniform(12, 20, 2)
        grid = {"v": (mean - reach[0], mean + reach[1], int(10 ** rng.uniform(2.5, 4)))}
        with warnings.catch_warnings(action="ignore"):
            post = jb.fit(lambda: sample("v", prior()), grid=grid)

        errors = post.log_evidence, (post["v"].mean() - mean) / sd, post["v"].std() / sd - 1
        assert np.abs(errors).max() < 2 * post.error, grid


def test_a_second_mode_outside_the_box_is_found():
    def model(y):
        sample("y", dist.Normal(sample("v", dist.Normal(0.5, 2)) ** 2, 0.1), obs=y)

    with pytest.warns(jb.GridWarning, match="'v' below 2.5"):
        assert jb.fit(model, {"y": 9.0}, grid={"v": (2.5, 3.5, 200)}).error > 0.3


def test_an_improper_posterior_has_no_good_box():
    with pytest.warns(jb.GridWarning, match="No box can hold"):
        assert jb.fit(lambda: sample("a", jb.dist.Flat()), grid={"a": (0, 1, 10)}).error == np.inf


@pytest.mark.parametrize("box", [(0, 1, 200), (-0.5, 1.5, 400)])
def test_mass_on_the_edge_of_the_support_is_no_cut(box):
    post = jb.fit(coin, {"heads": 0}, grid={"p": box})

    assert abs(post.log_evidence + np.log(7)) <= post.error < 1e-3
    assert post["p"].pdf(0.5) == pytest.approx(7 / 64, rel=1e-3)


def test_vector_and_integer_parameters():
    def model(y):
        mu = sample("mu", dist.Normal(0, 1).expand([2]))
        k = sample("k", dist.Categorical(jnp.array([0.25, 0.75])))
        sample("y", dist.Normal(mu[k], 1), obs=y)

    for extra in {}, {"k": (0, 1, 2)}, {"k": (-0.5, 1.5, 2), "mu[1]": (-8, 9, 50)}:
        post = jb.fit(model, {"y": 1.0}, grid={"mu": (-8, 8, 48)} | extra)

        assert post["k"].pmf(1) == pytest.approx(0.75)
        assert post["mu[1]"].mean() == pytest.approx(0.375)
    with pytest.raises(jb.JaxBayesError, match="one cell for each value"):
        jb.fit(model, {"y": 1.0}, grid={"mu": (-8, 8, 48), "k": (0, 1, 7)})


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([(0, 1, 5)], "must map each of \\['p'\\]"),
        ({}, "lacks 'p'"),
        ({"p": (0, 1, 5), "q": (0, 1, 5)}, "no parameter 'q'"),
        ({"p": (0, 1, 5), "heads": (0, 1, 5)}, "names 'heads'"),
        ({"p": (0, 1, 2_000_000_000)}, "limit is 1,000,000,000"),
        ({"p": (2, 3, 5)}, "zero at every node"),
        *[
            ({"p": side}, "must be \\(low, high, cells\\)")
            for side in [
                5,
                "abc",
                (0, 1),
                (1, 0, 5),
                (0, np.inf, 5),
                (0, np.nan, 5),
                (0, 1, 0),
                (0, 1, 2.5),
                ("0", 1, 5),
            ]
        ],
    ],
)
def test_a_malformed_grid_is_refused(grid, message):
    with pytest.raises(jb.JaxBayesError, match=message):
        jb.fit(coin, {"heads": 2}, grid=grid)


def two_modes(y, power):
    """With a negative weight, a term that is otherwise concave makes a second mode near 30."""
    mu = sample("mu", dist.Normal(0, 1))
    numpyro.factor("pull", -power * jax.nn.softplus(10 * (mu - 15)))
    sample("y", dist.Normal(0 * mu, 1), obs=y)


def test_log_concavity_is_judged_with_the_signs_of_the_data():
    box = {"mu": (-8, 8, 64)}
    assert jb.fit(two_modes, {"y": 0.0, "power": np.array([3.0, 0.0])}, grid=box).error < 1e-8
    with pytest.warns(jb.GridWarning, match="'mu' above 8"):
        jb.fit(two_modes, {"y": 0.0, "power": np.array([-3.5, 0.5])}, grid=box)


@pytest.mark.parametrize(
    ("term", "concave"),
    [
        (lambda a, x: x * a - jnp.exp(a * x), True),
        (lambda a, x: jnp.log(special_jax.ndtr(a * x)) - jnp.square(x - a), True),
        (lambda a, x: -jnp.exp(jnp.square(a)) * x**2, True),
        (lambda a, x: -jnp.exp(a) * x, False),
        (lambda a, x: -jnp.square(jnp.square(a) - x), False),
        (lambda a, x: -jnp.log1p(jnp.square(a - x)), False),
        (lambda a, x: -jnp.exp(-jnp.square(a - x)), False),
        (lambda a, x: jnp.where(a > x, 0.0, a), False),
        (lambda a, x: x / (a + 9), False),
    ],
)
def test_only_what_is_log_concave_is_proved_so(term, concave):
    def model(x):
        numpyro.factor("f", term(sample("a", dist.Normal(0, 1)), x))

    assert read(model, {"x": np.linspace(-1, 2, 20)}).is_log_concave == concave


@pytest.mark.parametrize("cells", [14, 16, 19])
def test_a_few_cells_that_suffice_get_their_true_error(cells):
    def model(y):
        sample("y", dist.Normal(sample("mu", dist.Normal(0, 1)), 1), obs=y)

    post = jb.fit(model, {"y": np.zeros(3)}, grid={"mu": (-4.6, 4.9, cells)})
    evidence = stats.multivariate_normal(cov=np.eye(3) + 1).logpdf(np.zeros(3))
    misses = [post.log_evidence - evidence, post["mu"].mean() / 0.5, post["mu"].std() / 0.5 - 1]
    assert 0.99 * np.abs(misses).max() <= post.error < 1e-3


def test_a_function_that_the_cells_cannot_resolve_is_as_right_as_the_grid_says():
    post = jb.fit(lambda: sample("x", dist.Beta(3.0, 2.0)), grid={"x": (0, 1, 2000)})
    steep = special.beta(3, 0.5) / special.beta(3, 2)

    assert post.expect(lambda x: (1 - x) ** -1.5) == pytest.approx(steep, rel=post.error)
    assert post.derive(lambda x: (1 - x) ** -1.5).mean() == pytest.approx(steep, rel=post.error)
    assert post.expect(lambda x: (1 - x) ** -2.5) == np.inf
    assert np.isnan(post.derive(lambda x: 1 / (x - 0.5)).mean())


def test_a_mean_that_lies_beyond_the_box_is_not_cut_off():
    post = jb.fit(lambda: sample("x", dist.Normal()), grid={"x": (-7, 7, 200)})
    assert post.expect(lambda x: jnp.exp(5 * x)) == pytest.approx(np.exp(12.5), rel=1e-6)


def test_an_integer_on_the_grid_has_functions_with_exact_tables():
    def model():
        sample("k", dist.Binomial(6, 0.3))
        sample("x", dist.Normal())

    post = jb.fit(model, grid={"x": (-8, 8, 100)})
    assert post.derive(lambda k: k * k).cdf(4) == pytest.approx(stats.binom(6, 0.3).cdf(2))


@pytest.mark.parametrize("cells", [30, 1100])
def test_quick_quantiles_of_a_curve_on_a_coarse_grid_and_a_large_one(cells):
    solution = fit_line((-8, 8, cells), (-8, 8, cells))[0].fitted_model.solution
    q, sd = np.array([0.05, 0.5, 0.95]), np.sqrt(COVARIANCE.sum())
    quantiles = solution.rule.rough_quantiles(lambda points: points.sum(axis=0), q)

    assert quantiles == pytest.approx(stats.norm(MEAN.sum(), sd).ppf(q), abs=0.01 * sd)
    assert solution.bulk.mean(axis=1) == pytest.approx(MEAN, abs=0.3 * SD.min())


def test_a_box_cannot_hold_a_moment_that_diverges():
    def model():
        sample("x", dist.StudentT(2.0))

    with pytest.warns(jb.GridWarning, match="error is inf.*cuts the posterior off at 'x'"):
        jb.fit(model, grid={"x": (-50, 50, 1000)})


def test_impossible_data_are_not_blamed_on_the_box():
    def model(y):
        sample("y", dist.Uniform(0, sample("top", dist.Uniform(0, 1))), obs=y)

    with pytest.raises(jb.ImpossibleDataError):
        jb.fit(model, {"y": 2.0}, grid={"top": (0, 1, 10)})


def test_a_far_tail_keeps_its_digits():
    post = jb.fit(lambda: sample("b", dist.Normal()), grid={"b": (-10, 10, 200)})
    assert post["b"].sf(8.0) == pytest.approx(stats.norm.sf(8.0), rel=1e-4, abs=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_box_on_so_many_rows_that_its_modes_come_from_a_subsample(seed):
    def model(x, y):
        sample("y", dist.StudentT(4, sample("slope", dist.Normal()) * x), obs=y)

    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=100_000), rng.standard_t(4, size=100_000)
    post = jb.fit(model, {"x": x, "y": y}, grid={"slope": (-0.04, 0.04, 40)})
    slopes = np.linspace(-0.039, 0.039, 40)
    logs = [stats.t.logpdf(y - b * x, 4).sum() + stats.norm.logpdf(b) for b in slopes]
    assert post.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(0.002), abs=1e-6)
