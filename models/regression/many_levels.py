"""A regression on a factor with many levels: its shortcuts, and the families that it would bias."""

from collections import Counter

import numpy as np
from scipy import sparse, special

from triptych.errors import Finding, NoEstimateError
from triptych.models.formula.syntax import term_label
from triptych.models.numerics.arrays import Array, Random
from triptych.models.protocol.density import Latent, Method
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.likelihood import Likelihood
from triptych.models.regression.structure import Structure
from triptych.models.terms.absorbed import Absorbed, bias_of_levels
from triptych.models.terms.geometry import scaled
from triptych.runtime import in_threads, slices

_MANY, _TOO_FEW, _FEW = 30, 10, 30  # levels, and observations in each


class GivenTotals(Likelihood):
    """Poisson counts given each level's total Y, which are multinomial whatever α is.

    ℓ(β) = Σ yη − Σ Y log Σ exp(η) + a constant that makes it the maximum over α.
    """

    has_hessian = True

    def __init__(self, structure: Structure, levels: Absorbed) -> None:
        self._levels, self._X, rows = levels, structure.mean.design.matrix, structure.response
        self._by_row = self._X.T.tocsr()
        self._counts, self._weights, totals = rows.weights * rows.y, rows.weights, levels.totals
        self.mapping, self.cost = (
            np.eye(self._X.shape[0], len(structure.parameters)),
            10.0 * len(rows.y) + self._X.nnz,
        )
        self._constant = (special.xlogy(totals, totals) - totals).sum()
        self._constant -= rows.weights @ special.gammaln(rows.y + 1)

    def _at(self, beta: Array, order: int) -> list[Array]:
        levels, X, (eta, _) = self._levels, self._X, self._levels.centred(beta)
        sums = levels.sums @ (rates := np.exp(eta))
        found = [self._counts @ eta - levels.totals @ np.log(sums) + self._constant]
        if order:
            mu = (
                self._weights[:, None]
                * rates
                * (levels.totals[:, None] / sums)[levels.grouping.codes]
            )
            found.append((X @ (self._counts[:, None] - mu)).T)
        if order > 1:  # X'MX − X̄'YX̄, with X̄ the levels' means under μ
            means = levels.means(rates[:, 0])
            hessian = (
                scaled(X, mu[:, 0]) @ self._by_row - scaled(means.T.tocsr(), levels.totals) @ means
            )
            found.append(hessian.toarray())
        return found

    def __call__(self, gamma: Array, order: int = 0) -> list[Array]:
        batches = slices(len(gamma), 2**18 / len(self._counts))
        parts = in_threads(
            lambda own: self._at(gamma[own], order), batches, len(gamma) * len(self._counts)
        )
        return [np.concatenate(own) for own in zip(*parts, strict=True)]


class LevelEffects(Latent):
    """At their modes: under their `prior`, or else at the likelihood's maximum."""

    def __init__(self, levels: Absorbed, prior: bool, density: RegressionDensity) -> None:
        self._levels, self._prior, self._density = levels, prior, density
        self.count = len(levels.sizes) * (not prior)
        if levels.counts and not prior and len(empty := np.flatnonzero(levels.totals == 0)):
            first = len(density.structure.parameters)
            self.limits = dict.fromkeys((first + empty).tolist(), -np.inf)
            message = (
                f"{len(empty):,} levels of {levels.grouping.unit} have no count above zero, so ML "
                "predicts zero for them. They say nothing of the other coefficients."
            )
            self.findings = (Finding("separation", message),)

    def modes(self, points: Array) -> Array:
        return self._levels.modes(self._density.parameters(points), self._prior)

    def changes(self, point: Array, moves: Array) -> Array:
        slopes = self._levels.slopes(self._density.parameters(point[None])[0])
        slopes.resize((slopes.shape[0], len(moves)))
        return np.asarray(
            sparse.vstack([sparse.eye_array(len(moves), format="csr"), slopes]) @ moves
        )


def with_levels(levels: Absorbed, theta: Array, rng: Random) -> Array:
    """Draws of the parameters, each with a draw of the levels' coefficients."""
    width = theta.shape[1]
    found = np.empty((len(theta), width + len(levels.sizes)))
    batches = slices(
        len(theta), 2**18 / (len(levels.grouping.codes) if levels.counts else len(levels.sizes))
    )

    def fill(job: tuple[slice, Random]) -> None:
        batch, stream = job
        found[batch, :width] = theta[batch]
        found[batch, width:] = levels.posterior_draws(theta[batch], stream)

    list(in_threads(fill, list(zip(batches, rng.spawn(len(batches)), strict=True)), found.size))
    return found


def _small_levels(structure: Structure) -> tuple[str, int, float, bool] | None:
    """A factor with many levels, their mean size, and whether the user has restrained them."""
    mean, rows = structure.mean, structure.response
    if structure.recipe.family_name in ("gaussian", "poisson") or not mean.design.terms:
        return None
    term, columns = Counter(mean.design.terms).most_common(1)[0]
    levels = len(structure.coding.levels.get(term_label(term), ()))
    others = len(set(mean.design.terms) - {term, ()}) + len(structure.family.auxiliaries)
    if levels < _MANY or columns < levels - 1 or not others:
        return None
    observations = rows.weights @ rows.size if structure.recipe.trials else structure.count
    prior = structure.stated[mean.design.terms.index(term)]
    return (
        term_label(term),
        levels,
        observations / levels,
        getattr(prior, "proper", prior is not None),
    )


def refuse_small_levels(structure: Structure, method: Method) -> None:
    """Incidental parameters (Neyman and Scott 1948) bias the rest by about 1 / a level's size."""
    if (
        (found := _small_levels(structure))
        and found[2] < _TOO_FEW
        and (method == "ml" or not found[3])
    ):
        raise NoEstimateError(bias_of_levels(*found[:3], structure.recipe.family_name))


def level_findings(structure: Structure) -> list[Finding]:
    if (found := _small_levels(structure)) and _TOO_FEW <= found[2] < _FEW and not found[3]:
        message = bias_of_levels(*found[:3], structure.recipe.family_name)
        return [Finding("many_levels", f"{message} Here the bias is about {1 / found[2]:.0%}.")]
    return []
