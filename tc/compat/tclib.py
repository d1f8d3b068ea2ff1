"""The lower level of the last interface, in which inputs and outputs are tuples. It records no gradients."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tc.api.binding import adopted, arrange, bind
from tc.compat import files
from tc.compat.entry import Entry, detached, program, signature
from tc.compat.options import MappingOptions, TunerConfig, native
from tc.diagnostics import ArgumentError


def parse_defs(tc: str) -> list[str]:
    return list(program(tc))


class TcExecutor:
    """Unlike the original, it is safe on inputs of other sizes: they get kernels of their own."""

    def __init__(self, tc: str, entry_point: str, inputs: Sequence[Any], options: Any) -> None:
        self.entry, self._options = Entry(tc, entry_point), native(options)
        self.entry.compile(inputs, self._options)

    def run(self, inputs: Sequence[Any], outputs: Any = (), unchecked: bool = False) -> Any:
        results = self.entry.run(detached(inputs), outputs, self._options, unchecked)
        return results[0] if len(results) == 1 else tuple(results)

    unchecked_run = functools.partialmethod(run, unchecked=True)


class CompilationCache:
    """The executors of one source, by def and by the sizes of the inputs."""

    def __init__(self, tc: str) -> None:
        self._source = tc
        self._executors: dict[Hashable, TcExecutor] = {}

    def is_compiled(self, entry_point: str, inputs: Sequence[Any]) -> bool:
        return (entry_point, signature(inputs)) in self._executors

    def compile(self, entry_point: str, inputs: Sequence[Any], options: Any) -> None:
        self._executors[entry_point, signature(inputs)] = TcExecutor(self._source, entry_point, inputs, options)

    def alloc_outputs(self, entry_point: str, inputs: Sequence[Any]) -> list[Any]:
        """Zeros, beside the inputs."""
        function = Entry(self._source, entry_point).function
        home = bind(function.unit, adopted(function.unit, arrange(function.unit, inputs, {}))).home
        return [home.from_numpy(np.zeros(spec.shape, spec.dtype)) for spec in function.compile(*inputs).result_specs]

    def run(self, entry_point: str, inputs: Sequence[Any], outputs: Any = (), unchecked: bool = False) -> Any:
        executor = self._executors.get((entry_point, signature(inputs)))
        if executor is None:
            raise ArgumentError(f"{entry_point} has not been compiled for inputs of these sizes; call compile first")
        return executor.run(inputs, outputs, unchecked)

    unchecked_run = functools.partialmethod(run, unchecked=True)


class Tuner:
    def __init__(self, tc: str, cache_filename: files.FileName | None = None) -> None:
        self._source, self._filename = tc, cache_filename

    def tune(
        self, entry_point: str, inputs: Sequence[Any], options: Any = None, config: TunerConfig | None = None
    ) -> MappingOptions:
        entry = Entry(self._source, entry_point)
        best = entry.tune(inputs, options, config or TunerConfig())
        if self._filename and best.native:
            files.store(self._filename, entry, inputs, best.native)
        return best


class MappingOptionsCache:
    def __init__(self, cache_filename: files.FileName) -> None:
        self._filename = cache_filename

    def load(self, tc: str, entry_point: str, inputs: Sequence[Any], num_candidates: int = 1) -> list[MappingOptions]:
        """Only the best is kept, so there is at most one."""
        found = files.load(self._filename, Entry(tc, entry_point), inputs)
        return [found][:num_candidates] if found else []
