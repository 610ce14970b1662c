"""What a user holds: a fitted model, with each question passed on to its own module.

The larger modules are imported on first use, which keeps them out of the time to a first fit.
"""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxbayes._inference import arrays, checks, derived, summary, text
from jaxbayes._inference.fitted import FittedModel, free_parameters
from jaxbayes._inference.marginal import Marginal
from jaxbayes._inference.mode import joint_mode
from jaxbayes._jax.placement import keeps_devices
from jaxbayes._model import variants
from jaxbayes._model.target import Target
from jaxbayes._model.tracing import frames
from jaxbayes._solution.solution import Solution
from jaxbayes.errors import JaxBayesError

if TYPE_CHECKING:
    import pandas as pd

    from jaxbayes._analysis.loo import LeaveOneOut
    from jaxbayes._inference.predict import Prediction


class Nodes(NamedTuple):
    """The weighted nodes that `Posterior.grid` and `Posterior.cells` give.

    Examples
    --------
    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(flips, heads=None):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(flips, p), obs=heads)
    >>> jb.fit(coin, {"flips": 2, "heads": 1}, grid={"p": (0, 1, 100)}).grid.nodes["p"][:2]
    array([0.005, 0.015])
    """

    nodes: Mapping[str, np.ndarray]
    """Each parameter's values in the model's own units, with one row a node."""
    log_weights: np.ndarray
    """The log of each node's share of the mass."""


@keeps_devices
class Posterior:
    """The posterior of a model, as ``jb.fit`` returns it. It never changes.

    Index it by name, as in ``post["alpha"]``, ``post["m[0, 1]"]`` or ``post["u[Paris]"]``, for the
    `Marginal` of a latent or deterministic site. A function given to a method is written with
    ``jax.numpy`` for one point, and receives the sites that its arguments name. A method that runs
    the model again raises `JaxBayesError` if the model has changed since the fit.

    Examples
    --------
    The examples of the methods go on from this one.

    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def line(x, y=None):
    ...     a = numpyro.sample("a", dist.Normal(0, 1))
    ...     b = numpyro.sample("b", dist.Normal(0, 1))
    ...     numpyro.sample("y", dist.Normal(a + b * x, 1), obs=y)
    >>> post = jb.fit(line, {"x": [-1.0, -1.0, 1.0, 1.0], "y": [0.5, 1.5, 3.5, 4.5]})
    >>> print(f"{post['b'].mean():.4f} {post.log_evidence:.4f}")
    1.2000 -9.1852
    """

    __slots__ = ("fitted_model",)
    fitted_model: FittedModel
    """Internal, and free to change: the one way in for the package's own plots and analyses."""

    def __init__(self, fitted_model: FittedModel) -> None:
        object.__setattr__(self, "fitted_model", fitted_model)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Posterior cannot be changed. Use update, condition or a new fit.")

    def __reduce__(self) -> tuple[Any, ...]:
        from jaxbayes._api.storage.record import record_of, restore

        return restore, (record_of(self.fitted_model),)

    def save(self, path: "str | PathLike[str]") -> None:
        """Store the posterior with its model, for ``jb.load`` in any process or later release.

        Parameters
        ----------
        path : str or path
            The file to write, or to replace.

        Raises
        ------
        JaxBayesError
            If the model or its data hold something that cannot be stored, such as an open file.

        Examples
        --------
        >>> post.save("line.jaxbayes")
        >>> jb.load("line.jaxbayes").names
        ['a', 'b']
        """
        from jaxbayes._api.storage.files import save

        save(self, path)

    @property
    def _target(self) -> Target:
        return self.fitted_model.target

    @property
    def _devices(self) -> Any:
        return self._target.source.devices

    @property
    def _quiet(self) -> bool:
        return self.fitted_model.options.quiet

    @property
    def _solution(self) -> Solution:
        return self.fitted_model.solution

    @property
    def names(self) -> list[str]:
        """The names of the scalar parameters, with positions and not labels."""
        return list(self._target.names)

    @property
    def log_evidence(self) -> float:
        """The log of the marginal likelihood, with every constant kept.

        That of a sampled posterior is ``nan`` if it cannot be found, and printing it says why.
        """
        return float(self._solution.log_evidence)

    @property
    def error(self) -> float:
        """The worst numerical error of the log evidence in nats, and of each mean and sd in sds."""
        return float(self._solution.error)

    @property
    def method(self) -> str:
        """How the posterior was integrated, as a phrase for people."""
        return self._solution.method

    @property
    def diagnostics(self) -> "pd.DataFrame | None":
        """Each scalar's ``r_hat``, ``ess_bulk``, ``ess_tail`` and ``error``, if it was sampled.

        It is None for any other posterior.
        """
        if (draws := self._solution.draws) is None or draws.diagnostics is None:
            return None
        import pandas as pd

        columns = draws.diagnostics._asdict() | {"error": draws.errors}
        return pd.DataFrame(columns, self.fitted_model.shown_names)

    @property
    def evaluations(self) -> int:
        """How many times the fit evaluated the density."""
        return int(self._solution.evaluations)

    @property
    def grid(self) -> Nodes:
        """The `Nodes` of the fit: ``nodes`` by site, and ``log_weights``, whose logsumexp is 0.

        Where effects were integrated out, they cover the hyperparameters alone. But a model of up
        to 12 parameters with Gaussian effects lists them all, on scattered nodes.
        """
        return Nodes(*self.fitted_model.grid_nodes())

    @property
    def cells(self) -> Nodes:
        """`grid` in an explicit grid's own shape, with an axis for each of `names`.

        A cell of zero density has a log weight of ``-inf``.
        """
        from jaxbayes._analysis.cells import shaped

        return Nodes(*shaped(self.fitted_model))

    def __getitem__(self, name: str) -> Marginal:
        if not isinstance(name, str):
            raise checks.unknown(name, self.names, "parameter")
        return derived.marginal(self.fitted_model, name)

    def __contains__(self, name: Any) -> bool:
        try:
            return self._target.sites[self._target.sites.locate(name)[0]].role != "observed"
        except JaxBayesError:
            return False

    def summary(
        self, prob: float = 0.95, *, sites: Iterable[str] | None = None, tol: float | None = None
    ) -> "pd.DataFrame":
        """Tabulate the marginals of the parameters, or of other sites.

        Parameters
        ----------
        prob : float, optional
            The mass of the equal-tailed interval.
        sites : str or iterable of str, optional
            Latent or deterministic sites, or elements of them. By default, the parameters.
        tol : float, optional
            The largest error allowed. Unless the fit had as small a ``tol``, it is made again.

        Returns
        -------
        DataFrame
            A row for each scalar: its mean, its sd, and its median between the interval's ends.
            ``attrs["error"]`` is the largest `Marginal.error` of a row.

        Raises
        ------
        JaxBayesError
            If a site is unknown, or ``prob`` is not a probability.
        AccuracyError
            If the answer cannot be found to the accuracy that the fit was held to.

        Examples
        --------
        >>> post.summary(0.9).round(2)
           mean    sd    5%  50%   95%
        a   2.0  0.45  1.26  2.0  2.74
        b   1.2  0.45  0.46  1.2  1.94
        """
        q, tol = summary.levels(prob), checks.tolerance(tol)
        names, rows = arrays.site_rows(self.fitted_model.within(tol), sites, q)
        return summary.frame(rows, names, q, tol)

    def mode(self) -> dict[str, Any]:
        """Find where the density in the model's own units is highest.

        Returns
        -------
        dict
            The value of each latent site that is not fixed.

        Raises
        ------
        TooManyParametersError
            If there are more than 40 parameters.

        Examples
        --------
        >>> print(f"{post.mode()['b']:.4f}")
        1.2000
        """
        parameters = free_parameters(self._target, joint_mode(self.fitted_model)[:, None])
        return {name: values[0] for name, values in parameters.items()}

    def cov(self) -> "pd.DataFrame":
        """Find the covariances of the scalar parameters.

        Returns
        -------
        DataFrame
            Square and labelled. A covariance that does not exist is ``inf`` or ``nan``.

        Raises
        ------
        TooManyParametersError
            If there are more than about 2,000 coupled effects.

        Examples
        --------
        >>> print(f"{post.cov().loc['a', 'a']:.4f}")
        0.2000
        """
        return self._square(derived.covariance(self.fitted_model)[0])

    def corr(self) -> "pd.DataFrame":
        """Find the correlations of the scalar parameters.

        Returns
        -------
        DataFrame
            Square and labelled, with ``nan`` for a scalar that has no finite sd.

        Raises
        ------
        TooManyParametersError
            As for `cov`.

        Examples
        --------
        >>> print(f"{abs(post.corr().loc['a', 'b']):.4f}")
        0.0000
        """
        return self._square(derived.covariance(self.fitted_model)[1])

    def _square(self, values: np.ndarray) -> "pd.DataFrame":
        import pandas as pd

        names = self.fitted_model.shown_names
        return pd.DataFrame(values, index=names, columns=names)

    def expect(self, f: Callable[..., Any]) -> Any:
        """Find the posterior mean of a function, on nodes that are refined as the function needs.

        Parameters
        ----------
        f : callable
            A scalar or array function of sites, such as ``lambda a, b: a * b``.

        Returns
        -------
        float or ndarray
            In the shape of ``f``. A mean that does not exist is ``inf`` or ``nan``.

        Raises
        ------
        JaxBayesError
            If an argument names no site, or ``f`` is NaN where the posterior has mass.
        AccuracyError
            If the answer cannot be found to the accuracy that the fit was held to.

        Examples
        --------
        >>> print(f"{post.expect(lambda a, b: a * b):.4f}")
        2.4000
        """
        return derived.expect(self.fitted_model, f)

    def prob(self, event: Callable[..., Any]) -> float:
        """Find the posterior probability of an event. A rare one keeps its relative accuracy.

        Parameters
        ----------
        event : callable
            A boolean function of sites. Join conditions with ``&``, ``|`` and ``~``.

        Returns
        -------
        float
            The probability.

        Raises
        ------
        JaxBayesError
            If an argument names no site, or the function is not boolean.
        AccuracyError
            If no digit of it can be given. The message then has an upper bound.

        Examples
        --------
        >>> print(f"{post.prob(lambda a, b: b > a):.4f}")
        0.1030
        """
        return derived.prob(self.fitted_model, event)

    def derive(self, f: Callable[..., Any]) -> Any:
        """Find the distribution of a derived quantity.

        Parameters
        ----------
        f : callable
            A scalar or array function of sites, such as ``lambda a, b: -a / b``.

        Returns
        -------
        Marginal or Derived
            A `Marginal` for a scalar. An array gives a `Derived`, which has one for each element.

        Raises
        ------
        JaxBayesError
            If an argument names no site, or ``f`` is NaN where the posterior has mass.

        Examples
        --------
        >>> total = post.derive(lambda a, b: a + b)
        >>> print(f"{total.mean():.4f} {total.var():.4f}")
        3.2000 0.4000
        """
        return arrays.derive(self.fitted_model, f)

    def predict(self, data: Any = None, *, series: bool = False) -> "Prediction":
        """Predict the outcomes and deterministic sites. A censored site gives its uncensored value.

        Parameters
        ----------
        data : mapping or DataFrame, optional
            New inputs, or by default the fitted ones. Omitted scalars keep their fitted values. An
            outcome that is given is held at its value for all that depends on it.
        series : bool, optional
            Whether the inputs are a series of their own, with its own start, means, running sums
            and effects of rows.

        Returns
        -------
        Prediction
            A mapping from each predicted scalar to its `Marginal`.

        Raises
        ------
        DataError
            If an input is missing or invalid. Also if, without ``series``, a row's prediction would
            depend on which other rows are asked for, as when the model centres a column.

        Examples
        --------
        >>> y = post.predict({"x": [0.0, 2.0]})["y[1]"]
        >>> print(f"{y.mean():.4f} {y.var():.4f}")
        4.4000 2.0000
        """
        from jaxbayes._inference.predict import predict

        return predict(self.fitted_model, data, series)

    def sample(
        self, n: int, *, seed: int | np.random.Generator, sites: Iterable[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Make independent draws, or shuffle those of a sampled posterior, repeating if need be.

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or numpy.random.Generator
            The same integer gives the same draws.
        sites : iterable of str, optional
            By default, all that are not observed.

        Returns
        -------
        dict
            An array ``(n, *shape)`` for each site.

        Raises
        ------
        JaxBayesError
            If a site is unknown, or ``n`` or ``seed`` is not a whole number from 0.

        Examples
        --------
        >>> post.sample(1000, seed=0)["b"].shape
        (1000,)
        """
        return derived.sample(self.fitted_model, n, seed, sites)

    def condition(self, /, **values: Any) -> "Posterior":
        """Fix some parameters.

        Parameters
        ----------
        **values
            By site. Fix one element with ``**{"beta[0]": 1.5}``.

        Returns
        -------
        Posterior
            Of the other parameters. Its log evidence is the joint log density of the data and of
            the fixed values.

        Raises
        ------
        JaxBayesError
            If a name is no parameter, a value has the wrong shape, or no parameter is left free.

        Examples
        --------
        >>> post.condition(a=0.0).names
        ['b']
        """
        target = variants.conditioned(self._target, **values)
        if target.count > 1:
            raise JaxBayesError(f"Give each of {list(values)} one value, of its site's own shape.")
        if not target.axes:
            raise JaxBayesError(
                "Every parameter is fixed, so no posterior is left. Leave one free."
            )
        return Posterior(self.fitted_model.again(target))

    def update(self, data: Any) -> "Posterior":
        """Add further rows.

        Parameters
        ----------
        data : mapping or DataFrame
            The new rows. Scalars that it leaves out carry over.

        Returns
        -------
        Posterior
            Equal to a fit of all the rows, evidence included.

        Raises
        ------
        DataError
            If the new rows would change the prior, or their values the earlier terms, as by
            centring a column on its mean.

        Examples
        --------
        >>> print(f"{post.update({'x': [0.0], 'y': [5.0]})['a'].mean():.4f}")
        2.5000
        """
        return Posterior(self.fitted_model.again(variants.extended(self._target, data)))

    def loo(self) -> "LeaveOneOut":
        """Cross-validate by leaving each row out: exactly, or by Pareto-smoothed weights on draws.

        Returns
        -------
        LeaveOneOut
            With ``elpd``, ``se``, ``pointwise`` and ``pit``. A row without which the posterior is
            improper is ``nan``, and a warning names it.

        Raises
        ------
        JaxBayesError
            If the model observes nothing.

        Examples
        --------
        >>> post.loo().pointwise.round(2).tolist()
        [-1.25, -1.58, -1.25, -2.58]
        """
        from jaxbayes._analysis.loo import loo

        return loo(self.fitted_model)

    def sensitivity(self, *, power: float | None = None) -> "pd.DataFrame":
        """Find how each mean and sd moves as the prior, or the likelihood, is raised to a power.

        Parameters
        ----------
        power : float, optional
            The power whose moves are wanted, from two new fits. By default the result is the slopes
            against the log of the power, at 1, which need no fit.

        Returns
        -------
        DataFrame
            A row for each scalar. ``prior_mean``, ``prior_sd``, ``likelihood_mean`` and
            ``likelihood_sd`` are in posterior sds, and ``reading`` puts them in words.

        Raises
        ------
        JaxBayesError
            If ``power`` is not a positive number.
        AccuracyError
            If the answer cannot be found to the accuracy that the fit was held to.

        Notes
        -----
        A part has little influence if its slope is under 0.2 on the mean and 0.1 on the sd. The
        reading is "the data dominate" if the prior has little, "prior-data conflict" if the two lie
        over 2 of their joint sds apart, "the prior dominates" if the likelihood has little, and
        otherwise "the prior and the data both count". The prior is the density in model units.

        Examples
        --------
        >>> post.sensitivity()["reading"].tolist()
        ['prior-data conflict', 'the prior and the data both count']
        """
        from jaxbayes._analysis.sensitivity import sensitivity

        return sensitivity(self.fitted_model, power).rename(index=self.fitted_model.labels.shown)

    def next_test(
        self,
        candidates: Iterable[Any],
        *,
        about: str | Iterable[str] | None = None,
        series: bool = False,
    ) -> "pd.DataFrame":
        """Rate experiments by what they are expected to tell about the parameters.

        Parameters
        ----------
        candidates : iterable or DataFrame
            Inputs like that of `predict`, or one in each row.
        about : str or iterable of str, optional
            The parameters of interest. By default, all.
        series : bool, optional
            As in `predict`.

        Returns
        -------
        DataFrame
            The ``information_gain`` of each candidate and its ``error``, in nats.

        Raises
        ------
        AccuracyError
            If a candidate's outcomes have over 65,536 joint values, which is sixteen binary ones or
            three continuous ones. With ``about``, slanted hard edges can cause it too.
        TooManyParametersError
            If ``about`` is given, and the model has more than 64 parameters.
        JaxBayesError
            If the outcomes depend on each other given the parameters, or one has a point mass.

        Notes
        -----
        A censored site gets the gain of seeing its uncensored value. Noise with hard edges, such as
        uniform noise, gives an ``error`` of about 3e-3.

        Examples
        --------
        >>> post.next_test([{"x": [0.0]}, {"x": [2.0]}])["information_gain"].round(3).tolist()
        [0.091, 0.347]
        """
        from jaxbayes._analysis.design.next_test import next_test

        if about is not None:
            about = list(map(self.fitted_model.labels.positional, checks.names(about)))
        candidates = frames.single_rows(candidates)
        return next_test(self.fitted_model, candidates, about, series)

    def band(
        self,
        curve: Callable[..., Any] | str,
        xs: Any = None,
        *,
        prob: float = 0.95,
        over: str | None = None,
        at: Mapping[str, Any] | None = None,
        series: bool = False,
        tol: float | None = None,
    ) -> "pd.DataFrame":
        """Find the median and equal-tailed interval of a curve, at many inputs.

        It is as accurate as a prediction, but the band of a function aims for 1e-3 sd where there
        are edges or kinks.

        Parameters
        ----------
        curve : callable or str
            A function of sites and of one more argument, its input. Or the name of an outcome or
            of a deterministic site.
        xs : array_like, optional
            The inputs. By default they span the data.
        prob : float, optional
            The mass of the interval at each input.
        over : str, optional
            The column of the data that the input stands for, if there are several. It may hold
            labels, or be itself observed.
        at : mapping, optional
            For a site, the values or labels of the other columns. By default, their medians.
        series : bool, optional
            As in `predict`.
        tol : float, optional
            As in `summary`.

        Returns
        -------
        DataFrame
            A row for each input. The quantiles are within ten times ``attrs["error"]``, in sds.

        Raises
        ------
        JaxBayesError
            If it is unclear which argument or column is the input.
        AccuracyError
            If the band cannot meet its ``tol``, or the fit's.

        Examples
        --------
        >>> post.band(lambda a, b, x: a + b * x, [0.0, 2.0])["50%"].round(3).tolist()
        [2.0, 4.4]
        """
        import pandas as pd

        from jaxbayes._analysis.band import BandCurve

        q, tol = summary.levels(prob), checks.tolerance(tol)
        band = BandCurve(self.fitted_model.within(tol), curve, over, at, series)
        x = band.inputs(xs)
        index = pd.Index(band.shown(band.over, x), name=band.argument or band.over)
        return summary.frame(band.quantiles(x, q), index, q, tol)

    def to_arviz(self, *, draws: int = 4000, seed: int = 0) -> Any:
        """Export independent draws, their predictions and log likelihood by row, and the data.

        The draws are dealt into four chains, so that r-hat is defined. A sampled posterior gives
        its own chains, thinned to no more than ``draws``. Labels become coordinates, and masked
        rows are left out. The evidence, error and method are attributes.

        Parameters
        ----------
        draws : int, optional
            The number of draws in all.
        seed : int, optional
            The same seed gives the same draws.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            The first under ArviZ 0.23 and the second under 1.x, with the groups ``posterior``,
            ``posterior_predictive``, ``log_likelihood`` and ``observed_data``.

        Raises
        ------
        ImportError
            If ArviZ is not installed.

        Examples
        --------
        >>> post.to_arviz(draws=400).posterior["b"].shape
        (4, 100)
        """
        from jaxbayes._analysis.arviz import to_arviz

        return to_arviz(self.fitted_model, draws, seed)

    def _report(self) -> tuple[text.Rows, str]:
        names = self.fitted_model.shown_names
        rows = [[name, *self[name].table_cells()] for name in names[: text.MOST_PRINTED]]
        footer = (
            f"log evidence {self.log_evidence:.6f}, numerical error {self.error:.0e}, "
            f"{self.evaluations:,} evaluations by {self.method}"
        )
        if (draws := self._solution.draws) and draws.errors.max() >= self.error:
            footer += f"\nThe largest error is that of {names[draws.errors.argmax()]}, in its sds."
        if draws and draws.no_evidence:
            footer += f"\nThe error is that of the moments alone: {draws.no_evidence}."
        return [text.HEADER, *rows], "\n".join([*text.more(len(names) - len(rows)), footer])

    def __repr__(self) -> str:
        return text.plain(*self._report())

    def _repr_html_(self) -> str:
        return text.html(*self._report())
