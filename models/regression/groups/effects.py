"""Group effects for ML and MAP: their modes given the parameters, and their spread there."""

from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Latent, Variances
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.groups.conditional import Conditional


class GroupEffects(Latent):
    def __init__(self, conditional: Conditional, density: RegressionDensity) -> None:
        self.conditional, self.density = conditional, density

    def modes(self, points: Array) -> Array:
        return self.conditional.effects(self.density.gamma(points))


def effect_variances(rows: Conditional, gamma: Array) -> Variances:
    """Of sums a'b given γ: a'ΛP⁻¹Λ'a, which holds the covariance between groups and groupings."""
    given = rows.given(gamma[None])
    precision, Lambda = rows.mode(given)[1], rows.pattern.repeated(given.Lambda)
    return Variances(
        lambda slopes: precision.variances(slopes[:, : Lambda.shape[0]] @ Lambda),
        lambda count, rng: Lambda @ precision.backsolve(rng.normal(size=(Lambda.shape[1], count))),
    )
