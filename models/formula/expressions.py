"""One factor of a formula, such as `log(x + 1)`: checked against a list, then interpreted.

Nothing here calls `eval`. Formulaic supplies the transforms and their state.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.transforms import TRANSFORMS

from triptych import limits
from triptych.errors import DataError, ModelError, TriptychError, choices
from triptych.models.data import dates, tables
from triptych.models.formula import calendar, splines
from triptych.models.formula.arithmetic import Reader
from triptych.models.formula.tokens import spelt
from triptych.models.numerics.arrays import Array

_ELEMENTWISE = "log log2 log10 log1p exp expm1 sqrt square power abs sin cos tan tanh floor ceil"
_NUMPY = {name: getattr(np, name) for name in f"{_ELEMENTWISE} minimum maximum clip where".split()}
_STATEFUL = {
    **{name: TRANSFORMS[name] for name in ("scale", "center", "standardize", "poly")},
    **{name: partial(TRANSFORMS[name], extrapolation="extend") for name in ("bs", "cr", "cc")},
}
_CONTRASTS = {
    **{name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    **{
        f"contr.{name}": getattr(TRANSFORMS["contr"], name)
        for name in ("treatment", "sum", "helmert", "diff", "poly")
    },
}
_CALENDAR = ("weekday", "month")
_FUNCTIONS = (
    "I",
    "C",
    "offset",
    "s",
    "ar1",
    "fourier",
    *_CALENDAR,
    *_STATEFUL,
    *_NUMPY,
    *_CONTRASTS,
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ELSEWHERE = {
    **dict.fromkeys(("factor", "as.factor", "ordered"), "A factor is C(x)."),
    "relevel": "Set the reference level with C(x, Treatment('level')).",
    "ns": "A natural spline is cr(x, df=...).",
    "ifelse": "That is where(condition, a, b).",
    "cluster": "Clustered errors are the argument cluster='column'.",
    "strata": "Let the shape differ too, as in 'time ~ x + g; alpha ~ g'.",
    "frailty": "A frailty is a group term, (1 | g).",
}
_ANALYTIC = {"I", *_ELEMENTWISE.split()} - {"abs", "floor", "ceil"}


@dataclass(frozen=True)
class Factor:
    """The value of an expression that is categorical."""

    values: pd.Series
    contrasts: Any = None
    levels: list[tables.Level] | None = None


@dataclass(frozen=True)
class Expression:
    label: str
    tree: ast.expr = field(compare=False)
    columns: Mapping[str, bool] = field(compare=False)
    """The columns that it reads, and whether each is named directly inside `C`."""

    @property
    def function(self) -> str | None:
        return _called(self.tree)

    @property
    def is_column(self) -> bool:
        return isinstance(self.tree, ast.Name)

    @property
    def learns(self) -> bool:
        return any(_called(node) in (*_STATEFUL, "s") for node in ast.walk(self.tree))

    @property
    def jumps(self) -> bool:
        """Whether it can be a step function of its columns."""
        steps = ast.Compare | ast.FloorDiv | ast.Mod
        if self.function == "s":  # whose `by` is a factor of its own
            return any(own.jumps for own in self.inputs)
        return any(
            isinstance(n, steps) or _called(n) in ("floor", "ceil", "C", *_CALENDAR)
            for n in ast.walk(self.tree)
        )

    @property
    def inputs(self) -> list[Expression]:
        """Of a call: its arguments that have no keyword."""
        assert isinstance(self.tree, ast.Call)
        return [_part(node) for node in self.tree.args]

    @property
    def centred(self) -> Expression:
        name = (
            ast.Name(f"`{self.tree.id}`")
            if isinstance(self.tree, ast.Name) and not self.tree.id.isidentifier()
            else self.tree
        )
        return _part(ast.Call(ast.Name("center"), [name], []))

    @property
    def series(self) -> list[Expression]:
        """Of `ar1`: its time, and then what tells its series apart, if anything does."""
        match node := self.inputs[0].tree:
            case ast.BinOp(op=ast.BitOr()):
                return [_part(node.left), _part(node.right)]
        return [_part(node)]

    def keyword(self, name: str) -> Expression | None:
        assert isinstance(self.tree, ast.Call)
        return next((_part(own.value) for own in self.tree.keywords if own.arg == name), None)

    @property
    def straight(self) -> list[Expression]:
        """Of a smooth: the inputs in which it has a straight part, as a cyclic one has not."""
        return [] if self.keyword("period") else self.inputs

    def slope(self, x: Array) -> Array | None:
        """The derivative in its one column, if it is smooth and strictly monotone over `x`.

        By the complex step, f′(x) = Im f(x + ih) / h, which subtracts nothing and so is exact.
        """
        calls = {_called(node) for node in ast.walk(self.tree)} - {None}
        logic = ast.BitAnd | ast.BitOr | ast.Invert
        rough = self.jumps or any(isinstance(node, logic) for node in ast.walk(self.tree))
        if rough or len(self.columns) > 1 or not calls <= _ANALYTIC:
            return None
        [name], h = self.columns, 1e-30
        value, again = (self.evaluate(pd.DataFrame({name: x + 1j * s}), {}) for s in (h, 2 * h))
        slope = np.asarray(value.imag / h)
        smooth = np.allclose(slope, again.imag / (2 * h), atol=0)  # sqrt at 0 is not
        steps = np.diff(value.real[np.argsort(x)])
        monotone = any((s * slope > 0).all() and (s * steps >= 0).all() for s in (1, -1))
        return slope if smooth and monotone else None

    def evaluate(self, frame: pd.DataFrame, states: dict[str, Any]) -> Any:
        """A `Factor`, an array or a basis. Transforms fill `states`, or replay what it holds."""
        try:
            value = _evaluate(self.tree, frame, states)
        except TriptychError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise DataError(f"{self.label} cannot be computed: {error}") from error
        if dates.is_date(value):
            return dates.days(value)
        return Factor(value) if isinstance(value, pd.Series) else value


def _part(node: ast.expr) -> Expression:
    if isinstance(node, ast.Name):
        return column_expression(node.id.strip("`"))
    return Expression(ast.unparse(node), node, _columns(node))


def column_expression(name: str, label: str | None = None) -> Expression:
    return Expression(label or name, ast.Name(name), {name: False})


def read_expression(tokens: list[str]) -> Expression:
    """Read arithmetic or a call, such as ``bs(`my x`, df=4)``, refusing unlisted functions."""
    try:
        tree = Reader(tokens).tree()
        label, columns = ast.unparse(tree), _columns(tree)
    except (SyntaxError, RecursionError, ValueError) as error:
        raise ModelError(f"{spelt(tokens)[:200]!r} cannot be read. Simplify it.") from error
    if not columns:
        raise ModelError(f"The formula term {label!r} names no column.")
    return Expression(label, tree, columns)


def _called(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id.removeprefix("np.")
    return None


def _check(call: ast.Call) -> None:
    name = ast.unparse(call.func)
    if _called(call) not in _FUNCTIONS:
        remedy = _ELSEWHERE.get(name, "Compute the column first, or use center(x) or scale(x).")
        raise ModelError(f"A formula cannot call {name!r}. {remedy} {choices(name, _FUNCTIONS)}")
    if not call.args and _called(call) not in _CONTRASTS:
        raise ModelError(f"{name}() needs a column as its first argument.")
    if name == "ar1" and (len(call.args) > 1 or call.keywords):
        raise ModelError("A series is ar1(time), or ar1(time | g) for one in each level of g.")
    words = {word.arg for word in call.keywords}
    if name == "s" and (len(call.args) + ("period" in words) > 2 or words - {"k", "by", "period"}):
        raise ModelError(
            f"{ast.unparse(call)} is not a smooth. Write s(x) or s(x, z), with k= for the size of "
            "its basis, by= for a curve for each level, or, for one column, period= for a cycle."
        )
    if any(str(word.arg).startswith(("_", "out")) for word in call.keywords):
        raise ModelError(f"{name}() was given an argument that it does not take.")


def _columns(node: ast.AST, inside_c: bool = False) -> dict[str, bool]:
    """The columns that a tree reads, once its calls are checked."""
    if isinstance(node, ast.Name):
        return {} if node.id == "np.pi" else {node.id.strip("`"): inside_c}
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        _check(node)
        children = [*node.args, *(word.value for word in node.keywords)]
    for name in {*map(_called, children)} & {"s", "ar1"}:
        raise ModelError(f"{name}(...) is a term of its own, and cannot be inside another call.")
    columns: dict[str, bool] = {}
    is_c = _called(node) == "C"
    for place, child in enumerate(children):
        if not (is_c and place and isinstance(child, ast.Name) and child.id in _CONTRASTS):
            for name, forced in _columns(child, is_c and not place).items():
                columns[name] = columns.get(name, False) or forced
    return columns


def _numbers(value: Any) -> Any:
    if dates.is_date(value):
        return dates.days(value)
    if isinstance(value, pd.Series):
        return tables.read_numbers(value).to_numpy()
    return value if np.iscomplexobj(value) else np.asarray(value, dtype=float)


def _comparable(*pair: Any) -> tuple[Any, ...]:
    """Beside a column of dates, text is a date."""
    if not any(map(dates.is_date, pair)):
        return pair
    return tuple(_numbers(dates.read(pd.Series([x])) if isinstance(x, str) else x) for x in pair)


def _evaluate(node: ast.expr, frame: pd.DataFrame, states: dict[str, Any]) -> Any:
    def inner(child: ast.expr) -> Any:
        return _evaluate(child, frame, states)

    match node:
        case ast.Constant(value=value):
            return value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [inner(item) for item in items]
        case ast.Name(id=name) if name.strip("`") in frame:
            values = frame[name.strip("`")]
            if tables.is_factor(values) or dates.is_date(values):
                return values
            return (
                values.to_numpy(bool) if values.dtype.kind == "b" else _numbers(values.to_numpy())
            )
        case ast.Name(id=name):
            return np.pi if name == "np.pi" else _CONTRASTS[name]()
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](_numbers(inner(node.operand)))
        case ast.BinOp():
            return _OPERATORS[type(node.op)](
                _numbers(inner(node.left)), _numbers(inner(node.right))
            )
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() as op]):
            pair = _comparable(inner(node.left), inner(node.comparators[0]))
            if {type(side) for side in pair} == {str, np.ndarray}:
                raise DataError(f"{ast.unparse(node)} compares numbers with text. Drop the quotes.")
            equal = np.asarray(pair[0] == pair[1])
            return equal if isinstance(op, ast.Eq) else ~equal
        case ast.Compare(ops=[op], comparators=[right]):
            return _OPERATORS[type(op)](*map(_numbers, _comparable(inner(node.left), inner(right))))
    assert isinstance(node, ast.Call)
    arguments = [inner(argument) for argument in node.args]
    options = {str(word.arg): inner(word.value) for word in node.keywords if word.arg != "by"}
    return _call(node, arguments, options, frame.index, states)


def _call(
    node: ast.Call,
    arguments: list[Any],
    options: dict[str, Any],
    index: pd.Index,
    states: dict[str, Any],
) -> Any:
    name = str(_called(node))
    if name in ("I", "offset"):
        [value] = arguments
        return value
    if name == "C":
        values = pd.Series(arguments[0], index, name=ast.unparse(node.args[0]).strip("`"))
        return Factor(tables.as_factor(values), *arguments[1:], **options)
    if name in _CALENDAR:
        return calendar.calendar_factor(name, ast.unparse(node), *arguments, **options)
    if name == "fourier":
        state = states.setdefault(ast.unparse(node), {})
        return calendar.fourier(state, _numbers(arguments[0]), *arguments[1:], **options)
    if name == "s":
        label, columns = ast.unparse(node), [*map(_numbers, arguments)]
        return splines.basis(columns, states.setdefault(label, {}), label, **options)
    if name in _CONTRASTS:
        return _CONTRASTS[name](*arguments, **options)
    if name in _NUMPY:
        function = _NUMPY[name]
        if len(arguments) != getattr(function, "nin", 3) or options:
            raise ModelError(f"{ast.unparse(node)} has the wrong arguments for NumPy's {name}.")
        return function(*map(_numbers, arguments))
    if name not in ("scale", "center", "standardize"):
        for size in (*arguments[1:2], *arguments[3:4], options.get("df"), options.get("degree")):
            limits.at_most(size or 0, limits.BASIS_FUNCTIONS, f"Columns of {name}", "Use fewer.")
    x, state = _numbers(arguments[0]), states.setdefault(ast.unparse(node), {})
    if name in ("bs", "cr", "cc"):
        return _spline(name, x, state, *arguments[1:], **options)
    return _STATEFUL[name](x, *arguments[1:], **options, _state=state)


def _spline(
    name: str,
    x: Array,
    state: dict[str, Any],
    df: int | None = None,
    knots: Any = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    if knots is not None:
        knots = np.sort(np.ravel(knots).astype(float))
        limits.at_most(len(knots), limits.BASIS_FUNCTIONS, f"Knots of {name}", "Use fewer.")
    first = not state
    basis = _STATEFUL[name](x, df, knots, *arguments, **options, _state=state)
    if first and (np.diff(state["knots"]) < 0).any():
        raise ValueError("a knot lies outside the data. Move it, or set lower_bound or upper_bound")
    if name == "bs":
        return basis
    # Unconstrained, these columns sum to one, so they are coded as a factor's indicators are.
    spans = state.setdefault("spans_intercept", state["constraints"] is None)
    return FactorValues(basis, spans_intercept=spans, drop_field=1)
