"""Checks that a program keeps the IR's rules: scoping, single assignment, types and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tc.diagnostics import InternalError, Origin
from tc.ir import descent, walk
from tc.ir.descent import Descent
from tc.ir.dtypes import BOOL, I64, DType
from tc.ir.expr import COMPARISONS, Check, Expr, Load, Op, Select, Tensor, Var, extents
from tc.ir.kernel import Kernel
from tc.ir.program import Call, Loop, Map, Node, Program, Range, Reduce, Update, View, writes
from tc.ir.words import MATH

# For each operator, how many operands it has, and whether they may be floats, integers and bools.
_SIGNATURES: dict[str, tuple[int, str]] = {
    **{name: (arity, "f") for name, arity in MATH.items()},
    **dict.fromkeys(("add", "sub", "mul", "div", "mod"), (2, "fi")),
    **dict.fromkeys(("neg", "abs"), (1, "fi")),
    **dict.fromkeys(("min", "max", *COMPARISONS), (2, "fib")),
    **dict.fromkeys(("and", "or", "xor"), (2, "ib")),
    **dict.fromkeys(("shl", "shr"), (2, "i")),
    **dict.fromkeys(("invert", "popcount"), (1, "i")),
    **dict.fromkeys(("isnan", "isinf"), (1, "f")),
    **dict.fromkeys(("real", "imag"), (1, "c")),
    "complex": (2, "f"),
    "not": (1, "b"),
    "detach": (1, "fib"),
}


def verify(program: Program) -> None:
    """Raises `InternalError`, naming the statement, at the first rule broken in `program` or in what it calls."""
    pending, seen = [program], {program}
    while pending:
        checker = _Checker(pending[-1].origin)
        descent.finish(checker.program(pending.pop()))
        pending += checker.callees - seen
        seen |= checker.callees


def verify_kernels(kernels: Sequence[Kernel], original: Kernel) -> None:
    """As `verify`, for kernels that run in the place of `original`: they read no more than it, and store no less."""
    checker = _Checker(original.statements[-1].origin, {*original.inputs, *original.scalars})
    for kernel in kernels:
        descent.finish(checker.body(kernel.phases))
        checker.kernel(kernel)
    checker.use(*original.stored)


def _kind(dtype: DType) -> str:
    return "c" if dtype.is_complex else "f" if dtype.is_float else "b" if dtype is BOOL else "i"


def _type(tensor: Tensor) -> tuple[DType, tuple[int, ...]]:
    return tensor.dtype, tensor.shape


@dataclass
class _Checker:
    origin: Origin
    visible: set[Tensor | Var] = field(default_factory=set)
    written: set[Tensor] = field(default_factory=set)
    callees: set[Program] = field(default_factory=set)

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise InternalError(self.origin.describe(f"invalid IR: {otherwise}"))

    def define(self, *symbols: Tensor | Var) -> None:
        for symbol in symbols:
            self.require(symbol not in self.visible and symbol not in self.written, f"{symbol.name} is defined twice")
            self.visible.add(symbol)
            if isinstance(symbol, Tensor):
                self.written.add(symbol)

    def use(self, *symbols: Tensor | Var) -> None:
        for symbol in symbols:
            self.require(symbol in self.visible, f"{symbol.name} is not in scope")

    def same(self, *tensors: Tensor) -> None:
        names = " and ".join(tensor.name for tensor in tensors)
        self.require(len(set(map(_type, tensors))) == 1, f"{names} differ in type or shape")

    def program(self, program: Program) -> Descent[None]:
        self.define(*program.parameters)
        yield self.body(program.body)
        self.origin = program.origin
        self.use(*program.outputs)
        for parameter, final in program.updates:
            self.require(parameter in program.parameters, f"{parameter.name} is updated but is not a parameter")
            self.same(parameter, final)

    def kernel(self, kernel: Kernel) -> None:
        """What `Kernel` promises, once its phases have been checked."""
        made = {tensor for phase in kernel.phases for tensor in writes(phase)}
        self.require(kernel.stored <= made, "a kernel stores what it does not make")
        self.require(all(a.extent > 1 for a in kernel.outer), "an outer axis has length 0 or 1")
        makers = {s.target: s for s in kernel.statements if not isinstance(s, Update)}
        for s in kernel.statements:
            self.origin = s.origin
            self.require(set(kernel.outer) <= set(s.axes), f"{s.target.name} lacks an outer axis")
            for load in (load for load in walk.loads(*s.expressions) if load.tensor in makers):
                own = all(at is a for at, a in zip(load.subscripts, makers[load.tensor].axes) if a in kernel.outer)
                self.require(own, f"{load.tensor.name} is read at another outer point")
        self.visible -= made - kernel.stored

    def body(self, body: Sequence[Node]) -> Descent[None]:
        for node in body:
            self.origin = Origin(node.site.span) if isinstance(node, Call) else node.origin
            if isinstance(node, Loop):
                yield self.loop(node)
            elif isinstance(node, Call):
                self.call(node)
            elif isinstance(node, Update):
                self.update(node)
            else:
                self.whole(node)
            is_more = isinstance(node, Update) and node.base is node.target and node.target in self.visible
            self.define(*() if is_more else writes(node))

    def expression(self, root: Expr, dtype: DType, what: str) -> None:
        self.require(root.dtype is dtype, f"{what} is {root.dtype}, not {dtype}")
        for node in walk.nodes(root):
            match node:
                case Var():
                    self.use(node)
                case Op():
                    self.operator(node)
                case Select(condition, then, otherwise):
                    self.require(condition.dtype is BOOL, f"a condition is {condition.dtype}")
                    self.require(then.dtype is otherwise.dtype, f"a select of {then.dtype} and {otherwise.dtype}")
                case Load(tensor, subscripts):
                    self.use(tensor)
                    self.access(tensor, subscripts)
                case Check(value):
                    self.require(value.dtype is I64, f"a checked subscript is {value.dtype}")

    def operator(self, node: Op) -> None:
        if node.name == "uniform":
            self.require(all(arg.dtype is I64 for arg in node.args), "a seed or a coordinate is not int64")
            return
        self.require(node.name in _SIGNATURES, f"there is no operator {node.name}")
        arity, kinds = _SIGNATURES[node.name]
        types = [arg.dtype for arg in node.args]
        alike = node.name in ("shl", "shr") or len(set(types)) == 1
        fits = len(types) == arity and alike and all(_kind(t) in kinds and t.wide is t for t in types)
        self.require(fits, f"{node.name} of {', '.join(map(str, types))}")

    def access(self, tensor: Tensor, subscripts: Sequence[Expr]) -> None:
        self.require(len(subscripts) == len(tensor.shape), f"{tensor.name} has {len(subscripts)} subscripts")
        self.require(all(s.dtype is I64 for s in subscripts), f"a subscript of {tensor.name} is not int64")

    def place(self, tensor: Tensor, subscripts: Sequence[Expr]) -> None:
        self.access(tensor, subscripts)
        for subscript in subscripts:
            self.expression(subscript, I64, "a subscript")

    def axes(self, axes: Sequence[Var]) -> None:
        for a in axes:
            self.require(a.dtype is I64 and a.within is not None and a.within[0] == 0, f"{a.name} is not an axis")
        self.define(*axes)

    def ranges(self, ranges: Sequence[Range]) -> None:
        for r in ranges:
            self.expression(r.lo, I64, "a bound")
            self.expression(r.hi, I64, "a bound")
            self.require(r.index.dtype is I64, f"{r.index.name} is not int64")
            self.define(r.index)

    def whole(self, node: Map | Reduce) -> None:
        target, dtype = node.target, node.target.dtype
        ranges = node.ranges if isinstance(node, Reduce) else ()
        self.axes(node.axes)
        self.require(extents(node.axes) == target.shape, f"the axes do not cover {target.name}")
        self.expression(node.needed, BOOL, "where it is needed")
        self.require(walk.is_harmless(node.needed), "where it is needed cannot be evaluated everywhere")
        self.ranges(ranges)
        if isinstance(node, Reduce):
            if node.gives_position:
                self.require(dtype is I64 and len(ranges) == 1, f"{node.op} needs one range and an int64 target")
                dtype = node.value.dtype
            if node.op == "argsort":
                keyed = walk.variables(node.value, ranges[0].lo, ranges[0].hi)
                self.require(bool(node.axes) and node.axes[-1] not in keyed, "a sort needs an axis of places")
            arithmetic = node.op in ("add", "mul")
            self.require(dtype.wide is dtype and not (arithmetic and dtype is BOOL), f"{node.op} reduces in {dtype}")
        self.expression(node.value, dtype, f"the value of {target.name}")
        self.visible.difference_update(node.axes, (r.index for r in ranges))

    def update(self, node: Update) -> None:
        dtype = node.target.dtype
        self.same(node.base, node.target)
        self.ranges(node.ranges)
        self.expression(node.predicate, BOOL, "the predicate")
        self.use(*[node.base] * (node.base is not node.target))
        self.place(node.base, node.subscripts)
        self.expression(node.value, dtype, f"the value of {node.target.name}")
        self.require(not node.op or (dtype.wide is dtype and dtype is not BOOL), f"a scatter combines in {dtype}")
        self.visible.difference_update(r.index for r in node.ranges)

    def loop(self, loop: Loop) -> Descent[None]:
        self.use(*(carry.initial for carry in loop.carries))
        self.ranges([loop.range])
        self.define(*(carry.current for carry in loop.carries))
        yield self.body(loop.body)
        self.origin = loop.origin
        self.use(*[loop.condition] if loop.condition else [])
        for carry in loop.carries:
            self.use(carry.next)
            self.same(carry.initial, carry.current, carry.next, carry.final)
        self.visible.difference_update([loop.range.index], (c.current for c in loop.carries), *map(writes, loop.body))

    def call(self, call: Call) -> None:
        callee = call.callee
        self.callees.add(callee)
        counts = (len(call.arguments), len(call.results), len(call.updates))
        expected = (len(callee.parameters), len(callee.results), len(callee.updates))
        self.require(counts == expected, f"the arguments, results or updates do not match {callee.name}'s")
        self.require(not (call.axes and call.updates), "a mapped call updates an argument")
        self.axes(call.axes)
        self.expression(call.predicate, BOOL, "the predicate")
        for parameter, argument in zip(callee.parameters, call.arguments):
            self.argument(parameter, argument)
        for result, (name, tensor) in zip(call.results, callee.results):
            wanted = (tensor.dtype, (*extents(call.axes), *tensor.shape))
            self.require(_type(result) == wanted, f"{result.name} does not fit the result {name}")
        for update, view in zip(call.updates, call.updated_views):
            self.same(update, view.tensor)
        self.visible.difference_update(call.axes)

    def argument(self, parameter: Tensor | Var, argument: View | Expr) -> None:
        what = f"the argument for {parameter.name}"
        if isinstance(argument, Expr):
            self.require(isinstance(parameter, Var), f"{what} is not a view")
            self.expression(argument, parameter.dtype, what)
            return
        self.axes(argument.axes)
        self.use(argument.tensor)
        self.place(argument.tensor, argument.subscripts)
        given = (argument.tensor.dtype, extents(argument.axes))
        self.require(isinstance(parameter, Tensor) and _type(parameter) == given, f"{what} does not fit")
        self.visible.difference_update(argument.axes)
