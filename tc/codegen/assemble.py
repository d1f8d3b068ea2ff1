"""Puts the printed kernels, their buffers and their launches together as a plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tc import resources
from tc.codegen import scratch
from tc.codegen.function import FunctionPrinter
from tc.codegen.names import Names, identifier
from tc.diagnostics import Origin
from tc.ir import build
from tc.ir.expr import Cast, Check, Expr, Tensor, Var
from tc.ir.program import Layout, Program, dense_strides
from tc.loops import Array, HostLoop, Nest, Signature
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

Steps = Sequence[Nest | HostLoop]


@dataclass(frozen=True)
class Dialect:
    arch: str
    printer: type[FunctionPrinter]
    headers: tuple[str, ...]  # under kernels/; those of the primitives that are used follow them
    compiler_options: tuple[str, ...]


def assemble(program: Program, steps: Steps, layouts: Mapping[str, Layout], dialect: Dialect) -> Plan:
    return _Assembly(program, steps, dialect).plan(layouts)


def _nests(steps: Steps) -> Iterator[Nest]:
    for step in steps:
        yield from _nests(step.body) if isinstance(step, HostLoop) else (step,)


def _describe(origin: Origin) -> str:
    calls = "".join(f", in {site.callee} called at {site.span}" for site in reversed(origin.calls))
    return f"{' '.join(origin.span.text.split())[:200]}  # {origin.span}{calls}"


class _Assembly:
    def __init__(self, program: Program, steps: Steps, dialect: Dialect) -> None:
        self.program, self.steps, self.dialect = program, steps, dialect
        self.signatures = {nest: Signature.of(nest) for nest in _nests(steps)}
        self.offsets, self.scratch_bytes = scratch.lay_out(list(self._scratch_uses(steps)))
        self.scalar_names = {p: p.name for p in program.parameters if isinstance(p, Var)}
        self.checks: dict[BoundsCheck, int] = {}
        self.kernels: dict[str, tuple[str, str]] = {}  # name and source, by their text with no names
        self.headers = dict.fromkeys(dialect.headers)
        self.explanations: list[Explanation] = []

    def _scratch_uses(self, steps: Steps) -> Iterator[list[Array]]:
        """What passes into a loop, round it or out of it stays alive for all of the loop."""
        for step in steps:
            if isinstance(step, Nest):
                yield self._temporaries(step)
                continue
            inside = dict.fromkeys(_nests(step.body))
            outside = {a for nest in self.signatures if nest not in inside for a in self._temporaries(nest)}
            held = [a for nest in inside for a in self._temporaries(nest) if a in outside]
            yield from [held, *self._scratch_uses(step.body), held]

    def _temporaries(self, nest: Nest) -> list[Array]:
        signature = self.signatures[nest]
        return [a for a in (*signature.arrays, *(d.array for d in signature.descriptors)) if a.buffer is None]

    def plan(self, layouts: Mapping[str, Layout]) -> Plan:
        launches = self._entries(self.steps)
        special = any(nest.needs_arch_features for nest in self.signatures) and self.dialect.arch[-1].isdigit()
        folder = resources.folder("kernels")
        return Plan(
            arch=self.dialect.arch + "a" * special,
            prelude="\n".join((folder / header).read_text(encoding="utf-8") for header in self.headers),
            kernels=tuple(self.kernels.values()),
            options=self.dialect.compiler_options,
            buffers=tuple(self._buffers(layouts)),
            scalars=tuple(Scalar(p.name, p.dtype.value) for p in self.program.parameters if isinstance(p, Var)),
            launches=launches,
            checks=tuple(self.checks),
            explanations=tuple(self.explanations),
            temporaries=tuple((array.name, array.size * array.dtype.bytes) for array in self.offsets),
        )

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
        return tuple(self._launch(step) if isinstance(step, Nest) else self._repeat(step) for step in steps)

    def _repeat(self, loop: HostLoop) -> Repeat:
        name = loop.range.index.name
        while name in self.scalar_names.values() or name in (p.name for p in self.program.parameters):
            name += "'"
        self.scalar_names[loop.range.index] = name
        repeat = Repeat(name, self._bound(loop.range.lo), self._bound(loop.range.hi), self._entries(loop.body))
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

    def _number_check(self, check: Check) -> int:
        return self.checks.setdefault(BoundsCheck(check.site.message(check.extent), check.site.start), len(self.checks))

    def _launch(self, nest: Nest) -> Launch:
        signature = self.signatures[nest]
        anonymous = self.dialect.printer(nest, signature, Names(anonymous=True), self._number_check)
        anonymous.comments = False
        key = anonymous.function("")
        if key not in self.kernels:
            name = f"{identifier(self.program.name)}_kernel{len(self.kernels)}"
            printer = self.dialect.printer(nest, signature, Names(), self._number_check)
            self.kernels[key] = name, printer.function(name)
            self.headers.update(printer.expressions.headers)
        name = self.kernels[key][0]
        statements = tuple(dict.fromkeys(map(_describe, nest.origins)))
        self.explanations.append(Explanation(name, nest.mapping, statements, nest.bytes_moved, nest.boundary))
        grid, block = (nest.block.extent, 1, 1), (nest.thread.extent, 1, 1)
        return Launch(name, grid, block, anonymous.shared_bytes, tuple(self._arguments(signature)))

    def _pointer(self, array: Array) -> Pointer:
        return Pointer(SCRATCH, self.offsets[array]) if array.buffer is None else Pointer(array.buffer)

    def _arguments(self, signature: Signature) -> Iterator[Argument]:
        yield from map(self._pointer, signature.arrays)
        for d in signature.descriptors:
            start, dtype = self._pointer(d.array), d.array.dtype
            offset = start.offset + d.offset * dtype.bytes
            yield TensorMap(start.buffer, offset, dtype.value, d.dims, d.strides, d.box, d.swizzle)
        yield from (Scalar(self.scalar_names[scalar], scalar.dtype.value) for scalar in signature.scalars)
        if signature.checks:
            yield Pointer(STATUS)
