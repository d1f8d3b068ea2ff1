"""Typed tensor statements: the data that the stages hand to each other.

`dtypes` and `expr` are the scalar language, which `build` constructs and `walk` traverses. `program` has the
statements, and `kernel` the groups that fusion makes of them. `printer` writes a program as TC again.
"""
