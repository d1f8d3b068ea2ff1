"""A def, callable from Python."""

from __future__ import annotations

import functools
import html
import inspect
from collections.abc import Iterator, Mapping, Sequence
from sys import modules
from typing import Any

from tc import forks
from tc.api import backends, interpreter, notices, records, signatures
from tc.api.binding import Binding, adopted, arrange, bind
from tc.api.dispatch import Dispatcher
from tc.api.dynamic import Dynamic
from tc.api.executable import Executable
from tc.api.gradients import Gradient, Tangent
from tc.api.values import FUNCTIONS, Compilable
from tc.ir.program import Program
from tc.options import Options
from tc.pipeline import front


class Function(Compilable):
    """Compiles itself for each new signature that it is called with."""

    def __init__(self, unit: front.Unit) -> None:
        self.unit = unit
        self.name = self.__name__ = unit.name
        self.parameters = tuple(parameter.name for parameter in unit.parameters)
        self.results = tuple(unit.results)
        self.__doc__ = unit.doc
        self._dispatcher = Dispatcher(unit, casts=True)
        self._torch = modules.get("torch")  # Dynamo copies all of sys.modules to read it, and fails if that changes
        self.handle = str(id(self))
        FUNCTIONS[self.handle] = self

    def __call__(
        self,
        /,
        *args: Any,
        backend: str | None = None,
        outputs: Any = None,
        options: Options | None = None,
        unchecked: bool = False,
        **named: Any,
    ) -> Any:
        """One result comes back bare, several as a tuple and none as `None`."""
        torch = modules.get("torch") if self._torch is None else self._torch
        if torch is not None and torch.compiler.is_dynamo_compiling():
            from tc.api import torch_operator

            return torch_operator.traced(self.handle, args, named, outputs, backend, options, unchecked)
        return self._dispatcher.call(args, named, outputs, backend, options, unchecked)

    def compile(
        self,
        /,
        *args: Any,
        backend: str | None = None,
        arch: str | None = None,
        options: Options | None = None,
        **named: Any,
    ) -> Executable:
        """A `Spec` can stand for an array. With an `arch` such as "sm_90", CUDA needs no GPU.

        Sizes are exact, except that with `dynamic={"L": 4096}` the def's size `L` may be anything up to 4096.
        """
        capacities = None if "dynamic" in self.parameters else named.pop("dynamic", None)
        binding, values = self._bind(args, named, specs=True)
        chosen = backends.choose(backend, binding.home, arch)
        signature = binding.signature(values)
        settled = records.remembered(self.unit, signature, chosen) if options is None else backends.settle(options)
        dynamic, prepared = None, []
        if capacities is not None:
            notices.check(self.unit, signature)
            dynamic = Dynamic(self.unit, signature, capacities)
            prepared = dynamic.prepare(chosen, settled)
        executable = Executable(self.unit, signature, chosen, settled, dynamic)
        if chosen.name != "cuda" or arch is None:
            executable.build(binding.home.device)
            for plan in prepared:
                backends.executor(chosen, plan, binding.home.device)
        return executable

    def inlined(self, /, *args: Any, **named: Any) -> str:
        """The source of one def with no calls, which computes the same for arguments of these types and shapes."""
        return front.inlined_source(self._check(*self._bind(args, named, specs=True)))

    def trace(self, /, *args: Any, **named: Any) -> Iterator[tuple[str, Any]]:
        """The path and value of each statement as it completes, at any depth of calls."""
        binding, values = self._bind(args, named, specs=False)
        return interpreter.trace(self._check(binding, values), binding, values)

    def grad(self, wrt: str | Sequence[str] | None = None) -> Function:
        """A function of the arguments and then a cotangent for each float result, which gives the gradients of `wrt`.

        By default those are the float tensor parameters.
        """
        return _function_of(Gradient.of(self.unit, wrt))

    def jvp(self, wrt: str | Sequence[str] | None = None) -> Function:
        """A function of the arguments and then a tangent for each of `wrt`, which gives the float results' tangents.

        By default `wrt` is the float tensor parameters.
        """
        return _function_of(Tangent.of(self.unit, wrt))

    def tune(
        self,
        /,
        *args: Any,
        seconds: float = 30,
        backend: str | None = None,
        options: Options | None = None,
        progress: bool = True,
        **named: Any,
    ) -> Options:
        """The fastest options found in `seconds`, or until Ctrl-C. Later calls like this one that give none use them.

        `options` is tried first, and its `tf32` and `fast_math` hold for every candidate. No argument is changed.
        """
        with forks.postponed():
            from tc.api.tune import search  # a call has no need of it

        binding, values = self._bind(args, named, specs=False)
        chosen = backends.choose(backend, binding.home)
        try:
            return search.tune(binding, values, chosen, backends.settle(options), seconds, progress).options
        finally:
            self._dispatcher.forget()

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any], specs: bool) -> tuple[Binding, list[Any]]:
        values = adopted(self.unit, arrange(self.unit, args, named))
        return bind(self.unit, values, specs), values

    def _check(self, binding: Binding, values: Sequence[Any]) -> Program:
        return notices.check(self.unit, binding.signature(values)).program

    @property
    def __signature__(self) -> inspect.Signature:
        return signatures.signature_of(self.unit)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(signatures.source_of(self.unit))}</pre>"

    def __repr__(self) -> str:
        return f"<tc.Function {self.name}({', '.join(self.parameters)}) -> ({', '.join(self.results)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _function_of, (self.unit,)


@functools.lru_cache(maxsize=64)  # asking again, as a worker does for each task, keeps the runners
def _function_of(unit: front.Unit) -> Function:
    return Function(unit)
