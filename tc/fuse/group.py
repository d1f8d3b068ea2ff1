"""Groups statements into kernels, in near-linear time.

Each statement tries the latest kernel that it depends on, and then a few recent ones that read what it reads. A second
sweep offers runs of those kernels to the device as one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from tc.analysis import stencils
from tc.analysis.contraction import is_contraction
from tc.analysis.structure import Structures
from tc.fuse import graph, in_place, recompute, rules
from tc.fuse.axes import kernel_of
from tc.ir import walk
from tc.ir.expr import Tensor
from tc.ir.kernel import Fused, Kernel, Repeated, Ruling
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Reduce,
    Statement,
    Step,
    Update,
    any_of,
    is_sort,
    reads,
    statements,
    steps,
    writes,
)

Accepts = Callable[[Kernel], bool]
Rules = Callable[[Kernel], Ruling]  # on a kernel that is one loop
_Readers = dict[Tensor, set[Step | None]]  # `None` for what is outside the region

_RECENT = 8  # kernels searched for a sibling
_LONGEST_RUN = 6
_LONGEST_PIPELINE = 32


@dataclass(eq=False)
class _Group:
    steps: list[Step]
    siblings: list[tuple[Statement, Statement]] = field(default_factory=list)
    boundary: str = ""
    repeated: bool = False  # a loop that repeats its launches
    order: tuple[str, ...] = ()
    is_chain: bool = False  # recomputed products and their readers, which only the device can add to

    @property
    def is_open(self) -> bool:
        return not isinstance(self.steps[-1], Loop)


def group(program: Program, accepts: Accepts, rule: Rules, enabled: bool = True) -> Fused:
    body = _Grouping(accepts, rule, enabled, frozenset(program.outputs)).region(program.body, program.outputs)
    return Fused(program, tuple(body), in_place.storage(program))


def _with_work(body: Sequence[Node], needed: Collection[Tensor]) -> Iterator[Step]:
    """Leaves out the definitions of empty tensors, and of those that are overwritten unread."""
    readers = defaultdict(list)
    for step in steps(body):
        for tensor in reads(step):
            readers[tensor].append(step)

    def is_overwritten(statement: Statement) -> bool:
        if len(readers[statement.target]) != 1 or reads(statement) or graph.is_checked(statement):
            return False
        target, (reader,) = statement.target, readers[statement.target]
        consumed = target in graph.consumed(reader)
        start = statement if isinstance(statement, Map) else None
        return consumed and in_place.is_overwritten_unread(
            target, reader, lambda t: t in needed or bool(readers[t]), start
        )

    for step in steps(body):
        if isinstance(step, Loop):
            yield replace(step, body=tuple(_with_work(step.body, [carry.next for carry in step.carries])))
        elif isinstance(step, Update) or (step.target.size and not is_overwritten(step)):
            yield step


@dataclass(frozen=True)
class _Grouping:
    accepts: Accepts
    rule: Rules
    enabled: bool
    outputs: frozenset[Tensor]
    structures: Structures = field(default_factory=Structures)
    refused: dict[Hashable, str | None] = field(default_factory=dict)  # equal layers ask the same questions again
    accepted: dict[Hashable, bool] = field(default_factory=dict)

    def _key(self, run: Sequence[_Group], stored: Container[Tensor]) -> Hashable:
        members = [step for g in run for step in g.steps]
        siblings = tuple(members.index(s) for g in run for pair in g.siblings for s in pair)
        return self.structures.key(members, stored), siblings

    def region(
        self, body: Sequence[Node], needed: Collection[Tensor], order: tuple[str, ...] = ()
    ) -> Iterator[Kernel | Repeated]:
        working = list(_with_work(body, needed))
        readers: _Readers = defaultdict(set, {tensor: {None} for tensor in needed})
        for step in working:
            for tensor in reads(step):
                readers[tensor].add(step)
        groups, position = self._groups(working, readers), 0
        while position < len(groups):
            if self.enabled:
                _make_way(groups, position)
            first = groups[position]
            if first.repeated:
                (loop,) = first.steps
                assert isinstance(loop, Loop)
                inner = self.region(loop.body, [carry.next for carry in loop.carries], order + first.order)
                yield Repeated(loop.range, tuple(inner), _test(loop))
                position += 1
                continue
            kernel, count = self._longest_run(groups[position : position + _LONGEST_PIPELINE], readers)
            yield replace(kernel, order=order + first.order)
            position += count

    def _groups(self, body: Sequence[Step], readers: _Readers) -> list[_Group]:
        groups: list[_Group] = []
        made: dict[Tensor, int] = {}
        last_read: dict[Tensor, int] = {}
        taken = 0  # steps, by the chains so far
        for n, step in enumerate(body):
            if n < taken:
                continue
            inputs = reads(step)
            after = [made.get(t, -1) for t in inputs] + [last_read.get(t, -1) for t in graph.consumed(step)]
            earliest = max(after, default=-1)
            if whole := self._loop_group(groups, step) if isinstance(step, Loop) else self._chain(body, n, readers):
                groups.append(whole)
                taken = n + len(whole.steps) * (not isinstance(step, Loop))
                # The groups that the loop took in are gone, and what they made and read is now at its position.
                for member in groups[-1].steps:
                    made.update(dict.fromkeys(writes(member), len(groups) - 1))
                    last_read.update(dict.fromkeys(reads(member), len(groups) - 1))
                continue
            assert not isinstance(step, Loop)
            position = self._join(groups, earliest, step, readers)
            if position is None:
                position = len(groups)
                groups.append(_Group([step]))
            made[step.target] = position
            last_read.update({t: max(position, last_read.get(t, -1)) for t in inputs})
        return groups

    def _chain(self, body: Sequence[Step], first: int, readers: _Readers) -> _Group | None:
        members = list(body[first : first + recompute.chain_length(body, first)])
        if not members or any(isinstance(step, Loop) for step in members):
            return None
        if recompute.is_pointwise(kernel_of(members)):
            return _Group(members)
        return _Group(members, is_chain=True) if self._is_accepted([_Group(members)], readers) else None

    def _join(self, groups: list[_Group], earliest: int, statement: Statement, readers: _Readers) -> int | None:
        """Adds the statement to a group no earlier than `earliest`, and returns that group's position."""
        inputs = set(reads(statement))
        for position in sorted({earliest, *range(max(earliest, len(groups) - _RECENT), len(groups))} - {-1}):
            candidate = groups[position]
            members = list(statements(candidate.steps))
            siblings = [(s, statement) for s in members[-_RECENT:] if rules.are_siblings(s, statement)][:1]
            if not self.enabled:
                reason: str | None = "fusion is switched off"
            elif not candidate.is_open:
                reason = "it comes after a loop"
            elif candidate.is_chain and any(s.target in inputs for s in members):
                siblings, joined = [], _Group([*candidate.steps, statement])
                fits = not isinstance(statement, Reduce) and self._is_accepted([joined], readers)
                reason = None if fits else "it does not just finish a result of the streamed products"
            elif not candidate.is_chain and (siblings or any(s.target in inputs for s in members)):
                siblings = [] if any(s.target in inputs for s in members) else siblings
                reason = self._refusal(_Group([*candidate.steps, statement], candidate.siblings + siblings))
            else:
                reason = "it reads nothing that this kernel makes"
            if reason is None:
                candidate.steps.append(statement)
                candidate.siblings += siblings
                candidate.boundary = ""
                return position
            candidate.boundary = candidate.boundary or f"{statement.target.name} was not fused: {reason}"
        return None

    def _refusal(self, joined: _Group) -> str | None:
        names = [s.target.name for s in statements(joined.steps) if isinstance(s, Update)]  # a reason may cite them
        key = self._key([joined], self.outputs), *names
        if key not in self.refused:
            self.refused[key] = rules.refusal(replace(kernel_of(joined.steps, joined.siblings), stored=self.outputs))
        return self.refused[key]

    def _loop_group(self, groups: list[_Group], loop: Loop) -> _Group:
        """A loop that runs inside a kernel also takes in the maps just before it that make its starting values."""
        if groups:
            groups[-1].boundary = groups[-1].boundary or "a loop comes next"
        if not self.enabled or loop.on_host or not any(statements([loop])) or any(map(is_sort, statements([loop]))):
            return _Group([loop], repeated=True)
        ruling = self.rule(kernel := kernel_of([loop]))
        if not ruling.runs_inside:
            return _Group([loop], repeated=True, order=ruling.order)
        members: list[Step] = [loop]
        starts = graph.consumed(loop) if ruling.takes_starts else []
        while groups and all(isinstance(s, Map) and s.target in starts for s in groups[-1].steps):
            if kernel_of([*groups[-1].steps, *members]).points < kernel.points:
                break
            members = [*groups.pop().steps, *members]
        return _Group(members, order=ruling.order)

    def _longest_run(self, groups: Sequence[_Group], readers: _Readers) -> tuple[Kernel, int]:
        count = 1
        while self.enabled and count < min(len(groups), _LONGEST_RUN) and _feeds(groups[:count], groups[count]):
            count += 1
        for length in sorted({*range(2, count + 1), *(_pipelines(groups) if self.enabled else ())}, reverse=True):
            if self._is_accepted(groups[:length], readers):
                return _finished(groups[:length], readers), length
        return _finished(groups[:1], readers), 1

    def _is_accepted(self, run: Sequence[_Group], readers: _Readers) -> bool:
        key = self._key(run, _stored(run, readers))
        if key not in self.accepted:
            kernel = _finished(run, readers)
            self.accepted[key] = not rules.in_place_refusal(kernel) and self.accepts(kernel)
        return self.accepted[key]


def _test(loop: Loop) -> Kernel | None:
    if not loop.flag:
        return None
    going = any_of(loop.flag.current, loop.origin)
    return Kernel((), (going,), frozenset({going.target}), "the loop's launches wait for it")


def _make_way(groups: list[_Group], position: int) -> None:
    """Moves a product past what does not wait for it, to its first reader, so that the two may share a kernel."""
    product, between = groups[position], groups[position + 1 : position + _LONGEST_RUN]
    if not product.is_open or not any(map(is_contraction, statements(product.steps))):
        return
    made = {tensor for step in product.steps for tensor in writes(step)}
    for n, other in enumerate(between):
        if any(tensor in made for step in other.steps for tensor in reads(step)):
            groups[position : position + n + 1] = [*between[:n], product]
            return
        in_place = not all(isinstance(step, Map | Reduce) for step in (*product.steps, *other.steps))
        if in_place or any(map(is_contraction, statements(other.steps))):
            return


def _feeds(run: Sequence[_Group], following: _Group) -> bool:
    if not all(g.is_open and not g.is_chain and not any(map(is_sort, g.steps)) for g in (run[-1], following)):
        return False
    made = {tensor for g in run for step in g.steps for tensor in writes(step)}
    return any(tensor in made for step in following.steps for tensor in reads(step))


def _pipelines(groups: Sequence[_Group]) -> list[int]:
    """Some lengths at which the first groups may be a pipeline of stencils, which can be longer than other runs."""
    made: set[Tensor] = set()
    updated: set[Tensor] = set()
    lengths: list[int] = []
    for length, g in enumerate(groups, 1):
        if not all(stencils.is_stage(step) and updated.isdisjoint(reads(step)) for step in g.steps):
            break
        if lengths or any(stencils.reads_neighbours(s, made) for s in statements(g.steps)):
            lengths.append(length)
        made.update(s.target for s in statements(g.steps))
        updated.update(s.target for s in g.steps if isinstance(s, Update))
    return lengths[:-4:4] + lengths[-4:]


def _finished(run: Sequence[_Group], readers: _Readers) -> Kernel:
    kernel = kernel_of([step for g in run for step in g.steps], [pair for g in run for pair in g.siblings])
    return replace(kernel, stored=_stored(run, readers), boundary=run[-1].boundary)


def _stored(run: Sequence[_Group], readers: _Readers) -> frozenset[Tensor]:
    members = {step for g in run for step in g.steps}
    stored = {t for step in members for t in writes(step) if not readers[t] <= members}
    stored.update(t for s in members if isinstance(s, Update) or _checks_unread(s, readers) for t in writes(s))
    return frozenset(stored)


def _checks_unread(step: Step, readers: _Readers) -> bool:
    """Whether only storing the value makes sure that each of its elements is checked."""
    if isinstance(step, Loop) or not graph.is_checked(step):
        return False
    return not any(
        graph.reads_all(reader, load)
        for reader in readers[step.target]
        if reader is not None and not isinstance(reader, Loop)
        for load in walk.loads(reader.value)
        if load.tensor is step.target
    )
