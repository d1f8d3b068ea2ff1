"""`Function.grad`: the unit that differentiates another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tc import forks, sema
from tc.diagnostics import ArgumentError, CompileError
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.expr import Tensor, Var
from tc.ir.program import Program
from tc.ir.words import ELEMENTS
from tc.pipeline import front
from tc.pipeline.guards import running, verify
from tc.syntax import tree

_NOT_FLOAT = frozenset(name for name, dtype in ELEMENTS.items() if not dtype.is_float)


@dataclass(frozen=True)
class Gradient:
    """Element types may be known only at a call, so the signature has room for all that could be float."""

    primal: front.Unit
    wrt: tuple[str, ...] | None

    @classmethod
    def of(cls, primal: front.Unit, wrt: str | Sequence[str] | None) -> Gradient:
        for parameter in (parameter for parameter in primal.parameters if parameter.inout):
            assert isinstance(parameter, tree.Parameter)
            cause = f"it updates its inout parameter {parameter.name}; return the new value as a result instead"
            raise CompileError.at(parameter.span, f"{primal.name} cannot be differentiated: {cause}")
        names = wrt if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
        gradient = cls(primal, None if wrt is None else tuple(map(str, names)))
        allowed = [parameter.name for parameter in primal.parameters if _may_be_float(parameter)]
        for n, name in enumerate(gradient.variables):
            if name not in allowed:
                found = f"{name!r} is not a float parameter; it has {', '.join(allowed) or 'none'}"
                raise ArgumentError(f"{primal.name}.grad: {found}")
            if name in gradient.variables[:n]:
                raise ArgumentError(f"{primal.name}.grad: wrt names {name} twice")
        if not gradient.variables:
            raise ArgumentError(f"{primal.name}.grad: there is no float tensor to differentiate by; name a parameter")
        return gradient

    @forks.cached_property
    def variables(self) -> tuple[str, ...]:
        tensors = (p.name for p in self.primal.parameters if _may_be_float(p) and not p.is_scalar)
        return tuple(tensors) if self.wrt is None else self.wrt

    @forks.cached_property
    def cotangents(self) -> dict[str, str]:
        """The parameter for each result that may be float."""
        results = [name for name in self.primal.results if name not in _integer_results(self.primal)]
        return dict(zip(results, _derived(results, [p.name for p in self.primal.parameters])))

    @property
    def name(self) -> str:
        return f"{self.primal.name}_grad"

    @property
    def doc(self) -> str:
        return f"The gradients of {self.primal.name} with respect to {', '.join(self.variables)}."

    @forks.cached_property
    def parameters(self) -> Sequence[front.Parameter]:
        return [*self.primal.parameters, *(front.Slot(name, is_cotangent=True) for name in self.cotangents.values())]

    @forks.cached_property
    def results(self) -> tuple[str, ...]:
        return _derived(self.variables, [parameter.name for parameter in self.parameters])

    @property
    def script(self) -> front.Script:
        return self.primal.script

    @property
    def key(self) -> str:
        return f"{self.primal.key}.grad({self.wrt})"

    def check(self, arguments: Mapping[str, front.Argument]) -> sema.Checked:
        slots = self.cotangents.values()
        checked = self.primal.check({name: value for name, value in arguments.items() if name not in slots})
        wrt = self._wrt(checked.program)
        cotangents = self._seeds(checked.program, {slot: arguments[slot] for slot in slots if slot in arguments})
        flat = front.flatten(checked.program)
        with running("differentiation", self.primal.name):
            from tc import autodiff  # not needed by a warm start

            program = replace(autodiff.gradient(flat, wrt, cotangents), name=self.name)
            verify(program)
        return replace(checked, program=program)

    def _wrt(self, program: Program) -> dict[str, Tensor | Var]:
        parameters = {parameter.name: parameter for parameter in program.parameters}
        found = {}
        for name, result in zip(self.variables, self.results):
            parameter = parameters.get(name)
            if parameter is not None and parameter.dtype.is_float:
                found[result] = parameter
            elif self.wrt is not None:
                cause = (
                    "was left at its default; pass it" if parameter is None else f"is {parameter.dtype}, not a float"
                )
                raise ArgumentError(f"{self.name}: {name} has no gradient, because it {cause}")
        return found

    def _seeds(self, program: Program, given: Mapping[str, front.Argument]) -> dict[int, Tensor | Var]:
        floats = {n: (name, tensor) for n, (name, tensor) in enumerate(program.results) if tensor.dtype.is_float}
        if len(given) != len(floats):
            wanted = f"one cotangent for each float result ({', '.join(name for name, _ in floats.values())})"
            raise ArgumentError(f"{self.name} takes {wanted} after the arguments, but got {len(given)}")
        seeds: dict[int, Tensor | Var] = {}
        for (n, (name, result)), (slot, argument) in zip(floats.items(), given.items()):
            if isinstance(argument, NumberArgument) and not result.shape:
                seeds[n] = Var(slot, result.dtype.wide)
            elif argument == ArrayArgument(result.dtype, result.shape):
                seeds[n] = replace(result, name=slot)
            else:
                found = f"{argument.dtype}{argument.shape}" if isinstance(argument, ArrayArgument) else "a number"
                wanted = f"{result.dtype}{result.shape}, like the result {name}"
                raise ArgumentError(f"{self.name}: the cotangent {slot} must be {wanted}, not {found}")
        return seeds


def _derived(names: Iterable[str], taken: Sequence[str]) -> tuple[str, ...]:
    made: list[str] = []
    for name in names:
        name = f"d{name}"
        while name in taken or name in made:
            name += "_"
        made.append(name)
    return tuple(made)


def _may_be_float(parameter: front.Parameter) -> bool:
    if not isinstance(parameter, tree.Parameter):
        return True
    return parameter.type is not None and parameter.type.element.id not in _NOT_FLOAT


def _integer_results(unit: front.Unit) -> set[str]:
    """The integer results that the source shows to be so, with no arguments."""
    if not isinstance(unit, front.Def):
        return set()
    syntax = unit.definition.syntax
    writes = [(t.name.id, s.op) for s in tree.walk(*syntax.body) if isinstance(s, tree.Assignment) for t in s.targets]
    searched = {name for name, _ in writes} - {name for name, op in writes if not op.startswith("arg")}
    return {r.name for r in syntax.results if (r.type.element.id in _NOT_FLOAT if r.type else r.name in searched)}
