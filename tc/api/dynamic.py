"""`compile(..., dynamic=...)`: which lengths of the arguments may change, and signatures that stand for each class."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tc.api.backends import Backend
from tc.api.gradients import Derivative, Gradient
from tc.diagnostics import ArgumentError, CompileError
from tc.ir.arguments import ArrayArgument
from tc.ir.expr import Tensor, Var
from tc.ir.program import Layout, dense_strides
from tc.options import Options
from tc.pipeline import classes, front, plans
from tc.plan import Plan
from tc.sema.binding import dimensions
from tc.sema.nodes import Read
from tc.sizes.pattern import class_of
from tc.syntax import tree

_MOST_EXPORTED = 1 << 17
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


class Dynamic:
    def __init__(self, unit: front.Unit, example: plans.Signature, capacities: Any) -> None:
        self.unit, self.example = unit, example
        self._declared: dict[tuple[str, int], tree.Node] = {}  # each axis of an argument that has a dimension
        for parameter in _innermost(unit).definition.body.parameters:
            argument = example.arguments.get(parameter.name)
            if parameter.type and isinstance(argument, ArrayArgument):
                nodes = [node for node, lengths in dimensions(parameter.type, argument.shape) for _ in lengths]
                self._declared.update({(parameter.name, n): node for n, node in enumerate(nodes)})
        if not isinstance(capacities, Mapping):
            raise ArgumentError(
                f'dynamic maps sizes to their greatest values, as {{"L": 4096}} does, not {capacities!r}'
            )
        sizes = self.sizes(example)
        for name, most in capacities.items():
            if name not in sizes:
                raise ArgumentError(f"{unit.name} has no size named {name}; it has {', '.join(sizes) or 'none'}")
            if not hasattr(most, "__index__") or isinstance(most, bool) or not 0 < most < 1 << 40:
                raise ArgumentError(f"dynamic: the greatest {name} is an integer from 1 to 2**40, not {most!r}")
        self.capacities: dict[str, int] = {name: operator.index(most) for name, most in capacities.items()}
        self.admit(example)

    def like(self, example: plans.Signature) -> Dynamic:
        return Dynamic(self.unit, example, self.capacities)

    def prepare(self, backend: Backend, options: Options) -> list[Plan]:
        """Makes the plan of every class, and gives one for each."""
        if backend.target is None:
            return []
        family, probes = classes.Family(self.unit, backend.target, options, declared=True), []
        for probe, checked in self._probes():
            family.observe(front.flatten(checked.program))
            probes.append(probe)
        return list({plan.kernels: plan for plan in (family.plan(probe).plan for probe in probes)}.values())

    def sizes(self, signature: plans.Signature) -> dict[str, int]:
        found: dict[str, int] = {}
        for (name, n), node in self._declared.items():
            argument = signature.arguments.get(name)
            is_size = isinstance(node, Read) and node.name not in signature.arguments
            if is_size and isinstance(node, Read) and isinstance(argument, ArrayArgument) and n < len(argument.shape):
                found.setdefault(node.name, argument.shape[n])
        return found

    def admit(self, signature: plans.Signature) -> None:
        for name, length in self.sizes(signature).items():
            if length > self.capacities.get(name, length):
                raise ArgumentError(
                    f"{self.unit.name} was compiled for {name} up to {self.capacities[name]}, not {length}"
                )

    def free(self, name: str, axis: int) -> bool:
        """Whether that length may differ from the example's. Checking holds a cotangent's to its result's."""
        node = self._declared.get((name, axis))
        parts = tree.walk(node) if node else ()
        is_slot = any(isinstance(p, front.Slot) and p.name == name for p in self.unit.parameters)
        return is_slot or any(isinstance(p, Read) and p.name in self.capacities for p in parts)

    def signatures(self) -> Iterator[plans.Signature]:
        """Of every size that it admits, the least first."""
        if (count := math.prod(most + 1 for most in self.capacities.values())) > _MOST_EXPORTED:
            cause = f"each combination of its dynamic sizes is checked, and it has {count:,}"
            raise ArgumentError(f"{self.unit.name} cannot be exported: {cause}, of {_MOST_EXPORTED:,} at most")
        for values in itertools.product(*(range(most + 1) for most in self.capacities.values())):
            with contextlib.suppress(CompileError, ArgumentError, ZeroDivisionError):
                yield self._resized(self.sizes(self.example) | dict(zip(self.capacities, values)))

    def _probes(self) -> Iterator[tuple[plans.Signature, plans.Checked]]:
        """Both ends of each class of each size, where the def accepts them."""
        for values in itertools.product(*map(_ends, self.capacities.values())):
            try:
                probe = self._resized(self.sizes(self.example) | dict(zip(self.capacities, values)))
                yield probe, plans.check(self.unit, probe)
            except (CompileError, ArgumentError, ZeroDivisionError):
                continue

    def _resized(self, sizes: Mapping[str, int]) -> plans.Signature:
        arguments, layouts = dict(self.example.arguments), dict(self.example.layouts)
        for name, argument in arguments.items():
            if isinstance(argument, ArrayArgument):
                lengths = [_value(self._declared.get((name, n)), sizes) for n in range(len(argument.shape))]
                shape = tuple(old if new is None else max(0, new) for new, old in zip(lengths, argument.shape))
                arguments[name] = replace(argument, shape=shape)
                if name in layouts and layouts[name].strides == dense_strides(argument.shape):
                    layouts[name] = Layout(dense_strides(shape), layouts[name].misalignment)
        return replace(self.example, arguments=_with_slots(self.unit, arguments), layouts=layouts)


def _innermost(unit: front.Unit) -> front.Def:
    while isinstance(unit, Derivative):
        unit = unit.primal
    assert isinstance(unit, front.Def)
    return unit


def _with_slots(unit: front.Unit, arguments: dict[str, front.Argument]) -> dict[str, front.Argument]:
    """With each tangent and cotangent in the shape of what it belongs to."""
    if not isinstance(unit, Derivative):
        return arguments
    own = [p.name for p in unit.primal.parameters]
    inner = _with_slots(unit.primal, {name: value for name, value in arguments.items() if name in own})
    if isinstance(unit, Gradient):
        models: list[Tensor | Var] = [tensor for _, tensor in unit.primal.check(inner).program.results]
    else:
        parameters = {p.name: p for p in unit.primal.check(inner).program.parameters}
        models = [parameters[name] for name in unit.variables if name in parameters]
    slots = zip((name for name in arguments if name not in own), (m for m in models if m.dtype.is_float))
    shaped = {name: ArrayArgument(m.dtype, m.shape) for name, m in slots if isinstance(m, Tensor) and m.shape}
    return arguments | inner | shaped


def _ends(capacity: int) -> list[int]:
    found = [1]
    while found[-1] < capacity:
        found += [found[-1] + 1, min(capacity, class_of(found[-1] + 1)[1])]
    return list(dict.fromkeys(found))


def _value(node: tree.Node | None, sizes: Mapping[str, int]) -> int | None:
    """Of a dimension that is plain arithmetic on sizes."""
    match node:
        case tree.Literal(value=int(value)):
            return value
        case Read(name=name):
            return sizes.get(name)
        case tree.Infix() if set(node.ops) <= _OPERATORS.keys():
            total, *rest = (_value(operand, sizes) for operand in node.operands)
            for op, operand in zip(node.ops, rest):
                total = None if total is None or operand is None else _OPERATORS[op](total, operand)
            return total
    return None
