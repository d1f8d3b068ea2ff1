"""A schedule as text for a person: each launch's mapping, and the skeleton of its loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from tc.ir.expr import Expr
from tc.loops import Barrier, Comment, Declare, For, HostLoop, If, Instance, Instruction

Show = Callable[[Expr], str]


def outline(steps: Sequence[Instance | HostLoop], show: Show) -> str:
    return "\n".join(_steps(steps, show)) + "\n"


def _indented(head: str, lines: Iterable[str]) -> list[str]:
    return [head, *(f"    {line}" for line in lines)]


def _steps(steps: Sequence[Instance | HostLoop], show: Show) -> Iterator[str]:
    for step in steps:
        if isinstance(step, HostLoop):
            head = f"repeat {step.range.index.name} in {show(step.range.lo)}:{show(step.range.hi)}"
            head += f" by {step.period}" if step.period > 1 else ""
            head += ", until it ends" if step.flag else ""
            yield from _indented(head, _steps(step.body, show))
        else:
            nest = step.nest
            head = f"launch {nest.block.extent} blocks of {nest.thread.extent}  # {nest.mapping}"
            yield from _indented(head, [*(f"| {line}" for line in nest.tree.splitlines()), *_body(nest.body, show)])


def _body(body: Iterable[Instruction], show: Show) -> Iterator[str]:
    for instruction in body:
        match instruction:
            case Comment(text):
                yield f"# {text}"
            case Barrier():
                yield "barrier"
            case Declare(array) if array.space == "shared":
                yield f"shared {array.dtype}({array.size}) {array.name}"
            case For(var, lo, hi, step, inner):
                head = f"for {var.name} in {show(lo)}:{show(hi)}" + (f" by {step}" if step != 1 else "")
                head += f", in vectors of {instruction.lanes}" if instruction.lanes else ""
                head += ", until it ends" if instruction.going else ""
                yield from _indented(head, _body(inner, show))
            case If(_, then, otherwise):
                yield from _body((*then, *otherwise), show)
