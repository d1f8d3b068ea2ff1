"""One call as a member of a class: what the class is compiled for, and what the call passes to its plan."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tc.ir.expr import Tensor
from tc.ir.program import Layout, dense_strides
from tc.plan import (
    SCRATCH,
    SCRATCH_ALIGNMENT,
    BoundsCheck,
    Buffer,
    Launch,
    Plan,
    Pointer,
    Repeat,
    TensorMap,
    evaluated,
    launches_of,
    size_name,
    stride_name,
)
from tc.sizes.pattern import Pattern, class_of
from tc.sizes.template import Number, Template

_SHORT_STRIDE = 1 << 20  # so that most offsets still fit 32 bits
_LONG_STRIDE = 1 << 48


@dataclass(frozen=True)
class Arrangement:
    """All that is compiled in of the layout of an argument whose lengths change."""

    order: tuple[int, ...]  # of its axes, the fastest first
    limits: tuple[int | None, ...]  # on the size of each stride; `None` where an axis goes on from the one before

    @classmethod
    def of(cls, shape: Sequence[int], changes: Sequence[bool], layout: Layout) -> Arrangement:
        strides = [stride * (length > 1) for stride, length in zip(layout.strides, shape)]
        order = sorted(range(len(shape)), key=lambda n: (abs(strides[n]), -n))
        limits: list[int | None] = [0] * len(shape)
        following: int | None = 1
        for n in (n for n in order if strides[n]):
            limit = _SHORT_STRIDE if abs(strides[n]) <= _SHORT_STRIDE else _LONG_STRIDE
            limits[n] = None if strides[n] == following else limit
            following = None if changes[n] else strides[n] * shape[n]
        return cls(tuple(order), tuple(limits))


@dataclass(frozen=True)
class General:
    """A class's plan, at its capacity."""

    plan: Plan
    checks: Mapping[BoundsCheck, int]  # which of the template's each stands for, if its extent changes


@dataclass(frozen=True)
class Call:
    template: Template
    pattern: Pattern
    sizes: Sequence[Number]
    layouts: Mapping[str, Layout]
    arrangements: Mapping[str, Arrangement]

    @classmethod
    def of(cls, template: Template, pattern: Pattern, layouts: Mapping[str, Layout]) -> Call | None:
        sizes = pattern.scalars(template)
        if sizes is None:
            return None
        arrangements = {}
        for p in template.program.parameters:
            if isinstance(p, Tensor) and p.name in layouts:
                changes = [h is not None and pattern.rules[h].scalar is not None for h in template.shapes[p.name]]
                if any(changes):
                    arrangements[p.name] = Arrangement.of(p.shape, changes, layouts[p.name])
        return cls(template, pattern, sizes, layouts, arrangements)

    @property
    def fixed_layouts(self) -> dict[str, Layout]:
        return {name: layout for name, layout in self.layouts.items() if name not in self.arrangements}

    @property
    def key(self) -> str:
        classes = [class_of(size) for size in self.sizes if isinstance(size, int)]
        return repr((self.template.digest, self.pattern, classes, self.fixed_layouts, self.arrangements))

    def bound(self, general: General) -> Plan:
        """The class's kernels, with this call's buffers and values."""
        plan = general.plan
        given = {size_name(n): size for n, size in enumerate(self.sizes)}
        for name in self.arrangements:
            given[stride_name(name, "start")] = self.layouts[name].misalignment
            given.update({stride_name(name, n): stride for n, stride in enumerate(self.layouts[name].strides)})
        values = {scalar.scalar: given[scalar.scalar] for scalar in plan.scalars if scalar.scalar in given}
        needs = [math.prod(evaluated(factor, values) for factor in factors) for _, factors in plan.regions]
        offsets, total = _closed_up(plan, needs)
        checks = {old: self.template.checks[n] for old, n in general.checks.items()}
        messages = {old: BoundsCheck(new.site.message(new.extent), old.start) for old, new in checks.items()}
        return replace(
            plan,
            values=values,
            buffers=tuple(self._buffer(buffer, total) for buffer in plan.buffers),
            launches=_moved(plan.launches, offsets),
            checks=tuple(messages.get(check, check) for check in plan.checks),
            temporaries=tuple((name, need) for (name, _), need in zip(plan.temporaries, needs)),
            regions=(),
        )

    def _buffer(self, buffer: Buffer, scratch_bytes: int) -> Buffer:
        program = self.template.program
        if buffer.name == SCRATCH:
            return replace(buffer, shape=(scratch_bytes,))
        if buffer.role == "output":
            return replace(buffer, shape=next((t.shape for n, t in program.results if n == buffer.name), buffer.shape))
        shape = next(p.shape for p in program.parameters if isinstance(p, Tensor) and p.name == buffer.name)
        layout = self.layouts.get(buffer.name) or Layout(dense_strides(shape))
        strides = None if layout.strides == dense_strides(shape) else layout.strides
        return replace(buffer, shape=shape, strides=strides, misalignment=layout.misalignment)


def _closed_up(plan: Plan, needs: Sequence[int]) -> tuple[dict[int, int], int]:
    """New offsets in scratch, and its size. Temporaries that lay apart at capacity still do."""
    spans = [(start, start + most, need) for (start, _), (_, most), need in zip(plan.regions, plan.temporaries, needs)]
    arguments = (argument for launch in launches_of(plan.launches) for argument in launch.args)
    is_pinned = any(isinstance(argument, TensorMap) and argument.buffer == SCRATCH for argument in arguments)
    offsets: dict[int, int] = {}
    for start in sorted({start for start, _, _ in spans}):
        least = max((offsets[at] + need for at, end, need in spans if at < start and end <= start), default=0)
        offsets[start] = start if is_pinned else least + -least % SCRATCH_ALIGNMENT
    return offsets, max((offsets[start] + need for start, _, need in spans), default=0)


def _moved(entries: Sequence[Launch | Repeat], offsets: Mapping[int, int]) -> tuple[Launch | Repeat, ...]:
    def launch(old: Launch) -> Launch:
        moves = [
            isinstance(a, Pointer) and a.buffer == SCRATCH and Pointer(SCRATCH, offsets[a.offset]) for a in old.args
        ]
        return replace(old, args=tuple(new or same for new, same in zip(moves, old.args)))

    def repeat(old: Repeat) -> Repeat:
        flag = old.flag and Pointer(SCRATCH, offsets[old.flag.offset])
        return replace(old, launches=_moved(old.launches, offsets), flag=flag)

    return tuple(launch(entry) if isinstance(entry, Launch) else repeat(entry) for entry in entries)
