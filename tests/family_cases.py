"""For each family, true parameters and the same distribution written with SciPy alone."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import special, stats

import triptych as tp

COUNTS, AMOUNTS = np.arange(200), np.geomspace(1e-7, 300, 6000)
LINE = np.sinh(np.linspace(-6, 6, 12_001))
INVERSE = {"logit": special.expit, "probit": special.ndtr, "cloglog": stats.gumbel_l.cdf}


@dataclass(frozen=True)
class Case:
    family: str
    extra: dict
    grid: np.ndarray
    impossible: tuple = ()
    options: dict = field(default_factory=dict)
    modelled: str | None = None  # the parameter that depends on z

    @property
    def others(self):
        """The family's parameters besides the mean's."""
        return [name for name in self.extra if name in ("sigma", "nu", "alpha", "psi")]

    def with_formula(self, name):
        """The same law at z = 0, with the parameter `name` rising in z."""
        extra = dict(self.extra)
        linked = (special.logit if name == "psi" else np.log)(extra.pop(name))
        extra |= {f"{name}~Intercept": linked, f"{name}~z": 0.5}
        return replace(self, extra=extra, modelled=name)

    @property
    def truth(self):
        if self.family == "categorical":
            return self.extra
        return ({} if self.family == "ordinal" else {"Intercept": 0.5}) | {"x": 0.6} | self.extra

    def model(self, **more):
        formula = f"y ~ x; {self.modelled} ~ z" if self.modelled else "y ~ x"
        return tp.Regression(formula, self.family, **self.options, **more)

    def __str__(self):
        return "-".join([self.family, *self.options.values(), *filter(None, [self.modelled])])


CASES = [
    Case("gaussian", {"sigma": 0.7}, LINE),
    Case("student_t", {"sigma": 0.7, "nu": 4}, LINE),
    *(Case("bernoulli", {}, COUNTS[:2], (2, 0.5, -1), {"link": link}) for link in INVERSE),
    *(
        Case("binomial", {}, COUNTS[:10], (12, 0.9, -1), {"link": link, "trials": "n"})
        for link in INVERSE
    ),
    *(
        Case("beta_binomial", {"nu": 4}, COUNTS[:10], (12,), {"link": link, "trials": "n"})
        for link in INVERSE
    ),
    Case("poisson", {}, COUNTS, (1.9, -1)),
    Case("negativebinomial", {"alpha": 1.5}, COUNTS, (1.9, -1)),
    Case("zero_inflated_poisson", {"Intercept": 1.2, "psi": 0.7}, COUNTS, (1.9, -1)),
    Case(
        "zero_inflated_negativebinomial",
        {"Intercept": 2, "alpha": 3, "psi": 0.7},
        COUNTS,
        (1.9, -1),
    ),
    Case("gamma", {"alpha": 3}, AMOUNTS, (0, -1)),
    Case("lognormal", {"sigma": 0.7}, AMOUNTS, (0, -1)),
    Case("lognormal", {"sigma": 0.7}, AMOUNTS, (0, -1), {"event": "seen"}),
    Case("exponential", {}, AMOUNTS, (-1,), {"event": "seen"}),
    Case("weibull", {"alpha": 1.6}, AMOUNTS, (0, -1), {"event": "seen"}),
    *(
        Case(
            "beta",
            {"Intercept": -0.3, "x": 0.3, "nu": 12},
            np.linspace(1e-9, 1 - 1e-9, 4000),
            (0, 1, 40),
            {"link": link},
        )
        for link in INVERSE
    ),
    Case(
        "ordinal",
        {"cutpoints[0|1]": -0.8, "cutpoints[1|2]": 0.3, "cutpoints[2|3]": 1.2},
        COUNTS[:4],
    ),
    Case(
        "categorical",
        {"Intercept[1]": 0.3, "x[1]": 0.6, "Intercept[2]": -0.2, "x[2]": -0.5},
        COUNTS[:3],
    ),
]
USUAL_LINKS = [case for case in CASES if case.options.get("link", "logit") == "logit"]
FORMULA_CASES = [case.with_formula(name) for case in USUAL_LINKS for name in case.others]


@dataclass
class Reference:
    """A SciPy law, with extra zeros or censoring where the family has them."""

    law: object
    psi: float = 1.0
    censored: bool = False

    def cdf(self, y):
        return 1 - self.psi + self.psi * self.law.cdf(y)

    def ppf(self, q):
        inner = (q - 1 + self.psi) / self.psi
        return np.where(inner > 0, self.law.ppf(np.maximum(inner, 1e-300)), 0)

    def mean(self):
        return self.psi * self.law.mean()

    def log_density(self, data):
        y = data["y"].to_numpy()
        if hasattr(self.law, "pmf"):
            return np.log((1 - self.psi) * (y == 0) + self.psi * self.law.pmf(y))
        return np.where(self.censored & (data["seen"] == 0), self.law.logsf(y), self.law.logpdf(y))

    def draw(self, rows, rng):
        return self.law.ppf(rng.random(rows)) * (rng.random(rows) < self.psi)


@dataclass
class Classes:
    below: np.ndarray  # P(y ≤ k), by row and class

    def cdf(self, y):
        return self.below[0, y.astype(int)]

    def pmf(self, y):
        return np.diff(self.below, prepend=0)[np.arange(len(y)), y.astype(int)]

    def mean(self):
        """Of each class's indicator."""
        return np.diff(self.below, prepend=0)

    def ppf(self, q):
        return (q[:, None] > self.below).sum(axis=1)


def distribution(case, t, data, columns=None, shift=0.0):
    """At the parameters `t`. `columns` are the slopes', by name, and `shift` is added to η."""
    columns, n = columns or {"x": data["x"]}, data["n"].to_numpy()

    def linear(suffix=""):
        slopes = sum(t[name + suffix] * np.asarray(column) for name, column in columns.items())
        return t.get(f"Intercept{suffix}", 0.0) + slopes + shift

    if case.family == "categorical":
        etas = np.column_stack([0 * n, linear("[1]"), linear("[2]")])
        return Reference(Classes(special.softmax(etas, axis=1).cumsum(axis=1)))
    eta = linear()
    if case.family == "ordinal":
        cutpoints = [t[name] for name in case.extra] + [np.inf]
        return Reference(Classes(special.expit(cutpoints - eta[:, None])))
    if name := case.modelled:
        linked = t[f"{name}~Intercept"] + t[f"{name}~z"] * data["z"].to_numpy()
        t = dict(t) | {name: (special.expit if name == "psi" else np.exp)(linked)}
    mu, p = np.exp(eta), INVERSE[case.options.get("link", "logit")](eta)
    laws = {
        "gaussian": lambda: stats.norm(eta, t["sigma"]),
        "student_t": lambda: stats.t(t["nu"], eta, t["sigma"]),
        "bernoulli": lambda: stats.bernoulli(p),
        "binomial": lambda: stats.binom(n, p),
        "beta_binomial": lambda: stats.betabinom(n, t["nu"] * p, t["nu"] * (1 - p)),
        "poisson": lambda: stats.poisson(mu),
        "negativebinomial": lambda: stats.nbinom(t["alpha"], t["alpha"] / (t["alpha"] + mu)),
        "gamma": lambda: stats.gamma(t["alpha"], scale=mu / t["alpha"]),
        "lognormal": lambda: stats.lognorm(t["sigma"], scale=mu),
        "exponential": lambda: stats.expon(scale=mu),
        "weibull": lambda: stats.weibull_min(t["alpha"], scale=mu),
        "beta": lambda: stats.beta(t["nu"] * p, t["nu"] * (1 - p)),
    }
    return Reference(
        laws[case.family.removeprefix("zero_inflated_")](),
        t.get("psi", 1.0),
        "event" in case.options,
    )


def simulate(case, rows, seed=0, truth=None):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"x": rng.uniform(-1.5, 1.5, rows), "n": rng.integers(3, 10, rows), "seen": 1}
    )
    if case.modelled:
        data["z"] = rng.uniform(-1.5, 1.5, rows)
    data["y"] = distribution(case, case.truth if truth is None else truth, data).draw(rows, rng)
    return censor(data, rng) if "event" in case.options else data


def censor(data, rng):
    end = rng.uniform(1, 6, len(data))
    return data.assign(seen=(data["y"] < end).astype(int), y=np.minimum(data["y"], end))
