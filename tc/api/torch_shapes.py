"""The shapes of a call's results as formulas in its arguments', so that one traced graph serves every size.

The formulas are fitted to checks of the def at other sizes. A size that none fits is fixed, so that PyTorch traces
again for another. The operator compares each real result with them, so a formula that is wrong cannot go unnoticed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tc.api.gradients import Gradient
from tc.diagnostics import ArgumentError, CompileError
from tc.ir.arguments import ArrayArgument
from tc.ir.program import Program
from tc.pipeline import front, plans

Axis = tuple[int, int]  # the position of an argument, and one of its axes
_Size = tuple[Axis, ...]  # the axes that have one symbolic length
_MOST_DIVISOR = 32
_MOST_REMEMBERED = 256


class Length(NamedTuple):
    """`(factor * the product of the axes' lengths + offset) // divisor`"""

    axes: tuple[Axis, ...]
    factor: int = 1
    offset: int = 0
    divisor: int = 1

    def at(self, values: Sequence[Any]) -> Any:
        total = math.prod(values[n].shape[axis] for n, axis in self.axes) * self.factor + self.offset
        return total if self.divisor == 1 else total // self.divisor


Shapes = tuple[tuple[Length, ...], ...]
_fitted: dict[object, tuple[Shapes, list[list[_Size]], list[_Size]]] = {}  # PyTorch traces each call several times


def is_symbolic(values: Sequence[Any]) -> bool:
    return bool(_sizes(values))


def _sizes(values: Sequence[Any]) -> list[_Size]:
    found: dict[str, list[Axis]] = {}
    for n, value in enumerate(values):
        for axis, length in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if isinstance(length, torch.SymInt) and not length.node.expr.is_number:
                found.setdefault(str(length), []).append((n, axis))
    return list(map(tuple, found.values()))


def of(unit: front.Unit, key: str, signature: plans.Signature, program: Program, values: Sequence[Any]) -> Shapes:
    """`key`, `signature` and `program` are for the example's sizes. This guards on whatever the formulas assume."""
    sizes = _sizes(values)
    if sizes and isinstance(unit, Gradient):
        names = [parameter.name for parameter in unit.parameters]
        owners = dict(zip(unit.results, map(names.index, unit.variables)))
        return tuple(tuple(Length(((owners[name], a),)) for a in range(len(t.shape))) for name, t in program.results)
    if (key, *sizes) not in _fitted:
        if len(_fitted) >= _MOST_REMEMBERED:
            _fitted.clear()
        _fitted[(key, *sizes)] = _Fitting(unit, signature, program).run(sizes)
    shapes, tied, fixed = _fitted[(key, *sizes)]
    for size in fixed:
        int(Length(size[:1]).at(values))
    for first, *others in tied:
        for other in others:
            torch._check(Length(first[:1]).at(values) == Length(other[:1]).at(values))
    return shapes


class _Fitting:
    def __init__(self, unit: front.Unit, signature: plans.Signature, program: Program) -> None:
        self.unit, self.signature = unit, signature
        self.ranks = [len(tensor.shape) for _, tensor in program.results]
        self.lengths = [length for _, tensor in program.results for length in tensor.shape]

    def _example(self, size: _Size) -> int:
        argument = self.signature.arguments[self.unit.parameters[size[0][0]].name]
        assert isinstance(argument, ArrayArgument)
        return argument.shape[size[0][1]]

    def _check(self, changed: Mapping[_Size, int]) -> list[int] | None:
        """The results' lengths, unless the def refuses these sizes."""
        arguments = dict(self.signature.arguments)
        for (n, axis), length in ((axis, length) for size, length in changed.items() for axis in size):
            old = arguments[name := self.unit.parameters[n].name]
            assert isinstance(old, ArrayArgument)
            arguments[name] = replace(old, shape=(*old.shape[:axis], length, *old.shape[axis + 1 :]))
        try:
            program = plans.check(self.unit, replace(self.signature, arguments=arguments)).program
        except (CompileError, ArgumentError):
            return None
        return [length for _, tensor in program.results for length in tensor.shape]

    def _samples(self, size: _Size) -> dict[int, list[int]]:
        n = self._example(size)
        tried = {value: self._check({size: value}) for value in {2, n // 2 + 1, n + 1, 2 * n, 3 * n + 2, n << 12} - {n}}
        return {value: lengths for value, lengths in tried.items() if lengths is not None}

    def run(self, sizes: Sequence[_Size]) -> tuple[Shapes, list[list[_Size]], list[_Size]]:
        """The shapes, the groups of sizes that must stay equal, and the sizes that must stay as they are."""
        samples = {size: self._samples(size) for size in sizes}
        stuck = [size for size in sizes if len(samples[size]) < 2]
        tied = [[s for s in stuck if self._example(s) == n] for n in dict.fromkeys(map(self._example, stuck))]
        samples = {size: own for size, own in samples.items() if size not in stuck}
        samples.update({(size := sum(group, ())): self._samples(size) for group in tied if len(group) > 1})
        fixed = [group[0] for group in tied if len(group) == 1] + [s for s, own in samples.items() if len(own) < 2]
        while True:
            free = {size: own for size, own in samples.items() if size not in fixed}
            moving = [
                [s for s in free if any(own[k] != n for own in free[s].values())] for k, n in enumerate(self.lengths)
            ]
            found = [self._formula(k, {size: free[size] for size in own}) for k, own in enumerate(moving)]
            if None not in found:
                lengths = iter(filter(None, found))
                return tuple(tuple(next(lengths) for _ in range(rank)) for rank in self.ranks), tied, fixed
            fixed += moving[found.index(None)]

    def _formula(self, k: int, samples: Mapping[_Size, dict[int, list[int]]]) -> Length | None:
        length, axes = self.lengths[k], tuple(size[0] for size in samples)
        if not samples:
            return Length((), length)
        product = math.prod(map(self._example, samples))
        points = {(product, length)}
        for size, own in samples.items():
            points.update((product // self._example(size) * value, lengths[k]) for value, lengths in own.items())
        (x0, y0), (x1, y1) = min(points), max(points)
        for divisor in range(1, _MOST_DIVISOR + 1):
            factor = round((y1 - y0) * divisor / (x1 - x0))
            if divisor > 1 and len(samples) == 1 and abs(factor * (x1 - x0) - (y1 - y0) * divisor) < divisor:
                (size,) = samples  # where the steps fall shows only in a run of lengths
                run = {x: self._check({size: x}) for x in range(product + 1, product + divisor + 1)}
                points.update((x, lengths[k]) for x, lengths in run.items() if lengths)
            offset = max(y * divisor - factor * x for x, y in points)
            if all((factor * x + offset) // divisor == y for x, y in points):
                return Length(axes, factor, offset, divisor)
        return None
