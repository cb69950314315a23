"""Simulation-based calibration (Talts et al. 2018): the truth's rank among the draws is uniform.

A histogram of ranks is slow to show a wrong width, so each run also ranks the truth's distance from
the middle of the draws, over all parameters at once (a test quantity, as in Modrák et al. 2023).
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from family_cases import CASES, FORMULA_CASES, USUAL_LINKS, simulate
from scipy import special, stats
from shared import normal

import triptych as tp
from triptych.inference.sampling import independence

pytestmark = pytest.mark.slow

DRAWS, THINNING, ALARM = 100, 5, 2e-4
KEPT, FAMILY_RUNS, RUNS, WALKER_RUNS, NUTS_RUNS = 2 * DRAWS // THINNING, 300, 200, 60, 4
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
    ("sizes", "narrow"),
    [
        ([len(case.truth) for case in CALIBRATED] * NUTS_RUNS, 0.7),
        ([2] * RUNS, 0.8),
        ([8] * WALKER_RUNS, 0.8),
    ],
    ids=["pooled", "smallest family", "walkers"],
)
@pytest.mark.parametrize(("power", "least", "most"), [(0, 0, 0.01), (1, 0.9, 1), (-1, 0.9, 1)])
def test_the_power_against_a_wrong_width(sizes, narrow, power, least, most):
    width = narrow**power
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


def crossed_binary(rng):
    """With too many effects for all to lead."""
    sd, beta = rng.gamma(4, 1 / 3, 2), rng.normal(size=2)
    a, b = rng.normal(0, sd[0], 130), rng.normal(0, sd[1], 5)
    data = pd.DataFrame({"a": np.arange(260) // 2, "b": np.arange(260) % 5})
    data["x"] = rng.normal(size=260)
    eta = beta[0] + beta[1] * data["x"] + a[data["a"]] + b[data["b"]]
    gamma = tp.Prior("Gamma", alpha=4, beta=3)
    priors = {"Intercept": normal(), "x": normal(), "group_sd": gamma}
    truth = dict(zip(["Intercept", "x"], beta, strict=True))
    for name, own, effects in zip("ab", sd, (a, b), strict=True):
        truth[f"sd(Intercept | {name})"] = own
        truth |= {f"effects({name})[Intercept, {i}]": effects[i] for i in range(2)}
    model = tp.Regression("y ~ x + (1 | a) + (1 | b)", "bernoulli", priors=priors)
    return model, data.assign(y=eta > rng.logistic(size=260)), truth


def columns(rng, rows, beta):
    data = pd.DataFrame(rng.normal(size=(rows, len(beta)))).add_prefix("x")
    return data, data.to_numpy() @ beta, dict(zip(data.columns[:8], beta, strict=False))


def wide_counts(rng):
    data, eta, truth = columns(rng, 10, rng.normal(0, 0.4, 16))
    model = tp.Regression("y ~ 0 + .", "poisson", priors={"coefficients": normal(0, 0.4)})
    return model, data.assign(y=rng.poisson(np.exp(eta))), truth


def horseshoe(rng):
    scales, slab = 0.3 * np.abs(rng.standard_cauchy() * rng.standard_cauchy(8)), 2 / rng.gamma(2)
    data, eta, truth = columns(rng, 20, rng.normal(0, (scales**-2 + 1 / slab) ** -0.5))
    prior = tp.Prior("Horseshoe", tau=0.3, slab_scale=1, slab_df=4)
    model = tp.Regression("y ~ 0 + .", priors={"coefficients": prior, "sigma": 1})
    return model, data.assign(y=rng.normal(eta)), truth


def pooled_means(data):
    with pm.Model() as model:
        means = pm.Normal("mu") + pm.HalfNormal("tau") * pm.Normal("z", shape=len(data))
        pm.Normal("y", means, 0.5, observed=data["y"].to_numpy())
    return model


def own_model(rng):
    mu, tau, z = rng.normal(), abs(rng.normal()), rng.normal(size=6)
    truth = {"mu": mu, "tau": tau} | {f"z[{i}]": own for i, own in enumerate(z)}
    return tp.Custom(pooled_means), pd.DataFrame({"y": rng.normal(mu + tau * z, 0.5)}), truth


@pytest.mark.parametrize("experiment", [crossed_binary, wide_counts, horseshoe, own_model])
def test_walkers_are_calibrated(experiment):
    rng, runs = np.random.default_rng(0), []
    for _ in range(WALKER_RUNS):
        model, data, truth = experiment(rng)
        fit = tp.fit_bayes(model, data, rng, DRAWS, 2, "hmc")
        runs.append((draws_of(fit, truth), [*truth.values()]))
    assert worst_p_value([ranks_among(*run) for run in runs]) > ALARM
    assert worst_p_value([ranks_among(narrowed(d, 0.8), t) for d, t in runs]) < ALARM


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
