"""The meaning of a program, in NumPy: statement by statement, and calls as calls."""

from tc.reference.run import evaluate, trace

__all__ = ["evaluate", "trace"]
