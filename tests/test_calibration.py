"""Simulation-based calibration (Talts et al. 2018): the truth's rank among the draws is uniform.

A histogram of ranks is slow to show a wrong width, so each run also ranks the truth's distance from
the middle of the draws, over all parameters at once (a test quantity, as in Modrák et al. 2023).
"""

import numpy as np
import pandas as pd
import pytest
from family_cases import CASES, FORMULA_CASES, USUAL_LINKS, simulate
from scipy import special, stats
from shared import normal

import triptych as tp
from triptych.inference.sampling import independence

pytestmark = pytest.mark.slow

DRAWS, THINNING, ALARM = 100, 5, 2e-4
KEPT, FAMILY_RUNS, RUNS, NUTS_RUNS = 2 * DRAWS // THINNING, 300, 200, 4
FORMULAS = ("gaussian-sigma", "zero_inflated_poisson-psi", "gamma-alpha")
CALIBRATED = [
    *(case for case in CASES if str(case) in map(str, USUAL_LINKS) or case.family == "bernoulli"),
    *(case for case in FORMULA_CASES if str(case) in FORMULAS),
]
LAWS = {
    "sigma": (tp.Prior("Gamma", alpha=4, beta=4), stats.gamma(4, scale=1 / 4)),
    "alpha": (tp.Prior("Gamma", alpha=4, beta=1.5), stats.gamma(4, scale=1 / 1.5)),
    "nu": (tp.Prior("Gamma", alpha=6, beta=0.6), stats.gamma(6, scale=1 / 0.6)),
    "psi": (tp.Prior("Beta", alpha=5, beta=2), stats.beta(5, 2)),
}


def worst_p_value(ranks):
    """The less of two: of χ² tests on five bins, times their number; and of the mean distance."""
    ranks = np.array(ranks)
    shares = (ranks + np.random.default_rng(0).random(ranks.shape)) / (KEPT + 1)
    counts = [np.bincount(bins, minlength=5) for bins in (5 * shares[:, :-1].T).astype(int)]
    shape = len(counts) * stats.chisquare(counts, axis=1).pvalue.min()
    width = 2 * stats.norm.sf(abs(special.ndtri(shares[:, -1]).sum()) / np.sqrt(len(ranks)))
    return min(shape, width)


def ranks_among(draws, truth):
    """Of each parameter, then of the distance, whose metric treats truth and draws alike."""
    points = np.vstack([truth, draws])
    points -= points.mean(axis=0)
    distances = (np.linalg.qr(points)[0] ** 2).sum(axis=1)  # Mahalanobis's
    return [*(draws < truth).sum(axis=0), (distances[1:] < distances[0]).sum()]


def draws_of(fit, names, thinning=THINNING):
    draws = fit._result.draws()[:, ::thinning]
    table = pd.DataFrame(np.concatenate(draws), columns=fit._problem.layout.names)
    return table[list(names)].to_numpy()


def ranks_of(fit, truth):
    return ranks_among(draws_of(fit, truth), [*truth.values()])


def narrowed(draws, width):
    return draws.mean(axis=0) + width * (draws - draws.mean(axis=0))


def pooled(ranks):
    """Models differ in their parameters, so keep each one's first and last, and the distance."""
    return [[own[0], *own[-2:]] for own in ranks]


def experiments(case, runs, rng, rows=15):
    """The model, with truths from its priors and data from those."""
    laws = {name: LAWS.get(name, (normal(0, 0.4), stats.norm(0, 0.4))) for name in case.truth}
    cutpoints = [name for name in laws if name.startswith("cutpoints")]
    priors = {name: prior for name, (prior, _) in laws.items() if name not in cutpoints}
    model = case.model(priors=priors | ({"cutpoints": normal(0, 1)} if cutpoints else {}))
    while runs:
        truth = {name: law.rvs(random_state=rng) for name, (_, law) in laws.items()}
        truth |= zip(cutpoints, np.sort(rng.normal(size=len(cutpoints))), strict=True)
        data = simulate(case, rows * (3 if case.modelled else 1), rng, truth)
        # Selecting on the data alone keeps the ranks uniform.
        absent = case.family in ("ordinal", "categorical") and data["y"].nunique() < len(case.grid)
        if not absent and not (case.family == "beta" and data["y"].isin([0, 1]).any()):
            runs -= 1
            yield model, data, truth


def calibrate(case):
    rng = np.random.default_rng(0)
    return worst_p_value(
        [
            ranks_of(tp.fit_bayes(model, data, rng, DRAWS, 2, "independence"), truth)
            for model, data, truth in experiments(case, FAMILY_RUNS, rng)
        ]
    )


@pytest.mark.parametrize("case", CALIBRATED, ids=str)
def test_the_independence_chain_is_calibrated_in_each_family(case):
    assert calibrate(case) > ALARM


def test_nuts_is_calibrated():
    """Its runs are slow, so ranks are pooled; each family's width is held to the other chain's."""
    rng, runs = np.random.default_rng(0), []
    for case in CALIBRATED:
        ratios = []
        for model, data, truth in experiments(case, NUTS_RUNS, rng):
            nuts = tp.fit_bayes(model, data, rng, 2 * DRAWS, 1, "nuts")
            other = tp.fit_bayes(model, data, rng, 1000, 1, "independence")
            runs.append((draws_of(nuts, truth), [*truth.values()]))
            ratios.append(draws_of(nuts, truth, 1).std(0) / draws_of(other, truth, 1).std(0))
        assert abs(np.log(ratios).mean()) < -np.log(0.7) / 2, case
    assert worst_p_value(pooled(ranks_among(*run) for run in runs)) > ALARM
    assert worst_p_value(pooled(ranks_among(narrowed(d, 0.7), t) for d, t in runs)) < ALARM


@pytest.mark.parametrize(
    "sizes",
    [[len(case.truth) for case in CALIBRATED] * NUTS_RUNS, [2] * RUNS],
    ids=["pooled", "smallest family"],
)
@pytest.mark.parametrize(("width", "least", "most"), [(1, 0, 0.01), (0.7, 0.9, 1), (1.43, 0.9, 1)])
def test_the_power_against_a_wrong_width(sizes, width, least, most):
    rng = np.random.default_rng(0)

    def alarm():
        runs = [(width * rng.normal(size=(KEPT, k)), rng.normal(size=k)) for k in sizes]
        return worst_p_value(pooled(ranks_among(*run) for run in runs)) < ALARM

    assert least <= np.mean([alarm() for _ in range(200)]) <= most


def test_a_chain_that_forgets_its_proposal_density_is_caught(monkeypatch):
    run_chains = independence.run_chains

    def biased(density, proposal, *rest):
        class Forgetful(type(proposal)):
            def draw(self, count, rng):
                return proposal.draw(count, rng)[0], np.zeros(count)

        return run_chains(density, Forgetful(proposal.mean, proposal.root, proposal.df), *rest)

    monkeypatch.setattr(independence, "run_chains", biased)
    assert calibrate(CASES[0]) < ALARM


@pytest.mark.parametrize(("family", "size"), [("gaussian", 4), ("bernoulli", 3)])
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
    for _ in range(RUNS):
        beta, sd, rho = rng.normal(0, 0.5, 2), rng.gamma(3, 1 / 5, 2), 2 * rng.beta(2, 2) - 1
        effects = rng.multivariate_normal([0, 0], np.outer(sd, sd) * [[1, rho], [rho, 1]], 7)
        data = pd.DataFrame({"g": np.arange(7).repeat(size), "x": rng.uniform(-1, 1, 7 * size)})
        eta = (beta + effects)[data["g"], 0] + (beta + effects)[data["g"], 1] * data["x"]
        draw = {
            "gaussian": rng.normal,
            "bernoulli": lambda e: rng.binomial(1, special.expit(e)),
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
    assert worst_p_value(ranks) > ALARM


@pytest.mark.parametrize("family", ["gaussian", "bernoulli"], ids=["split plot", "binary pairs"])
def test_nested_groups_are_calibrated(family):
    rng, ranks, normal_outcome = np.random.default_rng(0), [], family == "gaussian"
    counts = {"whole": 12, "block": 4} if normal_outcome else {"pair": 18}
    data = pd.DataFrame({name: np.arange(36) * n // 36 for name, n in counts.items()})
    data["x"] = (data["whole"] % 3 - 1) if normal_outcome else np.arange(36) % 2
    gamma = tp.Prior("Gamma", alpha=4, beta=2)
    priors = {"Intercept": normal(), "x": normal(), "group_sd": gamma}
    formula = "y ~ x + " + " + ".join(f"(1 | {name})" for name in counts)
    model = tp.Regression(formula, family, priors=priors | ({"sigma": 1} if normal_outcome else {}))
    for _ in range(RUNS):
        truth = {"Intercept": rng.normal(), "x": rng.normal()}
        eta = truth["Intercept"] + truth["x"] * data["x"]
        for name, count in counts.items():
            sd = truth[f"sd(Intercept | {name})"] = rng.gamma(4, 1 / 2)
            effects = rng.normal(0, sd, count)
            eta, truth[f"effects({name})[Intercept, 1]"] = eta + effects[data[name]], effects[1]
        y = rng.normal(eta) if normal_outcome else eta > rng.logistic(size=36)
        ranks.append(
            ranks_of(tp.fit_bayes(model, data.assign(y=y), rng, DRAWS, 2, "independence"), truth)
        )
    assert worst_p_value(ranks) > ALARM


COVERED = ("gaussian", "bernoulli-logit", "gaussian-sigma")


@pytest.mark.parametrize("name", COVERED)
def test_intervals_under_default_priors_cover_a_fixed_truth(name):
    [case] = [case for case in CALIBRATED if str(case) == name]
    rng, truth, covered = np.random.default_rng(0), pd.Series(case.truth), []
    for _ in range(RUNS):
        table = tp.fit(case.model(), simulate(case, 150, rng), rng, 500, 2).summary()
        lower, upper = (table.xs(end, axis=1, level=1).T for end in ("lower", "upper"))
        covered.append((lower <= truth[table.index]) & (truth[table.index] <= upper))
    counts = np.sum(covered, axis=0)  # by method and parameter
    least, most = stats.binom.interval(1 - ALARM, RUNS, 0.95)
    assert counts.shape == (3, len(truth))
    assert ((least <= counts) & (counts <= most)).all(), counts
