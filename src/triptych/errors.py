"""Errors, which stop a call, and findings, which qualify its result."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from triptych.runtime import taking_turns


class TriptychError(Exception):
    """The root of every error that users can cause."""


class DataError(TriptychError):
    """The data do not suit the model."""


class ModelError(TriptychError):
    """A model, prior or argument is not well formed."""


class NoEstimateError(TriptychError):
    """The method has no answer for this model and these data."""


class StorageError(TriptychError):
    """A file cannot be written, or is not a fit that this release can read."""


class TriptychWarning(UserWarning):
    """The category under which findings are warned."""


@dataclass(frozen=True)
class Finding:
    """Something to know before trusting a result: a stable `code`, and a `message` for people."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def warn(findings: Iterable[Finding]) -> None:
    """Warn each distinct finding once, at the user's own line."""
    for finding in dict.fromkeys(findings):
        specs = map(find_spec, ("triptych", "triptych.models", "triptych.inference"))
        folders = [str(Path(spec.origin).parent) for spec in specs if spec and spec.origin]
        ours = (*folders, contextlib.__file__.removesuffix(".py"))
        with taking_turns():
            warnings.warn(str(finding), TriptychWarning, skip_file_prefixes=ours)


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, quoted, and cut short when there are many."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def choices(name: object, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, then all of them."""
    by_case = {option.casefold(): option for option in valid}
    near = difflib.get_close_matches(str(name).casefold(), by_case, n=1)
    guess = f"Did you mean {by_case[near[0]]!r}? " if near else ""
    return f"{guess}The choices are {listing(by_case.values(), most=40)}."
