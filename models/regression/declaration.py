"""A regression as a PyMC model, built on the same densities as everything else."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import TopologicalSorter
from itertools import groupby
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from triptych.models.distributions.laws import Classes
from triptych.models.distributions.prior_laws import LKJ
from triptych.models.distributions.priors import Prior
from triptych.models.families.ordinal import ENDLESS
from triptych.models.families.row_density import by_row
from triptych.models.numerics.arrays import Array, Random, Tensor
from triptych.models.protocol.layout import variable_name
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.structure import Structure
from triptych.models.terms.term import Element, LatentTerm
from triptych.runtime import exclusive


def observed_name(structure: Structure) -> str:
    label = structure.recipe.formula.outcome.label
    taken = {"chain", "draw", "observation", *structure.layout.spans}
    return variable_name(f"{label} (observed)" if label in taken else label)


def _stacked(entries: Sequence[Any]) -> Tensor:
    """Scalars and `Element`s as one vector."""
    parts = [pt.zeros(0)]
    for vector, run in groupby(entries, lambda x: x.vector if isinstance(x, Element) else None):
        if vector is None:
            parts.append(pt.stack([*run]))
        else:
            places = [x.place for x in run]
            parts.append(vector[places[0] : places[-1] + 1])
    return pt.concatenate(parts)


class Declaration:
    """Builds `model`, whose variables are named as in a fit's `idata`, and `outputs`, its θ.

    With `frame`, unbounded coefficients are instead one whitened vector, which samplers need where
    the rest of the model is a funnel. Their priors are then potentials.
    """

    def __init__(
        self, structure: Structure, prior: JointPrior, frame: Coordinates | None = None
    ) -> None:
        self._structure, self._prior, self._frame, self._errors = structure, prior, frame, None
        self._theta: list[Any] = [None] * len(structure.parameters)
        cutpoints = [j for j, p in enumerate(structure.parameters) if p.role == "cutpoint"]
        if frame is not None:
            self._errors = np.zeros(len(self._theta))
            self._errors[frame.places] = frame.units / np.sqrt(structure.count)
        with exclusive(), pm.Model(model=None) as self.model:
            scales = self._latent(structure.shrinkage)
            for smooth in structure.smooths:
                for j in np.r_[smooth.span].tolist():
                    self._declare(j, shift=0.0)
                smooth.declare(self._theta, self._errors)
            if frame is None:
                self._in_order(cutpoints)
            else:
                self._whitened(frame, cutpoints)
            effects = self._latent(structure.grouped)
            self.outputs = [_stacked(self._theta), *effects, *scales]
            self._outcome(effects, cutpoints)

    def _latent(self, terms: Sequence[LatentTerm]) -> list[Tensor]:
        return [x for term in terms for x in term.declare(self._theta, self._errors)]

    def _in_order(self, cutpoints: list[int]) -> None:
        """Each parameter after those that its prior is centred on."""
        theta, mixing = self._theta, self._prior.mixing
        needs = {j: set(np.flatnonzero(row).tolist()) - {j} for j, row in enumerate(mixing)}
        for j in TopologicalSorter(needs).static_order():
            shift = sum(mixing[j, i] * theta[i] for i in needs[j])
            if j not in cutpoints:
                self._declare(j, shift)
            elif theta[j] is None:
                vector = self._cutpoints(cutpoints, shift)
                theta[cutpoints[0] : cutpoints[-1] + 1] = [vector[i] for i in range(len(cutpoints))]

    def _cutpoints(self, places: list[int], shift: Any) -> Tensor:
        """Ordered from the start, without the `initval` that would stop PyMC copying the model."""
        block, prior = self._structure.layout.blocks[places[0]], self._prior.priors[places[0]]
        assert isinstance(prior, Prior)
        start = np.array([self._structure.parameters[j].start for j in places])
        self.model.add_coords(block.coords)
        return pm.CustomDist(
            block.name,
            pt.as_tensor(shift, dtype="float64"),
            logp=lambda value, shift: pm.logp(prior.distribution(), value + shift),
            dist=lambda shift, size: prior.distribution(size=size) - shift,
            support_point=lambda rv, size, shift: pt.as_tensor(start),
            transform=pm.distributions.transforms.ordered,
            dims="cutpoint",
        )

    def _declare(self, j: int, shift: Any) -> None:
        parameter, prior = self._structure.parameters[j], self._prior.priors[j]
        if isinstance(prior, float) and self._theta[j] is None:
            self._theta[j] = pt.constant(prior, dtype="float64")
        if self._theta[j] is not None or not isinstance(prior, Prior):
            return
        grouped = self._structure.grouped
        name = variable_name(
            "(working) " * bool(grouped and j >= grouped[0].first) + parameter.name
        )
        arguments = {
            k: np.array(v) if isinstance(v, tuple) else v for k, v in prior.arguments.items()
        }
        if prior.centre and parameter.linear:
            arguments["mu"] = arguments.get("mu", 0.0) - shift
        kind = prior.name
        if not prior.proper:  # flat over the parameter's own range
            lower, upper = self._structure.bounds[:, j]
            kind = "Uniform" if np.isfinite(upper) else "HalfFlat" if lower == 0 else "Flat"
        if kind == LKJ:
            self._theta[j] = 2 * pm.Beta(name, arguments["eta"], arguments["eta"]) - 1
        else:
            self._theta[j] = getattr(pm, kind)(name, **arguments)

    def _whitened(self, frame: Coordinates, cutpoints: list[int]) -> None:
        theta, k, alone = self._theta, frame.whitened, []
        together = sorted({*frame.places[:k].tolist(), *cutpoints})
        for j in (j for j in range(len(theta)) if j not in together):
            self._declare(j, shift=0.0)
        free = pm.Flat("(whitened)", shape=k) if k else pt.zeros(0)
        for j in frame.places[k:].tolist():
            own = pm.HalfFlat(f"(gap {j})") if j in cutpoints else theta[j]
            alone.append(own if self._structure.parameters[j].linear else 0.0)
        v = pt.concatenate([free, _stacked(alone)])
        values = frame.origin[together] + frame.basis[together] @ v
        total = frame.log_determinant + special.gammaln(len(cutpoints) + 1)
        members: dict[Prior, list[int]] = {}
        for i, j in enumerate(together):
            theta[j], prior = values[i], self._prior.priors[j]
            if isinstance(prior, Prior) and prior.proper:
                members.setdefault(prior, []).append(j)
        for prior, places in members.items():
            mixing = self._prior.mixing[places]
            x = mixing @ frame.origin + mixing @ frame.basis @ v
            total += pm.logp(prior.distribution(), x).sum()
        pm.Potential("(priors)", pt.as_tensor(total))

    def free_values(self, theta: Array) -> dict[str, Array]:
        """Each free variable's values at some θ, for a declaration with a frame."""
        structure, frame, working = self._structure, self._frame, self._structure.working(theta)
        assert frame is not None and self._errors is not None
        found = {variable_name(name): x for name, x in structure.layout.split(theta).items()}
        found["(whitened)"] = frame.locate(working)[:, : frame.whitened]
        for j, (parameter, x) in enumerate(zip(structure.parameters, working.T, strict=True)):
            found[f"(gap {j})"] = x - working[:, j - 1]
            share = (x + 1) / 2 if parameter.role == "correlation" else x
            found[variable_name(f"(working) {parameter.name}")] = share
        for smooth in structure.smooths:
            found |= smooth.free_values(working, self._errors)
        for term in structure.latent:
            found |= term.free_values(working, theta[:, structure.latent_span(term)], self._errors)
        return found

    def _outcome(self, effects: list[Tensor], cutpoints: list[int]) -> None:
        structure, family, response = (
            self._structure,
            self._structure.family,
            self._structure.response,
        )
        theta = _stacked(self._theta)
        latent = pt.concatenate([pt.zeros(0), *(own.ravel() for own in effects)])
        given = structure.arguments(theta, latent, pt.concatenate)
        if cutpoints:  # all of them, so that the density can take any class
            given[1:] = [self._theta[j] for j in cutpoints]

        def arguments(y: Any, values: Sequence[Any], where: Any) -> list[Any]:
            above, below = np.float64(ENDLESS), np.float64(-ENDLESS)
            for k, value in enumerate(values[1:] if cutpoints else ()):
                above = where(abs(y - k) < 0.5, value, above)
                below = where(abs(y - k - 1) < 0.5, value, below)
            return [values[0], above, below] if cutpoints else list(values)

        def logp(y: Tensor, size: Tensor, weights: Tensor, *values: Tensor) -> Tensor:
            y = pt.cast(y, "float64")
            natural = family.natural(arguments(y, values, pt.switch), size, symbolic=True)
            inputs = [y, size, *natural]
            density = family.log_density(*inputs)
            if (special_rows := family.special(y, size)) is not None:
                density = pt.switch(special_rows, family.log_special(*inputs), density)
            return weights * density

        @np.errstate(all="ignore")
        def random(trials: Array, _: Array, *values: Array, rng: Random, size: Any) -> Array:
            shape = tuple(size) if size is not None else trials.shape
            if not family.has_classes:
                eta, *auxiliaries = family.natural(values, trials)
                return family.law(eta, trials, *auxiliaries).sample(shape, rng)
            columns = [np.broadcast_to(value, shape).reshape(-1, 1) for value in values]
            shares = []
            for k in range(family.classes):
                y = np.full(len(columns[0]), float(k))
                shares += by_row(family, y, y, arguments(y[:, None], columns, np.where), ())
            return Classes(np.exp(shares)).sample(shares[0].shape, rng).reshape(shape)

        self.model.add_coord("observation", np.arange(len(response.y)))
        pm.CustomDist(
            observed_name(structure),
            response.size,
            response.weights,
            *given,
            logp=logp,
            random=random,
            dtype="int64" if family.discrete else "float64",
            observed=response.y,
            dims="observation",
        )
