"""Lowers a flat program's complex values to pairs of reals, so that no later stage knows of them.

A complex tensor becomes a real one with a last axis of 2, which is how it lies in memory. Each part of a `Map` or a
`Reduce` is a statement of its own that its readers use directly, so a complex product is two real ones.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import replace

from tc.diagnostics import Origin
from tc.ir import build, complexes
from tc.ir.dtypes import F64
from tc.ir.expr import Expr, Load, Op, Tensor, Var, axis, numbered_axes
from tc.ir.program import (
    Combiner,
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Statement,
    Step,
    Update,
    identity,
    reads,
    statements,
    steps,
)

Parameter = Tensor | Var
PARTS = ("real", "imag")


def has_complex(flat: Program) -> bool:
    targets = (s.target for s in statements(flat.body))
    return any(value.dtype.is_complex for value in (*flat.parameters, *targets))


def lowered(flat: Program) -> Program:
    """Parameters and results keep their names and places. A complex scalar becomes a tensor too."""
    if not has_complex(flat):
        return flat
    lowering = _Lowering()
    parameters = tuple(map(lowering.parameter, flat.parameters))
    body = lowering.region(flat.body, flat.outputs)
    results = tuple((name, lowering.whole(tensor)) for name, tensor in flat.results)
    updates = tuple((lowering.whole(old), lowering.whole(new)) for old, new in flat.updates)
    return replace(flat, parameters=parameters, body=body, results=results, updates=updates)


def for_kernels(flat: Program) -> Program:
    """As `lowered`, but a complex scalar `z` is passed as two, `z.real` and `z.imag`."""
    real = lowered(flat)
    parameters: list[Parameter] = []
    starts: list[Node] = []
    for old, new in zip(flat.parameters, real.parameters):
        if isinstance(old, Var) and isinstance(new, Tensor):
            parameters += (halves := [Var(f"{old.name}.{part}", new.dtype) for part in PARTS])
            starts.append(_interleaving(new, (), halves, flat.origin))
        else:
            parameters.append(new)
    return replace(real, parameters=tuple(parameters), body=(*starts, *real.body)) if starts else real


def raised(real: Program, parameters: Sequence[Parameter | None], results: Sequence[bool]) -> Program:
    """The inverse, for a program derived from a lowered one: it takes these in the place of its own, where they are
    complex, and gives as complex the results that are marked."""
    taken, before, given, after = list(real.parameters), list[Node](), list(real.results), list[Node]()
    for n, (pair, like) in enumerate(zip(real.parameters, parameters, strict=True)):
        if like is not None and like.dtype.is_complex:
            assert isinstance(pair, Tensor)
            taken[n] = new = replace(like, name=pair.name)
            axes = numbered_axes(pair.shape[:-1])
            value = new if isinstance(new, Var) else build.load(new, axes)
            before.append(_interleaving(pair, axes, complexes.parts(value), real.origin))
    for n, (name, pair) in enumerate(real.results):
        if results[n]:
            axes = numbered_axes(pair.shape[:-1])
            value = build.paired(*(build.load(pair, (*axes, part)) for part in (0, 1)))
            given[n] = name, (target := Tensor(pair.name, value.dtype, pair.shape[:-1]))
            after.append(Map(target, axes, value, real.origin))
    return replace(real, parameters=tuple(taken), body=(*before, *real.body, *after), results=tuple(given))


def pair_like(value: Parameter) -> Parameter:
    """What stands for it in a lowered program."""
    return _pair(value) if value.dtype.is_complex else value


def _pair(value: Parameter) -> Tensor:
    return Tensor(value.name, value.dtype.real, (*(value.shape if isinstance(value, Tensor) else ()), 2))


def _either(part: Var, halves: Sequence[Expr]) -> Expr:
    re, im = halves
    is_pair = isinstance(re, Load) and re.tensor.shape[-1:] == (2,)
    if (
        isinstance(re, Load)
        and is_pair
        and [re, im] == [build.load(re.tensor, (*re.subscripts[:-1], n)) for n in (0, 1)]
    ):
        return build.load(re.tensor, (*re.subscripts[:-1], part))
    return build.select(build.eq(part, 0), re, im)


def _interleaving(target: Tensor, axes: Sequence[Var], halves: Sequence[Expr], origin: Origin) -> Map:
    part = axis("part", 2)
    return Map(target, (*axes, part), _either(part, halves), origin)


class _Lowering:
    def __init__(self) -> None:
        self.pairs: dict[Parameter, Tensor] = {}
        self.planes: dict[Tensor, list[Tensor]] = {}

    def whole(self, tensor: Tensor) -> Tensor:
        return self.pairs.setdefault(tensor, _pair(tensor)) if tensor.dtype.is_complex else tensor

    def parameter(self, value: Parameter) -> Parameter:
        return self.pairs.setdefault(value, _pair(value)) if value.dtype.is_complex else value

    def _read(self, node: Expr) -> Expr | None:
        """`build.part` leaves only parts of loads and of scalars."""
        if not (isinstance(node, Op) and node.name in PARTS):
            return None
        z, part = node.args[0], PARTS.index(node.name)
        if isinstance(z, Var):
            return build.load(self.pairs[z], [part])
        assert isinstance(z, Load)
        if z.tensor in self.planes:
            return build.load(self.planes[z.tensor][part], z.subscripts)
        return build.load(self.whole(z.tensor), (*z.subscripts, part))

    def region(self, body: Iterable[Node], outputs: Collection[Tensor]) -> tuple[Step, ...]:
        made = [new for step in steps(body) for new in self._step(step)]
        used = {*map(self.whole, outputs), *(tensor for step in made for tensor in reads(step))}
        spare = {self.whole(tensor) for tensor in self.planes} - used
        return tuple(step for step in made if isinstance(step, Loop) or step.target not in spare)

    def _step(self, step: Step) -> Iterator[Step]:
        if isinstance(step, Loop):
            carries = tuple(type(c)(*map(self.whole, vars(c).values())) for c in step.carries)
            yield replace(step, carries=carries, body=self.region(step.body, [c.next for c in step.carries]))
        elif not step.target.dtype.is_complex:
            yield step.rewritten(self._read)
        else:
            halves = [replace(step, value=half).rewritten(self._read) for half in complexes.parts(step.value)]
            yield from self._complex(halves[0], [half.value for half in halves])

    def _complex(self, statement: Statement, halves: list[Expr]) -> Iterator[Statement]:
        target, origin, part = self.whole(statement.target), statement.origin, axis("part", 2)
        if not isinstance(statement, Map) and statement.op == "mul":
            axes = numbered_axes(statement.target.shape)
            halves = yield from _product(statement, axes, halves)
            if isinstance(statement, Update):
                before = build.paired(*(build.load(self.whole(statement.base), (*axes, n)) for n in (0, 1)))
                halves = list(complexes.parts(complexes.apply("mul", before, build.paired(*halves))))
            statement = Map(statement.target, axes, halves[0], origin)
        if isinstance(statement, Update):
            ranges, subscripts = (*statement.ranges, Range.of(part)), (*statement.subscripts, part)
            place = replace(statement, target=target, base=self.whole(statement.base), ranges=ranges)
            yield replace(place, subscripts=subscripts, value=_either(part, halves))
        elif isinstance(statement, Map) and isinstance(_either(part, halves), Load):
            yield _interleaving(target, statement.axes, halves, origin)
        else:
            shape = statement.target.shape
            self.planes[statement.target] = planes = [replace(target, shape=shape) for _ in PARTS]
            yield from (replace(statement, target=plane, value=half) for plane, half in zip(planes, halves))
            yield _interleaving(target, statement.axes, [build.load(p, statement.axes) for p in planes], origin)


def _product(
    statement: Reduce | Update, axes: Sequence[Var], halves: Sequence[Expr]
) -> Generator[Statement, None, list[Expr]]:
    """Sizes multiply and angles add, in double. A factor of 0 has no angle, and is kept apart for its derivative."""
    re, im = (build.cast(half, F64) for half in halves)
    is_zero = build.both(build.eq(re, 0), build.eq(im, 0))
    terms: list[tuple[Combiner, Expr]] = [
        ("mul", build.select(is_zero, 1, build.op("hypot", re, im))),
        ("add", build.select(is_zero, 0, build.div(build.op("atan2", im, re), math.pi))),  # exact along the axes
        *(("add", build.select(is_zero, x, 0)) for x in (build.const(1, F64), re, im)),
    ]
    totals = []
    for op, value in terms:
        total = Tensor(statement.target.name, F64, statement.target.shape)
        if isinstance(statement, Update):
            yield Map(start := replace(total), tuple(axes), identity(op, F64), statement.origin)
            yield replace(statement, target=total, base=start, op=op, value=value)
        else:
            yield replace(statement, target=total, op=op, value=value)
        totals.append(build.load(total, axes))
    size, turns, zeros, *lone = totals
    rest = build.paired(*(build.mul(size, build.op(name, turns)) for name in ("cospi", "sinpi")))
    with_zero = build.select(build.eq(zeros, 1), complexes.apply("mul", rest, build.paired(*lone)), 0)
    return list(complexes.parts(build.cast(build.select(build.eq(zeros, 0), rest, with_zero), statement.target.dtype)))
