"""The grammar of an outcome and of a call's arguments: arithmetic with R's precedence (?Syntax).

Python's `ast` classes hold the tree and print its label. The tree is never compiled.
"""

import ast
from collections.abc import Mapping
from typing import Any

from triptych.errors import ModelError
from triptych.models.formula.tokens import BACKTICKS, LITERAL, NAME, spelt

type Operators = Mapping[str, tuple[float, Any]]
"""By token, how tightly an operator binds, and its node."""

INFIX: Operators = {
    "|": (1, ast.BitOr),
    "&": (2, ast.BitAnd),
    "==": (4, ast.Eq),
    "!=": (4, ast.NotEq),
    "<": (4, ast.Lt),
    "<=": (4, ast.LtE),
    ">": (4, ast.Gt),
    ">=": (4, ast.GtE),
    "+": (5, ast.Add),
    "-": (5, ast.Sub),
    "*": (6, ast.Mult),
    "/": (6, ast.Div),
    "%": (6, ast.Mod),
    "//": (6, ast.FloorDiv),
    "%%": (7, ast.Mod),
    "%/%": (7, ast.FloorDiv),
    "^": (9, ast.Pow),
    "**": (9, ast.Pow),
}
PREFIX: Operators = {
    "!": (3, ast.Invert),
    "~": (3, ast.Invert),
    "-": (8, ast.USub),
    "+": (8, ast.UAdd),
}
_CONSTANTS = {"True": True, "TRUE": True, "False": False, "FALSE": False, "None": None}


class Reader:
    """Precedence climbing (Pratt 1973) over the tokens of one expression."""

    def __init__(
        self, tokens: list[str], infix: Operators = INFIX, prefix: Operators = PREFIX
    ) -> None:
        self._tokens, self._infix, self._prefix = tokens, infix, prefix
        self._ahead = ["", "", *reversed(tokens)]

    def tree(self) -> ast.expr:
        tree = self._expression()
        self._expect("")
        return tree

    def _skip(self, token: str) -> bool:
        if found := self._ahead[-1] == token:
            self._ahead.pop()
        return found

    def _expect(self, token: str) -> None:
        if not self._skip(token):
            raise self._unexpected(self._ahead[-1])

    def _unexpected(self, token: str) -> ModelError:
        return ModelError(
            f"{spelt(self._tokens)[:200]!r} cannot be read at {repr(token) if token else 'its end'}"
            ". A formula may hold only columns, numbers, arithmetic, comparisons joined by & or |, "
            f"and calls. Compute anything else as a column first. {BACKTICKS}"
        )

    def _expression(self, floor: float = 0) -> ast.expr:
        """Read on while operators bind more tightly than `floor`."""
        left, compared = self._operand(), False
        while (token := self._ahead[-1]) in self._infix and self._infix[token][0] > floor:
            binding, kind = self._infix[self._ahead.pop()]
            right = self._expression(binding - (kind is ast.Pow))  # a^b^c is a^(b^c)
            if not issubclass(kind, ast.cmpop):
                left = ast.BinOp(left, kind(), right)
            elif compared:
                raise self._unexpected(token)
            else:
                left, compared = ast.Compare(left, [kind()], [right]), True
        return left

    def _operand(self) -> ast.expr:
        token = self._ahead.pop()
        if token in self._prefix:
            binding, kind = self._prefix[token]
            return ast.UnaryOp(kind(), self._expression(binding))
        if token in _CONSTANTS:
            return ast.Constant(_CONSTANTS[token])
        if LITERAL.fullmatch(token):
            return ast.Constant(ast.literal_eval(token))
        if NAME.fullmatch(token):
            return self._call(token, ")") if self._skip("(") else ast.Name(token)
        if token == "{":
            return self._call("I", "}")
        if token == "[":
            return ast.List(self._items("]"))
        if token != "(":
            raise self._unexpected(token)
        first = self._expression()
        if self._skip(","):
            return ast.Tuple([first, *self._items(")")])
        self._expect(")")
        return first

    def _items(self, end: str, keywords: list[ast.keyword] | None = None) -> list[ast.expr]:
        items = []
        while not self._skip(end):
            if keywords is not None and self._ahead[-2] == "=":
                name, _ = self._ahead.pop(), self._ahead.pop()
                keywords.append(ast.keyword(name, self._expression()))
            else:
                items.append(self._expression())
            if self._ahead[-1] != end:
                self._expect(",")
        return items

    def _call(self, name: str, end: str) -> ast.Call:
        keywords: list[ast.keyword] = []
        return ast.Call(ast.Name(name), self._items(end, keywords), keywords)
