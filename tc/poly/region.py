"""A kernel with loops as the statements of a SCoP, over memory rather than SSA values.

Neighbouring statements that meet only at the same point become one `Piece`, and what only they see becomes a scalar
of its own. That leaves isl few statements, and no false dependences through temporaries.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var
from tc.ir.kernel import Kernel
from tc.ir.program import Loop, Node, Range, Reduce, Statement, Update, bounds_of, domain, loops, statements, steps
from tc.poly.model import is_affine

# An `Update` is a plain store here, and has ranges only if data bounds them. A `Loop` has no carries.
Action = Update | Reduce | Loop


@dataclass(frozen=True, eq=False)
class Piece:
    """Runs `actions` in order at each point of `axes` where `guard` holds. The points are independent."""

    axes: tuple[Range, ...]
    actions: tuple[Action, ...]
    loops: tuple[Range, ...] = ()  # those around it
    guard: tuple[Expr, ...] = ()
    private: tuple[Tensor, ...] = ()  # of rank 0; the target of each `Reduce` is among them
    depth: int = 0  # how many of `loops` the source has; the rest are the ranges of a scatter

    @property
    def box(self) -> tuple[Range, ...]:
        """What one execution of its statements runs over."""
        return self.ranges[self.depth :]

    @property
    def ranges(self) -> tuple[Range, ...]:
        return (*self.loops, *self.axes)

    @property
    def indices(self) -> list[Var]:
        return [r.index for r in self.ranges]

    @property
    def reductions(self) -> list[Reduce]:
        return [action for action in self.actions if isinstance(action, Reduce)]


@dataclass(frozen=True, eq=False)
class Level:
    """A loop of the source."""

    range: Range
    body: tuple[Piece | Level, ...]


@dataclass(frozen=True)
class Window:
    """`tensor` holds the elements of another from `start` on. If it has rank 0, it holds the only one in use."""

    tensor: Tensor
    start: tuple[Expr, ...] = ()

    def at(self, subscripts: Sequence[Expr]) -> Load:
        return Load(self.tensor, tuple(map(build.sub, subscripts, self.start)))


Body = Sequence[Piece | Level]


def pieces(body: Body) -> Iterator[Piece]:
    for node in body:
        yield from pieces(node.body) if isinstance(node, Level) else (node,)


def levels(body: Body) -> Iterator[Level]:
    for node in body:
        if isinstance(node, Level):
            yield node
            yield from levels(node.body)


def written(actions: Iterable[Action]) -> list[Load]:
    return [Load(s.target, s.subscripts if isinstance(s, Update) else ()) for s in statements(actions)]


def touched(actions: Sequence[Action]) -> list[Load]:
    """What the actions write, and then what they read."""
    return written(actions) + walk.loads(*(e for s in statements(actions) for e in s.expressions))


def moved(action: Action, places: Mapping[Load, Window]) -> Action:
    """The action with other memory in the place of some elements that it reads or writes."""
    if isinstance(action, Loop):
        return replace(action, body=tuple(moved(inner, places) for inner in actions_of(action)))
    done: dict[Expr, Expr] = {}
    for node in walk.nodes(*action.expressions):
        children = tuple(done[child] for child in node.children)
        if isinstance(node, Load) and node in places:
            done[node] = places[node].at(children)
        else:
            done[node] = node if children == node.children else build.remake(node, children)
    result = action.rewritten(given=done)
    if isinstance(result, Update) and (window := places.get(written([action])[0])):
        subscripts = window.at(result.subscripts).subscripts
        return replace(result, target=window.tensor, base=window.tensor, subscripts=subscripts)
    return result


def actions_of(loop: Loop) -> list[Action]:
    return [step for step in loop.body if isinstance(step, Action)]


def memories(body: Iterable[Node]) -> dict[Tensor, Tensor]:
    """For each value that is made in place, the first one that its memory holds."""
    first: dict[Tensor, Tensor] = {}

    def visit(region: Iterable[Node]) -> None:
        for step in steps(region):
            if isinstance(step, Update):
                first[step.target] = first.get(step.base, step.base)
            elif isinstance(step, Loop):
                for carry in step.carries:
                    first[carry.current] = first[carry.final] = first.get(carry.initial, carry.initial)
                visit(step.body)

    visit(body)
    return first


class Region:
    """A tensor here stands for all the values that share its memory."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._first = memories(kernel.phases)
        self.stored = {self._first.get(tensor, tensor) for tensor in kernel.stored}
        self.fresh = {s.target for s in kernel.statements if not isinstance(s, Update)}  # nothing before is in them
        self._carried = {self._first[carry.final] for loop in loops(kernel.phases) for carry in loop.carries}
        self.loops = [loop.range for loop in loops(kernel.phases)]
        # Of the loops that may end early: the flag, and all that is carried, whose last writes may so be skipped.
        ending = [(loop, flag) for loop in loops(kernel.phases) if (flag := loop.flag)]
        self.flags = {loop.range: self._first[flag.final] for loop, flag in ending}
        self.unsure = {loop.range: {self._first[carry.final] for carry in loop.carries} for loop, _ in ending}
        merged = self._body(kernel.phases)
        self._users: dict[Tensor, set[Piece]] = defaultdict(set)
        for piece in pieces(merged):
            for access in touched(piece.actions):
                self._users[access.tensor].add(piece)
        self.body = self._finished(merged, ())
        self.pieces = list(pieces(self.body))
        self.written = list(
            dict.fromkeys(w.tensor for p in self.pieces for w in written(p.actions) if w.tensor not in p.private)
        )

    def _body(self, body: Iterable[Node]) -> tuple[Piece | Level, ...]:
        found: list[Piece | Level] = []
        for step in steps(body):
            node = self._loop(step, body) if isinstance(step, Loop) else self._statement(step)
            if not (isinstance(node, Piece) and _join(found, node)):
                found.append(node)
        return tuple(found)

    def _loop(self, loop: Loop, around: Iterable[Node]) -> Piece | Level:
        """An inner loop that only works a scalar out for each point is part of a piece, as a reduction is."""
        body = self._body(loop.body)
        made = {step.target for step in steps(around) if not isinstance(step, Loop | Update)}
        match () if loop.flag else body:
            case (Piece(axes, actions),) if around is not self.kernel.phases and all(r.constant for r in axes):
                points = [r.index for r in axes]
                state = [w for w in written(actions) if w.tensor in self._carried]
                apart = all(_stay_apart(touched(actions), w.tensor, axes) for w in state)
                if apart and all(w.tensor in made and _moving(w) == points for w in state):
                    return Piece(axes, (Loop(loop.range, (), actions, loop.origin),))
        return Level(loop.range, body)

    def _statement(self, statement: Statement) -> Piece | Level:
        s = statement.rewritten(walk.loading(self._first))
        target = self._first.get(s.target, s.target)
        if not isinstance(s, Update):
            axes = tuple(Range.of(a) for a in s.axes if a.extent != 1)
            subscripts = tuple(map(build.subscript, s.axes))
            store = Update(target, target, (), subscripts, s.value, s.origin, s.needed, absorbed=s.absorbed)
            if not isinstance(s, Reduce):
                return Piece(axes, (store,))
            total = replace(s, target=Tensor(target.name, target.dtype, ()), axes=(), online=None)
            return Piece(axes, (total, replace(store, value=total.element, absorbed=())))
        count = next((n for n, r in enumerate(s.ranges) if not is_affine(r.lo, r.hi)), len(s.ranges))
        value = build.op(s.op, Load(target, s.subscripts), s.value) if s.op else s.value
        store = replace(s, target=target, base=target, ranges=s.ranges[count:], value=value, op=None)
        if not s.op:
            return Piece(s.ranges[:count], (store,))
        node: Piece | Level = Piece((), (store,))
        for over in reversed(s.ranges[:count]):  # the dependences say which points of a scatter may collide
            node = Level(over, (node,))
        return node

    def _finished(self, body: Body, around: tuple[Range, ...]) -> tuple[Piece | Level, ...]:
        return tuple(
            Level(node.range, self._finished(node.body, (*around, node.range)))
            if isinstance(node, Level)
            else self._piece(node, around)
            for node in body
        )

    def _piece(self, piece: Piece, around: tuple[Range, ...]) -> Piece:
        accesses, points = touched(piece.actions), [r.index for r in piece.axes]
        own = [t for t in dict.fromkeys(a.tensor for a in accesses) if t in self.fresh - self.stored]
        alike = {t: {a for a in accesses if a.tensor is t} for t in own if self._users[t] == {piece}}
        scalars = {
            a: Window(Tensor(t.name, t.dtype, ()))
            for t, (a, *others) in alike.items()
            if not others and _moving(a) == points
        }
        actions = tuple(moved(action, scalars) for action in piece.actions)
        totals = [s.target for s in statements(actions) if isinstance(s, Reduce)]
        guard = _common_guard(actions)
        actions = tuple(_without(action, guard) for action in actions)
        private = (*totals, *(window.tensor for window in scalars.values()))
        return Piece(piece.axes, actions, around, guard, private, sum(r in self.loops for r in around))


def _moving(access: Load) -> list[Expr]:
    return [s for s in access.subscripts if build.known(s) is None]


def _common_guard(actions: Sequence[Action]) -> tuple[Expr, ...]:
    """The affine conditions that every action starts with. One after a check must wait for that."""
    common: list[Expr] | None = None
    for action in actions:
        if isinstance(action, Loop):
            return ()
        own, inner = [], [r.index for r in action.ranges]
        for condition in build.conjuncts(action.predicate if isinstance(action, Update) else action.needed):
            if condition.checked:
                break
            if is_affine(condition) and not walk.mentions(condition, inner):
                own.append(condition)
        common = own if common is None else [c for c in common if c in own]
    return tuple(common or ())


def _without(action: Action, guard: Sequence[Expr]) -> Action:
    def rest(condition: Expr) -> Expr:
        return build.both(*(c for c in build.conjuncts(condition) if c not in guard))

    if isinstance(action, Update):
        return replace(action, predicate=rest(action.predicate))
    return replace(action, needed=rest(action.needed)) if isinstance(action, Reduce) else action


def _join(found: list[Piece | Level], piece: Piece) -> bool:
    """Adds the piece's actions to an earlier piece, passing over those that it has nothing to do with."""
    for position, earlier in reversed(list(enumerate(found))):
        if isinstance(earlier, Level):
            return False
        shared = _conflicts(earlier.actions, piece.actions)
        actions = _over(piece, earlier.axes)
        if actions is not None and (shared or position == len(found) - 1):
            together = (*earlier.actions, *actions)
            if all(_stay_apart(touched(together), t, earlier.axes) for t in _conflicts(earlier.actions, actions)):
                found[position] = Piece(earlier.axes, together)
                return True
        if shared:
            return False
    return False


def _conflicts(first: Sequence[Action], second: Sequence[Action]) -> set[Tensor]:
    """The tensors that one writes and the other touches."""
    pairs = (written(first), touched(second)), (written(second), touched(first))
    return {t for ours, theirs in pairs for t in {a.tensor for a in ours} & {a.tensor for a in theirs}}


def _over(piece: Piece, axes: Sequence[Range]) -> tuple[Action, ...] | None:
    """The piece's actions over these axes, if its own are like them."""
    names: dict[Expr, Expr] = {own.index: other.index for own, other in zip(piece.axes, axes)}
    if len(axes) != len(piece.axes) or walk.rewrite_all(bounds_of(piece.axes), given=names) != bounds_of(axes):
        return None
    bound = {r.index for s in statements(piece.actions) for r in domain(s)}
    if not bound.isdisjoint(r.index for r in axes):
        return None

    def renamed(action: Action) -> Action:
        if isinstance(action, Loop):
            return replace(action, body=tuple(map(renamed, actions_of(action))))
        return action.rewritten(given=names)

    return tuple(map(renamed, piece.actions))


def _stay_apart(accesses: Sequence[Load], tensor: Tensor, axes: Sequence[Range]) -> bool:
    """Whether two points never touch one element: for each axis, some subscript is always that axis plus a constant."""
    columns = [set(column) for column in zip(*(a.subscripts for a in accesses if a.tensor is tensor))]
    forms = [build.linear(subscript).terms for subscript, *others in columns if not others]
    return all(any(terms.keys() == {r.index} for terms in forms) for r in axes)
