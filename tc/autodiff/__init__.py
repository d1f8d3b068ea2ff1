"""Reverse-mode differentiation, from one inlined program to another.

`sweep` visits the SSA statements backwards. For each, `chain_rule` finds the adjoint (the gradient) of every read,
which `addends` and `gather` turn into a sum for each element of the tensor read, and `adjoint` writes out.
"""

from tc.autodiff.programs import Split, gradient, tangent

__all__ = ["Split", "gradient", "tangent"]
