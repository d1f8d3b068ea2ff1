"""Turns the write of one target into SSA: `Map`, `Reduce` and `Update` statements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.diagnostics import Origin, Span
from tc.ir import build, complexes, walk
from tc.ir.dtypes import BOOL, F32, I32, I64, DType
from tc.ir.expr import Expr, Tensor, Var, axis
from tc.ir.program import Combiner, Map, Range, Reduce, Reducer, Update, identity, volume
from tc.poly import proofs
from tc.sema import hoisting, operators, precision, types
from tc.sema.accesses import ALWAYS
from tc.sema.context import Frame, NeedsConstant
from tc.sema.expressions import Selection
from tc.sema.spaces import Domain, is_empty
from tc.sema.values import Array, Axis, Scalar, shifted, union
from tc.sema.wording import listed, quoted
from tc.syntax import tree

_COMBINERS: dict[str, Combiner] = {"+=": "add", "*=": "mul", "min=": "min", "max=": "max"}
_ARG_REDUCERS: dict[str, Reducer] = {"argmin=!": "argmin", "argmax=!": "argmax"}


def _undetermined(indices: set[Var], subscripts: Sequence[Expr]) -> set[Var]:
    """The indices that cannot be read off the subscripts in turn, as `b` and `i` can off `(b, start(b) + i)`."""
    unknown = set(indices)
    while True:
        varying = [[t for t in build.linear(s).terms if unknown.intersection(walk.variables(t))] for s in subscripts]
        found = unknown.intersection(terms[0] for terms in varying if len(terms) == 1)
        if not found:
            return unknown
        unknown -= found


def rebind(frame: Frame, array: Array, span: Span) -> None:
    """Gives a name its new value."""
    name = array.name
    if name in frame.carried:
        old = frame.tensors[name]
        rule = f"`{name}` exists before the loop, so it cannot change"
        if old.dtype is not array.dtype:
            remedy = f"start it as {array.dtype} before the loop, or cast with `{old.dtype}(...)`"
            raise frame.error(span, f"{rule} type in it, from {old.dtype} to {array.dtype}; {remedy}")
        before, after = (listed(f"{a.start}:{a.start + a.extent}" for a in x.axes) for x in (old, array))
        if before != after:
            raise frame.misfit(span, f"{rule} shape in it, from ({before}) to ({after})")
        for was, now in zip(old.axes, array.axes):
            was.tie.join(now.tie)
    frame.tensors[name] = array
    frame.scalars.pop(name, None)


def _combine(op: Combiner, a: Expr, b: Expr) -> Expr:
    return complexes.apply({"min": "and", "max": "or"}[op] if a.dtype is BOOL else op, a, b)


@dataclass(frozen=True)
class Store:
    """`value`, reduced over the indices `reduced`, goes to the target at each point of `free`."""

    frame: Frame
    domain: Domain  # of the left-hand indices
    statement: tree.Assignment
    target: tree.Target
    value: Scalar
    free: Sequence[Range]
    reduced: Sequence[Range]
    counter: Scalar | None  # the reduction index, for `argmin=!`, `argmax=!` and `argsort=!`
    place: str | None = None  # the index that counts the places of `argsort=!`

    @property
    def name(self) -> str:
        return self.target.name.id

    @property
    def combiner(self) -> Combiner | None:
        return _COMBINERS.get(self.statement.op.rstrip("!"))

    @property
    def step(self) -> Origin:
        return Origin(self.statement.span)

    @property
    def last_step(self) -> Origin:
        return Origin(self.statement.span, name=self.name)

    def element_type(self, old: DType | None, afresh: bool) -> DType:
        value = self.counter or self.value
        span, op = self.statement.value.span, self.statement.op
        if self.counter or self.combiner in ("min", "max"):
            contents = [Scalar(build.const(0, old), old)] if old and not self.counter else []
            operators.require_real(self.frame, [self.value, *contents], f"`{op}`", span, ordered=True)
        if old and self.name in self.frame.declared:
            if not old.is_complex:
                operators.require_real(self.frame, [value], f"`{self.name}`, which is declared {old},", span)
            if value.dtype.is_float and not old.is_float:
                problem = f"`{self.name}` is declared {old}, and this value is a float"
                raise self.frame.error(self.statement.value.span, f"{problem}; cast it with `{old}(...)`")
            return old
        dtype = value.dtype
        if old:
            is_literal = value.adapts and value.constant is not None and (old.is_float or value.fits(old))
            follows = is_literal or (value.is_loose and old.is_float)
            dtype = (old.complex if dtype.is_complex else old) if follows else types.widened(old, dtype)
        counts = self.combiner in ("add", "mul") and not dtype.is_float and dtype.bits < 32
        return I32 if counts and (afresh or dtype is BOOL) else dtype

    def accumulator(self, dtype: DType) -> DType:
        return I32 if dtype is BOOL and self.combiner in ("add", "mul") else dtype.wide

    def operand(self, dtype: DType) -> Expr:
        """The value, for a target of that type."""
        if dtype is BOOL and self.combiner in ("min", "max"):
            return self.value.to(BOOL)
        return operators.as_float(self.frame, self.value, self.accumulator(dtype) if self.combiner else dtype)

    def reduce(self, op: Reducer, value: Expr, dtype: DType) -> Expr:
        """Emits the reduction, and gives its element for the point of `free`."""
        cover = hoisting.cover(self.domain, self.free, ALWAYS)
        tensor = cover.tensor(Tensor(self.name, dtype, ()))
        live = build.both(*cover.inside) if tensor.size and not is_empty(self.reduced) else build.FALSE
        value = build.select(live, cover.moved(value)[0], identity(op, value.dtype))
        self.frame.body.append(Reduce(tensor, cover.axes, op, cover.ranges(self.reduced, live), value, self.step))
        return build.select(cover.valid, build.load(tensor, cover.positions), build.const(0, dtype))

    def order(self, keys: Expr, name: str, counter: Scalar) -> Expr:
        """Emits the sort, and gives its element for the point of `free`."""
        own, place, (over,) = self.domain.ranges[name], self.domain.values[name].index, self.reduced
        from_first = own.constant and place is own.index
        places = own.index if from_first else axis(name, max(0, min(place.bounds[1] + 1, volume([over]))))
        rows = [r for r in self.free if r is not own]
        found = replace(self, free=[*rows, Range.of(places)]).reduce("argsort", keys, I64)
        if over.constant and not is_empty([over]) and (start := counter.index.bounds[0]):
            found = build.select(build.lt(found, 0), -1, shifted(found, start))
        if from_first:
            return found
        inside = build.both(*build.within(place, 0, places.extent)) if places.extent else build.FALSE
        return build.select(inside, walk.substitute(found, {places: place}), -1)

    def contribution(self, dtype: DType) -> Expr:
        """What one point of `free` gives, before it meets earlier contents."""
        if self.counter:
            keys = self.value.to(self.value.dtype.numeric)
            if self.place:
                return self.order(keys, self.place, self.counter)
            found = self.reduce(_ARG_REDUCERS[self.statement.op], keys, I64)
            moved = self.reduced[0].constant and not is_empty(self.reduced)
            return shifted(found, self.counter.index.bounds[0] if moved else 0)
        operand, op = self.operand(dtype), self.combiner
        if not op or not self.reduced:
            return operand
        total = self.reduce(op, operand, operand.dtype)
        may_be_empty = any(r.lo.bounds[1] >= r.hi.bounds[0] for r in self.reduced)
        if may_be_empty and op in ("min", "max") and dtype.is_integer and dtype.bits < 32:
            return build.op(op, total, build.cast(identity(op, dtype), total.dtype))  # the narrow type's identity
        return total

    def complete(self, tensor: Tensor, axes: tuple[Var, ...], value: Expr) -> None:
        """Writes all of `tensor`. A reduction that has just made exactly that needs no copy."""
        last = self.frame.body[-1] if self.frame.body else None
        value = build.cast(value, tensor.dtype)
        is_own = isinstance(last, Reduce) and last.origin == self.step and last.axes == axes
        if is_own and isinstance(last, Reduce) and value is build.load(last.target, axes):
            self.frame.body[-1] = replace(last, target=tensor, origin=self.last_step)
        else:
            value = value if tensor.size else build.const(0, tensor.dtype)
            self.frame.body.append(Map(tensor, axes, value, self.last_step))

    def define(self, axes: Sequence[Axis]) -> None:
        """Makes the tensor exist, or binds its name afresh."""
        old = self.frame.tensors.get(self.name)
        keeps = old and not axes and (self.name in self.frame.carried or self.value.is_loose)
        dtype = self.element_type(old.dtype if old and keeps else None, True)
        tensor = self.frame.tensor(self.name, dtype, tuple(a.extent for a in axes), self.target.span)
        self.complete(tensor, tuple(a.var for a in axes), self.contribution(dtype))
        array = Array.whole(self.name, tensor, axes)
        if dtype.real is F32:
            lost = not keeps and not self.frame.session.probing and precision.loses_digits(self.value)
            array = replace(array, rounded=self.target.name.span if lost else self.value.rounded)
        rebind(self.frame, array, self.target.span)

    def update(self, selections: Sequence[Selection], subscripts: Sequence[Expr]) -> None:
        """`subscripts` are the selections' positions, with the value's own axes in the starred places."""
        old = self.frame.tensors[self.name]
        resets = self.statement.op.endswith("!")
        dtype = self.element_type(old.dtype, resets)
        tensor = replace(old.tensor, dtype=dtype)
        valid = build.both(*[selection.valid for selection in selections])
        afresh = resets or not self.combiner or (self.combiner == "add" and old.tensor in self.frame.zeros)

        def combined(base: Tensor) -> Expr:
            value = self.contribution(dtype)
            if afresh or not self.combiner:
                return value
            return _combine(self.combiner, build.cast(build.load(base, subscripts), value.dtype), value)

        if valid is build.TRUE and (axes := self.covering(old, subscripts)) is not None:
            spare: dict[Expr, Expr] = {r.index: build.const(0) for r in self.free if r.index not in axes}
            self.complete(tensor, axes, walk.substitute(combined(old.tensor), spare))
        else:
            injective = self.is_injective(selections, subscripts)
            base = self.converted(old, dtype)
            if resets and not (injective and self.fills(old, selections, subscripts)):
                base = self.reset(old, base, selections)
            if injective:
                value = build.cast(combined(base), dtype)
                self.write(Update(tensor, base, tuple(self.free), tuple(subscripts), value, self.last_step, valid))
            else:
                self.scatter(tensor, replace(old, tensor=base), subscripts, valid)
        before = old.element(old.variables)
        if not resets:
            precision.warn_of_conversion(self.frame, before, dtype)
        rounded = precision.rounded_source([before, self.value])
        rebind(self.frame, replace(old, tensor=tensor, rounded=rounded), self.target.span)

    def write(self, update: Update) -> None:
        if is_empty(update.ranges):  # nothing was proved of subscripts that are never used
            update = replace(update, value=build.const(0, update.value.dtype), predicate=build.FALSE)
        self.frame.body.append(update)

    def covering(self, old: Array, subscripts: Sequence[Expr]) -> tuple[Var, ...] | None:
        """The index of each axis, if the statement writes each element once."""
        unused = {r.index: r for r in self.free}
        axes = []
        for own, subscript in zip(old.axes, subscripts):
            if isinstance(subscript, Var) and subscript in unused and unused[subscript] == Range.of(subscript):
                axes.append(unused.pop(subscript).index)
            elif own.extent == 1 and build.known(subscript) == 0:
                axes.append(replace(own.var))
            else:
                return None
        whole = tuple(a.extent for a in axes) == old.shape
        return tuple(axes) if whole and all(r.constant and r.index.extent == 1 for r in unused.values()) else None

    def fills(self, old: Array, selections: Sequence[Selection], subscripts: Sequence[Expr]) -> bool:
        """Whether an injective statement writes all that its `!` would reset."""
        whole = {r.index: r.index.extent for r in self.free if r.constant}
        spans = [(s, a.extent) for selection, s, a in zip(selections, subscripts, old.axes) if selection.uses.indices]
        distinct = len({subscript for subscript, _ in spans}) == len(spans)
        return distinct and all(isinstance(s, Var) and whole.get(s) == extent for s, extent in spans)

    def is_injective(self, selections: Sequence[Selection], subscripts: Sequence[Expr]) -> bool:
        indices = {r.index for r in self.free}
        unknown = _undetermined(indices, subscripts)
        if not unknown or self.frame.session.probing or is_empty([*self.frame.loops, *self.free]):
            return True
        for r in self.free:  # a range that moves with an unknown index is not the same for two of its values
            unknown.update([r.index] if unknown.intersection(walk.variables(r.lo, r.hi)) else [])
        fixed = [*self.frame.loops, *(r for r in self.free if r.index not in unknown)]
        if proofs.injective(subscripts, [r for r in self.free if r.index in unknown], fixed):
            return True
        if self.combiner:
            return False
        bounds = [clause.uses for index, clause in self.domain.clauses.items() if index in indices]
        uses = union([*(selection.uses for selection in selections), *bounds])
        if uses.launch and not uses.opaque:
            origin = Origin(self.target.span, self.frame.calls)
            raise NeedsConstant(uses.launch, origin, f"which elements of `{self.name}` are written")
        problem = (
            f"cannot prove that {quoted(self.target.span)} writes no element twice, as `{self.statement.op}` needs"
        )
        raise self.frame.error(
            self.target.span, f"{problem}; combine the values with `+=`, `max=` or another reduction"
        )

    def converted(self, old: Array, dtype: DType) -> Tensor:
        if old.dtype is dtype:
            return old.tensor
        tensor = replace(old.tensor, dtype=dtype)
        self.frame.body.append(Map(tensor, old.variables, old.element(old.variables).to(dtype), self.step))
        return tensor

    def reset(self, old: Array, base: Tensor, selections: Sequence[Selection]) -> Tensor:
        start = identity(self.combiner, base.dtype) if self.combiner else build.const(-1, base.dtype)
        region = [Selection(a.var, a) if s.uses.indices else s for s, a in zip(selections, old.axes)]
        tensor = replace(base)
        if all(s.kept is a for s, a in zip(region, old.axes)):
            self.frame.body.append(Map(tensor, old.variables, start, self.step))
        else:
            ranges = tuple(Range.of(s.kept.var) for s in region if s.kept)
            valid = build.both(*[s.valid for s in region])
            self.write(Update(tensor, base, ranges, tuple(s.position for s in region), start, self.step, valid))
        return tensor

    def scatter(self, tensor: Tensor, old: Array, subscripts: Sequence[Expr], valid: Expr) -> None:
        wide = tensor.dtype.numeric
        value = build.cast(self.contribution(tensor.dtype), wide)
        base = self.converted(old, wide)
        total, origin = (tensor, self.last_step) if wide is tensor.dtype else (replace(base), self.step)
        self.write(Update(total, base, tuple(self.free), tuple(subscripts), value, origin, valid, self.combiner))
        if total is not tensor:
            self.complete(tensor, old.variables, build.load(total, old.variables))
