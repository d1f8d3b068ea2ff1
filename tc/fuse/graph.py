"""Questions about statements, and small edits to them, that the fusion passes share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tc.analysis import coverage
from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.expr import Load, Tensor, numbered_axes
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Statement,
    Step,
    Update,
    domain,
    reads,
    steps,
)


def consumed(step: Step) -> list[Tensor]:
    """The values whose memory the step takes over."""
    if isinstance(step, Loop):
        return [carry.initial for carry in step.carries]
    return [step.base] if isinstance(step, Update) else []


def loaded(step: Step) -> list[Tensor]:
    """The values that the step looks at, which does not include those that it only takes over."""
    if isinstance(step, Loop):
        return [t for inner in step.body for t in reads(inner)] + [carry.next for carry in step.carries]
    return walk.tensors(*step.expressions)


def is_checked(step: Step) -> bool:
    return any(map(is_checked, steps(step.body))) if isinstance(step, Loop) else walk.has_checks(*step.expressions)


def visits_once(statement: Statement, load: Load) -> bool:
    """Whether the subscripts are distinct indices of the statement that run over the whole tensor."""
    return coverage.is_permutation(domain(statement), load.subscripts, load.tensor.shape)


def reads_all(statement: Statement, load: Load) -> bool:
    """Whether the statement is sure to evaluate the load at every element."""
    if not all(r.constant for r in domain(statement)):
        return False
    if isinstance(statement, Update) and statement.predicate is not build.TRUE:
        return False
    certain = walk.nodes(statement.value, children=walk.always_evaluated)
    return load in certain and visits_once(statement, load)


def copy_of(tensor: Tensor, origin: Origin) -> Map:
    axes = numbered_axes(tensor.shape)
    return Map(replace(tensor), axes, build.load(tensor, axes), origin)


def reading(step: Step, renamed: Mapping[Tensor, Tensor]) -> Step:
    """The step, with other tensors in the place of some that it reads."""
    if not renamed or not any(t in renamed for t in reads(step)):
        return step
    if isinstance(step, Loop):
        carries = tuple(
            replace(c, initial=renamed.get(c.initial, c.initial), next=renamed.get(c.next, c.next))
            for c in step.carries
        )
        return replace(step, carries=carries, body=tuple(reading(inner, renamed) for inner in steps(step.body)))
    step = step.rewritten(walk.loading(renamed))
    return replace(step, base=renamed.get(step.base, step.base)) if isinstance(step, Update) else step


def with_body(program: Program, body: Sequence[Step], renamed: Mapping[Tensor, Tensor]) -> Program:
    return replace(
        program,
        body=tuple(body),
        results=tuple((name, renamed.get(t, t)) for name, t in program.results),
        updates=tuple((parameter, renamed.get(t, t)) for parameter, t in program.updates),
    )


def without_dead(body: Iterable[Node], needed: Iterable[Tensor]) -> list[Step]:
    """Drops what nothing needs. A statement with a bounds check stays, since it may fail."""
    live, kept = set(needed), []
    for step in reversed(list(steps(body))):
        if isinstance(step, Loop):
            step = _pruned(step, live)
            if not step.carries and not step.body:
                continue
        elif step.target not in live and not is_checked(step):
            continue
        live.update(reads(step))
        kept.append(step)
    return kept[::-1]


def _pruned(loop: Loop, live: set[Tensor]) -> Loop:
    carries = [c for c in loop.carries if c.final in live]
    if loop.flag and (carries or is_checked(loop)):
        live = live | {loop.flag.final}
        carries = [c for c in loop.carries if c.final in live]
    body = without_dead(loop.body, [c.next for c in carries])
    used = {t for step in body for t in reads(step)} | {c.next for c in carries}
    if any(c.current in used and c not in carries for c in loop.carries):
        # One more round settles it, where a fixed point would be exponential in the nesting of loops.
        every = {t for step in loop.body for t in reads(step)} | {c.next for c in loop.carries}
        carries = [c for c in loop.carries if c.final in live or c.current in every]
        body = without_dead(loop.body, [c.next for c in carries])
    return replace(loop, carries=tuple(carries), body=tuple(body))
