"""Size limits, set well above real use, and the checks of plain arguments."""

from numbers import Integral, Real

from triptych.errors import ModelError

FORMULA_CHARACTERS = 100_000
COLUMNS = 5_000
LEVELS = 2_000
ABSORBED_LEVELS = 1_000_000
CLASSES = 50
CATEGORIES = 100_000
BASIS_FUNCTIONS = 200
DESIGN_CELLS = 1_000_000_000
EFFECTS_PER_GROUP = 20
CROSSED_EFFECTS = 12_000
FILLED_CELLS = 50_000_000
PATH_STEPS = 10_000
ANSWERS = 2_000_000
JOINT = 5_000
CHAINS = 64
DRAWS = 1_000_000
STORED_VALUES = 500_000_000


def at_most(count: float, limit: int, what: str, remedy: str) -> None:
    """Refuse work that is past a limit."""
    if count > limit:
        raise ModelError(f"{what}: {count:,.0f} is past the limit of {limit:,}. {remedy}")


def whole(value: object, name: str, least: int, most: int | None = None) -> int:
    """An argument that must be a whole number in a range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"`{name}` must be a whole number, {least} or more; got {value!r}.")
    if most is not None:
        at_most(int(value), most, f"`{name}`", "Ask for fewer.")
    return int(value)


def probability(level: object) -> float:
    """The `level` of an interval."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ModelError(f"`level` must lie between 0 and 1, such as 0.95; got {level!r}.")
    return float(level)
