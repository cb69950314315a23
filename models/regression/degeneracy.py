"""Where a regression has no interior maximum: aliasing, exact fits and separation."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from triptych import costs
from triptych.errors import Finding, NoEstimateError, listing
from triptych.models.distributions.priors import Prior
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Degeneracy, Method, Recession
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.separation import escapes, separating_direction
from triptych.models.regression.structure import Structure
from triptych.models.terms.fixed import Fixed
from triptych.models.terms.predictor import Linear

_COLLAPSE = 18.0  # how far the log of a noise parameter has moved, once it is running away


def _refuse_exact_fits(structure: Structure, method: Method) -> None:
    """Those that have no limit to report."""
    response, plain = structure.response, structure.plain
    if not structure.can_be_noiseless:
        return
    lower, upper = structure.bounds[:, [j for j in plain if plain[j].noiseless is not None]]
    if not len(lower) and structure.fits_exactly and (method != "bayes" or structure.residual_df):
        raise NoEstimateError(
            "The predictors fit the outcome exactly, so no noise is left for a formula to explain. "
            "Check that the outcome is not computed from them, or use fewer."
        )
    for term in structure.grouped if not len(lower) or lower[0] < upper[0] else ():
        grouping, example = term.grouping, np.empty(len(term.grouping.levels))
        example[grouping.codes] = response.y
        constant = (example[grouping.codes] == response.y).all() and len(example) < structure.count
        if constant and structure.mean.offset is None and "Intercept" in grouping.names:
            raise NoEstimateError(
                f"The outcome is constant within each {grouping.unit!r}, so the groups fit it "
                "exactly and no noise is left. Keep one row for each group, and drop the term."
            )


def noiseless_limits(
    structure: Structure, method: Method, prior: JointPrior | None
) -> dict[int, float]:
    """If the predictors fit exactly: the noise parameter's place, and the limit that it runs to."""
    _refuse_exact_fits(structure, method)
    found = {}
    for place, auxiliary in structure.plain.items() if structure.fits_exactly else ():
        if (limit := auxiliary.noiseless) is None or limit not in structure.bounds[:, place]:
            continue
        near, nearer = (auxiliary.start(x * structure.mean.scale.unit) for x in (1e-5, 1e-8))
        own, gain = prior and prior.priors[place], 0.0
        if isinstance(own, Prior) and own.proper:
            [density] = own.law.derivatives(0)(np.array([near, nearer]), *own.values)
            gain = density[1] - density[0]
        if method != "bayes":
            if gain + structure.count * np.log(1e3) > 0:
                found[place] = limit
        elif gain + np.log(nearer / near) + structure.residual_df * np.log(1e3) > -1:
            raise NoEstimateError(
                f"The predictors fit the outcome exactly, so the posterior of "
                f"{auxiliary.name!r} collapses onto {limit:g}. Check that the outcome is not "
                f"computed from them, or fix it: priors={{{auxiliary.name!r}: value}}."
            )
    return found


class RegressionDegeneracy(Degeneracy):
    def __init__(
        self,
        structure: Structure,
        frame: Coordinates,
        method: Method,
        prior: JointPrior | None,
        noiseless: dict[int, float],
        cost: float,
    ) -> None:
        self._structure, self._frame, self._method, self._prior = structure, frame, method, prior
        self._cost, names = cost, [parameter.name for parameter in structure.parameters]
        self.limits = dict.fromkeys(frame.aliased.tolist(), np.nan) | noiseless
        self.unbounded = bool(noiseless)
        if len(frame.aliased):
            cause = (
                f"The data cannot tell {listing(names[j] for j in frame.aliased)} from the earlier "
                "columns, which determine them."
            )
            if method == "bayes":
                raise NoEstimateError(f"{cause} Under flat priors there is then no posterior.")
            remedy = "They are left out and shown as NaN. Drop them, or give them proper priors."
            self.findings, self.null_space = (
                (Finding("aliased", f"{cause} {remedy}"),),
                frame.null_space,
            )
        for place, limit in noiseless.items():
            message = (
                f"The predictors fit the outcome exactly, so {names[place]!r} runs to {limit:g} "
                f"and there are no standard errors. Fix it (priors={{{names[place]!r}: value}}), "
                "or with more columns than rows use Bayes."
            )
            self.findings += (Finding("boundary", message),)

    def restarts(self, rng: Random) -> Iterable[Array]:
        frame, roles = self._frame, [parameter.role for parameter in self._structure.parameters]
        if "correlation" not in roles or self._cost > costs.COSTLY_CURVATURE:
            return ()
        return list(frame.start + frame.ranges.curved * rng.normal(0, 1.5, (3, len(frame.start))))

    def collapsed(self, point: Array) -> dict[int, float]:
        """As where events lie on a line with no censored time beyond it, or a level has one row."""
        structure, family, found = self._structure, self._structure.family, {}
        if not (family.modelled or family.unimodal):
            return {}
        here, start = self._frame.theta(np.array([point, self._frame.start]))
        for own, term in zip(family.auxiliaries, structure.terms[1:], strict=False):
            if own.noiseless is None:
                continue
            sign, change = 1 if own.noiseless else -1, (here - start)[term.span]
            if not isinstance(term, Fixed):
                if sign * np.log(here[term.first] / start[term.first]) > _COLLAPSE:
                    found[term.first] = own.noiseless
                continue
            matrix, mapping = term.geometry.conditioned
            if (sign * Linear(matrix, slice(None))(change[None] @ mapping.T)).max() > _COLLAPSE:
                sizes = np.abs(mapping.T @ matrix).max(axis=1) * np.abs(change)
                runaway = np.flatnonzero(sizes > min(_COLLAPSE, sizes.max()) / 2).tolist()
                found |= {term.first + j: np.sign(change[j]) * np.inf for j in runaway}
        return found

    def spurious(self, point: Array) -> bool:
        return bool(self._structure.family.modelled and self.collapsed(point))

    def recession(self, point: Array) -> Recession | None:
        structure, frame, prior = self._structure, self._frame, self._prior
        if structure.family.least_squares:
            return None
        (rows, rises), (_, mapping) = escapes(structure), structure.conditioned
        straight, matrix = ~frame.ranges.curved, mapping @ frame.basis
        heights = rows @ (mapping @ np.nan_to_num(frame.theta(point[None])[0]))
        # A separated row lies far out, unless an offset or a group effect has moved its origin.
        anchored = not any(side.offsets or side.groups for side in structure.recipe.formula.sides)
        settled = ~rises | ((heights < 1) & anchored)
        held = (
            np.zeros((0, len(point)))
            if prior is None
            else (prior.mixing @ frame.basis)[prior.proper]
        )
        held = held[np.abs(held[:, straight]).max(axis=1, initial=0) > 0][:, straight]
        sizes = np.linalg.norm(structure.least_squares.triangle, axis=0)
        found = separating_direction(
            rows @ (matrix * frame.units)[:, straight],
            settled,
            held / np.linalg.norm(held, axis=1, keepdims=True),
            sizes[:, None] * (frame.basis * frame.units)[:, straight],
        )
        if found is None:
            return None
        embed = np.diag(frame.units)[:, straight]
        direction, open_, signs = embed @ found[0], embed @ found[1], found[2]
        scaled = sizes[:, None] * frame.basis
        loose = np.abs(scaled @ open_).max(axis=1) > 1e-7
        limits = {int(j): signs[j] * np.inf if signs[j] else np.nan for j in np.flatnonzero(loose)}
        names = listing(structure.parameters[j].name for j in np.flatnonzero(signs))
        if self._method == "bayes":
            raise NoEstimateError(
                f"The data are separated along {names}, so under flat priors there is no "
                "posterior. Give these coefficients proper priors, as the defaults are."
            )
        message = (
            f"Some outcomes are predicted perfectly, so {names} run to infinity and those "
            "predictions are their limits. Proper priors, as the defaults of MAP and Bayes are, "
            "keep the estimates finite."
        )
        return Recession(direction, open_, limits, Finding("separation", message))
