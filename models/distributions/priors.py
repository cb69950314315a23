"""Priors as plain data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from triptych.errors import ModelError, choices
from triptych.models.distributions.prior_laws import PriorLaw, distribution_names, prior_law

HORSESHOE = "Horseshoe"
_HORSESHOE_ARGUMENTS = ("tau", "slab_scale", "slab_df")


def _number(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value):
        raise ModelError(f"{what} must be one number; got {value!r}.")
    return float(value)


@dataclass(frozen=True, init=False, repr=False)
class Prior:
    """A continuous PyMC distribution, by name, as the prior of a parameter.

    Parameters
    ----------
    name
        Such as ``"Normal"``, ``"Laplace"``, ``"HalfStudentT"`` or ``"Flat"``. Also
        ``"Horseshoe"`` (``tau``, ``slab_scale``, ``slab_df``) for slopes, and ``"LKJCorr"``
        (``eta``) for the correlations of group effects.
    centre
        Weights by coefficient name. The prior is then of the parameter plus that weighted sum,
        which is how a default intercept prior sits at the predictors' means.
    **arguments
        The distribution's parameters, as PyMC names them.

    Examples
    --------
    >>> tp.Prior("Normal", mu=0, sigma=2.5)
    Prior('Normal', mu=0, sigma=2.5)
    """

    name: str
    _arguments: tuple[tuple[str, Any], ...]
    _centre: tuple[tuple[str, float], ...]

    def __init__(
        self, name: str, *unnamed: Any, centre: Mapping[str, float] | None = None, **arguments: Any
    ) -> None:
        if name not in (names := (*distribution_names(), HORSESHOE)):
            raise ModelError(f"There is no continuous prior {name!r}. {choices(name, names)}")
        if unnamed:
            raise ModelError(
                f"Give the arguments of a {name} prior by name, as PyMC names them: "
                'for instance tp.Prior("Normal", mu=0, sigma=1).'
            )
        values = {
            key: tuple(map(float, value))
            if name == "Interpolated"
            else _number(value, f"`{key}` of the {name} prior")
            for key, value in arguments.items()
        }
        weights = {key: _number(value, "A centre") for key, value in (centre or {}).items()}
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "_arguments", tuple(sorted(values.items())))
        object.__setattr__(self, "_centre", tuple(weights.items()))
        if not self.hierarchical:
            self.law.check(self.values, str(self))
            return
        for key, value in self._arguments:
            if key not in _HORSESHOE_ARGUMENTS:
                raise ModelError(
                    f"A horseshoe has no {key!r}. {choices(key, _HORSESHOE_ARGUMENTS)}"
                )
            if not 0 < value < math.inf:
                raise ModelError(f"`{key}` of a horseshoe must be positive; got {value:g}.")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self._arguments)

    @property
    def centre(self) -> dict[str, float]:
        return dict(self._centre)

    @property
    def law(self) -> PriorLaw:
        tables = tuple(item for item in self._arguments if isinstance(item[1], tuple))
        keys = tuple(key for key, value in self._arguments if not isinstance(value, tuple))
        return prior_law(self.name, keys, tables)

    @property
    def values(self) -> tuple[float, ...]:
        """The scalar arguments, in the order that `law` takes them."""
        return tuple(value for _, value in self._arguments if not isinstance(value, tuple))

    @property
    def proper(self) -> bool:
        return self.name not in ("Flat", "HalfFlat")

    @property
    def hierarchical(self) -> bool:
        """Whether it stands for a latent term, and so has no `law` of its own."""
        return self.name == HORSESHOE

    def distribution(self, **options: Any) -> Any:
        """As an unnamed PyMC variable, without the centre."""
        return self.law.distribution(self.values, **options)

    def _written(self, digits: int) -> list[str]:
        return [
            f"{key}={list(value)}" if isinstance(value, tuple) else f"{key}={value:.{digits}g}"
            for key, value in self._arguments
        ]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self._written(4))})" + ", centred" * bool(self._centre)

    def __repr__(self) -> str:
        centre = [f"centre={self.centre}"] if self._centre else []
        return f"Prior({', '.join([repr(self.name), *self._written(15), *centre])})"


class Priors(Mapping[str, Prior | float]):
    """Priors and fixed values by name. Read-only, and printed a line each."""

    def __init__(self, priors: Mapping[str, Any] | None = None) -> None:
        if not isinstance(priors, Mapping | None):
            raise ModelError('`priors` must be a dict such as {"x": tp.Prior("Normal", sigma=1)}.')
        self._priors: dict[str, Prior | float] = {}
        for name, prior in (priors or {}).items():
            fixed = isinstance(prior, Real) and math.isfinite(prior)
            if not (fixed or isinstance(prior, Prior)):
                raise ModelError(
                    f"The prior of {name!r} must be a tp.Prior, or a finite number that fixes the "
                    f"parameter; got {prior!r}."
                )
            self._priors[str(name)] = float(prior) if fixed else prior

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Priors:
        return cls({k: Prior(**v) if isinstance(v, dict) else v for k, v in stored.items()})

    def to_json(self) -> dict[str, Any]:
        return {
            name: {"name": p.name, "centre": p.centre, **p.arguments} if isinstance(p, Prior) else p
            for name, p in self.items()
        }

    def __getitem__(self, name: str) -> Prior | float:
        return self._priors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._priors)

    def __len__(self) -> int:
        return len(self._priors)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __or__(self, other: Mapping[str, Any]) -> Priors:
        return Priors({**self, **other})

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(
            f"{name:{width}} " + (f"~ {prior}" if isinstance(prior, Prior) else f"= {prior:g}")
            for name, prior in self.items()
        )


class DescribedPriors(dict[str, str]):
    """Priors in words, by name, for models that do not take `Prior`s."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:{width}} ~ {prior}" for name, prior in self.items())
