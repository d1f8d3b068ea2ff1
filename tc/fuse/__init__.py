"""Groups the statements of an inlined program into kernels, and decides which values share memory.

Fusion knows no device. It asks `accepts` before it makes a kernel that only a special mapping could run well.
"""

from tc.fuse.group import Accepts, group
from tc.fuse.in_place import make_in_place, pin
from tc.fuse.reshapes import align_reshapes
from tc.fuse.scatters import spread_scatters
from tc.fuse.substitute import substitute
from tc.fuse.tidy import tidy

__all__ = ["Accepts", "align_reshapes", "group", "make_in_place", "pin", "spread_scatters", "substitute", "tidy"]
