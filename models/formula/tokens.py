"""A formula's text as tokens: names, numbers, quoted text, operators and brackets."""

import re
from collections.abc import Iterator

from triptych import limits
from triptych.errors import ModelError

NAME = re.compile(r"`[^`]+`|[^\W\d][\w.]*")
LITERAL = re.compile(r""""[^"]*"|'[^']*'|(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?""")
TOKEN = re.compile(rf"{NAME.pattern}|{LITERAL.pattern}|%/?%|[<>=!]=|\|\||\*\*|//|\S")
BACKTICKS = "Put a column's name in backticks if it has spaces or symbols: `my column`."
_DEPTHS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def spelt(tokens: list[str]) -> str:
    """Tokens as text again."""
    text = ""
    for before, token in zip(["(", *tokens], tokens, strict=False):
        call = token == "(" and NAME.fullmatch(before)
        text += token if call or before in "([{" or token in ")]}," else f" {token}"
    return text


def outside_brackets(tokens: list[str], *wanted: str) -> Iterator[int]:
    """The places of the `wanted` tokens that no bracket encloses."""
    depth = 0
    for place, token in enumerate(tokens):
        depth += _DEPTHS.get(token, 0)
        if not depth and token in wanted:
            yield place


def closing(tokens: list[str], opening: int) -> int:
    """The place of the bracket that closes the one at `opening`."""
    depth = 0
    for place in range(opening, len(tokens)):
        depth += _DEPTHS.get(tokens[place], 0)
        limits.at_most(depth, 50, "Depth of brackets", "Simplify the formula.")
        if not depth:
            return place
    raise ModelError(f"A bracket is never closed in {spelt(tokens)[:200]!r}.")
