"""The features that the test of pairs crosses, and the model, data and fits of one cell."""

import re
import warnings
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from family_cases import USUAL_LINKS, censor, distribution
from pandas.testing import assert_frame_equal
from scipy import interpolate
from shared import FLAT, normal

import triptych as tp

ROWS, GROUPS, DRAWS, CHAINS = 300, 15, 1000, 2
CASE_OF = {case.family: case for case in USUAL_LINKS}
SPLINE = "bs(z, knots=[0], degree=2, lower_bound=-2, upper_bound=2)"


# The features


def plain_columns(data):
    return {"x": data["x"], "z": data["z"]}


def factor_columns(data):
    second = 1.0 * (data["f"] == "b")
    return {"x": data["x"], "f[T.b]": second, "x:f[T.b]": data["x"] * second}


def spline_columns(data):
    basis = interpolate.BSpline.design_matrix(data["z"], [-2, -2, -2, 0, 2, 2, 2], 2).toarray()
    return {"x": data["x"]} | {f"{SPLINE}[{j}]": basis[:, j] for j in (1, 2, 3)}


@dataclass(frozen=True)
class Term:
    formula: str
    columns: object = plain_columns
    offset: object = lambda data: 0.0
    varying: dict = field(default_factory=dict)  # the sd of each effect that varies by g


TERMS = {
    "plain": Term("x + z"),
    "factor": Term("x * f", factor_columns),
    "spline": Term(f"x + {SPLINE}", spline_columns),
    "offset": Term("x + z + offset(log(t))", offset=lambda data: np.log(data["t"].to_numpy())),
    "intercepts": Term("x + z + (1 | g)", varying={"Intercept": 0.7}),
    "slopes": Term("x + z + (1 + x | g)", varying={"Intercept": 0.7, "x": 0.6}),
    "other": Term("x + z; {other} ~ z"),
    "other groups": Term("x + z; {other} ~ z + (1 | g)", varying={"{other}~Intercept": 0.7}),
}
PRIORS = {
    "default": lambda truth: {},
    "normal": lambda truth: {"coefficients": normal(0.1, 2)},
    "laplace": lambda truth: {"coefficients": tp.Prior("Laplace", mu=0, b=1.5)},
    "fixed": lambda truth: {name: truth[name] for name in ("x", "x[1]") if name in truth},
    "flat": lambda truth: {"coefficients": FLAT},
    "horseshoe": lambda truth: {"coefficients": tp.Prior("Horseshoe")},
}


class Cell(NamedTuple):
    family: str
    term: str
    prior: str
    weighted: bool
    censored: bool
    transformed: bool
    slow_check: str | None

    def __str__(self):
        words = (name if value is True else value for name, value in self._asdict().items())
        return "-".join(filter(None, words))


HORSESHOES = [
    Cell("poisson", "intercepts", "horseshoe", True, False, False, None),
    Cell("weibull", "other", "horseshoe", False, True, True, None),
]


# These take Bayes a minute each, so ML alone fits them: their cells have a horseshoe.
UNSAMPLED = {
    *((family, "slopes") for family in ("categorical", "beta_binomial", "student_t", "beta")),
    *((family, "other groups") for family in ("student_t", "beta", "beta_binomial")),
    *(("zero_inflated_negativebinomial", term) for term in ("slopes", "other groups")),
}

# What may be refused. Anything else that raises fails its cell.

DURATIONS = {"lognormal", "exponential", "weibull"}


def refusal(family, term="plain", censored=False, **_):
    """The words in which the model itself is refused, if it is."""
    if censored and family not in DURATIONS:
        return "`event` is for"
    if "other" in term and not CASE_OF[family].others:
        return "None besides the mean"
    return "takes no offset" if (family, term) == ("categorical", "offset") else None


REFUSED_CALLS = {
    ("flat", "evidence"): (tp.ModelError, "improper"),
    ("flat", "prior_predictive"): (tp.ModelError, "improper"),
    ("flat", "regularisation_path"): (tp.ModelError, "proper prior"),
    ("horseshoe", "fit_map"): (tp.NoEstimateError, "no MAP"),
    ("horseshoe", "regularisation_path"): (tp.NoEstimateError, "no MAP"),
}


@contextmanager
def warning_of(*expected, perhaps=()):
    """The findings warned of are those expected, and nothing else warns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tp.TriptychWarning)
        warnings.simplefilter("always", RuntimeWarning)
        yield
    found = {re.match(r"\W*(\w+)", str(w.message))[1]: str(w.message) for w in caught}
    assert set(found) - set(perhaps) == set(expected) - set(perhaps), found


# A cell's model, its data and its fits


class Study:
    def __init__(self, cell, directory=None):
        self.cell, self.term, self.directory = cell, TERMS[cell.term], directory
        case = CASE_OF[cell.family]
        options = {key: value for key, value in case.options.items() if key != "event"}
        case = replace(case, options=options | ({"event": "seen"} if cell.censored else {}))
        if "other" in cell.term and case.others:
            case = case.with_formula("psi" if "psi" in case.others else case.others[0])
        self.case, self.discrete = case, case.grid.dtype.kind == "i"
        self.has_classes = cell.family in ("ordinal", "categorical")
        self.suffixes = ["[1]", "[2]"] if cell.family == "categorical" else [""]
        self.varying = {
            name.format(other=case.modelled) + suffix: sd
            for suffix in self.suffixes
            for name, sd in self.term.varying.items()
        }
        self.outcome, self.to_raw = "y", lambda y: y
        if cell.transformed and self.discrete:
            self.outcome, self.to_raw = "raw - 1", lambda y: y + 1
        elif cell.transformed:
            positive = case.grid[0] > 0
            self.outcome, self.to_raw = (
                ("sqrt(raw)", np.square) if positive else ("log(raw)", np.exp)
            )

    @cached_property
    def model(self):
        right = self.term.formula.format(other=self.case.modelled or "sigma")
        return tp.Regression(
            f"{self.outcome} ~ {right}",
            self.cell.family,
            priors=PRIORS[self.cell.prior](self.case.truth),
            weights="w" if self.cell.weighted else None,
            **self.case.options,
        )

    @cached_property
    def truth(self):
        names = [name + end for name in self.term.columns(self.predictors) for end in self.suffixes]
        truth = dict(zip(names, np.resize([0.3, -0.3, 0.4], len(names)), strict=True))
        truth |= {f"sd({name} | g)": sd for name, sd in self.varying.items()}
        truth |= {f"cor({a}, {b} | g)": 0.0 for a, b in combinations(self.varying, 2)}
        return truth | self.case.truth

    def stream(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.cell} {purpose}".encode()))

    @cached_property
    def predictors(self):
        rng = self.stream("predictors")
        return pd.DataFrame(
            {
                "x": rng.uniform(-1.2, 1.8, ROWS),
                "z": rng.uniform(-2, 2, ROWS),
                "f": rng.choice(["a", "b"], ROWS),
                "t": rng.uniform(0.5, 2, ROWS),
                "g": np.arange(ROWS) % GROUPS,
                "n": rng.integers(3, 10, ROWS),
                "w": rng.choice(3, ROWS, p=[0.1, 0.6, 0.3]) if self.cell.weighted else 1,
                "seen": 1,
            }
        )

    @cached_property
    def data(self):
        rng, data = self.stream("outcome"), self.predictors
        effects = {name: rng.normal(0, sd, GROUPS) for name, sd in self.varying.items()}
        data = data.assign(y=self.law(self.truth, data, effects).draw(ROWS, rng))
        data = censor(data, rng) if self.cell.censored else data
        return data.assign(raw=self.to_raw(data["y"]))

    @cached_property
    def rows(self):
        """Those that count."""
        return self.data[self.data["w"] > 0]

    def law(self, theta, data, effects):
        theta = dict(theta)
        for name, values in effects.items():
            theta[name] = theta.get(name, 0.0) + np.asarray(values)[data["g"]]
        return distribution(self.case, theta, data, self.term.columns(data), self.term.offset(data))

    def log_densities(self, theta, effects):
        return self.law(theta, self.rows, effects).log_density(self.rows)

    def covariance(self, theta):
        sds = np.array([theta[f"sd({name} | g)"] for name in self.varying])
        rho = [[theta.get(f"cor({a}, {b} | g)", 0.0) for a in self.varying] for b in self.varying]
        return np.outer(sds, sds) * (
            np.eye(len(sds)) + np.nan_to_num(np.add(rho, np.transpose(rho)))
        )

    def effects_of(self, fit):
        if not self.varying:
            return {}
        table = fit.group_effects()["estimate"]["g"].unstack("term")
        return {name: table[name].loc[range(GROUPS)].to_numpy() for name in self.varying}

    def unpack(self, values):
        """Arrays named as in `idata`, as parameters named as in `summary`, and group effects."""
        theta = {name: value for name, value in values.items() if name != "cutpoints"}
        if "cutpoints" in values:
            theta |= zip(self.case.extra, values["cutpoints"], strict=True)
        return theta, dict(zip(self.varying, values.get("effects(g)", ()), strict=True))

    @property
    def has_no_population_mean(self):
        return self.cell.term == "other groups" and self.cell.family in ("lognormal", "weibull")

    @property
    def sampled(self):
        """A horseshoe is compiled for each fit, so only the cells in `HORSESHOES` sample one."""
        return self.cell.prior != "horseshoe" or self.cell in HORSESHOES

    @cached_property
    def fits(self):
        return tp.fit(self.model, self.data, seed=1, draws=DRAWS, chains=CHAINS)

    @cached_property
    def ml(self):
        return self.fits.ml if self.sampled else tp.fit_ml(self.model, self.data)

    @property
    def points(self):
        return [self.ml] if self.cell.prior == "horseshoe" else [self.ml, self.fits.map]

    @property
    def whole(self):
        return self.fits if self.sampled else self.ml

    def refuses(self, call, *arguments):
        """Whether the cell may refuse `call`, in which case it has to."""
        if stated := REFUSED_CALLS.get((self.cell.prior, call.__name__)):
            with pytest.raises(stated[0], match=stated[1]):
                call(*arguments)
        return bool(stated)


FIT = {"ml": tp.fit_ml, "map": tp.fit_map}


def assert_same_estimates(first, second):
    assert_frame_equal(first.summary(), second.summary(), rtol=1e-3, atol=1e-4)
    assert first.log_likelihood == pytest.approx(second.log_likelihood, abs=1e-3)
