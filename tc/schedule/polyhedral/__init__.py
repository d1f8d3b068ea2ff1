"""The mapping of loop nests for both devices: isl finds bands, `shapes` sizes tiles, `lowering` runs them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.ir.kernel import Kernel
from tc.loops import Nest
from tc.options import Cpu, Gpu, Options
from tc.poly import legality, scanning, scheduler, tiling
from tc.poly.budget import TooHard, bounded
from tc.poly.region import Region
from tc.poly.scop import Scop
from tc.poly.tree import Band, Launch, Local, nodes
from tc.schedule.context import Context, Mapping
from tc.schedule.memory import Memory
from tc.schedule.polyhedral import blocks, shapes, tasks
from tc.schedule.polyhedral.placing import rule

__all__ = ["choose", "rule"]


@dataclass(frozen=True)
class Polyhedral:
    kernel: Kernel
    target: Gpu | Cpu
    options: Options
    memory: Memory
    launches: Sequence[Launch]

    def lower(self) -> list[Nest]:
        return [replace(self._nest(launch), waves=launch.waves, tree=launch.description) for launch in self.launches]

    def _nest(self, launch: Launch) -> Nest:
        if isinstance(self.target, Gpu):
            context = Context(self.target, self.options, self.memory)
            return blocks.lower(launch, context, _summary(launch))
        on_cpu = Context(self.target, self.options, self.memory)
        return tasks.lower(launch, self.kernel, on_cpu, _summary(launch))


@dataclass(frozen=True)
class AsWritten:
    """Another mapping, which says why isl's schedule is not used."""

    mapping: Mapping
    reason: str

    def lower(self) -> list[Nest]:
        note = f"the source order is kept, since {self.reason}"
        return [replace(nest, mapping=f"{nest.mapping}; {note}") for nest in self.mapping.lower()]


def choose(kernel: Kernel, target: Gpu | Cpu, options: Options, memory: Memory, general: Mapping) -> Mapping:
    """`general` runs each of the kernel's outer points in source order. It serves where nothing is parallel."""
    scop = Scop(Region(kernel))
    try:
        with bounded():
            stages = scheduler.stages(scop)
            cuts = [shapes.shape(scop, stage, target) for stage in stages]
            if all(cut.whole_points and shapes.batch(stage) == 1 for stage, cut in zip(stages, cuts)):
                return AsWritten(general, stages[0].obstacle) if stages and stages[0].obstacle else general
            schedules = [tiling.tile(scop, stage, cut) for stage, cut in zip(stages, cuts)]
            launches = [scanning.launch(scop, s, shapes.wishes(target, cut)) for s, cut in zip(schedules, cuts)]
    except TooHard as reason:
        return AsWritten(general, str(reason))
    if os.environ.get("TC_VERIFY"):
        legality.verify(scop, schedules)
    launches = [launch for launch in launches if launch.body]
    if not launches:
        return general
    mapping = Polyhedral(kernel, target, options, memory, launches)
    return AsWritten(mapping, stages[0].obstacle) if stages[0].obstacle else mapping


def _summary(launch: Launch) -> str:
    parts: dict[str, None] = {}
    for node in nodes(launch.body):
        if isinstance(node, Local):
            home = "a tile keeps" if node.owner == "tiles" else "a point keeps"
            kept = (f"{t.name}({', '.join(map(str, t.shape))})" for t in node.tensors)
            parts[f"{home} {', '.join(kept)}"] = None
        elif isinstance(node, Band) and node.role == "wavefront":
            parts["a launch for each wavefront of tiles"] = None
        elif isinstance(node, Band) and node.lines and not node.is_copy and node.role != "serial":
            sizes = " x ".join(f"{line.width or 'all'} {line.index.name}" for line in node.lines)
            parts[f"{node.role} {sizes}"] = None
    return f"polyhedral: {'; '.join(parts) or 'in order'}"
