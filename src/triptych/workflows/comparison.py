"""Models of the same rows, weighed against each other."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from triptych.errors import DataError, Finding, ModelError, listing, warn
from triptych.inference.comparing.loo import leave_one_out, stacking_weights, summed
from triptych.inference.result import Estimate
from triptych.models.numerics.arrays import Array
from triptych.results.fits import Fit
from triptych.results.side_by_side import Triptych
from triptych.runtime import numerics
from triptych.workflows.same_rows import log_jacobians, row_orders


def shares(weights: Mapping[str, float] | None, names: list[str], what: str) -> Array:
    """Weights by name as probabilities; equal by default."""
    if weights is None:
        return np.full(len(names), 1 / len(names))
    given = dict(weights) if isinstance(weights, Mapping | pd.Series) else {}
    sound = all(isinstance(w, Real) and 0 <= float(w) < np.inf for w in given.values())
    if set(given) != set(names) or not sound or not sum(given.values()):
        raise ModelError(
            f"`{what}` must be a dict with a weight, zero or more, for each of {listing(names)}."
        )
    return np.array([given[name] / sum(given.values()) for name in names])


class Contest:
    """Named fits, once they are known to be of the same rows."""

    def __init__(
        self, fits: Mapping[str, Fit | Triptych], data: Any, criteria: bool = False
    ) -> None:
        sound = isinstance(fits, Mapping) and all(
            isinstance(f, Fit | Triptych) for f in fits.values()
        )
        if not sound or not fits:
            raise ModelError('Pass fits by name, as in {"small": fit_a, "large": fit_b}.')
        self.names, self.findings = list(fits), list[Finding]()
        each = {
            n: [f] if isinstance(f, Fit) else [f[m] for m in f.methods if m != "map"]
            for n, f in fits.items()
        }
        self.ml, self.map, self.bayes = (
            {name: fit for name, own in each.items() for fit in own if fit.method == method}
            for method in ("ml", "map", "bayes")
        )
        self._problems = problems = {name: fit._problem for name, fit in fits.items()}
        self._frames = {name: problem.data for name, problem in problems.items()}
        for name, problem in problems.items():
            if problem.data is None and data is not None:
                closed = problem.closed_form
                if closed is not None and not closed.same_data(problem.model.bind(data)):
                    raise DataError(f"`data` is not the rows that {name!r} was fitted to.")
                frame = problem.model.clean(data).frame
                self._frames[name] = (
                    frame[frame[w] > 0] if (w := problem.outcome.weights) else frame
                )
        if len({self._problems[name].outcome.restriction for name in self.ml}) > 1 and criteria:
            raise ModelError(
                "These ML fits integrate different coefficients out, so their likelihoods are of "
                "different things. REML fits compare only with REML fits of the same outcome and "
                "fixed effects, and so does a factor of very many levels beside group terms or a "
                "formula for sigma. Use reml=False where that is the cause, or tp.cross_validate."
            )
        if criteria and (
            weighted := [n for n, p in problems.items() if p.outcome.sampling_weights]
        ):
            raise ModelError(
                f"{listing(weighted)} have sampling weights, so they have no likelihood to compare "
                "by. Use tp.cross_validate, or `test` for a term."
            )
        self._orders = row_orders(problems, self._frames)
        self.jacobians = log_jacobians(problems)

    def _total_jacobian(self, name: str) -> float:
        problem = self._problems[name]
        weights = (
            problem.data[problem.outcome.weights]
            if problem.data is not None and problem.outcome.weights
            else 1
        )
        return float(np.sum(self.jacobians[name] * np.asarray(weights)))

    def information_criteria(self) -> pd.DataFrame:
        rows = {}
        for name, fit in self.ml.items():
            assert isinstance(fit._result, Estimate)
            height, k = fit.log_likelihood + self._total_jacobian(name), fit._result.free_parameters
            rows[name] = height, k, 2 * k - 2 * height, k * np.log(fit.observations) - 2 * height
        return pd.DataFrame.from_dict(
            rows, orient="index", columns=["log_likelihood", "parameters", "aic", "bic"]
        )

    def evidences(self, prior: Mapping[str, float] | None, strict: bool = False) -> pd.DataFrame:
        """Unless `strict`, a fit that has no evidence gets NaN and a finding."""
        weights = shares(prior, list(self.bayes), "prior")
        table = pd.DataFrame(np.nan, list(self.bayes), ["log_evidence", "evidence_error"])
        for name, fit in self.bayes.items():
            try:
                found = fit._evidence()
            except ModelError as error:
                if strict:
                    raise ModelError(f"{name!r} has no evidence. {error}") from error
                self.findings.append(Finding("no_evidence", f"({name}) {error}"))
            else:
                table.loc[name] = found.log_evidence + self._total_jacobian(name), found.error
                self.findings += [
                    Finding(f.code, f"({name}) {f.message}") for f in found.diagnostics
                ]
        heights = table["log_evidence"]
        table["bayes_factor"] = np.exp(heights - heights.max())
        table["probability"] = special.softmax(heights.to_numpy() + np.log(weights))
        return table

    @property
    def rowless(self) -> list[str]:
        return [name for name in self.bayes if self._frames[name] is None]

    @property
    def robust(self) -> list[str]:
        """Those whose draws are rescaled, and so cannot be reweighted to leave out a row."""
        return [name for name in self.bayes if self._problems[name].sandwich is not None]

    def left_out(self) -> pd.DataFrame:
        columns = [
            "elpd_loo",
            "loo_se",
            "elpd_diff",
            "diff_se",
            "p_loo",
            "refits",
            "stacking_weight",
        ]
        table = pd.DataFrame(np.nan, list(self.bayes), columns)
        if self.rowless or self.robust:
            return table
        densities = []
        for name, fit in self.bayes.items():
            loo = leave_one_out(fit._result, self._frames[name], fit._sampling, fit._stream("loo"))
            order = self._orders[name]
            densities.append((loo.left_out + self.jacobians[name])[order])
            weights = loo.weights[order]
            table.loc[name, ["elpd_loo", "loo_se"]] = summed(densities[-1], weights)
            table.loc[name, ["p_loo", "refits"]] = (
                loo.weights @ (loo.left_in - loo.left_out),
                loo.refits,
            )
            self.findings += [Finding(f.code, f"({name}) {f.message}") for f in loo.findings]
        best = densities[int(table["elpd_loo"].argmax())]
        table[["elpd_diff", "diff_se"]] = [summed(own - best, weights) for own in densities]
        table["stacking_weight"] = stacking_weights(np.transpose(densities), weights)
        return table.astype({"refits": int})


@numerics()
def compare(
    fits: Mapping[str, Fit | Triptych], prior: Mapping[str, float] | None = None, data: Any = None
) -> pd.DataFrame:
    """Weigh models of the same rows by evidence, by leave-one-out prediction, and by AIC and BIC.

    Parameters
    ----------
    fits
        By name. A `Triptych` takes part with both its Bayes and its ML fit.
    prior
        Prior weights of the models, by name; equal by default.
    data
        The fitted rows, which the LOO and stacking columns of conjugate fits need.

    Returns
    -------
    pandas.DataFrame
        By name. For Bayes fits: `log_evidence`, `evidence_error`, `bayes_factor` against the best,
        `probability`; `elpd_loo`, `loo_se`, `elpd_diff`, `diff_se`, `p_loo`, `refits` and
        `stacking_weight`. For ML fits: `log_likelihood`, `parameters`, `aic` and `bic`.

    Examples
    --------
    >>> tosses = [1] * 9 + [0]
    >>> fair, any_ = (tp.fit_bayes(tp.BetaBinomial(a, a), tosses) for a in (1000, 1))
    >>> tp.compare({"fair": fair, "any": any_}, data=tosses)["probability"].round(2).to_dict()
    {'fair': 0.1, 'any': 0.9}
    """
    contest = Contest(fits, data, criteria=True)
    if contest.map:
        raise ModelError(
            f"{listing(contest.map)} are MAP fits, which have neither evidence nor AIC. "
            "Use ML or Bayes fits."
        )
    parts = [contest.evidences(prior), contest.left_out()] if contest.bayes else []
    parts += [contest.information_criteria()] if contest.ml else []
    if contest.rowless:
        message = (
            f"{listing(contest.rowless)} keep no rows. Pass data= for the LOO and stacking columns."
        )
        contest.findings.append(Finding("no_rows", message))
    warn(contest.findings)
    return pd.concat(parts, axis=1).reindex(contest.names).rename_axis("model")
