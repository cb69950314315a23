"""Levels that may not be what they seem: two spellings of one level, or a mark for no value."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import pandas as pd

from triptych.errors import Finding, listing
from triptych.models.data.tables import Level

# "NA", "none" and "null" are left out: they are also a continent, a dose and a genotype.
_MARK = re.compile(r"(?i:#?n/a|n\.a\.?)|nan|NaN|<NA>|NULL|[-–—.?]+|#[A-Z/0]+[!?]")


def _bare(level: Level) -> str:
    """A level without its case, spaces, outer stops and Unicode form, or a number's spare zeros."""
    text = "".join(unicodedata.normalize("NFKC", str(level)).casefold().split()).strip(".\0")
    return re.sub(r"^0*(\d+?)(\.0+)?$", r"\1", text)


def similar_levels(name: str, levels: Iterable[Level]) -> list[Finding]:
    spellings: dict[str, list[Level]] = {}
    for level in levels:
        if isinstance(level, str):
            spellings.setdefault(_bare(level), []).append(level)
    alike = [level for group in spellings.values() if len(group) > 1 for level in group]
    message = (
        f"Column {name!r} has levels that differ only in case, spacing or encoding: "
        f"{listing(alike)}. They were kept apart; if they mean the same, merge them, for instance "
        "with .str.strip().str.lower()."
    )
    return [Finding("similar_levels", message)] if alike else []


def near_misses(new: Sequence[Level], known: Sequence[Level]) -> str:
    """The end of a message about `new` levels, if some are known ones spelt another way."""
    fitted = {_bare(level): level for level in known} if new else {}
    near = {level: fitted[_bare(level)] for level in new if _bare(level) in fitted}
    message = (
        f" Only case, spacing or encoding tells {listing(near)} from the fit's "
        f"{listing(near.values())}. If they are the same, spell them as in fitting."
    )
    return message if near else ""


def _marks(levels: Sequence[Level]) -> list[Level]:
    texts = {level: level.strip() for level in levels if isinstance(level, str)}
    signs = "+" in texts.values()  # then a dash is a minus
    return [v for v, text in texts.items() if _MARK.fullmatch(text) and not (signs and "-" in text)]


def marks_last(factor: pd.Series) -> pd.Series:
    """The factor with its marks for no value at the end, so that none is the reference."""
    marks = _marks(levels := list(factor.cat.categories))
    order = pd.Index(sorted(levels, key=lambda level: level in marks), dtype=object)
    return factor.cat.reorder_categories(order) if marks else factor


def missing_marks(name: str, levels: Sequence[Level]) -> list[Finding]:
    marks = _marks(levels)
    message = (
        f"Column {name!r} has {listing(marks)}, which may mean no value, and was fitted as a "
        "level. To drop such rows, make it missing (na_values= when reading); else rename it."
    )
    return [Finding("missing_mark", message)] if marks else []
