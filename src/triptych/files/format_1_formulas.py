"""Formulas saved in format 1, restated so that they give the same numbers today.

Some differences need nothing here. A spline replays its stored knots, in whatever order they
stand, and names that a formula removes are checked only against the table of a first fit.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from triptych.errors import ModelError
from triptych.models.formula import arithmetic
from triptych.models.formula.design import Coding, Encoder
from triptych.models.formula.expressions import Expression, read_expression
from triptych.models.formula.syntax import Factors, GroupTerm, Side, expand_dot, has_dot, sides
from triptych.models.formula.tokens import TOKEN, spelt
from triptych.models.protocol.layout import variable_name

# Format 1 had Python's precedence: & and | between comparisons and sums, and ~ as a sign.
_INFIX = {**arithmetic.INFIX, "|": (4.3, ast.BitOr), "&": (4.6, ast.BitAnd)}
_PREFIX = {**arithmetic.PREFIX, "~": (8, ast.Invert)}


class _Bracket(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        node = self.generic_visit(node)
        logic = isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)
        return ast.Name(f"({ast.unparse(node)})") if logic else node


def _text(tree: ast.expr) -> str:
    """Text that gives this tree under either precedence."""
    if isinstance(tree, ast.Name):
        return tree.id if re.fullmatch(r"[^\W\d]\w*", tree.id) else f"`{tree.id}`"
    return ast.unparse(_Bracket().visit(deepcopy(tree)))


class _OldSide(Side):
    def _call(self, tokens: list[str]) -> Expression:
        tree = arithmetic.Reader(tokens, _INFIX, _PREFIX).tree()
        return read_expression(TOKEN.findall(_text(tree)))

    def _check(self, algebra: list[str]) -> None:
        """A 0 or a 1 could stand anywhere, and held only there."""


def _sum(terms: Sequence[Factors], spell: Callable[[Expression], str]) -> str:
    parts = [":".join(map(spell, term)) for term in terms if term]
    return " + ".join(parts if () in terms else ["0", *parts]) or "1"


def _written(side: Side, numbers: Mapping[Expression, str]) -> str:
    """The side term by term, with `numbers` in place of those factors."""

    def spell(factor: Expression) -> str:
        groups = [
            f"({_sum(group.terms, spell)} {'|' if group.correlated else '||'} "
            f"{':'.join(_text(by.tree) for by in group.by)})"
            for group in side.groups.get(factor.label, ())
        ]
        return " + ".join(groups) or numbers.get(factor) or _text(factor.tree)

    return _sum(side.terms(), spell)


def _groups(side: Side) -> list[GroupTerm]:
    return [g for term in side.terms() for f in term for g in side.groups.get(f.label, ())]


def _times_one(flag: Expression) -> Expression:
    inner = flag.tree.args[0] if isinstance(flag.tree, ast.Call) else flag.tree
    tree = ast.Call(ast.Name("I"), [ast.BinOp(ast.Constant(1), ast.Mult(), inner)], [])
    return replace(flag, tree=tree)


def _numeric_flags(terms: Sequence[Factors], encoder: Encoder) -> Iterator[Expression]:
    """The flags that would give other columns as factors than they gave as numbers."""
    suspects = {f for term in terms for f in term if len(term) > 1 or () not in terms}
    flags = {f for f in suspects if getattr(encoder.value(f), "dtype", None) == np.dtype(bool)}

    def names(numbers: set[Expression]) -> tuple[str, ...]:
        changed = [tuple(_times_one(f) if f in numbers else f for f in term) for term in terms]
        return encoder.design(changed).names

    return (flag for flag in flags if names(flags - {flag}) != names(flags))


def restate(stored: dict[str, Any], table: pd.DataFrame) -> dict[str, str]:
    """Restate one model's description and table in place. Returns new names of its variables."""
    if stored["model"] != "Regression":
        return {}
    arguments, state = stored["arguments"], stored["state"]
    for constants in state["coding"]["transforms"].values():
        if "cyclic" in constants:  # cr and cc kept every column, beside an intercept too
            constants["spans_intercept"] = False

    left, right = sides(arguments["formula"])
    [outcome] = _OldSide(left).terms()[-1]  # the left was a sum of terms, so a - b was a
    bare = _OldSide(TOKEN.findall(expand_dot(spelt(right), [])))
    taken = {*outcome.columns, *(arguments[role] for role in ("trials", "event", "weights"))}
    taken |= {c for term in bare.terms() for f in term if f.function == "offset" for c in f.columns}
    taken |= {c for group in _groups(bare) for by in group.by for c in by.columns}
    others = [name for name in table if name.strip() not in taken and has_dot(spelt(right))]
    tokens = TOKEN.findall(expand_dot(spelt(right), others))
    side = _OldSide(tokens)

    # A flag was a number. A column that nothing else reads as levels can become one, and so keep
    # its coefficients' names. Any other flag is multiplied by one.
    encoder = Encoder(table.head(2), Coding.from_json(state["coding"]), learning=False)
    fixed = [term for term in side.terms() if not any(f.label in side.groups for f in term)]
    ordinal = [()] if arguments["family"] == "ordinal" and () not in fixed else []
    sums = [ordinal + fixed, *(group.terms for group in _groups(side))]
    flags = {flag for terms in sums for flag in _numeric_flags(terms, encoder)}
    levels = {c for terms in sums for t in terms for f in t for c in f.columns if f.columns[c]}
    cast = {f for f in flags if f.is_column and not f.columns.keys() & (levels | taken)}
    for name in (name for flag in cast for name in flag.columns):
        table[name] = table[name].astype(float)
    numbers = {flag: _text(_times_one(flag).tree) for flag in flags - cast}

    same = False
    with suppress(ModelError):
        same = _written(Side(tokens), {}) == _written(side, numbers)
    padded = any(name != name.strip() for name in others)  # `- x` did not remove " x "
    text = spelt(right) if same and not padded else _written(side, numbers)
    if text != spelt(right) or spelt(left) != _text(outcome.tree):
        arguments["formula"] = f"{_text(outcome.tree)} ~ {text}"

    def rename(name: str) -> str:
        for flag in numbers:
            whole = rf"(^|^sd\(|^cor\(|[:\[]|, ){re.escape(flag.label)}(?=$|[:\[,]| \|)"
            new = ast.unparse(_times_one(flag).tree)
            name = re.sub(whole, r"\1" + new.replace("\\", r"\\"), name)
        return name

    old = stored["parameters"]
    stored["parameters"] = [rename(name) for name in old]
    for holder in (arguments, state):
        holder["priors"] = {rename(name): prior for name, prior in holder["priors"].items()}
        for prior in (p for p in holder["priors"].values() if isinstance(p, dict)):
            prior["centre"] = {rename(name): x for name, x in dict(prior["centre"]).items()}
    return {
        variable_name(name): variable_name(rename(name)) for name in old if rename(name) != name
    }
