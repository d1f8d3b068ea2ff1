"""Puts the printed kernels, their buffers and their launches together as a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tc import resources
from tc.codegen import scratch
from tc.codegen.function import FunctionPrinter
from tc.codegen.names import Names, identifier
from tc.diagnostics import Origin
from tc.ir import build
from tc.ir.expr import Cast, Check, Expr, Site, Tensor, Var
from tc.ir.program import Layout, Program, dense_strides
from tc.loops import Array, Comment, HostLoop, Instance, Nest, instructions
from tc.plan import (
    SCRATCH,
    STATUS,
    Argument,
    Bound,
    BoundsCheck,
    Buffer,
    Explanation,
    Launch,
    Plan,
    Pointer,
    Repeat,
    Role,
    Scalar,
    TensorMap,
)

Steps = Sequence[Instance | HostLoop]


@dataclass(frozen=True)
class Dialect:
    arch: str
    printer: type[FunctionPrinter]
    headers: tuple[str, ...]  # under kernels/; those of the primitives that are used follow them
    compiler_options: tuple[str, ...]


def assemble(program: Program, steps: Steps, layouts: Mapping[str, Layout], dialect: Dialect) -> Plan:
    return _Assembly(program, steps, dialect).plan(layouts)


def _instances(steps: Steps) -> Iterator[Instance]:
    for step in steps:
        yield from _instances(step.body) if isinstance(step, HostLoop) else (step,)


def _describe(origin: Origin) -> str:
    calls = "".join(f", in {site.callee} called at {site.span}" for site in reversed(origin.calls))
    return f"{' '.join(origin.span.text.split())[:200]}  # {origin.span}{calls}"


def _temporaries(instance: Instance) -> list[Array]:
    return [symbol for symbol in instance.symbols if isinstance(symbol, Array) and symbol.buffer is None]


def _length(nest: Nest) -> int:
    return sum(not isinstance(instruction, Comment) for instruction in instructions(nest.body))


@dataclass(frozen=True)
class _Function:
    name: str
    source: str
    shared_bytes: int


class _Assembly:
    def __init__(self, program: Program, steps: Steps, dialect: Dialect) -> None:
        self.program, self.steps, self.dialect = program, steps, dialect
        self.instances = list(_instances(steps))
        self.lengths = Counter(map(_length, {instance.nest for instance in self.instances}))
        self.offsets, self.scratch_bytes = scratch.lay_out(list(self._scratch_uses(steps)))
        self.scalar_names = {p: p.name for p in program.parameters if isinstance(p, Var)}
        self.checks: dict[BoundsCheck, int] = {}
        self.printed: dict[tuple[Nest, tuple[int, ...]], _Function] = {}  # by nest and the numbers of its checks
        self.functions: dict[Hashable, _Function] = {}
        self.headers = dict.fromkeys(dialect.headers)
        self.explanations: list[Explanation] = []

    def _scratch_uses(self, steps: Steps) -> Iterator[list[Array]]:
        """What passes into a loop, round it or out of it stays alive for all of the loop."""
        for step in steps:
            if isinstance(step, Instance):
                yield _temporaries(step)
                continue
            inside = dict.fromkeys(_instances(step.body))
            outside = {a for instance in self.instances if instance not in inside for a in _temporaries(instance)}
            held = [a for instance in inside for a in _temporaries(instance) if a in outside]
            yield from [held, *self._scratch_uses(step.body), held]

    def plan(self, layouts: Mapping[str, Layout]) -> Plan:
        launches = self._entries(self.steps)
        special = any(i.nest.needs_arch_features for i in self.instances) and self.dialect.arch[-1].isdigit()
        folder = resources.folder("kernels")
        return Plan(
            arch=self.dialect.arch + "a" * special,
            prelude="\n".join((folder / header).read_text(encoding="utf-8") for header in self.headers),
            kernels=tuple((function.name, function.source) for function in self.functions.values()),
            options=self.dialect.compiler_options,
            buffers=tuple(self._buffers(layouts)),
            scalars=tuple(Scalar(p.name, p.dtype.value) for p in self.program.parameters if isinstance(p, Var)),
            launches=launches,
            checks=tuple(self.checks),
            explanations=tuple(self.explanations),
            temporaries=tuple((array.name, array.size * array.dtype.bytes) for array in self.offsets),
            purposes=tuple(self._purposes()),
            warnings=tuple(o.describe(r.text) for i in self.instances for o, r in i.remarks if r.warns),
            regions=tuple((offset, self._factors(array)) for array, offset in self.offsets.items()),
        )

    def _purposes(self) -> Iterator[str]:
        users: dict[Array, list[int]] = {array: [] for array in self.offsets}
        for n, instance in enumerate(self.instances):
            for array in _temporaries(instance):
                users[array].append(n)
        for first, *later in users.values():
            cause = f", because {boundary}" if (boundary := self.instances[first].boundary) else ""
            yield f"from kernel {first + 1} to {later[-1] + 1}{cause}" if later else f"within kernel {first + 1}"

    def _factors(self, array: Array) -> tuple[Bound, ...]:
        return array.dtype.bytes, *(map(self._bound, array.packing.lengths) if array.packing else [array.size])

    def _buffers(self, layouts: Mapping[str, Layout]) -> Iterator[Buffer]:
        updated = {parameter for parameter, _ in self.program.updates}
        for p in self.program.parameters:
            if isinstance(p, Tensor):
                layout = layouts.get(p.name) or Layout(dense_strides(p.shape))
                strides = None if layout.strides == dense_strides(p.shape) else layout.strides
                role: Role = "inout" if p in updated else "input"
                yield Buffer(p.name, role, p.dtype.value, p.shape, False, strides, layout.misalignment)
        for name, tensor in self.program.results:
            yield Buffer(name, "output", tensor.dtype.value, tensor.shape)
        if self.offsets:
            yield Buffer(SCRATCH, "scratch", "uint8", (self.scratch_bytes,))
        if self.checks:
            yield Buffer(STATUS, "output", "uint64", (1,), zeroed=True)

    def _entries(self, steps: Steps) -> tuple[Launch | Repeat, ...]:
        return tuple(self._launch(step) if isinstance(step, Instance) else self._repeat(step) for step in steps)

    def _repeat(self, loop: HostLoop) -> Repeat:
        name = loop.range.index.name
        while name in self.scalar_names.values() or name in (p.name for p in self.program.parameters):
            name += "'"
        self.scalar_names[loop.range.index] = name
        start, stop = self._bound(loop.range.lo), self._bound(loop.range.hi)
        flag = self._pointer(loop.flag) if loop.flag else None
        repeat = Repeat(name, start, stop, self._entries(loop.body), loop.period, flag)
        del self.scalar_names[loop.range.index]
        return repeat

    def _bound(self, e: Expr) -> Bound:
        form = build.linear(e)
        terms = {}
        for term, factor in form.terms.items():
            scalar = term.value if isinstance(term, Cast) else term
            assert isinstance(scalar, Var), "a loop's bounds are linear in scalars"
            terms[self.scalar_names[scalar]] = factor
        return {**terms, "1": form.constant} if terms else form.constant

    def _number_check(self, site: Site, extent: int) -> int:
        return self.checks.setdefault(BoundsCheck(site.message(extent), site.start), len(self.checks))

    def _launch(self, instance: Instance) -> Launch:
        nest = instance.nest
        sites = dict.fromkeys((check.site, check.extent) for check in nest.signature.checks)
        numbers = {(site, extent): self._number_check(instance.actual(site), extent) for site, extent in sites}
        key = nest, tuple(numbers.values())
        if key not in self.printed:
            self.printed[key] = self._function(nest, numbers)
        function = self.printed[key]
        statements = tuple(dict.fromkeys(map(_describe, instance.origins)))
        slow = tuple(f"{_describe(origin)}\n  {remark.text}" for origin, remark in instance.remarks)
        told = function.name, nest.mapping, statements, instance.bytes_moved, instance.boundary, slow, instance.order
        self.explanations.append(Explanation(*told, instance.numbers))
        grid, block = (nest.block.extent, 1, 1), (nest.thread.extent, 1, 1)
        return Launch(function.name, grid, block, function.shared_bytes, tuple(self._arguments(instance)))

    def _function(self, nest: Nest, numbers: Mapping[tuple[Site, int], int]) -> _Function:
        """Kernels that differ can still come out alike, and then they are one function, known by its text."""

        def number(check: Check) -> int:
            return numbers[check.site, check.extent]

        key: Hashable = nest, *numbers.values()
        if self.lengths[_length(nest)] > 1:
            anonymous = self.dialect.printer(nest, nest.signature, Names(anonymous=True), number)
            anonymous.comments = False
            key = anonymous.function("")
        if key not in self.functions:
            name = f"{identifier(self.program.name)}_kernel{len(self.functions)}"
            printer = self.dialect.printer(nest, nest.signature, Names(), number)
            self.functions[key] = _Function(name, printer.function(name), printer.shared_bytes)
            self.headers.update(printer.expressions.headers)
        return self.functions[key]

    def _pointer(self, array: Array) -> Pointer:
        return Pointer(SCRATCH, self.offsets[array]) if array.buffer is None else Pointer(array.buffer)

    def _arguments(self, instance: Instance) -> Iterator[Argument]:
        signature = instance.nest.signature
        yield from (self._pointer(instance.actual(array)) for array in signature.arrays)
        for d in signature.descriptors:
            start, dtype = self._pointer(instance.actual(d.array)), d.array.dtype
            offset = start.offset + d.offset * dtype.bytes
            yield TensorMap(start.buffer, offset, dtype.value, d.dims, d.strides, d.box, d.swizzle)
        yield from (Scalar(self.scalar_names[instance.actual(s)], s.dtype.value) for s in signature.scalars)
        if signature.checks:
            yield Pointer(STATUS)
