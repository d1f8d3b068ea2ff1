"""The syntax tree. The parser makes an `Apply` of every `f(x)`; name resolution says which kind each one is."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tc.diagnostics import Span
from tc.ir.dtypes import DType
from tc.ir.words import ELEMENTS


@dataclass(frozen=True, eq=False)
class Node:
    span: Span

    @property
    def children(self) -> tuple[Node, ...]:
        """The expressions directly inside this one."""
        return ()


@dataclass(frozen=True, eq=False)
class Literal(Node):
    value: bool | int | float | complex


@dataclass(frozen=True, eq=False)
class Name(Node):
    id: str


@dataclass(frozen=True, eq=False)
class AxisLength(Node):
    """The length of an axis: `X.0`."""

    tensor: Name
    axis: int


@dataclass(frozen=True, eq=False)
class Parenthesised(Node):
    inner: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.inner,)


@dataclass(frozen=True, eq=False)
class Unary(Node):
    op: str
    operand: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.operand,)


@dataclass(frozen=True, eq=False)
class Infix(Node):
    """Binary operators of one precedence, applied from the left. It is flat, so that a long sum is not deep."""

    operands: tuple[Node, ...]
    ops: tuple[str, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Conditional(Node):
    condition: Node
    then: Node
    otherwise: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return self.condition, self.then, self.otherwise


@dataclass(frozen=True, eq=False)
class Star(Node):
    """`*` as an item."""


@dataclass(frozen=True, eq=False)
class Dots(Node):
    """`...` as an item or a dimension."""


@dataclass(frozen=True, eq=False)
class Slice(Node):
    lo: Node
    hi: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return self.lo, self.hi


@dataclass(frozen=True, eq=False)
class Named(Node):
    """`name = value`: an argument, a `where` clause or a constant."""

    name: Name
    value: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Apply(Node):
    """An access or a call, not yet told apart: `name(items)`."""

    name: Name
    items: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.items


@dataclass(frozen=True, eq=False)
class Subscripted(Node):
    """An element or view of a call's result: `call(items)`."""

    call: Node
    items: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.call, *self.items


@dataclass(frozen=True, eq=False)
class Target(Node):
    name: Name
    items: tuple[Node, ...] | None  # None for a bare name

    @property
    def children(self) -> tuple[Node, ...]:
        return self.items or ()


@dataclass(frozen=True, eq=False)
class In(Node):
    """The clause `where name in lo:hi`."""

    name: Name
    lo: Node
    hi: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return self.lo, self.hi


@dataclass(frozen=True, eq=False)
class Exists(Node):
    """The clause `where exists access`."""

    access: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.access,)


@dataclass(frozen=True, eq=False)
class Assignment(Node):
    """A call that stands alone as a statement is one with no targets."""

    targets: tuple[Target, ...]
    op: str  # as written: `=`, `+=!`
    value: Node
    clauses: tuple[In | Named | Exists, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return *self.targets, self.value, *self.clauses


@dataclass(frozen=True, eq=False)
class For(Node):
    variable: Name
    lo: Node
    hi: Node
    body: tuple[Statement, ...]
    step: Node | None = None
    condition: Node | None = None  # after `while`

    @property
    def head(self) -> tuple[Node, ...]:
        return tuple(node for node in (self.lo, self.hi, self.step, self.condition) if node)

    @property
    def children(self) -> tuple[Node, ...]:
        return *self.head, *self.body


@dataclass(frozen=True, eq=False)
class Require(Node):
    condition: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.condition,)


Statement = Assignment | For | Require


@dataclass(frozen=True, eq=False)
class Type(Node):
    element: Name  # an element type or a type variable
    dimensions: tuple[Node, ...]
    is_variable: bool = False  # the def declares `element` as a type variable

    @property
    def dtype(self) -> DType | None:
        """The element type that it names, if any."""
        return None if self.is_variable else ELEMENTS.get(self.element.id)


@dataclass(frozen=True, eq=False)
class Parameter(Node):
    """A parameter of a def. Its span is the name."""

    name: str
    type: Type | None  # None for a `def` parameter
    inout: bool = False
    default: Node | None = None

    @property
    def is_def(self) -> bool:
        return self.type is None

    @property
    def is_scalar(self) -> bool:
        return self.type is not None and not self.type.dimensions

    @property
    def has_default(self) -> bool:
        return self.default is not None


@dataclass(frozen=True, eq=False)
class Result(Node):
    """A result of a def. Its span is the name."""

    name: str
    type: Type | None


@dataclass(frozen=True, eq=False)
class Def(Node):
    name: Name
    type_variables: tuple[Name, ...]
    parameters: tuple[Parameter, ...]
    results: tuple[Result, ...]
    body: tuple[Statement, ...]


def walk(*roots: Node) -> Iterator[Node]:
    """Each node once, before those inside it and from the left."""
    seen: set[Node] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += reversed(node.children)
