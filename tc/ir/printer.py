"""Prints a flat program as TC that computes the same, which takes it out of SSA form."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tc.ir import walk
from tc.ir.expr import Op, Tensor, Var
from tc.ir.legalize import legalize
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Statement,
    Update,
    bounds_of,
    domain,
    expressions,
    reads,
    statements,
    writes,
)
from tc.ir.spelling import Speller, is_function
from tc.ir.words import BUILT_INS, CONSTANTS, DISCARD, ELEMENTS, KEYWORDS, RESERVED_ELEMENTS

_ASSIGN = {"add": "+=", "mul": "*=", **{op: f"{op}=" for op in ("min", "max", "argmin", "argmax", "argsort")}}
_WIDTH = 120
_INDENT = "    "


def to_source(program: Program) -> str:
    """One def with the same name and parameters. Sema finds the bounds checks again, so they are left out.

    The one case of a changed name is a def or parameter that hides a built-in which the text cannot do without.
    """
    own = {program.name, *(parameter.name for parameter in program.parameters)}
    body = legalize(program.body, own)
    roots = expressions(statements(body))
    needed = {node.name for node in walk.nodes(*roots) if isinstance(node, Op) and is_function(node)}
    needed |= {str(node.dtype) for node in walk.nodes(*roots)}  # any of them may be written as a cast
    printer = _Printer(hidden=own - needed, taken={*KEYWORDS, *RESERVED_ELEMENTS, DISCARD, *needed})
    parameters = [printer.parameter(p, inout=p in dict(program.updates)) for p in program.parameters]
    printer.taken.update(CONSTANTS)
    results = [(printer.claim(name), tensor) for name, tensor in program.results]
    printer.taken.update(BUILT_INS, ELEMENTS)
    outputs = [*results, *((printer.names[parameter], final) for parameter, final in program.updates)]
    printer.block(body, outputs, {printer.names[parameter]: parameter for parameter, _ in program.updates}, 1)
    name = program.name + "_" * (program.name in needed)
    head = f"def {name}({', '.join(parameters)}) -> ({', '.join(name for name, _ in results)}) {{"
    return "\n".join([head, *printer.lines, "}", ""])


def _identifier(name: str) -> str:
    name = unicodedata.normalize("NFKC", name)
    return name if name.isidentifier() else re.sub(r"\W+|^\d", "_", name, flags=re.ASCII).strip("_0123456789") or "tmp"


def _wishes(body: Sequence[Node], outputs: Sequence[tuple[str, Tensor]]) -> dict[Tensor, str]:
    """The name that a tensor should have, so that updating it leads to an output without a copy."""
    wished = {tensor: name for name, tensor in reversed(outputs)}
    for node in reversed(body):
        steps = [(c.final, c.initial) for c in node.carries] if isinstance(node, Loop) else []
        for after, before in [(node.target, node.base)] if isinstance(node, Update) else steps:
            if after in wished:
                wished.setdefault(before, wished[after])
    return wished


@dataclass
class _Printer:
    hidden: set[str]
    taken: set[str]  # by tensors, scalars and the language
    local: set[str] = field(default_factory=set)  # names that some statement uses for an index or a clause
    suffixes: dict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(lambda: itertools.count(2)))
    names: dict[Tensor | Var, str] = field(default_factory=dict)
    loose: set[Tensor] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)

    def claim(self, wanted: str) -> str:
        name = wanted = _identifier(wanted)
        while name in self.taken or name in self.local:
            name = f"{wanted}_{next(self.suffixes[wanted])}"
        self.taken.add(name)
        return name

    def namer(self) -> Callable[[str], str]:
        """Makes names that last for one statement."""
        used: set[str] = set()
        suffixes: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))

        def fresh(wanted: str) -> str:
            name = wanted = _identifier(wanted)
            while name in self.taken or name in used:
                name = f"{wanted}{next(suffixes[wanted])}"
            used.add(name)
            self.local.add(name)
            return name

        return fresh

    def parameter(self, parameter: Tensor | Var, inout: bool) -> str:
        name = self.names[parameter] = self.claim(parameter.name)
        shape = f"({', '.join(map(str, parameter.shape))})" if isinstance(parameter, Tensor) and parameter.shape else ""
        return f"{'inout ' * inout}{parameter.dtype}{shape} {name}"

    def say(self, depth: int, line: str) -> None:
        self.lines.append(_INDENT * depth + line)

    def copy(self, depth: int, name: str, tensor: Tensor) -> None:
        if tensor not in self.loose:
            self.say(depth, f"{name} = {self.names[tensor]}")
            return
        fresh = self.namer()
        indices = f"({', '.join(fresh('i') for _ in tensor.shape)})" if tensor.shape else ""
        self.say(depth, f"{name}{indices} = int64({self.names[tensor]}{indices})")

    def block(
        self, body: Sequence[Node], outputs: Sequence[tuple[str, Tensor]], holders: dict[str, Tensor], depth: int
    ) -> None:
        """Prints `body`, and leaves each output under its name. `holders` has the names that it may write to."""
        last = {tensor: n for n, node in enumerate(body) for tensor in (*reads(node), *writes(node))}
        last.update({tensor: len(body) for _, tensor in outputs})
        wished = _wishes(body, outputs)

        def settle(tensor: Tensor, name: str) -> None:
            self.names[tensor], holders[name] = name, tensor

        def name_for(tensor: Tensor, dead_after: int) -> str:
            name = wished.get(tensor)
            if name and (name not in holders or last.get(holders[name], -1) <= dead_after):
                return name
            return self.claim(tensor.name)

        def take_over(old: Tensor, new: Tensor, n: int, shared: bool = False) -> str:
            """A name that holds `old` and is free to become `new`."""
            name = self.names[old]
            if holders.get(name) is not old or last[old] > n or shared or old in self.loose:
                name = name_for(new, n - 1)
                self.copy(depth, name, old)
            return name

        for n, node in enumerate(body):
            if isinstance(node, Loop):
                inside = set(reads(Loop(node.range, (), node.body, node.origin))) | {c.next for c in node.carries}
                for carry in node.carries:
                    name = take_over(carry.initial, carry.final, n, carry.initial in inside)
                    settle(carry.final, name)
                    self.names[carry.current] = name
                self.loop(node, depth)
            elif isinstance(node, Update):
                settle(node.target, take_over(node.base, node.target, n))
                self.statement(node, depth)
            else:
                assert isinstance(node, Map | Reduce)
                position = isinstance(node, Reduce) and node.gives_position
                self.loose.update([node.target] if position else [])
                settle(node.target, self.claim(node.target.name) if position else name_for(node.target, n))
                self.statement(node, depth)
        self.assign(outputs, depth)

    def assign(self, outputs: Sequence[tuple[str, Tensor]], depth: int) -> None:
        """A parallel copy, since two carried tensors may change places."""
        moves = [(name, tensor) for name, tensor in outputs if self.names[tensor] != name]
        overwritten = {name for name, _ in moves}
        for _, tensor in moves:
            if self.names[tensor] in overwritten:
                saved = self.claim(tensor.name)
                self.copy(depth, saved, tensor)
                self.names[tensor] = saved
        for name, tensor in moves:
            self.copy(depth, name, tensor)

    def loop(self, loop: Loop, depth: int) -> None:
        index = self.names[loop.range.index] = self.claim(loop.range.index.name)
        speller = Speller(self.names, self.hidden, self.loose, None)
        speller.spell([loop.range.lo, loop.range.hi])
        condition = f" while {self.names[loop.flag.current]}" if loop.flag else ""
        self.say(depth, f"for {index} in {_bounds(speller, loop.range)}{condition} {{")
        outputs = [(self.names[carry.current], carry.next) for carry in loop.carries]
        self.block(loop.body, outputs, {self.names[c.current]: c.current for c in loop.carries}, depth + 1)
        self.say(depth, "}")

    def statement(self, statement: Statement, depth: int) -> None:
        if isinstance(statement, Update):
            subscripts, assign = statement.subscripts, _ASSIGN[statement.op] if statement.op else "="
        else:
            subscripts, assign = statement.axes, _ASSIGN[statement.op] + "!" if isinstance(statement, Reduce) else "="
        ranges, fresh = domain(statement), self.namer()
        indices: dict[Tensor | Var, str] = {r.index: fresh(r.index.name) for r in ranges}
        speller = Speller(ChainMap(indices, self.names), self.hidden, self.loose, fresh)
        speller.spell([*subscripts, statement.value, *bounds_of(ranges)])
        target = speller.access(self.names[statement.target], subscripts).text
        line = f"{target} {assign} {speller.exact(statement.value).text}"
        clauses = [*(f"{indices[r.index]} in {_bounds(speller, r)}" for r in ranges), *speller.clauses]
        whole = f"{line} where {', '.join(clauses)}" if clauses else line
        if len(_INDENT * depth + whole) <= _WIDTH or not clauses:
            self.say(depth, whole)
            return
        rows = [", ".join(clauses[: len(ranges)])] * bool(ranges) + speller.clauses
        self.say(depth, line)
        self.say(depth + 1, "where " + f",\n{_INDENT * (depth + 1)}      ".join(rows))


def _bounds(speller: Speller, of: Range) -> str:
    return ":".join(speller.address(end).at(1) for end in (of.lo, of.hi))
