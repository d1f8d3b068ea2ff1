"""Makes a tree node from the parts of each rule of the grammar."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tc.diagnostics import CompileError, Span
from tc.syntax import tree

_LOOSEST_FIRST = ("||", "&&", "< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / %")
_PRECEDENCE = {op: level for level, ops in enumerate(_LOOSEST_FIRST) for op in ops.split()}

Parts = Sequence[Any]


class Word(NamedTuple):
    """A token, as the parser takes it."""

    type: str
    text: str
    span: Span


def _span(parts: Parts) -> Span:
    return Span(parts[0].span.source, parts[0].span.start, parts[-1].span.end)


def _nodes(parts: Parts) -> tuple[Any, ...]:
    return tuple(part for part in parts if isinstance(part, tree.Node))


def _name(word: Word) -> tree.Name:
    return tree.Name(word.span, word.text)


def _integer(word: Word, digits: str, base: int) -> int:
    digits = digits.lstrip("0") or "0"
    if len(digits) > 20 or int(digits, base) >= 1 << 64:
        raise CompileError.at(word.span, "this integer does not fit in 64 bits; write it as a float")
    return int(digits, base)


def _number(word: Word) -> int | float | complex:
    if word.text[:2].lower() == "0x":
        return _integer(word, word.text[2:], 16)
    text, is_imaginary = word.text.rstrip("fFjJ"), word.text[-1] in "jJ"
    if text.isdigit() and not is_imaginary:
        return _integer(word, text, 10)
    if math.isinf(float(text)):
        raise CompileError.at(word.span, "this number is too large for a double; write `inf`")
    return complex(0, float(text)) if is_imaginary else float(text)


def _marked(declaration: Any, variables: Container[str]) -> Any:
    """A parameter or a result, whose type knows if it is one of these type variables."""
    is_variable = declaration.type and declaration.type.element.id in variables
    return replace(declaration, type=replace(declaration.type, is_variable=True)) if is_variable else declaration


def _grouped(operands: Sequence[tree.Node], ops: Sequence[Word]) -> tree.Node:
    """Splits at the loosest operators, so it recurses once for each level of precedence at most."""
    if not ops:
        return operands[0]
    loosest = min(_PRECEDENCE[op.text] for op in ops)
    cuts = [n for n, op in enumerate(ops) if _PRECEDENCE[op.text] == loosest]
    if loosest == _PRECEDENCE["<"] and len(cuts) > 1:
        first, second = ops[cuts[0]].text, ops[cuts[1]].text
        raise CompileError.at(ops[cuts[1]].span, f"comparisons do not chain; write `a {first} b && b {second} c`")
    starts, ends = [0, *(cut + 1 for cut in cuts)], [*cuts, len(ops)]
    groups = tuple(_grouped(operands[a : b + 1], ops[a:b]) for a, b in zip(starts, ends))
    return tree.Infix(_span(operands), groups, tuple(ops[cut].text for cut in cuts))


class Builder:
    """lark calls the method that has the rule's name."""

    def start(self, parts: Parts) -> tuple[tree.Def | tree.Named, ...]:
        return tuple(parts)

    def constant(self, parts: Parts) -> tree.Named:
        return self.named(parts[:3])

    def definition(self, parts: Parts) -> tree.Def:
        _, name, variables, *parameters, results, block = parts
        span = _span([parts[0], block[-1]])
        names = {variable.id for variable in variables}
        parameters_, results = (tuple(_marked(x, names) for x in part) for part in (_nodes(parameters), results))
        return tree.Def(span, _name(name), variables, parameters_, results, _nodes(block))

    def type_variables(self, parts: Parts) -> tuple[tree.Name, ...]:
        return tuple(_name(word) for word in parts if word.type == "NAME")

    def parameter(self, parts: Parts) -> tree.Parameter:
        inout = isinstance(parts[0], Word)
        type_, name, *default = parts[inout:]
        return tree.Parameter(name.span, name.text, type_, inout, default[-1] if default else None)

    def def_parameter(self, parts: Parts) -> tree.Parameter:
        return tree.Parameter(parts[1].span, parts[1].text, None)

    def results(self, parts: Parts) -> tuple[tree.Node, ...]:
        return _nodes(parts)

    targets = clauses = results

    def result(self, parts: Parts) -> tree.Result:
        return tree.Result(parts[-1].span, parts[-1].text, parts[0] if len(parts) > 1 else None)

    def type(self, parts: Parts) -> tree.Type:
        return tree.Type(_span(parts), _name(parts[0]), _nodes(parts))

    def block(self, parts: Parts) -> Parts:
        return parts

    def assignment(self, parts: Parts) -> tree.Assignment:
        targets, assign, value, *_, clauses = parts
        if assign.text in ("argmin=", "argmax=", "argsort="):
            raise CompileError.at(assign.span, f"`{assign.text}` cannot continue from earlier; write `{assign.text}!`")
        span = _span([targets[0], value, *clauses])
        if span.text.count(")") > span.text.count("("):  # the targets are in parentheses
            span = Span(span.source, span.source.text.rfind("(", 0, span.start), span.end)
        return tree.Assignment(span, targets, assign.text, value, clauses)

    def loop(self, parts: Parts) -> tree.For:
        keyword, name, _, lo, _, hi, step, condition, block = parts
        return tree.For(_span([keyword, condition or step or hi]), _name(name), lo, hi, _nodes(block), step, condition)

    def step(self, parts: Parts) -> tree.Node | None:
        return parts[1] if parts else None

    condition = step

    def require(self, parts: Parts) -> tree.Require:
        return tree.Require(_span(parts), parts[1])

    def call_statement(self, parts: Parts) -> tree.Assignment:
        return tree.Assignment(_span(parts), (), "=", self.apply(parts), ())

    def target(self, parts: Parts) -> tree.Target:
        return tree.Target(_span(parts), _name(parts[0]), _nodes(parts) if len(parts) > 1 else None)

    def hint(self, parts: Parts) -> None:
        return None

    def within(self, parts: Parts) -> tree.In:
        return tree.In(_span(parts), _name(parts[0]), *_nodes(parts))

    def named(self, parts: Parts) -> tree.Named:
        return tree.Named(_span(parts), _name(parts[0]), parts[2])

    def exists(self, parts: Parts) -> tree.Exists:
        return tree.Exists(_span(parts), parts[1])

    def conditional(self, parts: Parts) -> tree.Conditional:
        return tree.Conditional(_span(parts), *_nodes(parts))

    def chain(self, parts: Parts) -> tree.Node:
        return _grouped(parts[::2], parts[1::2])

    def unary(self, parts: Parts) -> tree.Unary:
        return tree.Unary(_span(parts), parts[0].text, parts[1])

    def literal(self, parts: Parts) -> tree.Literal:
        return tree.Literal(parts[0].span, _number(parts[0]))

    def name(self, parts: Parts) -> tree.Name:
        return _name(parts[0])

    def axis_length(self, parts: Parts) -> tree.AxisLength:
        return tree.AxisLength(_span(parts), _name(parts[0]), _integer(parts[1], parts[1].text[1:], 10))

    def parenthesised(self, parts: Parts) -> tree.Parenthesised:
        return tree.Parenthesised(_span(parts), parts[1])

    def apply(self, parts: Parts) -> tree.Apply:
        return tree.Apply(_span(parts), _name(parts[0]), _nodes(parts))

    def subscripted(self, parts: Parts) -> tree.Subscripted:
        return tree.Subscripted(_span(parts), parts[0], _nodes(parts[1:]))

    def star(self, parts: Parts) -> tree.Star:
        return tree.Star(parts[0].span)

    def dots(self, parts: Parts) -> tree.Dots:
        return tree.Dots(parts[0].span)

    def slice(self, parts: Parts) -> tree.Slice:
        return tree.Slice(_span(parts), *_nodes(parts))
