"""Groups the statements of an inlined program into kernels, and decides which values share memory.

Fusion knows no device. It asks `accepts` before it makes a kernel that only a special mapping could run well.
"""

from tc.fuse.group import Accepts, group
from tc.fuse.in_place import alias_outputs, make_in_place
from tc.fuse.inline_producers import inline_producers
from tc.fuse.recompute import recompute_products
from tc.fuse.reshapes import align_reshapes
from tc.fuse.scatters import spread_scatters
from tc.fuse.simplify import simplify

__all__ = [
    "Accepts",
    "alias_outputs",
    "align_reshapes",
    "group",
    "inline_producers",
    "make_in_place",
    "recompute_products",
    "simplify",
    "spread_scatters",
]
