"""New rows for a regression."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats

from triptych.errors import Finding
from triptych.models.data import tables
from triptych.models.distributions.laws import Classes, Law
from triptych.models.distributions.links import Link
from triptych.models.families.row_density import by_row
from triptych.models.formula.design import Encoder
from triptych.models.formula.syntax import Factors
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.rows import Groups, Rows
from triptych.models.regression.groups.new_rows import RowGroups, unread_groupings
from triptych.models.regression.left_out import over_own_state
from triptych.models.regression.response import Response
from triptych.models.regression.structure import Structure
from triptych.models.terms.absorbed import level_grouping
from triptych.models.terms.grouping import groupings
from triptych.models.terms.predictor import Linear, Predictor, with_lookups
from triptych.runtime import slices


class RegressionRows(Rows):
    """With `whole` they are for an average, as `RowGroups` describes."""

    def __init__(
        self,
        structure: Structure,
        new: pd.DataFrame,
        scored: bool,
        groups: Groups = None,
        whole: bool = False,
    ) -> None:
        recipe, family, formula = structure.recipe, structure.family, structure.recipe.formula
        self._structure, self._family, outcome = structure, family, formula.outcome
        unread = unread_groupings(formula, new, groups)
        read = {own.term.by for own in structure.varying} - unread
        idle = formula.labels - {name for by in read for factor in by for name in factor.columns}
        needed = [name for name in formula.predictors if name not in idle]
        needed += outcome.columns if scored else ()
        if recipe.size and (scored or (recipe.trials and tables.has_column(new, recipe.size))):
            needed.append(recipe.size)
        elif recipe.trials:
            message = f"The new rows have no column {recipe.size!r}, so each is of one trial."
            self.findings = (Finding("one_trial", message),)
        if recipe.precision and tables.has_column(new, recipe.precision):
            needed.append(recipe.precision)
        elif recipe.precision:
            message = (
                f"The new rows have no column {recipe.precision!r}, so their outcomes are taken to "
                "have a precision of one."
            )
            self.outcome_findings = (Finding("unit_precision", message),)
            self.findings += self.outcome_findings * (scored or bool(family.in_mean))
        table = tables.drop_missing(recipe.conform(new, structure.data, dict.fromkeys(needed)))
        self.index, self.usable, self.table = new.index, table.kept.copy(), new
        self.classes, self.binary = family.has_classes, family.reads == "binary"
        self.names = tuple(structure.levels) if self.classes else (outcome.label,)
        self.linear = family.link_name == "identity"
        self.discrete = (family.discrete,) * len(self.names)
        known = not family.modelled and structure.layout.fixed[list(structure.plain)].all()
        self.posterior_mean_exists = bool(known) or not family.explosive_mean
        self.places = np.arange(len(structure.parameters)) if structure.latent else None
        if self.usable.any():
            encoder = Encoder(table.frame, structure.coding, learning=False)
            self._encode(encoder, scored, unread, groups, whole)
        if recipe.weights and tables.has_column(new, recipe.weights):
            weights = tables.read_numbers(tables.column(new, recipe.weights))
            self.weights = weights.to_numpy()[self.usable]

    def _encode(
        self, encoder: Encoder, scored: bool, unread: set[Factors], groups: Groups, whole: bool
    ) -> None:
        structure, family = self._structure, self._family
        response = Response.read(structure.recipe, encoder, scored)
        predictors = [own for term in structure.terms for own in term.predictors(encoder)]
        found = groupings(structure.varying, encoder, unread)
        if structure.absorbed is not None:
            found.append(level_grouping(structure.absorbed.expression, encoder))
        keep = slice(None) if encoder.usable.all() else encoder.usable
        self.usable[self.usable] = encoder.usable
        self.findings = (*self.findings, *dict.fromkeys(encoder.findings))
        self._response = response = response.take(keep)
        self.predictors = [own.take(keep) for own in predictors]
        """Without group effects."""
        self._groups = own = RowGroups(
            structure, [g.take(keep) for g in found], unread, groups, whole
        )
        self._levels = found[-1].codes[keep] if structure.absorbed else None
        first = len(structure.parameters)
        self._for_outcome, self._for_mean = own.lookups(first), own.lookups(first, mean=True)
        self.unseen, self._drawn = own.unseen, bool(own.drawn)
        if self.places is not None:
            self.places = np.append(self.places, own.places)
        if own.own < len(own.places):  # new states, which depend on ρ
            self.linear, self.anchors = False, own.places[own.own :] - first
        self.posterior_mean_exists &= not (0 in own.averaged and family.link_name == "log")
        if family.explosive_mean and any(own.averaged + own.drawn):
            message = (
                f"With group effects on {family.in_mean[0]!r}, the mean over all groups is "
                "infinite, so a population's is NaN and a new group's unsteady. Use "
                'groups="typical".'
            )
            self.findings += (Finding("undefined_moment", message),)
        if scored and self.classes:
            self.observed = 1.0 * (np.arange(len(self.names))[:, None] == response.y)
        elif scored:
            self.observed = np.where(family.censored(response.size), np.nan, response.y)[None]
            self.censored_at = response.y

    def under(self, predictors: list[Predictor]) -> RegressionRows:
        other = copy(self)
        other.predictors = predictors
        return other

    @property
    def drawn_mean(self) -> bool:
        return bool(self.unseen) and self._drawn

    def complete(self, theta: Array, noise: Array) -> Array:
        return self._groups.complete(theta, noise)

    def _spread(self, theta: Array, eta: Callable[[Array], Array]) -> tuple[Array, Array]:
        """An η for typical new groups, and its variance over new groups."""
        units = np.vstack([np.zeros(self.unseen), np.eye(self.unseen)])
        typical, *moved = (eta(self.complete(theta, np.tile(u, (len(theta), 1)))) for u in units)
        return typical, np.sum((np.array(moved) - typical) ** 2, axis=0)

    def over_new_groups(self, theta: Array, which: Array, variance: Any = 0.0) -> Array | None:
        """Draws would miss a density as narrow as a small sigma makes it."""
        if not self._family.least_squares or {*self._groups.drawn, *self._groups.averaged} != {0}:
            return None
        eta, added = self._spread(theta, lambda own: self._arguments(own, which)[0])
        typical = self._arguments(self.complete(theta, np.zeros((len(theta), self.unseen))), which)
        sigma = self._family.natural(typical, self._response.size[which, None])[1]
        sd = np.sqrt(sigma**2 + added + variance)
        return np.asarray(stats.norm.logpdf(self._response.y[which, None], eta, sd))

    def population_means(self, theta: Array, which: Array) -> Array | None:
        """Under the log link it is exp(η + v / 2), where v is the variance that groups add to η."""
        if not self.drawn_mean or self._family.link_name != "log" or self._groups.drawn != [0]:
            return None
        linked, variance = self._spread(theta, partial(self.linked_mean, which=which, k=0))
        return np.where(variance.any(axis=1, keepdims=True), np.exp(linked + variance / 2), np.nan)

    def _arguments(self, theta: Array, which: Array, mean: bool = False) -> list[Array]:
        predictors = with_lookups(self.predictors, self._for_mean if mean else self._for_outcome)
        run = (
            len(which) > 1000
            and which[-1] - which[0] + 1 == len(which)
            and (np.diff(which) > 0).all()
        )
        rows = slice(which[0], which[-1] + 1) if run else which  # which copies nothing
        return [predictor(theta, rows, by_row=True) for predictor in predictors]

    def _log_density(self, theta: Array, which: Array, y: Array, arguments: list[Array]) -> Array:
        if (cutpoints := self._structure.cutpoints) is not None:
            around = cutpoints.around(y, cutpoints.first)
            arguments = [*arguments, *(own(theta, slice(None), True) for own in around)]
        return by_row(self._family, y, self._response.size[which], arguments, ())[0]

    def _law(self, theta: Array, which: Array) -> Law:
        size = self._response.size[which, None]
        eta, *auxiliaries = self._family.natural(self._arguments(theta, which), size)
        return self._family.law(eta, size, *auxiliaries)

    @property
    def support(self) -> Array:
        structure, size = self._structure, len(self._structure.parameters)
        places = [np.r_[own.places] for own in self.predictors]
        places += [np.r_[term.span] for term in (structure.cutpoints, *structure.grouped) if term]
        places.append(np.arange(size, size if self.places is None else len(self.places)))
        return np.asarray(np.unique(np.concatenate(places)))

    def moved_by(self, direction: Array) -> Array:
        cutpoints, moved = self._structure.cutpoints, np.zeros(self.usable.sum(), dtype=bool)
        shift = 0.0 if cutpoints is None else direction[cutpoints.first]
        if (absorbed := self._structure.absorbed) is not None:  # the levels take up their means
            shift = (absorbed.plain_means @ direction[self._structure.mean.span])[self._levels]
        for own in (own for own in self.predictors if isinstance(own, Linear)):
            beta = direction[own.places]
            moved |= np.abs(beta @ own.matrix - shift) > 1e-8 * (np.abs(beta) @ abs(own.matrix))
            shift = shift if absorbed is None else 0.0
        return moved

    def _linked(self, theta: Array, which: Array, k: int, arguments: list[Array]) -> Array:
        """With the effects of one group."""
        if self.classes:
            return self._log_density(theta, which, np.full(len(which), float(k)), arguments)
        family, size = self._family, self._response.size[which, None]
        return (
            family.linked_mean(*family.natural(arguments, size)) if family.in_mean else arguments[0]
        )

    def _averaged(self, theta: Array, which: Array, k: int, arguments: list[Array]) -> Array:
        linked = partial(self._linked, theta, which, k)
        if not self._groups.averaged:
            return linked(arguments)
        return self._groups.average(theta, which, arguments, linked)

    def linked_mean(self, theta: Array, which: Array, k: int) -> Array:
        return self._averaged(theta, which, k, self._arguments(theta, which, mean=True))

    def _by_argument(
        self, theta: Array, which: Array, k: int, wanted: Iterable[int], linked: bool
    ) -> dict[int, Array]:
        """At one θ, each row's derivative of the mean, or the `linked` mean, in some arguments."""
        arguments, slopes = self._arguments(theta, which, mean=True), {}
        for place in wanted:
            if self._family.link_name == "identity":
                slopes[place] = np.full(len(which), 1.0 * (place == 0))
                continue
            step, ends = 1e-5, []
            for sign in (1, -1):
                moved = [x + sign * step if a == place else x for a, x in enumerate(arguments)]
                end = self._averaged(theta, which, k, moved)
                ends.append(end if linked else self.mean(end, which, k))
            slopes[place] = np.where(ends[0] == ends[1], 0, np.subtract(*ends) / (2 * step))[:, 0]
        return slopes

    def gradient(self, theta: Array, k: int, weights: Any) -> tuple[Array, Array]:
        """In the coefficients, by the chain rule."""
        family = self._family
        own = {
            a: x
            for a, x in enumerate(self.predictors)
            if isinstance(x, Linear) and family.mean_reads(a)
        }
        slopes = self._by_argument(theta, np.arange(weights.shape[1]), k, own, False)
        places = np.concatenate([np.r_[x.places] for x in own.values()])
        return places, np.hstack([x.column_sums(weights, slopes[a]) for a, x in own.items()])

    def latent_slopes(self, theta: Array, which: Array, k: int, linked: bool) -> Any:
        size = len(self._structure.parameters)
        if self.places is None or len(self.places) == size:
            return None
        slopes = self._by_argument(theta, which, k, {place for place, _ in self._for_mean}, linked)
        entries = [(a, *x) for a, own in self._for_mean for x in own.entries(theta, which)]
        values = np.concatenate([slopes[a] * x.ravel() for a, _, x in entries])
        places = np.concatenate([x for _, x, _ in entries])
        rows, fitted = np.resize(np.arange(len(which)), len(places)), places < len(self.places)
        return sparse.csr_array(
            (values[fitted], (rows[fitted], self.places[places[fitted]] - size)),
            (len(which), self._structure.layout.size - size),
        )

    def mean(self, linked: Array, which: Array, k: int) -> Array:
        if self.classes:
            return np.asarray(np.exp(linked))
        return self._family.mean(linked, self._response.size[which, None])

    def range(self, k: int) -> tuple[Link, Array | None]:
        return self._family.link, self._response.size if self._structure.recipe.trials else None

    def sums(self, theta: Array, weights: Any) -> Array:
        [mean, *_] = with_lookups(self.predictors, self._for_mean)
        assert isinstance(mean, Linear)
        return mean.sums(theta, weights)

    def log_density(self, theta: Array, which: Array) -> Array:
        return self._log_density(
            theta, which, self._response.y[which], self._arguments(theta, which)
        )

    def over_own_effects(self, theta: Array, which: Array) -> Array:
        structure, found = self._structure, self.log_density(theta, which)
        if not structure.series or self.places is None:
            return found
        term = max(structure.series.values(), key=lambda own: own.grouping.shape[1])
        [a], codes, span = term.grouping.arguments, term.grouping.codes, structure.latent_span(term)
        alone = np.bincount(codes, structure.response.weights)[codes[which]] == 1
        arguments = self._arguments(theta, own := which[alone])

        def moved_by(shift: Array) -> Array:
            moved = [*arguments[:a], arguments[a] + shift, *arguments[a + 1 :]]
            return self._log_density(theta, own, self._response.y[own], moved)

        if len(own):
            places = np.flatnonzero((self.places >= span.start) & (self.places < span.stop))
            found[alone] = over_own_state(term, theta, places, codes[own], moved_by)
        return found

    def cdf(self, x: Array, theta: Array, which: Array, k: int) -> Array:
        return self._law(theta, which).cdf(x[:, None])

    def survival(self, x: Array, theta: Array, which: Array, k: int) -> Array:
        return self._law(theta, which).survival(x[:, None])

    def quantile(self, q: float, theta: Array, which: Array, k: int) -> Array:
        return self._law(theta, which).quantile(q)

    def realised(self, theta: Array, rng: Random) -> tuple[RegressionRows, Array]:
        rows = copy(self)
        if self.unseen:
            first, table = len(self._structure.parameters), self.table[self.usable]
            theta, lookups = self._groups.each_its_own(theta, table, rng)
            rows._for_outcome, rows._for_mean = lookups(first), lookups(first, mean=True)
        return rows, theta

    def sample(self, theta: Array, rng: Random) -> list[Array]:
        (rows, theta), everyone = self.realised(theta, rng), np.arange(self.usable.sum())
        draws = np.empty((len(everyone), len(theta)))
        for part in slices(len(everyone), self.block / len(theta)):
            which = everyone[part]
            if self.classes:
                own = rows._arguments(theta, which)
                logs = [rows._linked(theta, which, k, own) for k in range(len(self.names))]
                draws[part] = Classes(np.exp(logs)).sample(draws[part].shape, rng)
            else:
                draws[part] = rows._law(theta, which).sample(draws[part].shape, rng)
        return [draws]
