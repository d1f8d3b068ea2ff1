"""The vector-Jacobian product of one statement: passes its target's adjoint on to what it reads."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tc.autodiff import reducers
from tc.autodiff.addends import AdjointTerm
from tc.autodiff.adjoint import Adjoint, Writer
from tc.autodiff.chain_rule import ChainRule, Guarded
from tc.autodiff.flow import smooth_operands
from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.expr import Const, Expr, Load, Op, Tensor, axes_for
from tc.ir.program import Map, Range, Reduce, Statement, Update, domain


@dataclass
class Region:
    """The backward statements for a program, or for the body of one loop, as they are written."""

    writer: Writer
    active: set[Tensor]
    in_loop: bool = False
    adjoints: dict[Tensor, Adjoint] = field(default_factory=dict)
    reductions: dict[Tensor, Reduce] = field(default_factory=dict)  # the forward ones, by target
    first_writes: set[Tensor] = field(default_factory=set)  # the targets of updates that overwrite only constants
    tie_counts: dict[Tensor, Tensor] = field(default_factory=dict)

    def adjoint(self, tensor: Tensor) -> Adjoint:
        return self.adjoints.setdefault(tensor, Adjoint(tensor, self.writer))


def pull_back(region: Region, statement: Statement) -> None:
    adjoint, dtype = region.adjoints.pop(statement.target), statement.target.dtype
    # Rounding a 16-bit tensor's gradient to 16 bits lets the products that it enters use the tensor cores.
    gradient = adjoint.total(dtype.wide if region.in_loop and isinstance(statement, Update) else dtype, region.in_loop)
    step = _Step(region, statement, gradient, adjoint.dense)
    match statement:
        case Map(target, axes, value):
            step.through_value(Guarded((), step.arriving(axes)), {value: build.load(target, axes)})
        case Reduce():
            divide = reducers.division(region.writer, statement, region.tie_counts)
            step.through_value(divide(statement.value, statement.axes, step.arriving(statement.axes)), {})
        case Update():
            step.through_update(statement)


@dataclass
class _Step:
    region: Region
    statement: Statement
    gradient: Tensor
    dense: bool
    incoming: Expr = field(init=False)  # the target's gradient at one point of the statement
    kept: set[Tensor] = field(default_factory=set)

    def arriving(self, place: reducers.Place) -> Expr:
        self.incoming = build.cast(build.load(self.gradient, place), self.statement.target.dtype.wide)
        return self.incoming

    def through_value(self, seed: Guarded, stored: dict[Expr, Expr]) -> None:
        keep = self._keep if isinstance(self.statement, Map) else None
        chain = ChainRule(self.region.active, stored, self._part_of_tie, keep)
        for load, gradient in chain.pull(self.statement.value, seed):
            self._give(
                load.tensor, AdjointTerm(domain(self.statement), load.subscripts, gradient.guards, gradient.value)
            )

    def through_update(self, update: Update) -> None:
        region, writer, base = self.region, self.region.writer, update.base
        conditions = tuple(build.conjuncts(update.predicate))
        written = AdjointTerm(update.ranges, update.subscripts, conditions, self.arriving(update.subscripts))
        if region.in_loop and all(r.constant for r in update.ranges):
            # Read out now, because the gradient's memory is about to become that of the base's.
            self.incoming = build.load(writer.map(self.gradient.name, update.axes, written.term), update.axes)
        divide = reducers.division(writer, update, region.tie_counts)
        seed = divide(update.value, update.subscripts, self.incoming)
        self.through_value(Guarded((*conditions, *seed.guards), seed.value), {})
        if base not in region.active:
            return
        if update.op == "add" or update.target in region.first_writes:
            region.adjoint(base).absorb(self.gradient, self.dense)
        elif update.op:
            axes = axes_for(base.shape)
            part = divide(build.load(base, axes), axes, self.arriving(axes))
            everywhere = tuple(map(Range.of, axes))
            self._give(base, AdjointTerm(everywhere, tuple(map(build.subscript, axes)), part.guards, part.value))
        elif conditions or not written.covers(base.shape):
            erased = replace(written, value=build.const(0, self.gradient.dtype))
            region.adjoint(base).absorb(writer.update(self.gradient, erased))

    def _give(self, tensor: Tensor, addend: AdjointTerm) -> None:
        adjoint = self.region.adjoint(tensor)
        adjoint.dense |= self.dense and not addend.guards and addend.covers(tensor.shape)
        if not self.dense and self._has_data(addend.value):
            addend = replace(addend, value=_without_false_nan(self.incoming, addend.value))
        adjoint.add(addend)

    def _has_data(self, value: Expr) -> bool:
        """Whether the value is more than the incoming gradient times a constant."""
        parts = walk.nodes(value, stop={self.incoming}, children=smooth_operands)
        leaves = (node for node in parts if not smooth_operands(node) and not isinstance(node, Const))
        return any(not (isinstance(leaf, Load) and leaf.tensor in self.kept) for leaf in leaves)

    def _keep(self, gradient: Guarded) -> Guarded:
        if not self._has_data(gradient.value):
            return gradient
        value = gradient.value
        if not self.dense:
            value = _without_false_nan(self.incoming, value)
        axes = self.statement.axes
        tensor = self.region.writer.map(f"{self.gradient.name}_in", axes, replace(gradient, value=value).expr)
        self.kept.add(tensor)
        return replace(gradient, value=build.load(tensor, axes))

    def _part_of_tie(self, node: Op, operand: Expr) -> Expr | None:
        """`max=` into a tensor that exists is a reduction and then a `max`. The old value is one tie among the rest."""
        if node.name not in ("min", "max") or isinstance(self.statement, Reduce):
            return None
        for read in node.args:
            reduction = self.region.reductions.get(read.tensor) if isinstance(read, Load) else None
            if reduction and reduction.op == node.name and _source(reduction) == _source(self.statement):
                counts = reducers.tie_count(self.region.writer, reduction, self.region.tie_counts)
                ties = build.load(counts, read.children)
                return build.div(ties if operand is read else 1, build.add(ties, 1))
        return None


def _source(statement: Statement) -> Origin:
    """A key that is equal for the parts of one source statement of one call."""
    return replace(statement.origin, name="")


def _without_false_nan(incoming: Expr, value: Expr) -> Expr:
    """An element that nothing read has a gradient of 0, which an infinite slope must not turn into NaN.

    Testing for the 0 alone would lose the second derivative wherever a gradient merely happens to be 0.
    """
    return build.select(build.both(build.eq(incoming, 0), build.op("isnan", value)), 0, value)
