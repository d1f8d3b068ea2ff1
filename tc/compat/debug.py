"""The old global switches. Those that have a meaning here print a stage of each new compilation."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from tc.api import Function
from tc.diagnostics import ArgumentError
from tc.options import Options

switched_on: set[str] = set()


def switch(name: str, on: object = True) -> None:
    if on:
        switched_on.add(name)
    else:
        switched_on.discard(name)


debug_halide = functools.partial(switch, "debug_halide")
debug_lang = functools.partial(switch, "debug_lang")
debug_tc_mapper = functools.partial(switch, "debug_tc_mapper")
debug_tuner = functools.partial(switch, "debug_tuner")
dump_cuda = functools.partial(switch, "dump_cuda")
dump_ptx = functools.partial(switch, "dump_ptx")
llvm_flags = functools.partial(switch, "llvm_flags")
logtostderr = functools.partial(switch, "logtostderr")
nvcc_flags = functools.partial(switch, "nvcc_flags")


def cuda_compiler(name: str) -> None:
    """NVRTC is used whichever is named."""
    if name not in ("nvrtc", "llvm", "nvcc"):
        raise ArgumentError(f"cuda_compiler is 'nvrtc', 'llvm' or 'nvcc', not {name!r}")


def set_debug_flags(**flags: bool) -> None:
    """Switches on those given as true, and all others off."""
    switched_on.clear()
    switched_on.update(name for name, on in flags.items() if on)


def global_debug_init(words: Sequence[str]) -> None:
    """From words such as `--dump_cuda=true`."""
    for name, _, value in (word.lstrip("-").partition("=") for word in words if word.startswith("-")):
        switch(name, value.lower() not in ("false", "0"))


def shows_progress() -> bool:
    """Scripts assign to `SILENT` in the module that they import, so that is where it is read."""
    return "debug_tuner" in switched_on or not getattr(sys.modules.get("tensor_comprehensions"), "SILENT", False)


def dump(function: Function, inputs: Sequence[Any], options: Options | None) -> None:
    if "debug_lang" in switched_on:
        print(function.inlined(*inputs))
    if "debug_tc_mapper" in switched_on:
        print(function.compile(*inputs, options=options).schedule)
    if switched_on & {"dump_cuda", "dump_ptx"}:
        executable = function.compile(*inputs, options=options)
        if executable.backend != "cuda":
            executable = function.compile(*inputs, backend="cuda", arch="sm_90")
        if "dump_cuda" in switched_on:
            print(executable.source)
        if "dump_ptx" in switched_on:
            print(executable.ptx)
