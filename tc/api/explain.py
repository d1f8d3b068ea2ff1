"""A plan, told to a person. Every figure is a count: nothing here is timed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tc.plan import Bound, Explanation, Launch, Plan, Repeat
from tc.runtime import nvrtc
from tc.runtime.sizes import format_bytes, scratch_bytes

_LISTED = 8  # temporaries


def explain(name: str, plan: Plan) -> str:
    on_gpu = plan.arch != "cpu"
    usage = (
        {kernel: cubin.usage for kernel, cubin in nvrtc.cubins(plan).items()} if on_gpu and nvrtc.available() else {}
    )
    launches = list(_with_loops(plan.launches, ()))
    scratch = scratch_bytes(plan)
    count = f"{len(launches)} launch{'' if len(launches) == 1 else 'es'}"
    lines = [f"{name} for {plan.arch}: {count}, {format_bytes(scratch) + ' of' if scratch else 'no'} scratch"]
    largest = sorted(zip(plan.temporaries, plan.purposes, strict=True), key=lambda pair: -pair[0][1])
    lines += [f"  temporary {own}: {format_bytes(size)}, kept {why}" for (own, size), why in largest[:_LISTED]]
    if len(largest) > _LISTED:
        lines.append(f"  and {len(largest) - _LISTED} smaller temporaries")
    if plan.checks:
        lines.append(f"  {len(plan.checks)} of its subscripts are checked as it runs")
    for n, ((launch, loops), told) in enumerate(zip(launches, plan.explanations, strict=True), 1):
        known = f", which Options(kernels=) numbers {' and '.join(map(str, told.numbers))}"
        lines += ["", f"{n}. kernel {launch.kernel}{known * (told.numbers not in ((), (n,)))}"]
        for heading, texts in _facts(launch, loops, told, usage.get(launch.kernel), on_gpu).items():
            rows = [row for text in texts for row in text.splitlines()]
            lines += [f"   {'' if k else heading:<14} {row}" for k, row in enumerate(rows)]
    return "\n".join(lines) + "\n"


def _facts(
    launch: Launch, loops: Sequence[Repeat], told: Explanation, usage: nvrtc.Usage | None, on_gpu: bool
) -> Mapping[str, Sequence[str]]:
    facts: dict[str, Sequence[str]] = {"statements": told.statements, "mapping": [told.mapping]}
    facts["loops"] = told.order
    facts["slow path"] = told.slow_paths
    facts["repeated"] = [
        f"for {loop.variable} in {_bound(loop.start)}:{_bound(loop.stop)}"
        + f" by {loop.period}" * (loop.period > 1)
        + ", until it ends" * bool(loop.flag)
        for loop in loops
    ]
    if on_gpu:
        facts["grid, block"] = [f"{launch.grid}, {launch.block}"]
        shared = launch.shared_bytes + (usage.shared_bytes if usage else 0)
        facts["shared memory"] = [format_bytes(shared) + ("" if usage else " dynamic")]
        facts["registers"] = [
            f"{usage.registers} a thread, {usage.spill_bytes} bytes spilled" if usage else "unknown without NVRTC"
        ]
    else:
        facts["tasks"] = [str(math.prod(launch.grid))]
    return facts | {"must move": [format_bytes(told.bytes_moved)], "ends because": [told.boundary]}


def _with_loops(
    entries: Sequence[Launch | Repeat], loops: tuple[Repeat, ...]
) -> Iterator[tuple[Launch, tuple[Repeat, ...]]]:
    for entry in entries:
        yield from _with_loops(entry.launches, (*loops, entry)) if isinstance(entry, Repeat) else [(entry, loops)]


def _bound(bound: Bound) -> str:
    terms = {"1": bound} if isinstance(bound, int) else bound
    parts = [str(f) if name == "1" else name if f == 1 else f"{f} * {name}" for name, f in terms.items() if f]
    return " + ".join(parts).replace("+ -", "- ") or "0"
