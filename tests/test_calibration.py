"""Simulation-based calibration (Talts et al. 2018): the truth's rank among the draws is uniform."""

import numpy as np
import pandas as pd
import pytest
from family_cases import CASES, simulate
from scipy import special, stats
from shared import normal

import triptych as tp
from triptych.inference.sampling import independence

pytestmark = pytest.mark.slow

DRAWS, THINNING = 100, 5
LAWS = {
    "sigma": (tp.Prior("Gamma", alpha=4, beta=4), stats.gamma(4, scale=1 / 4)),
    "alpha": (tp.Prior("Gamma", alpha=4, beta=1.5), stats.gamma(4, scale=1 / 1.5)),
    "nu": (tp.Prior("Gamma", alpha=6, beta=0.6), stats.gamma(6, scale=1 / 0.6)),
    "psi": (tp.Prior("Beta", alpha=5, beta=2), stats.beta(5, 2)),
}


def worst_p_value(ranks):
    """The least p-value over parameters, times their number, of a χ² test on five bins."""
    bins = (
        (np.array(ranks) + np.random.default_rng(0).random(np.shape(ranks)))
        * 5
        // (2 * DRAWS // THINNING + 1)
    )
    return bins.shape[1] * min(
        stats.chisquare(np.bincount(b.astype(int), minlength=5)).pvalue for b in bins.T
    )


def ranks_of(fit, truth):
    draws = pd.DataFrame(
        fit._result.draws()[:, ::THINNING].reshape(2 * DRAWS // THINNING, -1),
        columns=fit._problem.layout.names,
    )
    return [(draws[name] < value).sum() for name, value in truth.items()]


def calibrate(case, sampler, runs, rows):
    rng, ranks = np.random.default_rng(0), []
    laws = {name: LAWS.get(name, (normal(0, 0.4), stats.norm(0, 0.4))) for name in case.truth}
    cutpoints = [name for name in laws if name.startswith("cutpoints")]
    priors = {name: prior for name, (prior, _) in laws.items() if name not in cutpoints}
    model = case.model(priors=priors | ({"cutpoints": normal(0, 1)} if cutpoints else {}))
    while len(ranks) < runs:
        truth = {name: law.rvs(random_state=rng) for name, (_, law) in laws.items()}
        truth |= zip(cutpoints, np.sort(rng.normal(size=len(cutpoints))), strict=True)
        data = simulate(case, rows, rng, truth)
        # Selecting on the data alone keeps the ranks uniform.
        absent = case.family in ("ordinal", "categorical") and data["y"].nunique() < len(case.grid)
        if not absent and not (case.family == "beta" and data["y"].isin([0, 1]).any()):
            ranks.append(ranks_of(tp.fit_bayes(model, data, rng, DRAWS, 2, sampler), truth))
    return worst_p_value(ranks)


@pytest.mark.parametrize(("sampler", "runs"), [("independence", 300), ("nuts", 60)])
@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c.options.get("link", "logit") == "logit" or c.family == "bernoulli"],
    ids=str,
)
def test_each_family_and_sampler_is_calibrated(case, sampler, runs):
    assert calibrate(case, sampler, runs, rows=15) > 2e-4


def test_a_chain_that_forgets_its_proposal_density_is_caught(monkeypatch):
    run_chains = independence.run_chains

    def biased(density, proposal, *rest):
        class Forgetful(type(proposal)):
            def draw(self, count, rng):
                return proposal.draw(count, rng)[0], np.zeros(count)

        return run_chains(density, Forgetful(proposal.mean, proposal.root, proposal.df), *rest)

    monkeypatch.setattr(independence, "run_chains", biased)
    assert calibrate(CASES[0], "independence", 300, rows=15) < 2e-4


@pytest.mark.parametrize(
    ("family", "size"), [("gaussian", 2), ("gaussian", 40), ("bernoulli", 3), ("poisson", 30)]
)
def test_group_effects_are_calibrated(family, size):
    rng, ranks = np.random.default_rng(0), []
    priors = {
        "Intercept": normal(0, 0.5),
        "x": normal(0, 0.5),
        "group_sd": tp.Prior("Gamma", alpha=3, beta=5),
        "group_cor": tp.Prior("LKJCorr", eta=2),
    }
    model = tp.Regression(
        "y ~ x + (1 + x | g)",
        family,
        priors=priors | ({"sigma": 1} if family == "gaussian" else {}),
    )
    for _ in range(200):
        beta, sd, rho = rng.normal(0, 0.5, 2), rng.gamma(3, 1 / 5, 2), 2 * rng.beta(2, 2) - 1
        effects = rng.multivariate_normal([0, 0], np.outer(sd, sd) * [[1, rho], [rho, 1]], 7)
        data = pd.DataFrame({"g": np.arange(7).repeat(size), "x": rng.uniform(-1, 1, 7 * size)})
        eta = (beta + effects)[data["g"], 0] + (beta + effects)[data["g"], 1] * data["x"]
        draw = {
            "gaussian": rng.normal,
            "bernoulli": lambda e: rng.binomial(1, special.expit(e)),
            "poisson": lambda e: rng.poisson(np.exp(e)),
        }
        fit = tp.fit_bayes(model, data.assign(y=draw[family](eta)), rng, DRAWS, 2, "independence")
        names = [
            "Intercept",
            "x",
            "sd(Intercept | g)",
            "sd(x | g)",
            "cor(Intercept, x | g)",
            "effects(g)[x, 3]",
        ]
        ranks.append(ranks_of(fit, dict(zip(names, [*beta, *sd, rho, effects[3, 1]], strict=True))))
    assert worst_p_value(ranks) > 2e-4
