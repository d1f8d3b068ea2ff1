"""Imported by a worker, where it puts faults into the C of some candidates. `unroll` selects the fault."""

import re
from dataclasses import replace

from tc.options import Options
from tc.pipeline import plans

CRASHES, HANGS, SKIPS, QUICK, IMPOSSIBLE = (Options(unroll=n) for n in (2, 4, 8, 1, 3))
SLOW = "for (volatile int n = 0; n < 1000000; n++);"
FAULTS = {CRASHES: "*(volatile int *)0 = 1;", HANGS: "for (volatile int n = 1; n;);", SKIPS: "return;", QUICK: ""}


def plant():
    """Only `QUICK` is both right and fast. `SKIPS` is the fastest of all, and writes nothing."""
    honest = plans.plan

    def plan(unit, signature, target, options):
        if options == IMPOSSIBLE:
            Options(unroll=0)
        found = honest(unit, signature, target, Options())
        ((name, text),) = found.plan.kernels
        text, count = re.subn(rf"\b{name}\([^{{]*\{{", lambda head: head[0] + FAULTS.get(options, SLOW), text, count=1)
        assert count == 1
        return replace(found, plan=replace(found.plan, kernels=((name, text),)))

    plans.plan = plan
