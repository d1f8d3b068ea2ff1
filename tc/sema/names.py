"""The names that one def declares, and the rule that each has one meaning."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from tc.diagnostics import MAX_RANK, CompileError, Span
from tc.ir.words import DISCARD, ELEMENTS
from tc.plan import OWN_BUFFERS
from tc.sema.wording import suggestion
from tc.syntax import tree


class Kind(enum.Enum):
    TYPE = "a type variable"
    SIZE = "a size"
    PARAMETER = "a parameter"
    INOUT = "an `inout` parameter"
    FUNCTION = "a `def` parameter"
    RESULT = "a result"
    TEMPORARY = "a tensor"
    LOOP = "a loop variable"
    WHERE = "the subject of a `where` clause"


WRITABLE = (Kind.INOUT, Kind.RESULT, Kind.TEMPORARY)


def assignments(statements: Iterable[tree.Statement]) -> Iterator[tree.Assignment]:
    """The assignments in order, those inside loops too. A `while` condition counts as one with no targets."""
    pending = list(statements)[::-1]
    while pending:
        statement = pending.pop()
        if isinstance(statement, tree.For):
            pending += reversed(statement.body)
            if statement.condition:
                yield tree.Assignment(statement.condition.span, (), "=", statement.condition, ())
        elif isinstance(statement, tree.Assignment):
            yield statement


def check_rank(items: Iterable[tree.Node], span: Span) -> None:
    rank = sum(not isinstance(item, tree.Dots) for item in items)
    if rank > MAX_RANK:
        raise CompileError.at(span, f"this has {rank} axes, and the limit is rank {MAX_RANK}")


class Names:
    def __init__(self, definition: tree.Def, is_constant: Callable[[str], bool]) -> None:
        self.definition = definition
        self.kinds: dict[str, Kind] = {}
        self.writes: Counter[str] = Counter()
        for variable in definition.type_variables:
            self.declare(variable.id, Kind.TYPE, variable.span)
        for p in definition.parameters:
            self.declare(p.name, Kind.FUNCTION if p.is_def else Kind.INOUT if p.inout else Kind.PARAMETER, p.span)
        types = [parameter.type for parameter in definition.parameters if parameter.type]
        dimensions = [dimension for type_ in types for dimension in type_.dimensions]
        self.has_dots = any(isinstance(dimension, tree.Dots) for dimension in dimensions)
        self._declare_sizes(dimensions, is_constant)
        for result in definition.results:
            self.declare(result.name, Kind.RESULT, result.span)
        for type_ in [*types, *(result.type for result in definition.results if result.type)]:
            self._check_type(type_)
        for variable in definition.type_variables:
            if all(type_.element.id != variable.id for type_ in types):
                raise CompileError.at(
                    variable.span, f"no parameter has the type `{variable.id}`, so nothing decides it"
                )
        for statement in assignments(definition.body):
            for target in statement.targets:
                self._declare_target(target.name)

    def declare(self, name: str, kind: Kind, span: Span) -> None:
        self.check_free(name, kind, span)
        if name in OWN_BUFFERS and kind in (Kind.PARAMETER, Kind.INOUT, Kind.RESULT):
            raise CompileError.at(span, f"`{name}` is a buffer that tc adds, so it cannot be {kind.value}; rename it")
        self.kinds[name] = kind

    def check_free(self, name: str, kind: Kind, span: Span) -> None:
        if name in self.kinds:
            taken = f"`{name}` is already {self.kinds[name].value} in {self.definition.name.id}"
            also = "declared again" if self.kinds[name] is kind else f"{kind.value} too"
            raise CompileError.at(span, f"{taken}, so it cannot be {also}: within a def a name has one meaning")

    def _declare_sizes(self, dimensions: list[tree.Node], is_constant: Callable[[str], bool]) -> None:
        integers = {
            p.name
            for p in self.definition.parameters
            if p.type and p.is_scalar and not (p.type.dtype and p.type.dtype.is_float)
        }
        for dimension in dimensions:
            while isinstance(dimension, tree.Parenthesised):
                dimension = dimension.inner
            is_size = (
                isinstance(dimension, tree.Name) and dimension.id not in integers and not is_constant(dimension.id)
            )
            if isinstance(dimension, tree.Name) and is_size and self.kinds.get(dimension.id) is not Kind.SIZE:
                self.declare(dimension.id, Kind.SIZE, dimension.span)

    def _check_type(self, type_: tree.Type) -> None:
        name = type_.element.id
        if name not in ELEMENTS and self.kinds.get(name) is not Kind.TYPE:
            known = [*ELEMENTS, *(variable.id for variable in self.definition.type_variables)]
            advice = (
                suggestion(name, known) or f"; a type variable is declared as `def {self.definition.name.id}<{name}>`"
            )
            raise CompileError.at(type_.element.span, f"`{name}` is not a type{advice}")
        check_rank(type_.dimensions, type_.span)

    def _declare_target(self, name: tree.Name) -> None:
        if name.id == DISCARD and name.id not in self.kinds:
            return
        self.writes[name.id] += 1
        kind = self.kinds.get(name.id)
        if kind is Kind.PARAMETER:
            remedy = "write to a new name, or declare it `inout`"
            raise CompileError.at(name.span, f"the parameter `{name.id}` is immutable; {remedy}")
        if kind not in WRITABLE:
            self.declare(name.id, Kind.TEMPORARY, name.span)
