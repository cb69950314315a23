"""What can be asked of anything that predicts: a fit, or an average of fits."""

from abc import ABC, abstractmethod
from typing import Any

import pandas as pd

from triptych import limits, seeds
from triptych.errors import Finding, warn
from triptych.inference.predicting import prediction
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.questions.residuals import residuals
from triptych.models.protocol.rows import Groups, checked_groups
from triptych.runtime import numerics


class Forecaster(ABC):
    @property
    @abstractmethod
    def _digest(self) -> int: ...

    @abstractmethod
    def _forecast(self, new: Any, groups: Groups, scored: bool = False) -> Forecast: ...

    @abstractmethod
    def _log_predictive(self, new: Any) -> tuple[pd.Series, tuple[Finding, ...]]: ...

    @numerics()
    def predict(
        self, new: Any = None, level: float = 0.95, groups: Groups = None, *, intervals: bool = True
    ) -> pd.DataFrame:
        """The mean and the likely range of the outcome, for each new row.

        Parameters
        ----------
        new
            A table with the predictors; by default the fitted rows. A row with a missing value or
            an unseen level gets NaN.
        level
            The probability inside each interval.
        groups
            Whom the mean is of, in a model with group effects: ``"fitted"`` for each row's own
            group, ``"typical"`` for effects of zero, or ``"population"`` for the average over all
            groups. By default the row's own, or the population where the group's column is absent.
        intervals
            False gives the `mean` alone, which is much quicker.

        Returns
        -------
        pandas.DataFrame
            On `new`'s index: `mean` with its interval `mean_lower`, `mean_upper`, and the interval
            `lower`, `upper` of a new outcome. For classes, a column of probabilities for each.

        Examples
        --------
        >>> fit = tp.fit_bayes(tp.BetaBinomial(2, 2), [1] * 6 + [0] * 4)
        >>> fit.predict().round(3)
            mean  mean_lower  mean_upper  lower  upper
        0  0.571       0.316       0.808    0.0    1.0
        """
        level, forecast = limits.probability(level), self._forecast(new, checked_groups(groups))
        table = prediction.predict(forecast, level, intervals)
        warn((*forecast.findings, *forecast.rows.outcome_findings * bool(intervals)))
        return table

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
        """Draws from the predictive distribution: a row for each of `new`, a column for each draw.

        The rows of one column share their parameters, so sums over rows have the right spread.
        `groups` is as in `predict`. With ``of="mean"`` the draws are of each row's mean, and
        carry the uncertainty of the parameters under every method.

        Examples
        --------
        >>> tp.fit_ml(tp.GammaPoisson(1, 1), [3, 1, 4]).simulate(draws=500, seed=1).shape
        (1, 500)
        """
        draws, forecast = (
            limits.whole(draws, "draws", 1, limits.DRAWS),
            self._forecast(new, checked_groups(groups)),
        )
        table = prediction.simulate(
            forecast, draws, seeds.stream(seed, self._digest, "simulate"), of
        )
        warn((*forecast.findings, *forecast.rows.outcome_findings * (of == "outcome")))
        return table

    @numerics()
    def residuals(self, data: Any = None, seed: seeds.Seed = None) -> pd.Series | pd.DataFrame:
        """Randomised quantile residuals, which are standard normal if the model is right.

        Parameters
        ----------
        data
            Rows with their outcomes; by default the fitted ones, which a conjugate fit lacks.
        seed
            For outcomes that are discrete or censored. Without one, the draws are always the same.

        Examples
        --------
        >>> fit = tp.fit_ml(tp.Regression("y ~ 1"), {"y": [1.0, 2.0, 3.0, 6.0]})
        >>> fit.residuals().round(2).tolist()
        [-1.07, -0.53, 0.0, 1.6]
        """
        forecast = self._forecast(data, None, scored=True)
        found = residuals(
            forecast, seeds.stream(0 if seed is None else seed, self._digest, "residuals")
        )
        warn(forecast.rows.findings)
        return found

    @numerics()
    def log_predictive(self, new: Any = None) -> pd.Series:
        """The log predictive density of each row's outcome.

        Examples
        --------
        >>> fit = tp.fit_bayes(tp.BetaBinomial(1, 1), [1, 1, 1])
        >>> np.exp(fit.log_predictive([1, 0])).round(3).tolist()
        [0.8, 0.2]
        """
        values, findings = self._log_predictive(new)
        warn(findings)
        return values.rename("log_predictive")
