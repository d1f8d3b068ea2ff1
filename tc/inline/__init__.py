"""Replaces each call by its callee's statements."""

from tc.inline.expand import inline

__all__ = ["inline"]
