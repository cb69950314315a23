"""Yes or no."""

from collections.abc import Iterator
from typing import Any

from scipy import stats

from triptych.models.distributions.laws import Law
from triptych.models.families.kinds import Successes
from triptych.models.numerics.arrays import Array, Tensor


class Bernoulli(Successes):
    reads = "binary"

    def log_density(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        [eta] = arguments
        if self.link_name == "cloglog":
            return self.link.log_sf(eta)
        return self.link.log_sf((1 - 2 * y) * eta)  # the other links are symmetric

    def special(self, y: Any, size: Any) -> Any:
        return y > 0.5 if self.link_name == "cloglog" else None

    def log_special(self, y: Tensor, size: Tensor, *arguments: Tensor) -> Tensor:
        return self.link.log_inverse(*arguments)

    def law(self, eta: Array, size: Array, *auxiliaries: Array) -> Law:
        return Law(stats.bernoulli, self.link.inverse(eta))

    def faults(self, y: Array, size: Array) -> Iterator[tuple[Array, str]]:
        reason = (
            "a bernoulli outcome is 0 or 1, True or False, or one of two labels. For two other "
            'numbers write C(...) around it; for counts use family="binomial" with trials='
        )
        yield (y != 0) & (y != 1), reason
