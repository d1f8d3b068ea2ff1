"""Expressions as TC text, with just the casts that make TC's typing rules arrive at the IR's types."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tc.ir import build, walk
from tc.ir.dtypes import BOOL, F32, F64, I32, I64, DType
from tc.ir.expr import COMPARISONS, Cast, Const, Expr, Load, Op, Select, Tensor, Var

_CHOICE, _OR, _AND, _COMPARISON, _UNARY, _ATOM = 0, 1, 2, 3, 10, 11
_BINARY = {
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "or": ("|", 4),
    "xor": ("^", 5),
    "and": ("&", 6),
    "shl": ("<<", 7),
    "shr": (">>", 7),
    "add": ("+", 8),
    "sub": ("-", 8),
    "mul": ("*", 9),
    "div": ("/", 9),
    "mod": ("%", 9),
}
_MIRRORED = {"<": ">", "<=": ">=", "==": "==", "!=": "!="}
_PREFIX = {"neg": "-", "not": "!", "invert": "~"}
_REPEATABLE = 24  # characters; a longer expression that is used twice gets a name
_DEEPEST = 60  # levels of nesting; a deeper expression gets a name


@dataclass(frozen=True)
class Text:
    text: str
    dtype: DType | None  # what TC takes it for; `None` for some integer type, or a float with no width of its own
    level: int = _ATOM
    depth: int = 0

    def at(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"

    def typed(self, dtype: DType) -> Text:
        return self if self.dtype is dtype else _applied(str(dtype), [self], dtype)


def _applied(name: str, operands: Sequence[Text], dtype: DType | None) -> Text:
    depth = 1 + max(operand.depth for operand in operands)
    return Text(f"{name}({', '.join(operand.text for operand in operands)})", dtype, _ATOM, depth)


def _infix(a: Text, symbol: str, b: Text, level: int, dtype: DType | None) -> Text:
    left = a.at(level + (level == _COMPARISON))
    return Text(f"{left} {symbol} {b.at(level + 1)}", dtype, level, max(a.depth + (a.level != level), b.depth + 1))


def _fits(e: Expr, dtype: DType) -> bool:
    return not e.wraps and dtype.holds(*e.bounds)


def _float(value: float, dtype: DType, hidden: Container[str]) -> Text:
    if not math.isfinite(value):
        name, quotient = ("nan", "(0.0 / 0.0)") if math.isnan(value) else ("inf", "(1.0 / 0.0)")
        digits = quotient if name in hidden else name
    else:
        digits = str(np.float32(abs(value))) if dtype is not F64 else repr(abs(value))
        if dtype is not F64 and build.const(float(digits), F32).value != abs(value):
            digits = repr(abs(value))  # the short form would round differently by way of a double
    negative = math.copysign(1, value) < 0 and not math.isnan(value)
    return Text("-" + digits, None, _UNARY) if negative else Text(digits, None)


def _literal(node: Const, hidden: Container[str]) -> Text:
    value = node.value
    if node.dtype is BOOL:
        name = str(bool(value)).lower()
        return Text(f"bool({int(value)})" if name in hidden else name, BOOL)
    if node.dtype.is_float:
        text = _float(value, node.dtype.real, hidden)
    elif value > I64.limits[1]:
        return Text(f"uint64({value - (1 << 64)})", node.dtype)
    elif value == I64.limits[0]:
        text = Text(f"({value + 1} - 1)", I64)
    else:
        text = Text(str(value), I32 if abs(value) <= I32.limits[1] else None, _UNARY if value < 0 else _ATOM)
    return text.typed(node.dtype) if node.dtype.bits < 32 else text


@dataclass
class Speller:
    """Spells the expressions of one statement."""

    names: Mapping[Tensor | Var, str]
    hidden: Container[str]  # the names of built-ins that a parameter hides
    loose: Container[Tensor]  # `int64` tensors that TC may hold in 32 bits
    fresh: Callable[[str], str] | None  # makes a name for a `where` clause, if there can be any
    clauses: list[str] = field(default_factory=list)
    texts: dict[Expr, Text] = field(default_factory=dict)

    def spell(self, roots: Sequence[Expr]) -> None:
        order = list(walk.nodes(*roots))
        readers = Counter([*roots, *(child for node in order for child in node.children)])
        for node in order:
            text = self._text(node)
            shared = readers[node] > 1 and len(text.text) > _REPEATABLE and bool(node.children)
            if self.fresh and (shared or text.depth > _DEEPEST):
                name = self.fresh("t")
                self.clauses.append(f"{name} = {text.text}")
                text = Text(name, text.dtype)
            self.texts[node] = text
            for child in node.children:  # the prefixes of a long sum would take quadratic space
                readers[child] -= 1
                if not readers[child] and len(self.texts[child].text) > 100 * _REPEATABLE:
                    del self.texts[child]

    def exact(self, node: Expr) -> Text:
        return self.texts[node].typed(node.dtype)

    def address(self, node: Expr) -> Text:
        """The text of a subscript or bound, where sums of indices and scalars never overflow and so need no casts."""
        form = build.linear(node)
        widened: dict[Expr, Var] = {t: t.value for t in form.terms if isinstance(t, Cast) and isinstance(t.value, Var)}
        plain = all(isinstance(t, Var) or (t in widened and widened[t].dtype.is_signed) for t in form.terms)
        if not (widened and plain):
            return self.texts[node]
        texts: dict[Expr, Text] = {}
        for part in walk.nodes(node):
            if isinstance(part, Op):
                symbol, level = _BINARY[part.name]
                texts[part] = _infix(texts[part.args[0]], symbol, texts[part.args[1]], level, None)
            else:
                texts[part] = self.texts[widened.get(part, part)]
        return texts[node]

    def access(self, name: str, subscripts: Sequence[Expr]) -> Text:
        return _applied(name, [self.address(s) for s in subscripts], None) if subscripts else Text(name, None)

    def _text(self, node: Expr) -> Text:
        match node:
            case Const():
                return _literal(node, self.hidden)
            case Var():
                index = node.dtype is I64 and node.within is not None
                return Text(self.names[node], (I32 if _fits(node, I32) else None) if index else node.dtype)
            case Load(tensor, subscripts):
                dtype = None if tensor in self.loose else tensor.dtype
                return replace(self.access(self.names[tensor], subscripts), dtype=dtype)
            case Cast():
                return self._cast(node)
            case Select():
                return self._select(node)
            case Op():
                return self._operator(node)
        raise AssertionError(f"TC has no spelling for a {type(node).__name__}")

    def _cast(self, node: Cast) -> Text:
        value, text = node.value, self.texts[node.value]
        if text.dtype is I32 and node.dtype in (I32, I64) and not value.wraps:
            return text
        if value.wraps and not walk.loads(value):  # TC would take it for a size expression, which does not wrap
            text = _applied(str(value.dtype), [text], value.dtype)
        elif value.dtype.is_float:
            text = self.exact(value)
        return _applied(str(node.dtype), [text], node.dtype)

    def _operands(self, operands: Sequence[Expr], narrow: bool) -> tuple[list[Text], DType]:
        """Texts that TC brings to the operands' type, or if `narrow` allows it leaves in `int32`; and which."""
        dtype, texts = operands[0].dtype, [self.texts[operand] for operand in operands]
        if dtype is I64 and narrow and all(text.dtype is I32 for text in texts):
            return texts, I32
        if all(text.dtype is not dtype for text in texts):
            first = next((n for n, operand in enumerate(operands) if not isinstance(operand, Const)), 0)
            texts[first] = texts[first].typed(dtype)
        for n, operand in enumerate(operands):
            if not (dtype is I64 or (isinstance(operand, Const) and (dtype.is_float or _fits(operand, I32)))):
                texts[n] = texts[n].typed(dtype)
        return texts, dtype

    def _select(self, node: Select) -> Text:
        condition = self.texts[node.condition]
        if node.otherwise is build.FALSE:
            return _infix(condition, "&&", self.texts[node.then], _AND, BOOL)
        if node.then is build.TRUE:
            return _infix(condition, "||", self.texts[node.otherwise], _OR, BOOL)
        (a, b), dtype = self._operands([node.then, node.otherwise], narrow=True)
        depth = 1 + max(condition.depth, a.depth, b.depth)
        return Text(f"{condition.at(_OR)} ? {a.at(_OR)} : {b.text}", dtype, _CHOICE, depth)

    def _operator(self, node: Op) -> Text:
        name = node.name
        if name == "uniform":  # its operands are computed as subscripts are
            return _applied(name, [self.address(arg) for arg in node.args], F32)
        if name in ("shl", "shr"):
            symbol, level = _BINARY[name]
            return _infix(self.exact(node.args[0]), symbol, self.texts[node.args[1]], level, node.dtype)
        texts, dtype = self._operands(node.args, narrow=name != "popcount" and _fits(node, I32))
        if name in ("real", "imag", "complex"):
            return _applied(name, texts, node.dtype)
        dtype = BOOL if node.dtype is BOOL else I32 if name == "popcount" else dtype
        if name in _PREFIX:
            return Text(_PREFIX[name] + texts[0].at(_ATOM), dtype, _UNARY, texts[0].depth + 1)
        if name not in _BINARY:
            return _applied(name, texts, dtype)
        symbol, level = _BINARY[name]
        if name in COMPARISONS and isinstance(node.args[0], Const):
            return _infix(texts[1], _MIRRORED[symbol], texts[0], level, dtype)
        return _infix(texts[0], symbol, texts[1], level, dtype)


def is_function(node: Expr) -> bool:
    """Whether the node is spelled by a built-in's name."""
    return isinstance(node, Op) and node.name not in _BINARY and node.name not in _PREFIX
