"""What a mapping is, and what it is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from tc.ir.expr import Tensor
from tc.loops import Nest
from tc.options import Cpu, Gpu, Options
from tc.schedule.memory import Memory

Target = TypeVar("Target", Gpu, Cpu)


@dataclass(frozen=True)
class Context(Generic[Target]):
    target: Target
    options: Options
    memory: Memory


class Mapping(Protocol):
    """A decision about one kernel, as data: its axes, tile sizes and layouts."""

    def lower(self) -> Sequence[Nest]:
        """One nest, or two for a reduction that is split."""


class Summing(Mapping, Protocol):
    """A mapping that leaves the parts of some sums for another kernel to merge."""

    @property
    def partials(self) -> Sequence[Tensor]: ...


@dataclass(frozen=True)
class InTurn:
    """A kernel that is run as several, one after another."""

    parts: tuple[Mapping, ...]

    def lower(self) -> list[Nest]:
        return [nest for part in self.parts for nest in part.lower()]
