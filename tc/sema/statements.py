"""Checks one assignment: finds its indices, infers their ranges, and stores its value in each target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.ir.program import Range
from tc.ir.words import DISCARD
from tc.sema import calls, labels, lints, operators, places, range_order
from tc.sema.accesses import ALWAYS
from tc.sema.context import Frame
from tc.sema.expressions import Evaluator, Memo, Selection
from tc.sema.nodes import TK_CALL, Access, Index
from tc.sema.range_checks import with_checked_ends
from tc.sema.ranges import Clause, Inference
from tc.sema.spaces import Domain, Survey
from tc.sema.stores import Store, rebind
from tc.sema.values import Array, Axis, Scalar, Value
from tc.sema.wording import count, listed, quoted, shown, subscripted, suggestion, typed, with_indices
from tc.syntax import tree


@dataclass(frozen=True)
class _Write:
    """What the survey found out about one target."""

    number: int  # of the result that it takes
    target: tree.Target
    items: tuple[tree.Node, ...]  # with `...` and a bare name spelt out
    defines: bool  # it makes the tensor exist, or binds the name afresh
    left: frozenset[str]
    right: frozenset[str]


def assign(frame: Frame, statement: tree.Assignment) -> None:
    _Assignment(frame, statement).run()


class _Assignment:
    def __init__(self, frame: Frame, statement: tree.Assignment) -> None:
        self.frame = frame
        self.statement = statement
        self.survey = Survey()
        self.ranged = {clause.name.id: clause for clause in statement.clauses if isinstance(clause, tree.In)}
        self.places: dict[int, places.Place] = {}  # of a sort, for each result that it takes
        self.scatters = False  # each term goes to the target by itself

    def run(self) -> None:
        frame, statement, survey = self.frame, self.statement, self.survey
        ev = calls.evaluator(frame, survey, Memo(statement))
        values = self.values(ev)
        mapped = frozenset(survey.indices)
        kept = [
            (n, t)
            for n, t in enumerate(statement.targets)
            if t.name.id != DISCARD or DISCARD in frame.definition.results
        ]
        writes = [self.survey_target(ev, n, target, ev.settled(values[n], statement.value.span)) for n, target in kept]
        left = frozenset[str]().union(*[write.left for write in writes])
        clauses = {name: self.survey_clause(ev, clause, writes) for name, clause in self.ranged.items()}
        bounding = range_order.bounding(frame, clauses)
        counting = self.counting(ev, left, clauses, mapped.union(*[write.right for write in writes]))
        counting |= bounding - left
        for label, (remedy, span) in survey.consumed.items():
            if label in survey.indices:
                problem = f"this call consumes the label `{shown(label)}`, which is also an index of the statement"
                raise frame.error(span, f"{problem}; rename one of them, or {remedy}")
        reductions = [self.reduction_indices(write, counting, clauses) for write in writes]
        needed = left.union(mapped, *reductions)
        for write, names in zip(writes, reductions) if statement.op == "argsort=!" else ():
            self.places[write.number] = places.find(frame, write.target, write.items, write.right, names[0], clauses)
        inference = Inference(frame, survey.indices, survey.subscripts, clauses, left)
        found = inference.run(needed - {place.name for place in self.places.values()})
        for place in self.places.values():
            found |= place.default_range(frame, found, clauses)

        def evaluate(domain: Domain) -> tuple[Evaluator, list[tuple[Store, list[Selection], list[Axis]]]]:
            ev = calls.evaluator(frame, domain.only(needed if len(writes) == 1 else mapped | counting), Memo(statement))
            values = self.values(ev)
            return ev, [self.prepare(ev, domain, w, values[w.number], names) for w, names in zip(writes, reductions)]

        domain = self.domain(found, left, needed, clauses)
        self.scatters = range_order.scatters(frame, statement, left, clauses)
        emitted, ordinals = len(frame.body), frame.ordinals.copy()
        ev, prepared = evaluate(domain)
        if checked := with_checked_ends(domain, reductions[0] if len(writes) == 1 and not self.scatters else ()):
            del frame.body[emitted:]
            frame.ordinals, doubts = ordinals, frame.doubts.copy()
            ev, prepared = evaluate(checked)
            frame.doubts = doubts  # a caller judges the ranges as they were written
        for array in ev.memo.updates:
            rebind(frame, array, statement.span)
        for write, (store, selections, axes) in zip(writes, prepared):
            lints.check(ev, store, selections)
            self.store(write, store, selections, axes)

    def values(self, ev: Evaluator) -> list[Value]:
        node = self.statement.value
        return calls.results(ev, node, ALWAYS) if isinstance(node, TK_CALL) else [ev.value(node)]

    def survey_target(self, ev: Evaluator, number: int, target: tree.Target, value: Value) -> _Write:
        frame, name, op = self.frame, target.name.id, self.statement.op
        old = frame.tensors.get(name)
        rank = len(value.axes) if isinstance(value, Array) else 0
        if target.items is None and old and old.axes and not rank:
            example = f"{subscripted(name, len(old.axes))} {op} ..."
            problem = f"`{name}` has {count(len(old.axes), 'axis')} and this value is a scalar, and nothing broadcasts"
            raise frame.error(target.span, f"{problem}; subscript it, as in `{example}`")
        defines = old is None or (target.items is None and op == "=" and name not in frame.declared)
        stars = len(old.axes) if old and not defines else rank
        items = [tree.Star(target.span)] * stars if target.items is None else ev.spelt_out(target.items)
        starred = [item for item in items if isinstance(item, tree.Star | tree.Slice)]
        if old and not defines:
            left = {index for s in ev.selections(old, items, target.span, ALWAYS) for index in s.uses.indices}
        else:
            indices = labels.bare_indices([item for item in items if not isinstance(item, tree.Star)])
            if indices is None:
                problem = f"this statement makes `{name}` exist, so its subscripts must be distinct bare indices"
                remedy = f"declare the shape of the result, as in `-> (float(N) {name})`, or write all of it first"
                raise frame.error(target.span, f"{problem}; {remedy}")
            left = {
                index
                for item in items
                if isinstance(item, Index)
                for index in ev.integer(item, ALWAYS, "").uses.indices
            }
        if len(starred) != rank:
            has = f"has {count(rank, 'axis')}" if rank else "is a scalar"
            takes = count(len(starred), "axis" if target.items is None else "starred axis")
            remedy = "" if rank else "; nothing broadcasts, so write an index in place of each `*` or slice"
            if rank > len(starred):
                element = with_indices(self.statement.value, rank)
                remedy = f"; give each axis a `*` on the left, or subscript the value, as in `{element}`"
            raise frame.error(
                target.span, f"{quoted(self.statement.value.span)} {has}, but {quoted(target.span)} has {takes}{remedy}"
            )
        return _Write(number, target, tuple(items), defines, frozenset(left), value.uses.indices)

    def clause(self, ev: Evaluator, clause: tree.In) -> Clause:
        lo, hi = [ev.integer(end, ALWAYS, "the bound of a range") for end in (clause.lo, clause.hi)]
        return Clause(lo, hi, (clause.lo.span, clause.hi.span))

    def survey_clause(self, ev: Evaluator, node: tree.In, writes: Sequence[_Write]) -> Clause:
        name = node.name.id
        self.survey.index(name, node.name.span)
        clause = self.clause(ev, node)
        for end, span in zip((clause.lo, clause.hi), clause.spans):
            for write in (write for write in writes if name in write.left and write.defines):
                target = write.target.name.id
                if not end.uses.is_size:
                    problem = f"`{name}` decides the shape of `{target}`, so its bounds must be size expressions"
                    problem += f", and {quoted(span)} is not{self.frame.not_a_size(span.text)}"
                    unknown = [self.frame.suggest(index) for index in sorted(end.uses.indices)]
                    remedy = max(unknown, default="") or f"; declare the shape of `{target}`, or write all of it first"
                    raise self.frame.error(span, problem + remedy)
                self.frame.constant(end, span, f"the shape of `{target}`")
        return clause

    def counting(
        self, ev: Evaluator, left: frozenset[str], clauses: dict[str, Clause], right: frozenset[str]
    ) -> frozenset[str]:
        """The reduction indices that only an `in` clause names."""
        mentioned: set[str] = set()
        for clause in self.statement.clauses:
            if isinstance(clause, tree.Exists):
                before = len(self.survey.subscripts)
                value = ev.value(clause.access)
                plain = not value.uses.reads and isinstance(value, Scalar) and before == len(self.survey.subscripts)
                if plain and not isinstance(clause.access, Access):  # `X(...)` of a rank-0 integer is a size
                    raise self.frame.error(clause.span, "`exists` takes an access, as in `exists X(i)`")
                mentioned |= value.uses.indices
        return frozenset(clauses.keys() - left - right - mentioned)

    def reduction_indices(self, write: _Write, counting: frozenset[str], clauses: dict[str, Clause]) -> list[str]:
        op, target = self.statement.op, write.target
        names = [name for name in self.survey.indices if name in write.right | counting and name not in write.left]
        if names and op == "=":
            name = shown(names[0])
            near = suggestion(name, write.left if len(name) > 1 else ()) or self.frame.suggest(name)
            problem = f"the index `{name}` is not on the left, so it needs a reduction operator"
            remedy = f"write `{quoted(target.span).strip('`')} +=! ...` to sum over it"
            if names[0] not in clauses and not any(names[0] in s.value.uses.indices for s in self.survey.subscripts):
                problem = f"`{name}` is not a tensor, a scalar or a size here, so it is an index; it is not on the left"
                remedy = "it would need a reduction operator and a `where` for its range"
            elif target.items is None:
                remedy += f", or `{target.name.id}({listed(dict.fromkeys(map(shown, names)))}) = ...` to keep it"
            raise self.frame.error(self.survey.indices[names[0]][1], f"{problem}; {remedy}{near}")
        if op.startswith("arg") and len(names) != 1:
            found = f"{len(names)}: {listed(map(shown, names))}" if names else "none"
            raise self.frame.error(
                self.statement.span, f"`{op}` takes exactly one reduction index, and here there are {found}"
            )
        return names

    def domain(
        self,
        found: dict[str, tuple[int, int]],
        left: frozenset[str],
        needed: frozenset[str],
        clauses: dict[str, Clause],
    ) -> Domain:
        domain = Domain(self.frame)
        names = sorted((name for name in self.survey.indices if name in needed), key=lambda name: name not in left)
        for name in range_order.in_order(names, lambda name: clauses[name].uses.indices if name in clauses else ()):
            if name in found:
                domain.add_constant(name, *found[name], self.survey.indices[name][1])
            else:
                ev = calls.evaluator(
                    self.frame,
                    domain.only(clauses[name].uses.indices | (frozenset() if name in left else left)),
                    Memo(),
                )
                domain.add_clause(name, self.clause(ev, self.ranged[name]))
        return domain

    def prepare(
        self, ev: Evaluator, domain: Domain, write: _Write, result: Value, reduced: Sequence[str]
    ) -> tuple[Store, list[Selection], list[Axis]]:
        """Evaluates all that the write reads. The axes are the new tensor's, or else the value's own."""
        frame, target, name = self.frame, write.target, write.target.name.id
        value = ev.within(domain.only([*write.left, *reduced])).settled(result, self.statement.value.span)
        stars = list(value.axes) if isinstance(value, Array) else []
        element = value.element(value.variables) if isinstance(value, Array) else value
        outer = domain.only(write.left)
        selections: list[Selection] = []
        axes, pending = [], iter(stars)
        free: dict[object, Range] = {}
        for number, item in enumerate(write.items):
            if isinstance(item, Index):
                free.setdefault(item.name, outer.ranges[item.name])
            if isinstance(item, tree.Star | tree.Slice):
                axes.append(next(pending))
                free[number] = Range.of(axes[-1].var)
            elif write.defines and isinstance(item, Index):
                axes.append(Axis(outer.ranges[item.name].index, outer.start(item.name), ev.memo.ties[item.name]))
            if not write.defines:
                selections.append(self.select(ev, outer, frame.tensors[name], number, item))
        places = [selection.kept for selection in selections if selection.kept]
        if not write.defines and [a.extent for a in places] != [a.extent for a in stars]:
            given, wanted = (typed(element.dtype, [a.extent for a in stars]), listed(a.extent for a in places))
            raise frame.misfit(
                target.span, f"this value is {given}, but {quoted(target.span)} takes lengths ({wanted})"
            )
        for place, star in zip(places, stars):
            place.tie.join(star.tie)
        counter = domain.values[reduced[0]] if self.statement.op.startswith("arg") else None
        inner = [r for name, r in domain.ranges.items() if name in reduced]
        ranges = list((free | outer.ranges).values())
        if self.scatters:
            outer, ranges, inner = domain.only([*write.left, *reduced]), list(dict.fromkeys(ranges + inner)), []
        store = Store(frame, outer, self.statement, target, element, range_order.nested(ranges), inner, counter)
        sort = self.places.get(write.number)
        return replace(store, place=sort.name) if sort else store, selections, axes

    def select(self, ev: Evaluator, domain: Domain, array: Array, number: int, item: tree.Node) -> Selection:
        # `!` resets a fixed position even if the left-hand indices have no values.
        is_fixed = self.statement.op.endswith("!") and not any(isinstance(n, Index) for n in tree.walk(item))
        return ev.within(domain.only(()) if is_fixed else domain).selection(array, number, item, ALWAYS)

    def store(self, write: _Write, store: Store, selections: list[Selection], axes: list[Axis]) -> None:
        frame, name, value = self.frame, write.target.name.id, store.value
        if write.defines:
            store.define(axes)
        else:
            stars = iter(axes)
            store.update(selections, [s.at(next(stars).var) if s.kept else s.position for s in selections])
        array = frame.tensors[name]
        is_plain = self.statement.op == "=" and not array.axes and name not in frame.carried
        is_parameter = any(parameter.name == name for parameter in frame.definition.parameters)
        if is_plain and value.uses.is_size and name in frame.definition.body.written_once and not is_parameter:
            same = array.dtype is value.dtype and value.dtype.bits >= 32
            named = replace(value, quotient=None) if same else operators.convert(value, array.dtype)
            if named.uses.is_size:
                frame.scalars[name] = named
