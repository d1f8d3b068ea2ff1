"""From the values of a call to a runner made for their signature.

A warm call reads each value, looks the keys up, and runs what it finds. Everything else here happens once.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tc import forks
from tc.api import backends, notices, records, runners
from tc.api.autocast import autocast
from tc.api.backends import Backend
from tc.api.binding import Binding, adopted, arrange, bind
from tc.api.values import OMITTED, READERS, as_list, number
from tc.ir.arguments import ArrayArgument, NumberArgument
from tc.ir.dtypes import DType
from tc.options import Cpu, Gpu, Options
from tc.pipeline import classes, plans
from tc.pipeline.front import Unit
from tc.runtime import foreign, libraries
from tc.runtime.launch import Runner

MOST_RUNNERS = 256  # for each function; one that is dropped comes back from the disk cache

Admit = Callable[[plans.Signature], None]
Planner = Callable[[Unit, plans.Signature, Gpu | Cpu, Options], plans.Planned]


class Dispatcher:
    """`admit` may refuse a signature. With `fixed`, the back end and target are not chosen by the call.

    Unless it is `traceable`, it runs the kernels whatever PyTorch is tracing, as the operator itself must.
    One that `casts` obeys `torch.autocast`.
    """

    def __init__(
        self,
        unit: Unit,
        fixed: Backend | None = None,
        admit: Admit | None = None,
        traceable: bool = True,
        casts: bool = False,
        planner: Planner = classes.plan,
    ) -> None:
        self._planner = planner
        self._unit = unit
        self._fixed = fixed
        self._admit = admit
        self._traceable = traceable
        self._casts = casts
        self._casting: dict[DType, Dispatcher] = {}
        self._derived: dict[Unit, Dispatcher] = {}  # for the units made from this one
        self._tracers: Any = None
        self._watching: Callable[[], object] | None = None  # until a tensor comes, a call need not ask about tracers
        # Where some arguments are constants, the entry has their positions, and a second is keyed by their values.
        self._runners: dict[Hashable, Runner | tuple[int, ...]] = {}
        self._recompilations = notices.Recompilations(unit.name)

    def call(
        self,
        args: Sequence[Any],
        named: Mapping[str, Any] | None,
        outputs: Any,
        backend: str | None,
        options: Options | None,
        unchecked: bool,
    ) -> Any:
        values = arrange(self._unit, args, named or {}, outputs) if named or outputs is not None else args
        if self._watching is not None and self._watching() and (diverted := self._diversion(values, outputs)):
            return diverted(args, named, outputs, backend, options, unchecked)
        parts, words = [backend, options, outputs is None], []
        for value in values:
            part, word = READERS[type(value)](value)
            parts.append(part)  # type: ignore[arg-type]
            words.append(word)
        key = tuple(parts)
        try:
            runner = self._runners.get(key)
        except TypeError:  # `backend` or `options` is not even hashable, which `_prepare` explains
            runner = None
        if type(runner) is tuple:
            runner = self._runners.get(_with_constants(key, runner, values))
        if runner is None:
            if diverted := self._diversion(values, outputs):
                return diverted(args, named, outputs, backend, options, unchecked)
            arranged = arrange(self._unit, args, named or {}, outputs)
            constants: tuple[int, ...] = ()
            if any(map(operator.is_not, values, arranged)):
                runner = self._spreading(arranged, backend, options)
            else:
                runner, constants = self._prepare(arranged, backend, options)
            if constants:
                self._remember(key, constants)
            self._remember(_with_constants(key, constants, values) if constants else key, runner)
        results = runner(values, words, unchecked)  # type: ignore[operator]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _diversion(self, values: Sequence[Any], outputs: Any) -> Callable[..., Any] | None:
        """What to call in the place of `call`, because of something that PyTorch is doing."""
        if not (self._traceable and any(map(libraries.is_tensor, values))):
            return None
        if self._tracers is None:
            with forks.postponed():
                from tc.api import tracers as module  # it imports PyTorch, as the caller has already

            self._watching, self._tracers = module.watching_or_casting if self._casts else module.watching, module
        tracers = self._tracers
        if self._casts and outputs is None and (dtype := tracers.autocast_type(values)):
            casting = self._casting.get(dtype) or self._casting.setdefault(
                dtype, Dispatcher(autocast(self._unit, dtype))
            )
            return casting.call
        if tracers.is_transformed(self._unit.name, values):
            return self._spelled_out(self._transform)
        return self._spelled_out(self._record) if tracers.need_operator(values) else None

    def _spelled_out(self, inner: Callable[..., list[Any]]) -> Callable[..., Any]:
        """Takes the arguments of `call`, and passes on a value for each parameter."""

        def call(args: Sequence[Any], named: Mapping[str, Any] | None, outputs: Any, *settings: Any) -> Any:
            results = inner(arrange(self._unit, args, named or {}, outputs), *settings)
            return results[0] if len(results) == 1 else tuple(results) or None

        return call

    def _record(
        self, values: Sequence[Any], backend: str | None, options: Options | None, unchecked: bool
    ) -> list[Any]:
        with forks.postponed():
            from tc.api import torch_operator

        settings = torch_operator.Settings(self._fixed.name if self._fixed else backend, options, unchecked, untraced)
        return torch_operator.record(self._unit, values, settings, self._admit)

    def _transform(
        self, values: Sequence[Any], backend: str | None, options: Options | None, unchecked: bool
    ) -> list[Any]:
        with forks.postponed():
            from tc.api import torch_transforms, tracers

        if self._admit is not None:
            self._admit(tracers.signature(self._unit, values)[1])
        return torch_transforms.apply(self._unit, self._run_of(backend, options), values, unchecked)

    def _run_of(self, backend: str | None, options: Options | None) -> Callable[[Unit, Sequence[Any], bool], list[Any]]:
        """Runs this unit, or one that was made from it, with no more conversions."""

        def run(unit: Unit, values: Sequence[Any], unchecked: bool) -> list[Any]:
            dispatcher = self._derived.get(unit)
            if dispatcher is None:
                dispatcher = Dispatcher(unit, self._fixed, traceable=self._traceable, planner=self._planner)
                self._derived[unit] = dispatcher
                for oldest in list(self._derived)[:-MOST_RUNNERS]:
                    self._derived.pop(oldest, None)
            return as_list(dispatcher.call(values, None, None, backend, options, unchecked))

        return run

    def forget(self) -> None:
        """Drops the runners, so that the next call looks for a tuning record again."""
        self._runners.clear()

    def _remember(self, key: Hashable, entry: Runner | tuple[int, ...]) -> None:
        self._runners.pop(key, None)
        self._runners[key] = entry
        for oldest in list(self._runners)[:-MOST_RUNNERS]:  # each step is atomic, so threads need no lock
            self._runners.pop(oldest, None)

    def _prepare(
        self, values: Sequence[Any], backend: str | None, options: Options | None
    ) -> tuple[Runner, tuple[int, ...]]:
        """A runner, and the positions of the constants that it was made for."""
        unit = self._unit
        if any(map(foreign.is_jax_tracer, values)):
            return self._under_jax(backend, options), ()
        if any(map(foreign.is_foreign, values)):
            bind(unit, adopted(unit, values))  # a runner is remembered only for values of the right kinds
            return self._adopting(backend, options), ()
        binding = bind(unit, values)
        chosen = self._fixed or backends.choose(backend, binding.home)
        backends.settle(options)
        signature = binding.signature(values, copied=runners.unusable(binding, chosen))
        if self._admit is not None:
            self._admit(signature)
        if any(array.needs_gradient for array in binding.arrays.values()):
            return self._differentiable(binding, values, backend, options)
        found = specialise(
            unit,
            signature,
            chosen,
            options or records.remembered(unit, signature, chosen, for_class=True),
            self._planner,
        )
        if not (isinstance(found, plans.Planned) and found.plan.values):
            self._recompilations.record(_traits(signature, found.constants))
        constants = tuple(sorted(binding.positions[name] for name in found.constants))
        return runners.build(found, binding, chosen), constants

    def _differentiable(
        self, binding: Binding, values: Sequence[Any], backend: str | None, options: Options | None
    ) -> tuple[Runner, tuple[int, ...]]:
        with forks.postponed():
            from tc.api import torch_autograd  # it imports PyTorch, as the caller has already

        runner, constants = torch_autograd.runner(binding, values, self._run_of(backend, options))
        return runner, tuple(sorted(binding.positions[name] for name in constants))

    def _spreading(self, arranged: Sequence[Any], backend: str | None, options: Options | None) -> Runner:
        """Puts the arguments after some that were left out in their places, and calls again."""
        gaps = [n for n, value in enumerate(arranged) if value is OMITTED]

        def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
            spread = list(values)
            for n in gaps:
                spread.insert(n, OMITTED)
            return as_list(self.call(spread, None, None, backend, options, unchecked))

        return run

    def _under_jax(self, backend: str | None, options: Options | None) -> Runner:
        with forks.postponed():
            from tc.api import jax_calls

        name = self._fixed.name if self._fixed else backend
        backends.settle(options)

        def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
            return jax_calls.apply(
                jax_calls.Call(self._unit, tuple(values), name, options, unchecked, untraced), self._admit
            )

        return run

    def _adopting(self, backend: str | None, options: Options | None) -> Runner:
        """Views the arrays of other libraries, and calls again."""
        unit, count = self._unit, len(self._unit.parameters)
        updates = any(parameter.inout for parameter in unit.parameters)
        blanks: dict[Hashable, list[Any]] = {}  # empty arrays of the results' types, by those of the arguments

        def give_back(results: Sequence[Any], like: Any) -> list[Any]:
            return [foreign.give_back(r, like, f"{unit.name}: the result {n}") for r, n in zip(results, unit.results)]

        def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
            views = adopted(unit, values)
            first = next(value for value, view in zip(values, views) if libraries.reader(type(view)))
            converts = len(values) == count and foreign.is_foreign(first)
            if converts and updates:  # a result that will be refused must be, before anything is written
                types = tuple(view.dtype if hasattr(view, "dtype") else READERS[type(view)](view)[0] for view in views)
                if types not in blanks:
                    checked = notices.check(unit, bind(unit, views).signature(views))
                    blanks[types] = [np.empty(0, result.dtype.numpy) for result in runners.result_types(checked)]
                give_back(blanks[types], first)
            try:
                returned = self.call(views[:count], None, views[count:] or None, backend, options, unchecked)
            finally:
                foreign.release((value, view) for value, view in zip(values, views) if value is not view)
            if len(values) > count:
                return list(values[count:])
            return give_back(as_list(returned), first) if converts else as_list(returned)

        return run


def untraced(unit: Unit) -> Callable[..., Any]:
    return Dispatcher(unit, traceable=False).call


def specialise(
    unit: Unit, signature: plans.Signature, backend: Backend, options: Options, planner: Planner = plans.plan
) -> plans.Checked | plans.Planned:
    """What the back end runs, with its warnings given."""
    found = planner(unit, signature, backend.target, options) if backend.target else plans.check(unit, signature)
    notices.warn_once(found.warnings, unit.script.warned)
    return found


def _with_constants(key: Hashable, positions: tuple[int, ...], values: Sequence[Any]) -> Hashable:
    return key, positions, *[number(values[n]) for n in positions]


def _traits(signature: plans.Signature, constants: frozenset[str]) -> dict[tuple[str, str], object]:
    traits: dict[tuple[str, str], object] = {}
    for name, argument in signature.arguments.items():
        if name in constants:
            traits[name, "value"] = signature.value_of(name)
        elif isinstance(argument, ArrayArgument):
            traits[name, "shape"], traits[name, "type"] = argument.shape, argument.dtype
            traits[name, "layout"] = signature.layouts.get(name)
        elif not isinstance(argument, NumberArgument):
            traits[name, "def"] = argument
    return traits
