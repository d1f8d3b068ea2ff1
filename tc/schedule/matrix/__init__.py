"""The GPU mappings for kernels that reuse what they load: contractions, chains of them, and attention."""

from __future__ import annotations

from tc.ir.kernel import Kernel
from tc.options import Gpu, Options
from tc.schedule.context import Context, Mapping


def choose(kernel: Kernel, context: Context[Gpu]) -> Mapping | None:
    """`None` leaves the kernel to the memory-bound mappings."""
    return None


def accepts(kernel: Kernel, target: Gpu, options: Options) -> bool:
    """Whether a kernel whose reductions have inner axes is better than its parts. If so, `choose` maps it."""
    return False
