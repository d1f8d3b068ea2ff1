"""The transpose of one linear statement: passes its target's adjoint on to what it reads."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from tc.autodiff import shortcuts
from tc.autodiff.addends import AdjointTerm
from tc.autodiff.adjoint import Adjoint, Writer
from tc.autodiff.derivatives import strong_zero
from tc.autodiff.expressions import Guarded, transposed
from tc.autodiff.flow import smooth_operands
from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.dtypes import DType
from tc.ir.expr import Const, Expr, Load, Tensor
from tc.ir.program import Map, Node, Statement, Update, domain


@dataclass
class Region:
    """The backward statements for a program, or for the body of one loop, as they are written."""

    writer: Writer
    linear: set[Tensor]
    active: set[Tensor]  # those of `linear` that lead to a result with a cotangent
    off: Container[str]  # the shortcuts not to take
    in_loop: bool = False
    adjoints: dict[Tensor, Adjoint] = field(default_factory=dict)
    _labels: dict[Tensor, Origin] = field(default_factory=dict)

    def adjoint(self, tensor: Tensor) -> Adjoint:
        return self.adjoints.setdefault(tensor, Adjoint(tensor, self.writer, shortcuts.GATHER not in self.off))

    def total(self, tensor: Tensor, dtype: DType, label: Origin | None = None) -> Tensor:
        """The adjoint so far, which the caller takes charge of. A trace shows it under the name in `label`."""
        total = self.adjoint(tensor).total(dtype, self.in_loop)
        del self.adjoints[tensor]
        if label and label.name:
            self._labels.setdefault(total, label)
        return total

    def finished(self) -> list[Node]:
        labels = self._labels
        return [
            replace(node, origin=labels[node.target]) if isinstance(node, Statement) and node.target in labels else node
            for node in self.writer.body
        ]


def transpose_statement(region: Region, statement: Statement) -> None:
    target = statement.target
    dense = region.adjoint(target).dense
    # Rounding a 16-bit tensor's gradient to 16 bits lets the products that it enters use the tensor cores.
    dtype = target.dtype.wide if region.in_loop and isinstance(statement, Update) else target.dtype
    step = _Step(region, statement, region.total(target, dtype, statement.origin), dense)
    if isinstance(statement, Update):
        step.through_update(statement)
    else:
        step.through_value((), step.arriving(statement.axes))


@dataclass
class _Step:
    region: Region
    statement: Statement
    gradient: Tensor
    dense: bool
    incoming: Expr = field(init=False)  # the target's gradient at one point of the statement
    shared: set[Tensor] = field(default_factory=set)

    def arriving(self, place: Sequence[Expr]) -> Expr:
        return build.cast(build.load(self.gradient, place), self.statement.target.dtype.wide)

    def through_value(self, guards: tuple[Expr, ...], incoming: Expr) -> None:
        region, statement, self.incoming = self.region, self.statement, incoming
        axes = statement.axes if isinstance(statement, Map) and shortcuts.SHARED not in region.off else ()
        for load, gradient in transposed(statement.value, Guarded(guards, incoming), region.active, axes, self._share):
            addend = AdjointTerm(domain(statement), load.subscripts, gradient.guards, self._safe(gradient.value))
            adjoint = region.adjoint(load.tensor)
            adjoint.dense = adjoint.dense or (self.dense and addend.covers(load.tensor))
            adjoint.add(addend)

    def through_update(self, update: Update) -> None:
        region, writer, base = self.region, self.region.writer, update.base
        conditions = tuple(build.conjuncts(update.predicate))
        written = AdjointTerm(update.ranges, update.subscripts, conditions, self.arriving(update.subscripts))
        incoming = written.value
        if region.in_loop and all(r.constant for r in update.ranges):
            # Read out now, because the gradient's memory is about to become that of the base's.
            incoming = build.load(writer.map(self.gradient.name, update.axes, written.term), update.axes)
        self.through_value(conditions, incoming)
        if base not in region.active:
            return
        if update.op:
            region.adjoint(base).absorb(self.gradient, self.dense)
        elif not written.covers(base):
            erased = replace(written, value=build.const(0, self.gradient.dtype))
            region.adjoint(base).absorb(writer.update(self.gradient, erased))

    def _safe(self, value: Expr) -> Expr:
        """An element that nothing read has a gradient of 0, which whatever it held must not turn into NaN."""
        return strong_zero(self.incoming, value) if not self.dense and self._has_data(value) else value

    def _has_data(self, value: Expr) -> bool:
        """Whether the value is more than the incoming gradient times a constant."""
        parts = walk.nodes(value, stop={self.incoming}, children=smooth_operands)
        leaves = (node for node in parts if not smooth_operands(node) and not isinstance(node, Const))
        return any(not (isinstance(leaf, Load) and leaf.tensor in self.shared) for leaf in leaves)

    def _share(self, gradient: Guarded) -> Guarded:
        if not self._has_data(gradient.value):
            return gradient
        axes, value = self.statement.axes, replace(gradient, value=self._safe(gradient.value)).expr
        tensor = self.region.writer.map(f"{self.gradient.name}_in", axes, value)
        self.shared.add(tensor)
        return replace(gradient, value=build.load(tensor, axes))
