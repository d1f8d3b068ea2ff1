"""Tapes, which give the backward pass of a loop the values that each forward iteration saw."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tc.autodiff.addends import AdjointTerm
from tc.autodiff.adjoint import Writer
from tc.ir import build, walk
from tc.ir.expr import Expr, Tensor, axes_for
from tc.ir.program import Carry, Loop, Node, Range, Statement, Update, reads, volume
from tc.poly import dependences


@dataclass(frozen=True)
class Recording:
    """A region whose loops also store what they carry into each iteration. Most tapes go unread, and are dropped."""

    body: list[Node] = field(default_factory=list)
    tapes: dict[Tensor, Tensor] = field(default_factory=dict)  # by the carried value


def recorded(body: Iterable[Node]) -> Recording:
    recording = Recording()
    for node in body:
        recording.body.append(_taped(node, recording) if isinstance(node, Loop) else node)
    return recording


def _taped(loop: Loop, recording: Recording) -> Loop:
    before, inside = Writer(loop.origin, recording.body), Writer(loop.origin)
    step, carries = build.sub(loop.range.index, loop.range.lo), list(loop.carries)
    for value in (carry.current for carry in loop.carries):
        blank = before.zeros(f"{value.name}_tape", value.dtype, (volume([loop.range]), *value.shape))
        axes, current = axes_for(value.shape), replace(blank)
        row = AdjointTerm(tuple(map(Range.of, axes)), (step, *map(build.subscript, axes)), (), build.load(value, axes))
        carries.append(Carry(blank, current, inside.update(current, row), replace(blank)))
        recording.tapes[value] = carries[-1].final
    return replace(loop, carries=tuple(carries), body=(*inside.body, *loop.body))


def settled(loop: Loop, carry: Carry) -> list[Tensor]:
    """The versions of a carried tensor, if no element changes once it has been read; otherwise none.

    Then the final value can stand for them all. `H(t, d) = a * H(t - 1, d)` needs no copy of `H` for each `t`.
    """
    made = {node.target: node for node in loop.body if isinstance(node, Update) and node.op in (None, "add")}
    updates: list[Update] = []
    version = carry.next
    while version in made:
        updates.insert(0, made[version])
        version = made[version].base
    if version is not carry.current:
        return []
    versions = [version, *(update.target for update in updates)]
    for node in loop.body:
        if isinstance(node, Loop):
            if not set(versions).isdisjoint(reads(node)):
                return []
            continue
        assert isinstance(node, Statement)
        for load in (load for load in walk.loads(*node.expressions) if load.tensor in versions):
            done = versions.index(load.tensor)
            if any(dependences.overwrites(loop.range, u, node, load, n >= done) for n, u in enumerate(updates)):
                return []
    return versions


def copied(body: Sequence[Node], tensors: dict[Tensor, Tensor], given: Mapping[Expr, Expr]) -> Iterator[Node]:
    """The statements with other scalars and with new targets, which are added to `tensors`."""

    def fresh(tensor: Tensor) -> Tensor:
        return tensors.setdefault(tensor, replace(tensor))

    for node in body:
        if isinstance(node, Loop):
            starts = [(tensors.get(c.initial, c.initial), fresh(c.current)) for c in node.carries]
            inner = tuple(copied(node.body, tensors, given))
            ends = [(tensors.get(c.next, c.next), fresh(c.final)) for c in node.carries]
            steps = Range(node.range.index, *walk.rewrite_all([node.range.lo, node.range.hi], given=given))
            yield Loop(steps, tuple(Carry(*start, *end) for start, end in zip(starts, ends)), inner, node.origin)
        else:
            assert isinstance(node, Statement)
            statement = replace(node.rewritten(walk.loading(tensors), given), target=fresh(node.target))
            if isinstance(statement, Update):
                statement = replace(statement, base=tensors.get(statement.base, statement.base))
            yield statement
