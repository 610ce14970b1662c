"""The ways in: fit one data set, fit many, or take the prior."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxbayes._api.many import keyed, solve_many
from jaxbayes._api.posterior import Posterior
from jaxbayes._core.progress import Progress
from jaxbayes._inference import checks
from jaxbayes._inference.fitted import fit_target
from jaxbayes._model.read import read, read_many_on, read_on
from jaxbayes._solver.requested import Options
from jaxbayes.errors import ImproperPosteriorError, JaxBayesError


def fit(
    model: Callable[..., Any],
    data: Any = None,
    *,
    labels: Mapping[str, Any] | None = None,
    method: str = "auto",
    seed: int = 0,
    tol: float | None = None,
    grid: Mapping[str, tuple[float, float, int]] | None = None,
    progress: bool | None = None,
    devices: Any = None,
) -> Posterior:
    """Find the posterior of a NumPyro model, by numerical integration or, if asked, by sampling.

    Parameters
    ----------
    model : callable
        An ordinary NumPyro model. Its unobserved sample sites are the parameters.
    data : mapping or DataFrame, optional
        The model's arguments by name. A DataFrame may have other columns too. A column of text
        or of categories reaches the model as integer codes, and labels the sites that it indexes.
    labels : mapping, optional
        A list of labels for each of some other sites, as ``{"beta": ["age", "dose"]}``, or for a
        column of integer codes. A site with several axes takes a list or None for each.
    method : {"auto", "nuts"}, optional
        By default the posterior is integrated. "nuts" samples it, which suits any number of
        parameters, gives fewer digits, and can miss a mode without a sign.
    seed : int, optional
        Of the chains, for ``method="nuts"``.
    tol : float, optional
        A bound on ``post.error``, which is met or else `AccuracyError` is raised.
    grid : mapping, optional
        ``{name: (low, high, cells)}`` for every parameter: the midpoint rule on exactly that box,
        in the model's own units. It excludes ``tol``.
    progress : bool, optional
        Whether to show a bar. By default one appears after a second, in a terminal or a notebook,
        as it does for a later question unless this is False.
    devices : sequence of jax.Device, optional
        The devices to spread the grid over. By default, JAX's default device. If they belong to
        several processes, each of those must make the same call.

    Returns
    -------
    Posterior
        With its ``error`` and ``log_evidence``.

    Raises
    ------
    DataError
        If the data cannot be read or, as `ImpossibleDataError`, the model cannot produce them.
    ImproperPosteriorError
        If the posterior does not integrate.
    TooManyParametersError
        If more than 12 parameters are coupled, and cannot be integrated out.
    AccuracyError
        If ``tol`` is missed or, without it, the error is too large to be of use.

    Warns
    -----
    GridWarning
        If ``grid`` cuts the posterior off, or is too coarse.

    Examples
    --------
    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(heads):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(100, p), obs=heads)
    >>> post = jb.fit(coin, {"heads": 78})
    >>> print(f"{post['p'].mean():.5f} {post.log_evidence:.5f}")
    0.77451 -4.61512
    """
    options = _options(method, seed, tol, grid, devices)._replace(quiet=progress is False)
    with (
        Progress(progress) as tick,
        read_on(devices, model, data, tol, grid, labels=labels) as target,
    ):
        return Posterior(fit_target(target, options, tick))


def fit_many(
    model: Callable[..., Any],
    datasets: Iterable[Any],
    *,
    labels: Mapping[str, Any] | None = None,
    method: str = "auto",
    seed: int = 0,
    tol: float | None = None,
    progress: bool | None = None,
    devices: Any = None,
) -> Any:
    """Fit one model to many data sets, each on its own grid and to the accuracy of `fit`.

    Parameters
    ----------
    model : callable
        An ordinary NumPyro model.
    datasets : iterable, mapping or groupby
        Mappings or DataFrames, which may differ in length. Each has codes of its own for a text
        column, so use a categorical one where a code has to mean the same in all.
    labels, method, seed, tol, progress, devices : optional
        As for `fit`.

    Returns
    -------
    Posteriors
        A sequence or, for a mapping or a ``groupby``, a mapping by key, with ``summary()``. A data
        set that cannot be fitted is named in a warning, and has its error in ``errors``.

    Raises
    ------
    JaxBayesError
        If ``datasets`` holds no data sets, or an option is invalid.

    Examples
    --------
    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(heads):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(8, p), obs=heads)
    >>> jb.fit_many(coin, [{"heads": k} for k in (2, 4, 7)]).summary()["mean"].round(5).tolist()
    [0.3, 0.5, 0.8]
    """
    options = _options(method, seed, tol, None, devices)._replace(quiet=progress is False)
    keys, datasets = keyed(datasets)
    reading = read_many_on(devices, model, datasets, tol, labels=labels)
    with Progress(progress) as tick, reading as targets:
        posteriors = solve_many(keys, targets, options, tick)
    if errors := posteriors.errors:
        warnings.warn(
            f"{len(errors):,} of {len(posteriors):,} data sets could not be fitted, at "
            f"{'keys' if keys else 'positions'} {list(errors)[: checks.MOST_LISTED]}; see .errors. "
            f"{next(iter(errors.values()))}",
            stacklevel=2,
        )
    return posteriors


def prior(
    model: Callable[..., Any], data: Any = None, *, labels: Mapping[str, Any] | None = None
) -> Posterior:
    """The `Posterior` before any observation, for prior predictions or to start a run of updates.

    Parameters
    ----------
    model : callable
        A NumPyro model with a proper prior.
    data : mapping or DataFrame, optional
        The arguments that the prior uses. Outcomes and predictors may be left out.
    labels : mapping, optional
        As for `fit`.

    Returns
    -------
    Posterior
        Of the prior alone.

    Raises
    ------
    ImproperPosteriorError
        If the prior does not integrate.
    DataError
        If the prior needs an argument that is not given.

    Examples
    --------
    >>> import jaxbayes as jb, numpyro, numpyro.distributions as dist
    >>> def coin(flips, heads=None):
    ...     p = numpyro.sample("p", dist.Uniform(0, 1))
    ...     numpyro.sample("heads", dist.Binomial(flips, p), obs=heads)
    >>> before = jb.prior(coin)
    >>> print(f"{before.predict({'flips': 4})['heads'].pmf(3):.4f}")
    0.2000
    >>> print(f"{before.update({'flips': 4, 'heads': 3})['p'].mean():.4f}")
    0.6667
    """
    try:
        return Posterior(fit_target(read(model, data, prior=True, labels=labels), Options()))
    except ImproperPosteriorError as refusal:
        raise ImproperPosteriorError(
            f"jb.prior needs a proper prior. With no data: {refusal}"
        ) from None


def _options(method: Any, seed: Any, tol: Any, grid: Any, devices: Any) -> Options:
    if not (isinstance(method, str) and method in ("auto", "nuts")):
        raise JaxBayesError(f'method must be "auto" or "nuts", not {method!r}.')
    tol = checks.tolerance(tol)
    if grid is not None and tol is not None:
        raise JaxBayesError(
            "Give tol or grid, not both: an explicit grid has whatever error its cells leave."
        )
    if method == "nuts" and not (grid is None and devices is None):
        raise JaxBayesError(
            f'method="nuts" takes no {"devices" if grid is None else "grid"}: its chains run on '
            "JAX's default device, and place their own draws. Leave one of the two out."
        )
    seed = checks.count("seed", seed)
    return Options(tol, grid, seed if method == "nuts" else None)
