"""Makes modules: a user's at once, and the standard library's one def at a time."""

from __future__ import annotations

import functools
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tc import resources
from tc.diagnostics import CompileError, Source
from tc.sema import graph, probe
from tc.sema.definitions import Definition, Module
from tc.sema.resolve import resolve
from tc.sema.stack import deep_stack
from tc.syntax.parser import parse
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
            (syntax,) = parse(*self._places[name])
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
    layers: list[Any] = [definitions, *(module.definitions for module in (*imports, standard_library()))]
    resolver = functools.partial(resolve, scope=ChainMap(*layers))
    for syntax in parse(make_source(text, filename)):
        name = syntax.name.id
        if name in definitions:
            problem = f"`{name}` is already defined on line {definitions[name].syntax.span.line}"
            raise CompileError.at(syntax.name.span, f"{problem}, and there is no overloading")
        definitions[name] = Definition(syntax, resolver)
    with deep_stack():
        notices = [notice for definition in definitions.values() for notice in definition.body.notices]
        callable_ = graph.check_module(list(definitions.values()))
        return Module(definitions, (*notices, *probe.probe(callable_)))
