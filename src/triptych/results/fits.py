"""One model, estimated by one method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from triptych import limits, seeds
from triptych.errors import Finding, ModelError, warn
from triptych.inference.bayes import posterior
from triptych.inference.comparing.best import ranking
from triptych.inference.comparing.evidence import Evidence, evidence
from triptych.inference.comparing.scores import log_predictive
from triptych.inference.comparing.sensitivity import sensitivity
from triptych.inference.likelihood import log_likelihood_at
from triptych.inference.map import maximum_a_posteriori
from triptych.inference.ml import maximum_likelihood
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.questions.terms import by_term
from triptych.inference.result import Estimate, Result
from triptych.inference.sampling.idata import inference_data
from triptych.inference.sampling.settings import Sampling
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.closed_form import ClosedForm
from triptych.models.protocol.density import Method
from triptych.models.protocol.problem import Model, Problem
from triptych.models.protocol.rows import Groups, Rows
from triptych.results import printing
from triptych.results.questions import Answering, warned
from triptych.runtime import numerics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def learn(
    problem: Problem, method: Method, sampling: Sampling, seed: int | None, inner: bool = False
) -> Fit:
    """Fit a problem, and warn of nothing."""
    problem.check(method)
    if method == "bayes":
        return Fit(posterior(problem, sampling, seed), sampling, seed)
    search = maximum_likelihood if method == "ml" else maximum_a_posteriori
    return Fit(search(problem, inner), Sampling(), None)


def _exponentiated(columns: dict[str, Array], ratios_of: Array) -> dict[str, Array]:
    if not (ratios := ratios_of != "").any():
        raise ModelError(
            "Only the coefficients of a log, logit or cloglog link are ratios when exponentiated."
        )
    slope = np.where(ratios, np.exp(columns["estimate"]), 1)
    found: dict[str, Array] = {
        name: slope * columns[name] for name in ("sd", "mcse") if name in columns
    }
    for name in ("estimate", "lower", "upper"):
        found[name] = np.where(ratios, np.exp(columns[name]), columns[name])
    return columns | found | {"ratio_of": ratios_of}


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Answering):
    """What `fit_ml`, `fit_map` and `fit_bayes` return. It never changes.

    Examples
    --------
    >>> fit = tp.fit_map(tp.BetaBinomial(2, 2), [1] * 6 + [0] * 4)
    >>> fit.summary().round(3)  # doctest: +NORMALIZE_WHITESPACE
               estimate     sd  lower  upper
    parameter
    p             0.583  0.142  0.308  0.815
    """

    _result: Result
    _sampling: Sampling
    seed: int | None
    """The seed that repeats a Bayes fit, even if none was given."""

    @property
    def _problem(self) -> Problem:
        return self._result.problem

    @property
    def model(self) -> Model:
        return self._problem.model

    @property
    def method(self) -> Method:
        """``"ml"``, ``"map"`` or ``"bayes"``."""
        return self._result.method

    @property
    def sampler(self) -> str | None:
        """For Bayes: ``"exact"``, ``"independence"``, ``"hmc"``, ``"nuts"`` or ``"compound"``."""
        return getattr(self._result, "sampler", None)

    @property
    def observations(self) -> float:
        """How many observations were fitted, frequency weights included."""
        return self._problem.count

    @property
    @numerics()
    def diagnostics(self) -> tuple[Finding, ...]:
        """What to know before trusting the fit; empty when all is well."""
        return (*self._problem.findings, *self._result.findings)

    @property
    @numerics()
    def priors(self) -> Mapping[str, Any]:
        """The priors in force, defaults included. A regression takes them back as `priors=`."""
        return self._problem.prior.by_name

    @property
    @numerics()
    def pymc_model(self) -> pm.Model:
        """A new PyMC model of the likelihood and the priors."""
        return self._problem.declare()

    @property
    @numerics()
    def idata(self) -> xr.DataTree:
        """A new ArviZ tree of the draws; a point estimate is its one draw."""
        return inference_data(self._result)

    @property
    @numerics()
    def log_likelihood(self) -> float:
        """log p(D | θ) at an ML or MAP estimate, constants included; under REML, its own."""
        if not isinstance(self._result, Estimate):
            raise ModelError(
                "A posterior has no one log likelihood. Use `evidence` or `log_likelihood_at`."
            )
        if self._problem.prior.ambiguity:
            raise ModelError(self._problem.prior.ambiguity)
        return self._result.log_likelihood

    @numerics()
    def log_likelihood_at(self, parameters: Mapping[str, Any] | pd.Series | pd.DataFrame) -> Any:
        """log p(D | θ), vectorised.

        Parameters
        ----------
        parameters
            Values by the names in `summary`, which broadcast together: a dict, a Series, or a
            DataFrame with a row for each θ. An array variable may be given whole, by its own name.

        Examples
        --------
        >>> fit = tp.fit_ml(tp.BetaBinomial(1, 1), [1, 1, 0])
        >>> np.exp(fit.log_likelihood_at({"p": [0.5, 0.9]})).round(3)
        array([0.125, 0.081])
        """
        return log_likelihood_at(self._problem, parameters)

    @numerics()
    def summary(self, level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """A row for each parameter: `estimate`, `sd`, `lower` and `upper`.

        ML adds the `p_value` of a coefficient's being zero, and Bayes its checks.

        Parameters
        ----------
        level
            The probability inside the interval.
        exponentiate
            Show the coefficients of a log or logit link as ratios. `ratio_of` says of what.
        """
        layout = self._problem.layout
        columns = self._result.table(limits.probability(level))
        if self._result.edf is not None:
            columns["edf"] = self._result.edf
        if exponentiate:
            columns = _exponentiated(columns, layout.ratios_of)
        return pd.DataFrame(
            {name: values[layout.order] for name, values in columns.items()}, layout.index
        )

    def _forecast(self, new: Any, groups: Groups, scored: bool = False) -> Forecast:
        return self._result.forecast(self._problem.rows(new, scored, groups))

    @property
    def _results(self) -> tuple[list[Result], Array]:
        return [self._result], np.ones(1)

    @numerics()
    def covariance(self) -> pd.DataFrame:
        """Of the parameters in `summary`, whose `sd` is the root of its diagonal."""
        layout = self._problem.layout
        limits.at_most(
            layout.shown.sum(), limits.JOINT, "Parameters of a covariance", "See `derive`."
        )
        matrix = self._result.covariance()[layout.order][:, layout.order]
        return pd.DataFrame(matrix, layout.index, layout.index)

    @numerics()
    def test(self, term: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Whether each term is needed, of those that are not part of an interaction.

        ML gives a `statistic`, which is F on `df` and `denominator_df`, or χ² where the second is
        infinite; and its `p_value`. Bayes gives the `bayes_factor` for keeping the term.

        Parameters
        ----------
        term
            One term, or several to test together. A conjugate model's are its `by` columns, and a
            `Custom`'s its unbounded variables, which are tested against zero.

        Examples
        --------
        >>> data = pd.DataFrame({"y": [1, 2, 3, 5, 6, 7], "arm": list("aaabbb")})
        >>> tp.fit_ml(tp.Regression("y ~ arm"), data).test()["statistic"].round(1).to_dict()
        {'arm': 24.0}
        """
        return warned(by_term(self._result, term, self._sampling, self._stream("test")))

    @numerics()
    def group_effects(self, level: float = 0.95) -> pd.DataFrame:
        """Each group's departure from the population, by factor, level and term."""
        places, labels = self._problem.layout.group_effects()
        return pd.DataFrame(self._result.table(limits.probability(level), places), labels)

    @numerics()
    def update(self, batch: Any) -> Fit:
        """A new fit of the old rows and the `batch`, as a refit would give. Stated priors stay.

        Examples
        --------
        >>> tp.fit_bayes(tp.BetaBinomial(2, 2), [1, 1, 0]).update([1, 0]).posterior
        beta(5, 4)
        """
        problem = self._problem.extend(batch)
        if problem is self._problem:
            return self
        fit = learn(problem, self.method, self._sampling, self.seed)
        warn(finding for finding in fit.diagnostics if finding not in self._problem.findings)
        return fit

    def _posterior(self, what: str) -> Result:
        if self.method != "bayes":
            raise ModelError(
                f"`{what}` needs a posterior. Use tp.fit_bayes, or the `bayes` of tp.fit."
            )
        return self._result

    def _closed_form(self, what: str) -> ClosedForm:
        closed = self._posterior(what).problem.closed_form
        if closed is None:
            raise ModelError(f"Only conjugate models have `{what}`. The draws are in `idata`.")
        return closed

    @property
    @numerics()
    def posterior(self) -> Any:
        """A conjugate model's posterior as a frozen SciPy distribution, in the segments' order."""
        return printing.with_parameters(self._closed_form("posterior").distribution())

    @numerics()
    def best(
        self, within: str | Sequence[str] | None = None, parameter: str | None = None
    ) -> pd.DataFrame:
        """Each segment's `probability` of being the highest, and the `expected_loss` of taking it.

        Parameters
        ----------
        within
            Columns of `by` whose values mark separate tests; the rest mark the arms.
        parameter
            Which to compare; by default the first.

        Examples
        --------
        >>> test = pd.DataFrame({"arm": ["a", "b"], "sales": [40, 55], "visits": [500, 500]})
        >>> model = tp.BetaBinomial(1, 1, outcome="sales", trials="visits", by="arm")
        >>> tp.fit_bayes(model, test).best()["probability"].round(2).to_dict()
        {'a': 0.05, 'b': 0.95}
        """
        return ranking(self._closed_form("best"), within, parameter)

    @numerics()
    def evidence(self, method: str = "auto", seed: seeds.Seed = None) -> Evidence:
        """log p(D), with its error.

        Parameters
        ----------
        method
            ``"auto"`` is exact for conjugate models and ``"bridge"`` otherwise. ``"laplace"`` is
            quick, and ``"prior"`` is the mean likelihood of prior draws.
        seed
            By default it follows from the fit's own.

        Examples
        --------
        >>> tp.fit_bayes(tp.BetaBinomial(1, 1), [1, 1, 0]).evidence()
        log evidence -2.4849 (exact)
        """
        found = self._evidence(method, seed)
        warn(finding for finding in found.diagnostics if finding.code == "unreliable")
        return found

    def _evidence(self, method: str = "auto", seed: seeds.Seed = None) -> Evidence:
        return evidence(self._posterior("evidence"), method, self._stream("evidence", seed))

    def _stream(self, purpose: str, seed: seeds.Seed = None) -> np.random.Generator:
        """By default it follows from the fit's own seed."""
        return seeds.stream((self.seed or 0) if seed is None else seed, self._digest, purpose)

    @property
    def _digest(self) -> int:
        return self._problem.digest

    def _scores(self, rows: Rows) -> tuple[Array, tuple[Finding, ...]]:
        return log_predictive(self._result, rows, self._sampling, self._stream("scores"))

    def _log_predictive(self, new: Any) -> tuple[pd.Series, tuple[Finding, ...]]:
        rows = self._problem.rows(new, scored=True)
        values, findings = self._scores(rows)
        return pd.Series(values, rows.index), findings

    @numerics()
    def sensitivity(self) -> pd.DataFrame:
        """How each parameter responds when the prior or the likelihood is made a little stronger.

        Values above 0.05 are notable. `diagnosis` is ``"prior_conflict"`` where both are, and
        ``"prior_driven"`` where only the prior's is; each is also warned.
        """
        table, findings = sensitivity(self._posterior("sensitivity"))
        warn(findings)
        return table

    def plot_check(self, data: Any = None) -> Figure:
        """The observed outcomes among simulated ones. A conjugate fit needs its `data` again."""
        from triptych.plots.checks import plot_check

        return plot_check(self, data)

    def plot_smooths(self, level: float = 0.95) -> Figure:
        """Each curve of `s()`, with its partial residuals."""
        from triptych.plots.smooths import plot_smooths

        return plot_smooths({self.method: self._result}, level)

    def plot_trace(self, parameters: Sequence[str] | None = None) -> Figure:
        """Each chain's path, for a sampled fit."""
        from triptych.plots.traces import plot_trace

        return plot_trace(self, parameters)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file at exactly `path`, for `tp.load`."""
        from triptych.files.saving import save

        save(self, path)

    @numerics()
    def _printout(self) -> printing.Printout:
        return printing.of_result(self._result, self.summary(), self.diagnostics)

    def __repr__(self) -> str:
        return self._printout().text()

    def _repr_html_(self) -> str:
        return self._printout().html()
