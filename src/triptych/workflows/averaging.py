"""Several models, each voting by its weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from os import PathLike
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy import special

from triptych.errors import Finding, ModelError, listing, warn
from triptych.inference.predicting.blend import Blend
from triptych.inference.predicting.forecast import Forecast
from triptych.inference.result import Result
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.rows import Groups
from triptych.results.fits import Fit
from triptych.results.questions import Answering
from triptych.results.side_by_side import Triptych
from triptych.runtime import numerics
from triptych.workflows.comparison import Contest, shares


@dataclass(frozen=True, eq=False, repr=False)
class Average(Answering):
    """What `average` returns. It predicts, scores and answers questions as a `Fit` does."""

    _fits: Mapping[str, Fit]
    _weights: tuple[float, ...]
    method: str
    """Where the weights came from: ``"stacking"``, ``"evidence"`` or ``"given"``."""
    diagnostics: tuple[Finding, ...]

    @property
    def fits(self) -> dict[str, Fit]:
        return dict(self._fits)

    @property
    def weights(self) -> pd.Series:
        return pd.Series(self._weights, pd.Index(list(self._fits), name="model"), name="weight")

    @property
    def _digest(self) -> int:
        return sum(fit._digest for fit in self._fits.values())

    @property
    def _voters(self) -> tuple[list[Fit], Array]:
        weights = np.array(self._weights)
        return list(compress(self._fits.values(), weights > 0)), weights[weights > 0]

    @property
    def _results(self) -> tuple[list[Result], Array]:
        fits, weights = self._voters
        return [fit._result for fit in fits], weights

    def _new_or_fitted(self, new: Any) -> Any:
        """By default the fitted rows, with every model's columns."""
        frames = [fit._problem.data for fit in self._voters[0] if fit._problem.data is not None]
        if new is not None or not frames:
            return new
        first, *others = frames
        if not all(frame.index.equals(first.index) for frame in others):
            raise ModelError(
                "The fits hold their rows in different orders. Pass the rows to predict."
            )
        return first.assign(**{str(c): f[c] for f in others for c in f if c not in first})

    def _forecast(self, new: Any, groups: Groups, scored: bool = False) -> Forecast:
        (fits, weights), new = self._voters, self._new_or_fitted(new)
        forecasts = [fit._forecast(new, groups, scored) for fit in fits]
        if len({len(forecast.rows.index) for forecast in forecasts}) > 1:
            raise ModelError("These models have different segments. Pass the rows to predict.")
        return Blend(forecasts, weights)

    def _log_predictive(self, new: Any) -> tuple[pd.Series, tuple[Finding, ...]]:
        (fits, weights), new = self._voters, self._new_or_fitted(new)
        each, findings = zip(*(fit._log_predictive(new) for fit in fits), strict=True)
        mixed = special.logsumexp(each, axis=0, b=weights[:, None])
        return pd.Series(mixed, each[0].index), sum(findings, ())

    def test(self, term: Any = None) -> NoReturn:
        """Refused: an average has no terms of its own."""
        raise ModelError(
            "An average has no terms of its own. See its `weights`, or test its `fits`."
        )

    def covariance(self) -> NoReturn:
        """Refused: an average has no parameters of its own."""
        raise ModelError("An average has no parameters of its own. See `derive`, or its `fits`.")

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file at exactly `path`, for `tp.load`."""
        from triptych.files.saving import save

        save(self, path)

    def __repr__(self) -> str:
        table = self.weights.to_frame().assign(
            model=[repr(fit.model) for fit in self._fits.values()]
        )
        lines = table.rename_axis(None).to_string(float_format="{:.3f}".format, justify="left")
        return "\n".join(
            [
                f"Average of {len(table)} models, by {self.method} weights",
                lines,
                *(f"! {f}" for f in self.diagnostics),
            ]
        )


@numerics()
def average(
    fits: Mapping[str, Fit | Triptych],
    weights: str | Mapping[str, float] = "stacking",
    prior: Mapping[str, float] | None = None,
    data: Any = None,
) -> Average:
    """The mixture of several posteriors' predictive distributions.

    Parameters
    ----------
    fits
        Bayes fits of the same rows, by name.
    weights
        ``"stacking"`` for the mixture that best predicts left-out rows, ``"evidence"`` for the
        posterior probabilities of the models, or your own by name.
    prior, data
        As in `compare`.

    Examples
    --------
    >>> tosses = [1] * 9 + [0]
    >>> fair, any_ = (tp.fit_bayes(tp.BetaBinomial(a, a), tosses) for a in (1000, 1))
    >>> both = tp.average({"fair": fair, "any": any_}, weights="evidence")
    >>> round(both.predict()["mean"].item(), 2)
    0.8
    """
    contest = Contest(fits, data)
    if others := [name for name in contest.names if name not in contest.bayes]:
        raise ModelError(
            f"Only posteriors can be averaged, and {listing(others)} have none. Use tp.fit_bayes."
        )
    if any(np.any(jacobian != 0) for jacobian in contest.jacobians.values()):
        raise ModelError(
            "These models predict the outcome on different scales, which cannot be mixed. In place "
            'of log(y) ~ ..., use y ~ ... with family="lognormal".'
        )
    kinds = [fit._problem.rows(None) for fit in contest.bayes.values()]
    if len({frozenset(rows.names) if rows.classes else len(rows.names) for rows in kinds}) > 1:
        raise ModelError(
            "These models predict different things: a mean beside classes, or other classes."
        )
    if len(successes := {fit._problem.outcome.success for fit in contest.bayes.values()}) > 1:
        raise ModelError(
            f"These models take different levels for the success: {listing(successes)}."
        )
    if not isinstance(weights, str):
        method, values = "given", shares(weights, contest.names, "weights")
    elif weights == "evidence":
        method, values = weights, contest.evidences(prior, strict=True)["probability"].to_numpy()
    elif weights != "stacking":
        raise ModelError(
            f'`weights` must be "stacking", "evidence" or a dict by name; got {weights!r}.'
        )
    elif contest.robust:
        raise ModelError(
            f"{listing(contest.robust)} have robust errors, which rule out stacking. Give "
            "weights of your own, or average fits without them."
        )
    elif contest.rowless:
        raise ModelError(
            f"{listing(contest.rowless)} keep no rows, and stacking needs them. Pass data=."
        )
    else:
        method, values = weights, contest.left_out()["stacking_weight"].to_numpy()
    warn(contest.findings)
    return Average(contest.bayes, tuple(values.tolist()), method, tuple(contest.findings))
