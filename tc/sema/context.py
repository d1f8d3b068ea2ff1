"""The state of checking: one `Session` for a call from Python, and one `Frame` for each def instance in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tc.diagnostics import MAX_RANK, CallSite, CompileError, Origin, Span
from tc.ir.dtypes import F32, DType
from tc.ir.expr import Expr, Tensor
from tc.ir.program import Node, Program, Range
from tc.ir.words import ELEMENTS
from tc.sema.accesses import Doubt
from tc.sema.definitions import Definition, Function
from tc.sema.graph import Graph, Use
from tc.sema.values import Array, Scalar
from tc.sema.wording import quoted, suggestion, typed

_MOST_ELEMENTS = 1 << 56


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ScalarType:
    dtype: DType
    passed_as: DType  # a 16-bit float that was never stored is kept in 32 bits
    constant: int | None = None


@dataclass(frozen=True)
class Signature:
    """All that the meaning of a def depends on."""

    use: Use
    parameters: tuple[tuple[str, TensorType | ScalarType], ...]  # without `def` parameters and left-out defaults
    types: tuple[tuple[str, DType], ...]
    sizes: tuple[tuple[str, int], ...]
    dots: tuple[int, ...]


@dataclass(frozen=True)
class Fault:
    """An error that counts only if its statement is certainly reached; otherwise a run-time check stands for it."""

    origin: Origin
    message: str


@dataclass(frozen=True)
class Instance:
    """A def, checked for one signature."""

    program: Program
    parameters: Mapping[str, Array]  # those that are tensors, for their ties
    results: tuple[Array, ...]
    wanted: frozenset[str]  # the launch scalars that multiply or divide an index
    counts: frozenset[str]  # those that bound a loop
    fault: Fault | None
    doubts: tuple[Doubt, ...]
    has_checks: bool


class NeedsConstant(Exception):
    """These integer parameters of the def being checked must be known."""

    def __init__(self, names: frozenset[str], origin: Origin, purpose: str) -> None:
        super().__init__(names)
        self.names = names
        self.origin = origin
        self.purpose = purpose


class Mismatch(Exception):
    """An argument does not fit its parameter. Whoever made the call says where."""

    def __init__(self, parameter: str, message: str, of_lengths: bool = False) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.of_lengths = of_lengths


class Inconclusive(Exception):
    """A probe has met something that depends on the real arguments."""


@dataclass
class Session:
    check_body: Callable[[Frame], Instance]
    probing: bool = False  # the lengths are made up, so nothing is proved about them
    graph: Graph = field(default_factory=Graph)
    instances: dict[Signature, Instance] = field(default_factory=dict)
    notices: dict[tuple[Span, str], str] = field(default_factory=dict)

    def instantiate(self, signature: Signature, calls: tuple[CallSite, ...] = ()) -> Instance:
        if signature not in self.instances:
            self.instances[signature] = self.check_body(Frame(self, signature, calls))
        return self.instances[signature]


class Frame:
    def __init__(self, session: Session, signature: Signature, calls: tuple[CallSite, ...]) -> None:
        self.session = session
        self.signature = signature
        self.calls = calls
        self.definition: Definition = signature.use.definition
        self.functions: dict[str, Function] = dict(signature.use.functions)
        self.types = dict(signature.types)
        self.loose = F32  # the type of a float with no width of its own
        self.tensors: dict[str, Array] = {}
        self.scalars: dict[str, Scalar] = {}  # sizes, scalar parameters, loop variables and named sizes
        self.declared: set[str] = set()  # the tensors whose types and shapes never change
        self.zeros: set[Tensor] = set()  # what declared results start as
        self.carried: frozenset[str] = frozenset()  # the tensors that exist before the innermost loop
        self.loops: list[Range] = []
        self.assumed: list[Expr] = []  # the conditions of the `while` loops around; under one, nothing is certain
        self.body: list[Node] = []
        self.ordinals: Counter[str] = Counter()
        self.wanted: set[str] = set()
        self.counts: set[str] = set()
        self.fault: Fault | None = None
        self.doubts: list[Doubt] = []
        self.has_checks = False
        self.unknown: set[str] = set()  # in a probe, the tensors that inconclusive statements write

    def error(self, span: Span, message: str) -> CompileError:
        return CompileError.at(Origin(span, self.calls), message)

    def misfit(self, span: Span, message: str) -> Exception:
        """An error that other lengths might not give."""
        return Inconclusive() if self.session.probing else self.error(span, message)

    def warn(self, span: Span, topic: str, message: str) -> None:
        if (span, topic) not in self.session.notices:
            calls = () if self.session.probing else self.calls
            self.session.notices[span, topic] = Origin(span, calls).describe(message)

    def element_type(self, name: str) -> DType:
        if name not in ELEMENTS and name not in self.types:
            raise self.error(self.definition.syntax.name.span, f"no argument decides the type `{name}`")
        return self.types.get(name) or ELEMENTS[name]

    def constant(self, value: Scalar, span: Span, purpose: str) -> int:
        """The value of a size expression that `purpose` depends on."""
        if value.constant is not None:
            return value.constant
        if not value.uses.is_size:
            raise self.error(span, f"{purpose} needs a size expression, and {quoted(span)} is not one")
        if value.uses.loops:
            raise self.error(span, f"{purpose} cannot depend on the loop variable `{min(value.uses.loops)}`")
        raise NeedsConstant(value.uses.launch, Origin(span, self.calls), purpose)

    def tensor(self, name: str, dtype: DType, shape: tuple[int, ...], span: Span) -> Tensor:
        """A tensor of the author's, within the limits."""
        if len(shape) > MAX_RANK:
            raise self.error(span, f"`{name}` would have {len(shape)} axes, and the limit is rank {MAX_RANK}")
        tensor = Tensor(name, dtype, shape)
        if max(tensor.size, 0, *shape) > _MOST_ELEMENTS:
            raise self.misfit(span, f"`{name}` would be {typed(dtype, shape)}, which is too large for any memory")
        return tensor

    def not_a_size(self, name: str) -> str:
        """Why an integer scalar of this name is no size expression, if that is because of how often it is written."""
        array = self.tensors.get(name)
        if array and not array.axes and name not in self.declared and name not in self.definition.body.written_once:
            return ", since it is written more than once"
        return ""

    def suggest(self, index: str) -> str:
        """An index that makes no sense is often a misspelt scalar or tensor, or a call with no arguments."""
        if any(parameter.name == index for parameter in self.definition.parameters):
            return f"; the bare name of a `def` parameter is an index, and a call is written `{index}(...)`"
        return suggestion(index, [*self.scalars, *self.tensors]) if len(index) > 1 else ""
