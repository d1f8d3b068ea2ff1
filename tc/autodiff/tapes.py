"""Tapes, which give the backward pass of a loop the values that each forward iteration saw.

A read of a carried tensor is served, at the least cost first, by the tensor's final value if nothing overwrites the
element, by a tape of just the elements read, or by a tape of the whole tensor. Tapes that go unread are dropped later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tc.autodiff import versions
from tc.autodiff.addends import AdjointTerm
from tc.autodiff.adjoint import Writer
from tc.autodiff.versions import Nest
from tc.ir import build, trips, walk
from tc.ir.expr import Expr, Load, Tensor, Var, axes_for
from tc.ir.program import (
    Carry,
    Loop,
    Map,
    Node,
    Range,
    Statement,
    Update,
    bounds_of,
    domain,
    needed_for,
    steps,
    volume,
    writes,
)

_Read = tuple[Nest, Load]


@dataclass(frozen=True)
class _Tape:
    """Holds `load` for each iteration of `nest` and each point of `ranges`."""

    nest: Nest
    ranges: tuple[Range, ...]
    load: Load

    @property
    def over(self) -> list[Range]:
        return [*(loop.range for loop in self.nest), *self.ranges]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*map(capacity, self.nest), *(volume([r]) for r in self.ranges))

    @property
    def place(self) -> tuple[Expr, ...]:
        return tuple(build.subscript(build.sub(r.index, r.lo)) for r in self.over)

    @property
    def has_room(self) -> Expr:
        """Only a call that fails a bounds check runs past the end."""
        short = [(at, n) for at, n, r in zip(self.place, self.shape, self.over) if n < volume([r])]
        return build.both(*(build.lt(at, n) for at, n in short))

    def read(self, tensor: Tensor) -> Expr:
        return build.select(self.has_room, build.load(tensor, self.place), 0)

    def write(self, writer: Writer, tensor: Tensor) -> Tensor:
        ends = zip(self.load.subscripts, self.load.tensor.shape)
        inside = build.both(*(condition for s, n in ends for condition in build.within(s, 0, n)))
        value = build.select(inside, self.load, 0)  # the read's own guards stay behind
        return writer.update(tensor, AdjointTerm(self.ranges, self.place, (self.has_room,), value))


def capacity(loop: Loop) -> int:
    """At most how many iterations a call that succeeds has. A loop cannot get far past the end of what it reads."""
    most = volume([loop.range])
    if build.known(build.sub(loop.range.hi, loop.range.lo)) is not None:
        return most
    certain = [s for s in loop.body if isinstance(s, Statement) and all(r.constant and volume([r]) for r in domain(s))]
    roots = [s.predicate if isinstance(s, Update) and s.predicate is not build.TRUE else s.value for s in certain]
    index = loop.range.index
    limit = trips.checked_limit(index, roots, (), lambda term: not (walk.mentions(term, [index]) or walk.loads(term)))
    return min(most, limit or most)


@dataclass
class Recorder:
    linear: Container[Tensor]  # these are never run, and so need no tape
    shortens: bool
    # One iteration of each loop, in terms of its variable and of what there is once the loop has ended.
    replays: dict[Loop, list[Node]] = field(default_factory=dict)
    flags: dict[Loop, Tensor] = field(default_factory=dict)  # the tape of each loop's `Flag`
    owners: dict[Tensor, Var] = field(default_factory=dict)  # for each blank tape, the variable of its loop

    def recorded(self, body: Iterable[Node]) -> list[Node]:
        """The region, with its loops also writing tapes. Loops inside them get theirs when they are replayed."""
        made: list[Node] = []
        for node in body:
            made.append(self._taped(Writer(node.origin, made), node) if isinstance(node, Loop) else node)
        return made

    def _taped(self, before: Writer, loop: Loop) -> Loop:
        carries = [carry for carry in loop.carries if carry.current not in self.linear]
        wholes = [_whole(loop, carry.current) for carry in carries]
        served: dict[_Read, Expr] = {}
        parts = [tape for carry in carries if self.shortens for tape in _parts(loop, carry, served)]
        held = {tape: before.zeros(_name(tape), tape.load.dtype, tape.shape) for tape in (*wholes, *parts)}
        self.owners.update(dict.fromkeys(held.values(), loop.range.index))
        taped = _writing((loop,), held)
        states = [Map(t.load.tensor, tuple(r.index for r in t.ranges), t.read(held[t]), loop.origin) for t in wholes]
        if loop.flag:
            self.flags[loop] = held[wholes[carries.index(loop.flag)]]
        served |= {(tape.nest, tape.load): tape.read(held[tape]) for tape in parts}
        self.replays[loop] = [*states, *_serving((loop,), served)]
        return taped


def _name(tape: _Tape) -> str:
    return f"{tape.load.tensor.name}_tape"


def _whole(loop: Loop, tensor: Tensor) -> _Tape:
    axes = axes_for(tensor.shape)
    return _Tape((loop,), tuple(map(Range.of, axes)), Load(tensor, tuple(map(build.subscript, axes))))


def _parts(loop: Loop, carry: Carry, served: dict[_Read, Expr]) -> list[_Tape]:
    """The tapes for reads of a small part of the tensor. `served` is told of the reads that need none."""
    history = versions.history(loop, carry) or [versions.Version(carry.current, (loop,))]
    is_updated = history[-1].tensor is carry.next
    position = {version.tensor: n for n, version in enumerate(history)}
    reads: dict[_Read, set[tuple[Range, ...]]] = defaultdict(set)
    for nest, statement in versions.nested([loop]):
        for load in (load for load in walk.loads(*statement.expressions) if load.tensor in position):
            reads[nest, load].add(needed_for(load.subscripts, domain(statement)))
    tapes = []
    for (nest, load), (ranges, *others) in reads.items():
        tape, seen = _Tape(nest, ranges, load), position[load.tensor]
        if others:
            continue
        later = (versions.is_written_later(history, seen, n, tape.over, load.subscripts) for n in position.values())
        if is_updated and not any(later):
            served[nest, load] = Load(carry.final, load.subscripts)
        elif walk.is_harmless(*load.subscripts) and not any(map(walk.reads_or_checks, bounds_of(ranges))):
            tapes.append(tape)
    chosen, room = [], carry.current.size // 2
    for tape in sorted(tapes, key=lambda tape: volume(tape.over[1:])):
        room -= volume(tape.over[1:])
        chosen += [tape] * (room >= 0)
    return chosen


def _writing(nest: Nest, held: dict[_Tape, Tensor]) -> Loop:
    """The innermost loop of the nest, carrying the tapes that it writes. `held` follows their latest versions."""
    loop = nest[-1]
    initial = {tape: tensor for tape, tensor in held.items() if tape.nest[: len(nest)] == nest}
    current = {tape: replace(tensor) for tape, tensor in initial.items()}
    held.update(current)
    writer = Writer(loop.origin)
    pending = [tape for tape in initial if tape.nest == nest]
    unmade = {tensor for step in loop.body for tensor in writes(step)}
    for step in [*steps(loop.body), None]:
        for tape in [tape for tape in pending if unmade.isdisjoint(walk.tensors(tape.load))]:
            held[tape] = tape.write(writer, held[tape])
            pending.remove(tape)
        if step:
            writer.body.append(_writing((*nest, step), held) if isinstance(step, Loop) else step)
            unmade.difference_update(writes(step))
    added = [Carry(initial[tape], current[tape], held[tape], replace(held[tape])) for tape in initial]
    held.update({tape: carry.final for tape, carry in zip(initial, added)})
    return replace(loop, carries=(*loop.carries, *added), body=tuple(writer.body))


def _serving(nest: Nest, served: Mapping[_Read, Expr]) -> Iterator[Node]:
    for step in steps(nest[-1].body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_serving((*nest, step), served)))
        else:
            given: dict[Expr, Expr] = {e: served[nest, e] for e in walk.loads(*step.expressions) if (nest, e) in served}
            yield step.rewritten(given=given) if given else step
