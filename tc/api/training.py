"""The forward and backward programs behind one signature of a call on tensors that require gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tc import autodiff, sema
from tc.api import notices
from tc.ir import pairing
from tc.ir.expr import Tensor, Var
from tc.ir.program import Program
from tc.pipeline import front, plans
from tc.pipeline.guards import disabled, running, verify
from tc.runtime import cache


@dataclass(frozen=True)
class Derived:
    """A unit whose program the compiler has already made, for one signature."""

    key: str
    script: front.Script = field(compare=False)
    program: Program = field(compare=False)
    doc = ""

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def parameters(self) -> Sequence[front.Parameter]:
        return [front.Slot(parameter.name) for parameter in self.program.parameters]

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.program.results)

    def check(self, arguments: Mapping[str, front.Argument]) -> sema.Checked:
        return sema.Checked(self.program, frozenset(), ())


def instance_key(unit: front.Unit, signature: plans.Signature, constants: frozenset[str]) -> str:
    """Equal only for calls that have the same program."""
    values = [(name, signature.value_of(name)) for name in sorted(constants)]
    return cache.digest([unit.key, repr((signature.described, values))])


class Training:
    """Positions count through the forward program's parameters, and then through its results."""

    def __init__(self, unit: front.Unit, signature: plans.Signature, tracked: Sequence[str]) -> None:
        checked = notices.check(unit, signature)
        given = front.flatten(checked.program)
        flat = pairing.lowered(given)
        names = [parameter.name for parameter in unit.parameters]
        wrt = [p for p in flat.parameters if isinstance(p, Tensor) and p.name in tracked]
        with running("differentiation", unit.name):
            flat, used = autodiff.with_short_tapes(
                flat, wrt, lambda name: int(signature.value_of(name).real), disabled()
            )
            self._split = autodiff.Split(flat, wrt, disabled())
        self.constants = checked.constants | used
        self.arguments = [names.index(parameter.name) for parameter in flat.parameters]  # which the program takes
        self.wrt = [flat.parameters.index(parameter) for parameter in wrt]
        self.result_count = len(flat.results)
        self.differentiable = tuple(self._split.differentiable)
        self._key, self._script = f"{instance_key(unit, signature, self.constants)}{self.wrt}", unit.script
        self._halves: dict[tuple[tuple[int, ...], bool], tuple[Derived, list[int]]] = {}
        forward = self._split.forward
        saved = [tensor for _, tensor in forward.results[self.result_count :]]
        self._values = [*given.parameters, *(tensor for _, tensor in given.results), *saved]  # as the caller has them
        count = len(given.parameters)
        self.forward = self._derived("forward", forward, range(count), range(count, len(self._values)))
        needs = (self.backward(self.differentiable, afresh)[1] for afresh in (False, True))
        kept = sorted(set().union(*needs))
        self.kept_scalars = [
            n for n, parameter in enumerate(given.parameters) if n in kept and isinstance(parameter, Var)
        ]
        self.kept_tensors = [n for n in kept if n not in self.kept_scalars]

    def backward(self, seeded: tuple[int, ...], afresh: bool) -> tuple[Derived, list[int]]:
        """The unit for cotangents of these results, and the positions of what it takes before them.

        `afresh`, it takes nothing that the forward program made, so that differentiating it again misses no path.
        """
        if (seeded, afresh) not in self._halves:
            with running("differentiation", self.forward.name):
                program, inputs = self._split.backward(seeded, afresh)
            taken = [*inputs, *(len(self.arguments) + n for n in seeded)]
            self._halves[seeded, afresh] = self._derived(f"backward{seeded}{afresh}", program, taken, self.wrt), inputs
        return self._halves[seeded, afresh]

    def _derived(self, role: str, program: Program, taken: Sequence[int], made: Sequence[int]) -> Derived:
        """Its parameters and results have the types of the values at these positions."""
        kinds = [self._values[n].dtype.is_complex for n in made]
        program = pairing.raised(program, [self._values[n] for n in taken], kinds)
        verify(program)
        return Derived(f"{self._key}.{role}", self._script, program)
