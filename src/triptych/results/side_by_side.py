"""One model, estimated three ways."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd
import pymc as pm
import xarray as xr

from triptych import limits, seeds
from triptych.errors import Finding, ModelError, NoEstimateError, choices, warn
from triptych.inference.comparing.evidence import Evidence
from triptych.inference.predicting import prediction
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.sampling.settings import Sampling
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Method
from triptych.models.protocol.problem import Model, Problem
from triptych.models.protocol.rows import Groups, checked_groups
from triptych.results import printing
from triptych.results.fits import Fit, learn
from triptych.results.questions import At, By
from triptych.results.verdict import verdict
from triptych.runtime import numerics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHODS: tuple[Method, ...] = ("ml", "map", "bayes")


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

    def _beside(
        self, ask: Callable[[Fit], Any], *names: str, but: Sequence[str] = ()
    ) -> pd.DataFrame:
        fits = {method: fit for method, fit in self._fits.items() if method not in but}
        table = pd.concat(
            {method: ask(fit) for method, fit in (fits or self._fits).items()}, axis=1
        )
        between = ["variable"] * (table.columns.nlevels - 1 - len(names))
        return table.rename_axis(columns=["method", *between, *names])

    def _answers(
        self, name: str, *arguments: Any, above: float | None, **options: Any
    ) -> pd.DataFrame:
        """ML has no chance to give."""

        def ask(fit: Fit) -> Any:
            return getattr(fit, name)(
                *arguments, above=None if fit.method == "ml" else above, **options
            )

        return self._beside(ask, "statistic")

    def summary(self, level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """`Fit.summary`, side by side."""
        return self._beside(lambda fit: fit.summary(level, exponentiate), "statistic")

    def means(
        self,
        by: By = None,
        *,
        at: At = None,
        data: Any = None,
        groups: Groups = None,
        above: float | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """`Fit.means`, side by side."""
        return self._answers("means", by, at=at, data=data, groups=groups, above=above, level=level)

    def effects(
        self,
        column: str,
        level: float = 0.95,
        *,
        by: By = None,
        at: At = None,
        data: Any = None,
        groups: Groups = None,
        between: tuple[Any, Any] | None = None,
        scale: str = "difference",
        above: float | None = None,
    ) -> pd.DataFrame:
        """`Fit.effects`, side by side."""
        rows = {"by": by, "at": at, "data": data, "groups": groups}
        return self._answers(
            "effects", column, level, between=between, scale=scale, above=above, **rows
        )

    def derive(
        self,
        function: Callable[[Mapping[Any, Array]], Any],
        above: float | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """`Fit.derive`, side by side."""
        return self._answers("derive", function, above=above, level=level)

    def test(self, term: str | Sequence[str] | None = None) -> pd.DataFrame:
        """`Fit.test`, by ML and, unless errors are robust, by Bayes."""
        but = ["map", *["bayes"] * (self._problem.sandwich is not None)]
        return self._beside(lambda fit: fit.test(term), "statistic", but=but)

    def covariance(self) -> pd.DataFrame:
        """`Fit.covariance`, side by side."""
        return self._beside(Fit.covariance, *self._problem.layout.index.names)

    def residuals(self, data: Any = None, seed: seeds.Seed = None) -> pd.DataFrame:
        """`Fit.residuals`, a column for each method."""
        seed = seeds.settled(0 if seed is None else seed)
        return self._beside(lambda fit: fit.residuals(data, seed))

    def group_effects(self, level: float = 0.95) -> pd.DataFrame:
        """`Fit.group_effects`, side by side."""
        return self._beside(lambda fit: fit.group_effects(level), "statistic")

    def _forecasts(
        self, new: Any, ask: Callable[[Forecast], Any], name: str, groups: Groups, outcomes: bool
    ) -> pd.DataFrame:
        rows = self._problem.rows(new, False, checked_groups(groups))
        forecasts = {fit: fit._result.forecast(rows) for fit in self._fits.values()}
        table = self._beside(lambda fit: ask(forecasts[fit]), name)
        findings = [finding for forecast in forecasts.values() for finding in forecast.findings]
        warn((*findings, *rows.outcome_findings * outcomes))
        return table

    @numerics()
    def predict(
        self, new: Any = None, level: float = 0.95, groups: Groups = None, *, intervals: bool = True
    ) -> pd.DataFrame:
        """`Fit.predict`, side by side."""
        ask = partial(prediction.predict, level=limits.probability(level), intervals=intervals)
        return self._forecasts(new, ask, "statistic", groups, bool(intervals))

    @numerics()
    def simulate(
        self,
        new: Any = None,
        draws: int = 1000,
        seed: seeds.Seed = None,
        groups: Groups = None,
        *,
        of: str = "outcome",
    ) -> pd.DataFrame:
        """`Fit.simulate`, side by side."""
        draws = limits.whole(draws, "draws", 1, limits.DRAWS)
        stream = partial(seeds.stream, seeds.settled(seed), self._problem.digest, "simulate")
        return self._forecasts(
            new,
            lambda own: prediction.simulate(own, draws, stream(), of),
            "draw",
            groups,
            of == "outcome",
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
        self,
        column: str,
        level: float = 0.95,
        *,
        by: str | None = None,
        together: bool = False,
        groups: Groups = None,
    ) -> Figure:
        """Each method's predictions against one predictor, the others held at typical values.

        Parameters
        ----------
        by
            A second predictor, with a curve for each of its levels or for a few of its values.
        together
            All methods in one panel.
        groups
            As in `predict`, but by default the population.
        """
        from triptych.plots.predictions import plot_predictions

        return plot_predictions(self, column, level, checked_groups(groups), by, together)

    def plot_effects(self, column: str, level: float = 0.95, **options: Any) -> Figure:
        """A forest plot of `effects`, which takes the same arguments."""
        from triptych.plots.effects import plot_effects

        table = self.effects(column, level, **options)
        return plot_effects(
            {m: table[m] for m in self.methods}, self._problem, column, level, options
        )

    def plot_smooths(self, level: float = 0.95) -> Figure:
        """`Fit.plot_smooths`, with each method's curves."""
        from triptych.plots.smooths import plot_smooths

        return plot_smooths({method: fit._result for method, fit in self._fits.items()}, level)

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
        return verdict(self._problem, table, self.diagnostics, lambda: self._exact_estimates)

    @numerics()
    def _printout(self) -> printing.Printout:
        table, problem = self.summary(), self._problem
        notes = [
            self._verdict(table),
            *printing.edf_notes(table),
            *problem.outcome.notes,
            printing.PLUG_IN,
        ]
        title = "ML, MAP and Bayes" + (f" ({self.bayes.sampler})" if "bayes" in self._fits else "")
        return printing.Printout(
            title, problem, table, notes, self.priors, self.diagnostics, printing.with_intervals
        )

    def __repr__(self) -> str:
        return self._printout().text()

    def _repr_html_(self) -> str:
        return self._printout().html()
