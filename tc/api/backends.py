"""The back ends: which one a call gets, what it compiles for, and what executes its plans."""

from __future__ import annotations

from dataclasses import dataclass

from tc.api import notices
from tc.diagnostics import ArgumentError, BackendError
from tc.options import Cpu, Gpu, Options
from tc.plan import Plan
from tc.runtime import cpu, cuda, simulator, toolchain
from tc.runtime.executor import Executor
from tc.runtime.places import Place

NAMES = ("cuda", "cpu", "simulator", "reference")


@dataclass(frozen=True)
class Backend:
    name: str
    target: Gpu | Cpu | None  # `None` for the reference, which has no plan
    only_dense: bool = False  # it has kernels for no other layout


def choose(name: str | None, home: Place, arch: str | None = None) -> Backend:
    if name is None:
        name = "cuda" if home.device is not None or arch is not None else _host_default()
    if not isinstance(name, str) or name not in NAMES:
        raise ArgumentError(f"backend is one of {', '.join(map(repr, NAMES))}, not {name!r}")
    if arch is not None and name not in ("cuda", "simulator"):
        raise ArgumentError(f"arch names a GPU, so it means nothing to the {name} back end")
    if name == "reference":
        return Backend(name, None)
    if name == "cpu":
        return Backend(name, cpu.host())
    if arch is not None or name == "simulator":
        return Backend(name, Gpu() if arch is None else Gpu(arch))
    return Backend(name, cuda.target(home.device))


def _host_default() -> str:
    try:
        toolchain.find("c")
    except BackendError as error:
        notices.warn(f'using the "reference" back end, which is slow, because {error}')
        return "reference"
    return "cpu"


def settle(options: Options | None) -> Options:
    if options is not None and not isinstance(options, Options):
        raise ArgumentError(f"options is a tc.Options, not a {type(options).__name__}")
    return options or Options()


def executor(backend: Backend, plan: Plan, device: int | None) -> Executor:
    if backend.name == "cpu":
        return cpu.CpuExecutor(plan)
    if backend.name == "simulator":
        return simulator.SimulatorExecutor(plan)
    return cuda.CudaExecutor(plan, cuda.current_device() if device is None else device)
