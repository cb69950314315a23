"""Group effects for ML and MAP: their modes given the parameters, and their spread there."""

from triptych.errors import Finding
from triptych.models.numerics.arrays import Array
from triptych.models.protocol.density import Latent, Variances
from triptych.models.regression.density import RegressionDensity
from triptych.models.regression.groups.conditional import Conditional
from triptych.models.regression.groups.laplace import Laplace


class GroupEffects(Latent):
    def __init__(self, conditional: Conditional, density: RegressionDensity) -> None:
        self.conditional, self.density = conditional, density

    def modes(self, points: Array) -> Array:
        return self.conditional.effects(self.density.gamma(points))

    def review(self, point: Array) -> tuple[Finding, ...]:
        """A series is integrated out by Laplace's approximation alone."""
        rows, gamma = self.conditional, self.density.gamma(point[None])[0]
        if not rows.series or rows.normal or not Laplace(rows).bias(gamma) > 0.5:
            return ()
        message = (
            "The rows say too little of each state of a series for ML and MAP to integrate it out "
            "accurately, so its sd is likely too small and the other estimates off. Bayes is exact."
        )
        return (Finding("approximate", message),)


def effect_variances(rows: Conditional, gamma: Array) -> Variances:
    """Of sums a'b given γ: a'ΛP⁻¹Λ'a, which holds the covariance between groups and groupings."""
    given = rows.given(gamma[None])
    precision, Lambda = rows.mode(given)[1], rows.pattern.repeated(given.Lambda)
    return Variances(
        lambda slopes: precision.variances(slopes[:, : Lambda.shape[0]] @ Lambda),
        lambda count, rng: Lambda @ precision.backsolve(rng.normal(size=(Lambda.shape[1], count))),
    )
