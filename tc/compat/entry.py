"""One def of a source string, called and tuned as both old interfaces did."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from tc.api import Function, Program, Spec, define
from tc.api.values import as_list
from tc.compat import continuing, debug
from tc.compat.options import MappingOptions, TunerConfig, native
from tc.diagnostics import ArgumentError
from tc.options import Options
from tc.pipeline.front import Def

_define = functools.lru_cache(maxsize=256)(define)  # the old interfaces pass the source again with every request


def program(source: str) -> Program:
    return _define(source) if isinstance(source, str) else define(source)


def detached(values: Sequence[Any]) -> list[Any]:
    return [value.detach() if getattr(value, "requires_grad", False) else value for value in values]


def signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple((tuple(x.shape), x.dtype) if hasattr(x, "shape") else type(x) for x in inputs)


def listed(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, list | tuple) else [] if outputs is None else [outputs]


class Entry:
    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        try:
            self.function = program(source)[name]
        except KeyError as error:
            raise ArgumentError(error.args[0]) from None
        assert isinstance(self.function.unit, Def)
        self._syntax = self.function.unit.definition.syntax
        self._continued = [self.function.results.index(result) for result in continuing.continued(self._syntax)]
        self._continuing: dict[Hashable, Function] = {}
        self._dumped: set[Hashable] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.source, self.name)

    def compile(self, inputs: Sequence[Any], options: Options | None) -> None:
        self.function.compile(*inputs, options=options)
        self._dump(inputs, options)

    def run(self, inputs: Sequence[Any], outputs: Any, options: Options | None, unchecked: bool = False) -> list[Any]:
        """The results. Those written to `outputs` record no gradients."""
        self._dump(inputs, options)
        given = listed(outputs)
        if not given:
            return as_list(self.function(*inputs, options=options, unchecked=unchecked))
        function, inputs, buffers = self.function, detached(inputs), detached(given)
        if self._continued and len(buffers) == len(function.results):
            held = [buffers[n] for n in self._continued]
            if all(hasattr(buffer, "shape") for buffer in held):  # or else the call says what is wrong
                function, inputs = self._continuing_from(held), [*held, *inputs]
        function(*inputs, outputs=buffers, options=options, unchecked=unchecked)
        return given

    def _continuing_from(self, held: Sequence[Any]) -> Function:
        key = tuple((len(buffer.shape), buffer.dtype) for buffer in held)
        if key not in self._continuing:
            specs = {self.function.results[n]: Spec(b.shape, b.dtype) for n, b in zip(self._continued, held)}
            self._continuing[key] = define(continuing.source(self._syntax, specs), [program(self.source)])[self.name]
        return self._continuing[key]

    def _dump(self, inputs: Sequence[Any], options: Options | None) -> None:
        if debug.switched_on and (key := (signature(inputs), options)) not in self._dumped:
            self._dumped.add(key)
            debug.dump(self.function, inputs, options)

    def tune(self, inputs: Sequence[Any], start: Any, config: TunerConfig) -> MappingOptions:
        seconds, shown = config.budget(), debug.shows_progress()
        return MappingOptions(self.function.tune(*inputs, seconds=seconds, options=native(start), progress=shown))
