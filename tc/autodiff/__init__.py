"""Differentiation, from one inlined program to another.

`linearize` holds the calculus: it adds a linear statement for the tangent of each value, which is forward mode.
`transpose` runs linear statements backwards, which makes that reverse mode. `shortcuts` lists what makes it cheap.
"""

from tc.autodiff.programs import Split, gradient, tangent, with_short_tapes
from tc.autodiff.shortcuts import SHORTCUTS

__all__ = ["SHORTCUTS", "Split", "gradient", "tangent", "with_short_tapes"]
