"""The search over `Options`. A call does not import it."""
