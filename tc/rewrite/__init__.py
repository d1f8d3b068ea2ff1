"""Algebraic rewrites, shared by all devices, one to a file. `pipeline/passes.py` lists them in order."""
