"""A function compiled for one signature, and the views of what was made."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from tc.api import backends, explain, export, runners
from tc.api.backends import Backend
from tc.api.binding import adopted, arrange, bind
from tc.api.dispatch import Dispatcher, specialise
from tc.api.dynamic import Dynamic
from tc.api.values import Spec
from tc.diagnostics import ArgumentError
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.options import Gpu, Options
from tc.pipeline import classes, front, plans
from tc.plan import Plan
from tc.runtime import nvrtc, sizes


class Executable:
    """Made by `Function.compile`. Callable on arguments of the same types, constants and fixed sizes."""

    def __init__(
        self,
        unit: front.Unit,
        signature: plans.Signature,
        backend: Backend,
        options: Options,
        dynamic: Dynamic | None = None,
    ) -> None:
        self.name = unit.name
        self.backend = backend.name
        self.options = options
        self._unit = unit
        self._backend = backend
        planner = classes.general if dynamic else plans.plan
        self._found = specialise(unit, signature, backend, options, planner)
        self._signature = signature.keeping(self._found.constants | self._found.read)
        self._dynamic = dynamic and dynamic.like(self._signature)
        self._expected = self._outline(signature)
        self._dispatcher = Dispatcher(unit, backend, self._admit, planner=planner)

    def __call__(self, /, *args: Any, outputs: Any = None, unchecked: bool = False, **named: Any) -> Any:
        """Arrays whose strides or alignment differ from those compiled for get kernels of their own."""
        return self._dispatcher.call(args, named, outputs, None, self.options, unchecked)

    def at(self, /, *args: Any, **named: Any) -> Executable:
        """The executable for these arguments, or `Spec`s. Its plan has their shapes, and passes sizes as values."""
        values = adopted(self._unit, arrange(self._unit, args, named))
        signature = bind(self._unit, values, specs=True).signature(values)
        self._admit(signature)
        return Executable(self._unit, signature, self._backend, self.options, self._dynamic)

    def _outline(self, signature: plans.Signature) -> Mapping[str, str]:
        return _outline(signature, self._found.constants, self._dynamic.free if self._dynamic else lambda *_: False)

    def _admit(self, signature: plans.Signature) -> None:
        given = self._outline(signature)
        for name in (parameter.name for parameter in self._unit.parameters):
            expected, found = (outline.get(name, "its default") for outline in (self._expected, given))
            if expected != found:
                raise ArgumentError(f"{self.name} was compiled for {name} = {expected}, not {found}")
        if self._dynamic:
            self._dynamic.admit(signature)

    def build(self, device: int | None = None) -> None:
        """Makes the machine code now, so that the first call finds it in the cache."""
        if isinstance(self._found, plans.Planned):
            backends.executor(self._backend, self._found.plan, device)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes one file of machine code, for `tc.load_executable`. With `dynamic`, every size is checked first."""
        signatures = self._dynamic.signatures() if self._dynamic else [self._signature]
        export.export(path, self._unit, signatures, self._backend, self.options, general=self._dynamic is not None)

    @property
    def result_specs(self) -> tuple[Spec, ...]:
        return tuple(Spec(result.shape, result.dtype.value) for result in runners.result_types(self._found))

    @property
    def source(self) -> str:
        """CUDA or C; for the reference back end, TC."""
        if isinstance(self._found, plans.Checked):
            return front.inlined_source(self._found.program)
        return self._found.plan.source

    @property
    def scratch_bytes(self) -> int:
        """What a call allocates for temporaries."""
        return sizes.scratch_bytes(self._plan())

    @property
    def plan(self) -> dict[str, Any]:
        """Everything that a host needs to launch it, ready for `json.dump`."""
        return self._plan().to_json()

    @property
    def schedule(self) -> str:
        """The loop nests, before they are printed as CUDA or C."""
        self._plan()
        assert self._backend.target is not None
        return plans.describe_schedule(self._unit, self._signature, self._backend.target, self.options)

    @property
    def ptx(self) -> str:
        """Needs NVRTC, but no GPU."""
        if not isinstance(self._backend.target, Gpu):
            raise ArgumentError(f'the {self.backend} back end has no PTX; compile with backend="cuda"')
        return nvrtc.ptx(self._plan())

    def explain(self) -> str:
        """Each kernel: what was fused into it, its mapping and any slow path, and why it ends where it does."""
        if isinstance(self._found, plans.Checked):
            return f"{self.name} on the reference back end: no kernels; NumPy evaluates each statement in turn\n"
        return explain.explain(self.name, self._found.plan)

    def _plan(self) -> Plan:
        if isinstance(self._found, plans.Checked):
            raise ArgumentError("the reference back end makes no kernels, and so no plan; compile for another")
        return self._found.plan

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={described}" for name, described in self._expected.items())
        return f"<tc.Executable {self.name}({arguments}) for {self.backend}>"


def _outline(
    signature: plans.Signature, constants: frozenset[str], free: Callable[[str, int], bool]
) -> Mapping[str, str]:
    """What must be the same, for each argument, between compiling and calling."""

    def describe(name: str, argument: front.Argument) -> str:
        match argument:
            case ArrayArgument(dtype, shape) if shape:
                return f"{dtype.value}[{', '.join('*' if free(name, n) else str(e) for n, e in enumerate(shape))}]"
            case ArrayArgument() | NumberArgument():
                return str(signature.value_of(name)) if name in constants else "a scalar"
            case front.Def():
                return f"{argument.name} of program {argument.script.key[:8]}"
        return str(argument)

    return {name: describe(name, argument) for name, argument in signature.arguments.items()}
