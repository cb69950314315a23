"""One model, estimated three ways."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from triptych import limits, seeds
from triptych.errors import Finding, ModelError, NoEstimateError, choices, warn
from triptych.inference.comparing.evidence import Evidence
from triptych.inference.predicting import prediction
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.sampling.settings import Sampling
from triptych.models.protocol.density import Method
from triptych.models.protocol.problem import Model, Problem
from triptych.models.protocol.rows import Groups, checked_groups
from triptych.results import printing
from triptych.results.fits import Fit, learn
from triptych.runtime import numerics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHODS: tuple[Method, ...] = ("ml", "map", "bayes")
_NOTABLE = 0.5  # posterior standard deviations


def learn_all(problem: Problem, sampling: Sampling, seed: int, inner: bool = False) -> Triptych:
    """Every method that has an answer, with the reasons of those that have none."""
    fits, missing = {}, {}
    for method in METHODS:
        try:
            fits[method] = learn(problem, method, sampling, seed, inner)
        except NoEstimateError as error:
            missing[method] = str(error)
    if not fits:
        raise NoEstimateError(missing["bayes"])
    return Triptych(fits, missing, sampling, seed)


@dataclass(frozen=True, eq=False, repr=False)
class Triptych:
    """What `fit` returns: `ml`, `map` and `bayes`, and their answers side by side.

    Tables have the columns (method, statistic). A method that has no answer is left out of them;
    `missing` says why, and asking for it raises `NoEstimateError`.

    Examples
    --------
    >>> fits = tp.fit(tp.BetaBinomial(2, 2), [1] * 6 + [0] * 4)
    >>> fits.summary().loc["p"].xs("estimate", level="statistic").round(4).to_dict()
    {'ml': 0.6, 'map': 0.5833, 'bayes': 0.5714}
    """

    _fits: Mapping[Method, Fit]
    _missing: Mapping[Method, str]
    _sampling: Sampling
    seed: int

    def __getitem__(self, method: Method) -> Fit:
        if method not in METHODS:
            raise ModelError(f"There is no method {method!r}. {choices(method, METHODS)}")
        if method in self._missing:
            raise NoEstimateError(self._missing[method])
        return self._fits[method]

    @property
    def ml(self) -> Fit:
        return self["ml"]

    @property
    def map(self) -> Fit:
        return self["map"]

    @property
    def bayes(self) -> Fit:
        return self["bayes"]

    @property
    def methods(self) -> tuple[Method, ...]:
        """The methods that have an answer."""
        return tuple(self._fits)

    @property
    def missing(self) -> dict[Method, str]:
        """Why each of the others has none."""
        return dict(self._missing)

    @property
    def _last(self) -> Fit:
        return self._fits[self.methods[-1]]

    @property
    def _problem(self) -> Problem:
        return self._last._problem

    @property
    def model(self) -> Model:
        return self._last.model

    @property
    def priors(self) -> Mapping[str, Any]:
        return self._last.priors

    @property
    def pymc_model(self) -> pm.Model:
        return self._last.pymc_model

    @property
    def idata(self) -> xr.DataTree:
        return self.bayes.idata

    @property
    def posterior(self) -> Any:
        return self.bayes.posterior

    @property
    @numerics()
    def diagnostics(self) -> tuple[Finding, ...]:
        """The findings of all three, each once, with the methods that it concerns."""
        methods: dict[Finding, list[str]] = {}
        for method, fit in self._fits.items():
            for finding in fit._result.findings:
                twin = (f for f in methods if f.code == finding.code == "overdispersion")
                methods.setdefault(next(twin, finding), []).append(printing.SHORT_NAMES[method])
        for method, reason in self._missing.items():
            methods.setdefault(Finding("no_estimate", reason), []).append(
                printing.SHORT_NAMES[method]
            )
        own = (Finding(f.code, f"({', '.join(names)}) {f.message}") for f, names in methods.items())
        return (*self._problem.findings, *own)

    def _beside(self, ask: Callable[[Fit], Any], *names: str) -> pd.DataFrame:
        table = pd.concat({method: ask(fit) for method, fit in self._fits.items()}, axis=1)
        return table.rename_axis(
            columns=["method", *["variable"] * (table.columns.nlevels > 2), *names]
        )

    def summary(self, level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """`Fit.summary`, side by side."""
        return self._beside(lambda fit: fit.summary(level, exponentiate), "statistic")

    def effects(self, column: str, level: float = 0.95, *, groups: Groups = None) -> pd.DataFrame:
        """`Fit.effects`, side by side."""
        return self._beside(lambda fit: fit.effects(column, level, groups=groups), "statistic")

    def group_effects(self, level: float = 0.95) -> pd.DataFrame:
        """`Fit.group_effects`, side by side."""
        return self._beside(lambda fit: fit.group_effects(level), "statistic")

    def _forecasts(
        self, new: Any, ask: Callable[[Forecast], Any], name: str, groups: Groups
    ) -> pd.DataFrame:
        rows = self._problem.rows(new, False, checked_groups(groups))
        forecasts = {fit: fit._result.forecast(rows) for fit in self._fits.values()}
        table = self._beside(lambda fit: ask(forecasts[fit]), name)
        warn(finding for forecast in forecasts.values() for finding in forecast.findings)
        return table

    @numerics()
    def predict(self, new: Any = None, level: float = 0.95, groups: Groups = None) -> pd.DataFrame:
        """`Fit.predict`, side by side."""
        level = limits.probability(level)
        return self._forecasts(new, lambda own: prediction.predict(own, level), "statistic", groups)

    @numerics()
    def simulate(
        self, new: Any = None, draws: int = 1000, seed: seeds.Seed = None, groups: Groups = None
    ) -> pd.DataFrame:
        """`Fit.simulate`, side by side."""
        draws = limits.whole(draws, "draws", 1, limits.DRAWS)
        stream = partial(seeds.stream, seeds.settled(seed), self._problem.digest, "simulate")
        return self._forecasts(
            new, lambda own: prediction.simulate(own, draws, stream()), "draw", groups
        )

    @numerics()
    def log_predictive(self, new: Any = None) -> pd.DataFrame:
        """`Fit.log_predictive`, a column for each method."""
        rows = self._problem.rows(new, scored=True)
        scores = {fit: fit._scores(rows) for fit in self._fits.values()}
        warn(finding for _, findings in scores.values() for finding in findings)
        return self._beside(lambda fit: pd.Series(scores[fit][0], rows.index))

    def log_likelihood_at(self, parameters: Any) -> Any:
        """See `Fit.log_likelihood_at`; the three methods share one likelihood."""
        return self._last.log_likelihood_at(parameters)

    def evidence(self, method: str = "auto", seed: seeds.Seed = None) -> Evidence:
        """See `Fit.evidence`."""
        return self.bayes.evidence(method, seed)

    def sensitivity(self) -> pd.DataFrame:
        """See `Fit.sensitivity`."""
        return self.bayes.sensitivity()

    def best(
        self, within: str | Sequence[str] | None = None, parameter: str | None = None
    ) -> pd.DataFrame:
        """See `Fit.best`."""
        return self.bayes.best(within, parameter)

    @numerics()
    def update(self, batch: Any) -> Triptych:
        """All three again, on the old rows and the `batch`."""
        problem = self._problem.extend(batch)
        if problem is self._problem:
            return self
        fits = learn_all(problem, self._sampling, self.seed)
        warn(finding for finding in fits.diagnostics if finding not in self._problem.findings)
        return fits

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file at exactly `path`, for `tp.load`."""
        from triptych.files.saving import save

        save(self, path)

    def plot(self, parameters: Sequence[str] | None = None) -> Figure:
        """Prior, likelihood and posterior of each parameter; a forest plot when there are many."""
        from triptych.plots.parameters import plot_parameters

        return plot_parameters(self, parameters)

    def plot_predictions(
        self, column: str, level: float = 0.95, *, groups: Groups = None
    ) -> Figure:
        """Each method's predictions against one predictor, the others held at typical values.

        `groups` is as in `predict`, but by default the population.
        """
        from triptych.plots.predictions import plot_predictions

        return plot_predictions(self, column, level, checked_groups(groups))

    def plot_check(self, data: Any = None) -> Figure:
        """See `Fit.plot_check`."""
        return self.bayes.plot_check(data)

    def plot_trace(self, parameters: Sequence[str] | None = None) -> Figure:
        """See `Fit.plot_trace`."""
        return self.bayes.plot_trace(parameters)

    def report(self, path: str | PathLike[str], title: str | None = None) -> None:
        """Write one self-contained HTML page, for a reader who has no Python."""
        from triptych.files.report import write_report

        write_report(self, path, title)

    @numerics()
    def verdict(self) -> str:
        """A sentence on where the estimates disagree, in posterior standard deviations."""
        return self._verdict(self.summary())

    @cached_property
    def _exact_estimates(self) -> dict[Method, pd.Series]:
        """Of ML and MAP, where the model asks for an approximation."""
        exact, points = self._problem.exact, [m for m in self.methods if m != "bayes"]
        return {
            method: learn(exact, method, self._sampling, None, True).summary()["estimate"]
            for method in points
            if exact is not None
        }

    def _verdict(self, table: pd.DataFrame) -> str:
        """An approximation's error is told apart from a difference between the methods."""
        if "bayes" not in self._fits:
            return self._agreement(table)
        if any(finding.code == "approximate" for finding in self.diagnostics):
            return (
                "ML and MAP could not integrate the groups out accurately, so a gap between them "
                "and Bayes need not be one of method."
            )
        exact, error = table.copy(), 0.0
        for method, estimates in self._exact_estimates.items():
            exact[method, "estimate"] = estimates
            gaps = (table[method, "estimate"] - estimates).abs() / table["bayes", "sd"]
            error = max(error, gaps[np.isfinite(gaps)].max())
        aside = (
            f" That is without the error of laplace=True, which moves the estimates shown by up to "
            f"{error:.1f} posterior standard deviations."
        )
        return self._agreement(exact) + aside * bool(error >= 0.05)

    def _agreement(self, table: pd.DataFrame) -> str:
        if not self._problem.count:
            return "There are no data yet, so ML has no estimate and the others repeat the prior."
        if "bayes" not in self._fits or len(self._fits) < 2:
            return "With a method missing, there is nothing to measure the others' agreement by."
        estimates = table.xs("estimate", axis=1, level="statistic").dropna(axis=1, how="all")
        # Where the posterior has no standard deviation, its interval stands for one.
        sd = table["bayes", "sd"].replace(np.inf, np.nan)
        sd = sd.fillna((table["bayes", "upper"] - table["bayes", "lower"]) / 3.92)
        gaps = (estimates.max(axis=1) - estimates.min(axis=1)) / sd
        gaps = gaps[gaps.notna() & (sd > 0)].sort_values(ascending=False, kind="stable")
        count = "The three" if estimates.shape[1] == 3 else "The two"
        if gaps.empty or estimates.shape[1] < 2:
            return "There are no estimates to compare."
        if gaps.iloc[0] < _NOTABLE:
            most = np.ceil(100 * gaps.iloc[0]) / 100
            return (
                f"{count} agree: no estimates are more than {most:.2f} "
                "posterior standard deviations apart."
            )
        name, gap, others = gaps.index[0], gaps.iloc[0], int((gaps >= _NOTABLE).sum()) - 1
        high, low = (
            printing.SHORT_NAMES[pick(estimates.loc[name])]
            for pick in (pd.Series.idxmax, pd.Series.idxmin)
        )
        distance = f"{gap:.1f}" if gap < 1e3 else "over 1,000"
        rest = (
            f" They are over {_NOTABLE} apart on {others:,} more parameter{'s' * (others > 1)}."
            * bool(others)
        )
        where = f"{high} is {distance} posterior standard deviations above {low}"
        if gap == np.inf:
            where = f"{printing.SHORT_NAMES[estimates.loc[name].abs().idxmax()]} is infinite"
        doubt = self._problem.approximation
        return f"{count} disagree most on {name}, where {where}.{rest} {doubt}".rstrip()

    @numerics()
    def _printout(self) -> printing.Printout:
        table, problem = self.summary(), self._problem
        notes = [self._verdict(table), *problem.outcome.notes, printing.PLUG_IN]
        shown = table.loc[:, table.columns.get_level_values("statistic").isin(["estimate", "sd"])]
        if "bayes" in self._fits:
            shown = shown.join(table[[("bayes", "lower"), ("bayes", "upper")]])
        title = "ML, MAP and Bayes" + (f" ({self.bayes.sampler})" if "bayes" in self._fits else "")
        return printing.Printout(title, problem, shown, notes, self.priors, self.diagnostics)

    def __repr__(self) -> str:
        return self._printout().text()

    def _repr_html_(self) -> str:
        return self._printout().html()
