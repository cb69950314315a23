"""The four ways to fit a model."""

from typing import Any

from triptych import seeds
from triptych.errors import ModelError, warn
from triptych.inference.sampling.settings import Sampling
from triptych.models.protocol.density import Method
from triptych.models.protocol.problem import Model
from triptych.results.fits import Fit, learn
from triptych.results.side_by_side import Triptych, learn_all
from triptych.runtime import numerics


def checked(model: object) -> Model:
    if not isinstance(model, Model):
        raise ModelError(
            "The first argument must be a model, such as tp.Regression(formula) or "
            f"tp.Custom(build), not a {type(model).__name__}."
        )
    return model


@numerics()
def _fit_one(model: Model, data: Any, method: Method, sampling: Sampling, seed: int | None) -> Fit:
    result = learn(checked(model).bind(data), method, sampling, seed)
    warn(result.diagnostics)
    return result


def fit_ml(model: Model, data: Any) -> Fit:
    """Maximum likelihood: the θ that maximises p(D | θ).

    Priors count only through their supports, and fixed parameters stay fixed.

    Examples
    --------
    >>> data = pd.DataFrame({"x": [0, 1, 2, 3], "y": [1.0, 3.1, 4.9, 7.0]})
    >>> tp.fit_ml(tp.Regression("y ~ x"), data).summary()["estimate"].round(2).to_dict()
    {'Intercept': 1.03, 'x': 1.98, 'sigma': 0.07}
    """
    return _fit_one(model, data, "ml", Sampling(), None)


def fit_map(model: Model, data: Any) -> Fit:
    """Maximum a posteriori: the θ that maximises p(D | θ) p(θ), in the parameters as reported.

    Examples
    --------
    >>> tp.fit_map(tp.BetaBinomial(2, 2), [1, 1, 1]).summary().at["p", "estimate"].item()
    0.8
    """
    return _fit_one(model, data, "map", Sampling(), None)


def fit_bayes(
    model: Model,
    data: Any,
    seed: seeds.Seed = None,
    draws: int | None = None,
    chains: int = 4,
    sampler: str = "auto",
) -> Fit:
    """The posterior p(θ | D), checked by ArviZ.

    Parameters
    ----------
    seed
        The same seed gives the same numbers. Without one, the fit records the one it drew.
    draws
        For each chain. By default 8,000 in all, or fewer where they are costly.
    chains
        How many separate Markov chains to run.
    sampler
        ``"auto"`` takes a closed form, else the independence chain where it mixes well, else
        Hamiltonian walkers, else NUTS. ``"independence"``, ``"hmc"`` and ``"nuts"`` insist on one.

    Examples
    --------
    >>> data = pd.DataFrame({"y": [2, 0, 3, 1, 4, 2, 2, 1]})
    >>> fit = tp.fit_bayes(tp.Regression("y ~ 1", family="poisson"), data, seed=1)
    >>> fit.sampler, fit.diagnostics
    ('independence', ())
    """
    return _fit_one(model, data, "bayes", Sampling(draws, chains, sampler), seeds.settled(seed))


@numerics()
def fit(
    model: Model,
    data: Any,
    seed: seeds.Seed = None,
    draws: int | None = None,
    chains: int = 4,
    sampler: str = "auto",
) -> Triptych:
    """ML, MAP and Bayes, side by side. The arguments are those of `fit_bayes`.

    Examples
    --------
    >>> tp.fit(tp.BetaBinomial(2, 2), [1] * 6 + [0] * 4).verdict()
    'The three agree: no estimates are more than 0.23 posterior standard deviations apart.'
    """
    sampling, seed = Sampling(draws, chains, sampler), seeds.settled(seed)
    fits = learn_all(checked(model).bind(data), sampling, seed)
    warn(fits.diagnostics)
    return fits
