"""The nodes that name resolution puts in place of `Name` and `Apply`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tc.sema.definitions import Definition, Function
from tc.syntax.tree import Node


@dataclass(frozen=True)
class DefParameter:
    name: str


Callee = Function | DefParameter


def bound(callee: Callee, functions: Mapping[str, Function]) -> Function | None:
    """What a callee stands for, given what the `def` parameters do; `None` if that is not known."""
    return functions.get(callee.name) if isinstance(callee, DefParameter) else callee


@dataclass(frozen=True, eq=False)
class Index(Node):
    name: str
    function: Callee | None = None  # what it would mean as the argument of a `def` parameter


@dataclass(frozen=True, eq=False)
class Read(Node):
    """The bare name of a tensor, a scalar, a size or a loop variable."""

    name: str


@dataclass(frozen=True, eq=False)
class _Application(Node):
    name: str
    items: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.items


class Access(_Application):
    """An element or a view of a tensor."""


class Builtin(_Application):
    """A call of a built-in."""


class Conversion(_Application):
    """A cast to an element type or a type variable."""


@dataclass(frozen=True, eq=False)
class TK_CALL(_Application):
    """A call of a def."""

    callee: Definition | DefParameter
