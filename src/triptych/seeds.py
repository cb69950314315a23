"""Seeds: every fit records the one that repeats it."""

import numpy as np

from triptych import limits

type Seed = int | np.random.Generator | None


def settled(seed: Seed) -> int:
    """The user's seed, a draw from their generator, or a fresh one from the system."""
    if seed is None or isinstance(seed, np.random.Generator):
        return int(np.random.default_rng(seed).integers(2**32))
    return limits.whole(seed, "seed", 0)


def generator(seed: Seed) -> np.random.Generator:
    return np.random.default_rng(settled(seed))


def stream(seed: Seed, digest: int, purpose: str) -> np.random.Generator:
    """Random numbers that follow from the seed, and that no other model, data or use shares."""
    return np.random.default_rng([settled(seed), digest, *purpose.encode()])


def children(seed: Seed, count: int) -> list[int]:
    """A seed for each of many jobs, whichever worker takes them."""
    return [int(child) for child in generator(seed).integers(2**32, size=count)]
