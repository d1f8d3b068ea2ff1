"""An executable that was exported. It runs what its file holds, and compiles nothing."""

from __future__ import annotations

import os
import platform
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, cast

from tc.api.backends import Backend
from tc.api.dispatch import Dispatcher
from tc.diagnostics import ArgumentError, BackendError, CompileError
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.dtypes import DType
from tc.options import Gpu, Options
from tc.pipeline import front, plans
from tc.runtime import archive, cpu, cuda, toolchain


def described(signature: plans.Signature, constants: Container[str]) -> dict[str, str]:
    """What must be the same, for each argument, between exporting and calling."""

    def describe(name: str, argument: front.Argument) -> str:
        if name in constants:
            return str(signature.value_of(name))
        if isinstance(argument, ArrayArgument):
            return f"{argument.dtype.value}{list(argument.shape)}"
        return "a number" if isinstance(argument, NumberArgument) else str(getattr(argument, "name", argument))

    return {name: describe(name, argument) for name, argument in signature.arguments.items()}


def machine_of(backend: Backend) -> dict[str, Any]:
    """What its code needs."""
    if isinstance(backend.target, Gpu):
        return {"gpu": f"sm_{backend.target.capability}"}
    return {"system": f"{platform.system()} on {platform.machine()}", "extensions": toolchain.extensions()}


def _require(path: Path, needed: Mapping[str, Any], backend: Backend) -> None:
    found = machine_of(backend)
    for key in ("gpu", "system"):
        if needed.get(key) != found.get(key):
            raise BackendError(f"{path} was built for {needed[key]}, and this is {found[key]}; export it for this one")
    if missing := [name for name in needed.get("extensions", ()) if name not in found["extensions"]]:
        cause = f"was built for a processor with {', '.join(missing)}, which this one lacks"
        raise BackendError(f"{path} {cause}; export it on one like this")


class _Parameter(NamedTuple):
    name: str
    inout: bool
    is_def: bool
    is_scalar: bool
    has_default: bool


@dataclass(frozen=True, eq=False)
class _Unit:
    name: str
    parameters: tuple[_Parameter, ...]
    results: tuple[str, ...]
    script: Any = field(default_factory=lambda: SimpleNamespace(warned=set()))

    def check(self, arguments: object) -> NoReturn:
        raise ArgumentError(f"{self.name} was loaded as machine code, so it cannot be differentiated or traced")

    @property
    def key(self) -> NoReturn:
        self.check({})


class LoadedExecutable:
    """Made by `tc.load_executable`. Callable as the executable that was exported."""

    def __init__(self, path: Path) -> None:
        manifest, self._images = archive.read(path)
        try:
            self.name, self.backend, self.__doc__ = manifest["name"], manifest["backend"], manifest["doc"]
            unit = _Unit(self.name, tuple(_Parameter(*p) for p in manifest["parameters"]), tuple(manifest["results"]))
            self._variants, self._constants = manifest["variants"], frozenset(manifest["constants"])
            self._calls = {frozenset(arguments.items()): call for arguments, call in manifest["calls"]}
            self._ends = manifest["calls"][0][0], manifest["calls"][-1][0]
            if lost := {name for own in self._variants for name in own["code"].values()} - self._images.keys():
                raise KeyError(min(lost))
        except (LookupError, TypeError, AttributeError) as error:
            raise archive.damaged(path, repr(error)) from None
        self.parameters, self.results = tuple(p.name for p in unit.parameters), unit.results
        backend = Backend(self.backend, cpu.host() if self.backend == "cpu" else cuda.target(None), only_dense=True)
        _require(path, manifest["machine"], backend)
        self._dispatcher = Dispatcher(cast(front.Unit, unit), backend, planner=self._planned)
        self._options = Options()

    def __call__(self, /, *args: Any, outputs: Any = None, unchecked: bool = False, **named: Any) -> Any:
        """Arrays that are not dense and aligned are copied."""
        return self._dispatcher.call(args, named, outputs, None, self._options, unchecked)

    def _planned(self, unit: front.Unit, signature: plans.Signature, *_: object) -> plans.Planned:
        given = described(signature, self._constants)
        if (call := self._calls.get(frozenset(given.items()))) is None:
            raise self._misfit(given)
        if "error" in call:
            raise CompileError(call["error"], *call["where"]) if call["where"] else ArgumentError(call["error"])
        variant, changes = self._variants[call["variant"]], dict(call["changes"])
        plan = archive.rebuilt(variant["plan"], (changes.get(n, leaf) for n, leaf in enumerate(variant["leaves"])))
        for scalar in plan.scalars:
            value = getattr(signature.arguments.get(scalar.scalar), "value", 0)
            if isinstance(value, complex) or (isinstance(value, float) and not DType(scalar.dtype).is_float):
                raise ArgumentError(f"{self.name}: {scalar.scalar} is {scalar.dtype}, and cannot take {value}")
        images = {kernel: self._images[member] for kernel, member in variant["code"].items()}
        return plans.Planned(self._constants, frozenset(call["read"]), (), replace(plan, images=images))

    def _misfit(self, given: Mapping[str, str]) -> ArgumentError:
        def text(arguments: Mapping[str, str], names: list[str]) -> str:
            return ", ".join(f"{name} = {arguments.get(name, 'its default')}" for name in names)

        least, most = self._ends
        fixed = [n for n in self.parameters if least.get(n) == most.get(n) != given.get(n)]
        names = fixed[:1] or [n for n in self.parameters if least.get(n) != most.get(n)]
        wanted = " up to ".join(dict.fromkeys([text(least, names), text(most, names)]))
        return ArgumentError(f"{self.name} was exported for {wanted}, not {text(given, names)}")

    def __repr__(self) -> str:
        return f"<tc.LoadedExecutable {self.name}({', '.join(self.parameters)}) for {self.backend}>"


def load_executable(path: str | os.PathLike[str]) -> LoadedExecutable:
    """The file holds native code, so it needs the same trust as a shared library."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load_executable takes the path of a file, not {type(path).__name__}")
    return LoadedExecutable(Path(path))
