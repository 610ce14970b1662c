"""The fit, and what a posterior says of its parameters."""

import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import ANSWERS, FLIGHTS, alone, challenger, coin, linear_case, o_rings, salary
from scipy import special, stats

import jaxbayes as jb


@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_challenger_summary(name):
    row, sd = challenger().summary().loc[name], ANSWERS[f"challenger.{name}.sd"]
    columns = {"mean": "mean", "sd": "sd", "2.5%": "q025", "50%": "q500", "97.5%": "q975"}
    for column, key in columns.items():
        aim = 1e-5 if "%" in column else 1e-6
        assert row[column] == pytest.approx(ANSWERS[f"challenger.{name}.{key}"], abs=aim * sd)


def test_challenger_evidence_mode_and_correlation():
    post = challenger()
    assert post.log_evidence == pytest.approx(ANSWERS["challenger.log_evidence"], abs=1e-6)
    for name, value in post.mode().items():
        assert value == pytest.approx(
            ANSWERS[f"challenger.mode_{name}"], abs=1e-7 * post[name].std()
        )
    assert post.corr().loc["alpha", "beta"] == pytest.approx(
        ANSWERS["challenger.correlation"], abs=1e-6
    )


def test_monty_hall():
    def monty(opened):
        car = numpyro.sample("car", dist.Categorical(jnp.ones(3) / 3))
        host = jnp.array([[0, 0.5, 0.5], [0, 0, 1], [0, 1, 0]])
        numpyro.sample("opened", dist.Categorical(host[car]), obs=opened)

    post = jb.fit(monty, {"opened": 1})
    assert post["car"].pmf([0, 1, 2]) == pytest.approx([1 / 3, 0, 2 / 3], abs=1e-7)
    assert post.mode() == {"car": 2}
    assert post["car"].hdi(0.9) == [(0, 0), (2, 2)]


def test_grid_holds_the_nodes_by_site():
    _, post, mean, _ = linear_case(2)
    nodes, log_weights = post.grid
    assert special.logsumexp(log_weights) == pytest.approx(0, abs=1e-12)
    assert np.exp(log_weights) @ nodes["w"] == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize(("d", "aim"), [(3, 1e-6), (5, 1e-3)])
def test_covariance_and_mode_of_a_gaussian(d, aim):
    _, post, mean, cov = linear_case(d)
    sd = np.sqrt(np.diag(cov))
    assert np.abs((post.cov().to_numpy() - cov) / np.outer(sd, sd)).max() < 2 * aim
    assert np.abs((post.mode()["w"] - mean) / sd).max() < 1e-7


def test_a_covariance_that_does_not_exist():
    def model():
        numpyro.sample("wild", dist.StudentT(1.5))
        numpyro.sample("tame", dist.Normal(0, 2))

    post = jb.fit(model)
    np.testing.assert_allclose(post.cov(), [[np.inf, np.nan], [np.nan, 4]], rtol=1e-5)
    np.testing.assert_allclose(post.corr(), [[np.nan, np.nan], [np.nan, 1]])


@pytest.mark.parametrize(
    ("distribution", "mode", "unit"),
    [
        (dist.TruncatedNormal(3.0, 1.0, low=2.0, high=7.0), 3, 1),
        (dist.LogNormal(0.0, 3.0), np.exp(-9), np.exp(-9)),
        (dist.Beta(0.5, 2.0), 0, 0),
        (dist.HalfNormal(2.0), 0, 0),
        (jb.dist.Triangular(0.0, 1.0, 4.0), 1, 1),
        (dist.Poisson(1234.5), 1234, 0),
    ],
)
def test_the_mode_is_in_the_models_own_units(distribution, mode, unit):
    assert alone(distribution).mode()["x"] == pytest.approx(mode, abs=1e-7 * unit)


def test_modes_on_edges():
    def slanted():
        a, b = numpyro.sample("a", dist.Normal(0, 1)), numpyro.sample("b", dist.Normal(0, 2))
        numpyro.factor("cut", jnp.where(a + b > 1, 0, -jnp.inf))

    assert jb.fit(slanted).mode() == pytest.approx({"a": 0.2, "b": 0.8}, abs=2e-7)
    assert jb.fit(salary, {"friend": 93.0}).mode()["offer"] == pytest.approx(98, abs=1e-7)
    assert alone(dist.Uniform(1.0, 3.0)).mode()["x"] == pytest.approx(2, abs=0.1)


def test_the_mode_is_the_higher_peak_and_not_the_heavier():
    parts = dist.Normal(jnp.array([0.0, 30.0]), jnp.array([2.0, 0.1]))
    post = alone(dist.MixtureSameFamily(dist.Categorical(jnp.array([0.9, 0.1])), parts))
    assert post.mode()["x"] == pytest.approx(30, abs=1e-7)
    assert post["x"].mode() == pytest.approx(30, abs=1e-5)


def test_the_mode_of_an_integer_on_a_ridge():
    seen = np.array([21, 25, 18, 23, 27])

    def model():
        n, p = numpyro.sample("n", dist.Poisson(60.0)), numpyro.sample("p", dist.Uniform(0, 1))
        numpyro.sample("seen", dist.Binomial(n, p), obs=seen)

    n = np.arange(27, 200)
    best = seen.mean() / n
    profile = stats.poisson.logpmf(n, 60) + stats.binom.logpmf(seen[:, None], n, best).sum(axis=0)
    at = profile.argmax()
    assert jb.fit(model).mode() == pytest.approx({"n": n[at], "p": best[at]}, abs=1e-8)


def test_printouts_show_the_table_and_keep_names_as_text():
    post = jb.fit(lambda: numpyro.sample("<b>&", dist.Normal(1e-12, 1e-15)))
    assert "<b>&" in str(post) and "1.000e-15" in str(post)
    assert "&lt;b&gt;&amp;" in post._repr_html_() and "<b>" not in post._repr_html_()
    assert all(
        text in str(challenger()) for text in ("-0.11918", "log evidence -18.046309", "error")
    )


def test_a_posterior_is_immutable_and_pickles():
    data = {name: column.copy() for name, column in FLIGHTS.items()}
    post = jb.fit(o_rings, data)
    data["x"][:] = 0
    with pytest.raises(AttributeError):
        post.error = 0
    post.grid.log_weights[:] = 0
    copy = pickle.loads(pickle.dumps(post))
    assert (
        copy["theta[0]"].median() == post["theta[0]"].median() == challenger()["theta[0]"].median()
    )


def test_unknown_names_list_the_known_ones():
    for name in ("gamma", 0):
        with pytest.raises(jb.JaxBayesError, match="'alpha', 'beta'"):
            challenger()[name]
    with pytest.raises(jb.JaxBayesError, match="observed"):
        challenger()["failures[0]"]
    assert "theta[3]" in challenger() and "gamma" not in challenger()


@pytest.mark.parametrize(
    "options",
    [
        {"tol": 0},
        {"tol": np.nan},
        {"tol": "tight"},
        {"progress": "yes"},
        {"tol": 1e-3, "grid": {"p": (0, 1, 9)}},
    ],
)
def test_bad_options(options):
    with pytest.raises(jb.JaxBayesError, match=next(iter(options))):
        jb.fit(coin, {"flips": 5, "heads": 4}, **options)


def test_a_tolerance_is_met_or_refused():
    assert jb.fit(coin, {"flips": 5, "heads": 4}, tol=1e-10).error <= 1e-10
    with pytest.raises(jb.AccuracyError):
        jb.fit(coin, {"flips": 5, "heads": 4}, tol=1e-18)


@pytest.mark.parametrize("progress", [True, False, None])
def test_a_bar_shows_only_when_asked_outside_a_terminal(progress, capsys):
    jb.fit(coin, {"flips": 5, "heads": 4}, progress=progress)
    assert ("evaluations" in capsys.readouterr().err) == bool(progress)


@pytest.mark.parametrize("wanted", [None, False])
def test_a_slow_question_shows_its_error_unless_the_fit_was_quiet(wanted, monkeypatch):
    shown = []

    class Bar:
        def __init__(self, desc, **options):
            self.set_postfix_str = lambda note, refresh: shown.append((desc, note))
            self.update = self.close = lambda *_: None

    monkeypatch.setattr("tqdm.tqdm", Bar)
    monkeypatch.setattr("jaxbayes._core.progress.QUIET_SECONDS", 0)
    post = jb.fit(coin, {"flips": 5, "heads": 4}, progress=wanted)
    assert post.derive(lambda p: p**2).mean() == pytest.approx(30 / 56)
    with_errors = {label for label, note in shown if note.startswith("error ")}
    assert with_errors == (set() if wanted is False else {"Fitting", "Working"})
    assert bool(shown) == (wanted is None)


def test_fitting_and_printing_import_nothing_slow():
    script = (
        "import sys, numpyro, numpyro.distributions as dist; before = set(sys.modules);"
        "import jaxbayes as jb; str(jb.fit(lambda: numpyro.sample('x', dist.Normal())));"
        "print({'pandas', 'matplotlib', 'scipy.stats', 'arviz'} & set(sys.modules) - before)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "set()"
