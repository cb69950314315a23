"""The covariance of one group term's effects.

It is worked with as standard deviations and partial correlations, which vary freely, and about a
`centre` of the slopes' columns. It is reported as standard deviations and correlations about zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from triptych.models.numerics import small
from triptych.models.numerics.arrays import Array
from triptych.models.terms.parameters import Parameter


@dataclass(frozen=True, eq=False)
class Covariance:
    """Its parameters are a standard deviation for each of `names`, then one for each pair."""

    unit: str
    names: tuple[str, ...]
    centre: Array
    """A row for each effect: for an intercept, the slopes' weights that take it to the centre."""

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(combinations(range(len(self.names)), 2))

    def parameters(self, starts: Sequence[float]) -> list[Parameter]:
        def name(kind: str, *places: int) -> str:
            return f"{kind}({', '.join(self.names[i] for i in places)} | {self.unit})"

        whole = (name("cor", *range(len(self.names))), "group_cor")
        return [
            *(
                Parameter(name("sd", i), "sd", ("group_sd",), start, 0)
                for i, start in enumerate(starts)
            ),
            *(Parameter(name("cor", *pair), "correlation", whole, 0, -1, 1) for pair in self.pairs),
        ]

    def factor(self, values: Sequence[Any]) -> small.Matrix:
        """Λ, with ΛΛ' the covariance about zero, from the working parameters.

        About the centre, Λᵢⱼ = sdᵢ ρⱼᵢ ∏ₖ √(1 − ρₖᵢ²) over k < j, where ρ are the partial
        correlations and ρᵢᵢ = 1 (Lewandowski et al. 2009).
        """
        k = len(self.names)
        partial = dict(zip(self.pairs, values[k:], strict=True))
        factor = []
        for i in range(k):
            row, left = [], values[i]
            for j in range(i):
                row.append(left * partial[j, i])
                left = left * ((1 - partial[j, i]) * (1 + partial[j, i])) ** 0.5
            factor.append([*row, left, *[left * 0] * (k - 1 - i)])
        for i, j in np.argwhere(self.centre).tolist():
            pairs = zip(factor[i], factor[j], strict=True)
            factor[i] = [a - self.centre[i, j] * b for a, b in pairs]
        return factor

    def reported(self, values: Sequence[Any]) -> list[Any]:
        """The reported parameters from the working ones."""
        if len(self.names) < 3 and not self.centre.any():
            return list(values)
        factor = self.factor(values)

        def product(i: int, j: int) -> Any:
            return sum(a * b for a, b in zip(factor[i], factor[j], strict=True))

        sds = [
            product(i, i) ** 0.5 if own.any() else values[i] for i, own in enumerate(self.centre)
        ]
        return sds + [product(i, j) / (sds[i] * sds[j] + 1e-300) for i, j in self.pairs]

    def working(self, reported: Array) -> Array:
        """The inverse of `reported`, for an array with a row for each parameter."""
        k = len(self.names)
        if k < 3 and not self.centre.any():
            return reported
        matrix = np.eye(k)[:, :, None] * np.ones(reported.shape[1])
        for (i, j), correlation in zip(self.pairs, np.nan_to_num(reported[k:]), strict=True):
            matrix[i, j] = matrix[j, i] = correlation
        matrix *= reported[:k, None] * reported[:k]
        shift = np.eye(k) + self.centre
        matrix = np.einsum("ia,abm,jb->ijm", shift, matrix, shift)
        factor = np.array(small.cholesky(matrix, floor=1e-300))
        left = np.sqrt(np.cumsum(factor[:, ::-1] ** 2, axis=1)[:, ::-1])
        return np.array([*left[:, 0], *(factor[j, i] / left[j, i] for i, j in self.pairs)])

    def lkj_shapes(self, eta: float) -> list[float]:
        """The Beta shape of each partial correlation under LKJ(eta) (Lewandowski et al. 2009)."""
        return [eta + (len(self.names) - 2 - i) / 2 for i, _ in self.pairs]
