"""`Function.grad` and `Function.jvp`: the units that differentiate another."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

from tc import forks, sema
from tc.diagnostics import ArgumentError, CompileError
from tc.ir import pairing
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.expr import Tensor, Var
from tc.ir.pairing import Parameter
from tc.ir.program import Program
from tc.pipeline import front
from tc.pipeline.guards import disabled, running, verify
from tc.syntax import tree

Arguments = Mapping[str, front.Argument]


@dataclass(frozen=True)
class Derivative(abc.ABC):
    """Takes the primal's arguments and then seeds: tangents or cotangents.

    Element types may be known only at a call, so the signature has room for all that could be float.
    """

    primal: front.Unit
    wrt: tuple[str, ...] | None
    method: ClassVar[str]
    seed: ClassVar[str]  # what a seed is called
    owner: ClassVar[str]  # and what it belongs to

    @classmethod
    def of(cls, primal: front.Unit, wrt: str | Sequence[str] | None) -> Self:
        for parameter in (parameter for parameter in primal.parameters if parameter.inout):
            assert isinstance(parameter, tree.Parameter)
            cause = f"it updates its inout parameter {parameter.name}; return the new value as a result instead"
            raise CompileError.at(parameter.span, f"{primal.name} cannot be differentiated: {cause}")
        names = wrt if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
        unit, caller = cls(primal, None if wrt is None else tuple(map(str, names))), f"{primal.name}.{cls.method}"
        allowed = [parameter.name for parameter in primal.parameters if _may_be_float(parameter)]
        for n, name in enumerate(unit.variables):
            if name not in allowed:
                found = f"{name!r} is not a float parameter; it has {', '.join(allowed) or 'none'}"
                raise ArgumentError(f"{caller}: {found}")
            if name in unit.variables[:n]:
                raise ArgumentError(f"{caller}: wrt names {name} twice")
        if not unit.variables:
            raise ArgumentError(f"{caller}: there is no float tensor to differentiate by; name a parameter")
        return unit

    @forks.cached_property
    def variables(self) -> tuple[str, ...]:
        tensors = (p.name for p in self.primal.parameters if _may_be_float(p) and not p.is_scalar)
        return tuple(tensors) if self.wrt is None else self.wrt

    @forks.cached_property
    def outcomes(self) -> tuple[str, ...]:
        """The primal's results that may be float."""
        return tuple(name for name in self.primal.results if name not in _integer_results(self.primal))

    @property
    @abc.abstractmethod
    def _ends(self) -> tuple[Sequence[str], Sequence[str]]:
        """What the seeds belong to, and what the results do."""

    @abc.abstractmethod
    def _derive(self, flat: Program, arguments: Arguments, given: Arguments) -> tuple[Program, frozenset[str]]:
        """From the primal's arguments and the seeds. Also gives the numbers whose values it has used."""

    @property
    def name(self) -> str:
        return f"{self.primal.name}_{self.method}"

    @forks.cached_property
    def parameters(self) -> Sequence[front.Parameter]:
        seeds = _derived(self._ends[0], [parameter.name for parameter in self.primal.parameters])
        return [*self.primal.parameters, *(front.Slot(name, is_cotangent=True) for name in seeds)]

    @forks.cached_property
    def results(self) -> tuple[str, ...]:
        return _derived(self._ends[1], [parameter.name for parameter in self.parameters])

    @property
    def script(self) -> front.Script:
        return self.primal.script

    @property
    def key(self) -> str:
        return f"{self.primal.key}.{self.method}({self.wrt})"

    def check(self, arguments: Arguments) -> sema.Checked:
        slots = [slot.name for slot in self.parameters[len(self.primal.parameters) :]]
        checked = self.primal.check({name: value for name, value in arguments.items() if name not in slots})
        flat = front.flatten(checked.program)
        with running("differentiation", self.primal.name):
            program, used = self._derive(
                flat, arguments, {slot: arguments[slot] for slot in slots if slot in arguments}
            )
            verify(program)
        return replace(checked, program=replace(program, name=self.name), constants=checked.constants | used)

    def _wrt(self, program: Program) -> dict[str, Tensor | Var]:
        parameters = {parameter.name: parameter for parameter in program.parameters}
        found = {}
        for name in self.variables:
            parameter = parameters.get(name)
            if parameter is not None and parameter.dtype.is_float:
                found[name] = parameter
            elif self.wrt is not None:
                cause = (
                    "was left at its default; pass it" if parameter is None else f"is {parameter.dtype}, not a float"
                )
                raise ArgumentError(f"{self.name}: {name} has no gradient, because it {cause}")
        return found

    def _seeds(self, owners: Mapping[str, Tensor | Var], given: Arguments) -> list[Tensor | Var]:
        if len(given) != len(owners):
            wanted = f"one {self.seed} for each float {self.owner} ({', '.join(owners)})"
            raise ArgumentError(f"{self.name} takes {wanted} after the arguments, but got {len(given)}")
        seeds: list[Tensor | Var] = []
        for (name, owner), (slot, argument) in zip(owners.items(), given.items()):
            shape = owner.shape if isinstance(owner, Tensor) else ()
            is_number = isinstance(argument, NumberArgument) and not shape
            if is_number and (owner.dtype.is_complex or not isinstance(getattr(argument, "value", 0), complex)):
                seeds.append(Var(slot, owner.dtype.wide))
            elif argument == ArrayArgument(owner.dtype, shape):
                seeds.append(Tensor(slot, owner.dtype, shape))
            else:
                found = f"{argument.dtype}{argument.shape}" if isinstance(argument, ArrayArgument) else "a number"
                wanted = f"{owner.dtype}{shape}, like the {self.owner} {name}"
                raise ArgumentError(f"{self.name}: the {self.seed} {slot} must be {wanted}, not {found}")
        return seeds


class Gradient(Derivative):
    method, seed, owner = "grad", "cotangent", "result"

    @property
    def doc(self) -> str:
        return f"The gradients of {self.primal.name} with respect to {', '.join(self.variables)}."

    @property
    def _ends(self) -> tuple[Sequence[str], Sequence[str]]:
        return self.outcomes, self.variables

    def _derive(self, flat: Program, arguments: Arguments, given: Arguments) -> tuple[Program, frozenset[str]]:
        from tc import autodiff  # not needed by a warm start

        names, floats = dict(zip(self.variables, self.results)), _float_results(flat)
        wrt = {names[name]: parameter for name, parameter in self._wrt(flat).items()}
        seeds = self._seeds(dict(flat.results[n] for n in floats.values()), given)
        real, pairs = _lowered(flat, seeds)
        by = {name: pairs[parameter] for name, parameter in wrt.items()}
        real, used = autodiff.with_short_tapes(real, list(by.values()), partial(_count, arguments), disabled())
        made = autodiff.gradient(real, by, {n: pairs[seed] for n, seed in zip(floats.values(), seeds)}, disabled())
        return pairing.raised(made, list(pairs), [parameter.dtype.is_complex for parameter in wrt.values()]), used


class Tangent(Derivative):
    method, seed, owner = "jvp", "tangent", "parameter"

    @property
    def doc(self) -> str:
        return f"The tangents of the results of {self.primal.name}, given those of {', '.join(self.variables)}."

    @property
    def _ends(self) -> tuple[Sequence[str], Sequence[str]]:
        return self.variables, self.outcomes

    def _derive(self, flat: Program, arguments: Arguments, given: Arguments) -> tuple[Program, frozenset[str]]:
        from tc import autodiff  # not needed by a warm start

        names, wrt = dict(zip(self.outcomes, self.results)), self._wrt(flat)
        seeds = self._seeds(wrt, given)
        real, pairs = _lowered(flat, seeds)
        results = {names[name]: n for name, n in _float_results(flat).items()}
        made = autodiff.tangent(real, {pairs[p]: pairs[seed] for p, seed in zip(wrt.values(), seeds)}, results)
        kinds = [flat.results[n][1].dtype.is_complex for n in results.values()]
        return pairing.raised(made, list(pairs), kinds), frozenset()


def _lowered(flat: Program, seeds: Sequence[Parameter]) -> tuple[Program, dict[Parameter, Parameter]]:
    """With what stands for each parameter and seed. The gradient of a pair of reals is PyTorch's complex one."""
    real = pairing.lowered(flat)
    return real, dict(zip((*flat.parameters, *seeds), (*real.parameters, *map(pairing.pair_like, seeds))))


def _count(arguments: Arguments, name: str) -> int:
    if not isinstance(argument := arguments[name], NumberArgument):
        raise sema.NeedsValue(name)
    return int(argument.value.real)


def _float_results(program: Program) -> dict[str, int]:
    return {name: n for n, (name, tensor) in enumerate(program.results) if tensor.dtype.is_float}


def _derived(names: Iterable[str], taken: Sequence[str]) -> tuple[str, ...]:
    made: list[str] = []
    for name in names:
        name = f"d{name}"
        while name in taken or name in made:
            name += "_"
        made.append(name)
    return tuple(made)


def _is_integral(type_: tree.Type) -> bool:
    return type_.dtype is not None and not type_.dtype.is_float


def _may_be_float(parameter: front.Parameter) -> bool:
    if not isinstance(parameter, tree.Parameter):
        return True
    return parameter.type is not None and not _is_integral(parameter.type)


def _integer_results(unit: front.Unit) -> set[str]:
    """The integer results that the source shows to be so, with no arguments."""
    if not isinstance(unit, front.Def):
        return set()
    syntax = unit.definition.syntax
    writes = [(t.name.id, s.op) for s in tree.walk(*syntax.body) if isinstance(s, tree.Assignment) for t in s.targets]
    searched = {name for name, _ in writes} - {name for name, op in writes if not op.startswith("arg")}
    return {r.name for r in syntax.results if (_is_integral(r.type) if r.type else r.name in searched)}
