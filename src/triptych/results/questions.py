"""The analyst's questions, put to a fit or to an average of fits."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from triptych.errors import warn
from triptych.inference.questions import averages, derived
from triptych.inference.questions.answers import Answer, Asking
from triptych.inference.result import Result
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.rows import Groups, checked_groups
from triptych.results.predicting import Forecaster
from triptych.runtime import numerics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type By = str | Sequence[str] | None
type At = Mapping[str, Any] | None


def warned(answer: Answer) -> pd.DataFrame:
    warn(answer[1])
    return answer[0]


class Answering(Forecaster):
    """Each answer has `estimate`, `sd`, `lower` and `upper`: by the delta method for ML and MAP,
    and from the draws for Bayes."""

    @property
    @abstractmethod
    def _results(self) -> tuple[list[Result], Array]:
        """With their weights."""

    def _new_or_fitted(self, new: Any) -> Any:
        """None stands for rows that the first of the `_results` has whole."""
        return new

    @numerics()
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
        """The predicted mean, averaged over the fitted rows.

        Parameters
        ----------
        by
            Columns whose values split the rows, for an average of each part.
        at
            Columns with a value, or several, to be set in every row.
        data
            Rows to average over, in place of the fitted ones.
        groups
            As in `predict`. By default the population, except in a grouping named in `by` or `at`.
        above
            Adds `probability`, the posterior chance of exceeding this value.
        level
            The probability inside the interval.

        Examples
        --------
        >>> data = pd.DataFrame({"y": [0, 0, 0, 1, 0, 1, 1, 1], "arm": list("aaaabbbb")})
        >>> fit = tp.fit_ml(tp.Regression("y ~ arm", family="bernoulli"), data)
        >>> fit.means(by="arm")["estimate"].round(3).to_dict()
        {'a': 0.25, 'b': 0.75}
        """
        asking, data = Asking(*self._results, level, above), self._new_or_fitted(data)
        return warned(averages.means(asking, data, by, at, checked_groups(groups)))

    @numerics()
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
        """How a predictor moves those `means`: a number's slope, or each level against the first.

        Parameters
        ----------
        by, at, data, groups, above
            As in `means`.
        between
            Two values to contrast, from the first to the second.
        scale
            ``"difference"``, ``"ratio"``, ``"lift"`` (the ratio less one) or ``"odds_ratio"``.
            A slope's ratio is for one unit more, at the present rate of growth.

        Examples
        --------
        >>> data = pd.DataFrame({"y": [0, 0, 0, 1, 0, 1, 1, 1], "arm": list("aaaabbbb")})
        >>> fit = tp.fit_ml(tp.Regression("y ~ arm", family="bernoulli"), data)
        >>> fit.effects("arm", scale="ratio")["estimate"].round(3).to_dict()
        {'b / a': 3.0}
        """
        asking, data = Asking(*self._results, level, above), self._new_or_fitted(data)
        groups = checked_groups(groups)
        return warned(averages.effects(asking, data, by, at, groups, column, between, scale))

    @numerics()
    def derive(
        self,
        function: Callable[[Mapping[Any, Array]], Any],
        above: float | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Any function of the parameters, with its uncertainty.

        Parameters
        ----------
        function
            It gets the parameters by their names in `summary`, each an array of draws, and an
            array variable whole by its own name. It gives such an array, or a dict of them.
        above, level
            As in `means`.

        Examples
        --------
        >>> fit = tp.fit_ml(tp.BetaBinomial(1, 1), [1, 1, 1, 0])
        >>> fit.derive(lambda p: {"odds": p["p"] / (1 - p["p"])})["estimate"].round(3).to_dict()
        {'odds': 3.0}
        """
        return warned(derived.derive(Asking(*self._results, level, above), function))

    def plot_effects(self, column: str, level: float = 0.95, **options: Any) -> "Figure":
        """A forest plot of `effects`, which takes the same arguments."""
        from triptych.plots.effects import plot_effects

        tables = {self._results[0][0].method: self.effects(column, level, **options)}
        return plot_effects(tables, self._results[0][0].problem, column, level, options)
