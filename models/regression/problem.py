"""A regression bound to its data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import linalg, special

from triptych.errors import DataError, Finding, listing
from triptych.models import tables
from triptych.models.arrays import Array, Random
from triptych.models.density import Density, Method
from triptych.models.families.family import Auxiliary
from triptych.models.formula.design import Coding, Encoder
from triptych.models.formula.syntax import term_label
from triptych.models.layout import Block, Layout, variable_name
from triptych.models.outcomes import success_of
from triptych.models.priors import Prior, Priors
from triptych.models.protocol import Contrast, Model, Outcome, Problem, Rows, equal_tailed
from triptych.models.regression import horseshoe
from triptych.models.regression.contrasts import contrasts
from triptych.models.regression.declaration import Declaration
from triptych.models.regression.default_priors import default_priors
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.dispersion import overdispersion
from triptych.models.regression.geometry import Geometry
from triptych.models.regression.given_noise import SigmaAlone
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.likelihood import Likelihood, Observations
from triptych.models.regression.parameters import Parameter, match_priors
from triptych.models.regression.reading import CLASSES, Recipe
from triptych.models.regression.rows import RegressionRows
from triptych.models.regression.slope_scales import slope_scales
from triptych.models.regression.widening import rough_maximum, widened


class RegressionProblem(Problem):
    """θ holds the coefficients, then any cutpoints, then the family's auxiliary parameters."""

    data: pd.DataFrame

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        table: tables.Table,
        priors: Priors,
        state: Mapping[str, Any] | None,
    ) -> None:
        self.model, self.recipe, self.data = model, recipe, table.frame
        self.weights_column, self.dropped = recipe.weights, table.dropped
        self.coding = Coding.from_json(state["coding"]) if state else Coding()
        stated_weights = self.data[recipe.weights].to_numpy() if recipe.weights else None
        weights = np.ones(len(self.data)) if stated_weights is None else stated_weights
        self.count = float(weights.sum())
        encoder = Encoder(self.data, self.coding, True, stated_weights)
        size = recipe.sizes(self.data)
        y = recipe.outcomes(encoder, size)
        self.levels = self.coding.levels.get(CLASSES, [])
        self.family = family = replace(recipe.family, classes=len(self.levels))
        design, offset = RegressionRows.encode(recipe, encoder)
        self.names, self.terms = design.names, design.terms
        self.observations = Observations(y, size, weights, offset)
        shift = 0.0 if offset is None else offset
        self.geometry = Geometry.of(design.matrix, family.working(y, size) - shift, weights)
        self.location = family.location(y, size, shift, weights)
        spread = self.geometry.working_spread or abs(self.location) or 1.0
        self.scale = family.scale(spread)
        self.parameters = self._parameters(encoder)
        if (names := pd.Index([p.name for p in self.parameters])).has_duplicates:
            twice = listing(names[names.duplicated()])
            raise DataError(f"Two parameters would be named {twice}. Rename the column.")
        self.findings = (*table.findings, *dict.fromkeys(encoder.findings))
        self.stated = match_priors(self.parameters, priors)
        self._inherited = Priors.from_json(state["priors"]) if state else Priors()
        pairs = list(zip(self.parameters, self.stated, strict=True))
        self.default_priors = tuple(p.name for p, prior in pairs if prior is None)
        lower, upper = np.array([p.support(prior) for p, prior in pairs]).reshape(-1, 2).T
        self.bounds = lower, upper

    # Parameters and priors

    def _parameters(self, encoder: Encoder) -> list[Parameter]:
        family, rows, found = self.family, self.observations, []
        shares: Any = (
            np.bincount(rows.y.astype(int), rows.weights, family.classes) if self.levels else []
        )
        for k in range(1, family.predictors + 1):
            for name, term in zip(self.names, self.terms, strict=True):
                keys: tuple[str, ...] = (term_label(term), *(["coefficients"] if term else []))
                start = 0.0
                if family.reads == "classes":
                    name, keys = f"{name}[{self.levels[k]}]", (name, *keys)
                    start = 0.0 if term else np.log(shares[k] / shares[0])
                found.append(Parameter(name, "slope" if term else "intercept", keys, start))
        if family.reads == "ordered":
            cuts = special.logit(np.cumsum(shares)[:-1] / self.count) - self.location
            labels = self._cutpoints.labels
            found += [
                Parameter(n, "cutpoint", ("cutpoints",), c)
                for n, c in zip(labels, cuts, strict=True)
            ]
        for auxiliary in family.auxiliaries:
            found.append(
                Parameter(
                    auxiliary.name,
                    "auxiliary",
                    (),
                    auxiliary.start(self._noise),
                    0,
                    auxiliary.upper,
                )
            )
        return found

    @property
    def _cutpoints(self) -> Block:
        pairs = zip(self.levels, self.levels[1:], strict=False)
        return Block("cutpoints", {"cutpoint": [f"{low}|{high}" for low, high in pairs]})

    @cached_property
    def auxiliaries(self) -> dict[int, Auxiliary]:
        places = [j for j, p in enumerate(self.parameters) if p.role == "auxiliary"]
        return dict(zip(places, self.family.auxiliaries, strict=True))

    def _blocks(self) -> list[Block]:
        blocks = (
            self._cutpoints if p.role == "cutpoint" else Block(p.name) for p in self.parameters
        )
        return list({block.name: block for block in blocks}.values())

    @cached_property
    def layout(self) -> Layout:
        blocks = (*self._blocks(), *horseshoe.blocks(self))
        latent = np.full(sum(block.size for block in blocks) - len(self.parameters), np.inf)
        return Layout(blocks, np.append(self.bounds[0], -latent), np.append(self.bounds[1], latent))

    def _defaults(self) -> list[Prior]:
        return default_priors(self)

    def _key(self, parameter: Parameter) -> str:
        return "cutpoints" if parameter.role == "cutpoint" else parameter.name

    @cached_property
    def prior(self) -> JointPrior:
        chosen = [
            self._inherited.get(self._key(parameter), stated)
            for parameter, stated in zip(self.parameters, self.stated, strict=True)
        ]
        defaults = np.array([prior is None for prior in chosen], dtype=bool)
        if defaults.any():
            chosen = [d if c is None else c for c, d in zip(chosen, self._defaults(), strict=True)]
        prior = JointPrior(self.parameters, horseshoe.with_defaults(self, chosen))
        noiseless = any(own.noiseless is not None for own in self.family.auxiliaries)
        if not defaults.any() or self.residual_df < 1 or (noiseless and self.fits_exactly):
            return prior
        slopes = np.array([parameter.role == "slope" for parameter in self.parameters])
        wider = widened(prior, defaults, slopes, self._rough_maximum, self.residual_df)
        if wider is prior.priors:
            return prior
        if cutpoints := [j for j, p in enumerate(self.parameters) if p.role == "cutpoint"]:
            shared = [own for j in cutpoints if isinstance(own := wider[j], Prior)]
            widest = max(shared, key=lambda own: own.arguments.get("sigma", 0))
            wider = [widest if j in cutpoints else own for j, own in enumerate(wider)]
        return JointPrior(self.parameters, wider)

    def _rough_maximum(self, priors: Sequence[Prior | float | None] | None) -> tuple[Array, Array]:
        prior = None if priors is None else JointPrior(self.parameters, priors)
        return rough_maximum(self._pilot(prior))

    def _pilot(self, prior: JointPrior | None) -> RegressionDensity:
        return RegressionDensity(self, "ml", prior)

    @property
    def priors(self) -> Priors:
        return Priors(dict(zip(map(self._key, self.parameters), self.prior.priors, strict=True)))

    def log_prior(self, theta: Array) -> Array:
        own = theta[:, : len(self.parameters)]
        return self.prior(own @ self.prior.mixing.T)[0] + horseshoe.log_prior(self, theta)

    def draw_prior(self, count: int, rng: Random) -> Array:
        elements = self.prior.draw_elements(count, rng)
        latent = horseshoe.draw(self, elements, rng)
        return np.hstack([self.prior.unmix(elements), latent])

    def _draw_parameters(self, count: int, rng: Random) -> Array:
        """Prior draws that need not go on past the reported parameters."""
        return self.draw_prior(count, rng)

    def prior_interval(self, level: float) -> Array:
        ends, exact = self.prior.intervals(level)
        if not exact.all():
            draws = self._draw_parameters(4000, np.random.default_rng(0))[:, : len(exact)]
            ends = np.where(exact, ends, equal_tailed(draws, level))
        return np.hstack([ends, np.full((2, self.layout.size - len(exact)), np.nan)])

    # The likelihood

    @cached_property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.family, self.geometry, self.observations)

    @cached_property
    def lift(self) -> Array:
        """From θ to the likelihood's γ."""
        others = len(self.parameters) - len(self.names) * self.family.predictors
        mappings = [self.likelihood.mapping] * self.family.predictors
        return np.asarray(linalg.block_diag(*mappings, np.eye(others)))

    def log_likelihood(self, theta: Array) -> Array:
        return self.likelihood(theta[:, : len(self.parameters)] @ self.lift.T)[0]

    @property
    def least_squares(self) -> bool:
        """Whether exact t theory holds for ML."""
        return self.family.least_squares

    @cached_property
    def _least_squares(self) -> tuple[int, float]:
        """The rank of the free columns, and the root mean square residual that they leave."""
        lower, upper = (side[: len(self.names)] for side in self.bounds)
        return self.geometry.least_squares(np.where(lower == upper, lower, np.nan))

    @cached_property
    def _noise(self) -> float:
        """A first guess at the working response's residual standard deviation."""
        residual = self.geometry.least_squares(np.full(len(self.names), np.nan))[1]
        return self.scale if residual <= self.geometry.rounding else residual

    @property
    def residual_df(self) -> float:
        return self.count - self._least_squares[0]

    @property
    def fits_exactly(self) -> bool:
        censored = self.family.size_from == "event" and not self.observations.size.all()
        return self._least_squares[1] <= self.geometry.rounding and not censored

    @cached_property
    def picture(self) -> tuple[Array, Array, Array]:
        """The fit as least squares in θ, per observation and in units of `scale`."""
        geometry, family, scale = self.geometry, self.family, self.scale
        for place in self.auxiliaries if family.least_squares else ():
            scale = (
                self.bounds[0][place] if self.bounds[0][place] == self.bounds[1][place] else scale
            )
        root = linalg.block_diag(*[geometry.root] * family.predictors)
        others = len(self.parameters) - root.shape[1]
        root = np.pad(root, ((0, 0), (0, others)))
        floors = np.pad(np.tile(geometry.floors, family.predictors), (0, others))
        target = np.append(self.location, geometry.target[1:])
        if family.reads == "ordered":
            root[0, len(self.names) :] = -1 / others
        if family.reads in ("ordered", "classes"):
            target = root @ [parameter.start for parameter in self.parameters]
        return root / scale, target / scale, floors / scale

    def density(self, method: Method) -> Density:
        if method != "ml" and horseshoe.blocks(self):
            return horseshoe.density(self, method)
        density = self._density(method, None if method == "ml" else self.prior)
        if method == "bayes" and density.has_noise_funnel and SigmaAlone.suits(self):
            return SigmaAlone(self, density)
        return density

    def _density(self, method: Method, prior: JointPrior | None) -> RegressionDensity:
        return RegressionDensity(self, method, prior)

    def slopes(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.role == "slope"]

    def with_slope_scales(self, scales: Array) -> list[Density]:
        units = slope_scales(self)
        joint = [self.prior.rescaled(units, scale) for scale in scales]
        return self._density("map", joint[len(joint) // 2]).under(joint)

    # What the rest of the library asks

    @cached_property
    def outcome(self) -> Outcome:
        outcome, rows = self.recipe.formula.outcome, self.observations
        values = self.data[next(iter(outcome.columns))]
        if (
            self.family.reads == "numbers"
            and len(outcome.columns) == 1
            and not tables.is_factor(values)
        ):
            y = values.to_numpy(float)
        elif self.family.reads == "binary" or not self.levels:
            y = rows.y
        else:
            y = np.array(self.levels, dtype=object)[rows.y.astype(int)]
        return Outcome(
            outcome.label,
            (*outcome.columns, *filter(None, [self.recipe.size])),
            self.family.discrete,
            tables.fingerprint(y, rows.size, rows.weights),
            self.recipe.log_jacobian(self.data),
            success_of(self.levels if self.family.reads == "binary" else []),
        )

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        outcome, reads, notes = self.recipe.formula.outcome, self.family.reads, []
        if reads == "binary":
            flags = self.data[next(iter(outcome.columns))].dtype == "boolean"
            success = self.levels[1] if self.levels else True if flags else 1
            notes.append(f"The success is {outcome.label} = {success!r}.")
        elif reads == "classes":
            notes.append(f"Coefficients compare each class with {self.levels[0]!r}.")
        elif reads == "numbers" and not outcome.is_column:
            notes.append(f"Predictions and scores are of {outcome.label}.")
        return tuple(notes)

    @property
    def observed_name(self) -> str:
        label = self.recipe.formula.outcome.label
        taken = {"chain", "draw", "observation", *self.layout.spans}
        return variable_name(f"{label} (observed)" if label in taken else label)

    def declare(self) -> pm.Model:
        return Declaration(self).model

    def rows(self, new: Any, scored: bool = False) -> Rows:
        return RegressionRows(self, self.data if new is None else tables.as_frame(new), scored)

    def observed(self) -> tuple[dict[str, tuple[tuple[str, ...], Array]], Rows | None]:
        y = self.observations.y.astype(int if self.family.discrete else float)
        return {self.observed_name: (("observation",), y)}, self.rows(None, scored=True)

    def impossible(self, theta: Array) -> Array:
        lower, upper = np.array([(p.lower, p.upper) for p in self.parameters]).T
        own = theta[:, : len(self.parameters)]
        return np.asarray(((own < lower) | (own > upper)).any(axis=1))

    def ratios(self) -> Array:
        logged = (
            self.recipe.formula.outcome.function == "log" and self.family.link_name == "identity"
        )
        if not (self.family.link.logarithmic or logged):
            return super().ratios()
        return np.array([p.role in ("intercept", "slope") for p in self.parameters])

    def contrasts(self, column: str) -> list[Contrast]:
        return contrasts(self, column)

    def review(self, theta: Array) -> tuple[Finding, ...]:
        return overdispersion(self, theta)

    def predictor(self, theta: Array) -> Array:
        """η of the fitted rows at one θ."""
        design, mapping = self.geometry.stand_in
        offset = self.observations.offset
        return np.asarray(
            (mapping @ theta[: len(self.names)]) @ design + (0 if offset is None else offset)
        )

    def state(self) -> dict[str, Any]:
        return {"coding": self.coding.to_json(), "priors": self.priors.to_json()}

    def extend(self, batch: Any) -> Problem:
        frame = tables.as_frame(batch)
        if not len(frame):
            return self
        # Defaults are learned anew, and so are transforms unless a stated prior is in their units.
        coding = self.coding.to_json()
        pairs = zip(self.parameters, self.stated, strict=True)
        if all(prior is None for p, prior in pairs if p.role != "auxiliary"):
            coding["transforms"] = {}
        return self.regrown(self.batch(frame), {"coding": coding, "priors": {}})

    def batch(self, frame: pd.DataFrame) -> tables.Table:
        return self.model.clean(RegressionRows.conform(self, frame, self.data.columns))

    @property
    def improper(self) -> tuple[str, ...]:
        return tuple(k for k, p in self.priors.items() if isinstance(p, Prior) and not p.proper)
