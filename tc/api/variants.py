"""Units that a transform makes of another: one mapped over a batch, and one with only some of its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tc import sema
from tc.diagnostics import ArgumentError, CallSite
from tc.ir import build
from tc.ir.arguments import ArrayArgument
from tc.ir.expr import Expr, Tensor, Var, axes_for, axis
from tc.ir.program import Call, Program, View
from tc.pipeline import front
from tc.pipeline.guards import verify


@dataclass(frozen=True)
class _Variant:
    primal: front.Unit

    @property
    def name(self) -> str:
        return self.primal.name

    @property
    def doc(self) -> str:
        return self.primal.doc

    @property
    def parameters(self) -> Sequence[front.Parameter]:
        return self.primal.parameters

    @property
    def results(self) -> tuple[str, ...]:
        return self.primal.results

    @property
    def script(self) -> front.Script:
        return self.primal.script


@dataclass(frozen=True)
class Selected(_Variant):
    positions: tuple[int, ...]  # of the results that it gives

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.primal.results[n] for n in self.positions)

    @property
    def key(self) -> str:
        return f"{self.primal.key}.results{self.positions}"

    def check(self, arguments: Mapping[str, front.Argument]) -> sema.Checked:
        checked = self.primal.check(arguments)
        results = tuple(checked.program.results[n] for n in self.positions)
        return replace(checked, program=replace(checked.program, results=results))


@dataclass(frozen=True)
class Mapped(_Variant):
    """A mapped call. The batch is the first axis of each result, and of the arguments named `batched`."""

    batched: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"{self.primal.key}.vmap{self.batched}"

    def check(self, arguments: Mapping[str, front.Argument]) -> sema.Checked:
        arrays = {name: a for name, a in arguments.items() if name in self.batched and isinstance(a, ArrayArgument)}
        members = {name: replace(array, shape=array.shape[1:]) for name, array in arrays.items()}
        try:
            checked = self.primal.check({**arguments, **members})
        except sema.NeedsValue as need:
            if need.parameter not in arrays:
                raise
            cause = f"{need.parameter} decides a shape or a loop, so vmap cannot map over it"
            raise ArgumentError(f"{self.name}: {cause}") from None
        program = self._over(checked.program, arrays[self.batched[0]].shape[0])
        verify(program)
        return replace(checked, program=program)

    def _over(self, callee: Program, length: int) -> Program:
        member = axis("batch", length)
        parameters: list[Tensor | Var] = []
        arguments: list[View | Expr] = []
        for parameter in callee.parameters:
            if isinstance(parameter, Var):
                parameters.append(scalar := replace(parameter))
                arguments.append(scalar)
                continue
            batch, axes = (member,) if parameter.name in self.batched else (), axes_for(parameter.shape)
            parameters.append(tensor := replace(parameter, shape=(length,) * len(batch) + parameter.shape))
            arguments.append(View(tensor, axes, tuple(map(build.subscript, (*batch, *axes)))))
        results = tuple((name, Tensor(name, t.dtype, (length, *t.shape))) for name, t in callee.results)
        site = CallSite("vmap", callee.name, callee.origin.span)
        call = Call(callee, (member,), build.TRUE, tuple(arguments), tuple(t for _, t in results), (), site)
        return replace(callee, parameters=tuple(parameters), body=(call,), results=results)
