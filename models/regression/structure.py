"""A regression as its parts: a family, a response, and the terms of each parameter's predictor."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from triptych.errors import DataError, ModelError, listing
from triptych.models.distributions.priors import HORSESHOE, Prior, Priors
from triptych.models.families.family import Auxiliary
from triptych.models.formula.design import (
    Coding,
    Design,
    Encoder,
    check_absorbed,
    refuse_identifier,
)
from triptych.models.formula.expressions import Expression, Factor
from triptych.models.formula.syntax import RightSide
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.layout import Layout
from triptych.models.regression.reading import Recipe
from triptych.models.regression.response import CLASSES, Response
from triptych.models.terms.absorbed import Absorbed, bias_of_levels, largest_factor, level_grouping
from triptych.models.terms.autoregressive import Autoregressive
from triptych.models.terms.fixed import Fixed, Scale, encode
from triptych.models.terms.geometry import Geometry, LeastSquares
from triptych.models.terms.grouped import Grouped
from triptych.models.terms.grouping import Grouping, Varying, groupings, in_order
from triptych.models.terms.horseshoe import Horseshoe
from triptych.models.terms.parameters import match_priors
from triptych.models.terms.plain import Cutpoints, Plain
from triptych.models.terms.predictor import Linear, Predictor, with_lookups
from triptych.models.terms.smooth import Curve, Smooth
from triptych.models.terms.term import LatentTerm, Shrinkage, Term

_WIDTH = 2.5  # of a default prior, in large changes of η


class Structure:
    """θ holds each term's parameters in turn, and then the latent terms' variables.

    The terms are the mean's columns, any cutpoints, each auxiliary parameter, and the groupings.
    `inherited` priors, from an earlier fit, stand in for stated and default ones alike.
    """

    def __init__(
        self, recipe: Recipe, data: pd.DataFrame, coding: Coding, stated: Priors, inherited: Priors
    ) -> None:
        self.recipe, self.data, self.coding = recipe, data, coding
        weights = data[recipe.weights].to_numpy() if recipe.weights else None
        encoder = Encoder(data, coding, True, weights)
        self.response = Response.read(recipe, encoder)
        self.count = float(len(data) if weights is None else weights.sum())
        self.levels = coding.levels.get(CLASSES, [])
        self.family = replace(recipe.family, classes=len(self.levels))
        self.information = self.response.weights * self.family.precisions(self.response.size)
        """Each row's weight in least squares."""
        self.precision = float(self.information.sum() / self.count) if recipe.precision else 1.0
        """The mean of the rows' precisions."""
        self.first_rows: list[Any] = []
        """Of each design, rounded, which tell models apart however their formulas are spelt."""
        large = largest_factor(recipe.formula.mean, encoder)
        levels = large and self._levels(*large, encoder)
        self.mean = self._mean(encoder, large and large[0], levels)
        self.terms: list[Term] = []
        self._add(self.mean)
        self.cutpoints = None
        if self.family.reads == "ordered":
            self.cutpoints = Cutpoints(
                self.terms[-1].span.stop,
                self.mean,
                self.levels,
                self.response.y,
                self._class_counts,
            )
            self.terms.append(self.cutpoints)
        self.auxiliary_terms = [
            self._add(self._auxiliary(auxiliary.at_precision(self.precision), encoder))
            for auxiliary in self.family.auxiliaries
        ]
        self.absorbed = None
        if large and levels:
            y, first = self.response.y, self.terms[-1].span.stop
            self.absorbed = Absorbed(
                first, large[0], levels, self.mean, y, self.information, self.family.discrete
            )
            self.terms.append(self.absorbed)
        self.grouped = self._grouped(encoder)
        """An absorbed factor comes first among them."""
        self.findings = tuple(dict.fromkeys(encoder.findings))

        self.parameters = [parameter for term in self.terms for parameter in term.parameters]
        if (names := pd.Index([p.name for p in self.parameters])).has_duplicates:
            twice = listing(names[names.duplicated()])
            raise DataError(f"Two parameters would be named {twice}. Rename the column.")
        self.stated = match_priors(self.parameters, stated)
        pairs = list(zip(self.parameters, self.stated, strict=True))
        self.bounds = np.array([p.support(prior) for p, prior in pairs]).reshape(-1, 2).T
        self.given = [inherited.get(parameter.key, prior) for parameter, prior in pairs]
        self.smooths = [term for term in self.terms if isinstance(term, Smooth)]
        self.curves = self._curves()
        """Those that can bend, each with the place of its sd."""
        self.penalised = np.array([j for _, curve in self.curves for j in np.r_[curve.span]], int)
        for term in self.grouped:
            term.centre_on(self.given[term.span])
        self.shrinkage: list[Shrinkage] = [
            Horseshoe(term, self.given[term.span], self.count)
            for term in self.terms
            if isinstance(term, Fixed)
            and any(getattr(prior, "name", None) == HORSESHOE for prior in self.given[term.span])
        ]
        self.latent: list[LatentTerm] = [*self.grouped, *self.shrinkage]

    # The terms

    def _add(self, term: Term) -> Term:
        self.terms.append(term)
        if isinstance(term, Fixed) and term.curves:
            self.terms.append(Smooth(term.span.stop, term.curves))
        return term

    def _curves(self) -> list[tuple[int, Curve]]:
        """A curve's coefficients take no prior besides its own, or are zero with its sd."""
        found = []
        for place, curve in (x for own in self.smooths for x in enumerate(own.curves, own.first)):
            if straight := self.bounds[1, place] == 0:
                self.bounds[:, curve.span] = 0.0
            else:
                found.append((place, curve))
            self.given[curve.span] = [0.0 if straight else Prior("Flat")] * curve.size
        return found

    @property
    def _class_counts(self) -> Array:
        return np.bincount(self.response.y.astype(int), self.response.weights, len(self.levels))

    def _encoded(
        self, side: RightSide, encoder: Encoder, intercept: bool, thin: bool = False
    ) -> tuple[Design, Array | None]:
        design, offset = encode(side, encoder, intercept, thin)
        first = design.matrix[:, :32].toarray() if thin else design.matrix
        self.first_rows += [
            x[..., :32].astype(np.float32) for x in (first, offset) if x is not None
        ]
        return design, offset

    def _levels(self, expression: Expression, value: Factor, encoder: Encoder) -> Grouping:
        """Of the factor to absorb."""
        levels, name = level_grouping(expression, encoder, value), self.recipe.family_name
        label, count = expression.label, len(levels.levels)
        check_absorbed(label, count)
        if self.recipe.weights is None:
            refuse_identifier(label, count, len(self.data))
        if name not in ("gaussian", "poisson"):
            raise ModelError(bias_of_levels(label, count, self.count / count, name))
        if name == "poisson" and self.recipe.formula.mean.groups:
            raise ModelError(
                f"{label} has {count:,} levels, and a count given its level's total is no longer "
                "independent of the others, as group terms need. Write those as factors too."
            )
        if not np.bincount(levels.codes, minlength=count).all():
            raise DataError(f"Some levels of {label} have no rows left.")
        return levels

    def _mean(
        self, encoder: Encoder, absorbed: Expression | None, levels: Grouping | None
    ) -> Fixed:
        family, rows, side = self.family, self.response, self.recipe.formula.mean
        side = replace(side, terms=tuple(term for term in side.terms if term != (absorbed,)))
        intercept = family.reads != "ordered" and levels is None
        design, offset = self._encoded(side, encoder, intercept, thin=levels is not None)
        shift = 0.0 if offset is None else offset
        working = family.working(rows.y, rows.size) - shift
        if levels is None:
            geometry = Geometry.of(design.matrix, working, self.information)
        else:
            geometry = Geometry.within(design.matrix, working, self.information, levels.codes)
        location = family.location(rows.y, rows.size, shift, self.information)
        unit = family.unit(geometry.working_sd or abs(location) or 1.0)
        location, discrete = (location, family.discrete) if levels is None else (0.0, False)
        scale = Scale(location, unit, (location, _WIDTH * unit), _WIDTH * unit, discrete)
        sets = {"": 0.0}
        if family.reads == "classes":
            odds = np.log(self._class_counts / self._class_counts[0])
            sets = {f"[{level}]": x for level, x in zip(self.levels[1:], odds[1:], strict=True)}
        return Fixed(0, side, design, offset, geometry, scale, self._ratio_of, "", intercept, sets)

    @property
    def _ratio_of(self) -> str:
        if self.recipe.formula.outcome.function == "log" and self.family.link_name == "identity":
            return "geometric means"
        return self.family.ratio_of

    def _auxiliary(self, auxiliary: Auxiliary, encoder: Encoder) -> Term:
        first, unit, weights = self.terms[-1].span.stop, self.mean.scale.unit, self.response.weights
        if (side := self.recipe.formula.others.get(auxiliary.name)) is None:
            return Plain(first, auxiliary, self._noise, unit)
        design, offset = self._encoded(side, encoder, intercept=True)
        shift = 0.0 if offset is None else float(np.average(offset, weights=weights))
        location = float(auxiliary.link(np.array(auxiliary.start(self._noise)))) - shift
        geometry = Geometry.of(design.matrix, np.full(len(weights), location), weights)
        (middle, sd), chance = auxiliary.linked_prior(unit), auxiliary.upper == 1
        scale = Scale(location, 1.0, (middle - shift, sd), _WIDTH if chance else 1.0, True)
        ratios = "odds of " * chance + auxiliary.name
        return Fixed(first, side, design, offset, geometry, scale, ratios, f"{auxiliary.name}~")

    @cached_property
    def varying(self) -> list[Varying]:
        """The group terms of every formula."""
        formula, family = self.recipe.formula, self.family
        mean = {k: "{}" + suffix for k, suffix in enumerate(self.mean.sets)}
        found = [Varying(term, mean) for term in formula.mean.groups]
        for place, own in enumerate(family.auxiliaries, family.leading):
            terms = formula.others[own.name].groups if own.name in formula.others else ()
            found += [Varying(term, {place: own.name + "~{}"}) for term in terms]
        return found

    def _grouped(self, encoder: Encoder) -> list[Grouped]:
        for grouping in in_order(groupings(self.varying, encoder)):
            single = len(grouping.levels) >= max(self.count, 2) and 0 in grouping.arguments
            if single and not grouping.is_series and self.family.link_name == "identity":
                self._check_single_rows(grouping)
            noise = self._noise if self.family.link_name == "identity" else 1.0
            first, unit = self.terms[-1].span.stop, self.mean.scale.unit
            kind = Autoregressive if grouping.is_series else Grouped
            self.terms.append(kind(first, grouping, self.response.weights, noise, unit))
        return [term for term in self.terms if isinstance(term, Grouped)]

    def _check_single_rows(self, grouping: Grouping) -> None:
        """Only a known part of each row's noise, as in a meta-analysis, tells it from an effect."""
        known = any(side.offsets for side in self.recipe.formula.others.values())
        if not (known or self.recipe.precision):
            raise DataError(
                f"{grouping.unit!r} has a group for each row, so its effects cannot be told from "
                "the noise. Leave the term out or, for a meta-analysis, give the rows' known "
                "inverse variances as precision=, with priors={'sigma': 1}."
            )

    @cached_property
    def constant_within(self) -> list[Grouped]:
        """The groupings with an intercept and groups of several rows, each with one outcome."""
        rows, found = self.response, []
        y = rows.y / np.maximum(rows.size, 1) if self.recipe.trials else rows.y
        repeats = rows.weights @ rows.size if self.recipe.trials else self.count
        for term in (term for term in self.grouped if term.intercept_sds(1)):
            codes, example = term.grouping.codes, np.empty(len(term.grouping.levels))
            example[codes] = y
            several = len(example) < (repeats if np.isin(y, (0, 1)).all() else self.count)
            if several and (example[codes] == y).all() and np.ptp(y):
                found.append(term)
        return found

    @property
    def plain(self) -> dict[int, Auxiliary]:
        """The auxiliary parameters without a formula, by their places in θ."""
        return {term.first: term.auxiliary for term in self.terms if isinstance(term, Plain)}

    # θ and γ

    @cached_property
    def layout(self) -> Layout:
        latent = [block for term in self.latent for block in term.latent]
        blocks = (*(block for term in self.terms for block in term.blocks), *latent)
        endless = np.full(sum(block.size for block in latent), np.inf) * [[-1], [1]]
        own = np.array([(p.lower, p.upper) for p in self.parameters]).reshape(-1, 2).T
        lower, upper = np.hstack([self.bounds, endless])
        return Layout(blocks, lower, upper, possible=np.hstack([own, endless]))

    def latent_span(self, term: LatentTerm) -> slice:
        spans = self.layout.spans
        return slice(spans[term.latent[0].name].start, spans[term.latent[-1].name].stop)

    def reported(self, working: Array) -> Array:
        """The parameters as the summary has them, from those that searches and samplers use."""
        theta = working.copy() if self.grouped else working
        for term in self.grouped:
            theta[:, term.span] = term.reported(working[:, term.span])
        return theta

    def working(self, theta: Array) -> Array:
        working = theta[:, : len(self.parameters)].copy()
        for term in self.grouped:
            working[:, term.span] = term.working(theta[:, term.span])
        return working

    @cached_property
    def conditioned(self) -> tuple[list[Predictor], Array]:
        """The fitted rows' predictors, without latent terms, as functions of γ = Mθ; and M."""
        predictors, mappings = [], list[Array]()
        for term in self.terms:
            own, mapping = term.conditioned(sum(map(len, mappings)))
            predictors += own
            mappings.append(mapping)
        return predictors, linalg.block_diag(*mappings)

    def arguments(self, working: Any, latent: Any, join: Any = np.concatenate) -> list[Any]:
        """Each predictor's values in the fitted rows, at one θ, which may be symbolic."""
        (predictors, mapping), lookups = self.conditioned, []
        for term in self.grouped:
            first = self.latent_span(term).start - len(self.parameters) + len(mapping)
            lookups += term.grouping.lookups(first)
        if join is not np.concatenate:
            predictors = [own.dense if isinstance(own, Linear) else own for own in predictors]
        gamma = join([mapping @ working, latent])[None]
        return [predictor(gamma)[0] for predictor in with_lookups(predictors, lookups)]

    # The fit as least squares

    @property
    def series(self) -> dict[int, Autoregressive]:
        """By their places among the groupings."""
        return {t: own for t, own in enumerate(self.grouped) if isinstance(own, Autoregressive)}

    @property
    def is_normal_series(self) -> bool:
        """Samplers then leave the effects out, as a series would be a funnel with sigma."""
        return self.is_normal and bool(self.series)

    @property
    def is_normal(self) -> bool:
        """Whether the outcome is still normal with any group effects integrated out."""
        moved = {argument for term in self.grouped for argument in term.grouping.arguments}
        return self.family.least_squares and moved <= {0}

    @property
    def has_latent_algebra(self) -> bool:
        """Whether latent terms need `groups/`, as all do but an absorbed factor on its own."""
        return len(self.grouped) > (self.absorbed is not None and not self.family.modelled)

    @property
    def is_least_squares(self) -> bool:
        """Whether the likelihood depends on the rows only through a residual sum of squares."""
        return self.family.least_squares and not (self.has_latent_algebra or self.family.modelled)

    @cached_property
    def least_squares(self) -> LeastSquares:
        """Roughly what one observation says of θ."""
        triangles, targets, floors = zip(
            *(term.least_squares() for term in self.terms), strict=True
        )
        triangle, target = linalg.block_diag(*triangles), np.concatenate(targets)
        if self.cutpoints is not None:
            triangle[0, self.cutpoints.span] = -1 / len(self.cutpoints.parameters)
        if self.family.has_classes:
            target = triangle @ [parameter.start for parameter in self.parameters]
        lower, upper = self.bounds[:, list(self.plain)]
        known = self.family.least_squares and len(lower) and lower[0] == upper[0]
        weight = self.mean.scale.unit * self.precision**0.5 / lower[0] if known else 1.0
        return LeastSquares(triangle * weight, target * weight, np.concatenate(floors) * weight)

    @cached_property
    def _residual(self) -> tuple[int, float]:
        """The rank of the mean's free and unpenalised columns, and their residuals' RMS."""
        lower, upper = self.bounds[:, : len(self.mean.design.names)]
        held = np.where(lower == upper, lower, np.nan)
        held[self.penalised[self.penalised < len(held)]] = 0
        return self.mean.geometry.residual(held)

    @cached_property
    def _noise(self) -> float:
        """A first guess at the working response's residual standard deviation."""
        geometry = self.mean.geometry
        rank, residual = geometry.residual(np.full(len(geometry.means), np.nan))
        if self.mean.curves and rank > 0.8 * self.count:  # a penalty will leave far more
            return self.mean.scale.unit
        return self.mean.scale.unit if residual <= geometry.rounding else residual

    @property
    def residual_df(self) -> float:
        return self.count - self._residual[0] - (len(self.absorbed.sizes) if self.absorbed else 0)

    @property
    def can_be_noiseless(self) -> bool:
        """Whether an exact fit would drive some parameter to a limit."""
        noise = any(auxiliary.noiseless is not None for auxiliary in self.family.auxiliaries)
        return noise and not self.family.censored(self.response.size).any()

    @property
    def fits_exactly(self) -> bool:
        return self.can_be_noiseless and self._residual[1] <= self.mean.geometry.rounding
