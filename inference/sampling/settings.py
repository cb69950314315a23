"""What users may choose of a sampler."""

from __future__ import annotations

from dataclasses import dataclass

from triptych import costs, limits
from triptych.errors import ModelError, choices

SAMPLERS = ("auto", "independence", "hmc", "nuts")


@dataclass(frozen=True)
class Sampling:
    """The user's choices. `draws` is for each chain."""

    draws: int | None = None
    chains: int = 4
    sampler: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "chains", limits.whole(self.chains, "chains", 1, limits.CHAINS))
        if self.draws is not None:
            object.__setattr__(self, "draws", limits.whole(self.draws, "draws", 10, limits.DRAWS))
        if self.sampler not in SAMPLERS:
            raise ModelError(
                f"There is no sampler {self.sampler!r}. {choices(self.sampler, SAMPLERS)}"
            )

    def length(self, cheap: bool, width: int, cost: float = 1.0) -> int:
        """By default 8,000 draws in all if cheap, else 4,000; fewer if very dear or very wide."""
        affordable = max(int(costs.LONGEST_RUN / cost), 1000)
        total = min(
            8000 if cheap else 4000, affordable, max(costs.KEPT_VALUES // max(width, 1), 480)
        )
        return self.draws or total // self.chains
