"""Makes modules: a user's at once, and the standard library's one def at a time."""

from __future__ import annotations

import functools
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tc import resources
from tc import syntax as reader
from tc.diagnostics import CompileError, Source
from tc.sema import constants, graph, probe
from tc.sema.definitions import Constant, Definition, Module
from tc.sema.resolve import resolve
from tc.sema.stack import deep_stack
from tc.syntax import tree
from tc.syntax.source import make_source, read_source


class _Library(Mapping[str, Definition]):
    """Finds each def by `def` at the start of a line, and parses it when it is first wanted."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._places: dict[str, tuple[Source, int, int]] = {}
        self._parsed: dict[str, Definition] = {}
        for source in sources:
            heads = list(re.finditer(r"^def (\w+)", source.text, re.MULTILINE))
            ends = [*(head.start() for head in heads[1:]), len(source.text)]
            self._places.update({head[1]: (source, head.start(), end) for head, end in zip(heads, ends)})

    def __getitem__(self, name: str) -> Definition:
        if name not in self._parsed:
            (syntax,) = reader.parse(*self._places[name])
            assert isinstance(syntax, tree.Def), "a constant in the library would capture its users' indices"
            self._parsed.setdefault(name, Definition(syntax, functools.partial(resolve, scope=self)))
        return self._parsed[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


@functools.cache
def standard_library() -> Module:
    paths = sorted(resources.folder("stdlib").glob("*.tc"))
    return Module(_Library([make_source(read_source(path), f"stdlib/{path.name}") for path in paths]))


def define(text: str, filename: str, imports: Sequence[Module] = ()) -> Module:
    """Parses and resolves `text`, and reports all that needs no shapes."""
    definitions: dict[str, Definition] = {}
    own: dict[str, Constant] = {}
    others = [names for module in (*imports, standard_library()) for names in (module.definitions, module.constants)]
    layers: list[Any] = [definitions, own, *others]
    scope = ChainMap(*layers)
    for syntax in reader.parse(make_source(text, filename)):
        name = syntax.name.id
        if earlier := definitions.get(name) or own.get(name):
            problem = f"`{name}` is already defined on line {earlier.syntax.span.line}"
            rule = "there is no overloading" if isinstance(syntax, tree.Def) else "a constant never changes"
            raise CompileError.at(syntax.name.span, f"{problem}, and {rule}")
        if isinstance(syntax, tree.Def):
            definitions[name] = Definition(syntax, functools.partial(resolve, scope=scope))
        else:
            own[name] = Constant(syntax)
    with deep_stack():
        computing = constants.settle(own, scope)
        notices = [notice for definition in definitions.values() for notice in definition.body.notices]
        callable_ = graph.check_module(list(definitions.values()))
        return Module(definitions, (*notices, *probe.probe([*computing, *callable_])), own)
