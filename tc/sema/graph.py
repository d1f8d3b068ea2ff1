"""What the calls between defs show with no types or shapes: recursion, the limits, and which defs are pointwise."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tc.diagnostics import MAX_CALL_DEPTH, MAX_STATEMENTS, CallSite, CompileError, Origin, Span
from tc.sema import matching
from tc.sema.definitions import Definition, Function
from tc.sema.names import assignments
from tc.sema.nodes import TK_CALL, Access, Builtin, Index, Read, bound
from tc.syntax import tree


@dataclass(frozen=True)
class Use:
    """A def, and what its `def` parameters stand for, as far as is known."""

    definition: Definition
    functions: tuple[tuple[str, Function], ...] = ()

    @classmethod
    def of(cls, definition: Definition, given: Mapping[str, tree.Node], outer: Mapping[str, Function]) -> Use:
        names = [parameter.name for parameter in definition.parameters if parameter.is_def]
        found = {n: bound(node.function, outer) for n in names if isinstance(node := given[n], Index) and node.function}
        return cls(definition, tuple((name, function) for name, function in found.items() if function))

    def calls(self, root: tree.Node) -> Iterator[tuple[TK_CALL, Use, dict[str, tree.Node]]]:
        """The calls of known defs under `root`, with their arguments."""
        functions = dict(self.functions)
        for node in tree.walk(root):
            if isinstance(node, TK_CALL) and isinstance(callee := bound(node.callee, functions), Definition):
                try:
                    given = matching.match(callee, node.span, node.items, CompileError.at)
                except CompileError:
                    continue  # a call through a `def` parameter: checking it will complain, and list the calls
                yield node, Use.of(callee, given, functions), given


class _CycleThroughParameters(CompileError):
    """Unlike the limits, it is left until the call is compiled."""


def _cycle(where: Span | Origin, definitions: Sequence[Definition]) -> CompileError:
    path = " -> ".join(definition.name for definition in definitions)
    return CompileError.at(where, f"recursion is not allowed, since every call is inlined: {path}; use a `for` loop")


def _has_dots(node: tree.Node) -> bool:
    return any(isinstance(part, tree.Dots) for part in tree.walk(node))


def _draws_along_dots(node: tree.Node) -> bool:
    built_ins = (part for part in tree.walk(node) if isinstance(part, Builtin))
    return any(isinstance(item, tree.Dots) for part in built_ins for item in part.items)


class Graph:
    def __init__(self) -> None:
        self._measures: dict[Use, tuple[int, int]] = {}
        self._reducing: dict[Use, bool] = {}

    def check(self, use: Use) -> None:
        """Refuses a def that is past a limit, or that reaches itself through `def` parameters."""
        try:
            self._measure(use, [], [])
        except _CycleThroughParameters as cycle:
            raise CompileError(str(cycle), cycle.line, cycle.column) from None

    def terminates(self, use: Use) -> bool:
        """As `check`, but a cycle is the answer and not an error."""
        try:
            self._measure(use, [], [])
        except _CycleThroughParameters:
            return False
        return True

    def _measure(self, use: Use, path: list[Use], sites: list[CallSite]) -> tuple[int, int]:
        """A def's number of statements after inlining, and its levels of calls."""
        if use in self._measures:
            return self._measures[use]
        path, name = [*path, use], use.definition.name
        statements = levels = 0
        for statement in assignments(use.definition.body.statements):
            inner = 0
            for node, callee, _ in use.calls(statement):
                if callee in path:
                    cycle = [step.definition for step in (*path[path.index(callee) :], callee)]
                    error = _cycle(Origin(node.span, tuple(sites)), cycle)
                    raise _CycleThroughParameters(str(error), error.line, error.column)
                below = (0, 0)
                if len(path) <= MAX_CALL_DEPTH:
                    below = self._measure(callee, path, [*sites, CallSite(name, callee.definition.name, node.span)])
                inner, levels = inner + max(1, below[0]), max(levels, 1 + below[1])
                if len(sites) + levels > MAX_CALL_DEPTH:
                    problem = f"the calls from {path[0].definition.name} go more than {MAX_CALL_DEPTH} levels deep"
                    raise CompileError.at(node.span, problem)
            statements += inner + (not inner or not isinstance(statement.value, TK_CALL))
            if statements > MAX_STATEMENTS:
                problem = f"{name} has more than {MAX_STATEMENTS:,} statements after inlining; use a `for` loop"
                raise CompileError.at(Origin(statement.span, tuple(sites)), problem)
        self._measures[use] = statements, levels
        return statements, levels

    def is_pointwise(self, use: Use) -> bool:
        types = [parameter.type for parameter in use.definition.parameters if parameter.type]
        plain = all(isinstance(dimension, tree.Dots) for type_ in types for dimension in type_.dimensions)
        return plain and not self.reduces_dots(use)

    def reduces_dots(self, use: Use) -> bool:
        """Whether an element of a result may depend on other positions of `...`, or on its own, through a call too."""
        if use not in self._reducing:
            self._reducing[use] = self._reduces_dots(use)
        return self._reducing[use]

    def _reduces_dots(self, use: Use) -> bool:
        carriers = {p.name for p in use.definition.parameters if p.type and any(map(_has_dots, p.type.dimensions))}

        rank = max((len(p.type.dimensions) for p in use.definition.parameters if p.type), default=0)

        def carries(root: tree.Node) -> bool:
            return any(isinstance(node, Read | Access) and node.name in carriers for node in tree.walk(root))

        for statement in assignments(use.definition.body.statements) if carriers else ():
            if _has_dots(statement.value) and not any(map(_has_dots, statement.targets)):
                return True
            if _draws_along_dots(statement):
                return True
            for _, callee, given in use.calls(statement.value):
                for parameter in callee.definition.parameters:
                    argument = given.get(parameter.name)
                    if parameter.type is None or parameter.is_scalar or argument is None or not carries(argument):
                        continue
                    items = argument.items if isinstance(argument, Access) else ()
                    mapped = _has_dots(argument) and any(isinstance(item, tree.Star | tree.Slice) for item in items)
                    # The callee's `...` takes in all of the caller's only if it names no more axes.
                    passed_on = (
                        any(map(_has_dots, parameter.type.dimensions)) and len(parameter.type.dimensions) <= rank
                    )
                    if not mapped and (not passed_on or self.reduces_dots(callee)):
                        return True
            if carries(statement.value) or any(map(_has_dots, statement.targets)):
                carriers.update(target.name.id for target in statement.targets)
        return False


def check_module(definitions: Sequence[Definition]) -> list[Definition]:
    """Refuses recursion by name and defs past a limit. Gives the defs that have no cycle through `def` parameters."""
    try:
        graphlib.TopologicalSorter({definition: definition.body.uses for definition in definitions}).prepare()
    except graphlib.CycleError as error:
        cycle: list[Definition] = error.args[1][:0:-1]
        first = cycle.index(min(cycle, key=lambda definition: definition.syntax.span.start))
        cycle = [*cycle[first:], *cycle[: first + 1]]
        raise _cycle(cycle[0].body.uses[cycle[1]].span, cycle) from None
    graph = Graph()
    return [definition for definition in definitions if graph.terminates(Use(definition))]
