"""Whether a term is needed: by a test under ML, and by a Bayes factor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, special

from triptych.errors import Finding, ModelError, choices, listing
from triptych.inference.comparing.scores import evidence_ratios
from triptych.inference.ml import maximum_likelihood
from triptych.inference.optimising.point import PointEstimate
from triptych.inference.questions.answers import Answer
from triptych.inference.questions.cells import listed
from triptych.inference.result import Estimate, Result
from triptych.inference.sampling.settings import Sampling
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.problem import Problem
from triptych.models.protocol.sandwich import working_likelihood


def _hypotheses(problem: Problem, term: Any) -> dict[str, list[str]]:
    """By label, the terms to drop together. None of them is part of a term that stays."""
    terms = problem.terms
    if not terms:
        raise ModelError("This model has no term that can be tested.")
    if term is None:
        return {name: [name] for name, own in terms.items() if not own.within}
    loose, names = {"".join(name.split()): name for name in terms}, []
    for name in listed(term) or [term]:
        if (squeezed := "".join(str(name).split())) not in loose:
            raise ModelError(
                f"There is no test of {name!r}. Group terms, series and factors of thousands of "
                f"levels have none. {choices(name, terms)}"
            )
        names.append(loose[squeezed])
    if others := [
        *dict.fromkeys(t for name in names for t in terms[name].within if t not in names)
    ]:
        raise ModelError(
            f"{listing(names)} is part of {listing(others)}, so a test of it alone would depend on "
            f"how the columns are coded. Test them together, with test({names + others!r}), or "
            "see `effects`."
        )
    return {" + ".join(names): names}


def _places(problem: Problem, names: Sequence[str]) -> Array:
    return np.unique(np.concatenate([problem.terms[name].places for name in names]))


def _contrasts(result: PointEstimate, names: Sequence[str]) -> tuple[Array, Array | None]:
    """The terms' places and, if a smooth is among them, which sums of those to test.

    A penalty leaves little of most of a basis, so a curve is tested along the directions in which
    its heights vary most, as many as its edf rounded up (after Wood 2013).
    """
    problem, terms = result.problem, [result.problem.terms[name] for name in names]
    if not any(own.sds for own in terms) or problem.curves is None or result.edf is None:
        return _places(problem, names), None
    edf, sums = result.edf[~np.isnan(result.edf)], []
    for own in terms:
        if own.heights is None or not np.isfinite(root := result.root[own.places]).all():
            sums.append(np.eye(len(own.places)))
        else:
            rank = np.ceil(edf[np.isin(problem.curves.places, own.sds)] - 0.05).sum()
            axes = np.linalg.svd(own.heights @ root, full_matrices=False)[0]
            sums.append(axes[:, : int(rank)].T @ own.heights)
    return np.concatenate([own.places for own in terms]), linalg.block_diag(*sums)


def _by_ml(result: Estimate, names: Sequence[str], findings: list[Finding]) -> list[float]:
    """F on its two degrees of freedom, or else χ² = 2 (ℓ − ℓ₀)."""
    problem = result.problem
    if isinstance(result, PointEstimate) and all(problem.terms[name].wald for name in names):
        F, df, denominator = result.wald(*_contrasts(result, names))
        if np.isfinite(F) and np.isfinite(denominator):
            return [F, df, denominator, special.fdtrc(df, denominator, F)]
        if np.isfinite(F) or not df:
            return [F * df, df, denominator, special.chdtrc(df, F * df)]
        if problem.sandwich is not None or problem.outcome.restriction or problem.curves:
            message = (
                f"{' + '.join(names)} has no test: a coefficient is infinite or on a bound, or "
                "there are too few clusters for so many."
            )
            findings.append(Finding("no_estimate", message))
            return [np.nan, df, np.nan, np.nan]
    smaller = maximum_likelihood(problem.without(names, False), inner=True)
    findings += [
        Finding(f.code, f"(without {' + '.join(names)}) {f.message}")
        for f in smaller.findings
        if f.code in ("not_converged", "multimodal")
    ]
    statistic = np.maximum(2 * (result.log_likelihood - smaller.log_likelihood), 0)
    fewer = result.free_parameters - smaller.free_parameters
    return [statistic, fewer, np.inf, special.chdtrc(fewer, statistic) if fewer > 0 else np.nan]


def _log_bayes_factors(
    result: Result, hypotheses: Sequence[Sequence[str]], sampling: Sampling, rng: Random
) -> tuple[Array, list[Finding]]:
    """The other parameters keep their priors, which need not then be proper."""
    problem, prior = result.problem, result.problem.prior
    if problem.sandwich is not None:
        raise ModelError(working_likelihood("Bayes factor"))
    if prior.ambiguity:
        raise ModelError(prior.ambiguity)
    if (closed := problem.closed_form) is not None:
        others = (problem.without(names, True).closed_form for names in hypotheses)
        return closed.log_evidence() - np.array([own.log_evidence() for own in others if own]), []
    findings, found = [], np.full(len(hypotheses), np.nan)
    sds = [[j for name in names for j in problem.terms[name].sds] for names in hypotheses]
    tested = [
        {*names, *problem.layout.names[[*_places(problem, names), *own]]}
        for names, own in zip(hypotheses, sds, strict=True)
    ]
    proper = np.flatnonzero([own.isdisjoint(prior.improper) for own in tested])
    smaller = [problem.without(hypotheses[i], True) for i in proper.tolist()]
    ratios = evidence_ratios(
        result, [partial(lambda own: own, own) for own in smaller], sampling, rng
    )
    masses = np.array([own.prior.log_mass(rng)[0] for own in (problem, *smaller)])
    found[proper] = masses[1:] - masses[0] - ratios
    if len(proper) < len(found):
        message = "A term whose prior is improper has no Bayes factor. Give it a proper prior."
        findings.append(Finding("no_evidence", message))
    if np.isnan(ratios).any():
        message = "Some evidences could not be found reliably, so those Bayes factors are NaN."
        findings.append(Finding("unreliable", message))
    if defaults := [name for name in prior.defaults if any(name in own for own in tested)]:
        message = (
            f"These Bayes factors rest on the default priors of {listing(defaults)}. They fall as "
            "priors widen, so state priors that you believe before reading much into them."
        )
        findings.append(Finding("default_priors", message))
    return found, findings


def by_term(result: Result, term: Any, sampling: Sampling, rng: Random) -> Answer:
    if result.method == "map":
        raise ModelError("MAP has neither a likelihood ratio nor an evidence. Use ML or Bayes.")
    hypotheses, findings = _hypotheses(result.problem, term), list[Finding]()
    index = pd.Index(list(hypotheses), name="term")
    if isinstance(result, Estimate):
        lines = [_by_ml(result, names, findings) for names in hypotheses.values()]
        columns = ["statistic", "df", "denominator_df", "p_value"]
        return pd.DataFrame(lines, index, columns, float), findings
    logs, findings = _log_bayes_factors(result, [*hypotheses.values()], sampling, rng)
    return pd.DataFrame({"bayes_factor": np.exp(logs), "log_bayes_factor": logs}, index), findings
