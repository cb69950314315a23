"""Rows to predict."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from triptych.errors import Finding, ModelError, choices
from triptych.models.distributions.links import Link
from triptych.models.numerics.arrays import Array, Random

type Groups = Literal["fitted", "typical", "population"] | None
"""Whom a mean is of. None is each row's own group, or the population where its column is absent."""


def checked_groups(groups: Any) -> Groups:
    valid = ("fitted", "typical", "population")
    if groups is not None and not (isinstance(groups, str) and groups in valid):
        raise ModelError(f"`groups` cannot be {groups!r}. {choices(groups, valid)}")
    return cast(Groups, groups)


class Rows(ABC):
    """The distribution of new outcomes given θ.

    Only `usable` rows take part, and `which` counts among them. Results have a row for each of
    `which` and a column for each θ. `k` picks one of `names`: an observed variable or, where
    `classes` is set, the probability of one class.
    """

    index: pd.Index
    usable: Array
    names: tuple[str, ...]
    discrete: tuple[bool, ...]
    classes: bool = False
    binary: bool = False
    linear: bool = False
    """Whether the means are linear in θ."""
    posterior_mean_exists: bool = True
    """False where the mean grows too fast with a parameter to have a finite average."""
    exact_quantiles: bool = True
    """False where `quantile` is only a first guess, to be refined with `cdf`."""
    findings: tuple[Finding, ...] = ()
    outcome_findings: tuple[Finding, ...] = ()
    """Those that concern the spread of new outcomes, and not their mean."""
    observed: Array | None = None
    """For scored rows, a row of outcomes for each name; NaN where censored."""
    censored_at: Array | float = np.nan
    weights: Array | None = None
    table: Any = None
    """The rows as they were given, if they could be added to the problem's own."""
    unseen: int = 0
    """How many standard normal draws `complete` needs, for groups that the fit has not met."""
    places: Array | None = None
    """The elements of θ that the methods take, where they have no use for the others."""
    anchors: Array | None = None
    """Which latent variables the last of `places` are, if forecasts start from them."""
    block: int = 2**18
    """How many rows times draws to take at once."""

    @property
    def drawn_mean(self) -> bool:
        """Whether the mean, and not only the outcome, depends on the draws for unseen groups."""
        return bool(self.unseen)

    def latent_slopes(self, theta: Array, which: Array, k: int, linked: bool) -> Any:
        """At one θ, the derivatives of the mean or the `linked` mean in all the fitted effects.

        They are a sparse matrix with a row for each of `which`, or None if no such effect enters.
        """
        return None

    def complete(self, theta: Array, noise: Array) -> Array:
        """θ, extended with effects for unseen groups. The other methods take this θ."""
        return theta

    def population_means(self, theta: Array, which: Array) -> Array | None:
        """The mean over all the effects that an unseen group could have, if that has a closed form.

        It is NaN for rows of known groups, and θ is not completed.
        """
        return None

    def over_new_groups(self, theta: Array, which: Array, variance: Any = 0.0) -> Array | None:
        """`log_density` with unseen groups' effects integrated out, if that has a closed form.

        θ is not completed, and each row's mean is unsure by this further `variance`.
        """
        return None

    def over_own_effects(self, theta: Array, which: Array) -> Array:
        """For the fitted rows: `log_density`, perhaps with a row's own effect integrated out."""
        return self.log_density(theta, which)

    def moved_by(self, direction: Array) -> Array:
        """Which usable rows would be predicted otherwise if θ moved in this direction."""
        return np.zeros(self.usable.sum(), dtype=bool)

    @property
    def support(self) -> Array | None:
        """Among `places`, those that these rows' means depend on, if that is known."""
        return None

    def has_mean(self, k: int) -> bool:
        """If not, `linked_mean` is never called and the mean comes from simulation."""
        return True

    def check_means(self) -> None:
        for name in (name for k, name in enumerate(self.names) if not self.has_mean(k)):
            raise ModelError(
                f"PyMC has no formula for the mean of {name!r}. Average simulated outcomes instead."
            )

    @abstractmethod
    def range(self, k: int) -> tuple[Link, Array | None]:
        """A link that takes the mean to the whole line, once it is divided by each row's trials."""

    @abstractmethod
    def linked_mean(self, theta: Array, which: Array, k: int) -> Array:
        """The mean on an unbounded scale, such as the linear predictor."""

    def mean(self, linked: Array, which: Array, k: int) -> Array:
        """The mean, an increasing function of `linked_mean`."""
        return linked

    def means(self, theta: Array, which: Array, k: int) -> Array:
        return self.mean(self.linked_mean(theta, which, k), which, k)

    def gradient(self, theta: Array, k: int, weights: Any) -> tuple[Array, Array]:
        """At one θ: the places in which the means' derivatives are cheap, and those summed by a
        sparse matrix with a column for each usable row. A place may come twice."""
        return np.zeros(0, int), np.zeros((weights.shape[0], 0))

    def sums(self, theta: Array, weights: Any) -> Array:
        """Of `linear` means, by a sparse matrix that has a column for each usable row."""
        raise NotImplementedError

    def bracket(self, k: int) -> tuple[Array, Array]:
        """For scored rows: each outcome lies above the first, and at the second or below."""
        assert self.observed is not None
        y, censored = self.observed[k], np.isnan(self.observed[k])
        below = np.where(censored, self.censored_at, y - self.discrete[k])
        return below, np.where(censored, np.inf, y)

    def survival(self, x: Array, theta: Array, which: Array, k: int) -> Array:
        return 1 - self.cdf(x, theta, which, k)

    def realised(self, theta: Array, rng: Random) -> tuple[Rows, Array]:
        """The rows and θ, with a draw for each unseen group."""
        return self, self.complete(theta, rng.standard_normal((len(theta), self.unseen)))

    @abstractmethod
    def log_density(self, theta: Array, which: Array) -> Array: ...

    @abstractmethod
    def cdf(self, x: Array, theta: Array, which: Array, k: int) -> Array: ...

    @abstractmethod
    def quantile(self, q: float, theta: Array, which: Array, k: int) -> Array | None:
        """None where it has no closed form."""

    @abstractmethod
    def sample(self, theta: Array, rng: Random) -> list[Array]:
        """One joint draw of all rows for each θ, by observed variable. Classes come as codes."""
