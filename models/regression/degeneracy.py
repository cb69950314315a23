"""Where a regression has no interior maximum: aliasing, exact fits and separation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import linalg

from triptych import costs
from triptych.errors import Finding, NoEstimateError, listing
from triptych.models.distributions.priors import Prior
from triptych.models.families.family import Auxiliary
from triptych.models.newton import Restricted, maximise
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Degeneracy, Density, Method, Recession
from triptych.models.regression.coordinates import Coordinates
from triptych.models.regression.joint_prior import JointPrior
from triptych.models.regression.separation import escapes, separating_direction
from triptych.models.regression.structure import Structure
from triptych.models.terms.fixed import Fixed
from triptych.models.terms.predictor import Linear

_COLLAPSE = 18.0  # how far the log of a noise parameter has moved, once it is running away


def _refuse_exact_fits(structure: Structure, method: Method) -> None:
    """Those that have no limit to report."""
    plain = structure.plain
    if not structure.can_be_noiseless:
        return
    lower, upper = structure.bounds[:, [j for j in plain if plain[j].noiseless is not None]]
    if not len(lower) and structure.fits_exactly and (method != "bayes" or structure.residual_df):
        raise NoEstimateError(
            "The predictors fit the outcome exactly, so no noise is left for a formula to explain. "
            "Check that the outcome is not computed from them, or use fewer."
        )
    for term in structure.constant_within if not len(lower) or lower[0] < upper[0] else ():
        if structure.mean.offset is None:
            raise NoEstimateError(
                f"The outcome is constant within each {term.grouping.unit!r}, so the groups fit it "
                "exactly and no noise is left. Keep one row for each group, and drop the term."
            )


def constant_outcome(structure: Structure) -> list[Finding]:
    message = (
        "The outcome is constant within each {!r}, so its rows are one observation repeated, and "
        "the groups' sd rests on the family and the prior, not on the data. Keep one row for each "
        "group, and drop the term."
    )
    units = [term.grouping.unit for term in structure.constant_within[-1:]]
    return [Finding("boundary", message.format(unit)) for unit in units]


def endless_sds(structure: Structure) -> list[int]:
    """The places of the group sds that ML takes to infinity: each group is all of one class."""
    family, response = structure.family, structure.response
    extreme = family.has_classes or (
        family.discrete and family.rises_toward(response.y, response.size).all()
    )
    if not extreme or not structure.constant_within:
        return []
    term = structure.constant_within[-1]
    return [
        j for j in term.intercept_sds(len(structure.mean.sets)) if structure.bounds[1, j] == np.inf
    ]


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
                "computed from them and that no row is there twice, or fix it: "
                f"priors={{{auxiliary.name!r}: value}}."
            )
    return found


def _limits(term: Fixed, columns: Array, signs: Array) -> dict[int, float]:
    """±∞ or NaN for the coefficients, if each row's η goes to its sign times ∞ or else stays."""
    scaled = columns.T / (np.abs(columns).max(axis=1, initial=0) + 1e-300)
    margins, nothing = scaled * np.where(signs == 0, 1, signs)[:, None], scaled[:0]
    if (found := separating_direction(margins, signs == 0, nothing, np.eye(len(columns)))) is None:
        return {}
    loose = np.flatnonzero(np.abs(found[1]).max(axis=1) > 1e-7).tolist()
    return {term.first + j: found[2][j] * np.inf for j in loose}


class RegressionDegeneracy(Degeneracy):
    def __init__(
        self,
        structure: Structure,
        frame: Coordinates,
        method: Method,
        prior: JointPrior | None,
        noiseless: dict[int, float],
        endless: list[int],
        idle: Sequence[int],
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

        if idle:
            self.limits = self.limits | dict.fromkeys(idle, np.nan)
            message = (
                f"The data say nothing of {listing(names[j] for j in idle)}, shown as NaN and held "
                "at zero. An sd is so where fixed terms already tell its groups apart, and a "
                "correlation where no group has both effects."
            )
            self.findings += (Finding("aliased", message),)
        if endless:
            scaled = [j for j, p in enumerate(structure.parameters) if p.linear or p.role == "sd"]
            self.limits = (
                self.limits | dict.fromkeys(scaled, np.nan) | dict.fromkeys(endless, np.inf)
            )
            self.limits = {j: x for j, x in self.limits.items() if not structure.layout.fixed[j]}
            self.held = True
            message = (
                f"No group has two different outcomes, so {listing(names[j] for j in endless)} "
                "runs to infinity, and the coefficients scale with it: they are shown as NaN. "
                "Keep one row for each group, and drop the term."
            )
            self.findings += (Finding("separation", message),)

    def restarts(self, rng: Random) -> Iterable[Array]:
        frame, roles = self._frame, [parameter.role for parameter in self._structure.parameters]
        cheap_series = "autocorrelation" in roles and self._cost < costs.CHEAP_DRAW
        if not ("correlation" in roles or cheap_series) or self._cost > costs.COSTLY_CURVATURE:
            return ()
        return list(frame.start + frame.ranges.curved * rng.normal(0, 1.5, (3, len(frame.start))))

    def _formulas(self) -> Iterator[tuple[Auxiliary, Fixed, Array]]:
        """Each auxiliary parameter that has a formula, with its term and X'."""
        structure = self._structure
        for own, term in zip(structure.family.auxiliaries, structure.auxiliary_terms, strict=True):
            if isinstance(term, Fixed):
                matrix, mapping = term.geometry.conditioned
                yield own, term, mapping.T @ matrix

    def _travelled(self, term: Fixed, columns: Array, point: Array) -> Array:
        """How far each row's η has moved from the start."""
        change = np.subtract(*self._frame.theta(np.array([point, self._frame.start])))
        return np.asarray(Linear(columns, term.span)(change[None])[0])

    def _toward_no_noise(self, point: Array) -> Iterator[tuple[Fixed, Array, int, Array]]:
        for own, term, columns in self._formulas():
            if own.noiseless is not None:
                sign = 1 if own.noiseless else -1
                yield term, columns, sign, sign * self._travelled(term, columns, point)

    def collapsed(self, point: Array) -> dict[int, float]:
        """As where events lie on a line with no censored time beyond it, or a level has one row."""
        structure, found = self._structure, dict[int, float]()
        here, start = self._frame.theta(np.array([point, self._frame.start]))
        exact = structure.family.unimodal and not structure.series  # which can stand in for noise
        for place, own in structure.plain.items() if exact else ():
            moved = np.log(here[place] / start[place]) * (1 if own.noiseless else -1)
            if own.noiseless is not None and moved > _COLLAPSE:
                found[place] = own.noiseless
        for term, columns, sign, moved in self._toward_no_noise(point):
            if moved.max() > _COLLAPSE:
                # A slope that sends one end to no noise sends the other rows far, too.
                limits = _limits(term, columns, sign * (moved > _COLLAPSE / 2))
                found |= limits or dict.fromkeys(range(term.first, term.span.stop), np.nan)
        return found

    def limiting(self, density: Density, point: Array) -> Array:
        """The search stalls as the noise vanishes, so it is run again with that held very small."""
        held, targets, frame = np.zeros((0, density.size)), np.zeros(0), self._frame
        for _ in range(10):
            count = len(held)
            for term, columns, sign, moved in self._toward_no_noise(point):
                if moved.max() > _COLLAPSE:
                    rows = (
                        np.unique(columns.T[moved > _COLLAPSE / 2], axis=0) @ frame.basis[term.span]
                    )
                    held, targets = (
                        np.vstack([held, rows]),
                        np.append(targets, [sign * 8] * len(rows)),
                    )
            if len(held) == count:
                break
            origin = frame.start + np.linalg.lstsq(held, targets)[0]
            rest = Restricted(density, origin, linalg.null_space(held, rcond=1e-9))
            point = rest.parameters(maximise(rest, rest.start).point)
        return point

    def plateau(self, point: Array) -> dict[int, float]:
        """Of formulas for other parameters, from the rows in which those have run to a limit."""
        found: dict[int, float] = {}
        for _, term, columns in self._formulas():
            moved = self._travelled(term, columns, point)
            found |= _limits(term, columns, np.sign(moved) * (np.abs(moved) > _COLLAPSE / 2))
        return found

    def spurious(self, point: Array) -> bool:
        return bool(self._structure.family.modelled and self.collapsed(point))

    def recession(self, point: Array) -> Recession | None:
        structure, frame, prior = self._structure, self._frame, self._prior
        if structure.family.least_squares or structure.absorbed:
            return None
        (rows, rises), (_, mapping) = escapes(structure), structure.conditioned
        straight, matrix = ~frame.ranges.curved, mapping @ frame.basis
        heights = rows @ (mapping @ np.nan_to_num(frame.theta(point[None])[0]))
        # A separated row lies far out, unless an offset or a group effect has moved its origin,
        # or another parameter's formula has explained it first.
        formula = structure.recipe.formula
        anchored = not (formula.mean.offsets or formula.mean.groups or formula.others)
        settled = ~rises | ((heights < 1) & anchored)
        held = (
            np.zeros((0, len(point)))
            if prior is None
            else (prior.mixing @ frame.basis)[prior.proper]
        )
        held = np.vstack([held, frame.basis[structure.penalised]])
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
        limits = {int(j): signs[j] * np.inf for j in np.flatnonzero(loose)}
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
