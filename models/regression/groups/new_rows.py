"""The groups of rows to predict: whose effects they take, and the average over all groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import ModelError
from triptych.models.data import tables
from triptych.models.distributions.links import LINKS
from triptych.models.formula.syntax import Factors, Formula
from triptych.models.numerics.arrays import Array, Random
from triptych.models.numerics.nodes import COUNTS, fixed_nodes, node_count
from triptych.models.numerics.small import apply, cholesky, times, transposed
from triptych.models.protocol.rows import Groups
from triptych.models.regression.structure import Structure
from triptych.models.terms.grouping import Grouping
from triptych.models.terms.predictor import Lookups
from triptych.models.terms.series import SeriesLookup

_MANY_DRAWS, _MOST_NODES = 500, 1500


def unread_groupings(formula: Formula, new: pd.DataFrame, groups: Groups) -> set[Factors]:
    """Those whose fitted effects the rows do not take."""
    every = {group.by for side in formula.sides for group in side.groups}
    if groups is not None:
        return set() if groups == "fitted" else every
    absent = {name for name in formula.labels - formula.times if not tables.has_column(new, name)}
    return {by for by in every if any(absent & set(factor.columns) for factor in by)}


def _shared_labels(new: pd.DataFrame, by: Factors) -> Array | None:
    """A code for the rows with each label, and one of its own for each row without."""
    names = [name for factor in by for name in factor.columns]
    if not all(tables.has_column(new, name) for name in names):
        return None
    labels = np.array([tables.as_factor(tables.column(new, name)).cat.codes for name in names], int)
    alone = np.arange(len(new)) * (labels < 0).any(axis=0)
    return np.unique(np.vstack([labels, alone]), axis=1, return_inverse=True)[1].ravel()


class RowGroups:
    """θ goes on from the parameters with the fitted effects at `places`, and then with new groups'.

    A row in a population is of a new group too, but its mean is averaged over that group's effects.
    With `whole`, the places are all those of a grouping, and not only those that these rows take,
    and every new group's mean is the population's.
    """

    def __init__(
        self,
        structure: Structure,
        found: Sequence[Grouping],
        unread: set[Factors],
        groups: Groups,
        whole: bool,
    ) -> None:
        self._structure, by_unit = structure, {grouping.unit: grouping for grouping in found}
        self._unread = unread
        self._terms = [
            t for t in structure.grouped if groups != "typical" or t is structure.absorbed
        ]
        self._groupings, places = list[Grouping](), []
        for term in self._terms:
            own, (k, count) = by_unit[term.grouping.unit], term.grouping.shape
            known = own.codes < count
            used = np.arange(count) if whole and known.any() else np.unique(own.codes[known])
            codes = np.where(known, np.searchsorted(used, own.codes), own.codes - count + len(used))
            self._groupings.append(replace(own, levels=[*used], codes=codes))
            places.append(
                structure.latent_span(term).start + (count * np.arange(k)[:, None] + used)
            )
        self._anchors: dict[int, Array] = {}
        """For each bridge, where its anchors are among `places`. They come last, and may repeat."""
        self.own = first = sum(x.size for x in places)
        for t, (term, grouping) in enumerate(zip(self._terms, self._groupings, strict=True)):
            if grouping.bridge is not None and grouping.new_groups:
                if whole and np.isfinite(grouping.bridge.gaps).any():
                    raise ModelError(
                        f"Some of these times are new to {grouping.unit}, so their means are "
                        'forecasts. Use `predict`, or `simulate(of="mean")` for sums and contrasts.'
                    )
                states, where = np.unique(grouping.bridge.anchors, return_inverse=True)
                self._anchors[t], first = first + where, first + len(states)
                places.append(structure.latent_span(term).start + states)
        self.places = np.concatenate([np.zeros(0, int), *(own.ravel() for own in places)])
        self._new = [
            t for t, own in enumerate(self._groupings) if len(own.codes) and own.new_groups
        ]
        self._averaged = [t for t in self._new if whole or self._groupings[t].by in self._unread]
        self.unseen = sum(len(self._groupings[t].names) for t in self._new)
        self.drawn = self._moved(set(self._new) - set(self._averaged))
        self.averaged = self._moved(self._averaged)
        """The arguments that are moved by a new group's effects, and by a population's."""

    def _moved(self, chosen: Iterable[int]) -> list[int]:
        return sorted({argument for t in chosen for argument in self._groupings[t].arguments})

    def lookups(
        self, first: int, new: Sequence[int] = (), mean: bool = False
    ) -> list[tuple[int, Lookups]]:
        """Z, for a θ with these effects from `first`, and so many `new` groups of each: one, by
        default. For the `mean`, a population's effects are left out."""
        found, first_new, start = list[tuple[int, Lookups]](), first + len(self.places), first
        for t, grouping in enumerate(self._groupings):
            count = new[self._new.index(t)] if new and t in self._new else 1
            averaged, states = mean and t in self._averaged, grouping.codes - len(grouping.levels)
            if not (averaged or t in self._anchors):
                found += grouping.lookups(first, first_new, count)
            elif grouping.levels:
                fitted = replace(grouping, design=grouping.design * (states < 0))
                found += fitted.lookups(first, first_new, count)
            if t in self._anchors and grouping.bridge is not None:
                states = states.clip(-1)
                places = np.vstack(
                    [start + self._anchors[t][:, states], first_new + states % count]
                )
                lookup = SeriesLookup(
                    grouping.bridge, self._terms[t].first + 1, states, places[: 3 - averaged]
                )
                found.append((grouping.arguments[0], lookup))
            first += math.prod(grouping.shape)
            first_new += len(grouping.names) * count * (t in self._new)
        return found

    def _extended(self, theta: Array, noises: Iterable[Array]) -> Array:
        """With new groups' effects, from u shaped (effects of a group, groups, draws) for each."""
        working, pairs = self._structure.working(theta), zip(self._new, noises, strict=True)
        return np.hstack([theta, *(self._terms[t].effects(working, u) for t, u in pairs)])

    def complete(self, theta: Array, noise: Array) -> Array:
        """All new groups share these draws, so that no row's summary depends on its neighbours."""
        ends = np.cumsum([len(self._groupings[t].names) for t in self._new])[:-1]
        return self._extended(theta, np.split(noise.T[:, None], ends))

    def each_its_own(
        self, theta: Array, table: pd.DataFrame, rng: Random
    ) -> tuple[Array, Callable[..., list[tuple[int, Lookups]]]]:
        """θ with a draw for each new group, and `lookups`. A population's rows go by label."""
        other = copy(self)
        other._groupings = list(self._groupings)
        for t in self._averaged:
            own = self._groupings[t]
            codes = _shared_labels(table, own.by)
            if own.is_series and codes is not None:
                raise ModelError(
                    f"A population's rows are independent, and these are neighbours in {own.unit}. "
                    "Leave `groups` out: a new label, or a far time, gives a new series."
                )
            other._groupings[t] = replace(
                own, codes=np.arange(len(own.codes)) if codes is None else codes
            )
        new = [other._groupings[t] for t in self._new]
        noises = (
            rng.standard_normal((len(g.names), g.new_groups, len(theta)))
            if g.bridge is None
            else g.bridge.noise(theta[:, self._terms[t].first + 1], rng)[None, : g.new_groups]
            for t, g in zip(self._new, new, strict=True)
        )
        return self._extended(theta, noises), partial(
            other.lookups, new=[g.new_groups for g in new]
        )

    def _covariance(self, theta: Array, which: Array, places: list[int]) -> tuple[Array, float]:
        """Of what a population adds to some arguments, shaped (places, places, rows, draws).

        Also a large sd among those, which does not depend on the rows at hand.
        """
        working, reach = self._structure.working(theta), np.zeros(len(theta))
        found = np.zeros((len(places), len(places), len(which), len(theta)))
        for term, grouping in ((self._terms[t], self._groupings[t]) for t in self._averaged):
            factor = np.array(term.factor(working.T[term.span]))
            own = np.equal.outer(places, grouping.arguments)
            design = grouping.design[:, which] * (grouping.codes[which] >= len(grouping.levels))
            loadings = np.einsum("ai,ir,ijd->ajrd", own, design, factor, optimize=True)
            if grouping.bridge is not None:
                states = (grouping.codes[which] - len(grouping.levels)).clip(0)
                loadings = loadings * grouping.bridge.weights(theta[:, term.first + 1], states)[2]
            found += times(loadings, transposed(loadings))
            outer = np.einsum("ai,ir,ijd->ajrd", own, term.extreme_rows, factor)
            reach += np.square(outer).sum(axis=1).max(axis=(0, 1))
        return found, float(np.nan_to_num(np.sqrt(np.quantile(reach, 0.9)), nan=0, posinf=0))

    def average(
        self,
        theta: Array,
        which: Array,
        arguments: list[Array],
        linked: Callable[[list[Array]], Array],
    ) -> Array:
        """The link of ∫ mean(η + e) N(e; 0, Σ) de, from the `linked` mean as a function of η."""
        family = self._structure.family
        places = [place for place in self.averaged if family.mean_reads(place)]
        if family.explosive_mean and any(places):
            return np.full(arguments[0].shape, np.nan)
        gain: Any = 0.0
        if 0 in places and family.link_name in ("identity", "log"):  # E exp(e) = exp(Σ / 2)
            places.remove(0)
            if family.link_name == "log":
                gain = self._covariance(theta, which, [0])[0][0, 0] / 2
        if not places:
            return np.asarray(linked(arguments) + gain)
        covariance, sd = self._covariance(theta, which, places)
        # A link is smooth in a strip about the real line, so the nodes grow as the variance does.
        wanted = 3 + 2 * sd + 2 * sd**2 if len(theta) > _MANY_DRAWS else 9 + 8 * sd + 5 * sd**2
        most = _MOST_NODES // (5 if len(theta) > _MANY_DRAWS else 1)
        rung = sum(
            n < wanted and node_count(len(places), r + 1) <= most for r, n in enumerate(COUNTS[:-1])
        )
        nodes, root = fixed_nodes(len(places), rung), np.array(cholesky(covariance, floor=1e-300))
        link, total = LINKS["log"] if family.has_classes else family.link, 0.0
        for z, share in zip(nodes.z.T, nodes.shares, strict=True):
            if share > 1e-14:
                moved = list(arguments)
                for place, shift in zip(places, apply(root, z[:, None, None]), strict=True):
                    moved[place] = moved[place] + shift
                total = total + share * link.inverse(linked(moved))
        return np.asarray(link(np.minimum(total, np.inf if link is LINKS["log"] else 1.0)) + gain)
