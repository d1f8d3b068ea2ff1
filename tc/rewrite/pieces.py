"""Bounds scratch for any program: large temporaries, with all that makes and reads them, run over pieces of one axis.

G(i,j) +=! ...                      for each piece of i
P = softmax(G)              =>          G, P = the same, for the piece alone
a(j) +=! P(i,j)                         a(j) += the piece's sum
b(i) max=! P(i,j)                       b(piece) = the piece's maxima
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tc.analysis.ties import UnionFind
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var, axis, numbered_axes
from tc.ir.program import (
    Carry,
    Loop,
    Map,
    Program,
    Range,
    Reduce,
    Statement,
    Step,
    Update,
    domain,
    identity,
    is_sort,
    reads,
    steps,
    writes,
)
from tc.rewrite.recompute import recomputed

_LARGE = 8  # a temporary is large if this many of it would pass the limit
_MOST_SIZES = 4
_ALIGNMENTS = (128, 16, 4)  # of a piece's length


def in_pieces(program: Program, stored: Collection[Tensor], limit: int) -> Program:
    """`stored` has the temporaries that reach memory as the program stands. It is returned if nothing can be done."""
    body = _region(list(steps(program.body)), set(program.outputs), stored, limit)
    return program if body == list(program.body) else replace(program, body=tuple(body))


def _region(body: list[Step], outputs: set[Tensor], stored: Collection[Tensor], limit: int) -> list[Step]:
    for position, loop in enumerate(body):
        if isinstance(loop, Loop):
            inner = _region(list(steps(loop.body)), {carry.next for carry in loop.carries}, stored, limit)
            body[position] = loop if inner == list(loop.body) else replace(loop, body=tuple(inner))
    large = {t for step in body for t in writes(step) if t.nbytes * _LARGE > limit and t not in outputs}
    for seed in [t for step in body for t in writes(step) if t in large and t in stored]:
        if seed not in large:
            continue
        ways = list(_ways(body, seed, large, outputs, stored, limit))
        joined = [s for s in _members(body, seed, large) if not isinstance(s, Loop)]
        largest = {t for t in large if 3 * t.nbytes > seed.nbytes}
        large.difference_update(s.target for s in joined)
        if 2 * sum(s.target.nbytes for s in joined if s.target in stored) <= limit:
            continue
        if all(2 * way.whole > limit for way in ways) and (again := recomputed(body, joined, largest)):
            changed, copies = again
            kept = {*stored, *(copy for t, copy in copies.items() if t in stored)}
            sized = {copies.get(s.target, s.target) for s in joined if s.target.nbytes * _LARGE > limit} - outputs
            ways += _ways(changed, copies.get(seed, seed), sized, outputs, kept, limit)
        if ways:
            body = min(ways, key=lambda way: way.cost).applied()
    return body


@dataclass(frozen=True)
class _Way:
    body: Sequence[Step]
    cut: _Cut
    count: int  # of the pieces that would fit
    wanted: set[Tensor]  # by the steps that are not cut
    whole: int  # bytes of the large temporaries that still exist whole

    @property
    def cost(self) -> tuple[int, int, int]:
        """Pieces of the slowest axis stay together in memory, but the axis must be long enough."""
        return self.whole, max(0, self.count - self.cut.length // self.cut.least), self.cut.sums

    def applied(self) -> list[Step]:
        members = list(self.cut.indices)
        later = _descendants(self.body, members)
        before = [step for step in self.body if step not in later]
        after = [step for step in self.body if step in later and step not in members]
        return [*before, *_Pieces(self.cut, _piece_length(self.cut, self.count), self.wanted).steps(), *after]


def _ways(
    body: Sequence[Step], seed: Tensor, large: set[Tensor], outputs: set[Tensor], stored: Collection[Tensor], limit: int
) -> Iterator[_Way]:
    """A smaller tensor, such as a weight's gradient, may lack the axis, so the smallest are left out in turn."""
    sizes = {t.nbytes for step in _members(body, seed, large) for t in writes(step) if t in large}
    for least in sorted(size for size in sizes if size <= seed.nbytes)[:_MOST_SIZES]:
        members = _members(body, seed, {t for t in large if t.nbytes >= least})
        statements = [s for s in members if not isinstance(s, Loop)]
        taken = sum(s.target.nbytes for s in statements if s.target in stored and not isinstance(s, Update))
        if len(statements) == len(members) and 2 * taken > limit:
            wanted = outputs.union(*(reads(step) for step in body if step not in members))
            whole = sum(s.target.nbytes for s in statements if s.target in wanted and s.target in large)
            yield from (_Way(body, cut, -(-2 * taken // max(1, limit)), wanted, whole) for cut in _cuts(statements))


def _descendants(body: Sequence[Step], members: Collection[Step]) -> set[Step]:
    """The members, and all that waits for one."""
    found, made = set(members), {t for step in members for t in writes(step)}
    for step in body:
        if not made.isdisjoint(reads(step)):
            found.add(step)
            made.update(writes(step))
    return found


def _members(body: Sequence[Step], seed: Tensor, large: set[Tensor]) -> list[Step]:
    """The steps that are joined to the seed by large tensors, and those that lie between two of them."""
    joined = UnionFind()
    for step in body:
        for tensor in large.intersection((*reads(step), *writes(step))):
            joined.tie(step, tensor)
    touching = {step for step in body if joined.find(step) == joined.find(seed)}
    later, needed, members = _descendants(body, touching), set[Tensor](), []
    for step in reversed(body):
        if step in touching or (step in later and not needed.isdisjoint(writes(step))):
            members.append(step)
            needed.update(reads(step))
    return members[::-1]


@dataclass(frozen=True)
class _Cut:
    indices: dict[Statement, Var]  # each statement's own, in order
    positions: dict[Tensor, int]  # in each tensor that has the axis
    length: int

    @property
    def sums(self) -> int:
        """How many statements combine the pieces."""
        return sum(s.target not in self.positions for s in self.indices)

    @property
    def least(self) -> int:
        """A reduction keeps its range only if that has two terms."""
        return 2 if self.sums else 1


def _cuts(members: Sequence[Statement]) -> Iterator[_Cut]:
    """The axes along which no statement reads what another piece makes."""
    ties, crossed = UnionFind(), []
    own: dict[Tensor, Statement] = {}
    for s in members:
        if not isinstance(s, Update) or s.base in own:
            own[s.target] = s
    for s in members:
        indices = {r.index for r in domain(s)}
        accesses = [(x.tensor, x.subscripts) for x in walk.loads(*s.expressions) if x.tensor in own]
        if isinstance(s, Update):
            accesses += [(s.base, s.subscripts), (s.target, s.subscripts)] if s.target in own else []
        else:
            accesses.append((s.target, s.axes))
            crossed += [(s.target, len(s.axes) - 1)] if is_sort(s) else []  # each place depends on those before it
        for tensor, subscripts in accesses:
            for position, (at, length) in enumerate(zip(subscripts, tensor.shape)):
                if isinstance(at, Var) and at in indices and at.within == (0, length):
                    ties.tie((s, at), (tensor, position))
                else:
                    crossed.append((tensor, position))
    classes: dict[Hashable, list[tuple[Statement, Var]]] = defaultdict(list)
    for s in members:
        for r in domain(s):
            classes[ties.find((s, r.index))].append((s, r.index))
    read = {tensor for s in members for tensor in reads(s)}
    for root, pairs in classes.items():
        held = [(t, n) for t in own for n in range(len(t.shape)) if ties.find((t, n)) == root]
        cut = _Cut(dict(pairs), dict(held), pairs[0][1].bounds[1] + 1)
        is_shared = len(pairs) == len(cut.indices) == len(members) and len(held) == len(cut.positions)
        is_separable = all(s.target in cut.positions or _combines(s, read) for s in members)
        is_own = root not in map(ties.find, crossed)
        if is_shared and is_separable and is_own and cut.length > cut.least and all(map(_is_box, pairs)):
            yield cut


def _combines(statement: Statement, read: set[Tensor]) -> bool:
    """Whether a statement whose result lacks the axis can be applied piece by piece."""
    if isinstance(statement, Update):
        return statement.target not in read and statement.base not in walk.tensors(*statement.expressions)
    return isinstance(statement, Reduce) and not statement.gives_position and statement.target not in read


def _is_box(pair: tuple[Statement, Var]) -> bool:
    statement, index = pair
    return not isinstance(statement, Update) or index in statement.axes


def _piece_length(cut: _Cut, count: int) -> int:
    most = max(cut.least, min(cut.length - 1, cut.length // count))
    unit = next((n for n in _ALIGNMENTS if most >= 2 * n), 1)
    lengths = range(most // unit * unit, max(cut.least, most // 2 + 1) - 1, -unit)
    return next((n for n in lengths[:64] if cut.length % n == 0), lengths[0])


class _Pieces:
    """Every piece is whole: the last overlaps the one before it, and combines only what is new."""

    def __init__(self, cut: _Cut, size: int, wanted: set[Tensor]) -> None:
        self.cut, self.wanted = cut, wanted
        self.piece, self.own = axis("piece", -(-cut.length // size)), axis("within", size)
        self.first = build.op("min", build.mul(self.piece, size), cut.length - size)
        self.fresh = build.sub(build.mul(self.piece, size), self.first)  # where the new part starts
        self.position = build.add(self.first, build.subscript(self.own))
        self.parts = {t: replace(t, shape=(*t.shape[:n], size, *t.shape[n + 1 :])) for t, n in cut.positions.items()}
        self.starts: list[Step] = []
        self.carries: list[Carry] = []

    def steps(self) -> list[Step]:
        body = tuple(step for s in self.cut.indices for step in self._statement(s))
        return [*self.starts, Loop(Range.of(self.piece), tuple(self.carries), body, body[0].origin, on_host=True)]

    def _in_piece(self, tensor: Tensor, subscripts: Sequence[Expr]) -> tuple[Expr, ...]:
        n = self.cut.positions[tensor]
        return *subscripts[:n], build.subscript(self.own), *subscripts[n + 1 :]

    def _load(self, node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.tensor in self.parts:
            return build.load(self.parts[node.tensor], self._in_piece(node.tensor, node.subscripts))
        return None

    def _statement(self, whole: Statement) -> Iterator[Statement]:
        index, target = self.cut.indices[whole], whole.target
        moved = whole.rewritten(self._load, {index: self.position})
        if isinstance(moved, Update):
            ranges = tuple(Range.of(self.own) if r.index is index else r for r in moved.ranges)
            moved = replace(moved, ranges=tuple(r for r in ranges if r.index.within != (0, 1) or not r.constant))
            if target not in self.parts:
                predicate = build.both(build.le(self.fresh, build.subscript(self.own)), moved.predicate)
                yield self._carried(target, replace(moved, predicate=predicate), moved.base)
                return
            subscripts = self._in_piece(target, moved.subscripts)
            moved = replace(moved, base=self.parts[moved.base], subscripts=subscripts)
        elif isinstance(moved, Reduce) and target not in self.parts:
            yield from self._combined(moved, index)
            return
        else:
            moved = replace(moved, axes=tuple(self.own if a is index else a for a in moved.axes))
        yield replace(moved, target=self.parts[target])
        if target in self.wanted:
            yield self._copied_out(moved, target)

    def _copied_out(self, moved: Statement, target: Tensor) -> Update:
        axes = list(numbered_axes(target.shape) if isinstance(moved, Update) else moved.axes)
        axes[self.cut.positions[target]] = self.own
        subscripts = tuple(self.position if a is self.own else build.subscript(a) for a in axes)
        ranges, value = tuple(Range.of(a) for a in axes if a.extent != 1), build.load(self.parts[target], axes)
        needed = build.TRUE if isinstance(moved, Update) else moved.needed
        start = self._filled(target, build.const(0, target.dtype), moved)
        return self._carried(target, Update(target, target, ranges, subscripts, value, moved.origin, needed), start)

    def _combined(self, moved: Reduce, index: Var) -> Iterator[Statement]:
        def within(over: Range) -> Range:
            lo, hi = (build.op("min", build.sub(end, self.first), self.own.extent) for end in (over.lo, over.hi))
            lo = self.fresh if over.constant else build.op("max", lo, self.fresh)
            clamped = build.op("min", build.op("max", lo, 0), self.own.extent)
            return Range(self.own, clamped, build.const(self.own.extent) if over.constant else build.op("max", hi, 0))

        target = moved.target
        part = replace(
            moved, target=replace(target), ranges=tuple(within(r) if r.index is index else r for r in moved.ranges)
        )
        yield part
        start, current = self._filled(target, identity(moved.op, target.dtype), moved), replace(target)
        subscripts, ranges = (
            tuple(map(build.subscript, part.axes)),
            tuple(Range.of(a) for a in part.axes if a.extent != 1),
        )
        value = build.op(moved.op, build.load(current, subscripts), part.element)
        yield self._carried(
            target, Update(target, target, ranges, subscripts, value, moved.origin, part.needed), start, current
        )

    def _filled(self, like: Tensor, value: Expr, source: Statement) -> Tensor:
        self.starts.append(Map(start := replace(like), numbered_axes(like.shape), value, source.origin))
        return start

    def _carried(self, final: Tensor, update: Update, start: Tensor, current: Tensor | None = None) -> Update:
        carry = Carry(start, current or replace(final), replace(final), final)
        self.carries.append(carry)
        return replace(update, target=carry.next, base=carry.current)
