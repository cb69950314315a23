"""A regression's parameters, and which prior each of them takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from triptych.errors import ModelError, choices
from triptych.models.distributions.prior_laws import LKJ
from triptych.models.distributions.priors import Prior
from triptych.models.protocol.layout import Role

_COEFFICIENTS = ("intercept", "slope", "auxiliary slope")


@dataclass(frozen=True)
class Parameter:
    name: str
    role: Role
    keys: tuple[str, ...]
    """The other names under which a prior reaches it, the most specific first."""
    start: float = 0.0
    lower: float = -math.inf
    upper: float = math.inf

    @property
    def key(self) -> str:
        """The name under which its prior is shown. Cutpoints share theirs."""
        return "cutpoints" if self.role == "cutpoint" else self.name

    @property
    def linear(self) -> bool:
        return self.role in ("cutpoint", "basis", *_COEFFICIENTS)

    def support(self, prior: Prior | float | None) -> tuple[float, float]:
        """Its own range, narrowed by its prior's."""
        if prior is None or (isinstance(prior, Prior) and prior.hierarchical):
            return self.lower, self.upper
        lower, upper = (
            prior.law.bounds(prior.values) if isinstance(prior, Prior) else (prior, prior)
        )
        return max(lower, self.lower), min(upper, self.upper)


def _squeezed(name: str) -> str:
    return "".join(name.replace("^", "**").replace('"', "'").replace("np.", "").split())


def match_priors(
    parameters: Sequence[Parameter], stated: Mapping[str, Prior | float]
) -> list[Prior | float | None]:
    """The stated prior of each parameter, or None where it needs a default."""
    valid = dict.fromkeys(key for p in parameters if p.role != "basis" for key in (p.name, *p.keys))
    valid["coefficients"] = None
    loose = {_squeezed(key): key for key in valid}
    by_key = {}
    for key, value in stated.items():
        found = (
            key
            if key in valid
            else loose.get(_squeezed(key), loose.get(_squeezed(key.replace("`", ""))))
        )
        if found is None:
            raise ModelError(f"The prior {key!r} names no term or parameter. {choices(key, valid)}")
        by_key[found] = value
    priors = [next((by_key[k] for k in (p.name, *p.keys) if k in by_key), None) for p in parameters]
    coefficients = [p.name for p in parameters if p.role in _COEFFICIENTS]
    for parameter, prior in zip(parameters, priors, strict=True):
        if isinstance(prior, Prior):
            _check(parameter, prior, coefficients)
        elif prior is not None:
            _check_fixed(parameter, prior)
    return priors


def _check_fixed(parameter: Parameter, value: float) -> None:
    closed_above = value == parameter.upper and parameter.role == "auxiliary"
    closed_below = value == parameter.lower and parameter.role == "sd"
    if parameter.role == "cutpoint":
        raise ModelError("Cutpoints cannot be fixed. Give 'cutpoints' a tp.Prior instead.")
    if not (parameter.lower < value < parameter.upper or closed_above or closed_below):
        raise ModelError(
            f"{parameter.name!r} cannot be fixed at {value:g}: it lies between "
            f"{parameter.lower:g} and {parameter.upper:g}."
        )


def _check(parameter: Parameter, prior: Prior, coefficients: Iterable[str]) -> None:
    name, role = parameter.name, parameter.role
    if (prior.name == LKJ) != (role == "correlation"):
        raise ModelError(
            f"{name!r} cannot have the prior {prior}: correlations of group effects, and only "
            'they, take tp.Prior("LKJCorr", eta=...).'
        )
    if prior.hierarchical:
        if role not in ("slope", "auxiliary slope"):
            raise ModelError(f"A horseshoe is a prior for slopes, not for {name!r}.")
        return
    lower, upper = prior.law.bounds(prior.values)
    if role == "cutpoint" and (math.isfinite(lower) or math.isfinite(upper)):
        raise ModelError(f"Cutpoints need a prior on the whole line, not {prior}.")
    if (lower < parameter.lower or upper > parameter.upper) and prior.proper:
        raise ModelError(
            f"{name!r} lies between {parameter.lower:g} and {parameter.upper:g}, but the prior "
            f"{prior} reaches outside. Use one that does not, such as HalfNormal or Beta."
        )
    if (
        prior.centre
        and role not in ("sd", "correlation")
        and not (parameter.linear and prior.name == "Normal")
    ):
        raise ModelError(
            f"Only a coefficient's Normal prior can have a centre, not that of {name!r}."
        )
    for other in prior.centre if parameter.linear else ():
        if other not in coefficients or other == name:
            raise ModelError(
                f"The prior of {name!r} is centred on {other!r}, which is not another of this "
                f"model's coefficients. {choices(other, coefficients)}"
            )
