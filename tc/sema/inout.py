"""The rules for the arguments of `inout` parameters."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tc.diagnostics import Origin
from tc.ir import build
from tc.ir.expr import Tensor, axis
from tc.ir.program import Range, Update
from tc.poly import proofs
from tc.sema.context import Frame
from tc.sema.nodes import TK_CALL, Access, Read
from tc.sema.values import Array, Value
from tc.sema.wording import quoted
from tc.syntax import tree


def writable(frame: Frame, node: tree.Node, described: str) -> Array:
    """The tensor that the argument is, or is a view of."""
    name = node.name if isinstance(node, Read | Access) else None
    if any(parameter.name == name and not parameter.inout for parameter in frame.definition.parameters):
        remedy = f"declare it `inout` in {frame.definition.name}, or pass a copy"
        raise frame.error(node.span, f"{described} is written in place, and `{name}` is immutable; {remedy}")
    if name is None or name not in frame.tensors:
        allowed = "a temporary, a result, an `inout` parameter or a view of one"
        raise frame.error(node.span, f"{described} is written in place, so it takes {allowed}, not {quoted(node.span)}")
    return frame.tensors[name]


def _apart(frame: Frame, a: Array, b: Array) -> bool:
    axes = [axis(own.var.name, own.extent) for own in b.axes]
    ranges = [*frame.loops, *map(Range.of, [*(own.var for own in a.axes), *axes])]
    return proofs.disjoint(a.subscripts, b.at(axes), ranges)


def check_arguments(
    frame: Frame, node: TK_CALL, given: Mapping[str, tree.Node], values: Mapping[str, Value], written: Sequence[str]
) -> None:
    for name, value in values.items():
        indices = value.uses.indices.union(value.labels or () if isinstance(value, Array) and name in written else ())
        if indices:
            problem = f"{node.name} has an `inout` parameter, so the index `{min(indices)}` cannot map its call"
            raise frame.error(given[name].span, f"{problem}; use a `for` loop")
    arrays = {name: value for name, value in values.items() if isinstance(value, Array)}
    for name, value in values.items():
        argument = given[name]
        if isinstance(argument, Read) and argument.name in frame.tensors:
            arrays[name] = value if isinstance(value, Array) else frame.tensors[argument.name]
    for (first, a), (second, b) in itertools.combinations(arrays.items(), 2):
        if a.tensor is not b.tensor or not {first, second}.intersection(written):
            continue
        whole = isinstance(given[first], Read) or isinstance(given[second], Read)
        if whole or not (frame.session.probing or _apart(frame, a, b)):
            pair = f"the arguments for `{first}` and `{second}` of {node.name}"
            problem = f"{pair} may overlap in `{a.name}`, and an `inout` argument must not overlap another"
            raise frame.error(given[second].span, f"{problem}; pass a copy")


def new_values(frame: Frame, views: Sequence[Array], updates: Sequence[Tensor], origin: Origin) -> list[Array]:
    """Each written tensor after the call. The call updates a tensor once for each view of it, so these are merged."""
    latest: dict[str, Tensor] = {}
    for view, update in zip(views, updates):
        if view.name in latest:
            ranges = tuple(Range.of(a.var) for a in view.axes)
            merged, value = replace(update), build.load(update, view.subscripts)
            frame.body.append(Update(merged, latest[view.name], ranges, view.subscripts, value, origin, view.valid))
            update = merged
        latest[view.name] = update
    return [replace(frame.tensors[name], tensor=tensor) for name, tensor in latest.items()]
