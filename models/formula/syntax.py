"""A formula taken apart into outcome, terms, offsets and group terms.

Factors are swapped for placeholders here, so that formulaic sees only the algebra of terms.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, cast

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser

from triptych import limits
from triptych.errors import ModelError
from triptych.models.formula.expressions import Expression, column_expression, read_expression
from triptych.models.formula.habits import refuse_habits
from triptych.models.formula.tokens import BACKTICKS, NAME, TOKEN, closing, outside_brackets, spelt

type Factors = tuple[Expression, ...]
"""What a formula calls a term: the factors of an interaction, and none for the intercept."""


def term_label(term: Factors) -> str:
    return ":".join(factor.label for factor in term) or "Intercept"


@dataclass(frozen=True)
class GroupTerm:
    """`(terms | by)`: effects that vary by the combinations of `by`'s levels."""

    terms: tuple[Factors, ...]
    by: Factors
    correlated: bool


@dataclass(frozen=True)
class RightSide:
    """What makes up one linear predictor."""

    terms: tuple[Factors, ...]
    offsets: tuple[Expression, ...]
    groups: tuple[GroupTerm, ...]
    named: tuple[str, ...]
    """Every column that is written there, even if only to remove it."""
    implied: tuple[Factors, ...] = ()
    """The terms that are there only as the straight parts of smooths."""

    @property
    def products(self) -> list[Factors]:
        """Each set of factors that act together on η."""
        effects = [(*term, *group.by) for group in self.groups for term in group.terms]
        return [*self.terms, *((offset,) for offset in self.offsets), *effects]


@dataclass(frozen=True)
class Formula:
    outcome: Expression
    mean: RightSide
    others: dict[str, RightSide]
    """By the name of the family's parameter."""

    @property
    def sides(self) -> list[RightSide]:
        return [self.mean, *self.others.values()]

    @property
    def named(self) -> list[str]:
        return list(dict.fromkeys(name for side in self.sides for name in side.named))

    @cached_property
    def predictors(self) -> dict[str, bool]:
        """The columns of the right-hand sides, and whether each may hold anything as a factor."""
        columns: dict[str, bool] = {}
        for factor in (f for side in self.sides for term in side.products for f in term):
            for name, forced in factor.columns.items():
                columns[name] = columns.get(name, False) or forced
        return columns | dict.fromkeys((x for x in self.groupings if x not in self.times), True)

    @cached_property
    def times(self) -> set[str]:
        """The columns along which series run."""
        series = (g.by[0] for side in self.sides for g in side.groups if g.by[0].function == "ar1")
        return {name for own in series for name in own.series[0].columns}

    @cached_property
    def measured(self) -> set[str]:
        """The columns that some term reads other than as a factor."""
        factors = [f for side in self.sides for term in (*side.terms, side.offsets) for f in term]
        factors += [f for side in self.sides for g in side.groups for term in g.terms for f in term]
        return self.times | {
            name
            for f in (self.outcome, *factors)
            for name, forced in f.columns.items()
            if not forced
        }

    @cached_property
    def labels(self) -> set[str]:
        """The columns that only say which group a row is in, and are in no term besides."""
        factors = [f for side in self.sides for term in (*side.terms, side.offsets) for f in term]
        factors += [f for side in self.sides for g in side.groups for term in g.terms for f in term]
        return set(self.groupings) - {name for factor in factors for name in factor.columns}

    @property
    def groupings(self) -> list[str]:
        """The columns that say which group a row is in."""
        groups = (group for side in self.sides for group in side.groups)
        return [name for group in groups for factor in group.by for name in factor.columns]


def has_dot(text: str) -> bool:
    return "." in TOKEN.findall(text)


def expand_dot(text: str, columns: Sequence[str]) -> str:
    """The formula with `.` written out as the sum of `columns`."""
    limits.at_most(len(columns), limits.COLUMNS, "Columns in '.'", "Name the ones to use.")
    others = f"({' + '.join(f'`{name}`' for name in columns) or 1})"
    return TOKEN.sub(lambda token: others if token[0] == "." else token[0], text)


@lru_cache(maxsize=256)
def parse(text: str, reserved: frozenset[str]) -> Formula:
    """Read a formula. Columns named like one of `reserved` keep backticks in their labels."""
    limits.at_most(len(text), limits.FORMULA_CHARACTERS, "Characters in the formula", "Use '.'.")
    (left, right), *rest = map(sides, _parts(text))
    refuse_habits(left, right)
    outcome, others = read_expression(left), {}
    if outcome.function in ("s", "ar1"):
        raise ModelError(f"{outcome.label} belongs on the right of the tilde.")
    if isinstance(outcome.tree, ast.Name):
        outcome = _column(outcome.tree.id, frozenset())
    for name, tokens in ((spelt(name), tokens) for name, tokens in rest):
        if name in others:
            raise ModelError(f"{name!r} has two formulas. Join their terms with +.")
        others[name] = parse_right(tokens, reserved)
    return Formula(outcome, parse_right(right, reserved), others)


def _parts(text: str) -> list[str]:
    """A formula for each parameter. Each ends at a semicolon, or before a line `name ~ ...`."""
    found = list(TOKEN.finditer(text))
    tokens, cuts = [token[0] for token in found], [0]
    for place in outside_brackets(tokens, ";", "~"):
        if tokens[place] == ";":
            cuts += found[place].span()
        elif place > 1 and "\n" in text[found[place - 2].end() : found[place - 1].start()]:
            cuts += [found[place - 1].start()] * 2 * ("~" in tokens[: place - 1])
    parts = [text[start:end] for start, end in zip(cuts[::2], [*cuts[1::2], None], strict=True)]
    return [part for part in parts if part.strip()] or [text]


def sides(text: str) -> tuple[list[str], list[str]]:
    """The tokens before and after the tilde."""
    tokens = TOKEN.findall(text)
    tildes = list(outside_brackets(tokens, "~"))
    if len(tildes) != 1 or tildes == [0]:
        raise ModelError(
            f"A formula is 'outcome ~ predictors', with one tilde; got {text!r}. A formula for "
            "another parameter follows a semicolon: 'y ~ x; sigma ~ z'."
        )
    return tokens[: tildes[0]], tokens[tildes[0] + 1 :]


def parse_right(tokens: list[str], reserved: frozenset[str]) -> RightSide:
    """Read what follows a tilde."""
    side = Side(tokens, reserved)
    terms, offsets, groups = [], [], []
    for term in side.terms():
        extra = [f for f in term if f.label in side.groups or f.function in ("offset", "ar1")]
        if len(term) > 1 and (smooth := next((f for f in term if f.function == "s"), None)):
            raise ModelError(f"{smooth.label} cannot be part of an interaction. Use s(x, by=g).")
        if extra and len(term) > 1:
            raise ModelError(f"{extra[0].label} cannot be part of an interaction.")
        if not extra:
            terms.append(term)
        elif term[0].function == "ar1":
            groups.append(GroupTerm(((),), term, False))
        elif term[0].function == "offset":
            offsets.append(term[0])
        else:
            groups += side.groups[term[0].label]
    terms, implied = _with_straight_parts(terms, reserved)
    side_named, groups = tuple(side.named), list(dict.fromkeys(groups))
    return RightSide(tuple(terms), tuple(offsets), tuple(groups), side_named, tuple(implied))


def is_smooth(term: Factors) -> bool:
    return bool(term) and term[0].function == "s"


def _with_straight_parts(
    written: list[Factors], reserved: frozenset[str]
) -> tuple[list[Factors], list[Factors]]:
    """s(x, by=g) is x * g, and then its basis times g. Also the terms in x so added."""
    terms, implied = [term for term in written if not is_smooth(term)], []
    known, smooths = {frozenset(term) for term in terms}, []
    for [smooth] in filter(is_smooth, written):
        by, *lines = (
            _column(own.label, reserved) if own and own.is_column else own
            for own in (smooth.keyword("by"), *smooth.straight)
        )
        # Centred, so that the intercept is the curve's level, unless a term has it as it is.
        lines = [
            x
            if x is None or any(x in term for term in written if not is_smooth(term))
            else x.centred
            for x in lines
        ]
        smooths.append((smooth, by) if by else (smooth,))
        for term in [(by,), *((x,) for x in lines), *((x, by) for x in lines)]:
            if None not in term and frozenset(own := cast(Factors, term)) not in known:
                known.add(frozenset(own))
                terms.append(own)
                implied += [own] * (term != (by,))
    return sorted(terms, key=len) + smooths if smooths else written, implied


def _column(token: str, reserved: frozenset[str]) -> Expression:
    name = token.strip("`")
    return column_expression(name, f"`{name}`" if name in reserved or name.isdigit() else name)


class Side:
    """A sum of terms, with each factor and each group term behind a placeholder."""

    def __init__(self, tokens: list[str], reserved: frozenset[str] = frozenset()) -> None:
        self._tokens, self._reserved = tokens, reserved
        self.named: dict[str, bool] = {}
        self._factors: dict[Expression, str] = {}
        self.groups: dict[str, list[GroupTerm]] = {}
        self._algebra: list[str] = []
        place = 0
        while place < len(tokens):
            place = self._take(tokens, place) + 1
        self._check(self._algebra)

    def _take(self, tokens: list[str], place: int) -> int:
        """Read the item that starts at `place`, and return where it ends."""
        token, end = tokens[place], place
        is_call = token[0] != "`" and NAME.fullmatch(token) and tokens[end + 1 : end + 2] == ["("]
        if is_call or token == "{":
            end = closing(tokens, place + bool(is_call))
            self._add(self._call(tokens[place : end + 1]))
        elif NAME.fullmatch(token):
            self._add(_column(token, self._reserved))
        elif token == "(" and self._group(tokens[place + 1 : closing(tokens, place)]):
            end = closing(tokens, place)
        elif token in ("|", "||"):
            raise ModelError("A group term goes in brackets, as in y ~ x + (1 | group).")
        elif token.isdigit() or token in ("**", *"+-*/:^()"):
            self._algebra.append(token)
        else:
            raise ModelError(f"The formula cannot hold {token!r}. {BACKTICKS}")
        return end

    def _call(self, tokens: list[str]) -> Expression:
        return read_expression(tokens)

    def _check(self, algebra: list[str]) -> None:
        """R lets a 0 or 1 speak for the whole formula wherever it stands, and others do not."""
        depth = 0
        for before, token, after in zip(["", *algebra], algebra, [*algebra[1:], ""], strict=False):
            depth += (token == "(") - (token == ")")
            harmless = before in ("^", "**") or (before, token, after) == ("(", "1", ")")
            bound = depth or {before, after} & {":", "*", "/"}
            if token in ("0", "1") and bound and not harmless:
                raise ModelError(
                    f"A 0 or 1 within brackets or a product is ambiguous: {spelt(self._tokens)!r}. "
                    "Keep or remove the intercept on its own. Arithmetic goes inside I(...)."
                )

    def _add(self, factor: Expression) -> None:
        self._algebra.append(self._factors.setdefault(factor, f"f{len(self._factors)}"))
        if factor.label not in self.groups:
            self.named |= factor.columns

    def _group(self, inside: list[str]) -> bool:
        bars = list(outside_brackets(inside, "|", "||"))
        if not bars:
            return False
        label = f"({spelt(inside)})"
        effects = type(self)(inside[: bars[0]], self._reserved)
        by = type(self)(inside[bars[0] + 1 :])
        terms, units = tuple(effects.terms()), [term for term in by.terms() if term]
        offset = any(factor.function in ("offset", "s", "ar1") for term in terms for factor in term)
        if effects.groups or by.groups or offset or not terms or not units:
            raise ModelError(f"{label} is not a group term such as (1 | g) or (1 + x | a/b).")
        self.groups[label] = [GroupTerm(terms, unit, inside[bars[0]] == "|") for unit in units]
        self.named |= effects.named | by.named
        self._add(column_expression(label))
        return True

    def terms(self) -> list[Factors]:
        algebra = " ".join(self._algebra)
        factors = {placeholder: factor for factor, placeholder in self._factors.items()}
        limits.at_most(len(factors), limits.COLUMNS, "Terms in the formula", "Use fewer.")
        try:
            if re.fullmatch(r"\(? *f\d+( *\+ *f\d+)* *\)?", algebra):  # long sums parse slowly
                return [(), *((factor,) for factor in factors.values())]
            count = _most_terms(DefaultFormulaParser().get_ast(algebra or "+"))
            limits.at_most(count, limits.COLUMNS, "Terms in the formula", "Use fewer interactions.")
            terms = [
                [str(factor) for factor in term.factors] for term in formulaic.Formula(algebra)
            ]
            return [tuple(factors[name] for name in term if name != "1") for term in terms]
        except (FormulaicError, KeyError, TypeError, StopIteration) as error:
            raise ModelError(
                f"{spelt(self._tokens)[:200]!r} is not a sum of terms. Arithmetic goes inside "
                f"I(...). {BACKTICKS}"
            ) from error


def _most_terms(tree: Any) -> float:
    """A bound on the terms that formulaic would expand, found without expanding them."""
    nodes = [tree]
    for node in nodes:
        nodes += getattr(node, "args", ())
    bound: dict[int, float] = {}
    for node in reversed(nodes):
        sizes = [bound[id(argument)] for argument in getattr(node, "args", ())]
        symbol = node.operator.symbol if len(sizes) == 2 else None
        size = sum(sizes) or 1.0
        if symbol in (":", "*"):
            size = sizes[0] * sizes[1] + size * (symbol == "*")
        elif symbol in ("**", "^"):
            power = int(node.args[1].token) if str(node.args[1]).isdigit() else 1
            size = max(sizes[0], 2) ** min(power, 20) / min(max(power, 1), 4) ** 2
        bound[id(node)] = min(size, 1e12)
    return bound[id(tree)]
