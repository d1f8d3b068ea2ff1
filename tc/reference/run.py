"""Runs programs: statements in order, loops one iteration at a time, and calls as calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tc.diagnostics import CallSite
from tc.ir import build, descent
from tc.ir.descent import Descent
from tc.ir.expr import Expr, Tensor, Var
from tc.ir.program import Call, Loop, Node, Program, Range, View, reads, writes
from tc.reference.domain import blocks
from tc.reference.operators import Array
from tc.reference.points import MEMBER, Frame, Points, take, values
from tc.reference.statements import compute

Values = Mapping[str, Array | int | float | bool]
# Lays a batched value out as `trace` shows it: the axes that map the calls, and then its own.
Arrange = Callable[[Array], Array]

_BATCH_ELEMENTS = 1 << 22  # of the largest tensor in a batch of calls


def evaluate(program: Program, values: Values) -> tuple[Array, ...]:
    """The results, as new arrays. `inout` arguments are written once all has gone well."""
    frame = _entry(program, values)
    descent.finish(_Machine(program.name, tracing=False).program(program, frame, ()))
    results = tuple(frame.values[tensor][0, ...].copy() for _, tensor in program.results)
    finals = [frame.values[final][0, ...].copy() for _, final in program.updates]
    for (parameter, _), final in zip(program.updates, finals):
        given = values[parameter.name]
        assert isinstance(given, np.ndarray)
        np.copyto(given, final, where=given != final if final.dtype == bool else True)  # true may stay 255
    return results


def trace(program: Program, values: Values) -> Iterator[tuple[str, Array]]:
    """Each of the author's statements as it completes. No argument is written, `inout` or not.

    Inside a mapped call the array has the mapping indices as leading axes, and is 0 where no call was made.
    """
    machine = _Machine(program.name, tracing=True)
    return descent.drive(machine.program(program, _entry(program, values), (lambda batch: batch[0, ...],)))


def _entry(program: Program, given: Values) -> Frame:
    frame = Frame(1, {})
    for parameter in program.parameters:
        value = given[parameter.name]
        if isinstance(value, int | float):
            value = build.const(value, parameter.dtype).value
        batch = np.asarray(value, parameter.dtype.numpy)[np.newaxis]
        frame.values[parameter] = batch.view(np.uint8) != 0 if batch.dtype == bool else batch
    return frame


def _placed(shape: tuple[int, ...], place: tuple[Array, ...]) -> Arrange:
    def arrange(batch: Array) -> Array:
        whole = np.zeros((*shape, *batch.shape[1:]), batch.dtype)
        whole[place] = batch
        return whole

    return arrange


def _view(view: View, subscripts: Sequence[Expr], frame: Frame, calls: Points) -> tuple[Points, list[Array]]:
    """The points of a view in each of a list of calls, and the value of `subscripts` there."""
    extents = (*calls.shape, *(a.extent for a in view.axes))
    rows, *columns = np.ix_(*map(np.arange, extents))
    points = Points(extents, {index: at[rows] for index, at in calls.indices.items()} | dict(zip(view.axes, columns)))
    if 0 in extents:
        return points, [np.zeros(extents, e.dtype.numpy) for e in subscripts]
    return points, values(subscripts, frame, points)


def _argument(argument: View | Expr, frame: Frame, calls: Points) -> Array:
    if isinstance(argument, Expr):
        return values([argument], frame, calls)[0].reshape(-1)
    points, (value,) = _view(argument, [build.load(argument.tensor, argument.subscripts)], frame, calls)
    return np.broadcast_to(value, (len(value) if value.ndim else 1, *points.shape[1:]))


def _among(frame: Frame, members: Array) -> Frame:
    if len(members) == frame.size:
        return frame
    return replace(frame, size=len(members), values={symbol: take(v, members) for symbol, v in frame.values.items()})


def _replaced(whole: Array, size: int, members: Array, part: Array) -> Array:
    if len(members) == size:
        return part
    whole = np.broadcast_to(whole, (size, *whole.shape[1:])).copy()
    whole[members] = part
    return whole


@dataclass
class _Machine:
    name: str
    tracing: bool
    _dying: dict[Program, list[list[Tensor]]] = field(default_factory=dict)

    def dying(self, program: Program) -> list[list[Tensor]]:
        """For each node of the body, the tensors that nothing after it needs."""
        if program not in self._dying:
            needed = set(program.outputs)
            found = []
            for node in reversed(program.body):
                found.append([tensor for tensor in (*reads(node), *writes(node)) if tensor not in needed])
                needed.update(found[-1])
            self._dying[program] = found[::-1]
        return self._dying[program]

    def program(self, program: Program, frame: Frame, layout: tuple[Arrange, ...]) -> Descent[None]:
        for node, dead in zip(program.body, self.dying(program)):
            yield self.node(node, frame, layout)
            for tensor in dead:
                del frame.values[tensor]

    def node(self, node: Node, frame: Frame, layout: tuple[Arrange, ...]) -> Descent[None]:
        if isinstance(node, Loop):
            yield self.loop(node, frame, layout)
        elif isinstance(node, Call):
            yield self.call(node, frame, layout)
        else:
            value = frame.values[node.target] = compute(node, frame)
            if self.tracing and node.origin.name:
                for arrange in reversed(layout):
                    value = arrange(value)
                yield self.path((*frame.calls, *node.origin.calls), node.origin.name), value.copy()

    def path(self, calls: Sequence[CallSite], name: str) -> str:
        steps = [site.callee if site.ordinal == 1 else f"{site.callee}#{site.ordinal}" for site in calls]
        return "/".join([self.name, *steps, name])

    def loop(self, loop: Loop, frame: Frame, layout: tuple[Arrange, ...]) -> Descent[None]:
        everyone = Points((frame.size,), {MEMBER: np.arange(frame.size)})
        lo, hi = map(everyone.spread, values([loop.range.lo, loop.range.hi], frame, everyone))
        needed: set[Tensor | Var] = {*reads(loop), *(symbol for symbol in frame.values if isinstance(symbol, Var))}
        carried = {carry.current: frame.values[carry.initial] for carry in loop.carries}
        step = 0
        going = np.ones(frame.size, bool)  # members of a batch may run for different lengths
        while len(members := np.flatnonzero(going & (lo + step < hi))):
            state = {symbol: frame.values[symbol] for symbol in needed} | {loop.range.index: lo + step}
            state.update(carried.items())
            inner = _among(replace(frame, values=state), members)
            for node in loop.body:
                arranged = layout if inner.size == frame.size else (*layout, _placed((frame.size,), (members,)))
                yield self.node(node, inner, arranged)
                if loop.condition in writes(node):
                    going[members] = inner.values[loop.condition]
                    inner, members = _among(inner, np.flatnonzero(going[members])), members[going[members]]
                    if not inner.size:
                        break
            for carry in loop.carries if inner.size else ():
                new = inner.values[carry.next]
                carried[carry.current] = _replaced(carried[carry.current], frame.size, members, new)
            if loop.flag and not carried[loop.flag.current].any():
                break
            step += 1
        frame.values.update({carry.final: carried[carry.current] for carry in loop.carries})

    def batches(self, call: Call, frame: Frame) -> Iterator[Points]:
        """Lists of the points where the call is made. A trace shows whole tensors, and so gets a single list."""
        found = (
            points.where(values([call.predicate], frame, points)[0])
            for points in blocks([Range.of(a) for a in call.axes], frame)
        )
        if self.tracing:
            parts = [points for points in found if points.shape[0]]
            if parts:
                indices = {index: np.concatenate([p.indices[index] for p in parts]) for index in parts[0].indices}
                yield Points(indices[MEMBER].shape, indices)
            return
        made = [tensor for node in call.callee.body for tensor in writes(node)]
        sizes = [t.size for t in (*call.callee.parameters, *made) if isinstance(t, Tensor)]
        step = max(1, _BATCH_ELEMENTS // max([1, *sizes]))
        for points in found:
            for start in range(0, points.shape[0], step):
                indices = {index: at[start : start + step] for index, at in points.indices.items()}
                yield Points(indices[MEMBER].shape, indices)

    def call(self, call: Call, frame: Frame, layout: tuple[Arrange, ...]) -> Descent[None]:
        callee, state = call.callee, frame.values
        arguments = dict(zip(callee.parameters, call.arguments))
        for result in call.results:
            state[result] = np.zeros((frame.size, *result.shape), result.dtype.numpy)
        views = call.updated_views
        for update, view in zip(call.updates, views):
            state[update] = np.broadcast_to(state[view.tensor], (frame.size, *update.shape)).copy()
        for calls in self.batches(call, frame):
            given = {parameter: _argument(argument, frame, calls) for parameter, argument in arguments.items()}
            inner = Frame(calls.shape[0], given, (*frame.calls, call.site))
            place = tuple(calls.indices[index] for index in (MEMBER, *call.axes))
            arrange = _placed((frame.size, *(a.extent for a in call.axes)), place)
            yield self.program(callee, inner, (*layout, arrange))
            for result, (_, tensor) in zip(call.results, callee.results):
                state[result][place] = given[tensor]
            for update, view, (_, final) in zip(call.updates, views, callee.updates):
                points, subscripts = _view(view, view.subscripts, frame, calls)
                state[update][(points.spread(points.indices[MEMBER]), *subscripts)] = given[final]
