"""What `define` makes: defs, constants, and the modules that hold them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tc.syntax import tree


@dataclass(frozen=True)
class Body:
    """A def with its names resolved. The `Parameter` and `Result` nodes here have resolved dimensions and defaults."""

    sizes: frozenset[str]
    parameters: tuple[tree.Parameter, ...]
    results: tuple[tree.Result, ...]
    statements: tuple[tree.Statement, ...]
    written_once: frozenset[str]
    uses: Mapping[Definition, tree.Node]  # each def that it calls or passes by name, and where it first does
    notices: tuple[str, ...]  # warnings


@dataclass(eq=False)
class Definition:
    syntax: tree.Def = field(repr=False)
    resolver: Callable[[tree.Def], Body] = field(repr=False)
    _body: Body | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.syntax.name.id

    @property
    def parameters(self) -> tuple[tree.Parameter, ...]:
        return self.syntax.parameters

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(result.name for result in self.syntax.results)

    @property
    def text(self) -> str:
        return self.syntax.span.text

    @property
    def doc(self) -> str:
        """The comment block just above the def."""
        text, start = self.syntax.span.source.text, self.syntax.span.start
        end = text.rfind("\n", 0, start)
        if text[end + 1 : start].strip():
            return ""
        lines: list[str] = []
        while end >= 0:
            before = text.rfind("\n", 0, end)
            line = text[before + 1 : end].strip()
            if not line.startswith("#"):
                break
            lines.append(line.lstrip("#").removeprefix(" "))
            end = before
        return "\n".join(reversed(lines))

    @property
    def body(self) -> Body:
        """Resolved on first use, so that a library costs only what is called."""
        if self._body is None:
            self._body = self.resolver(self.syntax)
        return self._body


@dataclass(eq=False)
class Constant:
    syntax: tree.Named = field(repr=False)
    value: tree.Node | None = field(default=None, repr=False)  # with its names resolved
    depth: int = 0  # levels of constants


Scope = Mapping[str, Definition | Constant]  # what a file's defs can see
Function = Definition | str  # what a `def` parameter stands for: a def, or a built-in's name


@dataclass(frozen=True, eq=False)
class Module:
    definitions: Mapping[str, Definition]
    warnings: Sequence[str] = ()  # those that need no shapes, each with its position
    constants: Mapping[str, Constant] = field(default_factory=dict)
