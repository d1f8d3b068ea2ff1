"""What a rewrite may ask about the machine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tc.ir.expr import Tensor
from tc.ir.kernel import Kernel, Split
from tc.options import Cpu, Gpu, Options


@dataclass(frozen=True)
class Device:
    target: Gpu | Cpu
    options: Options
    split: Callable[[Kernel], Split | None] = lambda kernel: None  # known once the layouts are
    accepts: Callable[[Kernel], bool] = lambda kernel: True  # whether a mapping takes it
    innermost: Callable[[Kernel], dict[Tensor, int]] = lambda kernel: {}  # the axis that it wants so, of some operands
