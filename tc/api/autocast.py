"""A def under `torch.autocast`. The conversions are statements of its program, so they fuse into its kernels."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tc import sema
from tc.diagnostics import Error, Origin
from tc.ir import build, walk
from tc.ir.arguments import ArrayArgument
from tc.ir.dtypes import BF16, F16, F32, F64, DType
from tc.ir.expr import Tensor, Var, axes_for
from tc.ir.factors import factors_of
from tc.ir.program import Map, Program, Reduce, Statement, statements
from tc.pipeline import front

_CONVERTED = (F16, BF16, F32, F64)  # an 8-bit float means little without its scale


def autocast(unit: Any, dtype: DType) -> front.Unit:
    """The derivative of a def becomes the derivative of the converting def."""
    if isinstance(unit, front.Def):
        return Autocast(unit.script, unit.name, dtype)
    derivative: front.Unit = replace(unit, primal=autocast(unit.primal, dtype))
    return derivative


@dataclass(frozen=True)
class Autocast(front.Def):
    dtype: DType

    @property
    def key(self) -> str:
        return f"{super().key}.autocast({self.dtype})"

    def check(self, arguments: Mapping[str, front.Argument]) -> sema.Checked:
        given = {name: a for name, a in arguments.items() if isinstance(a, ArrayArgument) and a.dtype in _CONVERTED}

        def checked_as(types: Mapping[str, DType]) -> sema.Checked:
            converted = {name: replace(given[name], dtype=dtype) for name, dtype in types.items()}
            return front.Def.check(self, {**arguments, **converted})

        widest, narrow = self._types(given, None), self._types(given, self.dtype)
        checked = checked_as(narrow)
        if narrow != widest and not self._has_product(checked.program, arguments):
            checked = checked_as(widest)
        return replace(checked, program=_taking(checked.program, given))

    def _has_product(self, program: Program, arguments: Mapping[str, front.Argument]) -> bool:
        """Inlining drops the calls of an empty batch, so a batch of one answers for it."""
        if empty := [p for p in program.parameters if isinstance(p, Tensor) and not p.size]:
            arrays = {p.name: ArrayArgument(p.dtype, p.shape) for p in program.parameters if isinstance(p, Tensor)}
            arrays |= {p.name: ArrayArgument(p.dtype, tuple(max(1, n) for n in p.shape)) for p in empty}
            with contextlib.suppress(Error):
                program = super().check({**arguments, **arrays}).program
        return any(map(_is_product, statements(front.flatten(program).body)))

    def _types(self, given: Mapping[str, ArrayArgument], narrow: DType | None) -> dict[str, DType]:
        """What each tensor converts to. A type variable is `narrow`, or with none the widest that it is given."""
        groups: dict[DType | str, list[sema.Parameter]] = defaultdict(list)
        for parameter in self.parameters:
            if parameter.type is not None and parameter.name in given:
                groups[parameter.type.dtype or parameter.type.element.id].append(parameter)
        types = {}
        for element, members in groups.items():
            # A scalar with a default is a setting, such as an epsilon, which is not held to 16 bits.
            settings = [p for p in members if p.is_scalar and p.has_default and isinstance(element, str)]
            widest = _widest([given[p.name].dtype for p in [p for p in members if p not in settings] or members])
            written = next((given[p.name].dtype for p in members if p.inout), None)
            declared = element if isinstance(element, DType) else None
            dtype = declared or written or (narrow if narrow and widest is not F64 else widest)
            for p in members:
                if dtype in _CONVERTED and not p.inout and given[p.name].dtype is not F64:
                    types[p.name] = dtype.wide if p in settings and len(settings) < len(members) else dtype
        return types


def _widest(types: Sequence[DType]) -> DType:
    return functools.reduce(lambda a, b: a if a is b else F64 if F64 in (a, b) else F32, types)


def _is_product(statement: Statement) -> bool:
    """Whether it sums the products of two operands, one of which is used again along an axis of the result.

    Ranks show that, where subscripts would not for a batch of one. A result's type must not change with the batch.
    """
    if not (isinstance(statement, Reduce) and statement.op == "add" and statement.target.dtype.is_float):
        return False
    depth = [r.index for r in statement.ranges if not r.constant or r.index.extent > 1]
    factors = [factor for op, factor in factors_of(statement.value) if op == "mul"]
    if len(factors) == 2 and factors[0] is factors[1] and len(walk.loads(factors[0])) > 1:
        return False  # a squared distance, which would cancel in 16 bits
    ranks = [
        max(len(load.subscripts) for load in loads)
        for factor in factors
        if (loads := walk.loads(factor)) and (not depth or walk.mentions(factor, depth))
    ]
    reused = [rank for rank in ranks if rank < len(statement.axes) + len(statement.ranges)]
    return bool(statement.axes) and len(ranks) > 1 and any(reused)


def _taking(program: Program, given: Mapping[str, ArrayArgument]) -> Program:
    """The same program for arguments of these types, which it converts first."""
    parameters: list[Tensor | Var] = []
    conversions = []
    for parameter in program.parameters:
        argument = given.get(parameter.name)
        if isinstance(parameter, Tensor) and argument and argument.dtype is not parameter.dtype:
            source, axes = replace(parameter, dtype=argument.dtype), axes_for(parameter.shape)
            value = build.cast(build.cast(build.load(source, axes), source.dtype.wide), parameter.dtype)
            conversions.append(Map(parameter, axes, value, Origin(program.origin.span)))
            parameter = source
        parameters.append(parameter)
    return replace(program, parameters=tuple(parameters), body=(*conversions, *program.body))
