"""New rows for a regression."""

from __future__ import annotations

from collections.abc import Iterable
from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd

from triptych.errors import Finding
from triptych.models.data import tables
from triptych.models.distributions.laws import Classes, Law
from triptych.models.families.row_density import by_row
from triptych.models.formula.design import Encoder
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.rows import Rows
from triptych.models.regression.response import Response
from triptych.models.regression.structure import Structure
from triptych.models.terms.grouping import groupings
from triptych.models.terms.predictor import Linear, Predictor
from triptych.runtime import slices


class RegressionRows(Rows):
    """A known group has its own effects, and a new one a draw from the population.

    Summaries of one row at a time let all new groups share the draws that `complete` adds to θ,
    so that a row's prediction does not depend on its neighbours. `sample` draws each its own.
    """

    def __init__(self, structure: Structure, new: pd.DataFrame, scored: bool) -> None:
        recipe, family = structure.recipe, structure.family
        self._structure, self._family, outcome = structure, family, recipe.formula.outcome
        needed = [*recipe.formula.predictors, *(outcome.columns if scored else ())]
        if recipe.size and (scored or (recipe.trials and tables.has_column(new, recipe.size))):
            needed.append(recipe.size)
        elif recipe.trials:
            message = f"The new rows have no column {recipe.size!r}, so each is of one trial."
            self.findings = (Finding("one_trial", message),)
        table = tables.drop_missing(recipe.conform(new, structure.data, dict.fromkeys(needed)))
        self.index, self.usable, self.table = new.index, table.kept.copy(), new
        self.classes, self.binary = family.has_classes, family.reads == "binary"
        self.names = tuple(structure.levels) if self.classes else (outcome.label,)
        self.discrete = (family.discrete,) * len(self.names)
        known = not family.modelled and structure.layout.fixed[list(structure.plain)].all()
        self.posterior_mean_exists = bool(known) or not family.explosive_mean
        if self.usable.any():
            self._encode(Encoder(table.frame, structure.coding, learning=False), scored)
        if recipe.weights and tables.has_column(new, recipe.weights):
            weights = tables.read_numbers(tables.column(new, recipe.weights))
            self.weights = weights.to_numpy()[self.usable]

    def _encode(self, encoder: Encoder, scored: bool) -> None:
        structure, response = (
            self._structure,
            Response.read(self._structure.recipe, encoder, scored),
        )
        predictors = [own for term in structure.terms for own in term.predictors(encoder)]
        found = {g.unit: g for g in groupings(structure.recipe.formula.mean.groups, encoder)}
        keep = slice(None) if encoder.usable.all() else encoder.usable
        self.usable[self.usable] = encoder.usable
        self.findings = (*self.findings, *dict.fromkeys(encoder.findings))
        self._response = response = response.take(keep)
        self._groupings = [found[term.grouping.unit].take(keep) for term in structure.grouped]
        if any(grouping.new_groups for grouping in self._groupings):
            self.unseen = sum(len(grouping.names) for grouping in self._groupings)
        self.predictors = [own.take(keep) for own in predictors]
        self.predictors = self._with_effects([1] * len(found))
        if scored and self.classes:
            self.observed = 1.0 * (np.arange(len(self.names))[:, None] == response.y)
        elif scored:
            self.observed = np.where(self._family.censored(response.size), np.nan, response.y)[None]

    def _with_effects(self, new_groups: list[int]) -> list[Predictor]:
        """The predictors, for a θ that goes on with the effects of so many new groups of each."""
        structure, (eta, *others), lookups = self._structure, self.predictors, []
        first_new = structure.layout.size
        for term, grouping, new in zip(structure.grouped, self._groupings, new_groups, strict=True):
            lookups += term.lookups(grouping, structure.latent_span(term).start, first_new, new)
            first_new += len(grouping.names) * new
        assert isinstance(eta, Linear)
        return [replace(eta, lookups=tuple(lookups)), *others]

    def under(self, predictors: list[Predictor]) -> RegressionRows:
        other = copy(self)
        other.predictors = predictors
        return other

    def _extended(self, theta: Array, noises: Iterable[Array]) -> Array:
        """With new groups' effects, from u shaped (effects of a group, groups, draws) for each."""
        working, terms = self._structure.working(theta), self._structure.grouped
        return np.hstack(
            [theta, *(t.effects(working, u) for t, u in zip(terms, noises, strict=True))]
        )

    def complete(self, theta: Array, noise: Array) -> Array:
        ends = np.cumsum([len(grouping.names) for grouping in self._groupings])[:-1]
        return self._extended(theta, np.split(noise.T[:, None], ends))

    def population_means(self, theta: Array, which: Array) -> Array | None:
        """Under the log link it is exp(η + v / 2), where v is the variance that groups add to η."""
        if not self.unseen or self._family.link_name != "log":
            return None
        units = np.vstack([np.zeros(self.unseen), np.eye(self.unseen)])
        linked, *moved = (
            self.linked_mean(self.complete(theta, np.tile(u, (len(theta), 1))), which, 0)
            for u in units
        )
        variance = np.sum((np.array(moved) - linked) ** 2, axis=0)
        return np.where(variance.any(axis=1, keepdims=True), np.exp(linked + variance / 2), np.nan)

    def _arguments(self, theta: Array, which: Array) -> list[Array]:
        return [predictor(theta, which, by_row=True) for predictor in self.predictors]

    def _log_density(self, theta: Array, which: Array, y: Array) -> Array:
        arguments = self._arguments(theta, which)
        if (cutpoints := self._structure.cutpoints) is not None:
            arguments += [
                own(theta, slice(None), True) for own in cutpoints.around(y, cutpoints.first)
            ]
        return by_row(self._family, y, self._response.size[which], arguments, ())[0]

    def _law(self, theta: Array, which: Array) -> Law:
        eta, *auxiliaries = self._family.natural(self._arguments(theta, which))
        return self._family.law(eta, self._response.size[which, None], *auxiliaries)

    @property
    def support(self) -> Array:
        places = [np.r_[own.places] for own in self.predictors]
        places += [
            x.places for own in self.predictors if isinstance(own, Linear) for x in own.lookups
        ]
        places += [np.r_[term.span] for term in filter(None, [self._structure.cutpoints])]
        every = np.unique(np.concatenate(places))
        return np.asarray(every[every < self._structure.layout.size])

    def moved_by(self, direction: Array) -> Array:
        cutpoints, moved = self._structure.cutpoints, np.zeros(self.usable.sum(), dtype=bool)
        shift = 0.0 if cutpoints is None else direction[cutpoints.first]
        for own in (own for own in self.predictors if isinstance(own, Linear)):
            beta = direction[own.places]
            moved |= np.abs(beta @ own.matrix - shift) > 1e-8 * (np.abs(beta) @ np.abs(own.matrix))
        return moved

    def linked_mean(self, theta: Array, which: Array, k: int) -> Array:
        if self.classes:
            return self._log_density(theta, which, np.full(len(which), float(k)))
        return self._family.linked_mean(*self._family.natural(self._arguments(theta, which)))

    def mean(self, linked: Array, which: Array, k: int) -> Array:
        if self.classes:
            return np.asarray(np.exp(linked))
        return self._family.mean(linked, self._response.size[which, None])

    def log_density(self, theta: Array, which: Array) -> Array:
        return self._log_density(theta, which, self._response.y[which])

    def cdf(self, x: Array, theta: Array, which: Array, k: int) -> Array:
        return self._law(theta, which).cdf(x[:, None])

    def quantile(self, q: float, theta: Array, which: Array, k: int) -> Array:
        return self._law(theta, which).quantile(q)

    def sample(self, theta: Array, rng: Random) -> list[Array]:
        rows, everyone = self, np.arange(self.usable.sum())
        if self.unseen:
            counts = [max(grouping.new_groups, 1) for grouping in self._groupings]
            shapes = [
                (len(g.names), n, len(theta)) for g, n in zip(self._groupings, counts, strict=True)
            ]
            theta = self._extended(theta, map(rng.standard_normal, shapes))
            rows = self.under(self._with_effects(counts))
        draws = np.empty((len(everyone), len(theta)))
        for part in slices(len(everyone), self.block / len(theta)):
            which = everyone[part]
            if self.classes:
                logs = [rows.linked_mean(theta, which, k) for k in range(len(self.names))]
                draws[part] = Classes(np.exp(logs)).sample(draws[part].shape, rng)
            else:
                draws[part] = rows._law(theta, which).sample(draws[part].shape, rng)
        return [draws]
