"""Rewrites every access that a nest makes to a ragged array, so that no mapping need know about them.

An offset becomes the real one. Beyond the array's lengths a read gives 0 and a write is dropped, unless the loops and
branches around it show that it never gets there. A use that is not known here leaves the program to exact sizes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.diagnostics import NeedsExactSizes
from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import Check, Expr, Select, Var
from tc.loops import (
    Address,
    Array,
    Copy,
    Descriptor,
    Element,
    For,
    If,
    Instruction,
    Intrinsic,
    Invoke,
    Let,
    Nest,
    Store,
)
from tc.poly import budget
from tc.schedule.ragged import product

_Facts = tuple[Expr, ...]  # conditions that hold, with the named values written out
_MOST_FACTS = 6
_LARGEST_WRITTEN_OUT = 120  # nodes


def pack(nest: Nest) -> Nest:
    signature = nest.signature
    if any(d.array.packing for d in signature.descriptors):
        raise NeedsExactSizes("a tensor map has constant lengths")
    if not any(array.packing for array in signature.arrays):
        return nest
    return replace(nest, body=_Packer(signature.scalars).block(nest.body, ()))


@dataclass(frozen=True)
class _Place:
    offset: Expr
    limits: tuple[Expr, ...]  # for it to exist


def _is_pure(e: Expr) -> bool:
    """Whether it has the same value all through its scope, and isl may be asked about it."""
    return not any(isinstance(n, Element | Intrinsic | Address | Check) or n.dtype.is_float for n in walk.nodes(e))


def _is_ragged(node: Expr) -> bool:
    return isinstance(node, Element | Address | Descriptor) and node.array.packing is not None


def _pointee(pointer: Expr) -> tuple[Array, Expr, Sequence[Var]]:
    """An array, an offset, and the variables whose part of it a `tc_beyond` keeps apart."""
    match pointer:
        case Address(array, offset):
            return array, offset, ()
        case Intrinsic(primitive, (Address(array, offset), *parts)) if primitive.name in ("tc_beyond", "tc_in_stage"):
            return array, build.add(offset, *parts), walk.variables(*parts)
    raise NeedsExactSizes("a pointer is not a plain address")


def _moved(pointer: Expr, offset: Expr) -> Expr:
    """The pointer with another offset."""
    apart = _pointee(pointer)[2]
    if isinstance(pointer, Address):
        return pointer.rebuilt([offset])
    form = build.linear(offset)
    fixed = Linear({t: f for t, f in form.terms.items() if set(apart).issuperset(walk.variables(t))}, form.constant)
    return pointer.rebuilt([pointer.children[0].rebuilt([(form - fixed).expr()]), fixed.expr()])


def _choice(condition: Expr, then: Iterable[Instruction], otherwise: Iterable[Instruction] = ()) -> list[Instruction]:
    if condition is build.TRUE or condition is build.FALSE:
        return list(then if condition is build.TRUE else otherwise)
    return [If(condition, tuple(then), tuple(otherwise))]


class _Packer:
    def __init__(self, scalars: Sequence[Var]) -> None:
        self.scalars = set(scalars)
        self.named: dict[Expr, Expr] = {}  # the pure value of a `Let`
        self.written_out: dict[Expr, Expr] = {}  # the same, in terms of indices and scalars

    def block(self, body: Iterable[Instruction], facts: _Facts) -> tuple[Instruction, ...]:
        return tuple(new for old in body for new in self._instruction(old, facts))

    def _instruction(self, old: Instruction, facts: _Facts) -> Sequence[Instruction]:
        match old:
            case Let(var, value):
                self._name(var, value)
                return [Let(var, self._value(value, facts))]
            case If(condition, then, otherwise):
                yes, no = self._sides(condition, facts)
                return [If(self._value(condition, facts), self.block(then, yes), self.block(otherwise, no))]
            case For(var, lo, hi, _, body):
                inner = self.block(body, self._assuming(facts, build.within(var, lo, hi)))
                return [replace(old, lo=self._value(lo, facts), hi=self._value(hi, facts), body=inner)]
            case Store(array, offset, value):
                if array.packing and any(isinstance(node, Check | Intrinsic) for node in walk.nodes(value)):
                    named = Var("t", value.dtype)  # a check or a shuffle takes place even if the write is dropped
                    return self.block([Let(named, value), replace(old, value=named)], facts)
                place = self._place(array, self._value(offset, facts))
                exists = self._unproved(place.limits, facts)
                value = self._value(value, self._assuming(facts, place.limits))
                return _choice(exists, [replace(old, offset=place.offset, value=value)])
            case Copy():
                return self._copy(old, facts)
            case Invoke(primitive, args) if any(map(_is_ragged, walk.nodes(*args))):
                if primitive.name.startswith("tc_copy_async<"):
                    return self._copy_async(old, facts)
                if primitive.name == "__builtin_prefetch":  # which may name any address
                    array, offset, _ = _pointee(args[0])
                    return [Invoke(primitive, (_moved(args[0], self._place(array, offset).offset),))]
                if primitive.name == "tc_transpose":
                    return self._transpose(old, facts)
                return [Invoke(primitive, tuple(self._value(arg, facts) for arg in args))]
        return [old]

    # What is known

    def _name(self, var: Var, value: Expr) -> None:
        self.named.pop(var, None)
        self.written_out.pop(var, None)
        if _is_pure(value):
            self.named[var] = value
            if walk.count(whole := self._written_out(value)) <= _LARGEST_WRITTEN_OUT:
                self.written_out[var] = whole

    def _written_out(self, e: Expr) -> Expr:
        return walk.substitute(e, {v: self.written_out[v] for v in walk.variables(e) if v in self.written_out})

    def _assuming(self, facts: _Facts, conditions: Iterable[Expr]) -> _Facts:
        parts = [part for c in conditions for part in bounds.conjuncts(c) if part.dtype is BOOL and _is_pure(part)]
        return (*facts, *(own for part in parts for own in bounds.conjuncts(self._written_out(part))))

    def _sides(self, condition: Expr, facts: _Facts) -> tuple[_Facts, _Facts]:
        return self._assuming(facts, [condition]), self._assuming(facts, [bounds.negation(condition)])

    def _unproved(self, conditions: Iterable[Expr], facts: _Facts) -> Expr:
        return build.both(*(c for c in conditions if not (_is_pure(c) and self._proves(facts, self._written_out(c)))))

    def _proves(self, facts: _Facts, goal: Expr) -> bool:
        if goal is build.TRUE or goal in facts:
            return True
        indices = set(walk.variables(goal)) - self.scalars
        for fact in facts[::-1]:  # an inner loop's ends bring in the indices outside it
            if walk.mentions(fact, indices):
                indices.update(set(walk.variables(fact)) - self.scalars)
        related = [fact for fact in facts if walk.mentions(fact, indices) or self.scalars >= set(walk.variables(fact))]
        # Only a length's own conditions can show that something lies within it.
        sizes = self.scalars.intersection(walk.variables(goal))
        if not any(walk.mentions(e, sizes) for e in related) and not any(
            walk.mentions(term, sizes) and term not in sizes for term in build.linear(goal.children[0]).terms
        ):
            return False
        with contextlib.suppress(budget.TooHard), budget.bounded():
            return bounds.implies(tuple(dict.fromkeys(related))[-_MOST_FACTS:], goal)
        return False

    # Offsets

    def _place(self, array: Array, offset: Expr) -> _Place:
        if array.packing is None:
            return _Place(offset, ())
        total, limits = Linear({}), []
        for segment in array.packing.segments:
            steps, offset = self._split(offset, segment.step)
            form = build.linear(steps)
            parts = [product(term, segment.stride) for term in form.terms]
            total += sum((build.linear(p) * f for p, f in zip(parts, form.terms.values())), Linear({}))
            total += build.linear(segment.stride) * form.constant
            if segment.length is not None:
                index = build.div(steps, segment.unit)
                is_plain = set(walk.nodes(steps)).issuperset(build.linear(index).terms)
                flat = build.lt(steps, build.mul(segment.length, segment.unit))
                limits.append(build.lt(index, segment.length) if is_plain else flat)
        return _Place(total.expr(), tuple(limits))

    def _split(self, offset: Expr, step: int) -> tuple[Expr, Expr]:
        """Quotient and remainder. The gaps keep a remainder below `step / 4`, so a loose interval identifies it."""
        if step == 1:
            return offset, build.const(0)
        form = build.linear(offset)
        for _ in range(4):
            whole = Linear({t: (f + step // 2) // step for t, f in form.terms.items() if 2 * abs(f) > step})
            whole += Linear({}, (form.constant + step // 2) // step)
            rest = form - whole * step
            least, most = rest.expr().bounds
            if -step // 2 <= least and most < step:
                return whole.expr(), rest.expr()
            hiding = {t: self.named[t] for t in rest.terms if t in self.named and 4 * t.bounds[1] >= step}
            form = build.linear(walk.substitute(form.expr(), hiding))
        return build.div(offset, step), build.mod(offset, step)

    def _value(self, e: Expr, facts: _Facts) -> Expr:
        if not any(map(_is_ragged, walk.nodes(e))):
            return e
        if isinstance(e, Select):
            condition, sides = self._value(e.condition, facts), self._sides(e.condition, facts)
            return Select(condition, *map(self._value, (e.then, e.otherwise), sides))
        children = [self._value(child, facts) for child in e.children]
        if not _is_ragged(e):
            return e.rebuilt(children)
        if not isinstance(e, Element):
            raise NeedsExactSizes("a primitive takes the address of an array whose length changes")
        place = self._place(e.array, children[0])
        return build.select(self._unproved(place.limits, facts), Element(e.array, place.offset), 0)

    # Accesses to many elements

    def _run(self, array: Array, offset: Expr, count: int, facts: _Facts) -> tuple[Expr, Expr, Expr]:
        """The real offset of a vector, whether it is aligned, and whether all of it exists."""
        if array.packing is None:
            return offset, build.TRUE, build.TRUE
        strides = [segment.stride for segment in array.packing.segments[:-1]]
        skews = [build.mod(array.packing.misalignment, count * array.dtype.bytes)]
        skews += [build.mod(stride, count) for stride in strides]
        last = self._place(array, build.add(offset, count - 1))
        return self._place(array, offset).offset, build.eq(build.add(*skews), 0), self._unproved(last.limits, facts)

    def _one_by_one(self, copy: Copy, facts: _Facts, wanted: Expr = build.TRUE) -> Iterator[Instruction]:
        for n in range(copy.count):
            value = build.select(wanted, Element(copy.source, build.add(copy.source_offset, n)), 0)
            yield from self._instruction(Store(copy.target, build.add(copy.target_offset, n), value), facts)

    def _copy(self, copy: Copy, facts: _Facts) -> Sequence[Instruction]:
        to, *there = self._run(copy.target, self._value(copy.target_offset, facts), copy.count, facts)
        of, *here = self._run(copy.source, self._value(copy.source_offset, facts), copy.count, facts)
        whole = replace(copy, target_offset=to, source_offset=of)
        return _choice(build.both(*there, *here), [whole], self._one_by_one(copy, facts))

    def _copy_async(self, call: Invoke, facts: _Facts) -> Sequence[Instruction]:
        target, source, wanted = (*call.args, build.TRUE)[:3]
        array, offset, _ = _pointee(source)
        count = int(call.primitive.name.partition("<")[2].rstrip(">")) // array.dtype.bytes
        plain = self._one_by_one(Copy(*_pointee(target)[:2], array, offset, count), facts, wanted)
        inner = self._assuming(facts, [wanted])
        offset, wanted = self._value(offset, inner), self._value(wanted, facts)
        real, aligned, exists = self._run(array, offset, count, inner)
        starts = self._unproved(self._place(array, offset).limits, inner)
        uncut = build.TRUE if starts is exists else build.either(exists, build.op("not", starts))
        whole = Invoke(call.primitive, (self._value(target, facts), _moved(source, real), build.both(wanted, exists)))
        return _choice(build.both(aligned, uncut), [whole], plain)

    def _transpose(self, call: Invoke, facts: _Facts) -> Sequence[Instruction]:
        target, target_stride, source, source_stride, rows, columns = call.args
        inner = self._assuming(facts, [build.lt(0, rows), build.lt(0, columns)])
        arguments: list[Expr] = []
        limits: list[Expr] = []
        for pointer, stride, lines, length in (
            (target, target_stride, columns, rows),
            (source, source_stride, rows, columns),
        ):
            array, offset, _ = _pointee(pointer)
            for start in (offset, build.add(offset, build.mul(build.sub(lines, 1), stride))):
                limits += self._place(array, build.add(start, length, -1)).limits
            arguments += [_moved(pointer, self._place(array, offset).offset), self._place(array, stride).offset]
        r, c = (Var(name, I64, (0, count.bounds[1])) for name, count in (("row", rows), ("column", columns)))
        (to, at, _), (of, start, _) = _pointee(target), _pointee(source)
        value = Element(of, build.add(start, build.mul(r, source_stride), c))
        store = Store(to, build.add(at, build.mul(c, target_stride), r), value)
        loops = For(r, build.const(0), rows, 1, (For(c, build.const(0), columns, 1, (store,)),))
        whole = Invoke(call.primitive, (*arguments, rows, columns))
        return _choice(self._unproved(dict.fromkeys(limits), inner), [whole], self._instruction(loops, facts))
