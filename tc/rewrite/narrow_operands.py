"""Keeps a product on the tensor cores when one operand has 16 bits and the other is a `float` temporary.

A temporary that is only a scaled 16-bit operand is written out, and the scale leaves the sum: nothing is rounded.
Any other may be rounded, if nobody sees the product before that is rounded too. In `bfloat16` its producer then stores
it narrow. In `half` it might overflow, so it stays `float` for a mapping that can go back to it.
A CPU that multiplies pairs of `bfloat16` gets only what rounds nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tc.analysis import costs
from tc.analysis.contraction import contraction_of, unwidened
from tc.ir import build, walk
from tc.ir.dtypes import BF16, F16, F32, DType
from tc.ir.expr import Cast, Const, Expr, Load, Select, Tensor, Var, axes_for, extent, extents
from tc.ir.kernel import written_out
from tc.ir.program import Loop, Map, Node, Program, Reduce, Statement, Step, Update, loops, reads, statements, steps
from tc.options import Gpu
from tc.rewrite.device import Device


def narrow_operands(program: Program, device: Device) -> Program:
    if isinstance(device.target, Gpu):
        narrowing = _Narrowing(program, (F16, BF16) if device.target.capability >= 80 else (F16,), rounds=True)
    elif device.target.multiplies_pairs:
        narrowing = _Narrowing(program, (BF16,), rounds=False)
    else:
        return program
    return replace(program, body=tuple(narrowing.region(program.body)))


def _operands(statement: Reduce) -> list[Expr]:
    found = contraction_of([statement], statement.axes)
    return [*found.left, *found.right] if found and found.accumulations[0].products else []


def _unguarded(operand: Expr) -> Expr:
    while isinstance(operand, Select) and isinstance(operand.otherwise, Const) and operand.otherwise.value == 0:
        operand = operand.then
    return operand


class _Narrowing:
    def __init__(self, program: Program, types: Sequence[DType], rounds: bool) -> None:
        self.types, self.rounds = types, rounds
        self.makers = {s.target: s for s in statements(program.body)}
        self.readers: dict[Tensor, list[Statement]] = defaultdict(list)
        self.weights: set[Tensor] = set()  # what is made from a maximum, as a softmax is
        for statement in self.makers.values():
            for tensor in reads(statement):
                self.readers[tensor].append(statement)
            if statement.op == "max" if isinstance(statement, Reduce) else self.weights.intersection(reads(statement)):
                self.weights.add(statement.target)
        carried = (t for loop in loops(program.body) for carry in loop.carries for t in (carry.initial, carry.next))
        self.escaping = {*program.outputs, *carried}
        self.seen = set(self.escaping)  # what reaches those with more than 16 bits
        for statement in reversed(self.makers.values()):
            if statement.target in self.seen and statement.target.dtype not in (F16, BF16):
                nodes = walk.nodes(*statement.expressions, children=self._unrounded)
                self.seen.update(node.tensor for node in nodes if isinstance(node, Load))
                self.seen.update([statement.base] if isinstance(statement, Update) else [])

    @staticmethod
    def _unrounded(node: Expr) -> Sequence[Expr]:
        return () if isinstance(node, Cast) and node.dtype in (F16, BF16) else node.children

    def region(self, body: Iterable[Node]) -> Iterator[Step]:
        found: list[Step] = []
        own = {step.target for step in steps(body) if not isinstance(step, Loop)}
        copies: dict[Tensor, Tensor] = {}
        for step in steps(body):
            if isinstance(step, Loop):
                found.append(replace(step, body=tuple(self.region(step.body))))
            elif isinstance(step, Reduce) and self._mixes(step):
                found += self._unscaled(step, own, copies) or (
                    self._rounded(step, own, copies) if self.rounds else [step]
                )
            else:
                found.append(step)
        for step in found:
            if not isinstance(step, Map) or not self._is_spent(step.target):
                yield step

    def _is_spent(self, tensor: Tensor) -> bool:
        return self.readers.get(tensor) == [] and tensor not in self.escaping

    def _mixes(self, statement: Reduce) -> bool:
        """A quick test, which spares most statements the rest."""
        if statement.op != "add" or statement.target.dtype is not F32:
            return False
        tensors = walk.tensors(statement.value)
        sources = [t for made in tensors if made in self.makers for t in reads(self.makers[made])]
        return any(t.dtype is F32 for t in tensors) and any(t.dtype in self.types for t in (*tensors, *sources))

    def _unscaled(self, statement: Reduce, own: set[Tensor], copies: dict[Tensor, Tensor]) -> list[Step]:
        makers = [self.makers.get(tensor) for tensor in walk.tensors(*_operands(statement)) if tensor.dtype is F32]
        maps = {m.target: m for m in makers if isinstance(m, Map) and not m.value.checked}
        if not maps:
            return []
        before: dict[Tensor, Map] = {}  # what is costly, and was rounded before it was widened, is stored narrow
        for tensor, m in maps.items():
            if tensor in own and unwidened(m.value).dtype in self.types and costs.arithmetic(m.value) > costs.FREE:
                narrow = unwidened(m.value)
                if tensor not in copies:
                    before[tensor] = replace(m, target=replace(tensor, dtype=narrow.dtype), value=narrow)
                copy = copies.get(tensor) or before[tensor].target
                maps[tensor] = replace(m, value=build.cast(build.load(copy, m.axes), F32))
        direct = statement.rewritten(written_out(maps))
        exact = {unwidened(operand).dtype for operand in _operands(direct)}
        if len(exact) != 1 or not exact <= set(self.types):
            return []
        for tensor in maps:
            self.readers[tensor].remove(statement)
        copies.update({tensor: m.target for tensor, m in before.items()})
        absorbed = (*statement.absorbed, *(m.origin for m in maps.values()))
        made: list[Statement] = [*before.values(), replace(direct, absorbed=absorbed)]
        for reader in made:
            for tensor in reads(reader):
                self.readers[tensor].append(reader)
        return [*made]

    def _rounded(self, statement: Reduce, own: set[Tensor], copies: dict[Tensor, Tensor]) -> list[Step]:
        operands = _operands(statement)
        wide = [_unguarded(operand) for operand in operands if unwidened(operand).dtype is F32]
        narrow = {unwidened(operand).dtype for operand in operands} - {F32}
        if statement.target in self.seen or len(narrow) != 1 or not narrow <= set(self.types):
            return [statement]
        if not all(self._may_round(operand) for operand in wide):
            return [statement]
        (dtype,) = narrow
        before: list[Map] = []
        given: dict[Expr, Expr] = {}
        for operand in wide if dtype is BF16 else ():
            # Attention's weights are never stored, and its mapping rounds them before they are divided.
            loads = [load for load in walk.loads(operand) if load.tensor in own and load.tensor.dtype is F32]
            if not loads or self.weights.intersection(walk.tensors(operand)):
                continue
            load = max(loads, key=lambda load: load.tensor.size)
            if load is operand and load.tensor not in copies:
                axes = axes_for(load.tensor.shape)
                before.append(self._stored(load.tensor, axes, build.load(load.tensor, axes)))
                copies[load.tensor] = before[-1].target
            if load is operand:
                for read in (read for read in walk.loads(statement.value) if read.tensor is load.tensor):
                    given[read] = build.cast(build.load(copies[load.tensor], read.subscripts), F32)
            elif axes := _axes_of(load, operand, statement):
                before.append(self._stored(load.tensor, axes, operand))
                given[operand] = build.cast(before[-1].element, F32)
        statement = replace(statement.rewritten(given=given), operands=dtype)
        return [*(m for m in before if m.target in reads(statement)), statement]

    def _stored(self, source: Tensor, axes: tuple[Var, ...], value: Expr) -> Map:
        target = Tensor(f"{source.name}_narrow", BF16, extents(axes))
        return Map(target, axes, build.cast(value, BF16), self.makers[source].origin)

    def _may_round(self, operand: Expr) -> bool:
        """Not an argument's `float` elements, unless they only scale it; nor an element that has another use."""
        if isinstance(operand, Load):
            tensor = operand.tensor
            only_reduced = all(isinstance(reader, Reduce) for reader in self.readers[tensor])
            return tensor in self.makers and tensor not in self.escaping and only_reduced
        loads = walk.loads(operand)
        largest = max((load.tensor.size for load in loads), default=0)
        wide = [load.tensor for load in loads if load.dtype.is_float and load.dtype.bits > 16]
        return all(tensor in self.makers or tensor.size < largest for tensor in wide)


def _axes_of(load: Load, operand: Expr, statement: Reduce) -> tuple[Var, ...]:
    """Those of `operand`, if it has one element for each that `load` reads and may be evaluated at them all."""
    indices = {*statement.axes, *(r.index for r in statement.ranges)}.intersection(walk.variables(operand))
    axes = tuple(dict.fromkeys(s for s in load.subscripts if isinstance(s, Var) and s in indices))
    is_whole = set(axes) == indices and extent(axes) == load.tensor.size and all(a.bounds[0] == 0 for a in axes)
    return axes if is_whole and walk.is_harmless(operand) else ()
