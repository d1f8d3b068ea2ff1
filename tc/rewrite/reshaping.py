"""Gives the values that share an array another shape, and every access to them other subscripts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tc.ir import build
from tc.ir.expr import Expr, Load, Tensor
from tc.ir.program import Loop, Node, Step, Update, steps
from tc.poly.region import memories


def values_of(first: Tensor, body: Iterable[Node]) -> list[Tensor]:
    """The value, and those that `body` makes in its place."""
    return [first, *(tensor for tensor, root in memories(body).items() if root is first)]


class Reshaping:
    def __init__(
        self, values: Iterable[Tensor], shape: Sequence[int], moved: Callable[[Sequence[Expr]], Sequence[Expr]]
    ) -> None:
        self.new = {tensor: Tensor(tensor.name, tensor.dtype, tuple(shape)) for tensor in values}
        self.moved = moved

    def step(self, step: Step) -> Step:
        """It may read or update the values, but not define one."""
        if isinstance(step, Loop):
            carries = (type(carry)(*(self.new.get(t, t) for t in vars(carry).values())) for carry in step.carries)
            return replace(step, carries=tuple(carries), body=tuple(map(self.step, steps(step.body))))
        step = step.rewritten(self._load)
        if isinstance(step, Update) and step.target in self.new:
            subscripts = tuple(self.moved(step.subscripts))
            return replace(step, target=self.new[step.target], base=self.new[step.base], subscripts=subscripts)
        return step

    def _load(self, node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.tensor in self.new:
            return build.load(self.new[node.tensor], self.moved(node.subscripts))
        return None
